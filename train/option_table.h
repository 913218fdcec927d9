/* How an option is declared. */
#ifndef RS_TRAIN_OPTION_TABLE_H
#define RS_TRAIN_OPTION_TABLE_H

#include "options.h"

typedef enum rs_option_kind {
    RS_OPTION_TEXT,
    RS_OPTION_TEXTS, /* it may be given several times */
    RS_OPTION_COUNT,
    RS_OPTION_REAL,
    RS_OPTION_CHOICE, /* one of the words of `value`, which | separates */
    RS_OPTION_SWITCH, /* --flag, or --no-flag */
} rs_option_kind;

/* The value of a word that is in its list. Unless it is translated, it turns a switch on. */
#define RS_LISTED "1"

typedef struct rs_option {
    const char *flag;
    /* PaddleNLP's keys with spaces between, or NULL. "key:word" is a word in one of its lists, such
     * as sharding_parallel_config. */
    const char *paddle;
    rs_option_kind kind;
    size_t offset;
    double low, high;
    const char *value;    /* what the help calls it */
    const char *fallback; /* the default, or NULL */
    const char *help;
    const char *heading; /* starts a section of the help */
    bool continues;      /* is saved in checkpoints, and taken from them */
    bool is_needed;      /* a resume does not take its default: it is known, or asked for */
    bool may_be_open;    /* Paddle's null, "" and -1 leave it unset */
    /* Pairs of PaddleNLP's value and ours, ended by NULL. Ours is NULL to leave the option unset.
     */
    const char *const *translations;
} rs_option;

extern const rs_option rs_option_table[];
extern const size_t rs_option_count;

#define EACH_OPTION(option)                                                                        \
    for (const rs_option *(option) = rs_option_table;                                              \
         (option) < rs_option_table + rs_option_count; (option)++)

/* The option that one of Paddle's keys sets, or NULL. */
const rs_option *rs_option_of_key(const char *key);
/* Does nothing if the option has a value from a source that overrides this one. */
rs_status rs_option_set(rs_train_options *options, const rs_option *option, const char *text,
                        rs_origin origin, rs_error *err);
bool rs_option_has_value(const rs_train_options *options, const rs_option *option,
                         const char *text);
/* Reads the file that --args names. */
rs_status rs_train_options_read_arguments(rs_train_options *options, rs_arena *arena,
                                          rs_error *err);

#endif
