#include "copy/quantise.h"

#include "base/size.h"
#include "portable.h"

#include <math.h>

#define F32_INFINITY UINT32_C(0x7F800000)
#define F32_NAN UINT32_C(0x7FC00000)

void rs_dequantise_row(float *values, const rs_coded_row *row, uint64_t count) {
    const rs_loops *loops = rs_best_loops();
    const float *scale = row->scales + row->first / row->group;
    uint64_t run = row->group - row->first % row->group;
    for (uint64_t done = 0; done < count; done += run, run = row->group, scale++) {
        run = rs_min(run, count - done);
        if (!row->is_packed) {
            loops->decode_e4m3(values + done, row->codes + done, run, *scale);
            continue;
        }
        uint64_t half = row->first % 2 + done;
        bool is_odd = half % 2;
        if (is_odd)
            loops->decode_e2m1(values + done, &(uint8_t){row->codes[half / 2] >> 4}, 1, *scale);
        loops->decode_e2m1(values + done + is_odd, row->codes + (half + 1) / 2, run - is_odd,
                           *scale);
    }
}

void rs_dequantise_across(float *values, const char *words, unsigned place, const float *scales,
                          uint64_t count) {
    rs_best_loops()->decode_e2m1_across(values, words, 4 * place, scales, count);
}

void rs_scale_values(float *values, const rs_matrix *scales) {
    if (rs_dtype_is_castable(scales->dtype)) {
        rs_matrix wide = rs_dense(values, RS_F32, 1, scales->cols);
        rs_matrix_copy(&wide, scales);
        return;
    }
    const uint8_t *restrict bytes = (const uint8_t *)scales->data;
    size_t step = scales->col_stride;
    uint32_t of_last_byte = scales->dtype == RS_U8 ? F32_INFINITY : F32_NAN;
    for (uint64_t i = 0, count = scales->cols; i < count; i++) {
        uint32_t byte = bytes[i * step];
        uint32_t bits = byte == 0 ? UINT32_C(1) << 22 : byte == 0xFF ? of_last_byte : byte << 23;
        memcpy(&values[i], &bits, sizeof bits);
    }
}

/* The hardware does not foresee short runs that lie far apart, so each row asks for the run to its
 * right, which the next group needs. */
static void prefetch_beside(const rs_matrix *m, uint64_t row, size_t size) {
    for (size_t at = 0; at < m->cols * size; at += RS_CACHE_LINE)
        rs_prefetch(m->data, (row * m->row_stride + m->cols) * size + at);
}

/* PyTorch divides a number by a tensor as a reciprocal and a product, which rounds twice. A group
 * too small for a finite factor counts as zeros, where transformers would give NaN. */
bool rs_quantise_group(const rs_matrix *codes, float *scale, const rs_matrix *values,
                       float *group) {
    const rs_loops *loops = rs_best_loops();
    size_t size = rs_dtype_size(values->dtype);
    rs_matrix wide = rs_dense(group, RS_F32, values->rows, values->cols);
    rs_matrix_copy(&wide, values);
    uint32_t bits = loops->largest_magnitude(group, values->rows * values->cols);
    float largest;
    memcpy(&largest, &bits, sizeof largest);
    float factor = largest > 0 ? 1 / largest * RS_E4M3_LARGEST : 1;
    factor = isinf(factor) ? 1 : factor;
    if (!isfinite(largest))
        return false;
    *scale = 1 / factor;
    for (uint64_t row = 0; codes->data && row < values->rows; row++) {
        prefetch_beside(values, row, size);
        prefetch_beside(codes, row, 1);
        loops->encode_e4m3((uint8_t *)codes->data + row * codes->row_stride,
                           group + row * values->cols, values->cols, factor);
    }
    return true;
}
