/* Making errors, and adding context to them on their way to the user. */
#ifndef RS_BASE_ERROR_H
#define RS_BASE_ERROR_H

#include "reshard_status.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>

#define RS_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define RS_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Returns from the calling function if `call` fails. */
#define RS_TRY(call)                                                                               \
    do {                                                                                           \
        rs_status rs_try_status = (call);                                                          \
        if (rs_try_status != RS_OK)                                                                \
            return rs_try_status;                                                                  \
    } while (0)

void rs_error_set(rs_error *err, rs_status status, const char *format, ...) RS_PRINTF(3);
void rs_error_prefix(rs_error *err, const char *format, ...) RS_PRINTF(2);
void rs_error_append(rs_error *err, const char *format, ...) RS_PRINTF(2);

/* The status of an error that is known to be set. */
static inline rs_status rs_error_status(const rs_error *err) {
    return err->status != RS_OK ? err->status : RS_ECORRUPT;
}

/* These are macros so that compilers and analysers see that the result is never RS_OK. */
#define rs_fail(err, status, ...) (rs_error_set(err, status, __VA_ARGS__), (rs_status)(status))
#define rs_wrap(err, ...) (rs_error_prefix(err, __VA_ARGS__), rs_error_status(err))
#define rs_advise(err, ...) (rs_error_append(err, __VA_ARGS__), rs_error_status(err))
#define rs_out_of_memory(err) rs_fail(err, RS_ENOMEM, "out of memory")

#endif
