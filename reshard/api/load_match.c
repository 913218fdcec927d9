#include "load_match.h"

#include "checkpoint/losses.h"
#include "family/adapters.h"
#include "tensor/beta_powers.h"
#include "tensor/optimizers.h"

#include <fnmatch.h>
#include <stdio.h>

#define MOST_LISTED 8
/* The word for "drop" that lets tensors which the checkpoint ties be loaded apart. */
#define TIES "ties"

/* Faults of one kind, of which a message lists the first few. */
typedef struct fault_list {
    rs_text text;
    size_t count;
} fault_list;

static rs_text *next_fault(fault_list *faults) {
    if (faults->count++ >= MOST_LISTED)
        return NULL;
    rs_text_printf(&faults->text, "%s", faults->count > 1 ? ", " : "");
    return &faults->text;
}

static void add_tensor(fault_list *faults, const char *slot, const char *name) {
    rs_text *text = next_fault(faults);
    if (text && slot)
        rs_text_printf(text, "the %.32s of ", slot);
    if (text)
        rs_text_printf(text, "'%.120s'", name);
}

static void append_faults(rs_error *err, const char *lead, const fault_list *faults) {
    if (faults->count > 0)
        rs_error_append(err, "%s%s", lead, rs_text_string(&faults->text));
    if (faults->count > MOST_LISTED)
        rs_error_append(err, " and %zu more", faults->count - MOST_LISTED);
}

static bool drops(const rs_match *match, const char *name) {
    RS_EACH (list, match->namer.request->drops) {
        for (const char *at = *list; *at; at += strspn(at, ",")) {
            char pattern[512];
            size_t length = strcspn(at, ",");
            snprintf(pattern, sizeof pattern, "%.*s", (int)rs_min(length, sizeof pattern), at);
            if (rs_same(pattern, name) || fnmatch(pattern, name, 0) == 0)
                return true;
            at += length;
        }
    }
    return false;
}

/* Name 0 is the shard's own, and its aliases follow. NULL after the last. */
static const char *name_at(const rs_declared_shard *shard, size_t index) {
    return index == 0 ? shard->name : shard->aliases ? shard->aliases[index - 1] : NULL;
}

/* ---- What the job declares. ---- */

/* A shard, and what fills it. */
typedef struct matched_shard {
    const rs_declared_shard *shard;
    rs_shard whole;
    int slot;
} matched_shard;

typedef struct shard_matcher {
    rs_match *match;
    const rs_model *model;
    RS_ARRAY(matched_shard) matched;
    const char **owners; /* (parameters): the first name under which its weight was declared */
    fault_list missing;
    fault_list misshapen;
    rs_error *err;
} shard_matcher;

static bool has_slot(const rs_model *model, const rs_shard *whole, int slot, rs_dtype dtype) {
    RS_EACH (box, whole->boxes)
        if (rs_loaded_slot(&model->params.items[box->param], slot, dtype) < 0)
            return false;
    return true;
}

static void count_declared(const shard_matcher *m, const rs_shard *whole, int slot) {
    RS_EACH (box, whole->boxes)
        m->match->declared[box->param * m->model->slot_count + slot]++;
}

/* State that is not shaped like its parameter cannot be fused or transposed with it. */
static rs_status check_shape(bool *fits, shard_matcher *m, const rs_declared_shard *shard,
                             const rs_named *named, int slot) {
    const rs_param *first = rs_shard_param(&named->whole, m->model);
    const rs_slot *stored = &first->slots[rs_loaded_slot(first, slot, shard->dtype)];
    const rs_shape *shape = stored->shape ? stored->shape : &named->shape;
    bool is_joined = stored->shape && !(rs_shard_keeps_order(&named->whole) &&
                                        rs_shape_equal(&named->shape, &first->shape));
    RS_EACH (box, named->whole.boxes) {
        const rs_slot *other = &m->model->params.items[box->param].slots[slot];
        is_joined |= stored->is_scalar && other->bits != stored->bits;
    }
    if (is_joined)
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "the %s of '%s' belongs to that whole parameter, so it has no place in '%s'",
                       shard->slot, first->name, shard->name);
    *fits = stored->is_scalar ? rs_shape_elements(&shard->whole) == 1
                              : rs_shape_equal(&shard->whole, shape);
    rs_text *text = *fits ? NULL : next_fault(&m->misshapen);
    if (text && slot != RS_WEIGHT)
        rs_text_printf(text, "the %.32s of ", shard->slot);
    if (text)
        rs_text_printf(text, "'%.120s' has the shape %s, but %s in the checkpoint", shard->name,
                       rs_shape_label(&shard->whole).text,
                       stored->is_scalar ? "[]" : rs_shape_label(shape).text);
    return RS_OK;
}

/* Tensors that were one would go separate ways from here on. */
static rs_status check_untied(shard_matcher *m, const rs_declared_shard *shard,
                              const rs_shard *whole) {
    const rs_param *param = rs_shard_param(whole, m->model);
    const char **owner = &m->owners[whole->boxes.items[0].param];
    if (param->aliases.count == 0 || rs_adapter_named(param->name))
        return RS_OK;
    *owner = *owner ? *owner : shard->name;
    if (rs_same(*owner, shard->name) || drops(m->match, TIES))
        return RS_OK;
    return rs_fail(m->err, RS_EUSAGE,
                   "%s ties '%s' to '%s', but the model does not. Tie them again, or to load the "
                   "same values into both, give \"drop\" as \"" TIES "\"",
                   m->match->namer.source->path, shard->name, *owner);
}

/* The first of a shard's names that has its slot fills it. A checkpoint that does not know of a tie
 * has the weight under several names, which must then agree. */
static rs_status match_shard(shard_matcher *m, rs_declared_shard *shard) {
    rs_loader *loader = &m->match->loader;
    int slot = rs_model_find_slot(m->model, shard->slot);
    rs_named first = {0};
    bool is_known = false;
    bool is_ignored = false;
    for (size_t i = 0; name_at(shard, i); i++) {
        rs_named named;
        bool fits;
        RS_TRY(rs_namer_find(&named, &m->match->namer, name_at(shard, i), shard, loader->arena,
                             m->err));
        is_known |= named.is_found;
        is_ignored |= named.is_ignored;
        if (!named.is_found || !has_slot(m->model, &named.whole, slot, shard->dtype) ||
            (first.is_found && (slot != RS_WEIGHT || named.whole.boxes.items[0].param ==
                                                         first.whole.boxes.items[0].param)))
            continue;
        RS_TRY(check_shape(&fits, m, shard, &named, slot));
        if (!fits)
            return RS_OK;
        count_declared(m, &named.whole, slot);
        first = first.is_found ? first : named;
        if (named.whole.boxes.items == first.whole.boxes.items)
            continue;
        rs_declared_shard *part;
        RS_NEW(part, 1, loader->arena, m->err);
        *part = *shard;
        part->start[first.axis] -= first.start;
        RS_TRY(rs_loader_tie(loader, part, &first.whole, &named.whole, m->err));
    }
    bool is_first_of_name =
        m->match->namer.tensors.items[rs_map_get(&m->match->namer.by_name, shard->name)] == shard;
    if (!first.is_found && (is_known || (is_first_of_name && !is_ignored)))
        add_tensor(&m->missing, is_known ? shard->slot : NULL, shard->name);
    if (!first.is_found)
        return RS_OK;
    shard->start[first.axis] -= first.start;
    RS_PUSH(m->matched, ((matched_shard){.shard = shard, .whole = first.whole, .slot = slot}),
            loader->arena, m->err);
    return slot == RS_WEIGHT ? check_untied(m, shard, &first.whole) : RS_OK;
}

/* A dialect may store a norm's weights plus a constant. */
static rs_status apply_offsets(const shard_matcher *m) {
    rs_loader *loader = &m->match->loader;
    rs_metadata target;
    rs_metadata_init(&target, loader->arena);
    RS_EACH (matched, m->matched)
        if (matched->whole.value_offset != 0)
            RS_PUSH(target.layout.shards, matched->whole, loader->arena, m->err);
    if (target.layout.shards.count == 0)
        return RS_OK;
    RS_TRY(rs_model_copy(&target.model, m->model, loader->arena, m->err));
    return rs_metadata_apply_offsets(&loader->source, &target, m->err);
}

rs_status rs_match_shards(rs_match *match, rs_declared_shards *shards, rs_error *err) {
    const rs_metadata *source = match->namer.source;
    rs_arena *arena = match->loader.arena;
    shard_matcher m = {.match = match,
                       .model = &source->model,
                       .missing.text.arena = arena,
                       .misshapen.text.arena = arena,
                       .err = err};
    match->declared_count = source->model.params.count * source->model.slot_count;
    RS_NEW(match->declared, match->declared_count, arena, err);
    RS_NEW(m.owners, source->model.params.count, arena, err);
    RS_EACH (shard, *shards)
        RS_TRY(match_shard(&m, shard));
    if (m.missing.count + m.misshapen.count > 0) {
        rs_error_set(err, RS_EUSAGE, "%s does not fit the model", source->path);
        append_faults(err, ": the checkpoint lacks ", &m.missing);
        append_faults(err, m.missing.count ? "; and " : ": ", &m.misshapen);
        return rs_advise(err, "; 'reshard inspect --tensors' lists what it has");
    }
    RS_TRY(apply_offsets(&m));
    RS_EACH (matched, m.matched)
        RS_TRY(rs_loader_add(&match->loader, matched->shard, &matched->whole, matched->slot, err));
    return RS_OK;
}

/* ---- What the job has no place for. ---- */

/* Beta powers only say how many steps were taken. */
static bool is_training_state(int slot) {
    return slot >= RS_MOMENT1 && slot != RS_BETA1_POW && slot != RS_BETA2_POW;
}

static bool declares_optimizer(const rs_match *match) {
    const rs_model *model = &match->namer.source->model;
    for (size_t i = 0; i < match->declared_count; i++) {
        int slot = (int)(i % model->slot_count);
        if (match->declared[i] && is_training_state(slot) &&
            !rs_starts_with(model->slot_names[slot], RS_EMA))
            return true;
    }
    return false;
}

/* Files, a data loader's position and the like stay where they are, for the job to read itself. */
static rs_status check_other_state(const rs_match *match, bool has_optimizer, rs_error *err) {
    const rs_metadata *source = match->namer.source;
    RS_EACH (state, source->extra_states) {
        bool has_lost_counts =
            rs_same(state->name, RS_STATE_STEP_COUNTS) && !source->run.parameter_steps;
        bool is_of_optimizer = rs_same(state->name, RS_STATE_OPTIMIZER) || has_lost_counts ||
                               rs_same(state->name, RS_STATE_ALGORITHM) ||
                               rs_same(state->name, RS_STATE_QUANTISED_MOMENTS);
        bool is_needed = (state->is_of_model && !rs_same(state->name, RS_STATE_FILES)) ||
                         (has_optimizer && is_of_optimizer);
        if (is_needed && !drops(match, state->name))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "loading %s would lose %.1300s. To accept that, give \"drop\" as \"%s\"",
                           source->path, state->what, state->name);
    }
    return RS_OK;
}

rs_status rs_match_check_left_over(const rs_match *match, rs_error *err) {
    const rs_metadata *source = match->namer.source;
    const rs_model *model = &source->model;
    bool has_optimizer = declares_optimizer(match);
    fault_list left = {.text.arena = match->loader.arena};
    RS_EACH (param, model->params) {
        const uint64_t *counts =
            &match->declared[(param - model->params.items) * model->slot_count];
        if (rs_param_is_absent(param) || drops(match, param->name))
            continue;
        bool has_place = counts[RS_WEIGHT] + counts[RS_MASTER] > 0;
        if (!has_place)
            add_tensor(&left, NULL, param->name);
        for (int slot = 0; slot < model->slot_count && has_place && has_optimizer; slot++)
            if (is_training_state(slot) && rs_param_has(param, slot) && counts[slot] == 0 &&
                !drops(match, model->slot_names[slot]))
                add_tensor(&left, model->slot_names[slot], param->name);
    }
    if (left.count == 0)
        return check_other_state(match, has_optimizer, err);
    rs_error_set(err, RS_EUSAGE, "%s does not fit the model", source->path);
    append_faults(err, ": the job has no place for ", &left);
    return rs_advise(err,
                     ". To load the rest, give their names, shell patterns or slots as \"drop\"");
}

/* ---- Describing. ---- */

typedef struct tensor_describer {
    rs_json_writer *json;
    const rs_metadata *source;
    size_t *groups; /* (parameters): its group in the run plus 1, or 0 */
    size_t *marks;  /* (groups + 1): the last tensor that listed it, counted from 1 */
    size_t tensors;
} tensor_describer;

static int64_t step_of(const rs_run_state *run, const rs_param *param) {
    int64_t usual = rs_run_optimizer_step(run);
    if (usual == RS_UNKNOWN)
        return RS_UNKNOWN;
    return rs_param_adam_steps(param, run, rs_run_parameter_step(run, param->name, usual));
}

/* "step" is left out if it is unknown, or if the parameters of a fused tensor differ in it. */
static void describe_tensor(tensor_describer *d, const char *name, const rs_named *named) {
    const rs_model *model = &d->source->model;
    const rs_shard *whole = &named->whole;
    const rs_param *first = rs_shard_param(whole, model);
    int64_t step = step_of(&d->source->run, first);
    rs_json_begin_object(d->json, name);
    rs_json_put_shape(d->json, "shape", &named->shape);
    rs_json_put_integer(d->json, "ndim", first->shape.ndim);
    rs_json_begin_object(d->json, "slots");
    for (int slot = 0; slot < model->slot_count; slot++) {
        const rs_slot *stored = &first->slots[slot];
        if (!rs_param_has(first, slot))
            continue;
        rs_json_begin_object(d->json, model->slot_names[slot]);
        rs_json_put_string(d->json, "dtype", rs_dtype_name(stored->dtype));
        if (stored->shape || stored->is_scalar)
            rs_json_put_shape(d->json, "shape", stored->shape ? stored->shape : &(rs_shape){0});
        rs_json_end_object(d->json);
    }
    rs_json_end_object(d->json);
    rs_json_begin_array(d->json, "groups");
    d->tensors++;
    RS_EACH (box, whole->boxes) {
        size_t group = d->groups[box->param];
        if (group > 0 && d->marks[group] != d->tensors)
            rs_json_put_integer(d->json, NULL, (int64_t)group - 1);
        d->marks[group] = d->tensors;
        if (step_of(&d->source->run, &model->params.items[box->param]) != step)
            step = RS_UNKNOWN;
    }
    rs_json_end_array(d->json);
    if (step != RS_UNKNOWN)
        rs_json_put_integer(d->json, "step", step);
    rs_json_end_object(d->json);
}

/* Of a tied tensor's names, the one with the optimizer's state counts. */
static rs_status describe_shard(tensor_describer *d, rs_namer *namer,
                                const rs_declared_shard *shard, rs_arena *scratch, rs_error *err) {
    rs_named best = {0};
    for (size_t i = 0; name_at(shard, i); i++) {
        rs_named named;
        RS_TRY(rs_namer_find(&named, namer, name_at(shard, i), shard, scratch, err));
        if (named.is_found &&
            (!best.is_found ||
             !rs_param_is_trained(rs_shard_param(&best.whole, &d->source->model))) &&
            (!best.is_found ||
             rs_param_is_trained(rs_shard_param(&named.whole, &d->source->model))))
            best = named;
    }
    if (best.is_found)
        describe_tensor(d, shard->name, &best);
    return RS_OK;
}

rs_status rs_match_describe(rs_json_writer *json, rs_namer *namer, rs_error *err) {
    const rs_model *model = &namer->source->model;
    const json_object *groups = namer->source->run.groups;
    tensor_describer d = {.json = json, .source = namer->source};
    RS_NEW(d.groups, model->params.count, namer->arena, err);
    RS_NEW(d.marks, rs_json_length(groups) + 1, namer->arena, err);
    for (size_t group = 0; group < rs_json_length(groups); group++) {
        const json_object *members = rs_json_get(rs_json_at(groups, group), "params");
        for (size_t i = 0; i < rs_json_length(members); i++) {
            const char *name = rs_json_string(rs_json_at(members, i));
            size_t param = name ? rs_map_get(&model->by_name, name) : RS_NONE;
            if (param != RS_NONE)
                d.groups[param] = group + 1;
        }
    }
    rs_json_begin_object(json, "tensors");
    RS_EACH (shard, namer->tensors)
        RS_TRY(describe_shard(&d, namer, *shard, namer->arena, err));
    rs_json_end_object(json);
    return RS_OK;
}
