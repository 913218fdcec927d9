/* Binding derived tensors to a family, as if a reader had found them. */
#include "checkpoint/quantised.h"

#include "checkpoint/source.h"
#include "family/binder.h"
#include "tensor/quantise.h"
#include "tensor/rearrange.h"

/* Where a parameter's values lie among the tensors. */
typedef struct holders {
    RS_ARRAY(rs_input) inputs;
    RS_ARRAY(rs_stored_box) boxes;
} holders;

static rs_status add_holders(holders *all, const rs_shard *shard, rs_input input, rs_arena *arena,
                             rs_error *err) {
    RS_EACH (box, shard->boxes) {
        holders *own = &all[box->param];
        rs_stored_box added = {.shard = shard, .box = box};
        RS_EACH (earlier, own->boxes)
            added.is_replica |= rs_rect_area(rs_rect_overlap(earlier->box->rect, box->rect)) > 0;
        input.is_reread = box->gap > 0; /* the boxes between its rows are loaded with it */
        RS_PUSH(own->inputs, input, arena, err);
        RS_PUSH(own->boxes, added, arena, err);
    }
    return RS_OK;
}

/* Decoding MXFP4 ends with a transposition, which gpt-oss's rules would undo. */
static rs_derivation shortened(rs_derivation unsharding) {
    const rs_input *input = unsharding.inputs;
    const rs_stored_box *from = unsharding.boxes;
    const rs_derivation *inner = rs_derivation_of(input->metadata, input->param, input->slot);
    if (unsharding.input_count > 1 || !from || !inner ||
        inner->operation != &rs_dequantise_mxfp4_operation || !from->shard->is_transposed ||
        rs_shard_cols(from->shard) != rs_shape_cols(&rs_input_param(input)->shape))
        return unsharding;
    uint64_t height = (uint64_t)inner->constant;
    if (from->box->stored_row % height + from->box->rect.cols > height)
        return unsharding;
    rs_derivation direct = *inner;
    direct.operation = &rs_dequantise_mxfp4_box_operation;
    direct.boxes = from;
    direct.matrix_elements = 0;
    return direct;
}

static rs_status derive_slots(rs_metadata *bound, rs_param *param, holders *own, rs_error *err) {
    uint64_t held = 0;
    RS_EACH (box, own->boxes)
        held += box->is_replica ? 0 : rs_rect_area(box->box->rect);
    if (own->inputs.count == 0 || held != rs_param_held_rows(param) * rs_shape_cols(&param->shape))
        return rs_fail(
            err, RS_ECORRUPT,
            "%s: no file holds the weight of '%s'; a file is missing, or is from another "
            "checkpoint",
            bound->path, param->name);
    const rs_slot *slots = rs_input_param(own->inputs.items)->slots;
    rs_derivation derivation = {.operation = &rs_unshard_operation,
                                .inputs = own->inputs.items,
                                .input_count = own->inputs.count,
                                .boxes = own->boxes.items};
    for (int slot = RS_WEIGHT; slot <= RS_MASTER; slot++) {
        param->slots[slot] = (rs_slot){.dtype = slots[slot].dtype, .origin = slots[slot].origin};
        RS_EACH (input, own->inputs)
            input->slot = slot;
        if (slots[slot].dtype != RS_NO_DTYPE && slots[slot].origin == slot)
            RS_TRY(rs_slot_derive(&param->slots[slot], slot, slots[slot].dtype,
                                  shortened(derivation), bound->arena, err));
    }
    return RS_OK;
}

static rs_status start_empty(rs_metadata **out, const rs_metadata *tensors, rs_error *err) {
    rs_metadata *bound;
    RS_NEW(bound, 1, tensors->arena, err);
    rs_metadata_init(bound, tensors->arena);
    bound->path = tensors->path;
    bound->format = tensors->format;
    bound->subformat = tensors->subformat;
    bound->format_state = tensors->format_state;
    bound->run = tensors->run;
    bound->attachments = tensors->attachments;
    bound->extra_states = tensors->extra_states;
    bound->model.adapter_config = tensors->model.adapter_config;
    bound->model.origin = tensors->model.origin;
    *out = bound;
    return rs_metadata_depend_on(bound, tensors, err);
}

/* Says where a parameter lies if one file has it whole, so that binding can see whether a copy of a
 * tied weight differs from it. */
static void locate(rs_stored_tensor *tensor, const rs_metadata *tensors, size_t param) {
    const rs_slot *weight = &tensors->model.params.items[param].slots[RS_WEIGHT];
    if (weight->derived || weight->origin != RS_WEIGHT || tensors->provide ||
        !tensors->first_stored_box || tensors->checkpoints.count != 1)
        return;
    const rs_metadata *holder = tensors->checkpoints.items[0];
    if (param >= holder->model.params.count)
        return;
    rs_stored_boxes boxes = rs_metadata_stored_boxes(holder, param, RS_WEIGHT);
    if (boxes.count == 0 || boxes.items->extents.count != 1)
        return;
    const rs_shard *shard = boxes.items->shard;
    const rs_extent *extent = boxes.items->extents.items;
    if (!rs_shard_keeps_order(shard) || !rs_shape_equal(&shard->shape, &tensor->shape) ||
        extent->partitions || extent->file == RS_NO_FILE ||
        extent->count != rs_shape_elements(&shard->shape))
        return;
    tensor->file = holder->files.items[extent->file];
    tensor->offset = extent->offset;
    tensor->dtype = rs_extent_dtype(holder, extent);
}

/* A second name that the source's files store, such as that of an MTP layer's embedding, is no mere
 * alias: a target of the same format stores it again. */
static void mark_stored_copies(rs_metadata *bound, const rs_metadata *tensors) {
    if (!rs_same(tensors->format, RS_CANONICAL))
        return;
    RS_EACH (shard, bound->layout.shards) {
        if (!shard->is_alias || rs_shard_param(shard, &bound->model)->is_opaque)
            continue;
        RS_EACH (stored, tensors->layout.shards)
            shard->is_alias &= stored->is_alias || !rs_same(stored->name, shard->name);
    }
}

/* Each parameter that has a weight, followed by its aliases. */
static rs_status list_stored(rs_stored_tensors *stored, const rs_metadata *tensors,
                             const rs_shape *shapes, rs_error *err) {
    const rs_model *model = &tensors->model;
    RS_EACH (param, model->params) {
        size_t index = param - model->params.items;
        rs_stored_tensor tensor = {.name = param->name,
                                   .shape = shapes ? shapes[index] : param->shape,
                                   .has_shape = true,
                                   .path = tensors->path};
        if (!rs_param_has(param, RS_WEIGHT))
            continue;
        locate(&tensor, tensors, index);
        RS_PUSH(*stored, tensor, tensors->arena, err);
        tensor.same_as = param->name;
        tensor.file = NULL;
        RS_EACH (alias, param->aliases) {
            tensor.name = *alias;
            RS_PUSH(*stored, tensor, tensors->arena, err);
        }
    }
    return RS_OK;
}

rs_status rs_metadata_rebind(const rs_metadata **out, const rs_metadata *tensors,
                             const rs_shape *shapes, const char *rules_path, rs_disk *disk,
                             rs_error *err) {
    rs_arena *arena = tensors->arena;
    const rs_model *model = &tensors->model;
    rs_metadata *bound;
    rs_stored_tensors stored = {0};
    RS_TRY(start_empty(&bound, tensors, err));
    bound->model.config = model->config;
    if (disk)
        RS_TRY(rs_metadata_adopt_config(bound, model->config, rules_path, disk, err));
    RS_TRY(list_stored(&stored, tensors, shapes, err));
    rs_binding binding = {.metadata = bound,
                          .notes = &(rs_notes){.arena = arena},
                          .framework = model->family ? RS_LOGICAL : RS_CANONICAL};
    RS_TRY(rs_bind(binding, &stored, err));
    mark_stored_copies(bound, tensors);

    holders *all;
    RS_NEW(all, bound->model.params.count, arena, err);
    const rs_stored_tensor *tensor = stored.items;
    RS_EACH (param, model->params) {
        rs_input input = {.metadata = tensors, .param = param - model->params.items};
        if (!rs_param_has(param, RS_WEIGHT))
            continue;
        if (tensor->shard != RS_NONE)
            RS_TRY(add_holders(all, &bound->layout.shards.items[tensor->shard], input, arena, err));
        tensor += 1 + param->aliases.count;
    }
    RS_EACH (param, bound->model.params)
        RS_TRY(derive_slots(bound, param, &all[param - bound->model.params.items], err));
    *out = bound;
    return RS_OK;
}
