#include "base/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Larger requests get a block of their own, which growing can give back. Under AddressSanitizer
 * every request does, so that overruns are seen. */
#ifndef __has_feature /* how clang tells */
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define LARGEST_SHARED_REQUEST 1
#else
#define LARGEST_SHARED_REQUEST 8192
#endif
#define SHARED_BLOCK_BYTES 65536

typedef struct rs_arena_block {
    struct rs_arena_block *next;
    struct rs_arena_block *previous; /* NULL for the newest */
    alignas(max_align_t) char bytes[];
} rs_arena_block;

typedef struct rs_arena_cleanup {
    struct rs_arena_cleanup *next;
    void (*release)(void *);
    void *resource;
} rs_arena_cleanup;

void rs_arena_free(rs_arena *arena) {
    for (rs_arena_cleanup *cleanup = arena->cleanups; cleanup; cleanup = cleanup->next)
        cleanup->release(cleanup->resource);
    while (arena->blocks) {
        rs_arena_block *block = arena->blocks;
        arena->blocks = block->next;
        free(block);
    }
    *arena = (rs_arena){0};
}

static char *add_block(rs_arena *arena, size_t bytes) {
    rs_arena_block *block = calloc(1, sizeof *block + bytes);
    if (!block)
        return NULL;
    block->next = arena->blocks;
    if (block->next)
        block->next->previous = block;
    arena->blocks = block;
    arena->held_bytes += bytes;
    return block->bytes;
}

static void remove_block(rs_arena *arena, char *bytes, size_t size) {
    arena->held_bytes -= size;
    rs_arena_block *block = (rs_arena_block *)(bytes - offsetof(rs_arena_block, bytes));
    if (block->next)
        block->next->previous = block->previous;
    if (block->previous)
        block->previous->next = block->next;
    else
        arena->blocks = block->next;
    free(block);
}

void *rs_arena_alloc(rs_arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
        return NULL;
    if (bytes > LARGEST_SHARED_REQUEST)
        return add_block(arena, bytes);
    bytes = (bytes + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
    if (!arena->spare || bytes > arena->spare_bytes) {
        arena->spare = add_block(arena, SHARED_BLOCK_BYTES);
        arena->spare_bytes = SHARED_BLOCK_BYTES;
        if (!arena->spare)
            return NULL;
    }
    char *memory = arena->spare;
    arena->spare += bytes;
    arena->spare_bytes -= bytes;
    return memory;
}

void *rs_arena_grow(rs_arena *arena, void *items, size_t *capacity, size_t needed, size_t size) {
    if (items && needed <= *capacity)
        return items;
    size_t grown = needed > 2 * *capacity ? needed : 2 * *capacity;
    void *larger = rs_arena_alloc(arena, grown, size);
    if (!larger)
        return NULL;
    if (items) {
        memcpy(larger, items, *capacity * size);
        if (*capacity * size > LARGEST_SHARED_REQUEST)
            remove_block(arena, items, *capacity * size);
    }
    *capacity = grown;
    return larger;
}

rs_status rs_arena_defer(rs_arena *arena, void (*release)(void *), void *resource, rs_error *err) {
    rs_arena_cleanup *cleanup = rs_arena_alloc(arena, 1, sizeof *cleanup);
    if (!cleanup) {
        release(resource);
        return rs_out_of_memory(err);
    }
    *cleanup =
        (rs_arena_cleanup){.next = arena->cleanups, .release = release, .resource = resource};
    arena->cleanups = cleanup;
    return RS_OK;
}

rs_status rs_arena_printf(const char **out, rs_arena *arena, rs_error *err, const char *format,
                          ...) {
    va_list args;
    va_start(args, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, args) + 1;
    va_end(args);
    char *text;
    RS_NEW(text, bytes, arena, err);
    va_start(args, format);
    vsnprintf(text, bytes, format, args);
    va_end(args);
    *out = text;
    return RS_OK;
}

void rs_sort(void *items, size_t count, size_t size, int (*compare)(const void *, const void *)) {
    if (count > 1)
        qsort(items, count, size, compare);
}
