/* The one matcher and rewriter of dotted tensor names.
 *
 * A pattern is text with fields, as the templates of rules are. "{*}" stands for one whole
 * component, and any other field, such as "{layer}" or "{expert}", for a number. */
#ifndef RS_FAMILY_NAMES_H
#define RS_FAMILY_NAMES_H

#include "base/text.h"

#include <stdint.h>

/* Where in a name a pattern may match. The first such place counts. */
typedef enum rs_anchor {
    RS_AT_COMPONENT, /* where a component starts, so "model." is not found in "vision_model." */
    RS_AT_START,
    RS_AT_END, /* even in the midst of a component, as in "layer_norm_weight" */
    RS_AT_ANY_BYTE,
} rs_anchor;

typedef struct rs_name_match {
    size_t begin; /* the match is the bytes [begin, end) of the name */
    size_t end;
    uint32_t number; /* of the last numeric field, or 0; UINT32_MAX if it is larger */
} rs_name_match;

/* `out` may be NULL. */
bool rs_name_find(rs_name_match *out, const char *name, const char *pattern, rs_anchor anchor);

static inline bool rs_name_has(const char *name, const char *pattern, rs_anchor anchor) {
    return rs_name_find(NULL, name, pattern, anchor);
}

/* Whether any of the patterns, which end with NULL, matches. */
bool rs_name_has_any(const char *name, const char *const *patterns, rs_anchor anchor);

/* Puts `replacement` in the place of a match. Its field, if any, becomes the match's number. */
rs_status rs_name_replace(const char **name, rs_name_match match, const char *replacement,
                          rs_arena *arena, rs_error *err);
/* Finds and replaces. A name that does not match stays as it is. */
rs_status rs_name_rewrite(const char **name, const char *pattern, rs_anchor anchor,
                          const char *replacement, rs_arena *arena, rs_error *err);

#endif
