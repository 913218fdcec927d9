/* LoRA adapters. A checkpoint shows them, and its config does not. A linear layer "<stem>weight"
 * (out, in) may have the parameters "<stem>lora_A.weight" (rank, in) and "<stem>lora_B.weight"
 * (out, rank), named and shaped as PEFT does it. Layers that are adapted while fused share one A,
 * which is tied. How adapters are stored follows from how their layer is. */
#ifndef RS_FAMILY_ADAPTERS_H
#define RS_FAMILY_ADAPTERS_H

#include "family/family.h"

/* In a live model's names, it marks the copy of a module that PEFT trains in the original's place.
 */
#define RS_SAVED_MODULE "modules_to_save.{*}."

/* It marks an adapter that lies within another of the same module. */
#define RS_NESTED_ADAPTER "base_layer.lora_"
/* What holds a layer of "trainable_token_indices", and its trained rows. */
#define RS_TOKEN_ADAPTER "token_adapter."
#define RS_TOKEN_ROWS RS_TOKEN_ADAPTER "trainable_tokens_delta"

/* A name as PEFT's files have it, from a live model's or a plain one. */
rs_status rs_adapter_saved_name(const char **out, const char *name, rs_arena *arena, rs_error *err);
/* A name as a live model has it, from that or a saved one. */
rs_status rs_adapter_live_name(const char **out, const char *name, bool is_saved_module,
                               rs_arena *arena, rs_error *err);

/* RS_NO_ADAPTER for any other name. */
rs_adapter rs_adapter_named(const char *name);
/* Whether a parameter is of any method of parameter-efficient tuning, with or without a rule. */
bool rs_is_tuning_name(const char *name);
/* The first such parameter that is not dropped, or NULL. */
const rs_param *rs_model_first_tuning(const rs_model *model);
bool rs_model_has_adapters(const rs_model *model);
/* Whether it has adapters, and none of the weights that they adapt. Its other parameters may then
 * be absent, with no slot at all. */
bool rs_model_omits_base(const rs_model *model);

/* Whether it has such parameters, which are not layers of a class with code of its own. */
bool rs_model_is_tuned(const rs_model *model);
/* Whether it has them and nothing for them to adapt, with or without a family. */
bool rs_model_lacks_base(const rs_model *model);
/* Grows with the place of a family's parameter in a module, where adapters follow their layer. */
size_t rs_param_order(const rs_model *model, size_t index);

static inline bool rs_param_is_absent(const rs_param *param) {
    return !rs_param_has(param, RS_WEIGHT) && !rs_param_is_trained(param);
}

/* An absent parameter of the base model, which a checkpoint of adapters alone need not hold. */
static inline bool rs_param_is_absent_base(const rs_param *param) {
    return rs_param_is_absent(param) && !rs_adapter_named(param->name);
}

/* A stored name, taken apart. */
typedef struct rs_adapter_name {
    rs_adapter adapter;
    const char *base;    /* the stored name of the layer's weight, unless there is no adapter */
    const char *partner; /* that of the adapter's other matrix */
    bool is_transposed;
} rs_adapter_name;

rs_status rs_adapter_parse(rs_adapter_name *out, const char *name, const rs_model *model,
                           const rs_layout *layout, rs_arena *arena, rs_error *err);

static inline bool rs_recipe_is_linear(const rs_recipe *recipe, const rs_model *model) {
    RS_EACH (part, recipe->parts)
        if (part->is_unused)
            return false;
    return model->params.items[recipe->parts.items[0].param].shape.ndim == 2 &&
           !recipe->is_vocabulary && !recipe->is_tied && !recipe->adapter &&
           recipe->leading.ndim == 0;
}

/* Adds the parameters of one matrix of a layer's adapter, unless they are known. `tied_to` is the
 * recipe of another layer whose A this one shares, or NULL. */
rs_status rs_adapter_add_params(rs_model *model, const rs_recipe *base, rs_adapter adapter,
                                uint64_t rank, const rs_recipe *tied_to, rs_arena *arena,
                                rs_error *err);
/* Every A has a B of its rank, and every B an A. */
rs_status rs_adapters_check_pairs(const rs_model *model, rs_arena *arena, rs_error *err);

/* The recipe of one matrix of a layer's adapter. Its name is NULL if the layer has none, or if
 * the layout cannot store it. */
rs_status rs_adapter_recipe(rs_recipe *out, const rs_recipe *base, rs_adapter adapter,
                            const rs_model *model, const rs_layout *layout, rs_arena *arena,
                            rs_error *err);
/* Refuses recipes that would change what the adapters mean. `holders` counts, for each parameter,
 * the recipes that store it. */
rs_status rs_adapters_check_held(const size_t *holders, const rs_model *model,
                                 const rs_layout *layout, rs_error *err);

#endif
