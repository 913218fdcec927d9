/* The arithmetic of averages and merged adapters. Results have the same bits on every CPU. */
#ifndef RS_COPY_SUMS_H
#define RS_COPY_SUMS_H

#include "copy/matrix.h"

/* sums (rows * cols) += factor * values (rows, cols), which are castable or fp64, and contiguous.
 */
void rs_sums_add(double *sums, const rs_matrix *values, double factor);
/* means (rows, cols) = sums (rows * cols) / total. The means are fp32 or fp64, with col_stride 1.
 */
void rs_sums_divide(const rs_matrix *means, const double *sums, double total);

/* out (rows, cols) = base + scale * (left (rows, rank) @ right (rank, cols)), in fp32, and then
 * cast. Each product is a chain of fused multiply-adds in the order of the rank, as BLAS makes it.
 * All have col_stride 1; `left` and `right` are aligned fp32, and `out` may be `base`. */
void rs_add_product(const rs_matrix *out, const rs_matrix *base, const rs_matrix *left,
                    const rs_matrix *right, float scale);

#endif
