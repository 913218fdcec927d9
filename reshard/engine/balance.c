#include "engine/balance.h"

#include "family/family.h"
#include "registry/registry.h"

/* Bytes for each element of a shard. */
typedef struct widths {
    uint64_t whole; /* on every sharding rank */
    uint64_t sharded;
} widths;

static widths widths_of(const rs_param *param, const rs_metadata *metadata) {
    bool shards_weights = metadata->layout.topology.strategy == RS_STAGE3;
    widths w = {0};
    for (int slot = 0; slot < metadata->model.slot_count; slot++) {
        uint64_t *width = slot == RS_WEIGHT && !shards_weights ? &w.whole : &w.sharded;
        if (rs_param_has_tensor(param, slot))
            *width += rs_dtype_size(param->slots[slot].dtype);
    }
    return w;
}

/* Whether the job has several ranks, but its files have whole tensors that the loader cuts. */
static bool is_cut_by_loader(const rs_metadata *metadata) {
    const rs_layout *layout = &metadata->layout;
    if ((rs_cell_count(&layout->topology) == 1 && layout->topology.dp <= 1 &&
         layout->topology.sharding == 1) ||
        rs_layout_recipes(layout)->list.count == 0)
        return false;
    for (const rs_format *const *format = rs_formats; *format; format++)
        if (rs_same((*format)->name, metadata->format))
            return (*format)->cut_by_loader & RS_HAS_TP;
    return false;
}

/* What a rank holds of a recipe. A distributed optimizer spreads its state over the data-parallel
 * ranks that have the same weights. */
static uint64_t recipe_bytes(const rs_recipe *recipe, const rs_metadata *metadata) {
    const rs_topology *topology = &metadata->layout.topology;
    uint64_t replicas = metadata->layout.scheme ? topology->dp : 1;
    uint64_t bytes = 0;
    replicas = rs_max(recipe->expert >= 0 ? replicas / topology->ep : replicas, 1);
    replicas *= topology->sharding;
    RS_EACH (part, recipe->parts) {
        const rs_param *param = &metadata->model.params.items[part->param];
        uint64_t elements = rs_divide_up(part->rows * rs_shape_cols(&param->shape),
                                         recipe->split >= 0 ? topology->tp : 1);
        widths w = widths_of(param, metadata);
        bytes += elements * w.whole + rs_divide_up(elements, replicas) * w.sharded;
    }
    return bytes;
}

static void count_recipes(rs_rank_bytes *out, const rs_metadata *metadata) {
    const rs_topology *topology = &metadata->layout.topology;
    const rs_recipes *recipes = rs_layout_recipes(&metadata->layout);
    RS_EACH (recipe, recipes->list) {
        if (recipe->is_tied && topology->pp == 1)
            continue;
        uint64_t bytes = recipe_bytes(recipe, metadata);
        bool is_expert = recipe->expert >= 0;
        int first =
            is_expert ? (int)((int64_t)recipe->expert * topology->ep / recipes->experts) : 0;
        rs_cell cell = {.pp = rs_chunk_of_item(topology, recipes->layers, recipe->item) %
                              topology->pp};
        for (cell.ep = first; cell.ep < (is_expert ? first + 1 : topology->ep); cell.ep++)
            for (cell.tp = 0; cell.tp < topology->tp; cell.tp++)
                out->items[(size_t)rs_cell_index(topology, cell) * topology->sharding] += bytes;
    }
}

rs_status rs_count_rank_bytes(rs_rank_bytes *out, const rs_metadata *metadata, rs_arena *arena,
                              rs_error *err) {
    const rs_layout *layout = &metadata->layout;
    size_t sharding = layout->topology.sharding;
    *out = (rs_rank_bytes){.count = rs_cell_count(&layout->topology) * sharding};
    RS_NEW(out->items, out->count, arena, err);
    if (is_cut_by_loader(metadata)) {
        count_recipes(out, metadata);
        return RS_OK;
    }
    RS_EACH (shard, layout->shards) {
        if (shard->is_alias)
            continue;
        uint64_t *ranks = out->items + rs_cell_index(&layout->topology, shard->cell) * sharding;
        uint64_t elements = rs_shape_elements(&shard->shape);
        widths w = widths_of(rs_shard_param(shard, &metadata->model), metadata);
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
