/* The names that frameworks and their tools use. The build makes each list of data/names.json into
 * one of these arrays, which end with NULL. */
#ifndef RS_FAMILY_KNOWN_NAMES_H
#define RS_FAMILY_KNOWN_NAMES_H

/* Components that torch.compile, activation checkpointing, FSDP and Lightning add at any depth. */
extern const char *const rs_known_runtime_wrappers[];
/* Prefixes, one in each list: DDP's, the usual one of a LightningModule, PEFT's, PEFT's under
 * prompt tuning, and that of the prompt itself. */
extern const char *const rs_known_data_parallel_wrapper[];
extern const char *const rs_known_outer_model[];
extern const char *const rs_known_tuned_model[];
extern const char *const rs_known_prompted_model[];
extern const char *const rs_known_prompt[];
/* Components under which PEFT keeps a layer that it has replaced. */
extern const char *const rs_known_replaced_layers[];
/* How a component starts in the name of an adapter, or of a trained copy of a frozen layer. */
extern const char *const rs_known_tuning[];
/* Prefixes of the heads of transformers' classes. */
extern const char *const rs_known_heads[];
/* Pairs of a model_type and its class for a task, where its other classes' names do not show it. */
extern const char *const rs_known_task_classes[];
/* Pairs of components of a running model, and what transformers renames to them as it loads. */
extern const char *const rs_known_stored_spellings[];
/* The model_types that take pad_token_id as they are built, to count positions from it. */
extern const char *const rs_known_built_on_padding[];
/* Endings of the packed values, scales and offsets of fp8, GPTQ, AWQ, bitsandbytes,
 * compressed-tensors, MXFP4, HQQ, quanto and PaddleNLP. */
extern const char *const rs_known_quantised[];
/* Endings of what stays fp32 in any model: a router's balancing bias, the decays of a state-space
 * layer, rotary frequencies, running statistics, and the scales of a quantised KV cache. */
extern const char *const rs_known_fp32[];
/* Endings of the weights of routers. */
extern const char *const rs_known_routers[];
/* Components that any class's names may have, or had in older files. */
extern const char *const rs_known_components[];
/* The library that loads exported models, for messages. */
extern const char *const rs_known_model_library[];
/* The line that PEFT puts into a model card. */
extern const char *const rs_known_adapter_card_label[];
/* The keys of a config that ask for fused layers, one in each list. */
extern const char *const rs_known_fuse_qkv_key[];
extern const char *const rs_known_fuse_ffn_key[];
/* The fields of a dialect's rules, some of which only one format reads. */
extern const char *const rs_known_dialect_fields[];

#endif
