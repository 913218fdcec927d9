/* The global batch. A Trainer that resumes skips step x per-device batch x accumulation x dp x
 * sharding samples, whatever its files say, so a job with another product loses its place. */
#include "saved.h"

/* In samples. Zero is unknown. */
typedef struct batch {
    int64_t global;
    int64_t micro;
} batch;

static int64_t count_in(const json_object *value) {
    int64_t count;
    return rs_json_integer(&count, value) && count > 0 && count <= RS_MOST_SAMPLES ? count : 0;
}

static batch find_batch(const rs_metadata *metadata) {
    const rs_run_state *run = &metadata->run;
    batch found = {0};
    RS_JSON_EACH (own, run->by_format) {
        if (!found.global)
            found.global = count_in(rs_json_get(own.value, "global_batch_size"));
        if (!found.micro)
            found.micro = count_in(rs_json_get(own.value, "micro_batch_size"));
    }
    if (!found.global && run->step > 0 && run->consumed_samples > 0 &&
        run->consumed_samples % run->step == 0)
        found.global = run->consumed_samples / run->step;
    return found.global <= RS_MOST_SAMPLES ? found : (batch){0};
}

/* The largest micro-batch that needs no more memory than the source's, and leaves enough
 * micro-batches: virtual stages need two for each stage. */
static int64_t choose_micro(const rs_topology *job, int64_t each, int64_t most) {
    int64_t least_steps = job->vpp > 1 ? 2 * (int64_t)job->pp : 1;
    int64_t micro = most < each ? most : each;
    while (micro > 1 && (each % micro != 0 || each / micro < least_steps))
        micro--;
    return micro > 1 ? micro : 1;
}

/* A batch that grew during the run leaves the data elsewhere than the Trainer computes. */
static rs_status check_position(rs_plan *target, int64_t global, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const rs_run_state *run = &metadata->run;
    if (run->consumed_samples <= 0 || run->step <= 0 ||
        (run->consumed_samples % global == 0 && run->consumed_samples / global == run->step))
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "the run has consumed %" PRId64 " samples, but the Trainer will skip "
                          "%" PRId64 " steps of %" PRId64
                          ": give --ignore_data_skip true, and move the data on yourself",
                          run->consumed_samples, run->step, global);
}

/* For a job whose file sets each rank's batch, but not the number of ranks. */
static rs_status advise_on_ranks(rs_plan *target, int64_t global, rs_error *err) {
    const rs_job_file *job = &target->request->job;
    int64_t each = job->micro_batch * job->accumulation;
    RS_TRY(check_position(target, global, err));
    if (each > 0 && global % each == 0)
        return rs_note_action(&target->report.notes, err,
                              "start %" PRId64 " data rank(s) (dp x sharding): with the batch in "
                              "%s, only that many keep the run's global batch of %" PRId64,
                              global / each, job->path, global);
    if (job->global_batch == global)
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "%s does not keep the run's global batch of %" PRId64
                          ", from which the Trainer finds its place in the data; give --sharding N "
                          "for flags that do",
                          job->path, global);
}

rs_status rs_flags_keep_batch(rs_flags *flags, rs_error *err) {
    rs_metadata *metadata = &flags->target->metadata;
    const rs_topology *job = &flags->job;
    batch old = find_batch(metadata);
    int64_t ranks = (int64_t)job->sharding * job->dp;
    if (!flags->target->request->job.leaves_ranks_open)
        RS_TRY(rs_job_adopt_batch(&old.global, &old.micro, flags->target, ranks, err));
    else if (old.global)
        return advise_on_ranks(flags->target, old.global, err);
    if (!old.global)
        return rs_note_action(&flags->target->report.notes, err,
                              "the source does not record its global batch: set per-device batch x "
                              "accumulation x dp x sharding to what it was, as the Trainer finds "
                              "its place in the data from it");
    if (old.global % ranks != 0)
        return rs_note_action(
            &flags->target->report.notes, err,
            "the run's global batch of %" PRId64 " cannot be kept on %" PRId64
            " data ranks (dp x sharding), and with any other the Trainer resumes at "
            "the wrong sample: convert for a number that divides %" PRId64
            ", or give --ignore_data_skip true and move the data on by %.0f samples",
            old.global, ranks, old.global, (double)old.global * (double)metadata->run.step);
    int64_t each = old.global / ranks;
    int64_t micro = choose_micro(job, each, old.micro);
    rs_json_put_integer(&flags->given, RS_MICRO_BATCH_NAME, micro);
    rs_json_put_integer(&flags->given, RS_ACCUMULATION_NAME, each / micro);
    RS_TRY(check_position(flags->target, old.global, err));
    if (job->dp > 1)
        return rs_note_action(&flags->target->report.notes, err,
                              "start %d data-parallel replicas, which no flag sets: the flags keep "
                              "the global batch of %" PRId64 " only with that many",
                              job->dp, old.global);
    return rs_note(&flags->target->report.notes, err,
                   "the flags keep the global batch of %" PRId64
                   "; for data-parallel replicas, give --dp",
                   old.global);
}
