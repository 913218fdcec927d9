/* The plain definition of each operation: one element at a time, in double precision. */
#include "internal.h"

#include <string.h>

double rs_cpu_get(rs_matrix m, uint64_t row, uint64_t col) {
    const char *element = rs_matrix_at(&m, row, col);
    if (m.dtype == RS_FIXED)
        return (float)*(const int64_t *)element / RS_FIXED_ONE;
    uint32_t bits = m.dtype == RS_F32 ? *(const uint32_t *)element
                                      : (uint32_t)(*(const uint16_t *)element) << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

void rs_cpu_set(rs_matrix m, uint64_t row, uint64_t col, double value) {
    char *element = rs_matrix_at(&m, row, col);
    float single = (float)value;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    if (m.dtype == RS_F32)
        *(float *)element = single;
    else if (isnan(single))
        *(uint16_t *)element = 0x7FC0;
    else
        *(uint16_t *)element = (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

#define get rs_cpu_get
#define set rs_cpu_set

static void increase(rs_matrix m, uint64_t row, uint64_t col, double amount) {
    set(m, row, col, get(m, row, col) + amount);
}

static void matmul(rs_device *device, rs_matrix c, rs_matrix a, rs_matrix b, bool accumulate) {
    (void)device;
    for (uint64_t row = 0; row < c.rows; row++) {
        for (uint64_t col = 0; col < c.cols; col++) {
            double sum = accumulate ? get(c, row, col) : 0;
            for (uint64_t k = 0; k < a.cols; k++)
                sum += get(a, row, k) * get(b, k, col);
            set(c, row, col, sum);
        }
    }
}

static void add_term(rs_device *device, rs_matrix sums, uint64_t row, uint64_t col, double term,
                     uint64_t tokens) {
    if (sums.dtype == RS_FIXED)
        rs_cpu_add_term(device, rs_matrix_at(&sums, row, col), (float)term, tokens);
    else
        increase(sums, row, col, term);
}

static void products(rs_device *device, const rs_products *op) {
    for (uint64_t i = 0; i < op->sequences * op->partitions; i++) {
        rs_products one = rs_product_at(op, i / op->partitions, i % op->partitions);
        if (one.c.dtype != RS_FIXED) {
            matmul(device, one.c, one.a, one.b, op->accumulate);
            continue;
        }
        for (uint64_t at = 0; at < one.c.rows * one.c.cols; at++) {
            uint64_t row = at / one.c.cols;
            uint64_t col = at % one.c.cols;
            float term;
            matmul(device, rs_dense(&term, RS_F32, 1, 1), rs_matrix_rows(one.a, row, 1),
                   rs_matrix_cols(one.b, col, 1), false);
            add_term(device, one.c, row, col, term, one.a.cols);
        }
    }
}

static uint64_t *fixed_at(rs_matrix m, uint64_t row, uint64_t col) {
    return (uint64_t *)rs_matrix_at(&m, row, col);
}

static void add_fixed(rs_matrix dst, rs_matrix base, rs_matrix src) {
    for (uint64_t row = 0; row < dst.rows; row++)
        for (uint64_t col = 0; col < dst.cols; col++)
            *fixed_at(dst, row, col) =
                *fixed_at(src, row, col) + (base.data ? *fixed_at(base, row, col) : 0);
}

static void add(rs_device *device, rs_matrix dst, rs_matrix base, rs_matrix src,
                rs_dropout dropout) {
    (void)device;
    if (dst.dtype == RS_FIXED) {
        add_fixed(dst, base, src);
        return;
    }
    for (uint64_t row = 0; row < dst.rows; row++) {
        rs_mask mask = rs_dropout_mask(dropout, row, 0);
        for (uint64_t col = 0; col < dst.cols; col++) {
            double value = get(src, row, col) * rs_mask_factor(mask, (uint32_t)col);
            set(dst, row, col, base.data ? get(base, row, col) + value : value);
        }
    }
}

/* One column of a sum over rows. In floating point it is rounded only once, after the last row. */
static void add_to_column(rs_device *device, rs_matrix dst, uint64_t col, double *sum, double term,
                          bool is_last) {
    *sum = dst.dtype == RS_FIXED ? term : *sum + term;
    if (dst.dtype == RS_FIXED || is_last)
        add_term(device, dst, 0, col, *sum, 1);
}

static void sum_rows(rs_device *device, rs_matrix dst, rs_matrix src) {
    for (uint64_t col = 0; col < src.cols; col++) {
        double sum = 0;
        for (uint64_t row = 0; row < src.rows; row++)
            add_to_column(device, dst, col, &sum, get(src, row, col), row + 1 == src.rows);
    }
}

static void sum_squares(rs_device *device, double *total, rs_matrix src) {
    (void)device;
    for (uint64_t col = 0; col < src.cols; col++)
        *total += get(src, 0, col) * get(src, 0, col);
}

static void sum_fixed_squares(rs_device *device, uint64_t *digits, rs_matrix src) {
    (void)device;
    for (uint64_t col = 0; col < src.cols; col++) {
        __int128 value = (int64_t)*fixed_at(src, 0, col);
        for (int i = 0; i < RS_SQUARE_DIGITS; i++)
            digits[i] += (uint32_t)(value * value >> 32 * i);
    }
}

static void scale_rows(rs_device *device, rs_matrix dst, rs_matrix src, const float *scales) {
    (void)device;
    for (uint64_t row = 0; row < dst.rows; row++)
        for (uint64_t col = 0; col < dst.cols; col++)
            set(dst, row, col, get(src, row, col) * scales[row]);
}

static void dot_rows(rs_device *device, float *dots, rs_matrix a, rs_matrix b) {
    (void)device;
    for (uint64_t row = 0; row < a.rows; row++) {
        double sum = 0;
        for (uint64_t col = 0; col < a.cols; col++)
            sum += get(a, row, col) * get(b, row, col);
        dots[row] = (float)sum;
    }
}

static void embed(rs_device *device, rs_matrix out, rs_matrix table, rs_tokens tokens) {
    (void)device;
    for (uint64_t row = 0; row < out.rows; row++) {
        uint64_t entry = rs_token_index(tokens, row);
        for (uint64_t col = 0; col < out.cols; col++)
            set(out, row, col, entry < table.rows ? get(table, entry, col) : 0);
    }
}

static void embed_backward(rs_device *device, rs_matrix d_table, rs_matrix d_out, rs_tokens tokens,
                           uint64_t padding) {
    for (uint64_t row = 0; row < d_out.rows; row++) {
        uint64_t entry = rs_token_index(tokens, row);
        if (entry >= d_table.rows || tokens.ids[row] == padding)
            continue;
        for (uint64_t col = 0; col < d_out.cols; col++)
            add_term(device, d_table, entry, col, get(d_out, row, col), 1);
    }
}

static void norm(rs_device *device, rs_matrix y, const rs_norm *op) {
    (void)device;
    for (uint64_t row = 0; row < y.rows; row++) {
        double squares = 0;
        for (uint64_t col = 0; col < y.cols; col++)
            squares += get(op->x, row, col) * get(op->x, row, col);
        double scale = 1 / sqrt(squares / (double)y.cols + op->epsilon);
        op->scales[row] = (float)scale;
        for (uint64_t col = 0; col < y.cols; col++)
            set(y, row, col, get(op->x, row, col) * scale * get(op->weight, 0, col));
    }
}

static void norm_backward(rs_device *device, rs_matrix d_x, rs_matrix d_weight, rs_matrix d_y,
                          const rs_norm *op) {
    for (uint64_t row = 0; row < d_y.rows; row++) {
        double scale = op->scales[row];
        double along_x = 0;
        for (uint64_t col = 0; col < d_y.cols; col++)
            along_x += get(d_y, row, col) * get(op->weight, 0, col) * get(op->x, row, col);
        along_x *= scale * scale / (double)d_y.cols;
        for (uint64_t col = 0; col < d_y.cols; col++) {
            double weighted = get(d_y, row, col) * get(op->weight, 0, col);
            increase(d_x, row, col, scale * (weighted - along_x * get(op->x, row, col)));
        }
    }
    for (uint64_t col = 0; col < d_y.cols; col++) {
        double sum = 0;
        for (uint64_t row = 0; row < d_y.rows; row++) {
            double term = get(d_y, row, col) * get(op->x, row, col) * op->scales[row];
            add_to_column(device, d_weight, col, &sum, term, row + 1 == d_y.rows);
        }
    }
}

static void rope(rs_device *device, rs_matrix x, rs_matrix angles, bool inverse) {
    (void)device;
    uint64_t half = angles.cols / 2;
    for (uint64_t row = 0; row < x.rows; row++) {
        for (uint64_t head = 0; head < x.cols; head += angles.cols) {
            for (uint64_t i = 0; i < half; i++) {
                double cosine = get(angles, row % angles.rows, i);
                double sine = get(angles, row % angles.rows, half + i) * (inverse ? -1 : 1);
                double low = get(x, row, head + i);
                double high = get(x, row, head + half + i);
                set(x, row, head + i, low * cosine - high * sine);
                set(x, row, head + half + i, high * cosine + low * sine);
            }
        }
    }
}

static void rope_interleaved(rs_device *device, rs_matrix x, rs_matrix angles, bool inverse) {
    (void)device;
    for (uint64_t row = 0; row < x.rows; row++) {
        for (uint64_t col = 0; col < x.cols; col += 2) {
            double cosine = get(angles, row % angles.rows, col % angles.cols);
            double sine =
                get(angles, row % angles.rows, col % angles.cols + 1) * (inverse ? -1 : 1);
            double even = get(x, row, col);
            double odd = get(x, row, col + 1);
            set(x, row, col, even * cosine - odd * sine);
            set(x, row, col + 1, odd * cosine + even * sine);
        }
    }
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static void swiglu(rs_device *device, rs_matrix out, rs_matrix gate, rs_matrix up) {
    (void)device;
    for (uint64_t row = 0; row < out.rows; row++) {
        for (uint64_t col = 0; col < out.cols; col++) {
            double g = get(gate, row, col);
            set(out, row, col, g * sigmoid(g) * get(up, row, col));
        }
    }
}

static void swiglu_backward(rs_device *device, rs_matrix gate, rs_matrix up, rs_matrix d_out) {
    (void)device;
    for (uint64_t row = 0; row < gate.rows; row++) {
        for (uint64_t col = 0; col < gate.cols; col++) {
            double g = get(gate, row, col);
            double s = sigmoid(g);
            double d = get(d_out, row, col);
            set(gate, row, col, d * get(up, row, col) * s * (1 + g * (1 - s)));
            set(up, row, col, d * g * s);
        }
    }
}

static void softmax_parts(rs_device *device, rs_softmax_part *parts, rs_matrix logits,
                          rs_tokens targets) {
    (void)device;
    for (uint64_t row = 0; row < logits.rows; row++) {
        double largest = -INFINITY;
        double sum = 0;
        for (uint64_t col = 0; col < logits.cols; col++)
            largest = fmax(largest, get(logits, row, col));
        for (uint64_t col = 0; col < logits.cols; col++)
            sum += exp(get(logits, row, col) - largest);
        uint64_t target = rs_token_index(targets, row);
        parts[row] =
            (rs_softmax_part){.largest = (float)largest,
                              .sum = (float)sum,
                              .target = target < logits.cols ? (float)get(logits, row, target) : 0};
    }
}

static void cross_entropy(rs_device *device, double *loss, rs_matrix d_logits,
                          const rs_cross_entropy *op) {
    (void)device;
    *loss += rs_summed_loss(op);
    for (uint64_t row = 0; row < d_logits.rows; row++) {
        double log_sum = rs_log_sum(op, row);
        for (uint64_t col = 0; col < d_logits.cols; col++) {
            double probability = exp(get(op->logits, row, col) - log_sum);
            bool is_target = col == rs_token_index(op->targets, row);
            set(d_logits, row, col, (probability - is_target) * op->gradient_scale);
        }
    }
}

static void adamw(rs_device *device, const rs_adamw *op) {
    (void)device;
    for (uint64_t i = 0; i < op->gradient.cols; i++) {
        double gradient = get(op->gradient, 0, i) * op->gradient_scale;
        double moment1 = op->moment1[i] + op->rate1 * (gradient - op->moment1[i]);
        double moment2 = op->moment2[i] + op->rate2 * (gradient * gradient - op->moment2[i]);
        double change = moment1 / (sqrt(moment2) * op->root_correction + op->epsilon);
        op->moment1[i] = (float)moment1;
        op->moment2[i] = (float)moment2;
        op->master[i] = (float)((double)op->master[i] * op->decay - op->step_size * change);
        set(op->weight, 0, i, op->master[i]);
    }
}

void rs_cpu_use_reference(rs_device *device) {
    device->matmul = matmul;
    device->products = products;
    device->add = add;
    device->sum_rows = sum_rows;
    device->sum_squares = sum_squares;
    device->sum_fixed_squares = sum_fixed_squares;
    device->scale_rows = scale_rows;
    device->dot_rows = dot_rows;
    device->embed = embed;
    device->embed_backward = embed_backward;
    device->norm = norm;
    device->norm_backward = norm_backward;
    device->rope = rope;
    device->rope_interleaved = rope_interleaved;
    device->swiglu = swiglu;
    device->swiglu_backward = swiglu_backward;
    device->softmax_parts = softmax_parts;
    device->cross_entropy = cross_entropy;
    device->adamw = adamw;
}
