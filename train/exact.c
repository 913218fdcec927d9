#include "exact.h"

#include <stdio.h>

#define KEY "arithmetic"
#define MAX_DEFAULT_GRAIN 8

rs_status rs_exact_resolve(rs_train_options *o, const rs_config *config, const rs_model *model,
                           rs_error *err) {
    if (!o->exact) {
        if (o->grain && rs_origin_of(o, &o->grain) > RS_FROM_CHECKPOINT)
            return rs_fail(err, RS_EUSAGE, "--grain needs --exact");
        o->grain = 0;
        return RS_OK;
    }
    if (!o->grain) {
        o->grain = MAX_DEFAULT_GRAIN;
        while (config->heads % o->grain != 0 || config->hidden_units % o->grain != 0 ||
               config->expert_units % o->grain != 0)
            o->grain--;
    }
    if (o->grain % o->tp != 0)
        return rs_fail(err, RS_EUSAGE,
                       "--tp %" PRId64 " does not divide the grain of %" PRId64
                       " that --exact computes with; use one that does, or another --grain, which "
                       "gives other bits",
                       o->tp, o->grain);
    if (!o->main_grads)
        return rs_fail(err, RS_EUSAGE,
                       "--exact adds up gradients in 64 bits; leave out --no-main-grads");
    RS_EACH (param, model->params)
        if (rs_shape_elements(&param->shape) > RS_MAX_SQUARES)
            return rs_fail(err, RS_EUNSUPPORTED, "--exact takes at most 2^32 elements in '%s'",
                           param->name);
    return RS_OK;
}

rs_status rs_exact_check_ranks(const rs_state *state, rs_error *err) {
    rs_group *world = state->grid->world;
    char own[256] = "";
    char first[sizeof own];
    if (!state->grain)
        return RS_OK;
    snprintf(own, sizeof own, "%s", state->device->arithmetic);
    memcpy(first, own, sizeof own);
    rs_broadcast_bytes(world, first, sizeof first, 0);
    rs_status status = RS_OK;
    if (!rs_same(own, first))
        status = rs_fail(err, RS_EUSAGE,
                         "--exact needs machines of one kind, but this rank has %s, and rank 0 %s",
                         own, first);
    return rs_agree(world, status, err);
}

void rs_exact_to_json(rs_json_writer *json, const rs_train_options *o, const rs_device *device) {
    if (o->exact)
        rs_json_put_string(json, KEY, device->arithmetic);
}

rs_status rs_exact_resume(rs_train_options *o, const rs_device *device, const json_object *run,
                          rs_arena *arena, rs_error *err) {
    const char *saved = rs_json_string(rs_json_get(run, KEY));
    int64_t grain = 0;
    rs_json_integer(&grain, rs_json_get(run, "grain"));
    if (!o->exact)
        return RS_OK;
    if (!saved)
        return rs_add_notice(o, arena, err,
                             "the checkpoint was not made with --exact, which holds from here");
    if (grain == o->grain && rs_same(saved, device->arithmetic))
        return RS_OK;
    if (grain == o->grain && !o->kernels && rs_origin_of(o, &o->exact) == RS_FROM_CHECKPOINT)
        return rs_fail(err, RS_EUSAGE,
                       "the checkpoint is exact on %s, but this is %s, which gives other bits; "
                       "give --exact to go on with these, or --no-exact",
                       saved, device->arithmetic);
    return rs_add_notice(o, arena, err,
                         "--exact: the bits will differ from those of an unbroken run: it had "
                         "grain %" PRId64 " on %s, and this has grain %" PRId64 " on %s",
                         grain, saved, o->grain, device->arithmetic);
}

/* Just under half the range, since a tied weight gets two terms from each token. */
void rs_exact_begin_step(const rs_state *state, uint64_t tokens) {
    state->device->term_limit = (float)(0.49 * RS_FIXED_RANGE / (double)tokens);
}

rs_status rs_exact_check_loss(const rs_state *state, double summed_loss, rs_error *err) {
    if (state->grain && summed_loss >= RS_LOSS_RANGE)
        return rs_fail(err, RS_EUSAGE,
                       "the tokens' losses add up to %g, which overflows the accumulator of "
                       "--exact, so the step was not applied; use a smaller batch or --lr",
                       summed_loss);
    return RS_OK;
}
