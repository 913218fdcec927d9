#include "holders.h"

#include <ctype.h>
#include <stdlib.h>

/* A rank writes a few files: weights, masters, moments. More are named after something else. */
#define MOST_KINDS 4
#define SEVERAL_CELLS (-1)

typedef struct holder_file {
    size_t file;
    const char *name;
    const char *kind; /* its name without digits */
    int cell;
} holder_file;

typedef RS_ARRAY(holder_file) holder_files;

const char *rs_short_file_name(const rs_metadata *metadata, size_t file) {
    const char *path = metadata->files.items[file]->path;
    const char *rest = rs_starts_with(path, metadata->path) ? path + strlen(metadata->path) : "";
    return rest[0] == '/' ? rest + 1 : path;
}

static rs_status add_file(holder_files *list, holder_file entry, rs_arena *arena, rs_error *err) {
    char *kind;
    RS_NEW(kind, strlen(entry.name) + 1, arena, err);
    entry.kind = kind;
    for (const char *at = entry.name; *at; at++)
        if (!isdigit((unsigned char)*at))
            *kind++ = *at;
    RS_PUSH(*list, entry, arena, err);
    return RS_OK;
}

/* Leaves each file's place in the list in `of_file`. */
static rs_status list_files(holder_files *list, size_t *of_file, const rs_metadata *metadata,
                            rs_arena *arena, rs_error *err) {
    const rs_layout *layout = &metadata->layout;
    RS_EACH_EXTENT (extent, metadata->extents) {
        int cell = rs_cell_index(&layout->topology, layout->shards.items[extent->shard].cell);
        if (of_file[extent->file] == RS_NONE) {
            holder_file entry = {.file = extent->file,
                                 .name = rs_short_file_name(metadata, extent->file),
                                 .cell = cell};
            of_file[extent->file] = list->count;
            RS_TRY(add_file(list, entry, arena, err));
        } else if (list->items && list->items[of_file[extent->file]].cell != cell) {
            list->items[of_file[extent->file]].cell = SEVERAL_CELLS;
        }
    }
    return RS_OK;
}

static int by_name(const void *left, const void *right) {
    return strverscmp(((const holder_file *)left)->name, ((const holder_file *)right)->name);
}

static int by_kind_and_cell(const holder_file *a, const holder_file *b) {
    return rs_same(a->kind, b->kind) ? a->cell - b->cell : strcmp(a->kind, b->kind);
}

static int by_kind_cell_and_name(const void *left, const void *right) {
    int order = by_kind_and_cell(left, right);
    return order ? order : by_name(left, right);
}

/* Assigns a cell's files of one kind to sharding ranks. Either their names give the rank, or each
 * rank has one, or rank 0 writes for all. */
static bool assign_sharding_ranks(size_t *of_file, const holder_file *files, size_t count,
                                  size_t sharding) {
    for (size_t i = 0; i < count; i++) {
        const char *word = strstr(files[i].name, "shard");
        const char *digits = word ? word + strlen("shard") : "";
        bool is_named = isdigit((unsigned char)*digits);
        size_t rank = is_named ? strtoul(digits, NULL, 10) : i;
        if (files[i].cell == SEVERAL_CELLS || rank >= sharding ||
            !(is_named || count == 1 || count == sharding))
            return false;
        of_file[files[i].file] = files[i].cell * sharding + rank;
    }
    return true;
}

static bool assign_ranks(size_t *of_file, holder_files *list, size_t sharding) {
    int kinds = 0;
    RS_SORT(*list, by_kind_cell_and_name);
    for (size_t begin = 0, end = 0; begin < list->count; begin = end) {
        const holder_file *first = &list->items[begin];
        while (end < list->count && by_kind_and_cell(first, &list->items[end]) == 0)
            end++;
        kinds += begin == 0 || !rs_same(first[-1].kind, first->kind);
        if (kinds > MOST_KINDS || !assign_sharding_ranks(of_file, first, end - begin, sharding))
            return false;
    }
    return true;
}

rs_status rs_holders_find(rs_holders *out, const rs_metadata *metadata, rs_arena *arena,
                          rs_error *err) {
    const rs_topology *topology = &metadata->layout.topology;
    holder_files list = {0};
    RS_NEW(out->of_file, metadata->files.count, arena, err);
    for (size_t file = 0; file < metadata->files.count; file++)
        out->of_file[file] = RS_NONE;
    RS_TRY(list_files(&list, out->of_file, metadata, arena, err));
    out->are_ranks = assign_ranks(out->of_file, &list, topology->sharding);
    out->count = out->are_ranks ? (size_t)rs_cell_count(topology) * topology->sharding : list.count;
    if (out->are_ranks)
        return RS_OK;
    RS_SORT(list, by_name);
    RS_EACH (entry, list)
        out->of_file[entry->file] = entry - list.items;
    return RS_OK;
}
