#include "family/wrappers.h"

#include "family/adapters.h"
#include "family/known_names.h"
#include "family/model_class.h"
#include "family/names.h"

#define DDP rs_known_data_parallel_wrapper[0]
#define OUTER_MODEL rs_known_outer_model[0]

bool rs_is_head_name(const char *name) {
    return rs_name_has_any(name, rs_known_heads, RS_AT_START);
}

size_t rs_common_prefix(const rs_names *names) {
    const char *first = names->count > 0 ? names->items[0] : "";
    size_t length = strlen(first);
    RS_EACH (name, *names) {
        size_t same = 0;
        while (same < length && (*name)[same] == first[same])
            same++;
        length = same;
    }
    while (length > 0 && first[length - 1] != '.')
        length--;
    return length;
}

/* ---- One name. ---- */

typedef rs_status stripper(const char **name, rs_arena *arena, rs_error *err);

static rs_status remove_each(const char **name, const char *const *components, rs_arena *arena,
                             rs_error *err) {
    rs_name_match match;
    for (; *components; components++)
        while (rs_name_find(&match, *name, *components, RS_AT_COMPONENT))
            RS_TRY(rs_name_replace(name, match, "", arena, err));
    return RS_OK;
}

static rs_status strip_runtime(const char **name, rs_arena *arena, rs_error *err) {
    return remove_each(name, rs_known_runtime_wrappers, arena, err);
}

/* The adapter's name follows a matrix in a live model, and not in PEFT's own files. The adapters
 * of a module's several tensors differ only in how deep they are nested, so that stays. */
static rs_status strip_tuned_layer(const char **name, rs_arena *arena, rs_error *err) {
    RS_TRY(rs_name_rewrite(name, RS_TOKEN_ADAPTER "base_layer.", RS_AT_COMPONENT, "", arena, err));
    RS_TRY(rs_name_rewrite(name, RS_TOKEN_ROWS ".{*}", RS_AT_END, RS_TOKEN_ROWS, arena, err));
    if (!rs_name_has(*name, RS_NESTED_ADAPTER, RS_AT_COMPONENT))
        RS_TRY(remove_each(name, rs_known_replaced_layers, arena, err));
    RS_TRY(
        rs_name_rewrite(name, "lora_embedding_A.{*}", RS_AT_END, "lora_embedding_A", arena, err));
    RS_TRY(
        rs_name_rewrite(name, "lora_embedding_B.{*}", RS_AT_END, "lora_embedding_B", arena, err));
    RS_TRY(rs_name_rewrite(name, "lora_magnitude_vector.{*}.weight", RS_AT_END,
                           "lora_magnitude_vector", arena, err));
    RS_TRY(rs_name_rewrite(name, "lora_A.{*}.", RS_AT_COMPONENT, "lora_A.", arena, err));
    return rs_name_rewrite(name, "lora_B.{*}.", RS_AT_COMPONENT, "lora_B.", arena, err);
}

static rs_status strip_saved_module(const char **name, rs_arena *arena, rs_error *err) {
    return rs_name_rewrite(name, RS_SAVED_MODULE, RS_AT_COMPONENT, "", arena, err);
}

/* Removes PEFT's prefix, and that of any module which holds the PeftModel. */
static rs_status strip_tuned_model(const char **name, rs_arena *arena, rs_error *err) {
    rs_name_match match;
    if (!rs_name_find(&match, *name, rs_known_tuned_model[0], RS_AT_COMPONENT))
        return RS_OK;
    match.begin = 0;
    return rs_name_replace(name, match, "", arena, err);
}

rs_status rs_plain_name(const char **out, const char *name, rs_arena *arena, rs_error *err) {
    RS_TRY(strip_runtime(&name, arena, err));
    RS_TRY(strip_tuned_model(&name, arena, err));
    RS_TRY(strip_tuned_layer(&name, arena, err));
    while (rs_starts_with(name, DDP))
        name += strlen(DDP);
    *out = name;
    return RS_OK;
}

/* ---- All the names of a model. ---- */

/* Applies `strip` to each name, or without it removes `prefix`. Changes nothing if two tensors
 * would get the same name. */
static rs_status strip_all(rs_names *names, stripper *strip, const char *prefix, rs_arena *arena,
                           rs_error *err) {
    rs_names stripped = {0};
    rs_map taken = {0};
    RS_EACH (stored, *names) {
        const char *name = *stored;
        if (strip)
            RS_TRY(strip(&name, arena, err));
        else if (rs_starts_with(name, prefix))
            name += strlen(prefix);
        size_t earlier = rs_map_get(&taken, name);
        if (earlier != RS_NONE && !rs_same(names->items[earlier], *stored))
            return RS_OK;
        RS_TRY(rs_map_put(&taken, name, stripped.count, arena, err));
        RS_PUSH(stripped, name, arena, err);
    }
    *names = stripped;
    return RS_OK;
}

/* A trained copy of a tied layer is tied no more, so it cannot go by that layer's name if the other
 * is stored too. */
static rs_status strip_saved_modules(rs_names *names, const rs_model *model, rs_arena *arena,
                                     rs_error *err) {
    const char **holders; /* (parameters): the first stored name of each */
    RS_NEW(holders, model->params.count, arena, err);
    RS_EACH (stored, *names) {
        const char *name = *stored;
        RS_TRY(strip_saved_module(&name, arena, err));
        size_t param = rs_map_get(&model->by_name, name);
        if (param == RS_NONE)
            continue;
        if (holders[param] && !rs_same(holders[param], *stored) &&
            (name != *stored || rs_name_has(holders[param], RS_SAVED_MODULE, RS_AT_COMPONENT)))
            return RS_OK;
        holders[param] = holders[param] ? holders[param] : *stored;
    }
    return strip_all(names, strip_saved_module, NULL, arena, err);
}

static bool all_start_with(const rs_names *names, const char *prefix) {
    RS_EACH (name, *names)
        if (!rs_starts_with(*name, prefix))
            return false;
    return names->count > 0;
}

rs_status rs_unwrap_runtime(rs_names *names, rs_arena *arena, rs_error *err) {
    RS_TRY(strip_all(names, strip_runtime, NULL, arena, err));
    while (all_start_with(names, DDP))
        RS_EACH (name, *names)
            *name += strlen(DDP);
    return RS_OK;
}

/* If exactly one name ends with the family's `first` parameter, what precedes it is a wrapper. */
static rs_status strip_to_family(rs_names *names, const char *first, rs_arena *arena,
                                 rs_error *err) {
    const char *prefix = NULL;
    RS_EACH (name, *names) {
        if (!rs_ends_with(*name, first))
            continue;
        size_t length = strlen(*name) - strlen(first);
        if (length == 0 || (prefix && (*name)[length - 1] == '.'))
            return RS_OK;
        if ((*name)[length - 1] == '.')
            RS_TRY(rs_arena_printf(&prefix, arena, err, "%.*s", (int)length, *name));
    }
    return prefix ? strip_all(names, NULL, prefix, arena, err) : RS_OK;
}

/* Many classes call their body "model" too. It is a wrapper if it holds a head or another "model",
 * or if the class is a body alone. */
static bool is_in_outer_model(const rs_names *names, rs_head head) {
    if (!all_start_with(names, OUTER_MODEL))
        return false;
    RS_EACH (name, *names) {
        const char *inside = *name + strlen(OUTER_MODEL);
        if (rs_is_head_name(inside) || rs_starts_with(inside, OUTER_MODEL) ||
            rs_starts_with(inside, DDP))
            return true;
    }
    return head == RS_NO_HEAD;
}

bool rs_names_are_tuned(const rs_names *names) {
    RS_EACH (name, *names)
        if (rs_name_has(*name, rs_known_tuned_model[0], RS_AT_COMPONENT) &&
            rs_is_tuning_name(*name))
            return true;
    return false;
}

rs_status rs_unwrap(rs_names *names, const rs_model *model, bool is_exported, rs_arena *arena,
                    rs_error *err) {
    RS_TRY(rs_unwrap_runtime(names, arena, err));
    bool has_prompt = false;
    RS_EACH (name, *names)
        has_prompt |= rs_starts_with(*name, rs_known_prompt[0]);
    RS_TRY(strip_all(names, has_prompt ? NULL : strip_tuned_model, rs_known_prompted_model[0],
                     arena, err));
    RS_TRY(strip_all(names, strip_tuned_layer, NULL, arena, err));
    RS_TRY(strip_saved_modules(names, model, arena, err));
    if (model->params.count > 0)
        RS_TRY(strip_to_family(names, model->params.items[0].name, arena, err));
    if (is_exported && !model->family)
        return RS_OK;
    bool is_body =
        model->params.count > 0 && rs_starts_with(model->params.items[0].name, OUTER_MODEL);
    rs_head head = is_body ? RS_UNNAMED_HEAD : rs_config_head(model->config);
    while (is_in_outer_model(names, head)) {
        RS_TRY(strip_all(names, NULL, OUTER_MODEL, arena, err));
        RS_TRY(rs_unwrap_runtime(names, arena, err));
    }
    return RS_OK;
}
