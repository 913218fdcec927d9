/* The values of the trainer's options: where each came from, and those that checkpoints keep. */
#include "options.h"

#include <stdarg.h>
#include <stdio.h>

/* ---- Values and their origins. ---- */

static const void *field_of(const rs_train_options *options, const rs_option *option) {
    return (const char *)options + option->offset;
}

static size_t index_of(const rs_train_options *options, const void *field) {
    size_t index = 0;
    while (rs_train_option_table[index].name &&
           field_of(options, &rs_train_option_table[index]) != field)
        index++;
    return index;
}

rs_origin rs_origin_of(const rs_train_options *options, const void *field) {
    return options->origins[index_of(options, field)];
}

void rs_set_origin(rs_train_options *options, const void *field, rs_origin origin) {
    options->origins[index_of(options, field)] = origin;
}

rs_status rs_train_option_set(rs_train_options *options, const rs_option *option, const char *text,
                              rs_origin origin, rs_arena *arena, rs_error *err) {
    if (options->origins[option - rs_train_option_table] > origin)
        return RS_OK;
    options->origins[option - rs_train_option_table] = origin;
    return rs_option_store(options, option, text, arena, err);
}

bool rs_train_option_equals(const rs_train_options *options, const rs_option *option,
                            const char *text) {
    if (option->parse == rs_parse_text)
        return rs_same(*(const char *const *)field_of(options, option), text);
    rs_train_options other = *options;
    rs_error ignored;
    if (rs_option_store(&other, option, text, NULL, &ignored) != RS_OK) /* numbers need no arena */
        return false;
    size_t size = !option->value            ? sizeof(bool)
                  : rs_option_words(option) ? sizeof(int)
                                            : sizeof(int64_t);
    return memcmp(field_of(&other, option), field_of(options, option), size) == 0;
}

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

rs_status rs_train_options_parse(rs_train_options *out, char **argv, rs_arena *arena,
                                 rs_error *err) {
    rs_usage usage;
    rs_arguments arguments;
    int argc = 0;
    while (argv[argc])
        argc++;
    rs_train_usage(&usage);
    *out = (rs_train_options){0};
    RS_TRY(rs_option_store_defaults(out, rs_train_option_table, arena, err));
    RS_TRY(rs_option_scan(&arguments, &usage.options, usage.name, argc, argv, arena, err));
    RS_EACH (argument, arguments) {
        if (!argument->option)
            return rs_fail(err, RS_EUSAGE, "unknown option '%s'; see reshard-train --help",
                           argument->text);
        if (field_of(out, argument->option) == &out->data && out->data &&
            !rs_same(out->data, argument->text))
            return rs_fail(
                err, RS_EUSAGE,
                "--data is given twice, but a run reads one file; join %s and %s with cat",
                out->data, argument->text);
        RS_TRY(
            rs_train_option_set(out, argument->option, argument->text, RS_FROM_FLAG, arena, err));
    }
    return out->args ? rs_train_options_read_arguments(out, arena, err) : RS_OK;
}

/* ---- In checkpoints. ---- */

static rs_label chosen_word(const rs_option *option, int index) {
    const char *at = rs_option_words(option);
    for (; index > 0; index--)
        at += strcspn(at, "|") + 1;
    rs_label word;
    snprintf(word.text, sizeof word.text, "%.*s", (int)strcspn(at, "|"), at);
    return word;
}

/* --sync-save is kept in the run's list of saves, so that it changes no byte of a checkpoint. */
void rs_train_options_to_json(rs_json_writer *json, const rs_train_options *options) {
    RS_EACH_TRAIN_OPTION (option) {
        const void *field = field_of(options, option);
        if (!(option->flags & RS_OPTION_SAVED) ||
            options->are_unknown[option - rs_train_option_table] || field == &options->sync_save)
            continue;
        if (option->parse == rs_parse_text)
            rs_json_put_string(json, option->name, *(const char *const *)field);
        else if (option->parse == rs_parse_word)
            rs_json_put_string(json, option->name, chosen_word(option, *(const int *)field).text);
        else if (option->parse == rs_parse_switch)
            rs_json_put_bool(json, option->name, *(const bool *)field);
        else if (option->parse == rs_parse_int64)
            rs_json_put_integer(json, option->name, *(const int64_t *)field);
        else
            rs_json_put_real(json, option->name, *(const double *)field);
    }
}

/* The checkpoint's value of an option that is saved, or NULL. */
static const char *saved_text(const json_object *saved, const rs_option *option) {
    return option->flags & RS_OPTION_SAVED
               ? json_object_get_string(rs_json_get(saved, option->name))
               : NULL;
}

rs_status rs_train_options_inherit(rs_train_options *options, const json_object *saved,
                                   rs_arena *arena, rs_error *err) {
    RS_EACH_TRAIN_OPTION (option) {
        const char *text = saved_text(saved, option);
        if (text &&
            rs_train_option_set(options, option, text, RS_FROM_CHECKPOINT, arena, err) != RS_OK)
            return rs_wrap(err, "the checkpoint's --%s", option->name);
    }
    return RS_OK;
}

bool rs_differs_from_saved(const rs_train_options *options, const void *field,
                           const json_object *saved) {
    const rs_option *option = &rs_train_option_table[index_of(options, field)];
    const char *text = saved_text(saved, option);
    return text && !rs_train_option_equals(options, option, text);
}

/* A constant schedule needs no known warm-up: an unfinished one shows in the saved learning rate.
 */
void rs_train_options_find_unknown(rs_text *flags, rs_train_options *options) {
    RS_EACH_TRAIN_OPTION (option) {
        size_t index = (size_t)(option - rs_train_option_table);
        bool is_unused =
            field_of(options, option) == &options->warmup_steps && options->schedule == RS_CONSTANT;
        options->are_unknown[index] = (option->flags & RS_OPTION_NOT_GUESSED) &&
                                      options->origins[index] == RS_FROM_DEFAULT && !is_unused;
        if (options->are_unknown[index])
            rs_text_printf(flags, " --%s %s", option->name, option->value);
    }
}

bool rs_is_unknown_option(const rs_train_options *options, const void *field) {
    return options->are_unknown[index_of(options, field)];
}

rs_status rs_train_options_note_changes(rs_train_options *options, const json_object *saved,
                                        rs_arena *arena, rs_error *err) {
    RS_EACH_TRAIN_OPTION (option) {
        const char *text = saved_text(saved, option);
        if (!text || rs_train_option_equals(options, option, text))
            continue;
        if (options->origins[option - rs_train_option_table] > RS_FROM_CHECKPOINT)
            RS_TRY(rs_add_notice(options, arena, err, "--%s overrides the checkpoint's %s",
                                 option->name, text));
        else
            RS_TRY(rs_add_notice(
                options, arena, err,
                "other options change the checkpoint's --%s %s; give that flag to keep it",
                option->name, text));
    }
    return RS_OK;
}
