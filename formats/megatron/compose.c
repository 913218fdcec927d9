/* The common state of a Megatron checkpoint whose source another framework saved. */
#include "write.h"

#include "tensor/optimizers.h"

#include <math.h>

/* Megatron gives Muon every matrix but the embedding and the head, and Adam all the rest. */
static rs_status check_members(const rs_megatron_writer *w, int momentum) {
    const rs_plan *target = w->target;
    RS_EACH (shard, target->metadata.layout.shards) {
        const rs_param *param = rs_shard_param(shard, &target->metadata.model);
        bool is_muons = momentum >= 0 && shard->shape.ndim == 2 && !param->is_vocabulary;
        if (!rs_param_is_trained(param) ||
            (is_muons ? rs_param_has(param, momentum) && !rs_param_has(param, RS_MOMENT2)
                      : rs_param_has(param, RS_MOMENT1) && rs_param_has(param, RS_MOMENT2)))
            continue;
        return rs_fail(w->err, RS_EUNSUPPORTED,
                       "the optimizer of %s has no %s for '%s', so Megatron could "
                       "not resume from it. To convert the weights, give --drop optimizer",
                       target->source->path, is_muons ? "Muon momentum" : "Adam moments",
                       param->name);
    }
    if (momentum >= 0 && w->has_expert_optimizer)
        return rs_fail(w->err, RS_EUNSUPPORTED,
                       "Muon's groups under Megatron's expert parallelism are not known; give --ep "
                       "1 and --tp %d, or --drop optimizer",
                       w->expert_tp);
    return RS_OK;
}

/* Megatron has a master for each parameter, and Adam's two moments or Muon's momentum. */
static rs_status fit_slots(const rs_megatron_writer *w) {
    rs_plan *target = w->target;
    rs_model *model = &target->metadata.model;
    rs_error *err = w->err;
    int momentum = w->has_muon ? rs_model_find_slot(model, "momentum_buffer") : -1;
    RS_TRY(check_members(w, momentum));
    for (int slot = RS_STANDARD_SLOTS; slot < model->slot_count; slot++) {
        bool is_held = false;
        RS_EACH (param, model->params) {
            if (slot == momentum && rs_megatron_takes_muon(param)) {
                param->slots[slot].dtype = RS_F32;
                continue;
            }
            is_held |= rs_param_has(param, slot);
            param->slots[slot] = (rs_slot){0};
        }
        if (is_held)
            RS_TRY(rs_plan_lose(target, model->slot_names[slot], err, "each parameter's %s",
                                model->slot_names[slot]));
    }
    return rs_torch_widen_state(target, err);
}

/* The name of an optimizer that has Adam's moments but makes another update of them, as the keys
 * of its group show; or NULL. Of PyTorch's, only Adam and AdamW have "amsgrad". */
static const char *other_algorithm(const json_object *group) {
    static const char *const signs[][2] = {
        {"momentum_decay", "NAdam"},
        {"max_coeff", "LAMB"},
        {"trust_clip", "LAMB"},
        {"grad_averaging", "LAMB or NovoGrad"},
    };
    const json_object *corrects = rs_json_get(group, "correct_bias");
    for (size_t i = 0; i < RS_COUNT(signs); i++)
        if (json_object_object_get_ex(group, signs[i][0], NULL))
            return signs[i][1];
    if (json_object_object_get_ex(group, "foreach", NULL) && !rs_json_get(group, "amsgrad"))
        return "RAdam";
    return corrects && !rs_json_is_true(corrects) ? "Adam without bias correction" : NULL;
}

/* Megatron's optimizer is AdamW, whatever the keys of a group say. */
static rs_status check_adamw(const rs_megatron_writer *w) {
    const json_object *saved = w->plan.groups.count > 0 ? w->target->source->run.groups : NULL;
    for (size_t i = 0; i < rs_json_length(saved); i++) {
        bool is_muons = rs_same(rs_run_group_kind(&w->target->source->run, i), RS_MUON);
        const char *algorithm = is_muons ? NULL : other_algorithm(rs_json_at(saved, i));
        if (is_muons && !w->plan.own)
            RS_TRY(rs_plan_lose(w->target, RS_STATE_ALGORITHM, w->err,
                                "the update rule of the source's Muon, as Megatron's scales its "
                                "updates otherwise, and takes the gate and up projections as one"));
        if (algorithm)
            return rs_plan_lose(
                w->target, RS_STATE_ALGORITHM, w->err,
                "the update rule of %s, as Megatron would go on from its moments with AdamW",
                algorithm);
    }
    RS_EACH (group, w->plan.groups) {
        const json_object *decouples = rs_json_get(group->settings, "decoupled_weight_decay");
        bool penalises = decouples && !rs_json_is_true(decouples) &&
                         json_object_get_double(rs_json_get(group->settings, "weight_decay")) != 0;
        if (penalises || rs_json_is_true(rs_json_get(group->settings, "maximize")))
            return rs_plan_lose(w->target, RS_MEGATRON_GROUPS, w->err,
                                "the optimizer's %s, as Megatron's is plain AdamW",
                                penalises ? "L2 penalty" : "maximize");
    }
    return RS_OK;
}

rs_status rs_megatron_plan_composed(rs_megatron_writer *w) {
    const rs_metadata *metadata = &w->target->metadata;
    RS_TRY(fit_slots(w));
    RS_TRY(rs_torch_make_plan(&w->plan, w->target, w->err));
    RS_TRY(check_adamw(w));
    w->is_distributed = w->plan.groups.count > 0;
    if (!w->is_distributed)
        return RS_OK;
    w->iteration = rs_run_loop_step(&metadata->run, RS_MEGATRON);
    return rs_arena_printf(&w->folder, w->scratch, w->err, "iter_%07" PRId64, w->iteration);
}

static double setting(const json_object *settings, const char *key, double otherwise) {
    const json_object *value = rs_json_get(settings, key);
    return value ? json_object_get_double(value) : otherwise;
}

static bool differ(const json_object *a, const json_object *b) {
    return setting(a, "lr", 0) != setting(b, "lr", 0) ||
           setting(a, "weight_decay", 0) != setting(b, "weight_decay", 0) ||
           setting(a, "eps", 0) != setting(b, "eps", 0) ||
           !json_object_equal(rs_json_get(a, "betas"), rs_json_get(b, "betas"));
}

/* The settings for Megatron's group with weight decay, or the one without: those of the source's
 * first group that has such a shard. Sets `is_mixed` if some shard had other settings, or if the
 * two groups need different rates, which Megatron's scheduler does not give. */
static const json_object *settings_for(bool *is_mixed, const rs_megatron_writer *w, bool decays,
                                       bool of_muon) {
    const json_object *of_all = w->plan.groups.items[0].settings;
    const json_object *first = NULL;
    RS_EACH (group, w->plan.groups) {
        RS_EACH (shard, group->shards) {
            bool is_muons = w->has_muon && rs_megatron_takes_muon(rs_plan_param(w->target, *shard));
            if (rs_megatron_decays(&w->target->metadata.layout.shards.items[*shard]) != decays ||
                is_muons != of_muon)
                continue;
            first = first ? first : group->settings;
            *is_mixed |= differ(first, group->settings);
        }
    }
    *is_mixed |= (!decays && setting(first, "weight_decay", 0) != 0) ||
                 (first && setting(first, "lr", 0) != setting(of_all, "lr", 0));
    return first ? first : of_all;
}

static double peak_rate(const json_object *settings) {
    return setting(settings, "max_lr", setting(settings, "initial_lr", setting(settings, "lr", 0)));
}

/* The loader matches groups to its own by the multipliers, the flags and the limits of the rate. */
static rs_status put_group(rs_text *pickle, rs_megatron_writer *w, const json_object *settings,
                           bool decays, bool is_expert, bool is_muons) {
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_real(pickle, "max_lr", peak_rate(settings));
    rs_pickle_key_real(pickle, "min_lr", 0);
    rs_pickle_key_real(pickle, "lr_mult", 1);
    rs_pickle_key_bool(pickle, "is_decoupled_lr", false);
    rs_pickle_key_bool(pickle, "is_dsa_indexer", false);
    rs_pickle_key_bool(pickle, "default_config", true);
    if (is_muons) { /* the rest are arguments of the job */
        rs_pickle_key_real(pickle, "lr", setting(settings, "lr", 0));
        rs_pickle_key_real(pickle, "momentum", setting(settings, "momentum", 0));
        rs_pickle_key_real(pickle, "weight_decay", setting(settings, "weight_decay", 0));
        rs_pickle_key_real(pickle, "min_lr", setting(settings, "min_lr", 0));
    } else {
        RS_TRY(rs_pickle_members(pickle, settings, w->err));
        rs_pickle_key_integer(pickle, "step", w->plan.adam_step);
    }
    if (w->has_muon && !is_muons)
        rs_pickle_key_string(pickle, "optimizer", "adam");
    rs_pickle_key_real(pickle, "wd_mult", decays);
    if (!decays)
        rs_pickle_key_real(pickle, "weight_decay", 0);
    rs_pickle_key_bool(pickle, "is_expert_parallel", is_expert);
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static rs_status put_optimizer(rs_text *pickle, rs_megatron_writer *w, bool is_expert,
                               bool is_muon) {
    bool is_mixed = false;
    rs_pickle_begin_dict(pickle);
    if (!is_muon)
        rs_pickle_key_string(pickle, "param_state_sharding_type", rs_megatron_sharding_type(w));
    rs_pickle_string(pickle, "optimizer");
    rs_pickle_begin_dict(pickle);
    rs_pickle_string(pickle, "param_groups");
    rs_pickle_begin_list(pickle);
    RS_TRY(
        put_group(pickle, w, settings_for(&is_mixed, w, true, is_muon), true, is_expert, is_muon));
    /* Older loaders match the groups by position, so they must get no spare one. */
    if (!is_muon && !(is_expert && w->is_model_space && !w->has_expert_biases))
        RS_TRY(put_group(pickle, w, settings_for(&is_mixed, w, false, false), false, is_expert,
                         false));
    rs_pickle_end_list(pickle);
    rs_pickle_end_dict(pickle);
    rs_pickle_end_dict(pickle);
    if (!is_mixed || is_expert)
        return RS_OK;
    return rs_plan_lose(w->target, RS_MEGATRON_GROUPS, w->err,
                        "some parameters' own rate or weight decay, as Megatron has one group "
                        "for matrices and one without decay for vectors");
}

/* In samples, or 0 if nothing gives it: the source's, or else that of the job of --like. */
static int64_t global_batch(const rs_megatron_writer *w) {
    const rs_run_state *run = &w->target->metadata.run;
    int64_t batch = 0;
    RS_JSON_EACH (own, run->by_format)
        if (rs_json_integer(&batch, rs_json_get(own.value, "global_batch_size")) && batch > 0)
            return batch;
    if (run->consumed_samples > 0 && w->iteration > 0 && run->consumed_samples % w->iteration == 0)
        return run->consumed_samples / w->iteration;
    return rs_megatron_own_count(w->target->reference, "global_batch_size");
}

static int64_t consumed_samples(const rs_megatron_writer *w) {
    int64_t samples = w->target->metadata.run.consumed_samples;
    if (samples != RS_UNKNOWN)
        return samples;
    if ((global_batch(w) == 0 && w->iteration > 0) ||
        __builtin_mul_overflow(global_batch(w), w->iteration, &samples))
        return RS_UNKNOWN;
    return samples;
}

/* Megatron insists on a schedule. The job must override all of a placeholder but its position. */
static rs_status put_scheduler(rs_text *pickle, rs_megatron_writer *w) {
    const json_object *carried = rs_json_get(w->plan.own, RS_MEGATRON_SCHEDULER);
    const json_object *settings = w->plan.groups.items[0].settings;
    rs_pickle_string(pickle, RS_MEGATRON_SCHEDULER);
    if (carried)
        return rs_pickle_json(pickle, carried, w->err);
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_real(pickle, "max_lr", peak_rate(settings));
    rs_pickle_key_real(pickle, "min_lr", setting(settings, "min_lr", 0));
    rs_pickle_key_integer(pickle, "lr_warmup_steps", 0);
    rs_pickle_key_string(pickle, "lr_decay_style", "constant");
    rs_pickle_key_integer(pickle, "lr_decay_steps", 1);
    rs_pickle_key_real(pickle, "start_wd", setting(settings, "weight_decay", 0));
    rs_pickle_key_real(pickle, "end_wd", setting(settings, "weight_decay", 0));
    rs_pickle_key_string(pickle, "wd_incr_style", "constant");
    rs_pickle_key_integer(pickle, "wd_incr_steps", 1);
    rs_pickle_key_integer(pickle, "num_steps",
                          consumed_samples(w) == RS_UNKNOWN ? 0 : consumed_samples(w));
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static rs_torch_writer begin_dict(rs_megatron_writer *w, size_t file) {
    rs_torch_writer out = rs_torch_begin(w->target, file, w->scratch);
    rs_pickle_begin_dict(&out.pickle);
    return out;
}

static double operations(const rs_megatron_writer *w) {
    return setting(rs_json_get(w->target->metadata.run.by_format, RS_MEGATRON),
                   "num_floating_point_operations_so_far", 0);
}

static rs_status write_common(rs_megatron_writer *w) {
    size_t common;
    RS_TRY(rs_megatron_add_file(&common, w, RS_MEGATRON_COMMON));
    rs_torch_writer file = begin_dict(w, common);
    rs_text *pickle = &file.pickle;
    rs_pickle_key_real(pickle, "checkpoint_version", 3);
    rs_pickle_key_integer(pickle, "iteration", w->iteration);
    rs_pickle_key_real(pickle, "num_floating_point_operations_so_far", operations(w));
    rs_pickle_string(pickle, "content_metadata");
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_string(pickle, "distrib_optim_sharding_type", rs_megatron_sharding_type(w));
    rs_pickle_key_bool(pickle, "singleton_local_shards", false);
    rs_pickle_key_bool(pickle, "chained_optim_avoid_prefix", !w->is_model_space);
    rs_pickle_end_dict(pickle);
    if (w->plan.groups.count > 0) {
        rs_pickle_string(pickle, "optimizer");
        if (!w->has_expert_optimizer && !w->has_muon) {
            RS_TRY(put_optimizer(pickle, w, false, false));
        } else { /* Muon comes before Adam, and the experts' optimizer after the others' */
            rs_pickle_begin_dict(pickle);
            for (int index = 0; index < RS_MEGATRON_MOST_OPTIMIZERS; index++) {
                rs_pickle_integer(pickle, index);
                RS_TRY(put_optimizer(pickle, w, index == 1 && !w->has_muon,
                                     index == 0 && w->has_muon));
            }
            rs_pickle_end_dict(pickle);
        }
        RS_TRY(put_scheduler(pickle, w));
    }
    rs_pickle_end_dict(pickle);
    return rs_torch_finish(&file, w->err);
}

/* Older releases of Megatron-Bridge ask for three switches too, which a job sets as it starts. */
static rs_status put_train_state(rs_megatron_writer *w, size_t index) {
    union {
        double real;
        uint64_t bits;
    } done = {operations(w)};
    const struct {
        const char *key;
        rs_dtype dtype;
        uint64_t bits;
    } counts[] = {
        {"step", RS_I64, w->iteration},
        {"consumed_train_samples", RS_I64,
         consumed_samples(w) == RS_UNKNOWN ? 0 : consumed_samples(w)},
        {"skipped_train_samples", RS_I64,
         rs_megatron_own_count(&w->target->metadata, "skipped_train_samples")},
        {"consumed_valid_samples", RS_I64,
         rs_megatron_own_count(&w->target->metadata, "consumed_valid_samples")},
        {"floating_point_operations_so_far", RS_F64, done.bits},
        {"do_train", RS_BOOL, false},
        {"do_valid", RS_BOOL, false},
        {"do_test", RS_BOOL, false},
    };
    rs_torch_writer file = begin_dict(w, index);
    for (size_t i = 0; i < RS_COUNT(counts) && (w->is_bridge || counts[i].dtype != RS_BOOL); i++) {
        rs_pickle_string(&file.pickle, counts[i].key);
        RS_TRY(rs_torch_put_scalar(&file, counts[i].dtype, counts[i].bits, w->err));
    }
    rs_pickle_end_dict(&file.pickle);
    return rs_torch_finish(&file, w->err);
}

/* The copy beside the iteration's folder is how Megatron-Bridge finds that folder. */
rs_status rs_megatron_write_train_state(rs_megatron_writer *w) {
    size_t file;
    bool is_unknown = consumed_samples(w) == RS_UNKNOWN;
    if (is_unknown && !w->is_bridge)
        return RS_OK;
    if (is_unknown && rs_megatron_own_count(w->target->reference, "is_bridge"))
        return rs_fail(
            w->err, RS_EUSAGE,
            "Megatron-Bridge needs the number of consumed samples, but neither %s nor %s "
            "records a global batch",
            w->target->source->path, w->target->reference->path);
    if (is_unknown)
        RS_TRY(rs_note_action(&w->target->report.notes, w->err,
                              "The source records no global batch, so the job will start its data "
                              "and its schedule from 0 samples. To go on from step %" PRId64
                              ", convert with --like a save of the job",
                              w->iteration));
    RS_TRY(rs_megatron_add_file(&file, w, RS_MEGATRON_TRAIN_STATE));
    RS_TRY(put_train_state(w, file));
    if (!w->is_bridge)
        return RS_OK;
    RS_TRY(rs_plan_add_file(&file, w->target, RS_MEGATRON_LATEST_TRAIN_STATE, w->err));
    return put_train_state(w, file);
}

/* Megatron's data and schedule both count samples. Where the source does not, the job can count
 * them from the step and its own batch. */
static rs_status report_data_position(rs_megatron_writer *w) {
    rs_text *flags = &w->target->report.resume_with;
    RS_TRY(rs_megatron_keep_batch(w, global_batch(w)));
    if (w->is_bridge)
        return RS_OK;
    if (consumed_samples(w) != RS_UNKNOWN)
        return rs_note_action(
            &w->target->report.notes, w->err,
            "Use a Megatron that reads train_state.pt, as Core 0.21 does: %" PRId64
            " samples are consumed, and an older one starts its data again",
            consumed_samples(w));
    rs_text_printf(flags, " --override-ckpt-iteration %" PRId64, w->iteration);
    return rs_note_action(&w->target->report.notes, w->err,
                          "Give the job the source's --global-batch-size, which is not recorded: "
                          "--override-ckpt-iteration counts the consumed samples from it. Remove "
                          "that flag once the job has saved");
}

static void report_muon_flags(rs_megatron_writer *w) {
    const json_object *muon = settings_for(&(bool){false}, w, true, true);
    rs_text_printf(&w->target->report.resume_with,
                   w->is_bridge ? " optimizer.optimizer=muon" : " --optimizer muon");
    double steps = setting(muon, "ns_steps", setting(muon, "num_ns_steps", 0));
    if (steps > 0)
        rs_megatron_ask(w, "--muon-num-ns-steps", "optimizer.muon_num_ns_steps", steps);
    if (rs_json_is_true(rs_json_get(muon, "nesterov")))
        rs_megatron_ask_switch(w, "--muon-nesterov", "optimizer.muon_nesterov");
}

static rs_status report_optimizer_flags(rs_megatron_writer *w) {
    const json_object *settings = w->plan.groups.items[0].settings;
    rs_megatron_ask(w, "--lr", "optimizer.lr", peak_rate(settings));
    rs_megatron_ask(w, "--min-lr", "optimizer.min_lr", setting(settings, "min_lr", 0));
    if (w->has_muon)
        report_muon_flags(w);
    if (rs_json_get(w->plan.own, RS_MEGATRON_SCHEDULER))
        return RS_OK;
    double decay = setting(settings_for(&(bool){false}, w, true, false), "weight_decay", 0);
    rs_megatron_ask(w, "--weight-decay", "scheduler.start_weight_decay", decay);
    rs_megatron_ask(w, NULL, "scheduler.end_weight_decay", decay);
    rs_megatron_ask_switch(w, "--override-opt-param-scheduler",
                           "scheduler.override_opt_param_scheduler");
    const rs_run_state *run = &w->target->metadata.run;
    if (run->scheduler && isnan(run->learning_rate) && !rs_json_get(settings, "max_lr"))
        RS_TRY(rs_note_action(&w->target->report.notes, w->err,
                              "The source records only its current rate, which --lr has. If its "
                              "schedule's peak is another, convert with --settings lr=PEAK"));
    return rs_note_action(&w->target->report.notes, w->err,
                          "Give the job the source's schedule, with --lr-decay-style and the "
                          "warm-up, so that its rate is %.6g here%s",
                          setting(settings, "lr", 0),
                          rs_json_get(settings, "min_lr")
                              ? ""
                              : ". Megatron finds its groups by --lr and --min-lr, so if that "
                                "needs others, convert with --like a checkpoint of the job");
}

rs_status rs_megatron_write_composed(rs_megatron_writer *w) {
    RS_TRY(write_common(w));
    RS_TRY(w->is_bridge ? rs_megatron_write_run_config(w) : rs_megatron_place_layers(w, NULL));
    if (!w->is_distributed)
        return RS_OK;
    RS_TRY(rs_megatron_write_train_state(w));
    RS_TRY(report_optimizer_flags(w));
    return report_data_position(w);
}
