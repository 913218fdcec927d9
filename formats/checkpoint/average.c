#include "checkpoint/average.h"

#include "averaging.h"
#include "checkpoint/losses.h"
#include "family/adapters.h"
#include "family/model_class.h"
#include "tensor/combine.h"
#include "tensor/origin.h"

static bool is_real(rs_dtype dtype) {
    return rs_dtype_is_castable(dtype) || dtype == RS_F64;
}

/* ---- Whether two sources are of one model. ---- */

static rs_status check_names(const rs_metadata *own, const rs_metadata *other, rs_error *err) {
    RS_EACH (param, own->model.params) {
        size_t index = rs_map_get(&other->model.by_name, param->name);
        if (rs_param_is_absent(param))
            continue;
        if (index == RS_NONE || rs_param_is_absent(&other->model.params.items[index]))
            return rs_fail(err, RS_EUSAGE, "only %s has '%s'", own->path, param->name);
        const rs_param *theirs = &other->model.params.items[index];
        if (!rs_same(theirs->name, param->name))
            return rs_fail(err, RS_EUSAGE, "only %s ties '%s' to '%s'", other->path, param->name,
                           theirs->name);
        if (!rs_shape_equal(&param->shape, &theirs->shape))
            return rs_fail(err, RS_EUSAGE, "'%s' has the shapes %s and %s", param->name,
                           rs_shape_label(&param->shape).text, rs_shape_label(&theirs->shape).text);
        rs_dtype ours = param->slots[RS_WEIGHT].dtype;
        rs_dtype their_type = theirs->slots[RS_WEIGHT].dtype;
        if (is_real(ours) != is_real(their_type))
            return rs_fail(err, RS_EUSAGE, "'%s' has the types %s and %s", param->name,
                           rs_dtype_name(ours), rs_dtype_name(their_type));
    }
    return RS_OK;
}

/* Whose orientation and fusion the tensors without a rule have. */
static const char *conventions_of(const rs_metadata *source) {
    const char *framework = rs_origin_string(&source->model, RS_ORIGIN_FRAMEWORK);
    framework = framework ? framework : source->layout.framework;
    return rs_same(framework, RS_LOGICAL) ? RS_CANONICAL : framework;
}

static rs_status check_same_model(const rs_metadata *a, const rs_metadata *b, rs_error *err) {
    RS_TRY(check_names(a, b, err));
    RS_TRY(check_names(b, a, err));
    RS_EACH (param, a->model.params)
        if (param->is_opaque && param->shape.ndim > 1 &&
            !rs_same(conventions_of(a), conventions_of(b)))
            return rs_fail(err, RS_EUSAGE, "no rule says whether %s and %s store '%s' alike",
                           conventions_of(a), conventions_of(b), param->name);
    return RS_OK;
}

/* ---- The mean. ---- */

static rs_status add_source(rs_metadata *mean, const rs_metadata *source, rs_error *err) {
    RS_TRY(rs_metadata_depend_on(mean, source, err));
    RS_EACH (state, source->extra_states)
        if (state->is_of_model)
            RS_TRY(rs_metadata_declare(mean,
                                       (rs_extra_state){.name = state->name, .is_of_model = true},
                                       err, "%s, of %s", state->what, source->path));
    return RS_OK;
}

/* Makes one slot of a source the weight, which keeps its type if the slot's can be cast to it. */
static rs_status copy_to_weight(rs_param *param, rs_input input, rs_arena *arena, rs_error *err) {
    rs_derivation copy = {.operation = &rs_copy_operation, .inputs = &input, .input_count = 1};
    rs_dtype dtype = rs_input_dtype(&input);
    rs_dtype own = param->slots[RS_WEIGHT].dtype;
    if (dtype != own && is_real(dtype) && rs_dtype_is_castable(own))
        return rs_param_derive_weight(param, copy, arena, err);
    memset(param->slots, 0, sizeof param->slots);
    return rs_slot_derive(&param->slots[RS_WEIGHT], RS_WEIGHT, dtype, copy, arena, err);
}

/* The sources that count. One of weight 0 is not read, as 0 times its NaNs would be NaN. */
typedef struct terms {
    rs_checkpoints sources;
    RS_ARRAY(double) factors;
    rs_input *inputs; /* (sources), for one parameter at a time */
} terms;

static rs_status list_terms(terms *out, const rs_checkpoints *sources, const double *factors,
                            rs_arena *arena, rs_error *err) {
    *out = (terms){0};
    RS_NEW(out->inputs, sources->count, arena, err);
    for (size_t i = 0; i < sources->count; i++) {
        if (factors[i] == 0)
            continue;
        RS_PUSH(out->sources, sources->items[i], arena, err);
        RS_PUSH(out->factors, factors[i], arena, err);
    }
    return RS_OK;
}

static rs_status derive_mean(rs_metadata *mean, rs_param *param, const terms *all, rs_error *err) {
    rs_input *inputs = all->inputs;
    for (size_t i = 0; i < all->sources.count; i++) {
        const rs_metadata *source = all->sources.items[i];
        inputs[i] = rs_exact_input(source, rs_map_get(&source->model.by_name, param->name));
        if (!is_real(rs_input_dtype(&inputs[i])))
            inputs[i].slot = RS_WEIGHT;
        if (rs_input_param(&inputs[i])->spare_rows != param->spare_rows)
            param->spare_rows = 0;
    }
    /* The end of an interpolation is its source bit for bit, where a sum would turn -0 into 0. */
    if (all->sources.count == 1 &&
        (rs_input_dtype(inputs) == RS_F64) == (param->slots[RS_WEIGHT].dtype == RS_F64))
        return copy_to_weight(param, inputs[0], mean->arena, err);
    rs_derivation derivation = {.operation = &rs_mean_operation,
                                .inputs = inputs,
                                .input_count = all->sources.count,
                                .factors = all->factors.items};
    return rs_param_derive_weight(param, derivation, mean->arena, err);
}

static rs_status check_sources(const rs_checkpoints *sources, rs_error *err) {
    const rs_metadata *first = sources->items[0];
    RS_EACH (source, *sources) {
        const rs_param *quantised = rs_model_quantised(&(*source)->model);
        if (quantised)
            return rs_fail(err, RS_EUNSUPPORTED,
                           "%s is quantised, as '%s' shows, and codes have no mean; --dtype bf16 "
                           "dequantises block fp8 and MXFP4 first",
                           (*source)->path, quantised->name);
        if (*source != first && check_same_model(first, *source, err) != RS_OK)
            return rs_wrap(err, "%s and %s are of different models, and so have no mean",
                           first->path, (*source)->path);
    }
    return RS_OK;
}

rs_status rs_average_sources(const rs_metadata **out, const rs_checkpoints *sources,
                             const double *factors, rs_notes *notes, rs_error *err) {
    const rs_metadata *first = sources->items[0];
    rs_metadata *mean;
    terms all;
    const rs_param *integers = NULL;
    RS_TRY(check_sources(sources, err));
    RS_TRY(rs_note_ema_left(first, notes, err));
    RS_TRY_IN_SCRATCH(scratch, rs_average_check_configs(sources, notes, &scratch, err));
    RS_TRY(rs_metadata_derive(&mean, first, first->arena, err));
    RS_TRY(list_terms(&all, sources, factors, mean->arena, err));
    for (size_t i = 1; i < sources->count; i++)
        RS_TRY(add_source(mean, sources->items[i], err));
    RS_TRY_IN_SCRATCH(scratch, rs_average_check_files(mean, sources, notes, &scratch, err));
    RS_EACH (param, mean->model.params) {
        rs_dtype dtype = param->slots[RS_WEIGHT].dtype;
        if (dtype == RS_C64 && rs_param_is_trained(param))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "%s trains the complex '%s', which is not averaged", first->path,
                           param->name);
        if (is_real(dtype))
            RS_TRY(derive_mean(mean, param, &all, err));
        else if (dtype != RS_NO_DTYPE && !integers)
            integers = param;
    }
    *out = mean;
    if (integers)
        RS_TRY(rs_note(notes, err,
                       "integer, boolean and complex tensors, such as '%s', are those of %s",
                       integers->name, first->path));
    if (!rs_model_has_adapters(&mean->model))
        return RS_OK;
    return rs_note(notes, err,
                   "each adapter's A and B are averaged apart, which is not the mean of their "
                   "products; with --base, each source is merged first");
}

/* ---- Moving averages. ---- */

rs_status rs_note_ema_left(const rs_metadata *source, rs_notes *notes, rs_error *err) {
    int slot = rs_model_find_slot(&source->model, RS_EMA);
    size_t averages = 0;
    RS_EACH (param, source->model.params)
        averages += slot >= 0 && rs_param_has_tensor(param, slot);
    if (averages == 0)
        return RS_OK;
    return rs_note_action(notes, err,
                          "give --ema if you want the moving average (EMA) of %zu weight(s): it "
                          "stays behind, and the trained weights are taken",
                          averages);
}

rs_status rs_take_ema(const rs_metadata **source, rs_notes *notes, rs_error *err) {
    const rs_metadata *from = *source;
    const rs_extra_state *unread = rs_metadata_state(from, RS_EMA);
    int slot = rs_model_find_slot(&from->model, RS_EMA);
    size_t taken = 0;
    size_t kept = 0;
    rs_metadata *averaged;
    RS_TRY(rs_metadata_derive(&averaged, from, from->arena, err));
    for (size_t index = 0; slot >= 0 && index < from->model.params.count; index++) {
        rs_param *param = &averaged->model.params.items[index];
        rs_input input = {.metadata = from, .param = index, .slot = slot};
        if (!rs_param_has_tensor(param, slot)) {
            kept += !rs_param_is_absent(param);
            continue;
        }
        RS_TRY(copy_to_weight(param, input, from->arena, err));
        param->slots[slot] = (rs_slot){0}; /* so that no plan reports it as left behind */
        taken++;
    }
    if (taken == 0)
        return rs_fail(err, RS_EUSAGE, "%s has no slot \"" RS_EMA "\" for --ema to take%s%s",
                       from->path, unread ? "; reshard can only carry " : "",
                       unread ? unread->what : "");
    *source = averaged;
    return rs_note(notes, err,
                   "%zu weight(s) of %s are its moving averages (EMA), and %zu have none", taken,
                   from->path, kept);
}
