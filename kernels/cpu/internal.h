/* What the parts of the CPU device share. */
#ifndef RS_CPU_INTERNAL_H
#define RS_CPU_INTERNAL_H

#include "base/size.h"
#include "cpu/cpu.h"

#include <math.h>
#include <stdatomic.h>

/* Memory that grows on demand, and may then lose its contents. Its owner frees `data`. */
typedef struct rs_cpu_buffer {
    void *data;
    uint64_t bytes;
} rs_cpu_buffer;

rs_status rs_cpu_buffer_reserve(rs_cpu_buffer *buffer, uint64_t bytes, rs_error *err);

/* One thread's buffers for matrix products. */
typedef struct rs_matmul_workspace {
    rs_cpu_buffer operands[2];
    rs_cpu_buffer sums;
    void *library; /* oneDNN's objects */
    rs_error failure;
} rs_matmul_workspace;

/* c = a b, or +=, whose depth is not 0. An RS_FIXED c gets one term, of `tokens` tokens. */
typedef struct rs_product_tile {
    rs_device *device;
    rs_matrix c, a, b;
    bool accumulate;
    uint64_t tokens;
    bool is_invariant; /* the bits may depend only on what rs_products allows */
} rs_product_tile;

/* Makes a tile on the calling thread. */
typedef rs_status rs_tile_matmul(rs_matmul_workspace *, const rs_product_tile *, rs_error *);
rs_tile_matmul rs_cpu_multiply_avx2, rs_cpu_multiply_avx512;

#define RS_TILE_UNIT 64 /* the width of oneDNN's kernels */

/* The size of equal parts that are no larger than `limit`. */
static inline uint64_t rs_part_size(uint64_t size, uint64_t limit) {
    return rs_round_up(rs_divide_up(size, rs_divide_up(size, limit)), RS_TILE_UNIT);
}

typedef struct rs_cpu {
    rs_device device;
    int threads;
    /* Adds the terms (fp32 or bf16) of `tokens` tokens to RS_FIXED sums, on the calling thread. */
    void (*add_terms)(rs_device *, rs_matrix sums, rs_matrix terms, uint64_t tokens);
    rs_error failure; /* the first one */
    atomic_bool has_overflowed;
    rs_cpu_buffer workspace;
    rs_tile_matmul *multiply;
    uint64_t tile_cols;                     /* the most that our own kernels take */
    bool uses_onednn;                       /* whose bits depend on a tile's shape */
    rs_matmul_workspace *matmul_workspaces; /* (threads) */
} rs_cpu;

static inline rs_cpu *rs_cpu_of(rs_device *device) {
    return (rs_cpu *)device;
}

/* Memory that lasts until the next call, with any contents. NULL, with the failure recorded, if
 * there is none. */
float *rs_cpu_workspace(rs_device *device, uint64_t floats);

/* Each overrides some operations of the device's table. */
void rs_cpu_use_reference(rs_device *device);
void rs_cpu_use_reference_attention(rs_device *device);
void rs_cpu_use_reference_routing(rs_device *device);
/* They use oneDNN where the kernel set has no way of its own to multiply, or where the processor
 * has bf16 instructions for it. */
rs_status rs_cpu_use_tiled_products(rs_device *device, rs_arena *arena, rs_error *err);
rs_status rs_cpu_use_onednn(rs_device *device, rs_arena *arena, rs_error *err);
/* The files in vector/ are compiled once for each of these. */
void rs_cpu_use_portable(rs_device *device);
void rs_cpu_use_avx2(rs_device *device);
void rs_cpu_use_avx512(rs_device *device);

/* Single elements, for the references. */
double rs_cpu_get(rs_matrix m, uint64_t row, uint64_t col);
void rs_cpu_set(rs_matrix m, uint64_t row, uint64_t col, double value);

/* Adds the term of `tokens` tokens to one fixed-point sum. */
static inline void rs_cpu_add_term(rs_device *device, void *sum, float term, uint64_t tokens) {
    if (fabsf(term) <= device->term_limit * (float)tokens)
        *(uint64_t *)sum += (uint64_t)llrint(term * RS_FIXED_ONE);
    else
        rs_cpu_of(device)->has_overflowed = true;
}

/* The operands of one of a batch of products. */
static inline rs_products rs_product_at(const rs_products *op, uint64_t sequence,
                                        uint64_t partition) {
    rs_products one = *op;
    rs_product_strides down = op->per_sequence;
    rs_product_strides across = op->per_partition;
    one.c.data += (sequence * down.c + partition * across.c) * rs_dtype_size(op->c.dtype);
    one.a.data += (sequence * down.a + partition * across.a) * rs_dtype_size(op->a.dtype);
    one.b.data += (sequence * down.b + partition * across.b) * rs_dtype_size(op->b.dtype);
    return one;
}

/* The row of a token in a part of the vocabulary with `size` entries; `size` or more if absent. */
static inline uint64_t rs_token_index(rs_tokens tokens, uint64_t row) {
    return tokens.ids[row] - tokens.first;
}

/* The log of the softmax denominator of one row, from all of its parts. */
static inline double rs_log_sum(const rs_cross_entropy *op, uint64_t row) {
    double largest = -INFINITY;
    double sum = 0;
    for (uint64_t p = 0; p < op->part_count; p++)
        largest = fmax(largest, op->parts[p * op->logits.rows + row].largest);
    for (uint64_t p = 0; p < op->part_count; p++) {
        const rs_softmax_part *part = &op->parts[p * op->logits.rows + row];
        sum += part->sum * exp(part->largest - largest);
    }
    return largest + log(sum);
}

static inline double rs_summed_loss(const rs_cross_entropy *op) {
    double loss = 0;
    for (uint64_t row = 0; row < op->logits.rows; row++) {
        double term = rs_log_sum(op, row);
        for (uint64_t p = 0; p < op->part_count; p++)
            term -= op->parts[p * op->logits.rows + row].target;
        loss += rs_loss_term(term);
    }
    return loss;
}

/* Which of k's heads a head of q reads. */
static inline uint64_t rs_kv_head(const rs_attention *op, uint64_t head) {
    return (op->first_head + head) / op->group - op->first_kv_head;
}

#endif
