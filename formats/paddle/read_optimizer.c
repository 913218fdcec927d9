/* The .pdopt files of a hybrid checkpoint. */
#include "hybrid.h"

#include "container/items.h"

#define LONGEST_KEY 1024

/* One array of a .pdopt file. */
typedef struct state {
    rs_array array;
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
    bool keeps_entries; /* in the last of the passes over a file */
};

static const char *path_of(const file_reader *f) {
    return f->r->catalog->files.items[f->file]->path;
}

static rs_status fail_key(const file_reader *f, const char *key) {
    const rs_catalog *catalog = f->r->catalog;
    const char *options = rs_json_string(rs_paddle_argument(catalog, "sharding_parallel_config"));
    if (rs_starts_with(key, "generated_tensor_") || (options && strstr(options, "tensor_fusion")) ||
        rs_json_is_true(rs_paddle_argument(catalog, "stage1_tensor_fusion")))
        return rs_fail(f->r->err, RS_EUNSUPPORTED,
                       "%s keeps its state by fused buffers, such as '%s' (Paddle's "
                       "enable_stage1_tensor_fusion)",
                       path_of(f), key);
    return rs_fail(
        f->r->err, RS_ECORRUPT,
        "%s holds '%s', which belongs to no parameter of its rank; the file is misnamed, "
        "or is from another checkpoint",
        path_of(f), key);
}

/* Takes "<static name>[_fp32_master_0]_<accumulator>_0" apart. Static names contain underscores
 * too, so the longest one wins. */
static rs_status parse_accumulator(state *out, const file_reader *f, const char *key) {
    char text[LONGEST_KEY];
    size_t length = strlen(key);
    if (length >= sizeof text || !rs_ends_with(key, "_0"))
        return fail_key(f, out->array.key);
    length -= strlen("_0");
    memcpy(text, key, length + 1);
    text[length] = '\0';
    for (char *cut = text + length; cut-- > text;) {
        if (*cut != '_')
            continue;
        *cut = '\0';
        out->owner = rs_map_get(f->by_static, text);
        *cut = '_';
        if (out->owner == RS_NONE)
            continue;
        out->names_master = rs_starts_with(cut, RS_MASTER_SUFFIX "_");
        const char *word = cut + (out->names_master ? strlen(RS_MASTER_SUFFIX) : 0) + 1;
        rs_catalog *catalog = f->r->catalog;
        RS_TRY(rs_model_slot(&out->slot, &catalog->model, rs_slot_of_accumulator(word),
                             catalog->arena, f->r->err));
        return out->slot > RS_MASTER ? RS_OK : fail_key(f, out->array.key);
    }
    return fail_key(f, out->array.key);
}

static rs_status visit_entry(file_reader *f, const char *key, const rs_py *value, bool is_master) {
    state found = {.slot = RS_MASTER, .is_marked_slice = rs_starts_with(key, RS_SLICE_PREFIX)};
    if (rs_py_array(&found.array, rs_py_tensor(value), f->r->err) != RS_OK)
        return rs_wrap(f->r->err, "%s: '%s'", path_of(f), key);
    found.array.key = key;
    const char *bare = key + (found.is_marked_slice ? strlen(RS_SLICE_PREFIX) : 0);
    found.owner = rs_map_get(f->by_static, bare);
    if (!is_master)
        RS_TRY(parse_accumulator(&found, f, bare));
    return found.owner == RS_NONE ? fail_key(f, key) : f->visit(f, &found);
}

static rs_status visit_masters(file_reader *f, const rs_py *masters) {
    f->r->kept->has_empty_masters |= rs_py_length(masters) == 0;
    for (size_t i = 0; i < rs_py_length(masters); i++) {
        const char *key = rs_py_string(rs_py_key_at(masters, i));
        if (!key)
            return rs_fail(f->r->err, RS_ECORRUPT, "%s has a master without a name", path_of(f));
        RS_TRY(visit_entry(f, key, rs_py_at(masters, i), true));
    }
    return RS_OK;
}

/* Paddle numbers its accumulators, so a tensor with such a key is one. */
static bool is_accumulator(const char *key, const rs_py *value) {
    return key && rs_ends_with(key, "_0") && rs_py_tensor(value) &&
           (strchr(key, '.') || strstr(key, "_moment") || strstr(key, "_pow_acc"));
}

static rs_status keep_entry(file_reader *f, const rs_py *top, size_t index) {
    rs_hybrid_reader *r = f->r;
    bool is_scheduler = rs_same(rs_py_string(rs_py_key_at(top, index)), RS_SCHEDULER_KEY);
    if (!f->keeps_entries || (is_scheduler && r->kept->scheduler.example))
        return RS_OK;
    return rs_entries_add(is_scheduler ? &r->kept->scheduler
                                       : rs_entries_of(r, RS_OPTIMIZER_FILE, f->cell, f->shard),
                          top, index, r->catalog->files.items[f->file], r->catalog->arena, r->err);
}

static rs_status visit_dict(file_reader *f, const rs_py *top) {
    if (top->kind != RS_PY_DICT)
        return rs_fail(f->r->err, RS_ECORRUPT, "%s is not a dict of optimizer state", path_of(f));
    for (size_t i = 0; i < rs_py_length(top); i++) {
        const char *key = rs_py_string(rs_py_key_at(top, i));
        const rs_py *value = rs_py_at(top, i);
        if (rs_same(key, RS_MASTERS_KEY) && value->kind == RS_PY_DICT)
            RS_TRY(visit_masters(f, value));
        else if (f->r->takes_only_masters || rs_same(key, RS_NAME_TABLE))
            continue;
        else if (is_accumulator(key, value))
            RS_TRY(visit_entry(f, key, value, false));
        else
            RS_TRY(keep_entry(f, top, i));
    }
    return RS_OK;
}

/* Each file repeats the scheduler, which shows a file from another step. */
static rs_status check_step(const file_reader *f, const rs_py *scheduler) {
    rs_catalog *catalog = f->r->catalog;
    int64_t ours;
    int64_t expected;
    bool is_whole;
    if (scheduler && !catalog->run.scheduler)
        RS_TRY(rs_paddle_take_plain(&catalog->run.scheduler, &is_whole, scheduler, catalog->arena,
                                    f->r->err));
    if (rs_py_integer(&ours, rs_py_get(scheduler, "last_epoch")) &&
        rs_json_integer(&expected, rs_json_get(catalog->run.scheduler, "last_epoch")) &&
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
    RS_TRY(rs_source_use(&f->file, r->source, name.text, r->err));
    RS_TRY(rs_pickle_load(&top, r->catalog->files.items[f->file],
                          r->takes_only_masters ? NULL : no_classes, arena, r->err));
    RS_TRY(check_step(f, rs_py_get(top, RS_SCHEDULER_KEY)));
    return visit_dict(f, top);
}

static rs_status visit_cell(file_reader *f) {
    int shards = f->r->catalog->layout.topology.sharding;
    for (f->shard = 0; f->shard < shards; f->shard++)
        RS_TRY_IN_SCRATCH(pickle,
                          rs_tolerate(f->r->catalog->faults, visit_file(f, &pickle), f->r->err));
    return RS_OK;
}

/* ---- Shapes, for a sharded 2.x checkpoint, whose meta has none. ---- */

static rs_status take_shape(file_reader *f, const state *found) {
    rs_sighting *seen = &((rs_sightings *)f->context)->items[found->owner];
    if (!seen->has_shape && found->slot == RS_MASTER) {
        seen->shape = found->array.shape;
        seen->has_shape = true;
        seen->path = path_of(f);
    }
    return RS_OK;
}

rs_status rs_hybrid_find_shapes(rs_hybrid_reader *r, rs_cell cell, const rs_map *by_static,
                                rs_sightings *sightings) {
    file_reader f = {r, by_static, cell, .visit = take_shape, .context = sightings};
    return visit_cell(&f);
}

/* ---- Further expert ranks store optimizer state for their experts only. ---- */

static rs_status mark_own(file_reader *f, const state *found) {
    ((rs_sightings *)f->context)->items[found->owner].is_replica = false;
    return RS_OK;
}

rs_status rs_hybrid_find_replicas(rs_hybrid_reader *r, rs_cell cell, const rs_map *by_static,
                                  rs_sightings *sightings, size_t first) {
    for (size_t i = first; i < sightings->count; i++)
        sightings->items[i].is_replica = true;
    file_reader f = {r, by_static, cell, .visit = mark_own, .context = sightings};
    return visit_cell(&f);
}

rs_status rs_hybrid_mentions(bool *out, rs_hybrid_reader *r, const char *word) {
    static const char *const no_classes[] = {NULL};
    rs_label name = rs_hybrid_file(r, RS_OPTIMIZER_FILE, (rs_cell){0}, 0);
    size_t file;
    rs_py *top;
    RS_TRY(rs_source_use(&file, r->source, name.text, r->err));
    RS_TRY(rs_pickle_load(&top, r->catalog->files.items[file], no_classes, r->scratch, r->err));
    *out = false;
    for (size_t i = 0; rs_py_string(rs_py_key_at(top, i)); i++)
        *out |= strstr(rs_py_string(rs_py_key_at(top, i)), word) != NULL;
    return RS_OK;
}

/* ---- The strategy of a plain checkpoint, which only its keys and shapes show. ---- */

/* A vote of each rank's file, so that one foreign file cannot decide. */
typedef struct evidence {
    int *votes;   /* (sharding) the strategy plus 1, or 0 for a file that holds nothing */
    int *holders; /* (views) how many ranks hold a first moment in the view's shape */
    bool has_state;
    bool has_masters;
    bool names_masters;
} evidence;

static rs_status weigh(file_reader *f, const state *found) {
    evidence *e = f->context;
    const rs_view *view = &f->r->catalog->layout.views.items[found->owner];
    int *vote = &e->votes[f->shard];
    bool is_whole = rs_shape_equal(&found->array.shape, &view->shape);
    bool is_narrow = rs_view_param(view, &f->r->catalog->model)->slots[RS_WEIGHT].dtype != RS_F32;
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
    rs_topology *topology = &r->catalog->layout.topology;
    evidence e = {0};
    RS_NEW(e.votes, topology->sharding, r->scratch, r->err);
    RS_NEW(e.holders, r->catalog->layout.views.count, r->scratch, r->err);
    f->visit = weigh;
    f->context = &e;
    RS_TRY(visit_cell(f));
    int tally[RS_STRATEGY_COUNT] = {0};
    r->is_strategy_known = true;
    if (!e.has_state) { /* a save before the first step */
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
    for (size_t view = 0; view < r->catalog->layout.views.count; view++)
        replicated += e.holders[view] == topology->sharding;
    if (replicated > 0 && topology->strategy != RS_V2 && !e.names_masters)
        topology->strategy = RS_STAGE3;
    return RS_OK;
}

/* ---- State and shares. ---- */

/* A share, and which slots of it its file holds. */
typedef struct holding {
    rs_share share;
    unsigned slots;
} holding;

typedef RS_ARRAY(holding) holdings;

static rs_status extend_shares(const rs_share **out, file_reader *f, const state *found) {
    rs_hybrid_reader *r = f->r;
    const rs_layout *layout = &r->catalog->layout;
    const rs_view *view = &layout->views.items[found->owner];
    holdings *held = &((holdings *)f->context)[found->owner];
    const rs_share *last = held->count > 0 ? &held->items[held->count - 1].share : NULL;
    if (!last || last->rank != f->shard) {
        rs_strategy strategy = layout->topology.strategy;
        rs_share share = {found->owner, f->shard, .length = rs_shape_elements(&found->array.shape)};
        share.is_flat =
            strategy == RS_V2 ||
            (strategy == RS_STAGE3 &&
             (found->is_marked_slice || !rs_shape_equal(&found->array.shape, &view->shape)));
        share.begin = last && share.is_flat ? last->begin + last->length : 0;
        RS_PUSH(*held, ((holding){share, 0}), r->scratch, r->err);
    }
    held->items[held->count - 1].slots |= 1U << found->slot;
    *out = &held->items[held->count - 1].share;
    return RS_OK;
}

/* Where only the config gives a tensor's shape, values in what would be padding show it wrong. */
static rs_status check_padding(file_reader *f, const rs_share *share, const rs_stored *stored) {
    static const char zeros[256];
    rs_catalog *catalog = f->r->catalog;
    const rs_view *view = &catalog->layout.views.items[share->view];
    const json_object *meta = f->r->cells[rs_cell_index(&catalog->layout.topology, view->cell)];
    uint64_t size = rs_dtype_size(stored->dtype);
    uint64_t used = rs_share_elements(share, view);
    uint64_t bytes = rs_min((share->length - used) * size, sizeof zeros);
    char padding[sizeof zeros];
    if (rs_json_get(meta, "param_meta"))
        return RS_OK;
    RS_TRY(rs_file_read(padding, catalog->files.items[f->file], stored->offset + used * size, bytes,
                        f->r->err));
    if (memcmp(padding, zeros, bytes) == 0)
        return RS_OK;
    return rs_fail(
        f->r->err, RS_ECORRUPT,
        "%s holds more of '%s' than the shape %s that the model's config gives; give the "
        "right --config, or check the files' names",
        path_of(f), view->name, rs_shape_label(&view->shape).text);
}

static rs_status add_state(file_reader *f, const state *found) {
    rs_catalog *catalog = f->r->catalog;
    const rs_view *view = &catalog->layout.views.items[found->owner];
    rs_stored stored = rs_stored_array(&found->array, f->file, found->owner, found->slot);
    if (rs_slot_is_scalar(found->slot, &stored.shape, &view->shape))
        return rs_catalog_add(catalog, &stored, 0, f->r->err);
    const rs_share *share;
    RS_TRY(extend_shares(&share, f, found));
    RS_TRY(rs_paddle_check_state_shape(
        catalog, found->slot, &found->array,
        share->is_flat ? &(rs_shape){1, {share->length}} : &view->shape, path_of(f), f->r->err));
    if (!share->is_flat)
        return rs_catalog_add_whole(catalog, &stored, f->r->err);
    if (stored.shape.ndim != 1 || stored.shape.dims[0] != share->length)
        return rs_fail(f->r->err, RS_ECORRUPT,
                       "%s: '%s' has shape %s, where %s stores a flat slice; the file is from "
                       "another checkpoint",
                       path_of(f), found->array.key, rs_shape_label(&stored.shape).text,
                       rs_strategy_names[catalog->layout.topology.strategy]);
    if (f->r->meta && stored.slot == RS_MASTER)
        RS_TRY(check_padding(f, share, &stored));
    return rs_catalog_add(catalog, &stored, share->begin, f->r->err);
}

/* PaddleNLP would fail at its first step, or make a lost master up. */
static rs_status keep_shares(rs_hybrid_reader *r, rs_span views, const holdings *by_view) {
    rs_catalog *catalog = r->catalog;
    unsigned usual = 0;
    for (size_t i = views.begin; i < views.end; i++)
        RS_EACH (held, by_view[i])
            usual |= held->slots & ((1U << RS_STANDARD_SLOTS) - 1);
    for (size_t i = views.begin; i < views.end; i++) {
        const rs_view *view = &catalog->layout.views.items[i];
        bool is_own_master = rs_view_param(view, &catalog->model)->slots[RS_WEIGHT].dtype == RS_F32;
        RS_EACH (held, by_view[i]) {
            unsigned lost = usual & ~held->slots & ~((unsigned)is_own_master << RS_MASTER);
            if (lost)
                return rs_fail(
                    r->err, RS_ECORRUPT, "%s/%s lacks the %s of %s ('%s')", catalog->path,
                    rs_hybrid_file(r, RS_OPTIMIZER_FILE, view->cell, held->share.rank).text,
                    catalog->model.slot_names[__builtin_ctz(lost)], view->static_name, view->name);
            rs_share share = held->share;
            share.view = i;
            RS_PUSH(catalog->layout.shares, share, catalog->arena, r->err);
        }
    }
    return RS_OK;
}

static rs_status read_cell(rs_hybrid_reader *r, rs_cell cell, holdings *by_view) {
    rs_layout *layout = &r->catalog->layout;
    rs_span views = rs_layout_cell(layout, cell);
    rs_map by_static = {0};
    for (size_t i = views.begin; i < views.end; i++) {
        const rs_view *view = &layout->views.items[i];
        if (!view->static_name)
            return rs_fail(r->err, RS_EUNSUPPORTED,
                           "%s/%s gives no static name for '%s', so its optimizer state cannot be "
                           "found",
                           r->catalog->path, rs_hybrid_file(r, RS_WEIGHTS_FILE, cell, 0).text,
                           view->name);
        if (!view->is_alias)
            RS_TRY(rs_map_put(&by_static, view->static_name, i, r->scratch, r->err));
    }
    file_reader f = {.r = r, .by_static = &by_static, .cell = cell};
    if (!r->is_strategy_known && layout->topology.sharding > 1)
        RS_TRY(find_strategy(&f));
    f.visit = add_state;
    f.context = by_view;
    f.keeps_entries = true;
    RS_TRY(visit_cell(&f));
    /* A dense parameter has the same shares on every expert rank, stored or not. */
    for (size_t i = views.begin; i < views.end; i++) {
        const rs_view *dense = rs_layout_dense_original(layout, &layout->views.items[i]);
        if (dense && by_view[i].count == 0)
            by_view[i] = by_view[dense - layout->views.items];
    }
    return rs_tolerate(r->catalog->faults, keep_shares(r, views, by_view), r->err);
}

/* Only the sharded variant leaves weights out, and only bf16 ones. */
static rs_status derive_weights(rs_hybrid_reader *r) {
    rs_catalog *catalog = r->catalog;
    RS_EACH (view, catalog->layout.views) {
        const json_object *meta = r->cells[rs_cell_index(&catalog->layout.topology, view->cell)];
        const json_object *details = rs_json_get(rs_json_get(meta, "param_meta"), view->name);
        int64_t code = rs_paddle_dtype_code(RS_BF16);
        rs_json_integer(&code, rs_json_at(details, 1));
        bool is_bf16 = code == rs_paddle_dtype_code(RS_BF16) || code == RS_OLD_BF16_CODE;
        if (!is_bf16 && !rs_param_has(rs_view_param(view, &catalog->model), RS_WEIGHT))
            return rs_fail(
                r->err, RS_ECORRUPT,
                "none of %s/%s and its sister files holds '%s', which is not bf16 and so "
                "is not rebuilt from a master",
                catalog->path, rs_hybrid_file(r, RS_WEIGHTS_FILE, view->cell, 0).text, view->name);
    }
    rs_catalog_derive_weights(catalog, RS_BF16);
    return RS_OK;
}

rs_status rs_hybrid_read_optimizer(rs_hybrid_reader *r) {
    const rs_layout *layout = &r->catalog->layout;
    rs_run_state *run = &r->catalog->run;
    const char *optimizer = rs_json_string(rs_paddle_argument(r->catalog, "optim"));
    holdings *by_view;
    if (rs_same(optimizer, "muon") && !r->source->manifest && !r->takes_only_masters)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has the state of PaddleFormers' optim muon, which reshard does not read "
                       "from sharding_io files",
                       r->catalog->path);
    RS_NEW(by_view, layout->views.count, r->scratch, r->err);
    for (int index = 0; index < rs_cell_count(&layout->topology); index++)
        RS_TRY(read_cell(r, rs_cell_at(&layout->topology, index), by_view));
    RS_TRY(rs_stop_at_faults(r->catalog->faults, r->err));
    if (run->step == RS_UNKNOWN) /* the scheduler counts the optimizer's steps */
        rs_json_integer(&run->step, rs_json_get(run->scheduler, "last_epoch"));
    int64_t scheduled;
    if (rs_json_integer(&scheduled, rs_json_get(run->scheduler, "last_epoch")) &&
        scheduled != run->step)
        RS_TRY(rs_note(r->catalog, r->err,
                       "the Trainer is at step %" PRId64 " and its scheduler at %" PRId64
                       ", as after skipped steps",
                       run->step, scheduled));
    return r->meta ? derive_weights(r) : RS_OK;
}
