/* libyaml parses the text into events. This file types the scalars, resolves aliases and merge
 * keys, and bounds the tree that they would expand to. */
#include "store/yaml.h"

#include "base/map.h"
#include "store/lfs.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <yaml.h>

#define DIGITS "0123456789"
#define MOST_BYTES (16 * RS_MIB)
#define DEEPEST_NESTING 100
/* Counted with every alias expanded, and with one more for each 64 bytes of a scalar. */
#define MOST_VALUES 300000

/* A value, which the arena holds a reference to, with its size as if no part were shared. */
typedef struct node {
    json_object *value;
    size_t values;
    int depth;
} node;

typedef struct reader {
    yaml_parser_t parser;
    yaml_event_t event; /* the one being read */
    const char *text;
    size_t values;
    rs_map anchor_indices;
    RS_ARRAY(node) anchors;
    rs_arena *arena;
    rs_error *err;
} reader;

static rs_status fail_at(const reader *r, yaml_mark_t mark, const char *cause) {
    return rs_fail(r->err, RS_ECORRUPT, "invalid YAML at line %zu, column %zu: %s", mark.line + 1,
                   mark.column + 1, cause);
}

static rs_status next_event(reader *r) {
    const yaml_parser_t *parser = &r->parser;
    yaml_event_delete(&r->event);
    if (yaml_parser_parse(&r->parser, &r->event))
        return RS_OK;
    if (parser->error == YAML_MEMORY_ERROR)
        return rs_out_of_memory(r->err);
    if (parser->error == YAML_READER_ERROR) {
        /* A fault in the encoding has an offset and no mark. */
        yaml_mark_t mark = {0};
        for (size_t i = 0; i < parser->problem_offset; i++) {
            mark.line += r->text[i] == '\n';
            mark.column = r->text[i] == '\n' ? 0 : mark.column + 1;
        }
        return fail_at(r, mark, parser->problem);
    }
    rs_status status = fail_at(r, parser->problem_mark, parser->problem);
    if (parser->context)
        rs_error_append(r->err, " (%s from line %zu)", parser->context,
                        parser->context_mark.line + 1);
    return status;
}

/* ---- Scalars. ---- */

/* YAML spells each of its words as "word", "Word" or "WORD". */
static bool is_one_of(const char *text, const char *spaced_words) {
    const char *found = *text && !strchr(text, ' ') ? strstr(spaced_words, text) : NULL;
    while (found && (found[-1] != ' ' || found[strlen(text)] != ' '))
        found = strstr(found + 1, text);
    return found;
}

/* Sets `out` if `number`, which has no underscores, is an integer of 64 bits. */
static bool parse_integer(int64_t *out, const char *number) {
    const char *digits = number + (*number == '-' || *number == '+');
    bool is_hex = rs_starts_with(digits, "0x");
    bool is_binary = rs_starts_with(digits, "0b");
    int base = is_hex ? 16 : is_binary ? 2 : *digits == '0' ? 8 : 10;
    char *end;
    digits += is_hex || is_binary ? 2 : 0;
    if (!*digits || digits[strspn(digits, DIGITS "abcdefABCDEF")])
        return false;
    errno = 0;
    int64_t magnitude = strtoll(digits, &end, base);
    *out = *number == '-' ? -magnitude : magnitude;
    return *end == '\0' && errno == 0;
}

static bool is_float(const char *number) {
    const char *at = number + (*number == '-' || *number == '+');
    size_t digits = strspn(at, DIGITS);
    bool has_point = at[digits] == '.';
    at += digits + has_point;
    digits += strspn(at, DIGITS);
    at += strspn(at, DIGITS);
    if (*at != 'e' && *at != 'E')
        return digits > 0 && has_point && *at == '\0';
    at += 1 + (at[1] == '-' || at[1] == '+');
    return digits > 0 && *at && at[strspn(at, DIGITS)] == '\0';
}

/* json-c converts the digits, since strtod follows the host program's locale. */
static rs_status put_float(rs_json_writer *json, const char *number, rs_error *err) {
    const char *spelling;
    RS_TRY(rs_arena_printf(&spelling, json->arena, err, "%s%s%s", *number == '-' ? "-" : "",
                           number[strspn(number, "+-")] == '.' ? "0" : "",
                           number + strspn(number, "+-")));
    json_object *parsed = json_tokener_parse(spelling);
    if (!parsed)
        return rs_out_of_memory(err);
    rs_json_put_real(json, NULL, json_object_get_double(parsed));
    json_object_put(parsed);
    return RS_OK;
}

static rs_status put_plain(rs_json_writer *json, const char *text, rs_error *err) {
    rs_text bare = {.arena = json->arena};
    bool may_be_number = *text && strchr(DIGITS "+-.", *text);
    for (const char *at = text; may_be_number && *at; at++)
        rs_text_append(&bare, at, *at != '_');
    RS_TRY(rs_text_check(&bare, err));
    const char *number = rs_text_string(&bare);
    int64_t integer;
    if (!*text || is_one_of(text, " ~ null Null NULL "))
        rs_json_put_string(json, NULL, NULL);
    else if (is_one_of(text, " true True TRUE yes Yes YES on On ON "))
        rs_json_put_bool(json, NULL, true);
    else if (is_one_of(text, " false False FALSE no No NO off Off OFF "))
        rs_json_put_bool(json, NULL, false);
    else if (is_one_of(text + (*text == '-' || *text == '+'), " .inf .Inf .INF "))
        rs_json_put_real(json, NULL, *text == '-' ? -INFINITY : INFINITY);
    else if (is_one_of(text, " .nan .NaN .NAN "))
        rs_json_put_real(json, NULL, NAN);
    else if (parse_integer(&integer, number))
        rs_json_put_integer(json, NULL, integer);
    else if (is_float(number))
        return put_float(json, number, err);
    else
        rs_json_put_string(json, NULL, text);
    return RS_OK;
}

static rs_status read_scalar(node *out, reader *r, bool is_key) {
    const char *text = (const char *)r->event.data.scalar.value;
    rs_json_writer json = {.arena = r->arena};
    if (strlen(text) != r->event.data.scalar.length)
        return fail_at(r, r->event.start_mark, "the text holds a NUL character");
    if (is_key || r->event.data.scalar.style != YAML_PLAIN_SCALAR_STYLE ||
        rs_same((const char *)r->event.data.scalar.tag, YAML_STR_TAG))
        rs_json_put_string(&json, NULL, text);
    else
        RS_TRY(put_plain(&json, text, r->err));
    out->values += r->event.data.scalar.length / 64;
    return rs_json_tree(&out->value, &json, r->err);
}

/* ---- Collections. ---- */

static rs_status read_node(node *out, reader *r, int level, bool is_key);

/* A NULL key appends to a sequence. */
static rs_status add_member(json_object *parent, const char *key, json_object *value,
                            rs_error *err) {
    if ((key ? json_object_object_add(parent, key, value) : json_object_array_add(parent, value)))
        return rs_out_of_memory(err);
    json_object_get(value);
    return RS_OK;
}

/* `<<: *base`, or a list of bases. A mapping's own keys win, and then those of earlier bases. */
static rs_status merge(json_object *mapping, json_object *bases, const reader *r) {
    bool is_list = json_object_is_type(bases, json_type_array);
    for (size_t i = 0; i < (is_list ? rs_json_length(bases) : 1); i++) {
        const json_object *base = is_list ? rs_json_at(bases, i) : bases;
        if (!json_object_is_type(base, json_type_object))
            return fail_at(r, r->event.start_mark, "only mappings can be merged with <<");
        RS_JSON_EACH (member, base)
            if (!json_object_object_get_ex(mapping, member.key, NULL))
                RS_TRY(add_member(mapping, member.key, member.value, r->err));
    }
    return RS_OK;
}

static rs_status read_collection(node *out, reader *r, int level) {
    bool is_mapping = r->event.type == YAML_MAPPING_START_EVENT;
    out->value = is_mapping ? json_object_new_object() : json_object_new_array();
    if (!out->value)
        return rs_out_of_memory(r->err);
    RS_TRY(rs_json_own(out->value, r->arena, r->err));
    for (;;) {
        node key = {0};
        node member;
        RS_TRY(next_event(r));
        if (r->event.type == YAML_MAPPING_END_EVENT || r->event.type == YAML_SEQUENCE_END_EVENT)
            return RS_OK;
        if (is_mapping) {
            yaml_mark_t mark = r->event.start_mark;
            RS_TRY(read_node(&key, r, level + 1, true));
            if (!rs_json_string(key.value))
                return fail_at(r, mark, "a key must be text");
            RS_TRY(next_event(r));
        }
        RS_TRY(read_node(&member, r, level + 1, false));
        const char *name = rs_json_string(key.value);
        RS_TRY(rs_same(name, "<<") ? merge(out->value, member.value, r)
                                   : add_member(out->value, name, member.value, r->err));
        out->values += key.values + member.values;
        out->depth = member.depth >= out->depth ? member.depth + 1 : out->depth;
    }
}

/* Reads the value that starts at the current event, and stays at its last event. An anchor counts
 * once its value has ended, so no value contains itself. */
static rs_status read_node(node *out, reader *r, int level, bool is_key) {
    const yaml_event_t *event = &r->event;
    yaml_mark_t mark = event->start_mark;
    size_t before = r->values;
    const yaml_char_t *name =
        event->type == YAML_SCALAR_EVENT           ? event->data.scalar.anchor
        : event->type == YAML_MAPPING_START_EVENT  ? event->data.mapping_start.anchor
        : event->type == YAML_SEQUENCE_START_EVENT ? event->data.sequence_start.anchor
                                                   : NULL;
    const char *anchor = NULL;
    if (name)
        RS_TRY(rs_arena_printf(&anchor, r->arena, r->err, "%s", name));
    *out = (node){.values = 1};
    if (event->type == YAML_ALIAS_EVENT) {
        size_t index = rs_map_get(&r->anchor_indices, (const char *)event->data.alias.anchor);
        if (index == RS_NONE)
            return fail_at(r, mark, "no value before this alias has its anchor");
        *out = r->anchors.items[index];
    } else if (event->type == YAML_SCALAR_EVENT) {
        RS_TRY(read_scalar(out, r, is_key));
    } else if (level <= DEEPEST_NESTING) {
        RS_TRY(read_collection(out, r, level));
    }
    r->values = before + out->values;
    if (level + out->depth > DEEPEST_NESTING || r->values > MOST_VALUES)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "at line %zu, with its aliases expanded, the YAML passes the limit of %d "
                       "values or of %d levels",
                       mark.line + 1, MOST_VALUES, DEEPEST_NESTING);
    if (!anchor)
        return RS_OK;
    RS_PUSH(r->anchors, *out, r->arena, r->err);
    return rs_map_put(&r->anchor_indices, anchor, r->anchors.count - 1, r->arena, r->err);
}

static rs_status read_document(json_object **out, reader *r) {
    node root;
    RS_TRY(next_event(r)); /* the stream's start */
    RS_TRY(next_event(r));
    if (r->event.type == YAML_STREAM_END_EVENT)
        return fail_at(r, r->event.start_mark, "the text is empty");
    RS_TRY(next_event(r));
    if (r->event.type != YAML_MAPPING_START_EVENT)
        return fail_at(r, r->event.start_mark, "expected lines of \"key: value\"");
    RS_TRY(read_node(&root, r, 0, false));
    RS_TRY(next_event(r)); /* the document's end */
    RS_TRY(next_event(r));
    if (r->event.type != YAML_STREAM_END_EVENT)
        return fail_at(r, r->event.start_mark, "a second document starts here");
    *out = root.value;
    return RS_OK;
}

static rs_status check_size(uint64_t size, rs_error *err) {
    if (size > MOST_BYTES)
        return rs_fail(err, RS_EUNSUPPORTED, "%s of YAML is too much", rs_bytes_label(size).text);
    return RS_OK;
}

rs_status rs_yaml_parse(json_object **out, const char *text, size_t size, rs_arena *arena,
                        rs_error *err) {
    reader r = {.text = text, .arena = arena, .err = err};
    RS_TRY(check_size(size, err));
    if (!yaml_parser_initialize(&r.parser))
        return rs_out_of_memory(err);
    yaml_parser_set_input_string(&r.parser, (const unsigned char *)text, size);
    rs_status status = read_document(out, &r);
    yaml_event_delete(&r.event);
    yaml_parser_delete(&r.parser);
    return status;
}

rs_status rs_yaml_load(json_object **out, rs_file *file, rs_arena *arena, rs_error *err) {
    const char *text;
    RS_TRY(rs_lfs_refuse_pointer(file, err));
    if (check_size(file->size, err) != RS_OK)
        return rs_wrap(err, "%s", file->path);
    RS_TRY(rs_file_read_all(&text, file, arena, err));
    if (rs_yaml_parse(out, text, file->size, arena, err) != RS_OK)
        return rs_wrap(err, "%s", file->path);
    return RS_OK;
}
