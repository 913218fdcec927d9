/* The arithmetic of averages and merged adapters. Results have the same bits on every CPU. */
#ifndef RS_COPY_SUMS_H
#define RS_COPY_SUMS_H

#include "copy/matrix.h"

/* out (rows, cols) = the mean of `count` terms (rows, cols), weighted by `factors` and summed in
 * fp64 in their order. All have col_stride 1. Each is fp64 or castable; a castable `out` is cast
 * from fp32. */
void rs_matrix_mean(const rs_matrix *out, const rs_matrix *terms, const double *factors,
                    size_t count);

/* out (rows, cols) = base + scale * (left (rows, rank) @ right (rank, cols)), in fp32, and then
 * cast. Each product is a chain of fused multiply-adds in the order of the rank, as BLAS makes it.
 * All have col_stride 1; `left` and `right` are aligned fp32, and `out` may be `base`. With
 * `rounds_product`, the scaled product is cast to the type of `out` before the sum. */
void rs_add_product(const rs_matrix *out, const rs_matrix *base, const rs_matrix *left,
                    const rs_matrix *right, float scale, bool rounds_product);

#endif
