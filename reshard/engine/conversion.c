/* Planning a conversion. output.c writes it. */
#include "engine/conversion.h"

#include "checkpoint/losses.h"
#include "checkpoint/quantised.h"
#include "family/model_class.h"
#include "plan.h"
#include "registry/registry.h"
#include "store/folder.h"
#include "tensor/remainders.h"

#include <math.h>

static bool is_placed(const rs_metadata *target, size_t param, int slot) {
    uint64_t elements = 0;
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(target, param, slot);
    RS_EACH (stored_box, stored_boxes)
        elements += stored_box->is_replica ? 0 : rs_rect_area(stored_box->box->rect);
    return elements >= rs_shape_elements(rs_slot_shape(&target->model.params.items[param], slot));
}

/* The last guard against rules or a writer that leave something out. Only a weight may be left
 * to its master. */
static rs_status check_placed(const rs_metadata *target, size_t index, rs_error *err) {
    const rs_param *param = &target->model.params.items[index];
    for (int slot = 0; slot < target->model.slot_count; slot++)
        if (rs_param_has_tensor(param, slot) && !is_placed(target, index, slot) &&
            !(slot == RS_WEIGHT && rs_param_has(param, RS_MASTER)))
            return rs_fail(err, RS_EUNSUPPORTED, "format %s has no place for all of the %s of '%s'",
                           target->format, target->model.slot_names[slot], param->name);
    return RS_OK;
}

static bool has_replicas(const rs_metadata *source, size_t param, int slot) {
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(source, param, slot);
    RS_EACH (stored_box, stored_boxes)
        if (stored_box->is_replica)
            return true;
    return false;
}

/* One region for each slot of the source that the target takes values from. A weight that the
 * target leaves to its master is still read if it has copies: a difference shows files that do not
 * belong together. */
static rs_status add_regions(rs_conversion *c, size_t index, rs_error *err) {
    const rs_metadata *target = &c->target.metadata;
    rs_param *param = &target->model.params.items[index];
    bool is_wanted[RS_MAX_SLOTS] = {false};
    for (int slot = 0; slot < target->model.slot_count; slot++) {
        int origin = param->slots[slot].origin;
        bool is_stored = rs_metadata_stored_boxes(target, index, slot).count > 0;
        if (!rs_param_has_tensor(param, slot) || is_wanted[origin] ||
            !(is_stored || (!c->policy.trusts_replicas && has_replicas(c->source, index, origin))))
            continue;
        is_wanted[origin] = true;
        const rs_derivation *derivation = rs_derivation_of(c->source, index, origin);
        if (derivation && derivation->operation->is_by_product)
            continue;
        rs_region region = rs_whole_region(&target->model, index, origin);
        if (!param->slots[slot].shape)
            region.rect.rows = rs_param_held_rows(param);
        region.other_slot = slot;
        RS_PUSH(c->regions, region, target->arena, err);
    }
    /* A weight that is not stored will be made from its master, however the source had rounded it.
     */
    if (!c->policy.trusts_replicas && rs_param_has(param, RS_WEIGHT) &&
        rs_param_has(param, RS_MASTER) &&
        rs_metadata_stored_boxes(target, index, RS_WEIGHT).count == 0)
        param->slots[RS_WEIGHT].origin = param->slots[RS_MASTER].origin;
    return RS_OK;
}

static uint64_t bytes_to_read(const rs_metadata *source, size_t param, int slot,
                              rs_read_policy policy) {
    const rs_derivation *derivation = rs_derivation_of(source, param, slot);
    const rs_slot *slots = source->model.params.items[param].slots;
    uint64_t bytes = 0;
    if (derivation) {
        /* Of an input that has more elements, as a stack of experts has, only a share is read. */
        uint64_t own = rs_shape_elements(&source->model.params.items[param].shape);
        for (size_t i = 0; i < derivation->input_count; i++) {
            const rs_input *input = &derivation->inputs[i];
            bytes += bytes_to_read(input->metadata, input->param, input->slot, policy) /
                     rs_max(rs_shape_elements(&rs_input_param(input)->shape) / rs_max(own, 1), 1);
        }
        return bytes;
    }
    rs_stored_boxes stored_boxes =
        rs_metadata_stored_boxes(rs_metadata_stored(source), param, slots[slot].origin);
    RS_EACH (stored_box, stored_boxes) {
        if (stored_box->is_replica && policy.trusts_replicas)
            continue;
        uint64_t copies = 1;
        RS_EACH (extent, stored_box->extents)
            copies += extent->is_replica && extent->begin == 0 && !policy.trusts_replicas;
        bytes += copies * rs_rect_area(stored_box->box->rect) *
                 rs_dtype_size(slots[slots[slot].origin].dtype);
    }
    return bytes;
}

static void count_bytes(rs_conversion *c) {
    RS_EACH (file_plan, c->target.file_plans)
        c->bytes_written += rs_file_plan_size(*file_plan);
    RS_EACH (region, c->regions)
        c->bytes_read += bytes_to_read(c->source, region->param, region->slot, c->policy);
}

/* A format of weights is an export, except where a job's folder in that format only changes its
 * files' sizes or types: it then keeps the optimizer that lies beside its weights. An optimizer
 * that was not read takes the rest of the training state with it. */
static void choose_scope(rs_plan *target) {
    const rs_request *request = target->request;
    const rs_extra_state *optimizer = rs_metadata_state(target->source, RS_STATE_OPTIMIZER);
    bool holds_only_weights = rs_format_can(target->format, RS_WEIGHTS_ONLY);
    bool stays_a_job =
        optimizer && !request->names_format && rs_same(optimizer->format, target->format->name);
    target->is_export = request->is_weights_only || (holds_only_weights && !stays_a_job);
    target->drops_training = target->is_export || (optimizer && !optimizer->format) ||
                             rs_request_drops(request, RS_STATE_OPTIMIZER);
    target->is_weights_only = target->drops_training || holds_only_weights;
}

/* Settings that the source lacks come from --settings, or else from --like. */
static rs_status complete_settings(rs_plan *target, rs_error *err) {
    rs_run_state *run = &target->metadata.run;
    const rs_run_state *like = &target->reference->run;
    const rs_settings *given = &target->request->settings;
    const struct {
        const char *name;
        double *value;
        rs_setting given;
        double like;
    } settings[] = {
        {"lr", &run->learning_rate, given->lr, like->learning_rate},
        {"beta1", &run->beta1, given->beta1, like->beta1},
        {"beta2", &run->beta2, given->beta2, like->beta2},
        {"epsilon", &run->epsilon, given->epsilon, like->epsilon},
        {"weight_decay", &run->weight_decay, given->weight_decay, like->weight_decay},
    };
    if (!rs_model_is_trained(&target->metadata.model))
        return RS_OK;
    for (size_t i = 0; i < RS_COUNT(settings); i++) {
        double *value = settings[i].value;
        rs_setting asked = settings[i].given;
        if (isnan(*value))
            *value = asked.is_given ? asked.value : settings[i].like;
        else if (asked.is_given && (float)asked.value != (float)*value)
            return rs_fail(err, RS_EUSAGE,
                           "--settings gives %s=%g, but %s was saved with %g; leave it out, as "
                           "--settings is only for what the source lacks",
                           settings[i].name, asked.value, target->source->path, *value);
    }
    if (!run->groups) {
        run->groups = like->groups;
        run->optimizers = run->optimizers ? run->optimizers : like->optimizers;
    }
    return RS_OK;
}

static rs_status plan_layout_and_files(rs_conversion *c, rs_arena *scratch, rs_error *err) {
    rs_plan *target = &c->target;
    target->scratch = scratch;
    rs_status status = rs_plan_layout(target, err);
    if (status == RS_OK && c->request->dtype == RS_F8_E4M3 &&
        !rs_model_quantised(&c->source->model))
        status = rs_plan_quantise(&c->source, target, err);
    if (status == RS_OK)
        status = rs_plan_pass_on_state(target, err);
    if (status == RS_OK)
        status = target->format->plan_files(target, err);
    target->scratch = NULL;
    return status;
}

rs_status rs_conversion_plan(rs_conversion *c, rs_arena *arena, rs_error *err) {
    rs_plan *target = &c->target;
    const rs_given_options *given = &c->request->format_options;
    *target = (rs_plan){
        .format = c->format,
        .source = c->source,
        .reference = c->like ? c->like : c->source,
        .request = c->request,
        .report = {.notes = {.arena = arena}, .resume_with = {.arena = arena}},
    };
    rs_metadata *metadata = &target->metadata;
    rs_metadata_init(metadata, arena);
    metadata->path = c->destination;
    metadata->format = c->format->name;
    choose_scope(target);
    if (c->format->encoder && rs_path_is_bucket(c->destination))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "format %s is written out of order, which a bucket does not allow; write it "
                       "to a disk, and upload that",
                       c->format->name);
    RS_TRY(rs_refuse_foreign_options(given, c->format->name, NULL, err));
    RS_TRY(rs_format_parse_options(&target->options, c->format, given, arena, err));
    RS_TRY(rs_plan_slots(target, err));
    RS_TRY(rs_plan_adapters(target, err));
    RS_TRY(rs_plan_optional_slots(target, err));
    RS_TRY(rs_plan_like(target, err));
    RS_TRY(complete_settings(target, err));
    RS_TRY_IN_SCRATCH(scratch, plan_layout_and_files(c, &scratch, err));
    RS_TRY(rs_plan_check_losses(target, err));
    RS_TRY(rs_text_check(&target->report.resume_with, err));
    RS_TRY(rs_metadata_index(metadata, err));
    RS_TRY(rs_metadata_apply_offsets(&c->source, metadata, err));
    RS_TRY(rs_metadata_split_masters(&c->source, metadata, err));
    RS_TRY(rs_plan_list_computed(c, err));
    for (size_t param = 0; param < metadata->model.params.count; param++) {
        RS_TRY(check_placed(metadata, param, err));
        RS_TRY(add_regions(c, param, err));
    }
    count_bytes(c);
    return rs_find_uncounted(&c->uncounted, c->source, c->regions, arena, err);
}
