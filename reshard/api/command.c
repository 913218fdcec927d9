/* Running a command in its own arena, and the report that it returns. */
#include "command.h"

#include <stdio.h>
#include <stdlib.h>

const char *rs_version(void) {
    return RESHARD_VERSION;
}

void rs_report_free(rs_report *report) {
    if (report)
        rs_arena_free(&report->arena);
    free(report);
}

bool rs_report_is_clean(const rs_report *report) {
    return report->is_clean;
}

const char *rs_report_text(const rs_report *report) {
    return rs_text_string(&report->text);
}

const char *rs_report_json(const rs_report *report) {
    return rs_text_string(&report->json);
}

static rs_status run_body(rs_command *command, rs_status (*body)(rs_command *)) {
    rs_report *report = command->report;
    const rs_io *io = command->options->io ? command->options->io : &rs_posix_io;
    RS_TRY(rs_disk_new(&command->disk, io, command->arena, command->err));
    rs_json_begin_object(&command->json, NULL);
    RS_TRY(body(command));
    rs_json_end_object(&command->json);
    rs_text_printf(&report->json, "\n");
    RS_TRY(rs_text_check(&report->text, command->err));
    return rs_text_check(&report->json, command->err);
}

rs_status rs_command_run(rs_report **out, rs_status (*body)(rs_command *), const char *first,
                         const char *second, const rs_options *options, rs_error *err) {
    static const rs_options defaults;
    *out = NULL;
    rs_report *report = calloc(1, sizeof *report);
    if (!report)
        return rs_out_of_memory(err);
    report->text.arena = &report->arena;
    report->json.arena = &report->arena;
    report->is_clean = true;
    rs_arena arena = {0};
    rs_notes notes = {.arena = &arena};
    rs_command command = {
        .paths = {first, second},
        .options = options ? options : &defaults,
        .arena = &arena,
        .report = report,
        .notes = &notes,
        .memory_at_start = rs_memory_used(),
        .json = {.text = &report->json, .indented_depth = 2},
        .err = err,
    };
    rs_status status = run_body(&command, body);
    rs_arena_free(&arena);
    if (status == RS_OK)
        *out = report;
    else
        rs_report_free(report);
    return status;
}

rs_open_options rs_command_open_options(const rs_command *command) {
    rs_open_options options = command->options->open;
    options.wants_weights_only = command->options->request.is_weights_only;
    options.notes = command->notes;
    options.shares_options = command->paths[1] != NULL;
    options.prefers_final_weights = options.wants_weights_only;
    return options;
}

rs_status rs_command_open(rs_metadata **out, rs_command *command, const char *path) {
    rs_open_options options = rs_command_open_options(command);
    return rs_metadata_open(out, path, &options, command->disk, command->arena, command->err);
}

rs_label rs_metadata_label(const rs_metadata *metadata) {
    const rs_layout *layout = &metadata->layout;
    const char *subformat = metadata->subformat;
    rs_label label;
    snprintf(label.text, sizeof label.text, "%.32s%s%.16s%s, %.130s", metadata->format,
             subformat ? " (" : "", subformat ? subformat : "", subformat ? ")" : "",
             rs_topology_label_as(&layout->topology, layout->scheme).text);
    return label;
}

rs_status rs_note_unchecked(rs_command *command, const rs_metadata *metadata) {
    if (command->options->open.trusts_replicas)
        RS_TRY(rs_note(command->notes, command->err,
                       "of each replica the first copy is taken, unchecked"));
    bool has_checksums = metadata->has_checksums;
    RS_EACH (file, metadata->files)
        has_checksums |= (*file)->checksums != NULL;
    if (has_checksums)
        return RS_OK;
    return rs_note(command->notes, command->err,
                   "it has no checksums, so only its structure, replicas and values are checked");
}
