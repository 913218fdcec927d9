/* Reading what verl saves beside the tensors: configs, the schedule, the data loader and a critic.
 */
#include "verl.h"

#include "checkpoint/losses.h"
#include "checkpoint/model_config.h"

#include <stdlib.h>

bool rs_verl_has(const rs_verl_reader *v, const char *name) {
    return bsearch(&name, v->names.items, v->names.count, sizeof name, rs_compare_names);
}

/* Gives the name of a file in one of the folders, and whether there is such a file or folder. */
static rs_status find(const char **out, bool *exists, rs_verl_reader *v, rs_verl_place place,
                      const char *name) {
    rs_tree_reader *r = &v->tree;
    const char *path;
    rs_path_kind kind;
    RS_TRY(
        rs_arena_printf(out, r->metadata->arena, r->err, "%s%s", v->folders.prefixes[place], name));
    RS_TRY(rs_source_locate(&path, &kind, r->source, *out, r->err));
    *exists = kind != RS_PATH_ABSENT;
    return RS_OK;
}

/* A job that saved the same step on other ranks has left its files, so fsdp_config.json decides. */
static rs_status count_ranks(rs_verl_reader *v) {
    rs_tree_reader *r = &v->tree;
    int64_t ranks = 0;
    bool is_recorded = rs_json_integer(&ranks, rs_json_get(v->config, "world_size"));
    RS_EACH (name, v->names) {
        if (is_recorded || !rs_matches_any(RS_VERL_MODEL_FILES, *name, 0))
            continue;
        int64_t named = strtoll(*name + strlen("model_world_size_"), NULL, 10);
        if (ranks && named != ranks)
            return rs_fail(r->err, RS_EUSAGE,
                           "%s has the files of %" PRId64 " ranks and of %" PRId64
                           "; move those of the older save away",
                           r->metadata->path, ranks, named);
        ranks = named;
    }
    if (ranks < 1 || ranks > RS_MAX_DEGREE)
        return rs_fail(r->err, RS_ECORRUPT, "%s cannot have been saved by %" PRId64 " ranks",
                       r->metadata->path, ranks);
    v->ranks = (int)ranks;
    return RS_OK;
}

rs_status rs_verl_read_configs(rs_verl_reader *v) {
    rs_tree_reader *r = &v->tree;
    const char *name;
    bool exists;
    size_t file;
    RS_TRY(rs_verl_find_folders(&v->folders, r->source, r->err));
    RS_TRY(rs_source_list(&v->names, r->source, v->folders.prefixes[RS_VERL_IN_ROLE], r->err));
    RS_TRY(find(&name, &exists, v, RS_VERL_IN_ROLE, RS_VERL_CONFIG));
    if (exists) {
        RS_TRY(rs_source_use(&file, r->source, name, r->err));
        RS_TRY(rs_json_load(&v->config, r->metadata->files.items[file], r->scratch, r->err));
        rs_json_put_value(&v->own, "config", v->config);
    }
    RS_TRY(find(&name, &exists, v, RS_VERL_IN_HUGGINGFACE, "config.json"));
    if (exists)
        RS_TRY(rs_source_adopt_inner_config(r->source, name, r->err));
    return count_ranks(v);
}

static rs_status ignore_ranks(rs_verl_reader *v, const char *kind) {
    rs_tree_reader *r = &v->tree;
    for (int rank = 0; rank < v->ranks; rank++) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, r->scratch, r->err, "%s%s",
                               v->folders.prefixes[RS_VERL_IN_ROLE],
                               rs_verl_file_name(kind, v->ranks, rank).text));
        RS_TRY(rs_source_ignore(r->source, name, r->err));
    }
    return RS_OK;
}

/* The ranks' extra_state files differ only in their random states, and travel as such. The rest of
 * rank 0's is kept for any number of ranks. */
static rs_status keep_extra_state(rs_verl_reader *v, const rs_torch_archive *archive) {
    rs_tree_reader *r = &v->tree;
    rs_torch_writer copy = rs_torch_begin(NULL, 0, r->scratch);
    rs_text bytes = {.arena = r->metadata->arena};
    rs_pickle_begin_dict(&copy.pickle);
    for (size_t i = 0; i < rs_py_length(archive->root); i++) {
        const char *key = rs_py_string(rs_py_key_at(archive->root, i));
        const rs_py *value = rs_py_at(archive->root, i);
        bool is_schedule = rs_same(key, "lr_scheduler");
        rs_extra_state state = {
            .name = is_schedule ? "scheduler" : "client-state",
            .format = is_schedule && rs_schedule_is_position(value, r->metadata->run.step)
                          ? RS_SCHEDULE_MAKERS
                          : RS_VERL_FORMAT,
            .is_portable = true};
        if (rs_same(key, "rng"))
            continue;
        RS_TRY(rs_torch_copy(&copy, archive, rs_py_key_at(archive->root, i), r->err));
        RS_TRY(rs_torch_copy(&copy, archive, value, r->err));
        if (!rs_py_is_none(value))
            RS_TRY(rs_metadata_declare(r->metadata, state, r->err, "%s ('%s' in extra_state)",
                                       is_schedule ? "the learning rate's schedule"
                                                   : "the job's own entries",
                                       key ? key : "?"));
    }
    rs_pickle_end_dict(&copy.pickle);
    RS_TRY(rs_torch_finish_in_memory(&bytes, &copy, r->err));
    return rs_metadata_attach_bytes(
        r->metadata, (rs_attachment){.name = RS_VERL_EXTRA_COPY, .belonging = RS_OF_READER},
        bytes.bytes, bytes.size, r->source->disk, r->err);
}

/* Without a mesh, only the names of the random states tell the job's device. */
static rs_status read_extra_state(int64_t *global_step, rs_verl_reader *v) {
    rs_tree_reader *r = &v->tree;
    rs_torch_archive archive;
    const char *name;
    bool exists;
    size_t file;
    RS_TRY(find(&name, &exists, v, RS_VERL_IN_ROLE,
                rs_verl_file_name("extra_state", v->ranks, 0).text));
    if (!exists || r->source->options->skips_optimizer)
        return exists ? ignore_ranks(v, "extra_state") : RS_OK;
    RS_TRY(rs_source_open(&file, r->source, name, r->err));
    RS_TRY(rs_torch_load_file(&archive, r->metadata->files.items[file], r->scratch, r->err));
    if (archive.root->kind != RS_PY_DICT)
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s holds no dict", archive.file->path);
    const rs_py *random = rs_py_get(archive.root, "rng");
    for (size_t i = 0; !v->sharding && i < rs_py_length(random); i++) {
        const char *key = rs_py_string(rs_py_key_at(random, i));
        if (key && !rs_matches_any("numpy random", key, 0))
            rs_json_put_string(&v->own, "device", key); /* the CPU's comes first */
    }
    if (!random)
        RS_TRY(ignore_ranks(v, "extra_state"));
    rs_py_integer(global_step, rs_py_get(rs_py_get(archive.root, "lr_scheduler"), "last_epoch"));
    return keep_extra_state(v, &archive);
}

/* PPO's driver has one data loader, whatever the number of ranks. */
static rs_status declare_step_files(rs_verl_reader *v) {
    rs_tree_reader *r = &v->tree;
    rs_extra_state loader = {.name = "dataloader", .format = RS_VERL_FORMAT, .is_portable = true};
    rs_extra_state critic = {.name = RS_VERL_CRITIC, .format = RS_VERL_FORMAT, .is_per_rank = true};
    const char *name;
    bool exists;
    RS_TRY(find(&name, &exists, v, RS_VERL_IN_STEP, "data.pt"));
    if (exists) {
        RS_TRY(rs_source_attach_state(r->source, name, loader.name, r->err));
        RS_TRY(rs_metadata_declare(r->metadata, loader, r->err,
                                   "the data loader's position in data.pt"));
    }
    RS_TRY(find(&name, &exists, v, RS_VERL_IN_STEP, RS_VERL_CRITIC));
    if (!exists)
        return RS_OK;
    RS_TRY(rs_source_attach_state(r->source, name, critic.name, r->err));
    return rs_metadata_declare(r->metadata, critic, r->err,
                               "the critic (a second command converts %s/%s by itself)",
                               r->metadata->path, name);
}

/* Attachments get their names within their own folders, as other formats have only one. What lies
 * beside the step's folder is the run's, and no part of this checkpoint. */
static rs_status attach_files(rs_verl_reader *v) {
    rs_tree_reader *r = &v->tree;
    const char *step = v->folders.prefixes[RS_VERL_IN_STEP];
    RS_EACH (name, r->source->names)
        if (step[0] && !(rs_starts_with(step, *name) && step[strlen(*name)] == '/'))
            RS_TRY(rs_source_ignore(r->source, *name, r->err));
    RS_TRY(rs_source_attach_rest(r->source, r->err));
    RS_EACH (name, r->source->names)
        RS_TRY(rs_source_ignore(r->source, *name, r->err));
    rs_json_begin_object(&v->own, "places");
    RS_EACH (attachment, r->metadata->attachments) {
        for (int place = RS_VERL_PLACES; place-- > 0;) {
            const char *prefix = v->folders.prefixes[place];
            if (!rs_starts_with(attachment->name, prefix) ||
                (prefix[0] && place > 0 &&
                 rs_metadata_attachment(r->metadata, attachment->name + strlen(prefix))))
                continue;
            attachment->name += strlen(prefix);
            bool is_of_step = rs_same(attachment->state, "dataloader");
            rs_json_put_integer(&v->own, attachment->name, is_of_step ? RS_VERL_IN_STEP : place);
            break;
        }
    }
    rs_json_end_object(&v->own);
    return RS_OK;
}

rs_status rs_verl_read_state(rs_verl_reader *v) {
    rs_tree_reader *r = &v->tree;
    const char *const *prefixes = v->folders.prefixes;
    int64_t global_step = r->metadata->run.step;
    RS_TRY(ignore_ranks(v, "optim"));
    RS_TRY(read_extra_state(&global_step, v));
    const char *folder = strrchr(r->metadata->path, '/');
    folder = prefixes[RS_VERL_IN_STEP][0] ? prefixes[RS_VERL_IN_STEP]
             : folder                     ? folder + 1
                                          : r->metadata->path;
    if (rs_matches_any(RS_VERL_STEP "[0-9]*", folder, 0))
        global_step = strtoll(folder + strlen(RS_VERL_STEP), NULL, 10);
    rs_json_put_bool(&v->own, "is_run", prefixes[RS_VERL_IN_STEP][0]);
    rs_json_put_bool(&v->own, "has_role",
                     !rs_same(prefixes[RS_VERL_IN_STEP], prefixes[RS_VERL_IN_ROLE]));
    rs_json_put_integer(&v->own, "global_step", global_step);
    rs_json_put_integer(&v->own, "step", r->metadata->run.step);
    RS_TRY(declare_step_files(v));
    return attach_files(v);
}
