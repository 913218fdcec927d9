#include "pipeline/runner.h"

#include "log/profile.h"

#include <stdio.h>

static int own_stage(const rs_runner *r) {
    return r->network->state->grid->cell.pp;
}

static bool chunk_has(const rs_runner *r, int chunk, rs_action action) {
    return rs_virtual_stage_has(r->pipeline, chunk * r->pipeline.stages + own_stage(r), action);
}

rs_pipeline rs_runner_pipeline(const rs_runner *r, uint64_t samples) {
    const rs_topology *topology = r->network->topology;
    return (rs_pipeline){.stages = topology->pp,
                         .chunks = topology->vpp,
                         .micro_batches = (int)rs_pass_count(r->split, samples)};
}

/* ---- Schedules, and their memory. ---- */

static rs_status check_all_stages(const rs_runner *r, rs_pipeline p, rs_arena *scratch,
                                  rs_error *err) {
    rs_schedule *stages;
    RS_NEW(stages, p.stages, scratch, err);
    for (int stage = 0; stage < p.stages; stage++)
        RS_TRY(rs_schedule_build(&stages[stage], p, stage, scratch, err));
    if (rs_schedule_check(stages, p, r->options->batch_p2p, scratch, err) != RS_OK)
        return rs_wrap(err, "the %s schedule of %d micro-batches cannot run", rs_schedule_name(p),
                       p.micro_batches);
    return RS_OK;
}

static rs_status use_schedule(rs_runner *r, rs_pipeline p, rs_error *err) {
    if (p.micro_batches == r->pipeline.micro_batches)
        return RS_OK;
    rs_arena_free(&r->schedule_arena);
    r->pipeline = p;
    return rs_schedule_build(&r->schedule, p, own_stage(r), &r->schedule_arena, err);
}

static rs_status allocate_message(void **out, const rs_network *network, rs_error *err) {
    uint64_t bytes = rs_message_bytes(network, network->max_sequences * network->sequence_length);
    return rs_state_allocate(out, network->state, RS_FOR_ACTIVATIONS, bytes, err);
}

/* Allocates the buffers that a schedule needs. A batch ramp has many schedules, so each is
 * checked by only one of the stages. */
static rs_status prepare_for(rs_runner *r, rs_pipeline p, rs_error *err) {
    if (p.micro_batches == r->pipeline.micro_batches)
        return RS_OK;
    RS_TRY(use_schedule(r, p, err));
    if (p.micro_batches % p.stages == own_stage(r))
        RS_TRY_IN_SCRATCH(scratch, check_all_stages(r, p, &scratch, err));
    for (int chunk = 0; chunk < p.chunks; chunk++) {
        while (r->activations[chunk].count < (size_t)r->schedule.activations[chunk]) {
            rs_micro_batch pass;
            RS_TRY(rs_micro_batch_init(&pass, r->network, chunk, err));
            if (chunk_has(r, chunk, RS_RECEIVE_FORWARD))
                RS_TRY(allocate_message(&pass.input, r->network, err));
            RS_PUSH(r->activations[chunk], pass, r->network->state->arena, err);
        }
    }
    while (r->gradients.count < (size_t)r->schedule.gradients) {
        void *message;
        RS_TRY(allocate_message(&message, r->network, err));
        RS_PUSH(r->gradients, message, r->network->state->arena, err);
    }
    return RS_OK;
}

static void free_schedule(void *arena) {
    rs_arena_free(arena);
}

rs_status rs_runner_init(rs_runner *r, int64_t steps_taken, rs_error *err) {
    const rs_network *network = r->network;
    const rs_grid *grid = network->state->grid;
    rs_arena *arena = network->state->arena;
    uint64_t rows = network->max_sequences * network->sequence_length;
    r->split = (rs_batch_split){.data_rank = grid->data_rank,
                                .data_ranks = grid->data_ranks,
                                .micro_batch = network->max_sequences};
    RS_NEW(r->activations, network->topology->vpp, arena, err);
    RS_NEW(r->inputs, rows, arena, err);
    RS_NEW(r->targets, rows, arena, err);
    RS_TRY(rs_arena_defer(arena, free_schedule, &r->schedule_arena, err));
    for (int64_t step = steps_taken; step < r->options->stop_at;
         step = rs_next_larger_batch(r->options, step))
        RS_TRY(prepare_for(r, rs_runner_pipeline(r, rs_batch_size(r->options, step)), err));
    return RS_OK;
}

/* ---- The interpreter. ---- */

typedef struct step_run {
    rs_runner *runner;
    const rs_network *network;
    rs_profiler *profile;
    const rs_data *data;
    rs_global_batch batch;
    bool is_evaluation;
    float loss_scale;
    rs_status status; /* of the first read that failed */
    rs_error *err;
} step_run;

static rs_samples samples_of(const step_run *run, const rs_op *op) {
    return rs_pass_samples(run->runner->split, run->batch.samples, op->micro_batch);
}

static rs_micro_batch *pass_of(const step_run *run, const rs_op *op) {
    return &run->runner->activations[op->chunk].items[op->activations];
}

/* After a failure the pass runs on the tokens that were read last. */
static void read_tokens(step_run *run, const rs_op *op) {
    const rs_runner *r = run->runner;
    const rs_micro_batch *pass = pass_of(run, op);
    rs_device *device = run->network->state->device;
    rs_samples samples = samples_of(run, op);
    double begin = rs_profile_clock(run->profile);
    if (run->status == RS_OK)
        run->status = rs_data_read(r->inputs, r->targets, run->data,
                                   run->batch.position + samples.first, samples.count, run->err);
    device->upload(device, pass->inputs, r->inputs, pass->rows * sizeof *pass->inputs);
    device->upload(device, pass->targets, r->targets, pass->rows * sizeof *pass->targets);
    rs_profile_add(run->profile, "read-data", begin);
}

static void prepare_forward(step_run *run, const rs_op *op) {
    rs_micro_batch *pass = pass_of(run, op);
    rs_samples samples = samples_of(run, op);
    pass->rows = samples.count * run->network->sequence_length;
    pass->first_row = samples.first * run->network->sequence_length;
    pass->step = run->batch.step;
    pass->loss_scale = run->loss_scale;
    pass->is_evaluation = run->is_evaluation;
    if (!chunk_has(run->runner, op->chunk, RS_RECEIVE_FORWARD) ||
        !chunk_has(run->runner, op->chunk, RS_SEND_FORWARD))
        read_tokens(run, op);
}

static void compute(step_run *run, const rs_op *op) {
    rs_micro_batch *pass = pass_of(run, op);
    if (op->action == RS_FORWARD)
        prepare_forward(run, op);
    double begin = rs_profile_clock(run->profile);
    if (op->action == RS_FORWARD) {
        rs_network_forward(run->network, pass);
    } else {
        pass->d_stream = run->runner->gradients.items[op->gradient];
        rs_network_backward(run->network, pass);
    }
    rs_profile_add_pass(run->profile, rs_action_names[op->action], begin, op->chunk,
                        op->micro_batch);
}

static rs_transfer transfer_of(const step_run *run, const rs_op *op) {
    const rs_runner *r = run->runner;
    const rs_micro_batch *pass = pass_of(run, op);
    void *message = op->action == RS_RECEIVE_FORWARD ? pass->input
                    : op->action == RS_SEND_FORWARD  ? pass->streams[pass->modules.end - 1]
                                                     : r->gradients.items[op->gradient];
    uint64_t rows = samples_of(run, op).count * run->network->sequence_length;
    return (rs_transfer){.is_send = rs_is_send(op->action),
                         .peer = rs_peer_stage(r->pipeline, own_stage(r), op->action),
                         .buffer =
                             rs_dense(message, RS_U8, 1, rs_message_bytes(run->network, rows))};
}

/* As Paddle's timers name it: send_forward_recv_backward, say. */
static rs_label exchange_name(const rs_op *ops, size_t count) {
    static const rs_action order[] = {RS_SEND_FORWARD, RS_SEND_BACKWARD, RS_RECEIVE_FORWARD,
                                      RS_RECEIVE_BACKWARD};
    rs_label name = {0};
    size_t used = 0;
    for (size_t word = 0; word < RS_COUNT(order); word++)
        for (size_t i = 0; i < count; i++)
            if (ops[i].action == order[word])
                used += snprintf(name.text + used, sizeof name.text - used, "%s%s", used ? "_" : "",
                                 rs_action_names[order[word]]);
    return name;
}

/* Returns how many operations the exchange has. */
static size_t exchange(const step_run *run, const rs_op *ops) {
    rs_group *pp = run->network->state->grid->pp;
    rs_transfer transfers[RS_MAX_JOINED];
    size_t count = 0;
    do
        transfers[count] = transfer_of(run, &ops[count]);
    while (ops[count++].joins_next);
    double begin = rs_profile_clock(run->profile);
    pp->exchange(pp, transfers, count, run->runner->options->batch_p2p);
    if (run->profile)
        rs_profile_add(run->profile, exchange_name(ops, count).text, begin);
    return count;
}

rs_status rs_runner_run(rs_runner *r, rs_global_batch batch, rs_error *err) {
    rs_state *state = r->network->state;
    rs_pipeline p = rs_runner_pipeline(r, batch.samples);
    if (use_schedule(r, p, err) != RS_OK) /* it was built before, so memory has run out */
        rs_abort_job(state->grid->world, "%s", err->message);
    double delayed = r->options->delay_scale ? p.micro_batches : 1;
    double tokens = (double)(batch.samples * r->network->sequence_length);
    step_run run = {.runner = r,
                    .network = r->network,
                    .profile = state->profile,
                    .data = r->data,
                    .batch = batch,
                    .loss_scale = (float)(delayed / tokens),
                    .err = err};
    state->gradient_scale = 1 / delayed;
    rs_sharding_begin_step(state, p.micro_batches);
    double begin = rs_profile_clock(run.profile);
    for (size_t i = 0; i < r->schedule.ops.count;) {
        const rs_op *op = &r->schedule.ops.items[i];
        if (rs_is_transfer(op->action)) {
            i += exchange(&run, op);
        } else {
            compute(&run, op);
            i++;
        }
    }
    rs_profile_add(run.profile, "forward-backward", begin);
    return run.status;
}

/* Every stage takes one micro-batch through all of its chunks before the next, so no two wait for
 * each other, and one set of activations is enough. */
rs_status rs_runner_evaluate(rs_runner *r, const rs_data *data, rs_error *err) {
    step_run run = {
        .runner = r, .network = r->network, .data = data, .is_evaluation = true, .err = err};
    for (; run.batch.position < data->samples; run.batch.position += run.batch.samples) {
        run.batch.samples =
            rs_min(r->split.data_ranks * r->split.micro_batch, data->samples - run.batch.position);
        for (int chunk = 0; chunk < r->pipeline.chunks; chunk++) {
            if (chunk_has(r, chunk, RS_RECEIVE_FORWARD))
                exchange(&run, &(rs_op){.action = RS_RECEIVE_FORWARD, .chunk = chunk});
            compute(&run, &(rs_op){.action = RS_FORWARD, .chunk = chunk});
            if (chunk_has(r, chunk, RS_SEND_FORWARD))
                exchange(&run, &(rs_op){.action = RS_SEND_FORWARD, .chunk = chunk});
        }
    }
    return run.status;
}
