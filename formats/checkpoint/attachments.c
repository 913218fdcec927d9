/* Finding the files that no reader accounts for, and telling what they are from their names. */
#include "checkpoint/attachments.h"

#include "checkpoint/losses.h"
#include "checkpoint/read_ahead.h"
#include "checkpoint/source.h"
#include "store/checksums.h"

#include <errno.h>

static const char *const belonging_names[RS_BELONGING_COUNT] = {
    "model", "run", "ranks", "user", "weights", "reader",
};

typedef struct file_kind {
    rs_belonging belonging;
    const char *state; /* the --drop name of the state that it holds, or NULL */
    const char *what;  /* a phrase for that state, if it is still to be declared */
    bool is_per_rank;  /* even if its name shows no rank */
    bool is_portable;
} file_kind;

static const file_kind kinds[RS_FILE_KIND_COUNT] = {
    [RS_FILE_LOG] = {.belonging = RS_OF_RUN},
    [RS_FILE_JOB_STATE] = {.belonging = RS_OF_RUN},
    [RS_FILE_MODEL] = {.belonging = RS_OF_MODEL},
    [RS_FILE_RANDOM_STATE] = {.belonging = RS_OF_RANKS},
    [RS_FILE_ADAPTER_CONFIG] = {.belonging = RS_OF_MODEL, .state = RS_STATE_ADAPTERS},
    [RS_FILE_TEXT] = {.belonging = RS_OF_USER},
    [RS_FILE_ADAPTERS] = {.belonging = RS_OF_MODEL,
                          .state = RS_STATE_ADAPTERS,
                          .what = "the adapters"},
    [RS_FILE_EMA] = {.belonging = RS_OF_RUN,
                     .state = "ema",
                     .what = "the average of the weights (EMA)"},
    [RS_FILE_OPTIMIZER] = {.belonging = RS_OF_RUN,
                           .state = RS_STATE_OPTIMIZER,
                           .what = "the unread optimizer state"},
    [RS_FILE_SCHEDULER] = {.belonging = RS_OF_RUN,
                           .state = "scheduler",
                           .what = "the learning rate's schedule",
                           .is_portable = true},
    [RS_FILE_SCALER] = {.belonging = RS_OF_RUN,
                        .state = "scaler",
                        .what = "the loss scaler",
                        .is_portable = true},
    [RS_FILE_DATALOADER] = {.belonging = RS_OF_RUN,
                            .state = "dataloader",
                            .what = "the data loader's position",
                            .is_per_rank = true,
                            .is_portable = true},
    [RS_FILE_LOOP_STATE] = {.belonging = RS_OF_RUN,
                            .state = "client-state",
                            .what = "the training loop's state",
                            .is_portable = true},
    [RS_FILE_WEIGHTS] = {.belonging = RS_OF_WEIGHTS},
};

static const file_kind unknown = {.belonging = RS_OF_USER};

/* Unknown tensors with a rank in their file's name fit only the topology that saved them. */
#define RANK_MARKS "*[._-][tp]p[0-9][0-9]* *[._-]shard[0-9]* *rank[0-9]* *rank[_-][0-9]*"
#define TENSOR_SUFFIXES "*.bin *.pkl *.pth *.np[yz]"
static const file_kind of_one_rank = {
    .belonging = RS_OF_RUN,
    .state = "rank-state",
    .what = "one rank's unknown tensors",
    .is_per_rank = true,
    .is_portable = true,
};

/* Where jobs put a second model, a value head or a projector. */
#define OTHER_WEIGHTS                                                                              \
    "*.safetensors *_model_[0-9]*.bin value_head.* mm_projector.* non_lora_trainables.*"

/* Folders of other tools, which are no part of a checkpoint wherever they lie. */
#define TOOL_FOLDERS "*.partial .git .cache"

#define SAVES "checkpoint-[0-9]*"

/* Matches the last component of a name. */
static bool matches(const char *patterns, const char *name) {
    const char *slash = strrchr(name, '/');
    return rs_matches_any(patterns, slash ? slash + 1 : name, 0);
}

/* `folder` is the kind of the folder that holds the name, or NULL for one of the checkpoint's own.
 * A file takes its folder's kind, with two exceptions: logs and a job's files stay what they are
 * outside folders of state, and so does state in an unknown folder. */
static const file_kind *kind_of(const rs_source *source, const char *name,
                                const file_kind *folder) {
    rs_file_role role = 0;
    while (role < RS_FILE_KIND_COUNT && !rs_file_has_role(source->formats, name, role))
        role++;
    if (role == RS_FILE_KIND_COUNT)
        return folder ? folder : &unknown;
    const file_kind *kind = &kinds[role];
    if (!folder || (role <= RS_FILE_JOB_STATE && !folder->state))
        return kind;
    return folder->belonging == RS_OF_USER && kind->belonging == RS_OF_RUN ? kind : folder;
}

void rs_attachments_to_json(rs_json_writer *json, const char *key, const rs_metadata *metadata) {
    if (metadata->attachments.count == 0)
        return;
    rs_json_begin_object(json, key);
    RS_EACH (attachment, metadata->attachments) {
        rs_json_begin_object(json, attachment->name);
        rs_json_put_string(json, "of", belonging_names[attachment->belonging]);
        if (attachment->state)
            rs_json_put_string(json, "state", attachment->state);
        if (attachment->ranks)
            rs_json_put_string(json, "ranks", attachment->ranks);
        if (attachment->random_states_for)
            rs_json_put_string(json, "random_states_for", attachment->random_states_for);
        rs_json_end_object(json);
    }
    rs_json_end_object(json);
}

bool rs_attachment_from_json(rs_attachment *attachment, const json_object *described) {
    const json_object *entry = rs_json_get(described, attachment->name);
    for (int belonging = 0; belonging < RS_BELONGING_COUNT; belonging++) {
        if (!rs_same(belonging_names[belonging], rs_json_string(rs_json_get(entry, "of"))))
            continue;
        attachment->belonging = belonging;
        attachment->state = rs_json_string(rs_json_get(entry, "state"));
        attachment->ranks = rs_json_string(rs_json_get(entry, "ranks"));
        attachment->random_states_for = rs_json_string(rs_json_get(entry, "random_states_for"));
        return true;
    }
    return false;
}

rs_status rs_attachment_read(const char **out, const rs_attachment *attachment, rs_arena *arena,
                             rs_error *err) {
    rs_file *file = attachment->file;
    char *bytes;
    RS_NEW(bytes, file->size + 1, arena, err);
    *out = bytes;
    RS_TRY(rs_checksums_compare_range(file, 0, file->size, err));
    return rs_file_read(bytes, file, 0, file->size, err);
}

bool rs_attachment_has_weights(const rs_attachment *attachment) {
    if (strchr(attachment->name, '/'))
        return attachment->belonging == RS_OF_MODEL &&
               matches("*.safetensors *model.bin", attachment->name);
    return attachment->belonging == RS_OF_USER && matches(OTHER_WEIGHTS, attachment->name);
}

bool rs_is_editable(const rs_source *source, const char *name) {
    const json_object *described = rs_json_get(source->manifest, "attachments");
    const file_kind *kind = kind_of(source, name, NULL);
    rs_attachment attachment = {.name = name};
    if (!rs_attachment_from_json(&attachment, described))
        return rs_same(name, "config.json") || (kind->belonging == RS_OF_MODEL && !kind->what);
    if (attachment.state)
        return attachment.belonging == RS_OF_MODEL && !kind->what;
    return attachment.belonging == RS_OF_MODEL || attachment.belonging == RS_OF_USER ||
           attachment.belonging == RS_OF_WEIGHTS || kind == &kinds[RS_FILE_LOG];
}

/* ---- Attaching. ---- */

static rs_status attach(rs_source *source, rs_attachment attachment, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    size_t file;
    RS_TRY(rs_source_open(&file, source, attachment.name, err));
    RS_TRY(rs_source_ignore(source, attachment.name, err));
    RS_TRY(rs_arena_printf(&attachment.name, metadata->arena, err, "%s", attachment.name));
    attachment.file = metadata->files.items[file];
    RS_PUSH(metadata->attachments, attachment, metadata->arena, err);
    return RS_OK;
}

rs_status rs_source_attach(rs_source *source, const char *name, rs_belonging belonging,
                           rs_error *err) {
    if (rs_metadata_attachment(source->metadata, name) || !rs_source_has(source, name))
        return RS_OK;
    return attach(source, (rs_attachment){.name = name, .belonging = belonging}, err);
}

/* A file that nothing depends on is taken as it is: it may be a pointer of Git LFS, or differ from
 * node to node. A file that cannot be read is a loss, and so are other nodes' different versions of
 * any but a log. Neither is a reason to refuse the rest. */
static rs_status attach_loosely(rs_source *source, rs_attachment attachment, const char *path,
                                rs_error *err) {
    rs_metadata *metadata = source->metadata;
    if (rs_map_get(&source->opened, attachment.name) != RS_NONE)
        return attach(source, attachment, err);
    RS_TRY(rs_source_file_ahead(&attachment.file, source, attachment.name, err));
    rs_status status =
        attachment.file ? RS_OK : rs_file_open(&attachment.file, source->disk, path, err);
    if (status == RS_EIO && errno == EACCES)
        return rs_metadata_declare(metadata, (rs_extra_state){.name = RS_STATE_FILES}, err,
                                   "%s, which you may not read", attachment.name);
    RS_TRY(status);
    bool copies_differ = false;
    if (attachment.belonging == RS_OF_USER || attachment.belonging == RS_OF_WEIGHTS)
        RS_TRY(rs_source_copies_differ(&copies_differ, source, attachment.name, err));
    if (copies_differ)
        RS_TRY(rs_metadata_declare(
            metadata, (rs_extra_state){.name = "node-files"}, err,
            "the other source folders' %s, which differs from the first one's", attachment.name));
    RS_PUSH(metadata->files, attachment.file, metadata->arena, err);
    RS_PUSH(metadata->attachments, attachment, metadata->arena, err);
    return RS_OK;
}

/* Declares the state that a file or folder holds by its name, and gives the kind of its files. */
static rs_status declare(file_kind *kind, rs_source *source, const char *name, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    const char *what = kind->what;
    kind->what = NULL;
    if (source->attachments && rs_metadata_state(metadata, kind->state) &&
        rs_metadata_state(metadata, kind->state)->is_portable)
        return RS_OK; /* the description has declared it */
    RS_EACH (param, metadata->model.params) {
        if (rs_same(kind->state, RS_STATE_ADAPTERS) && strstr(param->name, "lora_")) {
            kind->belonging = RS_OF_WEIGHTS; /* the parameters have the adapters already */
            return RS_OK;
        }
    }
    if (rs_same(kind->state, RS_STATE_OPTIMIZER) && rs_model_is_trained(&metadata->model))
        kind->state = "other-optimizer";
    rs_extra_state state = {
        .name = kind->state,
        .format = metadata->format,
        .is_per_rank =
            kind->is_per_rank || rs_matches_any("*rank* *shard[0-9]* *[tp]p[0-9]*", name, 0),
        .is_portable = kind->is_portable,
        .is_of_model = kind->belonging == RS_OF_MODEL,
    };
    return rs_metadata_declare(metadata, state, err, "%s in %s", what, name);
}

static bool has_used_files(const rs_source *source, const char *folder) {
    return rs_map_get(&source->entered, folder) != RS_NONE;
}

/* Whether the checkpoint's description has attachments in a folder. */
static bool is_listed(const rs_source *source, const char *folder) {
    RS_JSON_EACH (entry, source->attachments)
        if (rs_starts_with(entry.key, folder) && entry.key[strlen(folder)] == '/')
            return true;
    return false;
}

/* Whether code or a folder that may be a part of the model is one. A run folder also has the job's
 * scripts and other models, so there a save must have it too. */
static rs_status is_saved_along(bool *out, const rs_source *source, const char *name,
                                rs_error *err) {
    *out = !source->metadata->is_job_output || !rs_names_find(&source->names, SAVES);
    RS_EACH (save, source->names) {
        const char *path;
        rs_path_kind found;
        if (*out || !rs_matches_any(SAVES, *save, 0) || strchr(*save, '.'))
            continue;
        RS_TRY(rs_path_join(&path, *save, name, source->metadata->arena, err));
        RS_TRY(rs_source_locate(&path, &found, source, path, err));
        *out = found != RS_PATH_ABSENT;
    }
    return RS_OK;
}

static rs_status attach_entry(rs_source *source, const char *name, const file_kind *folder,
                              rs_error *err);

/* An unknown folder with a config of its own is a part of the model, such as a projector. */
static rs_status attach_folder(rs_source *source, const char *name, file_kind kind, rs_error *err) {
    rs_names names;
    bool is_own = has_used_files(source, name);
    bool is_unknown = kind.belonging == RS_OF_USER && !is_own && !is_listed(source, name);
    /* Inside a user's folder, a name such as step-2 is no sign of a save. */
    bool is_nested = is_unknown && strchr(name, '/');
    bool is_other_step = !is_nested && rs_file_has_role(source->formats, name, RS_FILE_STEP_FOLDER);
    if (!is_own && !is_listed(source, name) && (is_other_step || matches(TOOL_FOLDERS, name)))
        return RS_OK;
    RS_TRY(rs_source_list(&names, source, name, err));
    RS_EACH (inner, names) {
        if (is_unknown && rs_file_has_role(source->formats, *inner, RS_FILE_MARK_OF_SAVE))
            return rs_note(&source->notes, err, "%s is another save, and stays behind", name);
        bool is_part = false;
        if (is_unknown && rs_same(*inner, "config.json"))
            RS_TRY(is_saved_along(&is_part, source, name, err));
        if (is_part)
            kind.belonging = RS_OF_MODEL;
    }
    if (kind.what && !is_own && names.count > 0)
        RS_TRY(declare(&kind, source, name, err));
    RS_EACH (inner, names) {
        const char *inner_name;
        RS_TRY(rs_path_join(&inner_name, name, *inner, source->metadata->arena, err));
        RS_TRY(attach_entry(source, inner_name, is_own ? NULL : &kind, err));
    }
    return RS_OK;
}

/* Reports a name that cannot be copied. It is a loss if the model or the run needs it, or if it is
 * a link to a folder of the user's. A link to another save is none. */
static rs_status leave_behind(rs_source *source, const char *name, const file_kind *kind,
                              bool leads_to_folder, rs_error *err) {
    rs_extra_state state = {.name = RS_STATE_FILES, .is_of_model = kind->belonging == RS_OF_MODEL};
    if (state.is_of_model || kind->state)
        return rs_metadata_declare(source->metadata, state, err, "%s, which is no file", name);
    bool is_users = leads_to_folder && kind->belonging == RS_OF_USER &&
                    !rs_file_has_role(source->formats, name, RS_FILE_STEP_FOLDER) &&
                    !matches(TOOL_FOLDERS, name);
    rs_names names = {0};
    if (is_users && rs_source_list(&names, source, name, err) != RS_OK && errno != EACCES)
        return err->status;
    RS_EACH (inner, names)
        is_users &= !rs_file_has_role(source->formats, *inner, RS_FILE_MARK_OF_SAVE);
    if (is_users)
        return rs_metadata_declare(source->metadata, (rs_extra_state){.name = "links"}, err,
                                   "%s, which is a link to a folder", name);
    return rs_note(&source->notes, err, "%s is no file, and stays behind", name);
}

/* Gives a mode of 0 for a name that leads nowhere. */
static rs_status look_at(const char **path, rs_path_kind *found, mode_t *mode, rs_source *source,
                         const char *name, rs_error *err) {
    const rs_io *io = rs_disk_io(source->disk);
    struct stat status;
    rs_file *file;
    RS_TRY(rs_source_file_ahead(&file, source, name, err));
    if (file) {
        *path = file->path;
        *found = RS_PATH_FILE;
        *mode = S_IFREG;
        return RS_OK;
    }
    RS_TRY(rs_source_locate(path, found, source, name, err));
    bool follows = *found != RS_PATH_FOLDER || has_used_files(source, name);
    bool is_in_bucket = rs_path_is_bucket(*path);
    if (is_in_bucket)
        RS_TRY(rs_path_status(&status, source->disk, *path, follows, err));
    bool exists = is_in_bucket || rs_call(io, stat, *path, follows, &status) == 0;
    if (!exists && errno != ENOENT && errno != ELOOP)
        return rs_fail(err, RS_EIO, "cannot look at %s: %s", *path, strerror(errno));
    *mode = exists ? status.st_mode : 0;
    return RS_OK;
}

/* Links to files are followed, as a download cache has nothing else. A link to a folder may lead to
 * a whole data set or back here, and is followed only by readers. */
static rs_status attach_entry(rs_source *source, const char *name, const file_kind *folder,
                              rs_error *err) {
    const char *path;
    rs_path_kind found;
    mode_t mode;
    if (rs_map_get(&source->used, name) != RS_NONE || matches(".nfs* reshard-saves.json", name))
        return RS_OK;
    RS_TRY(look_at(&path, &found, &mode, source, name, err));
    const file_kind *known = kind_of(source, name, folder);
    file_kind kind = *known;
    if (source->options->skips_optimizer &&
        (rs_same(kind.state, RS_STATE_OPTIMIZER) ||
         (known == &unknown && found == RS_PATH_FILE &&
          rs_file_has_role(source->formats, name, RS_FILE_TENSORS))))
        return RS_OK;
    if (S_ISDIR(mode))
        return attach_folder(source, name, kind, err);
    bool is_models_code = false;
    if (!folder && matches("*.py", name) && kind.belonging == RS_OF_USER &&
        rs_json_get(source->metadata->model.config, "auto_map"))
        RS_TRY(is_saved_along(&is_models_code, source, name, err));
    if (is_models_code)
        kind.belonging = RS_OF_MODEL;
    if ((kind.belonging == RS_OF_USER || kind.belonging == RS_OF_WEIGHTS) &&
        matches(RANK_MARKS, name) &&
        (matches(TENSOR_SUFFIXES, name) ||
         rs_file_has_role(source->formats, name, RS_FILE_TENSORS)))
        kind = of_one_rank;
    bool is_needed = kind.belonging == RS_OF_MODEL || kind.state;
    if (!rs_is_utf8(name))
        return rs_metadata_declare(source->metadata, (rs_extra_state){.name = RS_STATE_FILES}, err,
                                   "%s, whose name is not UTF-8", name);
    if (!S_ISREG(mode))
        return leave_behind(source, name, &kind, found == RS_PATH_FOLDER, err);
    rs_attachment attachment = {.name = name};
    if (rs_attachment_from_json(&attachment, source->attachments) &&
        (!kind.what || !attachment.state))
        return attach_loosely(source, attachment, path, err);
    if (kind.what)
        RS_TRY(declare(&kind, source, name, err));
    attachment.belonging = kind.belonging;
    attachment.state = kind.state;
    return is_needed ? attach(source, attachment, err)
                     : attach_loosely(source, attachment, path, err);
}

rs_status rs_source_attach_state(rs_source *source, const char *name, const char *state,
                                 rs_error *err) {
    const char *path;
    rs_path_kind found;
    file_kind kind = {.belonging = RS_OF_RUN, .state = state};
    RS_TRY(rs_source_locate(&path, &found, source, name, err));
    if (found == RS_PATH_FILE && !rs_metadata_attachment(source->metadata, name))
        return attach(source, (rs_attachment){.name = name, .belonging = RS_OF_RUN, .state = state},
                      err);
    if (found != RS_PATH_FOLDER)
        return RS_OK;
    RS_TRY(attach_folder(source, name, kind, err));
    return rs_source_ignore(source, name, err);
}

/* A job's README.md may be its author's notes. A model card begins with YAML. */
static rs_status tell_notes_from_card(rs_metadata *metadata, rs_error *err) {
    RS_EACH (attachment, metadata->attachments) {
        char head[sizeof "---"] = {0};
        if (!rs_same(attachment->name, "README.md"))
            continue;
        RS_TRY(rs_file_read(head, attachment->file, 0,
                            rs_min(attachment->file->size, sizeof head - 1), err));
        if (!rs_same(head, "---"))
            attachment->belonging = RS_OF_USER;
    }
    return RS_OK;
}

rs_status rs_source_attach_rest(rs_source *source, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    /* A Trainer's files are often published with its model. The Hub adds .gitattributes. */
    const char *signs = SAVES " training_args.bin trainer_state.json";
    if (rs_source_has(source, ".gitattributes"))
        signs = SAVES;
    metadata->is_job_output =
        !rs_model_is_trained(&metadata->model) && rs_names_find(&source->names, signs);
    RS_TRY(rs_source_attach(source, "trainer_state.json", RS_OF_RUN, err));
    RS_TRY(rs_source_attach(source, "trainer_state.bin", RS_OF_RUN, err));
    RS_EACH (name, source->names)
        RS_TRY(attach_entry(source, *name, NULL, err));
    bool has_no_state = !rs_metadata_state(metadata, RS_STATE_OPTIMIZER);
    return metadata->is_job_output && has_no_state ? tell_notes_from_card(metadata, err) : RS_OK;
}
