/* Batched products for experts and for exact mode. They are not cuBLAS's, which chooses a kernel by
 * strides, alignment and batch size, and cannot read the experts' counts from device memory. Here
 * an element is summed by one thread's registers in the order of the depth, whatever those are. */
#include "tiles.cuh"

constexpr int SIDE = 128;    /* of a block's part of c */
constexpr int MMA_TILES = 2; /* a warp has (MMA_TILES * MMA_ROWS, WARP_COLS) of that */
constexpr int WARP_COLS = 64;
static_assert(SIDE * SIDE == THREADS / WARP * MMA_TILES * MMA_ROWS * WARP_COLS);

template <typename T> constexpr int DEPTH = 128 / sizeof(T);

template <typename T, bool BY_DEPTH>
using operand_tile = tile<T, BY_DEPTH ? DEPTH<T> : SIDE, BY_DEPTH ? SIDE : DEPTH<T>>;

template <typename T, bool A_BY_DEPTH, bool B_BY_DEPTH> struct operand_tiles {
    operand_tile<T, A_BY_DEPTH> a[2];
    operand_tile<T, B_BY_DEPTH> b[2];
};

/* In `op`, a and b are as they lie in memory, with a column stride of 1. */
struct product_batch {
    rs_products op;
    int depth;
    term_guard guard;
};

DEVICE rs_matrix advanced(rs_matrix m, uint64_t elements) {
    m.data += elements * (m.dtype == RS_BF16 ? 2 : m.dtype == RS_F32 ? 4 : 8);
    return m;
}

#define OPERAND(op, m, sequence, partition)                                                        \
    advanced((op).m, (sequence) * (op).per_sequence.m + (partition) * (op).per_partition.m)

DEVICE void put(const rs_matrix &c, int row, int col, pack values,
                const product_batch &attention_args) {
    if (c.dtype == RS_FIXED) {
        EACH_IN_PACK (i) {
            if (col + i < (int)c.cols)
                *fixed_at(c, row, col + i) += fixed_term(values.at[i], attention_args.guard);
        }
        return;
    }
    if (attention_args.op.accumulate)
        add_scaled(values, 1, load(c, row, col));
    store(c, row, col, values);
}

/* Makes what lies at (top, left) of one product. */
template <typename T, bool A_BY_DEPTH, bool B_BY_DEPTH>
DEVICE void make_part(const product_batch &attention_args, uint32_t sequence, uint32_t partition,
                      int top, int left) {
    auto &t = shared_memory<operand_tiles<T, A_BY_DEPTH, B_BY_DEPTH>>();
    const rs_products &op = attention_args.op;
    int rows = (int)op.c.rows; /* both leave out what is known to be zero */
    int depth = attention_args.depth;
    if (op.counts)
        (op.per_sequence.c == 0 ? depth : rows) = (int)op.counts[sequence];
    int row = warp() / (SIDE / WARP_COLS) * MMA_TILES * MMA_ROWS;
    int col = warp() % (SIDE / WARP_COLS) * WARP_COLS;
    warp_tile<WARP_COLS> sums[MMA_TILES] = {};
    in_steps(
        top < rows ? (depth + DEPTH<T> - 1) / DEPTH<T> : 0,
        [&](int step, int buffer) {
            int at = step * DEPTH<T>;
            fetch<THREADS>(t.a[buffer], OPERAND(op, a, sequence, partition), A_BY_DEPTH ? at : top,
                           A_BY_DEPTH ? top : at);
            fetch<THREADS>(t.b[buffer], OPERAND(op, b, sequence, partition), B_BY_DEPTH ? at : left,
                           B_BY_DEPTH ? left : at);
        },
        [&](int, int buffer) {
            if (top + row < rows && left + col < (int)op.c.cols)
                multiply<MMA_TILES, A_BY_DEPTH, B_BY_DEPTH>(sums, t.a[buffer], row, t.b[buffer],
                                                            col);
        });
    rs_matrix c = OPERAND(op, c, sequence, partition);
    NOT_UNROLLED for (int s = 0; s < MMA_TILES; s++) {
        int first = top + row + s * MMA_ROWS;
        for_packs_of<THREADS>(sums[0], (int)c.rows - first, (int)c.cols - left - col,
                              [&](int r, int at, const pack &p) {
                                  put(c, first + r, left + col + at, p, attention_args);
                              });
        sums[0] = sums[1]; /* an index would move them out of the registers */
    }
    __syncthreads();
}

/* Products that add to the same c are made by the same block, one after another. */
template <typename T, bool A_BY_DEPTH, bool B_BY_DEPTH>
static __global__ void __launch_bounds__(THREADS) products_kernel(product_batch attention_args) {
    const rs_products &op = attention_args.op;
    uint32_t across = (uint32_t)parts_of(op.c.cols, SIDE);
    uint32_t parts = (uint32_t)parts_of(op.c.rows, SIDE) * across;
    uint32_t part = blockIdx.x % parts;
    uint32_t partition = blockIdx.x / parts % (uint32_t)op.partitions;
    uint32_t sequence = blockIdx.x / parts / (uint32_t)op.partitions;
    uint32_t end = op.per_sequence.c == 0 ? (uint32_t)op.sequences : sequence + 1;
    for (; sequence < end; sequence++)
        make_part<T, A_BY_DEPTH, B_BY_DEPTH>(attention_args, sequence, partition,
                                             part / across * SIDE, part % across * SIDE);
}

template <typename T, bool A_BY_DEPTH, bool B_BY_DEPTH>
static void start(rs_device *device, const product_batch &attention_args) {
    constexpr size_t bytes = sizeof(operand_tiles<T, A_BY_DEPTH, B_BY_DEPTH>);
    static_assert(bytes >= sizeof(output_tiles<THREADS, WARP_COLS>) && bytes <= MOST_SHARED_BYTES);
    const rs_products &op = attention_args.op;
    uint64_t results = op.partitions * (op.per_sequence.c == 0 ? 1 : op.sequences);
    uint64_t blocks = results * parts_of(op.c.rows, SIDE) * parts_of(op.c.cols, SIDE);
    launch(device, products_kernel<T, A_BY_DEPTH, B_BY_DEPTH>, {blocks, THREADS, bytes},
           attention_args);
}

template <typename T> static void start_in(rs_device *device, product_batch attention_args) {
    bool a_by_depth = attention_args.op.a.col_stride != 1;
    bool b_by_depth = attention_args.op.b.col_stride == 1;
    if (a_by_depth)
        attention_args.op.a = rs_matrix_transposed(attention_args.op.a);
    if (!b_by_depth)
        attention_args.op.b = rs_matrix_transposed(attention_args.op.b);
    if (a_by_depth)
        (b_by_depth ? start<T, true, true> : start<T, true, false>)(device, attention_args);
    else
        (b_by_depth ? start<T, false, true> : start<T, false, false>)(device, attention_args);
}

static void products(rs_device *device, const rs_products *op) {
    if (op->sequences == 0)
        return;
    if (rs_max(rs_max(op->c.rows, op->c.cols), op->a.cols) > LONGEST_AXIS)
        return rs_gpu_refuse(device, "a matrix with an axis of more than 2^30 elements");
    if (op->c.col_stride != 1 || (op->partitions > 1 && op->per_partition.c == 0))
        return rs_gpu_refuse(device,
                             "products whose results are transposed or shared by partitions");
    product_batch attention_args = {*op, (int)op->a.cols, guard_for(device, op->a.cols)};
    (op->a.dtype == RS_BF16 ? start_in<bf16> : start_in<float>)(device, attention_args);
}

void rs_gpu_use_products(rs_device *device) {
    device->products = products;
}
