/* Saving a snapshot: its parts are the shards of a save. */
#include "snapshot.h"

/* A snapshot's `sum` has never been given more, so callers may have sized buffers for that. */
#define WORDS_IN_A_SUM 512

rs_status rs_snapshot_check_idle(const rs_snapshot *snapshot, rs_error *err) {
    if (snapshot->saving.is_under_way)
        return rs_fail(err, RS_EUSAGE, "the snapshot is being saved; call rs_snapshot_wait first");
    return RS_OK;
}

static rs_status fail_without_memory(void *state, rs_error *err) {
    (void)state;
    return rs_out_of_memory(err);
}

rs_status rs_snapshot_save(rs_snapshot *snapshot, const char *destination, const char *run,
                           rs_error *err) {
    rs_saving *saving = &snapshot->saving;
    RS_TRY(rs_snapshot_check_idle(snapshot, err));
    *saving = (rs_saving){.is_under_way = true};
    saving->contents = (rs_save_contents){
        .struct_size = sizeof saving->contents,
        .shards = snapshot->shards.items,
        .shard_count = snapshot->job.rank < snapshot->writers ? snapshot->shards.count : 0,
    };
    if (run && rs_arena_printf(&saving->contents.run, &saving->arena, err, "%s", run) != RS_OK)
        saving->contents.before = fail_without_memory; /* so that all ranks fail */
    rs_peers peers = {.job = snapshot->job, .most_words = WORDS_IN_A_SUM};
    saving->status =
        rs_save_begin_described(&saving->save, destination, &saving->contents, peers,
                                &snapshot->options, &snapshot->whole, &saving->failure);
    return RS_OK;
}

bool rs_snapshot_is_saving(const rs_snapshot *snapshot) {
    return snapshot->saving.save && !rs_save_has_ended(snapshot->saving.save);
}

rs_status rs_snapshot_wait(rs_snapshot *snapshot, rs_error *err) {
    rs_saving *saving = &snapshot->saving;
    rs_status status = saving->status;
    if (saving->save)
        status = rs_save_wait(NULL, saving->save, err);
    else if (status != RS_OK)
        *err = saving->failure;
    rs_arena_free(&saving->arena);
    *saving = (rs_saving){0};
    return status;
}
