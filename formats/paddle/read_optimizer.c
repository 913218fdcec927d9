/* The .pdopt files of a hybrid checkpoint. */
#include "hybrid.h"

#include "checkpoint/read_ahead.h"
#include "container/items.h"

/* One array of a .pdopt file. */
typedef struct state {
    rs_array array;
    size_t file;  /* of its bytes */
    size_t owner; /* what `by_static` gives for its static name */
    int slot;
    bool is_marked_slice; /* by stage 3 */
    bool names_master;    /* as stage 1 keys accumulators */
} state;

typedef struct file_reader file_reader;
struct file_reader {
    rs_hybrid_reader *r;
    const rs_map *by_static;
    rs_cell cell;
    int shard;
    size_t file;
    rs_status (*visit)(file_reader *, const state *);
    void *context;
    rs_map buffers;     /* the file's fused ones, by name */
    bool keeps_entries; /* in the last of the passes over a file */
};

static const char *path_of(const file_reader *f) {
    return f->r->metadata->files.items[f->file]->path;
}

static rs_status fail_key(const file_reader *f, const char *key) {
    return rs_fail(
        f->r->err, RS_ECORRUPT,
        "%s holds '%s', which belongs to no parameter of its rank; the file is misnamed, "
        "or is from another checkpoint",
        path_of(f), key);
}

/* Each member of a buffer is visited as if it had an array of its own. They share its scalars. */
static rs_status visit_buffer(file_reader *f, const state *whole) {
    const rs_fused_buffer *buffer = &f->r->buffers.items[whole->owner];
    bool is_scalar = whole->slot == RS_BETA1_POW || whole->slot == RS_BETA2_POW;
    if (!is_scalar && rs_shape_elements(&whole->array.shape) != buffer->length)
        return rs_fail(f->r->err, RS_EUNSUPPORTED,
                       "%s: '%s' is reduced over a fused buffer, so no parameter has a part of it",
                       path_of(f), whole->array.key);
    RS_EACH (member, buffer->members) {
        state found = *whole;
        found.owner = member->shard;
        if (!is_scalar) {
            found.array.shape = f->r->metadata->layout.shards.items[member->shard].shape;
            found.array.offset += member->begin * rs_dtype_size(found.array.dtype);
        }
        RS_TRY(f->visit(f, &found));
    }
    return RS_OK;
}

static rs_status visit_entry(file_reader *f, const rs_py *dict, size_t index, const char *key,
                             bool is_master) {
    rs_hybrid_reader *r = f->r;
    state found = {.file = f->file, .is_marked_slice = rs_starts_with(key, RS_SLICE_PREFIX)};
    const char *bare = key + (found.is_marked_slice ? strlen(RS_SLICE_PREFIX) : 0);
    bool is_fused = f->buffers.count > 0;
    const rs_map *owners = is_fused ? &f->buffers : f->by_static;
    rs_accumulator parsed = {.owner = rs_map_get(owners, bare), .slot = RS_MASTER};
    RS_TRY(rs_paddle_array_at(&found.array, &found.file, r->metadata, dict, index, key, r->err));
    if (!is_master)
        RS_TRY(rs_accumulator_parse(&parsed, r->metadata, owners, bare, r->err));
    if (parsed.owner == RS_NONE && !f->keeps_entries && rs_starts_with(key, RS_BUFFER_PREFIX))
        return RS_OK; /* buffers are worked out in the last pass */
    if (parsed.owner == RS_NONE)
        return fail_key(f, key);
    found.owner = parsed.owner;
    found.slot = parsed.slot;
    found.names_master = parsed.names_master;
    return is_fused ? visit_buffer(f, &found) : f->visit(f, &found);
}

static rs_status visit_masters(file_reader *f, const rs_py *masters) {
    f->r->kept->has_empty_masters |= rs_py_length(masters) == 0;
    for (size_t i = 0; i < rs_py_length(masters); i++) {
        const char *key = rs_py_string(rs_py_key_at(masters, i));
        if (!key)
            return rs_fail(f->r->err, RS_ECORRUPT, "%s has a master without a name", path_of(f));
        RS_TRY(visit_entry(f, masters, i, key, true));
    }
    return RS_OK;
}

static rs_status keep_entry(file_reader *f, const rs_py *top, size_t index) {
    rs_hybrid_reader *r = f->r;
    bool is_scheduler = rs_same(rs_py_string(rs_py_key_at(top, index)), RS_SCHEDULER_KEY);
    if (!f->keeps_entries || (is_scheduler && r->kept->scheduler.example))
        return RS_OK;
    return rs_entries_add(
        is_scheduler ? &r->kept->scheduler : rs_entries_of(r, RS_OPTIMIZER_FILE, f->cell, f->shard),
        top, index, r->metadata->files.items[f->file], r->metadata->arena, r->err);
}

static rs_status visit_dict(file_reader *f, const rs_py *top, rs_arena *arena) {
    if (top->kind != RS_PY_DICT)
        return rs_fail(f->r->err, RS_ECORRUPT, "%s is not a dict of optimizer state", path_of(f));
    for (size_t i = 0; i < rs_py_length(top); i++) {
        const char *key;
        const rs_py *value = rs_py_at(top, i);
        RS_TRY(rs_paddle_key_at(&key, top, i, arena, f->r->err));
        if (rs_same(key, RS_MASTERS_KEY) && value->kind == RS_PY_DICT)
            RS_TRY(visit_masters(f, value));
        else if (f->r->takes_only_masters || rs_same(key, RS_NAME_TABLE))
            continue;
        else if (rs_is_accumulator(key, value))
            RS_TRY(visit_entry(f, top, i, key, false));
        else
            RS_TRY(keep_entry(f, top, i));
    }
    return RS_OK;
}

/* Each file repeats the scheduler, which shows a file from another step. */
static rs_status check_step(const file_reader *f, const rs_py *scheduler) {
    rs_metadata *metadata = f->r->metadata;
    int64_t ours;
    int64_t expected;
    bool is_whole;
    if (scheduler && !metadata->run.scheduler)
        RS_TRY(rs_paddle_take_plain(&metadata->run.scheduler, &is_whole, scheduler, metadata->arena,
                                    f->r->err));
    if (rs_py_integer(&ours, rs_py_get(scheduler, "last_epoch")) &&
        rs_json_integer(&expected, rs_json_get(metadata->run.scheduler, "last_epoch")) &&
        ours != expected)
        return rs_fail(f->r->err, RS_ECORRUPT,
                       "%s is from step %" PRId64 ", but the checkpoint's scheduler is at step "
                       "%" PRId64 "; the files of two checkpoints are mixed",
                       path_of(f), ours, expected);
    return RS_OK;
}

static rs_status visit_file(file_reader *f, rs_arena *arena) {
    static const char *const no_classes[] = {NULL};
    rs_hybrid_reader *r = f->r;
    rs_py *top;
    rs_label name = rs_hybrid_file(r, RS_OPTIMIZER_FILE, f->cell, f->shard);
    RS_TRY(rs_source_use_header(&f->file, r->source, name.text, rs_pickle_scan, r->err));
    RS_TRY(rs_pickle_load(&top, r->metadata->files.items[f->file],
                          r->takes_only_masters ? NULL : no_classes, arena, r->err));
    top = rs_hybrid_state_dict(r, RS_OPTIMIZER_FILE, top);
    RS_TRY(check_step(f, rs_py_get(top, RS_SCHEDULER_KEY)));
    const rs_py *clip = rs_py_get(rs_py_get(top, RS_SCHEDULER_KEY), RS_CLIP_IN_SCHEDULER);
    if (f->keeps_entries && rs_py_length(clip) > 0 && !r->takes_only_masters)
        RS_TRY(rs_clip_read_rank(r, clip, r->metadata->files.items[f->file], f->cell, arena));
    f->buffers = (rs_map){0};
    if (f->keeps_entries)
        RS_TRY(rs_fusion_find_buffers(&f->buffers, r, top, r->metadata->files.items[f->file],
                                      f->cell, f->shard, f->by_static, arena));
    return visit_dict(f, top, arena);
}

static rs_status visit_cell(file_reader *f) {
    int shards = f->r->metadata->layout.topology.sharding;
    for (f->shard = 0; f->shard < shards; f->shard++)
        RS_TRY_IN_SCRATCH(
            pickle, rs_tolerate(f->r->source->options->faults, visit_file(f, &pickle), f->r->err));
    return RS_OK;
}

/* ---- Shapes, for a sharded 2.x checkpoint, whose meta has none. ---- */

static rs_status take_shape(file_reader *f, const state *found) {
    rs_stored_tensor *listed = &((rs_stored_tensors *)f->context)->items[found->owner];
    if (!listed->has_shape && found->slot == RS_MASTER) {
        listed->shape = found->array.shape;
        listed->has_shape = true;
        listed->path = path_of(f);
    }
    return RS_OK;
}

rs_status rs_hybrid_find_shapes(rs_hybrid_reader *r, rs_cell cell, const rs_map *by_static,
                                rs_stored_tensors *stored_tensors) {
    file_reader f = {.r = r,
                     .by_static = by_static,
                     .cell = cell,
                     .visit = take_shape,
                     .context = stored_tensors};
    return visit_cell(&f);
}

/* ---- Further expert ranks store optimizer state for their experts only. ---- */

static rs_status mark_own(file_reader *f, const state *found) {
    ((rs_stored_tensors *)f->context)->items[found->owner].is_replica = false;
    return RS_OK;
}

rs_status rs_hybrid_find_replicas(rs_hybrid_reader *r, rs_cell cell, const rs_map *by_static,
                                  rs_stored_tensors *stored_tensors, size_t first) {
    for (size_t i = first; i < stored_tensors->count; i++)
        stored_tensors->items[i].is_replica = true;
    file_reader f = {
        .r = r, .by_static = by_static, .cell = cell, .visit = mark_own, .context = stored_tensors};
    return visit_cell(&f);
}

rs_status rs_hybrid_optimizer_mentions(bool *out, rs_hybrid_reader *r, const char *word) {
    static const char *const no_classes[] = {NULL};
    rs_label name = rs_hybrid_file(r, RS_OPTIMIZER_FILE, (rs_cell){0}, 0);
    size_t file;
    rs_py *top;
    RS_TRY(rs_source_use_header(&file, r->source, name.text, rs_pickle_scan, r->err));
    RS_TRY(rs_pickle_load(&top, r->metadata->files.items[file], no_classes, r->scratch, r->err));
    *out = false;
    for (size_t i = 0; rs_py_string(rs_py_key_at(top, i)); i++)
        *out |= strstr(rs_py_string(rs_py_key_at(top, i)), word) != NULL;
    return RS_OK;
}

/* ---- The strategy of a plain checkpoint, which only its keys and shapes show. ---- */

/* A vote of each rank's file, so that one foreign file cannot decide. */
typedef struct evidence {
    int *votes;   /* (sharding) the strategy plus 1, or 0 for a file that holds nothing */
    int *holders; /* (shards) how many ranks hold a first moment in the shard's shape */
    bool has_state;
    bool has_masters;
    bool names_masters;
} evidence;

static rs_status cast_vote(file_reader *f, const state *found) {
    evidence *e = f->context;
    const rs_shard *shard = &f->r->metadata->layout.shards.items[found->owner];
    int *vote = &e->votes[f->shard];
    bool is_whole = rs_shape_equal(&found->array.shape, &shard->shape);
    bool is_narrow =
        rs_shard_param(shard, &f->r->metadata->model)->slots[RS_WEIGHT].dtype != RS_F32;
    e->has_state = true;
    e->has_masters |= found->slot == RS_MASTER;
    if (found->is_marked_slice)
        *vote = RS_STAGE3 + 1;
    if (found->slot != RS_MOMENT1 || *vote == RS_STAGE3 + 1)
        return RS_OK;
    e->holders[found->owner] += is_whole;
    e->names_masters |= found->names_master;
    if (!is_whole && found->array.shape.ndim == 1)
        *vote = RS_V2 + 1;
    else if (*vote != RS_V2 + 1 && is_narrow)
        *vote = (found->names_master ? RS_V1 : RS_STAGE2) + 1;
    return RS_OK;
}

static rs_status find_strategy(file_reader *f) {
    rs_hybrid_reader *r = f->r;
    rs_topology *topology = &r->metadata->layout.topology;
    evidence e = {0};
    RS_NEW(e.votes, topology->sharding, r->scratch, r->err);
    RS_NEW(e.holders, r->metadata->layout.shards.count, r->scratch, r->err);
    f->visit = cast_vote;
    f->context = &e;
    RS_TRY(visit_cell(f));
    int tally[RS_STRATEGY_COUNT] = {0};
    r->is_strategy_known = true;
    if (!e.has_state) { /* a save before the first step, or one with fused buffers */
        topology->strategy = r->job.strategy ? r->job.strategy - 1 : RS_V1;
        return RS_OK;
    }
    topology->strategy = RS_V1;
    for (int shard = 0; shard < topology->sharding; shard++)
        if (e.votes[shard] > 0 && ++tally[e.votes[shard] - 1] > tally[topology->strategy])
            topology->strategy = e.votes[shard] - 1;
    if (topology->strategy == RS_STAGE2 && !e.has_masters)
        topology->strategy = RS_V1;
    /* Stage 3 with only small tensors has no slices: every rank holds everything. */
    size_t replicated = 0;
    for (size_t shard = 0; shard < r->metadata->layout.shards.count; shard++)
        replicated += e.holders[shard] == topology->sharding;
    if (replicated > 0 && topology->strategy != RS_V2 && !e.names_masters)
        topology->strategy = RS_STAGE3;
    return RS_OK;
}

/* ---- State and flat ranges. ---- */

/* A flat range, and which slots of it its file holds. */
typedef struct rank_range {
    rs_flat_range flat_range;
    unsigned slots;
} rank_range;

typedef RS_ARRAY(rank_range) rank_ranges;

static rs_status find_flat_range(const rs_flat_range **out, file_reader *f, const state *found) {
    rs_hybrid_reader *r = f->r;
    const rs_layout *layout = &r->metadata->layout;
    const rs_shard *shard = &layout->shards.items[found->owner];
    rank_ranges *held = &((rank_ranges *)f->context)[found->owner];
    const rs_flat_range *last = held->count > 0 ? &held->items[held->count - 1].flat_range : NULL;
    if (!last || last->rank != f->shard) {
        rs_strategy strategy = layout->topology.strategy;
        rs_flat_range flat_range = {.shard = found->owner,
                                    .rank = f->shard,
                                    .length = rs_shape_elements(&found->array.shape)};
        flat_range.is_flat =
            strategy == RS_V2 ||
            (strategy == RS_STAGE3 &&
             (found->is_marked_slice || !rs_shape_equal(&found->array.shape, &shard->shape)));
        flat_range.begin = last && flat_range.is_flat ? last->begin + last->length : 0;
        RS_PUSH(*held, ((rank_range){.flat_range = flat_range}), r->scratch, r->err);
    }
    held->items[held->count - 1].slots |= 1U << found->slot;
    *out = &held->items[held->count - 1].flat_range;
    return RS_OK;
}

/* Where only the config gives a tensor's shape, values in what would be padding show it wrong. */
static rs_status check_padding(file_reader *f, const rs_flat_range *flat_range,
                               const rs_stored_array *stored) {
    static const char zeros[256];
    rs_metadata *metadata = f->r->metadata;
    const rs_shard *shard = &metadata->layout.shards.items[flat_range->shard];
    const json_object *meta = f->r->cells[rs_cell_index(&metadata->layout.topology, shard->cell)];
    uint64_t size = rs_dtype_size(stored->dtype);
    uint64_t used = rs_flat_range_elements(flat_range, shard);
    uint64_t bytes = rs_min((flat_range->length - used) * size, sizeof zeros);
    char padding[sizeof zeros];
    if (rs_json_get(meta, "param_meta"))
        return RS_OK;
    RS_TRY(rs_file_read(padding, metadata->files.items[stored->file], stored->offset + used * size,
                        bytes, f->r->err));
    if (memcmp(padding, zeros, bytes) == 0)
        return RS_OK;
    return rs_fail(
        f->r->err, RS_ECORRUPT,
        "%s holds more of '%s' than the shape %s that the model's config gives; give the "
        "right --config, or check the files' names",
        path_of(f), shard->name, rs_shape_label(&shard->shape).text);
}

static rs_status add_state(file_reader *f, const state *found) {
    rs_metadata *metadata = f->r->metadata;
    const rs_shard *shard = &metadata->layout.shards.items[found->owner];
    const rs_topology *topology = &metadata->layout.topology;
    rs_stored_array stored =
        rs_array_as_stored(&found->array, found->file, found->owner, found->slot);
    if (rs_slot_is_scalar(found->slot, &stored.shape, &shard->shape))
        return rs_source_add(f->r->source, &stored, 0, f->r->err);
    const rs_flat_range *flat_range;
    bool is_mini = rs_paddle_is_mini(found->slot, &stored.shape, &shard->shape);
    if (is_mini &&
        (shard->is_split || (topology->sharding > 1 && topology->strategy == RS_V2) ||
         found->is_marked_slice) &&
        rs_same(rs_json_string(rs_paddle_argument(metadata, "optim")), RS_ADAM_MINI))
        return rs_fail(
            f->r->err, RS_EUNSUPPORTED,
            "%s: '%s' is adamw_mini's mean over one rank's part of '%s', which no other layout has",
            path_of(f), found->array.key, shard->name);
    RS_TRY(find_flat_range(&flat_range, f, found));
    if (is_mini && !flat_range->is_flat)
        return rs_paddle_add_mini(f->r->source, &stored, f->r->err);
    RS_TRY(rs_paddle_check_state_shape(metadata, found->slot, &found->array,
                                       flat_range->is_flat ? &(rs_shape){1, {flat_range->length}}
                                                           : &shard->shape,
                                       path_of(f), f->r->err));
    if (!flat_range->is_flat)
        return rs_source_add_whole(f->r->source, &stored, f->r->err);
    if (stored.shape.ndim != 1 || stored.shape.dims[0] != flat_range->length)
        return rs_fail(f->r->err, RS_ECORRUPT,
                       "%s: '%s' has shape %s, where %s stores a flat slice; the file is from "
                       "another checkpoint",
                       path_of(f), found->array.key, rs_shape_label(&stored.shape).text,
                       rs_strategy_names[metadata->layout.topology.strategy]);
    if (f->r->meta && stored.slot == RS_MASTER)
        RS_TRY(check_padding(f, flat_range, &stored));
    return rs_source_add(f->r->source, &stored, flat_range->begin, f->r->err);
}

/* Adds the flat ranges to the layout, and refuses one that lacks a slot which the others have:
 * PaddleNLP would fail at its first step, or make a lost master up. */
static rs_status keep_flat_ranges(rs_hybrid_reader *r, rs_span shards,
                                  const rank_ranges *by_shard) {
    rs_metadata *metadata = r->metadata;
    unsigned usual = 0;
    for (size_t i = shards.begin; i < shards.end; i++)
        RS_EACH (held, by_shard[i])
            usual |= held->slots & ((1U << RS_STANDARD_SLOTS) - 1);
    for (size_t i = shards.begin; i < shards.end; i++) {
        const rs_shard *shard = &metadata->layout.shards.items[i];
        bool is_own_master =
            rs_shard_param(shard, &metadata->model)->slots[RS_WEIGHT].dtype == RS_F32;
        RS_EACH (held, by_shard[i]) {
            unsigned lost = usual & ~held->slots & ~((unsigned)is_own_master << RS_MASTER);
            if (lost)
                return rs_fail(
                    r->err, RS_ECORRUPT, "%s/%s lacks the %s of %s ('%s')", metadata->path,
                    rs_hybrid_file(r, RS_OPTIMIZER_FILE, shard->cell, held->flat_range.rank).text,
                    metadata->model.slot_names[__builtin_ctz(lost)], shard->runtime_name,
                    shard->name);
            rs_flat_range flat_range = held->flat_range;
            flat_range.shard = i;
            RS_PUSH(metadata->layout.flat_ranges, flat_range, metadata->arena, r->err);
        }
    }
    return RS_OK;
}

static rs_status read_cell(rs_hybrid_reader *r, rs_cell cell, rank_ranges *by_shard) {
    rs_layout *layout = &r->metadata->layout;
    rs_span shards = rs_layout_cell(layout, cell);
    rs_map by_static = {0};
    for (size_t i = shards.begin; i < shards.end; i++) {
        const rs_shard *shard = &layout->shards.items[i];
        if (!shard->runtime_name)
            return rs_fail(r->err, RS_EUNSUPPORTED,
                           "%s/%s gives no static name for '%s', so its optimizer state cannot be "
                           "found",
                           r->metadata->path, rs_hybrid_file(r, RS_WEIGHTS_FILE, cell, 0).text,
                           shard->name);
        if (!shard->is_alias)
            RS_TRY(rs_map_put(&by_static, shard->runtime_name, i, r->scratch, r->err));
    }
    file_reader f = {.r = r, .by_static = &by_static, .cell = cell};
    if (!r->is_strategy_known && layout->topology.sharding > 1)
        RS_TRY(find_strategy(&f));
    f.visit = add_state;
    f.context = by_shard;
    f.keeps_entries = true;
    RS_TRY(visit_cell(&f));
    /* A dense parameter has the same flat ranges on every expert rank, stored or not. */
    for (size_t i = shards.begin; i < shards.end; i++) {
        const rs_shard *dense = rs_layout_dense_original(layout, &layout->shards.items[i]);
        if (dense && by_shard[i].count == 0)
            by_shard[i] = by_shard[dense - layout->shards.items];
    }
    return rs_tolerate(r->source->options->faults, keep_flat_ranges(r, shards, by_shard), r->err);
}

/* Only the sharded variant leaves weights out, and only bf16 ones. */
static rs_status derive_weights(rs_hybrid_reader *r) {
    rs_metadata *metadata = r->metadata;
    RS_EACH (shard, metadata->layout.shards) {
        const json_object *meta = r->cells[rs_cell_index(&metadata->layout.topology, shard->cell)];
        const json_object *details = rs_json_get(rs_json_get(meta, "param_meta"), shard->name);
        int64_t code = rs_paddle_dtype_code(RS_BF16);
        rs_json_integer(&code, rs_json_at(details, 1));
        bool is_bf16 = code == rs_paddle_dtype_code(RS_BF16) || code == RS_OLD_BF16_CODE;
        if (!is_bf16 && !rs_param_has(rs_shard_param(shard, &metadata->model), RS_WEIGHT))
            return rs_fail(
                r->err, RS_ECORRUPT,
                "none of %s/%s and its sister files holds '%s', which is not bf16 and so "
                "is not rebuilt from a master",
                metadata->path, rs_hybrid_file(r, RS_WEIGHTS_FILE, shard->cell, 0).text,
                shard->name);
    }
    rs_metadata_derive_weights(metadata, RS_BF16);
    return RS_OK;
}

rs_status rs_hybrid_read_optimizer(rs_hybrid_reader *r) {
    const rs_layout *layout = &r->metadata->layout;
    rs_run_state *run = &r->metadata->run;
    const char *optimizer = rs_json_string(rs_paddle_argument(r->metadata, "optim"));
    rank_ranges *by_shard;
    if (rs_same(optimizer, "muon") && !r->source->manifest && !r->takes_only_masters)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has the state of PaddleFormers' optim muon, which reshard does not read "
                       "from sharding_io files",
                       r->metadata->path);
    RS_NEW(by_shard, layout->shards.count, r->scratch, r->err);
    for (int index = 0; index < rs_cell_count(&layout->topology); index++)
        RS_TRY(read_cell(r, rs_cell_at(&layout->topology, index), by_shard));
    RS_TRY(rs_stop_at_faults(r->source->options->faults, r->err));
    if (run->step == RS_UNKNOWN) /* the scheduler counts the optimizer's steps */
        rs_json_integer(&run->step, rs_json_get(run->scheduler, "last_epoch"));
    int64_t scheduled;
    if (rs_json_integer(&scheduled, rs_json_get(run->scheduler, "last_epoch")) &&
        scheduled != run->step)
        RS_TRY(rs_note(&r->source->notes, r->err,
                       "the Trainer is at step %" PRId64 " and its scheduler at %" PRId64
                       ", as after skipped steps",
                       run->step, scheduled));
    return r->meta ? derive_weights(r) : RS_OK;
}
