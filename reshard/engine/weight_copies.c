#include "engine/weight_copies.h"

#include "checkpoint/losses.h"
#include "engine/masters.h"
#include "family/adapters.h"
#include "family/names.h"
#include "registry/registry.h"

#include <stdatomic.h>

/* Buffers of floats that a model makes again, and that only some versions of it save. */
#define REBUILT "*inv_freq *masked_bias"

enum {
    SOURCE,
    COPY,
    SIDES
};

typedef struct copy_comparison {
    const rs_metadata *sides[SIDES];
    /* A tile is as large as its first side needs, so each region starts from the wider type. */
    rs_regions regions[SIDES];
    rs_pass pass;
    _Atomic(const char *) differing; /* the name of a tensor, once one is found */
    const rs_resources *resources;
    rs_arena *scratch;
    rs_error *err;
} copy_comparison;

/* ---- Values. ---- */

static const rs_metadata *turn_to_other(const rs_pass *pass, rs_tile *tile) {
    RS_EACH (part, *tile) {
        part->param = part->region->other_param;
        part->values.dtype = pass->other->model.params.items[part->param].slots[RS_WEIGHT].dtype;
    }
    return pass->other;
}

/* A copy in another type is a rounding. Of two 16-bit types, either may have come first. */
static bool have_same_values(const rs_matrix *wide, const rs_matrix *narrow) {
    if (wide->dtype == narrow->dtype)
        return rs_matrix_compare(wide, narrow).count == 0;
    return rs_count_stray_weights(narrow, wide) == 0 ||
           (rs_dtype_size(wide->dtype) == 2 && rs_count_stray_weights(wide, narrow) == 0);
}

/* Ends the pass at the first difference. */
static rs_status compare_tile(void *state, rs_tile *tile, rs_thread *thread, rs_error *err) {
    copy_comparison *c = state;
    ptrdiff_t shift = rs_second_tile_shift(tile, thread);
    turn_to_other(&c->pass, tile);
    RS_EACH (part, *tile)
        part->values.data += shift;
    RS_TRY(rs_tile_load(c->pass.other, tile, thread, err));
    RS_EACH (part, *tile) {
        const rs_param *param = &c->pass.source->model.params.items[part->region->param];
        rs_matrix wide = part->values;
        wide.data -= shift;
        wide.dtype = param->slots[RS_WEIGHT].dtype;
        if (have_same_values(&wide, &part->values))
            continue;
        atomic_store(&c->differing, param->name);
        return rs_fail(err, RS_EUNSUPPORTED, "'%s' differs", param->name);
    }
    return RS_OK;
}

/* Compares the regions that were added, and forgets them. The conversion checks the source's
 * checksums and replicas, so this leaves them alone. */
static rs_status compare_regions(copy_comparison *c) {
    for (int side = SOURCE; side < SIDES; side++) {
        rs_read_terms terms = {.lock = PTHREAD_MUTEX_INITIALIZER};
        c->pass = (rs_pass){.source = c->sides[side],
                            .other = c->sides[!side],
                            .regions = c->regions[side],
                            .read_terms = &terms,
                            .policy = {.trusts_replicas = true},
                            .needs_second_tile = true,
                            .visit = compare_tile,
                            .second_load = turn_to_other,
                            .state = c};
        c->regions[side].count = 0;
        if (c->pass.regions.count == 0 || c->differing)
            continue;
        rs_status status = rs_pass_run(&c->pass, c->resources, c->err);
        rs_arena_free(&terms.arena);
        if (!c->differing)
            RS_TRY(status);
    }
    return RS_OK;
}

/* ---- Which tensors belong together. ---- */

/* Adds the region of two parameters, unless their shapes or types already tell them apart. */
static rs_status add_pair(copy_comparison *c, const rs_param *of_source, const rs_param *of_copy) {
    const rs_param *params[SIDES] = {of_source, of_copy};
    rs_dtype own = of_source->slots[RS_WEIGHT].dtype;
    rs_dtype other = of_copy->slots[RS_WEIGHT].dtype;
    if (!rs_shape_equal(&of_source->shape, &of_copy->shape) ||
        (own != other && !(rs_dtype_is_castable(own) && rs_dtype_is_castable(other)))) {
        c->differing = of_copy->name;
        return RS_OK;
    }
    int wider = rs_dtype_size(other) > rs_dtype_size(own) ? COPY : SOURCE;
    const rs_model *model = &c->sides[wider]->model;
    rs_region region = rs_whole_region(model, params[wider] - model->params.items, RS_WEIGHT);
    region.other_param = params[!wider] - c->sides[!wider]->model.params.items;
    RS_PUSH(c->regions[wider], region, c->scratch, c->err);
    return RS_OK;
}

/* The source's parameter under any name that one of the copy has, or NULL. */
static const rs_param *find_in_source(const copy_comparison *c, const rs_param *param) {
    const rs_model *model = &c->sides[SOURCE]->model;
    size_t index = rs_map_get(&model->by_name, param->name);
    RS_EACH (alias, param->aliases)
        index = index == RS_NONE ? rs_map_get(&model->by_name, *alias) : index;
    const rs_param *found = index == RS_NONE ? NULL : &model->params.items[index];
    return found && rs_param_has_tensor(found, RS_WEIGHT) ? found : NULL;
}

/* ZeRO-3 leaves empty tensors in place of those that it did not gather. Without a rule, another
 * framework's tensor may be transposed. */
static bool is_comparable(const copy_comparison *c, const rs_param *param,
                          const rs_param *of_source) {
    const rs_metadata *source = c->sides[SOURCE];
    const rs_metadata *copy = c->sides[COPY];
    bool lacks_rule = param->is_opaque || !of_source || of_source->is_opaque;
    return rs_param_has_tensor(param, RS_WEIGHT) && rs_shape_elements(&param->shape) > 0 &&
           (!lacks_rule || rs_same(source->layout.framework, copy->layout.framework));
}

/* safetensors holds a tied tensor under one name, where a pickle may have it under several. So a
 * name that the source lacks is no loss if the source has the same values under another. */
static rs_status find_by_values(copy_comparison *c, const rs_param *param) {
    RS_EACH (candidate, c->sides[SOURCE]->model.params) {
        if (!rs_param_has_tensor(candidate, RS_WEIGHT))
            continue;
        c->differing = NULL;
        RS_TRY(add_pair(c, candidate, param));
        RS_TRY(compare_regions(c));
        if (!c->differing)
            return RS_OK;
    }
    c->differing = param->name;
    return RS_OK;
}

/* A job's own state may have other names than the model that it exports beside it, so there only
 * the names that both have are compared. In a file of adapters, a trained copy of a module has the
 * name that the job gives to the original. */
static rs_status compare_models(copy_comparison *c) {
    const rs_model *copy = &c->sides[COPY]->model;
    const rs_format *format;
    RS_TRY(rs_format_named(&format, c->sides[SOURCE]->format, c->err));
    bool takes_only_adapters =
        rs_model_lacks_base(copy) && !rs_same(c->sides[COPY]->format, format->name);
    RS_EACH (param, copy->params) {
        const rs_param *of_source = find_in_source(c, param);
        if (of_source && is_comparable(c, param, of_source) &&
            (!takes_only_adapters || rs_is_tuning_name(param->name)))
            RS_TRY(add_pair(c, of_source, param));
    }
    RS_TRY(compare_regions(c));
    RS_EACH (param, copy->params)
        if (!c->differing && rs_format_can(format, RS_WEIGHTS_ONLY) && !find_in_source(c, param) &&
            is_comparable(c, param, NULL) && rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype) &&
            !rs_matches_any(REBUILT, param->name, 0))
            RS_TRY(find_by_values(c, param));
    return RS_OK;
}

/* ---- Files. ---- */

typedef struct copy_check {
    rs_plan *target;
    const char *rules_path;
    rs_disk *disk;
    const rs_resources *resources;
    rs_error *err;
} copy_check;

/* Downloads often leave out a second format's files, or have only pointers to them. */
static rs_status check_file(const copy_check *k, const rs_metadata *source,
                            const rs_attachment *attachment, rs_arena *scratch) {
    rs_plan *target = k->target;
    rs_open_options options = {.rules_path = k->rules_path,
                               .fallback_config = source->model.config,
                               .wants_weights_only = true,
                               .trusts_replicas = true};
    rs_metadata *copy;
    rs_status status =
        rs_metadata_open_alone(&copy, attachment->file->path, &options, k->disk, scratch, k->err);
    if (status == RS_EIO || status == RS_ENOMEM)
        return status;
    if (status != RS_OK)
        return rs_note(&target->report.notes, k->err,
                       "%s cannot be read, so it was not compared with the weights",
                       attachment->name);
    if (!copy)
        return RS_OK;
    copy_comparison c = {
        .sides = {source, copy}, .resources = k->resources, .scratch = scratch, .err = k->err};
    RS_TRY(compare_models(&c));
    if (!c.differing)
        return RS_OK;
    return rs_plan_lose(target, RS_STATE_OTHER_WEIGHTS, k->err,
                        "the weights of %s, which are not those that are converted, as '%s' shows "
                        "(to convert them instead, give a folder that has no others)",
                        attachment->name, (const char *)c.differing);
}

/* What a subfolder holds is laid out for another runtime. */
static rs_status check_checkpoint(const copy_check *k, const rs_metadata *source) {
    RS_EACH (attachment, source->attachments) {
        bool is_left = attachment->belonging == RS_OF_WEIGHTS && !strchr(attachment->name, '/');
        RS_EACH (carried, k->target->metadata.attachments)
            is_left &= carried->file != attachment->file;
        if (is_left)
            RS_TRY_IN_SCRATCH(scratch, check_file(k, source, attachment, &scratch));
    }
    return RS_OK;
}

rs_status rs_compare_weight_copies(rs_conversion *conversion, const char *rules_path, rs_disk *disk,
                                   const rs_resources *resources, rs_error *err) {
    const rs_metadata *source = conversion->source;
    rs_resources quiet = {.memory = resources->memory, .threads = resources->threads};
    copy_check k = {.target = &conversion->target,
                    .rules_path = rules_path,
                    .disk = disk,
                    .resources = &quiet,
                    .err = err};
    if (rs_request_drops(conversion->request, RS_STATE_OTHER_WEIGHTS))
        return RS_OK;
    if (source->checkpoints.count == 0)
        RS_TRY(check_checkpoint(&k, source));
    RS_EACH (checkpoint, source->checkpoints)
        RS_TRY(check_checkpoint(&k, *checkpoint));
    return rs_plan_refuse_losses(k.target, err);
}
