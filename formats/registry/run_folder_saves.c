/* Lists a run's saves by the steps in their names, however its job names them. */
#include "registry/run_folder.h"

#include "container/tools.h"
#include "container/torch_save.h"
#include "open.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>

#define DIGITS "0123456789"
#define SAVE_SUFFIXES "*.ckpt *.pt *.pth *.bin *.safetensors *.pdparams *.h5 *.hdf5"
/* Accelerate's, and those of its examples. */
#define SAVE_FOLDERS "checkpoint_[0-9]* step_[0-9]* epoch_[0-9]*"
/* Beside these words, a bare number tells which part of one save a file is, or which run's. */
#define NO_STEPS "*rank* *shard* *part* *layer* *seed* *fold* *-of-*"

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
static rs_status refuse_doubt(const rs_run_entries *saves, const rs_run_query *query,
                              rs_error *err) {
    for (size_t i = 1; i < saves->count; i++) {
        const rs_run_entry *pair = &saves->items[i - 1];
        bool is_tie = pair[0].step == pair[1].step && i <= query->count;
        if (is_tie || !are_named_alike(pair[0].name, pair[1].name))
            return rs_fail(err, RS_EUSAGE,
                           "%s has both %s and %s, %s, so its newest checkpoints are in doubt; "
                           "give the path of each that you want",
                           query->folder, pair[0].name, pair[1].name,
                           is_tie ? "for one step" : "which may not be of one series");
    }
    return RS_OK;
}

static rs_status read_recorded_step(int64_t *out, const char *path, const rs_run_query *query,
                                    rs_arena *scratch, rs_error *err) {
    rs_open_options options = *query->options;
    options.faults = NULL;
    options.reads_no_tensors = options.wants_weights_only = true;
    rs_source source = {.disk = query->disk, .options = &options};
    RS_TRY(rs_source_read(&source, path, scratch, err));
    *out = source.metadata->run.step;
    if (*out != RS_UNKNOWN || !rs_same(source.metadata->subformat, RS_LIGHTNING) || !source.file)
        return RS_OK;
    /* Weights alone have no step to resume from, but Lightning records theirs all the same. */
    rs_torch_archive archive;
    RS_TRY(rs_torch_load_file(&archive, source.file, scratch, err));
    if (!rs_py_integer(out, rs_py_get(archive.root, "global_step")))
        *out = RS_UNKNOWN;
    return RS_OK;
}

/* last.ckpt repeats the newest named save, unless the job names only its best ones. A second run in
 * the folder writes last-v1.ckpt. */
static rs_status add_last(rs_run_entries *saves, const rs_run_query *query, const rs_names *names,
                          rs_arena *arena, rs_error *err) {
    const char *patterns = "last.* last-v[0-9]*.* latest.*";
    rs_run_entry last = {.suffix = ""};
    size_t count = 0;
    int64_t newest;
    RS_EACH (name, *names) {
        rs_run_entry entry = {.name = *name, .suffix = ""};
        if (!rs_matches_any(patterns, *name, 0) || !may_be_save(*name))
            continue;
        RS_TRY(rs_path_join(&entry.path, query->folder, *name, arena, err));
        RS_TRY_IN_SCRATCH(scratch,
                          read_recorded_step(&entry.step, entry.path, query, &scratch, err));
        last = count++ == 0 || entry.step > last.step ? entry : last;
    }
    if (count == 0 || last.step == RS_UNKNOWN)
        return RS_OK;
    RS_TRY_IN_SCRATCH(scratch,
                      read_recorded_step(&newest, saves->items[0].path, query, &scratch, err));
    if (newest == RS_UNKNOWN || last.step <= newest)
        return RS_OK;
    if (count > 1)
        return rs_fail(err, RS_EUSAGE,
                       "%s is later than %s, but may be of another run in that folder; give the "
                       "path of each checkpoint that you want",
                       last.path, saves->items[0].name);
    RS_PUSH(*saves, last, arena, err);
    memmove(saves->items + 1, saves->items, (saves->count - 1) * sizeof last);
    saves->items[0] = last;
    return RS_OK;
}

static rs_status add_save(rs_run_entries *saves, const char *folder, const char *name, int64_t step,
                          rs_arena *arena, rs_error *err) {
    rs_run_entry entry = {.step = step, .name = name, .suffix = ""};
    RS_TRY(rs_path_join(&entry.path, folder, name, arena, err));
    RS_PUSH(*saves, entry, arena, err);
    return RS_OK;
}

rs_status rs_run_folder_named_saves(rs_run_entries *out, const rs_run_query *query,
                                    const rs_names *names, bool takes_bare_numbers, rs_arena *arena,
                                    rs_error *err) {
    int64_t step;
    *out = (rs_run_entries){0};
    RS_EACH (name, *names)
        if (may_be_save(*name) && (find_labelled_step(&step, *name) ||
                                   (takes_bare_numbers && find_bare_step(&step, *name))))
            RS_TRY(add_save(out, query->folder, *name, step, arena, err));
    RS_SORT(*out, rs_by_step_descending);
    RS_TRY(refuse_doubt(out, query, err));
    return out->count > 0 ? add_last(out, query, names, arena, err) : RS_OK;
}

rs_status rs_run_folder_saves(rs_run_entries *out, const rs_run_query *query, rs_arena *arena,
                              rs_error *err) {
    rs_names names;
    RS_TRY(rs_folder_list(&names, query->disk, query->folder, arena, err));
    RS_TRY(rs_run_folder_scan_finished(out, query->folder, &names, query->disk, arena, err));
    if (out->count > 0)
        return RS_OK;
    RS_EACH (name, names) {
        const char *number = *name + strcspn(*name, DIGITS);
        int64_t step;
        if (read_step(&step, number) && number[strspn(number, DIGITS)] == '\0' &&
            rs_file_has_role(rs_formats, *name, RS_FILE_STEP_FOLDER) &&
            !rs_matches_any("tmp-* abandoned-* " RS_CHECKPOINT_PREFIX "*", *name, 0))
            RS_TRY(add_save(out, query->folder, *name, step, arena, err));
    }
    RS_SORT(*out, rs_by_step_descending);
    return out->count > 0 ? RS_OK : rs_run_folder_named_saves(out, query, &names, true, arena, err);
}
