#include "settings.h"

#include "base/text.h"
#include "batch.h"
#include "comm/world.h"
#include "parallel/grid.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#define TOKENS_IN_A_PASS 2048
#define TOKENS_IN_AN_EVALUATION_PASS INT64_C(512)
#define MAX_TOKENS_IN_A_PASS (INT64_C(1) << 24)

#define ORIGIN(options, field) rs_origin_of(options, &(options)->field)

static rs_status check_combination(const rs_topology *t, rs_error *err) {
    if (t->dp % t->ep != 0)
        return rs_fail(
            err, RS_EUSAGE,
            "ep %d does not divide dp %d: the experts are divided among data-parallel ranks", t->ep,
            t->dp);
    if (t->pp > 1 && t->sharding > 1 && (t->strategy == RS_STAGE2 || t->strategy == RS_STAGE3))
        return rs_fail(err, RS_EUSAGE,
                       "a pipeline adds up whole gradients over its micro-batches, which %s does "
                       "not keep; give --strategy v1 or v2",
                       rs_strategy_names[t->strategy]);
    return rs_topology_check(t, err);
}

static rs_status check_device(const rs_train_options *o, rs_error *err) {
    if (o->tf32 && o->device != RS_DEVICE_CUDA)
        return rs_fail(err, RS_EUSAGE, "--tf32 needs --device cuda");
    if (o->kernels && o->device != RS_DEVICE_CPU)
        return rs_fail(err, RS_EUSAGE,
                       "--kernels chooses among the CPU's; leave it out with --device cuda");
    return RS_OK;
}

static rs_status check_pass_size(const rs_train_options *o, rs_error *err) {
    if (o->micro_batch * o->seq_len > MAX_TOKENS_IN_A_PASS)
        return rs_fail(err, RS_EUSAGE,
                       "a pass of %" PRId64 " tokens is too large; lower --micro-batch",
                       o->micro_batch * o->seq_len);
    return RS_OK;
}

rs_status rs_resolve_topology(rs_topology *out, const rs_train_options *o, int ranks,
                              rs_error *err) {
    const char *missing = !o->model && !o->resume   ? "--model or --resume"
                          : !o->data                ? "--data"
                          : !o->output              ? "--output"
                          : !o->steps && !o->resume ? "--steps"
                                                    : NULL;
    if (missing)
        return rs_fail(err, RS_EUSAGE, "%s is missing; see reshard-train --help", missing);
    if (o->config || o->rules)
        return rs_fail(err, RS_EUSAGE, "--%s needs --evaluate", o->config ? "config" : "rules");
    if (o->eval_every && !o->eval_data && ORIGIN(o, eval_every) == RS_FROM_FLAG)
        return rs_fail(err, RS_EUSAGE, "--eval-every needs --eval-data");
    RS_TRY(check_device(o, err));

    *out = rs_single_rank;
    out->pp = (int)o->pp;
    out->vpp = (int)o->vpp;
    out->stage_layers = o->stage_layers;
    /* As in the converter, a list of layers gives the degree that is left out. */
    if (ORIGIN(o, pp) == RS_FROM_DEFAULT)
        out->pp = (int)rs_max(o->stage_layers.count / out->vpp, 1);
    if (ORIGIN(o, vpp) == RS_FROM_DEFAULT)
        out->vpp = (int)rs_max(o->stage_layers.count / out->pp, 1);
    out->tp = (int)o->tp;
    out->ep = (int)o->ep;
    out->dp = (int)(ORIGIN(o, dp) == RS_FROM_DEFAULT ? o->ep : o->dp);
    out->sharding = (int)o->sharding;
    out->strategy = (rs_strategy)o->strategy;
    if (o->split_param && out->strategy == RS_V1 && ORIGIN(o, split_param) >= ORIGIN(o, strategy))
        out->strategy = RS_V2;
    out->bucket_bytes = (uint64_t)ceil(o->bucket_mb * RS_MIB);
    out->segment_elements = (uint64_t)o->segment_size;
    /* To PaddleNLP, a strategy without a degree means all the remaining ranks. */
    if (ORIGIN(o, strategy) == RS_FROM_ARGS_FILE && ORIGIN(o, sharding) == RS_FROM_DEFAULT)
        out->sharding = (int)rs_max(ranks / rs_topology_ranks(out), 1);
    if (ORIGIN(o, dp) == RS_FROM_DEFAULT)
        out->dp *= (int)rs_max(ranks / rs_topology_ranks(out), 1);
    if (o->expert_parallel && ORIGIN(o, ep) == RS_FROM_DEFAULT)
        out->ep = out->dp;
    RS_TRY(check_combination(out, err));
    if (rs_topology_ranks(out) > RS_MAX_RANKS || (ranks > 0 && rs_topology_ranks(out) != ranks))
        return rs_fail(err, RS_EUSAGE,
                       "tp %d x pp %d x dp %d x sharding %d takes %" PRId64 " ranks, but %s %d",
                       out->tp, out->pp, out->dp, out->sharding, rs_topology_ranks(out),
                       ranks > 0 ? "the launcher started" : "the limit is",
                       ranks > 0 ? ranks : RS_MAX_RANKS);
    return RS_OK;
}

/* In --args, the ramp unit counts micro-batches on every data rank. */
static rs_status resolve_ramp(rs_train_options *o, int data_ranks, rs_error *err) {
    if (o->ramp_from && !o->ramp_steps)
        return rs_fail(err, RS_EUSAGE, "--ramp-from needs --ramp-steps");
    if (!o->ramp_from && o->ramp_steps && ORIGIN(o, ramp_from) == RS_FROM_DEFAULT)
        return rs_fail(err, RS_EUSAGE, "--ramp-steps needs --ramp-from");
    if (o->ramp_from > o->global_batch)
        return rs_fail(err, RS_EUSAGE,
                       "--ramp-from %" PRId64 " is above the --global-batch of %" PRId64
                       " that it rises to",
                       o->ramp_from, o->global_batch);
    if (ORIGIN(o, ramp_unit) == RS_FROM_ARGS_FILE ||
        (ORIGIN(o, ramp_unit) == RS_FROM_DEFAULT && ORIGIN(o, ramp_from) == RS_FROM_ARGS_FILE))
        o->ramp_unit =
            (int64_t)fmin((double)o->ramp_unit * fmax((double)o->micro_batch, 1) * data_ranks,
                          (double)o->global_batch);
    return RS_OK;
}

/* A pipeline is kept busy by two passes for each stage. */
static int64_t default_micro_batch(const rs_train_options *o, const rs_topology *t) {
    uint64_t samples = TOKENS_IN_A_PASS / o->seq_len;
    uint64_t per_rank = rs_divide_up(rs_batch_size(o, 0), (uint64_t)t->dp * t->sharding);
    if (t->pp > 1)
        samples = rs_min(samples, per_rank / (2 * (uint64_t)t->pp));
    return (int64_t)rs_max(samples, 1);
}

/* PaddleNLP defines the global batch as micro-batch x accumulation x data ranks. So in --args a
 * micro-batch alone decides it, unless the file has the global batch too. */
static rs_status resolve_batch(rs_train_options *o, const rs_topology *t, rs_error *err) {
    int data_ranks = t->dp * t->sharding;
    rs_origin factors = ORIGIN(o, accumulate);
    if (!o->accumulate && ORIGIN(o, micro_batch) == RS_FROM_ARGS_FILE)
        factors = RS_FROM_ARGS_FILE;
    if (factors == RS_FROM_ARGS_FILE && ORIGIN(o, global_batch) == RS_FROM_ARGS_FILE)
        factors = RS_FROM_DEFAULT;
    if (factors != RS_FROM_DEFAULT && factors >= ORIGIN(o, global_batch)) {
        o->micro_batch = o->micro_batch ? o->micro_batch : 1;
        double product = (double)o->micro_batch * fmax((double)o->accumulate, 1) * data_ranks;
        if (product > 0x1p24 ||
            (factors == ORIGIN(o, global_batch) && product != (double)o->global_batch))
            return rs_fail(err, RS_EUSAGE,
                           "--micro-batch x --accumulate x dp x sharding is %.0f, which %s",
                           product, product > 0x1p24 ? "is too large" : "is not --global-batch");
        if (ORIGIN(o, global_batch) == RS_FROM_CHECKPOINT && product != (double)o->global_batch)
            return rs_fail(err, RS_EUSAGE,
                           "the micro-batch x accumulation x dp x sharding is %.0f, but the "
                           "checkpoint's batch is %" PRId64 "; give --global-batch %" PRId64
                           " to keep that, or --global-batch %.0f",
                           product, o->global_batch, o->global_batch, product);
        o->global_batch = (int64_t)product;
        rs_set_origin(o, &o->global_batch, factors);
    }
    RS_TRY(resolve_ramp(o, data_ranks, err));
    if (!o->micro_batch)
        o->micro_batch = default_micro_batch(o, t);
    o->micro_batch = (int64_t)rs_min(o->micro_batch, rs_divide_up(o->global_batch, data_ranks));
    return check_pass_size(o, err);
}

void rs_resolve_threads(rs_train_options *o, int ranks_on_host) {
    if (o->threads)
        return;
    const char *asked = getenv("OMP_NUM_THREADS");
    long threads = asked ? strtol(asked, NULL, 10) : 0;
    if (threads > 0) {
        o->threads = (int64_t)rs_min(threads, 4096);
        return;
    }
    /* A launcher may have bound each rank to its own cores already. */
    cpu_set_t allowed;
    uint64_t cores = rs_max(sysconf(_SC_NPROCESSORS_ONLN), 1);
    uint64_t usable = cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        usable = CPU_COUNT(&allowed);
    bool is_bound = usable * ranks_on_host <= cores && !rs_launched_itself();
    o->threads = (int64_t)rs_max(is_bound ? usable : usable / ranks_on_host, 1);
}

bool rs_debugs_hangs(const rs_train_options *o) {
    const char *variable = getenv("PADDLE_DEBUG_HANG");
    return o->debug_hang || (variable && strtol(variable, NULL, 10) != 0);
}

rs_status rs_resolve_options(rs_train_options *o, const rs_topology *topology, rs_error *err) {
    if (ORIGIN(o, warmup_ratio) > ORIGIN(o, warmup_steps) ||
        (ORIGIN(o, warmup_ratio) == ORIGIN(o, warmup_steps) && o->warmup_steps == 0)) {
        o->warmup_steps = (int64_t)(o->warmup_ratio * (double)o->steps);
        rs_set_origin(o, &o->warmup_steps, ORIGIN(o, warmup_ratio));
    }
    if (!o->stop_at || o->stop_at > o->steps)
        o->stop_at = o->steps;
    o->delay_scale &= !o->exact; /* the number of passes depends on the topology */
    return resolve_batch(o, topology, err);
}

rs_status rs_check_evaluation(rs_train_options *o, int ranks, rs_arena *arena, rs_error *err) {
    static const char used[] = "evaluate model data config rules drop args bytes seq-len "
                               "micro-batch precision device tf32 threads kernels exact grain";
    if (ORIGIN(o, resume) == RS_FROM_FLAG || ORIGIN(o, fresh_weights) == RS_FROM_FLAG ||
        o->eval_data)
        return rs_fail(err, RS_EUSAGE,
                       "--evaluate takes the weights of --model and the tokens of --data; leave "
                       "out --resume, --fresh-weights and --eval-data");
    if (!o->model || !o->data)
        return rs_fail(err, RS_EUSAGE, "%s is missing; see reshard-train --help",
                       o->model ? "--data" : "--model");
    if (ranks > 1)
        return rs_fail(err, RS_EUSAGE,
                       "--evaluate runs in one process, whatever the checkpoint's topology; start "
                       "it without a launcher");
    RS_EACH_TRAIN_OPTION (option)
        if (o->origins[option - rs_train_option_table] == RS_FROM_FLAG &&
            !rs_matches_any(used, option->name, 0))
            RS_TRY(
                rs_add_notice(o, arena, err, "--%s has no effect with --evaluate", option->name));
    return check_device(o, err);
}

/* An expert gets only some of a pass's tokens, so such passes are longer. */
rs_status rs_resolve_evaluation(rs_train_options *o, bool has_experts, rs_error *err) {
    if (ORIGIN(o, precision) == RS_FROM_DEFAULT)
        o->precision = RS_PRECISION_FP32;
    if (!o->micro_batch)
        o->micro_batch =
            (int64_t)rs_max((has_experts ? 4 : 1) * TOKENS_IN_AN_EVALUATION_PASS / o->seq_len, 1);
    o->tp = 1;
    rs_resolve_threads(o, 1);
    return check_pass_size(o, err);
}
