/* The JSON or YAML arguments of a PaddleNLP or PaddleFormers job, for the converter and for the
 * trainer. */
#ifndef RS_PADDLE_JOB_FILE_H
#define RS_PADDLE_JOB_FILE_H

#include "store/json.h"

/* Each setting's keys in all releases, with spaces between them. "key:word" is a word in a list. */
#define RS_KEYS_TP "tensor_parallel_degree tensor_model_parallel_size tensor_parallel_size"
#define RS_KEYS_PP "pipeline_parallel_degree pipeline_model_parallel_size pipeline_parallel_size"
#define RS_KEYS_VPP "virtual_pp_degree virtual_pipeline_model_parallel_size"
#define RS_KEYS_EP "expert_parallel_degree expert_model_parallel_size expert_parallel_size"
#define RS_KEYS_DP "data_parallel_degree data_parallel_size"
#define RS_KEYS_SHARDING "sharding_parallel_degree sharding_parallel_size sharding_degree"
#define RS_KEYS_SEQUENCE_RANKS "sep_parallel_* context_parallel_*"
#define RS_KEYS_STAGE "sharding"
#define RS_KEYS_SPLIT_PARAM "split_param sharding_parallel_config:split_param"
#define RS_KEYS_BUCKET_MB "sharding_comm_buffer_size_MB"
#define RS_KEYS_EXPERT_PARALLEL "use_expert_parallel use_moe"
#define RS_KEYS_PIPELINE_OVERLAP                                                                   \
    "pipeline_parallel_config:enable_sharding_comm_overlap "                                       \
    "pipeline_parallel_config:enable_dp_comm_overlap pp_sharding_comm_overlap dp_comm_overlap"
#define RS_KEYS_GLOBAL_BATCH "global_batch_size"
#define RS_KEYS_MICRO_BATCH "per_device_train_batch_size batch_size"
#define RS_KEYS_ACCUMULATION "gradient_accumulation_steps"
#define RS_KEYS_LR "learning_rate"
#define RS_KEYS_BETA1 "adam_beta1"
#define RS_KEYS_BETA2 "adam_beta2"
#define RS_KEYS_EPSILON "adam_epsilon"
#define RS_KEYS_WEIGHT_DECAY "weight_decay"

/* A file's arguments as one flat object, in one spelling. The members of ERNIE's sections, such as
 * trainer_args, come to the top. Each word of a *_parallel_config becomes "key:word": 1. "True" and
 * "False" become booleans, and "sharding" holds only a stage, or "" for none. */
rs_status rs_paddle_flatten_job(json_object **out, const json_object *file, rs_arena *arena,
                                rs_error *err);

#endif
