/* The format's hooks, and the names that verl gives its folders, files and FSDP1's units. */
#include "verl.h"

#include <stdio.h>

#define ACTOR "actor"

rs_label rs_verl_file_name(const char *kind, int ranks, int rank) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "%s_world_size_%d_rank_%d.pt", kind, ranks, rank);
    return name;
}

/* A layer is a numbered module that has modules of its own, unlike the members of a Sequential. */
size_t rs_verl_unit_length(const char *name) {
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        const char *end = dot + 1 + strspn(dot + 1, "0123456789");
        size_t length = end - name;
        if (end > dot + 1 && *end == '.')
            return rs_matches_any(".weight .bias", end, 0) ? 0 : length + 1;
    }
    return 0;
}

bool rs_verl_same_unit(const char *a, const char *b) {
    size_t length = rs_verl_unit_length(a);
    return length == rs_verl_unit_length(b) && strncmp(a, b, length) == 0;
}

void rs_verl_put_members(rs_json_writer *json, const json_object *groups) {
    rs_json_begin_array(json, "members");
    for (size_t i = 0; i < rs_json_length(groups); i++)
        rs_json_put_value(json, NULL, rs_json_get(rs_json_at(groups, i), "params"));
    rs_json_end_array(json);
}

rs_status rs_verl_name_folders(rs_verl_folders *out, const char *step, bool has_role,
                               rs_arena *arena, rs_error *err) {
    const char **at = out->prefixes;
    RS_TRY(rs_arena_printf(&at[RS_VERL_IN_STEP], arena, err, "%s%s", step ? step : "",
                           step ? "/" : ""));
    RS_TRY(rs_arena_printf(&at[RS_VERL_IN_ROLE], arena, err, "%s%s", at[RS_VERL_IN_STEP],
                           has_role ? ACTOR "/" : ""));
    return rs_arena_printf(&at[RS_VERL_IN_HUGGINGFACE], arena, err, "%shuggingface/",
                           at[RS_VERL_IN_ROLE]);
}

/* Looks for rank files in a step's folder, which is NULL for the source's own, and in its actor's.
 * Leaves the prefixes NULL if there are none. */
static rs_status find_role(rs_verl_folders *out, const rs_source *source, const char *step,
                           rs_error *err) {
    for (int has_role = 0; has_role < 2; has_role++) {
        rs_names names = source->names;
        rs_path_kind kind = RS_PATH_FOLDER;
        const char *path;
        RS_TRY(rs_verl_name_folders(out, step, has_role, source->metadata->arena, err));
        const char *role = out->prefixes[RS_VERL_IN_ROLE];
        if (has_role && !step && !rs_source_has(source, ACTOR))
            break;
        if (role[0])
            RS_TRY(rs_source_locate(&path, &kind, source, has_role && !step ? ACTOR : step, err));
        if (kind != RS_PATH_FOLDER)
            break;
        if (role[0])
            RS_TRY(rs_source_list(&names, source, role, err));
        RS_EACH (name, names)
            if (rs_matches_any(RS_VERL_MODEL_FILES, *name, 0))
                return RS_OK;
    }
    *out = (rs_verl_folders){0};
    return RS_OK;
}

static bool probe(const rs_source *source) {
    rs_verl_folders found = {0};
    rs_status status = find_role(&found, source, NULL, source->probe_failure);
    RS_EACH (name, source->names)
        if (status == RS_OK && !found.prefixes[0] && rs_starts_with(*name, RS_VERL_STEP))
            status = find_role(&found, source, *name, source->probe_failure);
    return status == RS_OK && found.prefixes[0];
}

static rs_status current_step(const char **name, rs_source *source, rs_error *err) {
    if (!rs_source_has(source, RS_VERL_POINTER))
        return RS_OK;
    RS_TRY(rs_read_pointer(name, source, RS_VERL_POINTER, err));
    return rs_arena_printf(name, source->metadata->arena, err, RS_VERL_STEP "%s", *name);
}

rs_status rs_verl_find_folders(rs_verl_folders *out, rs_source *source, rs_error *err) {
    const char *path = source->metadata->path;
    const char *step = NULL;
    RS_TRY(find_role(out, source, NULL, err));
    if (out->prefixes[0])
        return RS_OK;
    RS_TRY(current_step(&step, source, err));
    if (!step)
        return rs_fail(err, RS_EUSAGE,
                       "%s has no " RS_VERL_POINTER " to say which step is complete; give one of "
                       "its " RS_VERL_STEP "N folders",
                       path);
    RS_TRY(find_role(out, source, step, err));
    if (out->prefixes[0])
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "%s/" RS_VERL_POINTER " names %s, which is missing or has no rank's model. To "
                   "go back to an older step, give its folder",
                   path, step);
}

static const rs_strategy_word strategy_words[] = {{RS_FSDP_SCHEME, RS_STAGE3}, {0}};

const rs_format rs_format_verl = {
    .name = RS_VERL_FORMAT,
    .framework = RS_CANONICAL,
    .parallelism = RS_HAS_SHARDING,
    .capabilities = RS_HOLDS_WRAPPED_ADAPTERS | RS_LISTS_ITS_TENSORS,
    .strategy_words = strategy_words,
    .file_names =
        {
            [RS_FILE_RANDOM_STATE] = RS_VERL_EXTRA_FILES,
            [RS_FILE_DATALOADER] = "data_[0-9]*.pt",
            [RS_FILE_STEP_FOLDER] = (RS_VERL_STEP "[0-9]*"),
            [RS_FILE_POINTER] = RS_VERL_POINTER,
        },
    .probe = probe,
    .current_step = current_step,
    .read = rs_verl_read,
    .plan_layout = rs_verl_plan_layout,
    .plan_files = rs_verl_plan_files,
};
