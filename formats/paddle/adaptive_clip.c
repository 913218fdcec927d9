/* The state of ClipGradByAdaptiveNorm. Each rank has a dict of the settings and, by static name, of
 * the running norms of the parameters that it updates. It is a file of its own, or in older jobs a
 * member of the scheduler in the rank's optimizer file.
 *
 * We key it by logical names, in the form that reshard-train saves. A fused tensor has one norm,
 * and so one key: its parameters' names, joined by '+'. */
#include "hybrid.h"

#include "tensor/origin.h"

#include <math.h>
#include <stdio.h>

#define FILE_STEM "adaptivenorm_clip_state"
#define ORDER_ARGUMENT "hybrid_parallel_topo_order"
/* Two stages sum a tied gradient's squares in different orders. */
#define NORM_TOLERANCE 1e-3

/* Paddle's name and ours, which is that of the trainer's option. */
static const char *const settings[][2] = {{"clip_ratio", "clip-ratio"},
                                          {"beta", "clip-beta"},
                                          {"epsilon", "clip-epsilon"},
                                          {"start_clip_steps", "clip-start"}};

struct rs_clip_reader {
    json_object *norms;
    json_object *settings; /* with "steps" */
    const char *doubt;     /* why the state cannot be moved to other ranks, or NULL */
};

/* The run state's object that has the history and its settings, or NULL. */
static const json_object *holder_of(const rs_run_state *run) {
    const json_object *own = rs_json_get(run->by_format, RS_PADDLE);
    return rs_json_get(run->trainer, RS_CLIP_HISTORY) ? run->trainer
           : rs_json_get(own, RS_CLIP_HISTORY)        ? own
                                                      : NULL;
}

static rs_status key_of(const char **out, const rs_shard *shard, const rs_model *model,
                        rs_arena *arena, rs_error *err) {
    rs_text key = {.arena = arena};
    RS_EACH (box, shard->boxes) {
        const rs_box *first = shard->boxes.items;
        while (first->param != box->param)
            first++;
        if (first == box)
            rs_text_printf(&key, "%s%s", key.size ? "+" : "", model->params.items[box->param].name);
    }
    *out = rs_text_string(&key);
    return rs_text_check(&key, err);
}

static bool updates(const rs_layout *layout, size_t shard, int sharding_rank) {
    rs_span span = rs_layout_flat_ranges(layout, shard);
    for (size_t i = span.begin; i < span.end; i++)
        if (layout->flat_ranges.items[i].rank == sharding_rank)
            return true;
    return false;
}

/* ---- Which process is which rank. ---- */

typedef struct rank_order {
    const rs_topology *topology;
    int replicas; /* along dp, with the expert ranks */
    bool is_pp_first;
    bool divides_experts; /* which makes dp the fastest axis but for tp */
} rank_order;

static int64_t process_count(rank_order order) {
    const rs_topology *t = order.topology;
    return (int64_t)t->tp * t->pp * t->sharding * order.replicas;
}

static rs_label file_name(rank_order order, rs_cell cell, int sharding_rank, int replica) {
    const rs_topology *t = order.topology;
    int64_t middle = order.is_pp_first ? (int64_t)cell.pp * t->sharding + sharding_rank
                                       : (int64_t)sharding_rank * t->pp + cell.pp;
    int64_t outer = order.divides_experts ? middle * order.replicas + replica
                                          : (int64_t)replica * t->pp * t->sharding + middle;
    rs_label name = {FILE_STEM ".pth"};
    if (process_count(order) > 1)
        snprintf(name.text, sizeof name.text, FILE_STEM "_%" PRId64 ".pth",
                 outer * t->tp + cell.tp);
    return name;
}

static bool is_state_file(const char *name) {
    return rs_matches_any(FILE_STEM ".pth " FILE_STEM "_[0-9]*.pth", name, 0);
}

/* ---- Reading. ---- */

/* Gives NaN for anything but a tensor of one fp32 number. */
static rs_status read_norm(double *out, const rs_py *value, rs_file *file, rs_arena *scratch,
                           rs_error *err) {
    rs_array array;
    float norm = NAN;
    if (value && rs_py_tensor(value)) {
        RS_TRY(rs_py_array_in(&array, &file, rs_py_tensor(value), scratch, err));
        if (rs_shape_elements(&array.shape) == 1 && array.dtype == RS_F32)
            RS_TRY(rs_file_read(&norm, file, array.offset, sizeof norm, err));
    }
    *out = norm;
    return RS_OK;
}

/* A parameter that has had no gradient yet has no entry, and gets the norm 0. */
static rs_status take_norm(rs_clip_reader *clip, const char *key, const rs_py *entry, rs_file *file,
                           rs_arena *scratch, rs_error *err) {
    double norm = 0;
    int64_t clips = 0;
    if (entry)
        RS_TRY(read_norm(&norm, rs_py_get(entry, "norm_value"), file, scratch, err));
    if (entry && (rs_py_length(entry) != 2 || !isfinite(norm) || norm < 0 ||
                  !rs_py_integer(&clips, rs_py_get(entry, "clip_times"))))
        clip->doubt = "does not hold just a finite fp32 norm and a count for each parameter";
    const json_object *known = rs_json_get(rs_json_get(clip->norms, key), "norm_value");
    double other = json_object_get_double(known);
    if (other > 0 && norm > 0 && fabs(norm - other) > NORM_TOLERANCE * other)
        clip->doubt = "differs between the ranks that share a tensor";
    if (other > 0 || clip->doubt)
        return RS_OK;
    json_object *taken;
    rs_json_writer json = {.arena = scratch};
    rs_json_begin_object(&json, NULL);
    rs_json_put_real(&json, "norm_value", norm);
    rs_json_put_integer(&json, "clip_times", clips);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&taken, &json, err));
    if (json_object_object_add(clip->norms, key, json_object_get(taken)) == 0)
        return RS_OK;
    json_object_put(taken);
    return rs_out_of_memory(err);
}

static rs_status take_settings(rs_hybrid_reader *r, const rs_py *state) {
    json_object *found;
    int64_t steps = -1;
    rs_json_writer json = {.arena = r->scratch};
    rs_json_begin_object(&json, NULL);
    rs_py_integer(&steps, rs_py_get(state, "steps"));
    rs_json_put_integer(&json, "steps", steps);
    for (size_t i = 0; i < RS_COUNT(settings); i++) {
        const rs_py *value = rs_py_get(state, settings[i][0]);
        if (value && value->kind == RS_PY_INT)
            rs_json_put_integer(&json, settings[i][1], value->integer);
        else if (value && value->kind == RS_PY_FLOAT)
            rs_json_put_real(&json, settings[i][1], value->real);
    }
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&found, &json, r->err));
    if (steps < 0 || (r->clip->settings && !json_object_equal(found, r->clip->settings)))
        r->clip->doubt = "is not at one step on all ranks";
    if (rs_py_is_true(rs_py_get(state, "shard_clip")))
        r->clip->doubt = "has the norms of each rank's own slices (shard_clip)";
    r->clip->settings = r->clip->settings ? r->clip->settings : found;
    return RS_OK;
}

rs_status rs_clip_read_rank(rs_hybrid_reader *r, const rs_py *state, rs_file *file, rs_cell cell,
                            rs_arena *scratch) {
    const rs_layout *layout = &r->metadata->layout;
    rs_span shards = rs_layout_cell(layout, cell);
    rs_map entries = {0};
    size_t unmatched = 0;
    if (!r->clip) {
        RS_NEW(r->clip, 1, r->scratch, r->err);
        RS_TRY(rs_json_parse(&r->clip->norms, "{}", 2, r->scratch, r->err));
    }
    RS_TRY(take_settings(r, state));
    for (size_t i = 0; rs_py_string(rs_py_key_at(state, i)); i++) {
        if (rs_py_at(state, i)->kind != RS_PY_DICT)
            continue;
        RS_TRY(rs_map_put(&entries, rs_py_string(rs_py_key_at(state, i)), i, scratch, r->err));
        unmatched++;
    }
    for (size_t i = shards.begin; i < shards.end; i++) {
        const rs_shard *shard = &layout->shards.items[i];
        const char *key;
        if (shard->is_alias || !shard->runtime_name)
            continue;
        const rs_py *entry = rs_py_at(state, rs_map_get(&entries, shard->runtime_name));
        unmatched -= entry != NULL;
        RS_TRY(key_of(&key, shard, &r->metadata->model, scratch, r->err));
        RS_TRY(take_norm(r->clip, key, entry, file, scratch, r->err));
    }
    if (unmatched > 0)
        r->clip->doubt = "names tensors that its rank does not have";
    return RS_OK;
}

static rs_status read_file(rs_hybrid_reader *r, rank_order order, rs_cell cell, int sharding_rank,
                           rs_arena *scratch) {
    static const char *const no_classes[] = {NULL};
    size_t file;
    rs_py *state;
    RS_TRY(rs_source_open(&file, r->source, file_name(order, cell, sharding_rank, cell.ep).text,
                          r->err));
    RS_TRY(rs_pickle_load(&state, r->metadata->files.items[file], no_classes, scratch, r->err));
    return rs_clip_read_rank(r, state, r->metadata->files.items[file], cell, scratch);
}

/* False unless the job's arguments show which of `count` files is which rank's. */
static bool find_order(rank_order *out, const rs_hybrid_reader *r, int64_t count) {
    const rs_topology *t = &r->metadata->layout.topology;
    const char *name = rs_json_string(rs_paddle_argument(r->metadata, ORDER_ARGUMENT));
    *out = (rank_order){
        .topology = t,
        .replicas = (int)rs_max(r->job.degrees[RS_AXIS_MOE], t->ep),
        .is_pp_first = rs_same(name, "pp_first"),
        .divides_experts =
            t->ep > 1 || rs_json_is_true(rs_paddle_argument(r->metadata, "use_expert_parallel")),
    };
    if (!r->job.is_known && t->ep == 1)
        out->replicas = (int)rs_max(count / process_count(*out), 1);
    return count == process_count(*out) && (name || t->pp == 1 || t->sharding == 1) &&
           (!out->divides_experts || rs_trainer_of(r->metadata) == RS_PADDLENLP);
}

static rs_status keep_history(rs_hybrid_reader *r) {
    rs_metadata *metadata = r->metadata;
    json_object *own;
    rs_json_writer json = {.arena = metadata->arena};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (member, rs_json_get(metadata->run.by_format, RS_PADDLE))
        rs_json_put_value(&json, member.key, member.value);
    RS_JSON_EACH (member, r->clip->settings)
        if (!rs_same(member.key, "steps"))
            rs_json_put_value(&json, member.key, member.value);
    rs_json_begin_object(&json, RS_CLIP_HISTORY);
    rs_json_put_value(&json, "steps", rs_json_get(r->clip->settings, "steps"));
    rs_json_put_value(&json, "parameters", r->clip->norms);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&own, &json, r->err));
    return rs_json_replace(&metadata->run.by_format, RS_PADDLE, json_object_get(own),
                           metadata->arena, r->err);
}

rs_status rs_clip_attach(rs_source *source, const char *doubt, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_extra_state state = {
        .name = RS_CLIP_HISTORY, .format = metadata->format, .is_per_rank = true};
    bool has_files = false;
    RS_EACH (name, source->names) {
        has_files |= is_state_file(*name);
        if (is_state_file(*name))
            RS_TRY(rs_source_attach_state(source, *name, RS_CLIP_HISTORY, err));
    }
    if (!has_files)
        return RS_OK;
    return rs_metadata_declare(metadata, state, err, "the state of adaptive clipping (it %s)",
                               doubt);
}

rs_status rs_clip_read(rs_hybrid_reader *r) {
    rs_source *source = r->source;
    rs_metadata *metadata = r->metadata;
    const rs_topology *t = &metadata->layout.topology;
    rs_extra_state state = {.name = RS_CLIP_HISTORY, .format = RS_PADDLE, .is_portable = true};
    rank_order order;
    int64_t count = 0;
    RS_EACH (name, source->names)
        count += is_state_file(*name);
    bool is_described = source->manifest && holder_of(&metadata->run);
    if (count > 0 && !is_described && !source->options->skips_optimizer) {
        if (!find_order(&order, r, count))
            return rs_clip_attach(source, "is in files that cannot be matched with the ranks",
                                  r->err);
        for (int i = 0; i < rs_cell_count(t) * t->sharding; i++)
            RS_TRY_IN_SCRATCH(scratch, read_file(r, order, rs_cell_at(t, i / t->sharding),
                                                 i % t->sharding, &scratch));
        if (r->clip->doubt)
            return rs_clip_attach(source, r->clip->doubt, r->err);
    }
    RS_EACH (name, source->names)
        if (is_state_file(*name))
            RS_TRY(rs_source_ignore(source, *name, r->err));
    if (r->clip && r->clip->doubt && !is_described)
        return rs_metadata_declare(metadata, (rs_extra_state){.name = RS_CLIP_HISTORY}, r->err,
                                   "the state of adaptive clipping (it %s)", r->clip->doubt);
    if (r->clip && !is_described)
        RS_TRY(keep_history(r));
    if ((count == 0 && !r->clip) || !holder_of(&metadata->run) || metadata->run.trainer)
        return RS_OK;
    return rs_metadata_declare(metadata, state, r->err, "the state of adaptive clipping");
}

/* ---- Writing. ---- */

/* A description may still have a history that an earlier conversion dropped. */
static const json_object *kept_holder(const rs_plan *target) {
    bool is_current =
        target->metadata.run.trainer || rs_metadata_state(target->source, RS_CLIP_HISTORY);
    return is_current && rs_plan_keeps(target, RS_CLIP_HISTORY) ? holder_of(&target->metadata.run)
                                                                : NULL;
}

/* A fused tensor's norm follows from its parameters', but theirs do not follow from its. */
static bool find_norm(double *norm, int64_t *clips, const json_object *norms, const char *key,
                      rs_arena *scratch) {
    const json_object *entry = rs_json_get(norms, key);
    const char *plus = strchr(key, '+');
    if (entry) {
        int64_t count = 0;
        rs_json_integer(&count, rs_json_get(entry, "clip_times"));
        *norm = hypot(*norm, json_object_get_double(rs_json_get(entry, "norm_value")));
        *clips = count > *clips ? count : *clips;
        return true;
    }
    char *first = plus ? rs_arena_alloc(scratch, plus - key + 1, 1) : NULL;
    return first && find_norm(norm, clips, norms, memcpy(first, key, plus - key), scratch) &&
           find_norm(norm, clips, norms, plus + 1, scratch);
}

rs_status rs_clip_put_rank(rs_plan *target, rs_file_plan *file_plan, rs_cell cell,
                           int sharding_rank, rs_arena *scratch, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    const json_object *holder = kept_holder(target);
    const json_object *history = rs_json_get(holder, RS_CLIP_HISTORY);
    rs_span shards = rs_layout_cell(&metadata->layout, cell);
    rs_text *pickle = &file_plan->literal;
    rs_pickle_begin_dict(pickle);
    for (size_t i = shards.begin; i < shards.end && history; i++) {
        const rs_shard *shard = &metadata->layout.shards.items[i];
        double norm = 0;
        int64_t clips = 0;
        const char *key;
        if (!updates(&metadata->layout, i, sharding_rank))
            continue;
        RS_TRY(key_of(&key, shard, &metadata->model, scratch, err));
        if (!find_norm(&norm, &clips, rs_json_get(history, "parameters"), key, scratch))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "adaptive clipping has no norm for '%s' alone, which the old job fused "
                           "with others. Keep the fusion, or give --drop " RS_CLIP_HISTORY,
                           key);
        if (norm == 0) /* it has had no gradient yet */
            continue;
        rs_pickle_string(pickle, shard->runtime_name);
        rs_pickle_begin_dict(pickle);
        rs_pickle_string(pickle, "norm_value");
        rs_pickle_begin_tuple(pickle);
        rs_pickle_string(pickle, "norm_value"); /* the tensor's name */
        RS_TRY(rs_pickle_array(file_plan, &(rs_array){.dtype = RS_F32, .shape = {1, {1}}},
                               &(float){(float)norm}, err));
        rs_pickle_end_tuple(pickle);
        rs_pickle_key_integer(pickle, "clip_times", clips);
        rs_pickle_end_dict(pickle);
    }
    for (size_t i = 0; i < RS_COUNT(settings); i++) {
        if (!rs_json_get(holder, settings[i][1]))
            continue;
        rs_pickle_string(pickle, settings[i][0]);
        RS_TRY(rs_pickle_json(pickle, rs_json_get(holder, settings[i][1]), err));
    }
    if (history) {
        rs_pickle_string(pickle, "steps");
        RS_TRY(rs_pickle_json(pickle, rs_json_get(history, "steps"), err));
        rs_pickle_key_bool(pickle, "shard_clip", false);
    }
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static rs_status plan_file(rs_plan *target, rank_order order, rs_cell cell, int sharding_rank,
                           rs_arena *scratch, rs_error *err) {
    for (int replica = cell.ep; replica < order.replicas; replica += order.topology->ep) {
        size_t file;
        RS_TRY(rs_plan_add_file(&file, target, file_name(order, cell, sharding_rank, replica).text,
                                err));
        rs_file_plan *file_plan = target->file_plans.items[file];
        rs_pickle_begin(&file_plan->literal);
        RS_TRY(rs_clip_put_rank(target, file_plan, cell, sharding_rank, scratch, err));
        rs_pickle_end(&file_plan->literal);
    }
    return RS_OK;
}

/* Files that we only carry fit the degrees of the job, which those of its tensors need not show. */
static rs_status check_attached(const rs_flags *flags, rs_error *err) {
    const rs_saved *saved = rs_source_saved(flags->target);
    const rs_topology *job = &flags->job;
    const int degrees[RS_AXIS_COUNT] = {job->tp, job->pp, job->sharding, job->dp};
    const rs_extra_state *state = rs_metadata_state(flags->target->source, RS_CLIP_HISTORY);
    for (int axis = 0; axis < RS_AXIS_COUNT && saved && state && state->is_per_rank; axis++)
        if (degrees[axis] > 0 && degrees[axis] != (int)rs_max(saved->job.degrees[axis], 1))
            return rs_paddle_lose_files(flags->target, RS_CLIP_HISTORY, "fits only the old ranks",
                                        err);
    return RS_OK;
}

rs_status rs_clip_plan(rs_flags *flags, rs_error *err) {
    rs_plan *target = flags->target;
    const rs_metadata *metadata = &target->metadata;
    const rs_topology *t = &metadata->layout.topology;
    RS_TRY(check_attached(flags, err));
    if (!rs_same(metadata->format, RS_PADDLE) || !kept_holder(target) || !rs_paddle_resumes(target))
        return RS_OK;
    if ((t->sharding > 1 && t->strategy > RS_V2) || (t->ep > 1 && flags->trainer != RS_PADDLENLP))
        return rs_paddle_lose_files(target, RS_CLIP_HISTORY,
                                    "is written only for stage 1, and with PaddleNLP's experts",
                                    err);
    if (rs_json_get(metadata->run.scheduler, RS_CLIP_IN_SCHEDULER))
        return RS_OK;
    const char *name = rs_json_string(rs_paddle_argument(metadata, ORDER_ARGUMENT));
    rank_order order = {.topology = t,
                        .replicas = flags->job.dp,
                        .is_pp_first =
                            name ? rs_same(name, "pp_first") : flags->trainer != RS_FORMERS_1,
                        .divides_experts = t->ep > 1};
    if (t->pp > 1 && t->sharding > 1)
        rs_json_put_string(&flags->given, ORDER_ARGUMENT,
                           order.is_pp_first ? "pp_first" : "sharding_first");
    for (int i = 0; i < rs_cell_count(t) * t->sharding; i++)
        RS_TRY_IN_SCRATCH(scratch, plan_file(target, order, rs_cell_at(t, i / t->sharding),
                                             i % t->sharding, &scratch, err));
    return rs_note_action(
        &target->report.notes, err,
        "run the job with adaptive clipping on %" PRId64 " rank(s), or convert "
        "with its --dp: a rank without a file of its own starts its clipping afresh",
        process_count(order));
}
