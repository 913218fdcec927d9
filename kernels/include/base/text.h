/* A growing string of bytes, and small helpers for C strings. */
#ifndef RS_BASE_TEXT_H
#define RS_BASE_TEXT_H

#include "base/arena.h"

#include <string.h>

/* Start with `rs_text text = {.arena = arena}`. Appending never reports failure: running out of
 * memory is remembered, and rs_text_check reports it once at the end. */
typedef struct rs_text {
    rs_arena *arena;
    char *bytes; /* followed by a NUL; NULL until something is appended */
    size_t size;
    size_t capacity;
    bool failed;
} rs_text;

void rs_text_append(rs_text *text, const void *bytes, size_t size);
void rs_text_printf(rs_text *text, const char *format, ...) RS_PRINTF(2);
/* Appends `string` with control characters and invalid UTF-8 as \xNN, so that a terminal shows
 * them and does not obey them. */
void rs_text_printable(rs_text *text, const char *string);
/* Appends `string` so that a POSIX shell reads it as one word. */
void rs_text_shell_word(rs_text *text, const char *string);
rs_status rs_text_check(const rs_text *text, rs_error *err);

static inline const char *rs_text_string(const rs_text *text) {
    return text->bytes ? text->bytes : "";
}

/* The length of the valid UTF-8 sequence at the start of `string`, or 0. */
size_t rs_utf8_length(const char *string);
/* The same, but 0 for a control character too. */
size_t rs_printable_length(const char *string);
bool rs_is_utf8(const char *string);

/* For wrapping: bytes of `text` for its first line: up to the last `gap` that fits in `room`, or
 * else the first. With `is_code`, what is in quotes is not broken. */
size_t rs_first_line(const char *text, const char *gap, size_t room, bool is_code);

/* Whether a string matches one of the shell patterns, which have spaces between them and may be
 * NULL. `flags` are fnmatch's. */
bool rs_matches_any(const char *patterns, const char *string, int flags);
/* The first name that matches one of such patterns, or NULL. */
const char *rs_names_find(const rs_names *names, const char *patterns);

/* Whether `word` is in a list, which may be NULL, with `separator` between its words. */
bool rs_list_has(const char *list, char separator, const char *word);

/* NULL equals only NULL. */
static inline bool rs_same(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static inline bool rs_starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

static inline bool rs_ends_with(const char *string, const char *suffix) {
    size_t length = strlen(string);
    return length >= strlen(suffix) && strcmp(string + length - strlen(suffix), suffix) == 0;
}

#endif
