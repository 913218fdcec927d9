/* Lists a run's saves by the steps in their names, however its job names them, and sees that no
 * save under another name is passed over. */
#include "run_folder_saves.h"

#include "container/tools.h"
#include "container/torch_save.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>

#define DIGITS "0123456789"
#define SAVE_SUFFIXES "*.ckpt *.pt *.pth *.bin *.safetensors *.pdparams *.h5 *.hdf5"
/* Accelerate's, and those of its examples. */
#define SAVE_FOLDERS "checkpoint_[0-9]* step_[0-9]* epoch_[0-9]*"
/* Names that claim to be a run's last save, and others that suggest a save of it. */
#define LATE_NAMES "*final* last* *[-_.]last* *latest* hpc_ckpt_*"
#define SAVE_NAMES "*best* *ckpt* *checkpoint* *step* *epoch* *interrupt*"
/* What a commit or a killed save leaves. */
#define LEFTOVERS ".* *.partial " RS_CHECKPOINT_PREFIX "[0-9]*.*"

/* False unless `at` has digits that fit a step. */
static bool read_step(int64_t *out, const char *at) {
    size_t digits = strspn(at, DIGITS);
    *out = strtoll(at, NULL, 10);
    return digits > 0 && digits <= RS_MAX_STEP_DIGITS;
}

/* The length of a name without its suffix, and without the -v1 that Lightning adds to one that is
 * taken. */
static size_t stem_length(const char *name) {
    size_t length = strrchr(name, '.') ? (size_t)(strrchr(name, '.') - name) : strlen(name);
    size_t start = length;
    while (start > 0 && isdigit((unsigned char)name[start - 1]))
        start--;
    return start < length && start > 2 && rs_starts_with(name + start - 2, "-v") ? start - 2
                                                                                 : length;
}

int64_t rs_save_version(const char *name) {
    const char *end = name + stem_length(name);
    return rs_starts_with(end, "-v") ? strtoll(end + strlen("-v"), NULL, 10) : 0;
}

bool rs_save_labelled_step(int64_t *out, const char *name) {
    static const char *const words[] = {"step",   "steps", "iter",  "iteration",
                                        "update", "epoch", "epochs"};
    for (size_t i = 0; i < RS_COUNT(words); i++) {
        for (const char *at = strcasestr(name, words[i]); at; at = strcasestr(at + 1, words[i])) {
            const char *after = at + strlen(words[i]);
            if (read_step(out, after + strspn(after, "=_-")))
                return true;
        }
    }
    return false;
}

/* The number that ends a stem, unless it is part of a word such as resnet50. */
static bool find_bare_step(int64_t *out, const char *name) {
    size_t start = stem_length(name);
    while (start > 0 && isdigit((unsigned char)name[start - 1]))
        start--;
    bool stands_apart = start == 0 || strchr("_-", name[start - 1]) ||
                        rs_matches_any("checkpoint[0-9]* ckpt[0-9]* model[0-9]*", name, 0);
    return stands_apart && !rs_matches_any(RS_NO_STEPS, name, FNM_CASEFOLD) &&
           read_step(out, name + start);
}

static bool may_be_save(const char *name) {
    static const rs_file_role others[] = {
        RS_FILE_LOG,       RS_FILE_JOB_STATE, RS_FILE_RANDOM_STATE, RS_FILE_OPTIMIZER,
        RS_FILE_SCHEDULER, RS_FILE_SCALER,    RS_FILE_DATALOADER};
    for (size_t i = 0; i < RS_COUNT(others); i++)
        if (rs_file_has_role(rs_formats, name, others[i]))
            return false;
    if (rs_same(name, "latest_train_state.pt")) /* Megatron-Bridge's pointer to its save */
        return false;
    return strchr(name, '.') ? rs_matches_any(SAVE_SUFFIXES, name, 0)
                             : rs_matches_any(SAVE_FOLDERS, name, 0);
}

bool rs_saves_are_named_alike(const char *a, const char *b) {
    const char *ends[] = {a + stem_length(a), b + stem_length(b)};
    for (;; a++, b++) {
        a += strspn(a, DIGITS ".-");
        b += strspn(b, DIGITS ".-");
        if (a >= ends[0] || b >= ends[1])
            return a >= ends[0] && b >= ends[1] &&
                   rs_same(strrchr(ends[0], '.'), strrchr(ends[1], '.'));
        if (*a != *b)
            return false;
    }
}

/* Saves that are named in two ways may be of two models, or count steps and epochs. Two of one step
 * are of two runs. */
static rs_status refuse_doubt(const rs_run_entries *saves, const rs_source *run, size_t count,
                              rs_error *err) {
    for (size_t i = 1; i < saves->count; i++) {
        const rs_run_entry *pair = &saves->items[i - 1];
        bool is_tie = pair[0].step == pair[1].step && i <= count;
        if (is_tie || !rs_saves_are_named_alike(pair[0].name, pair[1].name))
            return rs_fail(err, RS_EUSAGE,
                           "%s has both %s and %s, %s, so its newest checkpoints are in doubt; "
                           "give the path of each that you want",
                           run->folder, pair[0].name, pair[1].name,
                           is_tie ? "for one step" : "which may not be of one series");
    }
    return RS_OK;
}

/* ---- The steps that saves record. ---- */

bool rs_save_failure_is_fatal(rs_status status, const char *path) {
    return status == RS_ENOMEM ||
           (status == RS_EIO && (errno != EACCES || rs_path_is_bucket(path)));
}

rs_status rs_save_trainer_state(json_object **out, const rs_source *run, const char *folder,
                                rs_arena *scratch, rs_error *err) {
    const char *name;
    const char *path;
    struct stat found;
    bool exists;
    rs_file *file;
    *out = NULL;
    RS_TRY(rs_path_join(&name, folder, "trainer_state.json", scratch, err));
    RS_TRY(rs_source_stat(&exists, &found, run, name, err));
    if (!exists || !S_ISREG(found.st_mode))
        return RS_OK;
    RS_TRY(rs_path_join(&path, run->folder, name, scratch, err));
    rs_status status = rs_file_open(&file, run->disk, path, err);
    if (status == RS_OK)
        status = rs_json_load(out, file, scratch, err);
    *out = status == RS_OK ? *out : NULL;
    return rs_save_failure_is_fatal(status, path) ? status : RS_OK;
}

/* The step in a folder's trainer_state.json, or RS_UNKNOWN. */
static rs_status read_trainer_step(int64_t *out, const rs_source *run, const char *folder,
                                   rs_arena *scratch, rs_error *err) {
    json_object *state;
    RS_TRY(rs_save_trainer_state(&state, run, folder, scratch, err));
    if (!rs_json_integer(out, rs_json_get(state, "global_step")))
        *out = RS_UNKNOWN;
    return RS_OK;
}

typedef struct save_facts {
    enum {
        NO_SAVE,
        UNREADABLE,
        READABLE
    } kind;
    int64_t step; /* or RS_UNKNOWN */
} save_facts;

static rs_status read_facts(save_facts *out, const char *path, const rs_source *run,
                            rs_arena *scratch, rs_error *err) {
    rs_open_options options = *run->options;
    options.faults = NULL;
    options.reads_no_tensors = options.wants_weights_only = options.shares_options = true;
    rs_source source = {.disk = run->disk, .options = &options};
    *out = (save_facts){.kind = UNREADABLE, .step = RS_UNKNOWN};
    rs_status status = rs_source_read(&source, path, scratch, err);
    if (rs_save_failure_is_fatal(status, path))
        return status;
    if (status != RS_OK)
        return RS_OK;
    if (!source.metadata->format) {
        out->kind = source.file ? UNREADABLE : NO_SAVE;
        return RS_OK;
    }
    *out = (save_facts){.kind = READABLE, .step = source.metadata->run.step};
    if (out->step != RS_UNKNOWN || !rs_same(source.metadata->subformat, RS_LIGHTNING) ||
        !source.file)
        return RS_OK;
    /* Weights alone have no step to resume from, but Lightning records theirs all the same. */
    rs_torch_archive archive;
    RS_TRY(rs_torch_load_file(&archive, source.file, scratch, err));
    if (!rs_py_integer(&out->step, rs_py_get(archive.root, "global_step")))
        out->step = RS_UNKNOWN;
    return RS_OK;
}

rs_status rs_save_step(int64_t *out, const char *path, const rs_source *run, rs_arena *scratch,
                       rs_error *err) {
    save_facts found;
    RS_TRY(read_facts(&found, path, run, scratch, err));
    *out = found.step;
    return RS_OK;
}

/* Replaces the numbers in a series' names, which may be epochs, by the recorded steps, if all have
 * one and are in that order: a script's optimizer may count anew. */
static rs_status take_recorded_steps(bool *has_steps, rs_run_entries *saves, const rs_source *run,
                                     rs_error *err) {
    int64_t *steps;
    RS_NEW(steps, saves->count, run->metadata->arena, err);
    *has_steps = false;
    for (size_t i = 0; i < saves->count; i++) {
        const char *path = saves->items[i].path;
        RS_TRY_IN_SCRATCH(scratch, rs_save_step(&steps[i], path, run, &scratch, err));
        if (steps[i] == RS_UNKNOWN || (i > 0 && steps[i] >= steps[i - 1]))
            return RS_OK;
    }
    for (size_t i = 0; i < saves->count; i++)
        saves->items[i].step = steps[i];
    *has_steps = true;
    return RS_OK;
}

/* ---- Saves outside the series. ---- */

static rs_status add_save(rs_run_entries *saves, const rs_source *run, const char *name,
                          int64_t step, rs_error *err) {
    rs_run_entry entry = {.step = step, .name = name, .suffix = ""};
    RS_TRY(rs_path_join(&entry.path, run->folder, name, run->metadata->arena, err));
    RS_PUSH(*saves, entry, run->metadata->arena, err);
    return RS_OK;
}

static bool has_step(const rs_run_entries *saves, int64_t step) {
    RS_EACH (save, *saves)
        if (save->step == step)
            return true;
    return false;
}

/* Whether an entry is worth opening. Beside step folders, a file such as model.safetensors is part
 * of the checkpoint in the run folder itself. A link to the newest save is that save. */
static rs_status is_candidate(bool *out, const rs_source *run, const char *name, const char *newest,
                              bool takes_any_file, rs_error *err) {
    struct stat own;
    struct stat linked;
    bool is_suggestive = rs_matches_any(LATE_NAMES " " SAVE_NAMES, name, FNM_CASEFOLD);
    *out = false;
    if (rs_matches_any(LEFTOVERS, name, 0) ||
        (!is_suggestive && !(takes_any_file && may_be_save(name))))
        return RS_OK;
    RS_TRY(rs_source_stat(out, &own, run, name, err));
    *out = *out && (S_ISDIR(own.st_mode) || may_be_save(name));
    if (!*out || rs_path_is_bucket(run->folder))
        return RS_OK;
    bool exists;
    RS_TRY(rs_source_stat(&exists, &linked, run, newest, err));
    *out = !exists || own.st_ino != linked.st_ino || own.st_dev != linked.st_dev;
    return RS_OK;
}

/* Whether an entry is a folder that save_pretrained wrote. */
static rs_status is_export(bool *out, const rs_source *run, const char *name, rs_arena *scratch,
                           rs_error *err) {
    static const char *const configs[] = {"config.json", "adapter_config.json"};
    *out = false;
    for (size_t i = 0; i < RS_COUNT(configs) && !*out && !rs_matches_any(LEFTOVERS, name, 0); i++) {
        const char *path;
        struct stat found;
        RS_TRY(rs_path_join(&path, name, configs[i], scratch, err));
        RS_TRY(rs_source_stat(out, &found, run, path, err));
    }
    return RS_OK;
}

/* What an entry beside a series is. The step of a model under a name such as pretrained is not one
 * of this run. */
static rs_status read_other(save_facts *out, const rs_source *run, const char *name,
                            const char *newest, bool takes_any_file, rs_arena *scratch,
                            rs_error *err) {
    bool may_be_of_run;
    bool is_model = false;
    const char *path;
    *out = (save_facts){.kind = NO_SAVE};
    RS_TRY(read_trainer_step(&out->step, run, name, scratch, err));
    if (out->step != RS_UNKNOWN)
        return RS_OK;
    RS_TRY(is_candidate(&may_be_of_run, run, name, newest, takes_any_file, err));
    if (!may_be_of_run && !rs_matches_any(LATE_NAMES " " SAVE_NAMES, name, FNM_CASEFOLD))
        RS_TRY(is_export(&is_model, run, name, scratch, err));
    if (!may_be_of_run && !is_model)
        return RS_OK;
    RS_TRY(rs_path_join(&path, run->folder, name, scratch, err));
    RS_TRY(read_facts(out, path, run, scratch, err));
    if (!may_be_of_run && out->step != RS_UNKNOWN)
        *out = (save_facts){.kind = NO_SAVE, .step = RS_UNKNOWN};
    return RS_OK;
}

/* The saves beside a series that record a step, highest first, and with RS_UNKNOWN the unreadable
 * ones that may well be the newest. `exports` gets the models that record none. */
static rs_status list_others(rs_run_entries *out, rs_run_entries *exports,
                             const rs_run_entries *saves, const rs_source *run, bool takes_any_file,
                             rs_error *err) {
    *out = *exports = (rs_run_entries){0};
    RS_EACH (name, run->names) {
        save_facts found;
        bool is_in_series = false;
        RS_EACH (save, *saves)
            is_in_series |= rs_same(save->name, *name);
        if (is_in_series)
            continue;
        RS_TRY_IN_SCRATCH(scratch, read_other(&found, run, *name, saves->items[0].name,
                                              takes_any_file, &scratch, err));
        if (found.step != RS_UNKNOWN ||
            (found.kind == UNREADABLE && rs_matches_any(LATE_NAMES " *.ckpt", *name, FNM_CASEFOLD)))
            RS_TRY(add_save(out, run, *name, found.step, err));
        else if (found.kind == READABLE)
            RS_TRY(add_save(exports, run, *name, RS_UNKNOWN, err));
    }
    RS_SORT(*out, rs_by_step_descending);
    return RS_OK;
}

static rs_status note_stepless(rs_notes *notes, const rs_run_entries *others, rs_error *err) {
    RS_EACH (other, *others)
        if (other->step == RS_UNKNOWN)
            RS_TRY(rs_note_action(notes, err,
                                  "%s tells no step, so it does not count as a save of the run; "
                                  "give its path if you want it",
                                  other->path));
    return RS_OK;
}

/* A copy's file times may be in the order of the steps by chance, so the user is told. */
static rs_status note_earlier(rs_notes *notes, const rs_run_entries *others, rs_error *err) {
    RS_EACH (other, *others)
        if (rs_ends_with(other->name, ".ckpt"))
            return rs_note_action(notes, err,
                                  "%s has a lower step and an earlier file time, so it is passed "
                                  "over; if it is from a later run, give its path",
                                  other->path);
    return RS_OK;
}

/* One with the step of a save of the series is a copy of that. */
static rs_status refuse_later(const rs_run_entries *others, const rs_run_entries *saves,
                              const rs_run_entry *oldest, rs_error *err) {
    RS_EACH (other, *others)
        if (other->step > oldest->step && !has_step(saves, other->step))
            return rs_fail(err, RS_EUSAGE, "%s is at step %" PRId64 ", later than %s" RS_NAME_EACH,
                           other->path, other->step, oldest->path);
    return RS_OK;
}

rs_status rs_run_folder_check_others(rs_notes *notes, const rs_source *run,
                                     const rs_run_entries *saves, const rs_run_entry *oldest,
                                     rs_error *err) {
    rs_run_entries others;
    rs_run_entries exports;
    RS_TRY(list_others(&others, &exports, saves, run, false, err));
    RS_TRY(refuse_later(&others, saves, oldest, err));
    RS_TRY(note_stepless(notes, &others, err));
    return note_stepless(notes, &exports, err);
}

/* Adds the run's saves under other names to its series: last.pt repeats the newest named save,
 * unless the job names only its best ones or was stopped between two. */
static rs_status join_others(rs_run_entries *saves, const rs_run_entries *others, bool has_steps,
                             const rs_source *run, size_t count, rs_error *err) {
    RS_EACH (other, *others) {
        if (other->step == RS_UNKNOWN || !has_steps)
            return rs_fail(err, RS_EUSAGE,
                           "%s may be later than %s, but %s no step that can be read" RS_NAME_EACH,
                           other->path, saves->items[0].name,
                           other->step == RS_UNKNOWN ? "has" : "a save of that series has");
        if (rs_matches_any(RS_LAST_SAVES, other->name, 0) && !has_step(saves, other->step))
            RS_PUSH(*saves, *other, run->metadata->arena, err);
    }
    /* These come second for a step, as they may hold only weights. */
    RS_EACH (other, *others)
        if (rs_matches_any(RS_OWN_SAVES, other->name, 0) && !has_step(saves, other->step))
            RS_PUSH(*saves, *other, run->metadata->arena, err);
    RS_SORT(*saves, rs_by_step_descending);
    const rs_run_entry *oldest = &saves->items[rs_min(count, saves->count) - 1];
    return refuse_later(others, saves, oldest, err);
}

/* ---- Series. ---- */

/* Orders the saves that `saves` has by the numbers in their names, with those beside them. */
static rs_status order_by_names(rs_run_entries *saves, rs_run_entries *exports,
                                const rs_source *run, size_t count, rs_error *err) {
    rs_run_entries others;
    bool has_steps = false;
    RS_SORT(*saves, rs_by_step_descending);
    RS_TRY(refuse_doubt(saves, run, count, err));
    RS_TRY(list_others(&others, exports, saves, run, true, err));
    if (others.count > 0 || exports->count > 0)
        RS_TRY(take_recorded_steps(&has_steps, saves, run, err));
    /* Where no save records a step, model_final.pth is one of them, and not an export. */
    RS_EACH (model, *exports)
        if (!has_steps && rs_matches_any(LATE_NAMES, model->name, FNM_CASEFOLD))
            RS_PUSH(others, *model, run->metadata->arena, err);
    return join_others(saves, &others, has_steps, run, count, err);
}

rs_status rs_run_folder_named_saves(rs_run_entries *out, rs_notes *notes, const rs_source *run,
                                    size_t count, bool takes_bare_numbers, rs_error *err) {
    rs_run_entries lightnings = {0};
    rs_run_entries all;
    rs_run_entries others;
    rs_run_entries exports = {0};
    int64_t step;
    bool is_scripts = false;
    *out = (rs_run_entries){0};
    RS_EACH (name, run->names)
        if (may_be_save(*name) && rs_save_labelled_step(&step, *name))
            RS_TRY(add_save(out, run, *name, step, err));
    const char *outsiders = out->count > 0 ? RS_OWN_SAVES : NULL;
    RS_EACH (name, run->names)
        if (takes_bare_numbers && may_be_save(*name) && !rs_save_labelled_step(&step, *name) &&
            !rs_matches_any(outsiders, *name, 0) && find_bare_step(&step, *name))
            RS_TRY(add_save(out, run, *name, step, err));
    RS_EACH (save, *out)
        is_scripts |= !rs_ends_with(save->name, ".ckpt");
    if (!is_scripts)
        RS_TRY(rs_run_folder_lightning_saves(&lightnings, &all, run, count, err));
    if (lightnings.count > 0) {
        *out = lightnings;
        RS_TRY(list_others(&others, &exports, &all, run, true, err));
        RS_TRY(join_others(out, &others, true, run, count, err));
        RS_TRY(note_earlier(notes, &others, err));
    } else if (out->count > 0) {
        RS_TRY(order_by_names(out, &exports, run, count, err));
    }
    return note_stepless(notes, &exports, err);
}

rs_status rs_run_folder_step_folders(rs_run_entries *out, const rs_source *run, rs_error *err) {
    *out = (rs_run_entries){0};
    RS_EACH (name, run->names) {
        const char *number = *name + strcspn(*name, DIGITS);
        int64_t step;
        if (read_step(&step, number) && number[strspn(number, DIGITS)] == '\0' &&
            rs_file_has_role(rs_formats, *name, RS_FILE_STEP_FOLDER) &&
            !rs_matches_any("tmp-* abandoned-* " RS_CHECKPOINT_PREFIX "*", *name, 0))
            RS_TRY(add_save(out, run, *name, step, err));
    }
    RS_SORT(*out, rs_by_step_descending);
    return RS_OK;
}

rs_status rs_run_folder_newest(rs_run_entries *out, rs_notes *notes, const char *folder,
                               size_t count, const rs_open_options *options, rs_disk *disk,
                               rs_error *err) {
    rs_source run = {.disk = disk, .options = options};
    RS_TRY(rs_source_begin(&run, folder, notes->arena, err));
    RS_TRY(rs_run_folder_scan_finished(out, run.folder, &run.names, disk, notes->arena, err));
    bool has_top = false;
    if (out->count > 0)
        RS_TRY(rs_is_checkpoint(&has_top, run.folder, disk, notes->arena, err));
    if (has_top)
        RS_TRY(rs_run_folder_note_top(notes, &run, err));
    if (out->count == 0)
        RS_TRY(rs_run_folder_step_folders(out, &run, err));
    if (out->count >= count)
        return rs_run_folder_check_others(notes, &run, out, &out->items[count - 1], err);
    if (out->count == 0)
        RS_TRY(rs_run_folder_named_saves(out, notes, &run, count, true, err));
    if (out->count >= count)
        return RS_OK;
    if (out->count > 0)
        return rs_fail(err, RS_EUSAGE, "%s has %zu checkpoint(s), too few for --last %zu", folder,
                       out->count, count);
    rs_error_set(err, RS_EUSAGE,
                 "%s has no checkpoint whose name tells its step, as checkpoint-100 and "
                 "step=100.ckpt do",
                 folder);
    return rs_source_point_inside(&run, err)
               ? RS_EUSAGE
               : rs_advise(err, "; name the sources in place of --last");
}
