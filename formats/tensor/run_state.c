#include "tensor/run_state.h"

#include <math.h>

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
    FIELD(step, COUNT),       FIELD(consumed_samples, COUNT),
    FIELD(seed, COUNT),       FIELD(learning_rate, REAL),
    FIELD(beta1, REAL),       FIELD(beta2, REAL),
    FIELD(epsilon, REAL),     FIELD(weight_decay, REAL),
    FIELD(scheduler, OBJECT), FIELD(scaler, OBJECT),
    FIELD(trainer, OBJECT),   FIELD(groups, OBJECT),
    FIELD(by_format, OBJECT),
};

void rs_run_state_init(rs_run_state *run) {
    *run = (rs_run_state){0};
    for (const struct field *field = fields; field < fields + RS_COUNT(fields); field++) {
        void *value = (char *)run + field->offset;
        if (field->type == COUNT)
            *(int64_t *)value = RS_UNKNOWN;
        else if (field->type == REAL)
            *(double *)value = NAN;
    }
}

double rs_run_state_current_rate(const rs_run_state *run) {
    const json_object *rate = rs_json_get(run->scheduler, "last_lr");
    rate = rate ? rate : rs_json_get(rs_json_at(run->groups, 0), "lr");
    bool is_number =
        json_object_is_type(rate, json_type_double) || json_object_is_type(rate, json_type_int);
    return is_number ? json_object_get_double(rate) : run->learning_rate;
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
}
