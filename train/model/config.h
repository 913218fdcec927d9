/* What the trainer takes from a Hugging Face config.json. */
#ifndef RS_TRAIN_MODEL_CONFIG_H
#define RS_TRAIN_MODEL_CONFIG_H

#include "tensor/model.h"

typedef enum rs_rope_scaling {
    RS_ROPE_DEFAULT,
    RS_ROPE_LINEAR,
    RS_ROPE_DYNAMIC, /* theta grows with a sequence that is longer than the original context */
    RS_ROPE_LLAMA3,
    RS_ROPE_YARN,
} rs_rope_scaling;

typedef struct rs_rope {
    rs_rope_scaling scaling;
    double theta;
    double factor;           /* positions are divided by it; 1 without scaling */
    double attention_factor; /* of the cosines and sines */
    /* Llama 3 and YaRN scale only the frequencies that turn fewer than `high_turns` times in the
     * original context, and those below `low_turns` fully. */
    double original_context;
    double low_turns;
    double high_turns;
    bool truncates;      /* YaRN widens that range to whole pairs */
    bool is_interleaved; /* a pair is two neighbours, and not one element of each half */
} rs_rope;

/* Within a layer. */
typedef struct rs_expert_names {
    const char *module;         /* has "gate", which is the router, and "experts" */
    const char *projections[3]; /* gate, up and down */
} rs_expert_names;

typedef struct rs_config {
    uint64_t vocabulary;
    uint64_t width;
    uint64_t hidden_units; /* of a dense feed-forward network; 0 if no layer has one */
    uint64_t expert_units; /* of an expert */
    uint64_t layers;
    uint64_t heads;
    uint64_t kv_heads;
    uint64_t head_size;
    uint64_t experts;        /* 0 for a dense model */
    uint64_t chosen_experts; /* by each token */
    uint64_t expert_layers;
    const struct rs_expert_names *expert_names;
    bool keeps_probabilities; /* see rs_routing */
    bool norms_heads;         /* of the queries and keys, before RoPE */
    double balance_weight;
    uint64_t padding_token; /* its embedding gets no gradient; UINT64_MAX for none */
    double norm_epsilon;
    double initial_deviation;
    double attention_dropout;
    double router_jitter; /* not computed, and only training would have it */
    uint64_t window;      /* the longest sequence on which every layer has full attention */
    rs_rope rope;
} rs_config;

/* Refuses a setting that would make transformers compute anything else on such sequences. */
rs_status rs_config_read(rs_config *out, const json_object *json, uint64_t sequence_length,
                         rs_error *err);

/* Gives `model` the config and the parameters that it describes, with no slots. */
rs_status rs_config_describe(rs_model *model, json_object *json, rs_arena *arena, rs_error *err);

/* Fails if two configs whose tensors have the same shapes compute different things. */
rs_status rs_config_check_same(const json_object *a, const json_object *b, rs_error *err);

/* Fills angles (sequence_length, head size) on the host, for the device's RoPE. */
void rs_rope_angles(float *angles, const rs_config *config, uint64_t sequence_length);

#endif
