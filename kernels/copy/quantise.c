#include "copy/quantise.h"

#include "base/size.h"
#include "portable.h"

#include <math.h>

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

float rs_scale_value(const void *element, rs_dtype dtype) {
    uint32_t bits = rs_load_bits(element, rs_dtype_size(dtype));
    if (dtype == RS_U8 || (dtype == RS_F8_E8M0 && bits != 0xFF))
        bits = bits == 0 ? UINT32_C(1) << 22 : bits << 23;
    else if (dtype != RS_F32)
        return (float)rs_element_value(element, dtype);
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    return scale;
}

/* PyTorch divides a number by a tensor as a reciprocal and a product, which rounds twice. A group
 * too small for a finite factor counts as zeros, where transformers would give NaN. */
bool rs_quantise_group(const rs_matrix *codes, float *scale, const rs_matrix *values) {
    const rs_loops *loops = rs_best_loops();
    const float *group = (const float *)values->data;
    uint32_t bits = loops->largest_magnitude(group, values->rows * values->cols);
    float largest;
    memcpy(&largest, &bits, sizeof largest);
    float factor = largest > 0 ? 1 / largest * RS_E4M3_LARGEST : 1;
    factor = isinf(factor) ? 1 : factor;
    if (!isfinite(largest))
        return false;
    *scale = 1 / factor;
    for (uint64_t row = 0; codes->data && row < values->rows; row++)
        loops->encode_e4m3((uint8_t *)codes->data + row * codes->row_stride,
                           group + row * values->cols, values->cols, factor);
    return true;
}
