#include "checkpoint/saves.h"

#include "checkpoint/retention.h"
#include "log/console.h"

/* ---- On the library's thread. ---- */

static rs_status stage(void *state, rs_error *err) {
    rs_saves *saves = state;
    rs_local_shards shards = {0};
    rs_status taken = saves->host ? rs_host_state_download(saves->host, err) : RS_OK;
    rs_clipper_take_snapshot(saves->save_config->clipper);
    sem_post(&saves->snapshot_taken);
    RS_TRY(taken);
    if (saves->host)
        RS_TRY(rs_host_state_declare(&shards, saves->host, &saves->arena, err));
    return rs_save_config_contents(&saves->contents, saves->save_config, shards, saves->at,
                                   &saves->arena, err);
}

/* Gives the durable checkpoint its final name, and applies --keep. */
static rs_status publish(void *state, rs_error *err) {
    rs_saves *saves = state;
    const rs_train_options *o = saves->save_config->options;
    rs_run_folder folder = {.path = o->output, .arena = &saves->arena};
    rs_names remarks = {0};
    if (saves->group->rank != 0)
        return RS_OK;
    RS_TRY(rs_disk_new(&folder.disk, saves->io, folder.arena, err));
    RS_TRY(rs_retention_publish(&folder, saves->path, saves->at.steps, o, err));
    if (o->keep > 0)
        RS_TRY(
            rs_retention_prune(&remarks, &folder, saves->at.steps, o->save_format, o->keep, err));
    RS_EACH (remark, remarks)
        rs_print_warning(saves->group, "%s", *remark);
    return RS_OK;
}

/* ---- On the training thread. ---- */

void rs_saves_await_snapshot(rs_saves *saves) {
    while (saves->is_snapshot_pending)
        saves->is_snapshot_pending = sem_wait(&saves->snapshot_taken) != 0;
}

static rs_status join(rs_saves *saves, rs_error *err) {
    rs_saves_await_snapshot(saves);
    rs_status status = saves->save ? rs_save_wait(NULL, saves->save, err) : RS_OK;
    saves->save = NULL;
    rs_arena_free(&saves->arena);
    return status;
}

static rs_status finish(rs_saves *saves, rs_error *err) {
    if (!saves->save)
        return RS_OK;
    if (join(saves, err) != RS_OK)
        return rs_wrap(err, "saving step %" PRId64 " failed", saves->at.steps);
    rs_print_status(saves->world, "saved checkpoint-%" PRId64 " in %s", saves->at.steps,
                    saves->save_config->options->output);
    return RS_OK;
}

static rs_status fail_without_memory(void *state, rs_error *err) {
    sem_post(&((rs_saves *)state)->snapshot_taken);
    return rs_out_of_memory(err);
}

static rs_status begin(rs_saves *saves, const rs_host_state *host, rs_counts at, rs_error *err) {
    rs_run_folder folder = {.path = saves->save_config->options->output, .arena = &saves->arena};
    rs_job job = rs_job_of(saves->group);
    RS_TRY(finish(saves, err));
    rs_device *device = host ? host->state->device : NULL;
    if (device && device->mark_snapshot)
        device->mark_snapshot(device);
    saves->at = at;
    saves->host = host;
    saves->contents = (rs_save_contents){
        .struct_size = sizeof saves->contents, .before = stage, .after = publish, .state = saves};
    if (rs_unpublished_path(&saves->path, &folder, at.steps, err) != RS_OK) {
        saves->path = folder.path;
        saves->contents.before = fail_without_memory; /* so that all ranks fail */
    }
    if (rs_save_begin(&saves->save, saves->path, &saves->contents, &job, saves->options, err) !=
        RS_OK)
        return rs_wrap(err, "saving step %" PRId64 " failed", at.steps);
    saves->is_snapshot_pending = true;
    return RS_OK;
}

rs_status rs_saves_write(rs_saves *saves, rs_counts at, rs_error *err) {
    RS_TRY(begin(saves, saves->live, at, err));
    return finish(saves, err);
}

rs_status rs_saves_begin(rs_saves *saves, rs_counts at, rs_error *err) {
    return begin(saves, saves->staged, at, err);
}

rs_status rs_saves_check(rs_saves *saves, rs_error *err) {
    if (saves->save && rs_count_members(saves->world, !rs_save_has_ended(saves->save)) == 0)
        return finish(saves, err);
    return RS_OK;
}

/* ---- Opening. ---- */

static void close_saves(void *saves) {
    join(saves, &(rs_error){0});
}

static rs_status new_saves(rs_saves **out, rs_saves fields, rs_state *state, bool has_staging,
                           rs_error *err) {
    const rs_model *model = fields.save_config->model;
    RS_NEW(*out, 1, state->arena, err);
    rs_saves *saves = *out;
    *saves = fields;
    sem_init(&saves->snapshot_taken, false, 0);
    RS_TRY(rs_save_config_options(&saves->options, saves->save_config, state->arena, err));
    if (!rs_path_is_bucket(saves->save_config->options->output)) /* see rs_unpublished_path */
        RS_TRY(rs_options_set(saves->options, "force", NULL, err));
    if (state->grid->replicas->rank == 0) {
        RS_NEW(saves->staged, 1, state->arena, err);
        RS_TRY(rs_host_state_init(saves->staged, state, model, has_staging, state->arena, err));
        state->bytes[RS_FOR_STAGING] += saves->staged->staged_bytes;
        saves->live = saves->staged;
    }
    if (saves->staged && state->device->is_host) { /* a blocking save needs no copy on a CPU */
        RS_NEW(saves->live, 1, state->arena, err);
        RS_TRY(rs_host_state_init(saves->live, state, model, false, state->arena, err));
    }
    return rs_arena_defer(state->arena, close_saves, saves, err);
}

rs_status rs_saves_open(rs_saves **out, const rs_save_config *save_config, rs_state *state,
                        bool has_staging, rs_error *err) {
    rs_group *world = state->grid->world;
    rs_saves fields = {.save_config = save_config, .io = &rs_posix_io, .world = world};
    RS_TRY(rs_group_split(&fields.group, world, "save", 0, state->arena, err));
    fields.group->watch = NULL; /* no timeout: it waits for disks */
    rs_status status = new_saves(out, fields, state, has_staging, err);
    const rs_host_state *staged = status == RS_OK ? (*out)->staged : NULL;
    RS_TRY(rs_agree(world, status, err));
    if (rs_count_members(world, staged && staged->staged_bytes > 0 && !staged->is_locked) > 0)
        rs_print_note(world,
                      "the staging buffer is not locked in memory, since `ulimit -l` is too low; "
                      "saves work, but it could be swapped out");
    return RS_OK;
}
