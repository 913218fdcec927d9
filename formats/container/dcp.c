/* Reading and writing the .metadata pickle of a DCP folder, and the archives that it points to. */
#include "container/dcp.h"

#include "chunk_headers.h"

#include <stdio.h>

#define MODULE "torch.distributed.checkpoint.metadata"
#define OLD_MODULE "torch.distributed._shard.sharded_tensor.metadata"

/* ---- Reading. ---- */

static rs_status fail_malformed(const rs_state_tree *dcp, const char *key, rs_error *err) {
    return rs_fail(err, RS_ECORRUPT, "%s is damaged: its record of '%s' is malformed", dcp->path,
                   key ? key : "");
}

static bool is_instance(const rs_py *value, const char *class) {
    return rs_py_callee(value) && rs_ends_with(rs_py_callee(value), class);
}

static rs_status add_entry(rs_state_tree *dcp, const char *key, const rs_py *record,
                           rs_arena *scratch, rs_error *err) {
    rs_state_entry entry = {
        .key = key, .record = record, .is_tensor = is_instance(record, " TensorStorageMetadata")};
    const rs_py *properties = rs_py_get(record, "properties");
    if (!key || rs_state_find(dcp, key))
        return fail_malformed(dcp, key, err);
    const rs_py *size = rs_py_get(record, "size");
    if (rs_py_callee(size) && rs_py_length(rs_py_at(size->object.arguments, 0)) > RS_MAX_DIMS)
        return rs_fail(err, RS_EUNSUPPORTED, "%s: '%s' has more than %d axes", dcp->path, key,
                       RS_MAX_DIMS);
    if (entry.is_tensor ? !rs_py_shape(&entry.shape, size)
                        : !is_instance(record, " BytesStorageMetadata"))
        return fail_malformed(dcp, key, err);
    if (rs_py_callee(properties))
        entry.dtype = rs_torch_dtype(rs_py_at(properties->object.state, 0));
    dcp->has_old_classes |= rs_same(rs_py_callee(properties), OLD_MODULE " TensorProperties");
    return rs_state_add(dcp, entry, scratch, err);
}

typedef struct dcp_loader {
    rs_state_tree *dcp;
    const rs_step_folder *folder;
    rs_map files; /* names to the metadata's files */
    rs_arena *scratch;
} dcp_loader;

static rs_status add_chunk(dcp_loader *l, const rs_py *index, const rs_py *place, rs_error *err) {
    const char *key = rs_py_string(rs_py_get(index, "fqn"));
    const char *name = rs_py_string(rs_py_get(place, "relative_path"));
    const rs_py *transforms = rs_py_get(place, "transform_descriptors");
    rs_state_entry *entry = rs_state_find(l->dcp, key);
    rs_shape origin = {0};
    int64_t offset = -1;
    int64_t length = -1;
    rs_py_integer(&offset, rs_py_get(place, "offset"));
    rs_py_integer(&length, rs_py_get(place, "length"));
    rs_py_shape(&origin, rs_py_get(index, "offset"));
    if (!entry || !name || offset < 0 || length < 0 || origin.ndim != entry->shape.ndim)
        return fail_malformed(l->dcp, key, err);
    if (rs_py_string(rs_py_at(transforms, 0)))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s: '%s' is stored through %s, which is not supported", l->dcp->path, key,
                       rs_py_string(rs_py_at(transforms, 0)));
    rs_state_chunk chunk = {.file = rs_map_get(&l->files, name),
                            .range = {.offset = offset, .size = length}};
    memcpy(chunk.origin, origin.dims, sizeof chunk.origin);
    if (chunk.file == RS_NONE) {
        RS_TRY(rs_step_folder_use(&chunk.file, l->folder, name, err));
        RS_TRY(rs_map_put(&l->files, name, chunk.file, l->scratch, err));
    }
    RS_TRY(rs_file_check_range(l->dcp->metadata->files.items[chunk.file], offset, length, err));
    RS_PUSH(entry->chunks, chunk, l->scratch, err);
    return RS_OK;
}

rs_status rs_dcp_add(rs_state_tree *out, const rs_step_folder *folder, rs_arena *scratch,
                     rs_error *err) {
    rs_metadata *metadata = folder->source->metadata;
    size_t file;
    rs_py *dcp_metadata;
    RS_TRY(rs_step_folder_use(&file, folder, RS_DCP_METADATA, err));
    const char *first_path = out->path;
    size_t first_entry = out->entries.count;
    out->path = metadata->files.items[file]->path;
    RS_TRY(rs_pickle_load(&dcp_metadata, metadata->files.items[file], NULL, scratch, err));
    const rs_py *records = rs_py_get(dcp_metadata, "state_dict_metadata");
    const rs_py *places = rs_py_get(dcp_metadata, "storage_data");
    const rs_py *paths = rs_py_get(dcp_metadata, "planner_data");
    if (!is_instance(dcp_metadata, "Metadata") || !records || !places)
        return rs_fail(err, RS_ECORRUPT, "%s is not the metadata of a checkpoint", out->path);
    for (size_t i = 0; i < rs_py_length(records); i++)
        RS_TRY(add_entry(out, rs_py_string(rs_py_key_at(records, i)), rs_py_at(records, i), scratch,
                         err));
    dcp_loader l = {.dcp = out, .folder = folder, .scratch = scratch};
    for (size_t i = 0; i < rs_py_length(places); i++)
        RS_TRY(add_chunk(&l, rs_py_key_at(places, i), rs_py_at(places, i), err));
    for (size_t i = 0; i < rs_py_length(paths); i++) {
        rs_state_entry *entry = rs_state_find(out, rs_py_string(rs_py_key_at(paths, i)));
        if (entry)
            entry->path = rs_py_at(paths, i);
    }
    RS_EACH (entry, out->entries)
        if (entry->chunks.count == 0 && rs_shape_elements(&entry->shape) > 0)
            return fail_malformed(out, entry->key, err);
    out->path = first_path ? first_path : out->path;
    out->header_arena = scratch;
    out->skips_like_chunks |= rs_skips_chunk_headers(folder->source->options, rs_py_length(places));
    return rs_hold_small_chunks(out, first_entry, scratch, err);
}

rs_status rs_dcp_load(rs_state_tree *out, const rs_step_folder *folder, rs_arena *scratch,
                      rs_error *err) {
    *out = (rs_state_tree){.metadata = folder->source->metadata};
    return rs_dcp_add(out, folder, scratch, err);
}

/* ---- Writing. ---- */

static rs_label file_name(int index) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "__%d_0.distcp", index);
    return name;
}

static rs_status add_file(size_t *file, rs_dcp_writer *w, const char *name, rs_error *err) {
    RS_TRY(rs_arena_printf(&name, w->entries.arena, err, "%s%s", w->prefix, name));
    return rs_plan_add_file(file, w->target, name, err);
}

rs_status rs_dcp_begin(rs_dcp_writer *out, rs_plan *target, const char *prefix, int files,
                       rs_arena *scratch, rs_error *err) {
    rs_text empty = {.arena = scratch};
    size_t file;
    *out = (rs_dcp_writer){
        .target = target,
        .prefix = prefix,
        .first_file = target->file_plans.count,
        .files = files,
        .entries = empty,
        .places = empty,
        .paths = empty,
        .mcore_data = empty,
    };
    for (int index = 0; index < files; index++)
        RS_TRY(add_file(&file, out, file_name(index).text, err));
    return RS_OK;
}

static void put_size(rs_text *pickle, const char *key, const rs_shape *shape) {
    rs_pickle_string(pickle, key);
    rs_torch_pickle_size(pickle, shape);
}

void rs_dcp_begin_tensor(rs_dcp_writer *w, const char *key, rs_dtype dtype, const rs_shape *shape) {
    rs_dcp_begin_typed(w, key, rs_dtype_spell(dtype, RS_SPELL_LONG), shape);
}

void rs_dcp_begin_typed(rs_dcp_writer *w, const char *key, const char *type,
                        const rs_shape *shape) {
    rs_pickle_string(&w->entries, key);
    rs_pickle_begin_object(&w->entries, MODULE, "TensorStorageMetadata");
    rs_pickle_string(&w->entries, "properties");
    rs_text *pickle = &w->entries;
    const char *module = w->has_old_classes ? OLD_MODULE : MODULE;
    rs_pickle_instance(pickle, module, "TensorProperties");
    rs_pickle_begin_tuple(pickle);
    rs_pickle_global(pickle, "torch", type);
    rs_pickle_begin_call(pickle, "torch.serialization", "_get_layout");
    rs_pickle_string(pickle, "torch.strided");
    rs_pickle_end_call(pickle);
    rs_pickle_bool(pickle, false); /* requires_grad */
    rs_pickle_begin_call(pickle, module,
                         w->has_old_classes ? "MEM_FORMAT_ENCODING" : "_MEM_FORMAT_ENCODING");
    rs_pickle_integer(pickle, 0); /* contiguous */
    rs_pickle_end_call(pickle);
    rs_pickle_bool(pickle, false); /* pin_memory */
    rs_pickle_end_tuple(pickle);
    rs_pickle_end_state(pickle);
    put_size(&w->entries, "size", shape);
    rs_pickle_string(&w->entries, "chunks");
    rs_pickle_begin_list(&w->entries);
}

void rs_dcp_end_tensor(rs_dcp_writer *w) {
    rs_pickle_end_list(&w->entries);
    rs_pickle_end_object(&w->entries);
}

rs_file_plan *rs_dcp_file_plan(const rs_dcp_writer *w, int file) {
    return w->target->file_plans.items[w->first_file + file];
}

static uint64_t file_size(const rs_dcp_writer *w, int file) {
    return rs_file_plan_size(rs_dcp_file_plan(w, file));
}

void rs_dcp_record(rs_dcp_writer *w, const char *key, const rs_dcp_box *box, uint64_t start) {
    int file = box ? box->file : 0;
    if (box) {
        rs_pickle_begin_object(&w->entries, MODULE, "ChunkStorageMetadata");
        put_size(&w->entries, "offsets", &box->origin);
        put_size(&w->entries, "sizes", &box->shape);
        rs_pickle_end_object(&w->entries);
    } else {
        rs_pickle_string(&w->entries, key);
        rs_pickle_instance(&w->entries, MODULE, "BytesStorageMetadata");
    }
    rs_pickle_begin_object(&w->places, MODULE, "MetadataIndex");
    rs_pickle_key_string(&w->places, "fqn", key);
    rs_pickle_key_string(&w->places, "index", NULL);
    if (box)
        put_size(&w->places, "offset", &box->origin);
    rs_pickle_end_object(&w->places);
    rs_pickle_begin_object(&w->places, "torch.distributed.checkpoint.filesystem", "_StorageInfo");
    rs_pickle_key_string(&w->places, "relative_path", file_name(file).text);
    rs_pickle_key_integer(&w->places, "offset", (int64_t)start);
    rs_pickle_key_integer(&w->places, "length", (int64_t)(file_size(w, file) - start));
    rs_pickle_end_object(&w->places);
}

static rs_status finish_and_record(rs_dcp_writer *w, rs_torch_writer *archive, const char *key,
                                   const rs_dcp_box *box, rs_error *err) {
    uint64_t start = file_size(w, box ? box->file : 0);
    RS_TRY(rs_torch_finish(archive, err));
    rs_dcp_record(w, key, box, start);
    return RS_OK;
}

static rs_status put_chunk(rs_dcp_writer *w, const char *key, const rs_dcp_box *box,
                           rs_arena *scratch, rs_error *err) {
    rs_torch_writer archive = rs_torch_begin(w->target, w->first_file + box->file, scratch);
    rs_dtype dtype = rs_plan_param(w->target, box->shard)->slots[box->slot].dtype;
    RS_TRY(rs_torch_put_tensor(&archive, dtype, &box->shape, err));
    RS_TRY(rs_torch_fill(&archive, box->shard, box->slot, 0, box->begin,
                         rs_shape_elements(&box->shape), err));
    return finish_and_record(w, &archive, key, box, err);
}

rs_status rs_dcp_put_chunk(rs_dcp_writer *w, const char *key, const rs_dcp_box *box,
                           rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, put_chunk(w, key, box, &scratch, err));
    return RS_OK;
}

rs_status rs_dcp_put_scalar(rs_dcp_writer *w, const char *key, rs_dtype dtype, uint64_t bits,
                            rs_error *err) {
    rs_torch_writer archive = rs_torch_begin(w->target, w->first_file, w->entries.arena);
    rs_dcp_box box = {0};
    rs_dcp_begin_tensor(w, key, dtype, &box.shape);
    RS_TRY(rs_torch_put_scalar(&archive, dtype, bits, err));
    RS_TRY(finish_and_record(w, &archive, key, &box, err));
    rs_dcp_end_tensor(w);
    return RS_OK;
}

rs_status rs_dcp_put_item(rs_dcp_writer *w, const char *key, const rs_text *value, rs_error *err) {
    rs_torch_writer archive = rs_torch_begin(w->target, w->first_file, w->entries.arena);
    RS_TRY(rs_text_check(value, err));
    rs_text_append(&archive.pickle, value->bytes, value->size);
    return finish_and_record(w, &archive, key, NULL, err);
}

static rs_status put_dict(rs_text *pickle, const char *key, const rs_text *pairs, rs_error *err) {
    if (pairs->size == 0) {
        rs_pickle_key_string(pickle, key, NULL);
    } else {
        rs_pickle_string(pickle, key);
        rs_pickle_begin_dict(pickle);
        rs_text_append(pickle, pairs->bytes, pairs->size);
        rs_pickle_end_dict(pickle);
    }
    return rs_text_check(pairs, err);
}

rs_status rs_dcp_finish(rs_dcp_writer *w, rs_error *err) {
    size_t file;
    RS_TRY(add_file(&file, w, RS_DCP_METADATA, err));
    rs_text *pickle = &w->target->file_plans.items[file]->literal;
    rs_pickle_begin_protocol2(pickle);
    rs_pickle_begin_object(pickle, MODULE, "Metadata");
    RS_TRY(put_dict(pickle, "state_dict_metadata", &w->entries, err));
    RS_TRY(put_dict(pickle, "planner_data", &w->paths, err));
    RS_TRY(put_dict(pickle, "storage_data", &w->places, err));
    if (w->mcore_data.size > 0)
        RS_TRY(put_dict(pickle, "mcore_data", &w->mcore_data, err));
    if (!w->has_old_classes) {
        rs_pickle_key_string(pickle, "storage_meta", NULL);
        rs_pickle_key_string(pickle, "version", "1.0.0");
    }
    rs_pickle_end_object(pickle);
    rs_pickle_end(pickle);
    return RS_OK;
}
