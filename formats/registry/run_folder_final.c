/* Chooses between the checkpoint in a run folder itself and the newest save. The former may be a
 * Trainer's final weights, which need not record a step, or those of an earlier end of the run. */
#include "run_folder_saves.h"

/* Copying a run folder gives its files new times in any order, so a small difference is no
 * evidence. */
#define COPYING_SECONDS 60
/* A comparison reads in small pieces, each of which is a request to a bucket. */
#define LARGEST_COMPARED_OBJECT (16 * RS_MIB)

/* A bucket's folder has no time of its own, so it gets that of its newest file. */
static rs_status find_save_time(time_t *out, const char *path, rs_disk *disk, rs_arena *arena,
                                rs_error *err) {
    struct stat status;
    rs_names names = {0};
    RS_TRY(rs_path_status(&status, disk, path, true, err));
    *out = status.st_mtime;
    if (rs_path_is_bucket(path))
        RS_TRY(rs_folder_list(&names, disk, path, arena, err));
    RS_EACH (name, names) {
        const char *inside;
        RS_TRY(rs_path_join(&inside, path, *name, arena, err));
        RS_TRY(rs_path_status(&status, disk, inside, true, err));
        *out = status.st_mtime > *out ? status.st_mtime : *out;
    }
    return RS_OK;
}

typedef enum likeness {
    NOT_COMPARABLE, /* the save has its weights in other files, or in another dtype */
    DIFFERENT,
    EQUAL
} likeness;

/* Compares the files that hold the weights of `top` with a save's files of those names. */
static rs_status compare_weights(likeness *out, const rs_source *top, const rs_run_entry *save,
                                 rs_error *err) {
    const rs_metadata *metadata = top->metadata;
    bool *is_compared;
    RS_NEW(is_compared, metadata->files.count, metadata->arena, err);
    *out = EQUAL;
    for (size_t i = 0; i < metadata->extents.count && *out == EQUAL; i++) {
        size_t index = rs_extent_first_file(&metadata->extents.items[i]);
        rs_file *own = metadata->files.items[index];
        const char *slash = strrchr(own->path, '/');
        const char *path;
        rs_path_kind kind;
        rs_file *saved;
        bool is_same;
        if (is_compared[index])
            continue;
        is_compared[index] = true;
        *out = NOT_COMPARABLE;
        RS_TRY(
            rs_path_join(&path, save->path, slash ? slash + 1 : own->path, metadata->arena, err));
        RS_TRY(rs_path_kind_of(&kind, top->disk, path, err));
        if (kind != RS_PATH_FILE ||
            (rs_path_is_bucket(path) && own->size > LARGEST_COMPARED_OBJECT))
            break;
        RS_TRY(rs_file_open(&saved, top->disk, path, err));
        if (saved->size != own->size)
            break;
        RS_TRY(rs_files_equal(&is_same, own, saved, err));
        *out = is_same ? EQUAL : DIFFERENT;
    }
    return RS_OK;
}

/* Whether training ended at the step of this trainer_state.json, as planned or by stopping early.
 */
static bool has_ended(const json_object *state) {
    int64_t step;
    int64_t planned;
    json_object *control = rs_json_get(rs_json_get(state, "stateful_callbacks"), "TrainerControl");
    return rs_json_is_true(rs_json_get(rs_json_get(control, "args"), "should_training_stop")) ||
           (rs_json_integer(&step, rs_json_get(state, "global_step")) &&
            rs_json_integer(&planned, rs_json_get(state, "max_steps")) && planned > 0 &&
            step >= planned);
}

static rs_status refuse_top(const rs_source *top, const char *relation, const rs_run_entry *save,
                            const rs_run_entry *newest, rs_error *err) {
    return rs_fail(err, RS_EUSAGE,
                   "the weights in %s record no step, and %s %s. Give %s for the newest save, or "
                   "%s/. for those weights",
                   top->folder, relation, save->name, newest->path, top->folder);
}

/* Weights without a step are final if they are the newest save's, or the best one's of a run that
 * has ended. A Trainer need not save at its last step, so others may be final too. */
static rs_status check_final(rs_source *top, const rs_run_entries *saves, rs_error *err) {
    const rs_metadata *metadata = top->metadata;
    const rs_run_entry *newest = saves->items;
    struct stat weights;
    time_t saved;
    json_object *state;
    likeness to_newest;
    if (metadata->extents.count == 0)
        return RS_OK;
    const char *path = metadata->files.items[rs_extent_first_file(metadata->extents.items)]->path;
    RS_TRY(rs_path_status(&weights, top->disk, path, true, err));
    RS_TRY(find_save_time(&saved, newest->path, top->disk, metadata->arena, err));
    if (weights.st_mtime + COPYING_SECONDS < saved)
        return refuse_top(top, "are older than", newest, newest, err);
    RS_TRY(compare_weights(&to_newest, top, newest, err));
    if (to_newest == EQUAL)
        return RS_OK;
    RS_TRY(rs_save_trainer_state(&state, top, newest->name, metadata->arena, err));
    const char *best = rs_json_string(rs_json_get(state, "best_model_checkpoint"));
    bool may_be_best = best && !rs_ends_with(best, newest->name);
    for (const rs_run_entry *save = newest + 1; save < newest + saves->count; save++) {
        likeness to_save;
        bool is_best = best && rs_ends_with(best, save->name);
        RS_TRY(compare_weights(&to_save, top, save, err));
        if (to_save == EQUAL && !is_best)
            return refuse_top(top, "are those of", save, newest, err);
        if (to_save == EQUAL && has_ended(state))
            return rs_note(&top->notes, err, "these are the weights of %s, the run's best save",
                           save->name);
        may_be_best &= !is_best || to_save != DIFFERENT;
    }
    if (has_ended(state) && to_newest == DIFFERENT && !may_be_best)
        return refuse_top(top, "differ from those with which the run ended in", newest, newest,
                          err);
    return rs_note_action(&top->notes, err,
                          "check that the weights in %s, which record no step, are the run's final "
                          "ones; if they are from before %s, give that path",
                          top->folder, newest->path);
}

rs_status rs_run_folder_prefers_top(bool *out, rs_source *top, const rs_run_entries *saves,
                                    rs_error *err) {
    const rs_metadata *metadata = top->metadata;
    int64_t newest = saves->items[0].step;
    int64_t step = metadata->run.step;
    json_object *state = NULL;
    if (step == RS_UNKNOWN && !top->manifest)
        RS_TRY(rs_source_json(&state, top, "trainer_state.json", metadata->arena, err));
    if (state && !rs_json_integer(&step, rs_json_get(state, "global_step")))
        step = RS_UNKNOWN;
    if (rs_model_is_trained(&metadata->model))
        *out = step > newest;
    else
        *out = rs_wants_final_weights(top->options) &&
               (step == RS_UNKNOWN ? !top->manifest : step >= newest);
    if (!*out)
        return RS_OK;
    rs_run_entry own = {.step = step, .path = "the checkpoint beside it"};
    if (step == RS_UNKNOWN)
        RS_TRY(check_final(top, saves, err));
    return rs_run_folder_check_others(&top->notes, top, saves,
                                      step == RS_UNKNOWN ? saves->items : &own, err);
}

rs_status rs_run_folder_note_top(rs_notes *notes, const rs_source *run, rs_error *err) {
    return rs_note(notes, err,
                   "%s also has a model of its own, which is not taken; give %s/. for that",
                   run->folder, run->folder);
}
