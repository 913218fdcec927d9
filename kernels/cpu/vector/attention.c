/* Attention in tiles of a few queries, against the keys that they may see. A thread holds the
 * scores of one query tile, so memory grows with T and not with its square; the backward pass
 * computes them again. The products are too small for oneDNN, whose calls would cost more than they
 * do. */
#include "lanes.h"

#include <omp.h>

#define QUERY_TILE UINT64_C(32)
#define TILE_ROWS (LANES == 16 ? 8 : 4) /* a tile of sums fills half of the registers */
#define TILE_COLS (2 * LANES)

/* fp32 rows in a thread's workspace, padded with zeros to whole tiles. */
typedef struct panel {
    float *data;
    uint64_t row_stride;
    uint64_t col_stride;
} panel;

INLINE panel transposed(panel p) {
    return (panel){.data = p.data, .row_stride = p.col_stride, .col_stride = p.row_stride};
}

INLINE span panel_row(panel p, uint64_t row, uint64_t count) {
    return span_of_floats(p.data + row * p.row_stride, count);
}

INLINE void multiply_tile(panel c, panel a, panel b, uint64_t depth, bool accumulate) {
    floats sums[TILE_ROWS][2];
#pragma GCC unroll 16
    for (uint64_t i = 0; i < TILE_ROWS; i++) {
        sums[i][0] = accumulate ? load_whole(c.data + i * c.row_stride, false) : splat(0);
        sums[i][1] = accumulate ? load_whole(c.data + i * c.row_stride + LANES, false) : splat(0);
    }
    for (uint64_t k = 0; k < depth; k++) {
        floats left = load_whole(b.data + k * b.row_stride, false);
        floats right = load_whole(b.data + k * b.row_stride + LANES, false);
#pragma GCC unroll 16
        for (uint64_t i = 0; i < TILE_ROWS; i++) {
            floats factor = splat(a.data[i * a.row_stride + k * a.col_stride]);
            sums[i][0] = multiply_add(factor, left, sums[i][0]);
            sums[i][1] = multiply_add(factor, right, sums[i][1]);
        }
    }
#pragma GCC unroll 16
    for (uint64_t i = 0; i < TILE_ROWS; i++) {
        store_whole(c.data + i * c.row_stride, false, sums[i][0]);
        store_whole(c.data + i * c.row_stride + LANES, false, sums[i][1]);
    }
}

/* c (rows, cols) = a (rows, depth) b (depth, cols), or +=. Only a may be transposed. */
static void multiply(panel c, panel a, panel b, uint64_t rows, uint64_t cols, uint64_t depth,
                     bool accumulate) {
    for (uint64_t col = 0; col < cols; col += TILE_COLS)
        for (uint64_t row = 0; row < rows; row += TILE_ROWS)
            multiply_tile(
                (panel){.data = c.data + row * c.row_stride + col,
                        .row_stride = c.row_stride,
                        .col_stride = 1},
                (panel){.data = a.data + row * a.row_stride,
                        .row_stride = a.row_stride,
                        .col_stride = a.col_stride},
                (panel){.data = b.data + col, .row_stride = b.row_stride, .col_stride = 1}, depth,
                accumulate);
}

/* One thread's work on one sequence. T and D are the padded sequence length and head size. */
typedef struct workspace {
    const rs_attention *op;
    uint64_t first_row; /* of the sequence */
    uint64_t length;    /* T */
    uint64_t width;     /* D */
    float scale;        /* 1 / sqrt(head size), which the copy of the queries carries */
    panel keys, values, d_keys, d_values; /* (T, D) */
    panel keys_by_col, values_by_col;     /* (D, T) */
    panel scores, d_scores;               /* (QUERY_TILE, T) */
    panel queries, d_out, result;         /* (QUERY_TILE, D) */
} workspace;

static panel alloc_buffers(float *memory, uint64_t *used, uint64_t rows, uint64_t row_stride) {
    panel p = {.data = memory ? memory + *used : NULL, .row_stride = row_stride, .col_stride = 1};
    *used += rows * row_stride;
    return p;
}

/* Returns the number of floats. `memory` may be NULL, to ask for that. */
static uint64_t lay_out(workspace *w, const rs_attention *op, float *memory) {
    uint64_t used = 0;
    *w = (workspace){.op = op,
                     .length = rs_round_up(op->sequence_length, QUERY_TILE),
                     .width = rs_round_up(op->head_size, TILE_COLS),
                     .scale = 1 / sqrtf((float)op->head_size)};
    uint64_t long_stride = w->length + 16; /* a power of two would crowd a few cache sets */
    w->keys = alloc_buffers(memory, &used, w->length, w->width);
    w->values = alloc_buffers(memory, &used, w->length, w->width);
    w->d_keys = alloc_buffers(memory, &used, w->length, w->width);
    w->d_values = alloc_buffers(memory, &used, w->length, w->width);
    w->keys_by_col = alloc_buffers(memory, &used, op->head_size, long_stride);
    w->values_by_col = alloc_buffers(memory, &used, op->head_size, long_stride);
    w->scores = alloc_buffers(memory, &used, QUERY_TILE, long_stride);
    w->d_scores = alloc_buffers(memory, &used, QUERY_TILE, long_stride);
    w->queries = alloc_buffers(memory, &used, QUERY_TILE, w->width);
    w->d_out = alloc_buffers(memory, &used, QUERY_TILE, w->width);
    w->result = alloc_buffers(memory, &used, QUERY_TILE, w->width);
    return used;
}

INLINE span head_at(const workspace *w, rs_matrix m, uint64_t head, uint64_t position) {
    return span_of(m, w->first_row + position, head * w->op->head_size, w->op->head_size);
}

/* Copies `count` positions of one head, from `first` on, into a panel. */
static void pack(const workspace *w, panel to, rs_matrix m, uint64_t head, uint64_t first,
                 uint64_t count, float scale) {
    uint64_t present = rs_min(count, w->op->sequence_length - first);
    if (present < count || w->width > w->op->head_size)
        memset(to.data, 0, count * w->width * sizeof(float));
    for (uint64_t i = 0; i < present; i++)
        copy_scaled(panel_row(to, i, w->op->head_size), head_at(w, m, head, first + i), scale);
}

static void unpack(const workspace *w, rs_matrix m, uint64_t head, uint64_t first, uint64_t count,
                   panel from, float scale) {
    for (uint64_t i = 0; i < rs_min(count, w->op->sequence_length - first); i++)
        copy_scaled(head_at(w, m, head, first + i), panel_row(from, i, w->op->head_size), scale);
}

static void transpose(const workspace *w, panel to, panel from) {
    rs_matrix source = {.data = (char *)from.data,
                        .dtype = RS_F32,
                        .rows = w->op->head_size,
                        .cols = w->length,
                        .row_stride = 1,
                        .col_stride = from.row_stride};
    rs_matrix target = {.data = (char *)to.data,
                        .dtype = RS_F32,
                        .rows = w->op->head_size,
                        .cols = w->length,
                        .row_stride = to.row_stride,
                        .col_stride = 1};
    rs_matrix_copy(&target, &source);
}

static void pack_keys_and_values(const workspace *w, uint64_t kv_head) {
    pack(w, w->keys, w->op->k, kv_head, 0, w->length, 1);
    pack(w, w->values, w->op->v, kv_head, 0, w->length, 1);
    transpose(w, w->keys_by_col, w->keys);
}

/* The scores of the query tile that starts at `first`, against the keys up to its end. */
static void score_query_tile(const workspace *w, uint64_t head, uint64_t first) {
    pack(w, w->queries, w->op->q, head, first, QUERY_TILE, w->scale);
    multiply(w->scores, w->queries, w->keys_by_col, QUERY_TILE, first + QUERY_TILE,
             w->op->head_size, false);
}

INLINE float *log_sum_at(const workspace *w, uint64_t head, uint64_t position) {
    return &w->op->log_sums[(w->first_row + position) * (w->op->q.cols / w->op->head_size) + head];
}

INLINE rs_mask mask_at(const workspace *w, uint64_t head, uint64_t position) {
    return rs_dropout_mask(w->op->dropout, w->first_row + position, w->op->first_head + head);
}

/* exp(score - offset) for the keys from `key` on, and zero for those after the query. */
INLINE floats causal_weights(span scores, uint64_t key, uint64_t position, float offset) {
    if (key > position)
        return splat(0);
    return first_lanes(exponential(load(scores, key) - offset), position + 1 - key, 0);
}

/* Turns a query's scores into weights after dropout, and returns their sum before it. */
static float weigh(const workspace *w, span scores, uint64_t head, uint64_t position) {
    rs_mask mask = mask_at(w, head, position);
    floats peaks = splat(-INFINITY);
    for (uint64_t key = 0; key <= position; key += LANES)
        peaks = larger(peaks, first_lanes(load(scores, key), position + 1 - key, -INFINITY));
    float largest = largest_lane(peaks);
    floats sums = {0};
    for (uint64_t key = 0; key < scores.count; key += LANES) {
        floats weights = causal_weights(scores, key, position, largest);
        sums += weights;
        store(scores, key, mask.threshold > 0 ? weights * mask_factors(mask, key) : weights);
    }
    float sum = sum_of_lanes(sums);
    *log_sum_at(w, head, position) = largest + logf(sum);
    return sum;
}

static void attend_query_tile(const workspace *w, uint64_t head, uint64_t first) {
    uint64_t queries = rs_min(QUERY_TILE, w->op->sequence_length - first);
    uint64_t keys = first + QUERY_TILE;
    float sums[QUERY_TILE];
    score_query_tile(w, head, first);
    for (uint64_t i = 0; i < queries; i++)
        sums[i] = weigh(w, panel_row(w->scores, i, keys), head, first + i);
    multiply(w->result, w->scores, w->values, QUERY_TILE, w->width, keys, false);
    for (uint64_t i = 0; i < queries; i++)
        copy_scaled(head_at(w, w->op->out, head, first + i),
                    panel_row(w->result, i, w->op->head_size), 1 / sums[i]);
}

static void attention(rs_device *device, const rs_attention *op) {
    uint64_t heads = op->q.cols / op->head_size;
    uint64_t each = lay_out(&(workspace){0}, op, NULL);
    int threads = rs_cpu_of(device)->threads;
    float *memory = rs_cpu_workspace(device, each * threads);
    if (!memory)
        return;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (uint64_t task = 0; task < op->q.rows / op->sequence_length * heads; task++) {
        workspace w;
        lay_out(&w, op, memory + each * omp_get_thread_num());
        w.first_row = task / heads * op->sequence_length;
        pack_keys_and_values(&w, rs_kv_head(op, task % heads));
        for (uint64_t first = 0; first < w.length; first += QUERY_TILE)
            attend_query_tile(&w, task % heads, first);
    }
}

/* Turns row i of the scores into probabilities after dropout, and row i of d_scores from their
 * gradient into that of the scores. */
static void weigh_backward(const workspace *w, uint64_t head, uint64_t first, uint64_t i) {
    uint64_t position = first + i;
    span scores = panel_row(w->scores, i, first + QUERY_TILE);
    span d_scores = panel_row(w->d_scores, i, first + QUERY_TILE);
    rs_mask mask = mask_at(w, head, position);
    float log_sum = *log_sum_at(w, head, position);
    float expected =
        dot(panel_row(w->d_out, i, w->op->head_size), head_at(w, w->op->out, head, position));
    for (uint64_t key = 0; key < scores.count; key += LANES) {
        floats probabilities = causal_weights(scores, key, position, log_sum);
        floats dropout = mask.threshold > 0 ? mask_factors(mask, key) : splat(1);
        store(scores, key, probabilities * dropout);
        store(d_scores, key, probabilities * (load(d_scores, key) * dropout - expected));
    }
}

/* Rows beyond the sequence's end have zero queries and zero d_out, so they add nothing. */
static void attend_query_tile_backward(const workspace *w, rs_matrix d_q, rs_matrix d_out,
                                       uint64_t head, uint64_t first) {
    uint64_t keys = first + QUERY_TILE;
    score_query_tile(w, head, first);
    pack(w, w->d_out, d_out, head, first, QUERY_TILE, 1);
    multiply(w->d_scores, w->d_out, w->values_by_col, QUERY_TILE, keys, w->op->head_size, false);
    for (uint64_t i = 0; i < rs_min(QUERY_TILE, w->op->sequence_length - first); i++)
        weigh_backward(w, head, first, i);
    multiply(w->result, w->d_scores, w->keys, QUERY_TILE, w->width, keys, false);
    unpack(w, d_q, head, first, QUERY_TILE, w->result, w->scale);
    multiply(w->d_keys, transposed(w->d_scores), w->queries, keys, w->width, QUERY_TILE, true);
    multiply(w->d_values, transposed(w->scores), w->d_out, keys, w->width, QUERY_TILE, true);
}

/* Leaves the sums over all heads that read `kv_head` in d_keys and d_values. */
static void attend_group_backward(const workspace *w, rs_matrix d_q, rs_matrix d_out,
                                  uint64_t kv_head) {
    pack_keys_and_values(w, kv_head);
    transpose(w, w->values_by_col, w->values);
    memset(w->d_keys.data, 0, w->length * w->width * sizeof(float));
    memset(w->d_values.data, 0, w->length * w->width * sizeof(float));
    for (uint64_t head = 0; head < d_q.cols / w->op->head_size; head++)
        for (uint64_t first = 0; first < w->length && rs_kv_head(w->op, head) == kv_head;
             first += QUERY_TILE)
            attend_query_tile_backward(w, d_q, d_out, head, first);
}

static void attention_backward(rs_device *device, rs_matrix d_q, rs_matrix d_k, rs_matrix d_v,
                               rs_matrix d_out, const rs_attention *op) {
    uint64_t kv_heads = op->k.cols / op->head_size;
    uint64_t each = lay_out(&(workspace){0}, op, NULL);
    int threads = rs_cpu_of(device)->threads;
    float *memory = rs_cpu_workspace(device, each * threads);
    if (!memory)
        return;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (uint64_t task = 0; task < op->q.rows / op->sequence_length * kv_heads; task++) {
        workspace w;
        lay_out(&w, op, memory + each * omp_get_thread_num());
        w.first_row = task / kv_heads * op->sequence_length;
        attend_group_backward(&w, d_q, d_out, task % kv_heads);
        unpack(&w, d_k, task % kv_heads, 0, w.length, w.d_keys, 1);
        unpack(&w, d_v, task % kv_heads, 0, w.length, w.d_values, 1);
    }
}

void IN_THIS_SET(rs_cpu_use_attention)(rs_device *device) {
    device->attention = attention;
    device->attention_backward = attention_backward;
}
