/* What a script saves without a Trainer, by paddle.save or Model.save: NAME.pdparams with or
 * without a .pdopt file, or one file that nests both state dicts among other entries. The names and
 * those entries become a record, which gives a target of one rank the same files. */
#include "hybrid.h"

#include "checkpoint/file_names.h"

#define WEIGHTS_SUFFIX ".pdparams"
#define OPTIMIZER_SUFFIX ".pdopt"
#define RECORD_NAME "paddle_save.record"

/* Other formats' tensors, and a Trainer's files for several ranks or for adapters. */
#define FOREIGN_FILES                                                                              \
    "*.safetensors* *.distcp *.metadata .metadata pytorch_model* model_state training_args.bin "   \
    "model_state?*.pdparams* ?*model_state*.pdparams* optimizer.?*.pdopt"
/* Beside these, model_state.pdparams is a Trainer's or save_pretrained's. */
#define TRAINER_FILES "config.json trainer_state.* " RS_SCHEDULER_NAME
#define SIDE_FILES RS_SCHEDULER_NAME " " RS_SCALER_NAME " ema.* ema[_-]* *[._-]ema.* .*"

static bool has_any(const rs_names *names, const char *patterns) {
    RS_EACH (name, *names)
        if (rs_matches_any(patterns, *name, 0))
            return true;
    return false;
}

/* Counts the state dicts with a suffix, and gives the last. */
static size_t count_saves(const char **last, const rs_names *names, const char *suffix) {
    size_t count = 0;
    RS_EACH (name, *names) {
        if (!rs_ends_with(*name, suffix) || rs_matches_any(SIDE_FILES, *name, 0))
            continue;
        *last = *name;
        count++;
    }
    return count;
}

static const char *base_name(const char *path) {
    return strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
}

bool rs_is_script_save(const rs_source *source) {
    const char *name;
    if (source->file) {
        name = base_name(source->file->path);
        return rs_ends_with(name, WEIGHTS_SUFFIX) && !strstr(name, "model_state");
    }
    if (count_saves(&name, &source->names, WEIGHTS_SUFFIX) == 0 ||
        has_any(&source->names, FOREIGN_FILES))
        return false;
    return !rs_source_has(source, "model_state.pdparams") ||
           (!has_any(&source->names, TRAINER_FILES) && !rs_paddle_is_step_folder(source));
}

/* ---- Reading. ---- */

/* The optimizer has the weights' name, unless each is the only one of its kind. */
static rs_status choose_files(rs_script_save *save, rs_source *source, rs_error *err) {
    rs_arena *arena = source->metadata->arena;
    const char **weights = &save->files[RS_WEIGHTS_FILE];
    const char *optimizer = NULL;
    const char *namesake;
    rs_names names;
    RS_TRY(rs_source_list(&names, source, NULL, err));
    size_t models = count_saves(weights, &names, WEIGHTS_SUFFIX);
    if (source->file)
        *weights = base_name(source->file->path);
    else if (models > 1)
        return rs_fail(err, RS_EUSAGE,
                       "%s holds %zu saves of paddle.save; give the file of one, such as %s/%s",
                       source->folder, models, source->folder, *weights);
    if (count_saves(&optimizer, &names, OPTIMIZER_SUFFIX) > 1 || models > 1)
        optimizer = NULL;
    RS_TRY(rs_arena_printf(&namesake, arena, err, "%.*s" OPTIMIZER_SUFFIX,
                           (int)(strlen(*weights) - strlen(WEIGHTS_SUFFIX)), *weights));
    RS_EACH (name, names)
        optimizer = rs_same(*name, namesake) ? namesake : optimizer;
    save->files[RS_OPTIMIZER_FILE] = optimizer;
    if (strlen(*weights) >= sizeof(rs_label) ||
        (optimizer && strlen(optimizer) >= sizeof(rs_label)))
        return rs_fail(err, RS_EUNSUPPORTED, "%s/%s: the save's file names are too long",
                       source->folder, *weights);
    if (!source->file)
        return RS_OK;
    RS_TRY(rs_map_put(&source->opened, *weights, 0, arena, err));
    return rs_source_describe(source, NULL, err);
}

/* The kind of state dict that a value is, or -1. */
static int kind_of_dict(const rs_py *dict) {
    int kind = -1;
    for (size_t i = 0; rs_py_key_at(dict, i); i++) {
        const char *key = rs_py_string(rs_py_key_at(dict, i));
        if (rs_is_accumulator(key, rs_py_at(dict, i)) && !rs_ends_with(key, ".w_0") &&
            !rs_ends_with(key, ".b_0"))
            return RS_OPTIMIZER_FILE;
        if (rs_same(key, RS_SCHEDULER_KEY) || rs_same(key, RS_MASTERS_KEY))
            return RS_OPTIMIZER_FILE;
        kind = key && rs_py_tensor(rs_py_at(dict, i)) ? RS_WEIGHTS_FILE : kind;
    }
    return kind;
}

/* Finds the entry with a kind of state dict: the only one, or the one with a usual key. */
static rs_status find_key(const char **out, const rs_py *top, int kind, const char *path,
                          rs_arena *arena, rs_error *err) {
    static const char *const usual[] = {
        [RS_WEIGHTS_FILE] = "model state_dict model_state_dict model_state net",
        [RS_OPTIMIZER_FILE] = "optimizer optimizer_state_dict optim opt",
    };
    const char *found = NULL;
    const char *rival = NULL;
    for (size_t i = 0; rs_py_key_at(top, i); i++) {
        const char *key = rs_py_string(rs_py_key_at(top, i));
        if (!key || kind_of_dict(rs_py_at(top, i)) != kind)
            continue;
        if (rs_matches_any(usual[kind], key, 0))
            return rs_arena_printf(out, arena, err, "%s", key);
        rival = found;
        found = key;
    }
    if (rival && kind == RS_WEIGHTS_FILE)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s nests several models, such as '%s' and '%s'; save each in a file of its "
                       "own",
                       path, rival, found);
    return found && !rival ? rs_arena_printf(out, arena, err, "%s", found) : RS_OK;
}

/* A state dict may have nested entries too, but then most of its own are tensors. */
static bool nests_model(const rs_py *top) {
    size_t own = 0;
    size_t nested = 0;
    for (size_t i = 0; rs_py_key_at(top, i); i++) {
        own += rs_py_tensor(rs_py_at(top, i)) != NULL;
        if (kind_of_dict(rs_py_at(top, i)) == RS_WEIGHTS_FILE)
            nested = rs_max(nested, rs_py_length(rs_py_at(top, i)));
    }
    return nested > own;
}

static rs_status find_nesting(rs_script_save *save, rs_source *source, rs_arena *scratch,
                              rs_error *err) {
    static const char *const no_classes[] = {NULL};
    rs_metadata *metadata = source->metadata;
    size_t index;
    rs_py *top;
    RS_TRY(rs_source_use(&index, source, save->files[RS_WEIGHTS_FILE], err));
    rs_file *file = metadata->files.items[index];
    RS_TRY(rs_pickle_load(&top, file, no_classes, scratch, err));
    if (!nests_model(top))
        return RS_OK;
    for (int kind = RS_WEIGHTS_FILE; kind <= RS_OPTIMIZER_FILE; kind++)
        RS_TRY(find_key(&save->keys[kind], top, kind, file->path, metadata->arena, err));
    if (save->keys[RS_OPTIMIZER_FILE])
        save->files[RS_OPTIMIZER_FILE] = save->files[RS_WEIGHTS_FILE];
    for (size_t i = 0; rs_py_key_at(top, i); i++) {
        const char *key = rs_py_string(rs_py_key_at(top, i));
        if (!key || (!rs_same(key, save->keys[0]) && !rs_same(key, save->keys[1]) &&
                     !rs_same(key, RS_NAME_TABLE)))
            RS_TRY(rs_entries_add(&save->outer, top, i, file, metadata->arena, err));
    }
    return RS_OK;
}

/* The record is a pickled tuple: the two files, the two keys, and a dict of the other entries. */
static rs_status attach_record(const rs_script_save *save, rs_source *source, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const char *words[] = {save->files[0], save->files[1], save->keys[0], save->keys[1]};
    const rs_entries *outer = &save->outer;
    rs_text record = {.arena = metadata->arena};
    rs_pickle_begin(&record);
    rs_pickle_begin_tuple(&record);
    for (size_t i = 0; i < RS_COUNT(words); i++)
        words[i] ? rs_pickle_string(&record, words[i]) : rs_pickle_none(&record);
    rs_pickle_begin_dict(&record);
    rs_text_append(&record, outer->pairs.bytes, outer->is_too_large ? 0 : outer->pairs.size);
    rs_pickle_end_dict(&record);
    rs_pickle_end_tuple(&record);
    rs_pickle_end(&record);
    RS_TRY(rs_text_check(&record, err));
    rs_attachment attachment = {.name = RECORD_NAME, .belonging = RS_OF_READER};
    RS_TRY(rs_metadata_attach_bytes(metadata, attachment, record.bytes, record.size, source->disk,
                                    err));
    rs_extra_state state = {.name = RS_PADDLE_CLIENT_STATE,
                            .format = outer->is_too_large ? NULL : RS_PADDLE,
                            .is_portable = !outer->is_too_large};
    return outer->example ? rs_metadata_declare(metadata, state, err, "%s", outer->example) : RS_OK;
}

rs_status rs_script_save_read(rs_script_save **out, rs_source *source, rs_error *err) {
    RS_NEW(*out, 1, source->metadata->arena, err);
    RS_TRY(choose_files(*out, source, err));
    RS_TRY_IN_SCRATCH(scratch, find_nesting(*out, source, &scratch, err));
    return attach_record(*out, source, err);
}

/* ---- Writing. ---- */

static rs_status load_record(rs_py **out, rs_file **file, const rs_metadata *metadata,
                             rs_arena *arena, rs_error *err) {
    const rs_attachment *record = rs_metadata_attachment(metadata, RECORD_NAME);
    *out = NULL;
    *file = record ? record->file : NULL;
    return record ? rs_pickle_load(out, *file, NULL, arena, err) : RS_OK;
}

static bool is_named(const char *name, const char *suffix) {
    return name && rs_ends_with(name, suffix) && !strchr(name, '/');
}

rs_status rs_script_save_plan(rs_script_save **out, rs_plan *target, rs_error *err) {
    const rs_topology *topology = &target->metadata.layout.topology;
    rs_arena *arena = target->metadata.arena;
    rs_script_save save = {0};
    rs_file *file;
    rs_py *record;
    *out = NULL;
    RS_TRY(load_record(&record, &file, target->reference, arena, err));
    for (int kind = RS_WEIGHTS_FILE; kind <= RS_OPTIMIZER_FILE; kind++) {
        save.files[kind] = rs_py_string(rs_py_at(record, kind));
        save.keys[kind] = rs_py_string(rs_py_at(record, 2 + kind));
    }
    RS_TRY(load_record(&record, &file, target->source, arena, err));
    const rs_py *outer = rs_py_at(record, 4);
    bool fits = is_named(save.files[RS_WEIGHTS_FILE], WEIGHTS_SUFFIX) &&
                rs_cell_count(topology) * topology->sharding == 1;
    if (rs_py_length(outer) > 0 && !(fits && save.keys[RS_WEIGHTS_FILE]))
        RS_TRY(rs_paddle_lose_files(target, RS_PADDLE_CLIENT_STATE,
                                    "the new job's files have no place for", err));
    if (!fits)
        return RS_OK;
    if (!is_named(save.files[RS_OPTIMIZER_FILE], OPTIMIZER_SUFFIX))
        RS_TRY(rs_arena_printf(&save.files[RS_OPTIMIZER_FILE], arena, err, "%.*s" OPTIMIZER_SUFFIX,
                               (int)(strlen(save.files[0]) - strlen(WEIGHTS_SUFFIX)),
                               save.files[0]));
    for (size_t i = 0; rs_py_key_at(outer, i) && rs_plan_keeps(target, RS_PADDLE_CLIENT_STATE); i++)
        RS_TRY(rs_entries_add(&save.outer, outer, i, file, arena, err));
    RS_NEW(*out, 1, arena, err);
    **out = save;
    return RS_OK;
}

rs_status rs_script_save_finish(const rs_script_save *save, rs_plan *target, rs_error *err) {
    const rs_saved *saved = rs_source_saved(target);
    const rs_run_state *run = &target->metadata.run;
    if (saved && saved->scheduler && run->scheduler)
        RS_TRY(rs_paddle_copy_file(target, RS_SCHEDULER_NAME, saved->scheduler, err));
    if (saved && saved->scaler && run->scaler)
        RS_TRY(rs_paddle_copy_file(target, RS_SCALER_NAME, saved->scaler, err));
    else
        RS_TRY(rs_paddle_lose_files(target, RS_PADDLE_SCALER,
                                    "the script's files have no place for", err));
    RS_TRY(rs_note(&target->report.notes, err, "paddle.load reads %s/%s, as the job saved it",
                   target->metadata.path, save->files[RS_WEIGHTS_FILE]));
    return rs_plan_carry_attachments(target, err);
}
