/* Reading a dataset's values. Where we know its filters, the library only finds the chunks, and
 * each thread reads and decodes its own. Otherwise the library does it all, under its lock. */
#include "archive.h"

#define LONGEST_READ (2 * RS_MIB)

typedef struct stored_chunk {
    rs_rect rect; /* a whole grain */
    uint64_t offset;
    uint64_t size;
} stored_chunk;

typedef struct dataset_read {
    rs_h5 *h5;
    const rs_h5_dataset *dataset;
    const rs_matrix *values;
    rs_rect rect;
    rs_arena *arena;
    RS_ARRAY(stored_chunk) chunks;
    bool is_direct;
    rs_matrix dense; /* what the library reads into */
} dataset_read;

static void copy_overlap(const dataset_read *r, const rs_matrix *values, rs_rect rect) {
    rs_rect part = rs_rect_overlap(rect, r->rect);
    rs_matrix to = rs_part_of(r->values, r->rect, part);
    rs_matrix from = rs_part_of(values, rect, part);
    rs_matrix_copy(&to, &from);
}

/* ---- Through the library. ---- */

static rs_status read_box(rs_h5_call *call, void *state) {
    const dataset_read *r = state;
    const rs_array *array = &r->dataset->array;
    hsize_t start[RS_MAX_DIMS] = {r->rect.row};
    hsize_t count[RS_MAX_DIMS] = {r->rect.rows};
    for (int axis = 1; axis < array->shape.ndim; axis++)
        count[axis] = array->shape.dims[axis];
    if (array->shape.ndim == 2) {
        start[1] = r->rect.col;
        count[1] = r->rect.cols;
    }
    RS_H5_LET(dataset, call, H5Dopen2(call->h5->id, array->key, H5P_DEFAULT));
    RS_H5_LET(in_file, call, H5Dget_space(dataset));
    RS_H5_LET(in_memory, call, H5Screate_simple(array->shape.ndim, count, NULL));
    if (array->shape.ndim > 0)
        RS_H5_TRY(call, H5Sselect_hyperslab(in_file, H5S_SELECT_SET, start, NULL, count, NULL));
    RS_H5_LET(stored, call, H5Dget_type(dataset));
    bool is_e4m3_float = array->dtype == RS_F8_E4M3 && H5Tget_class(stored) == H5T_FLOAT;
    hid_t type = is_e4m3_float ? stored : call->h5->types[array->dtype];
    RS_H5_TRY(call, H5Dread(dataset, type, in_memory, in_file, H5P_DEFAULT, r->dense.data));
    return RS_OK;
}

static rs_status load_through_library(dataset_read *r, rs_error *err) {
    const rs_array *array = &r->dataset->array;
    const rs_matrix *values = r->values;
    rs_rect box = r->rect;
    if (array->shape.ndim > 2) /* only whole rows are a hyperslab */
        box = (rs_rect){.row = box.row, .rows = box.rows, .cols = rs_shape_cols(&array->shape)};
    bool is_in_place = values->dtype == array->dtype && values->col_stride == 1 &&
                       values->row_stride == box.cols && values->cols == box.cols;
    r->dense = rs_dense(values->data, array->dtype, box.rows, box.cols);
    if (!is_in_place)
        RS_NEW(r->dense.data, rs_rect_area(box) * rs_dtype_size(array->dtype), r->arena, err);
    RS_TRY(rs_h5_run(r->h5, read_box, r, err));
    if (!is_in_place)
        copy_overlap(r, &r->dense, box);
    return RS_OK;
}

/* ---- Directly. ---- */

/* Finds a chunk's offset by having the library read it into `room`: our driver notes the offset of
 * that read, and skips it. */
static rs_status locate(rs_h5_call *call, dataset_read *r, hid_t dataset, rs_rect rect,
                        char *room) {
    rs_h5 *h5 = call->h5;
    hsize_t start[RS_MAX_DIMS];
    hsize_t size = 0;
    uint32_t skipped_filters = 0;
    rs_h5_coordinates(start, &r->dataset->array.shape, rect.row, rect.col);
    RS_H5_TRY(call, H5Dget_chunk_storage_size(dataset, start, &size));
    r->is_direct = size <= rs_chunk_room(rs_h5_chunk_bytes(&r->dataset->coding));
    if (!r->is_direct)
        return RS_OK;
    h5->diverted = room;
#if H5_VERSION_GE(2, 0, 0)
    herr_t result =
        H5Dread_chunk2(dataset, H5P_DEFAULT, start, &skipped_filters, room, &(size_t){size});
#else
    herr_t result = H5Dread_chunk(dataset, H5P_DEFAULT, start, &skipped_filters, room);
#endif
    r->is_direct = !h5->diverted && skipped_filters == 0;
    h5->diverted = NULL;
    RS_H5_TRY(call, result);
    RS_PUSH(r->chunks, ((stored_chunk){.rect = rect, .offset = h5->diverted_offset, .size = size}),
            r->arena, call->err);
    return RS_OK;
}

/* Clears is_direct if a chunk is too large, or has skipped a filter. */
static rs_status locate_all(rs_h5_call *call, void *state) {
    dataset_read *r = state;
    rs_grain grain = r->dataset->coding.grain;
    rs_rect rect = r->rect;
    char *room;
    RS_NEW(room, rs_chunk_room(rs_h5_chunk_bytes(&r->dataset->coding)), &call->arena, call->err);
    RS_H5_LET(dataset, call, H5Dopen2(call->h5->id, r->dataset->array.key, H5P_DEFAULT));
    for (uint64_t row = rect.row - rect.row % grain.rows; row < rect.row + rect.rows;
         row += grain.rows)
        for (uint64_t col = rect.col - rect.col % grain.cols;
             col < rect.col + rect.cols && r->is_direct; col += grain.cols)
            RS_TRY(locate(call, r, dataset,
                          (rs_rect){.row = row, .col = col, .rows = grain.rows, .cols = grain.cols},
                          room));
    return RS_OK;
}

static int by_offset(const void *a, const void *b) {
    return rs_compare_u64(((const stored_chunk *)a)->offset, ((const stored_chunk *)b)->offset);
}

/* The end of the chunks that follow `first` in the file, and that one read can take. */
static const stored_chunk *end_of_run(const dataset_read *r, const stored_chunk *first) {
    const stored_chunk *next = first + 1;
    while (next < r->chunks.items + r->chunks.count &&
           next->offset == next[-1].offset + next[-1].size &&
           next->offset + next->size - first->offset <= LONGEST_READ)
        next++;
    return next;
}

static rs_status decode(const dataset_read *r, const stored_chunk *chunk, char *bytes,
                        char *scratch, rs_error *err) {
    rs_matrix values;
    if (rs_h5_decode(&values, bytes, chunk->size, &r->dataset->coding, scratch, err) != RS_OK) {
        rs_error_prefix(err, "the chunk at row %" PRIu64 ", column %" PRIu64 " is damaged",
                        chunk->rect.row, chunk->rect.col);
        return rs_advise(err, "; copy the file again");
    }
    copy_overlap(r, &values, chunk->rect);
    return RS_OK;
}

static rs_status load_directly(dataset_read *r, rs_error *err) {
    const rs_h5_coding *coding = &r->dataset->coding;
    rs_file *file = r->h5->file;
    uint64_t alignment = rs_disk_alignment(file->disk);
    uint64_t room = rs_chunk_room(rs_h5_chunk_bytes(coding));
    uint64_t longest = rs_max(rs_min(r->chunks.count * room, LONGEST_READ), room);
    char *staging;
    char *scratch;
    RS_NEW(staging, longest + 3 * alignment, r->arena, err);
    RS_NEW(scratch, coding->filters & ~RS_H5_FLETCHER32 ? 2 * room : 1, r->arena, err);
    staging += alignment - (uintptr_t)staging % alignment;
    RS_SORT(r->chunks, by_offset);
    for (const stored_chunk *first = r->chunks.items, *end;
         first < r->chunks.items + r->chunks.count; first = end) {
        end = end_of_run(r, first);
        char *bytes = staging + first->offset % alignment;
        uint64_t size = end[-1].offset + end[-1].size - first->offset;
        RS_TRY(rs_file_read_bulk(bytes, file, first->offset, size, err));
        for (const stored_chunk *chunk = first; chunk < end; chunk++)
            RS_TRY(decode(r, chunk, bytes + (chunk->offset - first->offset), scratch, err));
    }
    return RS_OK;
}

rs_status rs_h5_load(const rs_matrix *values, rs_h5 *h5, const rs_h5_dataset *dataset, rs_rect rect,
                     rs_error *err) {
    rs_arena arena = {0};
    dataset_read r = {.h5 = h5,
                      .dataset = dataset,
                      .values = values,
                      .rect = rect,
                      .arena = &arena,
                      .is_direct = dataset->is_direct};
    if (rs_rect_area(rect) == 0)
        return RS_OK;
    rs_status status = r.is_direct ? rs_h5_run(h5, locate_all, &r, err) : RS_OK;
    if (status == RS_OK)
        status = r.is_direct ? load_directly(&r, err) : load_through_library(&r, err);
    rs_arena_free(&arena);
    return status == RS_OK ? RS_OK
                           : rs_wrap(err, "%s: dataset '%s'", h5->file->path, dataset->array.key);
}
