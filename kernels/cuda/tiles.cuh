/* Products of tiles in shared memory: on tensor cores for bf16, and by fused multiply-adds for
 * fp32. Both leave a warp's sums in the same registers, so a kernel is written once for both. */
#ifndef RS_CUDA_TILES_CUH
#define RS_CUDA_TILES_CUH

#include "common.cuh"

using bf16 = uint16_t;

constexpr int MMA_ROWS = 16; /* rows of one tensor-core product */

/* The 16 bytes after each row put eight rows in a column into different banks. */
template <typename T, int ROWS, int COLS> struct alignas(16) tile {
    static constexpr int CHUNK = 16 / sizeof(T);
    T at[ROWS][COLS + CHUNK];
};

/* A warp's (MMA_ROWS, COLS) in fp32. A thread holds two neighbours in every 8 columns of two rows;
 * the four lanes of a quad share those rows. */
template <int COLS> struct warp_tile { float at[COLS / 8][4]; };

#define EACH_HELD(j, i, cols)                                                                      \
    UNROLLED for (int j = 0; j < (cols) / 8; j++) UNROLLED for (int i = 0; i < 4; i++)

/* Where at[j][i] lies in its warp tile. */
DEVICE int held_row(int i) {
    return lane() / 4 + i / 2 * 8;
}

DEVICE int held_col(int j, int i) {
    return j * 8 + lane() % 4 * 2 + i % 2;
}

/* ---- From global memory. ---- */

/* The block of BLOCK threads starts to copy what lies at (row, col) of src, with zeros beyond it.
 */
template <int BLOCK, typename T, int ROWS, int COLS>
DEVICE void fetch(tile<T, ROWS, COLS> &dst, const rs_matrix &src, uint32_t row, uint32_t col) {
    constexpr int CHUNK = tile<T, ROWS, COLS>::CHUNK;
    constexpr int ROWS_AT_ONCE = BLOCK / (COLS / CHUNK);
    static_assert(ROWS % ROWS_AT_ONCE == 0);
    const T *first = (const T *)src.data + row * src.row_stride + col;
    int rows = (int)src.rows - (int)row;
    int cols = (int)src.cols - (int)col;
    if ((uintptr_t)src.data % 16 == 0 && (src.row_stride | src.cols) % CHUNK == 0) {
        int c = threadIdx.x % (COLS / CHUNK) * CHUNK;
        UNROLLED for (int pass = 0; pass < ROWS; pass += ROWS_AT_ONCE) {
            int r = pass + threadIdx.x / (COLS / CHUNK);
            bool present = r < rows && c < cols;
            start_copy(&dst.at[r][c], present ? first + r * src.row_stride + c : (T *)src.data,
                       present);
        }
        return;
    }
    NOT_UNROLLED for (int at = threadIdx.x; at < ROWS * COLS; at += BLOCK) {
        int r = at / COLS;
        int c = at % COLS;
        dst.at[r][c] = r < rows && c < cols ? first[r * src.row_stride + c] : 0;
    }
}

/* Calls work(step, buffer) while fetch_step(step + 1, the other buffer) is under way. What was
 * fetched before has arrived by the first call, and shared memory is free after the last. */
template <typename Fetch, typename Work>
DEVICE void in_steps(int steps, Fetch fetch_step, Work work) {
    NOT_UNROLLED for (int step = -1; step < steps; step++) {
        if (step + 1 < steps)
            fetch_step(step + 1, (step + 1) % 2);
        if (step >= 0)
            work(step, step % 2);
        await_copies();
        __syncthreads();
    }
}

/* ---- Products. An operand's tile is (outer, depth), or (depth, outer) if it is BY_DEPTH. ---- */

/* A (16, 16) block as an operand a, or as two operands b: registers 0 and 2, then 1 and 3. */
template <bool BY_DEPTH, typename Tile>
DEVICE void load_block(uint32_t (&out)[4], const Tile &from, int outer, int depth) {
    outer += lane() / 8 % 2 * 8;
    depth += lane() / 16 * 8;
    load_matrices<BY_DEPTH>(out, BY_DEPTH ? &from.at[depth + lane() % 8][outer]
                                          : &from.at[outer + lane() % 8][depth]);
}

/* Adds the product of 16 steps of depth. */
template <bool BY_DEPTH, int MMA_TILES, int COLS, typename Tile>
DEVICE void multiply_blocks(warp_tile<COLS> *sums, const uint32_t (&a)[MMA_TILES][4], const Tile &b,
                            int col, int depth) {
    UNROLLED for (int j = 0; j < COLS / 8; j += 2) {
        uint32_t right[4];
        load_block<BY_DEPTH>(right, b, col + j * 8, depth);
        UNROLLED for (int s = 0; s < MMA_TILES; s++) {
            multiply_add(sums[s].at[j], a[s], right[0], right[2]);
            multiply_add(sums[s].at[j + 1], a[s], right[1], right[3]);
        }
    }
}

template <bool BY_DEPTH, typename Tile>
DEVICE float element(const Tile &from, int outer, int depth) {
    return BY_DEPTH ? from.at[depth][outer] : from.at[outer][depth];
}

/* sums (MMA_TILES) += the rows of a from `row` on, times the columns of b from `col` on. */
template <int MMA_TILES, bool A_BY_DEPTH, bool B_BY_DEPTH, int COLS, typename T, int A_ROWS,
          int A_COLS, typename Tile>
DEVICE void multiply(warp_tile<COLS> *sums, const tile<T, A_ROWS, A_COLS> &a, int row,
                     const Tile &b, int col) {
    constexpr int DEPTH = A_BY_DEPTH ? A_ROWS : A_COLS;
    if constexpr (sizeof(T) == sizeof(bf16)) {
        UNROLLED for (int depth = 0; depth < DEPTH; depth += 16) {
            uint32_t left[MMA_TILES][4];
            UNROLLED for (int s = 0; s < MMA_TILES; s++) {
                load_block<A_BY_DEPTH>(left[s], a, row + s * MMA_ROWS, depth);
            }
            multiply_blocks<B_BY_DEPTH>(sums, left, b, col, depth);
        }
    } else {
        NOT_UNROLLED for (int depth = 0; depth < DEPTH; depth++) {
            UNROLLED for (int s = 0; s < MMA_TILES; s++) {
                EACH_HELD (j, i, COLS) {
                    float left = element<A_BY_DEPTH>(a, row + s * MMA_ROWS + held_row(i), depth);
                    float right = element<B_BY_DEPTH>(b, col + held_col(j, i), depth);
                    sums[s].at[j][i] = fmaf(left, right, sums[s].at[j][i]);
                }
            }
        }
    }
}

/* sums += a b, where the warp holds a. For tensor cores, a is rounded to bf16. */
template <int DEPTH, int COLS>
DEVICE void multiply_held(warp_tile<COLS> &sums, const warp_tile<DEPTH> &a,
                          const tile<bf16, DEPTH, COLS> &b) {
    UNROLLED for (int j = 0; j < DEPTH / 8; j += 2) {
        uint32_t left[1][4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const float *pair = &a.at[j + i / 2][i % 2 * 2];
            left[0][i] = narrow_pair(pair[0], pair[1]);
        }
        multiply_blocks<true>(&sums, left, b, 0, j * 8);
    }
}

template <int DEPTH, int COLS>
DEVICE void multiply_held(warp_tile<COLS> &sums, const warp_tile<DEPTH> &a,
                          const tile<float, DEPTH, COLS> &b) {
    UNROLLED for (int eight = 0; eight < DEPTH / 8; eight++) {
        const float(&held)[4] = a.at[eight];
        NOT_UNROLLED for (int depth = 0; depth < 8; depth++) {
            int holder = lane() / 4 * 4 + depth / 2;
            float left[] = {__shfl_sync(ALL_LANES, depth % 2 ? held[1] : held[0], holder),
                            __shfl_sync(ALL_LANES, depth % 2 ? held[3] : held[2], holder)};
            EACH_HELD (j, i, COLS) {
                float right = b.at[eight * 8 + depth][held_col(j, i)];
                sums.at[j][i] = fmaf(left[i / 2], right, sums.at[j][i]);
            }
        }
    }
}

/* ---- To global memory. ---- */

/* A warp tile for each warp. It takes the place of the kernel's tiles, once those are free. */
template <int BLOCK, int COLS> struct output_tiles {
    tile<float, MMA_ROWS, COLS> of[BLOCK / WARP];
};

/* Calls use(row, col, pack) for each pack of the warp tile whose place is within `rows` and `cols`.
 */
template <int BLOCK, int COLS, typename Use>
DEVICE void for_packs_of(const warp_tile<COLS> &values, int rows, int cols, Use use) {
    tile<float, MMA_ROWS, COLS> &output_tile =
        shared_memory<output_tiles<BLOCK, COLS>>().of[warp()];
    EACH_HELD (j, i, COLS) {
        output_tile.at[held_row(i)][held_col(j, i)] = values.at[j][i];
    }
    __syncwarp();
    int col = lane() * PACK % COLS;
    NOT_UNROLLED for (int row = lane() * PACK / COLS; row < MMA_ROWS; row += WARP * PACK / COLS) {
        pack p;
        EACH_IN_PACK (i) {
            p.at[i] = output_tile.at[row][col + i];
        }
        if (row < rows && col < cols)
            use(row, col, p);
    }
    __syncwarp();
}

#endif
