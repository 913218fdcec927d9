/* Opening a source of convert or average, with the options that change its weights. */
#include "command.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/attachments.h"
#include "checkpoint/average.h"
#include "checkpoint/losses.h"
#include "checkpoint/merge.h"
#include "checkpoint/quantised.h"
#include "family/adapters.h"
#include "registry/registry.h"
#include "store/commit.h"
#include "store/folder.h"
#include "tensor/origin.h"

rs_status rs_command_protect(rs_command *command, const char *path) {
    const char *destination;
    RS_TRY(rs_path_trim(&destination, command->paths[1], command->arena, command->err));
    return rs_commit_check(destination, path, command->options->replaces, command->disk,
                           command->arena, command->err);
}

static rs_status open_base(const rs_metadata **out, rs_command *command) {
    const rs_options *given = command->options;
    rs_open_options options = {.rules_path = given->open.rules_path,
                               .wants_weights_only = true,
                               .prefers_final_weights = true,
                               .trusts_replicas = given->open.trusts_replicas};
    rs_metadata *base;
    if (rs_request_drops(&given->request, RS_STATE_ADAPTERS))
        return rs_fail(command->err, RS_EUSAGE,
                       "--base merges the adapters, and --drop adapters leaves them out; give one");
    if (rs_metadata_open(&base, given->base, &options, command->disk, command->arena,
                         command->err) != RS_OK)
        return rs_wrap(command->err, "--base");
    RS_TRY(rs_command_protect(command, base->path));
    *out = base;
    return rs_dequantise_source(out, &given->request, options.rules_path, command->disk,
                                command->arena, command->err);
}

/* Opens a checkpoint, or with `beside`, only the adapters in that model's folder. */
static rs_status open_job(rs_metadata **out, rs_command *command, const char *path,
                          const rs_metadata *beside, const rs_open_options *options) {
    rs_error *err = command->err;
    if (!beside)
        return rs_metadata_open(out, path, options, command->disk, command->arena, err);
    const rs_attachment *file = rs_adapters_file(beside);
    RS_TRY(
        rs_metadata_open_alone(out, file->file->path, options, command->disk, command->arena, err));
    if (!*out)
        return rs_fail(err, RS_EUNSUPPORTED, "%s is in no known format", file->file->path);
    (*out)->path = beside->path;
    (*out)->attachments = beside->attachments;
    RS_EACH (attachment, beside->attachments)
        RS_PUSH((*out)->files, attachment->file, command->arena, err);
    return RS_OK;
}

/* Reads adapters again so that they have the base's names: with its config if they have none, and
 * with its family even if they hold tensors that the rules lack, such as a classifier's head. */
static rs_status reopen_with_base(rs_metadata **source, rs_merge *request, rs_command *command,
                                  const char *path, const rs_metadata *beside,
                                  rs_open_options options) {
    const rs_metadata *first = *source;
    const rs_metadata *base = request->base;
    rs_status status = RS_OK;
    options.lacks_base = rs_model_lacks_base(&first->model);
    if (!base->model.family ||
        (first->model.config && !(first->model.misfit && options.lacks_base)))
        return RS_OK;
    request->lends_config = !first->model.config;
    for (int is_body = 0; is_body <= request->lends_config; is_body++) {
        if (request->lends_config)
            RS_TRY(rs_merge_lend_config(&options.fallback_config, &first->model, &base->model,
                                        is_body, command->arena, command->err));
        status = open_job(source, command, path, beside, &options);
        if (status != RS_OK || (*source)->model.family)
            break;
    }
    if (status != RS_ECORRUPT)
        return status;
    command->err->status = RS_EUSAGE;
    return rs_wrap(command->err, "%s is not the base of %s", base->path, first->path);
}

/* The adapters alone, of a model whose folder also has PEFT's files. */
static rs_status open_unread_adapters(rs_metadata **out, rs_merge *request, rs_command *command,
                                      const rs_metadata *beside) {
    rs_open_options options = {.rules_path = command->options->open.rules_path,
                               .wants_weights_only = true};
    RS_TRY(open_job(out, command, beside->path, beside, &options));
    return reopen_with_base(out, request, command, beside->path, beside, options);
}

/* Whether the adapters are to be read from PEFT's file, and not from the job's state beside it. */
static rs_status needs_adapters_file(bool *out, rs_command *command, const rs_metadata *job,
                                     const rs_metadata *base) {
    rs_open_options options = {.wants_weights_only = true};
    const char *frozen;
    rs_metadata *file;
    *out = false;
    if (!rs_adapters_file(job) || !rs_model_lacks_base(&job->model) || command->options->takes_ema)
        return RS_OK;
    rs_status status = open_job(&file, command, job->path, job, &options);
    if (status != RS_OK) /* the comparison of the two reports an unreadable file */
        return status == RS_EIO || status == RS_ENOMEM ? status : RS_OK;
    RS_TRY(rs_find_frozen_layer(&frozen, file, job, base, command->err));
    if (!frozen)
        return RS_OK;
    *out = true;
    return rs_note(command->notes, command->err, "%s is read, as only it has the job's '%s'",
                   rs_adapters_file(job)->name, frozen);
}

/* For a target of adapters alone, takes those of PEFT's file if the source does not have them. */
static rs_status open_for_adapters(rs_metadata **source, rs_command *command) {
    const rs_metadata *folder = *source;
    bool needs_file = rs_unread_adapters(folder);
    if (needs_file)
        RS_TRY(rs_note(command->notes, command->err, "the model beside %s stays behind",
                       rs_unread_adapters(folder)->name));
    else
        RS_TRY(needs_adapters_file(&needs_file, command, folder, NULL));
    if (!needs_file)
        return RS_OK;
    RS_TRY(open_job(source, command, folder->path, folder,
                    &(rs_open_options){.wants_weights_only = true}));
    memset(&(*source)->attachments, 0, sizeof folder->attachments);
    RS_EACH (file, folder->attachments)
        if (file->belonging == RS_OF_MODEL
                ? !rs_starts_with(file->name, "adapter_model.")
                : file->belonging == RS_OF_USER && rs_attachment_has_weights(file))
            RS_PUSH((*source)->attachments, *file, command->arena, command->err);
    return RS_OK;
}

static bool holds_only_weights(const char *name) {
    const rs_format *format;
    rs_error unknown;
    return name && rs_format_named(&format, name, &unknown) == RS_OK &&
           rs_format_can(format, RS_WEIGHTS_ONLY);
}

/* The faults of --like are reported where it is opened for its layout. */
static bool is_like_an_export(rs_command *command) {
    rs_open_options options = {.reads_no_tensors = true};
    rs_metadata *like;
    rs_error ignored;
    return command->options->like &&
           rs_metadata_open(&like, command->options->like, &options, command->disk, command->arena,
                            &ignored) == RS_OK &&
           holds_only_weights(like->format);
}

/* For a target of weights alone, a run folder stands for its final weights. But only its saves have
 * a moving average, or the adapters of a model that was merged at the end. Leaves `options` so that
 * they choose the same checkpoint again. */
static rs_status open_for_target(rs_metadata **out, rs_open_options *options, rs_command *command,
                                 const char *path) {
    const rs_options *given = command->options;
    options->is_for_export = holds_only_weights(options->target_format) && !given->takes_ema;
    options->needs_adapters = given->base || rs_same(options->target_format, "peft");
    RS_TRY(open_job(out, command, path, NULL, options));
    if (rs_path_is_same(command->disk, path, (*out)->path) || options->target_format ||
        given->takes_ema || !is_like_an_export(command))
        return RS_OK;
    options->is_for_export = true;
    return open_job(out, command, path, NULL, options);
}

static rs_status merge(const rs_metadata **source, rs_command *command, rs_merge request) {
    /* Of an average, only the mean is rounded. */
    request.dtype = command->sources.count > 0 ? RS_F32 : command->options->request.dtype;
    request.rules_path = command->options->open.rules_path;
    request.disk = command->disk;
    request.notes = command->notes;
    return rs_merge_adapters(source, &request, command->err);
}

/* Opens --base, and the source again with what that tells. */
static rs_status open_with_base(rs_metadata **source, rs_merge *request, rs_command *command,
                                const char *given_path, rs_open_options options) {
    const char *path = (*source)->path;
    const rs_attachment *unread = rs_unread_adapters(*source);
    if (!unread && !rs_model_first_tuning(&(*source)->model))
        return rs_fail(command->err, RS_EUSAGE,
                       "%s has no adapters to merge; give the adapters as the source, and the "
                       "model that they tune as --base",
                       path);
    RS_TRY(open_base(&request->base, command));
    request->configured = *source;
    bool needs_file = unread;
    if (!unread)
        RS_TRY(needs_adapters_file(&needs_file, command, *source, request->base));
    if (!needs_file)
        return reopen_with_base(source, request, command, given_path, NULL, options);
    if (unread && !rs_same(path, request->base->path))
        RS_TRY(rs_note(command->notes, command->err,
                       "--base takes the place of the model that %s holds beside %s", path,
                       unread->name));
    return open_unread_adapters(source, request, command, *source);
}

rs_status rs_command_open_source(const rs_metadata **out, rs_command *command, const char *path,
                                 rs_open_options options) {
    const rs_options *given = command->options;
    rs_merge request = {0};
    rs_metadata *source;
    RS_TRY(open_for_target(&source, &options, command, path));
    if (given->base)
        RS_TRY(open_with_base(&source, &request, command, path, options));
    else if (rs_same(options.target_format, "peft"))
        RS_TRY(open_for_adapters(&source, command));
    if (given->adapter_config)
        RS_TRY(
            rs_adapter_config_replace(source, given->adapter_config, command->disk, command->err));
    if (rs_request_drops(&given->request, RS_STATE_ADAPTERS))
        RS_TRY(rs_drop_adapter_card(source, command->notes, command->err));
    *out = source;
    if (given->takes_ema)
        RS_TRY(rs_take_ema(out, command->notes, command->err));
    return request.base ? merge(out, command, request) : RS_OK;
}

/* The result is what transformers makes of the folder. */
static rs_status merge_unread_adapters(const rs_metadata **source, rs_command *command) {
    rs_merge request = {.base = *source};
    rs_metadata *adapters;
    RS_TRY(open_unread_adapters(&adapters, &request, command, request.base));
    *source = adapters;
    RS_TRY(merge(source, command, request));
    return rs_note(command->notes, command->err,
                   "if the weights beside %s have it merged in already, give --drop adapters",
                   rs_unread_adapters(request.base)->name);
}

rs_status rs_command_merge_own_base(const rs_metadata **source, rs_command *command,
                                    const rs_format *format) {
    const rs_model *model = &(*source)->model;
    bool keeps_folder = command->sources.count == 0 && !command->options->format &&
                        rs_same((*source)->format, format->name);
    rs_status status = RS_OK;
    if (!rs_format_can(format, RS_MERGES_ADAPTERS) ||
        rs_request_drops(&command->options->request, RS_STATE_ADAPTERS))
        return RS_OK;
    if (rs_model_is_tuned(model) && !rs_model_lacks_base(model)) {
        status = merge(source, command, (rs_merge){0});
    } else if (rs_unread_adapters(*source) && !keeps_folder) {
        /* To give a model's folder together with the adapters' is to name their base. */
        if (command->options->open.further_folders.count == 0 && !rs_model_first_tuning(model))
            RS_TRY(rs_merge_check_unread(*source, command->disk, command->err));
        status = merge_unread_adapters(source, command);
    }
    if (status == RS_EUSAGE || status == RS_EUNSUPPORTED)
        return rs_advise(command->err, "; --drop adapters gives the untuned model");
    return status;
}
