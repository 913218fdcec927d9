/* Declaring state, deciding what a target keeps, and refusing the losses that were not accepted. */
#include "checkpoint/losses.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Of the phrases in one refusal, so that its advice is never cut off. */
#define MOST_DESCRIBED_BYTES 1300

rs_status rs_metadata_declare(rs_metadata *metadata, rs_extra_state state, rs_error *err,
                              const char *what, ...) {
    va_list args;
    va_start(args, what);
    rs_status status = rs_format_line(&state.what, metadata->arena, err, what, args);
    va_end(args);
    RS_TRY(status);
    RS_PUSH(metadata->extra_states, state, metadata->arena, err);
    return RS_OK;
}

const rs_extra_state *rs_metadata_state(const rs_metadata *metadata, const char *name) {
    RS_EACH (state, metadata->extra_states)
        if (rs_same(state->name, name))
            return state;
    return NULL;
}

bool rs_request_drops(const rs_request *request, const char *name) {
    RS_EACH (list, request->drops)
        if (rs_list_has(*list, ',', name))
            return true;
    return false;
}

static rs_label degrees_of(const rs_metadata *metadata) {
    const rs_topology *t = &metadata->layout.topology;
    rs_label label;
    snprintf(label.text, sizeof label.text, "tp %d, pp %d, ep %d, sharding %d, dp %d", t->tp, t->pp,
             t->ep, t->sharding, t->dp);
    return label;
}

bool rs_plan_has_same_ranks(const rs_plan *target) {
    return rs_same(target->source->format, target->metadata.format) &&
           rs_same_cells(&target->source->layout.topology, &target->metadata.layout.topology) &&
           rs_same(degrees_of(target->source).text, degrees_of(&target->metadata).text);
}

static bool has_its_ranks(const rs_plan *target, const rs_extra_state *state) {
    rs_label own = degrees_of(target->source);
    return !state->is_per_rank ||
           rs_same(state->degrees ? state->degrees : own.text, degrees_of(&target->metadata).text);
}

static bool can_hold(const rs_plan *target, const rs_extra_state *state) {
    if (target->drops_training && !state->is_of_model)
        return false;
    if (rs_format_can(target->format, RS_HOLDS_ANY_STATE))
        return state->is_portable;
    const char *subformat = target->metadata.subformat;
    return (rs_list_has(state->format, ',', target->metadata.format) ||
            (subformat && rs_list_has(state->format, ',', subformat))) &&
           has_its_ranks(target, state);
}

bool rs_plan_keeps(const rs_plan *target, const char *name) {
    bool is_declared = false;
    RS_EACH (state, target->source->extra_states) {
        if (!rs_same(state->name, name))
            continue;
        is_declared = true;
        if (!can_hold(target, state))
            return false;
    }
    return !rs_request_drops(target->request, name) && (is_declared || !target->drops_training);
}

rs_status rs_plan_lose(rs_plan *target, const char *name, rs_error *err, const char *what, ...) {
    rs_loss loss = {.name = name};
    va_list args;
    va_start(args, what);
    rs_status status = rs_format_line(&loss.what, target->metadata.arena, err, what, args);
    va_end(args);
    RS_TRY(status);
    RS_PUSH(target->report.losses, loss, target->metadata.arena, err);
    return RS_OK;
}

rs_status rs_plan_pass_on_state(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_EACH (declared, target->source->extra_states) {
        rs_extra_state state = *declared;
        if (!rs_format_can(target->format, RS_HOLDS_ANY_STATE) ||
            !rs_plan_keeps(target, state.name))
            continue;
        if (state.is_per_rank && !state.degrees)
            RS_TRY(rs_arena_printf(&state.degrees, metadata->arena, err, "%s",
                                   degrees_of(target->source).text));
        RS_PUSH(metadata->extra_states, state, metadata->arena, err);
    }
    return RS_OK;
}

static rs_status lose_declared(rs_plan *target, rs_extra_state state, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    bool is_accepted = target->is_export && !state.is_of_model;
    bool is_for_ranks =
        rs_list_has(state.format, ',', metadata->format) && !has_its_ranks(target, &state);
    RS_TRY(rs_plan_lose(target, state.name, err, "%s%s", state.what,
                        is_for_ranks && !is_accepted ? ", which fits only the old ranks" : ""));
    target->report.losses.items[target->report.losses.count - 1].is_accepted = is_accepted;
    return RS_OK;
}

static bool is_first_of_name(const rs_plan *target, const rs_loss *loss) {
    for (const rs_loss *other = target->report.losses.items; other < loss; other++)
        if (rs_same(other->name, loss->name) && !other->is_accepted)
            return false;
    return true;
}

static rs_status refuse_losses(const rs_plan *target, rs_error *err) {
    const char *joint = "";
    rs_error_set(err, RS_EUNSUPPORTED, "converting %s to %s would lose", target->source->path,
                 target->metadata.format);
    RS_EACH (loss, target->report.losses) {
        if (loss->is_accepted || !is_first_of_name(target, loss))
            continue;
        size_t room = MOST_DESCRIBED_BYTES - rs_min(strlen(err->message), MOST_DESCRIBED_BYTES);
        rs_error_append(err, "%s %.*s [%s]", joint, (int)room, loss->what, loss->name);
        joint = "; and";
    }
    joint = ". To accept that, give --drop ";
    RS_EACH (list, target->request->drops) {
        rs_error_append(err, "%s%s", joint, *list);
        joint = ",";
    }
    RS_EACH (loss, target->report.losses) {
        if (loss->is_accepted || !is_first_of_name(target, loss))
            continue;
        rs_error_append(err, "%s%s", joint, loss->name);
        joint = ",";
    }
    return RS_EUNSUPPORTED;
}

rs_status rs_plan_check_losses(rs_plan *target, rs_error *err) {
    RS_EACH (state, target->source->extra_states)
        if (!rs_plan_keeps(target, state->name))
            RS_TRY(lose_declared(target, *state, err));
    return rs_plan_refuse_losses(target, err);
}

rs_status rs_plan_refuse_losses(rs_plan *target, rs_error *err) {
    bool is_refused = false;
    bool drops_optimizer = rs_request_drops(target->request, RS_STATE_OPTIMIZER);
    RS_EACH (loss, target->report.losses) {
        bool is_of_optimizer = rs_same(loss->name, RS_STATE_STEP_COUNTS) ||
                               rs_same(loss->name, RS_STATE_ALGORITHM) ||
                               rs_same(loss->name, RS_STATE_QUANTISED_MOMENTS);
        loss->is_accepted |=
            rs_request_drops(target->request, loss->name) || (drops_optimizer && is_of_optimizer);
        is_refused |= !loss->is_accepted;
    }
    return is_refused ? refuse_losses(target, err) : RS_OK;
}

rs_status rs_plan_require_settings(const rs_plan *target, unsigned settings, rs_error *err) {
    const rs_run_state *run = &target->metadata.run;
    const struct {
        unsigned setting;
        const char *name;
        double value;
    } known[] = {
        {RS_SETTING_LR, "lr", rs_run_state_current_rate(run)},
        {RS_SETTING_BETAS, "beta1", run->beta1},
        {RS_SETTING_BETAS, "beta2", run->beta2},
        {RS_SETTING_EPSILON, "epsilon", run->epsilon},
        {RS_SETTING_WEIGHT_DECAY, "weight_decay", run->weight_decay},
    };
    char missing[128] = "";
    for (size_t i = 0; i < RS_COUNT(known); i++)
        if (settings & known[i].setting && isnan(known[i].value))
            snprintf(missing + strlen(missing), sizeof missing - strlen(missing), "%s%s=X",
                     missing[0] ? "," : "", known[i].name);
    if (!missing[0])
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "%s does not record all of the optimizer's settings, and a %s checkpoint's "
                   "replace the job's as it loads. Give a checkpoint of the new job as --like, or "
                   "the job's values as --settings %s",
                   target->source->path, target->metadata.format, missing);
}

void rs_extra_states_to_json(rs_json_writer *json, const char *key, const rs_metadata *metadata) {
    if (metadata->extra_states.count == 0)
        return;
    rs_json_begin_array(json, key);
    RS_EACH (state, metadata->extra_states) {
        rs_json_begin_object(json, NULL);
        rs_json_put_string(json, "name", state->name);
        rs_json_put_string(json, "what", state->what);
        rs_json_put_string(json, "format", state->format);
        if (state->degrees)
            rs_json_put_string(json, "degrees", state->degrees);
        if (state->is_of_model)
            rs_json_put_bool(json, "of_model", true);
        rs_json_end_object(json);
    }
    rs_json_end_array(json);
}

rs_status rs_extra_states_from_json(rs_metadata *metadata, const json_object *json, rs_error *err) {
    for (size_t i = 0; i < rs_json_length(json); i++) {
        const json_object *entry = rs_json_at(json, i);
        rs_extra_state state = {
            .name = rs_json_string(rs_json_get(entry, "name")),
            .what = rs_json_string(rs_json_get(entry, "what")),
            .format = rs_json_string(rs_json_get(entry, "format")),
            .degrees = rs_json_string(rs_json_get(entry, "degrees")),
            .is_of_model = rs_json_is_true(rs_json_get(entry, "of_model")),
            .is_portable = true,
        };
        state.is_per_rank = state.degrees != NULL;
        if (!state.name || !state.what)
            return rs_fail(err, RS_ECORRUPT, "%s: its description has state without a name",
                           metadata->path);
        RS_PUSH(metadata->extra_states, state, metadata->arena, err);
    }
    return RS_OK;
}
