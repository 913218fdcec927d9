/* Variants as JSON, and looking up, making and copying shards. */
#include "tensor/layout.h"

/* Format version 1 lists these members of a variant, in this order, even where they are false. */
static const char *const listed_members[] = {
    "fuse_qkv",      "fuse_ffn",     "sequence_parallel", "is_paddle2",
    "local_experts", "omits_frozen", "custom_names",
};

/* The field for a key, or NULL if the key is of a framework's own switch. */
static bool *general_setting(rs_variant *variant, const char *key) {
    if (rs_same(key, "fuse_qkv"))
        return &variant->fuse_qkv;
    if (rs_same(key, "fuse_ffn"))
        return &variant->fuse_ffn;
    if (rs_same(key, "local_experts"))
        return &variant->local_experts;
    return rs_same(key, "omits_frozen") ? &variant->omits_frozen : NULL;
}

bool rs_variant_has(const rs_variant *variant, const char *key) {
    for (int i = 0; i < RS_MAX_SWITCHES; i++)
        if (rs_same(variant->switches[i], key))
            return true;
    return false;
}

void rs_variant_set(rs_variant *variant, const char *key, bool is_on) {
    if (rs_variant_has(variant, key) == is_on)
        return;
    for (int i = 0; i < RS_MAX_SWITCHES; i++) {
        if (rs_same(variant->switches[i], is_on ? NULL : key)) {
            variant->switches[i] = is_on ? key : NULL;
            return;
        }
    }
}

static bool has_switches_of(const rs_variant *variant, const rs_variant *other) {
    for (int i = 0; i < RS_MAX_SWITCHES; i++)
        if (other->switches[i] && !rs_variant_has(variant, other->switches[i]))
            return false;
    return true;
}

void rs_variant_to_json(rs_json_writer *json, const char *key, const rs_variant *variant) {
    rs_variant rest = *variant;
    rs_json_begin_object(json, key);
    for (size_t i = 0; i < RS_COUNT(listed_members); i++) {
        const char *member = listed_members[i];
        const bool *setting = general_setting(&rest, member);
        rs_json_put_bool(json, member, setting ? *setting : rs_variant_has(&rest, member));
        rs_variant_set(&rest, member, false);
    }
    for (int i = 0; i < RS_MAX_SWITCHES; i++)
        if (rest.switches[i])
            rs_json_put_bool(json, rest.switches[i], true);
    rs_json_end_object(json);
}

rs_variant rs_variant_from_json(const json_object *json) {
    rs_variant variant = {0};
    RS_JSON_EACH (member, json) {
        bool *setting = general_setting(&variant, member.key);
        if (setting)
            *setting = rs_json_is_true(member.value);
        else
            rs_variant_set(&variant, member.key, rs_json_is_true(member.value));
    }
    return variant;
}

static size_t first_shard_from(const rs_layout *layout, int cell_index) {
    size_t low = 0;
    size_t high = layout->shards.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (rs_cell_index(&layout->topology, layout->shards.items[middle].cell) < cell_index)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

rs_span rs_layout_cell(const rs_layout *layout, rs_cell cell) {
    int index = rs_cell_index(&layout->topology, cell);
    return (rs_span){.begin = first_shard_from(layout, index),
                     .end = first_shard_from(layout, index + 1)};
}

static size_t first_flat_range_from(const rs_layout *layout, size_t shard) {
    size_t low = 0;
    size_t high = layout->flat_ranges.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (layout->flat_ranges.items[middle].shard < shard)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

rs_span rs_layout_flat_ranges(const rs_layout *layout, size_t shard) {
    return (rs_span){.begin = first_flat_range_from(layout, shard),
                     .end = first_flat_range_from(layout, shard + 1)};
}

size_t rs_layout_in_bucket_order(const rs_layout *layout, rs_span cell, size_t position) {
    const rs_shard *first = &layout->shards.items[cell.begin];
    if (!layout->topology.overlap || cell.end - cell.begin < 2 || first[0].chunk <= first[1].chunk)
        return position;
    return position + 1 < cell.end ? position + 1 : cell.begin;
}

const rs_shard *rs_layout_original(const rs_layout *layout, const rs_shard *alias) {
    rs_span cell = rs_layout_cell(layout, alias->cell);
    for (size_t i = cell.begin; i < cell.end; i++) {
        const rs_shard *shard = &layout->shards.items[i];
        if (!shard->is_alias && shard->boxes.items[0].param == alias->boxes.items[0].param)
            return shard;
    }
    return alias;
}

const rs_shard *rs_layout_dense_original(const rs_layout *layout, const rs_shard *shard) {
    if (shard->cell.ep == 0)
        return NULL;
    rs_span first = rs_layout_cell(layout, (rs_cell){.tp = shard->cell.tp, .pp = shard->cell.pp});
    size_t position = shard - layout->shards.items - rs_layout_cell(layout, shard->cell).begin;
    if (position >= first.end - first.begin)
        return NULL;
    const rs_shard *twin = &layout->shards.items[first.begin + position];
    return twin->boxes.items[0].param == shard->boxes.items[0].param ? twin : NULL;
}

bool rs_layout_repeats_dense(const rs_layout *layout, const rs_shard *shard) {
    const rs_shard *twin = rs_layout_dense_original(layout, shard);
    return twin && !twin->is_alias && !shard->is_alias &&
           rs_shape_equal(&twin->shape, &shard->shape) && twin->width == shard->width &&
           twin->is_transposed == shard->is_transposed && twin->boxes.count == shard->boxes.count &&
           memcmp(twin->boxes.items, shard->boxes.items, shard->boxes.count * sizeof(rs_box)) == 0;
}

rs_status rs_shard_whole(rs_shard *out, const char *name, const rs_model *model, size_t param,
                         rs_arena *arena, rs_error *err) {
    const rs_shape *shape = &model->params.items[param].shape;
    rs_box whole = {.param = param, .rect = rs_shape_rect(shape)};
    *out = (rs_shard){.name = name, .shape = *shape};
    RS_PUSH(out->boxes, whole, arena, err);
    return RS_OK;
}

rs_status rs_shard_reduced(rs_shard *out, const rs_shard *shard, const rs_shape *shape,
                           rs_arena *arena, rs_error *err) {
    rs_box whole = {.param = shard->boxes.items[0].param, .rect = rs_shape_rect(shape)};
    *out = (rs_shard){.name = shard->name, .cell = shard->cell, .shape = *shape};
    RS_PUSH(out->boxes, whole, arena, err);
    return RS_OK;
}

rs_status rs_check_cast(const rs_matrix *values, rs_dtype to, const rs_shard *shard,
                        rs_error *err) {
    if (!rs_matrix_overflows(values, to))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "'%s' has values beyond the range of %s, which would become infinite; %s",
                   shard->name, rs_dtype_name(to),
                   to == RS_F16 ? "give --dtype bf16 or fp32" : "leave out --dtype");
}

rs_status rs_layout_copy_shards(rs_layout *layout, const rs_model *model,
                                const rs_layout *reference, const rs_model *reference_model,
                                rs_arena *arena, rs_error *err) {
    bool keeps_names = has_switches_of(&layout->variant, &reference->variant) &&
                       has_switches_of(&reference->variant, &layout->variant);
    RS_EACH (original, reference->shards) {
        rs_shard shard = *original;
        shard.runtime_name = keeps_names ? shard.runtime_name : NULL;
        shard.is_buffer &= keeps_names;
        memset(&shard.boxes, 0, sizeof shard.boxes);
        RS_EACH (theirs, original->boxes) {
            rs_box box = *theirs;
            box.param = rs_map_get(&model->by_name, reference_model->params.items[box.param].name);
            const rs_param *ours = &model->params.items[box.param];
            rs_rect held = {.rows = rs_param_held_rows(ours), .cols = rs_shape_cols(&ours->shape)};
            box.rect = rs_rect_overlap(box.rect, held);
            RS_PUSH(shard.boxes, box, arena, err);
        }
        RS_PUSH(layout->shards, shard, arena, err);
    }
    layout->framework = reference->framework;
    layout->dialect = reference->dialect;
    return RS_OK;
}
