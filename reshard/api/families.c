/* The `families` command: the built-in families, and the rules of one. */
#include "command.h"

#include "family/family.h"

static bool is_listed(const rs_names *names, const char *name) {
    RS_EACH (listed, *names)
        if (rs_same(*listed, name))
            return true;
    return false;
}

/* Writes a JSON array, and appends the same names to a line of text. */
static void put_names(rs_command *command, rs_text *line, const char *key, const rs_names *names) {
    rs_json_begin_array(&command->json, key);
    RS_EACH (name, *names) {
        rs_json_put_string(&command->json, NULL, *name);
        rs_text_printf(line, "%s%s", name == names->items ? "" : ", ", *name);
    }
    rs_json_end_array(&command->json);
}

/* A file without model types of its own is only there to be extended. */
static rs_status list_family(rs_command *command, const char *name, const char *text) {
    rs_arena *arena = command->arena;
    rs_error *err = command->err;
    json_object *own;
    const rs_family *family;
    RS_TRY(rs_json_parse(&own, text, strlen(text), arena, err));
    const json_object *listed = rs_json_get(own, "model_types");
    if (rs_json_length(listed) == 0)
        return RS_OK;
    if (rs_family_named(&family, name, arena, err) != RS_OK)
        return rs_wrap(err, "family %s", name);
    rs_names types = {0};
    rs_names frameworks = {0};
    rs_names dialects = {0};
    for (size_t i = 0; i < rs_json_length(listed); i++)
        RS_PUSH(types, rs_json_string(rs_json_at(listed, i)), arena, err);
    RS_JSON_EACH (dialect, rs_json_get(family->rules, "dialects")) {
        const char *framework = rs_family_framework(family, dialect.key);
        RS_PUSH(dialects, dialect.key, arena, err);
        const json_object *formats = rs_json_get(rs_family_dialect(family, dialect.key), "formats");
        if ((!formats || rs_json_length(formats) > 0) && !is_listed(&frameworks, framework))
            RS_PUSH(frameworks, framework, arena, err);
    }
    rs_text columns[3] = {{.arena = arena}, {.arena = arena}, {.arena = arena}};
    rs_json_begin_object(&command->json, name);
    put_names(command, &columns[0], "frameworks", &frameworks);
    put_names(command, &columns[1], "model_types", &types);
    put_names(command, &columns[2], "dialects", &dialects);
    rs_json_end_object(&command->json);
    rs_say(command, "%-18s %-22s %s", name, rs_text_string(&columns[0]),
           rs_text_string(&columns[1]));
    return RS_OK;
}

static rs_status list_families(rs_command *command) {
    const char *name;
    const char *text;
    rs_say(command, "%-18s %-22s %s", "family", "frameworks", "model types");
    rs_json_begin_object(&command->json, "families");
    for (size_t i = 0; rs_family_builtin(&name, &text, i); i++)
        RS_TRY(list_family(command, name, text));
    rs_json_end_object(&command->json);
    return RS_OK;
}

/* Both forms of the report are a file for --rules, with all that the family inherits. */
static rs_status print_rules(rs_command *command) {
    const rs_family *family;
    RS_TRY(rs_family_named(&family, command->paths[0], command->arena, command->err));
    rs_json_writer text = {.text = &command->report->text, .indented_depth = 4};
    rs_json_begin_object(&text, NULL);
    RS_JSON_EACH (member, family->rules) {
        if (rs_same(member.key, "extends") || rs_same(member.key, "comment"))
            continue;
        rs_json_put_value(&text, member.key, member.value);
        rs_json_put_value(&command->json, member.key, member.value);
    }
    rs_json_end_object(&text);
    rs_text_printf(text.text, "\n");
    return RS_OK;
}

rs_status rs_families(rs_report **out, const char *name, const rs_options *options, rs_error *err) {
    return rs_command_run(out, name ? print_rules : list_families, name, NULL, options, err);
}
