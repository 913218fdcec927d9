#include "pickled.h"

#include "container/torch_save.h"
#include "family/binder.h"

#define SINGLE_NAME "pytorch_model.bin"
#define INDEX_NAME SINGLE_NAME ".index.json"

typedef struct pickled_reader {
    rs_source *source;
    const json_object *weight_map; /* NULL for one file */
    rs_stored_tensors stored_tensors;
    RS_ARRAY(rs_torch_tensor) tensors; /* one for each stored tensor */
    rs_map keys;
    rs_arena *scratch;
    rs_error *err;
} pickled_reader;

bool rs_pickled_weights_exist(const rs_source *source) {
    return rs_source_has(source, SINGLE_NAME) || rs_source_has(source, INDEX_NAME);
}

static rs_status read_file(pickled_reader *r, const char *name) {
    rs_torch_archive archive;
    size_t first = r->tensors.count;
    RS_TRY(rs_torch_open(&archive, r->source, name, r->scratch, r->err));
    for (size_t i = 0; i < rs_py_length(archive.root); i++) {
        const char *key = rs_py_string(rs_py_key_at(archive.root, i));
        rs_torch_tensor tensor;
        if (!key || rs_map_get(&r->keys, key) != RS_NONE ||
            (r->weight_map && !rs_same(rs_json_string(rs_json_get(r->weight_map, key)), name)))
            return rs_fail(r->err, RS_ECORRUPT, "%s holds '%s', which does not belong there",
                           archive.file->path, key ? key : "");
        RS_TRY(rs_torch_tensor_of(&tensor, &archive, rs_py_at(archive.root, i), key, r->err));
        rs_stored_tensor stored = {
            .name = key, .shape = tensor.shape, .has_shape = true, .path = archive.file->path};
        for (size_t earlier = r->tensors.count; earlier-- > first;)
            if (rs_torch_same_tensor(&tensor, &r->tensors.items[earlier]))
                stored.same_as = r->stored_tensors.items[earlier].name;
        RS_TRY(rs_map_put(&r->keys, key, 0, r->scratch, r->err));
        RS_PUSH(r->stored_tensors, stored, r->scratch, r->err);
        RS_PUSH(r->tensors, tensor, r->scratch, r->err);
    }
    return RS_OK;
}

static rs_status read_shards(pickled_reader *r) {
    json_object *index;
    rs_map files = {0};
    RS_TRY(rs_source_json(&index, r->source, INDEX_NAME, r->scratch, r->err));
    r->weight_map = rs_json_get(index, "weight_map");
    RS_JSON_EACH (entry, r->weight_map) {
        const char *name = rs_json_string(entry.value);
        if (name && rs_map_get(&files, name) == RS_NONE) {
            RS_TRY(rs_map_put(&files, name, 0, r->scratch, r->err));
            RS_TRY(read_file(r, name));
        }
        if (rs_map_get(&r->keys, entry.key) == RS_NONE)
            return rs_fail(r->err, RS_ECORRUPT, "%s/" INDEX_NAME " puts '%s' in %s, which lacks it",
                           r->source->folder, entry.key, name ? name : "no file");
    }
    return RS_OK;
}

rs_status rs_pickled_weights_read(rs_source *source, const char *name, rs_arena *scratch,
                                  rs_error *err) {
    name = name ? name : SINGLE_NAME;
    pickled_reader r = {.source = source, .scratch = scratch, .err = err};
    rs_torch_placer placer = {.metadata = source->metadata};
    RS_TRY(rs_source_has(source, name) ? read_file(&r, name) : read_shards(&r));
    RS_TRY(rs_bind(rs_source_binding(source, RS_CANONICAL), &r.stored_tensors, err));
    for (size_t i = 0; i < r.stored_tensors.count; i++) {
        const rs_stored_tensor *stored = &r.stored_tensors.items[i];
        if (stored->shard != RS_NONE && !stored->same_as)
            RS_TRY(
                rs_torch_place(&placer, stored->shard, RS_WEIGHT, &r.tensors.items[i], NULL, err));
    }
    return RS_OK;
}
