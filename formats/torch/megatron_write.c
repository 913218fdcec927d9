/* Writing torch_dist with a fully reshardable optimizer, which a job of any topology loads. The
 * topology only sets the vocabulary's padding, and where tensors are cut into chunks. */
#include "megatron.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

#define DEFAULT_VOCABULARY_MULTIPLE 128
#define SHARDING_TYPE "fully_reshardable"
#define BACKENDS                                                                                   \
    "{\"sharded_backend\": \"torch_dist\", \"sharded_backend_version\": 1, "                       \
    "\"common_backend\": \"torch\", \"common_backend_version\": 1}"

/* A view, at its place on the leading axes. */
typedef struct member {
    size_t view;
    rs_shape place;
} member;

typedef struct stack {
    const char *key;
    rs_shape leading;
    RS_ARRAY(member) members;
} stack;

typedef struct writer {
    rs_target *target;
    rs_torch_plan plan;
    rs_topology job;
    rs_recipes recipes;
    RS_ARRAY(stack) stacks;
    rs_map by_key;
    rs_dcp_writer dcp;
    const char *folder;
    int64_t iteration;
    int64_t multiple; /* make_vocab_size_divisible_by */
    int files;
    int next_file;
    rs_arena *scratch;
    rs_error *err;
} writer;

static int64_t own_count(const json_object *own, const char *key) {
    int64_t count = 0;
    rs_json_integer(&count, rs_json_get(own, key));
    return count > 0 ? count : 0;
}

static int asked_or(int asked, int otherwise) {
    return asked > 0 ? asked : otherwise;
}

/* What was not asked for is as in the pattern, if that is Megatron's. */
static rs_status choose_job(writer *w) {
    rs_catalog *catalog = &w->target->catalog;
    const rs_catalog *pattern = w->target->pattern;
    const rs_topology *asked = &w->target->request->topology;
    const rs_topology *before =
        rs_same(pattern->format, RS_MEGATRON) ? &pattern->layout.topology : &rs_single_rank;
    w->job = rs_single_rank;
    w->job.tp = asked_or(asked->tp, before->tp);
    w->job.pp = asked_or(asked->pp, before->pp);
    w->job.vpp = asked_or(asked->vpp, w->job.pp == before->pp ? before->vpp : 1);
    w->job.ep = asked_or(asked->ep, before->ep);
    w->job.dp = asked_or(asked->dp, before->dp);
    w->files = (int)rs_min((uint64_t)w->job.tp * w->job.pp, RS_MAX_DEGREE);
    w->multiple = own_count(w->plan.job, "vocabulary_multiple");
    if (w->multiple == 0 || w->multiple > RS_MAX_DEGREE)
        w->multiple = DEFAULT_VOCABULARY_MULTIPLE;
    RS_TRY(rs_topology_check(&w->job, w->err));
    if (!catalog->model.family)
        return RS_OK;
    RS_TRY(rs_recipes_make(&w->recipes, &catalog->model, &catalog->layout, w->scratch, w->err));
    if (w->job.ep > 1 && (w->recipes.experts == 0 || w->recipes.experts % w->job.ep != 0))
        return rs_fail(w->err, RS_EUSAGE, "ep %d does not divide the model's %d experts", w->job.ep,
                       w->recipes.experts);
    return RS_OK;
}

static rs_status fit_views(writer *w) {
    rs_catalog *catalog = &w->target->catalog;
    RS_EACH (view, catalog->layout.views) {
        size_t index = rs_map_get(&w->recipes.by_name, view->name);
        if (index == RS_NONE || view->is_alias)
            continue;
        const rs_recipe *recipe = &w->recipes.list.items[index];
        if (recipe->is_vocabulary)
            RS_TRY(rs_recipe_view(view, recipe, &catalog->model, 0, 1,
                                  rs_round_up(view->shape.dims[0], w->multiple * w->job.tp),
                                  catalog->arena, w->err));
        else if (recipe->split >= 0 && recipe->units[0] % w->job.tp != 0)
            return rs_fail(w->err, RS_EUSAGE,
                           "tp %d does not divide the %" PRIu64 " heads or features of '%s'",
                           w->job.tp, recipe->units[0], view->name);
    }
    return RS_OK;
}

/* ---- Stacks. ---- */

/* Moves the number after `marker` from a name to the end of `place`. */
static rs_status take_number(const char **name, rs_shape *place, writer *w, const char *marker,
                             const char *replacement) {
    const char *found = strstr(*name, marker);
    char *end;
    if (!found || !rs_starts_with(*name, RS_MEGATRON_LAYERS) ||
        !isdigit((unsigned char)found[strlen(marker)]))
        return RS_OK;
    place->dims[place->ndim++] = (uint16_t)strtoul(found + strlen(marker), &end, 10);
    return rs_arena_printf(name, w->scratch, w->err, "%.*s%s%s", (int)(found - *name), *name,
                           replacement, end + (*end == '.'));
}

static rs_status add_to_stack(writer *w, size_t view) {
    const char *key = w->target->catalog.layout.views.items[view].name;
    member m = {.view = view};
    RS_TRY(take_number(&key, &m.place, w, RS_MEGATRON_LAYERS, RS_MEGATRON_LAYERS));
    RS_TRY(take_number(&key, &m.place, w, RS_MEGATRON_EXPERTS, RS_MEGATRON_STACKED_EXPERTS));
    if (rs_map_get(&w->by_key, key) == RS_NONE) {
        RS_TRY(rs_map_put(&w->by_key, key, w->stacks.count, w->scratch, w->err));
        RS_PUSH(w->stacks, ((stack){key, .leading = m.place}), w->scratch, w->err);
    }
    stack *s = &w->stacks.items[rs_map_get(&w->by_key, key)];
    for (int axis = 0; axis < m.place.ndim; axis++)
        s->leading.dims[axis] = rs_max(s->leading.dims[axis], m.place.dims[axis] + 1);
    RS_PUSH(s->members, m, w->scratch, w->err);
    return RS_OK;
}

static rs_status check_stack(writer *w, const stack *s, uint64_t layers) {
    const rs_view *views = w->target->catalog.layout.views.items;
    size_t first = s->members.items[0].view;
    bool is_full = s->members.count == rs_shape_elements(&s->leading) &&
                   s->leading.ndim + views[first].shape.ndim <= RS_MAX_DIMS &&
                   (s->leading.ndim == 0 || s->leading.dims[0] == layers);
    RS_EACH (m, s->members) {
        is_full &= rs_shape_equal(&views[m->view].shape, &views[first].shape);
        for (int slot = RS_WEIGHT; slot <= RS_MOMENT2; slot++)
            is_full &= rs_target_param(w->target, m->view)->slots[slot].dtype ==
                       rs_target_param(w->target, first)->slots[slot].dtype;
    }
    if (is_full)
        return RS_OK;
    return rs_fail(
        w->err, RS_EUNSUPPORTED,
        "Megatron stacks '%s' over the layers, but they differ in having it, in its type "
        "or in whether it is frozen; that is not supported",
        s->key);
}

static rs_status make_stacks(writer *w) {
    uint64_t layers = 0;
    RS_EACH (weight, w->plan.weights)
        if (!weight->is_alias)
            RS_TRY(add_to_stack(w, weight->view));
    RS_EACH (s, w->stacks)
        layers = s->leading.ndim > 0 ? rs_max(layers, s->leading.dims[0]) : layers;
    RS_EACH (s, w->stacks)
        RS_TRY(check_stack(w, s, layers));
    size_t norm = rs_map_get(&w->by_key, RS_MEGATRON_LAYERS RS_MEGATRON_MLP_NORM "weight");
    if (norm == RS_NONE ||
        rs_map_get(&w->by_key, RS_MEGATRON_LAYERS "mlp.router.weight") == RS_NONE)
        return RS_OK;
    stack again = w->stacks.items[norm];
    again.key = RS_MEGATRON_LAYERS RS_MEGATRON_OWN_MLP_NORM "weight";
    RS_PUSH(w->stacks, again, w->scratch, w->err);
    return RS_OK;
}

/* One chunk for each part that a rank holds, so that a rank reads no more than its own. */
static rs_status put_member(writer *w, const char *key, const member *m, int slot) {
    rs_catalog *catalog = &w->target->catalog;
    rs_view whole = catalog->layout.views.items[m->view];
    rs_megatron_cut cut = rs_megatron_cut_of(&w->recipes, &whole);
    uint64_t parts = cut.axis < 0 ? 1 : (uint64_t)w->job.tp * cut.halves;
    parts = cut.axis >= 0 && whole.shape.dims[cut.axis] % parts == 0 ? parts : 1;
    for (uint64_t part = 0; part < parts; part++) {
        rs_dcp_box box = {w->next_file++ % w->files, m->place, m->place, m->view, slot, 0};
        for (int axis = 0; axis < m->place.ndim; axis++)
            box.shape.dims[axis] = 1;
        for (int axis = 0; axis < whole.shape.ndim; axis++) {
            uint64_t size = whole.shape.dims[axis] / (axis == cut.axis ? parts : 1);
            box.shape.dims[box.shape.ndim++] = size;
            box.origin.dims[box.origin.ndim++] = axis == cut.axis ? part * size : 0;
        }
        uint64_t width = rs_shape_cols(&whole.shape) / parts;
        if (cut.axis == 1 && parts > 1) {
            rs_view columns;
            RS_TRY(rs_view_part(&columns, &whole,
                                (rs_rect){0, part * width, whole.shape.dims[0], width}, false,
                                catalog->arena, w->err));
            box.view = catalog->layout.views.count;
            RS_PUSH(catalog->layout.views, columns, catalog->arena, w->err);
        } else {
            box.begin = part * rs_shape_elements(&box.shape);
        }
        RS_TRY(rs_dcp_put_chunk(&w->dcp, key, &box, w->err));
    }
    return RS_OK;
}

static rs_status put_stack(writer *w, const stack *s, int slot) {
    size_t first = s->members.items[0].view;
    const rs_shape *each = &w->target->catalog.layout.views.items[first].shape;
    rs_dtype dtype = rs_target_param(w->target, first)->slots[slot].dtype;
    rs_shape shape = s->leading;
    const char *key = s->key;
    if (dtype == RS_NO_DTYPE)
        return RS_OK;
    for (int axis = 0; axis < each->ndim; axis++)
        shape.dims[shape.ndim++] = each->dims[axis];
    if (slot != RS_WEIGHT)
        RS_TRY(rs_arena_printf(&key, w->scratch, w->err, "optimizer.state.%s.%s",
                               rs_megatron_kinds[slot - RS_MASTER], key));
    rs_dcp_begin_tensor(&w->dcp, key, dtype, &shape);
    RS_EACH (m, s->members)
        RS_TRY(put_member(w, key, m, slot));
    rs_dcp_end_tensor(&w->dcp);
    return RS_OK;
}

static void put_dotted(rs_text *text, const rs_shape *numbers) {
    for (int axis = 0; axis < numbers->ndim; axis++)
        rs_text_printf(text, "%c%" PRIu64, axis ? '.' : '_', numbers->dims[axis]);
}

/* Linear layers ask for an _extra_state, and so do Transformer Engine's attention and norms. It is
 * None unless they compute in fp8. */
static rs_status put_extra_states(writer *w, const stack *s) {
    const char *module = s->key;
    bool is_stacked = s->leading.ndim > 0;
    if (!rs_ends_with(module, ".weight") || (!is_stacked && !strstr(module, "layernorm")))
        return RS_OK;
    int length = (int)(strlen(module) - strlen(".weight"));
    rs_text none = {.arena = w->scratch};
    rs_pickle_begin_list(&none);
    rs_pickle_none(&none);
    rs_pickle_end_list(&none);
    RS_EACH (m, s->members) {
        for (int i = 0; i <= rs_ends_with(module, "linear_proj.weight"); i++) {
            rs_text key = {.arena = w->scratch};
            rs_text_printf(&key, "%.*s%s._extra_state/shard",
                           length - i * (int)strlen("linear_proj"), module,
                           i ? "core_attention" : "");
            put_dotted(&key, is_stacked ? &m->place : &(rs_shape){1, {0}});
            put_dotted(&key, is_stacked ? &s->leading : &(rs_shape){1, {1}});
            RS_TRY(rs_text_check(&key, w->err));
            RS_TRY(rs_dcp_put_item(&w->dcp, key.bytes, &none, w->err));
        }
    }
    return RS_OK;
}

/* ---- The common state. ---- */

static double setting(const json_object *settings, const char *key, double otherwise) {
    const json_object *value = rs_json_get(settings, key);
    return value ? json_object_get_double(value) : otherwise;
}

/* The settings of the first group that has a view of the kind, and whether others differ. */
static const json_object *settings_for(bool *is_mixed, const writer *w, bool decays) {
    const json_object *first = NULL;
    RS_EACH (group, w->plan.groups) {
        RS_EACH (view, group->views) {
            if (rs_megatron_decays(&w->target->catalog.layout.views.items[*view]) != decays)
                continue;
            first = first ? first : group->settings;
            *is_mixed |=
                setting(first, "lr", 0) != setting(group->settings, "lr", 0) ||
                setting(first, "weight_decay", 0) != setting(group->settings, "weight_decay", 0);
        }
    }
    *is_mixed |= !decays && setting(first, "weight_decay", 0) != 0;
    return first ? first : w->plan.groups.items[0].settings;
}

/* The loader matches groups to its own by the multipliers, the flags and the limits of the rate. */
static rs_status put_group(rs_text *pickle, writer *w, const json_object *settings, bool decays,
                           bool is_expert) {
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_real(pickle, "max_lr", setting(settings, "initial_lr", 0));
    rs_pickle_key_real(pickle, "min_lr", 0);
    rs_pickle_key_real(pickle, "lr_mult", 1);
    rs_pickle_key_bool(pickle, "is_decoupled_lr", false);
    rs_pickle_key_bool(pickle, "is_dsa_indexer", false);
    rs_pickle_key_bool(pickle, "default_config", true);
    RS_TRY(rs_pickle_members(pickle, settings, w->err));
    rs_pickle_key_real(pickle, "wd_mult", decays);
    if (!decays)
        rs_pickle_key_real(pickle, "weight_decay", 0);
    rs_pickle_key_bool(pickle, "is_expert_parallel", is_expert);
    rs_pickle_key_integer(pickle, "step", w->plan.adam_step);
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static rs_status put_optimizer(rs_text *pickle, writer *w, bool is_expert) {
    bool is_mixed = false;
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_string(pickle, "param_state_sharding_type", SHARDING_TYPE);
    rs_pickle_string(pickle, "optimizer");
    rs_pickle_begin_dict(pickle);
    rs_pickle_string(pickle, "param_groups");
    rs_pickle_begin_list(pickle);
    RS_TRY(put_group(pickle, w, settings_for(&is_mixed, w, true), true, is_expert));
    RS_TRY(put_group(pickle, w, settings_for(&is_mixed, w, false), false, is_expert));
    rs_pickle_end_list(pickle);
    rs_pickle_end_dict(pickle);
    rs_pickle_end_dict(pickle);
    if (!is_mixed || is_expert)
        return RS_OK;
    return rs_note(&w->target->catalog, w->err,
                   "Megatron has one group for matrices, and one without weight decay for vectors, "
                   "so some parameters' rate or decay changes");
}

/* Under expert parallelism the experts have an optimizer of their own. */
static rs_status put_optimizers(rs_text *pickle, writer *w) {
    rs_pickle_string(pickle, "optimizer");
    if (w->job.ep == 1)
        return put_optimizer(pickle, w, false);
    rs_pickle_begin_dict(pickle);
    for (int index = 0; index < 2; index++) {
        rs_pickle_integer(pickle, index);
        RS_TRY(put_optimizer(pickle, w, index == 1));
    }
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static int64_t consumed_samples(const writer *w) {
    int64_t samples = w->target->catalog.run.consumed_samples;
    return samples == RS_UNKNOWN ? 0 : samples;
}

/* The job must override all of a schedule that was made up, but for its position. */
static rs_status put_scheduler(rs_text *pickle, writer *w) {
    const json_object *carried = rs_json_get(w->plan.own, "opt_param_scheduler");
    const json_object *settings = w->plan.groups.items[0].settings;
    rs_pickle_string(pickle, "opt_param_scheduler");
    if (carried)
        return rs_pickle_json(pickle, carried, w->err);
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_real(pickle, "max_lr", setting(settings, "initial_lr", 0));
    rs_pickle_key_real(pickle, "min_lr", 0);
    rs_pickle_key_integer(pickle, "lr_warmup_steps", 0);
    rs_pickle_key_string(pickle, "lr_decay_style", "constant");
    rs_pickle_key_integer(pickle, "lr_decay_steps", 1);
    rs_pickle_key_real(pickle, "start_wd", setting(settings, "weight_decay", 0));
    rs_pickle_key_real(pickle, "end_wd", setting(settings, "weight_decay", 0));
    rs_pickle_key_string(pickle, "wd_incr_style", "constant");
    rs_pickle_key_integer(pickle, "wd_incr_steps", 1);
    rs_pickle_key_integer(pickle, "num_steps", consumed_samples(w));
    rs_pickle_end_dict(pickle);
    return RS_OK;
}

static rs_status begin_file(rs_torch_writer *out, writer *w, const char *name) {
    size_t file;
    RS_TRY(rs_arena_printf(&name, w->scratch, w->err, "%s%s", w->folder, name));
    RS_TRY(rs_target_add_file(&file, w->target, name, w->err));
    *out = rs_torch_begin(w->target, file, w->scratch);
    rs_pickle_begin_dict(&out->pickle);
    return RS_OK;
}

static double operations(const writer *w) {
    return setting(w->plan.own, "num_floating_point_operations_so_far", 0);
}

static rs_status draft_common(writer *w) {
    rs_torch_writer file;
    rs_text *pickle = &file.pickle;
    RS_TRY(begin_file(&file, w, "common.pt"));
    rs_pickle_key_real(pickle, "checkpoint_version", 3);
    rs_pickle_key_integer(pickle, "iteration", w->iteration);
    rs_pickle_key_real(pickle, "num_floating_point_operations_so_far", operations(w));
    rs_pickle_string(pickle, "content_metadata");
    rs_pickle_begin_dict(pickle);
    rs_pickle_key_string(pickle, "distrib_optim_sharding_type", SHARDING_TYPE);
    rs_pickle_key_bool(pickle, "singleton_local_shards", false);
    rs_pickle_key_bool(pickle, "chained_optim_avoid_prefix", true);
    rs_pickle_end_dict(pickle);
    if (w->plan.groups.count > 0) {
        RS_TRY(put_optimizers(pickle, w));
        RS_TRY(put_scheduler(pickle, w));
    }
    rs_pickle_end_dict(pickle);
    return rs_torch_finish(&file, w->err);
}

static rs_status draft_train_state(writer *w) {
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
        {"consumed_train_samples", RS_I64, consumed_samples(w)},
        {"skipped_train_samples", RS_I64, own_count(w->plan.own, "skipped_train_samples")},
        {"consumed_valid_samples", RS_I64, own_count(w->plan.own, "consumed_valid_samples")},
        {"floating_point_operations_so_far", RS_F64, done.bits},
    };
    rs_torch_writer file;
    RS_TRY(begin_file(&file, w, "train_state.pt"));
    for (size_t i = 0; i < RS_COUNT(counts); i++) {
        rs_pickle_string(&file.pickle, counts[i].key);
        RS_TRY(rs_torch_put_scalar(&file, counts[i].dtype, counts[i].bits, w->err));
    }
    rs_pickle_end_dict(&file.pickle);
    return rs_torch_finish(&file, w->err);
}

static rs_status draft_side_files(writer *w) {
    const char *name;
    const char *pointer = "release";
    RS_TRY(draft_common(w));
    if (w->plan.groups.count > 0) {
        RS_TRY(rs_arena_printf(&pointer, w->scratch, w->err, "%" PRId64, w->iteration));
        RS_TRY(draft_train_state(w));
    }
    RS_TRY(rs_arena_printf(&name, w->scratch, w->err, "%smetadata.json", w->folder));
    RS_TRY(rs_draft_text(w->target, name, BACKENDS, w->err));
    return rs_draft_text(w->target, RS_MEGATRON_POINTER, pointer, w->err);
}

static rs_status note_losses(writer *w) {
    rs_catalog *catalog = &w->target->catalog;
    for (int slot = RS_STANDARD_SLOTS; slot < catalog->model.slot_count; slot++)
        RS_TRY(rs_note(catalog, w->err, "dropped each parameter's %s",
                       catalog->model.slot_names[slot]));
    if (catalog->run.consumed_samples == RS_UNKNOWN)
        return rs_note(catalog, w->err,
                       "the source does not record the samples consumed, so the data and the "
                       "schedule, which counts samples, start again from 0");
    return rs_note(catalog, w->err,
                   "%" PRId64
                   " samples are consumed; a Megatron that reads no train_state.pt starts "
                   "its data again from 0",
                   catalog->run.consumed_samples);
}

static rs_status say_how_to_load(writer *w) {
    rs_text *flags = &w->target->resume_with;
    rs_text_printf(flags, "--load ");
    rs_text_shell_word(flags, w->target->catalog.path);
    rs_text_printf(flags,
                   " --ckpt-format torch_dist --tensor-model-parallel-size %d "
                   "--pipeline-model-parallel-size %d",
                   w->job.tp, w->job.pp);
    if (w->job.vpp > 1)
        rs_text_printf(flags, " --num-virtual-stages-per-pipeline-rank %d", w->job.vpp);
    if (w->job.ep > 1)
        rs_text_printf(flags, " --expert-model-parallel-size %d", w->job.ep);
    if (w->plan.groups.count == 0)
        return RS_OK;
    const json_object *settings = w->plan.groups.items[0].settings;
    rs_text_printf(flags, " --use-distributed-optimizer --lr %.15g --min-lr %.15g",
                   setting(settings, "max_lr", setting(settings, "initial_lr", 0)),
                   setting(settings, "min_lr", 0));
    if (!rs_json_get(w->plan.own, "opt_param_scheduler"))
        rs_text_printf(flags, " --weight-decay %.15g --override-opt-param-scheduler",
                       setting(settings_for(&(bool){false}, w, true), "weight_decay", 0));
    return note_losses(w);
}

static rs_status draft_all(rs_target *target, rs_arena *scratch, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    writer w = {target, .folder = "release/", .scratch = scratch, .err = err};
    if (!catalog->model.family && !rs_same(target->source->layout.framework, RS_MEGATRON))
        RS_TRY(rs_note(catalog, err, "without --config, the tensors do not get Megatron's names"));
    RS_TRY(rs_torch_widen_state(target, err));
    RS_TRY(rs_torch_make_plan(&w.plan, target, err));
    RS_TRY(choose_job(&w));
    RS_TRY(fit_views(&w));
    RS_TRY(make_stacks(&w));
    if (w.plan.groups.count > 0) {
        w.iteration = catalog->run.step + (uint32_t)own_count(w.plan.own, "uncounted_steps");
        RS_TRY(rs_arena_printf(&w.folder, scratch, err, "iter_%07" PRId64 "/", w.iteration));
    }
    RS_TRY(rs_dcp_begin(&w.dcp, target, w.folder, w.files, scratch, err));
    RS_EACH (s, w.stacks) {
        for (int slot = RS_WEIGHT; slot <= RS_MOMENT2; slot++)
            RS_TRY(put_stack(&w, s, slot));
        RS_TRY(put_extra_states(&w, s));
    }
    RS_TRY(rs_dcp_finish(&w.dcp, err));
    RS_TRY(draft_side_files(&w));
    RS_TRY(say_how_to_load(&w));
    if (catalog->model.family)
        catalog->layout.topology = w.job;
    return rs_target_carry_attachments(target, err);
}

rs_status rs_megatron_draft(rs_target *target, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, draft_all(target, &scratch, err));
    return RS_OK;
}
