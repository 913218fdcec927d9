/* What the program shows on standard error: errors and progress. */
#ifndef RESHARD_CLI_TERMINAL_H
#define RESHARD_CLI_TERMINAL_H

#include <stdbool.h>
#include <stdint.h>

/* Prints "reshard: <message>", with control characters made harmless. */
void print_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

typedef struct progress {
    double start; /* of the current pass, in seconds */
    bool is_showing;
} progress;

/* Makes SIGINT and SIGTERM cancel the work through show_progress. A second signal kills. */
void catch_interrupts(void);
/* A progress callback. Draws only if standard error is a terminal. */
bool show_progress(void *state, uint64_t bytes_done, uint64_t bytes_total);
void clear_progress(progress *state);

#endif
