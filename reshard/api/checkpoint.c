/* Reading single tensors, or boxes of them, from a checkpoint that stays open. */
#include "checkpoint.h"

#include "checkpoint/losses.h"
#include "inspect.h"
#include "load_checks.h"
#include "store/folder.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

rs_status rs_anchor_path(const char **out, const char *path, rs_arena *arena, rs_error *err) {
    char here[PATH_MAX];
    if (path[0] == '/' || path[0] == '\0' || rs_path_is_bucket(path))
        return rs_arena_printf(out, arena, err, "%s", path);
    RS_TRY(rs_path_refuse_url(path, err));
    if (!getcwd(here, sizeof here))
        return rs_fail(err, RS_EIO, "cannot find the working folder: %s; give %s from the root",
                       strerror(errno), path);
    return rs_arena_printf(out, arena, err, "%s/%s", rs_same(here, "/") ? "" : here, path);
}

static rs_status anchor_folders(rs_names *folders, rs_arena *arena, rs_error *err) {
    rs_names given = *folders;
    *folders = (rs_names){0};
    RS_EACH (folder, given) {
        const char *anchored;
        RS_TRY(rs_anchor_path(&anchored, *folder, arena, err));
        RS_PUSH(*folders, anchored, arena, err);
    }
    return RS_OK;
}

/* What a job that resumes needs beyond the report of inspect. */
static void report_for_resuming(rs_json_writer *json, const rs_metadata *metadata) {
    rs_json_put_string(json, "dialect", metadata->layout.dialect);
    if (metadata->run.optimizer_step != RS_UNKNOWN)
        rs_json_put_integer(json, "optimizer_step", metadata->run.optimizer_step);
    rs_json_begin_array(json, "attachments");
    RS_EACH (attachment, metadata->attachments) {
        rs_json_begin_object(json, NULL);
        rs_json_put_string(json, "name", attachment->name);
        rs_json_put_integer(json, "bytes", (int64_t)attachment->file->size);
        rs_json_put_bool(json, "of_model",
                         attachment->belonging == RS_OF_MODEL && !attachment->state);
        rs_json_end_object(json);
    }
    rs_json_end_array(json);
}

/* A script may replace a head or remove layers, and leave the config as it was. The state dict that
 * it saves still has the names and shapes of its job, which needs no family to load them. */
static bool opens_as_state_dict(rs_checkpoint *checkpoint, const char *path, rs_open_options open,
                                const rs_command *lasting) {
    const char *dialect = checkpoint->options.request.dialect;
    rs_error unheard;
    if (!dialect || !rs_same(dialect, "hf") || open.config_path || open.rules_path)
        return false;
    open.ignores_family = true;
    open.fallback_config = NULL;
    return rs_metadata_open(&checkpoint->metadata, path, &open, lasting->disk, lasting->arena,
                            &unheard) == RS_OK &&
           (rs_same(checkpoint->metadata->format, "dcp") ||
            rs_same(checkpoint->metadata->format, "torch-file"));
}

/* The metadata outlives the command, so it has the checkpoint's arena, and a disk of its own. */
static rs_status open_and_describe(rs_command *command) {
    rs_checkpoint *checkpoint = (rs_checkpoint *)command->options;
    rs_command lasting = *command;
    const char *path;
    lasting.arena = &checkpoint->arena;
    RS_TRY(rs_anchor_path(&path, command->paths[0], lasting.arena, command->err));
    RS_TRY(anchor_folders(&checkpoint->options.open.further_folders, lasting.arena, command->err));
    RS_TRY(rs_disk_new(&lasting.disk, rs_disk_io(command->disk), lasting.arena, command->err));
    checkpoint->options.open.may_skip_optimizer = true;
    const char *config = checkpoint->options.model_config;
    if (config && rs_json_parse(&checkpoint->options.open.fallback_config, config, strlen(config),
                                lasting.arena, command->err) != RS_OK)
        return rs_wrap(command->err, "the option \"model-config\"");
    rs_open_options open = rs_command_open_options(&lasting);
    open.wants_weights_only |= rs_request_drops(&command->options->request, RS_STATE_OPTIMIZER);
    rs_status status = rs_metadata_open(&checkpoint->metadata, path, &open, lasting.disk,
                                        lasting.arena, command->err);
    if ((status != RS_ECORRUPT && status != RS_EUSAGE) ||
        !opens_as_state_dict(checkpoint, path, open, &lasting))
        RS_TRY(status);
    RS_TRY(rs_note_unchecked(command, checkpoint->metadata));
    rs_report_metadata(command, checkpoint->metadata);
    rs_report_tensors(command, &checkpoint->metadata->model);
    report_for_resuming(&command->json, checkpoint->metadata);
    rs_text text = {.arena = lasting.arena};
    if (checkpoint->metadata->model.config)
        rs_json_put_value(&(rs_json_writer){.text = &text}, NULL,
                          checkpoint->metadata->model.config);
    checkpoint->config = text.bytes;
    return rs_text_check(&text, command->err);
}

rs_status rs_checkpoint_open(rs_checkpoint **out, const char *path, const rs_options *options,
                             rs_error *err) {
    *out = NULL;
    rs_checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint)
        return rs_out_of_memory(err);
    if (options)
        checkpoint->options = *options;
    checkpoint->options.resources.progress = NULL;
    rs_status status = rs_command_run(&checkpoint->report, open_and_describe, path, NULL,
                                      &checkpoint->options, err);
    if (status == RS_OK)
        *out = checkpoint;
    else
        rs_checkpoint_free(checkpoint);
    return status;
}

void rs_checkpoint_free(rs_checkpoint *checkpoint) {
    if (!checkpoint)
        return;
    rs_report_free(checkpoint->report);
    rs_arena_free(&checkpoint->arena);
    free(checkpoint);
}

static rs_status probe(bool *out, const char *path, rs_arena *scratch, rs_error *err) {
    rs_disk *disk;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, scratch, err));
    return rs_is_checkpoint(out, path, disk, scratch, err);
}

rs_status rs_checkpoint_probe(bool *out, const char *path, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, probe(out, path, &scratch, err));
    return RS_OK;
}

const char *rs_checkpoint_config(const rs_checkpoint *checkpoint) {
    return checkpoint->config;
}

const rs_report *rs_checkpoint_report(const rs_checkpoint *checkpoint) {
    return checkpoint->report;
}

int64_t rs_checkpoint_step(const rs_checkpoint *checkpoint) {
    return checkpoint->metadata->run.step;
}

/* ---- Finding a tensor. ---- */

static rs_status fail_slot(const rs_metadata *metadata, const rs_param *param, const char *name,
                           rs_error *err) {
    const char *separator = "; it has";
    rs_error_set(err, RS_EUSAGE, "%s has no %s of '%s'", metadata->path, name, param->name);
    for (int slot = 0; slot < metadata->model.slot_count; slot++) {
        if (!rs_param_has(param, slot))
            continue;
        rs_error_append(err, "%s %s", separator, metadata->model.slot_names[slot]);
        separator = ",";
    }
    return RS_EUSAGE;
}

rs_status rs_checkpoint_find(rs_tensor_info *out, const rs_checkpoint *checkpoint, const char *name,
                             const char *slot, rs_error *err) {
    const rs_metadata *metadata = checkpoint->metadata;
    const rs_model *model = &metadata->model;
    size_t index = rs_map_get(&model->by_name, name);
    int found = rs_model_find_slot(model, slot);
    if (index == RS_NONE)
        return rs_fail(err, RS_EUSAGE,
                       "%s has no tensor '%s'; 'reshard inspect --tensors' lists its names, such "
                       "as '%s'",
                       metadata->path, name,
                       model->params.count ? model->params.items[0].name : "");
    const rs_param *param = &model->params.items[index];
    if (found == RS_MASTER)
        found = rs_param_master_slot(param);
    if (found < 0 || !rs_param_has(param, found))
        return fail_slot(metadata, param, slot, err);
    const rs_slot *stored = &param->slots[found];
    rs_shape shape = stored->is_scalar ? (rs_shape){0} : *rs_slot_shape(param, found);
    *out = (rs_tensor_info){
        .dtype = rs_dtype_name(stored->dtype),
        .bytes = rs_shape_elements(&shape) * rs_dtype_size(stored->dtype),
        .ndim = shape.ndim,
    };
    _Static_assert(sizeof out->shape == sizeof shape.dims, "the public limit of axes");
    memcpy(out->shape, shape.dims, sizeof out->shape);
    return RS_OK;
}

/* ---- Reading. ---- */

static rs_status fill(rs_loader *loader, const rs_checkpoint *checkpoint,
                      const rs_local_shard *given, size_t count, uint64_t largest_block,
                      rs_error *err) {
    const rs_model *model = &loader->source->model;
    rs_declared_shards shards = {0};
    RS_TRY(rs_declare_shards(&shards, given, count, true, loader->arena, err));
    RS_EACH (shard, shards) {
        rs_shard whole;
        size_t param = rs_map_get(&model->by_name, shard->name);
        int slot = rs_model_find_slot(model, shard->slot);
        if (rs_loaded_slot(&model->params.items[param], slot, shard->dtype) < 0)
            return fail_slot(loader->source, &model->params.items[param], shard->slot, err);
        RS_TRY(rs_shard_whole(&whole, shard->name, model, param, loader->arena, err));
        RS_TRY(rs_loader_add(loader, shard, &whole, slot, err));
    }
    RS_TRY(rs_loader_run(loader, rs_open_policy(&checkpoint->options.open),
                         &checkpoint->options.resources, err));
    return rs_check_load_alone(loader, largest_block, err);
}

rs_status rs_checkpoint_fill(const rs_checkpoint *checkpoint, const rs_local_shard *shards,
                             size_t count, uint64_t largest_block, rs_error *err) {
    rs_arena arena = {0};
    rs_loader loader = {
        .source = checkpoint->metadata, .arena = &arena, .terms.lock = PTHREAD_MUTEX_INITIALIZER};
    rs_status status = fill(&loader, checkpoint, shards, count, largest_block, err);
    rs_arena_free(&loader.terms.arena);
    rs_arena_free(&arena);
    return status;
}

rs_status rs_checkpoint_read(void *values, uint64_t bytes, rs_checkpoint *checkpoint,
                             const char *name, const char *slot, const uint64_t *start,
                             const uint64_t *count, rs_error *err) {
    rs_tensor_info info = {0};
    RS_TRY(rs_checkpoint_find(&info, checkpoint, name, slot, err));
    rs_local_shard box = {.struct_size = sizeof box,
                          .name = name,
                          .slot = slot,
                          .dtype = info.dtype,
                          .ndim = info.ndim,
                          .values = values};
    for (int axis = 0; axis < info.ndim; axis++) {
        uint64_t whole = box.shape[axis] = info.shape[axis];
        box.start[axis] = start ? start[axis] : 0;
        box.count[axis] = count ? count[axis] : whole - rs_min(box.start[axis], whole);
    }
    rs_declared_shard checked;
    RS_TRY(rs_declare_shard(&checked, &box, false, err));
    uint64_t needed = checked.end * rs_dtype_size(checked.dtype);
    if (bytes != needed)
        return rs_fail(err, RS_EUSAGE,
                       "%s of the %s of '%s' is %" PRIu64 " bytes of %s; give a buffer of that "
                       "size, not %" PRIu64,
                       rs_shape_label(&checked.size).text, slot, name, needed, info.dtype, bytes);
    return rs_checkpoint_fill(checkpoint, &box, 1, rs_max(bytes, RS_CHECKSUM_BLOCK), err);
}

rs_status rs_checkpoint_read_file(void *bytes, uint64_t size, const rs_checkpoint *checkpoint,
                                  const char *name, rs_error *err) {
    const rs_attachment *attachment = rs_metadata_attachment(checkpoint->metadata, name);
    if (!attachment || attachment->file->size != size)
        return rs_fail(err, RS_EUSAGE, "%s has no attachment %s of %" PRIu64 " bytes",
                       checkpoint->metadata->path, name, size);
    RS_TRY(rs_checksums_compare_range(attachment->file, 0, size, err));
    return rs_file_read(bytes, attachment->file, 0, size, err);
}
