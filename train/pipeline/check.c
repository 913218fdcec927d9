/* Simulates the schedules of all stages without a model, independently of their construction. */
#include "pipeline/schedule.h"

typedef struct stage_state {
    const rs_schedule *schedule;
    size_t next; /* the first operation that is not done */
    bool *is_done;
} stage_state;

typedef struct simulation {
    rs_pipeline p;
    bool is_batched;
    stage_state *states;
    rs_action *due; /* (segments, micro-batches): what comes next for each */
    uint64_t completed;
} simulation;

static int virtual_stage_of(const simulation *sim, int stage, const rs_op *op) {
    return op->chunk * sim->p.stages + stage;
}

static rs_action first_from(const simulation *sim, int virtual_stage, rs_action action) {
    while (action < RS_ACTIONS && !rs_virtual_stage_has(sim->p, virtual_stage, action))
        action++;
    return action;
}

static rs_status fail_op(int stage, const rs_op *op, const char *what, rs_error *err) {
    return rs_fail(err, RS_EUNSUPPORTED, "%s of micro-batch %d in chunk %d of stage %d %s",
                   rs_action_names[op->action], op->micro_batch, op->chunk, stage, what);
}

static rs_status complete(simulation *sim, int stage, const rs_op *op, rs_error *err) {
    stage_state *state = &sim->states[stage];
    int virtual_stage = virtual_stage_of(sim, stage, op);
    rs_action *due = &sim->due[virtual_stage * sim->p.micro_batches + op->micro_batch];
    if (op->action != first_from(sim, virtual_stage, *due))
        return fail_op(stage, op, "is out of turn", err);
    *due = op->action + 1;
    state->is_done[op - state->schedule->ops.items] = true;
    while (state->next < state->schedule->ops.count && state->is_done[state->next])
        state->next++;
    sim->completed++;
    return RS_OK;
}

/* The first send to a peer, or receive from it, that a stage is waiting in; or NULL. */
static const rs_op *posted(const simulation *sim, int stage, int peer, bool is_send) {
    const stage_state *state = &sim->states[stage];
    for (size_t i = state->next; i < state->schedule->ops.count; i++) {
        const rs_op *op = &state->schedule->ops.items[i];
        if (!state->is_done[i] && rs_is_transfer(op->action) && rs_is_send(op->action) == is_send &&
            rs_peer_stage(sim->p, stage, op->action) == peer)
            return op;
        if (!op->joins_next || !sim->is_batched)
            break;
    }
    return NULL;
}

static rs_status try_send(simulation *sim, int stage, int peer, rs_error *err) {
    const rs_op *send = posted(sim, stage, peer, true);
    const rs_op *receive = posted(sim, peer, stage, false);
    if (!send || !receive)
        return RS_OK;
    bool is_forward = send->action == RS_SEND_FORWARD;
    if (receive->action != (is_forward ? RS_RECEIVE_FORWARD : RS_RECEIVE_BACKWARD) ||
        receive->micro_batch != send->micro_batch ||
        virtual_stage_of(sim, peer, receive) !=
            virtual_stage_of(sim, stage, send) + (is_forward ? 1 : -1))
        return fail_op(stage, send, "meets another receive", err);
    RS_TRY(complete(sim, stage, send, err));
    return complete(sim, peer, receive, err);
}

static bool is_finished(const stage_state *state) {
    return state->next == state->schedule->ops.count;
}

static const rs_op *next_op(const stage_state *state) {
    return &state->schedule->ops.items[state->next];
}

static rs_status advance(simulation *sim, int stage, rs_error *err) {
    if (is_finished(&sim->states[stage]))
        return RS_OK;
    const rs_op *op = next_op(&sim->states[stage]);
    if (!rs_is_transfer(op->action))
        return complete(sim, stage, op, err);
    RS_TRY(try_send(sim, stage, rs_peer_stage(sim->p, stage, RS_SEND_FORWARD), err));
    return try_send(sim, stage, rs_peer_stage(sim->p, stage, RS_SEND_BACKWARD), err);
}

static rs_status check_finished(const simulation *sim, rs_error *err) {
    rs_pipeline p = sim->p;
    for (int stage = 0; stage < p.stages; stage++)
        if (!is_finished(&sim->states[stage]))
            return fail_op(stage, next_op(&sim->states[stage]), "would wait for ever", err);
    for (int i = 0; i < p.stages * p.chunks * p.micro_batches; i++) {
        int virtual_stage = i / p.micro_batches;
        rs_op due = {.action = first_from(sim, virtual_stage, sim->due[i]),
                     .chunk = virtual_stage / p.stages,
                     .micro_batch = i % p.micro_batches};
        if (due.action != RS_ACTIONS)
            return fail_op(virtual_stage % p.stages, &due, "is missing", err);
    }
    return RS_OK;
}

rs_status rs_schedule_check(const rs_schedule *stages, rs_pipeline p, bool is_batched,
                            rs_arena *scratch, rs_error *err) {
    simulation sim = {.p = p, .is_batched = is_batched};
    RS_NEW(sim.states, p.stages, scratch, err);
    RS_NEW(sim.due, (size_t)p.stages * p.chunks * p.micro_batches, scratch, err);
    for (int stage = 0; stage < p.stages; stage++) {
        sim.states[stage].schedule = &stages[stage];
        RS_NEW(sim.states[stage].is_done, stages[stage].ops.count, scratch, err);
    }
    for (uint64_t before = 1; sim.completed != before;) {
        before = sim.completed;
        for (int stage = 0; stage < p.stages; stage++)
            RS_TRY(advance(&sim, stage, err));
    }
    return check_finished(&sim, err);
}
