#include "chunks.h"

#include "copy/deflate.h"

#include <zlib.h>

/* Square chunks give long runs both to a format that stores a matrix by rows, and to one that
 * stores it by columns. */
#define CHUNK_SIDE 256
#define CHUNK_ELEMENTS ((uint64_t)CHUNK_SIDE * CHUNK_SIDE)
#define FEWEST_ROWS_FOR_SQUARES 64

/* ---- Shapes. ---- */

/* Equal parts waste the least in the last one. */
static uint64_t even_part(uint64_t size, uint64_t most) {
    return rs_divide_up(size, rs_divide_up(size, most));
}

/* The smallest divisor of `size` that is at least `least`, or else `size`. */
static uint64_t divisor_from(uint64_t size, uint64_t least) {
    uint64_t parts = rs_max(size / least, 1);
    while (size % parts != 0)
        parts--;
    return size / parts;
}

rs_shape rs_h5_chunk_shape(const rs_shape *tensor) {
    rs_shape chunk = *tensor;
    uint64_t rows = rs_shape_rows(tensor);
    uint64_t wanted_cols = rows < FEWEST_ROWS_FOR_SQUARES ? CHUNK_ELEMENTS / rows : CHUNK_SIDE;
    uint64_t cols = 1;
    for (int axis = tensor->ndim - 1; axis > 0; axis--) {
        uint64_t wanted = rs_divide_up(wanted_cols, cols);
        chunk.dims[axis] = axis == 1 ? even_part(tensor->dims[axis], wanted)
                                     : divisor_from(tensor->dims[axis], wanted);
        cols *= chunk.dims[axis];
    }
    chunk.dims[0] = even_part(rows, rs_divide_up(CHUNK_ELEMENTS, cols));
    return chunk;
}

rs_grain rs_h5_grain(const rs_shape *tensor, const rs_shape *chunk) {
    int cut = tensor->ndim - 1;
    while (cut > 1 && chunk->dims[cut] == tensor->dims[cut])
        cut--;
    for (int axis = 1; axis < cut; axis++)
        if (chunk->dims[axis] != 1 || tensor->dims[cut] % chunk->dims[cut] != 0)
            return (rs_grain){0};
    return (rs_grain){.rows = rs_shape_rows(chunk), .cols = rs_shape_cols(chunk)};
}

/* ---- Fletcher-32, over big-endian 16-bit words. ---- */

#define MODULUS 65535
#define LANES UINT64_C(16)
#define MOST_ROUNDS 256 /* keeps a lane's sums within 32 bits */

typedef struct fletcher {
    uint64_t words;    /* their sum */
    uint64_t prefixes; /* the sum of that sum, after each word */
} fletcher;

/* Lanes are independent, so the inner loop becomes vector code. */
static void add_rounds(fletcher *sums, const char *bytes, uint64_t rounds) {
    uint32_t words[LANES] = {0};
    uint32_t prefixes[LANES] = {0};
    for (uint64_t round = 0; round < rounds; round++) {
#pragma GCC unroll 1
        for (uint64_t lane = 0; lane < LANES; lane++) {
            uint16_t word;
            memcpy(&word, bytes + 2 * (round * LANES + lane), sizeof word);
            words[lane] += word;
            prefixes[lane] += words[lane];
        }
    }
    sums->prefixes += rounds * LANES * sums->words;
    for (uint64_t lane = 0; lane < LANES; lane++) {
        sums->words += words[lane];
        sums->prefixes += LANES * prefixes[lane] - lane * words[lane];
    }
}

/* HDF5 carries end-around, so only a sum of zeros is 0. */
static uint64_t reduce(uint64_t sum) {
    return sum == 0 ? 0 : (sum - 1) % MODULUS + 1;
}

/* Modulo 65535, swapping a word's bytes multiplies it by 256, so that is done once at the end. */
static uint32_t fletcher32(const char *bytes, uint64_t size) {
    fletcher sums = {0};
    uint64_t at = 0;
    while (size - at >= 2 * LANES) {
        uint64_t rounds = rs_min((size - at) / (2 * LANES), MOST_ROUNDS);
        add_rounds(&sums, bytes + at, rounds);
        sums = (fletcher){.words = reduce(sums.words), .prefixes = reduce(sums.prefixes)};
        at += rounds * 2 * LANES;
    }
    for (; at < size; at += 2) {
        uint16_t word = 0;
        memcpy(&word, bytes + at, rs_min(size - at, sizeof word));
        sums.words += word;
        sums.prefixes += sums.words;
    }
    return (uint32_t)(reduce(sums.prefixes * 256) << 16 | reduce(sums.words * 256));
}

/* ---- Shuffle: the first bytes of all elements, then the second, and so on. ---- */

static inline void regroup(char *restrict to, const char *restrict from, uint64_t count,
                           uint64_t size, bool is_inverse) {
    for (uint64_t element = 0; element < count; element++) {
        for (uint64_t byte = 0; byte < size; byte++) {
            if (is_inverse)
                to[element * size + byte] = from[byte * count + element];
            else
                to[byte * count + element] = from[element * size + byte];
        }
    }
}

/* Constant sizes let the compiler use vectors. */
static void shuffle(char *to, const char *from, const rs_h5_coding *coding, bool is_inverse) {
    uint64_t count = coding->grain.rows * coding->grain.cols;
    uint64_t size = rs_dtype_size(coding->dtype);
    if (size == 4)
        regroup(to, from, count, 4, is_inverse);
    else if (size == 2)
        regroup(to, from, count, 2, is_inverse);
    else
        regroup(to, from, count, size, is_inverse);
}

/* ---- Chunks. ---- */

static rs_matrix grain_at(char *bytes, const rs_h5_coding *coding) {
    return rs_dense(bytes, coding->dtype, coding->grain.rows, coding->grain.cols);
}

/* We write shuffle and deflate together, or neither. */
void rs_h5_encode(rs_chunk *chunk, const rs_h5_coding *coding, char *scratch) {
    uint64_t size = rs_h5_chunk_bytes(coding);
    bool compresses = coding->filters & RS_H5_DEFLATE;
    rs_matrix plain = grain_at(compresses ? scratch : chunk->bytes, coding);
    if (rs_rect_area(chunk->rect) < plain.rows * plain.cols)
        memset(plain.data, 0, size);
    plain.rows = chunk->rect.rows;
    plain.cols = chunk->rect.cols;
    rs_matrix_copy(&plain, &chunk->values);
    chunk->size = size;
    if (compresses) {
        shuffle(scratch + size, scratch, coding, false);
        chunk->size = rs_deflate_planes(chunk->bytes, scratch + size, rs_dtype_size(coding->dtype),
                                        coding->grain.rows * coding->grain.cols);
    }
    if (coding->filters & RS_H5_FLETCHER32) {
        uint32_t checksum = fletcher32(chunk->bytes, chunk->size);
        memcpy(chunk->bytes + chunk->size, &checksum, RS_H5_CHECKSUM_BYTES);
        chunk->size += RS_H5_CHECKSUM_BYTES;
    }
}

static bool has_right_checksum(const char *bytes, uint64_t size) {
    if (size < RS_H5_CHECKSUM_BYTES)
        return false;
    uint32_t checksum = fletcher32(bytes, size - RS_H5_CHECKSUM_BYTES);
    return memcmp(bytes + size - RS_H5_CHECKSUM_BYTES, &checksum, RS_H5_CHECKSUM_BYTES) == 0;
}

rs_status rs_h5_decode(rs_matrix *out, char *bytes, uint64_t size, const rs_h5_coding *coding,
                       char *scratch, rs_error *err) {
    uint64_t expected = rs_h5_chunk_bytes(coding);
    if (coding->filters & RS_H5_FLETCHER32) {
        if (!has_right_checksum(bytes, size))
            return rs_fail(err, RS_ECORRUPT, "its checksum is wrong");
        size -= RS_H5_CHECKSUM_BYTES;
    }
    if (coding->filters & RS_H5_DEFLATE) {
        uLongf inflated = expected;
        int result = uncompress((Bytef *)scratch, &inflated, (Bytef *)bytes, size);
        if (result == Z_MEM_ERROR)
            return rs_out_of_memory(err);
        if (result != Z_OK)
            return rs_fail(err, RS_ECORRUPT, "zlib cannot expand it");
        bytes = scratch;
        size = inflated;
    }
    if (size != expected)
        return rs_fail(err, RS_ECORRUPT, "it has %" PRIu64 " bytes, not %" PRIu64, size, expected);
    if (coding->filters & RS_H5_SHUFFLE) {
        shuffle(scratch + expected, bytes, coding, true);
        bytes = scratch + expected;
    }
    *out = grain_at(bytes, coding);
    return RS_OK;
}
