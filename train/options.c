/* Every source of settings spells its values as text, and one function checks and stores them. */
#include "option_table.h"

#include "base/suggestion.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define EACH_OPTION(option)                                                                        \
    for (const rs_option *(option) = rs_option_table;                                              \
         (option) < rs_option_table + rs_option_count; (option)++)

rs_status rs_options_notice(rs_options *options, rs_arena *arena, rs_error *err, const char *format,
                            ...) {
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

static void *field_of(const rs_options *options, const rs_option *option) {
    return (char *)options + option->offset;
}

rs_origin rs_options_origin(const rs_options *options, const void *field) {
    EACH_OPTION (option)
        if (field_of(options, option) == field)
            return options->origins[option - rs_option_table];
    return RS_FROM_DEFAULT;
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

/* Does nothing if the option has a value from a source that overrides this one. */
static rs_status set(rs_options *options, const rs_option *option, const char *text,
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

static const char *next_word(const char *words) {
    const char *space = strchr(words, ' ');
    return space ? space + 1 : NULL;
}

static const rs_option *find_paddle_name(const char *name) {
    EACH_OPTION (option)
        for (const char *at = option->paddle; at; at = next_word(at))
            if (strcspn(at, " ") == strlen(name) && rs_starts_with(at, name))
                return option;
    return NULL;
}

/* Suggests the flag of PaddleNLP's key, or one that is a slip of the fingers away. */
static rs_status refuse_flag(const char *word, rs_error *err) {
    rs_label name;
    const char *start = word + strspn(word, "-");
    snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(start, "="), start);
    const rs_option *paddles = find_paddle_name(name.text);
    rs_suggestion slip = {.typed = name.text};
    EACH_OPTION (option)
        rs_suggestion_consider(&slip, option->flag);
    const char *meant = paddles ? paddles->flag : slip.best;
    if (meant)
        return rs_fail(err, RS_EUSAGE, "unknown option '%s'; did you mean --%s?", word, meant);
    return rs_fail(err, RS_EUSAGE, "unknown option '%s'; see reshard-train --help", word);
}

/* Takes one flag with its value, and moves `argv` past them. */
static rs_status parse_flag(rs_options *options, char ***argv, rs_error *err) {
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
    if (set(options, option, value, RS_FROM_FLAG, err) != RS_OK)
        return rs_wrap(err, "--%s", option->flag);
    return RS_OK;
}

/* PaddleNLP leaves a setting open with null, an empty text, or -1 for a number. */
static rs_status set_from_paddle(rs_options *options, const rs_option *option, const char *text,
                                 rs_error *err) {
    for (const char *const *pair = option->translations; text && pair && *pair; pair += 2)
        if (rs_same(pair[0], text))
            return pair[1] ? set(options, option, pair[1], RS_FROM_ARGS_FILE, err) : RS_OK;
    if (!text || !*text || rs_same(text, "-1"))
        return RS_OK;
    return set(options, option, text, RS_FROM_ARGS_FILE, err);
}

static rs_status take_words(rs_options *options, const char *key, const char *words,
                            rs_arena *arena, rs_error *err) {
    for (const char *at = words; *(at += strspn(at, " ,")); at += strcspn(at, " ,")) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, arena, err, "%s:%.*s", key, (int)strcspn(at, " ,"), at));
        const rs_option *option = find_paddle_name(name);
        if (option)
            RS_TRY(set_from_paddle(options, option, RS_LISTED, err));
        else
            RS_TRY(rs_options_notice(options, arena, err, "%s: \"%s\" has no effect", options->args,
                                     name));
    }
    return RS_OK;
}

static rs_status take_argument(rs_options *options, const char *key, json_object *value,
                               rs_arena *arena, rs_error *err) {
    const rs_option *option = find_paddle_name(key);
    const char *text = json_object_get_string(value);
    if (option)
        return set_from_paddle(options, option, text, err);
    if (rs_ends_with(key, "_parallel_config") && rs_json_string(value))
        return take_words(options, key, text, arena, err);
    if (rs_same(key, "fp16") && json_object_get_boolean(value) &&
        rs_options_origin(options, &options->precision) != RS_FROM_FLAG)
        return rs_fail(err, RS_EUNSUPPORTED, "the trainer has no fp16; give --precision bf16");
    if (rs_same(key, "fp16_opt_level") && rs_same(text, "O2"))
        return RS_OK;
    return rs_options_notice(options, arena, err, "%s: \"%s\" has no effect", options->args, key);
}

static rs_status read_arguments(rs_options *options, rs_arena *arena, rs_error *err) {
    rs_disk *disk;
    rs_file *file;
    json_object *arguments;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, arena, err));
    RS_TRY(rs_file_open(&file, disk, options->args, err));
    RS_TRY(rs_json_load(&arguments, file, arena, err));
    RS_JSON_EACH (member, arguments)
        if (take_argument(options, member.key, member.value, arena, err) != RS_OK)
            return rs_wrap(err, "%s: \"%s\"", options->args, member.key);
    return RS_OK;
}

rs_status rs_options_parse(rs_options *out, char **argv, rs_arena *arena, rs_error *err) {
    *out = (rs_options){0};
    EACH_OPTION (option)
        if (option->fallback)
            RS_TRY(set(out, option, option->fallback, RS_FROM_DEFAULT, err));
    for (argv++; *argv;)
        RS_TRY(parse_flag(out, &argv, err));
    return out->args ? read_arguments(out, arena, err) : RS_OK;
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

void rs_options_help(rs_text *text) {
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

void rs_options_to_json(rs_json_writer *json, const rs_options *options) {
    EACH_OPTION (option) {
        const void *field = field_of(options, option);
        if (!option->continues)
            continue;
        if (option->kind == RS_OPTION_CHOICE)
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

rs_status rs_options_inherit(rs_options *options, const json_object *saved, rs_error *err) {
    EACH_OPTION (option) {
        const char *text = saved_text(saved, option);
        if (text && set(options, option, text, RS_FROM_CHECKPOINT, err) != RS_OK)
            return rs_wrap(err, "the checkpoint's --%s", option->flag);
    }
    return RS_OK;
}

static bool has_value(const rs_options *options, const rs_option *option, const char *text) {
    rs_options other = {0};
    rs_error ignored;
    size_t size = option->kind == RS_OPTION_SWITCH ? sizeof(bool) : sizeof(int64_t);
    return set(&other, option, text, RS_FROM_CHECKPOINT, &ignored) == RS_OK &&
           memcmp(field_of(&other, option), field_of(options, option), size) == 0;
}

rs_status rs_options_note_changes(rs_options *options, const json_object *saved, rs_arena *arena,
                                  rs_error *err) {
    EACH_OPTION (option) {
        const char *text = saved_text(saved, option);
        if (!text || has_value(options, option, text))
            continue;
        if (options->origins[option - rs_option_table] > RS_FROM_CHECKPOINT)
            RS_TRY(rs_options_notice(options, arena, err, "--%s overrides the checkpoint's %s",
                                     option->flag, text));
        else
            RS_TRY(rs_options_notice(options, arena, err,
                                     "other options change the checkpoint's --%s %s; give that "
                                     "flag to keep it",
                                     option->flag, text));
    }
    return RS_OK;
}
