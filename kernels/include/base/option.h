/* Options are declared as rows of tables. This is the one parser that reads them from a command
 * line, an API call or a file; base/usage.h prints the same rows. */
#ifndef RS_BASE_OPTION_H
#define RS_BASE_OPTION_H

#include "base/arena.h"

#include <stdint.h>

typedef struct rs_option rs_option;

/* What a value parser is given. */
typedef struct rs_option_input {
    const rs_option *option;
    const char *text; /* "true" or "false" for a switch; a parser copies what it keeps */
    rs_arena *arena;
    rs_error *err;
} rs_option_input;

/* Stores the value in `field`, or fails and leaves the field as it was. */
typedef rs_status rs_option_parser(void *field, const rs_option_input *in);

/* A table is an array of these that ends with a row without a name. */
struct rs_option {
    const char *name;  /* without the dashes */
    const char *value; /* what the help calls the value, such as "N" or "a|b"; NULL for a switch */
    const char *help;
    rs_option_parser *parse;
    size_t offset; /* of the field, in the struct that the table fills */

    /* The rest is optional. */
    const char *section;       /* the heading of this row and of those after it in the table */
    const char *default_value; /* is shown in the help, and stored by rs_option_store_defaults */
    const char *words;         /* the choices, as "a|b", where `value` does not list them */
    double low, high;          /* bounds of a number; a `high` of 0 leaves only the type's limit */
    int constant;              /* what rs_parse_constant stores */
    bool is_negatable;         /* the switch also takes --no-NAME and --NAME=false */
    const char *keys;          /* its keys in a file of arguments, with spaces between */
    unsigned flags;            /* bits whose meaning the table's owner defines */
    const void *data;          /* anything else that the table's owner needs */
};

/* ---- Value parsers, with the type of their field. ---- */

rs_option_parser rs_parse_switch;   /* bool */
rs_option_parser rs_parse_constant; /* int or enum; for switches such as --x and --no-x */
rs_option_parser rs_parse_word;     /* int or enum: `constant` plus the index of the choice */
rs_option_parser rs_parse_int;      /* int, in digits */
rs_option_parser rs_parse_uint64;   /* uint64_t, in digits */
rs_option_parser rs_parse_int64;    /* int64_t up to 2^53, also as 1e5 or 100.0 */
rs_option_parser rs_parse_real;     /* double */
rs_option_parser rs_parse_memory;   /* uint64_t bytes: 64K, 1.5GiB; K is 1024 */
rs_option_parser rs_parse_size;     /* uint64_t bytes: 5GB, 2GiB; K is 1000 and Ki is 1024 */
rs_option_parser rs_parse_mib;      /* uint64_t bytes, from a number of MiB */
rs_option_parser rs_parse_text;     /* const char *, not empty */
rs_option_parser rs_parse_texts;    /* rs_names, to which each use adds one */
rs_option_parser rs_parse_indices;  /* rs_indices, from "4,4,3" */

/* How a parser refuses its input. The arguments complete the sentence "give ...". */
rs_status rs_option_expected(const rs_option_input *in, const char *format, ...) RS_PRINTF(2);
/* The option's choices as "a|b", or NULL. */
const char *rs_option_words(const rs_option *option);
/* Parses `text` into the option's field of `values`. `text` may be NULL for a switch. */
rs_status rs_option_store(void *values, const rs_option *option, const char *text, rs_arena *arena,
                          rs_error *err);
rs_status rs_option_store_defaults(void *values, const rs_option *table, rs_arena *arena,
                                   rs_error *err);

/* ---- Several tables joined. ---- */

#define RS_OPTION_LIST_CAPACITY 160

typedef struct rs_option_entry {
    const rs_option *option;
    const char *section;
    void *values; /* the struct that the row's table fills; NULL if the list is only printed */
} rs_option_entry;

/* Zero-initialised is empty. The entries of a section are adjacent. */
typedef struct rs_option_list {
    rs_option_entry items[RS_OPTION_LIST_CAPACITY];
    size_t count;
} rs_option_list;

#define RS_EACH_OPTION(entry, list)                                                                \
    for (const rs_option_entry *(entry) = (list)->items; (entry) < (list)->items + (list)->count;  \
         (entry)++)

/* Adds the rows of `table` that have one of `flags`, or all its rows if `flags` is 0. Two tables
 * may declare the same name: it is then printed once, and setting it fills both structs. */
void rs_option_list_add(rs_option_list *list, const rs_option *table, unsigned flags, void *values);
void rs_option_list_insert(rs_option_list *list, rs_option_entry entry);
/* The first entry with this name, or NULL. */
const rs_option_entry *rs_option_list_find(const rs_option_list *list, const char *name);
rs_status rs_option_list_set(const rs_option_list *list, const char *name, const char *text,
                             rs_arena *arena, rs_error *err);

/* ---- Command lines. ---- */

typedef struct rs_argument {
    const rs_option *option; /* NULL for an operand */
    const char *text;        /* in argv; NULL for a bare switch, and "false" for --no-NAME */
} rs_argument;

typedef RS_ARRAY(rs_argument) rs_arguments;

/* Splits argv[1..argc) into options and operands, in order, and stores no value. Names must be
 * exact, and -h is --help. `command`, such as "reshard convert", is for messages. This calls
 * getopt_long, so it is not thread-safe. */
rs_status rs_option_scan(rs_arguments *out, const rs_option_list *list, const char *command,
                         int argc, char **argv, rs_arena *arena, rs_error *err);

#endif
