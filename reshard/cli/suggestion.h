/* Guessing what a mistyped command or option was meant to be. */
#ifndef RESHARD_CLI_SUGGESTION_H
#define RESHARD_CLI_SUGGESTION_H

#include <stddef.h>

/* Every known name is shorter. */
#define LONGEST_NAME 64

/* Start with `suggestion s = {.typed = word}`, and show it each known name. */
typedef struct suggestion {
    const char *typed;
    const char *best; /* NULL while none is close */
    size_t distance;
} suggestion;

void consider(suggestion *s, const char *known);

#endif
