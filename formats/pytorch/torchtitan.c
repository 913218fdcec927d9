/* torchtitan. It keeps its loop's state in the tree itself, and asks for every key that it would
 * save, but for the parts that exclude_from_loading names. */
#include "tree.h"

#include "checkpoint/losses.h"

#include <stdio.h>

#define SCHEDULER "lr_scheduler."

const rs_tool rs_tool_torchtitan = {.name = RS_TORCHTITAN};

static rs_status put_rates(bool *is_known, rs_text *value, const rs_torch_plan *plan,
                           const char *setting, rs_error *err) {
    *is_known = plan->groups.count > 0;
    rs_pickle_begin_list(value);
    RS_EACH (group, plan->groups) {
        *is_known &= rs_json_get(group->settings, setting) != NULL;
        RS_TRY(rs_pickle_json(value, rs_json_get(group->settings, setting), err));
    }
    rs_pickle_end_list(value);
    return RS_OK;
}

/* The count of tokens is only logged, so it starts again where the source has none. */
rs_status rs_torchtitan_make_entry(bool *is_made, rs_text *value, const char *key, rs_plan *target,
                                   const rs_torch_plan *plan, rs_error *err) {
    int64_t step = target->metadata.run.step;
    *is_made = step >= 0 && step < INT64_MAX;
    if (!*is_made)
        return RS_OK;
    if (rs_same(key, SCHEDULER "base_lrs") || rs_same(key, SCHEDULER "_last_lr"))
        return put_rates(is_made, value, plan, rs_ends_with(key, "lrs") ? "initial_lr" : "lr", err);
    if (rs_same(key, SCHEDULER "last_epoch") || rs_same(key, "train_state.step")) {
        rs_pickle_integer(value, step);
    } else if (rs_same(key, SCHEDULER "_step_count")) {
        rs_pickle_integer(value, step + 1);
    } else if (rs_matches_any(SCHEDULER "_is_initial " SCHEDULER "verbose " SCHEDULER
                                        "_get_lr_called*",
                              key, 0)) {
        rs_pickle_bool(value, false);
    } else if (rs_same(key, "train_state.ntokens_seen")) {
        rs_pickle_integer(value, 0);
        return rs_note(&target->report.notes, err, "torchtitan's count of tokens starts at 0");
    } else {
        *is_made = false;
    }
    return RS_OK;
}

rs_status rs_torchtitan_report(rs_plan *target, const json_object *job, const rs_map *written,
                               rs_error *err) {
    static const char *const parts[] = {"optimizer", "lr_scheduler", "dataloader", "train_state",
                                        "ema"};
    rs_json_writer literal = {.text = &target->report.resume_with};
    const char *path = target->metadata.path;
    const char *parent;
    const char *joint = ", exclude_from_loading=[";
    rs_label folder;
    int64_t step = target->metadata.run.step > 0 ? target->metadata.run.step : 0;
    snprintf(folder.text, sizeof folder.text, "step-%" PRId64, step);
    if (target->drops_training) {
        rs_text_printf(literal.text, "initial_load_path=");
        rs_json_put_string(&literal, NULL, path);
        rs_text_printf(literal.text, "  # in torchtitan's checkpoint settings");
        return RS_OK;
    }
    RS_TRY(rs_path_parent(&parent, path, target->scratch, err));
    rs_text_printf(literal.text, "folder=");
    rs_json_put_string(&literal, NULL, parent);
    rs_text_printf(literal.text, ", load_step=%" PRId64, step);
    for (size_t i = 0; i < RS_COUNT(parts); i++) {
        bool is_absent = false;
        RS_JSON_EACH (entry, rs_json_get(job, "others"))
            is_absent |= rs_starts_with(entry.key, parts[i]) && !rs_json_get(entry.value, "root") &&
                         entry.key[strlen(parts[i])] == '.' &&
                         rs_map_get(written, entry.key) == RS_NONE;
        if (i == 0)
            is_absent = !rs_model_is_trained(&target->metadata.model) &&
                        !rs_metadata_state(target->source, RS_STATE_OPTIMIZER);
        if (!is_absent)
            continue;
        rs_text_printf(literal.text, "%s\"%s\"", joint, parts[i]);
        joint = ", ";
    }
    rs_text_printf(literal.text, "%s  # in torchtitan's checkpoint settings",
                   rs_same(joint, ", ") ? "]" : "");
    if (rs_same(strrchr(path, '/') ? strrchr(path, '/') + 1 : path, folder.text))
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "name this folder %s, as torchtitan finds its saves by that name",
                          folder.text);
}
