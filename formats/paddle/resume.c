/* The arguments of the job that a target is for: printed as flags, and put into training_args.bin.
 */
#include "saved.h"

#include "family/adapters.h"

#include <math.h>
#include <stdio.h>

static bool is_hybrid(const rs_flags *flags) {
    return rs_same(flags->target->metadata.format, RS_PADDLE);
}

/* ---- The job's degrees. ---- */

static int first_of(int asked, int saved, int otherwise) {
    return asked > 0 ? asked : saved > 0 ? saved : otherwise;
}

/* Unified and flex files are cut by their loader, so the job has the degrees that were asked for,
 * and else those of the job that it follows. */
static void choose_loader_degrees(rs_flags *flags, const rs_paddle_job *old) {
    const rs_plan *target = flags->target;
    const rs_topology *asked = &target->request->topology;
    const rs_topology *before = &target->reference->layout.topology;
    rs_topology *job = &flags->job;
    bool is_same_format = rs_same(target->source->format, target->metadata.format);
    if (!rs_same(target->metadata.format, RS_FLEX))
        job->tp = asked->tp;
    job->pp = first_of(asked->pp, is_same_format ? old->degrees[RS_AXIS_PP] : 0, 0);
    job->sharding = first_of(asked->sharding, old->degrees[RS_AXIS_SHARD], before->sharding);
    /* PaddleFormers 1.x divides the experts within the sharding group, not among replicas. */
    bool replicas_hold_experts = flags->trainer != RS_FORMERS_1;
    job->dp = first_of(asked->dp, replicas_hold_experts ? asked->ep : asked->ep > 0,
                       before->dp * before->ep);
    int strategy = first_of(target->request->strategy, old->strategy, 0);
    flags->knows_strategy = strategy > 0;
    job->strategy = strategy > 0 ? strategy - 1 : RS_V1;
    job->bucket_bytes = RS_DEFAULT_BUCKET_BYTES;
    job->overlap = false;
}

/* Replicas write no files, so only the source's arguments show them. They stay as long as the
 * sharding does. */
static void choose_job(rs_flags *flags) {
    const rs_plan *target = flags->target;
    const rs_saved *saved = rs_source_saved(target);
    const rs_paddle_job *old = saved ? &saved->job : &(rs_paddle_job){0};
    rs_topology *job = &flags->job;
    *job = target->metadata.layout.topology;
    flags->knows_strategy = true;
    if (!is_hybrid(flags))
        choose_loader_degrees(flags, old);
    if (!target->request->topology.dp && !target->request->topology.ep && job->dp == 1 &&
        job->sharding == first_of(old->degrees[RS_AXIS_SHARD], 0, 1))
        job->dp = first_of(old->degrees[RS_AXIS_MOE], 0, 1);
    if (job->ep > 1)
        job->dp = job->ep;
    if (!is_hybrid(flags) && !rs_paddle_resumes(target))
        job->sharding = first_of(target->request->topology.sharding, 0, 1);
    if (target->request->job.leaves_ranks_open)
        job->sharding = target->request->topology.sharding;
}

/* ---- Flags. ---- */

rs_status rs_flags_set_word(rs_flags *flags, const char *name, const char *word, bool is_on,
                            rs_error *err) {
    const rs_metadata *metadata = &flags->target->metadata;
    const char *old = rs_json_string(rs_paddle_argument(metadata, name));
    bool keeps_others = old && rs_saved_by_same_trainer(flags->target);
    rs_text words = {.arena = metadata->arena};
    for (const char *at = keeps_others ? old : ""; *at; at += strspn(at, " ,")) {
        int length = (int)strcspn(at, " ,");
        if (length > 0 && ((size_t)length != strlen(word) || !rs_starts_with(at, word)))
            rs_text_printf(&words, "%s%.*s", words.size ? " " : "", length, at);
        at += length;
    }
    if (is_on)
        rs_text_printf(&words, "%s%s", words.size ? " " : "", word);
    bool is_unchanged = keeps_others && (strstr(old, word) != NULL) == is_on;
    rs_json_put_string(is_on ? &flags->given : &flags->implied, name,
                       is_unchanged ? old : rs_text_string(&words));
    return rs_text_check(&words, err);
}

static rs_status add_sharding(rs_flags *flags, bool has_new_names, rs_error *err) {
    const rs_topology *job = &flags->job;
    const char *degree = rs_degree_names[RS_AXIS_SHARD][has_new_names];
    bool splits = job->strategy == RS_V2;
    if (job->sharding == 0)
        return RS_OK;
    if (job->sharding == 1) {
        rs_json_put_string(&flags->implied, "sharding", NULL);
        rs_json_put_integer(&flags->implied, degree, 1);
        return RS_OK;
    }
    rs_json_put_string(&flags->given, "sharding",
                       job->strategy <= RS_V2 ? "stage1" : rs_strategy_names[job->strategy]);
    rs_json_put_integer(&flags->given, degree, job->sharding);
    if (!flags->knows_strategy)
        return RS_OK;
    if (has_new_names)
        rs_json_put_bool(&flags->given, "split_param", splits);
    else
        RS_TRY(rs_flags_set_word(flags, "sharding_parallel_config", "split_param", splits, err));
    if (splits)
        rs_json_put_bool(&flags->given, "amp_master_grad", true);
    return RS_OK;
}

static rs_status add_degrees(rs_flags *flags, rs_error *err) {
    const rs_topology *job = &flags->job;
    bool has_new_names = flags->trainer == RS_FORMERS_1;
    if (job->tp > 0)
        rs_json_put_integer(&flags->given, rs_degree_names[RS_AXIS_TP][has_new_names], job->tp);
    if (job->pp > 0)
        rs_json_put_integer(&flags->given, rs_degree_names[RS_AXIS_PP][has_new_names], job->pp);
    rs_json_put_integer(
        job->vpp > 1 ? &flags->given : &flags->implied,
        has_new_names ? "virtual_pipeline_model_parallel_size" : "virtual_pp_degree", job->vpp);
    if (is_hybrid(flags))
        rs_json_put_bool(job->ep > 1 ? &flags->given : &flags->implied, "use_expert_parallel",
                         job->ep > 1);
    int ep = flags->target->request->topology.ep;
    if (!is_hybrid(flags) && has_new_names && ep > 0) {
        rs_json_writer *json = ep > 1 ? &flags->given : &flags->implied;
        rs_json_put_bool(json, "use_expert_parallel", ep > 1);
        rs_json_put_integer(json, RS_EXPERT_DEGREE, ep);
    }
    rs_json_put_integer(&flags->implied, rs_degree_names[RS_AXIS_MOE][has_new_names], job->dp);
    if (job->tp > 1 || job->pp > 1 || job->sharding > 1)
        rs_json_put_bool(&flags->implied, "use_hybrid_parallel", true);
    return add_sharding(flags, has_new_names, err);
}

static void add_switch(rs_flags *flags, const char *name, bool is_on) {
    rs_json_put_bool(is_on ? &flags->given : &flags->implied, name, is_on);
}

static void add_model(rs_flags *flags) {
    const rs_metadata *metadata = &flags->target->metadata;
    const rs_variant *variant = &metadata->layout.variant;
    rs_dtype dtype = rs_main_dtype(&metadata->model);
    if (dtype == RS_BF16 || dtype == RS_F16) {
        add_switch(flags, "bf16", dtype == RS_BF16);
        add_switch(flags, "fp16", dtype == RS_F16);
        rs_json_put_string(&flags->given, "fp16_opt_level", "O2");
    } else if (flags->target->request->dtype != RS_NO_DTYPE) {
        rs_json_put_string(&flags->implied, "fp16_opt_level", "O1");
    }
    add_switch(flags, "fuse_attention_qkv", variant->fuse_qkv);
    add_switch(flags, "fuse_attention_ffn", variant->fuse_ffn);
    if (is_hybrid(flags))
        add_switch(flags, "sequence_parallel",
                   rs_is_sequence_parallel(&metadata->layout) && metadata->layout.topology.tp > 1);
}

rs_status rs_flags_begin(rs_flags *out, rs_plan *target, rs_error *err) {
    const char *format = target->metadata.format;
    *out = (rs_flags){
        .target = target,
        .trainer = rs_target_trainer(target),
        .given = {.arena = target->metadata.arena},
        .implied = {.arena = target->metadata.arena},
    };
    rs_json_begin_object(&out->given, NULL);
    rs_json_begin_object(&out->implied, NULL);
    choose_job(out);
    if (is_hybrid(out) && !rs_paddle_resumes(target)) /* or only the config is taken */
        rs_json_put_bool(&out->given, "continue_training", true);
    if (out->trainer == RS_PADDLENLP || (is_hybrid(out) && out->trainer == RS_FORMERS_0))
        rs_json_put_bool(&out->given, "unified_checkpoint", !is_hybrid(out));
    else
        rs_json_put_string(&out->given, "load_checkpoint_format",
                           is_hybrid(out)             ? "sharding_io"
                           : rs_same(format, RS_FLEX) ? "flex_checkpoint"
                                                      : "unified_checkpoint");
    RS_TRY(add_degrees(out, err));
    add_model(out);
    return RS_OK;
}

/* ---- The optimizer's settings, and the files beside the tensors. ---- */

/* The job's file decides, unless --settings has overridden it. */
static void add_setting(rs_flags *flags, const char *name, double value, rs_setting of_file,
                        rs_setting asked) {
    if (of_file.is_given && !asked.is_given)
        value = of_file.value;
    if (!isnan(value))
        rs_json_put_real(&flags->given, name, value);
}

/* Whether groups differ in more than the usual exemption from weight decay, or are not AdamW's. */
static bool has_own_groups(const rs_run_state *run) {
    static const char *const keys[] = {"lr", "betas", "eps"};
    for (size_t i = 0; i < rs_json_length(run->groups); i++) {
        const json_object *group = rs_json_at(run->groups, i);
        double decay = json_object_get_double(rs_json_get(group, "weight_decay"));
        for (size_t key = 0; key < RS_COUNT(keys); key++)
            if (!json_object_equal(rs_json_get(group, keys[key]),
                                   rs_json_get(rs_json_at(run->groups, 0), keys[key])))
                return true;
        const json_object *is_decoupled = rs_json_get(group, "decoupled_weight_decay");
        if (rs_json_is_true(rs_json_get(group, "maximize")) ||
            (decay != 0 &&
             (decay != run->weight_decay || (is_decoupled && !rs_json_is_true(is_decoupled)))))
            return true;
    }
    return false;
}

/* PyTorch's frameworks load their optimizer's settings, and Paddle takes them from its flags. */
static rs_status add_settings(rs_flags *flags, rs_error *err) {
    rs_metadata *metadata = &flags->target->metadata;
    const rs_run_state *run = &metadata->run;
    if (rs_metadata_state(flags->target->source, RS_STATE_QUANTISED_MOMENTS) &&
        !rs_plan_keeps(flags->target, RS_STATE_QUANTISED_MOMENTS))
        RS_TRY(rs_note_action(&flags->target->report.notes, err,
                              "there are masters but no moments, which the Trainer's optimizer "
                              "does not load: give the job --ignore_load_lr_and_optim true"));
    if (rs_run_has_optimizer(run, RS_ADAM_MINI))
        rs_json_put_string(&flags->given, "optim", RS_ADAM_MINI);
    const rs_request *request = flags->target->request;
    const rs_settings *file = &request->job.settings;
    const rs_settings *asked = &request->settings;
    if (!run->groups && !request->job.file)
        return RS_OK;
    add_setting(flags, "learning_rate", run->learning_rate, file->lr, asked->lr);
    add_setting(flags, "adam_beta1", run->beta1, file->beta1, asked->beta1);
    add_setting(flags, "adam_beta2", run->beta2, file->beta2, asked->beta2);
    add_setting(flags, "adam_epsilon", run->epsilon, file->epsilon, asked->epsilon);
    add_setting(flags, "weight_decay", run->weight_decay, file->weight_decay, asked->weight_decay);
    if (!run->groups)
        return RS_OK;
    if (has_own_groups(run))
        RS_TRY(rs_note_action(&flags->target->report.notes, err,
                              "give the job an optimizer with the source's %zu parameter group(s), "
                              "which reshard.json lists: the Trainer's own AdamW has other "
                              "settings, and Paddle's files have no place for them",
                              rs_json_length(run->groups)));
    return rs_note_action(&flags->target->report.notes, err,
                          "give the job the run's schedule (--lr_scheduler_type, --warmup_steps, "
                          "--max_steps): Paddle loads only its step and its present rate, %g",
                          rs_run_state_current_rate(run));
}

static void print_flags(rs_plan *target, const json_object *given) {
    rs_text *line = &target->report.resume_with;
    const char *start =
        rs_model_omits_base(&target->metadata.model) ? "--lora_path" : "--model_name_or_path";
    /* The unified loader fails on an optimizer without tensors, as before the first step. */
    bool starts_afresh = rs_same(target->metadata.format, RS_UNIFIED) &&
                         rs_paddle_resumes(target) && !rs_model_is_trained(&target->metadata.model);
    rs_text_printf(line, "%s ",
                   rs_paddle_resumes(target) && !starts_afresh ? "--resume_from_checkpoint"
                                                               : start);
    rs_text_shell_word(line, target->metadata.path);
    if (starts_afresh)
        rs_text_printf(line, " --continue_training true");
    RS_JSON_EACH (flag, given) {
        rs_text_printf(line, " --%s ", flag.key);
        if (rs_json_string(flag.value))
            rs_text_shell_word(line, rs_json_string(flag.value));
        else
            rs_json_put_value(&(rs_json_writer){.text = line}, NULL, flag.value);
    }
}

/* Each rank that writes optimizer state leaves one, which some launchers wait for. */
static rs_status plan_signals(rs_flags *flags, rs_error *err) {
    rs_plan *target = flags->target;
    const rs_saved *saved = rs_source_saved(target);
    const rs_topology *job = &flags->job;
    if (!saved || !saved->has_signals || !rs_paddle_resumes(target) ||
        !rs_same(target->source->format, target->metadata.format))
        return RS_OK;
    uint64_t ranks = (uint64_t)first_of(job->tp, saved->job.degrees[RS_AXIS_TP], 1) *
                     first_of(job->pp, 0, 1) * first_of(job->sharding, 0, 1) * job->ep;
    for (uint64_t rank = 0; rank < rs_min(ranks, RS_MAX_RANKS); rank++) {
        rs_label name;
        size_t file;
        snprintf(name.text, sizeof name.text, RS_SIGNAL_PREFIX "%" PRIu64, rank);
        RS_TRY(rs_plan_add_file(&file, target, name.text, err));
        rs_text_printf(&target->file_plans.items[file]->literal, "1");
    }
    return RS_OK;
}

rs_status rs_flags_finish(rs_flags *flags, rs_error *err) {
    rs_plan *target = flags->target;
    json_object *given;
    json_object *all;
    RS_TRY(rs_paddle_plan_side_files(target, err));
    if (rs_paddle_resumes(target)) {
        RS_TRY(rs_flags_keep_batch(flags, err));
        RS_TRY(add_settings(flags, err));
        RS_TRY(rs_clip_plan(flags, err));
    }
    rs_json_end_object(&flags->given);
    RS_TRY(rs_json_tree(&given, &flags->given, err));
    print_flags(target, given);
    RS_JSON_EACH (flag, given)
        rs_json_put_value(&flags->implied, flag.key, flag.value);
    rs_json_end_object(&flags->implied);
    RS_TRY(rs_json_tree(&all, &flags->implied, err));
    RS_TRY_IN_SCRATCH(scratch, rs_paddle_plan_arguments(target, all, &scratch, err));
    RS_TRY(plan_signals(flags, err));
    return rs_plan_carry_attachments(target, err);
}
