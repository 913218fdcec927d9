/* Counting the values that no healthy training state holds. */
#include "copy/matrix.h"

#include <math.h>
#include <string.h>

/* Works on bits, and in loops simple enough for the compiler to vectorise. */
static inline void count_run(rs_census *census, const char *run, uint64_t count, size_t size,
                             uint32_t exponent) {
    uint32_t sign = UINT32_C(1) << (8 * size - 1);
    uint64_t not_finite = 0;
    uint64_t negative = 0;
    for (uint64_t i = 0; i < count; i++) {
        uint32_t bits = 0;
        memcpy(&bits, run + i * size, size);
        not_finite += (bits & exponent) == exponent;
        negative += bits > sign && bits < (sign | exponent);
    }
    census->not_finite += not_finite;
    census->negative += negative;
}

rs_census rs_matrix_census(const rs_matrix *m) {
    rs_census census = {0};
    rs_matrix lines = m->col_stride == 1 ? *m : rs_matrix_transposed(*m);
    for (uint64_t row = 0; row < lines.rows; row++) {
        const char *run = rs_matrix_at(&lines, row, 0);
        if (m->dtype == RS_F32)
            count_run(&census, run, lines.cols, 4, 0x7F800000);
        else if (rs_dtype_is_castable(m->dtype))
            count_run(&census, run, lines.cols, 2, m->dtype == RS_BF16 ? 0x7F80 : 0x7C00);
    }
    return census;
}

uint64_t rs_matrix_overflows(const rs_matrix *dst, const rs_matrix *src) {
    uint64_t count = 0;
    if (rs_matrix_census(dst).not_finite == 0)
        return 0;
    for (uint64_t row = 0; row < dst->rows; row++)
        for (uint64_t col = 0; col < dst->cols; col++)
            count += isinf(rs_element_value(rs_matrix_at(dst, row, col), dst->dtype)) &&
                     isfinite(rs_element_value(rs_matrix_at(src, row, col), src->dtype));
    return count;
}
