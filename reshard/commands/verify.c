#include "command.h"

#include "engine/fingerprint.h"

#include <stdio.h>

static rs_status examine(rs_catalog **catalog, uint64_t *fingerprint, rs_command *command) {
    RS_TRY(rs_command_open(catalog, command, command->paths[0]));
    RS_TRY(rs_note_unchecked(*catalog, command->err));
    return rs_fingerprint(fingerprint, *catalog, &command->options->resources, command->err);
}

static rs_status verify(rs_command *command) {
    rs_json_writer *json = &command->json;
    rs_catalog *catalog = NULL;
    uint64_t fingerprint = 0;
    rs_status status = examine(&catalog, &fingerprint, command);
    if (status != RS_OK && status != RS_ECORRUPT)
        return status;
    bool is_intact = status == RS_OK;
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, fingerprint);
    command->report->is_clean = is_intact;
    rs_json_put_string(json, "path", is_intact ? catalog->path : command->paths[0]);
    rs_json_put_bool(json, "ok", is_intact);
    rs_json_put_string(json, "fingerprint", is_intact ? digits : NULL);
    rs_json_begin_array(json, "faults");
    if (is_intact) {
        rs_say(command, "%s is intact: %s", catalog->path, rs_catalog_label(catalog).text);
        rs_say(command, "  fingerprint %s", digits);
    } else {
        rs_json_put_string(json, NULL, command->err->message);
        rs_say(command, "%s is damaged:", command->paths[0]);
        rs_say(command, "  %s", command->err->message);
    }
    rs_json_end_array(json);
    rs_say_notes(command, is_intact ? catalog : NULL, NULL);
    return RS_OK;
}

rs_status rs_verify(rs_report **out, const char *checkpoint, const rs_options *options,
                    rs_error *err) {
    return rs_command_run(out, verify, checkpoint, NULL, options, err);
}
