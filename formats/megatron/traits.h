/* The traits of a model, in which a job's arguments and a config can be compared. */
#ifndef RS_MEGATRON_TRAITS_H
#define RS_MEGATRON_TRAITS_H

#include "megatron.h"

#include <math.h>

/* Megatron fixes all of Llama 3's scaling but its factor. */
#define LLAMA3_LOW 1
#define LLAMA3_HIGH 4
#define LLAMA3_LENGTH 8192

/* What both the arguments and a config can say. Each is a number: 0 or 1 for a switch, 0 for a part
 * that the model lacks, and NaN if nothing is said. */
enum {
    LAYERS,
    HIDDEN,
    HEADS,
    KV_HEADS,
    HEAD_SIZE,
    EXPERTS,
    FFN, /* of an expert, if there are any */
    TOP_K,
    PRE_SOFTMAX,
    UNTIED,
    QKV_BIAS,
    PROJECTION_BIAS,
    MLP_BIAS,
    QK_NORM,
    SWIGLU,
    EPSILON,
    ROPE_BASE,
    LINEAR_ROPE, /* its factor */
    LLAMA3_ROPE, /* its factor, or -1 for a scaling that is neither */
    WINDOW,      /* the positions that a token sees, or -1 if layers differ or see ahead */
    TRAIT_COUNT,
};

typedef struct traits {
    double of[TRAIT_COUNT];
} traits;

typedef struct trait_name {
    const char *argument;
    const char *what; /* in a config */
} trait_name;

extern const trait_name rs_megatron_trait_names[TRAIT_COUNT];

static inline bool is_switch(int trait) {
    return trait >= PRE_SOFTMAX && trait <= SWIGLU;
}

static inline double known_or(double value, double otherwise) {
    return isnan(value) ? otherwise : value;
}

/* None counts as `if_none`. */
static inline double argument(const rs_py *args, const char *key, double if_none) {
    const rs_py *value = rs_py_get(args, key);
    if (!value)
        return NAN;
    if (value->kind == RS_PY_BOOL)
        return rs_py_is_true(value);
    rs_py_real(&if_none, value);
    return if_none;
}

static inline double number(const json_object *object, const char *key, double otherwise) {
    const json_object *value = rs_json_get(object, key);
    bool is_number = json_object_is_type(value, json_type_double) ||
                     json_object_is_type(value, json_type_int) ||
                     json_object_is_type(value, json_type_boolean);
    return is_number ? json_object_get_double(value) : otherwise;
}

traits rs_megatron_traits_of_arguments(const rs_py *args);
traits rs_megatron_traits_of_config(const rs_metadata *metadata);
/* The job's number of words without padding, or 0 if it does not record that. */
int64_t rs_megatron_vocabulary_of_arguments(const rs_megatron_reader *r);
/* Gives the model the config of the built-in family that is nearest to the job's arguments. */
rs_status rs_megatron_make_config(rs_megatron_reader *r);

#endif
