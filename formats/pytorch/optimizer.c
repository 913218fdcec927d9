/* Reading the optimizer of a state tree as slots, a step and groups. One that cannot be
 * expressed so is left unread, which is no error: its entries are then carried as they are. */
#include "tree.h"

#include "store/folder.h"

#include <ctype.h>

#define STATE "state."
#define GROUPS "param_groups"
/* A file needs this many step counts before their agreement is taken as evidence. */
#define ENOUGH_STEP_COUNTS 4

/* The end of a key, "<owner>.<leaf>", where the owner is a parameter or the number of a group. */
typedef struct key_parts {
    const char *owner; /* NULL if the key is not in that section of the optimizer */
    const char *leaf;
} key_parts;

static rs_status split_key(key_parts *out, rs_tree_reader *r, const char *key,
                           const char *section) {
    const char *rest = rs_tree_within_optimizer(r, key);
    *out = (key_parts){0};
    if (!rest || !rs_starts_with(rest, section))
        return RS_OK;
    rest += strlen(section);
    const char *dot = strrchr(rest, '.');
    out->leaf = dot ? dot + 1 : rest;
    return rs_arena_printf(&out->owner, r->scratch, r->err, "%.*s", dot ? (int)(dot - rest) : 0,
                           rest);
}

/* Which of the job's optimizers a key belongs to. */
static size_t instance_of(const rs_tree_reader *r, const char *key) {
    size_t length = rs_tree_within_optimizer(r, key) - key;
    size_t instance = 0;
    while (strlen(r->optimizers.items[instance]) != length ||
           !rs_starts_with(key, r->optimizers.items[instance]))
        instance++;
    return instance;
}

static rs_status leave_unread(rs_tree_reader *r, const char *subject, const char *reason) {
    return r->unread ? RS_OK
                     : rs_arena_printf(&r->unread, r->scratch, r->err, "'%s' %s", subject, reason);
}

/* ---- Whether the state fits into slots. ---- */

/* State of its own shape can be a slot if its parameter is stored as it is, and its chunks are
 * whole rows. A scalar is written again without axes. */
static bool fits_reduced(const rs_tree_reader *r, const rs_state_entry *entry,
                         const rs_stored_tensor *weight, int slot) {
    const rs_shard *shard = &r->metadata->layout.shards.items[weight->shard];
    if (entry->shape.ndim <= 1 && rs_shape_elements(&entry->shape) == 1)
        return entry->shape.ndim == 0 && rs_slot_is_scalar(slot, &entry->shape, &weight->shape);
    RS_EACH (chunk, entry->chunks)
        for (int axis = 1; axis < entry->shape.ndim; axis++)
            if (chunk->origin[axis] > 0 && entry->shape.dims[0] > 1)
                return false;
    return slot >= RS_STANDARD_SLOTS && rs_shard_keeps_order(shard) &&
           rs_shape_equal(&shard->shape, &weight->shape);
}

/* What one weight has in the optimizers. */
typedef struct weight_state {
    unsigned moments; /* a bit for each slot */
    bool has_factors; /* in place of the second moment */
    size_t instance;  /* plus 1 */
} weight_state;

static rs_status check_state(rs_tree_reader *r) {
    rs_model trial = r->metadata->model;
    weight_state *held; /* by stored tensor */
    RS_NEW(held, r->stored_tensors.count, r->scratch, r->err);
    RS_EACH (entry, r->tree.entries) {
        key_parts at;
        const rs_stored_tensor *weight;
        RS_TRY(split_key(&at, r, entry->key, STATE));
        if (!at.owner)
            continue;
        RS_TRY(rs_tree_find_weight(&weight, r, at.owner));
        if (!weight || weight->shard == RS_NONE)
            return leave_unread(r, entry->key, "names no weight of the model");
        weight_state *state = &held[weight - r->stored_tensors.items];
        if (state->instance && state->instance != instance_of(r, entry->key) + 1)
            return leave_unread(r, entry->key, "is of a weight that two optimizers train");
        state->instance = instance_of(r, entry->key) + 1;
        if (rs_same(at.leaf, "step") && rs_shape_elements(&entry->shape) == 1)
            continue;
        int slot = rs_same(at.leaf, "exp_avg") ? RS_MOMENT1 : RS_MOMENT2;
        bool is_moment = rs_same(at.leaf, "exp_avg") || rs_same(at.leaf, "exp_avg_sq");
        if (!is_moment && trial.slot_count < RS_MAX_SLOTS)
            RS_TRY(rs_model_slot(&slot, &trial, at.leaf, r->scratch, r->err));
        if ((!is_moment && slot < RS_STANDARD_SLOTS) || entry->dtype == RS_NO_DTYPE)
            return leave_unread(r, entry->key, "is of a kind that is not known");
        bool is_elementwise = rs_shape_equal(&entry->shape, &weight->shape);
        if (!is_elementwise && !fits_reduced(r, entry, weight, slot))
            return leave_unread(r, entry->key, "is not shaped like its parameter");
        state->moments |= is_moment ? 1U << slot : 0;
        state->has_factors |= !is_elementwise && entry->shape.ndim > 0;
    }
    /* The other formats expect the same moments of every parameter that has any. */
    unsigned moments = 0;
    for (size_t i = 0; i < r->stored_tensors.count; i++)
        moments |= held[i].moments;
    for (size_t i = 0; i < r->stored_tensors.count; i++)
        if (held[i].moments && !held[i].has_factors && held[i].moments != moments)
            return leave_unread(r, r->stored_tensors.items[i].name,
                                "has one moment, and others two");
    return RS_OK;
}

/* ---- Slots and steps. ---- */

/* The step counts in one file, or in all files. */
typedef struct step_range {
    int64_t least;
    int64_t most;
    size_t count;
} step_range;

static void add_step(step_range *t, int64_t step) {
    t->least = t->count > 0 && t->least < step ? t->least : step;
    t->most = t->count > 0 && t->most > step ? t->most : step;
    t->count++;
}

static rs_status read_count(int64_t *out, rs_tree_reader *r, const rs_state_entry *entry,
                            rs_arena *header) {
    rs_torch_archive archive;
    RS_TRY(rs_state_open(&archive, &r->tree, entry, header, r->err));
    double number;
    if (!rs_torch_is_tensor(archive.root) && !rs_py_real(&number, archive.root))
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s: '%s' is no number", r->tree.path, entry->key);
    return rs_torch_count(out, &archive, archive.root, entry->key, r->err);
}

/* A parameter that missed steps has a lower count, in whichever file. Counts that differ only from
 * file to file are of two saves. */
static rs_status check_one_save(const rs_tree_reader *r, const step_range *by_file,
                                const step_range *all) {
    const rs_metadata *metadata = r->metadata;
    const char *older = NULL;
    const char *newer = NULL;
    for (size_t file = 0; file < metadata->files.count; file++) {
        const step_range *t = &by_file[file];
        if (t->least != t->most)
            return RS_OK;
        if (t->count >= ENOUGH_STEP_COUNTS && t->most == all->least)
            older = metadata->files.items[file]->path;
        if (t->count >= ENOUGH_STEP_COUNTS && t->most == all->most)
            newer = metadata->files.items[file]->path;
    }
    if (!older || !newer)
        return RS_OK;
    return rs_fail(r->err, RS_ECORRUPT,
                   "%s holds state of step %" PRId64 ", but %s of step %" PRId64
                   "; the files are from two saves (if not, give --replicas first)",
                   older, all->least, newer, all->most);
}

/* For the one entry that holds the whole list of groups. */
static rs_status add_listed_steps(step_range *all, rs_tree_reader *r, const rs_state_entry *entry,
                                  rs_arena *header) {
    rs_torch_archive archive;
    RS_TRY(rs_state_open(&archive, &r->tree, entry, header, r->err));
    for (size_t i = 0; i < rs_py_length(archive.root); i++) {
        const rs_py *count = rs_py_get(rs_py_at(archive.root, i), "step");
        double number;
        int64_t step;
        if (!count || (!rs_torch_is_tensor(count) && !rs_py_real(&number, count)))
            continue;
        RS_TRY(rs_torch_count(&step, &archive, count, entry->key, r->err));
        add_step(all, step);
    }
    return RS_OK;
}

/* Apex's optimizers count in their groups. Others leave a count there as they loaded it. */
static rs_status read_steps(rs_tree_reader *r, const char *section) {
    step_range all = {0};
    step_range *by_file;
    rs_torch_steps steps = {0};
    RS_NEW(by_file, r->metadata->files.count, r->scratch, r->err);
    RS_EACH (entry, r->tree.entries) {
        const char *rest = rs_tree_within_optimizer(r, entry->key);
        int64_t step;
        if (rest && rs_same(section, GROUPS) && rs_same(rest, "param_groups"))
            RS_TRY_IN_SCRATCH(header, add_listed_steps(&all, r, entry, &header));
        if (!rest || !rs_starts_with(rest, section) || !rs_ends_with(rest, ".step"))
            continue;
        RS_TRY_IN_SCRATCH(header, read_count(&step, r, entry, &header));
        add_step(&all, step);
        add_step(&by_file[entry->chunks.items[0].file], step);
        key_parts at;
        const rs_stored_tensor *weight = NULL;
        RS_TRY(split_key(&at, r, entry->key, STATE));
        if (at.owner)
            RS_TRY(rs_tree_find_weight(&weight, r, at.owner));
        if (weight)
            RS_PUSH(steps, ((rs_torch_step){.shard = weight->shard, .step = step}), r->scratch,
                    r->err);
    }
    if (all.count == 0)
        return rs_same(section, STATE) ? read_steps(r, GROUPS) : RS_OK;
    bool trusts_replicas = r->source->options->trusts_replicas;
    rs_run_state *run = &r->metadata->run;
    int64_t counted = all.most;
    if (all.least != all.most && !trusts_replicas) {
        RS_TRY(check_one_save(r, by_file, &all));
        r->steps_differ = steps.count == 0; /* between groups, which only the tree records */
    }
    RS_TRY(rs_torch_adopt_steps(&counted, r->metadata, &steps, trusts_replicas, r->err));
    if (run->step == RS_UNKNOWN || run->optimizer_step != counted) /* else reshard.json has both */
        run->step = counted;
    return RS_OK;
}

static rs_status read_slots(rs_tree_reader *r) {
    RS_EACH (entry, r->tree.entries) {
        key_parts at;
        const rs_stored_tensor *weight;
        int slot;
        RS_TRY(split_key(&at, r, entry->key, STATE));
        if (!at.owner || rs_same(at.leaf, "step"))
            continue;
        RS_TRY(rs_torch_slot(&slot, r->metadata, at.leaf, r->err));
        RS_TRY(rs_tree_find_weight(&weight, r, at.owner));
        RS_TRY(rs_tree_place(r, entry, weight, slot));
    }
    return RS_OK;
}

/* ---- Groups. Each setting is an entry, "<group>.<key>" or "<parameter>.<key>"; or, up to
 * PyTorch 2.3, one entry holds the whole list. ---- */

typedef struct group {
    const char *id;
    rs_json_writer settings; /* builds an object, which stays open */
    rs_indices shards;
    size_t param; /* of its last shard, so that per-parameter settings get the model's order */
    bool is_merged;
} group;

typedef struct groups {
    RS_ARRAY(group) list;
    rs_map by_id;
} groups;

static rs_status add_member(rs_tree_reader *r, group *g, const char *name) {
    const rs_stored_tensor *weight = NULL;
    if (name)
        RS_TRY(rs_tree_find_weight(&weight, r, name));
    if (!weight)
        return leave_unread(r, name ? name : GROUPS, "names no weight of the model");
    if (weight->shard == RS_NONE)
        return RS_OK;
    g->param = r->metadata->layout.shards.items[weight->shard].boxes.items[0].param;
    RS_PUSH(g->shards, weight->shard, r->scratch, r->err);
    return RS_OK;
}

static rs_status find_group(group **out, rs_tree_reader *r, groups *all, const char *id) {
    if (!all->list.items || rs_map_get(&all->by_id, id) == RS_NONE) {
        group fresh = {.id = id, .settings = {.arena = r->scratch}};
        rs_json_begin_object(&fresh.settings, NULL);
        r->is_flat = id[strspn(id, "0123456789")] != '\0';
        if (r->is_flat)
            RS_TRY(add_member(r, &fresh, id));
        RS_TRY(rs_map_put(&all->by_id, id, all->list.count, r->scratch, r->err));
        RS_PUSH(all->list, fresh, r->scratch, r->err);
    }
    *out = &all->list.items[rs_map_get(&all->by_id, id)];
    return RS_OK;
}

static rs_status take_setting(rs_tree_reader *r, groups *all, key_parts at,
                              const rs_torch_archive *archive, const rs_py *value) {
    group *g;
    RS_TRY(find_group(&g, r, all, at.owner));
    if (!at.leaf || rs_same(at.leaf, "step"))
        return RS_OK;
    if (!rs_same(at.leaf, "params"))
        return rs_torch_put_setting(&g->settings, at.leaf, r->metadata, archive, value, r->err);
    for (size_t i = 0; i < rs_py_length(value); i++)
        RS_TRY(add_member(r, g, rs_py_string(rs_py_at(value, i))));
    return RS_OK;
}

static rs_status read_setting(rs_tree_reader *r, groups *all, const rs_state_entry *entry,
                              key_parts at, rs_arena *header) {
    rs_torch_archive archive;
    RS_TRY(rs_state_open(&archive, &r->tree, entry, header, r->err));
    if (at.owner[0])
        return take_setting(r, all, (key_parts){.owner = at.owner + 1, .leaf = at.leaf}, &archive,
                            archive.root);
    r->is_listed = true;
    for (size_t number = 0; number < rs_py_length(archive.root); number++) {
        const rs_py *settings = rs_py_at(archive.root, number);
        RS_TRY(rs_arena_printf(&at.owner, r->scratch, r->err, "%zu", number));
        for (size_t i = 0; i < rs_py_length(settings); i++) {
            at.leaf = rs_py_string(rs_py_key_at(settings, i));
            RS_TRY(take_setting(r, all, at, &archive, rs_py_at(settings, i)));
        }
    }
    return RS_OK;
}

/* Where settings are stored for each parameter, those with equal settings form one group. */
static rs_status put_group(rs_json_writer *json, const rs_tree_reader *r, groups *all,
                           const group *g) {
    json_object *settings;
    RS_TRY(rs_json_tree(&settings, &g->settings, r->err));
    rs_json_begin_object(json, NULL);
    RS_JSON_EACH (setting, settings)
        rs_json_put_value(json, setting.key, setting.value);
    rs_json_begin_array(json, "params");
    RS_EACH (other, all->list) {
        json_object *theirs;
        RS_TRY(rs_json_tree(&theirs, &other->settings, r->err));
        if (other != g && !(r->is_flat && json_object_equal(theirs, settings)))
            continue;
        other->is_merged = true;
        RS_EACH (shard, other->shards)
            rs_torch_put_members(json, r->metadata, *shard);
    }
    rs_json_end_array(json);
    rs_json_end_object(json);
    return RS_OK;
}

static int by_id(const void *left, const void *right) {
    const group *a = left;
    const group *b = right;
    if (!isdigit((unsigned char)a->id[0]) && a->shards.count > 0 && b->shards.count > 0)
        return rs_compare_u64(a->param, b->param);
    int order = rs_compare_u64(strlen(a->id), strlen(b->id));
    return order ? order : strcmp(a->id, b->id);
}

/* DCP spreads the entries over the ranks in any order, so keys and groups are sorted here. */
static rs_status read_groups(rs_json_writer *json, rs_tree_reader *r, size_t instance) {
    groups all = {0};
    rs_names keys = {0};
    RS_EACH (entry, r->tree.entries) {
        const char *rest = rs_tree_within_optimizer(r, entry->key);
        if (rest && rs_starts_with(rest, GROUPS) && instance_of(r, entry->key) == instance)
            RS_PUSH(keys, entry->key, r->scratch, r->err);
    }
    RS_SORT(keys, rs_compare_names);
    RS_EACH (key, keys) {
        key_parts at;
        RS_TRY(split_key(&at, r, *key, GROUPS));
        if (at.owner)
            RS_TRY_IN_SCRATCH(header,
                              read_setting(r, &all, rs_state_find(&r->tree, *key), at, &header));
    }
    RS_SORT(all.list, by_id);
    rs_json_begin_array(json, NULL);
    RS_EACH (g, all.list)
        if (!g->is_merged)
            RS_TRY(put_group(json, r, &all, g));
    rs_json_end_array(json);
    return RS_OK;
}

rs_status rs_tree_read_optimizer(rs_tree_reader *r) {
    rs_json_writer *listed; /* by optimizer */
    RS_NEW(listed, r->optimizers.count, r->scratch, r->err);
    RS_SORT(r->optimizers, rs_compare_names);
    RS_TRY(check_state(r));
    for (size_t i = 0; i < r->optimizers.count && !r->unread; i++) {
        listed[i].arena = r->metadata->arena;
        RS_TRY(read_groups(&listed[i], r, i));
    }
    if (r->unread)
        return RS_OK;
    for (size_t i = 0; i < r->optimizers.count; i++)
        RS_TRY(rs_torch_adopt_instance(r->metadata, &listed[i], i, r->err));
    RS_TRY(read_slots(r));
    return read_steps(r, STATE);
}
