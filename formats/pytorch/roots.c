/* Finding where a trainer put its model and its optimizers, from the keys alone. */
#include "tree.h"

#include "family/names.h"
#include "family/wrappers.h"

#include <ctype.h>
#include <strings.h>

bool rs_tree_has_word(const char *key, const char *words) {
    for (size_t length; *key; key += length + (key[length] != '\0')) {
        length = strcspn(key, "._");
        const char *word = words;
        for (size_t size; *word; word += size + (word[size] != '\0')) {
            size = strcspn(word, " ");
            if (size == length && strncasecmp(key, word, size) == 0)
                return true;
        }
    }
    return false;
}

static bool starts_with_component(const char *key, const char *word) {
    return rs_starts_with(key, word) && (key[strlen(word)] == '.' || key[strlen(word)] == '\0');
}

static rs_status copy_prefix(const char **out, rs_tree_reader *r, const char *text,
                             const char *end) {
    return rs_arena_printf(out, r->scratch, r->err, "%.*s", (int)(end - text), text);
}

const char *rs_tree_within_optimizer(const rs_tree_reader *r, const char *key) {
    RS_EACH (root, r->optimizers) {
        if (!rs_starts_with(key, *root))
            continue;
        const char *rest = key + strlen(*root);
        if (starts_with_component(rest, "state") || starts_with_component(rest, "param_groups"))
            return rest;
    }
    return NULL;
}

/* An optimizer's root is what precedes "param_groups" in a key, or "state." in that of a momentum.
 */
static rs_status find_optimizers(rs_tree_reader *r) {
    RS_EACH (entry, r->tree.entries) {
        const char *key = entry->key;
        rs_name_match at;
        bool is_group = rs_name_find(&at, key, "param_groups", RS_AT_COMPONENT) &&
                        starts_with_component(key + at.begin, "param_groups");
        bool is_momentum =
            !is_group && (rs_ends_with(key, ".exp_avg") || rs_ends_with(key, ".momentum_buffer")) &&
            rs_name_find(&at, key, "state.", RS_AT_COMPONENT);
        if ((!is_group && !is_momentum) || rs_tree_within_optimizer(r, key))
            continue;
        const char *root;
        RS_TRY(copy_prefix(&root, r, key, key + at.begin));
        RS_PUSH(r->optimizers, root, r->scratch, r->err);
    }
    return RS_OK;
}

static int model_likelihood(const char *root) {
    if (rs_tree_has_word(root, "ema swa"))
        return 0;
    return !root[0] || rs_same(root, "model.") || rs_ends_with(root, ".model.") ? 2 : 1;
}

/* The end of a key that is its name in the innermost dict, or NULL if no path tells. */
static const char *innermost_name(const rs_state_entry *entry) {
    const char *name = rs_py_string(rs_py_at(entry->path, rs_py_length(entry->path) - 1));
    return name && rs_ends_with(entry->key, name) ? strchr(entry->key, '\0') - strlen(name) : NULL;
}

/* If a key ends in `name`, ignoring wrappers, gives the prefix before that; or else NULL. */
static rs_status root_above(const char **out, rs_tree_reader *r, const rs_state_entry *entry,
                            const char *name) {
    const char *starts[] = {innermost_name(entry), entry->key};
    *out = NULL;
    for (size_t i = 0; i < RS_COUNT(starts); i++) {
        for (const char *at = starts[i]; at; at = strchr(at, '.') ? strchr(at, '.') + 1 : NULL) {
            const char *plain;
            RS_TRY(rs_plain_name(&plain, at, r->scratch, r->err));
            if (rs_same(plain, name))
                return copy_prefix(out, r, entry->key, at);
        }
    }
    return RS_OK;
}

/* Finds the model among the roots that hold the parameter `name`. A longer root is a module inside
 * the model. Other roots are copies, such as an EMA, and only their names distinguish them. */
static rs_status find_model_of(rs_tree_reader *r, const char *name) {
    rs_names roots = {0};
    RS_TRY(rs_plain_name(&name, name, r->scratch, r->err));
    const char *leaf = strrchr(name, '.') ? strrchr(name, '.') : name;
    RS_EACH (entry, r->tree.entries) {
        const char *root = NULL;
        if (entry->is_tensor && rs_ends_with(entry->key, leaf) &&
            !rs_tree_within_optimizer(r, entry->key))
            RS_TRY(root_above(&root, r, entry, name));
        if (!root)
            continue;
        RS_PUSH(roots, root, r->scratch, r->err);
        int lead = r->model ? model_likelihood(root) - model_likelihood(r->model) : 1;
        if (lead == 0)
            lead = rs_compare_u64(strlen(r->model), strlen(root));
        if (lead > 0 || (lead == 0 && strcmp(root, r->model) < 0))
            r->model = root;
    }
    RS_EACH (root, roots)
        if (r->model && model_likelihood(*root) == model_likelihood(r->model) &&
            !rs_starts_with(*root, r->model))
            RS_PUSH(r->rivals, *root, r->scratch, r->err);
    return RS_OK;
}

/* Weights count before the bytes of a random state, which outnumber those of a small model. */
static bool is_larger(const rs_state_entry *entry, const rs_state_entry *other) {
    if (!other || rs_dtype_is_castable(entry->dtype) != rs_dtype_is_castable(other->dtype))
        return !other || rs_dtype_is_castable(entry->dtype);
    return rs_shape_elements(&entry->shape) > rs_shape_elements(&other->shape);
}

/* Takes the root that --model-root names, or that it named when the folder was written. The
 * checkpoint of --like may lack that root. */
static rs_status take_chosen_root(rs_tree_reader *r) {
    const char *asked = ((const rs_tree_options *)r->source->format_options)->model_root;
    const json_object *recorded = rs_json_get(r->metadata->run.by_format, r->metadata->format);
    const char *root = rs_json_string(rs_json_get(recorded, "chosen_root"));
    if (asked)
        RS_TRY(rs_arena_printf(&root, r->scratch, r->err, "%s.", asked));
    RS_EACH (entry, r->tree.entries)
        if (root && entry->is_tensor && rs_starts_with(entry->key, root) &&
            !rs_tree_within_optimizer(r, entry->key))
            r->model = root;
    r->is_root_chosen = r->model != NULL;
    if (asked && !r->model && !r->source->options->is_like)
        return rs_fail(r->err, RS_EUSAGE,
                       "--model-root: %s has no weight whose key starts with '%s'", r->tree.path,
                       root);
    return RS_OK;
}

/* The model's root is found from a parameter that the optimizer names, or else from the largest
 * tensor, which belongs to the model or to a copy of it. */
rs_status rs_tree_find_roots(rs_tree_reader *r) {
    RS_TRY(find_optimizers(r));
    RS_TRY(take_chosen_root(r));
    r->model = r->model ? r->model : r->profile->model;
    if (r->model && !r->is_root_chosen && r->profile->tool == &rs_tool_lightning)
        return rs_tree_find_lightning_average(r);
    if (r->model)
        return RS_OK;
    const rs_state_entry *largest = NULL;
    const char *trained = NULL;
    RS_EACH (entry, r->tree.entries) {
        const char *rest = rs_tree_within_optimizer(r, entry->key);
        if (!rest && entry->is_tensor && is_larger(entry, largest))
            largest = entry;
        if (!trained && rest && rs_starts_with(rest, "state.") &&
            !isdigit((unsigned char)rest[strlen("state.")]) && strchr(rest + strlen("state."), '.'))
            RS_TRY(copy_prefix(&trained, r, rest + strlen("state."), strrchr(rest, '.')));
    }
    if (!largest)
        return rs_fail(
            r->err, RS_EUNSUPPORTED,
            "%s lists no weights; if a Trainer saved it, give the folder that has the model too",
            r->tree.path);
    if (trained)
        RS_TRY(find_model_of(r, trained));
    if (!r->model && innermost_name(largest))
        RS_TRY(find_model_of(r, innermost_name(largest)));
    r->model = r->model ? r->model : "";
    return RS_OK;
}

bool rs_tree_is_of_model(const rs_tree_reader *r, const rs_state_entry *entry) {
    if (rs_tree_within_optimizer(r, entry->key) || !rs_starts_with(entry->key, r->model))
        return false;
    if (r->model[0])
        return true;
    return rs_py_length(entry->path) <= 1 &&
           (entry->is_tensor || rs_ends_with(entry->key, "_extra_state"));
}
