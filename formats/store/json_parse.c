/* json-c parses the text. Around that call are checks for what it would change without an error,
 * and for texts whose tree would not fit in memory. */
#include "store/json.h"

#include "store/lfs.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#define DEEPEST_NESTING 128
/* json-c has no limit on memory, and takes some 800 bytes for an object and 60 for another value,
 * however short their text. */
#define MOST_OBJECTS 4000000
#define MOST_VALUES 32000000

enum parse_flags {
    UNIQUE_KEYS = 1,
    ARRAY_AS_ROOT = 2,
};

static rs_status fail_at(const char *text, const char *at, const char *cause, rs_error *err) {
    size_t line = 1;
    size_t column = 1;
    for (const char *c = text; c < at; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + ((*c & 0xC0) != 0x80);
    }
    return rs_fail(err, RS_ECORRUPT, "invalid JSON at line %zu, column %zu: %s", line, column,
                   cause);
}

/* Names what people often type, where json-c says only that a character is unexpected. */
static const char *cause_at(const char *text, const char *at, const char *otherwise) {
    const char *before = at;
    while (before > text && isspace((unsigned char)before[-1]))
        before--;
    if (*at == '/' || *at == '#')
        return "JSON has no comments";
    if (*at == '\'')
        return "strings need double quotes";
    if ((*at == '}' || *at == ']') && before > text && before[-1] == ',')
        return "no comma may follow the last item";
    return otherwise;
}

/* Refuses what a C string in UTF-8 cannot hold, and too much punctuation. The counts include what
 * is inside strings, so they are upper bounds. */
static rs_status check_bytes(const char *text, size_t size, rs_error *err) {
    size_t objects = 0;
    size_t values = 0;
    for (const char *at = text; at < text + size;) {
        size_t length = at[0] == '\\' && at[1] == '\\' ? 2 : rs_utf8_length(at);
        if (length == 0)
            return fail_at(text, at, "the text is not UTF-8", err);
        if (*at == '\0' || (*at == '\\' && rs_starts_with(at, "\\u0000")))
            return fail_at(text, at, "the text holds a NUL character", err);
        objects += *at == '{';
        values += *at == ',' || *at == '{' || *at == '[';
        at += length;
    }
    if (objects > MOST_OBJECTS || values > MOST_VALUES)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "its JSON has up to %zu objects and %zu values; the limits are %d and %d",
                       objects, values, MOST_OBJECTS, MOST_VALUES);
    return RS_OK;
}

static size_t count_colons(const char *string) {
    size_t count = 0;
    for (; string && *string; string++)
        count += *string == ':';
    return count;
}

typedef struct tree_summary {
    size_t colons;        /* one for each member, and those in keys and strings */
    bool has_extreme_int; /* json-c clamps an integer beyond 64 bits to the nearest extreme */
} tree_summary;

static void summarise(tree_summary *summary, const json_object *value) {
    summary->colons += count_colons(rs_json_string(value));
    if (json_object_is_type(value, json_type_int))
        summary->has_extreme_int |= json_object_get_int64(value) == INT64_MIN ||
                                    json_object_get_uint64(value) == UINT64_MAX;
    for (size_t i = 0; i < rs_json_length(value); i++)
        summarise(summary, rs_json_at(value, i));
    RS_JSON_EACH (member, value) {
        summary->colons += 1 + count_colons(member.key);
        summarise(summary, member.value);
    }
}

static rs_status check_integers(const char *text, rs_error *err) {
    for (const char *at = text; (at = strpbrk(at, "-0123456789"));) {
        errno = 0;
        if (*at == '-')
            (void)strtoll(at, NULL, 10);
        else
            (void)strtoull(at, NULL, 10);
        if (errno == ERANGE)
            return fail_at(text, at, "the integer does not fit in 64 bits", err);
        at += strspn(at, "-.0123456789");
    }
    return RS_OK;
}

/* `text` is followed by a NUL. */
static rs_status parse_text(json_object **out, const char *text, size_t size, unsigned flags,
                            rs_arena *arena, rs_error *err) {
    size_t mark = rs_starts_with(text, RS_BYTE_ORDER_MARK) ? strlen(RS_BYTE_ORDER_MARK) : 0;
    text += mark;
    size -= mark;
    RS_TRY(check_bytes(text, size, err));
    const char *first = text + strspn(text, " \t\r\n");
    if (*first != '{' && !(*first == '[' && (flags & ARRAY_AS_ROOT)))
        return fail_at(text, first,
                       cause_at(text, first, *first ? "expected an object" : "the text is empty"),
                       err);

    json_tokener *tokener = json_tokener_new_ex(DEEPEST_NESTING);
    if (!tokener)
        return rs_out_of_memory(err);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *out = json_tokener_parse_ex(tokener, text, (int)size);
    enum json_tokener_error problem = json_tokener_get_error(tokener);
    const char *end = text + rs_min(json_tokener_get_parse_end(tokener), size);
    json_tokener_free(tokener);
    RS_TRY(rs_json_own(*out, arena, err));
    if (problem == json_tokener_continue)
        return fail_at(text, end, "the text is cut short", err);
    if (problem != json_tokener_success)
        return fail_at(text, end, cause_at(text, end, json_tokener_error_desc(problem)), err);
    if (!*out)
        return rs_out_of_memory(err);

    tree_summary summary = {0};
    summarise(&summary, *out);
    /* A member that a later one replaced leaves a colon in the text that the tree lacks. */
    if ((flags & UNIQUE_KEYS) && summary.colons < count_colons(text))
        return rs_fail(err, RS_ECORRUPT, "invalid JSON: a key appears twice in one object");
    return summary.has_extreme_int ? check_integers(text, err) : RS_OK;
}

static rs_status parse_copy(json_object **out, const char *text, size_t size, unsigned flags,
                            rs_arena *arena, rs_error *err) {
    if (size >= INT_MAX)
        return rs_fail(err, RS_EUNSUPPORTED, "%s of JSON is too much", rs_bytes_label(size).text);
    rs_arena scratch = {0};
    rs_text copy = {.arena = &scratch};
    rs_text_append(&copy, text, size);
    rs_status status =
        copy.failed ? rs_out_of_memory(err) : parse_text(out, copy.bytes, size, flags, arena, err);
    rs_arena_free(&scratch);
    return status;
}

rs_status rs_json_parse(json_object **out, const char *text, size_t size, rs_arena *arena,
                        rs_error *err) {
    return parse_copy(out, text, size, 0, arena, err);
}

rs_status rs_json_parse_unique(json_object **out, const char *text, size_t size, rs_arena *arena,
                               rs_error *err) {
    return parse_copy(out, text, size, UNIQUE_KEYS, arena, err);
}

rs_status rs_json_parse_container(json_object **out, const char *text, size_t size, rs_arena *arena,
                                  rs_error *err) {
    return parse_copy(out, text, size, ARRAY_AS_ROOT, arena, err);
}

rs_status rs_json_load(json_object **out, rs_file *file, rs_arena *arena, rs_error *err) {
    RS_TRY(rs_lfs_refuse_pointer(file, err));
    rs_arena scratch = {0};
    const char *text;
    rs_status status = rs_file_read_all(&text, file, &scratch, err);
    if (status == RS_OK && rs_json_parse(out, text, file->size, arena, err) != RS_OK)
        status = rs_wrap(err, "%s", file->path);
    rs_arena_free(&scratch);
    return status;
}
