#include "checkpoint/progress.h"

#include "exact.h"
#include "optimizer.h"

#include <math.h>

static double known(const rs_train_options *options, const double *field) {
    return rs_is_unknown_option(options, field) ? NAN : *field;
}

/* Without groups, PyTorch's formats are given two, of which norms and biases do not decay. */
static void put_single_group(rs_json_writer *json, const rs_model *model,
                             const rs_train_options *o) {
    rs_json_begin_array(json, "groups");
    rs_json_begin_object(json, NULL);
    rs_json_put_real(json, "weight_decay", o->weight_decay);
    rs_json_begin_array(json, "params");
    RS_EACH (param, model->params)
        rs_json_put_string(json, NULL, param->name);
    rs_json_end_array(json);
    rs_json_end_object(json);
    rs_json_end_array(json);
}

rs_status rs_run_state_make(rs_run_state *out, const rs_clipper *clipper, const rs_device *device,
                            rs_counts at, rs_arena *arena, rs_error *err) {
    const rs_train_options *o = clipper->options;
    rs_json_writer json = {.arena = arena};
    json_object *objects;
    rs_json_begin_object(&json, NULL);
    bool knows_rate = !rs_is_unknown_option(o, &o->lr) && !rs_is_unknown_option(o, &o->schedule) &&
                      !rs_is_unknown_option(o, &o->warmup_steps);
    if (knows_rate) {
        rs_json_begin_object(&json, "scheduler");
        rs_json_put_integer(&json, "last_epoch", rs_schedule_step(at));
        rs_json_put_real(&json, "last_lr", rs_learning_rate(o, rs_schedule_step(at)));
        rs_json_end_object(&json);
    }
    if (o->decay_vectors)
        put_single_group(&json, clipper->model, o);
    rs_json_begin_object(&json, "trainer");
    rs_train_options_to_json(&json, o);
    rs_json_put_integer(&json, "adam-steps", at.adam_steps);
    if (at.schedule_lag)
        rs_json_put_integer(&json, "schedule-lag", at.schedule_lag);
    rs_json_put_integer(&json, "epoch-samples", at.epoch_samples);
    rs_json_put_integer(&json, "data-hash", at.data_hash);
    rs_exact_to_json(&json, o, device);
    rs_clipper_snapshot_to_json(&json, clipper);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&objects, &json, err));
    rs_run_state_init(out);
    rs_run_state_from_json(out, objects);
    out->step = at.steps;
    out->optimizer_step = at.adam_steps;
    out->consumed_samples = at.samples;
    out->seed = o->seed;
    out->learning_rate = known(o, &o->lr);
    out->beta1 = known(o, &o->beta1);
    out->beta2 = known(o, &o->beta2);
    out->epsilon = known(o, &o->epsilon);
    out->weight_decay = known(o, &o->weight_decay);
    return RS_OK;
}
