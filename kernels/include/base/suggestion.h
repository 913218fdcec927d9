/* Guessing what a mistyped command or option was meant to be. */
#ifndef RS_BASE_SUGGESTION_H
#define RS_BASE_SUGGESTION_H

#include <stddef.h>

/* Every known name is shorter. */
#define RS_LONGEST_NAME 64

/* Start with `rs_suggestion s = {.typed = word}`, and show it each known name. */
typedef struct rs_suggestion {
    const char *typed;
    const char *best; /* NULL while none is close */
    size_t distance;
} rs_suggestion;

void rs_suggestion_consider(rs_suggestion *s, const char *known);

#endif
