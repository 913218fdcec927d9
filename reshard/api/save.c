/* Saving a job's shards on a thread of each rank. Every step that a rank takes alone ends in an
 * agreement, so that none waits for one that has failed. */
#include "save.h"

#include "checkpoint.h"
#include "checkpoint/rank_boxes.h"
#include "store/commit.h"
#include "store/folder.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define DEFAULT_FORMAT "dcp"
#define SPILL_SUFFIX ".ranks"
/* Few threads and small tiles take little of the cores and caches from training. */
#define BACKGROUND_THREADS 2
#define BACKGROUND_MEMORY (16 * RS_MIB)
#define AMPLE_MEMORY (128 * RS_MIB)
/* The size of rs_save_contents in the first version that had it. */
#define LEAST_STRUCT_SIZE (offsetof(rs_save_contents, state) + sizeof(void *))

struct rs_save {
    rs_options options; /* first, so that a command's options can be cast to it; a shallow copy */
    rs_arena arena;
    const char *destination;
    const rs_save_contents *contents;
    const rs_metadata *described;
    rs_peers peers;
    bool has_thread;
    pthread_t thread;
    /* The thread has these until it sets `has_ended`. */
    bool has_begun; /* its first agreement */
    rs_status status;
    rs_error failure;
    rs_report *report;
    atomic_bool has_ended;
};

/* ---- Planning. ---- */

static rs_status check_options(const rs_options *o, rs_error *err) {
    const char *foreign = o->like                          ? "like"
                          : o->request.job.path            ? "args"
                          : o->base                        ? "base"
                          : o->takes_ema                   ? "ema"
                          : o->verifies                    ? "verify"
                          : o->open.config_path            ? "config"
                          : o->request.dtype == RS_F8_E4M3 ? "dtype fp8"
                                                           : NULL;
    if (!foreign)
        return RS_OK;
    return rs_fail(err, RS_EUSAGE, "a save takes no --%s; convert or verify what it has written",
                   foreign);
}

/* What the options ask beyond the job's topology, which the source has. */
static rs_request request_of(const rs_options *options) {
    rs_request request = options->request;
    request.topology = (rs_topology){0};
    request.strategy = 0;
    request.overlap = request.fuse_qkv = request.fuse_ffn = RS_UNSET;
    return request;
}

static rs_status plan(rs_conversion *c, const rs_save *save, const rs_command *command) {
    const rs_options *options = &save->options;
    rs_error *err = command->err;
    RS_TRY(rs_format_named(&c->format, options->format ? options->format : DEFAULT_FORMAT, err));
    if (save->peers.job.rank == 0 && !options->is_dry_run)
        RS_TRY(rs_commit_check(c->destination, NULL, options->replaces, command->disk,
                               command->arena, err));
    /* A job that records its own state in the target's format is one of that format, so whatever it
     * holds has a place there. */
    if (!c->source->model.config && rs_same(c->format->name, DEFAULT_FORMAT) &&
        rs_json_get(c->source->run.by_format, DEFAULT_FORMAT)) {
        rs_metadata *job;
        RS_NEW(job, 1, command->arena, err);
        *job = *c->source;
        job->format = DEFAULT_FORMAT;
        job->format_state = NULL;
        c->like = job;
    }
    return rs_conversion_plan(c, command->arena, err);
}

static uint64_t hash_plan(const rs_conversion *c) {
    const rs_metadata *target = &c->target.metadata;
    uint64_t hash = rs_mix(rs_hash_name(rs_topology_label(&target->layout.topology).text) +
                           (uint64_t)c->source->run.step);
    RS_EACH (file, c->target.file_plans)
        hash = rs_mix(rs_mix(hash + rs_hash_name((*file)->name)) + rs_file_plan_size(*file));
    return hash;
}

/* A rank's first word is the hash of its plan, and the bits of the others are for the files. */
static rs_status make_offer(rs_words *out, const rs_conversion *c, const rs_command *command) {
    out->count = 1 + rs_divide_up(c->target.file_plans.count, 64);
    RS_NEW(out->items, out->count, command->arena, command->err);
    out->items[0] = hash_plan(c);
    rs_mark_foreign_files(out->items + 1, c);
    return RS_OK;
}

static rs_status take_offers(rs_conversion *c, rs_process_group *group, const rs_words *offers,
                             int ranks, const rs_command *command) {
    rs_error *err = command->err;
    const uint64_t **bits;
    RS_NEW(bits, ranks, command->arena, err);
    for (int rank = 0; rank < ranks; rank++) {
        if (offers[rank].items[0] != offers[0].items[0])
            return rs_fail(err, RS_EUSAGE,
                           "rank %d: its model, topology or step is not that of rank 0; give all "
                           "ranks the same",
                           rank);
        bits[rank] = offers[rank].items + 1;
    }
    if (c->format->encoder) /* which writes in one process */
        return RS_OK;
    RS_TRY(rs_choose_writers(&group->writers, &c->target, bits, ranks, command->arena, err));
    c->group = group;
    return group->writers ? rs_keep_own_regions(c, command->arena, err) : RS_OK;
}

/* ---- Writing. ---- */

/* As the progress callback, cancels the commit if `sum` failed: checksums may then be missing. */
static bool goes_on(void *state, uint64_t bytes_done, uint64_t bytes_total) {
    const rs_save *save = state;
    const rs_resources *given = &save->options.resources;
    return !save->peers.are_lost &&
           (!given->progress || given->progress(given->progress_state, bytes_done, bytes_total));
}

/* A bucket needs whole parts in memory, and threads that mostly wait. */
static rs_resources resources_of(rs_save *save, uint64_t usual_memory) {
    rs_resources resources = save->options.resources;
    bool is_remote = rs_path_is_bucket(save->destination);
    if (!resources.memory)
        resources.memory = is_remote ? AMPLE_MEMORY : usual_memory;
    if (!resources.threads && !is_remote)
        resources.threads = BACKGROUND_THREADS;
    resources.progress = goes_on;
    resources.progress_state = save;
    return resources;
}

/* Collective. Writes a planned conversion if each of its files lies in one rank's memory. */
static rs_status write_from_memory(bool *is_written, rs_conversion *c, rs_save *save,
                                   rs_command *command) {
    rs_peers *peers = &save->peers;
    rs_error *err = command->err;
    rs_process_group group = rs_peers_group(peers);
    rs_resources resources = resources_of(save, BACKGROUND_MEMORY);
    rs_words offer = {0};
    rs_words *offers;
    RS_TRY(rs_peers_agree(peers, make_offer(&offer, c, command), err));
    RS_TRY(rs_peers_gather(&offers, peers, offer, command->arena, err));
    rs_status status =
        rs_peers_agree(peers, take_offers(c, &group, offers, peers->job.ranks, command), err);
    *is_written = group.writers != NULL;
    if (status == RS_OK && *is_written)
        status = rs_conversion_run(c, save->options.replaces, command->disk, &resources, err);
    c->group = NULL;
    return status;
}

/* On the first rank. Its files are closed with `scratch`, before the folder is removed. */
static rs_status convert_spill(const rs_conversion *direct, const rs_conversion *spill,
                               const rs_metadata *source, rs_save *save, const rs_command *command,
                               rs_arena *scratch) {
    rs_resources resources = resources_of(save, AMPLE_MEMORY);
    rs_conversion c = {.like = direct->like,
                       .format = direct->format,
                       .request = direct->request,
                       .destination = direct->destination,
                       .policy = direct->policy};
    rs_disk *disk;
    RS_TRY(rs_disk_new(&disk, rs_disk_io(command->disk), scratch, command->err));
    RS_TRY(rs_spill_open(&c.source, spill, source, disk, command->err));
    RS_TRY(rs_conversion_plan(&c, scratch, command->err));
    return rs_conversion_run(&c, save->options.replaces, disk, &resources, command->err);
}

static rs_status finish_from_spill(const rs_conversion *direct, const rs_conversion *spill,
                                   const rs_metadata *source, rs_save *save, rs_command *command) {
    rs_arena scratch = {0};
    rs_error ignored;
    rs_status status = convert_spill(direct, spill, source, save, command, &scratch);
    rs_arena_free(&scratch);
    rs_status removal = rs_path_remove(command->disk, spill->destination, command->arena,
                                       status == RS_OK ? command->err : &ignored);
    RS_TRY(status != RS_OK ? status : removal);
    return rs_note(command->notes, command->err,
                   "some of its files need the memory of several ranks, so rank 0 made all of them "
                   "from a copy on the disk");
}

static rs_status plan_spill(rs_conversion *spill, const rs_save *save, const rs_command *command) {
    rs_error *err = command->err;
    rs_path_kind kind = RS_PATH_ABSENT;
    RS_TRY(rs_arena_printf(&spill->destination, command->arena, err, "%s" SPILL_SUFFIX,
                           save->destination));
    if (save->peers.job.rank == 0)
        RS_TRY(rs_path_kind_of(&kind, command->disk, spill->destination, err));
    if (kind != RS_PATH_ABSENT)
        return rs_fail(err, RS_EUSAGE,
                       "the save needs the name %s; remove it, if a save that was killed left it",
                       spill->destination);
    return rs_conversion_plan(spill, command->arena, err);
}

static rs_status write_through_spill(const rs_conversion *direct, const rs_metadata *source,
                                     rs_save *save, rs_command *command) {
    static const rs_request as_it_is;
    rs_peers *peers = &save->peers;
    rs_conversion spill = {.source = source,
                           .format = &rs_format_spill,
                           .request = &as_it_is,
                           .policy = direct->policy};
    bool is_written;
    RS_TRY(rs_peers_agree(peers, plan_spill(&spill, save, command), command->err));
    RS_TRY(write_from_memory(&is_written, &spill, save, command));
    if (!is_written)
        return rs_fail(command->err, RS_EUNSUPPORTED,
                       "a norm's weight and its master are on different ranks; declare both alike");
    return rs_peers_agree(
        peers,
        peers->job.rank == 0 ? finish_from_spill(direct, &spill, source, save, command) : RS_OK,
        command->err);
}

/* ---- The thread. ---- */

static void report(rs_command *command, const rs_conversion *c) {
    bool is_dry_run = command->options->is_dry_run;
    rs_json_put_string(&command->json, "destination", c->destination);
    rs_json_put_string(&command->json, "format", c->format->name);
    rs_json_put_bool(&command->json, "dry_run", is_dry_run);
    rs_json_put_bool(&command->json, "has_optimizer",
                     rs_model_is_trained(&c->target.metadata.model));
    rs_json_put_integer(&command->json, "bytes_written", (int64_t)c->bytes_written);
    rs_json_put_string(&command->json, "resume_with", c->target.report.resume_with.bytes);
    rs_say_wrapped(command, "", "%s %s: %s", is_dry_run ? "Would write" : "Wrote", c->destination,
                   rs_metadata_label(&c->target.metadata).text);
    rs_say_actions(command, &c->target.report.notes);
    rs_say_notes(command, &c->target.report.notes);
}

static rs_status write_checkpoint(rs_command *command) {
    rs_save *save = (rs_save *)command->options;
    rs_peers *peers = &save->peers;
    rs_error *err = command->err;
    rs_request request = request_of(&save->options);
    rs_metadata source;
    rs_conversion c = {.source = &source,
                       .request = &request,
                       .destination = save->destination,
                       .policy = {.trusts_replicas = true}};
    bool is_written = save->options.is_dry_run;
    save->has_begun = true;
    RS_TRY(rs_save_describe(&source, save->contents, save->described, peers, command));
    RS_TRY(rs_peers_agree(peers, plan(&c, save, command), err));
    if (!is_written)
        RS_TRY(write_from_memory(&is_written, &c, save, command));
    if (!is_written)
        RS_TRY(write_through_spill(&c, &source, save, command));
    report(command, &c);
    return RS_OK;
}

/* `before` is called even if the save is known to fail, since the caller may wait for it. */
static rs_status run(rs_save *save, rs_error *err) {
    const rs_save_contents *contents = save->contents;
    rs_error unheard;
    rs_status status = save->status;
    if (contents && contents->before) {
        rs_status own = contents->before(contents->state, status == RS_OK ? err : &unheard);
        status = status == RS_OK ? own : status;
    }
    if (status == RS_OK)
        status = rs_command_run(&save->report, write_checkpoint, NULL, NULL, &save->options, err);
    if (!save->has_begun) /* the others are at their first agreement */
        rs_peers_agree(&save->peers, status, err);
    RS_TRY(rs_peers_agree(&save->peers, status, err));
    status = contents && contents->after ? contents->after(contents->state, err) : RS_OK;
    return rs_peers_agree(&save->peers, status, err);
}

static void *thread_main(void *state) {
    rs_save *save = state;
    save->status = run(save, &save->failure);
    save->has_ended = true;
    return NULL;
}

/* ---- The caller's side. ---- */

static rs_status take_arguments(rs_save *save, const char *destination,
                                const rs_save_contents *contents, rs_error *err) {
    if (!contents || contents->struct_size < LEAST_STRUCT_SIZE)
        return rs_fail(err, RS_EUSAGE,
                       "set the contents' `struct_size` to sizeof(rs_save_contents)");
    save->contents = contents;
    for (size_t i = sizeof *contents; i < contents->struct_size; i++)
        if (((const char *)contents)[i] != 0)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "the contents use members that this version of reshard does not have");
    if (!destination || !destination[0])
        return rs_fail(err, RS_EUSAGE, "the save has no destination");
    RS_TRY(check_options(&save->options, err));
    RS_TRY(rs_anchor_path(&destination, destination, &save->arena, err));
    return rs_path_trim(&save->destination, destination, &save->arena, err);
}

/* A rank with bad arguments still starts the save, since the others wait for it. If no thread can
 * be started, the save runs on the caller's. */
rs_status rs_save_begin_described(rs_save **out, const char *destination,
                                  const rs_save_contents *contents, rs_peers peers,
                                  const rs_options *options, const rs_metadata *described,
                                  rs_error *err) {
    *out = NULL;
    RS_TRY(rs_job_check(&peers.job, err));
    rs_save *save = calloc(1, sizeof *save);
    if (!save)
        return run(&(rs_save){.peers = peers, .status = rs_out_of_memory(err)}, err);
    if (options)
        save->options = *options;
    save->peers = peers;
    save->described = described;
    save->status = take_arguments(save, destination, contents, &save->failure);
    save->has_thread = pthread_create(&save->thread, NULL, thread_main, save) == 0;
    if (!save->has_thread)
        thread_main(save);
    *out = save;
    return RS_OK;
}

rs_status rs_save_begin(rs_save **out, const char *destination, const rs_save_contents *contents,
                        const rs_job *job, const rs_options *options, rs_error *err) {
    rs_peers peers = {.job = job ? *job : (rs_job){.ranks = 1}};
    return rs_save_begin_described(out, destination, contents, peers, options, NULL, err);
}

bool rs_save_has_ended(const rs_save *save) {
    return save->has_ended;
}

rs_status rs_save_wait(rs_report **out, rs_save *save, rs_error *err) {
    if (save->has_thread)
        pthread_join(save->thread, NULL);
    rs_status status = save->status;
    if (status != RS_OK)
        *err = save->failure;
    if (out)
        *out = status == RS_OK ? save->report : NULL;
    if (!out || status != RS_OK)
        rs_report_free(save->report);
    rs_arena_free(&save->arena);
    free(save);
    return status;
}
