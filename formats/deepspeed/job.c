/* What a DeepSpeed config asks of a target. A value of "auto" is filled in by the job's script, so
 * here it counts as unknown. */
#include "write.h"

#include "checkpoint/job.h"

#define GLOBAL_KEY "train_batch_size"
#define MICRO_KEY "train_micro_batch_size_per_gpu"
#define ACCUMULATION_KEY "gradient_accumulation_steps"
#define ZERO_KEY "zero_optimization"

static const json_object *unless_auto(const json_object *value) {
    return rs_same(rs_json_string(value), "auto") ? NULL : value;
}

static const json_object *value_in(const json_object *object, const char *key) {
    return unless_auto(rs_json_get(object, key));
}

bool rs_zero_is_job(const rs_job_reader *r) {
    const json_object *file = r->request->job.file;
    return rs_json_get(file, ZERO_KEY) || rs_json_get(file, GLOBAL_KEY) ||
           rs_json_get(file, MICRO_KEY);
}

/* -1 for "auto", and -2 for what is no stage. Old configs have a switch in place of the section. */
static int stage_in(const json_object *file) {
    const json_object *zero = rs_json_get(file, ZERO_KEY);
    const json_object *value = rs_json_get(zero, "stage");
    int64_t stage;
    if (!value)
        return rs_json_is_true(zero);
    if (!unless_auto(value))
        return -1;
    return rs_json_integer(&stage, value) && stage >= 0 && stage <= 3 ? (int)stage : -2;
}

static rs_status refuse_other_layouts(const rs_job_reader *r) {
    const json_object *file = r->request->job.file;
    const json_object *zero = rs_json_get(file, ZERO_KEY);
    int64_t tp = 0;
    int64_t mics = 0;
    RS_TRY(rs_job_count(&tp, r, "autotp_size",
                        value_in(rs_json_get(file, "tensor_parallel"), "autotp_size"),
                        RS_MAX_DEGREE));
    RS_TRY(rs_job_count(&mics, r, "mics_shard_size", value_in(zero, "mics_shard_size"),
                        RS_MAX_DEGREE));
    const json_object *device = rs_json_get(rs_json_get(zero, "offload_optimizer"), "device");
    bool is_universal =
        rs_json_is_true(rs_json_get(rs_json_get(file, "checkpoint"), "load_universal"));
    const char *key = tp > 1                                    ? "autotp_size"
                      : mics > 0                                ? "mics_shard_size"
                      : rs_json_get(zero, "zenflow")            ? "zenflow"
                      : is_universal                            ? "load_universal"
                      : rs_same(rs_json_string(device), "nvme") ? "offload_optimizer"
                                                                : NULL;
    if (!key)
        return RS_OK;
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s: with this \"%s\" the job loads other files than reshard writes; remove the "
                   "key",
                   r->request->job.path, key);
}

/* The three sizes together give the number of ranks. Of fewer, DeepSpeed derives the others. */
static rs_status take_batch(int *ranks, const rs_job_reader *r) {
    rs_job_file *job = &r->request->job;
    RS_TRY(rs_job_count(&job->global_batch, r, GLOBAL_KEY, value_in(job->file, GLOBAL_KEY),
                        RS_MOST_SAMPLES));
    RS_TRY(rs_job_count(&job->micro_batch, r, MICRO_KEY, value_in(job->file, MICRO_KEY),
                        RS_MOST_SAMPLES));
    RS_TRY(rs_job_count(&job->accumulation, r, ACCUMULATION_KEY,
                        value_in(job->file, ACCUMULATION_KEY), RS_MOST_SAMPLES));
    if (!rs_json_get(job->file, ACCUMULATION_KEY) &&
        !rs_json_get(job->file, GLOBAL_KEY) != !rs_json_get(job->file, MICRO_KEY))
        job->accumulation = 1;
    int64_t each = job->micro_batch * job->accumulation;
    if (!job->global_batch || !each)
        return RS_OK;
    if (job->global_batch % each != 0 || job->global_batch / each > RS_MAX_DEGREE)
        return rs_fail(r->err, RS_EUSAGE,
                       "%s: \"" GLOBAL_KEY "\" is %" PRId64 ", which no number of ranks gives with "
                       "%" PRId64 " x %" PRId64 " samples each",
                       job->path, job->global_batch, job->micro_batch, job->accumulation);
    *ranks = (int)(job->global_batch / each);
    return RS_OK;
}

static rs_status take_ranks(const rs_job_reader *r) {
    static const rs_strategy strategies[] = {[1] = RS_V1, [2] = RS_STAGE2, [3] = RS_STAGE3};
    rs_request *request = r->request;
    int stage = stage_in(request->job.file);
    int ranks = 0;
    RS_TRY(take_batch(&ranks, r));
    if (stage < -1)
        return rs_fail(r->err, RS_EUSAGE, "%s: \"stage\" must be 0, 1, 2, 3 or \"auto\"",
                       request->job.path);
    if (stage == 0)
        return request->strategy ? rs_job_note_override(r, "strategy") : RS_OK;
    RS_TRY(
        rs_job_take(&request->strategy, r, "strategy", stage > 0 ? (int)strategies[stage] + 1 : 0));
    RS_TRY(rs_job_take(&request->topology.sharding, r, "sharding", ranks));
    if (r->has_like || !rs_job_resumes(r) || (request->strategy && request->topology.sharding))
        return RS_OK;
    bool lacks_both = !request->strategy && !request->topology.sharding;
    return rs_fail(r->err, RS_EUSAGE, "%s does not say %s%s%s; give %s%s%s", request->job.path,
                   request->topology.sharding ? "" : "how many ranks the job has",
                   lacks_both ? ", or " : "", request->strategy ? "" : "which stage it runs",
                   request->topology.sharding ? "" : "--sharding N", lacks_both ? " and " : "",
                   request->strategy ? "" : "--strategy ZeRO-N");
}

/* Types that are switched off mean fp32. With an "auto", or with neither section, the source's
 * type stays, and the printed config has it. */
static rs_status take_dtype(const rs_job_reader *r) {
    const json_object *file = r->request->job.file;
    const char *bf16_key = rs_json_get(file, "bf16") ? "bf16" : "bfloat16";
    const json_object *bf16 = rs_json_get(rs_json_get(file, bf16_key), "enabled");
    const json_object *fp16 = rs_json_get(rs_json_get(file, "fp16"), "enabled");
    bool is_bf16 = false;
    bool is_fp16 = false;
    RS_TRY(rs_job_switch(&is_bf16, r, bf16_key, unless_auto(bf16)));
    RS_TRY(rs_job_switch(&is_fp16, r, "fp16", unless_auto(fp16)));
    if (is_bf16 && is_fp16)
        return rs_fail(r->err, RS_EUSAGE, "%s enables both bf16 and fp16; remove one",
                       r->request->job.path);
    if (is_bf16 || is_fp16)
        return rs_job_take_dtype(r, is_bf16 ? RS_BF16 : RS_F16);
    bool is_open = bf16 != unless_auto(bf16) || fp16 != unless_auto(fp16) || (!bf16 && !fp16);
    return is_open ? RS_OK : rs_job_take_dtype(r, RS_F32);
}

static rs_status take_optimizer(const rs_job_reader *r) {
    rs_settings *settings = &r->request->job.settings;
    const json_object *optimizer = rs_json_get(r->request->job.file, "optimizer");
    const json_object *params = rs_json_get(optimizer, "params");
    const json_object *betas = rs_json_get(params, "betas");
    RS_TRY(rs_job_setting(&settings->lr, r, "lr", value_in(params, "lr")));
    RS_TRY(rs_job_setting(&settings->beta1, r, "betas", unless_auto(rs_json_at(betas, 0))));
    RS_TRY(rs_job_setting(&settings->beta2, r, "betas", unless_auto(rs_json_at(betas, 1))));
    RS_TRY(rs_job_setting(&settings->epsilon, r, "eps", value_in(params, "eps")));
    RS_TRY(rs_job_setting(&settings->weight_decay, r, "weight_decay",
                          value_in(params, "weight_decay")));
    RS_TRY(rs_job_check_optimizer(r, rs_json_string(rs_json_get(optimizer, "type"))));
    return rs_job_take_settings(r, "loading the checkpoint restores the run's");
}

rs_status rs_zero_read_job(rs_job_reader *r) {
    r->format = "deepspeed";
    RS_TRY(refuse_other_layouts(r));
    RS_TRY(take_ranks(r));
    RS_TRY(take_dtype(r));
    return take_optimizer(r);
}

rs_status rs_zero_follow_job(rs_zero_writer *w) {
    const rs_request *request = w->target->request;
    const json_object *file = request->job.file;
    const json_object *zero = rs_json_get(file, ZERO_KEY);
    if (!file || w->stage == 0)
        return RS_OK;
    if (stage_in(file) == 0 && !request->strategy)
        return rs_fail(
            w->err, RS_EUNSUPPORTED,
            "%s has no ZeRO stage, and only the save of such a job converts to one; give "
            "the job a stage, or give --weights-only",
            request->job.path);
    w->is_round_robin = w->stage < 3 && rs_json_is_true(rs_json_get(zero, "round_robin_gradients"));
    w->is_aligned = w->stage < 3 && rs_json_is_true(rs_json_get(zero, "parameter_alignment"));
    w->sub_group_size = RS_ZERO_DEFAULT_SUB_GROUP_SIZE;
    rs_json_integer(&w->sub_group_size, rs_json_get(zero, "sub_group_size"));
    /* With fp32 gradients, stage 1 gives a bf16 model another optimizer, which has other files. */
    const char *gradients =
        rs_json_string(rs_json_get(rs_json_get(file, "data_types"), "grad_accum_dtype"));
    const char *device =
        rs_json_string(rs_json_get(rs_json_get(zero, "offload_optimizer"), "device"));
    bool needs_bf16_optimizer = w->stage == 1 && w->dtype == RS_BF16 &&
                                rs_same(gradients, "fp32") && !rs_same(device, "cpu");
    if (needs_bf16_optimizer && !w->is_bf16_optimizer)
        return rs_fail(w->err, RS_EUNSUPPORTED,
                       "%s: with \"grad_accum_dtype\" fp32, stage 1 runs BF16_Optimizer, and only "
                       "the save of such a job converts to one; give the job stage 2",
                       request->job.path);
    w->is_bf16_optimizer = needs_bf16_optimizer;
    return RS_OK;
}
