/* Opening a source of convert or average, with the options that change its weights. */
#include "command.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/average.h"
#include "checkpoint/losses.h"
#include "checkpoint/merge.h"
#include "checkpoint/quantised.h"
#include "family/adapters.h"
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

/* Adapters have no config of their own, and the base's tells how fused layers divide. A head that
 * the job has saved is its own, even where the base ties it. */
static rs_status reopen_with_base(rs_metadata **source, rs_command *command,
                                  rs_open_options options, const rs_metadata *base) {
    const char *path = (*source)->path;
    if ((*source)->model.config || !base->model.family)
        return RS_OK;
    options.fallback_config = base->model.config;
    RS_TRY(rs_json_replace(&options.fallback_config, "tie_word_embeddings",
                           json_object_new_boolean(false), command->arena, command->err));
    rs_status status =
        rs_metadata_open(source, path, &options, command->disk, command->arena, command->err);
    if (status != RS_ECORRUPT)
        return status;
    command->err->status = RS_EUSAGE;
    return rs_wrap(command->err, "%s is not the base of %s", base->path, path);
}

static rs_status merge(const rs_metadata **source, rs_command *command, const rs_metadata *base) {
    rs_merge request = {.base = base,
                        .dtype = command->options->request.dtype,
                        .rules_path = command->options->open.rules_path,
                        .disk = command->disk,
                        .notes = command->notes};
    if (command->sources.count > 0) /* only the mean is rounded */
        request.dtype = RS_F32;
    return rs_merge_adapters(source, &request, command->err);
}

rs_status rs_command_open_source(const rs_metadata **out, rs_command *command, const char *path,
                                 rs_open_options options) {
    const rs_options *given = command->options;
    const rs_metadata *base = NULL;
    rs_metadata *source;
    RS_TRY(rs_metadata_open(&source, path, &options, command->disk, command->arena, command->err));
    if (given->base) {
        RS_TRY(open_base(&base, command));
        RS_TRY(reopen_with_base(&source, command, options, base));
    }
    if (given->adapter_config)
        RS_TRY(
            rs_adapter_config_replace(source, given->adapter_config, command->disk, command->err));
    *out = source;
    if (given->takes_ema)
        RS_TRY(rs_take_ema(out, command->notes, command->err));
    return base ? merge(out, command, base) : RS_OK;
}

rs_status rs_command_merge_own_base(const rs_metadata **source, rs_command *command,
                                    const rs_format *format) {
    if (!rs_format_can(format, RS_MERGES_ADAPTERS) || !rs_model_is_tuned(&(*source)->model) ||
        rs_model_lacks_base(&(*source)->model) ||
        rs_request_drops(&command->options->request, RS_STATE_ADAPTERS))
        return RS_OK;
    rs_status status = merge(source, command, NULL);
    if (status == RS_EUSAGE || status == RS_EUNSUPPORTED)
        return rs_advise(command->err, "; --drop adapters gives the untuned model");
    return status;
}
