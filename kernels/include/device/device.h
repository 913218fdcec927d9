/* The table of operations that training runs on. The model is written once against it, and never
 * touches device memory itself.
 *
 * Operations run in the order of their calls, perhaps later. They return nothing: the first
 * failure is remembered, and `finish` reports it. The same calls always give the same bits.
 *
 * Matrices hold bf16 or fp32 and may have no rows. Arithmetic is in fp32 or better. Only `matmul`
 * takes a column stride other than 1. Every pointer is to device memory unless it is called host.
 */
#ifndef RS_DEVICE_DEVICE_H
#define RS_DEVICE_DEVICE_H

#include "base/arena.h"
#include "copy/matrix.h"
#include "device/dropout.h"

static inline rs_matrix rs_dense(void *data, rs_dtype dtype, uint64_t rows, uint64_t cols) {
    return (rs_matrix){data, dtype, rows, cols, cols, 1};
}

static inline rs_matrix rs_matrix_rows(rs_matrix m, uint64_t first, uint64_t count) {
    return (rs_matrix){
        rs_matrix_at(&m, first, 0), m.dtype, count, m.cols, m.row_stride, m.col_stride};
}

static inline rs_matrix rs_matrix_cols(rs_matrix m, uint64_t first, uint64_t count) {
    return rs_matrix_transposed(rs_matrix_rows(rs_matrix_transposed(m), first, count));
}

/* A token for each row of a matrix, against one rank's part of the vocabulary. */
typedef struct rs_tokens {
    const uint32_t *ids;
    uint64_t first; /* the id of the part's first entry */
} rs_tokens;

/* y = x * scale * weight, where scale = 1 / sqrt(mean(x^2) + epsilon) for each row. */
typedef struct rs_norm {
    rs_matrix x;      /* (rows, width) */
    rs_matrix weight; /* (1, width) */
    float *scales;    /* (rows): written by the forward pass, read by the backward pass */
    float epsilon;
} rs_norm;

/* Causal, grouped-query attention over sequences that lie one after another in the rows. */
typedef struct rs_attention {
    rs_matrix q;     /* (rows, heads * head_size) */
    rs_matrix k;     /* (rows, kv heads * head_size) */
    rs_matrix v;     /* as k */
    rs_matrix out;   /* as q */
    float *log_sums; /* (rows, heads): the log of each softmax's denominator */
    uint64_t sequence_length;
    uint64_t head_size;
    /* In the whole model, query head h reads key head h / group. These two say which heads of the
     * whole model q and k start with. */
    uint64_t group;
    uint64_t first_head;
    uint64_t first_kv_head;
    rs_dropout dropout; /* of the probabilities: the stream is the head, the column is the key */
} rs_attention;

/* What a softmax over the whole vocabulary needs from one part of a row of logits. */
typedef struct rs_softmax_part {
    float largest;
    float sum;    /* of exp(logit - largest) */
    float target; /* the target's logit, or 0 if it lies in another part */
} rs_softmax_part;

typedef struct rs_cross_entropy {
    rs_matrix logits; /* (rows, this part of the vocabulary) */
    rs_tokens targets;
    const rs_softmax_part *parts; /* (part_count, rows) */
    uint64_t part_count;
    float gradient_scale;
} rs_cross_entropy;

/* One update of `count` elements, by PyTorch's formula. */
typedef struct rs_adamw {
    float *master;
    float *moment1;
    float *moment2;
    rs_matrix gradient; /* (1, count) */
    rs_matrix weight;   /* (1, count): receives the new master, and may be the master itself */
    float gradient_scale;
    float decay;           /* 1 - lr * weight decay */
    float rate1, rate2;    /* 1 - beta */
    float step_size;       /* lr / (1 - beta1^step) */
    float root_correction; /* 1 / sqrt(1 - beta2^step) */
    float epsilon;
} rs_adamw;

typedef struct rs_device rs_device;

/* A device that needs state has the table as the first member of a larger struct. */
struct rs_device {
    const char *name;
    bool is_host; /* the host can read and write its memory */

    /* Both give zeroed memory, which the arena owns. Pinned memory is host memory; `locked` says
     * whether the system agreed to keep it from being swapped. */
    rs_status (*allocate)(void **out, rs_device *, uint64_t bytes, rs_arena *, rs_error *);
    rs_status (*allocate_pinned)(void **out, bool *locked, rs_device *, uint64_t bytes, rs_arena *,
                                 rs_error *);
    void (*zero)(rs_device *, void *dst, uint64_t bytes);
    /* Both are done with the host's memory when they return. */
    void (*upload)(rs_device *, void *dst, const void *host, uint64_t bytes);
    void (*download)(rs_device *, void *host, const void *src, uint64_t bytes);
    /* A download into pinned memory, which a second thread may make while operations run. It does
     * not wait for them. */
    void (*snapshot)(rs_device *, void *host, const void *src, uint64_t bytes);
    /* Waits for all operations. */
    rs_status (*finish)(rs_device *, rs_error *);

    /* c (m, n) = a (m, k) b (k, n), or += with `accumulate`. a and b have one dtype. */
    void (*matmul)(rs_device *, rs_matrix c, rs_matrix a, rs_matrix b, bool accumulate);
    /* dst = base + dropout(src), where dst may be either. A base without data is zero, and one
     * with a row stride of 0 is a bias. */
    void (*add)(rs_device *, rs_matrix dst, rs_matrix base, rs_matrix src, rs_dropout dropout);
    /* dst (1, cols) += the sum of the rows of src. */
    void (*sum_rows)(rs_device *, rs_matrix dst, rs_matrix src);
    /* *total += the sum of the squares of src (1, count). */
    void (*sum_squares)(rs_device *, double *total, rs_matrix src);

    /* Each row of `out` becomes its token's row of the table, or zero if the table lacks it. */
    void (*embed)(rs_device *, rs_matrix out, rs_matrix table, rs_tokens tokens);
    /* Adds each row of d_out to its token's row, unless the token is `padding`. */
    void (*embed_backward)(rs_device *, rs_matrix d_table, rs_matrix d_out, rs_tokens tokens,
                           uint64_t padding);

    void (*norm)(rs_device *, rs_matrix y, const rs_norm *);
    /* Adds to d_x and to d_weight. */
    void (*norm_backward)(rs_device *, rs_matrix d_x, rs_matrix d_weight, rs_matrix d_y,
                          const rs_norm *);

    /* Rotates element i of each head with element i + head size / 2, in place. Row r uses row
     * r mod T of `angles` (T, head size): cosines, then sines. `inverse` is the backward pass. */
    void (*rope)(rs_device *, rs_matrix x, rs_matrix angles, bool inverse);

    void (*attention)(rs_device *, const rs_attention *);
    /* Overwrites d_q, d_k and d_v. */
    void (*attention_backward)(rs_device *, rs_matrix d_q, rs_matrix d_k, rs_matrix d_v,
                               rs_matrix d_out, const rs_attention *);

    /* out = gate * sigmoid(gate) * up. */
    void (*swiglu)(rs_device *, rs_matrix out, rs_matrix gate, rs_matrix up);
    /* Replaces gate and up with their gradients. */
    void (*swiglu_backward)(rs_device *, rs_matrix gate, rs_matrix up, rs_matrix d_out);

    /* Fills parts (rows). */
    void (*softmax_parts)(rs_device *, rs_softmax_part *parts, rs_matrix logits, rs_tokens targets);
    /* *loss += the sum of the rows' losses; d_logits = (softmax - one-hot) * gradient_scale. */
    void (*cross_entropy)(rs_device *, double *loss, rs_matrix d_logits, const rs_cross_entropy *);

    void (*adamw)(rs_device *, const rs_adamw *);
};

#define RS_NO_MATRIX ((rs_matrix){0})

#endif
