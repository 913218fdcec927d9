/* The limit on a plan's size. Each stored array takes up to 2 KB while it is planned, and two
 * checksums in reshard.json, which must stay small enough to be read. */
#include "checkpoint/format.h"
#include "planning.h"

#include "family/family.h"

#define MOST_ARRAYS UINT64_C(8000000)

static uint64_t tensor_slots(const rs_param *param, const rs_model *model) {
    uint64_t slots = 0;
    for (int slot = 0; slot < model->slot_count; slot++)
        slots += rs_param_has_tensor(param, slot);
    return slots;
}

static rs_status check_arrays(const rs_plan *target, uint64_t arrays, rs_error *err) {
    if (arrays <= MOST_ARRAYS)
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED,
                   "in format %s, this model and topology would take %" PRIu64
                   " separately stored arrays, and the limit is %" PRIu64
                   "; give fewer ranks, or a format that does not cut each tensor for each rank",
                   target->format->name, arrays, MOST_ARRAYS);
}

rs_status rs_plan_check_recipes(const rs_plan *target, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const rs_topology *topology = &metadata->layout.topology;
    uint64_t arrays = 0;
    RS_EACH (recipe, rs_layout_recipes(&metadata->layout)->list) {
        const rs_param *param = &metadata->model.params.items[recipe->parts.items[0].param];
        uint64_t later_expert_ranks = recipe->expert < 0 ? topology->ep - 1 : 0;
        arrays += topology->tp * (tensor_slots(param, &metadata->model) + later_expert_ranks);
    }
    return check_arrays(target, arrays, err);
}

rs_status rs_plan_check_size(const rs_plan *target, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const rs_topology *topology = &metadata->layout.topology;
    uint64_t arrays = 0;
    RS_EACH (shard, metadata->layout.shards) {
        const rs_param *param = rs_shard_param(shard, &metadata->model);
        bool is_in_buffer =
            rs_format_can(target->format, RS_HAS_FLAT_BUFFERS) && rs_param_is_trained(param);
        uint64_t ranks = topology->strategy == RS_STAGE3 && !is_in_buffer ? topology->sharding : 1;
        arrays += shard->is_alias ? 0 : ranks * tensor_slots(param, &metadata->model);
    }
    return check_arrays(target, arrays, err);
}
