#include "layout/whole.h"

rs_status rs_whole_description(const char **out, rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    rs_text text = {.arena = catalog->arena};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    rs_description_to_json(&json, catalog);
    rs_json_begin_object(&json, "aliases");
    RS_EACH (param, catalog->model.params)
        RS_EACH (alias, param->aliases)
            rs_json_put_string(&json, *alias, param->name);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    *out = rs_text_string(&text);
    return rs_text_check(&text, err);
}

rs_status rs_whole_bind(rs_source *source, const char *description, rs_sightings *sightings,
                        rs_error *err) {
    rs_catalog *catalog = source->catalog;
    json_object *json = NULL;
    if (description && rs_json_parse(&json, description, strlen(description), catalog->arena, err))
        return rs_wrap(err, "%s: its description", catalog->path);
    RS_TRY(rs_source_describe(source, json, err));
    catalog->layout.topology = rs_single_rank;
    RS_JSON_EACH (alias, rs_json_get(json, "aliases")) {
        rs_sighting seen = {.name = alias.key, .path = catalog->path};
        seen.same_as = rs_json_string(alias.value);
        RS_PUSH(*sightings, seen, catalog->arena, err);
    }
    return rs_bind(catalog, NULL, sightings, err);
}
