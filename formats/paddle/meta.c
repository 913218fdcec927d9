/* model_meta.json of the sharded variant. Where the source has one, its members stay in their
 * order, and only those that describe the layout are replaced. */
#include "hybrid.h"

#define CONFIG_KEY "parallel_config"
#define CELLS_KEY "sharding_metas"

/* Builds with the older numbering of types write these. */
static const int64_t old_codes[RS_DTYPE_COUNT] = {
    [RS_I16] = 1, [RS_I32] = 2, [RS_I64] = 3,
    [RS_F16] = 4, [RS_F32] = 5, [RS_F64] = 6,
    [RS_U8] = 20, [RS_I8] = 21, [RS_BF16] = RS_OLD_BF16_CODE,
};

static const char *const known_at_top[] = {CONFIG_KEY, CELLS_KEY, NULL};
/* We write all but the last. */
static const char *const known_in_cell[] = {
    "param2rank",     "structure_name_mapping", "param_meta", "sharding_strategy",
    "enable_overlap", "param_meta_keys",        NULL,
};
#define WRITTEN_IN_CELL 5

static bool is_known_in_cell(const char *key) {
    for (const char *const *known = known_in_cell; *known; known++)
        if (rs_same(*known, key))
            return true;
    return false;
}

static bool agrees_on_unknown(const json_object *cell, const json_object *other) {
    RS_JSON_EACH (member, cell)
        if (!is_known_in_cell(member.key) &&
            !json_object_equal(member.value, rs_json_get(other, member.key)))
            return false;
    return true;
}

rs_status rs_meta_declare_unknown(rs_hybrid_reader *r) {
    rs_metadata *metadata = r->metadata;
    size_t declared = metadata->extra_states.count;
    RS_TRY(rs_paddle_declare_members(metadata, r->meta, known_at_top, RS_META_NAME, r->err));
    for (int index = 0; index < rs_cell_count(&metadata->layout.topology); index++) {
        const json_object *cell = r->cells[index];
        bool differs =
            !agrees_on_unknown(cell, r->cells[0]) || !agrees_on_unknown(r->cells[0], cell);
        r->kept->has_uneven_meta |= differs;
        if (index == 0 || differs)
            RS_TRY(rs_paddle_declare_members(metadata, cell, known_in_cell, RS_META_NAME, r->err));
    }
    if (metadata->extra_states.count > declared)
        r->kept->unknown_meta = metadata->extra_states.items[declared].what;
    return RS_OK;
}

/* ---- Writing. ---- */

typedef struct meta_writer {
    rs_json_writer json;
    const rs_metadata *metadata;
    const rs_saved_hybrid *old; /* NULL if there is no meta to follow */
    const rs_topology *old_topology;
    bool keeps_unknown;
} meta_writer;

static int64_t code_of(rs_dtype dtype, const json_object *old_entry) {
    int64_t old = 0;
    rs_json_integer(&old, rs_json_at(old_entry, 1));
    bool is_old = old == old_codes[RS_BF16] || old == old_codes[RS_F32] || old == old_codes[RS_F16];
    return is_old ? old_codes[dtype] : rs_paddle_dtype_code(dtype);
}

/* The source's entry for a tensor, on whichever stage it was. */
static const json_object *find_old_entry(const meta_writer *w, const char *name) {
    for (int stage = 0; w->old && stage < w->old_topology->pp; stage++) {
        const json_object *cell =
            w->old->cells[rs_cell_index(w->old_topology, (rs_cell){.pp = stage})];
        const json_object *entry = rs_json_get(rs_json_get(cell, "param_meta"), name);
        if (entry)
            return entry;
    }
    return NULL;
}

/* Newer Trainers add further columns, which a tensor with a new name takes from the first. */
static void put_param_meta(meta_writer *w, rs_span shards, const json_object *old) {
    const json_object *first = rs_json_first(old).value;
    for (size_t i = shards.begin; i < shards.end; i++) {
        const rs_shard *shard = &w->metadata->layout.shards.items[i];
        const json_object *entry = find_old_entry(w, shard->name);
        rs_dtype dtype = rs_shard_param(shard, &w->metadata->model)->slots[RS_WEIGHT].dtype;
        entry = entry ? entry : first;
        rs_json_begin_array(&w->json, shard->name);
        rs_json_put_shape(&w->json, NULL, &shard->shape);
        rs_json_put_integer(&w->json, NULL, code_of(dtype, first));
        rs_json_put_bool(&w->json, NULL, shard->is_split);
        for (size_t column = 3; column < rs_json_length(entry); column++)
            rs_json_put_value(&w->json, NULL, rs_json_at(entry, column));
        rs_json_end_array(&w->json);
    }
}

static void put_table(meta_writer *w, const char *key, rs_span shards, const json_object *old) {
    const rs_layout *layout = &w->metadata->layout;
    rs_json_begin_object(&w->json, key);
    if (rs_same(key, "param_meta"))
        put_param_meta(w, shards, old);
    for (size_t i = shards.begin; i < shards.end; i++) {
        const rs_shard *shard = &layout->shards.items[i];
        rs_span flat_ranges = rs_layout_flat_ranges(layout, i);
        if (rs_same(key, "structure_name_mapping"))
            rs_json_put_string(&w->json, shard->name, shard->runtime_name);
        else if (rs_same(key, "param2rank") && layout->topology.strategy == RS_V1 &&
                 flat_ranges.begin < flat_ranges.end)
            rs_json_put_integer(&w->json, shard->runtime_name,
                                layout->flat_ranges.items[flat_ranges.begin].rank);
    }
    rs_json_end_object(&w->json);
}

static void put_cell_member(meta_writer *w, const char *key, rs_span shards,
                            const json_object *old) {
    const rs_layout *layout = &w->metadata->layout;
    if (rs_same(key, "sharding_strategy"))
        rs_json_put_string(&w->json, key,
                           layout->topology.strategy == RS_V1 ? "ShardingV1" : "ShardingV2");
    else if (rs_same(key, "enable_overlap"))
        rs_json_put_bool(&w->json, key, layout->topology.overlap);
    else if (rs_same(key, "param_meta_keys") || (!is_known_in_cell(key) && w->keeps_unknown))
        rs_json_put_value(&w->json, key, old);
    else if (is_known_in_cell(key) && !(rs_same(key, "param_meta") && rs_is_paddle2(layout)))
        put_table(w, key, shards, old);
}

static void put_cell(meta_writer *w, rs_cell cell) {
    rs_span shards = rs_layout_cell(&w->metadata->layout, cell);
    const json_object *old = NULL;
    if (w->old) {
        bool exists = cell.tp < w->old_topology->tp && cell.pp < w->old_topology->pp;
        old = w->old->cells[exists ? rs_cell_index(w->old_topology, cell) : 0];
    }
    rs_json_begin_object(&w->json, rs_meta_cell_key(cell).text);
    RS_JSON_EACH (member, old)
        put_cell_member(w, member.key, shards, member.value);
    for (size_t i = 0; i < WRITTEN_IN_CELL; i++)
        if (!json_object_object_get_ex(old, known_in_cell[i], NULL))
            put_cell_member(w, known_in_cell[i], shards, NULL);
    rs_json_end_object(&w->json);
}

/* PaddleFormers takes a key that it does not write itself for a change of the topology. */
static void put_parallel_config(meta_writer *w, const json_object *old) {
    const rs_topology *topology = &w->metadata->layout.topology;
    rs_json_begin_object(&w->json, CONFIG_KEY);
    rs_json_put_integer(&w->json, "pp_degree", topology->pp);
    rs_json_put_integer(&w->json, "mp_degree", topology->tp);
    rs_json_put_integer(&w->json, "sharding_degree", topology->sharding);
    if (!old) /* PaddleNLP writes 1 whatever it is */
        rs_json_put_integer(&w->json, "vpp_degree", 1);
    RS_JSON_EACH (member, old)
        if (!rs_same(member.key, "pp_degree") && !rs_same(member.key, "mp_degree") &&
            !rs_same(member.key, "sharding_degree"))
            rs_json_put_value(&w->json, member.key, member.value);
    rs_json_end_object(&w->json);
}

static rs_status lose_unknown(rs_plan *target, bool has_meta, rs_error *err) {
    const rs_saved *saved = rs_source_saved(target);
    if (!saved || !saved->hybrid || !saved->hybrid->unknown_meta ||
        !rs_plan_keeps(target, RS_PADDLE_CLIENT_STATE))
        return RS_OK;
    bool has_same_cells =
        rs_same_cells(&target->source->layout.topology, &target->metadata.layout.topology);
    if (has_meta && rs_saved_by_same_trainer(target) &&
        (has_same_cells || !saved->hybrid->has_uneven_meta))
        return RS_OK;
    return rs_plan_lose(target, RS_PADDLE_CLIENT_STATE, err,
                        "%s, which the new job's files have no place for",
                        saved->hybrid->unknown_meta);
}

rs_status rs_meta_plan(rs_plan *target, bool is_sharded, rs_error *err) {
    const rs_saved *saved = rs_saved_by_same_trainer(target);
    const rs_topology *topology = &target->metadata.layout.topology;
    const json_object *old = saved && saved->hybrid ? saved->hybrid->meta : NULL;
    size_t file;
    RS_TRY(lose_unknown(target, is_sharded, err));
    if (!is_sharded)
        return RS_OK;
    RS_TRY(rs_plan_add_file(&file, target, RS_META_NAME, err));
    meta_writer w = {
        .json = {.text = &target->file_plans.items[file]->literal, .indented_depth = 4},
        .metadata = &target->metadata,
        .old = old ? saved->hybrid : NULL,
        .old_topology = &target->source->layout.topology,
        .keeps_unknown = rs_plan_keeps(target, RS_PADDLE_CLIENT_STATE),
    };
    rs_json_begin_object(&w.json, NULL);
    put_parallel_config(&w, rs_json_get(old, CONFIG_KEY));
    rs_json_begin_object(&w.json, CELLS_KEY);
    for (int index = 0; index < rs_cell_count(topology); index += topology->ep)
        put_cell(&w, rs_cell_at(topology, index));
    rs_json_end_object(&w.json);
    RS_JSON_EACH (member, old)
        if (w.keeps_unknown && !rs_same(member.key, CONFIG_KEY) && !rs_same(member.key, CELLS_KEY))
            rs_json_put_value(&w.json, member.key, member.value);
    rs_json_end_object(&w.json);
    rs_text_printf(w.json.text, "\n");
    return RS_OK;
}
