/* Reading single tensors, or boxes of them, from a checkpoint that stays open. */
#include "checkpoint.h"

#include "inspect.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

rs_status rs_anchor_path(const char **out, const char *path, rs_arena *arena, rs_error *err) {
    char here[PATH_MAX];
    if (path[0] == '/' || path[0] == '\0')
        return rs_arena_printf(out, arena, err, "%s", path);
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
    RS_TRY(rs_command_open(&checkpoint->metadata, &lasting, path));
    RS_TRY(rs_note_unchecked(command, checkpoint->metadata));
    rs_report_metadata(command, checkpoint->metadata);
    rs_report_tensors(command, &checkpoint->metadata->model);
    return RS_OK;
}

rs_status rs_checkpoint_open(rs_checkpoint **out, const char *path, const rs_options *options,
                             rs_error *err) {
    *out = NULL;
    rs_checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint)
        return rs_out_of_memory(err);
    pthread_mutex_init(&checkpoint->lock, NULL);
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
    pthread_mutex_destroy(&checkpoint->lock);
    free(checkpoint);
}

const rs_report *rs_checkpoint_report(const rs_checkpoint *checkpoint) {
    return checkpoint->report;
}

int64_t rs_checkpoint_step(const rs_checkpoint *checkpoint) {
    return checkpoint->metadata->run.step;
}

/* ---- Checksums. ---- */

/* Gives the file a private copy of its checksums, without the blocks above `largest_block`. */
static rs_status copy_checksums(rs_file *file, uint64_t largest_block, rs_arena *scratch,
                                rs_error *err) {
    const rs_checksums *all = file->checksums;
    rs_checksums *copy;
    RS_NEW(copy, 1, scratch, err);
    *copy = *all;
    RS_NEW(copy->blocks.items, all->blocks.count, scratch, err);
    copy->blocks.count = 0;
    copy->blocks.capacity = all->blocks.count;
    RS_EACH (block, all->blocks)
        if (block->size <= largest_block)
            memcpy(&copy->blocks.items[copy->blocks.count++], block, sizeof *block);
    file->checksums = copy;
    return RS_OK;
}

rs_status rs_checkpoint_use(rs_checkpoint *checkpoint, uint64_t largest_block,
                            rs_status (*work)(rs_checkpoint *, void *state, rs_error *),
                            void *state, rs_error *err) {
    const rs_metadata *metadata = checkpoint->metadata;
    rs_arena scratch = {0};
    rs_checksums **originals =
        rs_arena_alloc(&scratch, metadata->files.count, sizeof(rs_checksums *));
    if (!originals)
        return rs_out_of_memory(err);
    rs_status status = RS_OK;
    pthread_mutex_lock(&checkpoint->lock);
    for (size_t i = 0; i < metadata->files.count; i++) {
        originals[i] = metadata->files.items[i]->checksums;
        if (originals[i] && status == RS_OK)
            status = copy_checksums(metadata->files.items[i], largest_block, &scratch, err);
    }
    if (status == RS_OK)
        status = work(checkpoint, state, err);
    for (size_t i = 0; i < metadata->files.count; i++)
        metadata->files.items[i]->checksums = originals[i];
    pthread_mutex_unlock(&checkpoint->lock);
    rs_arena_free(&scratch);
    return status;
}

/* ---- Finding a tensor. ---- */

typedef struct box_read {
    size_t param;
    int slot;
    rs_slot stored;
    rs_shape shape; /* of the whole tensor */
    uint64_t start[RS_MAX_DIMS];
    rs_shape size;
    char *values; /* (size) */
    rs_regions regions;
} box_read;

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

static rs_status find(box_read *out, const rs_metadata *metadata, const char *name,
                      const char *slot, rs_error *err) {
    const rs_model *model = &metadata->model;
    *out = (box_read){.param = rs_map_get(&model->by_name, name),
                      .slot = rs_model_find_slot(model, slot)};
    if (out->param == RS_NONE)
        return rs_fail(err, RS_EUSAGE,
                       "%s has no tensor '%s'; 'reshard inspect --tensors' lists its names, such "
                       "as '%s'",
                       metadata->path, name,
                       model->params.count ? model->params.items[0].name : "");
    const rs_param *param = &model->params.items[out->param];
    if (out->slot == RS_MASTER)
        out->slot = rs_param_master_slot(param);
    if (out->slot < 0 || !rs_param_has(param, out->slot))
        return fail_slot(metadata, param, slot, err);
    out->stored = param->slots[out->slot];
    if (!out->stored.is_scalar)
        out->shape = *rs_slot_shape(param, out->slot);
    return RS_OK;
}

rs_status rs_checkpoint_find(rs_tensor_info *out, const rs_checkpoint *checkpoint, const char *name,
                             const char *slot, rs_error *err) {
    box_read b;
    RS_TRY(find(&b, checkpoint->metadata, name, slot, err));
    *out = (rs_tensor_info){
        .dtype = rs_dtype_name(b.stored.dtype),
        .bytes = rs_shape_elements(&b.shape) * rs_dtype_size(b.stored.dtype),
        .ndim = b.shape.ndim,
    };
    _Static_assert(sizeof out->shape == sizeof b.shape.dims, "the public limit of axes");
    memcpy(out->shape, b.shape.dims, sizeof out->shape);
    return RS_OK;
}

/* ---- Reading a box. ---- */

static rs_status set_range(box_read *b, const uint64_t *start, const uint64_t *count,
                           rs_error *err) {
    b->size = b->shape;
    for (int axis = 0; axis < b->shape.ndim; axis++) {
        uint64_t whole = b->shape.dims[axis];
        b->start[axis] = start ? start[axis] : 0;
        b->size.dims[axis] = count ? count[axis] : whole - rs_min(b->start[axis], whole);
        if (b->start[axis] > whole || b->size.dims[axis] > whole - b->start[axis])
            return rs_fail(err, RS_EUSAGE,
                           "%" PRIu64 " indices from %" PRIu64 " on axis %d lie outside the shape "
                           "%s",
                           b->size.dims[axis], b->start[axis], axis,
                           rs_shape_label(&b->shape).text);
    }
    return RS_OK;
}

/* In the parameter's matrix, a box is one or more equally wide column ranges, each a region. */
static rs_status add_regions(box_read *b, rs_arena *arena, rs_error *err) {
    int cut_axis = b->shape.ndim - 1; /* the last that the box takes part of */
    while (cut_axis > 0 && b->size.dims[cut_axis] == b->shape.dims[cut_axis])
        cut_axis--;
    rs_region region = {
        .param = b->param,
        .slot = b->slot,
        .rect = {.row = b->start[0], .col = 0, .rows = rs_shape_rows(&b->size), .cols = 1}};
    for (int axis = cut_axis > 1 ? cut_axis : 1; axis < b->size.ndim; axis++)
        region.rect.cols *= b->size.dims[axis];
    for (uint64_t first = 0; first < rs_shape_cols(&b->size); first += region.rect.cols) {
        uint64_t rest = first;
        uint64_t stride = 1;
        region.rect.col = 0;
        for (int axis = b->size.ndim - 1; axis > 0; axis--) {
            region.rect.col += (b->start[axis] + rest % b->size.dims[axis]) * stride;
            rest /= b->size.dims[axis];
            stride *= b->shape.dims[axis];
        }
        RS_PUSH(b->regions, region, arena, err);
    }
    return RS_OK;
}

static rs_status copy_tile(void *state, rs_tile *tile, rs_thread *thread, rs_error *err) {
    const box_read *b = state;
    uint64_t width = rs_shape_cols(&b->size);
    (void)thread;
    (void)err;
    RS_EACH (part, *tile) {
        rs_rect run = part->region->rect;
        rs_matrix values = {.data = b->values,
                            .dtype = b->stored.dtype,
                            .rows = run.rows,
                            .cols = run.cols,
                            .row_stride = width,
                            .col_stride = 1};
        values.data = rs_matrix_at(&values, 0, (part->region - b->regions.items) * run.cols);
        rs_matrix wanted = rs_part_of(&values, run, part->rect);
        rs_matrix_copy(&wanted, &part->values);
    }
    return RS_OK;
}

static rs_status read_box(rs_checkpoint *checkpoint, void *state, rs_error *err) {
    box_read *b = state;
    rs_arena scratch = {0};
    rs_status status = add_regions(b, &scratch, err);
    rs_pass pass = {.source = checkpoint->metadata,
                    .regions = b->regions,
                    .policy = rs_open_policy(&checkpoint->options.open),
                    .visit = copy_tile,
                    .state = b};
    if (status == RS_OK)
        status = rs_pass_run(&pass, &checkpoint->options.resources, err);
    rs_arena_free(&scratch);
    return status;
}

rs_status rs_checkpoint_read(void *values, uint64_t bytes, rs_checkpoint *checkpoint,
                             const char *name, const char *slot, const uint64_t *start,
                             const uint64_t *count, rs_error *err) {
    box_read b;
    RS_TRY(find(&b, checkpoint->metadata, name, slot, err));
    if (set_range(&b, start, count, err) != RS_OK)
        return rs_wrap(err, "'%s'", name);
    uint64_t needed = rs_shape_elements(&b.size) * rs_dtype_size(b.stored.dtype);
    if (bytes != needed)
        return rs_fail(err, RS_EUSAGE,
                       "%s of the %s of '%s' is %" PRIu64 " bytes of %s; give a buffer of that "
                       "size, not %" PRIu64,
                       rs_shape_label(&b.size).text, slot, name, needed,
                       rs_dtype_name(b.stored.dtype), bytes);
    if (b.stored.is_scalar)
        memcpy(values, &b.stored.bits, bytes);
    if (b.stored.is_scalar || bytes == 0)
        return RS_OK;
    b.values = values;
    return rs_checkpoint_use(checkpoint, rs_max(bytes, RS_CHECKSUM_BLOCK), read_box, &b, err);
}
