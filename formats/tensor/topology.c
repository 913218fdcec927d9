#include "tensor/topology.h"

#include <stdio.h>

const char *const rs_strategy_names[RS_STRATEGY_COUNT] = {"v1", "v2", "stage2", "stage3"};

const rs_topology rs_single_rank = {
    .tp = 1,
    .pp = 1,
    .vpp = 1,
    .ep = 1,
    .dp = 1,
    .sharding = 1,
    .bucket_bytes = RS_DEFAULT_BUCKET_BYTES,
    .segment_elements = RS_DEFAULT_SEGMENT,
};

static const struct degree_field {
    const char *name;
    size_t offset;
} degrees[] = {
    {"tp", offsetof(rs_topology, tp)},   {"pp", offsetof(rs_topology, pp)},
    {"vpp", offsetof(rs_topology, vpp)}, {"ep", offsetof(rs_topology, ep)},
    {"dp", offsetof(rs_topology, dp)},   {"sharding", offsetof(rs_topology, sharding)},
};

static int degree_value(const rs_topology *topology, size_t index) {
    return *(const int *)((const char *)topology + degrees[index].offset);
}

rs_status rs_topology_check(const rs_topology *topology, rs_error *err) {
    for (size_t i = 0; i < RS_COUNT(degrees); i++)
        if (degree_value(topology, i) < 1 || degree_value(topology, i) > RS_MAX_DEGREE)
            return rs_fail(err, RS_EUSAGE, "%s is %d; it must be from 1 to %d", degrees[i].name,
                           degree_value(topology, i), RS_MAX_DEGREE);
    double chunks = (double)topology->pp * topology->vpp;
    if (chunks * topology->tp * topology->ep * topology->sharding > RS_MAX_RANKS)
        return rs_fail(err, RS_EUSAGE, "%s is more than the limit of %d ranks",
                       rs_topology_label(topology).text, RS_MAX_RANKS);
    if (topology->vpp > 1 && topology->pp == 1)
        return rs_fail(err, RS_EUSAGE, "vpp %d needs a pipeline; give --pp too", topology->vpp);
    size_t listed = topology->stage_layers.count;
    if (listed > 0 && listed != (size_t)chunks)
        return rs_fail(err, RS_EUSAGE, "--stage-layers lists %zu stages, but pp x vpp is %d",
                       listed, (int)chunks);
    return RS_OK;
}

bool rs_same_stages(const rs_topology *a, const rs_topology *b) {
    if (a->pp != b->pp || a->vpp != b->vpp || a->stage_layers.count != b->stage_layers.count)
        return false;
    for (size_t i = 0; i < a->stage_layers.count; i++)
        if (a->stage_layers.items[i] != b->stage_layers.items[i])
            return false;
    return true;
}

bool rs_same_cells(const rs_topology *a, const rs_topology *b) {
    return a->tp == b->tp && a->ep == b->ep && rs_same_stages(a, b);
}

bool rs_same_sharding(const rs_topology *a, const rs_topology *b) {
    if (a->sharding != b->sharding || a->strategy != b->strategy)
        return false;
    if (a->strategy == RS_V2)
        return a->bucket_bytes == b->bucket_bytes && a->overlap == b->overlap;
    return a->strategy != RS_STAGE3 || a->segment_elements == b->segment_elements;
}

rs_status rs_check_stages(const rs_topology *topology, size_t layers, rs_error *err) {
    size_t listed = 0;
    RS_EACH (count, topology->stage_layers)
        listed += *count;
    if (topology->stage_layers.count > 0 && listed != layers)
        return rs_fail(err, RS_EUSAGE,
                       "--stage-layers adds up to %zu, but the model has %zu layers", listed,
                       layers);
    for (size_t chunk = 1; chunk + 1 < topology->stage_layers.count; chunk++)
        if (topology->stage_layers.items[chunk] == 0)
            return rs_fail(err, RS_EUSAGE,
                           "only the first and the last of --stage-layers can be 0");
    if (topology->stage_layers.count > 0)
        return RS_OK;
    if ((size_t)topology->pp > layers + RS_ITEMS_BESIDE_LAYERS)
        return rs_fail(err, RS_EUSAGE, "pp %d leaves a stage empty: the model has %zu layers",
                       topology->pp, layers);
    if (topology->vpp > 1 && (layers == 0 || layers % ((size_t)topology->pp * topology->vpp) != 0))
        return rs_fail(err, RS_EUSAGE, "pp %d x vpp %d does not divide the model's %zu layers",
                       topology->pp, topology->vpp, layers);
    return RS_OK;
}

static int listed_chunk(const rs_indices *stage_layers, size_t item) {
    size_t last_item = 0;
    for (size_t chunk = 0; chunk + 1 < stage_layers->count; chunk++) {
        last_item += stage_layers->items[chunk];
        if (item <= last_item)
            return (int)chunk;
    }
    return (int)stage_layers->count - 1;
}

/* The usual cut has equal numbers of layers where that works out, and otherwise equal
 * numbers of items, with the remainder on the last stages. */
int rs_chunk_of_item(const rs_topology *topology, size_t layers, size_t item) {
    size_t chunks = (size_t)topology->pp * topology->vpp;
    if (topology->stage_layers.count > 0)
        return listed_chunk(&topology->stage_layers, item);
    if (layers > 0 && layers % chunks == 0)
        return item == 0 ? 0 : (int)rs_min((item - 1) / (layers / chunks), chunks - 1);
    size_t items = layers + RS_ITEMS_BESIDE_LAYERS;
    size_t run = rs_max(items / chunks, 1);
    size_t short_runs = chunks - items % chunks;
    if (item < short_runs * run)
        return (int)(item / run);
    return (int)(short_runs + (item - short_runs * run) / (run + 1));
}

rs_label rs_topology_label(const rs_topology *topology) {
    return rs_topology_label_as(topology, NULL);
}

rs_label rs_topology_label_as(const rs_topology *topology, const char *scheme) {
    rs_label label = {"one rank"};
    size_t used = 0;
    for (size_t i = 0; i < RS_COUNT(degrees); i++)
        if (degree_value(topology, i) != 1)
            used += snprintf(label.text + used, sizeof label.text - used, "%s%s %d",
                             used ? ", " : "", degrees[i].name, degree_value(topology, i));
    used = strlen(label.text);
    if (!scheme && topology->sharding > 1)
        scheme = rs_strategy_names[topology->strategy];
    if (scheme)
        snprintf(label.text + used, sizeof label.text - used, " (%s)", scheme);
    return label;
}

void rs_topology_to_json(rs_json_writer *json, const char *key, const rs_topology *topology) {
    rs_json_begin_object(json, key);
    for (size_t i = 0; i < RS_COUNT(degrees); i++)
        rs_json_put_integer(json, degrees[i].name, degree_value(topology, i));
    rs_json_put_string(json, "strategy", rs_strategy_names[topology->strategy]);
    rs_json_put_integer(json, "bucket_bytes", (int64_t)topology->bucket_bytes);
    rs_json_put_bool(json, "overlap", topology->overlap);
    rs_json_put_integer(json, "segment_elements", (int64_t)topology->segment_elements);
    rs_json_begin_array(json, "stage_layers");
    RS_EACH (count, topology->stage_layers)
        rs_json_put_integer(json, NULL, (int64_t)*count);
    rs_json_end_array(json);
    rs_json_end_object(json);
}

rs_status rs_topology_from_json(rs_topology *out, const json_object *json, rs_arena *arena,
                                rs_error *err) {
    *out = rs_single_rank;
    uint64_t value;
    for (size_t i = 0; i < RS_COUNT(degrees); i++) {
        RS_TRY(rs_json_size(&value, json, degrees[i].name, RS_MAX_DEGREE, err));
        *(int *)((char *)out + degrees[i].offset) = (int)value;
    }
    const char *strategy = rs_json_string(rs_json_get(json, "strategy"));
    while (!rs_same(strategy, rs_strategy_names[out->strategy]))
        if (++out->strategy == RS_STRATEGY_COUNT)
            return rs_fail(err, RS_ECORRUPT, "\"strategy\" is not v1, v2, stage2 or stage3");
    RS_TRY(rs_json_size(&out->bucket_bytes, json, "bucket_bytes", INT64_MAX, err));
    RS_TRY(rs_json_size(&out->segment_elements, json, "segment_elements", INT64_MAX, err));
    out->overlap = rs_json_is_true(rs_json_get(json, "overlap"));
    const json_object *stages = rs_json_get(json, "stage_layers");
    for (size_t i = 0; i < rs_json_length(stages); i++) {
        int64_t layers;
        if (!rs_json_integer(&layers, rs_json_at(stages, i)) || layers < 0 || layers > INT32_MAX)
            return rs_fail(err, RS_ECORRUPT, "\"stage_layers\" is not a list of counts");
        RS_PUSH(out->stage_layers, layers, arena, err);
    }
    return rs_topology_check(out, err);
}
