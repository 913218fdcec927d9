/* Every parser of a single file. An input's first bytes say which ones it is for. */
#include "fuzz.h"

#include "container/pickle.h"
#include "container/safetensors.h"
#include "container/torch_save.h"
#include "store/yaml.h"

/* ---- JSON, YAML, safetensors, and the checksums in reshard.json. ---- */

static const char *written(const json_object *value, rs_arena *arena) {
    rs_text text = {.arena = arena};
    rs_json_put_value(&(rs_json_writer){.text = &text}, NULL, value);
    return rs_text_string(&text);
}

static rs_status parse_json(rs_file *file, rs_arena *arena, rs_error *err) {
    json_object *json;
    json_object *again;
    rs_topology topology;
    RS_TRY(rs_json_load(&json, file, arena, err));
    const char *text = written(json, arena);
    fuzz_require(rs_json_parse_unique(&again, text, strlen(text), arena, err) == RS_OK,
                 "what is written can be read", err->message);
    fuzz_require(rs_same(written(again, arena), text), "JSON is kept exactly", text);
    return rs_topology_from_json(&topology, json, arena, err);
}

static rs_status parse_yaml(rs_file *file, rs_arena *arena, rs_error *err) {
    json_object *tree;
    RS_TRY(rs_yaml_load(&tree, file, arena, err));
    const char *text = written(tree, arena);
    fuzz_require(rs_json_parse(&tree, text, strlen(text), arena, err) == RS_OK,
                 "YAML gives a tree that JSON can hold", err->message);
    return RS_OK;
}

static rs_status parse_safetensors(rs_file *file, rs_arena *arena, rs_error *err) {
    rs_safetensors contents;
    RS_TRY(rs_safetensors_load(&contents, file, arena, err));
    RS_EACH (array, contents.arrays)
        fuzz_require(rs_file_check_range(file, array->offset, rs_array_bytes(array), err) == RS_OK,
                     "a tensor lies inside its file", err->message);
    return RS_OK;
}

static rs_status parse_checksums(rs_file *file, rs_arena *arena, rs_error *err) {
    const char *text;
    rs_checksums *sums;
    RS_TRY(rs_file_read_all(&text, file, arena, err));
    return rs_checksums_parse(&sums, text, 100, arena, err);
}

/* ---- Pickles, alone and in a container, with their numpy arrays and their form as JSON. ---- */

/* Values can contain themselves, so the walk is bounded. */
static void inspect_pickled(const rs_py *value, const rs_file *file, int *budget) {
    rs_array array;
    rs_shape shape;
    rs_error err;
    if (!value || --*budget < 0)
        return;
    rs_py_shape(&shape, value);
    rs_py_get(value, "state");
    if (fuzz_accepts(rs_py_array(&array, value, &err), &err))
        fuzz_require(rs_file_check_range(file, array.offset, rs_array_bytes(&array), &err) == RS_OK,
                     "an array lies inside its file", err.message);
    if (value->kind == RS_PY_OBJECT) {
        inspect_pickled(value->object.arguments, file, budget);
        inspect_pickled(value->object.state, file, budget);
    }
    for (size_t i = 0; i < rs_py_length(value) && *budget > 0; i++)
        inspect_pickled(rs_py_at(value, i), file, budget);
}

static rs_status pickle_again(const rs_py *root, rs_file *file, rs_arena *arena, rs_error *err) {
    json_object *json;
    rs_text pickle = {.arena = arena};
    rs_py *again;
    RS_TRY(rs_py_to_json(&json, root, arena, err));
    rs_pickle_begin(&pickle);
    RS_TRY(rs_pickle_json(&pickle, json, err));
    rs_pickle_end(&pickle);
    RS_TRY(rs_file_in_memory(&file, file->disk, "written", pickle.bytes, pickle.size, err));
    fuzz_require(rs_pickle_load(&again, file, NULL, arena, err) == RS_OK,
                 "what is written can be read", err->message);
    return RS_OK;
}

static rs_status parse_pickle(rs_file *file, rs_arena *arena, rs_error *err) {
    static const char *const no_globals[] = {NULL};
    rs_py *root;
    if (!fuzz_accepts(rs_pickle_load(&root, file, no_globals, arena, err), err))
        RS_TRY(rs_pickle_load_embedded(&root, file, 0, file->size, arena, err));
    inspect_pickled(root, file, &(int){1000});
    return pickle_again(root, file, arena, err);
}

/* ---- torch.save archives: the zip, its pickle, and the shards of its storages. ---- */

static void check_inside(const rs_torch_tensor *tensor, const rs_file *file) {
    uint64_t elements = 1;
    rs_error err;
    if (rs_shape_elements(&tensor->shape) == 0)
        return;
    for (int axis = 0; axis < tensor->shape.ndim; axis++)
        elements += (tensor->shape.dims[axis] - 1) * tensor->strides[axis];
    uint64_t bytes = elements * rs_dtype_size(tensor->dtype);
    fuzz_require(rs_file_check_range(file, tensor->offset, bytes, &err) == RS_OK,
                 "a tensor lies inside its file", err.message);
}

/* Values can contain themselves, so the walk is bounded. */
static void inspect_saved(const rs_py *value, const rs_torch_archive *archive, int *budget) {
    rs_torch_tensor tensor;
    int64_t count;
    rs_error err;
    if (--*budget < 0)
        return;
    if (fuzz_accepts(rs_torch_tensor_of(&tensor, archive, value, "value", &err), &err))
        check_inside(&tensor, archive->file);
    fuzz_accepts(rs_torch_count(&count, archive, value, "value", &err), &err);
    for (size_t i = 0; i < rs_py_length(value) && *budget > 0; i++)
        inspect_saved(rs_py_at(value, i), archive, budget);
}

/* CRCs would stop most changes before the pickle is read, and one of 0 is not checked. */
static rs_status without_crcs(rs_file **file, rs_arena *arena, rs_error *err) {
    const char *bytes;
    RS_TRY(rs_file_read_all(&bytes, *file, arena, err));
    for (uint64_t at = 0; at + 20 <= (*file)->size; at++)
        if (bytes[at] == 'P' && memcmp(bytes + at, "PK\1\2", 4) == 0)
            memset((char *)bytes + at + 16, 0, 4);
    return rs_file_in_memory(file, (*file)->disk, "input", bytes, (*file)->size, err);
}

static rs_status load_archive(rs_file *file, rs_arena *arena, rs_error *err) {
    rs_metadata metadata;
    rs_torch_archive archive;
    rs_metadata_init(&metadata, arena);
    RS_PUSH(metadata.files, file, arena, err);
    RS_TRY(rs_torch_load(&archive, &metadata, 0, (rs_gap){0, file->size}, arena, err));
    rs_checksums_sort(file);
    inspect_saved(archive.root, &archive, &(int){200});
    return RS_OK;
}

static rs_status parse_archive(rs_file *file, rs_arena *arena, rs_error *err) {
    if (fuzz_accepts(load_archive(file, arena, err), err))
        return RS_OK;
    RS_TRY(without_crcs(&file, arena, err));
    return load_archive(file, arena, err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size >= 2 && memcmp(data, "PK", 2) == 0)
        return fuzz_file(data, size, parse_archive);
    if (size >= 1 && data[0] == 0x80)
        fuzz_file(data, size, parse_pickle);
    fuzz_file(data, size, parse_json);
    fuzz_file(data, size, parse_yaml);
    fuzz_file(data, size, parse_safetensors);
    return fuzz_file(data, size, parse_checksums);
}
