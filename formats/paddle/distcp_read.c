#include "distcp.h"

#include "checkpoint/read_ahead.h"
#include "container/pickle.h"
#include "container/safetensors.h"
#include "store/folder.h"

#include <fnmatch.h>
#include <stdlib.h>

#define DATA_SUFFIX ".distcp"
#define CLASSES(module)                                                                            \
    module " Metadata", module " LocalTensorMetadata", module " LocalTensorIndex"

static const char *const metadata_classes[] = {
    CLASSES("paddle.distributed.checkpoint.metadata"), /* up to Paddle 3.1 */
    CLASSES("paddle.distributed.flex_checkpoint.dcp.metadata"),
    NULL,
};

typedef struct data_file {
    size_t file;
    RS_ARRAY(rs_array) arrays;
    rs_map by_key;
    rs_names static_names; /* (arrays), or none */
} data_file;

typedef struct distcp_loader {
    rs_source *source;
    const char *folder; /* inside the source, or NULL */
    rs_names names;     /* in that folder */
    rs_file *metadata;
    const char *path; /* of that */
    rs_names storage; /* file names */
    rs_map by_place;  /* to storage */
    RS_ARRAY(data_file) files;
    rs_map by_name; /* to files */
    rs_arena *arena;
    rs_error *err;
} distcp_loader;

const char *rs_distcp_find_metadata(const rs_names *names) {
    const char *best = NULL;
    RS_EACH (name, *names) {
        size_t digits = strspn(*name, "0123456789");
        if (digits > 0 && rs_same(*name + digits, ".metadata") &&
            (!best || strtoull(*name, NULL, 10) > strtoull(best, NULL, 10)))
            best = *name;
    }
    return best;
}

static rs_status use_file(size_t *file, distcp_loader *l, const char *name) {
    if (l->folder)
        RS_TRY(rs_path_join(&name, l->folder, name, l->arena, l->err));
    if (rs_ends_with(name, ".metadata"))
        return rs_source_use(file, l->source, name, l->err);
    rs_header_scan *scan =
        rs_ends_with(name, ".safetensors") ? rs_safetensors_scan : rs_pickle_scan;
    return rs_source_use_header(file, l->source, name, scan, l->err);
}

/* ---- Data files. ---- */

static rs_status add_array(data_file *data, distcp_loader *l, rs_array array, const char *key) {
    RS_TRY(rs_arena_printf(&array.key, l->arena, l->err, "%s", key));
    array.dtype = array.dtype == RS_U16 ? RS_BF16 : array.dtype;
    RS_TRY(rs_map_put(&data->by_key, array.key, data->arrays.count, l->arena, l->err));
    RS_PUSH(data->arrays, array, l->arena, l->err);
    return RS_OK;
}

static rs_status list_pickled(data_file *data, distcp_loader *l, rs_file *file, rs_arena *scratch) {
    static const char *const no_classes[] = {NULL};
    rs_py *top;
    RS_TRY(rs_pickle_load(&top, file, no_classes, scratch, l->err));
    for (size_t i = 0; rs_py_key_at(top, i); i++) {
        const char *key = rs_py_string(rs_py_key_at(top, i));
        const rs_py *value = rs_py_at(top, i);
        rs_array array;
        if (!key || !rs_py_is_array(value))
            continue;
        if (rs_py_array(&array, value, l->err) != RS_OK)
            return rs_wrap(l->err, "%s: '%s'", file->path, key);
        RS_TRY(add_array(data, l, array, key));
        RS_PUSH(data->static_names, NULL, l->arena, l->err);
    }
    const rs_py *table = l->folder ? NULL : rs_py_get(top, RS_NAME_TABLE);
    for (size_t i = 0; rs_py_string(rs_py_key_at(table, i)); i++) {
        size_t index = rs_map_get(&data->by_key, rs_py_string(rs_py_key_at(table, i)));
        if (index != RS_NONE && rs_py_string(rs_py_at(table, i)))
            RS_TRY(rs_arena_printf(&data->static_names.items[index], l->arena, l->err, "%s",
                                   rs_py_string(rs_py_at(table, i))));
    }
    return RS_OK;
}

static rs_status list_arrays(data_file *data, distcp_loader *l, rs_arena *scratch) {
    rs_file *file = l->source->metadata->files.items[data->file];
    if (!rs_ends_with(file->path, ".safetensors"))
        return list_pickled(data, l, file, scratch);
    rs_safetensors contents;
    RS_TRY(rs_safetensors_load(&contents, file, scratch, l->err));
    RS_EACH (array, contents.arrays)
        RS_TRY(add_array(data, l, *array, array->key));
    return RS_OK;
}

/* With safetensors=True the metadata still names .distcp files. */
static rs_status name_on_disk(const char **out, distcp_loader *l, const char *name) {
    *out = name;
    if (!rs_ends_with(name, DATA_SUFFIX))
        return RS_OK;
    const char *other;
    RS_TRY(rs_arena_printf(&other, l->arena, l->err, "%.*s.safetensors",
                           (int)(strlen(name) - strlen(DATA_SUFFIX)), name));
    RS_EACH (present, l->names) {
        if (rs_same(*present, name))
            return RS_OK;
        *out = rs_same(*present, other) ? other : *out;
    }
    return RS_OK;
}

static rs_status find_data(const data_file **out, distcp_loader *l, const char *name) {
    size_t index = rs_map_get(&l->by_name, name);
    if (index == RS_NONE) {
        data_file data = {0};
        index = l->files.count;
        RS_TRY(rs_map_put(&l->by_name, name, index, l->arena, l->err));
        RS_TRY(name_on_disk(&name, l, name));
        RS_TRY(use_file(&data.file, l, name));
        RS_TRY_IN_SCRATCH(scratch, list_arrays(&data, l, &scratch));
        RS_PUSH(l->files, data, l->arena, l->err);
    }
    *out = &l->files.items[index];
    return RS_OK;
}

/* ---- The metadata. ---- */

static bool is_true(const rs_py *value) {
    return value && value->kind == RS_PY_BOOL && value->integer;
}

static bool parse_numbers(uint64_t *out, const rs_py *tuple, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int64_t number;
        if (!rs_py_integer(&number, rs_py_at(tuple, i)) || number < 0 ||
            (uint64_t)number > RS_MAX_ELEMENTS)
            return false;
        out[i] = number;
    }
    return rs_py_length(tuple) == count;
}

static rs_status fail_malformed(distcp_loader *l, const char *key) {
    return rs_fail(l->err, RS_ECORRUPT, "%s: the entry for '%s' is malformed", l->path,
                   key ? key : "a tensor");
}

/* Reads the fields that a part and its storage index share, and gives a text of them. */
static rs_status parse_place(const char **out, rs_dist_part *part, distcp_loader *l,
                             const char *key, const rs_py *fields) {
    const rs_py *offset = rs_py_get(fields, "global_offset");
    size_t axes = rs_py_length(offset);
    uint64_t range[2] = {0};
    part->is_flat = is_true(rs_py_get(fields, "is_flattened"));
    if (!key || axes > RS_MAX_DIMS || !parse_numbers(part->box.offset, offset, axes) ||
        (part->is_flat && !parse_numbers(range, rs_py_get(fields, "flattened_range"), 2)) ||
        range[0] > range[1])
        return fail_malformed(l, key);
    part->begin = range[0];
    part->count = range[1] - range[0];
    rs_text place = {.arena = l->arena};
    for (size_t axis = 0; axis < axes; axis++)
        rs_text_printf(&place, "%" PRIu64 " ", part->box.offset[axis]);
    rs_text_printf(&place, "%" PRIu64 ":%" PRIu64 " %s", range[0], range[1], key);
    *out = rs_text_string(&place);
    return rs_text_check(&place, l->err);
}

static rs_status index_storage(distcp_loader *l, const rs_py *storage) {
    for (size_t i = 0; rs_py_key_at(storage, i); i++) {
        const rs_py *index = rs_py_key_at(storage, i);
        const char *key = rs_py_string(rs_py_get(index, "tensor_key"));
        const char *name = rs_py_string(rs_py_at(storage, i));
        const char *place;
        int64_t replica;
        if (rs_py_integer(&replica, rs_py_get(index, "replica_id")) && replica != 0)
            continue;
        RS_TRY(parse_place(&place, &(rs_dist_part){0}, l, key, index));
        if (!name)
            return fail_malformed(l, key);
        RS_TRY(rs_map_put(&l->by_place, place, l->storage.count, l->arena, l->err));
        RS_PUSH(l->storage, name, l->arena, l->err);
    }
    return RS_OK;
}

static rs_status locate(rs_dist_part *part, distcp_loader *l, const char *key, const char *place) {
    size_t index = rs_map_get(&l->by_place, place);
    if (index == RS_NONE)
        return rs_fail(l->err, RS_ECORRUPT, "%s names no file for a piece of '%s'", l->path, key);
    const data_file *data = NULL;
    RS_TRY(find_data(&data, l, l->storage.items[index]));
    const char *path = l->source->metadata->files.items[data->file]->path;
    rs_shape expected = part->is_flat ? (rs_shape){1, {part->count}} : part->box.shape;
    index = rs_map_get(&data->by_key, key);
    if (index == RS_NONE || !rs_shape_equal(&data->arrays.items[index].shape, &expected))
        return rs_fail(l->err, RS_ECORRUPT,
                       "%s has no '%s' of shape %s, which %s puts there; they are from different "
                       "checkpoints",
                       path, key, rs_shape_label(&expected).text, l->path);
    part->file = data->file;
    part->static_name = data->static_names.count > 0 ? data->static_names.items[index] : NULL;
    part->array = data->arrays.items[index];
    return RS_OK;
}

/* Older metadata gives no global shape, so a tensor reaches as far as its parts. */
static bool grow_shape(rs_dist_tensor *tensor, const rs_dist_box *box, const rs_py *fields) {
    rs_shape stated;
    rs_shape grown = {0};
    bool is_stated = rs_py_shape(&stated, rs_py_get(fields, "global_shape"));
    bool is_first = tensor->parts.count == 0;
    for (int axis = 0; axis < box->shape.ndim; axis++) {
        uint64_t end = rs_max(box->offset[axis] + box->shape.dims[axis], tensor->shape.dims[axis]);
        if (!rs_shape_push(&grown, is_stated ? rs_max(end, stated.dims[axis]) : end))
            return false;
    }
    bool agrees = (is_first || grown.ndim == tensor->shape.ndim) &&
                  (!is_stated || rs_shape_equal(&grown, &stated));
    tensor->shape = grown;
    return agrees;
}

static rs_status add_part(rs_dist_tensor *tensor, distcp_loader *l, const rs_py *fields) {
    rs_dist_part part = {0};
    const char *place;
    RS_TRY(parse_place(&place, &part, l, tensor->key, fields));
    if (!rs_py_shape(&part.box.shape, rs_py_get(fields, "local_shape")) ||
        (size_t)part.box.shape.ndim != rs_py_length(rs_py_get(fields, "global_offset")) ||
        part.begin + part.count > rs_shape_elements(&part.box.shape) ||
        !grow_shape(tensor, &part.box, fields))
        return fail_malformed(l, tensor->key);
    part.count = part.is_flat ? part.count : rs_shape_elements(&part.box.shape);
    if (part.count == 0 && rs_shape_elements(&tensor->shape) > 0)
        return RS_OK;
    RS_TRY(locate(&part, l, tensor->key, place));
    const char *dtype = rs_py_string(rs_py_get(fields, "dtype"));
    rs_dtype stated = dtype ? rs_dtype_parse(dtype, RS_SPELL_LONG) : part.array.dtype;
    if (stated != part.array.dtype && !(stated == RS_U16 && part.array.dtype == RS_BF16))
        return rs_fail(l->err, RS_ECORRUPT, "%s holds '%s' as %s, but %s says %s",
                       l->source->metadata->files.items[part.file]->path, tensor->key,
                       rs_dtype_name(part.array.dtype), l->path, dtype);
    RS_PUSH(tensor->parts, part, l->arena, l->err);
    return RS_OK;
}

static rs_status load_metadata(rs_py **out, distcp_loader *l) {
    const char *path = l->source->folder;
    size_t file;
    if (l->folder)
        RS_TRY(rs_path_join(&path, path, l->folder, l->arena, l->err));
    if (l->folder && !rs_source_has(l->source, l->folder))
        return rs_fail(l->err, RS_ECORRUPT, "%s is missing", path);
    RS_TRY(rs_source_list(&l->names, l->source, l->folder, l->err));
    const char *name = rs_distcp_find_metadata(&l->names);
    if (!name)
        return rs_fail(l->err, RS_ECORRUPT, "%s/0.metadata is missing", path);
    RS_TRY(use_file(&file, l, name));
    l->metadata = l->source->metadata->files.items[file];
    l->path = l->metadata->path;
    return rs_pickle_load(out, l->metadata, metadata_classes, l->arena, l->err);
}

/* The files of ranks without parts, and those of earlier ids, are no part of the state. */
static rs_status ignore_unlisted(distcp_loader *l) {
    RS_EACH (listed, l->names) {
        const char *name = *listed;
        if (fnmatch("[0-9]*_[0-9]*.distcp", name, 0) != 0 &&
            fnmatch("[0-9]*.metadata", name, 0) != 0 &&
            fnmatch("[0-9]*_[0-9]*.safetensors", name, 0) != 0)
            continue;
        if (l->folder)
            RS_TRY(rs_path_join(&name, l->folder, name, l->arena, l->err));
        RS_TRY(rs_source_ignore(l->source, name, l->err));
    }
    return RS_OK;
}

static rs_status keep_paths(rs_dist_style *style, distcp_loader *l, const rs_py *mapping) {
    rs_arena *arena = l->source->metadata->arena;
    for (size_t i = 0; rs_py_string(rs_py_key_at(mapping, i)); i++) {
        const char *key = rs_py_string(rs_py_key_at(mapping, i));
        const rs_py *path = rs_py_at(mapping, i);
        rs_text pickled = {.arena = arena};
        if (rs_py_length(path) == 1 && rs_same(rs_py_string(rs_py_at(path, 0)), key))
            continue;
        rs_pickle_copier copier = {.pickle = &pickled, .file = l->metadata, .arena = l->arena};
        RS_TRY(rs_pickle_copy(&copier, path, l->err));
        RS_TRY(rs_arena_printf(&key, arena, l->err, "%s", key));
        RS_TRY(rs_map_put(&style->by_key, key, style->paths.count, arena, l->err));
        RS_PUSH(style->paths, pickled, arena, l->err);
    }
    return RS_OK;
}

static rs_status find_style(rs_dist_style *style, distcp_loader *l, const rs_py *top) {
    const rs_metadata *metadata = l->source->metadata;
    const rs_py *part = rs_py_at(rs_py_at(rs_py_get(top, "state_dict_metadata"), 0), 0);
    const char *callee = rs_py_callee(top);
    if (!callee || l->files.count == 0)
        return RS_OK;
    style->has_dtypes = rs_py_get(part, "dtype") != NULL;
    style->has_ranges = rs_py_get(part, "global_shape") != NULL;
    style->is_safetensors =
        rs_ends_with(metadata->files.items[l->files.items[0].file]->path, ".safetensors");
    RS_TRY(keep_paths(style, l, rs_py_get(top, "flat_mapping")));
    return rs_arena_printf(&style->module, metadata->arena, l->err, "%.*s",
                           (int)strcspn(callee, " "), callee);
}

static void measure_paths(rs_dist_tensors *all, const rs_map *by_key, const rs_py *mapping) {
    for (size_t i = 0; rs_py_string(rs_py_key_at(mapping, i)); i++) {
        const char *key = rs_py_string(rs_py_key_at(mapping, i));
        const rs_py *path = rs_py_at(mapping, i);
        const char *own = rs_py_string(rs_py_at(path, rs_py_length(path) - 1));
        size_t index = rs_map_get(by_key, key);
        if (index != RS_NONE && own && rs_ends_with(key, own))
            all->items[index].path_length = strlen(key) - strlen(own);
    }
}

rs_status rs_distcp_load(rs_dist_tensors *out, rs_dist_style *style, rs_source *source,
                         const char *folder, rs_arena *arena, rs_error *err) {
    distcp_loader l = {source, folder, .arena = arena, .err = err};
    rs_py *top;
    rs_map by_key = {0};
    *out = (rs_dist_tensors){0};
    RS_TRY(load_metadata(&top, &l));
    const rs_py *listed = rs_py_get(top, "state_dict_metadata");
    if (!listed || listed->kind != RS_PY_DICT)
        return rs_fail(err, RS_ECORRUPT, "%s is not the metadata of a distributed checkpoint",
                       l.path);
    RS_TRY(index_storage(&l, rs_py_get(top, "storage_metadata")));
    for (size_t i = 0; i < rs_py_length(listed); i++) {
        rs_dist_tensor tensor = {.key = rs_py_string(rs_py_key_at(listed, i)), .path = l.path};
        const rs_py *parts = rs_py_at(listed, i);
        for (size_t j = 0; j < rs_py_length(parts); j++)
            RS_TRY(add_part(&tensor, &l, rs_py_at(parts, j)));
        if (tensor.parts.count == 0)
            return fail_malformed(&l, tensor.key);
        tensor.static_name = tensor.parts.items[0].static_name;
        RS_TRY(rs_map_put(&by_key, tensor.key, out->count, arena, err));
        RS_PUSH(*out, tensor, arena, err);
    }
    measure_paths(out, &by_key, rs_py_get(top, "flat_mapping"));
    RS_TRY(ignore_unlisted(&l));
    return style ? find_style(style, &l, top) : RS_OK;
}
