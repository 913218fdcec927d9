/* Building a state tree from torch.save files and safetensors, and opening its entries. dcp.c adds
 * those of DCP. */
#include "container/state_tree.h"

#include "chunk_headers.h"
#include "container/shard_set.h"

/* A pickle's values can be shared or contain themselves, so a small file can spell a vast tree. */
#define MOST_VISITS (UINT64_C(1) << 25)
#define MOST_ENTRIES (UINT64_C(1) << 19)
#define MOST_KEY_BYTES (128 * RS_MIB)

rs_status rs_state_add(rs_state_tree *tree, rs_state_entry entry, rs_arena *scratch,
                       rs_error *err) {
    if (rs_state_find(tree, entry.key))
        return rs_fail(err, RS_EUNSUPPORTED, "%s: two of its entries have the key '%s'", tree->path,
                       entry.key);
    entry.part = tree->part;
    RS_TRY(rs_map_put(&tree->by_key, entry.key, tree->entries.count, scratch, err));
    RS_PUSH(tree->entries, entry, scratch, err);
    return RS_OK;
}

/* ---- Entries by their paths. ---- */

typedef struct flattener {
    rs_state_tree *tree;
    const rs_torch_archive *archive; /* NULL for safetensors */
    bool (*is_wanted)(const char *key);
    rs_py *path[RS_DEEPEST_PATH]; /* strings and integers */
    size_t depth;
    uint64_t visits;
    uint64_t key_bytes;
    rs_arena *scratch;
    rs_error *err;
} flattener;

static rs_status push_part(flattener *f, rs_py part) {
    RS_NEW(f->path[f->depth], 1, f->scratch, f->err);
    *f->path[f->depth++] = part;
    return RS_OK;
}

/* Adds the entry at the current path. `tensor` is NULL for any other value. */
static rs_status add_entry(flattener *f, rs_state_chunk chunk, const rs_torch_tensor *tensor) {
    rs_state_entry entry = {.is_tensor = tensor || rs_torch_is_tensor(chunk.value), .key = ""};
    rs_py *path;
    RS_NEW(path, 1, f->scratch, f->err);
    path->kind = RS_PY_TUPLE;
    for (size_t i = 0; i < f->depth; i++) {
        const rs_py *part = f->path[i];
        RS_PUSH(path->children, f->path[i], f->scratch, f->err);
        RS_TRY(part->kind == RS_PY_STRING
                   ? rs_arena_printf(&entry.key, f->scratch, f->err, "%s%s%s", entry.key,
                                     i ? "." : "", part->text)
                   : rs_arena_printf(&entry.key, f->scratch, f->err, "%s%s%" PRId64, entry.key,
                                     i ? "." : "", part->integer));
        f->key_bytes += strlen(entry.key);
        if (f->key_bytes > MOST_KEY_BYTES || f->tree->entries.count >= MOST_ENTRIES)
            return rs_fail(f->err, RS_EUNSUPPORTED, "%s has too many entries", f->tree->path);
    }
    entry.path = path;
    if (tensor) {
        rs_torch_tensor *copy;
        RS_NEW(copy, 1, f->scratch, f->err);
        *copy = *tensor;
        chunk.tensor = copy;
        entry.dtype = tensor->dtype;
        entry.shape = tensor->shape;
    }
    RS_PUSH(entry.chunks, chunk, f->scratch, f->err);
    return rs_state_add(f->tree, entry, f->scratch, f->err);
}

/* ---- torch.save. ---- */

static bool has_plain_keys(const rs_py *container) {
    for (size_t i = 0; container->kind == RS_PY_DICT && i < rs_py_length(container); i++)
        if (!rs_py_string(rs_py_key_at(container, i)) &&
            rs_py_key_at(container, i)->kind != RS_PY_INT)
            return false;
    return true;
}

static bool holds_state(flattener *f, const rs_py *value, size_t depth) {
    if (depth >= RS_DEEPEST_PATH || ++f->visits > MOST_VISITS)
        return false;
    for (size_t i = 0; i < rs_py_length(value); i++)
        if (rs_torch_is_tensor(rs_py_at(value, i)) ||
            rs_same(rs_py_string(rs_py_key_at(value, i)), "param_groups") ||
            holds_state(f, rs_py_at(value, i), depth + 1))
            return true;
    return false;
}

static rs_status add_children(flattener *f, const rs_py *container);

/* A tensor that cannot be described is still carried, as one of an unknown type. */
static rs_status add_value(flattener *f, rs_py *value) {
    bool is_groups = rs_same(rs_py_string(f->path[f->depth - 1]), "param_groups");
    if (!is_groups && holds_state(f, value, f->depth) && has_plain_keys(value))
        return add_children(f, value);
    if (f->visits > MOST_VISITS)
        return rs_fail(f->err, RS_EUNSUPPORTED, "%s has too many values", f->archive->file->path);
    rs_state_chunk chunk = {.file = f->archive->index, .archive = f->archive, .value = value};
    rs_torch_tensor tensor;
    if (!rs_torch_is_tensor(value))
        return add_entry(f, chunk, NULL);
    const char *name = rs_py_string(f->path[f->depth - 1]);
    rs_status status = rs_torch_tensor_of(&tensor, f->archive, value, name ? name : "?", f->err);
    if (status != RS_OK && status != RS_EUNSUPPORTED)
        return status;
    return add_entry(f, chunk, status == RS_OK ? &tensor : NULL);
}

static rs_status add_children(flattener *f, const rs_py *container) {
    for (size_t i = 0; i < rs_py_length(container); i++) {
        const rs_py *key = rs_py_key_at(container, i);
        if (container == f->archive->root && f->is_wanted && !f->is_wanted(rs_py_string(key)))
            continue;
        RS_TRY(push_part(f, key ? *key : (rs_py){.kind = RS_PY_INT, .integer = (int64_t)i}));
        RS_TRY(add_value(f, rs_py_at(container, i)));
        f->depth--;
    }
    return RS_OK;
}

rs_status rs_state_add_archive(rs_state_tree *tree, const rs_torch_archive *archive,
                               const char *mount, bool (*is_wanted)(const char *key),
                               rs_arena *scratch, rs_error *err) {
    flattener f = {
        .tree = tree, .archive = archive, .is_wanted = is_wanted, .scratch = scratch, .err = err};
    const char *callee = rs_py_callee(archive->root);
    tree->path = tree->path ? tree->path : archive->file->path;
    if (archive->root->kind != RS_PY_DICT || !has_plain_keys(archive->root))
        return rs_fail(
            err, RS_EUNSUPPORTED,
            "%s holds %s%s, and no dict of named values; load it, and save its state_dict()",
            archive->file->path, callee ? "an object made by " : "one value", callee ? callee : "");
    if (mount)
        RS_TRY(push_part(&f, (rs_py){.kind = RS_PY_STRING, .text = mount}));
    return add_children(&f, archive->root);
}

/* ---- safetensors. ---- */

rs_status rs_state_add_safetensors(rs_state_tree *tree, rs_source *source, const char *stem,
                                   const char *mount, rs_arena *scratch, rs_error *err) {
    flattener f = {.tree = tree, .scratch = scratch, .err = err};
    rs_shard_set set;
    RS_TRY(rs_shard_set_load(&set, source, stem, scratch, err));
    tree->path = tree->path ? tree->path : source->metadata->path;
    if (mount)
        RS_TRY(push_part(&f, (rs_py){.kind = RS_PY_STRING, .text = mount}));
    RS_EACH (found, set.arrays) {
        const rs_array *array = &found->array;
        rs_torch_tensor tensor = {.file = found->file,
                                  .dtype = array->dtype,
                                  .shape = array->shape,
                                  .offset = array->offset};
        uint64_t stride = 1;
        for (int axis = tensor.shape.ndim; axis-- > 0; stride *= tensor.shape.dims[axis])
            tensor.strides[axis] = stride;
        RS_TRY(push_part(&f, (rs_py){.kind = RS_PY_STRING, .text = array->key}));
        RS_TRY(add_entry(&f, (rs_state_chunk){.file = found->file}, &tensor));
        f.depth--;
    }
    return RS_OK;
}

/* ---- Reading entries. ---- */

rs_state_entry *rs_state_find(const rs_state_tree *tree, const char *key) {
    size_t index = key ? rs_map_get(&tree->by_key, key) : RS_NONE;
    return index == RS_NONE ? NULL : &tree->entries.items[index];
}

/* DCP's .metadata does not record that tensors were saved as safetensors, so a failed load checks.
 */
static rs_status open_chunk(rs_torch_archive *out, const rs_state_tree *tree,
                            const rs_state_chunk *chunk, rs_arena *scratch, rs_error *err) {
    rs_status status = rs_torch_load(out, tree->metadata, chunk->file, chunk->range, scratch, err);
    char start[2];
    rs_error ignored;
    if (status == RS_ECORRUPT &&
        rs_file_read(start, out->file, chunk->range.offset + 8, sizeof start, &ignored) == RS_OK &&
        memcmp(start, "{\"", sizeof start) == 0)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s was saved with SerializationFormat.SAFETENSORS, which is not supported",
                       out->file->path);
    return status;
}

rs_status rs_state_open(rs_torch_archive *out, const rs_state_tree *tree,
                        const rs_state_entry *entry, rs_arena *scratch, rs_error *err) {
    if (entry->chunks.count != 1)
        return rs_fail(err, RS_ECORRUPT, "%s is damaged: its record of '%s' is malformed",
                       tree->path, entry->key);
    const rs_state_chunk *chunk = entry->chunks.items;
    if (chunk->archive) {
        *out = *chunk->archive;
        out->root = chunk->value;
        return RS_OK;
    }
    return open_chunk(out, tree, entry->chunks.items, scratch, err);
}

static rs_status read_header(rs_torch_tensor *out, const rs_state_tree *tree,
                             const rs_state_entry *entry, const rs_state_chunk *chunk,
                             rs_arena *scratch, rs_error *err) {
    rs_torch_archive archive;
    RS_TRY(open_chunk(&archive, tree, chunk, scratch, err));
    return rs_torch_tensor_of(out, &archive, archive.root, entry->key, err);
}

rs_status rs_state_tensor(rs_torch_tensor *out, const rs_state_tree *tree,
                          const rs_state_entry *entry, const rs_state_chunk *chunk, rs_error *err) {
    bool is_known;
    if (chunk->tensor) {
        *out = *chunk->tensor;
        return RS_OK;
    }
    RS_TRY(rs_chunk_header(out, &is_known, tree, entry, chunk, err));
    if (!is_known)
        RS_TRY_IN_SCRATCH(scratch, read_header(out, tree, entry, chunk, &scratch, err));
    if (out->dtype != entry->dtype || out->shape.ndim != entry->shape.ndim)
        return rs_fail(err, RS_ECORRUPT,
                       "%s: a chunk of '%s' is %s %s, which is not what %s records; the files are "
                       "from two saves",
                       tree->metadata->files.items[chunk->file]->path, entry->key,
                       rs_dtype_name(out->dtype), rs_shape_label(&out->shape).text, tree->path);
    return RS_OK;
}
