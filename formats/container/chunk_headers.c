#include "chunk_headers.h"

#include "base/parallel.h"
#include "store/checksums.h"
#include "store/held.h"

/* All of an archive but its tensor usually lies within this many bytes of its two ends. */
#define END_BYTES (2 * RS_KIB)
#define CHUNKS_PER_BATCH 16384
#define CHUNKS_PER_RUN 128
#define LARGEST_SMALL_CHUNK (16 * RS_KIB)
#define MOST_SMALL_BYTES (32 * RS_MIB)

typedef struct rs_chunk_header {
    rs_torch_tensor tensor;
    rs_gap storage;
    uint32_t crc; /* of the storage; 0 if it is not known */
    bool is_known;
    bool is_skipped; /* it is taken to be as the one before it */
} header;

typedef const rs_state_chunk *listed_chunk;

/* Chunks in the order of their files and offsets, cut into runs of one file. */
typedef struct chunk_list {
    const rs_metadata *metadata;
    RS_ARRAY(listed_chunk) chunks;
    rs_indices runs; /* the first chunk of each, then the count of chunks */
    _Atomic int64_t room;
} chunk_list;

static size_t threads_for(const chunk_list *list) {
    return rs_header_threads(list->metadata->files.items[0]->disk);
}

static int by_place(const void *left, const void *right) {
    const rs_state_chunk *a = *(const listed_chunk *)left;
    const rs_state_chunk *b = *(const listed_chunk *)right;
    return a->file != b->file ? rs_compare_u64(a->file, b->file)
                              : rs_compare_u64(a->range.offset, b->range.offset);
}

static rs_status cut_into_runs(chunk_list *list, size_t longest, rs_arena *arena, rs_error *err) {
    const listed_chunk *chunks = list->chunks.items;
    rs_sort((void *)list->chunks.items, list->chunks.count, sizeof(listed_chunk), by_place);
    for (size_t i = 0, first = 0; i < list->chunks.count; i++) {
        if (i > 0 && i - first < longest && chunks[i]->file == chunks[first]->file)
            continue;
        first = i;
        RS_PUSH(list->runs, first, arena, err);
    }
    RS_PUSH(list->runs, list->chunks.count, arena, err);
    return RS_OK;
}

/* ---- Tensors. ---- */

static rs_status parse_header(const rs_state_chunk *chunk, rs_file *view, rs_arena *scratch,
                              rs_error *err) {
    rs_torch_archive archive;
    header *h = chunk->header;
    RS_TRY(rs_torch_load_range(&archive, view, chunk->range, scratch, err));
    RS_TRY(rs_torch_tensor_of(&h->tensor, &archive, archive.root, "", err));
    size_t storages = 0;
    RS_EACH (entry, archive.zip.entries) {
        if (!strstr(entry->name, "/data/"))
            continue;
        storages++;
        h->storage = entry->bytes;
        h->crc = entry->crc;
    }
    h->tensor.file = chunk->file;
    h->is_known = storages == 1;
    return RS_OK;
}

/* The end of one archive and the start of the next take one read. */
static rs_status parse_run(const chunk_list *list, size_t index, rs_arena *scratch, rs_error *err) {
    const listed_chunk *first = &list->chunks.items[list->runs.items[index]];
    size_t count = list->runs.items[index + 1] - list->runs.items[index];
    rs_gap ends[2 * CHUNKS_PER_RUN];
    rs_file *view;
    for (size_t i = 0; i < count; i++) {
        rs_gap range = first[i]->range;
        uint64_t size = rs_min(range.size, END_BYTES);
        ends[2 * i] = (rs_gap){.offset = range.offset, .size = size};
        ends[2 * i + 1] = (rs_gap){.offset = range.offset + range.size - size, .size = size};
    }
    RS_TRY(rs_file_view(&view, list->metadata->files.items[first[0]->file],
                        (rs_hold_limits){.threads = 1}, scratch, err));
    RS_TRY(rs_file_hold(view, ends, 2 * count, err));
    for (size_t i = 0; i < count; i++)
        RS_TRY_IN_SCRATCH(archive, parse_header(first[i], view, &archive, err));
    return RS_OK;
}

/* The reader meets a failure again if it needs that chunk. */
static rs_status try_run(void *state, size_t index, rs_error *err) {
    rs_arena scratch = {0};
    parse_run(state, index, &scratch, err);
    rs_arena_free(&scratch);
    return RS_OK;
}

/* The sizes that .metadata records for a chunk; false unless it lists them in the chunks' order. */
static bool recorded_sizes(rs_shape *out, const rs_state_entry *entry, size_t index) {
    const rs_py *record = rs_py_at(rs_py_get(entry->record, "chunks"), index);
    rs_shape origin = {0};
    return rs_py_shape(&origin, rs_py_get(record, "offsets")) &&
           memcmp(origin.dims, entry->chunks.items[index].origin, sizeof origin.dims) == 0 &&
           rs_py_shape(out, rs_py_get(record, "sizes"));
}

/* Whether a chunk's header is not needed, since no tensor will be read and the chunk before it has
 * the same sizes and length. */
static bool repeats_previous(const rs_state_tree *tree, const rs_state_entry *entry, size_t index) {
    const rs_state_chunk *chunk = &entry->chunks.items[index];
    rs_shape sizes[2];
    return tree->skips_like_chunks && index > 0 && chunk->range.size == chunk[-1].range.size &&
           rs_shape_elements(&entry->shape) > 1 && recorded_sizes(&sizes[0], entry, index) &&
           recorded_sizes(&sizes[1], entry, index - 1) && rs_shape_equal(&sizes[0], &sizes[1]);
}

static void fill_skipped(const rs_state_entry *entry) {
    RS_EACH (chunk, entry->chunks) {
        header *h = chunk->header;
        if (!h->is_skipped || !chunk[-1].header->is_known)
            continue;
        h->is_known = true;
        h->tensor = chunk[-1].header->tensor;
        h->tensor.file = chunk->file;
        h->tensor.offset += chunk->range.offset - chunk[-1].range.offset;
    }
}

/* Reads the headers of an entry, and of enough later ones to keep the threads busy. */
static rs_status read_batch(const rs_state_tree *tree, size_t first, rs_arena *scratch,
                            rs_error *err) {
    chunk_list list = {.metadata = tree->metadata};
    rs_indices entries = {0};
    for (size_t i = first; i < tree->entries.count && list.chunks.count < CHUNKS_PER_BATCH; i++) {
        const rs_state_entry *entry = &tree->entries.items[i];
        header *headers;
        if (!entry->record || !entry->is_tensor || entry->chunks.count == 0 ||
            entry->chunks.items[0].header)
            continue;
        RS_NEW(headers, entry->chunks.count, tree->header_arena, err);
        RS_PUSH(entries, i, scratch, err);
        for (size_t j = 0; j < entry->chunks.count; j++) {
            entry->chunks.items[j].header = &headers[j];
            headers[j].is_skipped = repeats_previous(tree, entry, j);
            if (!headers[j].is_skipped)
                RS_PUSH(list.chunks, &entry->chunks.items[j], scratch, err);
        }
    }
    size_t longest = rs_min(list.chunks.count / threads_for(&list) + 1, CHUNKS_PER_RUN);
    RS_TRY(cut_into_runs(&list, longest, scratch, err));
    RS_TRY(rs_parallel(list.runs.count - 1, threads_for(&list), try_run, &list, err));
    RS_EACH (index, entries)
        fill_skipped(&tree->entries.items[*index]);
    return RS_OK;
}

rs_status rs_chunk_header(rs_torch_tensor *out, bool *is_known, const rs_state_tree *tree,
                          const rs_state_entry *entry, const rs_state_chunk *chunk, rs_error *err) {
    if (!chunk->header)
        RS_TRY_IN_SCRATCH(scratch,
                          read_batch(tree, rs_map_get(&tree->by_key, entry->key), &scratch, err));
    const header *h = chunk->header;
    *is_known = h && h->is_known;
    if (!*is_known)
        return RS_OK;
    *out = h->tensor;
    if (h->crc == 0)
        return RS_OK;
    return rs_checksums_expect(tree->metadata->files.items[chunk->file], h->storage.offset,
                               h->storage.size, h->crc, tree->metadata->arena, err);
}

/* ---- Small chunks. ---- */

typedef struct loan {
    rs_file *file;
    rs_file *view;
    rs_arena arena;
} loan;

typedef struct small_chunks {
    chunk_list list;
    loan *loans; /* (runs) */
} small_chunks;

static rs_status hold_run(small_chunks *s, size_t index, rs_arena *scratch, rs_error *err) {
    const chunk_list *list = &s->list;
    const listed_chunk *first = &list->chunks.items[list->runs.items[index]];
    size_t count = list->runs.items[index + 1] - list->runs.items[index];
    rs_hold_limits limits = {.threads = rs_max(threads_for(list) / (list->runs.count - 1), 1),
                             .room = &s->list.room};
    loan *l = &s->loans[index];
    rs_gap *ranges;
    RS_NEW(ranges, count, scratch, err);
    for (size_t i = 0; i < count; i++)
        ranges[i] = first[i]->range;
    l->file = list->metadata->files.items[first[0]->file];
    RS_TRY(rs_file_view(&l->view, l->file, limits, &l->arena, err));
    rs_file_borrow(l->file, l->view);
    return rs_file_hold(l->view, ranges, count, err);
}

static rs_status try_holding(void *state, size_t index, rs_error *err) {
    rs_arena scratch = {0};
    hold_run(state, index, &scratch, err);
    rs_arena_free(&scratch);
    return RS_OK;
}

static void end_loan(void *resource) {
    loan *l = resource;
    if (l->view)
        rs_file_give_back(l->file);
    rs_arena_free(&l->arena);
}

rs_status rs_hold_small_chunks(const rs_state_tree *tree, size_t first, rs_arena *scratch,
                               rs_error *err) {
    small_chunks s = {.list = {.metadata = tree->metadata, .room = MOST_SMALL_BYTES}};
    for (size_t i = first; i < tree->entries.count; i++) {
        const rs_state_entry *entry = &tree->entries.items[i];
        if (entry->chunks.count == 1 && entry->chunks.items[0].range.size <= LARGEST_SMALL_CHUNK &&
            (!entry->is_tensor || rs_shape_elements(&entry->shape) == 1))
            RS_PUSH(s.list.chunks, entry->chunks.items, scratch, err);
    }
    RS_TRY(cut_into_runs(&s.list, SIZE_MAX, scratch, err));
    RS_NEW(s.loans, s.list.runs.count, scratch, err);
    for (size_t i = 0; i + 1 < s.list.runs.count; i++)
        RS_TRY(rs_arena_defer(scratch, end_loan, &s.loans[i], err));
    return rs_parallel(s.list.runs.count - 1, threads_for(&s.list), try_holding, &s, err);
}
