/* Options that a format declares for itself. The API keeps them as text, since the format is not
 * yet known when they are given; each format then parses them into a struct of its own. */
#ifndef RS_CHECKPOINT_OPTIONS_H
#define RS_CHECKPOINT_OPTIONS_H

#include "base/option.h"

/* The flags of a row in a format's table. Each row has one. */
enum {
    RS_WRITE_OPTION = 1 << 0,   /* judged by the target's format */
    RS_CONVERT_OPTION = 1 << 1, /* the same, but it needs a real source, so synth lacks it */
    RS_READ_OPTION = 1 << 2,    /* judged by the source's format */
};

typedef struct rs_given_option {
    const char *name;
    const char *text; /* NULL for a switch */
} rs_given_option;

typedef RS_ARRAY(rs_given_option) rs_given_options;

struct rs_format;

/* The format's row of that name, or NULL. */
const rs_option *rs_format_option(const struct rs_format *format, const char *name);
/* Fills a new struct of the format's from those of the options that it declares. */
rs_status rs_format_parse_options(const void **out, const struct rs_format *format,
                                  const rs_given_options *given, rs_arena *arena, rs_error *err);

#endif
