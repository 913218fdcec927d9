/* The logical content of a checkpoint: parameters, and the tensors that each one has. */
#ifndef RS_TENSOR_MODEL_H
#define RS_TENSOR_MODEL_H

#include "base/dtype.h"
#include "base/map.h"
#include "store/json.h"

/* A checkpoint may add slots of its own after these. */
enum {
    RS_WEIGHT,
    RS_MASTER,
    RS_MOMENT1,
    RS_MOMENT2,
    RS_BETA1_POW,
    RS_BETA2_POW,
    RS_STANDARD_SLOTS,
    RS_MAX_SLOTS = 16,
};

/* The name of the slot with a moving average of the weight. */
#define RS_EMA "ema"

typedef struct rs_slot {
    rs_dtype dtype; /* RS_NO_DTYPE if the parameter lacks this slot */
    /* A narrower type that the files have it in, where the framework widens it as it loads; else
     * RS_NO_DTYPE. */
    rs_dtype stored_as;
    /* The stored slot that gives this one its values, through a cast if the types differ. In a
     * source that is the slot itself, or the master for a weight that the format omits. In a
     * target it is a slot of the source. */
    int origin;
    const struct rs_derivation *derived; /* in a source; NULL if stored. See tensor/derived.h */
    bool is_scalar;                      /* one value for the whole parameter, held in `bits` */
    bool is_average;                     /* RS_EMA, which is no state of the optimizer */
    uint64_t bits;
    /* NULL if it is the parameter's. State of another shape, such as Adafactor's row_var, belongs
     * to the whole parameter: it is never fused, transposed or split with it. */
    const rs_shape *shape;
} rs_slot;

/* Named and shaped as Hugging Face does it, with nothing fused. All tiling sees a parameter as a
 * matrix: its first axis by all the others. */
typedef struct rs_param {
    const char *name;
    rs_shape shape;
    rs_names aliases;    /* of tied weights */
    uint64_t spare_rows; /* vocabulary padding that the source holds beyond `shape` */
    bool is_vocabulary;  /* may have spare rows */
    bool is_opaque;      /* no rule describes it, so it is a stored tensor taken as it is */
    bool is_dropped;     /* a target goes without it, so it has no slot */
    bool is_scales;      /* of another parameter, whose shards its own follow */
    size_t scales;       /* the parameter with its scales, or 0; see family/scales.h */
    rs_slot slots[RS_MAX_SLOTS];
} rs_param;

typedef struct rs_model {
    RS_ARRAY(rs_param) params;
    rs_map by_name; /* aliases too */
    const char *slot_names[RS_MAX_SLOTS];
    int slot_count;
    json_object *config;            /* the model's config.json, or NULL */
    json_object *adapter_config;    /* the settings of its adapters, or NULL */
    const struct rs_family *family; /* NULL if no rules describe the model */
    const char *misfit;             /* why its config's family was set aside, or NULL */
    bool is_base_model;             /* stored as a class without a head has it, with no prefix */
    bool has_found_untied;          /* the reader, not the config, listed RS_UNTIED_WEIGHTS */
    json_object *origin;            /* tensor/origin.h, or NULL */
} rs_model;

/* A config's list of names that the rules would tie, but that are parameters of their own. */
#define RS_UNTIED_WEIGHTS "untied_weights"

bool rs_model_unties(const rs_model *model, const char *name);

static inline uint64_t rs_shape_rows(const rs_shape *shape) {
    return shape->ndim > 0 ? shape->dims[0] : 1;
}

static inline uint64_t rs_shape_cols(const rs_shape *shape) {
    uint64_t cols = 1;
    for (int axis = 1; axis < shape->ndim; axis++)
        cols *= shape->dims[axis];
    return cols;
}

/* Rows that the source holds, spare ones included. */
static inline uint64_t rs_param_held_rows(const rs_param *param) {
    return rs_shape_rows(&param->shape) + param->spare_rows;
}

static inline bool rs_param_has(const rs_param *param, int slot) {
    return param->slots[slot].dtype != RS_NO_DTYPE;
}

static inline bool rs_param_has_tensor(const rs_param *param, int slot) {
    return rs_param_has(param, slot) && !param->slots[slot].is_scalar;
}

static inline rs_dtype rs_slot_stored_dtype(const rs_slot *slot) {
    return slot->stored_as != RS_NO_DTYPE ? slot->stored_as : slot->dtype;
}

/* For a slot that is no scalar. */
static inline const rs_shape *rs_slot_shape(const rs_param *param, int slot) {
    return param->slots[slot].shape ? param->slots[slot].shape : &param->shape;
}

/* Whether a slot is reduced over the parameter's elements, so that no part of the parameter has a
 * part of it. Adam-mini's second moment is one number. */
static inline bool rs_slot_is_reduced(const rs_param *param, int slot) {
    return param->slots[slot].shape || (slot == RS_MOMENT2 && param->slots[slot].is_scalar);
}

static inline void rs_param_drop(rs_param *param) {
    param->is_dropped = true;
    memset(param->slots, 0, sizeof param->slots);
}

/* Whether it has any optimizer state. */
bool rs_param_is_trained(const rs_param *param);
/* The slot with the full-precision values: the master, an fp32 weight without one, or -1. */
int rs_param_master_slot(const rs_param *param);

void rs_model_init(rs_model *model);
/* The name must outlive the model. */
rs_status rs_model_add(size_t *index, rs_model *model, const char *name, const rs_shape *shape,
                       rs_arena *arena, rs_error *err);
rs_status rs_model_alias(rs_model *model, size_t index, const char *alias, rs_arena *arena,
                         rs_error *err);
/* -1 if the model has no such slot. */
int rs_model_find_slot(const rs_model *model, const char *name);
/* Finds a slot by name, or adds it. */
rs_status rs_model_slot(int *slot, rs_model *model, const char *name, rs_arena *arena,
                        rs_error *err);
bool rs_model_is_trained(const rs_model *model);
/* The type that most of the weights' elements have. */
rs_dtype rs_main_dtype(const rs_model *model);
/* Refuses a checkpoint's model, `found`, whose parameters, shapes or ties are not the model's. */
rs_status rs_model_check_same(const rs_model *model, const rs_model *found, rs_error *err);
/* A copy whose slots can be changed. Everything else is shared with the original. */
rs_status rs_model_copy(rs_model *out, const rs_model *model, rs_arena *arena, rs_error *err);

/* Whether a stored array is one value for its whole parameter. */
bool rs_slot_is_scalar(int slot, const rs_shape *stored, const rs_shape *whole);
/* Gives each trained parameter that lacks them Adam's beta powers: fp32 running products that
 * hold beta^(step + 1). Returns how many parameters lacked them. */
size_t rs_model_make_beta_powers(rs_model *model, int64_t step, double beta1, double beta2);

#endif
