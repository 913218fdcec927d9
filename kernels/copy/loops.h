/* The inner loops of the matrix functions: a table of them for each instruction set. Every table
 * gives the same bits, and takes unaligned memory. */
#ifndef RS_COPY_LOOPS_H
#define RS_COPY_LOOPS_H

#include "copy/matrix.h"

/* dst (count) = src (count), cast. */
typedef void rs_cast_loop(char *dst, const char *src, size_t count);

/* dst (cols, rows) = src (rows, cols), transposed. A pitch is the bytes from a row to the next. */
typedef void rs_transpose_loop(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                               size_t rows, size_t cols);

/* Copies rows of `bytes` from a buffer in the cache to memory that is not needed soon. Whole cache
 * lines go past the caches, which spares reading them first. For partial lines, those of as many
 * rows below are prefetched. rs_end_streaming must follow. */
typedef void rs_stream_loop(char *dst, size_t dst_pitch, const char *src, size_t src_pitch,
                            size_t rows, size_t bytes);

/* The numbers first, first + step, first + 2 * step... */
typedef struct rs_sequence {
    uint64_t first;
    uint64_t step;
} rs_sequence;

/* rs_matrix_hash of src (count), whose elements have `size` bytes. */
typedef uint64_t rs_hash_loop(const char *src, size_t size, size_t count, rs_sequence indices);

/* dst (count) = low + range * a fraction drawn from each seed, in fp32. */
typedef void rs_randomize_loop(char *dst, size_t count, rs_sequence seeds, float low, float range);

/* dst (count) = the value of each code * scale, in fp32. */
typedef void rs_decode_loop(float *dst, const uint8_t *codes, size_t count, float scale);

/* dst (count) = the fp4 (e2m1) at bit `shift` of each 32-bit word * its own scale, in fp32. */
typedef void rs_decode_across_loop(float *dst, const char *words, unsigned shift,
                                   const float *scales, size_t count);

#define RS_E4M3_LARGEST 448.0F

/* codes (count) = src * factor in fp8 (e4m3), to nearest even, saturating. No product is NaN. */
typedef void rs_encode_loop(uint8_t *codes, const float *src, size_t count, float factor);

/* The bits of the largest magnitude in src (count). Those of a NaN exceed all others. */
typedef uint32_t rs_magnitude_loop(const float *src, size_t count);

/* sums (count) += src * factor, with the product rounded before the sum. */
typedef void rs_add_scaled_loop(double *sums, const float *src, size_t count, double factor);

/* dst (count) = sums / total, in fp32. */
typedef void rs_divide_loop(char *dst, const double *sums, size_t count, double total);

/* scale * (left (rows, rank) @ right (rank, cols)). Strides are in elements. */
typedef struct rs_product {
    const float *left;
    const float *right;
    size_t left_stride;
    size_t right_stride;
    size_t rank;
    float scale;
} rs_product;

/* sums (rows, cols) += the product, as rs_add_product defines it. */
typedef void rs_add_product_loop(float *sums, size_t stride, size_t rows, size_t cols,
                                 rs_product product);

#define RS_FOLD_BYTES ((size_t)9600)

/* Gives the RS_FOLD_BYTES that have the same CRC-32 term as `rounds` times that many bytes of src
 * followed by RS_FOLD_BYTES zeros. */
typedef void rs_fold_loop(char *dst, const char *src, size_t rounds);

typedef struct rs_loops {
    const char *name;
    bool (*is_usable)(void); /* NULL: on every CPU */
    rs_cast_loop *widen_bf16;
    rs_cast_loop *widen_f16;
    rs_cast_loop *narrow_bf16;
    rs_cast_loop *narrow_f16;
    rs_transpose_loop *transpose_2; /* by element size */
    rs_transpose_loop *transpose_4;
    rs_stream_loop *stream;
    rs_decode_loop *decode_e4m3;
    rs_decode_loop *decode_e2m1; /* two codes in a byte, the low half first */
    rs_decode_across_loop *decode_e2m1_across;
    rs_encode_loop *encode_e4m3;
    rs_magnitude_loop *largest_magnitude;
    rs_add_scaled_loop *add_scaled;
    rs_divide_loop *divide;
    rs_add_product_loop *add_product;
    rs_hash_loop *hash;
    rs_randomize_loop *randomize;
    rs_fold_loop *fold;
    bool fold_beats_isal; /* which has no carry-less products wider than 128 bits below AVX-512 */
} rs_loops;

extern const rs_loops rs_plain_loops;
#ifdef __x86_64__
extern const rs_loops rs_avx2_loops;
extern const rs_loops rs_avx512_loops;
#endif

/* Fastest first, then NULL. */
extern const rs_loops *const rs_all_loops[];

/* The first table that this CPU can run. */
const rs_loops *rs_best_loops(void);

#endif
