/* What the tools have in common: finding which saved a checkpoint, and the state of a schedule. */
#include "container/tools.h"

rs_status rs_tool_find(const rs_tool **out, const rs_metadata *metadata, rs_arena *scratch,
                       rs_error *err) {
    json_object *state;
    RS_TRY(rs_trainer_state(&state, metadata, scratch, err));
    *out = rs_lightning_has_state(metadata) ? &rs_tool_lightning : state ? &rs_tool_trainer : NULL;
    return RS_OK;
}

/* A JSON string is a Python literal too. */
void rs_tool_say_resume(const rs_tool *tool, rs_plan *target) {
    rs_json_writer literal = {.text = &target->report.resume_with};
    rs_text_printf(literal.text, "%s", tool->resume);
    rs_json_put_string(&literal, NULL, target->metadata.path);
    rs_text_printf(literal.text, ")");
}

bool rs_schedule_entry_is_position(const char *key, const rs_py *value, int64_t step) {
    /* These are a scheduler's arguments, or follow from its count. */
    static const char *const derived[] = {
        "base_lrs", "_step_count", "_last_lr",     "_is_initial", "_get_lr_called_within_step",
        "verbose",  "gamma",       "step_size",    "milestones",  "T_max",
        "eta_min",  "total_iters", "start_factor", "end_factor",  "factor",
        "power"};
    int64_t count;
    if (rs_same(key, "last_epoch"))
        return rs_py_integer(&count, value) && count == step;
    if (rs_same(key, "last_batch_iteration")) /* DeepSpeed's, which starts at -1 */
        return rs_py_integer(&count, value) && step >= 0 && count == step - 1;
    if (rs_same(key, "lr_lambdas")) {
        for (size_t i = 0; i < rs_py_length(value); i++)
            if (rs_py_length(rs_py_at(value, i)) > 0)
                return false;
        return true;
    }
    for (size_t i = 0; i < RS_COUNT(derived); i++)
        if (rs_same(key, derived[i]))
            return true;
    return false;
}

bool rs_schedule_is_position(const rs_py *state, int64_t step) {
    for (size_t i = 0; i < rs_py_length(state); i++)
        if (!rs_schedule_entry_is_position(rs_py_string(rs_py_key_at(state, i)), rs_py_at(state, i),
                                           step))
            return false;
    return rs_py_length(state) > 0;
}

/* Leaves the list out unless every group has the setting, so that the job's own stays. */
static rs_status put_rates(rs_text *pickle, const char *key, const rs_torch_plan *plan,
                           const char *setting, rs_error *err) {
    RS_EACH (group, plan->groups)
        if (!rs_json_get(group->settings, setting))
            return RS_OK;
    if (plan->groups.count == 0)
        return RS_OK;
    rs_pickle_string(pickle, key);
    rs_pickle_begin_list(pickle);
    RS_EACH (group, plan->groups)
        RS_TRY(rs_pickle_json(pickle, rs_json_get(group->settings, setting), err));
    rs_pickle_end_list(pickle);
    return RS_OK;
}

/* A scheduler loads only the keys that are there, but LambdaLR needs "lr_lambdas". */
rs_status rs_schedule_put(rs_text *pickle, const rs_plan *target, const rs_torch_plan *plan,
                          bool for_engine, rs_error *err) {
    int64_t step = target->metadata.run.step > 0 ? target->metadata.run.step : 0;
    rs_pickle_begin_dict(pickle);
    RS_TRY(put_rates(pickle, "base_lrs", plan, "initial_lr", err));
    rs_pickle_key_integer(pickle, "last_epoch", step);
    rs_pickle_key_integer(pickle, "_step_count", step < INT64_MAX ? step + 1 : step);
    RS_TRY(put_rates(pickle, "_last_lr", plan, "lr", err));
    rs_pickle_string(pickle, "lr_lambdas");
    rs_pickle_begin_list(pickle);
    for (size_t i = 0; i < plan->groups.count; i++)
        rs_pickle_none(pickle);
    rs_pickle_end_list(pickle);
    if (for_engine)
        rs_pickle_key_integer(pickle, "last_batch_iteration", step - 1);
    rs_pickle_end_dict(pickle);
    return RS_OK;
}
