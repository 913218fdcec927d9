/* Which of a target's values are computed and not copied. */
#include "plan.h"

#include "engine/conversion.h"
#include "tensor/quantise.h"

/* A parameter counts once for each operation, however many of its slots that gives. */
static rs_status count(rs_conversion *c, const rs_operation *operation, bool is_exact, size_t param,
                       rs_error *err) {
    const rs_metadata *target = &c->target.metadata;
    const rs_param *counted = &target->model.params.items[param];
    if (operation->moments == RS_INVALIDATES_MOMENTS && rs_param_is_trained(counted))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the optimizer state of '%s' would not fit weights that are %s; give "
                       "--weights-only",
                       counted->name, operation->phrase);
    rs_computed *found = NULL;
    RS_EACH (computed, c->computed)
        found = computed->operation == operation ? computed : found;
    if (!found) {
        RS_PUSH(c->computed, ((rs_computed){.operation = operation, .is_exact = true}),
                target->arena, err);
        found = &c->computed.items[c->computed.count - 1];
    }
    found->is_exact &= is_exact;
    if (found->tensors.count == 0 ||
        found->tensors.items[found->tensors.count - 1] != counted->name)
        RS_PUSH(found->tensors, counted->name, target->arena, err);
    return RS_OK;
}

static rs_status count_derivation(rs_conversion *c, const rs_derivation *derivation, size_t param,
                                  rs_error *err) {
    if (!derivation)
        return RS_OK;
    /* What the scales are made from is counted with their codes. */
    size_t inputs = derivation->operation == &rs_scales_operation ? 0 : derivation->input_count;
    for (size_t i = 0; i < inputs; i++) {
        const rs_input *input = &derivation->inputs[i];
        RS_TRY(count_derivation(c, rs_derivation_of(input->metadata, input->param, input->slot),
                                param, err));
    }
    const rs_operation *operation = derivation->operation;
    return operation->name ? count(c, operation, operation->is_exact, param, err) : RS_OK;
}

/* What it is to narrow a master to its weight's own type. NULL where that only ends an operation,
 * such as a mean, which is reported already. */
static const rs_operation *rounding_of(const rs_slot *master) {
    int origin = RS_MASTER;
    for (const rs_derivation *step = master->derived; step && step->input_count > 0;) {
        if (step->operation->moments == RS_INVALIDATES_MOMENTS)
            return NULL;
        origin = step->inputs->slot;
        step = rs_derivation_of(step->inputs->metadata, step->inputs->param, origin);
    }
    return origin == RS_MASTER ? &rs_round_operation : &rs_cast_operation;
}

rs_status rs_plan_list_computed(rs_conversion *c, rs_error *err) {
    const rs_metadata *target = &c->target.metadata;
    for (size_t param = 0; param < target->model.params.count; param++) {
        for (int slot = 0; slot < target->model.slot_count; slot++) {
            if (rs_metadata_stored_boxes(target, param, slot).count == 0)
                continue;
            const rs_slot *wanted = &target->model.params.items[param].slots[slot];
            const rs_slot *from = &c->source->model.params.items[param].slots[wanted->origin];
            RS_TRY(count_derivation(c, from->derived, param, err));
            const rs_slot *own = &c->source->model.params.items[param].slots[slot];
            bool keeps_type = slot == RS_WEIGHT && own->dtype == wanted->dtype;
            const rs_operation *cast = keeps_type ? rounding_of(from) : &rs_cast_operation;
            if (from->dtype != wanted->dtype && cast)
                RS_TRY(count(c, cast, rs_dtype_size(wanted->dtype) > rs_dtype_size(from->dtype),
                             param, err));
        }
    }
    return RS_OK;
}
