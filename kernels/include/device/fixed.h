/* Sums whose bits do not depend on the order of their terms. */
#ifndef RS_DEVICE_FIXED_H
#define RS_DEVICE_FIXED_H

#include "base/error.h"
#include "copy/matrix.h"

#include <math.h>

/* An element of this type counts units of 1 / RS_FIXED_ONE. An fp32 term is rounded to the nearest
 * unit, ties to even, and then added as an integer. */
#define RS_FIXED RS_I64
#define RS_FIXED_ONE 0x1p44
#define RS_FIXED_RANGE 0x1p19

/* The exact sum of the squares of fixed-point elements is the sum of digits[i] 2^(32 i), in units
 * of 1 / RS_FIXED_ONE^2. A digit may exceed 32 bits, and adding up to RS_MAX_SQUARES squares digit
 * by digit needs no carries. */
#define RS_SQUARE_DIGITS 4
#define RS_MAX_SQUARES (UINT64_C(1) << 32)

/* What `finish` reports after a term beyond the device's `term_limit`, or one that is NaN. */
static inline rs_status rs_fail_overflow(rs_error *err) {
    return rs_fail(err, RS_EUSAGE,
                   "a gradient is not finite, or would overflow the accumulators of --exact, so "
                   "the step was not applied; resume from an earlier checkpoint with a lower --lr, "
                   "or use --no-exact");
}

/* A token's loss is rounded to a multiple of 1 / RS_LOSS_ONE, ties to even. Sums of those in fp64
 * are exact up to RS_LOSS_RANGE. */
#define RS_LOSS_ONE 0x1p22
#define RS_LOSS_RANGE 0x1p31

RS_ANYWHERE static inline double rs_loss_term(double loss) {
    return rint(loss * RS_LOSS_ONE) / RS_LOSS_ONE;
}

#endif
