/* A CRC register is a polynomial over GF(2), with x^0 in its top bit. Feeding it a zero byte
 * multiplies it by x^8, which is what lets a part be moved to its place in a message. */
#include "copy/crc.h"

#include "crc_copy.h"
#include "portable.h"

#include <pthread.h>
#include <stdalign.h>
#include <string.h>

#ifdef RS_HAVE_ISAL
#include <isa-l/crc.h>
#else
#include <zlib.h>
#endif

#define SHORTEST_FOLDED (6 * RS_FOLD_BYTES)
#define POLYNOMIAL UINT32_C(0xEDB88320)
#define CRC_PERIOD UINT32_MAX /* x to this power is 1, as the polynomial is primitive */
#define X_TO_THE(power) (UINT32_C(0x80000000) >> (power))

/* Both libraries invert the register on the way in and on the way out. */
static uint32_t extend_crc(uint32_t crc, const void *bytes, size_t size) {
    if (size == 0)
        return crc;
#ifdef RS_HAVE_ISAL
    return crc32_gzip_refl(crc, bytes, size);
#else
    return crc32_z(crc, bytes, size);
#endif
}

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (int power = 0; power < 32; power++) {
        product ^= b & -(a >> (31 - power) & 1);
        b = b >> 1 ^ (POLYNOMIAL & -(b & 1));
    }
    return product;
}

/* shifts[place][digit] is the factor for digit * 256^place zero bytes. */
static uint32_t shifts[8][256];

static void fill_shifts(void) {
    uint32_t unit = X_TO_THE(8);
    for (int place = 0; place < 8; place++) {
        shifts[place][0] = X_TO_THE(0);
        for (int digit = 1; digit < 256; digit++)
            shifts[place][digit] = multiply(shifts[place][digit - 1], unit);
        unit = multiply(shifts[place][255], unit);
    }
}

static uint32_t feed_zeros(uint32_t state, uint64_t count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_shifts);
    for (int place = 0; count > 0; place++, count >>= 8)
        if (count & 0xFF)
            state = multiply(state, shifts[place][count & 0xFF]);
    return state;
}

static bool is_worth_folding(size_t size) {
#ifdef RS_HAVE_ISAL
    return size >= SHORTEST_FOLDED && rs_best_loops()->fold_beats_isal;
#else
    return size >= SHORTEST_FOLDED;
#endif
}

static uint32_t library_term(const void *bytes, size_t size) {
    return ~extend_crc(UINT32_MAX, bytes, size);
}

static uint32_t folded_term(const char *bytes, size_t size) {
    char folded[RS_FOLD_BYTES];
    size_t rounds = size / RS_FOLD_BYTES - 1;
    size_t rest = size - rounds * RS_FOLD_BYTES;
    rs_best_loops()->fold(folded, bytes, rounds);
    return feed_zeros(library_term(folded, RS_FOLD_BYTES), rest - RS_FOLD_BYTES) ^
           library_term(bytes + size - rest, rest);
}

uint32_t rs_crc32(const void *bytes, size_t size) {
    return extend_crc(0, bytes, size);
}

uint32_t rs_crc32_of_zeros(uint64_t size) {
    return ~feed_zeros(UINT32_MAX, size);
}

uint32_t rs_crc32_term(const void *bytes, size_t size, uint64_t following) {
    uint32_t term = is_worth_folding(size) ? folded_term(bytes, size) : library_term(bytes, size);
    return feed_zeros(term, following);
}

uint32_t rs_crc32_shift(uint32_t term, uint64_t following) {
    return feed_zeros(term, following);
}

/* ---- While copying. ---- */

static const rs_crc_copier *best_copier(void) {
    const rs_crc_copier *copier = rs_crc_copiers;
    while (copier->is_usable && !copier->is_usable())
        copier++;
    return copier;
}

/* The low half lies 8 bytes before the high one. A product of these reflected polynomials comes out
 * 4 bytes and one bit further on than its factor says. */
static rs_crc_leap leap_of(uint64_t distance) {
    return (rs_crc_leap){.low = (uint64_t)feed_zeros(X_TO_THE(0), distance + 4) << 1,
                         .high = (uint64_t)feed_zeros(X_TO_THE(0), distance - 4) << 1};
}

static uint32_t copy_strides(const rs_crc_copier *copier, const rs_rows *rows) {
    char folded[RS_CRC_WIDE_STRIDE] = {0};
    uint64_t gap = rows->count > 1 ? rows->message_pitch - rows->bytes : 0;
    copier->loop(folded, rows, leap_of(copier->stride), leap_of(copier->stride + gap));
    return library_term(folded, copier->stride);
}

/* Takes each row from its byte `first` on. */
static uint32_t copy_ends(const rs_rows *rows, size_t first) {
    uint32_t term = 0;
    for (size_t row = 0; first < rows->bytes && row < rows->count; row++) {
        char *dst = rows->dst + row * rows->dst_pitch + first;
        memcpy(dst, rows->src + row * rows->src_pitch + first, rows->bytes - first);
        term = feed_zeros(term, rows->message_pitch) ^ rs_crc32_term(dst, rows->bytes - first, 0);
    }
    return term;
}

/* ---- While transposing. Unless the copier has a loop for it all, one cache line of each source
 * row is transposed into a buffer, where the CRC is folded, and streamed from there. ---- */

/* Fills `to` with its number of rows of a transposed source, from row `first` on. */
static void gather(const rs_matrix *to, const rs_rows *rows, size_t first) {
    size_t size = rows->src_pitch;
    rs_matrix from = {.data = (char *)rows->src + first * size,
                      .dtype = rows->src_dtype,
                      .rows = to->rows,
                      .cols = to->cols,
                      .row_stride = 1,
                      .col_stride = rows->src_step / size};
    rs_matrix_copy(to, &from);
}

/* The same for a line of each source row, and at most a stride of `to`. That needs no blocks. */
static void gather_line(const rs_matrix *to, const rs_rows *rows, size_t first) {
    alignas(RS_CACHE_LINE) char uncast[RS_CACHE_LINE * RS_CRC_WIDE_STRIDE / 2];
    const rs_loops *loops = rs_best_loops();
    size_t size = rows->src_pitch;
    if (size != 2 && size != 4) {
        gather(to, rows, first);
        return;
    }
    bool casts = to->dtype != rows->src_dtype;
    rs_matrix turned = casts ? rs_dense(uncast, rows->src_dtype, to->rows, to->cols) : *to;
    (size == 2 ? loops->transpose_2 : loops->transpose_4)(turned.data, turned.row_stride * size,
                                                          rows->src + first * size, rows->src_step,
                                                          to->cols, to->rows);
    if (casts)
        rs_matrix_copy(to, &turned);
}

/* For rows of at most one stride. Shorter ones share a stride, and leap by as many rows. Zeros
 * before a row, or whole rows of them before the first, do not change the term. */
static uint32_t transpose_stride(const rs_crc_copier *copier, const rs_rows *rows) {
    alignas(RS_CACHE_LINE) char buffer[RS_CACHE_LINE * RS_CRC_WIDE_STRIDE];
    char folded[RS_CRC_WIDE_STRIDE] = {0};
    size_t stride = copier->stride;
    size_t pitch = stride; /* in the buffer */
    while (pitch > RS_CACHE_LINE && pitch / 2 >= rows->bytes)
        pitch /= 2;
    size_t sharing = stride / pitch;
    size_t size = rs_dtype_size(rows->dst_dtype);
    size_t at_once = RS_CACHE_LINE / rows->src_pitch;
    rs_crc_leap down = leap_of(sharing * rows->message_pitch);
    rs_rows in_place = {
        .bytes = stride, .dst = buffer, .dst_pitch = stride, .src = buffer, .src_pitch = stride};
    rs_matrix to = rs_dense(NULL, rows->dst_dtype, (rows->count - 1) % at_once + 1, pitch / size);
    to.cols = rows->bytes / size;
    memset(buffer, 0, at_once * pitch);
    in_place.count = at_once / sharing;
    for (size_t row = 0; row < rows->count; row += to.rows, to.rows = at_once) {
        to.data = buffer + (at_once - to.rows + 1) * pitch - rows->bytes;
        gather_line(&to, rows, row);
        rs_best_loops()->stream(rows->dst + row * rows->dst_pitch, rows->dst_pitch, to.data, pitch,
                                to.rows, rows->bytes);
        copier->loop(folded, &in_place, down, down);
    }
    uint32_t term = 0;
    for (size_t at = 0; at < stride; at += pitch)
        term = feed_zeros(term, rows->message_pitch) ^ library_term(folded + at, pitch);
    return term;
}

static bool needs_no_buffer(const rs_crc_copier *copier, const rs_rows *rows) {
    bool rounds = rows->src_dtype == RS_F32 && rows->dst_dtype == RS_BF16;
    return copier->transpose && rows->src_pitch == 4 &&
           (rounds || rows->src_dtype == rows->dst_dtype) && rows->dst_pitch % RS_CACHE_LINE == 0 &&
           (uintptr_t)rows->dst % rs_dtype_size(rows->dst_dtype) == 0;
}

/* For rows whose cache lines make at most one stride. The zeros that fill the last line are taken
 * back by feeding more, since any CRC_PERIOD of them leave a term as it was. */
static uint32_t transpose_lines(const rs_crc_copier *copier, const rs_rows *rows) {
    alignas(RS_CACHE_LINE) char folded[RS_CRC_WIDE_STRIDE] = {0};
    size_t end = (uintptr_t)rows->dst % RS_CACHE_LINE + rows->bytes;
    size_t zeros = -end % RS_CACHE_LINE;
    copier->transpose(folded, rows, leap_of(rows->message_pitch));
    return feed_zeros(library_term(folded, end + zeros), (CRC_PERIOD - zeros) % CRC_PERIOD);
}

static uint32_t transpose_then_sum(const rs_rows *rows) {
    size_t size = rs_dtype_size(rows->dst_dtype);
    rs_matrix to = rs_dense(rows->dst, rows->dst_dtype, rows->count, rows->bytes / size);
    uint32_t term = 0;
    to.row_stride = rows->dst_pitch / size;
    gather(&to, rows, 0);
    for (size_t row = 0; row < rows->count; row++)
        term = feed_zeros(term, rows->message_pitch) ^
               library_term(rows->dst + row * rows->dst_pitch, rows->bytes);
    return term;
}

static uint32_t transpose_rows(const rs_crc_copier *copier, const rs_rows *rows) {
    uint32_t term = 0;
    if (!copier->loop || rows->message_pitch < copier->stride)
        return transpose_then_sum(rows);
    bool is_unbuffered = needs_no_buffer(copier, rows);
    for (size_t done = 0; done < rows->bytes;) {
        rs_rows part = *rows;
        part.dst += done;
        part.src += done / rs_dtype_size(rows->dst_dtype) * rows->src_step;
        size_t before = is_unbuffered ? (uintptr_t)part.dst % RS_CACHE_LINE : 0;
        part.bytes = rs_min(copier->stride - before, rows->bytes - done);
        term = feed_zeros(term, done > 0 ? part.bytes : 0) ^
               (is_unbuffered ? transpose_lines : transpose_stride)(copier, &part);
        done += part.bytes;
    }
    rs_end_streaming();
    return term;
}

uint32_t rs_crc32_copy_with(const rs_crc_copier *copier, const rs_rows *rows, uint64_t following) {
    if (rows->src_step > 0)
        return feed_zeros(transpose_rows(copier, rows), following);
    rs_rows strides = *rows;
    strides.bytes = copier->loop ? rows->bytes - rows->bytes % copier->stride : 0;
    uint32_t term = strides.bytes > 0 ? copy_strides(copier, &strides) : 0;
    term = feed_zeros(term, rows->bytes - strides.bytes) ^ copy_ends(rows, strides.bytes);
    return feed_zeros(term, following);
}

uint32_t rs_crc32_copy(const rs_rows *rows, uint64_t following) {
    return rs_crc32_copy_with(best_copier(), rows, following);
}

bool rs_crc32_copies_in_one_pass(size_t row_bytes) {
    const rs_crc_copier *copier = best_copier();
    return copier->loop && row_bytes % copier->stride == 0;
}
