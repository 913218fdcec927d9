/* Plays schedules without a model. It knows nothing of how they were made. */
#include "pipeline/schedule.h"

typedef struct player {
    const rs_schedule *schedule;
    size_t next; /* the first operation that is not done */
    bool *is_done;
} player;

typedef struct game {
    rs_pipeline p;
    bool is_batched;
    player *players;
    rs_action *due; /* (segments, micro-batches): what comes next for each */
    uint64_t moves;
} game;

static int segment_of(const game *g, int stage, const rs_op *op) {
    return op->chunk * g->p.stages + stage;
}

static rs_action first_from(const game *g, int segment, rs_action action) {
    while (action < RS_ACTIONS && !rs_segment_has(g->p, segment, action))
        action++;
    return action;
}

static rs_status fault(int stage, const rs_op *op, const char *what, rs_error *err) {
    return rs_fail(err, RS_EUNSUPPORTED, "%s of micro-batch %d in chunk %d of stage %d %s",
                   rs_action_names[op->action], op->micro_batch, op->chunk, stage, what);
}

static rs_status complete(game *g, int stage, const rs_op *op, rs_error *err) {
    player *who = &g->players[stage];
    int segment = segment_of(g, stage, op);
    rs_action *due = &g->due[segment * g->p.micro_batches + op->micro_batch];
    if (op->action != first_from(g, segment, *due))
        return fault(stage, op, "is out of turn", err);
    *due = op->action + 1;
    who->is_done[op - who->schedule->ops.items] = true;
    while (who->next < who->schedule->ops.count && who->is_done[who->next])
        who->next++;
    g->moves++;
    return RS_OK;
}

/* The first send to a peer, or receive from it, that a stage is waiting in; or NULL. */
static const rs_op *posted(const game *g, int stage, int peer, bool is_send) {
    const player *who = &g->players[stage];
    for (size_t i = who->next; i < who->schedule->ops.count; i++) {
        const rs_op *op = &who->schedule->ops.items[i];
        if (!who->is_done[i] && rs_is_transfer(op->action) && rs_is_send(op->action) == is_send &&
            rs_peer_stage(g->p, stage, op->action) == peer)
            return op;
        if (!op->joins_next || !g->is_batched)
            break;
    }
    return NULL;
}

static rs_status try_send(game *g, int stage, int peer, rs_error *err) {
    const rs_op *send = posted(g, stage, peer, true);
    const rs_op *receive = posted(g, peer, stage, false);
    if (!send || !receive)
        return RS_OK;
    bool is_forward = send->action == RS_SEND_FORWARD;
    if (receive->action != (is_forward ? RS_RECEIVE_FORWARD : RS_RECEIVE_BACKWARD) ||
        receive->micro_batch != send->micro_batch ||
        segment_of(g, peer, receive) != segment_of(g, stage, send) + (is_forward ? 1 : -1))
        return fault(stage, send, "meets another receive", err);
    RS_TRY(complete(g, stage, send, err));
    return complete(g, peer, receive, err);
}

static bool is_finished(const player *who) {
    return who->next == who->schedule->ops.count;
}

static const rs_op *next_op(const player *who) {
    return &who->schedule->ops.items[who->next];
}

static rs_status move(game *g, int stage, rs_error *err) {
    if (is_finished(&g->players[stage]))
        return RS_OK;
    const rs_op *op = next_op(&g->players[stage]);
    if (!rs_is_transfer(op->action))
        return complete(g, stage, op, err);
    RS_TRY(try_send(g, stage, rs_peer_stage(g->p, stage, RS_SEND_FORWARD), err));
    return try_send(g, stage, rs_peer_stage(g->p, stage, RS_SEND_BACKWARD), err);
}

static rs_status check_finished(const game *g, rs_error *err) {
    rs_pipeline p = g->p;
    for (int stage = 0; stage < p.stages; stage++)
        if (!is_finished(&g->players[stage]))
            return fault(stage, next_op(&g->players[stage]), "would wait for ever", err);
    for (int i = 0; i < p.stages * p.chunks * p.micro_batches; i++) {
        int segment = i / p.micro_batches;
        rs_op due = {first_from(g, segment, g->due[i]), segment / p.stages,
                     .micro_batch = i % p.micro_batches};
        if (due.action != RS_ACTIONS)
            return fault(segment % p.stages, &due, "is missing", err);
    }
    return RS_OK;
}

rs_status rs_schedule_check(const rs_schedule *stages, rs_pipeline p, bool is_batched,
                            rs_arena *scratch, rs_error *err) {
    game g = {p, .is_batched = is_batched};
    RS_NEW(g.players, p.stages, scratch, err);
    RS_NEW(g.due, (size_t)p.stages * p.chunks * p.micro_batches, scratch, err);
    for (int stage = 0; stage < p.stages; stage++) {
        g.players[stage].schedule = &stages[stage];
        RS_NEW(g.players[stage].is_done, stages[stage].ops.count, scratch, err);
    }
    for (uint64_t before = 1; g.moves != before;) {
        before = g.moves;
        for (int stage = 0; stage < p.stages; stage++)
            RS_TRY(move(&g, stage, err));
    }
    return check_finished(&g, err);
}
