#include "paddle/job_file.h"

#define SECTIONS "trainer_args model_args data_args"

static rs_status put_words(rs_json_writer *json, const char *key, const char *words,
                           rs_error *err) {
    for (const char *at = words; *(at += strspn(at, " ,\n")); at += strcspn(at, " ,\n")) {
        const char *name;
        RS_TRY(
            rs_arena_printf(&name, json->arena, err, "%s:%.*s", key, (int)strcspn(at, " ,\n"), at));
        rs_json_put_integer(json, name, 1);
    }
    return RS_OK;
}

/* "offload" beside a stage changes only where the state is kept during a step. */
static const char *stage_of(const char *text) {
    static const char *const stages[] = {"stage1", "stage2", "stage3"};
    if (rs_matches_any("[tT]rue", text, 0))
        return stages[0];
    if (rs_matches_any("[fF]alse", text, 0))
        return "";
    for (size_t i = 0; i < RS_COUNT(stages); i++)
        if (strstr(text, stages[i]) &&
            rs_matches_any("stage? stage??offload offload?stage?", text, 0))
            return stages[i];
    return text;
}

static rs_status put_arguments(rs_json_writer *json, const json_object *object, rs_error *err) {
    RS_JSON_EACH (member, object) {
        const char *key = member.key;
        const char *text = rs_json_string(member.value);
        bool is_list = rs_ends_with(key, "_parallel_config");
        if (rs_matches_any(SECTIONS, key, 0) &&
            json_object_is_type(member.value, json_type_object)) {
            RS_TRY(put_arguments(json, member.value, err));
        } else if (is_list && text) {
            RS_TRY(put_words(json, key, text, err));
        } else if (is_list && rs_json_length(member.value) > 0) {
            for (size_t i = 0; i < rs_json_length(member.value); i++) {
                const char *words = json_object_get_string(rs_json_at(member.value, i));
                RS_TRY(put_words(json, key, words ? words : "", err));
            }
        } else if (rs_same(key, RS_KEYS_STAGE) && member.value) {
            rs_json_put_string(json, key, stage_of(json_object_get_string(member.value)));
        } else if (rs_same(key, "save_strategy") &&
                   rs_same(json_object_get_string(member.value), "false")) {
            rs_json_put_string(json, key, "no"); /* which YAML reads as false */
        } else if (text && (!strcasecmp(text, "true") || !strcasecmp(text, "false"))) {
            rs_json_put_bool(json, key, !strcasecmp(text, "true"));
        } else {
            rs_json_put_value(json, key, member.value);
        }
    }
    return RS_OK;
}

rs_status rs_paddle_flatten_job(json_object **out, const json_object *file, rs_arena *arena,
                                rs_error *err) {
    rs_json_writer json = {.arena = arena};
    rs_json_begin_object(&json, NULL);
    RS_TRY(put_arguments(&json, file, err));
    rs_json_end_object(&json);
    return rs_json_tree(out, &json, err);
}
