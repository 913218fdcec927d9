#include "checkpoint/saver.h"

#include "log/console.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

struct rs_saver {
    const rs_save_config *save_config;
    rs_group *world;     /* for the training thread */
    rs_group *group;     /* the same ranks, for the saving thread */
    rs_host_state *live; /* NULL on a replica, which writes nothing */
    rs_host_state *staged;

    bool is_under_way;
    bool is_snapshot_pending;
    bool has_thread;
    pthread_t thread;
    sem_t snapshot_taken;
    rs_counts at;
    /* The saving thread writes these. */
    rs_status status;
    rs_error failure;
    atomic_bool has_ended;
};

static void write_checkpoint(rs_saver *saver, const rs_host_state *host) {
    rs_status taken = host ? rs_host_state_download(host, &saver->failure) : RS_OK;
    rs_clipper_take_snapshot(saver->save_config->clipper);
    sem_post(&saver->snapshot_taken);
    saver->status = rs_agree(saver->group, taken, &saver->failure);
    if (saver->status == RS_OK)
        saver->status =
            rs_write_checkpoint(saver->save_config, host, saver->at, saver->group, &saver->failure);
    saver->has_ended = true;
}

static void *write_staged(void *argument) {
    rs_saver *saver = argument;
    write_checkpoint(saver, saver->staged);
    return NULL;
}

void rs_saver_await_snapshot(rs_saver *saver) {
    while (saver->is_snapshot_pending)
        saver->is_snapshot_pending = sem_wait(&saver->snapshot_taken) != 0;
}

static void join(void *argument) {
    rs_saver *saver = argument;
    rs_saver_await_snapshot(saver);
    if (saver->has_thread)
        pthread_join(saver->thread, NULL);
    saver->has_thread = false;
}

/* The ranks' threads have agreed on the outcome. */
static rs_status finish(rs_saver *saver, rs_error *err) {
    if (!saver->is_under_way)
        return RS_OK;
    join(saver);
    saver->is_under_way = false;
    if (saver->status != RS_OK) {
        *err = saver->failure;
        return rs_wrap(err, "saving step %" PRId64 " failed", saver->at.steps);
    }
    rs_print_status(saver->world, "saved checkpoint-%" PRId64 " in %s", saver->at.steps,
                    saver->save_config->options->output);
    return RS_OK;
}

static rs_status prepare(rs_saver *saver, rs_counts at, rs_error *err) {
    RS_TRY(finish(saver, err));
    rs_device *device = saver->staged ? saver->staged->state->device : NULL;
    if (device && device->mark_snapshot)
        device->mark_snapshot(device);
    saver->at = at;
    saver->has_ended = false;
    saver->is_under_way = true;
    saver->is_snapshot_pending = true;
    return RS_OK;
}

rs_status rs_saver_save(rs_saver *saver, rs_counts at, rs_error *err) {
    RS_TRY(prepare(saver, at, err));
    write_checkpoint(saver, saver->live);
    return finish(saver, err);
}

/* If no thread can be started, this rank saves on the calling thread. */
rs_status rs_saver_begin(rs_saver *saver, rs_counts at, rs_error *err) {
    RS_TRY(prepare(saver, at, err));
    saver->has_thread = pthread_create(&saver->thread, NULL, write_staged, saver) == 0;
    if (!saver->has_thread)
        write_staged(saver);
    return RS_OK;
}

rs_status rs_saver_check(rs_saver *saver, rs_error *err) {
    if (saver->is_under_way && rs_count_members(saver->world, !saver->has_ended) == 0)
        return finish(saver, err);
    return RS_OK;
}

static rs_status new_saver(rs_saver **out, rs_saver fields, rs_state *state, bool has_staging,
                           rs_error *err) {
    const rs_model *model = fields.save_config->model;
    RS_NEW(*out, 1, state->arena, err);
    rs_saver *saver = *out;
    *saver = fields;
    sem_init(&saver->snapshot_taken, false, 0);
    if (state->grid->replicas->rank == 0) {
        RS_NEW(saver->staged, 1, state->arena, err);
        RS_TRY(rs_host_state_init(saver->staged, state, model, has_staging, state->arena, err));
        state->bytes[RS_FOR_STAGING] += saver->staged->staged_bytes;
        saver->live = saver->staged;
    }
    if (saver->staged && state->device->is_host) { /* a blocking save needs no copy on a CPU */
        RS_NEW(saver->live, 1, state->arena, err);
        RS_TRY(rs_host_state_init(saver->live, state, model, false, state->arena, err));
    }
    return rs_arena_defer(state->arena, join, saver, err);
}

rs_status rs_saver_open(rs_saver **out, const rs_save_config *save_config, rs_state *state,
                        bool has_staging, rs_error *err) {
    rs_group *world = state->grid->world;
    rs_saver fields = {.save_config = save_config, .world = world};
    RS_TRY(rs_group_split(&fields.group, world, "save", 0, state->arena, err));
    fields.group->watch = NULL; /* no timeout: it waits for disks */
    rs_status status = new_saver(out, fields, state, has_staging, err);
    const rs_host_state *staged = status == RS_OK ? (*out)->staged : NULL;
    RS_TRY(rs_agree(world, status, err));
    if (rs_count_members(world, staged && staged->staged_bytes > 0 && !staged->is_locked) > 0)
        rs_print_note(world,
                      "the staging buffer is not locked in memory, since `ulimit -l` is too low; "
                      "saves work, but it could be swapped out");
    return RS_OK;
}
