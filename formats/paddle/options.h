/* The options of Paddle's formats, and the switches of a Paddle job that a variant carries. */
#ifndef RS_PADDLE_OPTIONS_H
#define RS_PADDLE_OPTIONS_H

#include "checkpoint/format.h"

/* Keys of switches in an rs_variant. Descriptions store them, and rules name the first three. */
#define RS_WHOLE_EXPERTS "whole_experts" /* with expert parallelism, tp does not cut an expert */
#define RS_SEQUENCE_PARALLEL "sequence_parallel"
#define RS_PADDLE2 "is_paddle2"        /* Paddle 2.x with PaddleNLP 2.x */
#define RS_CUSTOM_NAMES "custom_names" /* its static names are not those that the rules predict */

/* The subformat of a sharded stage 1 checkpoint without model_meta.json. */
#define RS_PLAIN "plain"

typedef struct rs_paddle_options {
    rs_choice sequence_parallel;
    rs_choice is_paddle2;
    uint64_t shard_bytes; /* of tensors in one file of a unified checkpoint, or 0 */
    bool is_plain;
    bool predicts_names; /* even where the source shows that the prediction does not hold */
    bool trusts_file_names;
} rs_paddle_options;

/* Each fills an rs_paddle_options. */
extern const rs_option rs_hybrid_options[];
extern const rs_option rs_unified_options[];
extern const rs_option rs_flex_options[];
extern const rs_switch_label rs_paddle_switches[];

static inline const rs_paddle_options *rs_paddle_asked(const rs_plan *target) {
    return target->options;
}

static inline bool rs_is_paddle2(const rs_layout *layout) {
    return rs_variant_has(&layout->variant, RS_PADDLE2);
}

static inline bool rs_is_sequence_parallel(const rs_layout *layout) {
    return rs_variant_has(&layout->variant, RS_SEQUENCE_PARALLEL);
}

/* Whether rank files are taken to hold the parts that their names say. */
bool rs_paddle_trusts_file_names(const rs_source *source);
/* rs_plan_topology, then the switches that the options give, then rs_plan_shards. */
rs_status rs_paddle_plan_shards(rs_plan *target, bool has_rank_files, rs_error *err);

#endif
