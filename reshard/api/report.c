/* The lines of a report. */
#include "command.h"

#include <stdarg.h>
#include <stdio.h>

#define COLUMNS 80
#define LONGEST_LINE 8192

void rs_say(rs_command *command, const char *format, ...) {
    char line[LONGEST_LINE];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    rs_text_printable(&command->report->text, line);
    rs_text_printf(&command->report->text, "\n");
}

static void wrap(rs_command *command, const char *lead, const char *text, const char *gap,
                 bool is_code, const char *continuation) {
    int indent = (int)strlen(lead);
    size_t room = COLUMNS - indent - strlen(continuation);
    for (const char *at = text; *at; at += *at == ' ') {
        size_t length = rs_first_line(at, gap, room, is_code);
        rs_say(command, "%*s%.*s%s", at == text || indent > 0 ? indent : 2, at == text ? lead : "",
               (int)length, at, at[length] ? continuation : "");
        room = COLUMNS - (indent > 0 ? indent : 2) - strlen(continuation);
        at += length;
    }
}

void rs_say_wrapped(rs_command *command, const char *lead, const char *format, ...) {
    char text[LONGEST_LINE];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    wrap(command, lead, text, " ", false, "");
}

void rs_say_command(rs_command *command, const char *text) {
    bool are_flags = rs_starts_with(text, "--");
    wrap(command, "  ", text, are_flags ? " --" : " ", true, are_flags ? " \\" : "");
}

void rs_say_actions(rs_command *command, const rs_notes *planned) {
    const rs_notes *notes[] = {command->notes, planned};
    size_t count = 0;
    rs_json_begin_array(&command->json, "actions");
    for (size_t i = 0; i < RS_COUNT(notes); i++) {
        for (size_t n = 0; notes[i] && n < notes[i]->actions.count; n++) {
            if (count++ == 0)
                rs_say(command, "You must:");
            rs_json_put_string(&command->json, NULL, notes[i]->actions.items[n]);
            rs_say_wrapped(command, "  * ", "%s", notes[i]->actions.items[n]);
        }
    }
    rs_json_end_array(&command->json);
}

/* In JSON the notes include the actions, so that a script needs to show only one member. */
void rs_say_notes(rs_command *command, const rs_notes *planned) {
    const rs_notes *notes[] = {command->notes, planned};
    rs_json_begin_array(&command->json, "notes");
    for (size_t i = 0; i < RS_COUNT(notes); i++) {
        if (!notes[i])
            continue;
        RS_EACH (action, notes[i]->actions)
            rs_json_put_string(&command->json, NULL, *action);
        RS_EACH (note, notes[i]->remarks) {
            rs_json_put_string(&command->json, NULL, *note);
            rs_say_wrapped(command, "  note: ", "%s", *note);
        }
    }
    rs_json_end_array(&command->json);
}

void rs_say_extra_states(rs_command *command, const rs_metadata *metadata) {
    rs_json_begin_array(&command->json, "other_state");
    RS_EACH (state, metadata->extra_states) {
        rs_json_begin_object(&command->json, NULL);
        rs_json_put_string(&command->json, "name", state->name);
        rs_json_put_string(&command->json, "what", state->what);
        if (state->is_of_model)
            rs_json_put_bool(&command->json, "of_model", true);
        rs_json_end_object(&command->json);
        rs_say_wrapped(command, "  also holds  ", "%s [%s]", state->what, state->name);
    }
    rs_json_end_array(&command->json);
}
