#include "tensor/run_state.h"

#include <math.h>

/* Where format version 1 stores the two counts that may differ from the step: the first in
 * "trainer", and the second in a member of "by_format". */
#define OPTIMIZER_STEP_KEY "adam-steps"
#define SKIPPED_STEPS_KEY "uncounted_steps"

typedef enum field_type {
    COUNT,
    REAL,
    OBJECT
} field_type;

#define FIELD(name, type)                                                                          \
    { #name, offsetof(rs_run_state, name), type }

static const struct field {
    const char *name;
    size_t offset;
    field_type type;
} fields[] = {
    FIELD(step, COUNT),        FIELD(consumed_samples, COUNT),
    FIELD(seed, COUNT),        FIELD(learning_rate, REAL),
    FIELD(beta1, REAL),        FIELD(beta2, REAL),
    FIELD(epsilon, REAL),      FIELD(weight_decay, REAL),
    FIELD(scheduler, OBJECT),  FIELD(scaler, OBJECT),
    FIELD(trainer, OBJECT),    FIELD(groups, OBJECT),
    FIELD(optimizers, OBJECT), FIELD(parameter_steps, OBJECT),
    FIELD(by_format, OBJECT),
};

void rs_run_state_init(rs_run_state *run) {
    *run = (rs_run_state){.optimizer_step = RS_UNKNOWN};
    for (const struct field *field = fields; field < fields + RS_COUNT(fields); field++) {
        void *value = (char *)run + field->offset;
        if (field->type == COUNT)
            *(int64_t *)value = RS_UNKNOWN;
        else if (field->type == REAL)
            *(double *)value = NAN;
    }
}

int64_t rs_run_loop_step(const rs_run_state *run, const char *format) {
    int64_t skipped = 0;
    rs_json_integer(&skipped, rs_json_get(rs_json_get(run->by_format, format), SKIPPED_STEPS_KEY));
    int64_t step = run->step == RS_UNKNOWN ? 0 : run->step;
    return skipped > 0 && skipped <= INT32_MAX && step <= INT64_MAX - skipped ? step + skipped
                                                                              : step;
}

void rs_run_put_loop_step(rs_json_writer *own, const rs_run_state *run, int64_t loop_step) {
    bool has_skipped = run->step >= 0 && loop_step > run->step;
    rs_json_put_integer(own, SKIPPED_STEPS_KEY, has_skipped ? loop_step - run->step : 0);
}

rs_status rs_run_make_scheduler(rs_run_state *run, double rate, rs_arena *arena, rs_error *err) {
    rs_json_writer json = {.arena = arena};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "last_epoch", run->step);
    rs_json_put_real(&json, "last_lr", rate);
    rs_json_end_object(&json);
    return rs_json_tree(&run->scheduler, &json, err);
}

double rs_run_state_current_rate(const rs_run_state *run) {
    const json_object *rate = rs_json_get(run->scheduler, "last_lr");
    rate = rate ? rate : rs_json_get(rs_json_at(run->groups, 0), "lr");
    bool is_number =
        json_object_is_type(rate, json_type_double) || json_object_is_type(rate, json_type_int);
    return is_number ? json_object_get_double(rate) : run->learning_rate;
}

bool rs_run_lists_optimizer_step(const rs_run_state *run) {
    return rs_run_optimizer_step(run) != run->step &&
           !rs_json_get(run->trainer, OPTIMIZER_STEP_KEY);
}

void rs_run_state_to_json(rs_json_writer *json, const char *key, const rs_run_state *run) {
    rs_json_begin_object(json, key);
    for (const struct field *field = fields; field < fields + RS_COUNT(fields); field++) {
        const void *value = (const char *)run + field->offset;
        if (field->type == COUNT && *(const int64_t *)value != RS_UNKNOWN)
            rs_json_put_integer(json, field->name, *(const int64_t *)value);
        else if (field->type == REAL && !isnan(*(const double *)value))
            rs_json_put_real(json, field->name, *(const double *)value);
        else if (field->type == OBJECT && *(json_object *const *)value)
            rs_json_put_value(json, field->name, *(json_object *const *)value);
    }
    if (rs_run_lists_optimizer_step(run))
        rs_json_put_integer(json, "optimizer_step", run->optimizer_step);
    rs_json_end_object(json);
}

void rs_run_state_from_json(rs_run_state *run, const json_object *json) {
    for (const struct field *field = fields; field < fields + RS_COUNT(fields); field++) {
        void *value = (char *)run + field->offset;
        json_object *stored = rs_json_get(json, field->name);
        int64_t count;
        if (field->type == COUNT && rs_json_integer(&count, stored) && count >= 0)
            *(int64_t *)value = count;
        else if (field->type == REAL && stored)
            *(double *)value = json_object_get_double(stored);
        else if (field->type == OBJECT && stored)
            *(json_object **)value = stored;
    }
    int64_t counted;
    if (rs_json_integer(&counted, rs_json_get(json, "optimizer_step")) && counted >= 0)
        run->optimizer_step = counted;
    rs_json_integer(&run->optimizer_step, rs_json_get(run->trainer, OPTIMIZER_STEP_KEY));
}
