#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void rs_error_set(rs_error *err, rs_status status, const char *format, ...) {
    va_list args;
    va_start(args, format);
    err->status = status;
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}

void rs_error_prefix(rs_error *err, const char *format, ...) {
    rs_error cause = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    rs_error_append(err, ": %s", cause.message);
}

void rs_error_append(rs_error *err, const char *format, ...) {
    size_t used = strlen(err->message);
    va_list args;
    va_start(args, format);
    vsnprintf(err->message + used, sizeof err->message - used, format, args);
    va_end(args);
}
