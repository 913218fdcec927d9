/* reshard: convert, inspect, verify and compare sharded training checkpoints.
 *
 * The library never prints or exits. A function that fails returns a status other than RS_OK and
 * fills in `err`. Calls on different objects may run on different threads. */
#ifndef RESHARD_H
#define RESHARD_H

#include "reshard_status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

const char *rs_version(void);

/* ---- Options, set by the names that the command line gives them. ---- */

typedef struct rs_options rs_options;

rs_status rs_options_new(rs_options **out, rs_error *err);
void rs_options_free(rs_options *options);
/* `name` has no leading dashes. `value` is NULL for a switch. Both are copied. */
rs_status rs_options_set(rs_options *options, const char *name, const char *value, rs_error *err);
/* `progress` is called about six times a second on the calling thread. Returning false cancels the
 * work, which then fails with RS_ECANCELLED. A conversion keeps what it has done in DST.partial,
 * for the same call to go on from. */
void rs_options_set_progress(rs_options *options,
                             bool (*progress)(void *state, uint64_t bytes_done,
                                              uint64_t bytes_total),
                             void *state);

typedef struct rs_option_info {
    const char *name;
    const char *value; /* what its value looks like; NULL for a switch */
    const char *help;
} rs_option_info;

/* The options of a command such as "convert", one by one; NULL after the last. */
const rs_option_info *rs_option_at(const char *command, size_t index);

/* ---- Reports. ---- */

typedef struct rs_report rs_report;

void rs_report_free(rs_report *report);
/* False if verify found damage, or diff a difference. */
bool rs_report_is_clean(const rs_report *report);
/* Both are borrowed from the report. The text is safe to print on a terminal. */
const char *rs_report_text(const rs_report *report);
const char *rs_report_json(const rs_report *report);

/* ---- Commands. `options` may be NULL. On success the caller frees *out. ---- */

rs_status rs_convert(rs_report **out, const char *source, const char *destination,
                     const rs_options *options, rs_error *err);
/* Writes a made-up training state for the model that a config.json describes. */
rs_status rs_synth(rs_report **out, const char *config, const char *destination,
                   const rs_options *options, rs_error *err);
rs_status rs_inspect(rs_report **out, const char *checkpoint, const rs_options *options,
                     rs_error *err);
rs_status rs_verify(rs_report **out, const char *checkpoint, const rs_options *options,
                    rs_error *err);
rs_status rs_diff(rs_report **out, const char *a, const char *b, const rs_options *options,
                  rs_error *err);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
