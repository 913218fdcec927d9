/* A hash table from names to indices. */
#ifndef RS_BASE_MAP_H
#define RS_BASE_MAP_H

#include "base/arena.h"

#define RS_NONE SIZE_MAX /* no index */

/* Zero-initialised is empty. Names are borrowed. */
typedef struct rs_map {
    struct rs_map_entry *entries;
    size_t count;
    size_t capacity; /* a power of two */
} rs_map;

/* RS_NONE if the name is absent. */
size_t rs_map_get(const rs_map *map, const char *name);
/* Adds the name, or replaces its index. */
rs_status rs_map_put(rs_map *map, const char *name, size_t index, rs_arena *arena, rs_error *err);

/* FNV-1a. Fingerprints and synthetic values depend on it, so it cannot change. */
uint64_t rs_hash_name(const char *name);

#endif
