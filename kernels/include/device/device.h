/* The table of operations that training runs on. The model is written once against it, and never
 * touches device memory itself.
 *
 * Operations run in the order of their calls, perhaps later. They return nothing: the first
 * failure is remembered, and `finish` reports it. The same calls always give the same bits.
 *
 * Matrices hold bf16 or fp32 and may have no rows. Arithmetic is in fp32 or better. Only `matmul`
 * and `products` take a column stride other than 1. Every pointer is to device memory unless it is
 * called host.
 *
 * Exact mode rests on two more promises:
 *  - Except in `matmul`, `sum_squares` and floating-point sums over rows, the bits of a row, a head
 *    or an element do not depend on what else is in the call, on strides, addresses or threads.
 *  - Where a comment allows it, a gradient may be RS_FIXED. Each term is then made in fp32 and
 *    added as device/fixed.h says.
 */
#ifndef RS_DEVICE_DEVICE_H
#define RS_DEVICE_DEVICE_H

#include "base/arena.h"
#include "copy/matrix.h"
#include "device/dropout.h"
#include "device/fixed.h"

static inline rs_matrix rs_matrix_rows(rs_matrix m, uint64_t first, uint64_t count) {
    return (rs_matrix){
        rs_matrix_at(&m, first, 0), m.dtype, count, m.cols, m.row_stride, m.col_stride};
}

static inline rs_matrix rs_matrix_cols(rs_matrix m, uint64_t first, uint64_t count) {
    return rs_matrix_transposed(rs_matrix_rows(rs_matrix_transposed(m), first, count));
}

/* The distance in elements from each operand of one product to that of the next. */
typedef struct rs_product_strides {
    uint64_t c, a, b;
} rs_product_strides;

/* A product c = a b for each sequence and each partition, all of one shape. The bits of each depend
 * only on its values, its shape, its dtypes, its count, and which of a and b are transposed. */
typedef struct rs_products {
    rs_matrix c, a, b; /* of the first sequence and the first partition */
    uint64_t sequences;
    uint64_t partitions;
    /* If per_sequence.c is 0, tokens lie along the depth, and the sequences' products are added to
     * c one after another; c may be RS_FIXED. Otherwise tokens lie along the rows. */
    rs_product_strides per_sequence;
    rs_product_strides per_partition;
    bool accumulate; /* true if per_sequence.c is 0 */
    /* NULL, or (sequences): in a, all but this many tokens at the start of each sequence are zero.
     * A device may use that to save work. */
    const float *counts;
} rs_products;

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

#define RS_NO_TOKEN UINT32_MAX
/* An expert's tokens are rounded up to this, so that products have few shapes. */
#define RS_COUNT_UNIT 16

/* Sends each token to the experts with the `chosen` highest scores, of equal ones the first. An
 * expert has a slot for every token, so no shape depends on the scores, and no token is dropped.
 * The tokens of a sequence fill the first of that sequence's slots, in their order. */
typedef struct rs_routing {
    rs_matrix scores; /* (rows, experts), fp32: `route` replaces logits with their softmax */
    uint64_t chosen;
    uint64_t sequence_length;
    uint64_t capacity;        /* slots of an expert: whole sequences, and at least `rows` */
    bool keeps_probabilities; /* as the weights, which then add up to less than 1 */
    /* `route` writes all of these. */
    uint32_t *slots;  /* (rows, chosen), best first: expert * capacity + the slot */
    uint32_t *tokens; /* (experts, capacity): a row, or RS_NO_TOKEN */
    float *weights;   /* (experts, capacity): the softmax over a token's chosen experts, or 0 */
    float *counts;    /* (experts, capacity / sequence_length): the slots in use */
} rs_routing;

/* A token's balancing loss is `factor` times the sum over experts of probability * load. */
typedef struct rs_balance {
    const float *loads; /* shaped as the counts; constants */
    float factor;
    float gradient_scale;
} rs_balance;

/* One update of `count` elements, by PyTorch's formula. */
typedef struct rs_adamw {
    float *master;
    float *moment1;
    float *moment2;
    rs_matrix gradient; /* (1, count); RS_FIXED is first rounded to fp32 */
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
    /* Names what decides the bits of results: instruction set, libraries and their versions. */
    const char *arithmetic;
    bool is_host; /* the host can read and write its memory */
    /* Set by the caller: the largest magnitude of one token's term in an RS_FIXED sum. A product's
     * term may be its depth times that. A larger one is a failure: rs_fail_overflow. */
    float term_limit;

    /* Both give zeroed memory, which the arena owns. Pinned memory is host memory; `locked` says
     * whether the system agreed to keep it from being swapped. */
    rs_status (*allocate)(void **out, rs_device *, uint64_t bytes, rs_arena *, rs_error *);
    rs_status (*allocate_pinned)(void **out, bool *locked, rs_device *, uint64_t bytes, rs_arena *,
                                 rs_error *);
    /* For memory that comes and goes within a step. It is not zeroed, and neither getting nor
     * freeing it waits for earlier operations. */
    rs_status (*allocate_briefly)(void **out, rs_device *, uint64_t bytes, rs_arena *, rs_error *);
    void (*zero)(rs_device *, void *dst, uint64_t bytes);
    /* Both are done with the host's memory when they return. */
    void (*upload)(rs_device *, void *dst, const void *host, uint64_t bytes);
    void (*download)(rs_device *, void *host, const void *src, uint64_t bytes);
    /* Later snapshots see what the operations so far write. NULL where operations end at once. */
    void (*mark_snapshot)(rs_device *);
    /* A download into pinned memory, which a second thread may make while operations run. It waits
     * only for those before the mark. */
    rs_status (*snapshot)(rs_device *, void *host, const void *src, uint64_t bytes, rs_error *);
    /* Waits for all operations. */
    rs_status (*finish)(rs_device *, rs_error *);

    /* c (m, n) = a (m, k) b (k, n), or += with `accumulate`. a and b have one dtype. */
    void (*matmul)(rs_device *, rs_matrix c, rs_matrix a, rs_matrix b, bool accumulate);
    void (*products)(rs_device *, const rs_products *);
    /* dst = base + dropout(src), where dst may be either. A base without data is zero, and one
     * with a row stride of 0 is a bias. All three may be RS_FIXED, without dropout. */
    void (*add)(rs_device *, rs_matrix dst, rs_matrix base, rs_matrix src, rs_dropout dropout);
    /* dst (1, cols) += the sum of the rows of src. RS_FIXED takes a term from each row. */
    void (*sum_rows)(rs_device *, rs_matrix dst, rs_matrix src);
    /* *total += the sum of the squares of src (1, count). */
    void (*sum_squares)(rs_device *, double *total, rs_matrix src);
    /* The same for RS_FIXED, exactly: adds to digits (RS_SQUARE_DIGITS). */
    void (*sum_fixed_squares)(rs_device *, uint64_t *digits, rs_matrix src);
    /* Each row of dst = that of src times its element of scales (rows). dst may be src. */
    void (*scale_rows)(rs_device *, rs_matrix dst, rs_matrix src, const float *scales);
    /* dots (rows) = the dot product of each row of a with that of b. */
    void (*dot_rows)(rs_device *, float *dots, rs_matrix a, rs_matrix b);

    /* Each row of `out` becomes its token's row of the table, or zero if the table lacks it. */
    void (*embed)(rs_device *, rs_matrix out, rs_matrix table, rs_tokens tokens);
    /* Adds each row of d_out to its token's row, unless the token is `padding` or the table lacks
     * it. d_table may be RS_FIXED. */
    void (*embed_backward)(rs_device *, rs_matrix d_table, rs_matrix d_out, rs_tokens tokens,
                           uint64_t padding);

    void (*norm)(rs_device *, rs_matrix y, const rs_norm *);
    /* Adds to d_x and to d_weight. An RS_FIXED d_weight takes a term from each row. */
    void (*norm_backward)(rs_device *, rs_matrix d_x, rs_matrix d_weight, rs_matrix d_y,
                          const rs_norm *);

    /* Rotates element i of each head with element i + head size / 2, in place. Row r uses row
     * r mod T of `angles` (T, head size): cosines, then sines. `inverse` is the backward pass. */
    void (*rope)(rs_device *, rs_matrix x, rs_matrix angles, bool inverse);
    /* The same for element 2 i with element 2 i + 1. In `angles`, each sine follows its cosine. */
    void (*rope_interleaved)(rs_device *, rs_matrix x, rs_matrix angles, bool inverse);

    void (*attention)(rs_device *, const rs_attention *);
    /* Overwrites d_q, d_k and d_v. The last two may be fp32 where the rest is bf16. */
    void (*attention_backward)(rs_device *, rs_matrix d_q, rs_matrix d_k, rs_matrix d_v,
                               rs_matrix d_out, const rs_attention *);

    /* out = gate * sigmoid(gate) * up. */
    void (*swiglu)(rs_device *, rs_matrix out, rs_matrix gate, rs_matrix up);
    /* Replaces gate and up with their gradients. */
    void (*swiglu_backward)(rs_device *, rs_matrix gate, rs_matrix up, rs_matrix d_out);

    /* Fills parts (rows). */
    void (*softmax_parts)(rs_device *, rs_softmax_part *parts, rs_matrix logits, rs_tokens targets);
    /* *loss += rs_loss_term of each row; d_logits = (softmax - one-hot) * gradient_scale, unless it
     * is RS_NO_MATRIX. */
    void (*cross_entropy)(rs_device *, double *loss, rs_matrix d_logits, const rs_cross_entropy *);

    void (*route)(rs_device *, const rs_routing *);
    /* Overwrites d_scores with the gradient of the logits, through the weights (d_weights is shaped
     * as they are) and the balancing loss. *loss += rs_loss_term of each row's balancing loss. */
    void (*route_backward)(rs_device *, double *loss, rs_matrix d_scores, const float *d_weights,
                           const rs_balance *, const rs_routing *);

    void (*adamw)(rs_device *, const rs_adamw *);
};

#define RS_NO_MATRIX ((rs_matrix){0})

#endif
