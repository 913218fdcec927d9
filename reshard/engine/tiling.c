#include "tiling.h"

/* Where both sides store the same orientation, small tiles already give long runs, and stay in the
 * cache. They grow with the number of tensor-parallel ranks that share their rows. */
#define COPYING_BYTES_FOR_EACH_RANK RS_MIB
#define FEWEST_COUNTED_RANKS 4
#define MOST_COUNTED_RANKS 8
/* A short write costs about this many short reads. */
#define WRITE_COST 4
#define PART_ALIGNMENT 64
/* A permutation shows among the first boxes of its parameter. */
#define BOXES_SEARCHED 8

/* ---- Grouping. Parameters that lie side by side in the rows of a stored tensor, or interleave,
 * must share their tiles, or each would be read or written in short runs. ---- */

static size_t find_group(size_t *groups, size_t param) {
    while (groups[param] != param) {
        groups[param] = groups[groups[param]];
        param = groups[param];
    }
    return param;
}

/* Whether a box lies in the gaps of the one before it. */
static bool interleaves(const rs_shard *shard, const rs_box *box) {
    if (box == shard->boxes.items || box->gap == 0)
        return false;
    uint64_t distance = shard->is_transposed ? box->stored_col - box[-1].stored_col
                                             : box->stored_row - box[-1].stored_row;
    return distance - 1 < box[-1].gap;
}

/* `to_source` maps the metadata's parameters to the source's, or is NULL for the source itself. */
static void join_fused(size_t *groups, const rs_metadata *metadata, const size_t *to_source) {
    RS_EACH (shard, metadata->layout.shards) {
        for (size_t i = 1; i < shard->boxes.count; i++) {
            const rs_box *box = &shard->boxes.items[i];
            size_t a = to_source ? to_source[box[-1].param] : box[-1].param;
            size_t b = to_source ? to_source[box->param] : box->param;
            if ((box->stored_col > 0 || interleaves(shard, box)) && a != RS_NONE && b != RS_NONE)
                groups[find_group(groups, b)] = find_group(groups, a);
        }
    }
}

rs_status rs_tiling_group(const size_t **out, const rs_pass *pass, rs_arena *arena, rs_error *err) {
    size_t count = pass->source->model.params.count;
    size_t *groups;
    RS_NEW(groups, count, arena, err);
    for (size_t param = 0; param < count; param++)
        groups[param] = param;
    join_fused(groups, pass->source, NULL);
    if (pass->other) {
        size_t *to_source;
        RS_NEW(to_source, pass->other->model.params.count, arena, err);
        for (size_t param = 0; param < pass->other->model.params.count; param++)
            to_source[param] = RS_NONE;
        RS_EACH (region, pass->regions)
            to_source[region->other_param] = region->param;
        join_fused(groups, pass->other, to_source);
    }
    for (size_t param = 0; param < count; param++)
        groups[param] = find_group(groups, param);
    *out = groups;
    return RS_OK;
}

typedef struct grouped_region {
    size_t group; /* repeated regions have their own */
    const rs_region *region;
} grouped_region;

static int by_group_and_slot(const void *left, const void *right) {
    const grouped_region *a = left;
    const grouped_region *b = right;
    if (a->group != b->group)
        return rs_compare_u64(a->group, b->group);
    if (a->region->slot != b->region->slot)
        return a->region->slot - b->region->slot;
    return (a->region > b->region) - (a->region < b->region);
}

/* ---- Cutting. ---- */

static rs_dtype region_dtype(const rs_model *model, const rs_region *region) {
    return model->params.items[region->param].slots[region->slot].dtype;
}

static rs_grain grain_in(const rs_metadata *metadata, size_t param, int slot) {
    return metadata && metadata->grains ? *rs_metadata_grain(metadata, param, slot) : (rs_grain){0};
}

/* The rows that a permutation mixes, such as those of one head; 1 without any. */
static uint64_t permuted_rows(const rs_metadata *metadata, size_t param, int slot) {
    if (!metadata)
        return 1;
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(metadata, param, slot);
    RS_EACH (stored_box, stored_boxes) {
        const rs_box *box = stored_box->box;
        if (interleaves(stored_box->shard, box) && box[-1].param == box->param)
            return box->rect.rows * (box->gap + 1);
        if (stored_box - stored_boxes.items >= BOXES_SEARCHED)
            break;
    }
    return 1;
}

/* Regions are cut between chunks: the other metadata's, or else the source's. */
rs_grain rs_region_grain(const rs_pass *pass, const rs_region *region) {
    const rs_derivation *derivation = rs_derivation_of(pass->source, region->param, region->slot);
    if (derivation && derivation->operation->needs_whole_groups)
        return derivation->group;
    rs_grain grain = grain_in(pass->other, region->other_param, region->other_slot);
    if (grain.rows == 0)
        grain = grain_in(pass->source, region->param, region->slot);
    if (grain.rows > 0)
        return grain;
    int origin = pass->source->model.params.items[region->param].slots[region->slot].origin;
    return (rs_grain){
        .rows = rs_max(permuted_rows(pass->source, region->param, origin),
                       permuted_rows(pass->other, region->other_param, region->other_slot)),
        .cols = 1};
}

static uint64_t longest_part(uint64_t size, uint64_t grain, uint64_t cuts) {
    return rs_min(rs_divide_up(rs_divide_up(size, grain), cuts) * grain, size);
}

static uint64_t tile_bytes(const rs_tile_grid *grid, const rs_pass *pass) {
    const rs_model *model = &pass->source->model;
    uint64_t bytes = 0;
    for (size_t i = 0; i < grid->region_count; i++) {
        const rs_region *region = grid->regions[i];
        rs_grain grain = rs_region_grain(pass, region);
        uint64_t elements = longest_part(region->rect.rows, grain.rows, grid->row_cuts) *
                            longest_part(region->rect.cols, grain.cols, grid->col_cuts);
        bytes += rs_round_up(elements * rs_dtype_size(region_dtype(model, region)), PART_ALIGNMENT);
    }
    return bytes;
}

static bool is_stored_transposed(const rs_metadata *metadata, size_t param, int slot,
                                 bool otherwise) {
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(metadata, param, slot);
    if (stored_boxes.count == 0)
        return otherwise;
    const rs_derivation *derivation = rs_derivation_of(metadata, param, slot);
    return stored_boxes.items[0].shard->is_transposed &&
           !(derivation && derivation->operation->ignores_shards);
}

/* A grid's size in grains, along the source's stored rows and across them. */
typedef struct grid_size {
    uint64_t along;
    uint64_t across;
} grid_size;

static grid_size measure(const rs_tile_grid *grid, const rs_pass *pass) {
    uint64_t rows = 0;
    uint64_t cols = 0;
    for (size_t i = 0; i < grid->region_count; i++) {
        rs_grain grain = rs_region_grain(pass, grid->regions[i]);
        rows = rs_max(rows, rs_divide_up(grid->regions[i]->rect.rows, grain.rows));
        cols = rs_max(cols, rs_divide_up(grid->regions[i]->rect.cols, grain.cols));
    }
    return grid->is_column_major ? (grid_size){.along = rows, .across = cols}
                                 : (grid_size){.along = cols, .across = rows};
}

/* Into how many parts to cut the source's rows, when the target stores their transpose. Cutting
 * one side's rows costs a read or write for each part of each row; this finds the cheapest cut. */
static uint64_t cuts_for_transposing(grid_size size, uint64_t tiles) {
    uint64_t best = 1;
    double least_cost = 0;
    for (uint64_t along = 1; along <= rs_min(tiles, size.along); along += along / 64 + 1) {
        uint64_t across = rs_divide_up(tiles, along);
        double reads = along > 1 ? (double)along * (double)size.across : 0;
        double cost = reads + WRITE_COST * (across > 1 ? (double)across * (double)size.along : 0);
        if (along == 1 || cost < least_cost) {
            best = along;
            least_cost = cost;
        }
    }
    return (double)tiles * (double)size.across < least_cost ? rs_min(tiles, size.along) : best;
}

static bool is_other_transposed(const rs_pass *pass, const rs_region *region) {
    return pass->other &&
           is_stored_transposed(pass->other, region->other_param, region->other_slot, false);
}

/* Chunks can be moved in any order, so a source that has them follows the other side. */
bool rs_region_is_column_major(const rs_pass *pass, const rs_region *region) {
    int stored_slot = pass->source->model.params.items[region->param].slots[region->slot].origin;
    bool otherwise = is_other_transposed(pass, region);
    if (grain_in(pass->source, region->param, region->slot).rows > 0)
        return otherwise;
    return is_stored_transposed(pass->source, region->param, stored_slot, otherwise);
}

/* Chooses how tiles lie in memory, and says whether the two sides want different ways. */
static bool orient(rs_tile_grid *grid, const rs_pass *pass) {
    const rs_region *region = grid->regions[0];
    grid->is_column_major = rs_region_is_column_major(pass, region);
    return pass->other && !pass->fills_parts &&
           grain_in(pass->other, region->other_param, region->other_slot).rows == 0 &&
           grid->is_column_major != is_other_transposed(pass, region);
}

static uint64_t copying_tile_bytes(const rs_pass *pass) {
    uint64_t ranks = rs_max(pass->source->layout.topology.tp, FEWEST_COUNTED_RANKS);
    if (pass->other)
        ranks = rs_max(ranks, pass->other->layout.topology.tp);
    return COPYING_BYTES_FOR_EACH_RANK * rs_min(ranks, MOST_COUNTED_RANKS);
}

/* A source's chunks follow each other along rows, so a narrow band of columns would read them
 * singly. Half of the room is left to that source, which may load through a copy. */
static uint64_t copying_budget(const rs_tile_grid *grid, const rs_pass *pass, uint64_t most_bytes) {
    uint64_t budget = rs_min(most_bytes, copying_tile_bytes(pass));
    bool has_chunks =
        grain_in(pass->source, grid->regions[0]->param, grid->regions[0]->slot).rows > 0;
    return has_chunks && grid->is_column_major ? rs_max(budget, most_bytes / 2) : budget;
}

static bool derivation_transposes(const rs_metadata *metadata, size_t param, int slot) {
    const rs_derivation *derivation = rs_derivation_of(metadata, param, slot);
    for (size_t i = 0; derivation && i < derivation->input_count; i++) {
        const rs_input *input = &derivation->inputs[i];
        if (derivation->operation->transposes ||
            is_stored_transposed(input->metadata, input->param, input->slot, false) !=
                is_stored_transposed(metadata, param, slot, false) ||
            derivation_transposes(input->metadata, input->param, input->slot))
            return true;
    }
    return false;
}

/* The number of tensor-parallel ranks that share the source's rows, or 1. Their parts lie in
 * different files and become whole rows of a transposed target, so cuts between them are free. */
static uint64_t ranks_along(const rs_tile_grid *grid, const rs_pass *pass, grid_size size) {
    const rs_region *region = grid->regions[0];
    int origin = pass->source->model.params.items[region->param].slots[region->slot].origin;
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(pass->source, region->param, origin);
    uint64_t ranks = rs_max(pass->source->layout.topology.tp, 1);
    if (stored_boxes.count == 0 || size.along % ranks != 0)
        return 1;
    rs_rect box = stored_boxes.items[0].box->rect;
    bool is_split = grid->is_column_major ? box.rows * ranks <= region->rect.rows
                                          : box.cols * ranks <= region->rect.cols;
    return is_split ? ranks : 1;
}

/* Raises the number of tiles until the largest fits the budget, or is one grain. Rows are kept
 * whole where possible, unless the two sides are transposed. */
static void cut_grid(rs_tile_grid *grid, const rs_pass *pass, uint64_t most_bytes) {
    bool transposes = orient(grid, pass);
    const rs_region *first = grid->regions[0];
    bool is_large = transposes || derivation_transposes(pass->source, first->param, first->slot);
    uint64_t budget = is_large ? most_bytes : copying_budget(grid, pass, most_bytes);
    if (pass->ordered_tile_bytes)
        budget = pass->ordered_tile_bytes;
    uint64_t *along = grid->is_column_major ? &grid->row_cuts : &grid->col_cuts;
    uint64_t *across = grid->is_column_major ? &grid->col_cuts : &grid->row_cuts;
    grid_size size = measure(grid, pass);
    *along = 1;
    *across = 1;
    uint64_t whole_bytes = tile_bytes(grid, pass);
    if (transposes && !pass->ordered_tile_bytes && whole_bytes > copying_tile_bytes(pass)) {
        *along = ranks_along(grid, pass, size); /* smaller tiles touch less memory */
        if (tile_bytes(grid, pass) <= budget)
            return;
    }
    for (uint64_t tiles = rs_divide_up(whole_bytes, budget);; tiles += tiles / 16 + 1) {
        *along = transposes ? cuts_for_transposing(size, tiles) : 1;
        *along = rs_min(rs_max(*along, rs_divide_up(tiles, size.across)), size.along);
        *across = rs_min(rs_divide_up(tiles, *along), size.across);
        if (tile_bytes(grid, pass) <= budget || (*along == size.along && *across == size.across))
            return;
    }
}

static int by_tile_size(const void *left, const void *right) {
    const rs_tile_grid *a = left;
    const rs_tile_grid *b = right;
    if (a->tile_bytes != b->tile_bytes)
        return rs_compare_u64(b->tile_bytes, a->tile_bytes);
    return (a->regions > b->regions) - (a->regions < b->regions);
}

/* In an ordered pass a tile waits for those before it, so tiles of one size go together. */
static void number_tiles(rs_tiling *tiling) {
    if (tiling->pass->ordered_tile_bytes)
        RS_SORT(tiling->grids, by_tile_size);
    RS_EACH (grid, tiling->grids) {
        grid->first_tile = tiling->tile_count;
        tiling->tile_count += grid->row_cuts * grid->col_cuts;
        tiling->largest_tile = rs_max(tiling->largest_tile, grid->tile_bytes);
    }
}

rs_status rs_tiling_make(rs_tiling *out, const rs_pass *pass, uint64_t most_tile_bytes,
                         rs_arena *arena, rs_error *err) {
    /* A read of one tensor must not take time for all the others. */
    const size_t *groups = NULL;
    RS_EACH (region, pass->regions)
        if (!groups && region->param != pass->regions.items[0].param)
            RS_TRY(rs_tiling_group(&groups, pass, arena, err));
    return rs_tiling_cut(out, pass, groups, most_tile_bytes, arena, err);
}

rs_status rs_tiling_cut(rs_tiling *out, const rs_pass *pass, const size_t *groups,
                        uint64_t most_tile_bytes, rs_arena *arena, rs_error *err) {
    *out = (rs_tiling){.pass = pass};
    RS_ARRAY(grouped_region) sorted = {0};
    RS_EACH (region, pass->regions) {
        size_t group = 2 * (groups ? groups[region->param] : 0) + region->is_repeated;
        if (rs_rect_area(region->rect) > 0)
            RS_PUSH(sorted, ((grouped_region){.group = group, .region = region}), arena, err);
    }
    RS_SORT(sorted, by_group_and_slot);
    const rs_region **regions;
    RS_NEW(regions, sorted.count, arena, err);
    for (size_t i = 0, first = 0; i < sorted.count; i++) {
        const grouped_region *m = &sorted.items[i];
        regions[i] = m->region;
        if (i + 1 < sorted.count && m[1].group == m->group && m[1].region->slot == m->region->slot)
            continue;
        rs_tile_grid grid = {.regions = regions + first, .region_count = i + 1 - first};
        cut_grid(&grid, pass, most_tile_bytes);
        grid.tile_bytes = tile_bytes(&grid, pass);
        RS_PUSH(out->grids, grid, arena, err);
        first = i + 1;
    }
    number_tiles(out);
    return RS_OK;
}

/* ---- Tiles. ---- */

static const rs_tile_grid *grid_of(const rs_tiling *tiling, uint64_t index) {
    size_t low = 0;
    size_t high = tiling->grids.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (tiling->grids.items[middle].first_tile <= index)
            low = middle;
        else
            high = middle;
    }
    return &tiling->grids.items[low];
}

/* Where part `index` of `cuts` starts. The parts differ in size by at most one grain. */
static uint64_t cut_at(uint64_t size, uint64_t grain, uint64_t cuts, uint64_t index) {
    uint64_t grains = (uint64_t)((unsigned __int128)rs_divide_up(size, grain) * index / cuts);
    return rs_min(grains * grain, size);
}

/* The part of a region that lies in one of its batch's tiles. */
static rs_rect part_in_tile(const rs_tiling *tiling, const rs_tile_grid *grid,
                            const rs_region *region, uint64_t index) {
    uint64_t i = (index - grid->first_tile) / grid->col_cuts;
    uint64_t j = (index - grid->first_tile) % grid->col_cuts;
    rs_grain grain = rs_region_grain(tiling->pass, region);
    uint64_t row = cut_at(region->rect.rows, grain.rows, grid->row_cuts, i);
    uint64_t col = cut_at(region->rect.cols, grain.cols, grid->col_cuts, j);
    return (rs_rect){.row = region->rect.row + row,
                     .col = region->rect.col + col,
                     .rows = cut_at(region->rect.rows, grain.rows, grid->row_cuts, i + 1) - row,
                     .cols = cut_at(region->rect.cols, grain.cols, grid->col_cuts, j + 1) - col};
}

uint64_t rs_tiling_bytes(const rs_tiling *tiling, uint64_t index) {
    const rs_tile_grid *grid = grid_of(tiling, index);
    uint64_t bytes = 0;
    for (size_t t = 0; t < grid->region_count; t++)
        bytes += rs_rect_area(part_in_tile(tiling, grid, grid->regions[t], index)) *
                 rs_dtype_size(region_dtype(&tiling->pass->source->model, grid->regions[t]));
    return bytes;
}

rs_status rs_tiling_get(rs_tile *tile, const rs_tiling *tiling, uint64_t index, char *memory,
                        rs_arena *arena, rs_error *err) {
    const rs_tile_grid *grid = grid_of(tiling, index);
    tile->count = 0;
    for (size_t t = 0; t < grid->region_count; t++) {
        const rs_region *region = grid->regions[t];
        rs_rect rect = part_in_tile(tiling, grid, region, index);
        rs_dtype dtype = region_dtype(&tiling->pass->source->model, region);
        rs_matrix values = rs_dense(memory, dtype, rect.rows, rect.cols);
        if (grid->is_column_major)
            values = rs_matrix_transposed(rs_dense(memory, dtype, rect.cols, rect.rows));
        memory += rs_round_up(rs_rect_area(rect) * rs_dtype_size(dtype), PART_ALIGNMENT);
        if (rs_rect_area(rect) > 0)
            RS_PUSH(*tile,
                    ((rs_tile_part){.region = region,
                                    .param = region->param,
                                    .slot = region->slot,
                                    .rect = rect,
                                    .values = values}),
                    arena, err);
    }
    return RS_OK;
}

rs_status rs_thread_take_tile(rs_tile *tile, rs_thread *thread, const rs_tiling *tiling,
                              uint64_t index, rs_arena *arena, rs_error *err) {
    if (tiling->largest_tile > thread->tile_buffer_bytes) {
        thread->tile_buffer_bytes = rs_max(tiling->largest_tile, 2 * thread->tile_buffer_bytes);
        RS_NEW(thread->tile_buffer, thread->tile_buffer_bytes, &thread->arena, err);
    }
    RS_TRY(rs_tiling_get(tile, tiling, index, thread->tile_buffer, arena, err));
    thread->is_repeating = tile->count > 0 && tile->items[0].region->is_repeated;
    return RS_OK;
}
