/* Scans run folders, and resolves the path that a user gives to one checkpoint. */
#include "registry/run_folder.h"

#include "run_folder_saves.h"
#include "store/commit.h"

#include <stdlib.h>

int rs_by_step_descending(const void *left, const void *right) {
    return rs_compare_u64(((const rs_run_entry *)right)->step, ((const rs_run_entry *)left)->step);
}

rs_status rs_run_folder_scan(rs_run_entries *out, const char *folder, const rs_names *names,
                             bool with_suffix, rs_arena *arena, rs_error *err) {
    *out = (rs_run_entries){0};
    RS_EACH (name, *names) {
        if (!rs_starts_with(*name, RS_CHECKPOINT_PREFIX))
            continue;
        const char *number = *name + strlen(RS_CHECKPOINT_PREFIX);
        size_t digits = strspn(number, "0123456789");
        if (digits == 0 || digits > RS_MAX_STEP_DIGITS || (number[digits] != '\0') != with_suffix)
            continue;
        rs_run_entry entry = {
            .step = strtoll(number, NULL, 10), .name = *name, .suffix = number + digits};
        RS_TRY(rs_path_join(&entry.path, folder, *name, arena, err));
        RS_PUSH(*out, entry, arena, err);
    }
    RS_SORT(*out, rs_by_step_descending);
    return RS_OK;
}

/* In a bucket, a save has its name a moment before it is whole. NAME.partial is then beside it. */
rs_status rs_run_folder_scan_finished(rs_run_entries *out, const char *folder,
                                      const rs_names *names, rs_disk *disk, rs_arena *arena,
                                      rs_error *err) {
    rs_run_entries begun;
    size_t kept = 0;
    RS_TRY(rs_run_folder_scan(out, folder, names, false, arena, err));
    RS_TRY(rs_run_folder_scan(&begun, folder, names, true, arena, err));
    RS_EACH (save, *out) {
        bool is_unfinished = false;
        RS_EACH (other, begun)
            if (other->step == save->step && rs_same(other->suffix, ".partial"))
                RS_TRY(rs_commit_is_unfinished(&is_unfinished, save->path, disk, err));
        if (!is_unfinished)
            out->items[kept++] = *save;
    }
    out->count = kept;
    return RS_OK;
}

static rs_status discard(const char *save, bool removes_it, rs_disk *disk, rs_arena *scratch,
                         rs_error *err) {
    rs_commit *commit;
    rs_path_kind journal;
    RS_TRY(rs_commit_name(&commit, save, false, disk, scratch, err));
    RS_TRY(rs_path_kind_of(&journal, disk, commit->journal, err));
    commit->marker_order = rs_marker_order;
    if (!removes_it && journal != RS_PATH_ABSENT)
        return RS_OK;
    rs_status status = rs_commit_discard(commit, removes_it, err);
    return status == RS_EUSAGE && !removes_it ? RS_OK : status;
}

rs_status rs_run_folder_discard(const char *save, bool removes_it, rs_disk *disk, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, discard(save, removes_it, disk, &scratch, err));
    return RS_OK;
}

/* Going back to an older step is the user's decision, so the message only names the one to give. */
static rs_status refuse_newest(const rs_source *run, const rs_run_entries *saves, bool is_unknown,
                               rs_error *err) {
    rs_open_options options = *run->options;
    options.faults = NULL;
    for (size_t i = 1; i < saves->count; i++) {
        rs_source older = {.disk = run->disk, .options = &options};
        rs_error failure;
        rs_status status =
            rs_source_read(&older, saves->items[i].path, run->metadata->arena, &failure);
        if (status == RS_EIO || status == RS_ENOMEM)
            return (*err = failure).status;
        if (status != RS_OK || !older.metadata->format)
            continue;
        if (is_unknown)
            rs_error_set(err, RS_ECORRUPT, "it is incomplete, or is still being saved");
        rs_error_prefix(err, "%s is the newest checkpoint in %s", saves->items[0].name,
                        run->folder);
        return rs_advise(err, ". To go back to an older step, name it: %s", older.metadata->path);
    }
    return rs_wrap(err, "%s is the newest checkpoint in %s", saves->items[0].name, run->folder);
}

static rs_status open_run(rs_source *out, const rs_source *run, const rs_run_entries *saves,
                          rs_error *err) {
    rs_arena *arena = run->metadata->arena;
    rs_open_options top_options = *run->options;
    top_options.faults = NULL;
    rs_source top = {.disk = run->disk, .options = &top_options};
    bool takes_top = false;
    rs_status status = rs_source_read(&top, run->folder, arena, err);
    bool has_top = status == RS_OK && top.metadata->format;
    if (has_top)
        RS_TRY(rs_run_folder_prefers_top(&takes_top, &top, saves, err));
    else if (status == RS_EIO || status == RS_ENOMEM || rs_wants_final_weights(run->options))
        RS_TRY(status);
    if (takes_top) {
        *out = top;
        return rs_note(&out->notes, err, "this is the checkpoint in %s itself, not %s", run->folder,
                       saves->items[0].name);
    }
    rs_source newest = {.disk = run->disk, .options = run->options};
    status = rs_source_read(&newest, saves->items[0].path, arena, err);
    *out = newest;
    bool is_unknown = status == RS_OK && !newest.metadata->format;
    if (is_unknown)
        status = rs_source_fail_unknown(&newest, newest.names.count ? RS_EUSAGE : RS_ECORRUPT, err);
    if (is_unknown || status == RS_ECORRUPT)
        return refuse_newest(run, saves, is_unknown, err);
    RS_TRY(status);
    RS_TRY(rs_run_folder_check_others(&out->notes, run, saves, saves->items, err));
    RS_TRY(rs_note(&out->notes, err, "%s is the newest checkpoint in %s", saves->items[0].name,
                   run->folder));
    return has_top ? rs_run_folder_note_top(&out->notes, run, err) : RS_OK;
}

/* Opens the newest save of a folder that is no checkpoint, if the saves tell their steps. */
static rs_status open_named_save(rs_source *out, const rs_source *run, rs_error *err) {
    rs_run_entries saves;
    rs_notes notes = {.arena = run->metadata->arena};
    RS_TRY(rs_run_folder_named_saves(&saves, &notes, run, 1, false, err));
    if (saves.count == 0)
        return RS_OK;
    if (rs_source_read(out, saves.items[0].path, run->metadata->arena, err) != RS_OK)
        return rs_wrap(err, "%s is the newest checkpoint in %s", saves.items[0].name, run->folder);
    RS_EACH (action, notes.actions)
        RS_TRY(rs_note_action(&out->notes, err, "%s", *action));
    return rs_note(&out->notes, err, "%s is the newest checkpoint in %s", saves.items[0].name,
                   run->folder);
}

/* A format chooses among its own step folders, and does not look at other saves beside them. */
static rs_status check_beside_steps(rs_source *source, const rs_source *run, rs_error *err) {
    rs_run_entries saves;
    RS_TRY(rs_run_folder_step_folders(&saves, run, err));
    if (saves.count == 0)
        return RS_OK;
    /* A pointer may name a save of any name. */
    rs_run_entry chosen = saves.items[0];
    if (source->metadata->run.step > chosen.step)
        chosen = (rs_run_entry){.step = source->metadata->run.step, .path = "its current save"};
    return rs_run_folder_check_others(&source->notes, run, &saves, &chosen, err);
}

/* Only the metadata and the notes of the result are of use. */
static rs_status open_any(rs_source *out, const char *path, const rs_open_options *options,
                          rs_disk *disk, rs_arena *arena, rs_error *err) {
    rs_source source = {.disk = disk, .options = options};
    rs_run_entries saves = {0};
    *out = (rs_source){0};
    RS_TRY(rs_source_begin(&source, path, arena, err));
    /* RUN/. is the checkpoint in the run folder itself. */
    bool may_be_run = options->further_folders.count == 0 && !rs_ends_with(path, "/.");
    if (may_be_run)
        RS_TRY(rs_run_folder_scan_finished(&saves, source.folder, &source.names, disk, arena, err));
    if (saves.count > 0)
        return open_run(out, &source, &saves, err);
    rs_source run = source;
    rs_status status = rs_source_read(&source, path, arena, err);
    const char *inside = NULL;
    for (const rs_format *const *format = rs_formats; *format && !inside; format++)
        if (status == RS_OK && !source.metadata->format && (*format)->locate)
            RS_TRY((*format)->locate(&inside, &source, err));
    if (inside)
        status = rs_source_read(&source, inside, arena, err);
    else if (status == RS_OK && !source.metadata->format && may_be_run)
        status = open_named_save(&source, &run, err);
    if (status == RS_OK && source.metadata->format && may_be_run)
        status = check_beside_steps(&source, &run, err);
    *out = source;
    RS_TRY(status);
    return source.metadata->format ? RS_OK : rs_source_fail_unknown(&source, RS_EUSAGE, err);
}

/* A checkpoint is not damaged if it reads without the config and the rules that the user gave. And
 * if its own config does not fit its tensors, --config may contradict that. */
rs_status rs_metadata_open(rs_metadata **out, const char *path, const rs_open_options *options,
                           rs_disk *disk, rs_arena *arena, rs_error *err) {
    rs_source source;
    rs_status status = open_any(&source, path, options, disk, arena, err);
    *out = source.metadata;
    if (options->notes && source.metadata)
        *options->notes = source.notes;
    bool may_contradict =
        status == RS_EUSAGE && options->config_path && !options->replaces_own_config;
    if (!may_contradict &&
        (status != RS_ECORRUPT || (!options->config_path && !options->rules_path)))
        return status;
    rs_open_options own = *options;
    own.config_path = own.rules_path = NULL;
    own.faults = NULL;
    rs_arena scratch = {0};
    rs_error failure;
    rs_status alone = open_any(&source, path, &own, disk, &scratch, &failure);
    rs_arena_free(&scratch);
    if (may_contradict && source.has_unfit_config) {
        rs_open_options *replacing;
        RS_NEW(replacing, 1, arena, err);
        *replacing = *options;
        replacing->replaces_own_config = true;
        return rs_metadata_open(out, path, replacing, disk, arena, err);
    }
    if (may_contradict || alone == RS_ECORRUPT || alone == RS_EIO || alone == RS_ENOMEM)
        return status;
    err->status = RS_EUSAGE;
    return rs_wrap(err, "%s does not fit %s", options->rules_path ? "--rules" : "--config", path);
}
