#include "engine/balance.h"

/* Bytes for each element of a shard. */
typedef struct widths {
    uint64_t whole; /* on every sharding rank */
    uint64_t sharded;
} widths;

static widths widths_of(const rs_shard *shard, const rs_metadata *metadata) {
    const rs_param *param = rs_shard_param(shard, &metadata->model);
    bool shards_weights = metadata->layout.topology.strategy == RS_STAGE3;
    widths w = {0};
    for (int slot = 0; slot < metadata->model.slot_count; slot++) {
        uint64_t *width = slot == RS_WEIGHT && !shards_weights ? &w.whole : &w.sharded;
        if (rs_param_has_tensor(param, slot))
            *width += rs_dtype_size(param->slots[slot].dtype);
    }
    return w;
}

rs_status rs_count_rank_bytes(rs_rank_bytes *out, const rs_metadata *metadata, rs_arena *arena,
                              rs_error *err) {
    const rs_layout *layout = &metadata->layout;
    size_t sharding = layout->topology.sharding;
    *out = (rs_rank_bytes){.count = rs_cell_count(&layout->topology) * sharding};
    RS_NEW(out->items, out->count, arena, err);
    RS_EACH (shard, layout->shards) {
        if (shard->is_alias)
            continue;
        uint64_t *ranks = out->items + rs_cell_index(&layout->topology, shard->cell) * sharding;
        uint64_t elements = rs_shape_elements(&shard->shape);
        widths w = widths_of(shard, metadata);
        rs_span flat_ranges = rs_layout_flat_ranges(layout, shard - layout->shards.items);
        uint64_t even_part =
            flat_ranges.begin == flat_ranges.end ? rs_divide_up(elements, sharding) : 0;
        for (size_t rank = 0; rank < sharding; rank++)
            ranks[rank] += elements * w.whole + even_part * w.sharded;
        for (size_t i = flat_ranges.begin; i < flat_ranges.end; i++) {
            const rs_flat_range *flat_range = &layout->flat_ranges.items[i];
            ranks[flat_range->rank] += rs_flat_range_elements(flat_range, shard) * w.sharded;
        }
    }
    return RS_OK;
}
