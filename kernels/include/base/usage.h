/* Prints a program's option tables as its help, man page, reference and shell completion. */
#ifndef RS_BASE_USAGE_H
#define RS_BASE_USAGE_H

#include "base/option.h"
#include "base/text.h"

/* A program, or one of its commands. A program has either options or commands. */
typedef struct rs_usage {
    const char *name;
    const char *operands;    /* what follows the name, such as "SRC... DST" */
    const char *summary;     /* one sentence, without its full stop */
    const char *description; /* optional: one paragraph, which is wrapped when it is printed */
    const char *example;     /* the arguments after the name */
    rs_option_list options;
    unsigned starred; /* options with one of these flags get a *, for `description` to explain */
    const struct rs_usage *commands;
    size_t command_count;
} rs_usage;

/* The --help of `command`, or of the program itself if that is NULL. */
void rs_usage_help(rs_text *text, const rs_usage *program, const rs_usage *command);
/* What `PROGRAM --generate KIND` prints. The kinds are man, markdown, bash and zsh. */
rs_status rs_usage_generate(rs_text *text, const rs_usage *program, const char *kind,
                            const char *version, rs_error *err);

#endif
