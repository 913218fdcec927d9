/* Matrix products. A product is cut into tiles that fit a core's cache, and each is made on one
 * thread. That adds to a gradient faster than oneDNN's own threading does, and keeps fp32 copies of
 * bf16 small. Threads never divide a sum. */
#include "internal.h"

#include <omp.h>
#include <stdlib.h>
#include <string.h>

#define TILE_ROWS 256
#define TILE_COLS 768
#define COUNT_UNIT 16 /* counts of tokens are rounded up, so that there are few shapes */

typedef struct tiled_product {
    rs_device *device;
    const rs_products *op;
    uint64_t height; /* of a tile */
    uint64_t width;
    bool is_invariant; /* the tiles' shapes follow from those of the operands alone */
} tiled_product;

/* Sums are made in fp32 in the cache, and reach c in one pass. */
static rs_status multiply_tile(const tiled_product *p, rs_matmul_workspace *own, rs_matrix c,
                               rs_matrix a, rs_matrix b, rs_error *err) {
    rs_device *device = p->device;
    rs_matrix sums;
    RS_TRY(rs_cpu_of(device)->multiply(&sums, own, a, b, p->is_invariant, err));
    if (c.dtype == RS_FIXED)
        rs_cpu_of(device)->add_terms(device, c, sums, p->op->a.cols);
    else
        device->add(device, c, p->op->accumulate ? c : RS_NO_MATRIX, sums, RS_NO_DROPOUT);
    return RS_OK;
}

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
    uint64_t tokens = one.counts ? rs_round_up((uint64_t)one.counts[sequence], COUNT_UNIT) : 0;
    if (one.counts && one.per_sequence.c == 0)
        depth = rs_min(depth, tokens);
    else if (one.counts)
        rows = rs_min(rows, tokens - rs_min(tokens, row));
    rows = depth > 0 ? rows : 0;
    for (uint64_t i = rows; i < c.rows && !one.accumulate; i++)
        memset(rs_matrix_at(&c, i, 0), 0, c.cols * rs_dtype_size(c.dtype));
    if (rows == 0)
        return RS_OK;
    return multiply_tile(p, own, rs_matrix_rows(c, 0, rows),
                         rs_matrix_cols(rs_matrix_rows(one.a, row, rows), 0, depth),
                         rs_matrix_rows(rs_matrix_cols(one.b, col, c.cols), 0, depth), err);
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

static void multiply(rs_device *device, const rs_products *op, bool is_invariant) {
    rs_cpu *cpu = rs_cpu_of(device);
    if (cpu->failure.status != RS_OK || op->c.rows == 0 || op->c.cols == 0 || op->sequences == 0)
        return;
    tiled_product p = {.device = device,
                       .op = op,
                       .height = rs_part_size(op->c.rows, TILE_ROWS),
                       .width = rs_part_size(op->c.cols, TILE_COLS),
                       .is_invariant = is_invariant};
    while (!is_invariant && tile_count(&p) < (uint64_t)cpu->threads &&
           rs_max(p.height, p.width) > RS_TILE_UNIT) {
        uint64_t *longer = p.height > p.width ? &p.height : &p.width;
        *longer = rs_round_up(*longer / 2, RS_TILE_UNIT);
    }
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
    return cpu->multiply ? RS_OK : rs_cpu_use_onednn(device, arena, err);
}
