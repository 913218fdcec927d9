/* A weight is its rounded master. A few samples of both show whether the state is where it was
 * taken to be, and catch the wrong tensors that Megatron-Core 0.16 saves from several padded
 * buckets. They also show whether the precision-aware optimizer saved remainders, which no argument
 * records. */
#include "megatron.h"

#include "base/parallel.h"
#include "store/held.h"
#include "tensor/remainders.h"

#include <math.h>

#define SAMPLED_ELEMENTS 8

rs_status rs_megatron_check_state_type(const rs_megatron_reader *r, const char *key, int slot,
                                       rs_dtype dtype) {
    if (rs_dtype_is_castable(dtype) || (slot == RS_MASTER && dtype == RS_I16))
        return RS_OK;
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s: '%s' is of a type that Megatron's optimizers are not known to save",
                   r->metadata->path, key);
}

static rs_status read_element(uint32_t *bits, size_t *file, const rs_megatron_reader *r,
                              size_t param, int slot, rs_rect at, rs_error *err) {
    rs_stored_boxes stored_boxes = rs_metadata_stored_boxes(r->metadata, param, slot);
    *file = RS_NONE;
    RS_EACH (stored_box, stored_boxes) {
        if (rs_rect_area(rs_rect_overlap(stored_box->box->rect, at)) == 0)
            continue;
        rs_rect stored = rs_box_stored(stored_box->shard, stored_box->box, at);
        uint64_t index = stored.row * rs_shard_cols(stored_box->shard) + stored.col;
        RS_EACH_EXTENT (extent, stored_box->extents) {
            uint64_t size = rs_dtype_size(rs_extent_dtype(r->metadata, extent));
            if (index - extent->begin >= extent->count)
                continue;
            *file = extent->file;
            return rs_file_read(bits, r->metadata->files.items[*file],
                                extent->offset + (index - extent->begin) * size, size, err);
        }
    }
    return RS_OK;
}

typedef struct mismatch {
    int count;
    bool has_fraction; /* some master is no whole number of 16 bits */
    rs_rect at;        /* the last */
    size_t files[2];
} mismatch;

/* Stochastic rounding gives either neighbour of the master. */
static rs_status compare_element(mismatch *found, const rs_megatron_reader *r, size_t index,
                                 rs_rect at, rs_error *err) {
    const rs_param *param = &r->metadata->model.params.items[index];
    uint32_t weight = 0;
    uint32_t master = 0;
    uint32_t rounded = 0;
    size_t files[2];
    RS_TRY(read_element(&weight, &files[0], r, index, RS_WEIGHT, at, err));
    RS_TRY(read_element(&master, &files[1], r, index, RS_MASTER, at, err));
    rs_matrix_copy(&(rs_matrix){(char *)&rounded, param->slots[RS_WEIGHT].dtype, 1, 1, 1, 1},
                   &(rs_matrix){(char *)&master, RS_F32, 1, 1, 1, 1});
    float value;
    memcpy(&value, &master, sizeof value);
    found->has_fraction |= !(value >= INT16_MIN && value <= INT16_MAX && value == floorf(value));
    if (rs_max(weight, rounded) - rs_min(weight, rounded) > 1 && !isnan(value) &&
        files[0] != RS_NONE && files[1] != RS_NONE) {
        found->count++;
        found->at = at;
        memcpy(found->files, files, sizeof files);
    }
    return RS_OK;
}

/* Buckets that are wrong throughout a parameter are in another order than was assumed. */
static rs_status fail_master(const rs_megatron_reader *r, const rs_param *param, mismatch found,
                             rs_error *err) {
    bool is_misread = r->has_buckets && found.count > SAMPLED_ELEMENTS / 2;
    return rs_fail(err, is_misread ? RS_EUNSUPPORTED : RS_ECORRUPT,
                   "'%s' in %s is not the rounded master in %s, at [%" PRIu64 ", %" PRIu64 "]: %s",
                   param->name, r->metadata->files.items[found.files[0]]->path,
                   r->metadata->files.items[found.files[1]]->path, found.at.row, found.at.col,
                   is_misread
                       ? "the job's layers may order their parameters otherwise. Have Megatron "
                         "save it with --dist-ckpt-optim-fully-reshardable"
                       : "a file is damaged, or the optimizer's state is not in its parameters' "
                         "places, as when Megatron-Core 0.16 saves several padded buckets as "
                         "fully_reshardable; --replicas first takes it as it is");
}

static rs_status sample_param(mismatch *found, const rs_megatron_reader *r, const rs_param *param,
                              rs_error *err) {
    uint64_t elements = rs_shape_elements(&param->shape);
    uint64_t cols = rs_shape_cols(&param->shape);
    if (param->slots[RS_MASTER].dtype != RS_F32 || elements == 0 ||
        param->slots[RS_WEIGHT].origin != RS_WEIGHT ||
        !rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype))
        return RS_OK;
    for (uint64_t i = 0; i < SAMPLED_ELEMENTS; i++) {
        uint64_t at = (elements - 1) * i / (SAMPLED_ELEMENTS - 1);
        RS_TRY(compare_element(found, r, param - r->metadata->model.params.items,
                               (rs_rect){.row = at / cols, .col = at % cols, .rows = 1, .cols = 1},
                               err));
    }
    return RS_OK;
}

/* Buckets keep remainders as int16. The other forms copy them into fp32, where they are whole
 * numbers that have nothing to do with the weights. */
static rs_status find_remainders(rs_megatron_reader *r) {
    static const char aware[] = "use_precision_aware_optimizer";
    bool may_have = !rs_py_get(r->args, aware) || rs_megatron_flag(r->args, aware);
    bool has_int16 = false;
    mismatch found = {0};
    RS_EACH (param, r->metadata->model.params) {
        bool is_int16 = param->slots[RS_MASTER].dtype == RS_I16;
        has_int16 |= is_int16;
        if (is_int16 && !rs_param_takes_remainder(param))
            return rs_fail(r->err, RS_EUNSUPPORTED,
                           "%s: '%s' has an int16 master, but no bf16 weight", r->metadata->path,
                           param->name);
        if (may_have && !found.has_fraction && rs_param_takes_remainder(param))
            RS_TRY(sample_param(&found, r, param, r->err));
    }
    r->metadata->holds_remainders = has_int16 || (found.count > 0 && !found.has_fraction);
    return RS_OK;
}

static rs_status check_param(void *state, size_t index, rs_error *err) {
    const rs_megatron_reader *r = state;
    const rs_param *param = &r->metadata->model.params.items[index];
    mismatch found = {0};
    if (!r->metadata->holds_remainders || !rs_param_takes_remainder(param))
        RS_TRY(sample_param(&found, r, param, err));
    return found.count > 0 ? fail_master(r, param, found, err) : RS_OK;
}

rs_status rs_megatron_check_masters(rs_megatron_reader *r) {
    RS_TRY(rs_metadata_index(r->metadata, r->err));
    RS_TRY(find_remainders(r));
    if (r->options->trusts_replicas || !(r->args || r->has_buckets) ||
        rs_megatron_flag(r->args, "fp8_param_gather") ||
        rs_megatron_flag(r->args, "fp4_param_gather"))
        return RS_OK; /* with the last two, the weights went through fewer bits */
    return rs_parallel(r->metadata->model.params.count, rs_header_threads(r->folder.source->disk),
                       check_param, r, r->err);
}
