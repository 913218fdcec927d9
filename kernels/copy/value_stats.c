/* Counting the values that no healthy training state holds. */
#include "copy/matrix.h"

#include <math.h>
#include <string.h>

#define FP16_OVERFLOW 65520.0F /* the least that rounds to infinity */

/* Works on bits, and in loops simple enough for the compiler to vectorise. */
static inline void count_run(rs_value_stats *value_stats, const char *run, uint64_t count,
                             size_t size, uint32_t exponent) {
    uint32_t sign = UINT32_C(1) << (8 * size - 1);
    uint64_t not_finite = 0;
    uint64_t negative = 0;
    for (uint64_t i = 0; i < count; i++) {
        uint32_t bits = 0;
        memcpy(&bits, run + i * size, size);
        not_finite += (bits & exponent) == exponent;
        negative += bits > sign && bits < (sign | exponent);
    }
    value_stats->not_finite += not_finite;
    value_stats->negative += negative;
}

rs_value_stats rs_matrix_value_stats(const rs_matrix *m) {
    rs_value_stats value_stats = {0};
    rs_matrix lines = m->col_stride == 1 ? *m : rs_matrix_transposed(*m);
    for (uint64_t row = 0; row < lines.rows; row++) {
        const char *run = rs_matrix_at(&lines, row, 0);
        if (m->dtype == RS_F32)
            count_run(&value_stats, run, lines.cols, 4, 0x7F800000);
        else if (rs_dtype_is_castable(m->dtype))
            count_run(&value_stats, run, lines.cols, 2, m->dtype == RS_BF16 ? 0x7F80 : 0x7C00);
    }
    return value_stats;
}

/* Whether a magnitude is in [least, infinity), where both are given as bits. */
static inline bool run_reaches(const char *run, uint64_t count, size_t size, uint32_t least,
                               uint32_t infinity) {
    uint32_t magnitude = (UINT32_C(1) << (8 * size - 1)) - 1;
    uint32_t reaches = 0;
    for (uint64_t i = 0; i < count; i++) {
        uint32_t bits = 0;
        memcpy(&bits, run + i * size, size);
        reaches |= (bits & magnitude) - least < infinity - least;
    }
    return reaches;
}

static bool doubles_reach(const char *run, uint64_t count, float least) {
    bool reaches = false;
    for (uint64_t i = 0; i < count; i++) {
        double value;
        memcpy(&value, run + i * sizeof value, sizeof value);
        reaches |= isfinite(value) && fabsf((float)value) >= least;
    }
    return reaches;
}

bool rs_matrix_overflows(const rs_matrix *m, rs_dtype to) {
    bool overflows = false;
    if (m->dtype == to || (to != RS_F16 && m->dtype != RS_F64))
        return false;
    rs_matrix lines = m->col_stride == 1 ? *m : rs_matrix_transposed(*m);
    for (uint64_t row = 0; row < lines.rows && !overflows; row++) {
        const char *run = rs_matrix_at(&lines, row, 0);
        if (m->dtype == RS_F32)
            overflows = run_reaches(run, lines.cols, 4, 0x477FF000, 0x7F800000);
        else if (m->dtype == RS_BF16)
            overflows = run_reaches(run, lines.cols, 2, 0x4780, 0x7F80);
        else if (m->dtype == RS_F64)
            overflows = doubles_reach(run, lines.cols, to == RS_F16 ? FP16_OVERFLOW : INFINITY);
    }
    return overflows;
}
