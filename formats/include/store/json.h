/* JSON, as json-c trees: parsing, reading values of unchecked type, building and printing. */
#ifndef RS_STORE_JSON_H
#define RS_STORE_JSON_H

#include "base/size.h"
#include "base/text.h"
#include "store/file.h"

#include <json-c/json.h>

/* Parses one object, which the arena owns. Accepts a byte-order mark, NaN and Infinity.
 * Refuses what would not be kept exactly: invalid UTF-8, \u0000 and integers beyond 64 bits. Of
 * two members with one key the last counts, as in Python. */
rs_status rs_json_parse(json_object **out, const char *text, size_t size, rs_arena *arena,
                        rs_error *err);
/* The same, but an object may not have a key twice. */
rs_status rs_json_parse_unique(json_object **out, const char *text, size_t size, rs_arena *arena,
                               rs_error *err);
/* rs_json_parse for an object or an array. */
rs_status rs_json_parse_container(json_object **out, const char *text, size_t size, rs_arena *arena,
                                  rs_error *err);
/* rs_json_parse for a whole file, which errors name. */
rs_status rs_json_load(json_object **out, rs_file *file, rs_arena *arena, rs_error *err);

/* Hands a reference to the arena. */
rs_status rs_json_own(json_object *value, rs_arena *arena, rs_error *err);

/* These accept NULL and values of any type, and give NULL, 0 or false where they do not apply. */
json_object *rs_json_get(const json_object *object, const char *key);
const char *rs_json_string(const json_object *value);
size_t rs_json_length(const json_object *array);
json_object *rs_json_at(const json_object *array, size_t index);
bool rs_json_has_string(const json_object *array, const char *string);
bool rs_json_is_true(const json_object *value);
/* A whole number, also when written as 8.0 or "8". */
bool rs_json_integer(int64_t *out, const json_object *value);
/* A member that must be a whole number from 0 to `most`. */
rs_status rs_json_size(uint64_t *out, const json_object *object, const char *key, uint64_t most,
                       rs_error *err);
/* An array of sizes, within the limits of rs_shape_push. */
bool rs_json_shape(rs_shape *out, const json_object *value);

/* Loops over an object's members, as `member.key` and `member.value`. Anything else is empty. */
#define RS_JSON_EACH(member, object)                                                               \
    for (rs_json_member member = rs_json_first(object); (member).key; rs_json_next(&(member)))

typedef struct rs_json_member {
    const char *key;
    json_object *value;
    const struct lh_entry *entry;
} rs_json_member;

rs_json_member rs_json_first(const json_object *object);
void rs_json_next(rs_json_member *member);

/* `rs_json_writer json = {.arena = arena}` builds a tree, which rs_json_tree returns.
 * `rs_json_writer json = {.text = text}` prints to the text instead. Each call takes the member's
 * key, or NULL inside an array and at the top. In a tree, a second member with the same key
 * replaces the first. Running out of memory is reported at the end. */
typedef struct rs_json_writer {
    rs_text *text;
    int indented_depth; /* members down to this depth get a line each; 0 prints one line */
    int depth;
    bool needs_comma;

    rs_arena *arena; /* owns the tree */
    json_object *root;
    struct rs_json_container *open; /* the innermost object or array that has not ended */
    bool failed;
} rs_json_writer;

/* What the writer has built so far. */
rs_status rs_json_tree(json_object **out, const rs_json_writer *json, rs_error *err);

void rs_json_begin_object(rs_json_writer *json, const char *key);
void rs_json_end_object(rs_json_writer *json);
void rs_json_begin_array(rs_json_writer *json, const char *key);
void rs_json_end_array(rs_json_writer *json);
/* NULL is written as null, and each byte that is not UTF-8 as U+FFFD. */
void rs_json_put_string(rs_json_writer *json, const char *key, const char *value);
void rs_json_put_integer(rs_json_writer *json, const char *key, int64_t value);
/* Reads back as the same double, and always as a float. NaN and infinities are spelled as Python
 * spells them. */
void rs_json_put_real(rs_json_writer *json, const char *key, double value);
void rs_json_put_bool(rs_json_writer *json, const char *key, bool value);
/* Always on one line. */
void rs_json_put_shape(rs_json_writer *json, const char *key, const rs_shape *shape);
/* Copies a tree. Parsed numbers keep their spelling. */
void rs_json_put_value(rs_json_writer *json, const char *key, const json_object *value);

#endif
