/* Writing a state tree in the parts of a profile. If the source has that profile, its tree is kept
 * and only the chunks of its tensors are new. Otherwise the entries are those of get_state_dict. */
#include "dcp_tree.h"

#include "checkpoint/losses.h"
#include "family/adapters.h"

#include <math.h>
#include <stdio.h>

#define DEFAULT_SHARD_BYTES UINT64_C(5000000000)

typedef struct dcp_writer {
    rs_plan *target;
    rs_torch_plan plan;
    const rs_profile *profile;
    const rs_tool *tool; /* the profile's, if the target gets its state; else NULL */
    rs_state_writer parts[RS_MOST_PARTS]; /* each without a container until it gets an entry */
    rs_state_writer *out;                 /* the part of the latest key */
    const json_object *tree;              /* the source's, or NULL */
    const json_object *job;               /* the reference's, or failing that the source's */
    const rs_kept_tree *kept;             /* what the source has of that tree, or NULL */
    rs_state_cursor cursor;
    int64_t *numbers; /* by shard, if a new optimizer numbers its parameters; else NULL */
    bool keeps_tree;
    bool has_state;    /* of an optimizer, in a new tree */
    size_t *shards;    /* by parameter: the shard that starts with it, or RS_NONE */
    const char *model; /* the start of its keys: "model.", or "" */
    const char *optimizer;
    const char *average; /* NULL if the target has none */
    size_t model_dict;   /* how much of each root is the path of a dict; the rest starts its keys */
    size_t average_dict;
    rs_map written; /* keys */
    rs_arena *scratch;
    rs_error *err;
} dcp_writer;

static const char *string_of(const json_object *object, const char *key, const char *otherwise) {
    const char *string = rs_json_string(rs_json_get(object, key));
    return string ? string : otherwise;
}

static bool job_is(const dcp_writer *w, const char *trait) {
    return rs_json_is_true(rs_json_get(w->job, trait));
}

/* ---- Keys, and their paths in the nested state dict. ---- */

static rs_status choose_roots(dcp_writer *w) {
    const char *asked = ((const rs_dcp_options *)w->target->options)->roots;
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
static rs_status choose_average(dcp_writer *w) {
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
static size_t dict_length(const dcp_writer *w, const char *root) {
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

static bool has_source_profile(const dcp_writer *w) {
    return w->tree &&
           rs_profile_named(w->profile->format, string_of(w->tree, "profile", NULL)) == w->profile;
}

static rs_status enter_part(dcp_writer *w, size_t index) {
    const rs_tree_part *part = &w->profile->parts[index];
    uint64_t shard_bytes = ((const rs_dcp_options *)w->target->options)->shard_bytes;
    bool has_old = w->kept && w->kept->archives[index].root && has_source_profile(w) &&
                   part->holds & RS_PART_TREE;
    /* A job that loads weights alone gets DCP's folder itself. */
    bool is_bare = part->container == RS_IN_DCP && w->target->drops_training;
    w->out = &w->parts[index];
    if (w->out->container)
        return RS_OK;
    *w->out = (rs_state_writer){
        .target = w->target,
        .container = part->container,
        .name = is_bare                                      ? NULL
                : part->name || part->container == RS_IN_DCP ? part->name
                                                             : "state.pt",
        .is_mounted = part->mount != NULL,
        .old = has_old ? &w->kept->archives[index] : NULL,
        .tool = part->holds & RS_PART_LOOP ? w->tool : NULL,
        .plan = &w->plan,
        .shard_bytes = shard_bytes ? shard_bytes : DEFAULT_SHARD_BYTES,
        .scratch = w->scratch,
    };
    RS_TRY(rs_state_begin(w->out, w->err));
    w->out->dcp.has_old_classes = job_is(w, "old_classes");
    return RS_OK;
}

static rs_status name_entry(dcp_writer *w, size_t part, const char *key, const json_object *path) {
    RS_TRY(rs_map_put(&w->written, key, 0, w->scratch, w->err));
    RS_TRY(enter_part(w, part));
    return rs_state_name(w->out, key, path, w->err);
}

/* Starts a key's path, as a tuple that stays open after the root. */
static rs_status begin_path(rs_json_writer *path, dcp_writer *w, const char *root) {
    *path = (rs_json_writer){.arena = w->scratch};
    rs_json_begin_object(path, NULL);
    rs_json_begin_array(path, "__tuple__");
    for (const char *dot; (dot = strchr(root, '.')); root = dot + 1) {
        const char *part;
        RS_TRY(rs_arena_printf(&part, w->scratch, w->err, "%.*s", (int)(dot - root), root));
        rs_json_put_string(path, NULL, part);
    }
    return RS_OK;
}

/* Ends the path, and begins the entry in the part that holds its root. */
static rs_status end_path(rs_json_writer *path, dcp_writer *w, const char *key, const char *root) {
    json_object *tuple;
    rs_json_end_array(path);
    rs_json_end_object(path);
    RS_TRY(rs_json_tree(&tuple, path, w->err));
    return name_entry(
        w, rs_profile_part(w->profile, root == w->model ? RS_PART_MODEL : RS_PART_OPTIMIZER), key,
        tuple);
}

/* The parts of a key below its root. Those that are NULL or negative are left out. */
typedef struct key_path {
    const char *section;
    int64_t number;
    const char *name;
    const char *leaf;
} key_path;

static rs_status make_key(const char **out, dcp_writer *w, const char *root, key_path at) {
    rs_text key = {.arena = w->scratch};
    rs_json_writer path;
    const char *dict = root;
    size_t length = root == w->model     ? w->model_dict
                    : root == w->average ? w->average_dict
                                         : strlen(root);
    if (root[length]) {
        RS_TRY(rs_arena_printf(&dict, w->scratch, w->err, "%.*s", (int)length, root));
        RS_TRY(rs_arena_printf(&at.name, w->scratch, w->err, "%s%s", root + length, at.name));
    }
    RS_TRY(begin_path(&path, w, dict));
    rs_text_printf(&key, "%s", dict);
    const char *parts[] = {at.section, at.name, at.leaf};
    const char *separator = "";
    for (size_t i = 0; i < RS_COUNT(parts); i++) {
        if (i == 1 && at.number >= 0) {
            rs_text_printf(&key, ".%" PRId64, at.number);
            rs_json_put_integer(&path, NULL, at.number);
        } else if (parts[i]) {
            rs_text_printf(&key, "%s%s", separator, parts[i]);
            rs_json_put_string(&path, NULL, parts[i]);
            separator = ".";
        }
    }
    RS_TRY(rs_text_check(&key, w->err));
    *out = rs_text_string(&key);
    return end_path(&path, w, *out, root);
}

/* The key and path of an entry of the source's tree, under the target's root if it is under the
 * source's root of that name. `part` is where it goes if it keeps its key. */
static rs_status keep_key(const char **out, dcp_writer *w, rs_json_member entry, const char *root,
                          size_t part) {
    const char *before = root ? string_of(w->tree, root, NULL) : NULL;
    const char *after = rs_same(root, "model") ? w->model : w->optimizer;
    const json_object *path = rs_json_get(entry.value, "path");
    *out = entry.key;
    if (!before || rs_same(before, after) || !rs_starts_with(entry.key, before))
        return name_entry(w, part, entry.key, path);
    const json_object *parts = rs_json_get(path, "__tuple__");
    size_t at = 0;
    size_t length = 0;
    for (; at < rs_json_length(parts) && length < strlen(before); at++) {
        const char *name = json_object_get_string(rs_json_at(parts, at));
        length += strlen(name ? name : "") + 1;
    }
    if (!parts || length != strlen(before))
        return make_key(out, w, after,
                        (key_path){.number = -1, .name = entry.key + strlen(before)});
    RS_TRY(rs_arena_printf(out, w->scratch, w->err, "%s%s", after, entry.key + length));
    rs_json_writer moved;
    RS_TRY(begin_path(&moved, w, after));
    for (; at < rs_json_length(parts); at++)
        rs_json_put_value(&moved, NULL, rs_json_at(parts, at));
    return end_path(&moved, w, *out, after);
}

/* ---- Tensors. ---- */

/* FSDP2 keeps no 16-bit copy of a weight, so that is stored as its master. */
static rs_status put_tensor(dcp_writer *w, size_t shard, int slot) {
    const rs_shape *shape = &w->target->metadata.layout.shards.items[shard].shape;
    const rs_param *param = rs_plan_param(w->target, shard);
    if (slot == RS_WEIGHT && rs_param_has(param, RS_MASTER))
        slot = RS_MASTER;
    const rs_slot *held = &param->slots[slot];
    if (held->is_scalar)
        return rs_state_put_scalar(w->out, held->dtype, held->bits, w->err);
    return rs_state_put_slot(w->out, shard, slot, held->shape ? held->shape : shape, w->err);
}

/* ---- The source's tree. ---- */

/* Whether the target has the slot that a tensor of the tree was read into. */
static bool find_slot(size_t *shard, int *slot, const dcp_writer *w, const json_object *tensor) {
    const rs_model *model = &w->target->metadata.model;
    size_t param = rs_map_get(&model->by_name, string_of(tensor, "param", ""));
    *shard = param == RS_NONE ? RS_NONE : w->shards[param];
    *slot = rs_model_find_slot(model, string_of(tensor, "slot", ""));
    return *shard != RS_NONE && *slot >= 0 && rs_param_has(&model->params.items[param], *slot);
}

/* The source's tree is kept if its keys are exactly the target's tensors, which a change of dialect
 * can end. --like, another kernel and --drop step-counts also need a new tree. */
static rs_status check_tree(dcp_writer *w) {
    const rs_plan *target = w->target;
    const rs_model *model = &target->metadata.model;
    bool is_trained = rs_model_is_trained(model);
    unsigned *held; /* by shard: a bit for each slot */
    RS_NEW(held, target->metadata.layout.shards.count, w->scratch, w->err);
    RS_NEW(w->shards, model->params.count, w->scratch, w->err);
    for (size_t param = 0; param < model->params.count; param++)
        w->shards[param] = RS_NONE;
    RS_EACH (weight, w->plan.weights)
        w->shards[target->metadata.layout.shards.items[weight->shard].boxes.items[0].param] =
            weight->shard;

    const char *dialect = target->metadata.layout.dialect;
    w->keeps_tree =
        w->tree && w->tree == w->job && rs_same(string_of(w->tree, "dialect", dialect), dialect);
    RS_JSON_EACH (tensor, rs_json_get(w->tree, "tensors")) {
        size_t shard;
        int slot;
        if (find_slot(&shard, &slot, w, tensor.value))
            held[shard] |= 1U << slot;
        else if (slot == RS_WEIGHT ||
                 (is_trained && !rs_same(string_of(tensor.value, "slot", ""), RS_EMA)))
            w->keeps_tree = false;
    }
    RS_EACH (weight, w->plan.weights)
        for (int slot = 0; slot < model->slot_count; slot++)
            if (slot == RS_WEIGHT ||
                rs_torch_slot_key(rs_plan_param(target, weight->shard), model, slot))
                w->keeps_tree &= held[weight->shard] >> slot & 1;
    if (!is_trained)
        return RS_OK;

    rs_choice fused = target->request->settings.fused;
    const json_object *groups = target->source->run.groups;
    for (size_t i = 0; fused != RS_UNSET && i < rs_json_length(groups); i++)
        if (rs_json_is_true(rs_json_get(rs_json_at(groups, i), "fused")) != (fused == RS_YES))
            w->keeps_tree = false;
    w->keeps_tree &= rs_plan_keeps(target, RS_DCP_STEP_COUNTS);
    return RS_OK;
}

static rs_status put_kept_tensors(dcp_writer *w) {
    RS_JSON_EACH (tensor, rs_json_get(w->tree, "tensors")) {
        size_t shard;
        int slot;
        const char *key;
        if (!find_slot(&shard, &slot, w, tensor.value))
            continue;
        size_t part =
            rs_profile_part(w->profile, slot == RS_WEIGHT ? RS_PART_MODEL : RS_PART_OPTIMIZER);
        RS_TRY(keep_key(&key, w, tensor, slot == RS_WEIGHT ? "model" : "optimizer", part));
        RS_TRY(put_tensor(w, shard, slot));
    }
    return RS_OK;
}

/* The run state may still list state that an earlier conversion dropped. */
static bool has_state(const rs_plan *target, const char *name) {
    return rs_metadata_state(target->source, name) && rs_plan_keeps(target, name);
}

static bool is_wanted(const dcp_writer *w, rs_json_member entry) {
    const char *state = string_of(entry.value, "state", NULL);
    const char *root = string_of(entry.value, "root", NULL);
    if (rs_same(root, "optimizer") && !w->keeps_tree)
        return false;
    if (rs_map_get(&w->written, entry.key) != RS_NONE)
        return false;
    if (rs_same(state, RS_DCP_STEP_COUNTS))
        return !w->target->drops_training;
    if (rs_same(root, "model")) /* which even a job that loads only the weights asks for */
        return !(state && rs_request_drops(w->target->request, state)) &&
               (w->kept || rs_json_get(entry.value, "archive") ||
                rs_json_get(entry.value, "same_as"));
    return state ? has_state(w->target, state) : !w->target->drops_training;
}

/* The part that takes an entry of the source, or RS_NONE. A tool reads no other job's entries. */
static size_t part_for(const dcp_writer *w, const char *root, size_t old_part) {
    if (root)
        return rs_profile_part(w->profile,
                               rs_same(root, "model") ? RS_PART_MODEL : RS_PART_OPTIMIZER);
    if (has_source_profile(w))
        return w->profile->parts[old_part].container ? old_part : RS_NONE;
    return w->profile->tool ? RS_NONE : rs_profile_part(w->profile, RS_PART_REST);
}

static rs_status put_other(dcp_writer *w, const json_object *others, rs_json_member entry) {
    const char *root = string_of(entry.value, "root", NULL);
    const rs_extra_state *state =
        rs_metadata_state(w->target->source, string_of(entry.value, "state", ""));
    const char *key;
    int64_t old_part = 0;
    rs_json_integer(&old_part, rs_json_get(entry.value, "part"));
    old_part = old_part > 0 && old_part < RS_MOST_PARTS ? old_part : 0;
    size_t part = part_for(w, root, old_part);
    /* torchtitan's releases have different data loaders. */
    if (w->tool == &rs_tool_torchtitan && !root && !rs_dcp_is_per_rank(entry.key) &&
        !rs_json_get(rs_json_get(w->job, "others"), entry.key))
        part = RS_NONE;
    if (part != RS_NONE && w->profile->parts[part].container == RS_IN_DCP) {
        RS_TRY(keep_key(&key, w, entry, root, part));
        return rs_dcp_put_kept(&w->out->dcp, key, others, entry.key,
                               w->kept ? &w->kept->large : NULL, w->err);
    }
    const rs_profile *old =
        rs_profile_named(w->profile->format, string_of(w->tree, "profile", NULL));
    const rs_torch_archive *archive = w->kept ? &w->kept->archives[old_part] : NULL;
    const rs_py *value =
        archive ? rs_state_seek(&w->cursor, archive->root, rs_json_get(entry.value, "path"),
                                old->parts[old_part].mount)
                : NULL;
    if (value && part != RS_NONE && w->profile->parts[part].container == RS_IN_ARCHIVE) {
        RS_TRY(keep_key(&key, w, entry, root, part));
        rs_state_put_copy(w->out, archive, value);
        return RS_OK;
    }
    if (!state || (w->tool && state->format && strstr(state->format, w->tool->name)))
        return RS_OK; /* a count, a buffer that the model rebuilds, or what the tool makes again */
    return rs_plan_lose(w->target, state->name, w->err, "%s", state->what);
}

/* Where the job of --like keeps the step beside its optimizer, that entry gets the source's.
 * torchtitan gets its schedule too. */
static rs_status put_job_steps(dcp_writer *w) {
    size_t part = rs_profile_part(w->profile, RS_PART_REST);
    int64_t step = w->target->metadata.run.step;
    RS_JSON_EACH (entry, rs_json_get(w->job, "others")) {
        rs_text value = {.arena = w->scratch};
        bool is_made = rs_json_get(entry.value, "counts");
        if (step == RS_UNKNOWN || part == RS_NONE || rs_map_get(&w->written, entry.key) != RS_NONE)
            continue;
        if (is_made)
            rs_pickle_integer(&value, step);
        else if (w->tool == &rs_tool_torchtitan)
            RS_TRY(
                rs_torchtitan_make_entry(&is_made, &value, entry.key, w->target, &w->plan, w->err));
        if (!is_made)
            continue;
        RS_TRY(name_entry(w, part, entry.key, rs_json_get(entry.value, "path")));
        RS_TRY(rs_state_put_pickled(w->out, &value, w->err));
    }
    return RS_OK;
}

static rs_status put_others(dcp_writer *w) {
    const json_object *others = rs_json_get(w->tree, "others");
    RS_JSON_EACH (entry, others)
        if (is_wanted(w, entry))
            RS_TRY(put_other(w, others, entry));
    return put_job_steps(w);
}

/* ---- A new tree. ---- */

static rs_status put_slot(dcp_writer *w, const char *root, key_path at, size_t shard, int slot) {
    const char *key;
    RS_TRY(make_key(&key, w, root, at));
    return put_tensor(w, shard, slot);
}

/* A parameter that never had a gradient has no state at all. */
static rs_status put_state(dcp_writer *w, size_t shard) {
    const rs_metadata *metadata = &w->target->metadata;
    key_path at = {.section = "state",
                   .number = w->numbers ? w->numbers[shard] : -1,
                   .name = metadata->layout.shards.items[shard].name};
    bool is_counted = false;
    for (int slot = 0; slot < metadata->model.slot_count; slot++) {
        at.leaf = rs_torch_slot_key(rs_plan_param(w->target, shard), &metadata->model, slot);
        if (at.leaf)
            RS_TRY(put_slot(w, w->optimizer, at, shard, slot));
        w->has_state |= at.leaf != NULL;
        is_counted |= rs_torch_is_counted(at.leaf);
    }
    if (!is_counted)
        return RS_OK;
    float step = (float)rs_torch_step_of(&w->plan, w->target, shard);
    uint64_t bits = 0;
    const char *key;
    memcpy(&bits, &step, sizeof step);
    at.leaf = "step";
    RS_TRY(make_key(&key, w, w->optimizer, at));
    return rs_state_put_scalar(w->out, RS_F32, bits, w->err);
}

static rs_status put_setting(dcp_writer *w, key_path at, const rs_text *value) {
    const char *key;
    RS_TRY(make_key(&key, w, w->optimizer, at));
    return rs_state_put_pickled(w->out, value, w->err);
}

static rs_status put_settings(dcp_writer *w, key_path at, const json_object *settings) {
    RS_JSON_EACH (setting, settings) {
        rs_text value = {.arena = w->scratch};
        at.leaf = setting.key;
        RS_TRY(rs_pickle_json(&value, setting.value, w->err));
        RS_TRY(put_setting(w, at, &value));
    }
    return RS_OK;
}

static void pickle_names(rs_text *pickle, const dcp_writer *w, const rs_torch_group *group) {
    rs_pickle_begin_list(pickle);
    RS_EACH (shard, group->shards) {
        if (w->numbers)
            rs_pickle_integer(pickle, w->numbers[*shard]);
        else
            rs_pickle_string(pickle, w->target->metadata.layout.shards.items[*shard].name);
    }
    rs_pickle_end_list(pickle);
}

static rs_status put_group(dcp_writer *w, const rs_torch_group *group, int64_t number) {
    if (job_is(w, "flat")) {
        RS_EACH (shard, group->shards) {
            const char *name = w->target->metadata.layout.shards.items[*shard].name;
            RS_TRY(put_settings(w,
                                (key_path){.section = "param_groups", .number = -1, .name = name},
                                group->settings));
        }
        return RS_OK;
    }
    key_path at = {.section = "param_groups", .number = number, .leaf = "params"};
    rs_text names = {.arena = w->scratch};
    pickle_names(&names, w, group);
    RS_TRY(put_settings(w, at, group->settings));
    return put_setting(w, at, &names);
}

/* A job with several optimizers has a root for each, or lets get_state_dict join them. */
static const char *root_of(const dcp_writer *w, const rs_torch_group *group,
                           const char *first_root) {
    const char *root =
        rs_json_string(rs_json_at(rs_json_get(w->job, "optimizers"), group->instance));
    return root && group->instance > 0 ? root : first_root;
}

static rs_status put_listed_groups(dcp_writer *w, const char *first_root) {
    rs_text list = {.arena = w->scratch};
    rs_pickle_begin_list(&list);
    RS_EACH (group, w->plan.groups) {
        if (!rs_same(root_of(w, group, first_root), w->optimizer))
            continue;
        rs_pickle_begin_dict(&list);
        RS_TRY(rs_pickle_members(&list, group->settings, w->err));
        rs_pickle_string(&list, "params");
        pickle_names(&list, w, group);
        rs_pickle_end_dict(&list);
    }
    rs_pickle_end_list(&list);
    return put_setting(w, (key_path){.section = "param_groups", .number = -1}, &list);
}

/* Writes the groups and the state of the optimizer whose root is w->optimizer. */
static rs_status put_optimizer(dcp_writer *w, const char *first_root) {
    bool is_pickled = rs_profile_container(w->profile, RS_PART_OPTIMIZER) != RS_IN_DCP;
    bool is_listed = is_pickled || job_is(w, "listed");
    size_t keys = w->written.count;
    int64_t groups = 0;
    int64_t members = 0;
    RS_EACH (group, w->plan.groups) {
        if (!rs_same(root_of(w, group, first_root), w->optimizer))
            continue;
        RS_EACH (shard, group->shards) {
            if (w->numbers)
                w->numbers[*shard] = members++;
            RS_TRY(put_state(w, *shard));
        }
        if (!is_listed)
            RS_TRY(put_group(w, group, groups++));
    }
    if (is_pickled && w->written.count == keys) { /* load_state_dict needs the key */
        rs_text empty = {.arena = w->scratch};
        rs_pickle_begin_dict(&empty);
        rs_pickle_end_dict(&empty);
        RS_TRY(put_setting(w, (key_path){.section = "state", .number = -1}, &empty));
    }
    return is_listed ? put_listed_groups(w, first_root) : RS_OK;
}

static rs_status put_optimizers(dcp_writer *w) {
    const json_object *recorded = rs_json_get(w->job, "by_position");
    const char *first_root = w->optimizer;
    rs_map roots = {0};
    if (recorded ? rs_json_is_true(recorded) : w->profile->is_by_position)
        RS_NEW(w->numbers, w->target->metadata.layout.shards.count, w->scratch, w->err);
    RS_EACH (group, w->plan.groups) {
        w->optimizer = root_of(w, group, first_root);
        if (rs_map_get(&roots, w->optimizer) != RS_NONE)
            continue;
        RS_TRY(rs_map_put(&roots, w->optimizer, 0, w->scratch, w->err));
        RS_TRY(put_optimizer(w, first_root));
    }
    w->optimizer = first_root;
    if (!w->numbers || w->plan.groups.count == 0 || recorded)
        return RS_OK;
    return rs_note_action(&w->target->report.notes, w->err,
                          "give the job's optimizer the same %zu group(s) in the same order, as it "
                          "loads its state by position; --like takes them from the job",
                          w->plan.groups.count);
}

static rs_status put_new_tree(dcp_writer *w) {
    /* Only the source's own tree has a place for optimizer state that is not in slots. */
    static const char *const unplaced[] = {RS_STATE_OPTIMIZER, RS_DCP_STEP_COUNTS};
    for (size_t i = 0; i < RS_COUNT(unplaced); i++) {
        const rs_extra_state *state = rs_metadata_state(w->target->source, unplaced[i]);
        if (state && rs_same(state->format, w->profile->format) &&
            rs_plan_keeps(w->target, unplaced[i]))
            RS_TRY(rs_plan_lose(w->target, unplaced[i], w->err, "%s, which cannot get other keys",
                                state->what));
    }
    RS_TRY(rs_torch_plan_optimizer(&w->plan, w->target, w->err));
    /* save_pretrained stores a tied weight once. */
    bool has_aliases = rs_profile_container(w->profile, RS_PART_MODEL) != RS_IN_SAFETENSORS;
    bool is_saved_by_peft =
        w->profile->tool == &rs_tool_trainer && rs_model_lacks_base(&w->target->metadata.model);
    RS_EACH (weight, w->plan.weights) {
        const char *name = weight->name;
        if (is_saved_by_peft)
            RS_TRY(rs_adapter_saved_name(&name, name, w->scratch, w->err));
        if (has_aliases || !weight->is_alias)
            RS_TRY(put_slot(w, w->model, (key_path){.number = -1, .name = name}, weight->shard,
                            RS_WEIGHT));
    }
    RS_TRY(put_optimizers(w));
    int average = rs_model_find_slot(&w->target->metadata.model, RS_EMA);
    RS_EACH (weight, w->plan.weights)
        if (w->average && rs_param_has(rs_plan_param(w->target, weight->shard), average))
            RS_TRY(put_slot(w, w->average, (key_path){.number = -1, .name = weight->name},
                            weight->shard, average));
    if (w->plan.groups.count == 0)
        return RS_OK;
    if (!w->has_state)
        return rs_note_action(&w->target->report.notes, w->err,
                              "the optimizer has taken no step, so load only the model's state");
    if (!isnan(w->target->metadata.run.learning_rate))
        return RS_OK;
    return rs_note_action(&w->target->report.notes, w->err,
                          "if the job has a scheduler, convert with its peak rate as --settings "
                          "lr=X: the source does not tell, and dcp.load asks for initial_lr");
}

/* ---- The report. ---- */

/* dcp.load fails on any key that its job has and the checkpoint lacks. */
static rs_status report_absent_keys(dcp_writer *w) {
    const char *absent = w->average || rs_same(w->model, string_of(w->job, "average", NULL))
                             ? NULL
                             : string_of(w->job, "average", NULL);
    const char *of_rank = NULL;
    size_t count = absent != NULL;
    if (w->target->drops_training)
        return RS_OK;
    RS_JSON_EACH (entry, rs_json_get(w->job, "others")) {
        if (rs_json_get(entry.value, "root"))
            continue;
        if (rs_map_get(&w->written, entry.key) == RS_NONE && count++ == 0)
            absent = entry.key;
        if (rs_dcp_is_per_rank(entry.key) && !rs_json_get(entry.value, "state"))
            of_rank = entry.key;
    }
    if (of_rank && w->target->reference->layout.topology.sharding !=
                       w->target->metadata.layout.topology.sharding)
        RS_TRY(
            rs_note_action(&w->target->report.notes, w->err,
                           "random states such as '%s' belong to the old ranks; leave them out of "
                           "the state that the job loads",
                           of_rank));
    if (!absent)
        return RS_OK;
    if (!rs_same(w->profile->format, RS_DCP_FORMAT))
        return rs_note_action(&w->target->report.notes, w->err,
                              "the job must do without '%s'%s, which the source does not have",
                              absent, count > 1 ? " and other entries" : "");
    return rs_note_action(
        &w->target->report.notes, w->err,
        "leave '%s'%s out of the state that the job loads, as dcp.load fails on a "
        "missing key",
        absent, count > 1 ? " and the other entries that are not written" : "");
}

/* A weight that has a master is stored as that master, so a cast of it would change nothing. */
rs_status rs_dcp_check_masters(rs_plan *target, rs_error *err) {
    const rs_model *model = &target->metadata.model;
    size_t masters = 0;
    RS_EACH (param, model->params) {
        const rs_param *before = &target->source->model.params.items[param - model->params.items];
        rs_dtype dtype = param->slots[RS_WEIGHT].dtype;
        if (!rs_param_has(param, RS_MASTER))
            continue;
        if (dtype == target->request->dtype && dtype != before->slots[RS_WEIGHT].dtype &&
            dtype != param->slots[RS_MASTER].dtype)
            return rs_fail(err, RS_EUSAGE,
                           "--dtype %s cannot apply to '%s': %s stores a trained weight once, in "
                           "its master's %s. Leave --dtype out, or add --weights-only",
                           rs_dtype_name(dtype), param->name, target->metadata.format,
                           rs_dtype_name(param->slots[RS_MASTER].dtype));
        masters++;
    }
    if (masters == 0)
        return RS_OK;
    return rs_note(&target->report.notes, err,
                   "%zu weight(s) are stored as their masters, since FSDP2 keeps no 16-bit copy",
                   masters);
}

/* DCP has no place for the batch size, so the job's own setting decides. */
static rs_status report_batch(rs_plan *target, rs_error *err) {
    const rs_run_state *run = &target->source->run;
    int64_t batch = 0;
    RS_JSON_EACH (format, run->by_format)
        if (batch <= 0)
            rs_json_integer(&batch, rs_json_get(format.value, "global_batch_size"));
    if (batch <= 0 && run->step > 0 && run->consumed_samples % run->step == 0)
        batch = run->consumed_samples / run->step;
    if (batch <= 0 || target->drops_training)
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "keep the run's global batch of %" PRId64 " samples", batch);
}

static void put_root(rs_text *text, const char *root, const char *value) {
    rs_json_writer literal = {.text = text}; /* Python reads JSON's strings */
    rs_label name = {""};
    snprintf(name.text, sizeof name.text, "%.*s", (int)rs_max(strlen(root), 1) - 1, root);
    if (root[0])
        rs_json_put_string(&literal, NULL, name.text);
    rs_text_printf(text, root[0] ? ": %s" : "**%s", value);
}

static void report_load_call(dcp_writer *w) {
    const rs_plan *target = w->target;
    rs_text *text = &w->target->report.resume_with;
    if (w->tool) {
        rs_tool_say_resume(w->tool, w->target);
        return;
    }
    if (!rs_same(w->profile->format, RS_DCP_FORMAT) || w->parts[0].name) {
        bool is_file = target->format->suffix;
        rs_text_printf(text, is_file ? "torch.load("
                             : w->parts[0].container != RS_IN_SAFETENSORS || !target->drops_training
                                 ? "accelerator.load_state("
                                 : "transformers.AutoModel.from_pretrained(");
        rs_json_put_string(&(rs_json_writer){.text = text}, NULL, target->metadata.path);
        rs_text_printf(text, ")");
        return;
    }
    bool is_per_rank = false;
    RS_EACH (state, target->source->extra_states)
        is_per_rank |= state->is_per_rank && rs_plan_keeps(target, state->name);
    rs_text_printf(text, "dcp.load({");
    put_root(text, w->model, "model_state");
    if (rs_model_is_trained(&target->metadata.model) || has_state(target, RS_STATE_OPTIMIZER)) {
        rs_text_printf(text, ", ");
        put_root(text, w->optimizer, "optimizer_state");
        const json_object *roots = rs_json_get(w->job, "optimizers");
        for (size_t i = 1; rs_json_string(rs_json_at(roots, i)); i++) {
            rs_text_printf(text, ", ");
            put_root(text, rs_json_string(rs_json_at(roots, i)), "optimizer_state");
            rs_text_printf(text, "_%zu", i + 1);
        }
    }
    rs_text_printf(text, "}, checkpoint_id=");
    rs_json_put_string(&(rs_json_writer){.text = text}, NULL, target->metadata.path);
    rs_text_printf(text, ")  # between get_state_dict and set_state_dict, on %s",
                   is_per_rank ? "as many ranks as saved it" : "any number of ranks");
}

/* ---- The format's hooks. ---- */

/* The job keeps its number of ranks even if its optimizer is only carried. If per-rank state came
 * through a one-file format, the default is the number of ranks that saved that state. */
static rs_status plan_topology(dcp_writer *w) {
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
    target->metadata.layout.scheme = topology->sharding > 1 ? RS_DCP_SCHEME : NULL;
    return RS_OK;
}

/* The target follows --like, or else the source. It gets the state of the profile's tool unless
 * that checkpoint has none, as accelerate's own saves have no Trainer's. */
static rs_status choose_profile(dcp_writer *w) {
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

rs_status rs_dcp_plan_layout(rs_plan *target, rs_error *err) {
    const rs_metadata *source = target->source;
    dcp_writer *w;
    RS_NEW(w, 1, target->scratch, err);
    *w = (dcp_writer){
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

static rs_status finish_parts(dcp_writer *w) {
    size_t loop = rs_profile_part(w->profile, RS_PART_LOOP);
    if (w->tool && loop != RS_NONE)
        RS_TRY(enter_part(w, loop));
    for (size_t i = 0; i < RS_MOST_PARTS; i++)
        if (w->parts[i].container)
            RS_TRY(rs_state_finish(&w->parts[i], w->err));
    return w->tool && w->tool->plan_files ? w->tool->plan_files(w->target, &w->plan, w->err)
                                          : RS_OK;
}

/* One file has no room for others. Those that hold state are declared, and so refused. */
static rs_status report_files_left(rs_plan *target, rs_error *err) {
    RS_EACH (attachment, target->source->attachments)
        if (attachment->belonging != RS_OF_READER && !attachment->state)
            return rs_note(&target->report.notes, err,
                           "files such as %s stay behind, as the target is one file",
                           attachment->name);
    return RS_OK;
}

rs_status rs_dcp_plan_files(rs_plan *target, rs_error *err) {
    dcp_writer *w = target->format_state;
    RS_TRY(check_tree(w));
    RS_TRY(enter_part(w, 0));
    RS_TRY(w->keeps_tree ? put_kept_tensors(w) : put_new_tree(w));
    RS_TRY(put_others(w));
    RS_TRY(finish_parts(w));
    RS_TRY(rs_dcp_check_masters(target, err));
    RS_TRY(report_batch(target, err));
    if (w->profile->tool == &rs_tool_torchtitan) {
        RS_TRY(rs_torchtitan_report(target, w->job, &w->written, err));
    } else {
        RS_TRY(report_absent_keys(w));
        report_load_call(w);
    }
    if (target->format->suffix)
        return report_files_left(target, err);
    RS_TRY(rs_plan_config(target, NULL, err));
    return rs_plan_carry_attachments(target, err);
}
