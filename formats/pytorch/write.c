/* Writing a state tree in the parts of a profile. If the source has that profile, its tree is kept
 * and only the chunks of its tensors are new. Otherwise the entries are those of get_state_dict. */
#include "writer.h"

#include "checkpoint/losses.h"
#include "family/adapters.h"

static rs_status choose_roots(rs_tree_writer *w) {
    const char *asked = ((const rs_tree_options *)w->target->options)->roots;
    const char *comma = asked ? strchr(asked, ',') : NULL;
    w->model = string_of(w->job, "model", w->profile->model ? w->profile->model : "model.");
    w->optimizer = string_of(w->job, "optimizer",
                             w->profile->optimizer ? w->profile->optimizer : "optimizer.");
    /* While it is open which root is the model's, no weights can move from or to either. */
    bool is_source_open = rs_json_get(w->tree, "rival") && (asked || w->job != w->tree);
    if (is_source_open || (rs_json_get(w->job, "rival") && !asked && w->job != w->tree)) {
        const json_object *tree = is_source_open ? w->tree : w->job;
        return rs_fail(w->err, RS_EUSAGE,
                       "%s has weights under both '%s' and '%s', and nothing tells which are the "
                       "model's; name its root with --model-root",
                       (is_source_open ? w->target->source : w->target->reference)->path,
                       string_of(tree, "model", ""), string_of(tree, "rival", ""));
    }
    if (!asked)
        return RS_OK;
    if (!comma || !comma[1] || strchr(comma + 1, ','))
        return rs_fail(w->err, RS_EUSAGE, "--roots needs two names, as in app.model,app.optim");
    RS_TRY(rs_arena_printf(&w->model, w->scratch, w->err, "%.*s%s", (int)(comma - asked), asked,
                           comma == asked ? "" : "."));
    return rs_arena_printf(&w->optimizer, w->scratch, w->err, "%s.", comma + 1);
}

/* No key is usual for an average, so it is written only where a job's tree shows one. */
static rs_status choose_average(rs_tree_writer *w) {
    rs_model *model = &w->target->metadata.model;
    const char *root = string_of(w->job, "average", string_of(w->tree, "average", NULL));
    int slot = rs_model_find_slot(model, RS_EMA);
    bool is_there = false;
    root = w->profile->tool ? string_of(w->job, "average", NULL) : root;
    for (size_t i = 0; slot >= 0 && i < model->params.count; i++) {
        is_there |= rs_param_has(&model->params.items[i], slot);
        if (!root)
            model->params.items[i].slots[slot] = (rs_slot){0};
    }
    w->average = is_there ? root : NULL;
    if (!w->average && rs_same(root, w->profile->model) && root)
        w->model = w->profile->model; /* Lightning then starts its average from the weights */
    if (!is_there || root)
        return RS_OK;
    return rs_plan_lose(w->target, RS_EMA, w->err,
                        "the moving average of the weights, which has a place only if --like gives "
                        "a job that keeps one");
}

/* A root may end inside a flat state dict, as "ema.module." does. The job's own paths tell. */
static size_t dict_length(const rs_tree_writer *w, const char *root) {
    const json_object *trees[] = {w->job, w->tree};
    for (size_t i = 0; root && i < RS_COUNT(trees); i++) {
        RS_JSON_EACH (tensor, rs_json_get(trees[i], "tensors")) {
            const json_object *path = rs_json_get(rs_json_get(tensor.value, "path"), "__tuple__");
            const char *name = rs_json_string(rs_json_at(path, rs_json_length(path) - 1));
            if (name && rs_starts_with(tensor.key, root) && rs_ends_with(tensor.key, name))
                return rs_min(strlen(tensor.key) - strlen(name), strlen(root));
        }
    }
    return root ? strlen(root) : 0;
}

/* The job keeps its number of ranks even if its optimizer is only carried. If per-rank state came
 * through a one-file format, the default is the number of ranks that saved that state. */
static rs_status plan_topology(rs_tree_writer *w) {
    rs_plan *target = w->target;
    rs_topology *topology = &target->metadata.layout.topology;
    int asked = target->request->topology.sharding;
    int64_t saved;
    RS_TRY(rs_plan_topology(target, w->tree && !target->drops_training, w->err));
    RS_EACH (state, target->source->extra_states)
        if (state->is_per_rank && !asked && target->reference == target->source &&
            !target->drops_training && !rs_request_drops(target->request, state->name) &&
            rs_json_integer(&saved, rs_json_get(w->tree, "ranks")) && saved > 0 &&
            saved <= RS_MAX_DEGREE)
            topology->sharding = (int)saved;
    topology->strategy = topology->sharding > 1 ? RS_STAGE3 : RS_V1;
    target->metadata.layout.scheme = topology->sharding > 1 ? RS_FSDP_SCHEME : NULL;
    return RS_OK;
}

/* The target follows --like, or else the source. It gets the state of the profile's tool unless
 * that checkpoint has none, as accelerate's own saves have no Trainer's. */
static rs_status choose_profile(rs_tree_writer *w) {
    rs_plan *target = w->target;
    const char *format = target->metadata.format;
    const json_object *job = rs_json_get(target->reference->run.by_format, format);
    const rs_tool *found;
    RS_TRY(rs_kept_find(&w->kept, target, w->err));
    w->job = job ? job : w->tree;
    w->profile = rs_profile_named(format, string_of(w->job, "profile", NULL));
    if (w->profile->is_default && rs_model_lacks_base(&target->metadata.model))
        w->profile = rs_profile_named(format, RS_PEFT_PROFILE);
    if (!w->kept && !rs_same(format, RS_DCP_FORMAT))
        w->tree = NULL; /* its other entries stayed behind in an earlier conversion */
    RS_TRY(rs_tool_find(&found, job ? target->reference : target->source, w->scratch, w->err));
    bool is_accelerates = w->profile->tool == &rs_tool_trainer &&
                          !strstr(w->profile->marks, RS_TRAINER_STATE) && found != w->profile->tool;
    w->tool = target->drops_training || is_accelerates ? NULL : w->profile->tool;
    if (target->drops_training && target->format->suffix)
        w->tool = w->profile->tool; /* Lightning loads no file without its version */
    target->metadata.subformat = w->tool ? w->tool->name : NULL;
    return RS_OK;
}

rs_status rs_tree_plan_layout(rs_plan *target, rs_error *err) {
    const rs_metadata *source = target->source;
    rs_tree_writer *w;
    RS_NEW(w, 1, target->scratch, err);
    *w = (rs_tree_writer){
        .target = target,
        .tree = rs_json_get(source->run.by_format, target->metadata.format),
        .scratch = target->scratch,
        .err = err,
    };
    target->format_state = w;
    RS_TRY(choose_profile(w));
    RS_TRY(plan_topology(w));
    target->job_dialect = string_of(w->job, "dialect", NULL);
    RS_TRY(rs_plan_shards(target, err));
    RS_TRY(rs_torch_plan_weights(&w->plan, target, err));
    w->plan.names_members = true;
    RS_TRY(choose_roots(w));
    RS_TRY(choose_average(w));
    w->model_dict = dict_length(w, w->model);
    w->average_dict = dict_length(w, w->average);

    /* The files will hold the tree, but not which of its roots the user chose. */
    if (!rs_json_get(w->tree, "chosen_root") || !w->model[0])
        return rs_torch_keep_own(&target->metadata, NULL, err);
    rs_json_writer own = {.arena = w->scratch};
    rs_json_begin_object(&own, NULL);
    rs_json_put_string(&own, "chosen_root", w->model);
    rs_json_end_object(&own);
    return rs_torch_keep_own(&target->metadata, &own, err);
}

static rs_status finish_parts(rs_tree_writer *w) {
    size_t loop = rs_profile_part(w->profile, RS_PART_LOOP);
    if (w->tool && loop != RS_NONE)
        RS_TRY(rs_tree_enter_part(w, loop));
    for (size_t i = 0; i < RS_MOST_PARTS; i++)
        if (w->parts[i].container)
            RS_TRY(rs_state_finish(&w->parts[i], w->err));
    return w->tool && w->tool->plan_files ? w->tool->plan_files(w->target, &w->plan, w->err)
                                          : RS_OK;
}

rs_status rs_tree_plan_files(rs_plan *target, rs_error *err) {
    rs_tree_writer *w = target->format_state;
    RS_TRY(rs_tree_check_kept(w));
    RS_TRY(rs_tree_enter_part(w, 0));
    RS_TRY(w->keeps_tree ? rs_tree_put_kept(w) : rs_tree_put_new(w));
    RS_TRY(rs_tree_put_others(w));
    RS_TRY(finish_parts(w));
    RS_TRY(rs_tree_report(w));
    if (target->format->suffix)
        return RS_OK;
    RS_TRY(rs_plan_config(target, NULL, err));
    return rs_plan_carry_attachments(target, err);
}
