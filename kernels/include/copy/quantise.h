/* Values that are stored as small codes, with one scale for each group of them. */
#ifndef RS_COPY_QUANTISE_H
#define RS_COPY_QUANTISE_H

#include "copy/matrix.h"

/* A row of codes. Element i has the scale scales[(first + i) / group]. */
typedef struct rs_coded_row {
    const uint8_t *codes; /* of element 0; packed ones start with the byte that holds it */
    const float *scales;
    uint64_t first;
    uint64_t group;
    bool is_packed; /* two fp4 (e2m1) in a byte, the low half first; else fp8 (e4m3) */
} rs_coded_row;

/* values (count) = code * scale, in fp32. */
void rs_dequantise_row(float *values, const rs_coded_row *row, uint64_t count);

/* The scale that an element stands for. One of a byte type is 2^(byte - 127). */
float rs_scale_value(const void *element, rs_dtype dtype);

/* Codes one group of fp32 values, whose rows lie without gaps, as transformers does. `codes` is
 * fp8 (e4m3) of the same shape, with col_stride 1, or has no data if only the scale is wanted.
 * Returns false if a value is not finite. */
bool rs_quantise_group(const rs_matrix *codes, float *scale, const rs_matrix *values);

#endif
