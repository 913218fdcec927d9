/* DCP takes entries one by one. For the other containers they are first nested again by path. */
#include "container/state_writer.h"

#include "container/dcp_ranks.h"
#include "container/shard_set.h"

#include <stdio.h>

typedef enum node_kind {
    BRANCH,
    SLOT,
    SCALAR,
    PICKLED,
    COPY
} node_kind;

typedef struct rs_state_node {
    node_kind kind;
    json_object *name; /* a string or an integer; NULL for the root */
    rs_indices children;
    bool is_written;
    size_t shard; /* SLOT */
    int slot;
    rs_shape shape;
    rs_dtype dtype; /* SCALAR */
    uint64_t bits;
    rs_text pickled;
    const rs_torch_archive *archive; /* COPY */
    const rs_py *value;
} state_node;

static const char *text_of(json_object *name) {
    return name ? json_object_get_string(name) : "";
}

/* The name of a container's child: its key, or its index in a list. */
static const char *child_name(rs_label *number, const rs_py *container, size_t index) {
    const rs_py *key = rs_py_key_at(container, index);
    int64_t value = (int64_t)index;
    if (key && !rs_py_integer(&value, key))
        return rs_py_string(key) ? rs_py_string(key) : "";
    snprintf(number->text, sizeof number->text, "%" PRId64, value);
    return number->text;
}

const rs_py *rs_state_seek(rs_state_cursor *cursor, const rs_py *root, const json_object *path,
                           bool is_mounted) {
    const json_object *parts = rs_json_get(path, "__tuple__");
    if (!parts || rs_json_length(parts) > RS_DEEPEST_PATH)
        return NULL;
    for (size_t depth = is_mounted; depth < rs_json_length(parts); depth++) {
        const char *wanted = text_of(rs_json_at(parts, depth));
        size_t count = rs_py_length(root);
        size_t tried = 0;
        rs_label number;
        while (tried < count &&
               !rs_same(child_name(&number, root, (cursor->at[depth] + tried) % count), wanted))
            tried++;
        if (tried == count)
            return NULL;
        cursor->at[depth] = (cursor->at[depth] + tried) % count;
        root = rs_py_at(root, cursor->at[depth]);
    }
    return root;
}

/* ---- Entries. ---- */

rs_status rs_state_begin(rs_state_writer *w, rs_error *err) {
    const char *prefix = "";
    RS_PUSH(w->nodes, ((state_node){.kind = BRANCH}), w->scratch, err);
    if (w->container != RS_IN_DCP)
        return RS_OK;
    if (w->name)
        RS_TRY(rs_arena_printf(&prefix, w->scratch, err, "%s/", w->name));
    return rs_dcp_begin(&w->dcp, w->target, prefix, rs_dcp_file_count(w->target), w->scratch, err);
}

static rs_status child_key(const char **out, rs_state_writer *w, size_t parent, const char *name,
                           rs_error *err) {
    return rs_arena_printf(out, w->scratch, err, "%zu %s", parent, name);
}

rs_status rs_state_name(rs_state_writer *w, const char *key, const json_object *path,
                        rs_error *err) {
    const json_object *parts = rs_json_get(path, "__tuple__");
    w->key = key;
    if (w->container == RS_IN_DCP) {
        if (path)
            rs_pickle_string(&w->dcp.paths, key);
        return path ? rs_pickle_json(&w->dcp.paths, path, err) : RS_OK;
    }
    size_t length = rs_json_length(parts);
    bool is_new = false;
    w->leaf = 0;
    for (size_t i = w->is_mounted; i < length && w->nodes.items[w->leaf].kind == BRANCH; i++) {
        const char *name;
        RS_TRY(child_key(&name, w, w->leaf, text_of(rs_json_at(parts, i)), err));
        is_new = rs_map_get(&w->children, name) == RS_NONE;
        if (is_new) {
            RS_TRY(rs_map_put(&w->children, name, w->nodes.count, w->scratch, err));
            RS_PUSH(w->nodes.items[w->leaf].children, w->nodes.count, w->scratch, err);
            RS_PUSH(w->nodes, ((state_node){.name = rs_json_at(parts, i)}), w->scratch, err);
        }
        w->leaf = rs_map_get(&w->children, name);
    }
    if (is_new && length <= 2 * (size_t)RS_DEEPEST_PATH)
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED, "'%s' has no place of its own in %s", key, w->name);
}

/* Cuts the first axis as FSDP2 does, so that each rank of such a job reads only its own chunk. */
static rs_status put_chunks(rs_state_writer *w, size_t shard, int slot, const rs_shape *shape,
                            rs_error *err) {
    bool is_written;
    RS_TRY(rs_dcp_put_rank_chunks(&is_written, &w->dcp, w->key, shard, slot, *shape, err));
    if (is_written)
        return RS_OK;
    uint64_t rows = rs_shape_rows(shape);
    const rs_slot *held = &rs_plan_param(w->target, shard)->slots[slot];
    uint64_t height =
        held->shape ? rows : rs_divide_up(rows, w->dcp.files); /* a reduced slot is not cut */
    rs_dcp_box box = {
        .origin = {.ndim = shape->ndim}, .shape = *shape, .shard = shard, .slot = slot};
    rs_dcp_begin_tensor(&w->dcp, w->key, held->dtype, shape);
    for (uint64_t row = 0; box.file == 0 || row < rows; row += height, box.file++) {
        box.origin.dims[0] = row;
        box.shape.dims[0] = rs_min(height, rows - row);
        box.begin = row * rs_shape_cols(shape);
        RS_TRY(rs_dcp_put_chunk(&w->dcp, w->key, &box, err));
    }
    rs_dcp_end_tensor(&w->dcp);
    return RS_OK;
}

static void set_leaf(rs_state_writer *w, state_node leaf) {
    leaf.name = w->nodes.items[w->leaf].name;
    w->nodes.items[w->leaf] = leaf;
}

rs_status rs_state_put_slot(rs_state_writer *w, size_t shard, int slot, const rs_shape *shape,
                            rs_error *err) {
    if (w->container == RS_IN_DCP)
        return put_chunks(w, shard, slot, shape, err);
    set_leaf(w, (state_node){.kind = SLOT, .shard = shard, .slot = slot, .shape = *shape});
    return RS_OK;
}

rs_status rs_state_put_scalar(rs_state_writer *w, rs_dtype dtype, uint64_t bits, rs_error *err) {
    if (w->container == RS_IN_DCP)
        return rs_dcp_put_scalar(&w->dcp, w->key, dtype, bits, err);
    set_leaf(w, (state_node){.kind = SCALAR, .dtype = dtype, .bits = bits});
    return RS_OK;
}

rs_status rs_state_put_pickled(rs_state_writer *w, const rs_text *value, rs_error *err) {
    if (w->container == RS_IN_DCP)
        return rs_dcp_put_item(&w->dcp, w->key, value, err);
    set_leaf(w, (state_node){.kind = PICKLED, .pickled = *value});
    return rs_text_check(value, err);
}

void rs_state_put_copy(rs_state_writer *w, const rs_torch_archive *archive, const rs_py *value) {
    set_leaf(w, (state_node){.kind = COPY, .archive = archive, .value = value});
}

/* ---- A torch.save file. ---- */

typedef struct nester {
    rs_state_writer *w;
    rs_torch_writer out;
    size_t *storages; /* by shard and slot: its storage plus 1, so that tied names share one */
    rs_error *err;
} nester;

static rs_status put_node(nester *n, size_t index, const rs_py *old);

/* Writes the children that `old` has too, in its order. */
static rs_status put_old_children(nester *n, size_t index, const rs_py *old) {
    rs_state_writer *w = n->w;
    for (size_t i = 0; old && i < rs_py_length(old); i++) {
        rs_label number;
        const char *name;
        RS_TRY(child_key(&name, w, index, child_name(&number, old, i), n->err));
        size_t child = rs_map_get(&w->children, name);
        if (child == RS_NONE || w->nodes.items[child].is_written)
            continue;
        if (old->kind == RS_PY_DICT)
            RS_TRY(rs_torch_copy(&n->out, w->old, rs_py_key_at(old, i), n->err));
        RS_TRY(put_node(n, child, rs_py_at(old, i)));
    }
    return RS_OK;
}

/* A new container whose children count from 0 is a list, but for an optimizer's "state". */
static rs_status put_branch(nester *n, size_t index, const rs_py *old) {
    rs_state_writer *w = n->w;
    const state_node *node = &w->nodes.items[index];
    old = rs_py_length(old) > 0 ? old : NULL;
    bool is_list = old ? old->kind != RS_PY_DICT
                       : index > 0 && !rs_same(text_of(node->name), "state") &&
                             node->children.count > 0 &&
                             rs_same(text_of(w->nodes.items[node->children.items[0]].name), "0");
    if (old)
        RS_TRY(rs_pickle_open_like(rs_torch_copier(&n->out, w->old), old, n->err));
    else
        (is_list ? rs_pickle_begin_list : rs_pickle_begin_dict)(&n->out.pickle);
    RS_TRY(put_old_children(n, index, old));
    RS_EACH (child, node->children) {
        if (w->nodes.items[*child].is_written)
            continue;
        if (!is_list)
            RS_TRY(rs_pickle_json(&n->out.pickle, w->nodes.items[*child].name, n->err));
        RS_TRY(put_node(n, *child, NULL));
    }
    if (index == 0 && w->tool && w->tool->put_entries)
        RS_TRY(w->tool->put_entries(&n->out, w->plan, n->err));
    if (old)
        return rs_pickle_close_like(rs_torch_copier(&n->out, w->old), old, n->err);
    (is_list ? rs_pickle_end_list : rs_pickle_end_dict)(&n->out.pickle);
    return RS_OK;
}

static rs_status put_whole_slot(nester *n, const state_node *node) {
    if (!n->storages) { /* an archive in memory */
        rs_pickle_none(&n->out.pickle);
        return RS_OK;
    }
    size_t *storage = &n->storages[node->shard * RS_MAX_SLOTS + node->slot];
    if (*storage) {
        rs_torch_put_again(&n->out, *storage - 1, &node->shape);
        return RS_OK;
    }
    rs_dtype dtype = rs_plan_param(n->w->target, node->shard)->slots[node->slot].dtype;
    RS_TRY(rs_torch_put_tensor(&n->out, dtype, &node->shape, n->err));
    *storage = n->out.storages.count;
    return rs_torch_fill(&n->out, node->shard, node->slot, 0, 0, rs_shape_elements(&node->shape),
                         n->err);
}

static rs_status put_node(nester *n, size_t index, const rs_py *old) {
    state_node *node = &n->w->nodes.items[index];
    node->is_written = true;
    switch (node->kind) {
    case BRANCH:
        return put_branch(n, index, old);
    case SLOT:
        return put_whole_slot(n, node);
    case SCALAR:
        return rs_torch_put_scalar(&n->out, node->dtype, node->bits, n->err);
    case COPY:
        return rs_torch_copy(&n->out, node->archive, node->value, n->err);
    default:
        rs_text_append(&n->out.pickle, node->pickled.bytes, node->pickled.size);
        return RS_OK;
    }
}

rs_status rs_state_finish_in_memory(rs_text *out, rs_state_writer *w, rs_error *err) {
    nester n = {.w = w, .out = rs_torch_begin(NULL, 0, w->scratch), .err = err};
    RS_TRY(put_node(&n, 0, w->old ? w->old->root : NULL));
    return rs_torch_finish_in_memory(out, &n.out, err);
}

static rs_status finish_archive(rs_state_writer *w, rs_error *err) {
    size_t file;
    RS_TRY(rs_plan_add_file(&file, w->target, w->name, err));
    nester n = {.w = w, .out = rs_torch_begin(w->target, file, w->scratch), .err = err};
    RS_NEW(n.storages, w->target->metadata.layout.shards.count * RS_MAX_SLOTS, w->scratch, err);
    RS_TRY(put_node(&n, 0, w->old ? w->old->root : NULL));
    return rs_torch_finish(&n.out, err);
}

/* ---- safetensors. ---- */

static rs_status finish_safetensors(rs_state_writer *w, rs_error *err) {
    static const char *const header[] = {"format", "pt", NULL};
    rs_write_items items = {0};
    RS_EACH (child, w->nodes.items[0].children) {
        const state_node *node = &w->nodes.items[*child];
        rs_write_item item = {.key = text_of(node->name), .shard = node->shard, .slot = node->slot};
        rs_shape shape = node->kind == SLOT ? rs_write_item_shape(w->target, &item) : node->shape;
        if (node->kind != SLOT || !rs_shape_equal(&shape, &node->shape))
            return rs_fail(err, RS_EUNSUPPORTED, "'%s' cannot be stored in %s.safetensors",
                           item.key, w->name);
        RS_PUSH(items, item, w->scratch, err);
    }
    rs_shard_style style = {.most_bytes = w->shard_bytes, .metadata = header};
    return rs_shard_set_plan(w->target, w->name, &items, &style, err);
}

rs_status rs_state_finish(rs_state_writer *w, rs_error *err) {
    if (w->container == RS_IN_DCP)
        return rs_dcp_finish(&w->dcp, err);
    return w->container == RS_IN_ARCHIVE ? finish_archive(w, err) : finish_safetensors(w, err);
}
