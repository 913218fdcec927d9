/* Derived tensors between floats and scaled codes. A stack of matrices is seen here as one matrix
 * with the rows of all, in the result and in every input. */
#ifndef RS_TENSOR_QUANTISE_H
#define RS_TENSOR_QUANTISE_H

#include "tensor/derived.h"

/* The inputs are codes and their scales. The codes are fp8, or else bytes with two fp4 each. Groups
 * start again with each matrix, whose rows the derivation's constant counts, so the last group of a
 * matrix may be partial. The scales are reread, and so are packed codes. */
extern const rs_operation rs_dequantise_operation;
/* The same with packed codes and groups of one row, but each matrix is transposed afterwards. */
extern const rs_operation rs_dequantise_mxfp4_operation;
/* A parameter that is one transposed box of that result. It lies as its codes do, so nothing is
 * transposed, and the rows in its gaps are not decoded. */
extern const rs_operation rs_dequantise_mxfp4_box_operation;

/* fp8 codes of the one input, which is a whole number of groups. The scales are its by-product. */
extern const rs_operation rs_quantise_operation;
/* Those scales alone, in fp32. */
extern const rs_operation rs_scales_operation;

#endif
