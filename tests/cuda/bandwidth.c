/* Times the GPU's operations at the sizes of a 7B model's pass, against a plain copy and a plain
 * product in the same run. An argument divides the sizes. The last line gives the product's
 * TFLOP/s, which stands for the GPU's peak. */
#include "base/clock.h"
#include "base/size.h"
#include "cuda/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_SECONDS 0.2

/* Each buffer is (rows, width), and larger than a GPU's cache. */
typedef struct bench {
    int gpus;
    rs_device *d;
    uint64_t rows, width;
    double least_seconds;
    rs_matrix wide[4];
    rs_matrix narrow[8];
    float *per_row[3];
    rs_tokens tokens;
    double *total;
} bench;

/* Each runs an operation, and returns the bytes that it must move, or its multiplies and adds. */

static double bytes(const bench *b, double per_element) {
    return (double)(b->rows * b->width) * per_element;
}

static rs_matrix flat(rs_matrix m) {
    return rs_dense(m.data, m.dtype, 1, m.rows * m.cols);
}

static double copy(const bench *b) {
    b->d->add(b->d, b->wide[1], RS_NO_MATRIX, b->wide[0], RS_NO_DROPOUT);
    return bytes(b, 8);
}

static rs_norm norm_of(const bench *b) {
    return (rs_norm){b->wide[0], rs_matrix_rows(b->narrow[0], 0, 1), b->per_row[0], 1e-5F};
}

static double norm(const bench *b) {
    rs_norm op = norm_of(b);
    b->d->norm(b->d, b->narrow[4], &op);
    return bytes(b, 6);
}

static double norm_backward(const bench *b) {
    rs_norm op = norm_of(b);
    b->d->norm_backward(b->d, b->wide[2], rs_matrix_rows(b->wide[3], 0, 1), b->wide[1], &op);
    return bytes(b, 16);
}

static uint64_t head_size(const bench *b) {
    return rs_min(b->width, 128);
}

static double rope(const bench *b) {
    b->d->rope(b->d, b->narrow[4], rs_dense(b->wide[0].data, RS_F32, b->rows / 8, head_size(b)),
               false);
    return bytes(b, 4);
}

static double swiglu(const bench *b) {
    b->d->swiglu(b->d, b->narrow[4], b->narrow[0], b->narrow[1]);
    return bytes(b, 6);
}

static double swiglu_backward(const bench *b) {
    b->d->swiglu_backward(b->d, b->narrow[4], b->narrow[5], b->narrow[0]);
    return bytes(b, 10);
}

static double cross_entropy(const bench *b) {
    rs_softmax_part *parts = (rs_softmax_part *)b->per_row[1];
    b->d->softmax_parts(b->d, parts, b->wide[0], b->tokens);
    b->d->cross_entropy(b->d, b->total, b->narrow[4],
                        &(rs_cross_entropy){b->wide[0], b->tokens, parts, 1, 1});
    return bytes(b, 10);
}

static double sum_squares(const bench *b) {
    b->d->sum_squares(b->d, b->total, flat(b->wide[0]));
    return bytes(b, 4);
}

static double adamw(const bench *b) {
    rs_adamw op = {.gradient_scale = 1, .decay = 1, .rate1 = 0.1F, .rate2 = 1, .epsilon = 1};
    op.master = (float *)b->wide[1].data;
    op.moment1 = (float *)b->wide[2].data;
    op.moment2 = (float *)b->wide[3].data;
    op.gradient = flat(b->wide[0]);
    op.weight = flat(b->narrow[4]);
    b->d->adamw(b->d, &op);
    return bytes(b, 30);
}

static rs_matrix weight_of(const bench *b) {
    return rs_matrix_transposed(rs_matrix_rows(b->narrow[1], 0, b->width));
}

static double matmul(const bench *b) {
    b->d->matmul(b->d, b->narrow[4], b->narrow[0], weight_of(b), false);
    return bytes(b, 2 * (double)b->width);
}

static double products(const bench *b) {
    rs_products op = {b->narrow[4], b->narrow[0], weight_of(b), 1, 1, .per_sequence.c = 1};
    b->d->products(b->d, &op);
    return bytes(b, 2 * (double)b->width);
}

static rs_attention attention_of(const bench *b) {
    return (rs_attention){b->narrow[0],  b->narrow[1], b->narrow[2], b->narrow[4],
                          b->per_row[2], b->rows / 8,  head_size(b), .group = 1};
}

/* The causal half of two products; the backward pass counts as five. */
static double attention(const bench *b) {
    rs_attention op = attention_of(b);
    b->d->attention(b->d, &op);
    return bytes(b, 2 * (double)op.sequence_length);
}

static double attention_backward(const bench *b) {
    rs_attention op = attention_of(b);
    b->d->attention_backward(b->d, b->narrow[5], b->narrow[6], b->narrow[7], b->narrow[3], &op);
    return bytes(b, 5 * (double)op.sequence_length);
}

typedef struct entry {
    const char *name;
    double (*run)(const bench *);
} entry;

static rs_status measure(double *rate, const bench *b, entry e, rs_error *err) {
    e.run(b);
    RS_TRY(b->d->finish(b->d, err));
    for (int repeats = 1;; repeats *= 2) {
        double begin = rs_seconds();
        double work = 0;
        for (int i = 0; i < repeats; i++)
            work += e.run(b);
        RS_TRY(b->d->finish(b->d, err));
        *rate = work / (rs_seconds() - begin);
        if (rs_seconds() - begin >= b->least_seconds)
            return RS_OK;
    }
}

/* The first entry is the baseline. */
static rs_status report(double *baseline, const bench *b, const entry *entries, const char *unit,
                        double per_unit, rs_error *err) {
    for (const entry *e = entries; e->name; e++) {
        double rate;
        RS_TRY(measure(&rate, b, *e, err));
        *baseline = e == entries ? rate : *baseline;
        printf("  %-20s %10.4g %-8s %5.2f of %s\n", e->name, rate / per_unit, unit,
               rate / *baseline, entries->name);
    }
    return RS_OK;
}

/* Zeros would draw less power, and flatter the GPU. */
static rs_status fill(rs_matrix *out, const bench *b, rs_dtype dtype, rs_arena *arena,
                      rs_error *err) {
    uint64_t size = b->rows * b->width * rs_dtype_size(dtype);
    rs_matrix host = rs_dense(malloc(size), dtype, b->rows, b->width);
    void *memory = NULL;
    rs_status status =
        host.data ? b->d->allocate(&memory, b->d, size, arena, err) : rs_out_of_memory(err);
    if (status == RS_OK) {
        rs_matrix_randomize(&host, (rs_position){0, b->width}, (uintptr_t)out, -1, 1);
        b->d->upload(b->d, memory, host.data, size);
    }
    free(host.data);
    *out = rs_dense(memory, dtype, b->rows, b->width);
    return status;
}

static rs_status prepare(bench *b, rs_arena *arena, rs_error *err) {
    void *small[RS_COUNT(b->per_row) + 2];
    RS_TRY(rs_gpu_count(&b->gpus, err));
    RS_TRY(rs_gpu_open(&b->d, 0, false, arena, err));
    for (size_t i = 0; i < RS_COUNT(b->wide); i++)
        RS_TRY(fill(&b->wide[i], b, RS_F32, arena, err));
    for (size_t i = 0; i < RS_COUNT(b->narrow); i++)
        RS_TRY(fill(&b->narrow[i], b, RS_BF16, arena, err));
    for (size_t i = 0; i < RS_COUNT(small); i++)
        RS_TRY(b->d->allocate(&small[i], b->d, b->rows * 32 * sizeof(float), arena, err));
    memcpy(b->per_row, small, sizeof b->per_row);
    b->tokens.ids = small[RS_COUNT(b->per_row)];
    b->total = small[RS_COUNT(b->per_row) + 1];
    return RS_OK;
}

#define ENTRY(run) ((entry){#run, run})

static rs_status run(bench *b, rs_arena *arena, rs_error *err) {
    const entry moving[] = {ENTRY(copy),          ENTRY(norm),
                            ENTRY(norm_backward), ENTRY(rope),
                            ENTRY(swiglu),        ENTRY(swiglu_backward),
                            ENTRY(cross_entropy), ENTRY(sum_squares),
                            ENTRY(adamw),         {0}};
    const entry multiplying[] = {
        ENTRY(matmul), ENTRY(products), ENTRY(attention), ENTRY(attention_backward), {0}};
    double baseline = 0;
    RS_TRY(prepare(b, arena, err));
    printf("%d x %s (%s), %" PRIu64 " rows of %" PRIu64 "\n", b->gpus, b->d->name, b->d->arithmetic,
           b->rows, b->width);
    RS_TRY(report(&baseline, b, moving, "GB/s", 1e9, err));
    RS_TRY(report(&baseline, b, multiplying, "TFLOP/s", 1e12, err));
    printf("bf16 TFLOP/s of cuBLAS: %.4g\n", baseline / 1e12);
    return RS_OK;
}

int main(int argc, char **argv) {
    uint64_t divisor = argc > 1 ? rs_min(rs_max(strtoull(argv[1], NULL, 10), 1), 512) : 1;
    bench b = {.rows = 4096 / divisor * 8, .width = 4096 / divisor};
    b.least_seconds = LEAST_SECONDS / (double)divisor;
    rs_arena arena = {0};
    rs_error err;
    rs_status status = run(&b, &arena, &err);
    if (status != RS_OK)
        fprintf(stderr, "%s\n", err.message);
    rs_arena_free(&arena);
    return status == RS_OK ? 0 : 2;
}
