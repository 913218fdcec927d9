/* The tiler alone, on metadata that has no files. */
#include "support/scratch.h"

#include "reshard/engine/tiling.h"

#define MOST_PARAMS 3
#define TRIALS 400

/* How one side stores its parameters. */
typedef struct storage {
    bool is_transposed;
    bool is_fused; /* all lie side by side in one shard */
    rs_grain grain;
} storage;

static uint64_t draw(uint64_t *seed, uint64_t below) {
    return rs_mix((*seed)++) % below;
}

static rs_shape matrix_shape(uint64_t rows, uint64_t cols) {
    return (rs_shape){.ndim = 2, .dims = {rows, cols}};
}

/* Each parameter is an fp32 weight, in one extent of one shard. */
static rs_metadata *make_metadata(scratch *s, const rs_rect *sizes, size_t count, storage how) {
    rs_metadata *metadata = scratch_alloc(s, sizeof *metadata);
    rs_param *params = scratch_alloc(s, count * sizeof *params);
    rs_shard *shards = scratch_alloc(s, count * sizeof *shards);
    rs_box *boxes = scratch_alloc(s, count * sizeof *boxes);
    rs_extent *extents = scratch_alloc(s, count * sizeof *extents);
    rs_metadata_init(metadata, &s->arena);
    metadata->grains = scratch_alloc(s, count * RS_MAX_SLOTS * sizeof *metadata->grains);
    for (size_t i = 0; i < count; i++) {
        rs_rect stored = how.is_transposed ? rs_rect_transposed(sizes[i]) : sizes[i];
        size_t index = how.is_fused ? 0 : i;
        rs_shard *shard = &shards[index];
        uint64_t left = shard->shape.dims[1];
        params[i] = (rs_param){.name = "p", .shape = matrix_shape(sizes[i].rows, sizes[i].cols)};
        params[i].slots[RS_WEIGHT] = (rs_slot){.dtype = RS_F32, .origin = RS_WEIGHT};
        boxes[i] = (rs_box){.param = i, .rect = sizes[i], .stored_col = left};
        shard->name = "p";
        shard->is_transposed = how.is_transposed;
        shard->shape = matrix_shape(rs_max(shard->shape.dims[0], stored.rows), left + stored.cols);
        shard->boxes.items = &boxes[index];
        shard->boxes.count++;
        extents[index] = (rs_extent){.count = rs_shape_elements(&shard->shape), .shard = index};
        metadata->grains[i * RS_MAX_SLOTS + RS_WEIGHT] = how.grain;
    }
    metadata->model.params.items = params;
    metadata->model.params.count = count;
    metadata->layout.shards.items = shards;
    metadata->extents.items = extents;
    metadata->layout.shards.count = metadata->extents.count = how.is_fused ? 1 : count;
    assert_ok(rs_metadata_index(metadata, &s->err), &s->err);
    return metadata;
}

static rs_pass *make_pass(scratch *s, const rs_rect *sizes, size_t count, storage from,
                          storage to) {
    rs_pass *pass = scratch_alloc(s, sizeof *pass);
    pass->source = make_metadata(s, sizes, count, from);
    pass->other = make_metadata(s, sizes, count, to);
    pass->regions.items = scratch_alloc(s, count * sizeof(rs_region));
    for (size_t i = 0; i < count; i++)
        pass->regions.items[pass->regions.count++] =
            rs_whole_region(&pass->source->model, i, RS_WEIGHT);
    return pass;
}

static rs_tiling cut(scratch *s, const rs_pass *pass, uint64_t budget) {
    rs_tiling tiling;
    assert_ok(rs_tiling_make(&tiling, pass, budget, &s->arena, &s->err), &s->err);
    return tiling;
}

static rs_tile get_tile(scratch *s, const rs_tiling *tiling, uint64_t index, char *memory) {
    rs_tile tile = {0};
    assert_ok(rs_tiling_get(&tile, tiling, index, memory, &s->arena, &s->err), &s->err);
    return tile;
}

static rs_tile first_tile(scratch *s, const rs_tiling *tiling) {
    return get_tile(s, tiling, 0, scratch_alloc(s, tiling->largest_tile));
}

/* Every element of every region is in exactly one tile, which starts on a grain, keeps to the
 * budget if a grain does, and lies within the buffer with no two parts overlapping. */
static void check_tiling(scratch *s, const rs_pass *pass, rs_grain grain, uint64_t budget) {
    rs_tiling tiling = cut(s, pass, budget);
    char *memory = scratch_alloc(s, tiling.largest_tile);
    char *is_covered[MOST_PARAMS];
    uint64_t uncovered = 0;
    RS_EACH (region, pass->regions) {
        is_covered[region->param] = scratch_alloc(s, rs_rect_area(region->rect));
        uncovered += rs_rect_area(region->rect);
    }
    uint64_t one_grain = MOST_PARAMS * rs_round_up(grain.rows * grain.cols * sizeof(float), 64);
    assert_in_range(tiling.largest_tile, 1, rs_max(budget, one_grain));
    for (uint64_t index = 0; index < tiling.tile_count; index++) {
        rs_tile tile = get_tile(s, &tiling, index, memory);
        const char *free_from = memory;
        uint64_t elements = 0;
        RS_EACH (part, tile) {
            rs_rect whole = part->region->rect;
            rs_rect rect = part->rect;
            assert_int_equal(rs_rect_area(rs_rect_overlap(rect, whole)), rs_rect_area(rect));
            assert_int_equal(rect.row % grain.rows + rect.col % grain.cols, 0);
            assert_true(part->values.data >= free_from);
            free_from = rs_matrix_at(&part->values, rect.rows - 1, rect.cols - 1) + sizeof(float);
            assert_true(free_from <= memory + tiling.largest_tile);
            for (uint64_t row = rect.row; row < rect.row + rect.rows; row++)
                for (uint64_t col = rect.col; col < rect.col + rect.cols; col++)
                    require(!is_covered[part->param][row * whole.cols + col]++, "covered twice");
            elements += rs_rect_area(rect);
        }
        assert_int_equal(rs_tiling_bytes(&tiling, index), elements * sizeof(float));
        uncovered -= elements;
    }
    assert_int_equal(uncovered, 0);
}

static void test_tiles_cover_exactly_within_budget_and_between_grains(void **state) {
    uint64_t seed = 1;
    for (int trial = 0; trial < TRIALS; trial++) {
        rs_rect sizes[MOST_PARAMS] = {0};
        storage sides[2] = {0};
        size_t count = 1 + draw(&seed, MOST_PARAMS);
        for (size_t i = 0; i < count; i++) {
            sizes[i].rows = 1 + draw(&seed, 90);
            sizes[i].cols = 1 + draw(&seed, 90);
        }
        for (int side = 0; side < 2; side++) {
            sides[side].is_transposed = draw(&seed, 2);
            sides[side].is_fused = draw(&seed, 2);
        }
        rs_grain grain = {.rows = 1, .cols = 1};
        if (draw(&seed, 2)) {
            grain.rows += draw(&seed, 20);
            grain.cols += draw(&seed, 20);
            sides[draw(&seed, 2)].grain = grain;
        }
        rs_pass *pass = make_pass(*state, sizes, count, sides[0], sides[1]);
        check_tiling(*state, pass, grain, 200 + draw(&seed, 20000));
    }
}

static const rs_rect square = {.rows = 1024, .cols = 1024}; /* 4 MiB */
static const storage plain = {.is_transposed = false};
static const storage transposed = {.is_transposed = true};

static void test_a_copy_takes_whole_stored_rows(void **state) {
    rs_tiling tiling = cut(*state, make_pass(*state, &square, 1, plain, plain), 64 * RS_KIB);
    rs_tile_part part = first_tile(*state, &tiling).items[0];
    assert_int_equal(tiling.tile_count, 64);
    assert_int_equal(part.rect.cols, 1024);
    assert_int_equal(part.values.col_stride, 1);

    tiling = cut(*state, make_pass(*state, &square, 1, transposed, transposed), 64 * RS_KIB);
    part = first_tile(*state, &tiling).items[0];
    assert_int_equal(tiling.tile_count, 64);
    assert_int_equal(part.rect.rows, 1024);
    assert_int_equal(part.values.row_stride, 1);
}

/* Whole source rows would give writes of 16 elements. A tile of 16,384 elements whose writes are
 * four times as long as its reads is 256 by 64. */
static void test_a_transposition_favours_long_writes(void **state) {
    rs_tiling tiling = cut(*state, make_pass(*state, &square, 1, plain, transposed), 64 * RS_KIB);
    rs_tile_part part = first_tile(*state, &tiling).items[0];
    assert_int_equal(part.rect.rows, 256);
    assert_int_equal(part.rect.cols, 64);
    assert_int_equal(part.values.col_stride, 1);
}

static void test_only_a_transposition_takes_a_large_budget(void **state) {
    rs_rect large = {.rows = 4096, .cols = 4096};
    rs_tiling copying = cut(*state, make_pass(*state, &large, 1, plain, plain), RS_GIB);
    rs_tiling turning = cut(*state, make_pass(*state, &large, 1, plain, transposed), RS_GIB);
    assert_int_equal(copying.largest_tile, 4 * RS_MIB);
    assert_int_equal(turning.tile_count, 1);
}

/* The source has the box of the first of two ranks: half of each row, or half of the rows. */
static void test_a_transposition_is_cut_between_ranks_that_share_rows(void **state) {
    const rs_rect large = {.rows = 4096, .cols = 4096};
    const rs_rect halves[] = {{.rows = 4096, .cols = 2048}, {.rows = 2048, .cols = 4096}};
    for (int i = 0; i < 2; i++) {
        rs_pass *pass = make_pass(*state, &large, 1, plain, transposed);
        rs_metadata *source = make_metadata(*state, &halves[i], 1, plain);
        source->layout.topology.tp = 2;
        pass->source = source;
        rs_tiling tiling = cut(*state, pass, RS_GIB);
        rs_tile_part part = first_tile(*state, &tiling).items[0];
        assert_int_equal(part.rect.rows, 4096);
        assert_int_equal(part.rect.cols, halves[i].cols);
    }
}

static void test_parameters_that_either_side_fuses_share_their_tiles(void **state) {
    const rs_rect sizes[] = {square, square};
    const storage sides[] = {plain, {.is_fused = true}};
    for (int from = 0; from < 2; from++) {
        for (int to = 0; to < 2; to++) {
            rs_pass *pass = make_pass(*state, sizes, 2, sides[from], sides[to]);
            rs_tiling tiling = cut(*state, pass, 64 * RS_KIB);
            assert_int_equal(first_tile(*state, &tiling).count, from || to ? 2 : 1);
        }
    }
}

/* Compressed chunks are written in the order of their tiles, so output bytes depend on this. */
static void test_an_ordered_pass_ignores_the_budget(void **state) {
    rs_pass *pass = make_pass(*state, &square, 1, plain, plain);
    pass->ordered_tile_bytes = RS_MIB;
    assert_int_equal(cut(*state, pass, 64 * RS_KIB).tile_count, 4);
    assert_int_equal(cut(*state, pass, RS_GIB).tile_count, 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_tiles_cover_exactly_within_budget_and_between_grains),
        scratch_test(test_a_copy_takes_whole_stored_rows),
        scratch_test(test_a_transposition_favours_long_writes),
        scratch_test(test_only_a_transposition_takes_a_large_budget),
        scratch_test(test_a_transposition_is_cut_between_ranks_that_share_rows),
        scratch_test(test_parameters_that_either_side_fuses_share_their_tiles),
        scratch_test(test_an_ordered_pass_ignores_the_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
