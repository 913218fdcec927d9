/* Finding a model's config, and checking it against the one that was saved. */
#include "checkpoint/model_config.h"

#define DEEPEST_NESTING 3
#define HEAD_COUNTS "*attention_heads *num_heads n_head n_heads"

/* Sizes that decide how stored tensors are cut and fused. Some leave no trace in any shape, so a
 * wrong one would scramble values unnoticed. The vocabulary is not among them, as jobs pad it. */
static const char *const sizes[] = {
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "moe_num_experts",
    "n_embd",
    "n_layer",
    "n_head",
    "n_inner",
    "d_model",
    "d_kv",
    "num_heads",
    "num_layers",
};

/* Keys of a job's arguments, and of no model's config. */
static const char *const argument_keys[] = {
    "output_dir",        "model_name_or_path", "learning_rate", "per_device_train_batch_size",
    "zero_optimization", "train_batch_size",   "peft_type",     "max_steps",
};

/* A size as the config gives or implies it, or 0. */
static int64_t size_in(const json_object *config, const char *key) {
    int64_t size;
    int64_t heads;
    if (rs_json_integer(&size, rs_json_get(config, key)))
        return size;
    if (!rs_json_integer(&heads, rs_json_get(config, "num_attention_heads")) || heads <= 0)
        return 0;
    if (rs_same(key, "head_dim") && rs_json_integer(&size, rs_json_get(config, "hidden_size")))
        return size / heads;
    return rs_same(key, "num_key_value_heads") ? heads : 0;
}

static bool has_sizes(const json_object *config) {
    for (size_t i = 0; i < RS_COUNT(sizes); i++)
        if (rs_json_get(config, sizes[i]))
            return true;
    return false;
}

/* A key that shows the file to be a job's arguments, or NULL. */
static const char *find_argument(const json_object *config) {
    for (size_t i = 0; i < RS_COUNT(argument_keys) && !has_sizes(config); i++)
        if (rs_json_get(config, argument_keys[i]) && !rs_json_get(config, "architectures"))
            return argument_keys[i];
    return NULL;
}

/* A model's parts may have configs of their own, such as "text_config". */
static rs_status check_same_sizes(const json_object *config, const json_object *saved, int depth,
                                  rs_error *err) {
    for (size_t i = 0; i < RS_COUNT(sizes); i++) {
        int64_t ours = size_in(config, sizes[i]);
        int64_t theirs = size_in(saved, sizes[i]);
        if (ours > 0 && theirs > 0 && ours != theirs)
            return rs_fail(err, RS_EUSAGE,
                           "%s is %" PRId64 ", but the checkpoint was saved with %" PRId64,
                           sizes[i], ours, theirs);
    }
    RS_JSON_EACH (member, config)
        if (depth < DEEPEST_NESTING && rs_ends_with(member.key, "_config") &&
            check_same_sizes(member.value, rs_json_get(saved, member.key), depth + 1, err) != RS_OK)
            return rs_wrap(err, "%s", member.key);
    return RS_OK;
}

rs_status rs_config_check_sizes(const json_object *config, const json_object *saved,
                                rs_error *err) {
    return check_same_sizes(config, saved, 0, err);
}

/* The number of key and value heads shows in shapes, once that of all heads is the same. */
static rs_status check_same_heads(const json_object *config, const json_object *saved, int depth,
                                  rs_error *err) {
    RS_JSON_EACH (member, config) {
        const json_object *other = rs_json_get(saved, member.key);
        int64_t ours;
        int64_t theirs;
        if (!other && rs_matches_any("n_head num_attention_heads", member.key, 0))
            other = rs_json_get(saved,
                                rs_same(member.key, "n_head") ? "num_attention_heads" : "n_head");
        if (rs_matches_any(HEAD_COUNTS, member.key, 0) && rs_json_integer(&ours, member.value) &&
            rs_json_integer(&theirs, other) && ours != theirs)
            return rs_fail(err, RS_EUSAGE,
                           "%s is %" PRId64 ", but the checkpoint was saved with %" PRId64,
                           member.key, ours, theirs);
        if (depth < DEEPEST_NESTING && rs_ends_with(member.key, "_config") &&
            check_same_heads(member.value, other, depth + 1, err) != RS_OK)
            return rs_wrap(err, "%s", member.key);
    }
    return RS_OK;
}

rs_status rs_config_check_heads(const json_object *config, const json_object *saved,
                                rs_error *err) {
    const json_object *text = rs_json_get(config, "text_config");
    const json_object *saved_text = rs_json_get(saved, "text_config");
    /* One side may be the language model of the other. */
    if (!text != !saved_text)
        return check_same_heads(text ? text : config, saved_text ? saved_text : saved, 0, err);
    return check_same_heads(config, saved, 0, err);
}

static rs_status load(json_object **out, rs_source *source, const char *path, rs_error *err) {
    rs_file *file;
    RS_TRY(rs_file_open(&file, source->disk, path, err));
    return rs_json_load(out, file, source->metadata->arena, err);
}

rs_status rs_source_neighbouring_config(json_object **out, rs_source *source, const char *name,
                                        rs_error *err) {
    const char *path;
    rs_path_kind kind;
    json_object *config;
    RS_TRY(rs_path_join(&path, source->folder, name, source->metadata->arena, err));
    RS_TRY(rs_path_kind_of(&kind, source->disk, path, err));
    if (kind != RS_PATH_FILE)
        return RS_OK;
    RS_TRY(load(&config, source, path, err));
    *out = find_argument(config) ? *out : config;
    return RS_OK;
}

static rs_status load_given(json_object **out, rs_source *source, rs_error *err) {
    const char *path = source->options->config_path;
    if (load(out, source, path, err) != RS_OK)
        return err->status = RS_EUSAGE;
    const char *argument = find_argument(*out);
    if (argument)
        return rs_fail(err, RS_EUSAGE,
                       "--config %s has \"%s\", so it holds a job's arguments; give the model's "
                       "config.json",
                       path, argument);
    if (!rs_json_get(*out, "model_type") && !has_sizes(*out) && !source->options->rules_path)
        return rs_fail(
            err, RS_EUSAGE,
            "--config %s has no \"model_type\" and no sizes; give the model's config.json", path);
    return RS_OK;
}

/* A description has the config as the source had it, where config.json may be written for a padded
 * vocabulary. So config.json counts only if the user has changed it, and then without that padding.
 */
static rs_status find_own(json_object **out, rs_source *source, json_object *described,
                          rs_error *err) {
    const json_object *listed = rs_json_get(rs_json_get(source->manifest, "files"), "config.json");
    size_t file;
    *out = described;
    if (!rs_source_has(source, "config.json"))
        return RS_OK;
    RS_TRY(rs_source_use(&file, source, "config.json", err));
    const rs_file *own = source->metadata->files.items[file];
    if (described && listed && own->checksums)
        return RS_OK;
    if (rs_source_json(out, source, "config.json", source->metadata->arena, err) != RS_OK)
        return described && err->status == RS_ECORRUPT ? err->status = RS_EUSAGE : err->status;
    if (check_same_sizes(*out, described, 0, err) != RS_OK)
        return rs_wrap(err, "%s was edited, and no longer fits the tensors", own->path);
    json_object *words = rs_json_get(described, "vocab_size");
    if (words && json_object_object_add(*out, "vocab_size", json_object_get(words)) != 0) {
        json_object_put(words);
        return rs_out_of_memory(err);
    }
    return RS_OK;
}

static rs_status check_given(const json_object *given, const json_object *own,
                             const rs_source *source, rs_error *err) {
    if ((source->options->replaces_own_config ? rs_config_check_heads(given, own, err)
                                              : check_same_sizes(given, own, 0, err)) == RS_OK)
        return RS_OK;
    rs_error_prefix(err, "--config %s contradicts the config of %s", source->options->config_path,
                    source->metadata->path);
    return rs_advise(err, "; leave out --config, or give this model's");
}

rs_status rs_source_adopt_inner_config(rs_source *source, const char *name, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const rs_open_options *options = source->options;
    json_object *own;
    size_t file;
    RS_TRY(rs_source_use(&file, source, name, err));
    RS_TRY(rs_json_load(&own, metadata->files.items[file], metadata->arena, err));
    if (options->config_path)
        return check_given(metadata->model.config, own, source, err);
    if (rs_json_get(source->manifest, "config") || options->ignores_family)
        return RS_OK;
    return rs_metadata_adopt_config(metadata, own, options->rules_path, source->disk, err);
}

rs_status rs_source_find_config(json_object **out, rs_source *source,
                                const json_object *description, rs_error *err) {
    const rs_open_options *options = source->options;
    json_object *own = NULL;
    rs_status status = find_own(&own, source, rs_json_get(description, "config"), err);
    /* --config stands in for a config.json that cannot be used. */
    if (options->config_path && (status == RS_ECORRUPT || status == RS_EUSAGE))
        own = rs_json_get(description, "config");
    else
        RS_TRY(status);
    if (options->config_path) {
        RS_TRY(load_given(out, source, err));
        return check_given(*out, own, source, err);
    }
    if (!own && source->file && !description)
        RS_TRY(rs_source_neighbouring_config(&own, source, "config.json", err));
    *out = own ? own : options->fallback_config;
    return RS_OK;
}
