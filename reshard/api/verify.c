/* The verify command: read everything, and list the faults. */
#include "command.h"

#include "checkpoint/losses.h"
#include "engine/fingerprint.h"

#include <stdio.h>

typedef struct verify_result {
    rs_metadata *metadata;
    rs_faults damage;   /* to the files */
    rs_faults findings; /* among values that were stored faithfully */
    uint64_t fingerprint;
} verify_result;

static rs_status check_data(verify_result *v, rs_command *command) {
    rs_error *err = command->err;
    rs_open_options options = command->options->open;
    options.faults = &v->damage;
    options.may_skip_optimizer = true;
    options.notes = command->notes;
    rs_status status = rs_metadata_open(&v->metadata, command->paths[0], &options, command->disk,
                                        command->arena, err);
    if (status == RS_OK) {
        RS_TRY(rs_note_unchecked(command, v->metadata));
        return rs_fingerprint(&v->fingerprint, &v->findings, v->metadata, &v->metadata->model,
                              rs_open_policy(&options), &command->options->resources, err);
    }
    RS_TRY(rs_tolerate(&v->damage, status, err));
    if (!v->metadata)
        return RS_OK;
    command->notes->remarks.count = 0;
    RS_TRY(rs_note(command->notes, err,
                   "its structure is broken, so replicas and values were not checked"));
    rs_pass pass = {.source = v->metadata, .policy.faults = &v->damage, .checks_everything = true};
    return rs_pass_finish_checks(&pass, err);
}

static void report_faults(rs_command *command, const rs_faults *faults) {
    RS_EACH (fault, faults->listed) {
        rs_json_put_string(&command->json, NULL, *fault);
        rs_say_wrapped(command, "  - ", "%s", *fault);
    }
    if (faults->unlisted > 0)
        rs_say(command, "  and %zu more", faults->unlisted);
}

static void report(rs_command *command, verify_result *v) {
    rs_json_writer *json = &command->json;
    const char *path = v->metadata ? v->metadata->path : command->paths[0];
    bool is_whole = v->damage.listed.count == 0;
    bool is_intact = is_whole && v->findings.listed.count == 0;
    const rs_extra_state *unread =
        v->metadata ? rs_metadata_state(v->metadata, RS_STATE_OPTIMIZER) : NULL;
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, v->fingerprint);
    command->report->is_clean = is_intact;
    rs_json_put_string(json, "path", path);
    rs_json_put_bool(json, "ok", is_intact);
    rs_json_put_string(json, "fingerprint", is_whole ? digits : NULL);
    rs_json_put_string(json, "unchecked", unread ? unread->what : NULL);
    if (is_intact && unread)
        rs_say_wrapped(command, "", "The weights of %s are intact: %s", path,
                       rs_metadata_label(v->metadata).text);
    else if (is_intact)
        rs_say_wrapped(command, "", "%s is intact: %s", path, rs_metadata_label(v->metadata).text);
    else
        rs_say(command, "%s is damaged:", path);
    RS_SORT(v->damage.listed, rs_compare_names); /* threads find them in any order */
    rs_json_begin_array(json, "faults");
    report_faults(command, &v->damage);
    if (is_whole) /* damaged bytes make bad values */
        report_faults(command, &v->findings);
    rs_json_end_array(json);
    if (is_whole)
        rs_say(command, "  fingerprint %s%s", digits, unread ? ", without the optimizer" : "");
    if (unread)
        rs_say_wrapped(command, "Not checked: ", "%s", unread->what);
    rs_say_notes(command, NULL);
}

static rs_status verify(rs_command *command) {
    verify_result v = {
        .damage = {.lock = PTHREAD_MUTEX_INITIALIZER},
        .findings = {.lock = PTHREAD_MUTEX_INITIALIZER},
    };
    rs_status status = rs_tolerate(&v.damage, check_data(&v, command), command->err);
    if (status == RS_OK)
        report(command, &v);
    rs_arena_free(&v.damage.arena);
    rs_arena_free(&v.findings.arena);
    return status;
}

rs_status rs_verify(rs_report **out, const char *checkpoint, const rs_options *options,
                    rs_error *err) {
    return rs_command_run(out, verify, checkpoint, NULL, options, err);
}
