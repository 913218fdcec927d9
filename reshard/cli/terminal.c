/* Errors and progress on standard error, and cancelling by a signal. */
#include "terminal.h"

#include "base/clock.h"
#include "base/text.h"

#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#define GIB (1024.0 * 1024 * 1024)
#define QUIET_SECONDS 0.3 /* work that ends sooner shows no progress */

static atomic_bool is_interrupted;

void print_error(const char *format, ...) {
    char message[4096];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fputs("reshard: ", stderr);
    for (const char *at = message; *at;) {
        size_t length = rs_printable_length(at);
        if (length > 0)
            fwrite(at, 1, length, stderr);
        else
            fprintf(stderr, "\\x%02x", (unsigned char)*at);
        at += length > 0 ? length : 1;
    }
    fputc('\n', stderr);
}

static void note_interrupt(int signal_number) {
    (void)signal_number;
    is_interrupted = true;
}

void catch_interrupts(void) {
    struct sigaction action = {.sa_handler = note_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    signal(SIGXFSZ, SIG_IGN); /* a size limit is then an error with a message */
}

bool show_progress(void *state, uint64_t bytes_done, uint64_t bytes_total) {
    progress *shown = state;
    if (bytes_done == 0)
        shown->start = rs_seconds();
    double seconds = rs_seconds() - shown->start;
    if (seconds > QUIET_SECONDS && bytes_done < bytes_total && isatty(STDERR_FILENO)) {
        double rate = (double)bytes_done / seconds;
        long left = (long)((double)(bytes_total - bytes_done) / rate + 0.5);
        fprintf(stderr, "\r%3.0f%%  %.1f of %.1f GiB  %.2f GiB/s  %ld:%02ld left\033[K",
                100.0 * (double)bytes_done / (double)bytes_total, (double)bytes_done / GIB,
                (double)bytes_total / GIB, rate / GIB, left / 60, left % 60);
        shown->is_showing = true;
    }
    return !is_interrupted;
}

void clear_progress(progress *state) {
    if (state->is_showing)
        fputs("\r\033[K", stderr);
    state->is_showing = false;
}
