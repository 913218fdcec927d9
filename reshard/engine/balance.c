#include "engine/balance.h"

/* Bytes for each element of a view. */
typedef struct widths {
    uint64_t whole; /* on every sharding rank */
    uint64_t sharded;
} widths;

static widths widths_of(const rs_view *view, const rs_catalog *catalog) {
    const rs_param *param = rs_view_param(view, &catalog->model);
    bool shards_weights = catalog->layout.topology.strategy == RS_STAGE3;
    widths w = {0};
    for (int slot = 0; slot < catalog->model.slot_count; slot++) {
        uint64_t *width = slot == RS_WEIGHT && !shards_weights ? &w.whole : &w.sharded;
        if (rs_param_has_tensor(param, slot))
            *width += rs_dtype_size(param->slots[slot].dtype);
    }
    return w;
}

rs_status rs_count_rank_bytes(rs_rank_bytes *out, const rs_catalog *catalog, rs_arena *arena,
                              rs_error *err) {
    const rs_layout *layout = &catalog->layout;
    size_t sharding = layout->topology.sharding;
    *out = (rs_rank_bytes){.count = rs_cell_count(&layout->topology) * sharding};
    RS_NEW(out->items, out->count, arena, err);
    RS_EACH (view, layout->views) {
        if (view->is_alias)
            continue;
        uint64_t *ranks = out->items + rs_cell_index(&layout->topology, view->cell) * sharding;
        uint64_t elements = rs_shape_elements(&view->shape);
        widths w = widths_of(view, catalog);
        rs_span shares = rs_layout_shares(layout, view - layout->views.items);
        uint64_t even_part = shares.begin == shares.end ? rs_divide_up(elements, sharding) : 0;
        for (size_t rank = 0; rank < sharding; rank++)
            ranks[rank] += elements * w.whole + even_part * w.sharded;
        for (size_t i = shares.begin; i < shares.end; i++) {
            const rs_share *share = &layout->shares.items[i];
            ranks[share->rank] += rs_share_elements(share, view) * w.sharded;
        }
    }
    return RS_OK;
}
