/* Writing a file. Every dataset is created before any chunk moves. An extent's offset is the index
 * of its dataset. */
#include "archive.h"

#include "checkpoint/attachments.h"
#include "checkpoint/whole.h"

typedef struct dataset_plan {
    const char *path;
    rs_shape shape;
    rs_h5_coding coding; /* without filters it is compact: its values lie in its header */
    const void *values;  /* if they are known already */
    bool is_by_columns;  /* the source stores its transpose, so its tiles come that way */
} dataset_plan;

typedef struct h5_writer {
    const char *description;
    const rs_run_state *run;
    RS_ARRAY(dataset_plan) datasets;
    unsigned filters;
    uint64_t bytes; /* of all values */
    rs_h5 *h5;
} h5_writer;

/* ---- Planning. ---- */

/* HDF5 gives '/' and '.' a meaning in paths. */
static void append_escaped(rs_text *path, const char *name) {
    for (const char *c = name; *c; c++) {
        if (*c == '%' || *c == '/' || (*c == '.' && c == name))
            rs_text_printf(path, "%%%02X", (unsigned)*c);
        else
            rs_text_append(path, c, 1);
    }
}

static rs_status add_dataset(h5_writer *w, dataset_plan dataset, rs_text *path, const char *name,
                             rs_error *err) {
    append_escaped(path, name);
    RS_TRY(rs_text_check(path, err));
    dataset.path = path->bytes;
    dataset.coding.grain = (rs_grain){1, 1};
    if (rs_shape_elements(&dataset.shape) > 1) {
        rs_shape chunk = rs_h5_chunk_shape(&dataset.shape);
        dataset.coding.grain = rs_h5_grain(&dataset.shape, &chunk);
        dataset.coding.filters = w->filters;
    }
    w->bytes += rs_shape_elements(&dataset.shape) * rs_dtype_size(dataset.coding.dtype);
    RS_PUSH(w->datasets, dataset, path->arena, err);
    return RS_OK;
}

static bool is_stored_transposed(const rs_metadata *source, size_t param, int slot) {
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(
        source, param, source->model.params.items[param].slots[slot].origin);
    return stored_boxes.count > 0 && stored_boxes.items[0].shard->is_transposed;
}

static rs_status plan_item(h5_writer *w, rs_plan *target, const rs_write_item *item,
                           rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_shard *shard = &metadata->layout.shards.items[item->shard];
    const rs_slot *slot = rs_write_item_slot(target, item);
    size_t index = w->datasets.count;
    if (shard->name[0] == '\0')
        return rs_fail(err, RS_EUNSUPPORTED, "HDF5 cannot hold a tensor whose name is empty");
    dataset_plan dataset = {
        .shape = rs_write_item_shape(target, item),
        .coding = {.dtype = slot->dtype},
        .values = slot->is_scalar ? &slot->bits : NULL,
        .is_by_columns =
            is_stored_transposed(target->source, shard->boxes.items[0].param, slot->origin),
    };
    rs_text path = {.arena = metadata->arena};
    append_escaped(&path, shard->name);
    rs_text_printf(&path, "/");
    RS_TRY(add_dataset(w, dataset, &path, metadata->model.slot_names[item->slot], err));
    if (!slot->is_scalar)
        *rs_metadata_grain(metadata, shard->boxes.items[0].param, item->slot) =
            w->datasets.items[index].coding.grain;
    return rs_plan_place(target, item, 0, index, err);
}

/* The files that a folder would get become datasets of bytes. */
static rs_status plan_attachments(h5_writer *w, rs_metadata *metadata, rs_error *err) {
    RS_EACH (attachment, metadata->attachments) {
        const char *bytes;
        RS_TRY(rs_attachment_read(&bytes, attachment, metadata->arena, err));
        dataset_plan dataset = {
            .shape = {1, {attachment->file->size}}, .coding = {.dtype = RS_U8}, .values = bytes};
        rs_text path = {.arena = metadata->arena};
        rs_text_printf(&path, "%s",
                       attachment->belonging == RS_OF_MODEL ? RS_H5_MODEL_FILES : RS_H5_RUN_FILES);
        RS_TRY(add_dataset(w, dataset, &path, attachment->name, err));
    }
    return RS_OK;
}

rs_status rs_h5_plan(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    h5_writer *w;
    RS_NEW(w, 1, metadata->arena, err);
    RS_NEW(metadata->grains, metadata->model.params.count * RS_MAX_SLOTS, metadata->arena, err);
    target->format_state = w;
    w->run = &metadata->run;
    w->filters = RS_H5_FLETCHER32;
    if (target->is_compressed)
        w->filters |= RS_H5_SHUFFLE | RS_H5_DEFLATE;
    RS_TRY(rs_whole_choose_attachments(target, RS_H5_MOST_ATTACHED_BYTES, err));
    RS_TRY(rs_whole_description(&w->description, target, err));
    for (size_t shard = 0; shard < metadata->layout.shards.count; shard++) {
        if (metadata->layout.shards.items[shard].is_alias)
            continue;
        for (rs_write_item item = {.shard = shard}; item.slot < metadata->model.slot_count;
             item.slot++)
            if (rs_write_item_slot(target, &item)->dtype != RS_NO_DTYPE)
                RS_TRY(plan_item(w, target, &item, err));
    }
    RS_TRY(plan_attachments(w, metadata, err));
    size_t file;
    uint64_t offset;
    RS_TRY(rs_plan_add_file(&file, target, "state.h5", err));
    return rs_file_plan_reserve(&offset, target->file_plans.items[file], w->bytes, err);
}

/* ---- Creating the datasets. Nothing records a time, so that equal state gives equal bytes. ----
 */

static rs_status create_groups(rs_h5_call *call, const char *path) {
    hid_t file = call->h5->id;
    RS_H5_LET(creation, call, H5Pcreate(H5P_GROUP_CREATE));
    RS_H5_TRY(call, H5Pset_obj_track_times(creation, false));
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, &call->arena, call->err, "%.*s", (int)(slash - path), path));
        if (H5Lexists(file, name, H5P_DEFAULT) <= 0)
            RS_TRY(rs_h5_own(call, H5Gcreate2(file, name, H5P_DEFAULT, creation, H5P_DEFAULT)));
    }
    return RS_OK;
}

static void copy_dims(hsize_t *out, const rs_shape *shape) {
    for (int axis = 0; axis < shape->ndim; axis++)
        out[axis] = shape->dims[axis];
}

static rs_status choose_storage(rs_h5_call *call, hid_t creation, const dataset_plan *p) {
    RS_H5_TRY(call, H5Pset_obj_track_times(creation, false));
    if (p->coding.filters == 0) {
        RS_H5_TRY(call, H5Pset_layout(creation, H5D_COMPACT));
        return RS_OK;
    }
    rs_shape chunk = rs_h5_chunk_shape(&p->shape);
    hsize_t dims[RS_MAX_DIMS];
    copy_dims(dims, &chunk);
    RS_H5_TRY(call, H5Pset_chunk(creation, chunk.ndim, dims));
    if (p->coding.filters & RS_H5_DEFLATE) {
        RS_H5_TRY(call, H5Pset_shuffle(creation));
        RS_H5_TRY(call, H5Pset_deflate(creation, RS_H5_DEFLATE_LEVEL));
    }
    RS_H5_TRY(call, H5Pset_fletcher32(creation));
    return RS_OK;
}

/* The library gives the chunk its place. If it wrote the bytes too, the size becomes 0. */
static rs_status place_coded(rs_h5_call *call, hid_t dataset, const dataset_plan *p,
                             rs_chunk *chunk) {
    rs_h5 *h5 = call->h5;
    hsize_t start[RS_MAX_DIMS];
    rs_h5_coordinates(start, &p->shape, chunk->rect.row, chunk->rect.col);
    h5->diverted = chunk->bytes;
    herr_t result = H5Dwrite_chunk(dataset, H5P_DEFAULT, 0, start, chunk->size, chunk->bytes);
    chunk->offset = h5->diverted_offset;
    chunk->size = h5->diverted ? 0 : chunk->size;
    h5->diverted = NULL;
    RS_H5_TRY(call, result);
    return RS_OK;
}

/* A chunk that is written again at the same size keeps its place. So the order in which
 * uncompressed chunks come later, and the size of their tiles, leave no trace in the file. */
static rs_status place_ahead(rs_h5_call *call, hid_t dataset, const dataset_plan *p) {
    rs_grain grain = p->coding.grain;
    uint64_t down = rs_divide_up(rs_shape_rows(&p->shape), grain.rows);
    uint64_t across = rs_divide_up(rs_shape_cols(&p->shape), grain.cols);
    rs_chunk blank = {.size = rs_h5_chunk_bytes(&p->coding) + RS_H5_CHECKSUM_BYTES};
    RS_NEW(blank.bytes, blank.size, &call->arena, call->err);
    for (uint64_t i = 0; i < down * across; i++) {
        rs_chunk chunk = blank;
        chunk.rect.row = grain.rows * (p->is_by_columns ? i % down : i / across);
        chunk.rect.col = grain.cols * (p->is_by_columns ? i / down : i % across);
        RS_TRY(place_coded(call, dataset, p, &chunk));
    }
    return RS_OK;
}

static rs_status create_dataset(rs_h5_call *call, void *state) {
    const dataset_plan *p = state;
    hid_t type = call->h5->types[p->coding.dtype];
    hsize_t dims[RS_MAX_DIMS];
    copy_dims(dims, &p->shape);
    RS_TRY(create_groups(call, p->path));
    RS_H5_LET(space, call, H5Screate_simple(p->shape.ndim, dims, NULL));
    RS_H5_LET(creation, call, H5Pcreate(H5P_DATASET_CREATE));
    RS_TRY(choose_storage(call, creation, p));
    RS_H5_LET(dataset, call,
              H5Dcreate2(call->h5->id, p->path, type, space, H5P_DEFAULT, creation, H5P_DEFAULT));
    if (p->values)
        RS_H5_TRY(call, H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, p->values));
    else if (p->coding.filters == RS_H5_FLETCHER32)
        RS_TRY(place_ahead(call, dataset, p));
    return RS_OK;
}

static rs_status write_attributes(rs_h5_call *call, void *state) {
    const h5_writer *w = state;
    return rs_h5_write_attributes(call, w->description, w->run);
}

/* Space is reserved for as much as the file is certain to take. */
static rs_status begin(rs_plan *target, rs_disk *disk, const char *path, rs_arena *arena,
                       rs_error *err) {
    h5_writer *w = target->format_state;
    rs_file *file;
    RS_TRY(rs_file_create(&file, disk, path, target->is_compressed ? 0 : w->bytes, err));
    RS_PUSH(target->metadata.files, file, target->metadata.arena, err);
    if (rs_h5_open(&w->h5, file, true, arena, err) || rs_h5_run(w->h5, write_attributes, w, err))
        return rs_wrap(err, "%s", target->metadata.path);
    RS_EACH (dataset, w->datasets)
        if (rs_h5_run(w->h5, create_dataset, dataset, err) != RS_OK)
            return rs_wrap(err, "dataset '%s'", dataset->path);
    return RS_OK;
}

/* ---- Chunks. ---- */

static const dataset_plan *dataset_of(const h5_writer *w, const rs_chunk *chunk) {
    return &w->datasets.items[chunk->stored_box->extents.items[0].offset];
}

static rs_status encode_all(const h5_writer *w, rs_chunk *chunks, size_t count, rs_arena *arena,
                            rs_error *err) {
    uint64_t largest = 0;
    for (size_t i = 0; i < count && (w->filters & RS_H5_DEFLATE); i++)
        largest = rs_max(largest, rs_h5_chunk_bytes(&dataset_of(w, &chunks[i])->coding));
    char *scratch;
    RS_NEW(scratch, 2 * largest, arena, err);
    for (size_t i = 0; i < count; i++)
        rs_h5_encode(&chunks[i], &dataset_of(w, &chunks[i])->coding, scratch);
    return RS_OK;
}

static rs_status encode(const rs_plan *target, rs_chunk *chunks, size_t count, rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, encode_all(target->format_state, chunks, count, &arena, err));
    return RS_OK;
}

/* Chunks of one dataset. */
typedef struct dataset_chunks {
    const dataset_plan *dataset;
    rs_chunk *items;
    size_t count;
} dataset_chunks;

static rs_status place_in_dataset(rs_h5_call *call, void *state) {
    const dataset_chunks *chunks = state;
    RS_H5_LET(dataset, call, H5Dopen2(call->h5->id, chunks->dataset->path, H5P_DEFAULT));
    hid_t type = call->h5->types[chunks->dataset->coding.dtype];
    RS_EACH (chunk, *chunks) {
        if (chunks->dataset->coding.filters != 0) {
            RS_TRY(place_coded(call, dataset, chunks->dataset, chunk));
        } else { /* compact values lie in the header, which the library writes */
            RS_H5_TRY(call, H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, chunk->bytes));
            chunk->size = 0;
        }
    }
    return RS_OK;
}

static int by_offset(const void *a, const void *b) {
    return rs_compare_u64(((const rs_chunk *)a)->offset, ((const rs_chunk *)b)->offset);
}

static rs_status place(const rs_plan *target, rs_chunk *chunks, size_t count, rs_error *err) {
    const h5_writer *w = target->format_state;
    for (size_t at = 0; at < count;) {
        dataset_chunks same = {.dataset = dataset_of(w, &chunks[at]), .items = &chunks[at]};
        for (; at < count && dataset_of(w, &chunks[at]) == same.dataset; at++)
            same.count++;
        if (rs_h5_run(w->h5, place_in_dataset, &same, err) != RS_OK)
            return rs_wrap(err, "dataset '%s'", same.dataset->path);
    }
    rs_sort(chunks, count, sizeof *chunks, by_offset);
    return RS_OK;
}

static rs_status finish(rs_plan *target, rs_error *err) {
    const h5_writer *w = target->format_state;
    return rs_h5_close(w->h5, err) == RS_OK ? RS_OK : rs_wrap(err, "%s", target->metadata.path);
}

const rs_encoder rs_h5_encoder = {
    .begin = begin, .encode = encode, .place = place, .finish = finish};
