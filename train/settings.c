#include "settings.h"

#include "comm/world.h"
#include "parallel/grid.h"

#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#define TOKENS_IN_A_PASS 2048
#define MOST_TOKENS_IN_A_PASS (INT64_C(1) << 24)

#define ORIGIN(options, field) rs_options_origin(options, &(options)->field)

static rs_status check_available(const rs_options *o, rs_error *err) {
    if (o->pp > 1 || o->vpp > 1 || o->stage_layers)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the trainer has no pipelines yet; leave out --pp, --vpp and "
                       "--stage-layers. It can resume from a pipeline's checkpoint");
    if (o->exact)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the trainer has no exact mode yet; leave out --exact");
    if (o->tf32 && o->device != RS_ON_CUDA)
        return rs_fail(err, RS_EUSAGE, "--tf32 needs --device cuda");
    if (o->kernels && o->device != RS_ON_CPU)
        return rs_fail(err, RS_EUSAGE,
                       "--kernels chooses among the CPU's; leave it out with --device cuda");
    return RS_OK;
}

static rs_status check_required(const rs_options *o, rs_error *err) {
    const char *missing = !o->model && !o->resume   ? "--model or --resume"
                          : !o->data                ? "--data"
                          : !o->output              ? "--output"
                          : !o->steps && !o->resume ? "--steps"
                                                    : NULL;
    return missing ? rs_fail(err, RS_EUSAGE, "%s is missing; see reshard-train --help", missing)
                   : RS_OK;
}

rs_status rs_settle_topology(rs_topology *out, const rs_options *o, int ranks, rs_error *err) {
    RS_TRY(check_required(o, err));
    RS_TRY(check_available(o, err));
    *out = rs_single_rank;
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
    if (out->dp % out->ep != 0)
        return rs_fail(
            err, RS_EUSAGE,
            "ep %d does not divide dp %d: the experts are divided among data-parallel ranks",
            out->ep, out->dp);
    RS_TRY(rs_topology_check(out, err));
    if (rs_topology_ranks(out) > RS_MAX_RANKS || (ranks > 0 && rs_topology_ranks(out) != ranks))
        return rs_fail(
            err, RS_EUSAGE, "tp %d x dp %d x sharding %d takes %" PRId64 " ranks, but %s %d",
            out->tp, out->dp, out->sharding, rs_topology_ranks(out),
            ranks > 0 ? "the launcher started" : "the limit is", ranks > 0 ? ranks : RS_MAX_RANKS);
    return RS_OK;
}

/* PaddleNLP gives the batch by its factors, so there even a micro-batch alone decides it. */
static rs_status settle_batch(rs_options *o, int data_ranks, rs_error *err) {
    rs_origin factors = ORIGIN(o, accumulate);
    if (!o->accumulate && ORIGIN(o, micro_batch) == RS_FROM_ARGS_FILE)
        factors = RS_FROM_ARGS_FILE;
    if (factors != RS_FROM_DEFAULT && factors >= ORIGIN(o, global_batch)) {
        o->micro_batch = o->micro_batch ? o->micro_batch : 1;
        double product = (double)o->micro_batch * fmax((double)o->accumulate, 1) * data_ranks;
        if (product > 0x1p24 ||
            (factors == ORIGIN(o, global_batch) && product != (double)o->global_batch))
            return rs_fail(err, RS_EUSAGE,
                           "--micro-batch x --accumulate x dp x sharding is %.0f, which %s",
                           product, product > 0x1p24 ? "is too large" : "is not --global-batch");
        o->global_batch = (int64_t)product;
    }
    if (!o->micro_batch)
        o->micro_batch = (int64_t)rs_max(TOKENS_IN_A_PASS / o->seq_len, 1);
    o->micro_batch = (int64_t)rs_min(o->micro_batch, rs_divide_up(o->global_batch, data_ranks));
    if (o->micro_batch * o->seq_len > MOST_TOKENS_IN_A_PASS)
        return rs_fail(err, RS_EUSAGE,
                       "a pass of %" PRId64 " tokens is too large; lower --micro-batch",
                       o->micro_batch * o->seq_len);
    return RS_OK;
}

/* A launcher may have bound each rank to its share already. */
static int64_t default_threads(int ranks_on_host) {
    const char *asked = getenv("OMP_NUM_THREADS");
    long threads = asked ? strtol(asked, NULL, 10) : 0;
    if (threads > 0)
        return (int64_t)rs_min(threads, 4096);
    cpu_set_t allowed;
    uint64_t cores = rs_max(sysconf(_SC_NPROCESSORS_ONLN), 1);
    uint64_t usable = cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        usable = CPU_COUNT(&allowed);
    bool is_bound = usable * ranks_on_host <= cores && !rs_launched_itself();
    return (int64_t)rs_max(is_bound ? usable : usable / ranks_on_host, 1);
}

void rs_settle_threads(rs_options *o, int ranks_on_host) {
    if (!o->threads)
        o->threads = default_threads(ranks_on_host);
}

rs_status rs_settle_options(rs_options *o, int data_ranks, rs_error *err) {
    if (!o->steps)
        return rs_fail(err, RS_EUSAGE, "--steps is missing, and no checkpoint gives it");
    if (ORIGIN(o, warmup_ratio) > ORIGIN(o, warmup_steps) ||
        (ORIGIN(o, warmup_ratio) == ORIGIN(o, warmup_steps) && o->warmup_steps == 0))
        o->warmup_steps = (int64_t)(o->warmup_ratio * (double)o->steps);
    if (!o->stop_at || o->stop_at > o->steps)
        o->stop_at = o->steps;
    return settle_batch(o, data_ranks, err);
}
