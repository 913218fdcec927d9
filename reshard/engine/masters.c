#include "engine/masters.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>

#define MOST_COMPARED_WHOLE (UINT64_C(1) << 22) /* elements of a model */
#define SAMPLED_ELEMENTS 4096
#define SAMPLES_PER_FILE 16

bool rs_weight_follows_master(const rs_param *param) {
    return rs_dtype_is_castable(param->slots[RS_MASTER].dtype) &&
           rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype) &&
           rs_dtype_size(param->slots[RS_WEIGHT].dtype) <=
               rs_dtype_size(param->slots[RS_MASTER].dtype);
}

static bool stores_both(const rs_param *param) {
    return rs_weight_follows_master(param) && param->slots[RS_WEIGHT].origin == RS_WEIGHT;
}

static void keep_weights(rs_tile *tile, const rs_metadata *metadata) {
    size_t kept = 0;
    RS_EACH (part, *tile) {
        const rs_param *param = &metadata->model.params.items[part->param];
        if (part->slot != RS_MASTER || !stores_both(param))
            continue;
        part->slot = RS_WEIGHT;
        part->values.dtype = param->slots[RS_WEIGHT].dtype;
        tile->items[kept++] = *part;
    }
    tile->count = kept;
}

const rs_metadata *rs_second_load_of_weights(const rs_pass *pass, rs_tile *tile) {
    keep_weights(tile, pass->source);
    return pass->source;
}

rs_status rs_tile_load_weights(ptrdiff_t *shift, const rs_metadata *metadata, rs_tile *tile,
                               rs_thread *thread, rs_error *err) {
    *shift = rs_second_tile_shift(tile, thread);
    keep_weights(tile, metadata);
    RS_EACH (part, *tile)
        part->values.data += *shift;
    return rs_tile_load(metadata, tile, thread, err);
}

/* Whether a weight is one of the two values that its master lies between. In both 16-bit types, the
 * next value away from zero has the next bits. Some processors flush a subnormal master to zero. */
static bool is_beside(const char *weight, rs_dtype dtype, double master) {
    double value = rs_element_value(weight, dtype);
    if (isnan(value) || isnan(master) || value == master || rs_dtype_size(dtype) != 2)
        return value == master || (isnan(value) && isnan(master));
    uint16_t bits;
    memcpy(&bits, weight, sizeof bits);
    bits &= INT16_MAX;
    double above = isinf(value) ? INFINITY : rs_element_value(&(uint16_t){bits + 1}, dtype);
    if (bits == 0)
        return fabs(master) < fmax(above, FLT_MIN);
    double below = rs_element_value(&(uint16_t){bits - 1}, dtype);
    double along = value < 0 ? -master : master;
    return below < along && along < above;
}

uint64_t rs_count_stray_weights(const rs_matrix *weights, const rs_matrix *masters) {
    uint64_t count = 0;
    if (rs_matrix_compare(weights, masters).count == 0)
        return 0;
    for (uint64_t row = 0; row < weights->rows; row++)
        for (uint64_t col = 0; col < weights->cols; col++)
            count += !is_beside(rs_matrix_at(weights, row, col), weights->dtype,
                                rs_element_value(rs_matrix_at(masters, row, col), masters->dtype));
    return count;
}

/* ---- Sampling. ---- */

/* A sample from the middle of what an extent holds of a stored box: whole stored rows, or else some
 * of one. It has no area if the extent holds nothing of the box there. */
static rs_rect sample_of(const rs_stored_box *stored_box, const rs_extent *extent) {
    const rs_shard *shard = stored_box->shard;
    rs_rect box = rs_box_stored(shard, stored_box->box, stored_box->box->rect);
    uint64_t width = rs_shard_cols(shard);
    uint64_t begin = rs_max(extent->begin, box.row * width);
    uint64_t end = rs_min(extent->begin + extent->count, (box.row + box.rows) * width);
    if (begin >= end)
        return (rs_rect){0};
    uint64_t middle = (begin + end) / 2 / width * width;
    if (end - begin > SAMPLED_ELEMENTS)
        begin = rs_max(begin, middle);
    rs_rect common = rs_rect_overlap(rs_rect_of_range(begin, end, width), box);
    common.cols = rs_min(common.cols, SAMPLED_ELEMENTS);
    common.rows = rs_min(common.rows, SAMPLED_ELEMENTS / rs_max(common.cols, 1));
    return rs_box_logical(shard, stored_box->box, common);
}

/* Adds at least one sample of a parameter, and more for files that have few so far. `sampled`
 * counts each file's samples. */
static rs_status add_samples(rs_regions *regions, const rs_metadata *source, size_t index,
                             size_t *sampled, rs_arena *arena, rs_error *err) {
    rs_region region = rs_whole_region(&source->model, index, RS_MASTER);
    rs_rect whole = region.rect;
    size_t before = regions->count;
    if (rs_rect_area(whole) <= SAMPLED_ELEMENTS) {
        RS_PUSH(*regions, region, arena, err);
        return RS_OK;
    }
    for (int slot = RS_MASTER; slot >= RS_WEIGHT; slot--) {
        rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(source, index, slot);
        RS_EACH (stored_box, stored_boxes) {
            RS_EACH_EXTENT (extent, stored_box->extents) {
                if (regions->count > before && sampled[extent->file] >= SAMPLES_PER_FILE)
                    continue;
                region.rect = rs_rect_overlap(sample_of(stored_box, extent), whole);
                if (rs_rect_area(region.rect) == 0)
                    continue;
                sampled[extent->file]++;
                RS_PUSH(*regions, region, arena, err);
            }
        }
    }
    return RS_OK;
}

typedef struct master_check {
    const rs_metadata *source;
    atomic_bool has_strays;
    rs_file *files[2]; /* of the first stray weights and of their masters; each may be NULL */
} master_check;

/* The file in which a part's slot begins, or NULL. */
static rs_file *file_of_slot(const rs_metadata *source, const rs_tile_part *part, int slot) {
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(source, part->param, slot);
    RS_EACH (stored_box, stored_boxes) {
        rs_rect common = rs_rect_overlap(stored_box->box->rect, part->rect);
        rs_rect stored = rs_box_stored(stored_box->shard, stored_box->box, common);
        uint64_t first = stored.row * rs_shard_cols(stored_box->shard) + stored.col;
        RS_EACH_EXTENT (extent, stored_box->extents)
            if (rs_rect_area(common) > 0 && first - extent->begin < extent->count)
                return source->files.items[extent->file];
    }
    return NULL;
}

static rs_status compare_tile(void *state, rs_tile *tile, rs_thread *thread, rs_error *err) {
    master_check *c = state;
    const rs_metadata *source = c->source;
    ptrdiff_t shift;
    RS_TRY(rs_tile_load_weights(&shift, source, tile, thread, err));
    RS_EACH (part, *tile) {
        const rs_param *param = &source->model.params.items[part->param];
        rs_matrix masters = part->values;
        masters.data -= shift;
        masters.dtype = param->slots[RS_MASTER].dtype;
        uint64_t count = rs_count_stray_weights(&part->values, &masters);
        if (count == 0)
            continue;
        rs_file *files[2] = {file_of_slot(source, part, RS_WEIGHT),
                             file_of_slot(source, part, RS_MASTER)};
        if (!atomic_exchange(&c->has_strays, true))
            memcpy(c->files, files, sizeof files);
        return rs_fail(err, RS_ECORRUPT,
                       "the weights of '%s' (from %s) do not belong to their masters (from "
                       "%s): %" PRIu64 " of %" PRIu64 " compared are not what those round to. "
                       "Files of different steps or ranks are mixed; 'reshard verify' lists "
                       "all such tensors. If you changed the weights on purpose, --replicas "
                       "first converts both unchecked",
                       param->name, files[0] ? files[0]->path : source->path,
                       files[1] ? files[1]->path : source->path, count, rs_rect_area(part->rect));
    }
    return RS_OK;
}

/* Blocks that a sample only hits are left unchecked, or the pass would read all of them. */
static rs_status sample(const rs_metadata *source, const rs_resources *resources, rs_arena *scratch,
                        rs_error *err) {
    rs_resources quiet = {.memory = resources->memory, .threads = resources->threads};
    master_check c = {.source = source};
    rs_read_terms terms = {.lock = PTHREAD_MUTEX_INITIALIZER};
    rs_pass pass = {.source = source,
                    .read_terms = &terms,
                    .needs_second_tile = true,
                    .visit = compare_tile,
                    .second_load = rs_second_load_of_weights,
                    .state = &c};
    size_t *sampled;
    RS_NEW(sampled, source->files.count, scratch, err);
    uint64_t elements = 0;
    RS_EACH (param, source->model.params)
        elements += stores_both(param) ? rs_min(rs_shape_elements(&param->shape), UINT32_MAX) : 0;
    for (size_t index = 0; index < source->model.params.count; index++) {
        if (!stores_both(&source->model.params.items[index]))
            continue;
        if (elements <= MOST_COMPARED_WHOLE)
            RS_PUSH(pass.regions, rs_whole_region(&source->model, index, RS_MASTER), scratch, err);
        else
            RS_TRY(add_samples(&pass.regions, source, index, sampled, scratch, err));
    }
    if (pass.regions.count == 0)
        return RS_OK;
    rs_status status = rs_pass_run(&pass, &quiet, err);
    rs_arena_free(&terms.arena);
    if (!c.has_strays)
        return status;
    /* Damaged bytes give stray weights too, and then a checksum names the true cause. */
    rs_error strays = *err;
    for (size_t i = 0; i < RS_COUNT(c.files); i++)
        if (c.files[i])
            RS_TRY(rs_checksums_compare_range(c.files[i], 0, c.files[i]->size, err));
    *err = strays;
    return status;
}

rs_status rs_sample_masters(const rs_metadata *source, const rs_resources *resources,
                            rs_error *err) {
    if (source->holds_remainders) /* its masters are made from its weights */
        return RS_OK;
    RS_EACH (checkpoint, source->checkpoints)
        RS_TRY(rs_sample_masters(*checkpoint, resources, err));
    if (!source->has_checksums && source->checkpoints.count == 0)
        RS_TRY_IN_SCRATCH(scratch, sample(source, resources, &scratch, err));
    return RS_OK;
}
