/* What Megatron's common state says of the model, the job and the run. */
#include "megatron.h"

#include "checkpoint/attachments.h"
#include "tensor/optimizers.h"

#include <math.h>

int64_t rs_megatron_integer(const rs_py *args, const char *key, int64_t otherwise) {
    rs_py_integer(&otherwise, rs_py_get(args, key));
    return otherwise;
}

bool rs_megatron_flag(const rs_py *args, const char *key) {
    const rs_py *value = rs_py_get(args, key);
    bool is_number = value && (value->kind == RS_PY_BOOL || value->kind == RS_PY_INT);
    return is_number ? rs_py_is_true(value) : !rs_py_is_none(value);
}

static int degree(const rs_py *args, const char *key) {
    return (int)rs_min(rs_megatron_integer(args, key, 1), RS_MAX_DEGREE + 1);
}

rs_topology rs_megatron_topology(const rs_py *args) {
    rs_topology job = rs_single_rank;
    job.tp = degree(args, "tensor_model_parallel_size");
    job.pp = degree(args, "pipeline_model_parallel_size");
    job.vpp = degree(args, "virtual_pipeline_model_parallel_size");
    job.ep = degree(args, "expert_model_parallel_size");
    job.dp = degree(args, "data_parallel_size");
    return job;
}

static bool varies_by_layer(const rs_py *args, const char *key) {
    return rs_py_length(rs_py_get(args, key)) > 0 || rs_megatron_integer(args, key, 1) > 1;
}

bool rs_megatron_numbers_layers(const rs_py *args) {
    return varies_by_layer(args, "moe_layer_freq") ||
           varies_by_layer(args, "linear_attention_freq") ||
           rs_megatron_flag(args, "hetereogenous_dist_checkpoint") ||
           rs_megatron_flag(args, "hybrid_layer_pattern") ||
           rs_megatron_flag(args, "hybrid_override_pattern");
}

rs_status rs_megatron_read_args(rs_megatron_reader *r) {
    const rs_attachment *run_config =
        rs_metadata_attachment(r->metadata, RS_MEGATRON_KEPT RS_MEGATRON_RUN_CONFIG);
    const char *text;
    /* A job that calls dist_checkpointing itself, as verl and NeMo do, saves no version. */
    double version = r->is_legacy ? 0 : NAN;
    rs_py_real(&version, rs_py_get(r->state, "checkpoint_version"));
    if (version < 2)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has checkpoint_version %g, and those below 2.0 order attention heads "
                       "differently",
                       r->common.file->path, version);
    r->has_args = !rs_py_is_none(rs_py_get(r->state, "args"));
    r->args = r->has_args ? rs_py_get(r->state, "args") : NULL;
    if (!r->has_args && run_config) {
        RS_TRY(rs_attachment_read(&text, run_config, r->scratch, r->err));
        if (rs_megatron_parse_run_config(&r->args, text, r->scratch, r->err) != RS_OK)
            return rs_wrap(r->err, "%s", run_config->file->path);
    }
    r->has_local_spec = rs_same(rs_py_string(rs_py_get(r->args, "transformer_impl")), "local");
    r->job = r->args ? rs_megatron_topology(r->args) : r->metadata->layout.topology;
    r->metadata->layout.topology = rs_single_rank;
    if (rs_topology_check(&r->job, r->err) != RS_OK) {
        r->err->status = RS_EUNSUPPORTED;
        return rs_wrap(r->err, "the Megatron job that saved %s", r->metadata->path);
    }
    if (r->args)
        RS_TRY(rs_megatron_describe_model(r));
    rs_megatron_expect_names(r);
    return RS_OK;
}

/* ---- Shards. ---- */

rs_status rs_megatron_list_tensor(rs_megatron_reader *r, const char *name, const rs_shape *shape,
                                  const char *path) {
    RS_TRY(rs_megatron_name_in_dialect(&name, r));
    if (rs_map_get(&r->tensors_by_name, name) != RS_NONE)
        return RS_OK;
    rs_stored_tensor stored = {.name = name, .has_shape = shape != NULL, .path = path};
    if (shape)
        stored.shape = *shape;
    RS_TRY(rs_map_put(&r->tensors_by_name, name, r->stored_tensors.count, r->scratch, r->err));
    RS_PUSH(r->stored_tensors, stored, r->scratch, r->err);
    return RS_OK;
}

static rs_status bind_by_rules(rs_megatron_reader *r) {
    rs_metadata *metadata = r->metadata;
    RS_TRY(rs_bind(rs_source_binding(r->folder.source, RS_MEGATRON), &r->stored_tensors, r->err));
    if (!metadata->model.family)
        return RS_OK;
    r->recipes = *rs_layout_recipes(&metadata->layout);
    RS_EACH (recipe, r->recipes.list)
        if (!recipe->is_tied && rs_map_get(&r->tensors_by_name, recipe->name) == RS_NONE)
            return rs_fail(r->err, RS_EUSAGE, "%s has no '%s', which the model's config calls for",
                           metadata->path, recipe->name);
    return RS_OK;
}

/* A job may build another model than its arguments suggest, such as one with a further head.
 * So tensors that do not fit a config are no sign of damage, and if we made that config, they
 * are taken as they are. */
rs_status rs_megatron_bind(rs_megatron_reader *r) {
    rs_metadata *metadata = r->metadata;
    RS_TRY(rs_megatron_describe_head(r));
    rs_metadata unbound = *metadata;
    rs_notes *notes = &r->folder.source->notes;
    size_t remarks = notes->remarks.count;
    rs_status status = bind_by_rules(r);
    bool is_misfit = status == RS_ECORRUPT || status == RS_EUSAGE;
    if (r->has_made_config && !metadata->model.family)
        metadata->model.config = NULL;
    if (!is_misfit)
        return status;
    if (!r->has_made_config || r->options->rules_path || (r->is_legacy && r->job.tp > 1))
        return r->err->status = RS_EUSAGE;
    metadata->model = unbound.model;
    metadata->model.config = NULL;
    metadata->model.family = NULL;
    metadata->layout = unbound.layout;
    notes->remarks.count = remarks;
    r->recipes = (rs_recipes){0};
    const char *misfit;
    RS_TRY(rs_arena_printf(
        &misfit, metadata->arena, r->err,
        "its tensors are not those of the language model that the job's args describe (%s)",
        r->err->message));
    RS_TRY(rs_note(notes, r->err, "the tensors are not those that the job's args suggest"));
    RS_TRY(rs_bind(rs_source_binding(r->folder.source, RS_MEGATRON), &r->stored_tensors, r->err));
    metadata->model.misfit = misfit;
    return RS_OK;
}

rs_status rs_megatron_shard(size_t *shard, const rs_megatron_reader *r, const char *name) {
    RS_TRY(rs_megatron_name_in_dialect(&name, r));
    size_t index = rs_map_get(&r->tensors_by_name, name);
    *shard = index == RS_NONE ? RS_NONE : r->stored_tensors.items[index].shard;
    if (*shard != RS_NONE)
        return RS_OK;
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s: Megatron saved optimizer state for '%s', but not that weight",
                   r->metadata->path, name);
}

/* ---- The optimizer's groups. ---- */

rs_py *rs_megatron_optimizer_at(const rs_py *chain, int index) {
    if (!chain || chain->kind == RS_PY_NONE)
        return NULL;
    if (chain->kind == RS_PY_LIST)
        return rs_py_at(chain, index);
    if (rs_py_numbered(chain, 0))
        return (rs_py *)rs_py_numbered(chain, index);
    return index == 0 ? (rs_py *)chain : NULL;
}

rs_py *rs_megatron_inner(const rs_py *state) {
    return rs_py_get(state, "optimizer") ? rs_py_get(state, "optimizer") : (rs_py *)state;
}

static double real_of(const rs_py *dict, const char *key, double otherwise) {
    rs_py_real(&otherwise, rs_py_get(dict, key));
    return otherwise;
}

bool rs_megatron_group_decays(const rs_py *group) {
    return real_of(group, "wd_mult", 1) != 0;
}

bool rs_megatron_is_muons(const rs_py *group) {
    return rs_py_get(group, "momentum") && !rs_py_get(group, "betas") &&
           !rs_py_get(group, "dampening") && !rs_py_get(group, "nesterov");
}

bool rs_megatron_groups_differ(const rs_py *a, const rs_py *b) {
    static const char *const keys[] = {"lr",      "max_lr",       "min_lr",   "lr_mult", "eps",
                                       "wd_mult", "weight_decay", "start_wd", "end_wd"};
    for (size_t i = 0; i < RS_COUNT(keys); i++)
        if (real_of(a, keys[i], 0) != real_of(b, keys[i], 0))
            return true;
    return false;
}

/* Some arguments move parameters between the two usual groups. */
static bool moves_members(const rs_py *args) {
    return rs_megatron_flag(args, "no_weight_decay_cond_type") ||
           (rs_megatron_flag(args, "apply_wd_to_qk_layernorm") &&
            rs_megatron_flag(args, "qk_layernorm")) ||
           real_of(args, "rmsnorm_weight_decay_mult", 0) != 0;
}

/* Muon keeps these in the job's arguments, where other frameworks have them in its groups. */
static rs_status put_muon_settings(rs_json_writer *json, rs_megatron_reader *r) {
    static const char *const settings[][2] = {
        {"muon_num_ns_steps", "num_ns_steps"},
        {"muon_nesterov", "nesterov"},
        {"muon_scale_mode", "scale_mode"},
        {"muon_split_qkv", "split_qkv"},
    };
    for (size_t i = 0; i < RS_COUNT(settings); i++)
        if (rs_py_get(r->args, settings[i][0]))
            RS_TRY(rs_torch_put_plain(json, settings[i][1], r->metadata, &r->common,
                                      rs_py_get(r->args, settings[i][0]), r->err));
    return RS_OK;
}

/* The groups list no parameters, so they get them by Megatron's rule, in the model's order. Muon
 * has only matrices. */
static rs_status add_optimizer(rs_megatron_reader *r, const rs_torch_archive *archive,
                               bool is_muon) {
    rs_metadata *metadata = r->metadata;
    const rs_py *const *by_decay = r->by_decay[is_muon];
    rs_json_writer json = {.arena = metadata->arena};
    json_object *groups;
    bool has_two_kinds = is_muon || rs_py_get(by_decay[by_decay[true] != NULL], "betas");
    rs_json_begin_array(&json, NULL);
    for (int decays = 1; decays >= is_muon; decays--) {
        const rs_py *group = by_decay[decays] ? by_decay[decays] : by_decay[!decays];
        rs_json_begin_object(&json, NULL);
        RS_TRY(rs_torch_put_settings(&json, metadata, archive, group, r->err));
        if (is_muon)
            RS_TRY(put_muon_settings(&json, r));
        rs_json_begin_array(&json, "params");
        RS_EACH (param, metadata->model.params) {
            bool is_muons = has_two_kinds && rs_megatron_takes_muon(param) &&
                            rs_model_find_slot(&metadata->model, "momentum_buffer") >= 0;
            if (rs_param_is_trained(param) && is_muons == is_muon &&
                (param->shape.ndim > 1) == decays)
                rs_json_put_string(&json, NULL, param->name);
        }
        rs_json_end_array(&json);
        rs_json_end_object(&json);
    }
    rs_json_end_array(&json);
    RS_TRY(rs_json_tree(&groups, &json, r->err));
    if (is_muon)
        RS_TRY(rs_megatron_declare(
            r, RS_STATE_ALGORITHM,
            "the update rule of Megatron's Muon, as others scale their updates otherwise"));
    if (!r->has_groups) /* these replace what an earlier conversion recorded */
        metadata->run.groups = metadata->run.optimizers = NULL;
    size_t instance = r->has_groups;
    r->has_groups = true;
    return rs_run_add_optimizer(&metadata->run, is_muon ? RS_MUON : NULL, instance, groups,
                                metadata->arena, r->err);
}

rs_status rs_megatron_read_groups(rs_megatron_reader *r, const rs_torch_archive *archive,
                                  const rs_py *optimizer) {
    const rs_py *groups = rs_py_get(optimizer, "param_groups");
    const rs_py *step = rs_py_get(rs_py_get(optimizer, "state"), "common_step");
    bool is_muon = rs_megatron_is_muons(rs_py_at(groups, 0));
    const rs_py **by_decay = r->by_decay[is_muon];
    bool is_first = !by_decay[true] && !by_decay[false];
    bool is_unusual = rs_py_length(groups) > 0 && moves_members(r->args);
    for (size_t i = 0; i < rs_py_length(groups); i++) {
        const rs_py *group = rs_py_at(groups, i);
        const rs_py **first = &by_decay[rs_megatron_group_decays(group)];
        *first = *first || !is_first ? *first : group;
        is_unusual |= *first && rs_megatron_groups_differ(*first, group);
        step = rs_py_is_none(step) ? rs_py_get(group, "step") : step;
    }
    if (!rs_py_is_none(step) && r->step == RS_UNKNOWN) /* each parameter's own count comes first */
        RS_TRY(
            rs_torch_agree_on_step(&r->step, r->options->trusts_replicas, archive, step, r->err));
    if (is_unusual)
        RS_TRY(rs_megatron_declare(r, RS_MEGATRON_GROUPS,
                                   "the rates or weight decay of groups beyond Megatron's usual "
                                   "two, whose members it does not record"));
    return is_first && rs_py_length(groups) > 0 ? add_optimizer(r, archive, is_muon) : RS_OK;
}

/* ---- The run. ---- */

bool rs_megatron_has_placeholder(const rs_py *state) {
    const rs_py *scheduler = rs_py_get(state, RS_MEGATRON_SCHEDULER);
    return !rs_py_get(state, "args") && rs_megatron_integer(scheduler, "lr_decay_steps", 0) == 1 &&
           rs_megatron_integer(scheduler, "wd_incr_steps", 0) == 1;
}

/* The scheduler counts samples, so it tells how many were consumed if nothing else does. */
static rs_status read_train_state(rs_json_writer *own, rs_megatron_reader *r) {
    static const char *const counts[] = {"skipped_train_samples", "consumed_valid_samples"};
    static const char consumed[] = "consumed_train_samples";
    const rs_py *scheduler = rs_py_get(r->state, RS_MEGATRON_SCHEDULER);
    int64_t *samples = &r->metadata->run.consumed_samples;
    rs_torch_archive archive = r->common;
    const rs_py *holder = r->args;
    if (rs_names_find(&r->folder.names, RS_MEGATRON_TRAIN_STATE)) {
        RS_TRY(
            rs_step_folder_load(&archive, &r->folder, RS_MEGATRON_TRAIN_STATE, r->scratch, r->err));
        holder = archive.root;
    }
    if (rs_py_get(holder, consumed))
        RS_TRY(rs_torch_count(samples, &archive, rs_py_get(holder, consumed), consumed, r->err));
    else if (rs_megatron_integer(scheduler, "num_steps", 0) > 0)
        *samples = rs_megatron_integer(scheduler, "num_steps", 0);
    for (size_t i = 0; i < RS_COUNT(counts); i++) {
        int64_t count = 0;
        if (rs_py_get(holder, counts[i]))
            RS_TRY(
                rs_torch_count(&count, &archive, rs_py_get(holder, counts[i]), counts[i], r->err));
        rs_json_put_integer(own, counts[i], count);
    }
    return RS_OK;
}

static bool is_constant(const rs_py *scheduler, const char *style) {
    const char *word = rs_py_string(rs_py_get(scheduler, style));
    return !word || rs_same(word, "constant");
}

/* A schedule that has nothing more to do is all in the groups' settings. Paddle's jobs find their
 * place in theirs by the step. */
static rs_status read_schedule(rs_json_writer *own, rs_megatron_reader *r) {
    const rs_py *scheduler = rs_py_get(r->state, RS_MEGATRON_SCHEDULER);
    rs_extra_state state = {.name = "scheduler",
                            .format = RS_MEGATRON ",paddle,paddle-unified,paddle-flex",
                            .is_portable = true};
    if (rs_py_is_none(scheduler) || rs_megatron_has_placeholder(r->state))
        return RS_OK;
    RS_TRY(
        rs_torch_put_plain(own, RS_MEGATRON_SCHEDULER, r->metadata, &r->common, scheduler, r->err));
    if (is_constant(scheduler, "lr_decay_style") && is_constant(scheduler, "wd_incr_style") &&
        real_of(scheduler, "num_steps", 0) >= real_of(scheduler, "lr_warmup_steps", 0) &&
        rs_py_length(rs_py_get(scheduler, "step_lr_rescale_schedule")) == 0)
        return RS_OK;
    return rs_metadata_declare(r->metadata, state, r->err,
                               "the learning rate's schedule in " RS_MEGATRON_SCHEDULER);
}

/* An earlier conversion's reshard.json has what its checkpoint has no args for. */
static void put_setting(rs_json_writer *own, const rs_megatron_reader *r, const char *key,
                        const char *argument) {
    int64_t value = 0;
    rs_json_integer(&value, rs_json_get(rs_json_get(r->metadata->run.by_format, RS_MEGATRON), key));
    value = rs_megatron_integer(r->args, argument, value);
    if (value > 0)
        rs_json_put_integer(own, key, value);
}

/* Under expert parallelism, Muon's place in the chain has a chain of its own. */
static rs_status read_chain(rs_megatron_reader *r, const rs_py *chain) {
    for (int i = 0; rs_megatron_optimizer_at(chain, i); i++) {
        const rs_py *member = rs_megatron_optimizer_at(chain, i);
        for (int j = 0; rs_megatron_optimizer_at(member, j); j++)
            RS_TRY(rs_megatron_read_groups(r, &r->common,
                                           rs_megatron_inner(rs_megatron_optimizer_at(member, j))));
    }
    return RS_OK;
}

/* Whether the optimizer has a layout of the releases before Core 0.14. Those with a common item are
 * later ones, which load fully_reshardable and not fully_sharded_model_space. */
static bool needs_model_space(const rs_megatron_reader *r) {
    const rs_py *first = rs_megatron_optimizer_at(rs_py_get(r->state, "optimizer"), 0);
    const char *type = rs_py_string(rs_py_get(first, "param_state_sharding_type"));
    return !r->has_common_item &&
           (rs_same(type, RS_MEGATRON_MODEL_SPACE) || rs_same(type, "dp_zero_gather_scatter"));
}

/* What decides whether a job like this one gives its experts an optimizer of their own. Releases
 * differ in that, and only the saved chain tells them apart. */
static void put_expert_settings(rs_json_writer *own, const rs_megatron_reader *r) {
    const rs_py *chain = rs_py_get(r->state, "optimizer");
    int64_t degree = rs_megatron_integer(r->args, "expert_tensor_parallel_size", r->job.tp);
    bool has_shards = rs_megatron_integer(r->args, "expert_gtp_weight_remat_size", 1) !=
                      rs_megatron_integer(r->args, "gtp_weight_remat_size", 1);
    if (!rs_megatron_flag(r->args, "num_experts") || (degree == r->job.tp && !has_shards))
        return;
    if (degree != r->job.tp)
        rs_json_put_integer(own, "expert_tp", degree);
    if (has_shards)
        rs_json_put_integer(own, "has_expert_shards", 1);
    if (r->job.ep == 1 && r->fsdp.weights.count == 0 && !r->has_expert_buckets &&
        rs_megatron_optimizer_at(chain, 0) && !rs_megatron_optimizer_at(chain, 1))
        rs_json_put_integer(own, "has_one_optimizer", 1);
}

rs_status rs_megatron_read_run(rs_megatron_reader *r) {
    static const char operations[] = "num_floating_point_operations_so_far";
    rs_run_state *run = &r->metadata->run;
    rs_json_writer own = {.arena = r->scratch};
    int64_t iteration = rs_megatron_integer(r->state, "iteration", RS_UNKNOWN);
    const rs_py *chain = r->options->skips_optimizer ? NULL : rs_py_get(r->state, "optimizer");
    RS_TRY(read_chain(r, chain));
    if (r->step != RS_UNKNOWN)
        run->step = r->step;
    else if (iteration > 0 || (iteration == 0 && rs_model_is_trained(&r->metadata->model)))
        run->step = iteration;
    run->seed = rs_megatron_integer(r->args, "seed", run->seed);
    rs_json_begin_object(&own, NULL);
    rs_run_put_loop_step(&own, run, iteration);
    put_setting(&own, r, "vocabulary_multiple", "make_vocab_size_divisible_by");
    put_setting(&own, r, "global_batch_size", "global_batch_size");
    put_setting(&own, r, "micro_batch_size", "micro_batch_size");
    put_setting(&own, r, "fixed_vocabulary", "fixed_vocab_size");
    put_expert_settings(&own, r);
    if (r->args && !r->has_args)
        rs_json_put_integer(&own, "is_bridge", 1);
    if (r->fsdp.weights.count > 0)
        rs_json_put_integer(&own, "is_fsdp", 1);
    if (needs_model_space(r))
        rs_json_put_integer(&own, "needs_model_space", 1);
    if (r->metadata->holds_remainders)
        rs_json_put_integer(&own, "holds_remainders", 1);
    RS_TRY(read_train_state(&own, r));
    RS_TRY(read_schedule(&own, r));
    if (!rs_py_is_none(rs_py_get(r->state, operations)))
        RS_TRY(rs_torch_put_plain(&own, operations, r->metadata, &r->common,
                                  rs_py_get(r->state, operations), r->err));
    rs_json_end_object(&own);
    return rs_torch_keep_own(r->metadata, &own, r->err);
}
