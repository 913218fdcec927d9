/* Writing the files that a DeepSpeed job's own ranks would. Its loader copies flat buffers by
 * position, so the groups and their order must be the job's. */
#include "deepspeed.h"

#define VERSION "0.20.3" /* whose layout this is */
#define DEFAULT_SUB_GROUP_SIZE 1000000000
#define ALIGNMENT_BYTES 16
#define SCALER_MODULE "deepspeed.runtime.fp16.loss_scaler"
/* DeepSpeed's defaults, for an fp16 model that comes from elsewhere. */
#define FRESH_SCALER                                                                               \
    "{\"cur_scale\": 65536.0, \"cur_iter\": 0, \"last_overflow_iter\": -1, \"scale_factor\": "     \
    "2.0, "                                                                                        \
    "\"scale_window\": 1000, \"min_scale\": 1, \"delayed_shift\": 2, \"cur_hysteresis\": 2, "      \
    "\"consecutive_hysteresis\": false, \"raise_error_at_min_scale\": true, \"dynamic\": true}"

typedef struct flat {
    size_t group;
    rs_zero_buffer members;
    uint64_t total; /* over all ranks below stage 3, and on each rank in it */
} flat;

typedef struct writer {
    rs_target *target;
    rs_torch_plan plan;
    int stage; /* 0 for weights only */
    int ranks;
    rs_dtype dtype;
    bool is_round_robin;
    bool is_aligned;
    int64_t sub_group_size;
    int64_t global_steps;
    const char *tag;
    const char *config; /* JSON: what the job's config must say */
    json_object *scaler;
    RS_ARRAY(flat) buffers;
    rs_arena *arena;
    rs_error *err;
} writer;

static const rs_view *view_at(const writer *w, size_t view) {
    return &w->target->catalog.layout.views.items[view];
}

/* ---- The job. ---- */

/* On one rank the topology has no strategy, but the files still differ by stage. */
static rs_status choose_stage(writer *w) {
    const rs_request *request = w->target->request;
    const rs_catalog *pattern = w->target->pattern;
    rs_topology *topology = &w->target->catalog.layout.topology;
    if (request->topology.dp > 1)
        return rs_fail(w->err, RS_EUSAGE,
                       "every data-parallel rank of ZeRO holds a partition; give --sharding %d in "
                       "place of --dp",
                       request->topology.dp * topology->sharding);
    if (request->strategy)
        topology->strategy = request->strategy - 1;
    else if (rs_same(pattern->format, w->target->catalog.format))
        topology->strategy = pattern->layout.topology.strategy;
    if (topology->strategy == RS_V2 || w->plan.groups.count == 0)
        topology->strategy = RS_V1;
    topology->dp = 1;
    w->ranks = topology->sharding;
    w->stage = topology->strategy == RS_STAGE3 ? 3 : topology->strategy == RS_STAGE2 ? 2 : 1;
    w->stage = w->plan.groups.count > 0 ? w->stage : 0;
    return RS_OK;
}

static rs_status describe_job(writer *w) {
    const json_object *job = w->plan.job;
    rs_text config = {.arena = w->arena};
    w->dtype = rs_main_dtype(&w->target->catalog.model);
    w->is_round_robin = w->stage < 3 && rs_json_is_true(rs_json_get(job, "round_robin_gradients"));
    w->is_aligned = w->stage < 3 && rs_json_is_true(rs_json_get(job, "parameter_alignment"));
    w->sub_group_size = DEFAULT_SUB_GROUP_SIZE;
    rs_json_integer(&w->sub_group_size, rs_json_get(job, "sub_group_size"));
    rs_text_printf(&config, "{\"zero_optimization\": {\"stage\": %d%s%s", w->stage,
                   w->is_round_robin ? ", \"round_robin_gradients\": true" : "",
                   w->is_aligned ? ", \"parameter_alignment\": true" : "");
    if (w->stage == 3 && w->sub_group_size != DEFAULT_SUB_GROUP_SIZE)
        rs_text_printf(&config, ", \"sub_group_size\": %" PRId64, w->sub_group_size);
    rs_text_printf(&config, "}");
    if (w->dtype == RS_BF16 || w->dtype == RS_F16)
        rs_text_printf(&config, ", \"%s\": {\"enabled\": true}", rs_dtype_name(w->dtype));
    rs_text_printf(&config, "}");
    w->config = config.bytes;
    return rs_text_check(&config, w->err);
}

static rs_status describe_run(writer *w) {
    rs_catalog *catalog = &w->target->catalog;
    int64_t uncounted = 0;
    rs_json_integer(&uncounted, rs_json_get(w->plan.own, "uncounted_steps"));
    w->global_steps =
        (catalog->run.step == RS_UNKNOWN ? 0 : catalog->run.step) + (uint32_t)uncounted;
    w->scaler = w->dtype == RS_F16 ? rs_json_get(w->plan.own, "loss_scaler") : NULL;
    if (w->dtype == RS_F16 && !w->scaler && w->stage > 0) {
        RS_TRY(rs_json_parse(&w->scaler, FRESH_SCALER, strlen(FRESH_SCALER), w->arena, w->err));
        RS_TRY(rs_note(catalog, w->err, "the loss scale starts again from DeepSpeed's defaults"));
    }
    return rs_arena_printf(&w->tag, w->arena, w->err, "global_step%" PRId64, w->global_steps);
}

/* ---- Flat buffers. ---- */

/* Alignment leaves a gap after each member but the last. */
static uint64_t room_of(const writer *w, const rs_zero_member *member) {
    if (w->stage == 3)
        return rs_divide_up(member->elements, w->ranks);
    bool has_gap = w->is_aligned && !member->is_last;
    return rs_round_up(member->elements, has_gap ? ALIGNMENT_BYTES / rs_dtype_size(w->dtype) : 1);
}

static rs_zero_piece piece_of(const writer *w, const flat *f, const rs_zero_member *member,
                              uint64_t start, int rank) {
    if (w->stage == 3)
        return rs_zero_cut_tensor(start, member->elements, w->ranks, rank);
    return rs_zero_cut_group(start, member->elements, rs_zero_partition(f->total, w->ranks), rank);
}

static rs_status add_group(writer *w, const rs_torch_group *group) {
    size_t count = group->views.count;
    size_t *order;
    flat f = {.group = group - w->plan.groups.items};
    RS_NEW(order, count, w->arena, w->err);
    for (size_t i = 0; i < count; i++)
        order[w->is_round_robin ? rs_zero_round_robin(i, count, w->ranks) : i] =
            group->views.items[i];
    for (size_t i = 0; i < count; i++) {
        const rs_view *view = view_at(w, order[i]);
        rs_zero_member member = {view->name, order[i], rs_shape_elements(&view->shape),
                                 i + 1 == count};
        RS_PUSH(f.members, member, w->arena, w->err);
        f.total += room_of(w, &member);
        if (member.is_last || (w->stage == 3 && f.total >= (uint64_t)w->sub_group_size)) {
            RS_PUSH(w->buffers, f, w->arena, w->err);
            f = (flat){.group = f.group};
        }
    }
    return RS_OK;
}

/* A buffer has one type for each slot, and no place for a parameter's own scalars. */
static rs_status check_uniform(writer *w, const flat *f) {
    const rs_model *model = &w->target->catalog.model;
    const rs_param *first = rs_target_param(w->target, f->members.items[0].view);
    RS_EACH (member, f->members) {
        const rs_param *param = rs_target_param(w->target, member->view);
        for (int slot = RS_MOMENT1; slot < model->slot_count; slot++) {
            bool is_tensor = rs_param_has_tensor(param, slot) || rs_param_has_tensor(first, slot);
            if (is_tensor && param->slots[slot].dtype != first->slots[slot].dtype)
                return rs_fail(w->err, RS_EUNSUPPORTED,
                               "'%s' and '%s' differ in their %s, so they cannot share a buffer",
                               first->name, param->name, model->slot_names[slot]);
        }
    }
    for (int slot = RS_STANDARD_SLOTS; slot < model->slot_count && f == w->buffers.items; slot++)
        if (first->slots[slot].is_scalar)
            RS_TRY(rs_note(&w->target->catalog, w->err, "dropped each parameter's %s",
                           model->slot_names[slot]));
    return RS_OK;
}

static rs_status put_partition(rs_torch_writer *file, writer *w, const flat *f, int slot,
                               int rank) {
    uint64_t length = w->stage == 3 ? f->total : rs_zero_partition(f->total, w->ranks);
    if (w->stage < 3 && slot == RS_MASTER)
        length = rs_zero_cut_group(0, f->total, length, rank).count;
    rs_dtype dtype = rs_target_param(w->target, f->members.items[0].view)->slots[slot].dtype;
    uint64_t start = 0;
    RS_TRY(rs_torch_put_tensor(file, dtype, &(rs_shape){1, {length}}, w->err));
    RS_EACH (member, f->members) {
        rs_zero_piece piece = piece_of(w, f, member, start, rank);
        if (piece.count > 0)
            RS_TRY(rs_torch_fill(file, member->view, slot, piece.at, piece.begin, piece.count,
                                 w->err));
        start += room_of(w, member);
    }
    return RS_OK;
}

/* ---- The optimizer file. ---- */

static rs_status add_file(size_t *file, writer *w, const char *name, rs_arena *scratch) {
    RS_TRY(rs_arena_printf(&name, scratch, w->err, "%s/%s", w->tag, name));
    return rs_target_add_file(file, w->target, name, w->err);
}

static rs_status begin_file(rs_torch_writer *out, writer *w, size_t file, rs_arena *scratch) {
    json_object *config;
    *out = rs_torch_begin(w->target, file, scratch);
    rs_pickle_begin_dict(&out->pickle);
    rs_pickle_key_string(&out->pickle, "ds_version", VERSION);
    rs_pickle_string(&out->pickle, "ds_config");
    RS_TRY(rs_json_parse(&config, w->config, strlen(w->config), scratch, w->err));
    return rs_pickle_json(&out->pickle, config, w->err);
}

/* An int for the step suits both torch's optimizers and DeepSpeed's. */
static rs_status put_buffer_state(rs_torch_writer *file, writer *w, const flat *f, int rank) {
    const rs_catalog *catalog = &w->target->catalog;
    const rs_param *first = rs_target_param(w->target, f->members.items[0].view);
    rs_pickle_integer(&file->pickle, f - w->buffers.items);
    rs_pickle_begin_dict(&file->pickle);
    rs_pickle_key_integer(&file->pickle, "step", w->plan.adam_step);
    for (int slot = 0; slot < catalog->model.slot_count; slot++) {
        const char *key = rs_torch_slot_key(first, &catalog->model, slot);
        if (!key || first->slots[slot].is_scalar)
            continue;
        rs_pickle_string(&file->pickle, key);
        RS_TRY(put_partition(file, w, f, slot, rank));
    }
    rs_pickle_end_dict(&file->pickle);
    return RS_OK;
}

static rs_status put_inner_optimizer(rs_torch_writer *file, writer *w, int rank) {
    rs_text *pickle = &file->pickle;
    rs_pickle_begin_dict(pickle);
    rs_pickle_string(pickle, "state");
    rs_pickle_begin_dict(pickle);
    RS_EACH (f, w->buffers)
        RS_TRY(put_buffer_state(file, w, f, rank));
    rs_pickle_end_dict(pickle);
    rs_pickle_string(pickle, "param_groups");
    rs_pickle_begin_list(pickle);
    for (size_t group = 0, buffer = 0; group < w->plan.groups.count; group++) {
        rs_pickle_begin_dict(pickle);
        RS_TRY(rs_pickle_members(pickle, w->plan.groups.items[group].settings, w->err));
        rs_pickle_key_integer(pickle, "step", w->plan.adam_step); /* for Apex's Adam */
        rs_pickle_string(pickle, "params");
        rs_pickle_begin_list(pickle);
        for (; buffer < w->buffers.count && w->buffers.items[buffer].group == group; buffer++)
            rs_pickle_integer(pickle, (int64_t)buffer);
        rs_pickle_end_list(pickle);
        rs_pickle_end_dict(pickle);
    }
    rs_pickle_end_list(pickle);
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static rs_status put_scaler(rs_text *pickle, writer *w) {
    rs_pickle_key_bool(pickle, "dynamic_loss_scale", w->scaler != NULL);
    rs_pickle_key_bool(pickle, "overflow", false);
    rs_pickle_string(pickle, "loss_scaler");
    rs_pickle_begin_object(pickle, SCALER_MODULE, w->scaler ? "DynamicLossScaler" : "LossScaler");
    if (w->scaler) {
        RS_TRY(rs_pickle_members(pickle, w->scaler, w->err));
        rs_pickle_string(pickle, "dtype");
        rs_torch_pickle_dtype(pickle, w->dtype);
    } else {
        rs_pickle_key_real(pickle, "cur_scale", 1);
        rs_pickle_key_bool(pickle, "dynamic", false);
    }
    rs_pickle_end_object(pickle);
    return RS_OK;
}

static void put_rank_count(rs_text *pickle, const writer *w, const flat *f, int rank) {
    (void)f;
    (void)rank;
    rs_pickle_integer(pickle, w->ranks);
}

static void put_end_padding(rs_text *pickle, const writer *w, const flat *f, int rank) {
    uint64_t length = rs_zero_partition(f->total, w->ranks);
    rs_pickle_integer(pickle,
                      (int64_t)(length - rs_zero_cut_group(0, f->total, length, rank).count));
}

static void put_gaps(rs_text *pickle, const writer *w, const flat *f, int rank) {
    (void)rank;
    rs_pickle_begin_list(pickle);
    RS_EACH (member, f->members)
        rs_pickle_integer(pickle, (int64_t)(room_of(w, member) - member->elements));
    rs_pickle_end_list(pickle);
}

static void put_slices(rs_text *pickle, const writer *w, const flat *f, int rank) {
    uint64_t start = 0;
    rs_pickle_begin_dict(pickle);
    RS_EACH (member, f->members) {
        rs_zero_piece piece = piece_of(w, f, member, start, rank);
        start += room_of(w, member);
        if (piece.count == 0)
            continue;
        rs_pickle_string(pickle, member->name);
        rs_pickle_begin_object(pickle, "deepspeed.utils.tensor_fragment", "fragment_address");
        rs_pickle_key_integer(pickle, "numel", (int64_t)piece.count);
        rs_pickle_key_integer(pickle, "start", (int64_t)piece.at);
        rs_pickle_end_object(pickle);
    }
    rs_pickle_end_dict(pickle);
}

/* What stages 1 and 2 record of each group. */
static const struct {
    const char *key;
    void (*put)(rs_text *pickle, const writer *w, const flat *f, int rank);
} group_lists[] = {
    {"partition_count", put_rank_count},
    {"group_paddings", put_end_padding},
    {"param_alignment_paddings", put_gaps},
    {"param_slice_mappings", put_slices},
};

/* "clip_grad" is left out, so that the job keeps its own. */
static rs_status draft_optimizer_file(writer *w, int rank, rs_arena *scratch) {
    rs_torch_writer file;
    rs_text *pickle = &file.pickle;
    size_t index;
    RS_TRY(add_file(&index, w, rs_zero_optimizer_name(w->dtype == RS_BF16, rank).text, scratch));
    RS_TRY(begin_file(&file, w, index, scratch));
    rs_pickle_string(pickle, "optimizer_state_dict");
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_integer(pickle, "zero_stage", w->stage);
    rs_pickle_key_string(pickle, "ds_version", VERSION);
    RS_TRY(put_scaler(pickle, w));
    if (w->stage == 3)
        rs_pickle_key_integer(pickle, "partition_count", w->ranks);
    for (size_t i = 0; i < RS_COUNT(group_lists) && w->stage < 3; i++) {
        rs_pickle_string(pickle, group_lists[i].key);
        rs_pickle_begin_list(pickle);
        RS_EACH (f, w->buffers)
            group_lists[i].put(pickle, w, f, rank);
        rs_pickle_end_list(pickle);
    }
    rs_pickle_string(pickle, w->stage == 3 ? "optimizer_state_dict" : "base_optimizer_state");
    RS_TRY(put_inner_optimizer(&file, w, rank));
    rs_pickle_string(pickle,
                     w->stage == 3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups");
    rs_pickle_begin_list(pickle);
    RS_EACH (f, w->buffers)
        RS_TRY(put_partition(&file, w, f, RS_MASTER, rank));
    rs_pickle_end_list(pickle);
    rs_pickle_end_dict(pickle);
    rs_pickle_end_dict(pickle);
    return rs_torch_finish(&file, w->err);
}

/* ---- The model file. ---- */

/* Other formats do not tell a buffer from a frozen parameter. */
static bool is_buffer(const writer *w, size_t view) {
    static const char *const usual[] = {"running_mean", "running_var", "inv_freq"};
    const rs_param *param = rs_target_param(w->target, view);
    const json_object *listed = rs_json_get(rs_json_get(w->plan.job, "model_file"), "buffer_names");
    if (rs_param_is_trained(param) || !param->is_opaque)
        return false;
    bool is_one = !listed && !rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype);
    for (size_t i = 0; i < RS_COUNT(usual) && !listed; i++)
        is_one |= rs_ends_with(param->name, usual[i]);
    for (size_t i = 0; i < rs_json_length(listed); i++)
        is_one |= rs_same(rs_json_string(rs_json_at(listed, i)), param->name);
    return is_one;
}

static bool is_frozen(const writer *w, const rs_torch_weight *weight) {
    return !weight->is_alias && !rs_param_is_trained(rs_target_param(w->target, weight->view)) &&
           !is_buffer(w, weight->view);
}

/* `storages` gets, by view, the storage of its weight plus 1. */
static rs_status put_module(rs_torch_writer *file, writer *w, size_t *storages) {
    rs_pickle_string(&file->pickle, "module");
    rs_pickle_begin_dict(&file->pickle);
    RS_EACH (weight, w->plan.weights) {
        rs_dtype dtype = rs_target_param(w->target, weight->view)->slots[RS_WEIGHT].dtype;
        const rs_shape *shape = &w->plan.shapes[weight->view];
        rs_pickle_string(&file->pickle, weight->name);
        if (w->stage == 3 && !is_buffer(w, weight->view)) {
            RS_TRY(rs_torch_put_tensor(file, dtype, &(rs_shape){1, {0}}, w->err));
        } else if (storages[weight->view]) {
            rs_torch_put_again(file, storages[weight->view] - 1, shape);
        } else {
            RS_TRY(rs_torch_put_tensor(file, dtype, shape, w->err));
            RS_TRY(rs_torch_fill(file, weight->view, RS_WEIGHT, 0, 0, rs_shape_elements(shape),
                                 w->err));
            storages[weight->view] = file->storages.count;
        }
    }
    rs_pickle_end_dict(&file->pickle);
    return RS_OK;
}

static rs_status put_frozen_fragments(rs_torch_writer *file, writer *w, const size_t *storages,
                                      int rank) {
    rs_pickle_string(&file->pickle, "frozen_param_fragments");
    rs_pickle_begin_dict(&file->pickle);
    RS_EACH (weight, w->plan.weights) {
        const rs_shape *shape = &w->plan.shapes[weight->view];
        if (!is_frozen(w, weight))
            continue;
        rs_pickle_string(&file->pickle, weight->name);
        if (w->stage < 3) {
            rs_torch_put_again(file, storages[weight->view] - 1, shape);
            continue;
        }
        uint64_t elements = rs_shape_elements(shape);
        rs_zero_piece piece = rs_zero_cut_tensor(0, elements, w->ranks, rank);
        RS_TRY(rs_torch_put_tensor(file,
                                   rs_target_param(w->target, weight->view)->slots[RS_WEIGHT].dtype,
                                   &(rs_shape){1, {rs_divide_up(elements, w->ranks)}}, w->err));
        RS_TRY(rs_torch_fill(file, weight->view, RS_WEIGHT, 0, piece.begin, piece.count, w->err));
    }
    rs_pickle_end_dict(&file->pickle);
    return RS_OK;
}

static void put_shape(rs_text *pickle, const writer *w, size_t view) {
    rs_pickle_string(pickle, view_at(w, view)->name);
    rs_torch_pickle_size(pickle, &w->plan.shapes[view]);
}

static void put_names_and_shapes(rs_text *pickle, const writer *w) {
    rs_pickle_string(pickle, "param_shapes");
    rs_pickle_begin_list(pickle);
    RS_EACH (f, w->buffers) {
        rs_pickle_begin_dict(pickle);
        RS_EACH (member, f->members)
            put_shape(pickle, w, member->view);
        rs_pickle_end_dict(pickle);
    }
    rs_pickle_end_list(pickle);
    rs_pickle_string(pickle, "frozen_param_shapes");
    rs_pickle_begin_dict(pickle);
    RS_EACH (weight, w->plan.weights)
        if (w->stage > 0 && is_frozen(w, weight))
            put_shape(pickle, w, weight->view);
    rs_pickle_end_dict(pickle);
    rs_pickle_string(pickle, "shared_params");
    rs_pickle_begin_dict(pickle);
    RS_EACH (weight, w->plan.weights)
        if (weight->is_alias)
            rs_pickle_key_string(pickle, weight->name, view_at(w, weight->view)->name);
    rs_pickle_end_dict(pickle);
    rs_pickle_string(pickle, "buffer_names");
    rs_pickle_begin_list(pickle);
    RS_EACH (weight, w->plan.weights)
        if (is_buffer(w, weight->view))
            rs_pickle_string(pickle, weight->name);
    rs_pickle_end_list(pickle);
}

static rs_status put_run(rs_text *pickle, writer *w) {
    const json_object *carried = rs_json_get(w->plan.own, "model_file");
    int64_t samples = w->target->catalog.run.consumed_samples;
    rs_pickle_key_string(pickle, "optimizer", NULL);
    if (!json_object_object_get_ex(carried, "lr_scheduler", NULL))
        rs_pickle_key_string(pickle, "lr_scheduler", NULL);
    if (!rs_json_get(carried, "skipped_steps"))
        rs_pickle_key_integer(pickle, "skipped_steps", 0);
    RS_JSON_EACH (member, carried) {
        if (rs_same(member.key, "ds_config") || rs_same(member.key, "buffer_names"))
            continue;
        rs_pickle_string(pickle, member.key);
        RS_TRY(rs_pickle_json(pickle, member.value, w->err));
    }
    rs_pickle_key_integer(pickle, "global_steps", w->global_steps);
    if (samples != RS_UNKNOWN)
        rs_pickle_key_integer(pickle, "global_samples", samples);
    rs_pickle_key_integer(pickle, "dp_world_size", w->ranks);
    rs_pickle_key_integer(pickle, "mp_world_size", 1);
    rs_pickle_string(pickle, "sparse_tensor_module_names"); /* versions before 0.20 need it */
    rs_pickle_begin_call(pickle, "__builtin__", "set");
    rs_pickle_end_call(pickle);
    rs_pickle_string(pickle, "universal_checkpoint_info");
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_real(pickle, "universal_checkpoint_version", 0.4);
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static rs_status fill_model_file(writer *w, size_t index, int rank, rs_arena *scratch) {
    rs_torch_writer file;
    size_t *storages;
    RS_NEW(storages, w->target->catalog.layout.views.count, scratch, w->err);
    RS_TRY(begin_file(&file, w, index, scratch));
    RS_TRY(put_module(&file, w, storages));
    RS_TRY(put_frozen_fragments(&file, w, storages, rank));
    put_names_and_shapes(&file.pickle, w);
    RS_TRY(put_run(&file.pickle, w));
    rs_pickle_end_dict(&file.pickle);
    return rs_torch_finish(&file, w->err);
}

/* The ranks' model files differ only in what fills their gaps, so all share the first one's draft,
 * which grows with the model. */
static rs_status draft_model_file(writer *w, int rank, rs_arena *scratch) {
    size_t index;
    RS_TRY(add_file(&index, w, rs_zero_model_name(w->stage == 3, rank).text, scratch));
    if (rank == 0)
        return fill_model_file(w, index, rank, scratch);
    rs_draft *draft = w->target->drafts.items[index];
    rs_draft shared = *w->target->drafts.items[index - rank];
    shared.name = draft->name;
    draft->literal.arena = scratch;
    rs_status status = shared.gap_bytes > 0 ? fill_model_file(w, index, rank, scratch) : RS_OK;
    *draft = shared;
    return status;
}

static rs_status say_how_to_load(writer *w) {
    rs_text *text = &w->target->resume_with;
    rs_catalog *catalog = &w->target->catalog;
    bool has_schedule = rs_json_get(rs_json_get(w->plan.own, "model_file"), "lr_scheduler");
    rs_text_printf(text, "engine.load_checkpoint(");
    rs_json_put_string(&(rs_json_writer){.text = text}, NULL, catalog->path);
    if (w->stage == 0) {
        rs_text_printf(text, ", load_module_only=True)  # below ZeRO stage 3");
        return RS_OK;
    }
    rs_text_printf(text, "%s)  # on %d rank(s), with %s",
                   has_schedule ? "" : ", load_lr_scheduler_states=False", w->ranks, w->config);
    if (w->plan.job)
        return RS_OK;
    return rs_note(catalog, w->err,
                   "DeepSpeed loads flat buffers by position, so the job's optimizer must have the "
                   "same %zu group(s) in the same order; --like takes them from the job",
                   w->plan.groups.count);
}

rs_status rs_zero_draft(rs_target *target, rs_error *err) {
    writer w = {target, .arena = target->catalog.arena, .err = err};
    RS_TRY(rs_torch_widen_state(target, err));
    RS_TRY(rs_torch_plan_module(&w.plan, target, err));
    RS_TRY(choose_stage(&w));
    RS_TRY(describe_job(&w));
    RS_TRY(describe_run(&w));
    RS_EACH (group, w.plan.groups)
        RS_TRY(add_group(&w, group));
    RS_EACH (f, w.buffers)
        RS_TRY(check_uniform(&w, f));
    for (int rank = 0; rank < (w.stage == 3 ? w.ranks : 1); rank++)
        RS_TRY_IN_SCRATCH(scratch, draft_model_file(&w, rank, &scratch));
    for (int rank = 0; rank < w.ranks && w.stage > 0; rank++)
        RS_TRY_IN_SCRATCH(scratch, draft_optimizer_file(&w, rank, &scratch));
    RS_TRY(rs_draft_text(target, RS_ZERO_POINTER, w.tag, err));
    RS_TRY(say_how_to_load(&w));
    RS_TRY(rs_target_draft_config(target, "{}", err));
    return rs_target_carry_attachments(target, err);
}
