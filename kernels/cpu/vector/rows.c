/* Vectorised, threaded operations on rows. No sum's order depends on the number of threads. */
#include "fixed.h"

#define THREAD_ELEMENTS                                                                            \
    UINT64_C(8192)               /* elements of a long row that one thread takes at a time         \
                                  */
#define COLUMN_BAND UINT64_C(96) /* columns that one thread takes, where rows meet in a sum */

static bool is_worth_threads(rs_matrix m) {
    return m.rows * m.cols >= 4 * THREAD_ELEMENTS;
}

static void add_fixed(rs_matrix dst, rs_matrix base, rs_matrix src) {
    for (uint64_t row = 0; row < dst.rows; row++) {
        uint64_t *to = fixed_row(dst, row);
        const uint64_t *onto = base.data ? fixed_row(base, row) : NULL;
        const uint64_t *from = fixed_row(src, row);
#pragma omp parallel for simd if (parallel : dst.cols >= 4 * THREAD_ELEMENTS)
        for (uint64_t i = 0; i < dst.cols; i++)
            to[i] = from[i] + (onto ? onto[i] : 0);
    }
}

static void add(rs_device *device, rs_matrix dst, rs_matrix base, rs_matrix src,
                rs_dropout dropout) {
    (void)device;
    if (dst.dtype == RS_FIXED) {
        add_fixed(dst, base, src);
        return;
    }
    uint64_t stretches = rs_divide_up(dst.cols, THREAD_ELEMENTS);
#pragma omp parallel for if (is_worth_threads(dst))
    for (uint64_t task = 0; task < dst.rows * stretches; task++) {
        uint64_t row = task / stretches;
        uint64_t first = task % stretches * THREAD_ELEMENTS;
        rs_mask mask = rs_dropout_mask(dropout, row, 0);
        span to = row_of(dst, row);
        span from = row_of(src, row);
        span onto = base.data ? row_of(base, row) : (span){0};
        for (uint64_t i = first; i < rs_min(first + THREAD_ELEMENTS, to.count); i += LANES) {
            floats values = load(from, i);
            if (mask.threshold > 0)
                values *= mask_factors(mask, i);
            store(to, i, onto.data ? load(onto, i) + values : values);
        }
    }
}

static void add_terms(rs_device *device, rs_matrix sums, rs_matrix terms, uint64_t tokens) {
    for (uint64_t row = 0; row < terms.rows; row++)
        add_fixed_terms(device, fixed_row(sums, row), 2 * sums.row_stride, row_of(terms, row),
                        tokens);
}

static void sum_rows_fixed(rs_device *device, rs_matrix dst, rs_matrix src) {
    dst.row_stride = 0;
#pragma omp parallel for if (is_worth_threads(src))
    for (uint64_t first = 0; first < src.cols; first += COLUMN_BAND) {
        uint64_t count = rs_min(COLUMN_BAND, src.cols - first);
        add_terms(device, rs_matrix_cols(dst, first, count), rs_matrix_cols(src, first, count), 1);
    }
}

static void sum_rows(rs_device *device, rs_matrix dst, rs_matrix src) {
    if (dst.dtype == RS_FIXED) {
        sum_rows_fixed(device, dst, src);
        return;
    }
#pragma omp parallel for if (is_worth_threads(src))
    for (uint64_t i = 0; i < src.cols; i += LANES) {
        floats sum = {0};
        for (uint64_t row = 0; row < src.rows; row++)
            sum += load(row_of(src, row), i);
        store(row_of(dst, 0), i, load(row_of(dst, 0), i) + sum);
    }
}

/* Only short sums are made in fp32. */
static void sum_squares(rs_device *device, double *total, rs_matrix src) {
    (void)device;
    enum {
        PARTS = 64,
        SHORT = 1024
    };
    double parts[PARTS] = {0};
    uint64_t part_size = rs_round_up(rs_divide_up(src.cols, PARTS), SHORT);
#pragma omp parallel for if (is_worth_threads(src))
    for (uint64_t part = 0; part < PARTS; part++) {
        double sum = 0;
        for (uint64_t i = part * part_size; i < rs_min((part + 1) * part_size, src.cols);
             i += SHORT) {
            span values = span_of(src, 0, i, rs_min(SHORT, src.cols - i));
            sum += dot(values, values);
        }
        parts[part] = sum;
    }
    for (int part = 0; part < PARTS; part++)
        *total += parts[part];
}

static void sum_fixed_squares(rs_device *device, uint64_t *digits, rs_matrix src) {
    (void)device;
    const int64_t *values = (const int64_t *)src.data;
#pragma omp parallel for reduction(+ : digits[:RS_SQUARE_DIGITS]) if (is_worth_threads(src))
    for (uint64_t first = 0; first < src.cols; first += THREAD_ELEMENTS) {
        unsigned __int128 sum = 0;
        uint64_t carries = 0;
        for (uint64_t i = first; i < rs_min(first + THREAD_ELEMENTS, src.cols); i++) {
            prefetch_sum((const uint64_t *)values + i, 512);
            unsigned __int128 square = (__int128)values[i] * values[i];
            sum += square;
            carries += sum < square;
        }
        for (int i = 0; i < RS_SQUARE_DIGITS; i++)
            digits[i] += (uint32_t)(sum >> 32 * i);
        digits[RS_SQUARE_DIGITS - 1] += carries << 32;
    }
}

static void scale_rows(rs_device *device, rs_matrix dst, rs_matrix src, const float *scales) {
    (void)device;
#pragma omp parallel for if (is_worth_threads(dst))
    for (uint64_t row = 0; row < dst.rows; row++)
        copy_scaled(row_of(dst, row), row_of(src, row), scales[row]);
}

static void dot_rows(rs_device *device, float *dots, rs_matrix a, rs_matrix b) {
    (void)device;
#pragma omp parallel for if (is_worth_threads(a))
    for (uint64_t row = 0; row < a.rows; row++)
        dots[row] = dot(row_of(a, row), row_of(b, row));
}

static void embed(rs_device *device, rs_matrix out, rs_matrix table, rs_tokens tokens) {
    (void)device;
#pragma omp parallel for if (is_worth_threads(out))
    for (uint64_t row = 0; row < out.rows; row++) {
        uint64_t entry = rs_token_index(tokens, row);
        for (uint64_t i = 0; i < out.cols; i += LANES)
            store(row_of(out, row), i,
                  entry < table.rows ? load(row_of(table, entry), i) : splat(0));
    }
}

/* Threads divide the columns, since tokens repeat. */
static void embed_backward(rs_device *device, rs_matrix d_table, rs_matrix d_out, rs_tokens tokens,
                           uint64_t padding) {
#pragma omp parallel for if (is_worth_threads(d_out))
    for (uint64_t first = 0; first < d_out.cols; first += COLUMN_BAND) {
        uint64_t count = rs_min(COLUMN_BAND, d_out.cols - first);
        for (uint64_t row = 0; row < d_out.rows; row++) {
            uint64_t entry = rs_token_index(tokens, row);
            if (entry >= d_table.rows || tokens.ids[row] == padding)
                continue;
            span terms = span_of(d_out, row, first, count);
            if (d_table.dtype == RS_FIXED) {
                add_fixed_terms(device, fixed_row(d_table, entry) + first, 0, terms, 1);
                continue;
            }
            span sums = span_of(d_table, entry, first, count);
            for (uint64_t i = 0; i < count; i += LANES)
                store(sums, i, load(sums, i) + load(terms, i));
        }
    }
}

static void norm(rs_device *device, rs_matrix y, const rs_norm *op) {
    (void)device;
#pragma omp parallel for if (is_worth_threads(y))
    for (uint64_t row = 0; row < y.rows; row++) {
        span x = row_of(op->x, row);
        span weight = row_of(op->weight, 0);
        float scale = 1 / sqrtf(dot(x, x) / (float)y.cols + op->epsilon);
        op->scales[row] = scale;
        for (uint64_t i = 0; i < y.cols; i += LANES)
            store(row_of(y, row), i, load(x, i) * scale * load(weight, i));
    }
}

/* Also adds the row's term of the weight's gradient to `sums`. */
static void norm_row_backward(span d_x, span sums, span d_y, const rs_norm *op, uint64_t row) {
    span x = row_of(op->x, row);
    span weight = row_of(op->weight, 0);
    float scale = op->scales[row];
    floats products = {0};
    for (uint64_t i = 0; i < x.count; i += LANES) {
        floats product = load(d_y, i) * load(x, i);
        products = multiply_add(product, load(weight, i), products);
        store(sums, i, multiply_add(product, splat(scale), load(sums, i)));
    }
    float along_x = sum_of_lanes(products) * scale * scale / (float)x.count;
    for (uint64_t i = 0; i < x.count; i += LANES) {
        floats change = load(d_y, i) * load(weight, i) - along_x * load(x, i);
        store(d_x, i, multiply_add(change, splat(scale), load(d_x, i)));
    }
}

static void norm_backward(rs_device *device, rs_matrix d_x, rs_matrix d_weight, rs_matrix d_y,
                          const rs_norm *op) {
    /* Each band of rows has its own sums for the weight. */
    uint64_t band_rows = d_weight.dtype == RS_FIXED ? 1 : 32;
    uint64_t bands = rs_divide_up(d_y.rows, band_rows);
    rs_matrix sums = rs_dense(rs_cpu_workspace(device, bands * d_y.cols), RS_F32, bands, d_y.cols);
    if (!sums.data)
        return;
#pragma omp parallel for if (is_worth_threads(d_y))
    for (uint64_t band = 0; band < bands; band++) {
        memset(row_of(sums, band).data, 0, sums.cols * sizeof(float));
        for (uint64_t row = band * band_rows; row < rs_min((band + 1) * band_rows, d_y.rows); row++)
            norm_row_backward(row_of(d_x, row), row_of(sums, band), row_of(d_y, row), op, row);
    }
    sum_rows(device, d_weight, sums);
}

static void rope(rs_device *device, rs_matrix x, rs_matrix angles, bool inverse) {
    (void)device;
    uint64_t half = angles.cols / 2;
#pragma omp parallel for if (is_worth_threads(x))
    for (uint64_t row = 0; row < x.rows; row++) {
        for (uint64_t i = 0; i < half; i += LANES) {
            floats cosine = load(span_of(angles, row % angles.rows, 0, half), i);
            floats sine = load(span_of(angles, row % angles.rows, half, half), i);
            sine = inverse ? -sine : sine;
            for (uint64_t head = 0; head < x.cols; head += angles.cols) {
                span lows = span_of(x, row, head, half);
                span highs = span_of(x, row, head + half, half);
                floats low = load(lows, i);
                floats high = load(highs, i);
                store(lows, i, low * cosine - high * sine);
                store(highs, i, high * cosine + low * sine);
            }
        }
    }
}

/* A pair of neighbours is one 64-bit lane, with the even one in its low half. */
static void rope_interleaved(rs_device *device, rs_matrix x, rs_matrix angles, bool inverse) {
    (void)device;
    uint64_t sign = UINT64_C(1) << (inverse ? 63 : 31);
#pragma omp parallel for if (is_worth_threads(x))
    for (uint64_t row = 0; row < x.rows; row++) {
        for (uint64_t i = 0; i < angles.cols; i += LANES) {
            longs both = (longs)load(row_of(angles, row % angles.rows), i);
            floats cosines = (floats)(both << 32 | both << 32 >> 32);
            floats sines = (floats)((both >> 32 | both >> 32 << 32) ^ sign);
            for (uint64_t head = 0; head < x.cols; head += angles.cols) {
                span values = span_of(x, row, head, angles.cols);
                longs pairs = (longs)load(values, i);
                floats swapped = (floats)(pairs << 32 | pairs >> 32);
                store(values, i, multiply_add((floats)pairs, cosines, swapped * sines));
            }
        }
    }
}

INLINE floats sigmoid(floats x) {
    return 1 / (1 + exponential(-x));
}

static void swiglu(rs_device *device, rs_matrix out, rs_matrix gate, rs_matrix up) {
    (void)device;
#pragma omp parallel for if (is_worth_threads(out))
    for (uint64_t row = 0; row < out.rows; row++) {
        span gates = row_of(gate, row);
        span ups = row_of(up, row);
        span outs = row_of(out, row);
        for (uint64_t i = 0; i < outs.count; i += LANES) {
            floats g = load(gates, i);
            store(outs, i, g * sigmoid(g) * load(ups, i));
        }
    }
}

static void swiglu_backward(rs_device *device, rs_matrix gate, rs_matrix up, rs_matrix d_out) {
    (void)device;
#pragma omp parallel for if (is_worth_threads(gate))
    for (uint64_t row = 0; row < gate.rows; row++) {
        span gates = row_of(gate, row);
        span ups = row_of(up, row);
        span d_outs = row_of(d_out, row);
        for (uint64_t i = 0; i < gates.count; i += LANES) {
            floats g = load(gates, i);
            floats s = sigmoid(g);
            floats d = load(d_outs, i) * s;
            store(gates, i, d * load(ups, i) * (1 + g * (1 - s)));
            store(ups, i, d * g);
        }
    }
}

static void softmax_parts(rs_device *device, rs_softmax_part *parts, rs_matrix logits,
                          rs_tokens targets) {
    (void)device;
#pragma omp parallel for if (is_worth_threads(logits))
    for (uint64_t row = 0; row < logits.rows; row++) {
        span values = row_of(logits, row);
        float largest = largest_of(values);
        double sum = 0; /* in fp32, a long tail of small terms would be lost */
        for (uint64_t first = 0; first < values.count; first += 32 * LANES) {
            floats sums = {0};
            for (uint64_t i = first; i < rs_min(first + 32 * LANES, values.count); i += LANES)
                sums += first_lanes(exponential(load(values, i) - largest), values.count - i, 0);
            sum += sum_of_lanes(sums);
        }
        uint64_t target = rs_token_index(targets, row);
        parts[row] = (rs_softmax_part){.largest = largest, .sum = (float)sum, .target = 0};
        if (target < logits.cols)
            parts[row].target = (float)rs_cpu_get(logits, row, target);
    }
}

static void cross_entropy(rs_device *device, double *loss, rs_matrix d_logits,
                          const rs_cross_entropy *op) {
    (void)device;
    *loss += rs_summed_loss(op);
#pragma omp parallel for if (is_worth_threads(d_logits))
    for (uint64_t row = 0; row < d_logits.rows; row++) {
        span logits = row_of(op->logits, row);
        span gradients = row_of(d_logits, row);
        double log_sum = rs_log_sum(op, row);
        float rounded = (float)log_sum;
        float scale = (float)(op->gradient_scale * exp(rounded - log_sum));
        for (uint64_t i = 0; i < logits.count; i += LANES)
            store(gradients, i, exponential(load(logits, i) - rounded) * scale);
        uint64_t target = rs_token_index(op->targets, row);
        if (target < logits.count)
            rs_cpu_set(d_logits, row, target,
                       expm1(rs_cpu_get(op->logits, row, target) - log_sum) * op->gradient_scale);
    }
}

static void adamw_range(rs_adamw op, uint64_t first, uint64_t count) {
    float rounded[THREAD_ELEMENTS];
    span gradients = op.gradient.dtype == RS_FIXED
                         ? round_fixed(rounded, fixed_row(op.gradient, 0) + first, count)
                         : span_of(op.gradient, 0, first, count);
    span weights = span_of(op.weight, 0, first, count);
    span masters = span_of_floats(op.master + first, count);
    span moments1 = span_of_floats(op.moment1 + first, count);
    span moments2 = span_of_floats(op.moment2 + first, count);
    for (uint64_t i = 0; i < count; i += LANES) {
        floats gradient = load(gradients, i) * op.gradient_scale;
        floats moment1 = load(moments1, i);
        floats moment2 = load(moments2, i);
        moment1 += op.rate1 * (gradient - moment1);
        moment2 += op.rate2 * (gradient * gradient - moment2);
        floats change = moment1 / (square_root(moment2) * op.root_correction + op.epsilon);
        floats master = load(masters, i) * op.decay - op.step_size * change;
        store(moments1, i, moment1);
        store(moments2, i, moment2);
        store(masters, i, master);
        store(weights, i, master);
    }
}

static void adamw(rs_device *device, const rs_adamw *op) {
    (void)device;
#pragma omp parallel for if (is_worth_threads(op->gradient))
    for (uint64_t first = 0; first < op->gradient.cols; first += THREAD_ELEMENTS)
        adamw_range(*op, first, rs_min(THREAD_ELEMENTS, op->gradient.cols - first));
}

void IN_THIS_SET(rs_cpu_use)(rs_device *device) {
#ifdef __AVX2__
    rs_cpu_of(device)->multiply = IN_THIS_SET(rs_cpu_multiply);
#endif
    rs_cpu_of(device)->add_terms = add_terms;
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
    IN_THIS_SET(rs_cpu_use_attention)(device);
}
