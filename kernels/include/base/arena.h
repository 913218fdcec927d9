/* An arena owns memory and other resources, and frees them all at once. That lets any function
 * return at its first error without leaking. Not thread-safe. */
#ifndef RS_BASE_ARENA_H
#define RS_BASE_ARENA_H

#include "base/error.h"

/* Zero-initialised is empty. */
typedef struct rs_arena {
    struct rs_arena_block *blocks;
    struct rs_arena_cleanup *cleanups;
    char *spare; /* the unused end of the newest shared block */
    size_t spare_bytes;
    size_t held_bytes;
} rs_arena;

/* Runs the clean-ups, newest first, frees the memory, and leaves the arena empty. */
void rs_arena_free(rs_arena *arena);
/* Zeroed memory for `count` items, or NULL. */
void *rs_arena_alloc(rs_arena *arena, size_t count, size_t size);
/* Calls release(resource) when the arena is freed, or at once if that cannot be recorded. */
rs_status rs_arena_defer(rs_arena *arena, void (*release)(void *), void *resource, rs_error *err);
rs_status rs_arena_printf(const char **out, rs_arena *arena, rs_error *err, const char *format, ...)
    RS_PRINTF(4);
/* Storage for at least `needed` items that starts with the old ones, or NULL. */
void *rs_arena_grow(rs_arena *arena, void *items, size_t *capacity, size_t needed, size_t size);

/* RS_TRY for a call that uses `name`, an arena that lives only as long as the call. */
#define RS_TRY_IN_SCRATCH(name, call)                                                              \
    do {                                                                                           \
        rs_arena name = {0};                                                                       \
        rs_status rs_scratch_status = (call);                                                      \
        rs_arena_free(&(name));                                                                    \
        RS_TRY(rs_scratch_status);                                                                 \
    } while (0)

/* The macros below return from the calling function when memory runs out. */
#define RS_NEW(pointer, count, arena, err)                                                         \
    do {                                                                                           \
        (pointer) = rs_arena_alloc(arena, count, sizeof(__typeof__(*(pointer))));                  \
        if (!(pointer))                                                                            \
            return rs_out_of_memory(err);                                                          \
    } while (0)

/* A growing array in an arena. Zero-initialised is empty. Pushing moves the items. */
#define RS_ARRAY(type)                                                                             \
    struct {                                                                                       \
        __typeof__(type) *items;                                                                   \
        size_t count;                                                                              \
        size_t capacity;                                                                           \
    }

#define RS_PUSH(array, value, arena, err)                                                          \
    do {                                                                                           \
        void *rs_push_items =                                                                      \
            rs_arena_grow(arena, (array).items, &(array).capacity, (array).count + 1,              \
                          sizeof(__typeof__(*(array).items)));                                     \
        if (!rs_push_items)                                                                        \
            return rs_out_of_memory(err);                                                          \
        (array).items = rs_push_items;                                                             \
        (array).items[(array).count] = (value);                                                    \
        (array).count++;                                                                           \
    } while (0)

/* Loops with `item` pointing at each element of anything that has `items` and `count`. */
#define RS_EACH(item, array)                                                                       \
    for (__typeof__(*(array).items) *(item) = (array).items;                                       \
         (item) && (item) != (array).items + (array).count; (item)++)

#define RS_SORT(array, compare)                                                                    \
    rs_sort((array).items, (array).count, sizeof(__typeof__(*(array).items)), compare)

/* qsort that accepts an empty array. */
void rs_sort(void *items, size_t count, size_t size, int (*compare)(const void *, const void *));

typedef RS_ARRAY(const char *) rs_names;
typedef RS_ARRAY(size_t) rs_indices;

#endif
