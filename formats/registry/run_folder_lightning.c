/* Orders Lightning's saves by the steps that they record, and tells two runs in one folder apart by
 * what its checkpoint callbacks record and by the files' times. */
#include "container/tools.h"
#include "container/torch_save.h"
#include "run_folder_saves.h"

#include <fnmatch.h>

/* Lightning's global_step, unlike the value of a metric such as loss_step=0.25. */
#define NAMED_BY_STEP "step=[0-9]*.ckpt *-step=[0-9]*.ckpt"

typedef struct lightning_save {
    rs_run_entry entry;
    bool is_opened;
    bool is_in_doubt; /* not wanted, but it may be of a later run with fewer steps */
    struct timespec modified;
    /* The rest is known only of a readable file, and not of a sharded save's folder. */
    bool has_digest;
    uint32_t digest; /* of the weights */
    bool has_optimizer;
    const char *dirpath; /* of its first checkpoint callback, or NULL */
    rs_names written;    /* a name that each such callback has given */
    rs_names kept;       /* all that those with a monitor have given and not deleted */
} lightning_save;

typedef RS_ARRAY(lightning_save) lightning_saves;

static rs_status add_base_name(rs_names *names, const rs_py *path, rs_arena *arena, rs_error *err) {
    const char *name = rs_py_string(path);
    if (!name || !*name)
        return RS_OK;
    for (const char *at = name; *at; at++)
        name = *at == '/' || *at == '\\' ? at + 1 : name;
    RS_TRY(rs_arena_printf(&name, arena, err, "%s", name));
    RS_PUSH(*names, name, arena, err);
    return RS_OK;
}

/* Reads the pickle alone. Leaves a save as it is unless Lightning wrote it. */
static rs_status read_file(lightning_save *save, const rs_source *run, rs_arena *scratch,
                           rs_error *err) {
    rs_arena *arena = run->metadata->arena;
    rs_file *file;
    rs_torch_archive archive;
    int64_t step;
    RS_TRY(rs_file_open(&file, run->disk, save->entry.path, err));
    RS_TRY(rs_torch_load_file(&archive, file, scratch, err));
    const rs_py *weights = rs_py_get(archive.root, "state_dict");
    const rs_py *callbacks = rs_py_get(archive.root, "callbacks");
    if (!weights || !rs_py_get(archive.root, RS_LIGHTNING_VERSION) ||
        !rs_py_integer(&step, rs_py_get(archive.root, "global_step")) || step < 0)
        return RS_OK;
    save->entry.step = step;
    save->has_optimizer = rs_py_length(rs_py_get(archive.root, "optimizer_states")) > 0;
    for (size_t i = 0; i < rs_py_length(callbacks); i++) {
        const rs_py *state = rs_py_at(callbacks, i);
        const rs_py *best = rs_py_get(state, "best_k_models");
        const char *dirpath = rs_py_string(rs_py_get(state, "dirpath"));
        if (dirpath && !save->dirpath)
            RS_TRY(rs_arena_printf(&save->dirpath, arena, err, "%s", dirpath));
        RS_TRY(add_base_name(&save->written, rs_py_get(state, "best_model_path"), arena, err));
        for (size_t k = 0; best && best->kind == RS_PY_DICT && k < rs_py_length(best); k++)
            RS_TRY(add_base_name(&save->kept, rs_py_key_at(best, k), arena, err));
    }
    RS_TRY(rs_torch_digest(&save->digest, &archive, weights, err));
    save->has_digest = true;
    return RS_OK;
}

/* Damage is reported later, if the save is taken or may be the newest. */
static rs_status open_save(lightning_save *save, const rs_source *run, rs_error *err) {
    struct stat found;
    bool exists;
    save->is_opened = true;
    RS_TRY(rs_source_stat(&exists, &found, run, save->entry.name, err));
    if (!exists || (S_ISDIR(found.st_mode) && save->entry.step != RS_UNKNOWN))
        return RS_OK;
    rs_arena scratch = {0};
    rs_status status = S_ISDIR(found.st_mode)
                           ? rs_save_step(&save->entry.step, save->entry.path, run, &scratch, err)
                           : read_file(save, run, &scratch, err);
    bool is_fatal = rs_save_failure_is_fatal(status, save->entry.path);
    rs_arena_free(&scratch);
    return is_fatal ? status : RS_OK;
}

static bool is_last(const lightning_save *save) {
    return rs_matches_any(RS_LAST_SAVES, save->entry.name, 0);
}

/* Of the saves of one step, the first stands for all. */
static int by_preference(const void *left, const void *right) {
    const lightning_save *a = left;
    const lightning_save *b = right;
    if (a->entry.step != b->entry.step)
        return rs_by_step_descending(&a->entry, &b->entry);
    if (a->has_optimizer != b->has_optimizer)
        return b->has_optimizer - a->has_optimizer;
    return is_last(a) != is_last(b) ? is_last(a) - is_last(b)
                                    : strcmp(b->entry.name, a->entry.name);
}

/* A file whose name has its step is opened only if that is one of the highest `count` + 1. */
static rs_status list_saves(lightning_saves *out, const rs_source *run, size_t count,
                            rs_error *err) {
    rs_arena *arena = run->metadata->arena;
    RS_EACH (name, run->names) {
        lightning_save save = {.entry = {.name = *name, .suffix = ""}};
        bool is_labelled = rs_save_labelled_step(&save.entry.step, *name);
        if (!rs_matches_any("[!.]*.ckpt final.pt final.pth", *name, 0) ||
            (!is_labelled && rs_matches_any(RS_NO_STEPS, *name, FNM_CASEFOLD)))
            continue;
        RS_TRY(rs_path_join(&save.entry.path, run->folder, *name, arena, err));
        if (!is_labelled || !rs_matches_any(NAMED_BY_STEP, *name, 0)) {
            save.entry.step = RS_UNKNOWN;
            RS_TRY(open_save(&save, run, err));
        }
        if (save.entry.step != RS_UNKNOWN)
            RS_PUSH(*out, save, arena, err);
    }
    RS_SORT(*out, by_preference);
    size_t steps = 0;
    RS_EACH (save, *out) {
        steps += save == out->items || save->entry.step != save[-1].entry.step;
        if (steps - 1 <= count && !save->is_opened)
            RS_TRY(open_save(save, run, err));
    }
    RS_SORT(*out, by_preference);
    return RS_OK;
}

static bool has_name(const rs_names *names, const char *wanted, bool or_alike) {
    RS_EACH (name, *names)
        if (or_alike ? rs_saves_are_named_alike(*name, wanted) : rs_same(*name, wanted))
            return true;
    return false;
}

/* Whether the newest save may be a file such as pretrained.ckpt, brought from another folder. */
static bool may_be_brought(const lightning_save *newest, const lightning_save *save) {
    int64_t step;
    return save->dirpath && !rs_same(save->dirpath, newest->dirpath) &&
           !rs_matches_any(RS_OWN_SAVES, newest->entry.name, 0) &&
           !rs_save_labelled_step(&step, newest->entry.name);
}

/* Whether the callbacks that wrote the newest save do not know this one. They also forget the file
 * that their run resumed from, which they never delete. */
static bool is_stranger(const lightning_save *save, const lightning_save *newest) {
    const char *name = save->entry.name;
    if (has_name(&newest->kept, name, false))
        return false;
    if (has_name(&save->kept, name, false) && has_name(&newest->kept, name, true))
        return true;
    if (has_name(&save->written, name, true) && newest->written.count > 0 &&
        !has_name(&newest->written, name, true))
        return true;
    return may_be_brought(newest, save) && !has_name(&newest->written, newest->entry.name, true);
}

/* The first save with the highest -vN, which Lightning adds to a name that is taken. NULL if none
 * has one. */
static lightning_save *find_last_version(const lightning_saves *saves, const rs_names *ignored) {
    lightning_save *latest = NULL;
    int64_t highest = 0;
    RS_EACH (save, *saves) {
        int64_t version = rs_save_version(save->entry.name);
        if (has_name(ignored, save->entry.name, false) || version == 0)
            continue;
        if (version > highest ||
            (version == highest && save->entry.step == latest->entry.step && is_last(save)))
            latest = save;
        highest = version > highest ? version : highest;
    }
    return latest;
}

static rs_status refuse_other_run(const lightning_save *save, const lightning_save *other,
                                  rs_error *err) {
    return rs_fail(err, RS_EUSAGE, "%s may be of another run than %s" RS_NAME_EACH,
                   save->entry.path, other->entry.name);
}

/* A second run in the folder may have fewer steps than the first. The saves from step `oldest` on
 * are its own if it reached the highest step, and if each earlier run's last.ckpt lies before them.
 * The versions that one callback keeps with save_top_k are no sign of a second run. */
static rs_status check_versions(lightning_saves *saves, const lightning_save *newest,
                                const rs_run_entry *oldest, rs_error *err) {
    lightning_save *latest = find_last_version(saves, &newest->kept);
    if (!latest)
        return RS_OK;
    if (latest->entry.step < oldest->step && !is_last(latest)) {
        latest->is_in_doubt = true;
        return RS_OK;
    }
    if (latest->entry.step < newest->entry.step)
        return refuse_other_run(latest, newest, err);
    RS_EACH (save, *saves)
        if (save != latest && save->entry.step >= oldest->step &&
            (is_last(latest) ? is_last(save) : save->entry.step < latest->entry.step))
            return refuse_other_run(latest, save, err);
    return RS_OK;
}

static bool is_before(const lightning_save *a, const lightning_save *b) {
    return a->modified.tv_sec != b->modified.tv_sec ? a->modified.tv_sec < b->modified.tv_sec
                                                    : a->modified.tv_nsec < b->modified.tv_nsec;
}

/* Whether the saves from step `oldest` on were written after all others. A copy has new times,
 * which tell nothing: it shows by equal times, or by a -vN that is older than the name that was
 * taken. */
static bool times_follow_steps(const lightning_saves *saves, int64_t oldest) {
    RS_EACH (a, *saves) {
        RS_EACH (b, *saves) {
            if (a->entry.step < oldest && b->entry.step >= oldest && !is_before(a, b))
                return false;
            if (a->entry.step == b->entry.step && is_before(a, b) && !is_last(a) &&
                rs_save_version(a->entry.name) > rs_save_version(b->entry.name) &&
                rs_saves_are_named_alike(a->entry.name, b->entry.name))
                return false;
        }
    }
    return true;
}

/* A resumed run, a rollback and a longer second run leave the same names and callback states as a
 * shorter second run. The files' times tell them apart, unless last.ckpt is at a lower step. */
static rs_status settle_doubts(lightning_saves *saves, const rs_run_entry *oldest,
                               const rs_source *run, rs_error *err) {
    const lightning_save *doubted = NULL;
    const lightning_save *last = NULL;
    RS_EACH (save, *saves) {
        doubted = !doubted && save->is_in_doubt ? save : doubted;
        last = !last && is_last(save) ? save : last;
    }
    if (!doubted)
        return RS_OK;
    RS_EACH (save, *saves) {
        struct stat found;
        bool exists;
        RS_TRY(rs_source_stat(&exists, &found, run, save->entry.name, err));
        save->modified = exists ? found.st_mtim : (struct timespec){0};
    }
    if ((last && last->entry.step < oldest->step) || !times_follow_steps(saves, oldest->step))
        return refuse_other_run(doubted, saves->items, err);
    return RS_OK;
}

/* An earlier run's saves may lie before step `oldest`, if a -vN or the times show which run came
 * later. */
static rs_status check_one_run(lightning_saves *saves, const rs_run_entry *oldest,
                               const rs_source *run, rs_error *err) {
    rs_arena *arena = run->metadata->arena;
    lightning_save newest = saves->items[0];
    const lightning_save *latest = find_last_version(saves, &(rs_names){0});
    bool is_later_run = latest && latest->entry.step == newest.entry.step;
    /* At one step, a callback's file does not know those of the callbacks after it. */
    newest.kept = newest.written = (rs_names){0};
    for (size_t i = 0; i < saves->count && saves->items[i].entry.step == newest.entry.step; i++) {
        RS_EACH (name, saves->items[i].kept)
            RS_PUSH(newest.kept, *name, arena, err);
        RS_EACH (name, saves->items[i].written)
            RS_PUSH(newest.written, *name, arena, err);
    }
    for (size_t i = 1; i < saves->count; i++) {
        lightning_save *save = &saves->items[i];
        const lightning_save *before = save - 1;
        bool is_wanted = save->entry.step >= oldest->step;
        if (!is_wanted && is_later_run)
            break;
        bool is_rival =
            save->entry.step == before->entry.step &&
            (save->has_digest && before->has_digest
                 ? save->digest != before->digest
                 : is_wanted && rs_saves_are_named_alike(save->entry.name, before->entry.name));
        if (is_rival && is_wanted)
            return rs_fail(err, RS_EUSAGE, "%s has both %s and %s for one step" RS_NAME_EACH,
                           run->folder, before->entry.name, save->entry.name);
        bool is_unknown = save->entry.step < newest.entry.step && is_stranger(save, &newest);
        if (is_unknown && (is_wanted || may_be_brought(&newest, save)))
            return refuse_other_run(save, &newest, err);
        save->is_in_doubt = is_rival || is_unknown;
    }
    RS_TRY(check_versions(saves, &newest, oldest, err));
    return settle_doubts(saves, oldest, run, err);
}

rs_status rs_run_folder_lightning_saves(rs_run_entries *out, rs_run_entries *all,
                                        const rs_source *run, size_t count, rs_error *err) {
    lightning_saves saves = {0};
    *out = *all = (rs_run_entries){0};
    RS_TRY(list_saves(&saves, run, count, err));
    RS_EACH (save, saves)
        if (save == saves.items || save->entry.step != save[-1].entry.step)
            RS_PUSH(*out, save->entry, run->metadata->arena, err);
    if (saves.count == 0 || out->count == 0)
        return RS_OK;
    RS_TRY(check_one_run(&saves, &out->items[rs_min(count, out->count) - 1], run, err));
    /* The caller reports the rest, as only their times speak against them. */
    RS_EACH (save, saves)
        if (!save->is_in_doubt)
            RS_PUSH(*all, save->entry, run->metadata->arena, err);
    return RS_OK;
}
