/* Derived tensors that combine several: means, and weights with their adapters merged in. */
#ifndef RS_TENSOR_COMBINE_H
#define RS_TENSOR_COMBINE_H

#include "tensor/derived.h"

/* The mean of its inputs, weighted by `factors` and summed in fp64. It gives fp32 or fp64. */
extern const rs_operation rs_mean_operation;

enum {
    RS_MERGE_BASE,
    RS_MERGE_A, /* (rank, in) */
    RS_MERGE_B, /* (out, rank) */
    RS_MERGE_INPUTS,
};

/* base + constant * B @ A. The base is (out, in); or with `transposes_product`, (in, out). */
extern const rs_operation rs_merge_operation;

/* What a parameter has of the adapter of a larger tensor. A is then (experts * rank, in) and B is
 * (out, rank * experts). Rows and columns are the parameter's, within its expert's product. */
typedef struct rs_product_part {
    uint64_t experts;
    uint64_t expert;
    uint64_t first_row;
    uint64_t first_col;
    uint64_t row_step;
} rs_product_part;

/* The same with a `product_part`. As in PEFT, that is rounded to the result's type before the sum.
 */
extern const rs_operation rs_merge_parameter_operation;

/* Leaves a parameter only its weight, in the type that it has, and gives that the values of a
 * derivation. Below fp32 they go through a master, so that --dtype can still have all their bits.
 */
rs_status rs_param_derive_weight(rs_param *param, rs_derivation derivation, rs_arena *arena,
                                 rs_error *err);

/* The slot that has the most exact values of a parameter's weight. */
static inline rs_input rs_exact_input(const rs_metadata *metadata, size_t param) {
    bool has_master = rs_param_has(&metadata->model.params.items[param], RS_MASTER);
    return (rs_input){
        .metadata = metadata, .param = param, .slot = has_master ? RS_MASTER : RS_WEIGHT};
}

#endif
