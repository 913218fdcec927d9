#include "checkpoint/opened.h"

#include <limits.h>
#include <unistd.h>

static void free_options(void *options) {
    rs_options_free(options);
}

static void free_checkpoint(void *checkpoint) {
    rs_checkpoint_free(checkpoint);
}

rs_status rs_make_options(rs_options **out, const char *const *words, rs_arena *arena,
                          rs_error *err) {
    RS_TRY(rs_options_new(out, err));
    RS_TRY(rs_arena_defer(arena, free_options, *out, err));
    for (; *words; words += 2)
        RS_TRY(rs_options_set(*out, words[0], words[1], err));
    return RS_OK;
}

rs_status rs_parse_report(json_object **out, const rs_report *report, rs_arena *arena,
                          rs_error *err) {
    const char *text = rs_report_json(report);
    return rs_json_parse(out, text, strlen(text), arena, err);
}

static const char *string_of(const json_object *object, const char *key) {
    return rs_json_string(rs_json_get(object, key));
}

static rs_status add_param(rs_opened *opened, const json_object *tensor, rs_arena *arena,
                           rs_error *err) {
    rs_model *model = &opened->model;
    const json_object *aliases = rs_json_get(tensor, "aliases");
    rs_shape shape = {0};
    size_t index;
    rs_json_shape(&shape, rs_json_get(tensor, "shape"));
    RS_TRY(rs_model_add(&index, model, string_of(tensor, "name"), &shape, arena, err));
    for (size_t i = 0; i < rs_json_length(aliases); i++)
        RS_TRY(rs_model_alias(model, index, rs_json_string(rs_json_at(aliases, i)), arena, err));
    rs_param *param = &model->params.items[index];
    RS_JSON_EACH (member, rs_json_get(tensor, "slots")) {
        rs_tensor_info info;
        int slot;
        RS_TRY(rs_model_slot(&slot, model, member.key, arena, err));
        RS_TRY(rs_checkpoint_find(&info, opened->checkpoint, param->name, member.key, err));
        rs_slot *stored = &param->slots[slot];
        *stored = (rs_slot){.dtype = rs_dtype_parse(info.dtype, RS_SPELL_SHORT),
                            .origin = slot,
                            .is_scalar = info.ndim == 0 && slot > RS_MASTER};
        if (stored->is_scalar)
            RS_TRY(rs_checkpoint_read(&stored->bits, info.bytes, opened->checkpoint, param->name,
                                      member.key, NULL, NULL, err));
    }
    return RS_OK;
}

static rs_status add_lists(rs_opened *opened, const json_object *report, rs_arena *arena,
                           rs_error *err) {
    const json_object *tensors = rs_json_get(report, "tensors");
    const json_object *states = rs_json_get(report, "other_state");
    const json_object *files = rs_json_get(report, "attachments");
    const json_object *notes = rs_json_get(report, "notes");
    for (size_t i = 0; i < rs_json_length(tensors); i++)
        RS_TRY(add_param(opened, rs_json_at(tensors, i), arena, err));
    for (size_t i = 0; i < rs_json_length(states); i++) {
        const json_object *entry = rs_json_at(states, i);
        rs_other_state state = {.name = string_of(entry, "name"),
                                .what = string_of(entry, "what"),
                                .is_of_model = rs_json_is_true(rs_json_get(entry, "of_model"))};
        RS_PUSH(opened->other_states, state, arena, err);
    }
    for (size_t i = 0; i < rs_json_length(files); i++) {
        const json_object *entry = rs_json_at(files, i);
        rs_attached_file file = {.name = string_of(entry, "name"),
                                 .size = json_object_get_uint64(rs_json_get(entry, "bytes")),
                                 .is_of_model = rs_json_is_true(rs_json_get(entry, "of_model"))};
        RS_PUSH(opened->files, file, arena, err);
    }
    for (size_t i = 0; i < rs_json_length(notes); i++)
        RS_PUSH(opened->notes, rs_json_string(rs_json_at(notes, i)), arena, err);
    return RS_OK;
}

/* The library makes a path absolute. Messages have it as the user gave it. */
static const char *as_given(const char *reported, const char *given) {
    char here[PATH_MAX];
    if (given[0] == '/' || !getcwd(here, sizeof here) || !rs_starts_with(reported, here) ||
        reported[strlen(here)] != '/')
        return reported;
    return reported + strlen(here) + 1;
}

rs_status rs_open_checkpoint(rs_opened **out, const char *path, const json_object *config,
                             bool needs_optimizer, rs_arena *arena, rs_error *err) {
    rs_opened *opened;
    rs_options *options;
    json_object *report;
    RS_NEW(opened, 1, arena, err);
    RS_TRY(rs_make_options(&options, (const char *[]){NULL}, arena, err));
    if (!needs_optimizer)
        RS_TRY(rs_options_set(options, "drop", "optimizer", err));
    if (config) {
        rs_text text = {.arena = arena};
        rs_json_put_value(&(rs_json_writer){.text = &text}, NULL, config);
        RS_TRY(rs_text_check(&text, err));
        RS_TRY(rs_options_set(options, "model-config", text.bytes, err));
    }
    RS_TRY(rs_checkpoint_open(&opened->checkpoint, path, options, err));
    RS_TRY(rs_arena_defer(arena, free_checkpoint, opened->checkpoint, err));

    RS_TRY(rs_parse_report(&report, rs_checkpoint_report(opened->checkpoint), arena, err));
    opened->path = as_given(string_of(report, "path"), path);
    opened->format = string_of(report, "format");
    opened->dialect = string_of(report, "dialect");
    opened->variant = rs_variant_from_json(rs_json_get(report, "variant"));
    RS_TRY(rs_topology_from_json(&opened->topology, rs_json_get(report, "topology"), arena, err));
    rs_run_state_init(&opened->run);
    rs_run_state_from_json(&opened->run, rs_json_get(report, "run"));
    rs_json_integer(&opened->run.optimizer_step, rs_json_get(report, "optimizer_step"));
    rs_model_init(&opened->model);
    const char *own = rs_checkpoint_config(opened->checkpoint);
    if (own)
        RS_TRY(rs_json_parse(&opened->model.config, own, strlen(own), arena, err));
    *out = opened;
    return add_lists(opened, report, arena, err);
}
