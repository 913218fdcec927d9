/* A bare distributed checkpoint of {"model": ..., "optimizer": ...}. Its keys are the paths joined
 * by dots, and the optimizer's have static names, which the data files' tables map to the weights.
 */
#include "distcp.h"

#include "checkpoint/file_names.h"

#define OPTIMIZER_KEYS                                                                             \
    "*[._]moment[12]_0 *_pow_acc_0 *.[wb]_[0-9]*_[a-z]*_0 " RS_MASTERS_KEY ".* *." RS_MASTERS_KEY  \
    ".*"

bool rs_nested_is_state(const char *key) {
    return rs_matches_any(OPTIMIZER_KEYS, key, 0);
}

/* The path of the model's dict, with its dot: what all weights' keys have before their own. */
static rs_status find_model_prefix(const char **out, const rs_dist_tensors *all, rs_arena *arena,
                                   rs_error *err) {
    const rs_dist_tensor *first = NULL;
    *out = "";
    RS_EACH (stored, *all) {
        if (rs_nested_is_state(stored->key))
            continue;
        first = first ? first : stored;
        if (stored->path_length != first->path_length ||
            strncmp(stored->key, first->key, first->path_length) != 0)
            return RS_OK;
    }
    return first ? rs_arena_printf(out, arena, err, "%.*s", (int)first->path_length, first->key)
                 : RS_OK;
}

/* Maps static names to weights. Two weights of one rank with the same name are tied, but ranks
 * number their layers independently, so there it is ambiguous. */
static rs_status map_static_names(rs_map *out, bool *is_clear, const rs_dist_tensors *all,
                                  rs_arena *arena, rs_error *err) {
    RS_EACH (stored, *all) {
        if (rs_nested_is_state(stored->key) || !stored->static_name)
            continue;
        size_t twin = rs_map_get(out, stored->static_name);
        if (twin == RS_NONE)
            RS_TRY(rs_map_put(out, stored->static_name, stored - all->items, arena, err));
        else
            *is_clear &= all->items[twin].parts.items[0].file == stored->parts.items[0].file;
    }
    return RS_OK;
}

/* The static name begins at the key's start, or after any of its dots. */
static rs_status parse_state_key(rs_accumulator *out, rs_metadata *metadata,
                                 const rs_map *by_static, const char *key, rs_error *err) {
    *out = (rs_accumulator){.owner = RS_NONE};
    for (const char *at = key; at && out->owner == RS_NONE;
         at = strchr(at, '.') ? strchr(at, '.') + 1 : NULL) {
        if (rs_starts_with(at, RS_MASTERS_KEY "."))
            *out = (rs_accumulator){.owner = rs_map_get(by_static, at + strlen(RS_MASTERS_KEY ".")),
                                    .slot = RS_MASTER};
        else
            RS_TRY(rs_accumulator_parse(out, metadata, by_static, at, err));
    }
    return RS_OK;
}

rs_status rs_nested_match(rs_accumulator **out, rs_saved_flex *flex, rs_metadata *metadata,
                          const rs_dist_tensors *all, rs_arena *scratch, rs_error *err) {
    rs_arena *arena = metadata->arena;
    rs_accumulator *matched;
    rs_map by_static = {0};
    bool is_clear = true;
    *out = NULL;
    RS_NEW(matched, all->count, scratch, err);
    RS_TRY(map_static_names(&by_static, &is_clear, all, scratch, err));
    for (size_t i = 0; i < all->count && is_clear; i++) {
        matched[i] = (rs_accumulator){.owner = i, .slot = RS_WEIGHT};
        if (rs_nested_is_state(all->items[i].key))
            RS_TRY(parse_state_key(&matched[i], metadata, &by_static, all->items[i].key, err));
        is_clear = matched[i].owner != RS_NONE;
    }
    if (!is_clear)
        return RS_OK;
    RS_TRY(find_model_prefix(&flex->model_prefix, all, arena, err));
    for (size_t i = 0; i < all->count; i++) {
        const char *label;
        const char *key;
        RS_TRY(rs_arena_printf(&label, arena, err, "%d %s", matched[i].slot,
                               all->items[matched[i].owner].key + strlen(flex->model_prefix)));
        RS_TRY(rs_arena_printf(&key, arena, err, "%s", all->items[i].key));
        RS_TRY(rs_map_put(&flex->by_slot, label, flex->keys.count, arena, err));
        RS_PUSH(flex->keys, key, arena, err);
    }
    *out = matched;
    return RS_OK;
}

rs_status rs_nested_key(const char **out, const rs_saved_flex *flex, const char *name, int slot,
                        rs_arena *scratch, rs_error *err) {
    RS_TRY(rs_arena_printf(out, scratch, err, "%d %s", slot, name));
    size_t index = rs_map_get(&flex->by_slot, *out);
    *out = index == RS_NONE ? NULL : flex->keys.items[index];
    if (*out || slot != RS_WEIGHT)
        return RS_OK;
    return rs_arena_printf(out, scratch, err, "%s%s", flex->model_prefix, name);
}
