#include "base/map.h"

#include <string.h>

typedef struct rs_map_entry {
    const char *name;
    size_t index;
} rs_map_entry;

uint64_t rs_hash_name(const char *name) {
    uint64_t hash = UINT64_C(0xCBF29CE484222325);
    for (; *name; name++)
        hash = (hash ^ (unsigned char)*name) * UINT64_C(0x100000001B3);
    return hash;
}

/* The entry that has the name, or the free one where it belongs. */
static rs_map_entry *find(const rs_map *map, const char *name) {
    for (size_t at = rs_hash_name(name) >> 16;; at++) {
        rs_map_entry *entry = &map->entries[at & (map->capacity - 1)];
        if (!entry->name || strcmp(entry->name, name) == 0)
            return entry;
    }
}

size_t rs_map_get(const rs_map *map, const char *name) {
    if (map->count == 0)
        return RS_NONE;
    const rs_map_entry *entry = find(map, name);
    return entry->name ? entry->index : RS_NONE;
}

static rs_status grow(rs_map *map, rs_arena *arena, rs_error *err) {
    rs_map larger = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 16};
    RS_NEW(larger.entries, larger.capacity, arena, err);
    for (size_t i = 0; i < map->capacity; i++)
        if (map->entries[i].name)
            *find(&larger, map->entries[i].name) = map->entries[i];
    *map = larger;
    return RS_OK;
}

rs_status rs_map_put(rs_map *map, const char *name, size_t index, rs_arena *arena, rs_error *err) {
    if (2 * map->count >= map->capacity)
        RS_TRY(grow(map, arena, err));
    rs_map_entry *entry = find(map, name);
    map->count += entry->name == NULL;
    *entry = (rs_map_entry){.name = name, .index = index};
    return RS_OK;
}
