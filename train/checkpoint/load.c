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

rs_status rs_start_check(const rs_start *start, const rs_model *model, rs_error *err) {
    const rs_catalog *source = start->source;
    if (source && (rs_holding_check(model, &source->model, err) != RS_OK ||
                   rs_config_check_same(model->config, source->model.config, err) != RS_OK))
        return rs_wrap(err, "the config of %s and the checkpoint %s disagree", start->config_path,
                       source->path);
    return RS_OK;
}

/* ---- Loading. ---- */

/* Weights are not read where there are masters: they are the masters, rounded. */
static void leave_out_slots(rs_holding *holding, bool has_moments) {
    for (size_t param = 0; param < holding->model->params.count; param++) {
        char **values = holding->params[param].values;
        if (values[RS_MASTER])
            values[RS_WEIGHT] = NULL;
        if (!has_moments)
            values[RS_MOMENT1] = values[RS_MOMENT2] = NULL;
    }
}

rs_status rs_start_load(uint64_t *bytes_read, const rs_start *start, const rs_state *state,
                        const rs_model *model, bool has_moments, rs_error *err) {
    rs_arena *arena = start->source->arena;
    rs_image image;
    rs_holding holding;
    RS_TRY(rs_image_init(&image, state, model, false, arena, err));
    RS_TRY(rs_image_holding(&holding, &image, arena, err));
    leave_out_slots(&holding, has_moments);
    RS_TRY(rs_holding_load(bytes_read, &holding, start->source,
                           &(rs_resources){.memory = LOAD_MEMORY}, err));
    rs_image_upload(&image);
    return RS_OK;
}
