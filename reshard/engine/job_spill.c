/* The ranks' boxes as plain bytes in a file each. Only the plan that wrote them says what they are.
 */
#include "engine/job_source.h"

#include "checkpoint/rank_boxes.h"
#include "store/folder.h"

#include <stdio.h>

static rs_status plan_layout(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_layout *layout = &target->source->layout;
    metadata->layout = *layout;
    memset(&metadata->layout.shards, 0, sizeof layout->shards);
    RS_EACH (shard, layout->shards)
        RS_PUSH(metadata->layout.shards, *shard, metadata->arena, err);
    return RS_OK;
}

static rs_status plan_slot(rs_plan *target, size_t shard, int slot, const rs_rank_boxes *boxes,
                           rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_slot *held = &rs_plan_param(target, shard)->slots[slot];
    bool are_flat = rs_rank_boxes_are_flat(
        boxes, held->shape ? held->shape : &metadata->layout.shards.items[shard].shape);
    RS_EACH (box, *boxes) {
        rs_flat_range range = {.is_flat = true, .length = rs_shape_elements(&box->size)};
        rs_write_item item = {.slot = slot, .flat_range = &range};
        uint64_t offset;
        RS_TRY(
            rs_plan_box_shard(&item.shard, &range.begin, target, shard, slot, box, are_flat, err));
        RS_TRY(rs_file_plan_reserve(&offset, target->file_plans.items[box->rank],
                                    range.length * rs_dtype_size(held->dtype), err));
        RS_TRY(rs_plan_place(target, &item, box->rank, offset, err));
    }
    return RS_OK;
}

static rs_status plan_files(rs_plan *target, rs_error *err) {
    const rs_job_boxes *job = rs_plan_job_boxes(target);
    for (int rank = 0; rank < job->ranks; rank++) {
        rs_label name;
        size_t file;
        snprintf(name.text, sizeof name.text, "rank%d.bytes", rank);
        RS_TRY(rs_plan_add_file(&file, target, name.text, err));
    }
    for (size_t i = 0; i < target->source->layout.shards.count * RS_MAX_SLOTS; i++)
        RS_TRY(plan_slot(target, i / RS_MAX_SLOTS, (int)(i % RS_MAX_SLOTS), &job->boxes[i], err));
    return RS_OK;
}

const rs_format rs_format_spill = {
    .name = "spill",
    .capabilities = RS_HOLDS_ANY_STATE,
    .plan_layout = plan_layout,
    .plan_files = plan_files,
};

static rs_status open_file(rs_metadata *metadata, const char *name, const rs_file *written,
                           rs_disk *disk, rs_error *err) {
    rs_text sums = {.arena = metadata->arena};
    const char *path;
    rs_file *file;
    RS_TRY(rs_path_join(&path, metadata->path, name, metadata->arena, err));
    RS_TRY(rs_file_open(&file, disk, path, err));
    rs_checksums_format(&sums, written->checksums);
    RS_TRY(rs_text_check(&sums, err));
    RS_TRY(rs_checksums_parse(&file->checksums, rs_text_string(&sums), file->size, metadata->arena,
                              err));
    RS_PUSH(metadata->files, file, metadata->arena, err);
    return RS_OK;
}

/* Running a plan drops the extents of other ranks' files, so it is made again. */
rs_status rs_spill_open(const rs_metadata **out, const rs_conversion *spill,
                        const rs_metadata *source, rs_disk *disk, rs_error *err) {
    rs_conversion *again;
    RS_NEW(again, 1, source->arena, err);
    *again = (rs_conversion){.source = source,
                             .format = spill->format,
                             .request = spill->request,
                             .destination = spill->destination,
                             .policy = spill->policy};
    RS_TRY(rs_conversion_plan(again, source->arena, err));
    rs_metadata *metadata = &again->target.metadata;
    metadata->model.origin = source->model.origin;
    metadata->attachments = source->attachments;
    RS_EACH (param, metadata->model.params) {
        for (int slot = 0; slot < metadata->model.slot_count; slot++) {
            param->slots[slot].origin = slot;
            param->slots[slot].derived = NULL;
        }
    }
    for (size_t i = 0; i < spill->target.file_plans.count; i++)
        RS_TRY(open_file(metadata, spill->target.file_plans.items[i]->name,
                         spill->target.metadata.files.items[i], disk, err));
    *out = metadata;
    RS_TRY(rs_metadata_index(metadata, err));
    RS_TRY_IN_SCRATCH(scratch, rs_metadata_find_overlaps(metadata, &scratch, err));
    return rs_metadata_remove_offsets(metadata, err);
}
