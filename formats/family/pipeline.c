#include "pipeline.h"

#include "family/names.h"

/* Sets the topology's virtual stages and, unless they are the default, the layers of each chunk. */
static rs_status count_stage_layers(rs_metadata *metadata, const rs_shard *shards, rs_indices items,
                                    size_t layers, rs_error *err) {
    rs_topology *topology = &metadata->layout.topology;
    rs_arena *arena = metadata->arena;
    int *stage_of;
    RS_NEW(stage_of, layers + 1, arena, err);
    for (size_t i = 0; i < items.count; i++)
        if (items.items[i] <= layers)
            stage_of[items.items[i]] = shards[i].cell.pp + 1;
    rs_indices counts = {0};
    RS_PUSH(counts, 0, arena, err);
    for (size_t item = 1; item <= layers; item++) {
        while (stage_of[item] && (int)((counts.count - 1) % topology->pp) != stage_of[item] - 1)
            RS_PUSH(counts, 0, arena, err);
        counts.items[counts.count - 1]++;
    }
    while (counts.count % topology->pp != 0)
        RS_PUSH(counts, 0, arena, err);
    topology->vpp = (int)(counts.count / topology->pp);
    rs_topology usual = *topology;
    topology->stage_layers = counts;
    bool is_usual = topology->vpp == 1 || layers % counts.count == 0;
    for (size_t item = 1; item <= layers && is_usual; item++)
        is_usual =
            rs_chunk_of_item(&usual, layers, item) == rs_chunk_of_item(topology, layers, item);
    if (is_usual)
        *topology = usual;
    return RS_OK;
}

rs_status rs_find_chunks(rs_metadata *metadata, rs_indices items, size_t layers, rs_error *err) {
    rs_layout *layout = &metadata->layout;
    rs_shard *shards = layout->shards.items + layout->shards.count - items.count;
    for (size_t i = 0; i < items.count && !metadata->model.family; i++) {
        /* Without rules, a layer's number is taken to be the first number in a name. */
        rs_name_match layer;
        bool has_layer = rs_name_find(&layer, shards[i].name, ".{layer}.", RS_AT_ANY_BYTE);
        items.items[i] = has_layer && layer.number < RS_MAX_DEGREE ? layer.number + 1 : RS_NONE;
        layers = items.items[i] == RS_NONE ? layers : rs_max(layers, items.items[i]);
    }
    RS_TRY(count_stage_layers(metadata, shards, items, layers, err));
    const rs_topology *topology = &layout->topology;
    for (size_t i = 0; i < items.count; i++) {
        size_t item = items.items[i];
        int stage = shards[i].cell.pp;
        /* Outside the layers, the last stage has the head and the others have the embedding. */
        shards[i].chunk = stage == topology->pp - 1 ? topology->pp * topology->vpp - 1 : stage;
        if (item >= 1 && item <= layers)
            shards[i].chunk = rs_chunk_of_item(topology, layers, item);
    }
    return rs_topology_check(topology, err);
}
