/* Beginning an entry of a state tree: its key, its path in the nested state dict, and its part. */
#include "writer.h"

#include "checkpoint/losses.h"

#define DEFAULT_SHARD_BYTES UINT64_C(5000000000)

bool rs_tree_has_source_profile(const rs_tree_writer *w) {
    return w->tree &&
           rs_profile_named(w->profile->format, string_of(w->tree, "profile", NULL)) == w->profile;
}

rs_status rs_tree_enter_part(rs_tree_writer *w, size_t index) {
    const rs_tree_part *part = &w->profile->parts[index];
    uint64_t shard_bytes = ((const rs_tree_options *)w->target->options)->shard_bytes;
    bool has_old = w->kept && w->kept->archives[index].root && rs_tree_has_source_profile(w) &&
                   part->holds & RS_PART_TREE;
    /* A job that loads weights alone gets DCP's folder itself. */
    bool is_bare = part->container == RS_IN_DCP && w->target->drops_training;
    w->out = &w->parts[index];
    if (w->out->container)
        return RS_OK;
    *w->out = (rs_state_writer){
        .target = w->target,
        .container = part->container,
        .name = is_bare                                      ? NULL
                : part->name || part->container == RS_IN_DCP ? part->name
                                                             : "state.pt",
        .is_mounted = part->mount != NULL,
        .old = has_old ? &w->kept->archives[index] : NULL,
        .tool = part->holds & RS_PART_LOOP ? w->tool : NULL,
        .plan = &w->plan,
        .shard_bytes = shard_bytes ? shard_bytes : DEFAULT_SHARD_BYTES,
        .scratch = w->scratch,
    };
    RS_TRY(rs_state_begin(w->out, w->err));
    w->out->dcp.has_old_classes = job_is(w, "old_classes");
    return RS_OK;
}

rs_status rs_tree_name_entry(rs_tree_writer *w, size_t part, const char *key,
                             const json_object *path) {
    RS_TRY(rs_map_put(&w->written, key, 0, w->scratch, w->err));
    RS_TRY(rs_tree_enter_part(w, part));
    return rs_state_name(w->out, key, path, w->err);
}

/* Starts a key's path, as a tuple that stays open after the root. */
static rs_status begin_path(rs_json_writer *path, rs_tree_writer *w, const char *root) {
    *path = (rs_json_writer){.arena = w->scratch};
    rs_json_begin_object(path, NULL);
    rs_json_begin_array(path, "__tuple__");
    for (const char *dot; (dot = strchr(root, '.')); root = dot + 1) {
        const char *part;
        RS_TRY(rs_arena_printf(&part, w->scratch, w->err, "%.*s", (int)(dot - root), root));
        rs_json_put_string(path, NULL, part);
    }
    return RS_OK;
}

/* Ends the path, and begins the entry in the part that holds its root. */
static rs_status end_path(rs_json_writer *path, rs_tree_writer *w, const char *key,
                          const char *root) {
    json_object *tuple;
    rs_json_end_array(path);
    rs_json_end_object(path);
    RS_TRY(rs_json_tree(&tuple, path, w->err));
    return rs_tree_name_entry(
        w, rs_profile_part(w->profile, root == w->model ? RS_PART_MODEL : RS_PART_OPTIMIZER), key,
        tuple);
}

rs_status rs_tree_make_key(const char **out, rs_tree_writer *w, const char *root, rs_key_path at) {
    rs_text key = {.arena = w->scratch};
    rs_json_writer path;
    const char *dict = root;
    size_t length = root == w->model     ? w->model_dict
                    : root == w->average ? w->average_dict
                                         : strlen(root);
    if (root[length]) {
        RS_TRY(rs_arena_printf(&dict, w->scratch, w->err, "%.*s", (int)length, root));
        RS_TRY(rs_arena_printf(&at.name, w->scratch, w->err, "%s%s", root + length, at.name));
    }
    RS_TRY(begin_path(&path, w, dict));
    rs_text_printf(&key, "%s", dict);
    const char *parts[] = {at.section, at.name, at.leaf};
    const char *separator = "";
    for (size_t i = 0; i < RS_COUNT(parts); i++) {
        if (i == 1 && at.number >= 0) {
            rs_text_printf(&key, ".%" PRId64, at.number);
            rs_json_put_integer(&path, NULL, at.number);
        } else if (parts[i]) {
            rs_text_printf(&key, "%s%s", separator, parts[i]);
            rs_json_put_string(&path, NULL, parts[i]);
            separator = ".";
        }
    }
    RS_TRY(rs_text_check(&key, w->err));
    *out = rs_text_string(&key);
    return end_path(&path, w, *out, root);
}

/* The key and path of an entry of the source's tree, under the target's root if it is under the
 * source's root of that name. `part` is where it goes if it keeps its key. */
rs_status rs_tree_keep_key(const char **out, rs_tree_writer *w, rs_json_member entry,
                           const char *root, size_t part) {
    const char *before = root ? string_of(w->tree, root, NULL) : NULL;
    const char *after = rs_same(root, "model") ? w->model : w->optimizer;
    const json_object *path = rs_json_get(entry.value, "path");
    *out = entry.key;
    if (!before || rs_same(before, after) || !rs_starts_with(entry.key, before))
        return rs_tree_name_entry(w, part, entry.key, path);
    const json_object *parts = rs_json_get(path, "__tuple__");
    size_t at = 0;
    size_t length = 0;
    for (; at < rs_json_length(parts) && length < strlen(before); at++) {
        const char *name = json_object_get_string(rs_json_at(parts, at));
        length += strlen(name ? name : "") + 1;
    }
    if (!parts || length != strlen(before))
        return rs_tree_make_key(out, w, after,
                                (rs_key_path){.number = -1, .name = entry.key + strlen(before)});
    RS_TRY(rs_arena_printf(out, w->scratch, w->err, "%s%s", after, entry.key + length));
    rs_json_writer moved;
    RS_TRY(begin_path(&moved, w, after));
    for (; at < rs_json_length(parts); at++)
        rs_json_put_value(&moved, NULL, rs_json_at(parts, at));
    return end_path(&moved, w, *out, after);
}

/* FSDP2 keeps no 16-bit copy of a weight, so that is stored as its master. */
rs_status rs_tree_put_tensor(rs_tree_writer *w, size_t shard, int slot) {
    const rs_shape *shape = &w->target->metadata.layout.shards.items[shard].shape;
    const rs_param *param = rs_plan_param(w->target, shard);
    if (slot == RS_WEIGHT && rs_param_has(param, RS_MASTER))
        slot = RS_MASTER;
    const rs_slot *held = &param->slots[slot];
    if (held->is_scalar)
        return rs_state_put_scalar(w->out, held->dtype, held->bits, w->err);
    return rs_state_put_slot(w->out, shard, slot, held->shape ? held->shape : shape, w->err);
}
