/* The config.json of a target. */
#include "layout/target.h"

#include "layout/family.h"

static rs_status put_padded_vocabulary(rs_json_writer *json, rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    rs_recipes recipes;
    RS_TRY(rs_recipes_make(&recipes, &catalog->model, &catalog->layout, catalog->arena, err));
    RS_EACH (view, catalog->layout.views) {
        size_t index = rs_map_get(&recipes.by_name, view->name);
        if (index == RS_NONE || !recipes.list.items[index].is_vocabulary)
            continue;
        uint64_t words = rs_shape_rows(&rs_view_param(view, &catalog->model)->shape);
        uint64_t rows = view->shape.dims[view->is_transposed];
        rows *= view->is_split ? catalog->layout.topology.tp : 1;
        if (rows == words)
            return RS_OK;
        rs_json_put_integer(json, "vocab_size", (int64_t)rows);
        return rs_note(catalog, err,
                       "the vocabulary of %" PRIu64 " is padded to %" PRIu64
                       " rows, as config.json "
                       "says; build the model with that vocab_size",
                       words, rows);
    }
    return RS_OK;
}

static rs_status put_dialect_changes(rs_json_writer *json, rs_target *target, rs_error *err) {
    const rs_catalog *catalog = &target->catalog;
    const json_object *dialect = rs_family_dialect(catalog->model.family, catalog->layout.dialect);
    rs_scope scope = rs_family_scope(&catalog->model, &catalog->layout, catalog->arena);
    RS_JSON_EACH (change, rs_json_get(dialect, "config")) {
        if (json_object_is_type(change.value, json_type_boolean) && !rs_json_is_true(change.value))
            rs_json_put_string(json, change.key, NULL);
        else
            RS_TRY(rs_evaluate_member(json, change.key, &scope, change.value, err));
    }
    return put_padded_vocabulary(json, target, err);
}

static rs_status collect_changes(json_object **out, rs_target *target, const char *own,
                                 rs_error *err) {
    const rs_model *model = &target->catalog.model;
    rs_text text = {.arena = target->catalog.arena};
    rs_json_writer json = {.text = &text};
    const char *dtype = rs_dtype_spell(rs_main_dtype(model), RS_SPELL_LONG);
    json_object *own_changes;
    RS_TRY(rs_json_parse(&own_changes, own, strlen(own), text.arena, err));
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "dtype", dtype);
    if (rs_json_get(model->config, "torch_dtype"))
        rs_json_put_string(&json, "torch_dtype", dtype);
    RS_JSON_EACH (change, own_changes)
        rs_json_put_value(&json, change.key, change.value);
    if (model->family)
        RS_TRY(put_dialect_changes(&json, target, err));
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&text, err));
    return rs_json_parse(out, text.bytes, text.size, text.arena, err);
}

rs_status rs_target_draft_config(rs_target *target, const char *changes, rs_error *err) {
    const json_object *config = target->catalog.model.config;
    if (!config)
        return RS_OK;
    json_object *changed;
    size_t file;
    RS_TRY(collect_changes(&changed, target, changes, err));
    RS_TRY(rs_target_add_file(&file, target, "config.json", err));
    rs_json_writer json = {.text = &target->drafts.items[file]->literal, .indented_depth = 4};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (member, config)
        if (!json_object_object_get_ex(changed, member.key, NULL))
            rs_json_put_value(&json, member.key, member.value);
    RS_JSON_EACH (member, changed)
        if (member.value)
            rs_json_put_value(&json, member.key, member.value);
    rs_json_end_object(&json);
    rs_text_printf(json.text, "\n");
    return RS_OK;
}
