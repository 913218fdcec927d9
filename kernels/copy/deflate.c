/* A plane of exponents has a few frequent bytes but no repeated strings, and one of low fraction
 * bits is noise. So each plane gets a Huffman code of its own or is stored, and nothing is searched
 * for but long runs. RFC 1950 and 1951 have the format. */
#include "copy/deflate.h"

#include "portable.h"

#include <stdlib.h>

#ifdef RS_HAVE_ISAL
#include <isa-l/igzip_lib.h>
#else
#include <zlib.h>
#endif

#define ZLIB_HEADER 0x0178
#define LONGEST_STORED 65535
#define STORED_BLOCK 0
#define DYNAMIC_BLOCK 2
#define BYTE_VALUES 256
#define END_OF_BLOCK 256

/* A plane is taken in spans. One that repeats the byte before it is a match of that length at
 * distance 1: its symbol, 3 extra bits for 64 - 59, and the distance's code, which is one 0 bit. */
#define SPAN 64
#define RUN_SYMBOL 276
#define RUN_SUFFIX 5
#define RUN_SUFFIX_BITS 4
#define SYMBOLS (RUN_SYMBOL + 1)
#define DISTANCES 2

#define LONGEST_CODE 14 /* so that four fit a word, beside the 7 bits that may be pending */
#define HEADER_BITS (3 + 14 + 19 * 3 + 4 * (SYMBOLS + DISTANCES))
#define SAMPLED_EVERY 17 /* spans; a prime, so that all of a chunk's columns are seen */

/* ---- Bits, from the low end of each byte. ---- */

typedef struct bit_writer {
    char *next;
    uint64_t pending;
    unsigned count; /* of pending bits */
} bit_writer;

RS_INLINE void append(bit_writer *w, uint64_t bits, unsigned count) {
    w->pending |= bits << w->count;
    w->count += count;
}

/* Stores a whole word, and advances by the complete bytes. */
RS_INLINE void flush(bit_writer *w) {
    memcpy(w->next, &w->pending, sizeof w->pending);
    w->next += w->count / 8;
    w->pending >>= w->count / 8 * 8;
    w->count %= 8;
}

static void put(bit_writer *w, uint64_t bits, unsigned count) {
    append(w, bits, count);
    flush(w);
}

static void end_byte(bit_writer *w) {
    put(w, 0, -w->count % 8);
}

/* Huffman codes alone are written from their high end. */
static unsigned reversed(unsigned code, unsigned length) {
    unsigned result = 0;
    for (unsigned bit = 0; bit < length; bit++)
        result = result << 1 | (code >> bit & 1);
    return result;
}

/* ---- Counting. ---- */

RS_INLINE bool is_run(const uint8_t *plane, size_t at, size_t size) {
    const char *span = (const char *)plane + at;
    return at > 0 && size - at >= SPAN && rs_load_bits(span, 8) == rs_load_bits(span - 1, 8) &&
           memcmp(span, span - 1, SPAN) == 0;
}

/* Whether two bytes of a sample are hardly more often equal than random ones. A code could then
 * save about a hundredth at most. */
static bool is_noise(const uint8_t *plane, size_t size) {
    uint32_t counts[BYTE_VALUES] = {0};
    uint64_t sampled = 0;
    uint64_t equal_pairs = 0;
    for (size_t at = 0; at + SPAN <= size; at += (size_t)SAMPLED_EVERY * SPAN, sampled += SPAN)
        for (size_t i = 0; i < SPAN; i++)
            equal_pairs += counts[plane[at + i]]++;
    return equal_pairs * BYTE_VALUES * 2 < sampled * sampled / 16 * 17;
}

/* Four tables, because increments of one counter wait for each other. */
static void count_symbols(uint64_t *counts, const uint8_t *plane, size_t size) {
    uint32_t tables[4][BYTE_VALUES + 8] = {0};
    size_t at = 0;
    for (; at + SPAN <= size; at += SPAN) {
        if (is_run(plane, at, size)) {
            counts[RUN_SYMBOL]++;
            continue;
        }
#pragma GCC unroll 16
        for (size_t i = 0; i < SPAN; i++)
            tables[i % 4][plane[at + i]]++;
    }
    for (; at < size; at++)
        counts[plane[at]]++;
    for (size_t i = 0; i < BYTE_VALUES; i++)
        counts[i] += (uint64_t)tables[0][i] + tables[1][i] + tables[2][i] + tables[3][i];
    counts[END_OF_BLOCK] = 1;
}

/* ---- Codes. ---- */

typedef struct huffman_code {
    uint8_t lengths[SYMBOLS];
    uint16_t bits[SYMBOLS];
} huffman_code;

typedef struct tree_node {
    uint64_t weight;
    uint16_t symbol; /* of a leaf */
    uint16_t parent;
    uint16_t depth;
} tree_node;

static int by_weight(const void *left, const void *right) {
    const tree_node *a = left;
    const tree_node *b = right;
    return a->weight != b->weight ? rs_compare_u64(a->weight, b->weight) : a->symbol - b->symbol;
}

/* Builds Huffman's tree behind two or more sorted leaves, and returns its height. New nodes come in
 * order of weight too, so the lightest is always the next leaf or the next of them. */
static unsigned grow_tree(tree_node *nodes, size_t leaves) {
    size_t root = 2 * leaves - 2;
    unsigned height = 0;
    for (size_t made = leaves, leaf = 0, inner = leaves; made <= root; made++) {
        nodes[made] = (tree_node){0};
        for (int child = 0; child < 2; child++) {
            bool takes_leaf =
                leaf < leaves && (inner == made || nodes[leaf].weight <= nodes[inner].weight);
            tree_node *lightest = &nodes[takes_leaf ? leaf++ : inner++];
            lightest->parent = made;
            nodes[made].weight += lightest->weight;
        }
    }
    for (size_t i = root; i-- > 0;) {
        nodes[i].depth = nodes[nodes[i].parent].depth + 1;
        height = rs_max(height, nodes[i].depth);
    }
    return height;
}

/* Rare symbols are given more weight until no code is too long. */
static void make_code(huffman_code *code, const uint64_t *counts) {
    tree_node nodes[2 * SYMBOLS];
    size_t leaves = 0;
    for (size_t symbol = 0; symbol < SYMBOLS; symbol++)
        if (counts[symbol] > 0)
            nodes[leaves++] = (tree_node){.weight = counts[symbol], .symbol = symbol};
    qsort(nodes, leaves, sizeof *nodes, by_weight);
    for (uint64_t least = 4; grow_tree(nodes, leaves) > LONGEST_CODE; least *= 2)
        for (size_t i = 0; i < leaves; i++)
            nodes[i].weight = rs_max(nodes[i].weight, least);

    unsigned next_codes[LONGEST_CODE + 2] = {0};
    for (size_t i = 0; i < leaves; i++) {
        code->lengths[nodes[i].symbol] = nodes[i].depth;
        next_codes[nodes[i].depth + 1]++;
    }
    for (size_t length = 1; length <= LONGEST_CODE; length++)
        next_codes[length] = 2 * (next_codes[length] + next_codes[length - 1]);
    for (size_t symbol = 0; symbol < SYMBOLS; symbol++)
        code->bits[symbol] = reversed(next_codes[code->lengths[symbol]]++, code->lengths[symbol]);
}

static uint64_t coded_bits(const huffman_code *code, const uint64_t *counts) {
    uint64_t bits = HEADER_BITS + counts[RUN_SYMBOL] * RUN_SUFFIX_BITS;
    for (size_t symbol = 0; symbol < SYMBOLS; symbol++)
        bits += counts[symbol] * code->lengths[symbol];
    return bits;
}

/* ---- Blocks. ---- */

/* The code of the code's lengths gives 4 bits to each of 0 to 15, and none to the three repeats
 * that the format lists first. */
static void put_header(bit_writer *w, const huffman_code *code, bool is_last) {
    put(w, DYNAMIC_BLOCK << 1 | is_last, 3);
    put(w, SYMBOLS - 257, 5);
    put(w, DISTANCES - 1, 5);
    put(w, 19 - 4, 4);
    for (int i = 0; i < 19; i++)
        put(w, i < 3 ? 0 : 4, 3);
    for (size_t i = 0; i < SYMBOLS + DISTANCES; i++)
        put(w, reversed(i < SYMBOLS ? code->lengths[i] : 1, 4), 4);
}

/* The writer is a copy, so that it stays in registers. Four codes are joined before they are
 * appended, which shortens the chain of operations that wait for each other. */
static bit_writer put_symbols(bit_writer w, const huffman_code *code, const uint8_t *plane,
                              size_t size) {
    size_t at = 0;
    for (; at + SPAN <= size; at += SPAN) {
        if (is_run(plane, at, size)) {
            append(&w, code->bits[RUN_SYMBOL], code->lengths[RUN_SYMBOL]);
            append(&w, RUN_SUFFIX, RUN_SUFFIX_BITS);
            flush(&w);
            continue;
        }
        for (const uint8_t *four = plane + at; four < plane + at + SPAN; four += 4) {
            uint64_t bits = 0;
            unsigned count = 0;
#pragma GCC unroll 4
            for (int i = 3; i >= 0; i--) {
                bits = bits << code->lengths[four[i]] | code->bits[four[i]];
                count += code->lengths[four[i]];
            }
            append(&w, bits, count);
            flush(&w);
        }
    }
    for (; at <= size; at++) {
        size_t symbol = at < size ? plane[at] : END_OF_BLOCK;
        append(&w, code->bits[symbol], code->lengths[symbol]);
        flush(&w);
    }
    return w;
}

static void put_stored(bit_writer *w, const uint8_t *plane, size_t size, bool is_last) {
    for (size_t at = 0; at < size; at += LONGEST_STORED) {
        size_t length = rs_min(size - at, LONGEST_STORED);
        put(w, STORED_BLOCK << 1 | (is_last && at + length == size), 3);
        end_byte(w);
        put(w, (length ^ LONGEST_STORED) << 16 | length, 32);
        memcpy(w->next, plane + at, length);
        w->next += length;
    }
}

static void put_plane(bit_writer *w, const uint8_t *plane, size_t size, bool is_last) {
    uint64_t counts[SYMBOLS] = {0};
    huffman_code code = {0};
    bool is_coded = !is_noise(plane, size);
    if (is_coded) {
        count_symbols(counts, plane, size);
        make_code(&code, counts);
        is_coded = coded_bits(&code, counts) / 8 < size;
    }
    if (!is_coded) {
        put_stored(w, plane, size, is_last);
        return;
    }
    put_header(w, &code, is_last);
    *w = put_symbols(*w, &code, plane, size);
}

size_t rs_deflate_planes(char *dst, const char *planes, size_t count, size_t plane_bytes) {
    const uint8_t *bytes = (const uint8_t *)planes;
    bit_writer w = {.next = dst};
    put(&w, ZLIB_HEADER, 16);
    for (size_t i = 0; i < count; i++)
        put_plane(&w, bytes + i * plane_bytes, plane_bytes, i + 1 == count);
    end_byte(&w);
#ifdef RS_HAVE_ISAL
    uint32_t adler = isal_adler32(1, bytes, count * plane_bytes);
#else
    uint32_t adler = adler32_z(1, bytes, count * plane_bytes);
#endif
    put(&w, __builtin_bswap32(adler), 32);
    return w.next - dst;
}
