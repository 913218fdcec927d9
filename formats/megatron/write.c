/* Writing torch_dist with the optimizer's state by name, which a job of any topology loads. For the
 * tensors, the topology only sets the vocabulary's padding, and where they are cut into chunks. */
#include "write.h"

#include "tensor/optimizers.h"

#define DEFAULT_VOCABULARY_MULTIPLE 128
#define HIGHEST_SUGGESTION 128
#define MOST_FSDP_FILES 16
#define BACKENDS                                                                                   \
    "{\"sharded_backend\": \"torch_dist\", \"sharded_backend_version\": 1, "                       \
    "\"common_backend\": \"torch\", \"common_backend_version\": 1}"

int64_t rs_megatron_own_count(const rs_metadata *metadata, const char *key) {
    int64_t count = 0;
    rs_json_integer(&count, rs_json_get(rs_json_get(metadata->run.by_format, RS_MEGATRON), key));
    return count > 0 ? count : 0;
}

/* Ends a refusal with the degrees that divide `count`. */
static rs_status suggest_divisors(const char *degree, uint64_t count, rs_error *err) {
    rs_error_append(err, "; %s can be 1", degree);
    for (uint64_t value = 2; value <= rs_min(count, HIGHEST_SUGGESTION); value++)
        if (count % value == 0)
            rs_error_append(err, ", %" PRIu64, value);
    return RS_EUSAGE;
}

/* The greatest tp that the heads and features of every tensor but the vocabularies allow. */
static uint64_t highest_tp(const rs_recipes *recipes) {
    uint64_t common = 0;
    RS_EACH (recipe, recipes->list) {
        uint64_t units =
            recipe->split >= 0 && !recipe->is_vocabulary ? recipe->parts.items[0].units : 0;
        while (units > 0) {
            uint64_t rest = common % units;
            common = units;
            units = rest;
        }
    }
    return common;
}

/* What was not asked for is as in the reference, if that is Megatron's. */
static rs_status choose_job(rs_megatron_writer *w, const rs_recipes *recipes) {
    const rs_plan *target = w->target;
    const rs_topology *asked = &target->request->topology;
    rs_topology usual = rs_single_rank;
    usual.dp = w->before.dp;
    if (rs_same(target->reference->format, RS_MEGATRON))
        usual =
            target->reference == target->source ? w->before : target->reference->layout.topology;
    w->job = rs_single_rank;
    w->job.tp = asked->tp > 0 ? asked->tp : usual.tp;
    w->job.pp = asked->pp > 0 ? asked->pp : usual.pp;
    w->job.vpp = asked->vpp > 0 ? asked->vpp : w->job.pp == usual.pp ? usual.vpp : 1;
    w->job.ep = asked->ep > 0 ? asked->ep : usual.ep;
    w->job.dp = asked->dp > 0 ? asked->dp : usual.dp;
    if (!asked->dp && w->job.ep != usual.ep) /* expert ranks are among the data-parallel ones */
        w->job.dp = (int)rs_round_up(w->job.dp, w->job.ep);
    w->vocabulary_multiple = rs_megatron_own_count(target->reference, "vocabulary_multiple");
    if (w->vocabulary_multiple == 0 || w->vocabulary_multiple > RS_MAX_DEGREE)
        w->vocabulary_multiple = DEFAULT_VOCABULARY_MULTIPLE;
    RS_TRY(rs_topology_check(&w->job, w->err));
    if (target->metadata.model.family && w->job.ep > 1 &&
        (recipes->experts == 0 || recipes->experts % w->job.ep != 0)) {
        rs_error_set(w->err, RS_EUSAGE, "ep %d does not divide the model's %d experts", w->job.ep,
                     recipes->experts);
        return suggest_divisors("ep", recipes->experts, w->err);
    }
    return RS_OK;
}

/* A job that did not pad by Megatron's rule keeps its rows, if the new ranks can share them. */
static uint64_t padded_rows(const rs_megatron_writer *w, uint64_t words) {
    const rs_plan *target = w->target;
    uint64_t multiple = w->vocabulary_multiple;
    int64_t rows = 0;
    uint64_t fixed = rs_megatron_own_count(target->reference, "fixed_vocabulary");
    if (w->is_bridge && fixed >= words && fixed % w->job.tp == 0)
        return fixed;
    if (target->reference == target->source && w->common.root)
        rs_json_integer(&rows, rs_json_get(w->index, "vocabulary_rows"));
    if (rows >= (int64_t)words && rows % w->job.tp == 0 &&
        (uint64_t)rows != rs_round_up(words, multiple * w->before.tp))
        return rows;
    return rs_round_up(words, multiple * w->job.tp);
}

static rs_status pad_and_check_shards(rs_megatron_writer *w, const rs_recipes *recipes) {
    rs_metadata *metadata = &w->target->metadata;
    RS_EACH (shard, metadata->layout.shards) {
        size_t index = rs_map_get(&recipes->by_name, shard->name);
        if (index >= recipes->list.count || shard->is_alias)
            continue;
        const rs_recipe *recipe = &recipes->list.items[index];
        if (recipe->is_vocabulary) {
            w->vocabulary_rows = padded_rows(w, shard->shape.dims[0]);
            RS_TRY(rs_recipe_shard(shard, recipe, &metadata->model, 0, 1, w->vocabulary_rows,
                                   metadata->arena, w->err));
        } else if (recipe->split >= 0 && recipe->parts.items[0].units % w->job.tp != 0) {
            rs_error_set(w->err, RS_EUSAGE,
                         "tp %d does not divide the %" PRIu64 " heads or features of '%s'",
                         w->job.tp, recipe->parts.items[0].units, shard->name);
            return suggest_divisors("tp", highest_tp(recipes), w->err);
        }
    }
    return RS_OK;
}

/* ---- Files. ---- */

static rs_status put_tensors(rs_megatron_writer *w) {
    const char *prefix;
    int files = (int)(w->fsdp ? rs_min((uint64_t)w->job.tp * w->job.dp, MOST_FSDP_FILES)
                              : rs_min((uint64_t)w->job.tp * w->job.pp, RS_MAX_DEGREE));
    RS_TRY(rs_arena_printf(&prefix, w->scratch, w->err, "%s/", w->folder));
    RS_TRY(rs_dcp_begin(&w->dcp, w->target, prefix, files, w->scratch, w->err));
    w->dcp.has_old_classes = rs_json_is_true(rs_json_get(w->index, "has_old_classes"));
    return w->fsdp ? rs_megatron_put_fsdp_tensors(w) : rs_megatron_put_stacks(w, files);
}

rs_status rs_megatron_add_file(size_t *file, rs_megatron_writer *w, const char *name) {
    RS_TRY(rs_arena_printf(&name, w->scratch, w->err, "%s/%s", w->folder, name));
    return rs_plan_add_file(file, w->target, name, w->err);
}

static rs_status write_backends(rs_megatron_writer *w) {
    const rs_attachment *backends = rs_megatron_kept(w, RS_MEGATRON_BACKENDS);
    size_t file;
    RS_TRY(rs_megatron_add_file(&file, w, RS_MEGATRON_BACKENDS));
    rs_file_plan *file_plan = w->target->file_plans.items[file];
    if (backends && w->common.root)
        RS_TRY(rs_file_plan_copy(file_plan, backends->file, 0, backends->file->size, w->err));
    else
        rs_text_printf(&file_plan->literal, BACKENDS);
    return RS_OK;
}

static rs_status write_pointers(rs_megatron_writer *w) {
    const char *pointer = w->folder;
    if (!w->fsdp) /* Megatron takes a folder that has that file for torch_dist */
        RS_TRY(write_backends(w));
    if (!rs_same(pointer, RS_MEGATRON_RELEASE))
        RS_TRY(rs_arena_printf(&pointer, w->scratch, w->err, "%" PRId64,
                               rs_megatron_iteration_in(w->folder)));
    return rs_plan_text_file(w->target, RS_MEGATRON_POINTER, pointer, w->err);
}

static bool is_planned(const rs_plan *target, const char *name) {
    RS_EACH (file_plan, target->file_plans)
        if (rs_same((*file_plan)->name, name))
            return true;
    return false;
}

/* Files that lay in the iteration's folder go there again. */
static rs_status carry_files(rs_megatron_writer *w) {
    rs_plan *target = w->target;
    rs_metadata *metadata = &target->metadata;
    size_t kept = 0;
    RS_TRY(rs_plan_choose_attachments(target, w->err));
    RS_EACH (carried, metadata->attachments) {
        const char *inner =
            rs_json_string(rs_json_get(rs_json_get(w->index, "files"), carried->name));
        size_t file;
        if (inner && rs_path_is_confined(inner))
            RS_TRY(rs_path_join(&carried->name, w->folder, inner, metadata->arena, w->err));
        if (inner && is_planned(target, carried->name))
            continue;
        RS_TRY(rs_plan_add_file(&file, target, carried->name, w->err));
        RS_TRY(rs_file_plan_copy(target->file_plans.items[file], carried->file, 0,
                                 carried->file->size, w->err));
        metadata->attachments.items[kept++] = *carried;
    }
    metadata->attachments.count = kept;
    return RS_OK;
}

/* The job of the reference decides whose files these are, and how masters are stored. */
static rs_status follow_reference(rs_megatron_writer *w) {
    const rs_metadata *reference = w->target->reference;
    rs_metadata *metadata = &w->target->metadata;
    w->is_bridge = rs_megatron_own_count(reference, "is_bridge") &&
                   rs_metadata_attachment(reference, RS_MEGATRON_KEPT RS_MEGATRON_RUN_CONFIG);
    if (!w->is_bridge && !rs_py_get(w->common.root, "args"))
        RS_TRY(rs_megatron_needs_bridge(&w->is_bridge, metadata, w->err));
    w->has_muon = rs_run_has_optimizer(&w->target->metadata.run, RS_MUON);
    if (!rs_megatron_own_count(reference, "holds_remainders") || w->has_muon ||
        !rs_model_is_trained(&metadata->model))
        return RS_OK;
    RS_EACH (param, metadata->model.params)
        metadata->holds_remainders |=
            param->slots[RS_WEIGHT].dtype == RS_BF16 && rs_param_is_trained(param);
    if (metadata->holds_remainders || reference == w->target->source)
        return RS_OK;
    return rs_fail(
        w->err, RS_EUSAGE,
        "the job of %s stores its masters as remainders of bf16 weights; give --dtype bf16",
        reference->path);
}

/* A job loads only the layouts of its own release and kind, so the reference's is kept. */
static rs_status choose_layout(rs_megatron_writer *w) {
    const rs_metadata *reference = w->target->reference;
    const rs_megatron_options *options = w->target->options;
    if (options->is_fully_reshardable || w->has_muon)
        return RS_OK;
    /* The args of a later release have classes that an older one cannot unpickle. */
    w->is_model_space =
        rs_megatron_own_count(reference, "needs_model_space") &&
        (!w->common.root || rs_megatron_own_count(w->target->source, "needs_model_space"));
    w->prefixes_chain = w->is_model_space && w->has_expert_optimizer;
    return rs_megatron_own_count(reference, "is_fsdp") ? rs_megatron_choose_fsdp(w) : RS_OK;
}

/* The shards are whole tensors, whatever the job's degrees, which only rules can make use of. */
rs_status rs_megatron_plan_layout(rs_plan *target, rs_error *err) {
    rs_layout *layout = &target->metadata.layout;
    rs_megatron_writer *w;
    RS_TRY(rs_plan_topology(target, false, err));
    RS_TRY(rs_plan_shards(target, err));
    RS_NEW(w, 1, target->scratch, err);
    *w = (rs_megatron_writer){
        .target = target, .folder = RS_MEGATRON_RELEASE, .scratch = target->scratch, .err = err};
    const rs_recipes *recipes = rs_layout_recipes(layout);
    target->format_state = w;
    RS_TRY(rs_megatron_open_kept(w));
    RS_TRY(follow_reference(w));
    RS_TRY(choose_job(w, recipes));
    rs_megatron_place_experts(w);
    RS_TRY(choose_layout(w));
    RS_TRY(w->common.root ? rs_megatron_plan_restored(w) : rs_megatron_plan_composed(w));
    RS_TRY(pad_and_check_shards(w, recipes));
    if (!w->fsdp)
        RS_TRY(rs_megatron_plan_stacks(w, recipes));
    if (target->metadata.model.family)
        layout->topology = w->job;
    layout->scheme = w->is_distributed ? RS_MEGATRON_SCHEME : NULL;
    return RS_OK;
}

rs_status rs_megatron_plan_files(rs_plan *target, rs_error *err) {
    rs_megatron_writer *w = target->format_state;
    RS_TRY(put_tensors(w));
    RS_TRY(rs_megatron_report_flags(w));
    RS_TRY(w->common.root ? rs_megatron_write_restored(w) : rs_megatron_write_composed(w));
    RS_TRY(rs_megatron_report_needs(w));
    RS_TRY(rs_dcp_finish(&w->dcp, err));
    RS_TRY(write_pointers(w));
    return carry_files(w);
}
