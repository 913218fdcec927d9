/* Filling declared shards from a source, in one pass. */
#include "engine/load.h"

/* ---- Planning. ---- */

int rs_loaded_slot(const rs_param *param, int slot, rs_dtype dtype) {
    bool has_master = rs_param_has_tensor(param, RS_MASTER);
    if (slot == RS_MASTER && !has_master)
        slot = RS_WEIGHT;
    else if (slot == RS_WEIGHT && has_master && dtype != param->slots[slot].dtype)
        slot = RS_MASTER;
    return slot >= 0 && rs_param_has(param, slot) ? slot : -1;
}

static rs_status check_cast(const rs_metadata *source, const rs_param *param, int slot, rs_dtype to,
                            rs_error *err) {
    rs_dtype from = param->slots[slot].dtype;
    if (from == to || (rs_dtype_is_castable(to) && (rs_dtype_is_castable(from) || from == RS_F64)))
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED, "%s: the %s of '%s' is %s, which is not cast to %s; %s",
                   source->path, source->model.slot_names[slot], param->name, rs_dtype_name(from),
                   rs_dtype_name(to),
                   rs_dtype_is_fp8(from) ? "'reshard convert --dtype bf16' dequantises it"
                                         : "load it into a tensor of its own type");
}

/* A tied weight is compared in the form that is stored. */
static rs_status add_destinations(rs_loader *loader, const rs_declared_shard *shard,
                                  const rs_shard *whole, int slot, _Atomic uint64_t *hash,
                                  rs_arena *scratch, rs_error *err) {
    rs_local_boxes boxes = {0};
    RS_TRY(rs_add_local_boxes(&boxes, shard, whole, scratch, err));
    RS_EACH (box, boxes) {
        const rs_param *param = &loader->source->model.params.items[box->param];
        int loaded = hash ? RS_WEIGHT : rs_loaded_slot(param, slot, shard->dtype);
        rs_destination added = {.box = *box, .slot = param->slots[loaded].origin, .hash = hash};
        if (param->slots[loaded].is_scalar)
            added.slot = loaded;
        RS_TRY(check_cast(loader->source, param, added.slot, shard->dtype, err));
        RS_PUSH(loader->destinations, added, loader->arena, err);
    }
    return RS_OK;
}

rs_status rs_loader_add(rs_loader *loader, const rs_declared_shard *shard, const rs_shard *whole,
                        int slot, rs_error *err) {
    const rs_param *param = rs_shard_param(whole, &loader->source->model);
    const rs_slot *stored = &param->slots[rs_loaded_slot(param, slot, shard->dtype)];
    rs_shard loaded = *whole;
    if (stored->is_scalar || stored->shape)
        RS_TRY(rs_shard_reduced(&loaded, whole, &shard->whole, loader->arena, err));
    RS_TRY_IN_SCRATCH(scratch, add_destinations(loader, shard, &loaded, slot, NULL, &scratch, err));
    return RS_OK;
}

rs_status rs_loader_tie(rs_loader *loader, const rs_declared_shard *shard, const rs_shard *first,
                        const rs_shard *second, rs_error *err) {
    const rs_shard *pair[] = {first, second};
    rs_tie *tie;
    RS_NEW(tie, 1, loader->arena, err);
    RS_PUSH(loader->ties, tie, loader->arena, err);
    for (size_t i = 0; i < RS_COUNT(pair); i++) {
        tie->names[i] = pair[i]->name;
        RS_TRY_IN_SCRATCH(scratch, add_destinations(loader, shard, pair[i], RS_WEIGHT,
                                                    &tie->hashes[i], &scratch, err));
    }
    return RS_OK;
}

static int by_region(const void *left, const void *right) {
    const rs_destination *a = left;
    const rs_destination *b = right;
    const uint64_t keys[][2] = {
        {a->box.param, b->box.param},         {a->slot, b->slot},
        {a->box.rect.row, b->box.rect.row},   {a->box.rect.col, b->box.rect.col},
        {a->box.rect.rows, b->box.rect.rows}, {a->box.rect.cols, b->box.rect.cols},
    };
    for (size_t i = 0; i < RS_COUNT(keys); i++)
        if (keys[i][0] != keys[i][1])
            return rs_compare_u64(keys[i][0], keys[i][1]);
    return 0;
}

/* ---- Copying. ---- */

/* Hands the values to the caller's `copy`, in parts that fit a buffer. */
static rs_status copy_through(char *buffer, uint64_t room, const rs_local_box *box, rs_rect rect,
                              const rs_matrix *values, rs_error *err) {
    const rs_declared_shard *shard = box->shard;
    uint64_t elements = room / rs_dtype_size(shard->dtype);
    uint64_t cols = rs_min(rect.cols, elements);
    uint64_t rows = elements / cols;
    for (uint64_t row = 0; row < rect.rows; row += rows) {
        for (uint64_t col = 0; col < rect.cols; col += cols) {
            rs_matrix part = rs_matrix_window(values, row, col, rows, cols);
            rs_matrix host = rs_dense(buffer, shard->dtype, part.rows, part.cols);
            rs_matrix_copy(&host, &part);
            uint64_t first =
                rs_local_box_index(box, (rs_rect){.row = rect.row + row, .col = rect.col + col});
            if (!shard->copy(shard->values, first, box->row_stride, box->col_stride, buffer,
                             part.rows, part.cols))
                return rs_fail(err, RS_EIO, "the `copy` of the %s of '%s' failed", shard->slot,
                               shard->name);
        }
    }
    return RS_OK;
}

/* `values` are those of `rect`, which lies within the destination's box. */
static rs_status deliver(const rs_destination *to, rs_rect rect, const rs_matrix *values,
                         char *buffer, uint64_t room, rs_error *err) {
    const rs_declared_shard *shard = to->box.shard;
    if (to->hash) {
        rs_position position = {.width = to->box.rect.col + to->box.rect.cols};
        position.first = rect.row * position.width + rect.col;
        *to->hash += rs_matrix_hash(values, position, shard->dtype);
        return RS_OK;
    }
    if (values->dtype != shard->dtype && rs_matrix_overflows(values, shard->dtype))
        return rs_fail(err, RS_EUSAGE,
                       "the %s of '%s' has values beyond the range of %s, which would become "
                       "infinite; load it into a wider type",
                       shard->slot, shard->name, rs_dtype_name(shard->dtype));
    if (shard->copy)
        return copy_through(buffer, room, &to->box, rect, values, err);
    rs_matrix memory = rs_local_box_values(&to->box, rect);
    rs_matrix_copy(&memory, values);
    return RS_OK;
}

/* The pass of a loader. Region i fills the destinations [spans[i].begin, spans[i].end). */
typedef struct load_pass {
    const rs_loader *loader;
    rs_pass pass;
    RS_ARRAY(rs_span) spans;
} load_pass;

static rs_status deliver_tile(void *state, rs_tile *tile, rs_thread *thread, rs_error *err) {
    const load_pass *load = state;
    RS_EACH (part, *tile) {
        rs_span span = load->spans.items[part->region - load->pass.regions.items];
        for (size_t i = span.begin; i < span.end; i++)
            RS_TRY(deliver(&load->loader->destinations.items[i], part->rect, &part->values,
                           thread->staging, thread->staging_bytes, err));
    }
    return RS_OK;
}

/* A rectangle is read once, however many shards it fills. Whoever reads the end of a vocabulary
 * reads its spare rows too, which completes their block's checksum. */
static rs_status add_region(load_pass *load, rs_span span, rs_error *err) {
    const rs_loader *loader = load->loader;
    const rs_destination *first = &loader->destinations.items[span.begin];
    const rs_param *param = &loader->source->model.params.items[first->box.param];
    const rs_slot *slot = &param->slots[first->slot];
    rs_region region = {.param = first->box.param, .slot = first->slot, .rect = first->box.rect};
    if (slot->is_scalar) {
        uint64_t bits = slot->bits;
        uint64_t buffer;
        rs_matrix value = rs_dense(&bits, slot->dtype, 1, 1);
        for (size_t i = span.begin; i < span.end; i++)
            RS_TRY(deliver(&loader->destinations.items[i], region.rect, &value, (char *)&buffer,
                           sizeof buffer, err));
        return RS_OK;
    }
    RS_PUSH(load->pass.regions, region, loader->arena, err);
    RS_PUSH(load->spans, span, loader->arena, err);
    region.rect.row += region.rect.rows;
    region.rect.rows = param->spare_rows;
    if (param->spare_rows == 0 || slot->shape || region.rect.row != rs_shape_rows(&param->shape))
        return RS_OK;
    RS_PUSH(load->pass.regions, region, loader->arena, err);
    RS_PUSH(load->spans, (rs_span){0}, loader->arena, err);
    return RS_OK;
}

rs_status rs_loader_run(rs_loader *loader, rs_read_policy policy, const rs_resources *resources,
                        rs_error *err) {
    load_pass load = {.loader = loader};
    load.pass = (rs_pass){.source = loader->source,
                          .read_terms = &loader->terms,
                          .policy = policy,
                          .visit = deliver_tile,
                          .state = &load};
    RS_SORT(loader->destinations, by_region);
    const rs_destination *sorted = loader->destinations.items;
    for (rs_span span = {0}; span.begin < loader->destinations.count; span.begin = span.end) {
        while (span.end < loader->destinations.count &&
               by_region(&sorted[span.begin], &sorted[span.end]) == 0)
            span.end++;
        RS_TRY(add_region(&load, span, err));
    }
    RS_TRY(rs_pass_run(&load.pass, resources, err));
    loader->bytes_read += load.pass.bytes_read;
    RS_EACH (tie, loader->ties)
        if ((*tie)->hashes[0] != (*tie)->hashes[1])
            return rs_fail(err, RS_EUSAGE,
                           "the model ties '%s' to '%s', but in %s they have different values",
                           (*tie)->names[1], (*tie)->names[0], loader->source->path);
    return RS_OK;
}
