/* Planning the files of a hybrid checkpoint. */
#include "hybrid.h"

#include "container/items.h"
#include "family/adapters.h"

/* PaddleNLP's tensor_parallel_degree for weights that it must split as it loads them. */
#define JOINED_DEGREE (-1)

typedef struct hybrid_writer {
    rs_plan *target;
    const rs_layout *layout;
    const rs_model *model;
    const rs_saved_hybrid *kept; /* NULL if the source is of another format */
    bool is_sharded;             /* the variant with model_meta.json */
    bool is_lora;                /* adapters without their base model */
    bool is_joined;              /* those of all tensor-parallel ranks go into one file */
    rs_script_save *script;      /* NULL for a Trainer's files */
    size_t first_file;           /* which a script's nested optimizer goes into too */
    rs_error *err;
} hybrid_writer;

static const char *nesting_key(const hybrid_writer *w, rs_rank_file kind) {
    return w->script && w->script->keys[RS_WEIGHTS_FILE]
               ? w->script->keys[kind == RS_OPTIMIZER_FILE]
               : NULL;
}

/* Opens a state dict, in a file of its own or in the one that nests it. */
static rs_status begin_file(size_t *file, rs_text **pickle, hybrid_writer *w, rs_rank_file kind,
                            rs_cell cell, int sharding_rank) {
    rs_rank rank = rs_rank_in(&w->layout->topology, cell, sharding_rank);
    if (kind == RS_ADAPTERS_FILE && w->is_joined)
        rank.at[RS_AXIS_TP] = -1;
    rs_label name = rs_rank_file_name(kind, rank);
    bool is_optimizer = kind == RS_OPTIMIZER_FILE;
    bool is_new = !is_optimizer || !nesting_key(w, kind);
    *file = w->first_file;
    if (is_new)
        RS_TRY(rs_plan_add_file(file, w->target,
                                w->script ? w->script->files[is_optimizer] : name.text, w->err));
    w->first_file = is_optimizer ? w->first_file : *file;
    *pickle = &w->target->file_plans.items[*file]->literal;
    if (is_new) {
        rs_pickle_begin(*pickle);
        rs_pickle_begin_dict(*pickle);
    }
    if (nesting_key(w, kind)) {
        rs_pickle_string(*pickle, nesting_key(w, kind));
        rs_pickle_begin_dict(*pickle);
    }
    return RS_OK;
}

static void end_file(rs_text *pickle, const hybrid_writer *w, rs_rank_file kind) {
    if (nesting_key(w, kind)) {
        rs_pickle_end_dict(pickle);
        if (kind != RS_OPTIMIZER_FILE && nesting_key(w, RS_OPTIMIZER_FILE) &&
            rs_paddle_resumes(w->target))
            return;
        rs_text_append(pickle, w->script->outer.pairs.bytes, w->script->outer.pairs.size);
    }
    rs_pickle_end_dict(pickle);
    rs_pickle_end(pickle);
}

static void put_table(rs_text *pickle, const rs_text *table) {
    rs_pickle_string(pickle, RS_NAME_TABLE);
    rs_pickle_begin_dict(pickle);
    rs_text_append(pickle, table->bytes, table->size);
    rs_pickle_end_dict(pickle);
}

/* ---- Weights. ---- */

static bool is_rebuilt_from_master(const hybrid_writer *w, const rs_shard *shard) {
    const rs_param *param = rs_shard_param(shard, w->model);
    return w->is_sharded && param->slots[RS_WEIGHT].dtype == RS_BF16 &&
           rs_param_has(param, RS_MASTER) && rs_shape_elements(&shard->shape) > 0;
}

/* Finds the sharding rank whose file holds each of a cell's weights: in v1 its owner, and in v2
 * each rank in turn. What the optimizer is not given goes to rank 0. */
static void place_weights(int *rank_of, const hybrid_writer *w, rs_span shards) {
    const rs_layout *layout = w->layout;
    int turn = 0;
    for (size_t i = shards.begin; i < shards.end; i++) {
        const rs_shard *shard = &layout->shards.items[i];
        rs_span flat_ranges = rs_layout_flat_ranges(layout, i);
        int *sharding_rank = &rank_of[i - shards.begin];
        if (shard->is_alias)
            *sharding_rank =
                rank_of[rs_layout_original(layout, shard) - layout->shards.items - shards.begin];
        else if (w->is_sharded && flat_ranges.begin < flat_ranges.end)
            *sharding_rank = layout->topology.strategy == RS_V1
                                 ? layout->flat_ranges.items[flat_ranges.begin].rank
                                 : turn++ % layout->topology.sharding;
    }
}

static rs_status plan_weights(hybrid_writer *w, rs_cell cell, int sharding_rank, const int *rank_of,
                              rs_arena *scratch) {
    rs_span shards = rs_layout_cell(w->layout, cell);
    rs_text table = {.arena = scratch};
    bool is_nested = nesting_key(w, RS_WEIGHTS_FILE) != NULL;
    rs_text *pickle;
    size_t file;
    RS_TRY(begin_file(&file, &pickle, w, w->is_lora ? RS_ADAPTERS_FILE : RS_WEIGHTS_FILE, cell,
                      w->is_sharded ? sharding_rank : -1));
    for (size_t i = shards.begin; i < shards.end; i++) {
        const rs_shard *shard = &w->layout->shards.items[i];
        if (rank_of[i - shards.begin] != sharding_rank || is_rebuilt_from_master(w, shard))
            continue;
        rs_write_item item = {.key = shard->name, .shard = i, .slot = RS_WEIGHT};
        rs_pickle_string(pickle, shard->name);
        if (is_nested && shard->runtime_name) { /* a nested tensor is a (name, array) pair */
            rs_pickle_begin_tuple(pickle);
            rs_pickle_string(pickle, shard->runtime_name);
        }
        RS_TRY(w->is_joined ? rs_lora_plan_joined(w->target, file, i, w->err)
                            : rs_plan_pickled(w->target, file, &item, w->err));
        if (is_nested && shard->runtime_name)
            rs_pickle_end_tuple(pickle);
        if (shard->runtime_name) {
            rs_pickle_string(&table, shard->name);
            rs_pickle_string(&table, shard->runtime_name);
        }
    }
    const rs_entries *entries = rs_entries_for(w->target, RS_WEIGHTS_FILE, cell, sharding_rank);
    rs_text_append(pickle, entries->pairs.bytes, entries->pairs.size);
    if (!is_nested)
        put_table(pickle, &table);
    end_file(pickle, w, RS_WEIGHTS_FILE);
    return rs_text_check(&table, w->err);
}

/* ---- The optimizer. ---- */

typedef struct optimizer_file {
    RS_ARRAY(const rs_flat_range *) flat_ranges;
    bool has_masters;
    bool has_pairs; /* every tensor is a (name, array) pair, and there is no name table */
    size_t file;
    rs_text *pickle;
    rs_text table;
} optimizer_file;

/* Plans one slot of a flat range. Accumulators are named after the master if
 * there is one, or else after the weight. */
static rs_status plan_state(hybrid_writer *w, optimizer_file *f, const rs_flat_range *flat_range,
                            int slot, rs_arena *scratch) {
    const rs_topology *topology = &w->layout->topology;
    rs_write_item item = {
        .shard = flat_range->shard, .slot = slot, .flat_range = flat_range, .is_padded = true};
    const rs_shard *shard = &w->layout->shards.items[item.shard];
    const rs_param *param = rs_shard_param(shard, w->model);
    const char *owner = shard->runtime_name;
    bool has_master = rs_param_has(param, RS_MASTER);
    bool is_stage1 = topology->sharding == 1 || topology->strategy <= RS_V2;
    const char *prefix = !is_stage1 && flat_range->is_flat ? RS_SLICE_PREFIX : "";
    const char *name;
    if (!rs_param_has(param, slot))
        return RS_OK;
    RS_TRY(rs_arena_printf(&name, scratch, w->err, "%s%s%s", has_master ? "" : prefix, owner,
                           is_stage1 && has_master ? RS_MASTER_SUFFIX : ""));
    if (slot == RS_MASTER) {
        RS_TRY(rs_arena_printf(&item.key, scratch, w->err, "%s%s", prefix, owner));
    } else {
        RS_TRY(rs_arena_printf(&item.key, scratch, w->err, "%s_%s_0", name,
                               rs_accumulator_of_slot(w->model->slot_names[slot])));
        name = item.key;
    }
    rs_pickle_string(f->pickle, item.key);
    if (f->has_pairs)
        rs_pickle_begin_tuple(f->pickle);
    else
        rs_pickle_string(&f->table, item.key);
    rs_pickle_string(f->has_pairs ? f->pickle : &f->table, name);
    RS_TRY(rs_plan_pickled(w->target, f->file, &item, w->err));
    if (f->has_pairs)
        rs_pickle_end_tuple(f->pickle);
    return RS_OK;
}

static rs_status plan_slot(hybrid_writer *w, optimizer_file *f, int slot, rs_arena *scratch) {
    RS_EACH (flat_range, f->flat_ranges)
        RS_TRY(plan_state(w, f, *flat_range, slot, scratch));
    return RS_OK;
}

/* The first expert rank's files repeat the scheduler, if the job's optimizer has one. */
static rs_status put_scheduler(hybrid_writer *w, rs_text *pickle) {
    const json_object *scheduler = w->target->metadata.run.scheduler;
    if (w->kept && scheduler == w->target->source->run.scheduler) {
        rs_text_append(pickle, w->kept->scheduler.pairs.bytes, w->kept->scheduler.pairs.size);
        return RS_OK;
    }
    if (!scheduler)
        return RS_OK;
    rs_pickle_string(pickle, RS_SCHEDULER_KEY);
    return rs_pickle_json(pickle, scheduler, w->err);
}

/* A job that keeps the state of adaptive clipping in its scheduler has each rank's own there. */
static rs_status put_scheduler_with_clip(hybrid_writer *w, const optimizer_file *f, rs_cell cell,
                                         int sharding_rank, rs_arena *scratch) {
    rs_pickle_string(f->pickle, RS_SCHEDULER_KEY);
    rs_pickle_begin_dict(f->pickle);
    RS_JSON_EACH (member, w->target->metadata.run.scheduler) {
        rs_pickle_string(f->pickle, member.key);
        RS_TRY(rs_same(member.key, RS_CLIP_IN_SCHEDULER)
                   ? rs_clip_put_rank(w->target, w->target->file_plans.items[f->file], cell,
                                      sharding_rank, scratch, w->err)
                   : rs_pickle_json(f->pickle, member.value, w->err));
    }
    rs_pickle_end_dict(f->pickle);
    return RS_OK;
}

static rs_status plan_optimizer(hybrid_writer *w, optimizer_file *f, rs_cell cell,
                                int sharding_rank, rs_arena *scratch) {
    const rs_entries *entries = rs_entries_for(w->target, RS_OPTIMIZER_FILE, cell, sharding_rank);
    f->table.arena = scratch;
    f->has_pairs = f->has_masters || nesting_key(w, RS_OPTIMIZER_FILE);
    RS_TRY(begin_file(&f->file, &f->pickle, w, RS_OPTIMIZER_FILE, cell, sharding_rank));
    for (int slot = RS_MOMENT1; slot < w->model->slot_count; slot++)
        RS_TRY(plan_slot(w, f, slot, scratch));
    /* The sharded loader insists on the key in further expert ranks. */
    if (f->has_masters || cell.ep > 0 || (w->kept && w->kept->has_empty_masters)) {
        rs_pickle_string(f->pickle, RS_MASTERS_KEY);
        rs_pickle_begin_dict(f->pickle);
        RS_TRY(plan_slot(w, f, RS_MASTER, scratch));
        rs_pickle_end_dict(f->pickle);
    }
    if (!f->has_pairs) {
        rs_text_append(&f->table, entries->table.bytes, entries->table.size);
        put_table(f->pickle, &f->table);
    }
    if (rs_json_get(w->target->metadata.run.scheduler, RS_CLIP_IN_SCHEDULER))
        RS_TRY(put_scheduler_with_clip(w, f, cell, sharding_rank, scratch));
    else if (cell.ep == 0)
        RS_TRY(put_scheduler(w, f->pickle));
    rs_text_append(f->pickle, entries->pairs.bytes, entries->pairs.size);
    end_file(f->pickle, w, RS_OPTIMIZER_FILE);
    return rs_text_check(&f->table, w->err);
}

static rs_status plan_cell(hybrid_writer *w, rs_cell cell, rs_arena *scratch) {
    const rs_layout *layout = w->layout;
    rs_span shards = rs_layout_cell(layout, cell);
    int *rank_of;
    optimizer_file *files;
    RS_NEW(rank_of, shards.end - shards.begin, scratch, w->err);
    RS_NEW(files, layout->topology.sharding, scratch, w->err);
    place_weights(rank_of, w, shards);
    for (int sharding_rank = 0; sharding_rank < (w->is_sharded ? layout->topology.sharding : 1);
         sharding_rank++)
        if (!w->is_joined || cell.tp == 0)
            RS_TRY(plan_weights(w, cell, sharding_rank, rank_of, scratch));
    if (!rs_paddle_resumes(w->target))
        return RS_OK;
    size_t end = rs_layout_flat_ranges(layout, shards.end).begin;
    for (size_t i = rs_layout_flat_ranges(layout, shards.begin).begin; i < end; i++) {
        const rs_flat_range *flat_range = &layout->flat_ranges.items[i];
        const rs_param *param = rs_shard_param(&layout->shards.items[flat_range->shard], w->model);
        if (rs_layout_dense_original(layout, &layout->shards.items[flat_range->shard]))
            continue; /* the first expert rank broadcasts it */
        RS_PUSH(files[flat_range->rank].flat_ranges, flat_range, scratch, w->err);
        files[flat_range->rank].has_masters |= rs_param_has(param, RS_MASTER);
    }
    for (int sharding_rank = 0; sharding_rank < layout->topology.sharding; sharding_rank++)
        RS_TRY_IN_SCRATCH(names,
                          plan_optimizer(w, &files[sharding_rank], cell, sharding_rank, &names));
    return RS_OK;
}

/* ---- config.json. ---- */

/* PaddleNLP leaves out settings that have their default value, but 2.x does not. */
static bool is_worth_writing(const hybrid_writer *w, const char *key, bool is_default) {
    return !is_default || rs_json_get(w->model->config, key);
}

static rs_status plan_config(hybrid_writer *w) {
    const rs_topology *topology = &w->layout->topology;
    const rs_variant *variant = &w->layout->variant;
    json_object *changes;
    rs_json_writer json = {.arena = w->target->metadata.arena};
    rs_json_begin_object(&json, NULL);
    if (w->is_joined || (w->is_lora && topology->sharding > 1 && topology->pp == 1))
        rs_json_put_integer(&json, "tensor_parallel_degree", JOINED_DEGREE);
    else if (is_worth_writing(w, "tensor_parallel_degree", topology->tp == 1))
        rs_json_put_integer(&json, "tensor_parallel_degree", topology->tp);
    if (rs_is_paddle2(w->layout) != rs_is_paddle2(&w->target->source->layout))
        rs_json_put_string(&json, "paddlenlp_version",
                           rs_is_paddle2(w->layout) ? "2.8.1" : "3.0.0");
    if (is_worth_writing(w, "pipeline_parallel_degree", true))
        rs_json_put_integer(&json, "pipeline_parallel_degree", topology->pp);
    if (is_worth_writing(w, "virtual_pp_degree", true))
        rs_json_put_integer(&json, "virtual_pp_degree", topology->vpp);
    if (is_worth_writing(w, "sequence_parallel", true))
        rs_json_put_bool(&json, "sequence_parallel", rs_is_sequence_parallel(w->layout));
    if (w->model->family && is_worth_writing(w, "fuse_attention_qkv", !variant->fuse_qkv))
        rs_json_put_bool(&json, "fuse_attention_qkv", variant->fuse_qkv);
    if (w->model->family && is_worth_writing(w, "fuse_attention_ffn", !variant->fuse_ffn))
        rs_json_put_bool(&json, "fuse_attention_ffn", variant->fuse_ffn);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&changes, &json, w->err));
    return rs_plan_config(w->target, changes, w->err);
}

/* ---- The whole. ---- */

static bool has_same_flat_ranges(const rs_metadata *ours, const rs_metadata *reference) {
    const rs_layout *layout = &ours->layout;
    if (layout->topology.sharding == 1 || reference->layout.flat_ranges.count == 0 ||
        layout->shards.count != reference->layout.shards.count ||
        !rs_same_cells(&layout->topology, &reference->layout.topology) ||
        !rs_same_sharding(&layout->topology, &reference->layout.topology))
        return false;
    for (size_t i = 0; i < layout->shards.count; i++) {
        const rs_shard *shard = &layout->shards.items[i];
        const rs_shard *theirs = &reference->layout.shards.items[i];
        const rs_param *param = rs_shard_param(shard, &ours->model);
        const rs_param *their_param = rs_shard_param(theirs, &reference->model);
        if (!rs_same(shard->name, theirs->name) || !rs_shape_equal(&shard->shape, &theirs->shape) ||
            rs_param_is_trained(param) != rs_param_is_trained(their_param) ||
            param->slots[RS_WEIGHT].dtype != their_param->slots[RS_WEIGHT].dtype)
            return false;
    }
    return true;
}

/* Stored flat ranges are kept, not computed again, as long as nothing that they depend on changes.
 * The plain loader takes only its own rank's file, so there a wrong owner loses the state. */
static rs_status choose_flat_ranges(hybrid_writer *w) {
    rs_metadata *metadata = &w->target->metadata;
    const rs_metadata *reference = w->target->reference;
    const rs_topology *topology = &metadata->layout.topology;
    if (has_same_flat_ranges(metadata, reference)) {
        metadata->layout.flat_ranges = reference->layout.flat_ranges;
        return RS_OK;
    }
    if (w->kept && w->kept->has_own_owners && reference == w->target->source && !w->is_sharded &&
        topology->sharding > 1 && topology->strategy != RS_STAGE3)
        return rs_fail(
            w->err, RS_EUSAGE,
            "%s is from a job that deals its tensors out otherwise than stock PaddleNLP, "
            "so the new job's owners cannot be predicted; give --like with any checkpoint "
            "of the new job, or --strategy v1 without --plain, whose loader deals them "
            "out again",
            reference->path);
    return rs_layout_partition(&metadata->layout, &metadata->model, metadata->arena, w->err);
}

/* Files and entries that we do not read hold tensors as the source's ranks had them. */
static rs_status lose_unread_tensors(hybrid_writer *w) {
    static const char why[] = "fits only the old layout";
    rs_plan *target = w->target;
    const rs_layout *old = &target->source->layout;
    if (rs_plan_has_same_ranks(target) && rs_same_sharding(&old->topology, &w->layout->topology) &&
        rs_same_fusion(old->variant, w->layout->variant) && rs_saved_by_same_trainer(target) &&
        rs_is_sequence_parallel(old) == rs_is_sequence_parallel(w->layout) &&
        target->request->dtype == RS_NO_DTYPE)
        return RS_OK;
    if (w->kept &&
        (w->kept->is_per_rank[RS_WEIGHTS_FILE] || w->kept->is_per_rank[RS_OPTIMIZER_FILE]))
        RS_TRY(rs_paddle_lose_files(target, RS_PADDLE_CLIENT_STATE, why, w->err));
    RS_TRY(rs_paddle_lose_files(target, "other-optimizer", why, w->err));
    return rs_paddle_lose_files(target, RS_PADDLE_EMA, why, w->err);
}

static rs_status note_omitted_weights(hybrid_writer *w) {
    RS_EACH (shard, w->layout->shards) {
        const rs_param *param = rs_shard_param(shard, w->model);
        if (is_rebuilt_from_master(w, shard) && param->slots[RS_WEIGHT].origin == RS_WEIGHT)
            return rs_note(&w->target->report.notes, w->err,
                           "bf16 weights are not stored: PaddleNLP rounds them from the masters as "
                           "it loads; --plain keeps them");
    }
    return RS_OK;
}

/* A source's variant stays as long as nothing is said of its sharding. In bf16 the sharded loader
 * fails without masters, which a job has only after its first step. */
static bool must_be_plain(const hybrid_writer *w) {
    const rs_request *request = w->target->request;
    if (!rs_model_is_trained(w->model) && rs_main_dtype(w->model) == RS_BF16)
        return w->layout->topology.strategy <= RS_V2;
    return w->kept && w->target->reference == w->target->source &&
           rs_same(w->target->source->subformat, RS_PLAIN) && !request->topology.sharding &&
           !request->strategy;
}

/* Before the first step there are no tensors to cut, but each rank still loads a file of its own.
 */
rs_status rs_hybrid_plan_layout(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const rs_topology *topology = &metadata->layout.topology;
    const rs_metadata *reference = target->reference;
    const rs_saved *saved = rs_source_saved(target);
    hybrid_writer *w;
    RS_TRY(rs_paddle_plan_shards(target, rs_paddle_resumes(target), err));
    RS_NEW(w, 1, target->scratch, err);
    *w = (hybrid_writer){
        .target = target,
        .layout = &metadata->layout,
        .model = &metadata->model,
        .kept = saved ? saved->hybrid : NULL,
        .is_lora = rs_model_omits_base(&metadata->model),
        .err = err,
    };
    target->format_state = w;
    w->is_joined = w->is_lora && topology->tp > 1 && topology->pp == 1;
    if (w->is_lora)
        RS_TRY(rs_lora_plan_layout(target, err));
    if (rs_paddle_asked(target)->is_plain || (must_be_plain(w) && topology->sharding > 1) ||
        (reference != target->source && rs_same(reference->subformat, RS_PLAIN)))
        metadata->subformat = RS_PLAIN;
    w->is_sharded = topology->sharding > 1 && topology->strategy <= RS_V2 && !metadata->subformat;
    RS_TRY(rs_script_save_plan(&w->script, target, err));
    if (!w->script || reference != target->source)
        RS_TRY(rs_paddle_complete_state(target, err));
    RS_TRY(rs_assign_static_names(target, err));
    return choose_flat_ranges(w);
}

rs_status rs_hybrid_plan_files(rs_plan *target, rs_error *err) {
    hybrid_writer *w = target->format_state;
    const rs_topology *topology = &w->layout->topology;
    RS_TRY(lose_unread_tensors(w));
    for (int index = 0; index < rs_cell_count(topology); index++)
        RS_TRY_IN_SCRATCH(scratch, plan_cell(w, rs_cell_at(topology, index), &scratch));
    RS_TRY(rs_meta_plan(target, w->is_sharded, err));
    RS_TRY(plan_config(w));
    RS_TRY(rs_lora_plan_config(target, w->is_joined ? JOINED_DEGREE : topology->tp, err));
    RS_TRY(note_omitted_weights(w));
    if (w->script)
        return rs_script_save_finish(w->script, target, err);
    return rs_hybrid_finish(target, w->is_sharded, err);
}
