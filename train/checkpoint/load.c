#include "checkpoint/load.h"

#include "checkpoint/image.h"
#include "io/folder.h"
#include "model/config.h"
#include "registry/registry.h"

#include <limits.h>
#include <stdio.h>

#define LOAD_MEMORY (64 * RS_MIB)

/* ---- Finding the start. ---- */

/* `path` is NULL where nothing is to be resumed. */
static rs_status choose_resume(const char **path, const rs_options *o, int64_t highest_step,
                               rs_error *err) {
    bool is_optional = rs_same(o->resume, "if-any");
    bool is_auto = is_optional || rs_same(o->resume, "auto");
    *path = !is_auto ? o->resume : highest_step >= 0 ? o->output : NULL;
    if (!o->resume && highest_step >= 0)
        return rs_fail(err, RS_EUSAGE,
                       "%s has checkpoints already; give --resume auto to go on from them, or "
                       "another --output",
                       o->output);
    if (is_auto && !*path && !(is_optional && o->model))
        return rs_fail(err, RS_EUSAGE,
                       "%s has no checkpoint to resume; --resume if-any with --model starts afresh "
                       "in that case",
                       o->output);
    return RS_OK;
}

static rs_status open_model(rs_start *start, const char *path, rs_disk *disk, rs_arena *arena,
                            rs_error *err) {
    rs_path_kind kind;
    bool is_checkpoint = false;
    start->config_path = path;
    RS_TRY(rs_path_kind_of(&kind, disk, path, err));
    if (kind == RS_PATH_FILE && !rs_ends_with(path, ".json"))
        RS_TRY(rs_is_checkpoint(&is_checkpoint, path, disk, arena, err));
    if (kind == RS_PATH_FILE && !is_checkpoint) {
        rs_file *file;
        RS_TRY(rs_file_open(&file, disk, path, err));
        return rs_json_load(&start->config, file, arena, err);
    }
    RS_TRY(rs_catalog_open(&start->source, path, &(rs_open_options){0}, disk, arena, err));
    start->config = start->source->model.config;
    return RS_OK;
}

static rs_status open_start(rs_start *start, const char *model, const char *resume, rs_arena *arena,
                            rs_error *err) {
    rs_disk *disk;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, arena, err));
    if (model)
        RS_TRY(open_model(start, model, disk, arena, err));
    start->is_resume = resume != NULL;
    if (resume) {
        rs_open_options options = {.fallback_config = start->config};
        RS_TRY(rs_catalog_open(&start->source, resume, &options, disk, arena, err));
    }
    if (resume && !start->config) {
        start->config = start->source->model.config;
        start->config_path = start->source->path;
    }
    if (!start->config)
        return rs_fail(err, RS_EUSAGE, "%s has no config.json; %s", start->config_path,
                       resume ? "give it with --model" : "put the model's beside its weights");
    return RS_OK;
}

/* The first rank decides what "newest" means, and the others open what it did. */
rs_status rs_start_find(rs_start *out, const rs_options *options, int64_t highest_step,
                        rs_group *world, rs_arena *arena, rs_error *err) {
    char chosen[PATH_MAX] = "";
    const char *resume = NULL;
    rs_status status = RS_OK;
    *out = (rs_start){0};
    if (world->rank == 0)
        status = choose_resume(&resume, options, highest_step, err);
    if (world->rank == 0 && status == RS_OK)
        status = open_start(out, options->model, resume, arena, err);
    RS_TRY(rs_follow_first(world, status, err));
    if (resume)
        snprintf(chosen, sizeof chosen, "%s", out->source->path);
    rs_broadcast_bytes(world, chosen, sizeof chosen, 0);
    if (world->rank != 0)
        status = open_start(out, options->model, *chosen ? chosen : NULL, arena, err);
    return rs_agree(world, status, err);
}

static rs_status check_params(const rs_model *found, const rs_model *model, rs_error *err) {
    RS_EACH (param, model->params) {
        size_t index = rs_map_get(&found->by_name, param->name);
        if (index == RS_NONE)
            return rs_fail(err, RS_EUSAGE, "the checkpoint lacks '%s'", param->name);
        const rs_param *held = &found->params.items[index];
        if (!rs_shape_equal(&held->shape, &param->shape))
            return rs_fail(err, RS_EUSAGE, "'%s' has the shape %s, but %s in the checkpoint",
                           param->name, rs_shape_label(&param->shape).text,
                           rs_shape_label(&held->shape).text);
        if (!rs_same(held->name, param->name))
            return rs_fail(err, RS_EUSAGE, "the checkpoint ties '%s' to '%s'", param->name,
                           held->name);
    }
    RS_EACH (held, found->params) {
        size_t index = rs_map_get(&model->by_name, held->name);
        if (index == RS_NONE || !rs_same(model->params.items[index].name, held->name))
            return rs_fail(err, RS_EUSAGE, "the model has no place for '%s'", held->name);
    }
    return RS_OK;
}

rs_status rs_start_check(const rs_start *start, const rs_model *model, rs_error *err) {
    const rs_catalog *source = start->source;
    if (source && (check_params(&source->model, model, err) != RS_OK ||
                   rs_config_check_same(model->config, source->model.config, err) != RS_OK))
        return rs_wrap(err, "the config of %s and the checkpoint %s disagree", start->config_path,
                       source->path);
    return RS_OK;
}

/* ---- Loading. ---- */

static rs_status copy_tile(void *image, rs_tile *tile, rs_worker *worker, rs_error *err) {
    (void)worker;
    (void)err;
    RS_EACH (patch, *tile) {
        rs_matrix part =
            rs_image_part(image, patch->task->other_param, patch->task->other_slot, patch->rect);
        rs_matrix_copy(&part, &patch->values);
    }
    return RS_OK;
}

/* Weights are not read where there are masters: they are the masters, rounded. */
static rs_status add_tasks(rs_pass *pass, const rs_tensor *tensor, const rs_model *model,
                           bool has_moments, rs_arena *arena, rs_error *err) {
    const rs_model *found = &pass->source->model;
    size_t index = rs_map_get(&found->by_name, tensor->param->name);
    const rs_param *held = &found->params.items[index];
    for (int slot = RS_MASTER; slot <= (has_moments ? RS_MOMENT2 : RS_MASTER); slot++) {
        rs_task task = {
            .param = index,
            .slot = rs_param_has_tensor(held, slot) ? slot : RS_WEIGHT,
            .other_param = tensor->param - model->params.items,
            .other_slot = rs_param_has(tensor->param, slot) ? slot : RS_WEIGHT,
        };
        if (!rs_dtype_is_castable(held->slots[task.slot].dtype))
            return rs_fail(err, RS_EUNSUPPORTED, "%s: cannot train '%s', whose %s is %s",
                           pass->source->path, held->name, found->slot_names[task.slot],
                           rs_dtype_name(held->slots[task.slot].dtype));
        RS_TRY(rs_image_add_tasks(&pass->tasks, tensor, task, arena, err));
    }
    return RS_OK;
}

rs_status rs_start_load(uint64_t *bytes_read, const rs_start *start, const rs_state *state,
                        const rs_model *model, bool has_moments, rs_error *err) {
    rs_arena *arena = start->source->arena;
    rs_image image;
    rs_pass pass = {start->source, .visit = copy_tile, .state = &image};
    RS_TRY(rs_image_init(&image, state, model, false, arena, err));
    RS_EACH (tensor, state->tensors)
        RS_TRY(add_tasks(&pass, tensor, model, has_moments, arena, err));
    RS_TRY(rs_pass_run(&pass, &(rs_resources){.memory = LOAD_MEMORY}, err));
    rs_image_upload(&image);
    *bytes_read = pass.bytes_read;
    return RS_OK;
}
