/* Saving a snapshot on a thread of each rank. The process group is built on the job's `sum`. */
#include "snapshot.h"

#include "checkpoint.h"
#include "store/commit.h"
#include "store/folder.h"

#define WORDS_IN_A_SUM 512

/* ---- The process group. ---- */

static void sum(rs_snapshot *s, uint64_t *values, size_t count) {
    if (s->job.ranks > 1 && !s->saving.has_lost_peers)
        s->saving.has_lost_peers = !s->job.sum(s->job.state, values, count);
}

/* A broadcast is a sum in which every rank but the root adds zeros. */
static void broadcast(void *snapshot, void *bytes, uint64_t size, int root) {
    rs_snapshot *s = snapshot;
    for (uint64_t done = 0; done < size; done += WORDS_IN_A_SUM * sizeof(uint64_t)) {
        uint64_t words[WORDS_IN_A_SUM] = {0};
        size_t part = rs_min(size - done, sizeof words);
        if (s->job.rank == root)
            memcpy(words, (char *)bytes + done, part);
        sum(s, words, rs_divide_up(part, sizeof *words));
        if (!s->saving.has_lost_peers)
            memcpy((char *)bytes + done, words, part);
    }
}

/* The lowest rank that failed, or -1. Each rank has a bit. */
static int first_to_fail(rs_snapshot *s, bool has_failed) {
    for (int base = 0; base < s->job.ranks; base += 64 * WORDS_IN_A_SUM) {
        uint64_t bits[WORDS_IN_A_SUM] = {0};
        int count = (int)rs_min(s->job.ranks - base, 8 * sizeof bits);
        int own = s->job.rank - base;
        if (has_failed && own >= 0 && own < count)
            bits[own / 64] = UINT64_C(1) << own % 64;
        sum(s, bits, rs_divide_up(count, 64));
        for (int i = 0; i < count; i++)
            if (bits[i / 64] >> i % 64 & 1)
                return base + i;
    }
    return -1;
}

static rs_status agree(void *snapshot, rs_status own, rs_error *err) {
    rs_snapshot *s = snapshot;
    int failed = first_to_fail(s, own != RS_OK);
    if (failed >= 0)
        broadcast(s, err, sizeof *err, failed);
    if (s->saving.has_lost_peers)
        return rs_fail(err, RS_EIO,
                       "the job's `sum` failed, so the ranks cannot agree on the save");
    if (failed < 0)
        return own;
    return s->job.ranks > 1 ? rs_wrap(err, "rank %d", failed) : own;
}

/* As the progress callback, cancels the commit if `sum` failed: checksums may then be missing. */
static bool has_peers(void *saving, uint64_t bytes_done, uint64_t bytes_total) {
    (void)bytes_done;
    (void)bytes_total;
    return !((const rs_saving *)saving)->has_lost_peers;
}

/* ---- The thread. ---- */

static rs_status hash_plan(uint64_t *out, const rs_conversion *c, rs_arena *scratch,
                           rs_error *err) {
    rs_text text = {.arena = scratch};
    rs_json_writer json = {.text = &text};
    rs_topology_to_json(&json, NULL, &c->target.metadata.layout.topology);
    rs_text_printf(&text, "%" PRIu64 " %" PRId64, c->bytes_written, c->source->run.step);
    *out = rs_hash_name(rs_text_string(&text));
    return rs_text_check(&text, err);
}

static rs_status plan(rs_conversion *c, rs_process_group *group, rs_disk **disk, rs_snapshot *s,
                      rs_error *err) {
    rs_arena *arena = &s->saving.arena;
    const rs_local_state *local = s->job.rank < s->writers ? &s->local : NULL;
    RS_TRY(s->saving.status);
    RS_TRY(rs_disk_new(disk, s->io, arena, err));
    if (s->job.rank == 0)
        RS_TRY(rs_commit_check(c->destination, NULL, s->replaces, *disk, arena, err));
    rs_memory_source(local, &s->saving.source);
    RS_TRY(rs_format_named(&c->format, "native", err));
    RS_TRY(rs_conversion_plan(c, arena, err));
    return rs_local_state_plan_save(local, c, group, arena, err);
}

/* Ranks that differ would write files that do not belong together. */
static rs_status check_same_plan(const rs_conversion *c, rs_snapshot *s, rs_error *err) {
    uint64_t own;
    rs_status status = hash_plan(&own, c, &s->saving.arena, err);
    uint64_t first = own;
    broadcast(s, &first, sizeof first, 0);
    if (status == RS_OK && own != first)
        return rs_fail(
            err, RS_EUSAGE,
            "its model, topology or step is not that of rank 0; give all ranks the same");
    return status;
}

static rs_status write_checkpoint(rs_snapshot *s, rs_error *err) {
    static const rs_request no_changes;
    rs_saving *saving = &s->saving;
    rs_conversion c = {
        .source = &saving->source, .request = &no_changes, .destination = saving->destination};
    rs_process_group group = {
        .rank = s->job.rank, .state = s, .agree = agree, .broadcast = broadcast};
    rs_resources resources = s->resources;
    resources.progress = has_peers;
    resources.progress_state = saving;
    rs_disk *disk = NULL;
    RS_TRY(agree(s, plan(&c, &group, &disk, s, err), err));
    RS_TRY(agree(s, check_same_plan(&c, s, err), err));
    return rs_conversion_run(&c, s->replaces, disk, &resources, err);
}

static void *run_save(void *snapshot) {
    rs_saving *saving = &((rs_snapshot *)snapshot)->saving;
    saving->status = write_checkpoint(snapshot, &saving->failure);
    saving->has_ended = true;
    return NULL;
}

/* ---- The caller's side. ---- */

/* A member that would be dropped is refused, since it may be a mistyped one. */
static rs_status read_run(rs_run_state *out, const char *run, rs_arena *arena, rs_error *err) {
    rs_json_writer json = {.arena = arena};
    json_object *given;
    json_object *understood;
    RS_TRY(rs_json_parse(&given, run, strlen(run), arena, err));
    rs_run_state_from_json(out, given);
    rs_run_state_to_json(&json, NULL, out);
    RS_TRY(rs_json_tree(&understood, &json, err));
    RS_JSON_EACH (member, given) {
        const json_object *value = rs_json_get(understood, member.key);
        bool is_number = json_object_is_type(member.value, json_type_double) ||
                         json_object_is_type(member.value, json_type_int);
        if (!value || (json_object_is_type(value, json_type_double) && !is_number))
            return rs_fail(err, RS_EUSAGE,
                           "\"%s\" is no member of a run, or has a wrong value; see "
                           "docs/formats/native.md",
                           member.key);
    }
    return RS_OK;
}

static rs_status take_arguments(rs_snapshot *s, const char *destination, const char *run,
                                rs_error *err) {
    rs_saving *saving = &s->saving;
    saving->source = s->whole;
    saving->source.arena = &saving->arena;
    RS_TRY(rs_anchor_path(&destination, destination, &saving->arena, err));
    RS_TRY(rs_path_trim(&saving->destination, destination, &saving->arena, err));
    if (run && read_run(&saving->source.run, run, &saving->arena, err) != RS_OK)
        return rs_wrap(err, "the `run` of a save");
    return RS_OK;
}

rs_status rs_snapshot_check_idle(const rs_snapshot *snapshot, rs_error *err) {
    if (snapshot->saving.is_under_way)
        return rs_fail(err, RS_EUSAGE, "the snapshot is being saved; call rs_snapshot_wait first");
    return RS_OK;
}

/* A rank with bad arguments still starts the save, since the others wait for it in `agree`. If no
 * thread can be started, the save runs on the caller's. */
rs_status rs_snapshot_save(rs_snapshot *snapshot, const char *destination, const char *run,
                           rs_error *err) {
    rs_saving *saving = &snapshot->saving;
    RS_TRY(rs_snapshot_check_idle(snapshot, err));
    *saving = (rs_saving){.is_under_way = true};
    saving->status = take_arguments(snapshot, destination, run, &saving->failure);
    saving->has_thread = pthread_create(&saving->thread, NULL, run_save, snapshot) == 0;
    if (!saving->has_thread)
        run_save(snapshot);
    return RS_OK;
}

bool rs_snapshot_is_saving(const rs_snapshot *snapshot) {
    return snapshot->saving.is_under_way && !snapshot->saving.has_ended;
}

rs_status rs_snapshot_wait(rs_snapshot *snapshot, rs_error *err) {
    rs_saving *saving = &snapshot->saving;
    if (!saving->is_under_way)
        return RS_OK;
    if (saving->has_thread)
        pthread_join(saving->thread, NULL);
    saving->is_under_way = false;
    rs_arena_free(&saving->arena);
    if (saving->status != RS_OK)
        *err = saving->failure;
    return saving->status;
}
