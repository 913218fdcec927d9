/* All three schedules are one construction. Each pass gets a round, and passes follow each other
 * along the pipeline a round apart. A message travels just before the round that uses it, so both
 * of its ends agree on the order of their exchanges. Nothing waits for a round itself. */
#include "pipeline/schedule.h"

#include <limits.h>

#define MAX_PASSES (1 << 20) /* of all stages, in each direction */
#define IN_USE INT_MAX

const char *const rs_action_names[RS_ACTIONS] = {"recv_forward",  "forward_step",  "send_forward",
                                                 "recv_backward", "backward_step", "send_backward"};

/* Neighbours take opposite orders, so that transfers can also go one after the other. */
static const rs_action by_parity[2][RS_MAX_JOINED] = {
    {RS_SEND_FORWARD, RS_RECEIVE_FORWARD, RS_SEND_BACKWARD, RS_RECEIVE_BACKWARD},
    {RS_RECEIVE_FORWARD, RS_SEND_FORWARD, RS_RECEIVE_BACKWARD, RS_SEND_BACKWARD},
};

static bool has_all_forwards_first(rs_pipeline p) {
    return p.chunks > 1 && p.micro_batches < 2 * p.stages;
}

const char *rs_schedule_name(rs_pipeline p) {
    if (p.chunks == 1)
        return "1F1B";
    return has_all_forwards_first(p) ? "interleaved FthenB" : "interleaved 1F1B";
}

/* Micro-batches go through the chunks in groups of P. The remainder joins the first group. */
static int first_group(rs_pipeline p) {
    return p.stages + p.micro_batches % p.stages;
}

/* The rounds between two of a stage's passes in the same direction. */
static int rounds_apart(rs_pipeline p) {
    return p.chunks == 1 ? 2 : 1;
}

static int first_round(rs_pipeline p, int stage, rs_action pass) {
    if (pass == RS_FORWARD)
        return stage;
    int lead = (p.chunks - 1) * first_group(p); /* of the last stage's forwards, in rounds */
    if (p.chunks == 1)
        lead = 1;
    else if (has_all_forwards_first(p))
        lead = p.micro_batches * p.chunks - 1;
    return 2 * (p.stages - 1) + lead - stage;
}

static bool find_pass(rs_op *out, rs_pipeline p, int stage, rs_action pass, int round) {
    int since = round - first_round(p, stage, pass);
    int index = since / rounds_apart(p);
    if (since < 0 || since % rounds_apart(p) != 0 || index >= p.micro_batches * p.chunks)
        return false;
    int size = first_group(p);
    int first = 0;
    if (index >= size * p.chunks) {
        index -= size * p.chunks;
        first = size + index / (p.stages * p.chunks) * p.stages;
        index %= p.stages * p.chunks;
        size = p.stages;
    }
    int chunk = pass == RS_FORWARD ? index / size : p.chunks - 1 - index / size;
    *out = (rs_op){.action = pass, .chunk = chunk, .micro_batch = first + index % size};
    return true;
}

/* A transfer serves the receiver's pass of the round. */
static bool find_transfer(rs_op *out, rs_pipeline p, int stage, rs_action action, int round) {
    bool is_forward = action < RS_RECEIVE_BACKWARD;
    int receiver = rs_is_send(action) ? rs_peer_stage(p, stage, action) : stage;
    if (!find_pass(out, p, receiver, is_forward ? RS_FORWARD : RS_BACKWARD, round))
        return false;
    int virtual_stage = out->chunk * p.stages + receiver;
    if (!rs_virtual_stage_has(p, virtual_stage,
                              is_forward ? RS_RECEIVE_FORWARD : RS_RECEIVE_BACKWARD))
        return false;
    if (rs_is_send(action))
        virtual_stage += is_forward ? -1 : 1;
    out->action = action;
    out->chunk = virtual_stage / p.stages;
    return true;
}

static rs_status add_round(rs_schedule *schedule, rs_pipeline p, int stage, int round,
                           rs_arena *arena, rs_error *err) {
    size_t before = schedule->ops.count;
    rs_op op;
    for (int i = 0; i < RS_MAX_JOINED; i++) {
        if (!find_transfer(&op, p, stage, by_parity[stage % 2][i], round))
            continue;
        if (schedule->ops.count > before)
            schedule->ops.items[schedule->ops.count - 1].joins_next = true;
        RS_PUSH(schedule->ops, op, arena, err);
    }
    if (find_pass(&op, p, stage, RS_FORWARD, round))
        RS_PUSH(schedule->ops, op, arena, err);
    if (find_pass(&op, p, stage, RS_BACKWARD, round))
        RS_PUSH(schedule->ops, op, arena, err);
    return RS_OK;
}

/* ---- Buffers. ---- */

/* For each buffer, the last operation that used it, or IN_USE. */
typedef RS_ARRAY(int) pool;

/* Takes a buffer that nothing has used from operation `since` on. */
static rs_status take(int *buffer, pool *from, int since, rs_arena *arena, rs_error *err) {
    for (*buffer = 0; (size_t)*buffer < from->count; (*buffer)++) {
        if (from->items[*buffer] < since) {
            from->items[*buffer] = IN_USE;
            return RS_OK;
        }
    }
    RS_PUSH(*from, IN_USE, arena, err);
    return RS_OK;
}

static rs_status assign_buffers(rs_schedule *schedule, rs_pipeline p, int stage, rs_arena *scratch,
                                rs_error *err) {
    rs_op *held; /* (chunks, micro-batches) */
    pool *activations;
    pool gradients = {0};
    RS_NEW(held, (size_t)p.chunks * p.micro_batches, scratch, err);
    RS_NEW(activations, p.chunks, scratch, err);
    int exchange = 0; /* the first of the operations that run together */
    RS_EACH (op, schedule->ops) {
        int index = (int)(op - schedule->ops.items);
        int virtual_stage = op->chunk * p.stages + stage;
        bool is_first = !rs_virtual_stage_has(p, virtual_stage, RS_RECEIVE_FORWARD);
        bool is_last = !rs_virtual_stage_has(p, virtual_stage, RS_RECEIVE_BACKWARD);
        rs_op *h = &held[op->chunk * p.micro_batches + op->micro_batch];
        if (op->action == (is_first ? RS_FORWARD : RS_RECEIVE_FORWARD))
            RS_TRY(take(&h->activations, &activations[op->chunk], exchange, scratch, err));
        if (op->action == (is_last ? RS_BACKWARD : RS_RECEIVE_BACKWARD))
            RS_TRY(take(&h->gradient, &gradients, exchange, scratch, err));
        op->activations = h->activations;
        op->gradient = h->gradient;
        if (op->action == RS_BACKWARD && activations[op->chunk].items)
            activations[op->chunk].items[op->activations] = index;
        if (op->action == (is_first ? RS_BACKWARD : RS_SEND_BACKWARD) && gradients.items)
            gradients.items[op->gradient] = index;
        if (!op->joins_next)
            exchange = index + 1;
    }
    for (int chunk = 0; chunk < p.chunks; chunk++)
        schedule->activations[chunk] = (int)activations[chunk].count;
    schedule->gradients = (int)gradients.count;
    return RS_OK;
}

rs_status rs_schedule_build(rs_schedule *out, rs_pipeline p, int stage, rs_arena *arena,
                            rs_error *err) {
    if (p.chunks > 1 && p.micro_batches < p.stages)
        return rs_fail(err, RS_EUSAGE,
                       "with --vpp, pp %d needs at least %d micro-batches in a step, but a rank "
                       "has %d; lower --micro-batch or raise the batch",
                       p.stages, p.stages, p.micro_batches);
    if ((int64_t)p.stages * p.chunks * p.micro_batches > MAX_PASSES)
        return rs_fail(err, RS_EUSAGE,
                       "%d micro-batches in a step are too many; raise --micro-batch",
                       p.micro_batches);
    *out = (rs_schedule){0};
    RS_NEW(out->activations, p.chunks, arena, err);
    int end = first_round(p, 0, RS_BACKWARD) + rounds_apart(p) * p.micro_batches * p.chunks;
    for (int round = 0; round < end; round++)
        RS_TRY(add_round(out, p, stage, round, arena, err));
    RS_TRY_IN_SCRATCH(scratch, assign_buffers(out, p, stage, &scratch, err));
    return RS_OK;
}
