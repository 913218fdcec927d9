/* Reading a moving average of the weights, which a job keeps under a root of its own. */
#include "tree.h"

/* A module with two children, such as self.model and self.ema, keeps a model and its average if
 * both have as many tensors. AveragedModel has one more, its count. */
static rs_status find_averaged_child(rs_tree_reader *r) {
    const char *roots[2] = {0}; /* of the model, and of the average */
    size_t counts[2] = {0};
    RS_EACH (entry, r->tree.entries) {
        if (!rs_starts_with(entry->key, r->model))
            continue;
        const char *dot = strchr(entry->key + strlen(r->model), '.');
        const char *root;
        if (!dot)
            return RS_OK;
        RS_TRY(rs_arena_printf(&root, r->scratch, r->err, "%.*s", (int)(dot + 1 - entry->key),
                               entry->key));
        bool is_average = rs_tree_has_word(root, RS_TREE_AVERAGE_WORDS);
        if (roots[is_average] && !rs_same(roots[is_average], root))
            return RS_OK;
        roots[is_average] = root;
        counts[is_average] += !rs_ends_with(entry->key, ".n_averaged");
    }
    if (counts[0] > 0 && counts[0] == counts[1])
        r->model = roots[0];
    return RS_OK;
}

rs_status rs_tree_find_lightning_average(rs_tree_reader *r) {
    bool has_callback = false;
    RS_EACH (entry, r->tree.entries)
        has_callback |= rs_starts_with(entry->key, RS_LIGHTNING_TRAINED ".");
    if (!has_callback)
        return find_averaged_child(r);
    r->average = r->source->options->skips_optimizer ? NULL : r->model;
    r->model = RS_LIGHTNING_TRAINED ".";
    return RS_OK;
}

/* If an entry is the average of a weight, gives that weight and the root of the entry's key. */
static rs_status find_averaged(const rs_stored_tensor **weight, const char **root,
                               rs_tree_reader *r, const rs_state_entry *entry) {
    const char *key = entry->key;
    bool is_under_root = r->average && rs_starts_with(key, r->average);
    *weight = NULL;
    if (entry->dtype == RS_NO_DTYPE || entry->chunks.count == 0 || rs_tree_is_of_model(r, entry) ||
        rs_tree_within_optimizer(r, key))
        return RS_OK;
    *root = r->average;
    if (is_under_root)
        RS_TRY(rs_tree_find_weight(weight, r, key + strlen(r->average)));
    if (!is_under_root && !rs_tree_has_word(key, RS_TREE_AVERAGE_WORDS))
        return RS_OK;
    for (const char *dot = strchr(key, '.'); dot && !*weight; dot = strchr(dot + 1, '.')) {
        RS_TRY(rs_arena_printf(root, r->scratch, r->err, "%.*s", (int)(dot + 1 - key), key));
        /* AveragedModel's "module." belongs to the root, though a wrapper has that name too. */
        if (rs_tree_has_word(*root, RS_TREE_AVERAGE_WORDS) && !rs_starts_with(dot + 1, "module."))
            RS_TRY(rs_tree_find_weight(weight, r, dot + 1));
    }
    if (*weight && !rs_shape_equal(&entry->shape, &(*weight)->shape))
        *weight = NULL;
    return RS_OK;
}

rs_status rs_tree_read_average(rs_tree_reader *r) {
    const rs_stored_tensor *weight;
    const char *only_root = NULL;
    const char *root;
    int slot;
    if ((r->profile->tool && !r->source->file) || r->metadata->model.slot_count == RS_MAX_SLOTS)
        return RS_OK;
    RS_EACH (entry, r->tree.entries) {
        RS_TRY(find_averaged(&weight, &root, r, entry));
        if (weight && only_root && !rs_same(root, only_root))
            return RS_OK;
        only_root = weight ? root : only_root;
    }
    if (!only_root)
        return RS_OK;
    r->average = only_root;
    RS_TRY(rs_model_slot(&slot, &r->metadata->model, RS_EMA, r->metadata->arena, r->err));
    RS_EACH (entry, r->tree.entries) {
        RS_TRY(find_averaged(&weight, &root, r, entry));
        if (weight)
            RS_TRY(rs_tree_place(r, entry, weight, slot));
    }
    return RS_OK;
}
