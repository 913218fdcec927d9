#include "family/wrappers.h"

#include "family/model_class.h"
#include "family/names.h"

#define DDP "module."
#define OUTER_MODEL "model."            /* as a LightningModule usually calls it */
#define TUNED_MODEL "base_model.model." /* PEFT's */
#define PROMPTED_MODEL "base_model."    /* prompt tuning has no tuner between it and the model */

/* These may wrap any module, so they come at any depth. */
static const char *const runtime_wrappers[] = {"_orig_mod.", "_checkpoint_wrapped_module.",
                                               "_fsdp_wrapped_module.", "_forward_module."};
/* Where PEFT keeps a layer that it has replaced. */
static const char *const replaced_layers[] = {"base_layer.", "original_module."};
static const char *const heads[] = {"lm_head.",   "score.",      "classifier.", "cls.",
                                    "embed_out.", "qa_outputs.", "proj_out."};

bool rs_is_head_name(const char *name) {
    for (size_t i = 0; i < RS_COUNT(heads); i++)
        if (rs_starts_with(name, heads[i]))
            return true;
    return false;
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

static rs_status remove_each(const char **name, const char *const *components, size_t count,
                             rs_arena *arena, rs_error *err) {
    rs_name_match match;
    for (size_t i = 0; i < count; i++)
        while (rs_name_find(&match, *name, components[i], RS_AT_COMPONENT))
            RS_TRY(rs_name_replace(name, match, "", arena, err));
    return RS_OK;
}

static rs_status strip_runtime(const char **name, rs_arena *arena, rs_error *err) {
    return remove_each(name, runtime_wrappers, RS_COUNT(runtime_wrappers), arena, err);
}

/* The adapter's name follows a matrix in a live model, and not in PEFT's own files. */
static rs_status strip_tuned_layer(const char **name, rs_arena *arena, rs_error *err) {
    RS_TRY(remove_each(name, replaced_layers, RS_COUNT(replaced_layers), arena, err));
    RS_TRY(rs_name_rewrite(name, "lora_A.{*}.", RS_AT_COMPONENT, "lora_A.", arena, err));
    return rs_name_rewrite(name, "lora_B.{*}.", RS_AT_COMPONENT, "lora_B.", arena, err);
}

/* Whatever holds the PeftModel goes with it. */
static rs_status strip_tuned_model(const char **name, rs_arena *arena, rs_error *err) {
    rs_name_match match;
    if (!rs_name_find(&match, *name, TUNED_MODEL, RS_AT_COMPONENT))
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

/* Applies `strip`, or else takes `prefix` off the names that have it. */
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

/* The model is where its first parameter is, if only one tensor ends with that name. */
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

static bool has_prompt(const rs_names *names) {
    RS_EACH (name, *names)
        if (rs_starts_with(*name, "prompt_encoder.default."))
            return true;
    return false;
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

rs_status rs_unwrap(rs_names *names, const rs_model *model, bool is_exported, rs_arena *arena,
                    rs_error *err) {
    RS_TRY(rs_unwrap_runtime(names, arena, err));
    RS_TRY(
        strip_all(names, has_prompt(names) ? NULL : strip_tuned_model, PROMPTED_MODEL, arena, err));
    RS_TRY(strip_all(names, strip_tuned_layer, NULL, arena, err));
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
