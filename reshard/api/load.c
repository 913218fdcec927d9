/* rs_load: the steps that the ranks take together. After each they agree on its outcome, so that a
 * failure reaches all of them and none is left waiting. */
#include "checkpoint.h"
#include "checkpoint/losses.h"
#include "checkpoint/model_config.h"
#include "engine/masters.h"
#include "load_checks.h"
#include "load_match.h"

#include <stdlib.h>

/* Reading in tiles of a few MiB needs less than a conversion's transpositions do. */
#define DEFAULT_MEMORY (64 * RS_MIB)

typedef struct job_load {
    const rs_checkpoint *checkpoint;
    const rs_options *options;
    rs_peers peers;
    rs_arena arena;
    rs_declared_shards shards;
    rs_match match;
    rs_report *report;
} job_load;

/* Ranks that open a run folder while it is being saved to can get different steps. */
static rs_status check_same_request(job_load *load, rs_error *err) {
    const rs_metadata *source = load->checkpoint->metadata;
    const rs_request *request = &load->options->request;
    uint64_t own = rs_mix(source->run.step) + source->model.params.count;
    RS_EACH (file, source->files) {
        rs_blocks all = rs_checksums_touched(*file, 0, (*file)->size);
        own = rs_mix(own) + (*file)->size;
        RS_EACH (block, all)
            own = rs_mix(own) + block->expected;
    }
    own = rs_mix(own) + source->model.slot_count;
    own = rs_mix(own) + rs_hash_name(request->dialect ? request->dialect : RS_LOGICAL);
    own = rs_mix(own) + load->match.namer.namings.count;
    own = rs_mix(own) + load->options->is_dry_run;
    uint64_t first = own;
    rs_peers_broadcast(&load->peers, &first, sizeof first, 0);
    if (own == first)
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "%s is not the checkpoint that rank 0 has opened, or the options differ; give "
                   "all ranks the same",
                   source->path);
}

static rs_status begin(job_load *load, const rs_local_shard *shards, size_t count, rs_error *err) {
    load->report = calloc(1, sizeof *load->report);
    if (!load->report)
        return rs_out_of_memory(err);
    load->report->text.arena = load->report->json.arena = &load->report->arena;
    load->report->is_clean = true;
    RS_TRY(rs_declare_shards(&load->shards, shards, count, !load->options->is_dry_run, &load->arena,
                             err));
    return rs_namer_measure(&load->match.namer, &load->shards, err);
}

static rs_status report(job_load *load, rs_error *err) {
    rs_report *report = load->report;
    rs_namer *namer = &load->match.namer;
    rs_json_writer json = {.text = &report->json, .indented_depth = 2};
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "dialect", namer->chosen->dialect);
    rs_json_put_integer(&json, "bytes_read", (int64_t)load->match.loader.bytes_read);
    if (load->options->is_dry_run)
        RS_TRY(rs_match_describe(&json, namer, err));
    rs_json_end_object(&json);
    rs_text_printf(&report->json, "\n");
    rs_text_printf(&report->text, "Read %s.\n", rs_bytes_label(load->match.loader.bytes_read).text);
    RS_TRY(rs_text_check(&report->text, err));
    return rs_text_check(&report->json, err);
}

/* Weights of the right shapes compute something else when they are divided into other heads. */
static rs_status check_heads(const job_load *load, rs_error *err) {
    const rs_checkpoint *checkpoint = load->checkpoint;
    if (rs_request_drops(&load->options->request, RS_STATE_HEADS) ||
        rs_config_check_heads(checkpoint->options.open.fallback_config,
                              checkpoint->metadata->model.config, err) == RS_OK)
        return RS_OK;
    rs_error_prefix(err, "the model's config contradicts that of %s", checkpoint->metadata->path);
    return rs_advise(err, ". Build the model from the checkpoint's config, or to load the weights "
                          "into other heads, give \"drop\" as \"" RS_STATE_HEADS "\"");
}

static rs_status read_values(job_load *load, rs_error *err) {
    const rs_checkpoint *checkpoint = load->checkpoint;
    rs_peers *peers = &load->peers;
    rs_match *match = &load->match;
    rs_read_policy policy = rs_open_policy(&checkpoint->options.open);
    rs_resources resources = load->options->resources;
    const rs_resources *of_checkpoint = &checkpoint->options.resources;
    resources.threads = resources.threads ? resources.threads : of_checkpoint->threads;
    resources.memory = resources.memory ? resources.memory : of_checkpoint->memory;
    resources.memory = resources.memory ? resources.memory : DEFAULT_MEMORY;

    RS_TRY(rs_peers_agree(peers, rs_match_shards(match, &load->shards, err), err));
    rs_peers_sum(peers, match->declared, match->declared_count);
    rs_status status = rs_match_check_left_over(match, err);
    if (status == RS_OK)
        status = check_heads(load, err);
    if (status == RS_OK && peers->job.rank == 0 && !policy.trusts_replicas)
        status = rs_sample_masters(checkpoint->metadata, &resources, err);
    RS_TRY(rs_peers_agree(peers, status, err));
    RS_TRY(rs_peers_agree(peers, rs_loader_run(&match->loader, policy, &resources, err), err));
    return rs_peers_agree(peers, rs_check_load_together(&match->loader, peers, err), err);
}

static rs_status run(job_load *load, const rs_local_shard *shards, size_t count, rs_error *err) {
    rs_peers *peers = &load->peers;
    rs_namer *namer = &load->match.namer;
    RS_TRY(rs_job_check(&peers->job, err));
    RS_TRY(rs_peers_agree(peers, begin(load, shards, count, err), err));
    RS_TRY(rs_peers_agree(peers, check_same_request(load, err), err));
    rs_peers_sum(peers, (uint64_t *)namer->fits,
                 namer->namings.count * sizeof *namer->fits / sizeof(uint64_t));
    RS_TRY(rs_peers_agree(peers, rs_namer_choose(namer, err), err));
    if (!load->options->is_dry_run)
        RS_TRY(read_values(load, err));
    return rs_peers_agree(peers, report(load, err), err);
}

rs_status rs_load(rs_report **out, const rs_checkpoint *checkpoint, const rs_local_shard *shards,
                  size_t count, const rs_job *job, const rs_options *options, rs_error *err) {
    static const rs_options defaults;
    job_load load = {.checkpoint = checkpoint,
                     .options = options ? options : &defaults,
                     .peers.job = job ? *job : (rs_job){.ranks = 1}};
    load.match = (rs_match){
        .namer = {.source = checkpoint->metadata,
                  .request = &load.options->request,
                  .arena = &load.arena},
        .loader = {.source = checkpoint->metadata,
                   .arena = &load.arena,
                   .terms.lock = PTHREAD_MUTEX_INITIALIZER},
    };
    rs_status status = run(&load, shards, count, err);
    rs_arena_free(&load.match.loader.terms.arena);
    rs_arena_free(&load.arena);
    if (out)
        *out = status == RS_OK ? load.report : NULL;
    if (!out || status != RS_OK)
        rs_report_free(load.report);
    return status;
}
