#include "base/option.h"

#include "base/suggestion.h"
#include "base/text.h"

#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Value parsers. ---- */

rs_status rs_option_expected(const rs_option_input *in, const char *format, ...) {
    char expected[256];
    va_list args;
    va_start(args, format);
    vsnprintf(expected, sizeof expected, format, args);
    va_end(args);
    const rs_option *option = in->option;
    return rs_fail(in->err, RS_EUSAGE, "\"%s\" is no value for --%s%s%s: %s; give %s", in->text,
                   option->name, option->value ? " " : "", option->value ? option->value : "",
                   option->help, expected);
}

rs_status rs_parse_switch(void *field, const rs_option_input *in) {
    bool is_on = rs_same(in->text, "true") || rs_same(in->text, "1");
    if (!is_on && !rs_same(in->text, "false") && !rs_same(in->text, "0"))
        return rs_option_expected(in, "true or false");
    *(bool *)field = is_on;
    return RS_OK;
}

rs_status rs_parse_constant(void *field, const rs_option_input *in) {
    *(int *)field = in->option->constant;
    return RS_OK;
}

const char *rs_option_words(const rs_option *option) {
    if (option->words)
        return option->words;
    return option->value && strchr(option->value, '|') ? option->value : NULL;
}

rs_status rs_parse_word(void *field, const rs_option_input *in) {
    const char *word = rs_option_words(in->option);
    for (int index = 0; *word; index++) {
        size_t length = strcspn(word, "|");
        if (length == strlen(in->text) && strncmp(word, in->text, length) == 0) {
            *(int *)field = in->option->constant + index;
            return RS_OK;
        }
        word += length + (word[length] == '|');
    }
    return rs_option_expected(in, "one of %s", rs_option_words(in->option));
}

static double upper_bound(const rs_option *option, double type_limit) {
    return option->high != 0 ? option->high : type_limit;
}

/* Reads the digits at *text, and moves it past them. */
static bool read_digits(uint64_t *out, const char **text) {
    char *end;
    bool starts_with_digit = isdigit((unsigned char)**text);
    errno = 0;
    *out = strtoull(*text, &end, 10);
    *text = end;
    return starts_with_digit && errno == 0;
}

static rs_status parse_digits(uint64_t *out, const rs_option_input *in, uint64_t type_limit) {
    uint64_t low = (uint64_t)in->option->low;
    uint64_t high = in->option->high != 0 ? (uint64_t)in->option->high : type_limit;
    const char *rest = in->text;
    uint64_t number;
    if (!read_digits(&number, &rest) || *rest || number < low || number > high)
        return rs_option_expected(in, "a whole number from %" PRIu64 " to %" PRIu64, low, high);
    *out = number;
    return RS_OK;
}

rs_status rs_parse_int(void *field, const rs_option_input *in) {
    uint64_t number = 0;
    RS_TRY(parse_digits(&number, in, INT_MAX));
    *(int *)field = (int)number;
    return RS_OK;
}

rs_status rs_parse_uint64(void *field, const rs_option_input *in) {
    return parse_digits(field, in, UINT64_MAX);
}

/* NaN, which is within no bounds, unless all of `text` is a number. */
static double read_real(const char *text) {
    char *end;
    double number = strtod(text, &end);
    return end != text && *end == '\0' ? number : NAN;
}

rs_status rs_parse_int64(void *field, const rs_option_input *in) {
    double number = read_real(in->text);
    double high = upper_bound(in->option, 0x1p53);
    if (!(number >= in->option->low && number <= high) || number != floor(number))
        return rs_option_expected(in, "a whole number from %.16g to %.16g", in->option->low, high);
    *(int64_t *)field = (int64_t)number;
    return RS_OK;
}

rs_status rs_parse_real(void *field, const rs_option_input *in) {
    double number = read_real(in->text);
    double high = upper_bound(in->option, 1e308);
    if (!(number >= in->option->low && number <= high))
        return rs_option_expected(in, "a number from %.16g to %.16g", in->option->low, high);
    *(double *)field = number;
    return RS_OK;
}

/* A unit without the "i" is a power of `thousand`. */
static rs_status parse_bytes(uint64_t *out, const rs_option_input *in, double thousand) {
    static const char units[] = "KMGT";
    char *end;
    double bytes = strtod(in->text, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        bytes *= pow(end[1] == 'i' ? 1024 : thousand, (double)(unit - units + 1));
        end += 1 + (end[1] == 'i');
    }
    end += *end == 'B';
    if (*end || !(bytes >= 1 && bytes >= in->option->low && bytes < 1e18))
        return rs_option_expected(in, "a size such as 512M");
    *out = (uint64_t)bytes;
    return RS_OK;
}

rs_status rs_parse_memory(void *field, const rs_option_input *in) {
    return parse_bytes(field, in, 1024);
}

rs_status rs_parse_size(void *field, const rs_option_input *in) {
    return parse_bytes(field, in, 1000);
}

rs_status rs_parse_mib(void *field, const rs_option_input *in) {
    double bytes = read_real(in->text) * 0x1p20;
    if (!(bytes >= 1 && bytes < 1e18))
        return rs_option_expected(in, "a number above 0");
    *(uint64_t *)field = (uint64_t)bytes;
    return RS_OK;
}

rs_status rs_parse_text(void *field, const rs_option_input *in) {
    const char *copy;
    if (in->text[0] == '\0')
        return rs_option_expected(in, "a name");
    RS_TRY(rs_arena_printf(&copy, in->arena, in->err, "%s", in->text));
    *(const char **)field = copy;
    return RS_OK;
}

rs_status rs_parse_texts(void *field, const rs_option_input *in) {
    const char *copy = NULL;
    RS_TRY(rs_parse_text((void *)&copy, in));
    RS_PUSH(*(rs_names *)field, copy, in->arena, in->err);
    return RS_OK;
}

rs_status rs_parse_indices(void *field, const rs_option_input *in) {
    rs_indices list = {0};
    const char *rest = in->text;
    do {
        uint64_t number;
        if (!read_digits(&number, &rest) || number > INT32_MAX || (*rest && *rest != ','))
            return rs_option_expected(in, "whole numbers with commas between them");
        RS_PUSH(list, number, in->arena, in->err);
    } while (*rest++);
    *(rs_indices *)field = list;
    return RS_OK;
}

/* ---- Storing. ---- */

static rs_status refuse_missing_value(const rs_option *option, rs_error *err) {
    return rs_fail(err, RS_EUSAGE, "--%s needs a value: %s", option->name, option->value);
}

rs_status rs_option_store(void *values, const rs_option *option, const char *text, rs_arena *arena,
                          rs_error *err) {
    if (text && !option->value && !option->is_negatable)
        return rs_fail(err, RS_EUSAGE, "--%s takes no value", option->name);
    if (!text && option->value)
        return refuse_missing_value(option, err);
    rs_option_input in = {
        .option = option, .text = text ? text : "true", .arena = arena, .err = err};
    return option->parse((char *)values + option->offset, &in);
}

rs_status rs_option_store_defaults(void *values, const rs_option *table, rs_arena *arena,
                                   rs_error *err) {
    for (const rs_option *option = table; option->name; option++)
        if (option->default_value)
            RS_TRY(rs_option_store(values, option, option->default_value, arena, err));
    return RS_OK;
}

/* ---- Lists. ---- */

void rs_option_list_insert(rs_option_list *list, rs_option_entry entry) {
    assert(list->count < RS_OPTION_LIST_CAPACITY); /* tables are static, so any test finds this */
    size_t place = list->count;
    for (size_t i = 0; i < list->count; i++)
        if (rs_same(list->items[i].section, entry.section))
            place = i + 1;
    memmove(&list->items[place + 1], &list->items[place], (list->count - place) * sizeof entry);
    list->items[place] = entry;
    list->count++;
}

void rs_option_list_add(rs_option_list *list, const rs_option *table, unsigned flags,
                        void *values) {
    rs_option_entry entry = {.section = "Options", .values = values};
    for (entry.option = table; entry.option->name; entry.option++) {
        if (entry.option->section)
            entry.section = entry.option->section;
        if (flags == 0 || (entry.option->flags & flags))
            rs_option_list_insert(list, entry);
    }
}

const rs_option_entry *rs_option_list_find(const rs_option_list *list, const char *name) {
    RS_EACH_OPTION (entry, list)
        if (rs_same(entry->option->name, name))
            return entry;
    return NULL;
}

rs_status rs_option_list_set(const rs_option_list *list, const char *name, const char *text,
                             rs_arena *arena, rs_error *err) {
    if (!rs_option_list_find(list, name))
        return rs_fail(err, RS_EUSAGE, "there is no option --%s", name);
    RS_EACH_OPTION (entry, list)
        if (rs_same(entry->option->name, name))
            RS_TRY(rs_option_store(entry->values, entry->option, text, arena, err));
    return RS_OK;
}

/* ---- Command lines. ---- */

/* Suggests the option that has `word` as a key, or else one with a similar name. */
static rs_status refuse_unknown(const rs_option_list *list, const char *command, const char *word,
                                rs_error *err) {
    char name[RS_LONGEST_NAME];
    const char *start = word + strspn(word, "-");
    snprintf(name, sizeof name, "%.*s", (int)strcspn(start, "="), start);
    rs_suggestion meant = {.typed = name};
    RS_EACH_OPTION (entry, list) {
        if (rs_list_has(entry->option->keys, ' ', name)) {
            meant.best = entry->option->name;
            break;
        }
        rs_suggestion_consider(&meant, entry->option->name);
    }
    if (meant.best)
        return rs_fail(err, RS_EUSAGE, "unknown option '%s'; did you mean --%s?", word, meant.best);
    return rs_fail(err, RS_EUSAGE, "unknown option '%s'; see %s --help", word, command);
}

/* What getopt_long returns, beside ':' for a missing value and '?' for an unknown option. */
enum {
    OPERAND = 1,
    FIRST_ENTRY = 256 /* plus twice the entry's index, plus 1 for --no-NAME */
};

/* Switches take an optional value, so that rs_option_store is the one to judge "--NAME=x". */
static rs_status make_getopt_table(struct option **out, const rs_option_list *list, rs_arena *arena,
                                   rs_error *err) {
    RS_NEW(*out, 2 * list->count + 1, arena, err);
    struct option *next = *out;
    for (size_t i = 0; i < list->count; i++) {
        const rs_option *option = list->items[i].option;
        int code = FIRST_ENTRY + 2 * (int)i;
        *next++ = (struct option){.name = option->name,
                                  .has_arg = option->value ? required_argument : optional_argument,
                                  .val = code};
        if (option->is_negatable) {
            *next = (struct option){.has_arg = no_argument, .val = code + 1};
            RS_TRY(rs_arena_printf(&next++->name, arena, err, "no-%s", option->name));
        }
    }
    return RS_OK;
}

rs_status rs_option_scan(rs_arguments *out, const rs_option_list *list, const char *command,
                         int argc, char **argv, rs_arena *arena, rs_error *err) {
    struct option *table;
    RS_TRY(make_getopt_table(&table, list, arena, err));
    const rs_option_entry *help = rs_option_list_find(list, "help");
    *out = (rs_arguments){0};
    optind = 0; /* starts afresh */
    /* The "-" keeps operands in their order, and the ":" keeps getopt_long from printing. */
    for (int at = 1, code; (code = getopt_long(argc, argv, "-:h", table, NULL)) != -1;
         at = optind) {
        const char *word = argv[at];
        rs_argument argument = {.text = optarg};
        if (help && rs_same(word, "-h")) {
            argument = (rs_argument){.option = help->option};
        } else if (code != OPERAND) {
            int found = (code == ':' ? optopt : code) - FIRST_ENTRY;
            if (found < 0)
                return refuse_unknown(list, command, word, err);
            argument.option = list->items[found / 2].option;
            bool is_negated = found % 2;
            /* An abbreviation would stop working as soon as another option began like it. */
            size_t length = strlen(is_negated ? "--no-" : "--") + strlen(argument.option->name);
            if (strcspn(word, "=") != length)
                return refuse_unknown(list, command, word, err);
            if (code == ':' || (optind > at + 1 && rs_starts_with(argv[at + 1], "--")))
                return refuse_missing_value(argument.option, err);
            if (is_negated)
                argument.text = "false";
        }
        RS_PUSH(*out, argument, arena, err);
    }
    for (int at = optind; at < argc; at++) /* after "--" */
        RS_PUSH(*out, (rs_argument){.text = argv[at]}, arena, err);
    return RS_OK;
}
