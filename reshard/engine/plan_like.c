/* Whether the checkpoint given with --like is of the model that the target will hold. */
#include "plan.h"

#include "family/adapters.h"
#include "family/family.h"
#include "registry/registry.h"

static rs_status check_names(const rs_model *model, const char *whose, const rs_model *other,
                             rs_error *err) {
    RS_EACH (param, model->params) {
        size_t index = rs_map_get(&other->by_name, param->name);
        if (rs_param_is_absent(param) && (param->is_dropped || index == RS_NONE))
            continue;
        if (index == RS_NONE ||
            (rs_param_is_absent(&other->params.items[index]) && !rs_param_is_absent(param)))
            return rs_fail(err, RS_EUSAGE, "only %s has '%s'", whose, param->name);
        if (!rs_same(other->params.items[index].name, param->name))
            return rs_fail(err, RS_EUSAGE, "'%s' is tied, but not in %s", param->name, whose);
    }
    return RS_OK;
}

static rs_status check_shape(const rs_param *theirs, const rs_model *model, rs_error *err) {
    const rs_param *ours = &model->params.items[rs_map_get(&model->by_name, theirs->name)];
    /* The job that the files are for may have been built with a padded vocabulary. */
    rs_shape padded = ours->shape;
    if (theirs->is_vocabulary && padded.ndim > 0 && padded.dims[0] < theirs->shape.dims[0])
        padded.dims[0] = theirs->shape.dims[0];
    if (!rs_shape_equal(&padded, &theirs->shape))
        return rs_fail(err, RS_EUSAGE, "its '%s' has shape %s, but the source's has %s", ours->name,
                       rs_shape_label(&theirs->shape).text, rs_shape_label(&ours->shape).text);
    return RS_OK;
}

/* A job finds its state under other keys, or not at all, if it trains in another way. */
static rs_status check_training(const rs_param *theirs, const rs_model *model, rs_error *err) {
    const rs_param *ours = &model->params.items[rs_map_get(&model->by_name, theirs->name)];
    if (rs_param_is_trained(theirs) != rs_param_is_trained(ours))
        return rs_fail(err, RS_EUSAGE, "'%s' is frozen in %s only", ours->name,
                       rs_param_is_trained(ours) ? "it" : "the source");
    if (theirs->slots[RS_WEIGHT].dtype != ours->slots[RS_WEIGHT].dtype)
        return rs_fail(err, RS_EUSAGE, "its '%s' is %s, but the source's is %s; see --dtype",
                       ours->name, rs_dtype_name(theirs->slots[RS_WEIGHT].dtype),
                       rs_dtype_name(ours->slots[RS_WEIGHT].dtype));
    return RS_OK;
}

/* Fused tensors of one shape can interleave different numbers of heads. */
static rs_status check_fusion(const rs_metadata *like, const rs_model *model, rs_arena *scratch,
                              rs_error *err) {
    rs_recipes recipes;
    RS_TRY(rs_recipes_make(&recipes, model, &like->layout, scratch, err));
    RS_EACH (theirs, like->layout.shards) {
        size_t index = rs_map_get(&recipes.by_name, theirs->name);
        rs_shard ours;
        if (index == RS_NONE || theirs->boxes.count == 1)
            continue;
        RS_TRY(rs_recipe_shard(&ours, &recipes.list.items[index], model, theirs->cell.tp,
                               like->layout.topology.tp, 0, scratch, err));
        if (ours.boxes.count != theirs->boxes.count)
            return rs_fail(err, RS_EUSAGE, "its '%s' has another number of heads", theirs->name);
    }
    return RS_OK;
}

static bool keys_follow_training(const char *framework) {
    for (const rs_format *const *format = rs_formats; *format; format++)
        if (rs_same((*format)->framework, framework) &&
            rs_format_can(*format, RS_KEYS_FOLLOW_TRAINING))
            return true;
    return false;
}

static rs_status compare(const rs_metadata *like, const rs_model *model, rs_error *err) {
    bool are_both_trained = rs_model_is_trained(model) && rs_model_is_trained(&like->model);
    RS_TRY(check_names(model, "the source", &like->model, err));
    RS_TRY(check_names(&like->model, "it", model, err));
    RS_EACH (param, like->model.params)
        if (rs_map_get(&model->by_name, param->name) != RS_NONE)
            RS_TRY(check_shape(param, model, err));
    RS_EACH (param, like->model.params)
        if (are_both_trained && !rs_param_is_absent(param) &&
            keys_follow_training(like->layout.framework))
            RS_TRY(check_training(param, model, err));
    if (model->family && like->model.family && like->layout.is_reference)
        RS_TRY_IN_SCRATCH(scratch, check_fusion(like, model, &scratch, err));
    return RS_OK;
}

rs_status rs_plan_like(const rs_plan *target, rs_error *err) {
    const rs_metadata *like = target->reference;
    if (like != target->source && compare(like, &target->metadata.model, err) != RS_OK)
        return rs_wrap(err, "%s is of another model", like->path);
    return RS_OK;
}
