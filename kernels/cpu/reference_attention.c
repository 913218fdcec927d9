/* The plain definition of attention: one query of one head at a time. */
#include "internal.h"

#include <string.h>

typedef struct query {
    const rs_attention *op;
    uint64_t row;
    uint64_t first_key; /* the row where its sequence starts */
    uint64_t q_col;     /* where its head starts in q, and in k and v */
    uint64_t kv_col;
    float *log_sum;
    rs_mask mask;
} query;

static query query_at(const rs_attention *op, uint64_t row, uint64_t head) {
    return (query){.op = op,
                   .row = row,
                   .first_key = row - row % op->sequence_length,
                   .q_col = head * op->head_size,
                   .kv_col = rs_kv_head(op, head) * op->head_size,
                   .log_sum = &op->log_sums[row * (op->q.cols / op->head_size) + head],
                   .mask = rs_dropout_mask(op->dropout, row, op->first_head + head)};
}

/* The query's row of a matrix shaped as q, times a key's row of one shaped as k. */
static double dot(const query *at, rs_matrix like_q, rs_matrix like_k, uint64_t key) {
    double sum = 0;
    for (uint64_t i = 0; i < at->op->head_size; i++)
        sum += rs_cpu_get(like_q, at->row, at->q_col + i) * rs_cpu_get(like_k, key, at->kv_col + i);
    return sum;
}

static double score(const query *at, uint64_t key) {
    return dot(at, at->op->q, at->op->k, key) / sqrt((double)at->op->head_size);
}

static double dropout_factor(const query *at, uint64_t key) {
    return rs_mask_factor(at->mask, (uint32_t)(key - at->first_key));
}

/* Adds a multiple of one head of a row to fp32 sums. */
static void add_head(float *sums, double factor, rs_matrix m, uint64_t row, uint64_t col,
                     uint64_t size) {
    for (uint64_t i = 0; i < size; i++)
        sums[i] += (float)(factor * rs_cpu_get(m, row, col + i));
}

static void attend(float *out, const query *at) {
    double largest = -INFINITY;
    double sum = 0;
    for (uint64_t key = at->first_key; key <= at->row; key++)
        largest = fmax(largest, score(at, key));
    for (uint64_t key = at->first_key; key <= at->row; key++)
        sum += exp(score(at, key) - largest);
    *at->log_sum = (float)(largest + log(sum));
    for (uint64_t key = at->first_key; key <= at->row; key++)
        add_head(out + at->row * at->op->q.cols + at->q_col,
                 exp(score(at, key) - largest) / sum * dropout_factor(at, key), at->op->v, key,
                 at->kv_col, at->op->head_size);
}

static float *zeroed_sums(rs_device *device, uint64_t count) {
    float *sums = rs_cpu_workspace(device, count);
    return sums ? memset(sums, 0, count * sizeof *sums) : NULL;
}

static void store_sums(rs_matrix dst, const float *sums) {
    for (uint64_t i = 0; i < dst.rows * dst.cols; i++)
        rs_cpu_set(dst, i / dst.cols, i % dst.cols, sums[i]);
}

static void attention(rs_device *device, const rs_attention *op) {
    float *out = zeroed_sums(device, op->q.rows * op->q.cols);
    if (!out)
        return;
    for (uint64_t row = 0; row < op->q.rows; row++) {
        for (uint64_t head = 0; head < op->q.cols / op->head_size; head++) {
            query at = query_at(op, row, head);
            attend(out, &at);
        }
    }
    store_sums(op->out, out);
}

static void attend_backward(float *d_q, float *d_k, float *d_v, rs_matrix d_out, const query *at) {
    const rs_attention *op = at->op;
    uint64_t size = op->head_size;
    double expected = 0; /* the mean of the probabilities' gradients, under the probabilities */
    for (uint64_t i = at->q_col; i < at->q_col + size; i++)
        expected += rs_cpu_get(d_out, at->row, i) * rs_cpu_get(op->out, at->row, i);
    for (uint64_t key = at->first_key; key <= at->row; key++) {
        double probability = exp(score(at, key) - *at->log_sum);
        double d_probability = dot(at, d_out, op->v, key) * dropout_factor(at, key);
        double d_dot = probability * (d_probability - expected) / sqrt((double)size);
        uint64_t kv = key * op->k.cols + at->kv_col;
        add_head(d_q + at->row * op->q.cols + at->q_col, d_dot, op->k, key, at->kv_col, size);
        add_head(d_k + kv, d_dot, op->q, at->row, at->q_col, size);
        add_head(d_v + kv, probability * dropout_factor(at, key), d_out, at->row, at->q_col, size);
    }
}

static void attention_backward(rs_device *device, rs_matrix d_q, rs_matrix d_k, rs_matrix d_v,
                               rs_matrix d_out, const rs_attention *op) {
    float *q_sums = zeroed_sums(device, d_q.rows * (d_q.cols + 2 * d_k.cols));
    if (!q_sums)
        return;
    float *k_sums = q_sums + d_q.rows * d_q.cols;
    float *v_sums = k_sums + d_k.rows * d_k.cols;
    for (uint64_t row = 0; row < op->q.rows; row++) {
        for (uint64_t head = 0; head < op->q.cols / op->head_size; head++) {
            query at = query_at(op, row, head);
            attend_backward(q_sums, k_sums, v_sums, d_out, &at);
        }
    }
    store_sums(d_q, q_sums);
    store_sums(d_k, k_sums);
    store_sums(d_v, v_sums);
}

void rs_cpu_use_reference_attention(rs_device *device) {
    device->attention = attention;
    device->attention_backward = attention_backward;
}
