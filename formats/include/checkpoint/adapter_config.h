/* The settings of LoRA adapters: PEFT's adapter_config.json, which travels as an attachment, or
 * PaddleNLP's lora_config.json, which is the model's adapter_config. */
#ifndef RS_CHECKPOINT_ADAPTER_CONFIG_H
#define RS_CHECKPOINT_ADAPTER_CONFIG_H

#include "checkpoint/source.h"

#define RS_ADAPTER_CONFIG_NAME "adapter_config.json"

/* Gives NULL if the checkpoint has none. */
rs_status rs_adapter_config_find(json_object **out, const rs_metadata *metadata, rs_error *err);
/* The same, but refuses a checkpoint without one. */
rs_status rs_adapter_config_require(json_object **out, const rs_metadata *metadata, rs_error *err);
/* Gives a checkpoint the settings in a file of either kind, in place of its own. */
rs_status rs_adapter_config_replace(rs_metadata *metadata, const char *path, rs_disk *disk,
                                    rs_error *err);
/* Before a file of adapters alone is bound: if the job has trained a copy of its head, the model's
 * config no longer ties that to the embedding. */
rs_status rs_adapter_config_untie(rs_source *source, rs_error *err);

/* Whether it is PEFT's, whose modules have the parameters' own names. */
static inline bool rs_adapter_config_is_canonical(const json_object *config) {
    return rs_json_get(config, "peft_type") != NULL;
}

/* Whether a job trains a parameter of its base model. */
bool rs_adapter_job_trains(const json_object *config, const rs_param *param);

/* Whether "modules_to_save" names a module that holds the tensor. */
bool rs_adapter_config_saves(const json_object *config, const char *name);
/* Whether PEFT's config gives a module an adapter in whichever layer it is. False if it chooses
 * among the layers, or has a pattern that cannot be matched. */
rs_status rs_adapter_config_targets(bool *out, const json_object *config, const char *name,
                                    rs_arena *arena, rs_error *err);

/* Refuses all but plain LoRA. Some initialisations, such as PiSSA, change the base model, and are
 * accepted only with `has_jobs_base`. */
rs_status rs_adapter_config_check(const json_object *config, bool has_jobs_base, rs_error *err);

/* Sets `scales` (layers) to what each layer's product B @ A is multiplied by. Refuses `ranks`
 * (layers) that are not the config's. Layers are named as modules: "model.layers.0.mlp.up_proj". */
rs_status rs_adapter_scales(double *scales, const json_object *config, const rs_names *layers,
                            const uint64_t *ranks, rs_arena *arena, rs_error *err);

#endif
