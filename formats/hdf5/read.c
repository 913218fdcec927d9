/* Making the metadata of a file. An extent's offset is the index of its dataset. */
#include "archive.h"

#include "checkpoint/attachments.h"
#include "checkpoint/whole.h"
#include "container/items.h"
#include "store/folder.h"

#include <stdlib.h>

#define STACKED_ELEMENTS_AT_ONCE (UINT64_C(1) << 20)

typedef struct h5_reader {
    rs_source *source; /* only while the headers are read */
    bool trusts_replicas;
    rs_h5 *h5;
    rs_h5_datasets datasets;
    const char *description;
    json_object *attributes;
    rs_stored_tensors stored_tensors;
    rs_map tensors_by_name; /* names to stored tensors */
    uint64_t attached_bytes;
} h5_reader;

/* ---- Values. ---- */

/* Loads a rectangle of a stack's matrix, whose rows have `width` elements. The dataset's own rows
 * are whole experts, so each group of rows is loaded as a flat range of it. */
static rs_status load_stacked(const rs_matrix *values, const h5_reader *r,
                              const rs_h5_dataset *dataset, uint64_t width, rs_rect rect,
                              rs_arena *scratch, rs_error *err) {
    uint64_t most_rows = rs_min(rs_divide_up(STACKED_ELEMENTS_AT_ONCE, width), rect.rows);
    size_t size = rs_dtype_size(values->dtype);
    char *flat;
    RS_NEW(flat, most_rows * width * size, scratch, err);
    for (uint64_t done = 0; done < rect.rows; done += most_rows) {
        rs_rect rows = rect;
        rows.row += done;
        rows.rows = rs_min(most_rows, rect.rows - done);
        uint64_t begin = rows.row * width;
        uint64_t end = begin + rows.rows * width;
        for (uint64_t at = begin; at < end;) {
            rs_rect part = rs_rect_of_range(at, end, rs_shape_cols(&dataset->array.shape));
            rs_matrix loaded =
                rs_dense(flat + (at - begin) * size, values->dtype, part.rows, part.cols);
            RS_TRY(rs_h5_load(&loaded, r->h5, dataset, part, err));
            at += rs_rect_area(part);
        }
        rs_rect whole_rows = {.row = rows.row, .rows = rows.rows, .cols = width};
        rs_matrix all = rs_dense(flat, values->dtype, whole_rows.rows, whole_rows.cols);
        rs_matrix from = rs_part_of(&all, whole_rows, rows);
        rs_matrix to = rs_part_of(values, rect, rows);
        rs_matrix_copy(&to, &from);
    }
    return RS_OK;
}

/* `rect` is of the shard's matrix, and spans the gaps of an interleaved box. */
static rs_status load_spanned(const rs_matrix *values, const h5_reader *r,
                              const rs_stored_box *stored_box, rs_rect rect, rs_arena *scratch,
                              rs_error *err) {
    const rs_h5_dataset *dataset = &r->datasets.items[stored_box->extents.items[0].offset];
    uint64_t width = stored_box->shard->width;
    rs_matrix spanned = *values;
    if (stored_box->box->gap) {
        spanned = rs_dense(NULL, values->dtype, rect.rows, rect.cols);
        RS_NEW(spanned.data, rs_rect_area(rect) * rs_dtype_size(spanned.dtype), scratch, err);
    }
    RS_TRY(width ? load_stacked(&spanned, r, dataset, width, rect, scratch, err)
                 : rs_h5_load(&spanned, r->h5, dataset, rect, err));
    if (stored_box->box->gap) {
        spanned = rs_without_gaps(spanned, values);
        rs_matrix_copy(values, &spanned);
    }
    return RS_OK;
}

static rs_status load_stored_box(const rs_metadata *metadata, const rs_stored_box *stored_box,
                                 const rs_matrix *values, rs_rect rect, rs_error *err) {
    const h5_reader *r = metadata->provider_state;
    rs_matrix stored = stored_box->shard->is_transposed ? rs_matrix_transposed(*values) : *values;
    rect = rs_box_stored(stored_box->shard, stored_box->box, rect);
    RS_TRY_IN_SCRATCH(scratch, load_spanned(&stored, r, stored_box, rect, &scratch, err));
    return RS_OK;
}

/* A file of another writer may hold a tied weight under both of its names. */
static rs_status compare_stored_box(const rs_metadata *metadata, const rs_stored_box *stored_box,
                                    const rs_matrix *values, rs_rect rect, rs_arena *scratch,
                                    rs_error *err) {
    rs_matrix copy = rs_dense(NULL, values->dtype, rect.rows, rect.cols);
    RS_NEW(copy.data, rs_rect_area(rect) * rs_dtype_size(copy.dtype), scratch, err);
    RS_TRY(load_stored_box(metadata, stored_box, &copy, rect, err));
    if (rs_matrix_compare(values, &copy).count == 0)
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "%s: '%s' is tied to '%s', but their %s differs; --replicas first takes the "
                   "first copy",
                   metadata->path, stored_box->shard->name,
                   metadata->model.params.items[stored_box->box->param].name,
                   metadata->model.slot_names[stored_box->slot]);
}

static rs_status provide(const rs_metadata *metadata, const rs_matrix *values, size_t param,
                         int slot, rs_rect rect, rs_error *err) {
    const h5_reader *r = metadata->provider_state;
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(metadata, param, slot);
    RS_EACH (stored_box, stored_boxes) {
        rs_rect part = rs_rect_overlap(stored_box->box->rect, rect);
        if (rs_rect_area(part) == 0)
            continue;
        rs_matrix wanted = rs_part_of(values, rect, part);
        if (!stored_box->is_replica)
            RS_TRY(load_stored_box(metadata, stored_box, &wanted, part, err));
        else if (!r->trusts_replicas)
            RS_TRY_IN_SCRATCH(
                scratch, compare_stored_box(metadata, stored_box, &wanted, part, &scratch, err));
    }
    return RS_OK;
}

static rs_status load_whole(void *bytes, const h5_reader *r, const rs_h5_dataset *dataset,
                            rs_error *err) {
    const rs_array *array = &dataset->array;
    rs_rect rect = rs_shape_rect(&array->shape);
    rs_matrix values = rs_dense(bytes, array->dtype, rect.rows, rect.cols);
    return rs_h5_load(&values, r->h5, dataset, rect, err);
}

/* ---- Names. ---- */

static rs_status unescape(const char **out, const char *text, size_t size, rs_arena *arena,
                          rs_error *err) {
    char *name;
    RS_NEW(name, size + 1, arena, err);
    *out = name;
    for (size_t i = 0; i < size; i++) {
        bool is_escape = text[i] == '%' && i + 2 < size && text[i + 1] == '2' &&
                         strchr("5EF", text[i + 2]) != NULL;
        *name = text[i];
        if (is_escape) {
            *name = (char)strtol((char[]){'2', text[i + 2], '\0'}, NULL, 16);
            i += 2;
        }
        name++;
    }
    return RS_OK;
}

/* A dataset in the root is a weight. */
static rs_status split_path(const char **name, int *slot, h5_reader *r, const char *path,
                            rs_error *err) {
    rs_metadata *metadata = r->source->metadata;
    const char *slash = strrchr(path, '/');
    const char *last = slash ? slash + 1 : "weight";
    const char *slot_name;
    RS_TRY(
        unescape(name, path, slash ? (size_t)(slash - path) : strlen(path), metadata->arena, err));
    RS_TRY(unescape(&slot_name, last, strlen(last), metadata->arena, err));
    if (rs_model_slot(slot, &metadata->model, slot_name, metadata->arena, err) != RS_OK)
        return rs_wrap(err, "%s: '%s' is read as <name>/<slot>", metadata->path, path);
    return RS_OK;
}

static bool is_attachment(const rs_h5_dataset *dataset) {
    return rs_starts_with(dataset->array.key, RS_H5_MODEL_FILES) ||
           rs_starts_with(dataset->array.key, RS_H5_RUN_FILES);
}

/* ---- The metadata. ---- */

static rs_status attach(h5_reader *r, const rs_h5_dataset *dataset, rs_error *err) {
    rs_metadata *metadata = r->source->metadata;
    const char *key = dataset->array.key;
    const char *last = strrchr(key, '/') + 1;
    uint64_t size = rs_array_bytes(&dataset->array);
    rs_attachment attachment = {0};
    attachment.belonging = rs_starts_with(key, RS_H5_RUN_FILES) ? RS_OF_RUN : RS_OF_MODEL;
    RS_TRY(unescape(&attachment.name, last, strlen(last), metadata->arena, err));
    if (!rs_path_is_confined(attachment.name))
        return rs_fail(err, RS_ECORRUPT, "%s: '%s' names a file outside the checkpoint",
                       metadata->path, key);
    r->attached_bytes += size;
    if (r->attached_bytes > RS_H5_MOST_ATTACHED_BYTES)
        return rs_fail(err, RS_EUNSUPPORTED, "%s: its attached files pass the limit of %s",
                       metadata->path, rs_bytes_label(RS_H5_MOST_ATTACHED_BYTES).text);
    char *bytes;
    const char *path;
    RS_NEW(bytes, size + 1, metadata->arena, err);
    RS_TRY(load_whole(bytes, r, dataset, err));
    RS_TRY(rs_path_join(&path, metadata->path, key, metadata->arena, err));
    RS_TRY(rs_file_in_memory(&attachment.file, r->source->disk, path, bytes, size, err));
    RS_PUSH(metadata->attachments, attachment, metadata->arena, err);
    return RS_OK;
}

static rs_status list_tensor(h5_reader *r, const rs_h5_dataset *dataset, rs_error *err) {
    rs_metadata *metadata = r->source->metadata;
    rs_stored_tensor stored = {
        .shape = dataset->array.shape, .has_shape = true, .path = metadata->path};
    int slot;
    RS_TRY(split_path(&stored.name, &slot, r, dataset->array.key, err));
    if (slot > RS_MASTER || rs_map_get(&r->tensors_by_name, stored.name) != RS_NONE)
        return RS_OK;
    RS_TRY(rs_map_put(&r->tensors_by_name, stored.name, r->stored_tensors.count, metadata->arena,
                      err));
    RS_PUSH(r->stored_tensors, stored, metadata->arena, err);
    return RS_OK;
}

static rs_status add_dataset(h5_reader *r, const rs_h5_dataset *dataset, rs_error *err) {
    rs_metadata *metadata = r->source->metadata;
    const char *name;
    int slot;
    RS_TRY(split_path(&name, &slot, r, dataset->array.key, err));
    size_t index = rs_map_get(&r->tensors_by_name, name);
    if (index == RS_NONE)
        return rs_fail(err, RS_ECORRUPT, "%s holds '%s', but no weight or master for it",
                       metadata->path, dataset->array.key);
    rs_stored_array stored =
        rs_array_as_stored(&dataset->array, 0, r->stored_tensors.items[index].shard, slot);
    if (stored.shard == RS_NONE)
        return RS_OK;
    const rs_shard *shard = &metadata->layout.shards.items[stored.shard];
    uint64_t bits = 0;
    stored.scalar = &bits;
    if (rs_shape_elements(&stored.shape) == 1)
        RS_TRY(load_whole(&bits, r, dataset, err));
    RS_TRY(rs_whole_add(r->source, &stored, err));
    if (rs_shape_elements(&stored.shape) > 1 && shard->boxes.count == 1 && !shard->is_transposed &&
        !shard->width)
        *rs_metadata_grain(metadata, shard->boxes.items[0].param, slot) = dataset->coding.grain;
    return RS_OK;
}

static rs_status read_attributes(rs_h5_call *call, void *state) {
    h5_reader *r = state;
    return rs_h5_read_attributes(&r->description, &r->attributes, call, r->source->metadata->arena);
}

static rs_status open_archive(h5_reader *r, rs_error *err) {
    rs_arena *arena = r->source->metadata->arena;
    RS_TRY(rs_h5_open(&r->h5, r->source->file, false, arena, err));
    RS_TRY(rs_h5_run(r->h5, read_attributes, r, err));
    return rs_h5_list(&r->datasets, r->h5, arena, err);
}

rs_status rs_h5_read(rs_source *source, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    h5_reader *r;
    RS_NEW(r, 1, metadata->arena, err);
    r->source = source;
    metadata->provide = provide;
    r->trusts_replicas = r->source->options->trusts_replicas;
    metadata->provider_state = r;
    if (open_archive(r, err) != RS_OK)
        return rs_wrap(err, "%s", metadata->path);
    RS_EACH (dataset, r->datasets)
        RS_TRY(is_attachment(dataset) ? attach(r, dataset, err) : list_tensor(r, dataset, err));
    RS_TRY(rs_whole_bind(source, r->description, &r->stored_tensors, err));
    RS_EACH (attachment, metadata->attachments)
        rs_attachment_from_json(attachment, source->attachments);
    rs_run_state_init(&metadata->run); /* the description's copy would undo a deletion */
    rs_run_state_from_json(&metadata->run, r->attributes);
    RS_NEW(metadata->grains, metadata->model.params.count * RS_MAX_SLOTS, metadata->arena, err);
    metadata->has_checksums = true;
    RS_EACH (dataset, r->datasets) {
        metadata->has_checksums &= dataset->has_checksums;
        if (!is_attachment(dataset))
            RS_TRY(add_dataset(r, dataset, err));
    }
    rs_metadata_derive_weights(metadata, RS_BF16);
    r->source = NULL;
    return RS_OK;
}
