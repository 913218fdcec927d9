/* json-c builds the tree. A second pass over the text refuses what json-c lets through, or
 * changes without a word. */
#include "store/json.h"

#include "base/map.h"
#include "store/lfs.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#define DEEPEST_NESTING 128
/* json-c takes some 800 bytes for an object, and 60 for another value, however short their text. */
#define MOST_OBJECTS 4000000
#define MOST_VALUES 32000000

typedef struct document {
    const char *text; /* followed by a NUL */
    size_t size;
    bool wants_unique_keys;
    rs_map keys;                      /* "<offset of the object> <key>" */
    size_t open[DEEPEST_NESTING + 1]; /* offsets of the enclosing objects */
    size_t depth;
    rs_arena *scratch;
} document;

static rs_status locate(const document *doc, const char *at, rs_error *err) {
    size_t line = 1;
    size_t column = 1;
    for (const char *c = doc->text; c < at; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + ((*c & 0xC0) != 0x80);
    }
    return rs_wrap(err, "invalid JSON at line %zu, column %zu", line, column);
}

#define fail_at(doc, at, err, ...)                                                                 \
    (rs_error_set(err, RS_ECORRUPT, __VA_ARGS__), locate(doc, at, err))

static const char *skip_space(const char *at) {
    return at + strspn(at, " \t\r\n");
}

/* Names what people often type, where json-c says only that a character is unexpected. */
static const char *explain(const document *doc, const char *at, const char *otherwise) {
    const char *before = at;
    while (before > doc->text && strchr(" \t\r\n", before[-1]))
        before--;
    if (*at == '/' || *at == '#')
        return "JSON has no comments";
    if (*at == '`')
        return "this is Markdown; keep only what is inside the fence";
    if (*at == '\'')
        return "strings need double quotes";
    if ((*at == '}' || *at == ']') && before > doc->text && before[-1] == ',')
        return "no comma may follow the last item";
    return otherwise;
}

/* `literal` includes its quotes. */
static rs_status note_key(document *doc, const char *literal, size_t size, rs_error *err) {
    const char *key = literal + 1;
    size_t length = size - 2;
    if (memchr(key, '\\', length)) {
        RS_TRY(rs_arena_printf(&key, doc->scratch, err, "%.*s", (int)size, literal));
        json_object *decoded = json_tokener_parse(key);
        if (!decoded)
            return rs_out_of_memory(err);
        RS_TRY(rs_json_own(decoded, doc->scratch, err));
        key = json_object_get_string(decoded);
        length = strlen(key);
    }
    const char *entry;
    RS_TRY(rs_arena_printf(&entry, doc->scratch, err, "%zu %.*s", doc->open[doc->depth],
                           (int)length, key));
    if (rs_map_get(&doc->keys, entry) != RS_NONE)
        return fail_at(doc, literal, err, "the key '%.*s' appears twice", (int)length, key);
    return rs_map_put(&doc->keys, entry, 0, doc->scratch, err);
}

/* These two move `cursor` past the token that it points at. */
static rs_status audit_string(document *doc, const char **cursor, rs_error *err) {
    const char *start = *cursor;
    const char *at = start + 1;
    while (*at && *at != '"') {
        size_t length = *at == '\\' ? 2 : rs_utf8_length(at);
        if (length == 0)
            return fail_at(doc, at, err, "the text is not UTF-8");
        if (*at == '\\' && rs_starts_with(at, "\\u0000"))
            return fail_at(doc, at, err, "a string holds a NUL character");
        at += length;
    }
    *cursor = at + (*at == '"');
    if (doc->wants_unique_keys && *skip_space(*cursor) == ':')
        return note_key(doc, start, *cursor - start, err);
    return RS_OK;
}

static rs_status audit_number(const document *doc, const char **cursor, rs_error *err) {
    const char *start = *cursor;
    size_t length = strspn(start, "+-.0123456789Ee");
    *cursor += length;
    if (length < 19 || strspn(start, "-0123456789") < length)
        return RS_OK;
    errno = 0;
    if (*start == '-' || JSON_C_VERSION_NUM < (14 << 8)) /* unsigned integers came in 0.14 */
        (void)strtoll(start, NULL, 10);
    else
        (void)strtoull(start, NULL, 10);
    if (errno == ERANGE)
        return fail_at(doc, start, err, "the integer %.*s does not fit in 64 bits",
                       (int)rs_min(length, 64), start);
    return RS_OK;
}

/* json-c has accepted the text, so its strings end, and its brackets match and are not too deep. */
static rs_status audit(document *doc, rs_error *err) {
    for (const char *at = doc->text; *at;) {
        if (*at == '"') {
            RS_TRY(audit_string(doc, &at, err));
        } else if (*at == '-' || (*at >= '0' && *at <= '9')) {
            RS_TRY(audit_number(doc, &at, err));
        } else if (*at == '\'' || *at == '/') {
            return fail_at(doc, at, err, "%s", explain(doc, at, ""));
        } else {
            if (*at == '{')
                doc->open[++doc->depth] = at - doc->text;
            doc->depth -= *at == '}';
            at++;
        }
    }
    return RS_OK;
}

/* Each value but a container's first follows a comma. */
static rs_status check_counts(const document *doc, rs_error *err) {
    size_t objects = 0;
    size_t values = 0;
    bool is_in_string = false;
    for (const char *at = doc->text; *at; at += 1 + (at[0] == '\\' && at[1])) {
        is_in_string ^= *at == '"';
        objects += !is_in_string && *at == '{';
        values += !is_in_string && (*at == ',' || *at == '{' || *at == '[');
    }
    if (objects > MOST_OBJECTS || values > MOST_VALUES)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "its JSON has %zu objects and %zu values; the limits are %d and %d", objects,
                       values, MOST_OBJECTS, MOST_VALUES);
    return RS_OK;
}

static rs_status build_tree(json_object **out, const document *doc, rs_arena *arena,
                            rs_error *err) {
    json_tokener *tokener = json_tokener_new_ex(DEEPEST_NESTING);
    if (!tokener)
        return rs_out_of_memory(err);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    *out = json_tokener_parse_ex(tokener, doc->text, (int)doc->size);
    enum json_tokener_error problem = json_tokener_get_error(tokener);
    const char *end = doc->text + rs_min(tokener->char_offset, doc->size);
    json_tokener_free(tokener);
    RS_TRY(rs_json_own(*out, arena, err));
    if (problem == json_tokener_continue)
        return fail_at(doc, end, err, "the text is cut short");
    if (problem != json_tokener_success)
        return fail_at(doc, end, err, "%s", explain(doc, end, json_tokener_error_desc(problem)));
    if (*skip_space(end))
        return fail_at(doc, skip_space(end), err, "more text follows the object");
    return *out ? RS_OK : rs_out_of_memory(err);
}

static bool is_utf16(const char *text, size_t size) {
    if (size < 2)
        return false;
    bool has_mark = memcmp(text, "\xFF\xFE", 2) == 0 || memcmp(text, "\xFE\xFF", 2) == 0;
    return has_mark || memcmp(text, "{\0", 2) == 0 || memcmp(text, "\0{", 2) == 0;
}

static rs_status parse_document(json_object **out, document *doc, rs_arena *arena, rs_error *err) {
    if (is_utf16(doc->text, doc->size))
        return rs_fail(err, RS_ECORRUPT, "invalid JSON: the text is UTF-16; save it as UTF-8");
    if (rs_starts_with(doc->text, RS_BYTE_ORDER_MARK)) {
        doc->text += strlen(RS_BYTE_ORDER_MARK);
        doc->size -= strlen(RS_BYTE_ORDER_MARK);
    }
    if (strlen(doc->text) < doc->size)
        return fail_at(doc, doc->text + strlen(doc->text), err, "the text holds a NUL byte");
    const char *first = skip_space(doc->text);
    if (*first != '{')
        return fail_at(doc, first, err, "%s",
                       explain(doc, first, *first ? "expected an object" : "the text is empty"));
    RS_TRY(check_counts(doc, err));
    RS_TRY(build_tree(out, doc, arena, err));
    return audit(doc, err);
}

static rs_status parse(json_object **out, const char *text, size_t size, bool wants_unique_keys,
                       rs_arena *arena, rs_error *err) {
    if (size >= INT_MAX)
        return rs_fail(err, RS_EUNSUPPORTED, "%s of JSON is too much", rs_bytes_label(size).text);
    rs_arena scratch = {0};
    rs_text copy = {.arena = &scratch};
    rs_text_append(&copy, text, size);
    document doc = {copy.bytes, size, wants_unique_keys, .scratch = &scratch};
    rs_status status = copy.failed ? rs_out_of_memory(err) : parse_document(out, &doc, arena, err);
    rs_arena_free(&scratch);
    return status;
}

rs_status rs_json_parse(json_object **out, const char *text, size_t size, rs_arena *arena,
                        rs_error *err) {
    return parse(out, text, size, false, arena, err);
}

rs_status rs_json_parse_unique(json_object **out, const char *text, size_t size, rs_arena *arena,
                               rs_error *err) {
    return parse(out, text, size, true, arena, err);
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
