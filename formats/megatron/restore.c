/* Writing back what keep.c kept, with only the changes that the new topology needs. */
#include "checkpoint/attachments.h"
#include "write.h"

#include <stdio.h>

#define NONE ((rs_py){.kind = RS_PY_NONE})
#define NUMBER(number) ((rs_py){.kind = RS_PY_INT, .integer = (number)})
#define SWITCH(is_on) ((rs_py){.kind = RS_PY_BOOL, .integer = (is_on)})

typedef struct restorer {
    rs_megatron_writer *w;
    rs_py *state;
    rs_py *args;           /* or NULL */
    const rs_py *settings; /* the same, or else those of run_config.yaml, or NULL */
    const char *run_config;
    rs_topology before; /* of the job whose settings these are */
    bool has_random;    /* some ranks' states were written */
    const rs_attachment *objects;
    bool keeps_training;
    bool has_same_ranks;
    bool drops_random;
    const rs_megatron_random_states *random; /* those that are copied from files, or NULL */
    int64_t ranks; /* of the new job, or 0 if the old one's are not recorded */
    rs_megatron_changes changes;
} restorer;

const rs_attachment *rs_megatron_kept(const rs_megatron_writer *w, const char *name) {
    char path[64];
    snprintf(path, sizeof path, RS_MEGATRON_KEPT "%s", name);
    return rs_metadata_attachment(w->target->source, path);
}

/* What was kept at another step belongs to an earlier checkpoint of the run. */
rs_status rs_megatron_open_kept(rs_megatron_writer *w) {
    const rs_attachment *index = rs_megatron_kept(w, RS_MEGATRON_INDEX);
    const rs_attachment *common = rs_megatron_kept(w, RS_MEGATRON_COMMON);
    json_object *parsed;
    const char *text;
    int64_t step = RS_UNKNOWN;
    w->before = rs_single_rank;
    if (!index)
        return RS_OK;
    RS_TRY(rs_attachment_read(&text, index, w->scratch, w->err));
    RS_TRY(rs_json_parse(&parsed, text, index->file->size, w->scratch, w->err));
    RS_TRY(rs_topology_from_json(&w->before, rs_json_get(parsed, "topology"), w->scratch, w->err));
    RS_TRY(rs_topology_check(&w->before, w->err));
    w->index = parsed;
    rs_json_integer(&step, rs_json_get(parsed, "step"));
    if (!common || step != w->target->source->run.step)
        return RS_OK;
    return rs_torch_load_file(&w->common, common->file, w->scratch, w->err);
}

rs_status rs_megatron_plan_restored(rs_megatron_writer *w) {
    const rs_py *state = w->common.root;
    const rs_py *first = rs_megatron_optimizer_at(rs_py_get(state, "optimizer"), 0);
    const rs_py *content = rs_py_get(state, "content_metadata");
    const char *folder = rs_json_string(rs_json_get(w->index, "folder"));
    if (w->target->drops_training)
        return RS_OK;
    for (int i = 0; rs_megatron_optimizer_at(rs_py_get(state, "optimizer"), i); i++)
        w->is_distributed |= rs_py_get(rs_megatron_optimizer_at(rs_py_get(state, "optimizer"), i),
                                       "param_state_sharding_type") != NULL;
    if (w->has_muon && (w->job.ep > 1) != (w->before.ep > 1))
        return rs_fail(w->err, RS_EUNSUPPORTED,
                       "%s has Muon's state, whose groups are not known for a job that %s expert "
                       "parallelism; keep ep %s 1, or give --drop optimizer",
                       w->target->source->path, w->job.ep > 1 ? "adds" : "ends",
                       w->job.ep > 1 ? "at" : "above");
    if (w->has_muon && w->job.ep == 1 && w->expert_tp > 0 &&
        (w->expert_tp != w->job.tp) != (rs_megatron_own_count(w->target->source, "expert_tp") > 0))
        return rs_fail(w->err, RS_EUNSUPPORTED,
                       "%s has Muon's state, whose groups are not known once its experts have tp "
                       "%d and the other layers tp %d; keep tp %d, or give --drop optimizer",
                       w->target->source->path, w->expert_tp, w->job.tp, w->before.tp);
    w->prefixes_chain |=
        w->has_expert_optimizer && !rs_megatron_flag(content, "chained_optim_avoid_prefix");
    RS_EACH (param, w->target->metadata.model.params) {
        if (!w->is_distributed || w->fsdp || !rs_param_has(param, RS_MOMENT1) ||
            rs_param_has(param, RS_MASTER))
            continue;
        param->slots[RS_MASTER] = param->slots[RS_WEIGHT]; /* it saves one for fp32 weights too */
        param->slots[RS_MASTER].dtype = RS_F32;
    }
    w->iteration = rs_megatron_integer(state, "iteration", RS_UNKNOWN);
    if (folder && rs_megatron_iteration_in(folder) >= 0)
        w->folder = folder;
    else if (w->iteration > 0 || (w->iteration == 0 && first))
        return rs_arena_printf(&w->folder, w->scratch, w->err, "iter_%07" PRId64, w->iteration);
    return RS_OK;
}

/* ---- The settings, in args and in run_config.yaml. ---- */

static rs_status change(restorer *t, rs_megatron_change c) {
    RS_PUSH(t->changes, c, t->w->scratch, t->w->err);
    return RS_OK;
}

static rs_status change_model(restorer *t, const char *argument, rs_py value) {
    return change(t,
                  (rs_megatron_change){.argument = argument, .section = "model", .value = value});
}

/* The number of a weight's shards follows its degree, unless the job gave it a value of its own. */
static rs_status change_degree(restorer *t, const char *size, const char *shards, int degree) {
    int64_t before = rs_megatron_integer(t->settings, size, 0);
    if (before == 0 || before == degree)
        return RS_OK;
    if (rs_megatron_integer(t->settings, shards, 0) == before)
        RS_TRY(change_model(t, shards, NUMBER(degree)));
    return change_model(t, size, NUMBER(degree));
}

static rs_status change_tensor_degrees(restorer *t) {
    const rs_megatron_writer *w = t->w;
    int64_t rows = rs_megatron_integer(t->settings, "padded_vocab_size", 0);
    rs_py padded = NUMBER((int64_t)w->vocabulary_rows);
    RS_TRY(change_degree(t, "tensor_model_parallel_size", "tensor_parallel_num_weight_shards",
                         w->job.tp));
    if (w->expert_tp > 0 || w->job.tp != t->before.tp)
        RS_TRY(change_degree(t, "expert_tensor_parallel_size",
                             "expert_tensor_parallel_num_weight_shards",
                             w->expert_tp > 0 ? w->expert_tp : w->job.tp));
    if (rows == 0 || padded.integer == 0 || padded.integer == rows)
        return RS_OK;
    if (w->target->reference != w->target->source)
        RS_TRY(change_model(t, "make_vocab_size_divisible_by", NUMBER(w->vocabulary_multiple)));
    RS_TRY(change(t, (rs_megatron_change){.argument = "padded_vocab_size",
                                          .section = "tokenizer",
                                          .value = padded}));
    return change(
        t, (rs_megatron_change){.section = "model", .setting = "vocab_size", .value = padded});
}

static rs_status change_pipeline(restorer *t) {
    const rs_topology *job = &t->w->job;
    rs_py chunks = job->vpp > 1 ? NUMBER(job->vpp) : NONE;
    if (job->pp == t->before.pp && job->vpp == t->before.vpp)
        return RS_OK;
    RS_TRY(rs_megatron_place_layers(t->w, t->settings));
    rs_megatron_stages stages = t->w->stages;
    rs_py first = stages.first > 0 ? NUMBER(stages.first) : NONE;
    rs_py last = stages.last > 0 ? NUMBER(stages.last) : NONE;
    RS_TRY(change_model(t, "pipeline_model_parallel_size", NUMBER(job->pp)));
    RS_TRY(change_model(t, "transformer_pipeline_model_parallel_size", NUMBER(job->pp)));
    RS_TRY(change_model(t, "virtual_pipeline_model_parallel_size", chunks));
    RS_TRY(change_model(t, "num_virtual_stages_per_pipeline_rank", chunks));
    RS_TRY(change_model(t, "account_for_embedding_in_pipeline_split",
                        SWITCH(stages.counts_embedding)));
    RS_TRY(change_model(t, "account_for_loss_in_pipeline_split", SWITCH(stages.counts_loss)));
    RS_TRY(change_model(t, "decoder_first_pipeline_num_layers", first));
    RS_TRY(change_model(t, "num_layers_in_first_pipeline_stage", first));
    RS_TRY(change_model(t, "decoder_last_pipeline_num_layers", last));
    RS_TRY(change_model(t, "num_layers_in_last_pipeline_stage", last));
    RS_TRY(change_model(t, "num_layers_per_virtual_pipeline_stage", NONE));
    return change_model(t, "pipeline_model_parallel_layout", NONE);
}

static rs_status change_topology(restorer *t) {
    const rs_megatron_writer *w = t->w;
    const rs_py format = {.kind = RS_PY_STRING, .text = w->fsdp ? RS_MEGATRON_FSDP : "torch_dist"};
    RS_TRY(change_tensor_degrees(t));
    RS_TRY(change_pipeline(t));
    const char *old_format = rs_py_string(rs_py_get(t->settings, "ckpt_format"));
    bool ends_fsdp = rs_same(old_format, RS_MEGATRON_FSDP) && !w->fsdp;
    if (ends_fsdp) {
        RS_TRY(change(t, (rs_megatron_change){.argument = "use_megatron_fsdp",
                                              .section = "ddp",
                                              .value = SWITCH(false)}));
        RS_TRY(change(t, (rs_megatron_change){.section = "dist",
                                              .setting = "use_megatron_fsdp",
                                              .value = SWITCH(false)}));
    }
    if (w->is_model_space && w->is_distributed) /* how older loaders tell the layout */
        RS_TRY(change(t, (rs_megatron_change){.argument = "ckpt_fully_parallel_save",
                                              .section = "checkpoint",
                                              .setting = "fully_parallel_save",
                                              .value = SWITCH(true)}));
    if (w->target->metadata.holds_remainders)
        RS_TRY(change(t, (rs_megatron_change){.argument = "use_precision_aware_optimizer",
                                              .section = "optimizer",
                                              .value = SWITCH(true)}));
    if (rs_same(old_format, "torch") || ends_fsdp || w->fsdp) {
        RS_TRY(change(t, (rs_megatron_change){
                             .argument = "ckpt_format", .section = "checkpoint", .value = format}));
        RS_TRY(change_model(t, "use_dist_ckpt", SWITCH(true)));
    }
    if (t->has_same_ranks && t->before.ep == w->job.ep)
        return RS_OK;
    RS_TRY(change_model(t, "expert_model_parallel_size", NUMBER(w->job.ep)));
    RS_TRY(change_model(t, "data_parallel_size", NUMBER(w->job.dp)));
    return t->ranks > 0 ? change_model(t, "world_size", NUMBER(t->ranks)) : RS_OK;
}

/* The loader asks for state unless the settings say that it was not saved. */
static rs_status mark_unsaved(restorer *t, const char *argument, const char *setting) {
    if (t->args)
        RS_TRY(rs_py_set(t->args, argument, SWITCH(true), t->w->scratch, t->w->err));
    return change(t, (rs_megatron_change){
                         .section = "checkpoint", .setting = setting, .value = SWITCH(false)});
}

static rs_status change_settings(restorer *t) {
    static const char *const counts[] = {"consumed_train_samples", "skipped_train_samples",
                                         "consumed_valid_samples"};
    RS_TRY(change_topology(t));
    if (t->w->is_bridge) { /* its run_config.yaml may be of another save */
        RS_TRY(change(t, (rs_megatron_change){.section = "checkpoint",
                                              .setting = "save_rng",
                                              .value = SWITCH(t->has_random)}));
        RS_TRY(change(t, (rs_megatron_change){
                             .section = "checkpoint",
                             .setting = "save_optim",
                             .value = SWITCH(rs_model_is_trained(&t->w->target->metadata.model))}));
    }
    if (t->drops_random)
        RS_TRY(mark_unsaved(t, "no_save_rng", "save_rng"));
    if (!t->keeps_training)
        RS_TRY(mark_unsaved(t, "no_save_optim", "save_optim"));
    for (size_t i = 0; i < RS_COUNT(counts) && !t->keeps_training; i++)
        RS_TRY(change_model(t, counts[i], NUMBER(0)));
    RS_EACH (c, t->changes)
        if (c->argument && rs_py_get(t->args, c->argument))
            RS_TRY(rs_py_set(t->args, c->argument, c->value, t->w->scratch, t->w->err));
    return RS_OK;
}

/* ---- The common state. ---- */

/* A container with the same members, which can be changed apart from it. */
static rs_status duplicate(rs_py **out, const rs_py *container, const rs_megatron_writer *w) {
    if (!container || (container->kind != RS_PY_DICT && container->kind != RS_PY_LIST))
        return rs_fail(w->err, RS_EUNSUPPORTED,
                       "the optimizer of %s has no groups from which to make those of the experts",
                       w->target->source->path);
    RS_NEW(*out, 1, w->scratch, w->err);
    (*out)->kind = container->kind;
    RS_EACH (child, container->children)
        RS_PUSH((*out)->children, *child, w->scratch, w->err);
    return RS_OK;
}

/* The optimizer of experts that have only matrices has only the groups with weight decay. */
static rs_status make_expert_optimizer(rs_py **out, const rs_py *dense,
                                       const rs_megatron_writer *w) {
    rs_py *inner;
    rs_py *groups;
    RS_TRY(duplicate(&inner, rs_megatron_inner(dense), w));
    RS_TRY(duplicate(&groups, rs_py_get(inner, "param_groups"), w));
    size_t count = 0;
    RS_EACH (group, groups->children) {
        rs_py *copy;
        if (!rs_megatron_group_decays(*group) && !w->has_expert_biases)
            continue;
        RS_TRY(duplicate(&copy, *group, w));
        RS_TRY(rs_py_set(copy, "is_expert_parallel", SWITCH(true), w->scratch, w->err));
        groups->children.items[count++] = copy;
    }
    groups->children.count = count;
    RS_TRY(rs_py_set(inner, "param_groups", *groups, w->scratch, w->err));
    *out = inner;
    if (rs_megatron_inner(dense) == dense)
        return RS_OK;
    RS_TRY(duplicate(out, dense, w));
    return rs_py_set(*out, "optimizer", *inner, w->scratch, w->err);
}

/* Adds or removes the experts' own optimizer. */
static rs_status fit_chain(restorer *t) {
    const rs_megatron_writer *w = t->w;
    const rs_py *chain = rs_py_get(t->state, "optimizer");
    rs_py *dense = rs_megatron_optimizer_at(chain, 0);
    for (int i = 0; rs_megatron_optimizer_at(chain, i) && !rs_plan_keeps(w->target, "scaler"); i++)
        rs_py_remove(rs_megatron_optimizer_at(chain, i), "grad_scaler");
    if (!dense || w->has_muon || w->fsdp ||
        w->has_expert_optimizer == (rs_megatron_optimizer_at(chain, 1) != NULL))
        return RS_OK;
    if (!w->has_expert_optimizer)
        return rs_py_set(t->state, "optimizer", *dense, w->scratch, w->err);
    rs_py pair = {.kind = RS_PY_DICT, .children = {0}};
    rs_py *states[RS_MEGATRON_MOST_OPTIMIZERS] = {dense};
    RS_TRY(make_expert_optimizer(&states[1], dense, w));
    for (int i = 0; i < RS_MEGATRON_MOST_OPTIMIZERS; i++) {
        rs_py *number;
        RS_NEW(number, 1, w->scratch, w->err);
        *number = NUMBER(i);
        RS_PUSH(pair.children, number, w->scratch, w->err);
        RS_PUSH(pair.children, states[i], w->scratch, w->err);
    }
    return rs_py_set(t->state, "optimizer", pair, w->scratch, w->err);
}

/* What was kept says fully_reshardable. Older releases put the prefix before every key of a chain.
 */
static rs_status name_model_space(restorer *t) {
    const rs_megatron_writer *w = t->w;
    const rs_py type = {.kind = RS_PY_STRING, .text = RS_MEGATRON_MODEL_SPACE};
    const rs_py *chain = rs_py_get(t->state, "optimizer");
    rs_py *content = rs_py_get(t->state, "content_metadata");
    if (!w->is_model_space || !w->is_distributed)
        return RS_OK;
    for (int i = 0; rs_megatron_optimizer_at(chain, i); i++)
        RS_TRY(rs_py_set(rs_megatron_optimizer_at(chain, i), "param_state_sharding_type", type,
                         w->scratch, w->err));
    if (rs_py_is_none(content))
        return RS_OK;
    RS_TRY(rs_py_set(content, "chained_optim_avoid_prefix", SWITCH(false), w->scratch, w->err));
    return rs_py_set(content, "distrib_optim_sharding_type", type, w->scratch, w->err);
}

/* An idle rerun state machine is given to the new ranks, for a release that loads it only on as
 * many ranks as saved it. An older one would fail on a job with another dp. */
static rs_status fit_rerun(restorer *t) {
    const rs_megatron_writer *w = t->w;
    bool is_rerunning = rs_megatron_is_rerunning(t->state);
    double version = 0;
    rs_py_real(&version, rs_py_get(t->state, "checkpoint_version"));
    bool is_kept = rs_plan_keeps(w->target, RS_MEGATRON_PENDING);
    if (is_kept && (t->has_same_ranks || (!is_rerunning && t->ranks > 0 && version > 3)))
        return RS_OK;
    rs_py_remove(t->state, RS_MEGATRON_RERUN);
    if (!is_kept || !is_rerunning)
        return RS_OK;
    return rs_plan_lose(w->target, RS_MEGATRON_PENDING, w->err,
                        "the rerun of a step whose result is in doubt, which fits only the old "
                        "ranks");
}

static rs_status drop_entries(restorer *t) {
    static const char *const counts[] = {"iteration", "num_floating_point_operations_so_far"};
    const rs_megatron_writer *w = t->w;
    for (size_t i = rs_py_length(t->state); i-- > 0;) {
        const char *key = rs_py_string(rs_py_key_at(t->state, i));
        if (key && !rs_megatron_is_usual_entry(key) &&
            !rs_plan_keeps(w->target, RS_MEGATRON_CLIENT))
            rs_py_remove(t->state, key);
    }
    if (t->keeps_training)
        return RS_OK;
    rs_py_remove(t->state, "optimizer");
    rs_py_remove(t->state, RS_MEGATRON_SCHEDULER);
    for (size_t i = 0; i < RS_COUNT(counts); i++)
        if (rs_py_get(t->state, counts[i]))
            RS_TRY(rs_py_set(t->state, counts[i], NUMBER(0), w->scratch, w->err));
    return RS_OK;
}

static void put_archive(rs_megatron_writer *w, const char *key, const char *bytes, size_t size) {
    rs_file_plan *file_plan = rs_dcp_file_plan(&w->dcp, 0);
    uint64_t start = rs_file_plan_size(file_plan);
    rs_text_append(&file_plan->literal, bytes, size);
    rs_dcp_record(&w->dcp, key, NULL, start);
}

static rs_status write_common(restorer *t) {
    rs_megatron_writer *w = t->w;
    rs_text bytes = {.arena = w->scratch};
    size_t file;
    if (w->fsdp)
        return rs_megatron_put_fsdp_common(w);
    if (rs_json_is_true(rs_json_get(w->index, "has_common_item"))) {
        RS_TRY(rs_megatron_make_object(&bytes, &w->common, t->state, w->err));
        put_archive(w, RS_MEGATRON_COMMON_ITEM, bytes.bytes, bytes.size);
        return RS_OK;
    }
    RS_TRY(rs_megatron_add_file(&file, w, RS_MEGATRON_COMMON));
    rs_torch_writer out = rs_torch_begin(w->target, file, w->scratch);
    RS_TRY(rs_torch_copy(&out, &w->common, t->state, w->err));
    return rs_torch_finish(&out, w->err);
}

/* ---- Objects. ---- */

/* `place` is an entry of the index. */
static rs_status put_object(restorer *t, const char *key, const json_object *place,
                            const char *bytes) {
    rs_megatron_writer *w = t->w;
    size_t random = t->random ? rs_map_get(&t->random->by_key, key) : RS_NONE;
    if (random != RS_NONE) {
        const rs_state_chunk *chunk = &t->random->chunks.items[random];
        rs_file_plan *file_plan = rs_dcp_file_plan(&w->dcp, 0);
        uint64_t start = rs_file_plan_size(file_plan);
        RS_TRY(rs_file_plan_copy(file_plan, w->target->source->files.items[chunk->file],
                                 chunk->range.offset, chunk->range.size, w->err));
        rs_dcp_record(&w->dcp, key, NULL, start);
        return RS_OK;
    }
    uint64_t size = t->objects->file->size;
    int64_t range[2] = {-1, -1};
    rs_json_integer(&range[0], rs_json_at(place, 0));
    rs_json_integer(&range[1], rs_json_at(place, 1));
    if ((uint64_t)range[0] > size || (uint64_t)range[1] > size - range[0])
        return rs_fail(w->err, RS_ECORRUPT, "%s does not hold '%s'", t->objects->file->path, key);
    put_archive(w, key, bytes + range[0], range[1]);
    return RS_OK;
}

static rs_status put_idle_reruns(restorer *t, const json_object *place, const char *bytes) {
    for (int64_t rank = 0; rank < t->ranks; rank++) {
        rs_label key;
        snprintf(key.text, sizeof key.text, RS_MEGATRON_RERUN_OBJECT "%" PRId64 "_%" PRId64, rank,
                 t->ranks);
        RS_TRY(put_object(t, key.text, place, bytes));
    }
    return RS_OK;
}

static rs_status put_objects(restorer *t) {
    rs_megatron_writer *w = t->w;
    bool keeps_rerun = rs_py_get(t->state, RS_MEGATRON_RERUN);
    const char *bytes;
    if (!t->objects)
        return rs_fail(w->err, RS_ECORRUPT, "%s lacks " RS_MEGATRON_KEPT RS_MEGATRON_OBJECTS,
                       w->target->source->path);
    RS_TRY(rs_attachment_read(&bytes, t->objects, w->scratch, w->err));
    RS_JSON_EACH (object, rs_json_get(w->index, "objects")) {
        const char *state = rs_json_string(rs_json_at(object.value, 2));
        bool is_rerun = rs_starts_with(object.key, RS_MEGATRON_RERUN_OBJECT);
        if (rs_megatron_is_random(object.key) &&
            (t->drops_random || !t->has_same_ranks || !t->keeps_training || w->fsdp)) {
            t->drops_random = true;
        } else if (w->fsdp) {
            continue; /* it has no sharded objects, and is chosen only if these hold no state */
        } else if (is_rerun && !(keeps_rerun && t->has_same_ranks)) {
            if (keeps_rerun && rs_starts_with(object.key, RS_MEGATRON_RERUN_OBJECT "0_"))
                RS_TRY(put_idle_reruns(t, object.value, bytes));
        } else if (!state || rs_plan_keeps(w->target, state)) {
            t->has_random |= rs_megatron_is_random(object.key);
            RS_TRY(put_object(t, object.key, object.value, bytes));
        } else if (strstr(object.key, "_extra_state/")) {
            RS_TRY(rs_megatron_put_none(w, object.key));
        }
    }
    if (!t->drops_random || !t->keeps_training)
        return RS_OK;
    if (t->has_same_ranks)
        return rs_plan_lose(w->target, "random-states", w->err,
                            "the ranks' random states, which only the job's own folder has: they "
                            "are too many, or in fsdp_dtensor's form");
    return rs_note(&w->target->report.notes, w->err,
                   "random states belong to the old ranks, so dropout masks restart from the seed");
}

/* ---- The files beside them. ---- */

static rs_status put_run_config(restorer *t) {
    size_t file;
    RS_TRY(rs_megatron_add_file(&file, t->w, RS_MEGATRON_RUN_CONFIG));
    rs_megatron_edit_run_config(&t->w->target->file_plans.items[file]->literal, t->run_config,
                                &t->changes);
    return RS_OK;
}

static rs_status write_side_files(restorer *t) {
    rs_megatron_writer *w = t->w;
    if (t->run_config)
        RS_TRY(put_run_config(t));
    if (rs_megatron_kept(w, RS_MEGATRON_INTEGRITY)) {
        RS_TRY(rs_plan_lose(w->target, "integrity", w->err,
                            RS_MEGATRON_INTEGRITY
                            ", whose hashes are those of the source's files"));
        RS_TRY(rs_note_action(&w->target->report.notes, w->err,
                              "Load it without --verify-integrity, or first call Megatron's "
                              "save_integrity_manifest on %s/%s",
                              w->target->metadata.path, w->folder));
    }
    const rs_attachment *kept = rs_megatron_kept(w, RS_MEGATRON_TRAIN_STATE);
    size_t files[2];
    if (!kept && t->keeps_training && w->is_bridge)
        return rs_megatron_write_train_state(w);
    if (!kept || !t->keeps_training)
        return RS_OK;
    /* The copy beside the iteration's folder is how Megatron-Bridge finds that folder. */
    RS_TRY(rs_megatron_add_file(&files[0], w, RS_MEGATRON_TRAIN_STATE));
    RS_TRY(rs_plan_add_file(&files[1], w->target, RS_MEGATRON_LATEST_TRAIN_STATE, w->err));
    for (size_t i = 0; i < RS_COUNT(files); i++)
        RS_TRY(rs_file_plan_copy(w->target->file_plans.items[files[i]], kept->file, 0,
                                 kept->file->size, w->err));
    return RS_OK;
}

/* A job of Megatron-Bridge's has no args. It has the reference's run_config.yaml, or else one with
 * just what its training loader reads. */
static rs_status open_settings(restorer *t) {
    rs_megatron_writer *w = t->w;
    const rs_metadata *owner = w->is_bridge ? w->target->reference : w->target->source;
    const rs_attachment *run_config =
        rs_metadata_attachment(owner, RS_MEGATRON_KEPT RS_MEGATRON_RUN_CONFIG);
    if (w->is_bridge) {
        rs_py_remove(t->state, "args");
        t->args = NULL;
    }
    t->settings = t->args;
    t->before = w->before;
    if (run_config)
        RS_TRY(rs_attachment_read(&t->run_config, run_config, w->scratch, w->err));
    if (t->args)
        return RS_OK;
    if (run_config)
        RS_TRY(rs_megatron_parse_run_config(&t->settings, t->run_config, w->scratch, w->err));
    if (t->settings)
        t->before = rs_megatron_topology(t->settings);
    if (t->settings || !w->is_bridge)
        return RS_OK;
    return rs_arena_printf(&t->run_config, w->scratch, w->err,
                           "checkpoint:\n  ckpt_format: torch_dist\n  fully_parallel_save: true\n"
                           "  save_optim: false\n  save_rng: false\n"
                           "model:\n  pipeline_model_parallel_size: %d\n"
                           "  tensor_model_parallel_size: %d\n",
                           w->job.pp, w->job.tp);
}

rs_status rs_megatron_write_run_config(rs_megatron_writer *w) {
    restorer t = {.w = w, .keeps_training = true};
    RS_TRY(open_settings(&t));
    RS_TRY(change_settings(&t));
    return put_run_config(&t);
}

static rs_status begin(restorer *t, rs_megatron_writer *w) {
    const rs_topology *job = &w->job;
    const rs_topology *before = &w->before;
    rs_py *args = rs_py_get(w->common.root, "args");
    *t = (restorer){
        .w = w,
        .state = w->common.root,
        .args = rs_py_is_none(args) ? NULL : args,
        .objects = rs_megatron_kept(w, RS_MEGATRON_OBJECTS),
        .keeps_training = !w->target->drops_training,
        .has_same_ranks = job->tp == before->tp && job->pp == before->pp && job->ep == before->ep &&
                          job->dp == before->dp,
    };
    if (rs_same(w->target->source->format, RS_MEGATRON))
        t->random = w->target->source->format_state;
    t->drops_random = !t->random && rs_json_is_true(rs_json_get(w->index, "omits_random"));
    uint64_t contexts = rs_megatron_integer(t->args, "context_parallel_size", 1);
    uint64_t ranks = (uint64_t)job->tp * job->pp * job->dp;
    if (rs_py_get(t->args, "world_size") && contexts <= RS_MAX_RANKS / ranks)
        t->ranks = (int64_t)(ranks * contexts);
    return open_settings(t);
}

rs_status rs_megatron_write_restored(rs_megatron_writer *w) {
    restorer t;
    RS_TRY(begin(&t, w));
    /* Without a family the metadata has no degrees, so the engine cannot see that they change. */
    const rs_extra_state *loader = rs_metadata_state(w->target->source, "dataloader");
    if (!t.has_same_ranks && loader && rs_plan_keeps(w->target, loader->name))
        RS_TRY(rs_plan_lose(w->target, loader->name, w->err, "%s, which fits only the old ranks",
                            loader->what));
    RS_TRY(drop_entries(&t));
    RS_TRY(fit_chain(&t));
    RS_TRY(name_model_space(&t));
    RS_TRY(fit_rerun(&t));
    RS_TRY(put_objects(&t));
    RS_TRY(change_settings(&t));
    RS_TRY(write_common(&t));
    int64_t batch = rs_megatron_own_count(&w->target->metadata, "global_batch_size");
    if (!rs_megatron_flag(t.settings, "step_batch_size_schedule"))
        RS_TRY(rs_megatron_keep_batch(w, batch));
    return write_side_files(&t);
}
