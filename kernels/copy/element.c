#include "portable.h"

#include <math.h>

/* The formats with one sign bit above the exponent. fp8 e4m3 spends its top exponent on numbers:
 * it has no infinity, and only an all-ones fraction is NaN. */
static double decode_float(uint64_t bits, int exponent_bits, int fraction_bits, bool has_infinity) {
    int top_exponent = (1 << exponent_bits) - 1;
    int top_fraction = (1 << fraction_bits) - 1;
    int exponent = (int)(bits >> fraction_bits & top_exponent);
    int fraction = (int)(bits & top_fraction);
    double sign = bits >> (exponent_bits + fraction_bits) ? -1 : 1;
    if (exponent == top_exponent && (has_infinity || fraction == top_fraction))
        return fraction ? NAN : sign * INFINITY;
    int significand = exponent ? fraction + top_fraction + 1 : fraction;
    return sign * ldexp(significand, (exponent ? exponent : 1) - top_exponent / 2 - fraction_bits);
}

/* AMD's fp8 has a bias that is one larger, no infinity, and its only NaN in place of -0. */
static double decode_fnuz(uint64_t bits, int fraction_bits) {
    int exponent = (int)(bits & 0x7F) >> fraction_bits;
    int significand =
        ((int)bits & ((1 << fraction_bits) - 1)) + (exponent ? 1 << fraction_bits : 0);
    int bias = 1 << (6 - fraction_bits);
    if (bits == 0x80)
        return NAN;
    return ldexp(bits >> 7 ? -significand : significand,
                 (exponent ? exponent : 1) - bias - fraction_bits);
}

double rs_element_value(const void *element, rs_dtype dtype) {
    uint64_t bits = rs_load_bits(element, rs_dtype_size(dtype));
    double wide;
    switch (dtype) {
    case RS_BF16:
        return decode_float(bits, 8, 7, true);
    case RS_F16:
        return decode_float(bits, 5, 10, true);
    case RS_F32:
        return decode_float(bits, 8, 23, true);
    case RS_F64:
        memcpy(&wide, &bits, sizeof wide);
        return wide;
    case RS_F8_E4M3:
        return decode_float(bits, 4, 3, false);
    case RS_F8_E5M2:
        return decode_float(bits, 5, 2, true);
    case RS_F8_E8M0:
        return bits == 0xFF ? NAN : ldexp(1, (int)bits - 127);
    case RS_F8_E4M3_FNUZ:
        return decode_fnuz(bits, 3);
    case RS_F8_E5M2_FNUZ:
        return decode_fnuz(bits, 2);
    case RS_C64: /* its magnitude */
        return hypot(decode_float(bits & UINT32_MAX, 8, 23, true),
                     decode_float(bits >> 32, 8, 23, true));
    case RS_I8:
        return (int8_t)bits;
    case RS_I16:
        return (int16_t)bits;
    case RS_I32:
        return (int32_t)bits;
    case RS_I64:
        return (double)(int64_t)bits;
    default:
        return (double)bits;
    }
}
