#include "checkpoint/adapter_config.h"

#include "checkpoint/attachments.h"
#include "checkpoint/file_names.h"
#include "checkpoint/losses.h"
#include "tensor/origin.h"

#include <math.h>
#include <regex.h>

#define MOST_CONFIG_BYTES (16 * RS_MIB)
#define MOST_PATTERN_BYTES 1024

rs_status rs_adapter_config_find(json_object **out, const rs_metadata *metadata, rs_error *err) {
    const rs_attachment *attachment = rs_metadata_attachment(metadata, RS_ADAPTER_CONFIG_NAME);
    const char *text;
    *out = metadata->model.adapter_config;
    if (*out || !attachment)
        return RS_OK;
    if (attachment->file->size > MOST_CONFIG_BYTES)
        return rs_fail(err, RS_ECORRUPT, "%s: " RS_ADAPTER_CONFIG_NAME " is too large for a config",
                       metadata->path);
    RS_TRY(rs_attachment_read(&text, attachment, metadata->arena, err));
    if (rs_json_parse(out, text, attachment->file->size, metadata->arena, err) != RS_OK)
        return rs_wrap(err, "%s: " RS_ADAPTER_CONFIG_NAME, metadata->path);
    return RS_OK;
}

rs_status rs_adapter_config_require(json_object **out, const rs_metadata *metadata, rs_error *err) {
    RS_TRY(rs_adapter_config_find(out, metadata, err));
    if (*out)
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "%s does not record its adapters' settings, such as lora_alpha; give the job's "
                   "own " RS_ADAPTER_CONFIG_NAME " as --adapter-config",
                   metadata->path);
}

rs_status rs_adapter_config_replace(rs_metadata *metadata, const char *path, rs_disk *disk,
                                    rs_error *err) {
    rs_attachment given = {
        .name = RS_ADAPTER_CONFIG_NAME, .belonging = RS_OF_MODEL, .state = RS_STATE_ADAPTERS};
    json_object *config;
    if (rs_file_open(&given.file, disk, path, err) != RS_OK ||
        rs_json_load(&config, given.file, metadata->arena, err) != RS_OK)
        return rs_wrap(err, "--adapter-config");
    rs_metadata_detach(metadata, given.name);
    metadata->model.adapter_config = rs_adapter_config_is_canonical(config) ? NULL : config;
    if (metadata->model.adapter_config)
        return RS_OK;
    RS_PUSH(metadata->files, given.file, metadata->arena, err);
    RS_PUSH(metadata->attachments, given, metadata->arena, err);
    return RS_OK;
}

rs_status rs_adapter_config_untie(rs_source *source, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const json_object *ties = rs_json_get(metadata->model.config, "tie_word_embeddings");
    json_object *config;
    rs_file *file;
    if (!metadata->model.family || (ties && !rs_json_is_true(ties)) ||
        !rs_source_has(source, RS_ADAPTER_CONFIG_NAME))
        return RS_OK;
    RS_TRY(rs_source_find_file(&file, source, RS_ADAPTER_CONFIG_NAME, metadata->arena, err));
    rs_status status = rs_json_load(&config, file, metadata->arena, err);
    if (status != RS_OK) /* damage is reported where the settings are needed */
        return status == RS_ECORRUPT ? RS_OK : status;
    bool is_apart = rs_adapter_config_saves(config, "lm_head.weight") &&
                    !rs_json_is_true(rs_json_get(config, "ensure_weight_tying"));
    if (!is_apart && !source->options->has_own_head)
        return RS_OK;
    return rs_json_replace(&metadata->model.config, "tie_word_embeddings",
                           json_object_new_boolean(false), metadata->arena, err);
}

bool rs_adapter_job_trains(const json_object *config, const rs_param *param) {
    const char *bias = rs_json_string(rs_json_get(config, "bias"));
    return rs_param_is_trained(param) ||
           (bias && !rs_same(bias, "none") && rs_ends_with(param->name, ".bias"));
}

/* ---- Variants. ---- */

/* Python's truth, but that an index of 0 counts too. */
static bool is_set(const json_object *value) {
    if (json_object_is_type(value, json_type_boolean))
        return rs_json_is_true(value);
    if (json_object_is_type(value, json_type_object))
        return rs_json_first(value).key != NULL;
    return json_object_is_type(value, json_type_array) ? rs_json_length(value) > 0 : value != NULL;
}

/* Both libraries add a variant as a switch or a config of its own, so unknown ones are refused. */
rs_status rs_adapter_config_check(const json_object *config, bool has_jobs_base, rs_error *err) {
    static const char variants[] =
        "use_* *_config lora_bias layer_replication alora_* lora_use_mixer do_qat pissa loraga";
    static const char harmless[] =
        "use_rslora use_quick_lora use_intermediate_api runtime_config "
        "eva_config megatron_config loftq_config corda_config lora_ga_config";
    const char *type = rs_json_string(rs_json_get(config, "peft_type"));
    const char *start = rs_json_string(rs_json_get(config, "init_lora_weights"));
    if (type && !rs_same(type, "LORA"))
        return rs_fail(err, RS_EUNSUPPORTED, "the adapters are %s, and only LoRA is supported",
                       type);
    RS_JSON_EACH (member, config)
        if (is_set(member.value) && rs_matches_any(variants, member.key, 0) &&
            !rs_matches_any(harmless, member.key, 0))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "the adapters' config sets \"%s\", and only plain LoRA and rsLoRA are "
                           "supported",
                           member.key);
    if (!start || has_jobs_base || rs_matches_any("[gG]aussian eva orthogonal mica nora", start, 0))
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED,
                   "the adapters were initialised with \"%s\", which changes the base model. If "
                   "--base is that residual model, give an --adapter-config with "
                   "\"init_lora_weights\": true",
                   start);
}

/* ---- Patterns, which are Python's regular expressions. ---- */

/* Appends what follows a backslash. Returns false if POSIX has nothing like it. */
static bool put_escape(rs_text *posix, char letter, bool is_in_brackets) {
    const char *class = letter == 'd' ? "0-9" : letter == 'w' ? "[:alnum:]_" : NULL;
    if (class)
        rs_text_printf(posix, is_in_brackets ? "%s" : "[%s]", class);
    else if (is_in_brackets || strchr("-_/", letter))
        rs_text_append(posix, &letter, 1);
    else
        rs_text_printf(posix, "\\%c", letter);
    return class || (letter && strchr(is_in_brackets ? "._" : ".-_/()[]{}*+?|^$\\", letter));
}

/* Lazy repeats match the same names as greedy ones. Counted repeats of groups are left out, as they
 * can take regcomp any amount of memory. */
static bool translate(rs_text *posix, const char *python) {
    bool is_in_brackets = false;
    for (const char *c = python; *c; c++) {
        if (*c == '\\') {
            if (!put_escape(posix, *++c, is_in_brackets))
                return false;
            continue;
        }
        rs_text_append(posix, c, 1);
        if (is_in_brackets || *c == '[') {
            is_in_brackets = *c != ']';
        } else if (rs_starts_with(c, "(?:")) {
            c += 2;
        } else if (*c == '{') {
            size_t count = strspn(c + 1, "0123456789,");
            if (count == 0 || count > 3 || c == python || strchr(")}*+?", c[-1]))
                return false;
        } else if (strchr("(*+?}", *c) && (c[1] == '?' || c[1] == '+')) {
            if (*c++ == '(' || *c == '+')
                return false;
        }
    }
    return strlen(python) <= MOST_PATTERN_BYTES;
}

/* The pattern must match to a name's end, from what `start` matches. Unless `is_known` is false,
 * the caller frees `out`. */
static rs_status compile(regex_t *out, bool *is_known, const char *start, const char *python,
                         rs_arena *arena, rs_error *err) {
    rs_text posix = {.arena = arena};
    rs_text_printf(&posix, "%s(", start);
    *is_known = translate(&posix, python);
    rs_text_printf(&posix, ")$");
    RS_TRY(rs_text_check(&posix, err));
    *is_known = *is_known && regcomp(out, posix.bytes, REG_EXTENDED | REG_NOSUB) == 0;
    return RS_OK;
}

static rs_status apply_pattern(const json_object **values, rs_json_member pattern,
                               const rs_names *layers, rs_arena *scratch, rs_error *err) {
    regex_t compiled;
    bool is_known;
    RS_TRY(compile(&compiled, &is_known, "^(.*\\.)?", pattern.key, scratch, err));
    if (!is_known)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the adapters' config has the pattern \"%s\", which reshard cannot match; "
                       "give an --adapter-config that names the layers more plainly",
                       pattern.key);
    for (size_t i = 0; i < layers->count; i++)
        if (!values[i] && regexec(&compiled, layers->items[i], 0, NULL, 0) == 0)
            values[i] = pattern.value;
    regfree(&compiled);
    return RS_OK;
}

/* Each layer's number: that of the first pattern that ends its name, or else the config's own. */
static rs_status find_numbers(double *out, const json_object *config, const char *key,
                              const char *patterns, const rs_names *layers, rs_arena *arena,
                              rs_error *err) {
    const json_object **values;
    RS_NEW(values, layers->count, arena, err);
    RS_JSON_EACH (pattern, rs_json_get(config, patterns))
        RS_TRY_IN_SCRATCH(scratch, apply_pattern(values, pattern, layers, &scratch, err));
    for (size_t i = 0; i < layers->count; i++) {
        const json_object *value = values[i] ? values[i] : rs_json_get(config, key);
        bool is_number = json_object_is_type(value, json_type_int) ||
                         json_object_is_type(value, json_type_double);
        out[i] = is_number ? json_object_get_double(value) : NAN;
        if (!isfinite(out[i]))
            return rs_fail(err, RS_EUSAGE, "the adapters' config gives '%s' no number as \"%s\"",
                           layers->items[i], key);
    }
    return RS_OK;
}

rs_status rs_adapter_scales(double *scales, const json_object *config, const rs_names *layers,
                            const uint64_t *ranks, rs_arena *arena, rs_error *err) {
    bool is_stabilised = rs_json_is_true(
        rs_json_get(config, rs_adapter_config_is_canonical(config) ? "use_rslora" : "rslora"));
    double *stated;
    RS_NEW(stated, layers->count, arena, err);
    RS_TRY(find_numbers(stated, config, "r", "rank_pattern", layers, arena, err));
    RS_TRY(find_numbers(scales, config, "lora_alpha", "alpha_pattern", layers, arena, err));
    for (size_t i = 0; i < layers->count; i++) {
        if (stated[i] != (double)ranks[i])
            return rs_fail(err, RS_EUSAGE,
                           "the adapter of '%s' has rank %" PRIu64
                           ", but the adapters' config says %g, and so is another job's",
                           layers->items[i], ranks[i], stated[i]);
        scales[i] /= is_stabilised ? sqrt(stated[i]) : stated[i];
    }
    return RS_OK;
}

/* ---- Which modules a config selects. ---- */

bool rs_adapter_config_saves(const json_object *config, const char *name) {
    const json_object *modules = rs_json_get(config, "modules_to_save");
    for (size_t i = 0; i < rs_json_length(modules); i++) {
        const char *module = rs_json_string(rs_json_at(modules, i));
        for (const char *at = name; module && *module && (at = strstr(at, module)); at++)
            if (at[strlen(module)] == '.')
                return true;
    }
    return false;
}

/* `choice` is a pattern for whole names, or a list of their last components. Leaves `out` as it is
 * for a pattern that cannot be matched. */
static rs_status selects(bool *out, const json_object *choice, const char *name, rs_arena *arena,
                         rs_error *err) {
    if (rs_json_string(choice)) {
        regex_t compiled;
        bool is_known;
        RS_TRY(compile(&compiled, &is_known, "^", rs_json_string(choice), arena, err));
        if (!is_known)
            return RS_OK;
        *out = regexec(&compiled, name, 0, NULL, 0) == 0;
        regfree(&compiled);
        return RS_OK;
    }
    *out = rs_json_has_string(choice, name);
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.'))
        *out |= rs_json_has_string(choice, dot + 1);
    return RS_OK;
}

rs_status rs_adapter_config_targets(bool *out, const json_object *config, const char *name,
                                    rs_arena *arena, rs_error *err) {
    const json_object *modules = rs_json_get(config, "target_modules");
    bool is_excluded = true;
    const char *inside;
    RS_TRY(selects(out, rs_json_get(config, "target_parameters"), name, arena, err));
    *out |= rs_same(rs_json_string(modules), "all-linear");
    if (!*out)
        RS_TRY(selects(out, modules, name, arena, err));
    RS_TRY(selects(&is_excluded, rs_json_get(config, "exclude_modules"), name, arena, err));
    RS_TRY(rs_arena_printf(&inside, arena, err, "%s.", name));
    *out = *out && !is_excluded && !rs_adapter_config_saves(config, inside) &&
           !is_set(rs_json_get(config, "layers_to_transform"));
    return RS_OK;
}
