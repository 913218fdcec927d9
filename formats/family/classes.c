#include "family/classes.h"

#include "builtin.h"
#include "family/names.h"

#include <stdio.h>

bool rs_class_list_has(const json_object *list, const char *item, size_t length) {
    for (const char *at = rs_json_string(list); at && *at; at += strspn(at, " ")) {
        size_t own_length = strcspn(at, " ");
        if (own_length == length && memcmp(at, item, length) == 0)
            return true;
        at += own_length;
    }
    return false;
}

/* The table has one entry on each line, so only the line that names the type is parsed. */
static rs_status find_entry(json_object **out, const char *table, const char *type, rs_arena *arena,
                            rs_error *err) {
    static const char start[] = "{\"types\":\"";
    size_t length = strlen(type);
    *out = NULL;
    for (const char *entry = table; (entry = strstr(entry, start)); entry++) {
        for (const char *at = entry + strlen(start); *at != '"'; at += *at == ' ') {
            size_t own_length = strcspn(at, " \"");
            if (own_length == length && memcmp(at, type, length) == 0) {
                size_t size = strcspn(entry, "\n");
                return rs_json_parse(out, entry, size - (entry[size - 1] == ','), arena, err);
            }
            at += own_length;
        }
    }
    return RS_OK;
}

static rs_status add_parts(rs_class_facts *facts, const char *table, const json_object *config,
                           rs_arena *arena, rs_error *err) {
    const char *type = rs_json_string(rs_json_get(config, "model_type"));
    if (type && type[0]) {
        json_object *entry;
        RS_TRY(find_entry(&entry, table, type, arena, err));
        if (!entry && !facts->unknown_type)
            facts->unknown_type = type;
        RS_PUSH(facts->parts, entry, arena, err);
    }
    RS_JSON_EACH (member, config)
        RS_TRY(add_parts(facts, table, member.value, arena, err));
    return RS_OK;
}

static rs_status find_facts(rs_class_facts *out, const char *table, const json_object *config,
                            rs_arena *arena, rs_error *err) {
    const char *type = rs_json_string(rs_json_get(config, "model_type"));
    *out = (rs_class_facts){0};
    RS_TRY(add_parts(out, table, config, arena, err));
    out->own = type && type[0] ? out->parts.items[0] : NULL;
    return RS_OK;
}

rs_status rs_class_facts_find(rs_class_facts *out, const json_object *config, rs_arena *arena,
                              rs_error *err) {
    return find_facts(out, rs_builtin_classes, config, arena, err);
}

bool rs_class_keeps_fp32(const rs_class_facts *facts, const char *name, rs_dtype dtype) {
    /* A listed module is any run of whole components. */
    for (const char *begin = name; *begin; begin += strcspn(begin, "."), begin += *begin == '.') {
        for (const char *end = begin; *end; end += *end == '.') {
            end += strcspn(end, ".");
            RS_EACH (part, facts->parts)
                if (rs_class_list_has(rs_json_get(*part, "fp32"), begin, end - begin) ||
                    (dtype == RS_F16 &&
                     rs_class_list_has(rs_json_get(*part, "fp32_in_fp16"), begin, end - begin)))
                    return true;
        }
    }
    return false;
}

rs_status rs_fp8_facts_find(rs_class_facts *out, const json_object *config, rs_arena *arena,
                            rs_error *err) {
    return find_facts(out, rs_builtin_fp8_layers, config, arena, err);
}

/* Whether one list of any part has a pattern for the last components of a tensor's name. */
static bool lists_tensor(const rs_class_facts *facts, const char *key, const char *name) {
    const char *experts = strstr(name, ".experts.");
    size_t latest = experts ? (size_t)(experts + 1 - name) : strlen(name);
    const char *ending = rs_ends_with(name, ".weight") ? ".weight" : "";
    RS_EACH (part, facts->parts) {
        const char *at = rs_json_string(rs_json_get(*part, key));
        for (; at && *at; at += strcspn(at, " "), at += *at == ' ') {
            char pattern[256];
            rs_name_match match;
            snprintf(pattern, sizeof pattern, "%.*s%s", (int)strcspn(at, " "), at, ending);
            if (rs_name_find(&match, name, pattern, RS_AT_END) && match.begin <= latest &&
                (match.begin == 0 || name[match.begin - 1] == '.'))
                return true;
        }
    }
    return false;
}

bool rs_fp8_converts(const rs_class_facts *facts, const char *name) {
    return lists_tensor(facts, "converts", name) && !lists_tensor(facts, "keeps", name);
}
