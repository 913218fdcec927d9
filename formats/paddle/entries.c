/* The entries of a hybrid checkpoint's pickles that belong to no parameter: whatever the job's own
 * code put there. They are kept as pickled pairs, and written back as they were. */
#include "hybrid.h"

/* The arrays in one file's entries are held in memory, up to this size. */
#define MOST_HELD_BYTES (64 * RS_MIB)

typedef struct inspection {
    uint64_t bytes;
    bool is_of_rank; /* it has a tensor, or names one */
} inspection;

static rs_status inspect_value(bool *is_written, rs_pickle_copier *copier, const rs_py *value,
                               rs_error *err) {
    inspection *found = copier->state;
    const char *text = rs_py_string(value);
    rs_array array;
    found->is_of_rank |= text && (strstr(text, ".w_") || strstr(text, ".b_"));
    found->is_of_rank |= rs_py_is_array(value) && (rs_py_array(&array, value, err) != RS_OK ||
                                                   rs_shape_elements(&array.shape) > 1);
    found->bytes += value->kind == RS_PY_BYTES ? value->bytes.size : 0;
    *is_written = found->bytes > MOST_HELD_BYTES;
    return RS_OK;
}

static size_t rank_index(const rs_topology *topology, rs_cell cell, int shard) {
    return (size_t)rs_cell_index(topology, cell) * topology->sharding + (shard < 0 ? 0 : shard);
}

rs_status rs_entries_add(rs_entries *entries, const rs_py *dict, size_t index, rs_file *file,
                         rs_arena *arena, rs_error *err) {
    const rs_py *key = rs_py_key_at(dict, index);
    const char *name = rs_py_string(key);
    const rs_py *listed = name ? rs_py_get(rs_py_get(dict, RS_NAME_TABLE), name) : NULL;
    inspection found = {.bytes = entries->pairs.size};
    rs_pickle_copier copier = {
        .pickle = &entries->pairs,
        .file = file,
        .arena = arena,
        .replace = inspect_value,
        .state = &found,
    };
    entries->pairs.arena = entries->table.arena = arena;
    RS_TRY(rs_pickle_copy(&copier, key, err));
    RS_TRY(rs_pickle_copy(&copier, rs_py_at(dict, index), err));
    if (rs_py_string(listed)) {
        rs_pickle_string(&entries->table, name);
        rs_pickle_string(&entries->table, rs_py_string(listed));
    }
    entries->is_of_rank |= found.is_of_rank;
    entries->is_too_large |= found.bytes > MOST_HELD_BYTES;
    if (!entries->example)
        RS_TRY(rs_arena_printf(&entries->example, arena, err, "'%s' in %s",
                               name ? name : "an entry", strrchr(file->path, '/') + 1));
    return rs_text_check(&entries->table, err);
}

rs_entries *rs_entries_of(const rs_hybrid_reader *r, rs_rank_file kind, rs_cell cell, int shard) {
    return &r->kept->entries[kind][rank_index(&r->metadata->layout.topology, cell, shard)];
}

/* Entries that all ranks agree on fit any topology. Further expert ranks save only their experts.
 */
static rs_status declare_kind(rs_hybrid_reader *r, rs_rank_file kind) {
    const rs_topology *topology = &r->metadata->layout.topology;
    const rs_entries *first = r->kept->entries[kind];
    int shards = kind == RS_OPTIMIZER_FILE || r->meta ? topology->sharding : 1;
    rs_extra_state state = {.name = RS_PADDLE_CLIENT_STATE, .format = RS_PADDLE};
    const char *example = NULL;
    for (int index = 0; index < rs_cell_count(topology) * shards; index++) {
        rs_cell cell = rs_cell_at(topology, index / shards);
        const rs_entries *own = rs_entries_of(r, kind, cell, index % shards);
        if (cell.ep > 0 && !own->example)
            continue;
        example = example ? example : own->example;
        state.is_per_rank |= own->is_of_rank || own->pairs.size != first->pairs.size ||
                             memcmp(rs_text_string(&own->pairs), rs_text_string(&first->pairs),
                                    own->pairs.size) != 0;
        state.format = own->is_too_large ? NULL : state.format;
    }
    r->kept->is_per_rank[kind] = state.is_per_rank;
    return example ? rs_metadata_declare(r->metadata, state, r->err, "%s", example) : RS_OK;
}

rs_status rs_entries_declare(rs_hybrid_reader *r) {
    RS_TRY(declare_kind(r, RS_WEIGHTS_FILE));
    return declare_kind(r, RS_OPTIMIZER_FILE);
}

const rs_entries *rs_entries_for(const rs_plan *target, rs_rank_file kind, rs_cell cell,
                                 int shard) {
    static const rs_entries none;
    const rs_saved *saved = rs_source_saved(target);
    if (!saved || !saved->hybrid || !rs_plan_keeps(target, RS_PADDLE_CLIENT_STATE))
        return &none;
    const rs_entries *all = saved->hybrid->entries[kind];
    if (saved->hybrid->is_per_rank[kind])
        return &all[rank_index(&target->metadata.layout.topology, cell, shard)];
    return cell.ep == 0 || kind == RS_WEIGHTS_FILE ? all : &none;
}
