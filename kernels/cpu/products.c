/* Matrix products. A product is cut into tiles that fit a core's cache, and each is made on one
 * thread. That adds to a gradient faster than oneDNN's own threading does, and keeps fp32 copies of
 * bf16 small. Threads never divide a sum. */
#include "base/text.h"
#include "internal.h"

#include <omp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ONEDNN_ROWS 256 /* of a tile */
#define ONEDNN_COLS 768
#define OWN_ROWS 1024
#define OWN_UNIT UINT64_C(48) /* the width of our own kernels */
/* Of the second cache, which keeps a step of b and room beside. */
#define OWN_BYTES_PER_COLUMN 2048

typedef struct tiled_product {
    rs_device *device;
    const rs_products *op;
    uint64_t height; /* of a tile */
    uint64_t width;
    bool is_invariant; /* the tiles' shapes follow from those of the operands alone */
} tiled_product;

/* One tile of one product, without the tokens that are known to be zero. */
static rs_status make_tile(const tiled_product *p, rs_matmul_workspace *own, uint64_t tile,
                           uint64_t sequence, uint64_t partition, rs_error *err) {
    rs_products one = rs_product_at(p->op, sequence, partition);
    uint64_t down = rs_divide_up(one.c.rows, p->height);
    uint64_t row = tile % down * p->height;
    uint64_t col = tile / down * p->width;
    rs_matrix c = rs_matrix_rows(one.c, row, rs_min(p->height, one.c.rows - row));
    c = rs_matrix_cols(c, col, rs_min(p->width, c.cols - col));
    uint64_t rows = c.rows;
    uint64_t depth = one.a.cols;
    uint64_t tokens = one.counts ? rs_round_up((uint64_t)one.counts[sequence], RS_COUNT_UNIT) : 0;
    if (one.counts && one.per_sequence.c == 0)
        depth = rs_min(depth, tokens);
    else if (one.counts)
        rows = rs_min(rows, tokens - rs_min(tokens, row));
    rows = depth > 0 ? rows : 0;
    for (uint64_t i = rows; i < c.rows && !one.accumulate; i++)
        memset(rs_matrix_at(&c, i, 0), 0, c.cols * rs_dtype_size(c.dtype));
    if (rows == 0)
        return RS_OK;
    rs_product_tile part = {.device = p->device,
                            .c = rs_matrix_rows(c, 0, rows),
                            .a = rs_matrix_cols(rs_matrix_rows(one.a, row, rows), 0, depth),
                            .b = rs_matrix_rows(rs_matrix_cols(one.b, col, c.cols), 0, depth),
                            .accumulate = one.accumulate,
                            .tokens = one.a.cols,
                            .is_invariant = p->is_invariant};
    return rs_cpu_of(p->device)->multiply(own, &part, err);
}

static uint64_t tile_count(const tiled_product *p) {
    return rs_divide_up(p->op->c.rows, p->height) * rs_divide_up(p->op->c.cols, p->width);
}

/* Sequences that add to the same tile go to the same thread. */
static void make_tiles(const tiled_product *p) {
    rs_cpu *cpu = rs_cpu_of(p->device);
    uint64_t sequences_per_task = p->op->per_sequence.c == 0 ? p->op->sequences : 1;
    uint64_t groups = p->op->sequences / sequences_per_task;
    uint64_t tiles = tile_count(p);
    uint64_t tasks = groups * tiles * p->op->partitions;
#pragma omp parallel for schedule(dynamic) num_threads(cpu->threads) if (tasks > 1)
    for (uint64_t task = 0; task < tasks; task++) {
        rs_matmul_workspace *own = &cpu->matmul_workspaces[omp_get_thread_num()];
        omp_set_num_threads(1); /* lasts to the end of the parallel region */
        for (uint64_t i = 0; i < sequences_per_task && own->failure.status == RS_OK; i++)
            make_tile(p, own, task / groups % tiles, task % groups + i, task / groups / tiles,
                      &own->failure);
    }
    for (rs_matmul_workspace *own = cpu->matmul_workspaces;
         own < cpu->matmul_workspaces + cpu->threads; own++)
        if (own->failure.status != RS_OK)
            cpu->failure = own->failure;
}

static void size_for_onednn(tiled_product *p, uint64_t threads) {
    p->height = rs_part_size(p->op->c.rows, ONEDNN_ROWS);
    p->width = rs_part_size(p->op->c.cols, ONEDNN_COLS);
    while (!p->is_invariant && tile_count(p) < threads &&
           rs_max(p->height, p->width) > RS_TILE_UNIT) {
        uint64_t *longer = p->height > p->width ? &p->height : &p->width;
        *longer = rs_round_up(*longer / 2, RS_TILE_UNIT);
    }
}

/* Each tile arranges its operands afresh, so they are as large as lets all threads end together. */
static void size_for_own_kernels(tiled_product *p, const rs_cpu *cpu) {
    rs_matrix c = p->op->c;
    uint64_t threads = cpu->threads;
    uint64_t products = p->op->partitions * (p->op->per_sequence.c ? p->op->sequences : 1);
    uint64_t down = rs_divide_up(c.rows, c.dtype == RS_F32 ? OWN_ROWS : OWN_ROWS / 2);
    uint64_t across = rs_divide_up(c.cols, cpu->tile_cols);
    for (;;) {
        p->height = rs_round_up(rs_divide_up(c.rows, down), 32);
        p->width = rs_round_up(rs_divide_up(c.cols, across), 16);
        uint64_t tasks = products * tile_count(p);
        bool is_even = 16 * tasks >= 15 * rs_round_up(tasks, threads);
        if (is_even || rs_max(p->height, p->width) <= 2 * OWN_UNIT)
            return;
        ++*(p->height > p->width ? &down : &across);
    }
}

/* Makes one product of those that are neighbours in memory. */
static rs_products coalesced(rs_products op) {
    rs_product_strides down = op.per_sequence;
    rs_product_strides across = op.per_partition;
    if (!op.counts && down.b == 0 && down.c == op.c.rows * op.c.row_stride &&
        down.a == op.a.rows * op.a.row_stride) {
        op.c.rows = op.a.rows = op.c.rows * op.sequences;
        op.sequences = 1;
    }
    if (across.a == 0 && across.c == op.c.cols && across.b == op.b.cols * op.b.col_stride) {
        op.c.cols = op.b.cols = op.c.cols * op.partitions;
        op.partitions = 1;
    } else if (down.c == 0 && across.b == 0 && across.c == op.c.rows * op.c.row_stride &&
               across.a == op.a.rows * op.a.row_stride) {
        op.c.rows = op.a.rows = op.c.rows * op.partitions;
        op.partitions = 1;
    }
    return op;
}

static void multiply(rs_device *device, const rs_products *given, bool is_invariant) {
    rs_cpu *cpu = rs_cpu_of(device);
    rs_products op = cpu->uses_onednn ? *given : coalesced(*given);
    if (cpu->failure.status != RS_OK || op.c.rows == 0 || op.c.cols == 0 || op.sequences == 0)
        return;
    tiled_product p = {.device = device, .op = &op, .is_invariant = is_invariant};
    if (cpu->uses_onednn)
        size_for_onednn(&p, cpu->threads);
    else
        size_for_own_kernels(&p, cpu);
    make_tiles(&p);
}

static void matmul(rs_device *device, rs_matrix c, rs_matrix a, rs_matrix b, bool accumulate) {
    rs_products op = {
        .c = c, .a = a, .b = b, .sequences = 1, .partitions = 1, .accumulate = accumulate};
    multiply(device, &op, false);
}

static void products(rs_device *device, const rs_products *op) {
    multiply(device, op, true);
}

static void free_matmul_workspaces(void *resource) {
    rs_cpu *cpu = resource;
    for (rs_matmul_workspace *own = cpu->matmul_workspaces;
         own < cpu->matmul_workspaces + cpu->threads; own++) {
        free(own->operands[0].data);
        free(own->operands[1].data);
        free(own->sums.data);
    }
}

rs_status rs_cpu_use_tiled_products(rs_device *device, rs_arena *arena, rs_error *err) {
    rs_cpu *cpu = rs_cpu_of(device);
    RS_NEW(cpu->matmul_workspaces, cpu->threads, arena, err);
    RS_TRY(rs_arena_defer(arena, free_matmul_workspaces, cpu, err));
    device->matmul = matmul;
    device->products = products;
    long cache_bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    cpu->tile_cols = rs_max(cache_bytes / OWN_BYTES_PER_COLUMN / OWN_UNIT, 3) * OWN_UNIT;
    return rs_same(device->name, "avx2") ? RS_OK : rs_cpu_use_onednn(device, arena, err);
}
