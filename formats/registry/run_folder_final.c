/* Chooses between the checkpoint in a run folder itself and the newest save. The former may be a
 * Trainer's final weights, which need not record a step, or those of an earlier end of the run. */
#include "run_folder_saves.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/attachments.h"
#include "checkpoint/merge.h"
#include "family/adapters.h"

/* Copying a run folder gives its files new times in any order, so a small difference is no
 * evidence. */
#define COPYING_SECONDS 60
/* A comparison reads in small pieces, each of which is a request to a bucket. */
#define LARGEST_COMPARED_OBJECT (16 * RS_MIB)
#define TOKENIZER_FILES "tokenizer_config.json tokenizer.json tokenizer.model vocab.json vocab.txt"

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

/* Whether the weights of `top` were clearly written before a save. */
static rs_status predates(bool *out, const rs_source *top, const rs_run_entry *save,
                          rs_error *err) {
    const rs_metadata *metadata = top->metadata;
    struct stat weights;
    time_t saved;
    *out = false;
    if (metadata->extents.count == 0)
        return RS_OK;
    const char *path = metadata->files.items[rs_extent_first_file(metadata->extents.items)]->path;
    RS_TRY(rs_path_status(&weights, top->disk, path, true, err));
    RS_TRY(find_save_time(&saved, save->path, top->disk, metadata->arena, err));
    *out = weights.st_mtime + COPYING_SECONDS < saved;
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
 * has ended. Where the files cannot be compared, those of a run that has ended may be final too. */
static rs_status check_final(rs_source *top, const rs_run_entries *saves, rs_error *err) {
    const rs_metadata *metadata = top->metadata;
    const rs_run_entry *newest = saves->items;
    bool is_older;
    json_object *state;
    likeness to_newest;
    if (metadata->extents.count == 0)
        return RS_OK;
    RS_TRY(predates(&is_older, top, newest, err));
    if (is_older)
        return refuse_top(top, "are older than", newest, newest, err);
    RS_TRY(compare_weights(&to_newest, top, newest, err));
    if (to_newest == EQUAL)
        return RS_OK;
    RS_TRY(rs_save_trainer_state(&state, top, newest->name, metadata->arena, err));
    const char *best = rs_json_string(rs_json_get(state, "best_model_checkpoint"));
    bool may_be_best = best && !rs_ends_with(best, newest->name);
    bool is_of_a_save = false;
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
        is_of_a_save |= to_save == EQUAL;
    }
    if (rs_json_get(state, "max_steps") && !has_ended(state) && !is_of_a_save)
        return refuse_top(top, "may be from before the run was resumed; it had not ended at",
                          newest, newest, err);
    if (has_ended(state) && to_newest == DIFFERENT && !may_be_best)
        return refuse_top(top, "differ from those with which the run ended in", newest, newest,
                          err);
    return rs_note_action(&top->notes, err,
                          "check that the weights in %s, which record no step, are the run's final "
                          "ones; if they are from before %s, give that path",
                          top->folder, newest->path);
}

/* The entries of a log_history before the summary that ends a run, which no save has. */
static size_t count_logged(const json_object *log) {
    size_t count = 0;
    while (count < rs_json_length(log) && !rs_json_get(rs_json_at(log, count), "train_runtime"))
        count++;
    return count;
}

/* For a run folder whose own `state` is of an earlier step than its newest save. Either the run was
 * resumed, and that save's log continues its log, or a shorter run has used the folder again. */
static rs_status check_resumed(const rs_source *top, const json_object *state,
                               const rs_run_entry *newest, rs_error *err) {
    rs_arena *arena = top->metadata->arena;
    json_object *later;
    struct stat own;
    time_t saved;
    bool exists;
    RS_TRY(rs_save_trainer_state(&later, top, newest->name, arena, err));
    RS_TRY(rs_source_stat(&exists, &own, top, "trainer_state.json", err));
    RS_TRY(find_save_time(&saved, newest->path, top->disk, arena, err));
    const json_object *logs[] = {rs_json_get(state, "log_history"),
                                 rs_json_get(later, "log_history")};
    size_t count = rs_min(count_logged(logs[0]), count_logged(logs[1]));
    size_t shared = 0;
    while (shared < count &&
           json_object_equal(rs_json_at(logs[0], shared), rs_json_at(logs[1], shared)))
        shared++;
    if (!exists || own.st_mtime + COPYING_SECONDS < saved || (count > 0 && shared == count))
        return RS_OK;
    bool begins_otherwise = count > 0 && shared == 0;
    if (!begins_otherwise && own.st_mtime <= saved + COPYING_SECONDS)
        return RS_OK;
    return rs_fail(
        err, RS_EUSAGE,
        "%s seems to hold two runs: its trainer_state.json has a lower step than %s, but "
        "%s. Give %s for that save, or %s/. for the folder's own weights",
        top->folder, newest->name, begins_otherwise ? "another log" : "was written later",
        newest->path, top->folder);
}

/* For a run folder whose own model has no adapters. If that was merged at the end of the run, the
 * files do not tell whether from the last save or, by load_best_model_at_end, from the best. */
static rs_status check_merged(const rs_source *top, const rs_run_entries *saves, rs_error *err) {
    json_object *state;
    bool is_older;
    RS_TRY(predates(&is_older, top, saves->items, err));
    RS_TRY(rs_save_trainer_state(&state, top, saves->items[0].name, top->metadata->arena, err));
    const char *best = rs_json_string(rs_json_get(state, "best_model_checkpoint"));
    for (size_t i = 1; best && !is_older && i < saves->count; i++)
        if (rs_ends_with(best, saves->items[i].name))
            return rs_fail(err, RS_EUSAGE,
                           "the model in %s has no adapters, and may be merged from the run's best "
                           "save or from its last. Give %s for the best, or %s for the last",
                           top->folder, saves->items[i].path, saves->items[0].path);
    return RS_OK;
}

/* Reads weights that have no config.json beside them again, with that of a save. */
static rs_status borrow_config(rs_source *top, rs_source *save, rs_error *err) {
    rs_arena *arena = top->metadata->arena;
    const json_object *own = top->metadata->model.config;
    rs_open_options *options;
    if ((own && own != top->options->fallback_config) || !rs_source_has(save, "config.json"))
        return RS_OK;
    RS_NEW(options, 1, arena, err);
    *options = *top->options;
    RS_TRY(rs_source_json(&options->fallback_config, save, "config.json", arena, err));
    top->options = options;
    if (rs_source_read(top, top->folder, arena, err) != RS_OK)
        return rs_wrap(err, "the weights beside %s, read with its config.json", save->folder);
    return RS_OK;
}

/* A tokenizer is a set of files, so one in the run folder is not completed. */
static bool is_borrowed(const rs_source *top, const char *name) {
    const rs_model *model = &top->metadata->model;
    if (rs_source_has(top, name) || rs_same(name, "README.md"))
        return false;
    if (rs_same(name, RS_ADAPTER_CONFIG_NAME)) /* a merge is of no use without a config */
        return rs_model_first_tuning(model) && (model->config || top->options->needs_adapters);
    if (rs_ends_with(name, ".py"))
        return rs_json_get(model->config, "auto_map") != NULL;
    return rs_file_has_role(rs_formats, name, RS_FILE_MODEL) &&
           (!rs_names_find(&top->names, TOKENIZER_FILES) ||
            rs_same(name, "generation_config.json"));
}

/* A script may end by saving only the model, or only its state dict. The save lends the rest. */
static rs_status borrow_files(rs_source *top, const rs_run_entry *lender, rs_error *err) {
    rs_source save = {.disk = top->disk, .options = &(rs_open_options){.skips_optimizer = true}};
    RS_TRY(rs_source_begin(&save, lender->path, top->metadata->arena, err));
    RS_TRY(borrow_config(top, &save, err));
    rs_metadata *metadata = top->metadata;
    size_t kept = 0;
    RS_EACH (name, save.names)
        if (is_borrowed(top, *name))
            save.names.items[kept++] = *name;
    save.metadata->model.config = metadata->model.config; /* tells whether code is the model's */
    save.names.count = kept;
    RS_TRY(rs_source_attach_rest(&save, err));
    RS_EACH (file, save.metadata->attachments) {
        RS_PUSH(metadata->files, file->file, metadata->arena, err);
        RS_PUSH(metadata->attachments, *file, metadata->arena, err);
    }
    if (kept == 0)
        return RS_OK;
    return rs_note(&top->notes, err, "the model's files that %s lacks, such as %s, are those of %s",
                   top->folder, save.names.items[kept - 1], lender->name);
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
    *out = false;
    if (rs_model_is_trained(&metadata->model))
        *out = step > newest;
    else if (!rs_wants_final_weights(top->options))
        return RS_OK;
    else if (state && step != RS_UNKNOWN && step < newest)
        return check_resumed(top, state, saves->items, err);
    else if (top->options->needs_adapters && !rs_unread_adapters(metadata) &&
             !rs_model_first_tuning(&metadata->model))
        return check_merged(top, saves, err);
    else
        *out = step == RS_UNKNOWN ? !top->manifest : step >= newest;
    if (!*out)
        return RS_OK;
    if (!rs_model_is_trained(&metadata->model) && !top->manifest)
        RS_TRY(borrow_files(top, saves->items, err));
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
