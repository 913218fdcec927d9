/* Every source of settings spells its values as text, and one function checks and stores them. */
#include "option_table.h"

#include "base/suggestion.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

rs_status rs_add_notice(rs_train_options *options, rs_arena *arena, rs_error *err,
                        const char *format, ...) {
    char line[2048];
    const char *copy;
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    RS_TRY(rs_arena_printf(&copy, arena, err, "%s", line));
    RS_PUSH(options->notices, copy, arena, err);
    return RS_OK;
}

static void *field_of(const rs_train_options *options, const rs_option *option) {
    return (char *)options + option->offset;
}

static size_t index_of(const rs_train_options *options, const void *field) {
    size_t index = 0;
    while (index + 1 < rs_option_count && field_of(options, &rs_option_table[index]) != field)
        index++;
    return index;
}

rs_origin rs_origin_of(const rs_train_options *options, const void *field) {
    return options->origins[index_of(options, field)];
}

void rs_set_origin(rs_train_options *options, const void *field, rs_origin origin) {
    options->origins[index_of(options, field)] = origin;
}

/* Word `index` of a choice, or an empty one after the last. */
static rs_label choice_word(const rs_option *option, int64_t index) {
    rs_label word = {""};
    const char *at = option->value;
    for (; at && index > 0; index--)
        at = strchr(at, '|') ? strchr(at, '|') + 1 : NULL;
    if (at)
        snprintf(word.text, sizeof word.text, "%.*s", (int)strcspn(at, "|"), at);
    return word;
}

static rs_status parse_choice(int64_t *out, const rs_option *option, const char *text,
                              rs_error *err) {
    for (*out = 0; choice_word(option, *out).text[0]; (*out)++)
        if (rs_same(choice_word(option, *out).text, text))
            return RS_OK;
    return rs_fail(err, RS_EUSAGE, "'%s' is not one of %s", text, option->value);
}

static rs_status parse_number(void *field, const rs_option *option, const char *text,
                              rs_error *err) {
    char *end;
    double value = strtod(text, &end);
    bool is_count = option->kind == RS_OPTION_COUNT;
    if (end == text || *end || !(value >= option->low && value <= option->high) ||
        (is_count && value != floor(value)))
        return rs_fail(err, RS_EUSAGE, "'%s' is not a %snumber from %.16g to %.16g", text,
                       is_count ? "whole " : "", option->low, option->high);
    if (is_count)
        *(int64_t *)field = (int64_t)value;
    else
        *(double *)field = value;
    return RS_OK;
}

rs_status rs_option_set(rs_train_options *options, const rs_option *option, const char *text,
                        rs_origin origin, rs_error *err) {
    void *field = field_of(options, option);
    if (options->origins[option - rs_option_table] > origin)
        return RS_OK;
    options->origins[option - rs_option_table] = origin;
    switch (option->kind) {
    case RS_OPTION_TEXT:
        *(const char **)field = text;
        return *text ? RS_OK : rs_fail(err, RS_EUSAGE, "the value is empty");
    case RS_OPTION_CHOICE:
        return parse_choice(field, option, text, err);
    case RS_OPTION_SWITCH:
        *(bool *)field = rs_same(text, "true") || rs_same(text, "1");
        if (*(bool *)field || rs_same(text, "false") || rs_same(text, "0"))
            return RS_OK;
        return rs_fail(err, RS_EUSAGE, "'%s' is neither true nor false", text);
    default:
        return parse_number(field, option, text, err);
    }
}

static const rs_option *find_flag(const char *name, size_t length) {
    EACH_OPTION (option)
        if (strlen(option->flag) == length && strncmp(option->flag, name, length) == 0)
            return option;
    return NULL;
}

/* Suggests the flag of PaddleNLP's key, or one that is a slip of the fingers away. */
static rs_status refuse_flag(const char *word, rs_error *err) {
    rs_label name;
    const char *start = word + strspn(word, "-");
    snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(start, "="), start);
    const rs_option *paddles = rs_option_of_key(name.text);
    rs_suggestion slip = {.typed = name.text};
    EACH_OPTION (option)
        rs_suggestion_consider(&slip, option->flag);
    const char *meant = paddles ? paddles->flag : slip.best;
    if (meant)
        return rs_fail(err, RS_EUSAGE, "unknown option '%s'; did you mean --%s?", word, meant);
    return rs_fail(err, RS_EUSAGE, "unknown option '%s'; see reshard-train --help", word);
}

/* Takes one flag with its value, and moves `argv` past them. */
static rs_status parse_flag(rs_train_options *options, char ***argv, rs_arena *arena,
                            rs_error *err) {
    const char *word = rs_same(**argv, "-h") ? "--help" : **argv;
    (*argv)++;
    size_t length = strcspn(word, "=");
    const char *value = word[length] ? word + length + 1 : NULL;
    const rs_option *option = rs_starts_with(word, "--") ? find_flag(word + 2, length - 2) : NULL;
    if (!option && !value && rs_starts_with(word, "--no-")) {
        option = find_flag(word + 5, length - 5);
        option = option && option->kind == RS_OPTION_SWITCH ? option : NULL;
        value = "false";
    }
    if (!option)
        return refuse_flag(word, err);
    if (!value && option->kind == RS_OPTION_SWITCH)
        value = "true";
    if (!value && (!**argv || rs_starts_with(**argv, "--")))
        return rs_fail(err, RS_EUSAGE, "--%s needs a value: %s", option->flag, option->value);
    if (!value)
        value = *(*argv)++;
    if (option->kind == RS_OPTION_TEXTS) {
        RS_PUSH(*(rs_names *)field_of(options, option), value, arena, err);
        return RS_OK;
    }
    if (field_of(options, option) == &options->data && options->data &&
        !rs_same(options->data, value))
        return rs_fail(err, RS_EUSAGE,
                       "--data is given twice, but a run reads one file; join %s and %s with cat",
                       options->data, value);
    if (rs_option_set(options, option, value, RS_FROM_FLAG, err) != RS_OK)
        return rs_wrap(err, "--%s", option->flag);
    return RS_OK;
}

rs_status rs_train_options_parse(rs_train_options *out, char **argv, rs_arena *arena,
                                 rs_error *err) {
    *out = (rs_train_options){0};
    EACH_OPTION (option)
        if (option->fallback)
            RS_TRY(rs_option_set(out, option, option->fallback, RS_FROM_DEFAULT, err));
    for (argv++; *argv;)
        RS_TRY(parse_flag(out, &argv, arena, err));
    return out->args ? rs_train_options_read_arguments(out, arena, err) : RS_OK;
}

static void describe(rs_text *text, const rs_option *option) {
    bool is_on = option->kind == RS_OPTION_SWITCH && option->fallback;
    rs_text_printf(text, "  --%s%s%s%s", is_on ? "[no-]" : "", option->flag,
                   option->value ? " " : "", option->value ? option->value : "");
    if (option->paddle)
        rs_text_printf(text, "    [%s]", option->paddle);
    rs_text_printf(text, "\n        %s", option->help);
    if (option->fallback)
        rs_text_printf(text, " (default: %s)", is_on ? "on" : option->fallback);
    rs_text_printf(text, "%s\n", option->continues ? " *" : "");
}

void rs_train_options_help(rs_text *text) {
    rs_text_printf(text,
                   "Usage: reshard-train --model CONFIG_OR_CKPT --data FILE --output DIR --steps N"
                   " [OPTIONS]\n\n"
                   "Trains a Llama-shaped model on tp x pp x dp x sharding ranks, which it starts"
                   "\nitself unless mpirun or srun did. SIGTERM makes it save and exit.\n"
                   "[Brackets] give an option's key in --args. A resumed run takes the options\n"
                   "marked * from its checkpoint, unless they are given.\n");
    EACH_OPTION (option) {
        if (option->heading)
            rs_text_printf(text, "\n%s:\n", option->heading);
        describe(text, option);
    }
    rs_text_printf(text,
                   "\nExample:\n  reshard-train --model config.json --data text.txt --output run"
                   " --steps 100 --pp 2\n");
}

void rs_train_options_to_json(rs_json_writer *json, const rs_train_options *options) {
    EACH_OPTION (option) {
        const void *field = field_of(options, option);
        if (!option->continues || options->are_unknown[option - rs_option_table] ||
            field == &options->sync_save) /* the run's list of saves has that */
            continue;
        if (option->kind == RS_OPTION_TEXT)
            rs_json_put_string(json, option->flag, *(const char *const *)field);
        else if (option->kind == RS_OPTION_CHOICE)
            rs_json_put_string(json, option->flag,
                               choice_word(option, *(const int64_t *)field).text);
        else if (option->kind == RS_OPTION_SWITCH)
            rs_json_put_bool(json, option->flag, *(const bool *)field);
        else if (option->kind == RS_OPTION_COUNT)
            rs_json_put_integer(json, option->flag, *(const int64_t *)field);
        else
            rs_json_put_real(json, option->flag, *(const double *)field);
    }
}

/* NULL unless a run continues with the option, and the checkpoint has it. */
static const char *saved_text(const json_object *saved, const rs_option *option) {
    return option->continues ? json_object_get_string(rs_json_get(saved, option->flag)) : NULL;
}

rs_status rs_train_options_inherit(rs_train_options *options, const json_object *saved,
                                   rs_error *err) {
    EACH_OPTION (option) {
        const char *text = saved_text(saved, option);
        if (text && rs_option_set(options, option, text, RS_FROM_CHECKPOINT, err) != RS_OK)
            return rs_wrap(err, "the checkpoint's --%s", option->flag);
    }
    return RS_OK;
}

bool rs_option_has_value(const rs_train_options *options, const rs_option *option,
                         const char *text) {
    rs_train_options other = {0};
    rs_error ignored;
    if (option->kind == RS_OPTION_TEXT)
        return rs_same(*(const char **)field_of(options, option), text);
    size_t size = option->kind == RS_OPTION_SWITCH ? sizeof(bool) : sizeof(int64_t);
    return rs_option_set(&other, option, text, RS_FROM_CHECKPOINT, &ignored) == RS_OK &&
           memcmp(field_of(&other, option), field_of(options, option), size) == 0;
}

bool rs_differs_from_saved(const rs_train_options *options, const void *field,
                           const json_object *saved) {
    const rs_option *option = &rs_option_table[index_of(options, field)];
    const char *text = saved_text(saved, option);
    return text && !rs_option_has_value(options, option, text);
}

/* A constant schedule that had a warm-up shows in the rate that it has reached. */
void rs_train_options_find_unknown(rs_text *flags, rs_train_options *options) {
    EACH_OPTION (option) {
        size_t index = (size_t)(option - rs_option_table);
        bool is_idle =
            field_of(options, option) == &options->warmup_steps && options->schedule == RS_CONSTANT;
        options->are_unknown[index] =
            option->is_needed && options->origins[index] == RS_FROM_DEFAULT && !is_idle;
        if (options->are_unknown[index])
            rs_text_printf(flags, " --%s %s", option->flag, option->value);
    }
}

bool rs_is_unknown_option(const rs_train_options *options, const void *field) {
    return options->are_unknown[index_of(options, field)];
}

rs_status rs_train_options_note_changes(rs_train_options *options, const json_object *saved,
                                        rs_arena *arena, rs_error *err) {
    EACH_OPTION (option) {
        const char *text = saved_text(saved, option);
        if (!text || rs_option_has_value(options, option, text))
            continue;
        if (options->origins[option - rs_option_table] > RS_FROM_CHECKPOINT)
            RS_TRY(rs_add_notice(options, arena, err, "--%s overrides the checkpoint's %s",
                                 option->flag, text));
        else
            RS_TRY(rs_add_notice(options, arena, err,
                                 "other options change the checkpoint's --%s %s; give that "
                                 "flag to keep it",
                                 option->flag, text));
    }
    return RS_OK;
}
