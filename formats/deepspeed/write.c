/* Planning the files that a DeepSpeed job's own ranks would write. Its loader copies flat buffers
 * by position, so the groups and their order must be the job's. */
#include "write.h"

#include "store/folder.h"

#include <math.h>

#define ALIGNMENT_BYTES 16

/* ---- The source's job. ---- */

static int64_t integer_in(const json_object *object, const char *key, int64_t otherwise) {
    int64_t value;
    bool is_given = rs_json_integer(&value, rs_json_get(object, key));
    return is_given && value >= 0 && value <= INT32_MAX ? value : otherwise;
}

/* The tag and the tree are those of one step, and do not fit a run that has gone on since. */
static rs_status find_source_job(rs_zero_writer *w) {
    const rs_metadata *source = w->target->source;
    int64_t step = source->run.step;
    w->own = rs_json_get(source->run.by_format, w->target->metadata.format);
    w->old_stage = -1;
    rs_json_integer(&step, rs_json_get(w->own, "step"));
    if (step != source->run.step)
        return RS_OK;
    w->tag = rs_json_string(rs_json_get(w->own, "tag"));
    w->tag = w->tag && rs_path_is_confined(w->tag) ? w->tag : NULL;
    RS_TRY(rs_zero_find_tree(&w->tree, source, w->arena, w->err));
    if (!w->tree)
        return RS_OK;
    w->model = w->tree->models.items[0].root;
    w->old_stage = (int)integer_in(w->own, "stage", 0);
    w->old_ranks = (int)integer_in(w->own, "ranks", 0);
    w->old_dtype = rs_dtype_parse(rs_json_string(rs_json_get(w->own, "dtype")), RS_SPELL_SHORT);
    return RS_OK;
}

/* The target is for the tool of --like, or else for the source's. Each tool needs its own tag. */
static rs_status choose_tool(rs_zero_writer *w) {
    rs_plan *target = w->target;
    const rs_tool *old;
    if (target->drops_training)
        return RS_OK;
    RS_TRY(rs_tool_find(&old, target->source, target->scratch, w->err));
    RS_TRY(rs_tool_find(&w->tool, target->reference, target->scratch, w->err));
    if (!w->tool)
        return RS_OK;
    w->changes_tool = old != w->tool;
    w->tag = w->changes_tool || !w->tag ? w->tool->zero_tag : w->tag;
    target->metadata.subformat = w->tool->name;
    return RS_OK;
}

/* Widens state from elsewhere to fp32. The state of the same job keeps its types, and its settings
 * are copied from the tree, so they need not be plain data. */
static rs_status plan_slots(rs_zero_writer *w) {
    rs_plan *target = w->target;
    bool is_own_job = w->tree && target->reference == target->source;
    const rs_extra_state *settings = rs_metadata_state(target->source, "settings");
    if (settings && !is_own_job && rs_plan_keeps(target, settings->name))
        RS_TRY(rs_plan_lose(target, settings->name, w->err, "%s", settings->what));
    if (w->stage == 0)
        return RS_OK;
    /* An fp32 job's flat buffers hold its weights. Its groups tell which, even after a conversion
     * to a format that has no place for masters without moments. */
    rs_metadata *metadata = &target->metadata;
    for (size_t group = 0; w->own && group < rs_json_length(metadata->run.groups); group++) {
        const json_object *names = rs_json_get(rs_json_at(metadata->run.groups, group), "params");
        for (size_t i = 0; i < rs_json_length(names); i++) {
            const char *name = rs_json_string(rs_json_at(names, i));
            size_t index = name ? rs_map_get(&metadata->model.by_name, name) : RS_NONE;
            rs_param *param = index == RS_NONE ? NULL : &metadata->model.params.items[index];
            if (param && !rs_param_has(param, RS_MASTER))
                param->slots[RS_MASTER] = param->slots[RS_WEIGHT];
        }
    }
    return is_own_job && w->old_stage > 0 ? RS_OK : rs_torch_widen_state(target, w->err);
}

/* ---- The target's job. ---- */

/* On one rank the topology has no strategy, but the files still differ by stage. A job without ZeRO
 * stays so, unless it is given ranks or a stage. */
static rs_status choose_stage(rs_zero_writer *w) {
    const rs_request *request = w->target->request;
    const rs_metadata *reference = w->target->reference;
    rs_topology *topology = &w->target->metadata.layout.topology;
    bool is_inherited = !request->strategy && reference == w->target->source && w->tree;
    if (request->topology.dp > 1)
        return rs_fail(w->err, RS_EUSAGE,
                       "every data-parallel rank of ZeRO holds a partition; give --sharding %d in "
                       "place of --dp",
                       request->topology.dp * topology->sharding);
    if (request->strategy)
        topology->strategy = request->strategy - 1;
    else if (rs_same(reference->format, w->target->metadata.format))
        topology->strategy = reference->layout.topology.strategy;
    else if (is_inherited)
        topology->strategy = w->old_stage == 3 ? RS_STAGE3 : w->old_stage == 2 ? RS_STAGE2 : RS_V1;
    topology->dp = 1;
    if (w->own && w->target->metadata.run.groups && request->topology.sharding)
        topology->sharding = request->topology.sharding;
    w->ranks = topology->sharding;
    w->stage = topology->strategy == RS_STAGE3 ? 3 : topology->strategy == RS_STAGE2 ? 2 : 1;
    if (is_inherited && w->old_stage == 0 && w->ranks == 1 && request->dtype == RS_NO_DTYPE)
        w->stage = 0;
    return RS_OK;
}

/* DeepSpeed removes the empty groups of an optimizer that it is given. */
static void prune_groups(rs_zero_writer *w) {
    size_t count = 0;
    bool has_members = false;
    RS_EACH (group, w->plan.groups) {
        has_members |= group->shards.count > 0;
        if (group->shards.count > 0 || w->plan.job)
            w->plan.groups.items[count++] = *group;
    }
    w->plan.groups.count = has_members ? count : 0;
    w->stage = has_members ? w->stage : 0;
    if (w->stage < 2)
        w->target->metadata.layout.topology.strategy = RS_V1;
}

/* Chooses the weights' type, and the settings that shape the flat buffers. */
static void choose_settings(rs_zero_writer *w) {
    const json_object *job = w->plan.job;
    const rs_model *model = &w->target->metadata.model;
    bool has_groups = w->stage == 1 || w->stage == 2;
    w->dtype = rs_main_dtype(model);
    RS_EACH (param, model->params) {
        if (rs_param_is_trained(param) && w->own) {
            w->dtype = param->slots[RS_WEIGHT].dtype;
            break;
        }
    }
    w->is_round_robin = has_groups && rs_json_is_true(rs_json_get(job, "round_robin_gradients"));
    w->is_aligned = has_groups && rs_json_is_true(rs_json_get(job, "parameter_alignment"));
    w->sub_group_size = RS_ZERO_DEFAULT_SUB_GROUP_SIZE;
    rs_json_integer(&w->sub_group_size, rs_json_get(job, "sub_group_size"));
    const rs_py *state =
        w->tree ? rs_py_get(w->tree->optimizer.root, "optimizer_state_dict") : NULL;
    w->is_bf16_optimizer = state && !rs_py_get(state, "zero_stage") && w->stage == 1 &&
                           w->dtype == w->old_dtype && w->target->reference == w->target->source;
    w->keeps_scaler = rs_py_get(state, "loss_scaler") &&
                      (w->dtype == RS_F16) == (w->old_dtype == RS_F16) &&
                      rs_plan_keeps(w->target, RS_ZERO_SCALER);
}

/* Loading replaces the job's scaler. Below stage 3 the files can go without one. */
static rs_status choose_scaler(rs_zero_writer *w) {
    rs_plan *target = w->target;
    if (w->dtype != RS_F16 || w->stage == 0 || w->keeps_scaler)
        return RS_OK;
    if (rs_plan_keeps(target, RS_ZERO_SCALER))
        w->scaler = rs_json_get(w->plan.own, "loss_scaler");
    if (!w->scaler && w->old_stage == 0 && rs_metadata_state(target->source, RS_ZERO_SCALER))
        RS_TRY(rs_plan_lose(target, RS_ZERO_SCALER, w->err,
                            "the loss scale, which ZeRO keeps in another form"));
    if (!w->scaler && target->reference != target->source)
        w->scaler = rs_json_get(w->plan.job, "loss_scaler");
    if (w->scaler || w->stage < 3)
        return RS_OK;
    /* Stage 3 needs one, so it gets the one that the job's config or DeepSpeed's defaults make. */
    const json_object *fp16 = rs_json_get(target->request->job.file, "fp16");
    int64_t hysteresis = integer_in(fp16, "hysteresis", 2);
    json_object *fresh;
    rs_json_writer json = {.arena = w->arena};
    rs_json_begin_object(&json, NULL);
    rs_json_put_real(&json, "cur_scale",
                     ldexp(1, (int)integer_in(fp16, "initial_scale_power", 16)));
    rs_json_put_integer(&json, "cur_iter", 0);
    rs_json_put_integer(&json, "last_overflow_iter", -1);
    rs_json_put_real(&json, "scale_factor", 2);
    rs_json_put_integer(&json, "scale_window", integer_in(fp16, "loss_scale_window", 1000));
    rs_json_put_integer(&json, "min_scale", integer_in(fp16, "min_loss_scale", 1));
    rs_json_put_integer(&json, "delayed_shift", hysteresis);
    rs_json_put_integer(&json, "cur_hysteresis", hysteresis);
    rs_json_put_bool(&json, "consecutive_hysteresis",
                     rs_json_is_true(rs_json_get(fp16, "consecutive_hysteresis")));
    rs_json_put_bool(&json, "raise_error_at_min_scale", true);
    rs_json_put_bool(&json, "dynamic", true);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&fresh, &json, w->err));
    w->scaler = fresh;
    bool is_dynamic = json_object_get_double(rs_json_get(fp16, "loss_scale")) == 0;
    const json_object *least = rs_json_get(fp16, "min_loss_scale");
    if (fp16 && is_dynamic && (!least || integer_in(fp16, "min_loss_scale", -1) >= 0))
        return RS_OK;
    return rs_plan_lose(target, RS_ZERO_SCALER, w->err,
                        "the job's own loss scaler, for which stage 3 would load DeepSpeed's "
                        "default one unless --like gives a checkpoint of the job");
}

/* ---- The batch. ---- */

/* Keeps the global batch, with a micro-batch that is no larger than it was. DeepSpeed never loads
 * the config in a checkpoint, so the job's own decides. A batch that the ranks cannot divide stays
 * on record for the next conversion, and no other is printed in its place. */
static rs_status choose_batch(rs_zero_writer *w) {
    const rs_run_state *run = &w->target->source->run;
    const json_object *record = rs_json_get(w->own, "global_batch_size") ? w->own : NULL;
    RS_JSON_EACH (other, run->by_format)
        if (!record && rs_json_get(other.value, "global_batch_size"))
            record = other.value;
    rs_zero_batch old = {.global = integer_in(record, "global_batch_size", 0),
                         .micro = integer_in(record, "micro_batch_size", 0)};
    /* If no reader recorded the batch, the samples for each step so far give it. */
    bool is_even = run->step > 0 && run->consumed_samples > 0 &&
                   run->consumed_samples % run->step == 0 &&
                   run->consumed_samples / run->step <= INT32_MAX;
    if (old.global == 0 && is_even)
        old.global = run->consumed_samples / run->step;
    if (w->stage > 0)
        RS_TRY(rs_job_adopt_batch(&old.global, &old.micro, w->target, w->ranks, w->err));
    if (old.global == 0 || w->stage == 0 ||
        (w->ranks == w->old_ranks && !w->target->request->job.file))
        return RS_OK;
    w->batch = (rs_zero_batch){.global = old.global, .is_indivisible = old.global % w->ranks != 0};
    if (w->batch.is_indivisible)
        return rs_note_action(
            &w->target->report.notes, w->err,
            "the run's global batch of %" PRId64
            " cannot be split among %d ranks. Choose a --sharding that divides it; any other batch "
            "in the job's config changes the run and its position in the data",
            old.global, w->ranks);
    int64_t per_rank = old.global / w->ranks;
    w->batch.micro = (int64_t)rs_min(old.micro, per_rank);
    while (w->batch.micro > 0 && per_rank % w->batch.micro != 0)
        w->batch.micro--;
    w->batch.accumulation = w->batch.micro > 0 ? per_rank / w->batch.micro : 0;
    return RS_OK;
}

/* ---- Flat buffers. ---- */

/* parameter_alignment pads each member but the last. */
uint64_t rs_zero_padded_size(const rs_zero_writer *w, const rs_zero_member *member) {
    if (w->stage == 3)
        return rs_divide_up(member->elements, w->ranks);
    bool is_padded = w->is_aligned && !member->is_last;
    return rs_round_up(member->elements, is_padded ? ALIGNMENT_BYTES / rs_dtype_size(w->dtype) : 1);
}

rs_zero_range rs_zero_member_range(const rs_zero_writer *w, const rs_zero_buffer_plan *buffer,
                                   const rs_zero_member *member, uint64_t start, int rank) {
    return rs_zero_group_range(start, member->elements, rs_zero_partition(buffer->total, w->ranks),
                               rank);
}

/* Adds a group's flat buffers. Stage 3 begins a new one at each sub_group_size, and stages 1 and 2
 * have one even for an empty group. */
static rs_status add_group(rs_zero_writer *w, const rs_torch_group *group) {
    size_t count = group->shards.count;
    size_t *order;
    rs_zero_buffer_plan buffer = {.group = group - w->plan.groups.items};
    RS_NEW(order, count + 1, w->arena, w->err);
    for (size_t i = 0; i < count; i++)
        order[w->is_round_robin ? rs_zero_round_robin(i, count, w->ranks) : i] =
            group->shards.items[i];
    for (size_t i = 0; i < count; i++) {
        const rs_shard *shard = &w->target->metadata.layout.shards.items[order[i]];
        rs_zero_member member = {.name = shard->name,
                                 .shard = order[i],
                                 .elements = rs_shape_elements(&shard->shape),
                                 .is_last = i + 1 == count};
        RS_PUSH(buffer.members, member, w->arena, w->err);
        buffer.total += rs_zero_padded_size(w, &member);
        if (member.is_last || w->stage == 0 ||
            (w->stage == 3 && buffer.total >= (uint64_t)w->sub_group_size)) {
            if (w->stage == 3)
                RS_NEW(buffer.partitions, RS_MAX_SLOTS, w->arena, w->err);
            RS_PUSH(w->buffers, buffer, w->arena, w->err);
            buffer = (rs_zero_buffer_plan){.group = buffer.group};
        }
    }
    if (count == 0 && (w->stage == 1 || w->stage == 2))
        RS_PUSH(w->buffers, buffer, w->arena, w->err);
    return RS_OK;
}

/* A buffer has one type for each slot, and no place for a parameter's own scalars. */
static rs_status check_uniform(rs_zero_writer *w, const rs_zero_buffer_plan *buffer) {
    const rs_model *model = &w->target->metadata.model;
    bool loses_steps = false;
    RS_EACH (member, buffer->members) {
        const rs_param *first = rs_plan_param(w->target, buffer->members.items[0].shard);
        const rs_param *param = rs_plan_param(w->target, member->shard);
        if (!loses_steps &&
            rs_torch_step_of(&w->plan, w->target, member->shard) !=
                rs_torch_step_of(&w->plan, w->target, buffer->members.items[0].shard)) {
            loses_steps = true;
            RS_TRY(rs_plan_lose(w->target, RS_STATE_STEP_COUNTS, w->err,
                                "the step count of '%s', which shares a flat buffer with '%s'",
                                param->name, first->name));
        }
        for (int slot = RS_MOMENT1; slot < model->slot_count; slot++) {
            bool is_tensor = rs_param_has_tensor(param, slot) || rs_param_has_tensor(first, slot);
            if (is_tensor && param->slots[slot].dtype != first->slots[slot].dtype)
                return rs_fail(w->err, RS_EUNSUPPORTED,
                               "'%s' and '%s' differ in their %s, so they cannot share a buffer",
                               first->name, param->name, model->slot_names[slot]);
            if (slot >= RS_STANDARD_SLOTS && param->slots[slot].is_scalar && param == first &&
                buffer == w->buffers.items)
                RS_TRY(rs_plan_lose(w->target, "optimizer-scalars", w->err, "each parameter's %s",
                                    model->slot_names[slot]));
        }
    }
    return RS_OK;
}

/* ---- Files. ---- */

static rs_status add_file(size_t *file, const rs_zero_writer *w, const char *name,
                          rs_arena *scratch) {
    RS_TRY(rs_arena_printf(&name, scratch, w->err, "%s/%s", w->tag, name));
    return rs_plan_add_file(file, w->target, name, w->err);
}

static rs_status plan_optimizer_file(const rs_zero_writer *w, int rank, rs_arena *scratch) {
    size_t index;
    RS_TRY(add_file(&index, w, rs_zero_optimizer_name(w->dtype == RS_BF16, rank).text, scratch));
    return rs_zero_fill_optimizer_file(w, index, rank, scratch);
}

/* Unless each rank has client state of its own, their model files differ only in tensor data. All
 * then use rank 0's literal bytes, which grow with the model. */
static rs_status plan_model_files(const rs_zero_writer *w, rs_arena *scratch) {
    rs_plan *target = w->target;
    size_t first_file = target->file_plans.count;
    size_t first_extent = target->metadata.extents.count;
    bool are_alike = w->stage == 3 && !(w->tree && w->tree->models.count > 1);
    for (int rank = 0; rank < (w->stage == 3 ? w->ranks : 1); rank++) {
        size_t index;
        RS_TRY(add_file(&index, w, rs_zero_model_name(w->stage == 3, rank).text, scratch));
        if (rank == 0 || !are_alike) {
            RS_TRY_IN_SCRATCH(pickle, rs_zero_fill_model_file(w, index, rank, &pickle));
            continue;
        }
        rs_file_plan shared = *target->file_plans.items[first_file];
        shared.name = target->file_plans.items[index]->name;
        *target->file_plans.items[index] = shared;
    }
    return are_alike ? rs_zero_repeat_model_extents(w, first_file, first_extent, scratch) : RS_OK;
}

/* Client state that differs between ranks fits only as many model files as the source has. Below
 * stage 3 there is one. */
static rs_status check_rank_state(const rs_zero_writer *w) {
    rs_plan *target = w->target;
    size_t files = w->stage == 3 ? w->ranks : 1;
    if (!w->tree || w->tree->models.count == 1 || w->tree->models.count == files ||
        !rs_plan_keeps(target, RS_ZERO_RANK_STATE))
        return RS_OK;
    const rs_extra_state *state = rs_metadata_state(target->source, RS_ZERO_RANK_STATE);
    if (state)
        return rs_plan_lose(target, state->name, w->err, "%s", state->what);
    return rs_note(
        &target->report.notes, w->err,
        "the random states in client_state belong to the old ranks, and are dealt to the "
        "new ones in turn");
}

/* ---- The report. ---- */

static void print_config(rs_text *text, const rs_zero_writer *w) {
    rs_text_printf(text, "{");
    if (w->batch.global > 0 && !w->batch.is_indivisible)
        rs_text_printf(text, "\"train_batch_size\": %" PRId64 ", ", w->batch.global);
    if (w->batch.micro > 0)
        rs_text_printf(text,
                       "\"train_micro_batch_size_per_gpu\": %" PRId64
                       ", \"gradient_accumulation_steps\": %" PRId64 ", ",
                       w->batch.micro, w->batch.accumulation);
    rs_text_printf(text, "\"zero_optimization\": {\"stage\": %d%s%s", w->stage,
                   w->is_round_robin ? ", \"round_robin_gradients\": true" : "",
                   w->is_aligned ? ", \"parameter_alignment\": true" : "");
    if (w->has_muon && w->stage == 3)
        rs_text_printf(text, ", \"reduce_scatter\": false");
    else if (w->has_muon && w->stage > 0)
        rs_text_printf(text, ", \"offload_optimizer\": {\"device\": \"%s\"}",
                       w->offloads_optimizer ? "cpu" : "none");
    if (w->stage == 3 && w->sub_group_size != RS_ZERO_DEFAULT_SUB_GROUP_SIZE)
        rs_text_printf(text, ", \"sub_group_size\": %" PRId64, w->sub_group_size);
    rs_text_printf(text, "}");
    if (w->dtype == RS_BF16 || w->dtype == RS_F16)
        rs_text_printf(text, ", \"%s\": {\"enabled\": true}", rs_dtype_name(w->dtype));
    rs_text_printf(text, "}");
}

static rs_status say_how_to_load(const rs_zero_writer *w) {
    rs_text *text = &w->target->report.resume_with;
    rs_metadata *metadata = &w->target->metadata;
    bool has_schedule = rs_json_get(rs_json_get(w->plan.own, "model_file"), "lr_scheduler") ||
                        (!rs_py_is_none(rs_py_get(w->model, "lr_scheduler")) &&
                         rs_plan_keeps(w->target, RS_ZERO_SCHEDULER));
    bool is_for_tool = w->tool && w->buffers.count > 0;
    if (is_for_tool) {
        rs_tool_say_resume(w->tool, w->target);
    } else {
        rs_text_printf(text, "engine.load_checkpoint(");
        rs_json_put_string(&(rs_json_writer){.text = text}, NULL, metadata->path);
    }
    if (w->buffers.count == 0) {
        rs_text_printf(text, ", load_module_only=True)  # below ZeRO stage 3");
        return RS_OK;
    }
    rs_text_printf(text, "%s  # on ",
                   is_for_tool    ? ""
                   : has_schedule ? ")"
                                  : ", load_lr_scheduler_states=False)");
    if (w->stage == 0)
        rs_text_printf(text, "any ranks, with ");
    else
        rs_text_printf(text, "%d rank(s), with ", w->ranks);
    print_config(text, w);
    if (w->plan.job)
        return RS_OK;
    return rs_note_action(
        &w->target->report.notes, w->err,
        "give the job's optimizer the same %zu group(s) in the same order, as "
        "DeepSpeed loads flat buffers by position; --like takes them from the job",
        w->plan.groups.count);
}

rs_status rs_zero_plan_layout(rs_plan *target, rs_error *err) {
    const rs_run_state *run = &target->metadata.run;
    rs_zero_writer *w;
    RS_NEW(w, 1, target->scratch, err);
    *w = (rs_zero_writer){.target = target, .arena = target->metadata.arena, .err = err};
    target->format_state = w;
    RS_TRY(find_source_job(w));
    RS_TRY(choose_tool(w));
    RS_TRY(rs_plan_topology(target, false, err));
    RS_TRY(choose_stage(w));
    RS_TRY(rs_plan_shards(target, err));
    RS_TRY(plan_slots(w));
    RS_TRY(rs_torch_plan_weights(&w->plan, target, err));
    w->plan.has_fixed_muon = true;
    RS_TRY(rs_torch_plan_optimizer(&w->plan, target, err));
    prune_groups(w);
    RS_TRY(rs_zero_plan_muon(w));
    target->metadata.layout.scheme = rs_zero_scheme(w->stage);
    choose_settings(w);
    RS_TRY(rs_zero_follow_job(w));
    RS_TRY(choose_scaler(w));
    RS_TRY(choose_batch(w));
    RS_EACH (group, w->plan.groups)
        RS_TRY(add_group(w, group));
    RS_EACH (buffer, w->buffers)
        RS_TRY(check_uniform(w, buffer));
    w->global_steps = rs_run_loop_step(run, w->target->metadata.format);
    if (!w->tag)
        RS_TRY(rs_arena_printf(&w->tag, w->arena, w->err, "global_step%" PRId64, w->global_steps));
    return check_rank_state(w);
}

rs_status rs_zero_plan_files(rs_plan *target, rs_error *err) {
    const rs_zero_writer *w = target->format_state;
    RS_TRY_IN_SCRATCH(scratch, plan_model_files(w, &scratch));
    for (int rank = 0; rank < w->ranks && w->stage > 0; rank++)
        RS_TRY_IN_SCRATCH(scratch, plan_optimizer_file(w, rank, &scratch));
    RS_TRY(rs_plan_text_file(target, RS_ZERO_POINTER, w->tag, err));
    if (w->tool && w->tool->plan_files && w->buffers.count > 0)
        RS_TRY(w->tool->plan_files(target, &w->plan, err));
    RS_TRY(say_how_to_load(w));
    RS_TRY(rs_zero_note_unlisted(w));
    RS_TRY(rs_plan_config(target, NULL, err));
    return rs_plan_carry_attachments(target, err);
}
