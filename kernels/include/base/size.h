/* 64-bit sizes and shapes. Whatever comes from a file goes through the checked operations. */
#ifndef RS_BASE_SIZE_H
#define RS_BASE_SIZE_H

#include <stdbool.h>
#include <stdint.h>

#define RS_KIB (UINT64_C(1) << 10)
#define RS_MIB (UINT64_C(1) << 20)
#define RS_GIB (UINT64_C(1) << 30)

#define RS_MAX_DIMS 8
/* Far above any tensor, and low enough that sums of byte counts cannot overflow. */
#define RS_MAX_ELEMENTS (UINT64_C(1) << 44)

/* Both return false on overflow. */
static inline bool rs_add_u64(uint64_t *sum, uint64_t a, uint64_t b) {
    return !__builtin_add_overflow(a, b, sum);
}

static inline bool rs_mul_u64(uint64_t *product, uint64_t a, uint64_t b) {
    return !__builtin_mul_overflow(a, b, product);
}

static inline uint64_t rs_min(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t rs_max(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static inline uint64_t rs_divide_up(uint64_t value, uint64_t divisor) {
    return value / divisor + (value % divisor != 0);
}

static inline uint64_t rs_round_up(uint64_t value, uint64_t multiple) {
    return rs_divide_up(value, multiple) * multiple;
}

/* The three-way comparison that qsort wants. */
static inline int rs_compare_u64(uint64_t a, uint64_t b) {
    return (a > b) - (a < b);
}

typedef struct rs_shape {
    int ndim;
    uint64_t dims[RS_MAX_DIMS];
} rs_shape;

/* Appends an axis. False if the shape would pass RS_MAX_DIMS or RS_MAX_ELEMENTS (empty axes count
 * as 1 there), so a shape built this way needs no further overflow checks. */
bool rs_shape_push(rs_shape *shape, uint64_t dim);
uint64_t rs_shape_elements(const rs_shape *shape);
bool rs_shape_equal(const rs_shape *a, const rs_shape *b);

/* Short texts for messages, returned by value: printf("%s", rs_shape_label(&shape).text). */
typedef struct rs_label {
    char text[192];
} rs_label;

rs_label rs_shape_label(const rs_shape *shape); /* "[42, 24]" */
rs_label rs_bytes_label(uint64_t bytes);        /* "1.5 GiB" */

#endif
