#include "family/names.h"

#include "base/size.h"

#include <ctype.h>

/* The length of the field that a pattern starts with, or 0. */
static size_t field_length(const char *pattern) {
    const char *close = pattern[0] == '{' ? strchr(pattern, '}') : NULL;
    return close ? (size_t)(close + 1 - pattern) : 0;
}

/* Matches from `match->begin` on, and sets the rest of the match. */
static bool matches_here(rs_name_match *match, const char *name, const char *pattern) {
    const char *at = name + match->begin;
    while (*pattern) {
        size_t field = field_length(pattern);
        const char *start = at;
        if (field == 0) {
            at += *at == *pattern;
        } else if (pattern[1] == '*') {
            at += strcspn(at, ".");
        } else {
            for (match->number = 0; isdigit((unsigned char)*at); at++)
                match->number =
                    (uint32_t)rs_min(match->number * UINT64_C(10) + (*at - '0'), UINT32_MAX);
        }
        if (at == start)
            return false;
        pattern += field ? field : 1;
    }
    match->end = at - name;
    return true;
}

bool rs_name_find(rs_name_match *out, const char *name, const char *pattern, rs_anchor anchor) {
    size_t length = strlen(name);
    size_t last = anchor == RS_AT_START ? 0 : length;
    for (size_t begin = 0; begin <= last; begin++) {
        rs_name_match match = {.begin = begin};
        if ((name[begin] != pattern[0] && pattern[0] != '{' && pattern[0] != '\0') ||
            (anchor == RS_AT_COMPONENT && begin > 0 && name[begin - 1] != '.') ||
            !matches_here(&match, name, pattern) || (anchor == RS_AT_END && match.end != length))
            continue;
        if (out)
            *out = match;
        return true;
    }
    return false;
}

bool rs_name_has_any(const char *name, const char *const *patterns, rs_anchor anchor) {
    while (*patterns && !rs_name_has(name, *patterns, anchor))
        patterns++;
    return *patterns != NULL;
}

rs_status rs_name_replace(const char **name, rs_name_match match, const char *replacement,
                          rs_arena *arena, rs_error *err) {
    const char *field = strchr(replacement, '{');
    const char *rest = *name + match.end;
    if (!field || field_length(field) == 0)
        return rs_arena_printf(name, arena, err, "%.*s%s%s", (int)match.begin, *name, replacement,
                               rest);
    return rs_arena_printf(name, arena, err, "%.*s%.*s%" PRIu32 "%s%s", (int)match.begin, *name,
                           (int)(field - replacement), replacement, match.number,
                           field + field_length(field), rest);
}

rs_status rs_name_rewrite(const char **name, const char *pattern, rs_anchor anchor,
                          const char *replacement, rs_arena *arena, rs_error *err) {
    rs_name_match match;
    if (!rs_name_find(&match, *name, pattern, anchor))
        return RS_OK;
    return rs_name_replace(name, match, replacement, arena, err);
}
