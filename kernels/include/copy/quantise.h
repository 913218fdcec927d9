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

#define RS_FP4_IN_WORD 8

/* values (count) = code * scale, for one fp4 of each of `count` 32-bit words, which each have a
 * scale of their own. `place` counts the codes of a word from its low end. */
void rs_dequantise_across(float *values, const char *words, unsigned place, const float *scales,
                          uint64_t count);

/* values (cols) = what `scales` (1, cols) stand for. They are castable, or of a byte type, which
 * means 2^(byte - 127). */
void rs_scale_values(float *values, const rs_matrix *scales);

/* Codes one group of castable values as transformers does. `codes` is fp8 (e4m3) of the same shape,
 * or has no data if only the scale is wanted. Both have col_stride 1, and `group` has room for the
 * values in fp32. Returns false if a value is not finite. */
bool rs_quantise_group(const rs_matrix *codes, float *scale, const rs_matrix *values, float *group);

#endif
