/* Lists a run's saves by the steps in their names, however its job names them, and sees that no
 * save under another name is passed over. */
#include "registry/run_folder.h"

#include "container/tools.h"
#include "container/torch_save.h"
#include "open.h"
#include "store/folder.h"

#include <ctype.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>

#define DIGITS "0123456789"
#define SAVE_SUFFIXES "*.ckpt *.pt *.pth *.bin *.safetensors *.pdparams *.h5 *.hdf5"
/* Accelerate's, and those of its examples. */
#define SAVE_FOLDERS "checkpoint_[0-9]* step_[0-9]* epoch_[0-9]*"
/* Beside these words, a bare number tells which part of one save a file is, or which run's. */
#define NO_STEPS "*rank* *shard* *part* *layer* *seed* *fold* *-of-*"
/* Names that claim to be a run's last save, and others that suggest a save of it. */
#define LATE_NAMES "*final* last* *[-_.]last* *latest* hpc_ckpt_*"
#define SAVE_NAMES "*best* *ckpt* *checkpoint* *step* *epoch* *interrupt*"
/* What a commit or a killed save leaves. */
#define LEFTOVERS ".* *.partial " RS_CHECKPOINT_PREFIX "[0-9]*.*"
/* A job gives these to saves of its own run. Any other name may be that of another model. */
#define LAST_SAVES "last.* last-v[0-9]*.*"
#define OWN_SAVES LAST_SAVES " latest.* final.* best.* on_exception.* hpc_ckpt_[0-9]*"
/* Lightning's global_step, unlike the value of a metric such as loss_step=0.25. */
#define NAMED_BY_STEP "step=[0-9]*.ckpt *-step=[0-9]*.ckpt"
#define NAME_EACH "; give the path of each checkpoint that you want"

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

/* The N of Lightning's -vN, or 0. */
static int64_t version_of(const char *name) {
    const char *end = name + stem_length(name);
    return rs_starts_with(end, "-v") ? strtoll(end + strlen("-v"), NULL, 10) : 0;
}

/* The number after a word for a step or, failing that, for an epoch. */
static bool find_labelled_step(int64_t *out, const char *name) {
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
    return stands_apart && !rs_matches_any(NO_STEPS, name, FNM_CASEFOLD) &&
           read_step(out, name + start);
}

static bool may_be_save(const char *name) {
    static const rs_file_role others[] = {
        RS_FILE_LOG,       RS_FILE_JOB_STATE, RS_FILE_RANDOM_STATE, RS_FILE_OPTIMIZER,
        RS_FILE_SCHEDULER, RS_FILE_SCALER,    RS_FILE_DATALOADER};
    for (size_t i = 0; i < RS_COUNT(others); i++)
        if (rs_file_has_role(rs_formats, name, others[i]))
            return false;
    return strchr(name, '.') ? rs_matches_any(SAVE_SUFFIXES, name, 0)
                             : rs_matches_any(SAVE_FOLDERS, name, 0);
}

/* Whether two names differ only in numbers, such as steps and losses. */
static bool are_named_alike(const char *a, const char *b) {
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
        if (is_tie || !are_named_alike(pair[0].name, pair[1].name))
            return rs_fail(err, RS_EUSAGE,
                           "%s has both %s and %s, %s, so its newest checkpoints are in doubt; "
                           "give the path of each that you want",
                           run->folder, pair[0].name, pair[1].name,
                           is_tie ? "for one step" : "which may not be of one series");
    }
    return RS_OK;
}

/* ---- The steps that saves record. ---- */

static bool is_forbidden(rs_status status, const char *path) {
    return status == RS_EIO && errno == EACCES && !rs_path_is_bucket(path);
}

/* The step in a folder's trainer_state.json, or RS_UNKNOWN. */
static rs_status read_trainer_step(int64_t *out, const rs_source *run, const char *folder,
                                   rs_arena *scratch, rs_error *err) {
    const char *name;
    const char *path;
    struct stat found;
    bool exists;
    rs_file *file;
    json_object *state = NULL;
    *out = RS_UNKNOWN;
    RS_TRY(rs_path_join(&name, folder, "trainer_state.json", scratch, err));
    RS_TRY(rs_source_stat(&exists, &found, run, name, err));
    if (!exists || !S_ISREG(found.st_mode))
        return RS_OK;
    RS_TRY(rs_path_join(&path, run->folder, name, scratch, err));
    rs_status status = rs_file_open(&file, run->disk, path, err);
    if (is_forbidden(status, path))
        return RS_OK;
    if (status == RS_OK)
        status = rs_json_load(&state, file, scratch, err);
    if (status == RS_EIO || status == RS_ENOMEM)
        return status;
    if (status != RS_OK || !rs_json_integer(out, rs_json_get(state, "global_step")))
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
    if (status == RS_ENOMEM || (status == RS_EIO && !is_forbidden(status, path)))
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

/* Replaces the numbers in a series' names, which may be epochs or metrics, by the recorded steps,
 * if all have one. Only Lightning's outrank the names' order: a script's optimizer may count anew.
 */
static rs_status take_recorded_steps(bool *has_steps, rs_run_entries *saves, const rs_source *run,
                                     rs_error *err) {
    int64_t *steps;
    RS_NEW(steps, saves->count, run->metadata->arena, err);
    *has_steps = false;
    for (size_t i = 0; i < saves->count; i++) {
        const rs_run_entry *save = &saves->items[i];
        save_facts found = {.step = save->step};
        if (!rs_matches_any(NAMED_BY_STEP, save->name, 0))
            RS_TRY_IN_SCRATCH(scratch, read_facts(&found, save->path, run, &scratch, err));
        steps[i] = found.step;
        if (found.step == RS_UNKNOWN ||
            (i > 0 && steps[i] >= steps[i - 1] && !rs_ends_with(save->name, ".ckpt")))
            return RS_OK;
    }
    for (size_t i = 0; i < saves->count; i++)
        saves->items[i].step = steps[i];
    RS_SORT(*saves, rs_by_step_descending);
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

/* The saves beside a series that record a step, and with RS_UNKNOWN those that do not but may well
 * be the newest. Highest step first. */
static rs_status list_others(rs_run_entries *out, const rs_run_entries *saves, const rs_source *run,
                             bool takes_any_file, rs_error *err) {
    *out = (rs_run_entries){0};
    RS_EACH (name, run->names) {
        save_facts found = {.kind = NO_SAVE};
        bool is_in_series = false;
        bool is_opened = false;
        RS_EACH (save, *saves)
            is_in_series |= rs_same(save->name, *name);
        if (is_in_series)
            continue;
        RS_TRY_IN_SCRATCH(scratch, read_trainer_step(&found.step, run, *name, &scratch, err));
        if (found.step == RS_UNKNOWN)
            RS_TRY(is_candidate(&is_opened, run, *name, saves->items[0].name, takes_any_file, err));
        if (is_opened) {
            const char *path;
            RS_TRY(rs_path_join(&path, run->folder, *name, run->metadata->arena, err));
            RS_TRY_IN_SCRATCH(scratch, read_facts(&found, path, run, &scratch, err));
        }
        if (found.step != RS_UNKNOWN ||
            (found.kind != NO_SAVE && rs_matches_any(LATE_NAMES, *name, FNM_CASEFOLD)) ||
            (found.kind == UNREADABLE && rs_ends_with(*name, ".ckpt")))
            RS_TRY(add_save(out, run, *name, found.step, err));
    }
    RS_SORT(*out, rs_by_step_descending);
    return RS_OK;
}

/* One with the step of a save of the series is a copy of that. */
static rs_status refuse_later(const rs_run_entries *others, const rs_run_entries *saves,
                              const rs_run_entry *oldest, rs_error *err) {
    RS_EACH (other, *others)
        if (other->step > oldest->step && !has_step(saves, other->step))
            return rs_fail(err, RS_EUSAGE, "%s is at step %" PRId64 ", later than %s" NAME_EACH,
                           other->path, other->step, oldest->path);
    return RS_OK;
}

rs_status rs_run_folder_check_others(rs_notes *notes, const rs_source *run,
                                     const rs_run_entries *saves, const rs_run_entry *oldest,
                                     rs_error *err) {
    rs_run_entries others;
    RS_TRY(list_others(&others, saves, run, false, err));
    RS_TRY(refuse_later(&others, saves, oldest, err));
    RS_EACH (other, others)
        if (other->step == RS_UNKNOWN)
            RS_TRY(rs_note_action(notes, err,
                                  "%s tells no step, so it does not count as a save of the run; "
                                  "give its path if you want it",
                                  other->path));
    return RS_OK;
}

static bool is_last(const rs_run_entry *save) {
    return rs_matches_any(LAST_SAVES, save->name, 0);
}

/* A second run in the folder gets -v1 for each name that is taken, and may have fewer steps than
 * the first. The wanted saves are its own if it reached the highest step, and if each earlier run's
 * last.ckpt lies before them. */
static rs_status refuse_two_runs(const rs_run_entries *others, const rs_run_entries *saves,
                                 const rs_run_entry *oldest, rs_error *err) {
    const rs_run_entry *latest = NULL;
    RS_EACH (other, *others)
        if (is_last(other) && version_of(other->name) > (latest ? version_of(latest->name) : 0))
            latest = other;
    RS_EACH (save, *saves)
        if (version_of(save->name) > (latest ? version_of(latest->name) : 0))
            latest = save;
    if (!latest)
        return RS_OK;
    const rs_run_entry *earlier = NULL;
    RS_EACH (other, *others)
        if (is_last(other) && other != latest && other->step >= oldest->step)
            earlier = other;
    if (latest->step < saves->items[0].step)
        earlier = saves->items;
    else if (!is_last(latest) && oldest != latest)
        earlier = oldest;
    if (!earlier)
        return RS_OK;
    return rs_fail(err, RS_EUSAGE, "%s may be of another run than %s, and saved after it" NAME_EACH,
                   latest->path, earlier->name);
}

/* Adds the run's saves under other names to its series: last.ckpt repeats the newest named save,
 * unless the job names only its best ones or was stopped between two. */
static rs_status join_others(rs_run_entries *saves, const rs_run_entries *others, bool has_steps,
                             const rs_source *run, size_t count, rs_error *err) {
    RS_EACH (other, *others) {
        if (other->step == RS_UNKNOWN || !has_steps)
            return rs_fail(err, RS_EUSAGE,
                           "%s may be later than %s, but %s no step that can be read" NAME_EACH,
                           other->path, saves->items[0].name,
                           other->step == RS_UNKNOWN ? "has" : "a save of that series has");
        if (is_last(other) && !has_step(saves, other->step))
            RS_PUSH(*saves, *other, run->metadata->arena, err);
    }
    /* These come second for a step, as they may hold only weights. */
    RS_EACH (other, *others)
        if (rs_matches_any(OWN_SAVES, other->name, 0) && !has_step(saves, other->step))
            RS_PUSH(*saves, *other, run->metadata->arena, err);
    RS_SORT(*saves, rs_by_step_descending);
    const rs_run_entry *oldest = &saves->items[rs_min(count, saves->count) - 1];
    RS_TRY(refuse_two_runs(others, saves, oldest, err));
    return refuse_later(others, saves, oldest, err);
}

/* ---- Series. ---- */

rs_status rs_run_folder_named_saves(rs_run_entries *out, const rs_source *run, size_t count,
                                    bool takes_bare_numbers, rs_error *err) {
    rs_run_entries others;
    int64_t step;
    bool has_steps = false;
    *out = (rs_run_entries){0};
    RS_EACH (name, run->names)
        if (may_be_save(*name) && find_labelled_step(&step, *name))
            RS_TRY(add_save(out, run, *name, step, err));
    const char *outsiders = out->count > 0 ? OWN_SAVES : NULL;
    RS_EACH (name, run->names)
        if (takes_bare_numbers && may_be_save(*name) && !find_labelled_step(&step, *name) &&
            !rs_matches_any(outsiders, *name, 0) && find_bare_step(&step, *name))
            RS_TRY(add_save(out, run, *name, step, err));
    if (out->count == 0)
        return RS_OK;
    RS_SORT(*out, rs_by_step_descending);
    RS_TRY(list_others(&others, out, run, true, err));
    if (others.count > 0 || rs_ends_with(out->items[0].name, ".ckpt"))
        RS_TRY(take_recorded_steps(&has_steps, out, run, err));
    RS_TRY(refuse_doubt(out, run, count, err));
    return join_others(out, &others, has_steps, run, count, err);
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
    if (out->count == 0)
        RS_TRY(rs_run_folder_step_folders(out, &run, err));
    if (out->count >= count)
        return rs_run_folder_check_others(notes, &run, out, &out->items[count - 1], err);
    if (out->count == 0)
        RS_TRY(rs_run_folder_named_saves(out, &run, count, true, err));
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
