/* Sharding v1 with enable_stage1_tensor_fusion or enable_stage1_overlap. A rank packs its
 * parameters into flat buffers, and its optimizer knows only those. No file lists their contents,
 * so they are worked out as Paddle does it, and must then give each buffer's exact length. */
#include "hybrid.h"

#include <stdlib.h>

#define ALIGNMENT_BYTES 256
#define SAMPLE_ELEMENTS 16

/* A parameter that the rank owns. */
typedef struct candidate {
    size_t shard;
    uint64_t elements;
    int group; /* parameters of different groups never share a buffer */
} candidate;

typedef RS_ARRAY(candidate) candidates;

static int by_packing_order(const void *left, const void *right) {
    const candidate *a = left;
    const candidate *b = right;
    if (a->group != b->group)
        return a->group - b->group;
    int order = rs_compare_u64(b->elements, a->elements);
    return order ? order : rs_compare_u64(a->shard, b->shard);
}

static rs_dtype weight_dtype(const rs_metadata *metadata, size_t shard) {
    const rs_param *param = rs_shard_param(&metadata->layout.shards.items[shard], &metadata->model);
    return rs_param_has(param, RS_WEIGHT) ? param->slots[RS_WEIGHT].dtype : RS_BF16;
}

/* fp32 comes before 16 bits, split before whole, and with decay before without. The Trainer's own
 * optimizer exempts parameters by their names, and one with a job's own list exempts none. */
static rs_status list_candidates(candidates *out, rs_hybrid_reader *r, rs_cell cell, int rank,
                                 bool has_exemptions, rs_arena *arena) {
    rs_layout trial = r->metadata->layout;
    trial.topology.strategy = RS_V1;
    trial.variant.omits_frozen = false;
    RS_TRY(rs_layout_partition(&trial, &r->metadata->model, arena, r->err));
    rs_span shards = rs_layout_cell(&trial, cell);
    RS_EACH (owned, trial.flat_ranges) {
        const rs_shard *shard = &trial.shards.items[owned->shard];
        if (owned->rank != rank || owned->shard < shards.begin || owned->shard >= shards.end)
            continue;
        bool is_exempt =
            has_exemptions && (strstr(shard->name, "bias") || strstr(shard->name, "norm"));
        candidate found = {.shard = owned->shard, .elements = owned->length};
        found.group = 4 * (weight_dtype(r->metadata, owned->shard) != RS_F32) +
                      2 * !shard->is_split + is_exempt;
        RS_PUSH(*out, found, arena, r->err);
    }
    RS_SORT(*out, by_packing_order);
    return RS_OK;
}

/* Fills the buffers in order. The job's limit on their size shows in where each one ends. */
static rs_status pack(bool *fits, rs_hybrid_reader *r, size_t first, const candidates *all) {
    rs_fused_buffers *buffers = &r->buffers;
    size_t next = 0;
    *fits = true;
    for (size_t i = first; i < buffers->count && *fits; i++) {
        rs_fused_buffer *buffer = &buffers->items[i];
        uint64_t filled = 0;
        size_t start = next;
        buffer->members.count = 0;
        for (; filled < buffer->length && next < all->count &&
               all->items[next].group == all->items[start].group;
             next++) {
            rs_fused_member member = {.shard = all->items[next].shard, .begin = filled};
            size_t size = rs_dtype_size(weight_dtype(r->metadata, member.shard));
            RS_PUSH(buffer->members, member, r->metadata->arena, r->err);
            filled += rs_round_up(all->items[next].elements, ALIGNMENT_BYTES / size);
        }
        *fits = filled == buffer->length;
    }
    *fits &= next == all->count;
    return RS_OK;
}

/* Whether a member's first masters round to its weights, where both are stored. */
static rs_status check_member(bool *fits, rs_hybrid_reader *r, const rs_fused_member *member,
                              const rs_array *masters, rs_file *file) {
    const rs_metadata *metadata = r->metadata;
    RS_EACH (extent, metadata->extents) {
        if (extent->shard != member->shard || extent->slot != RS_WEIGHT || extent->begin != 0)
            continue;
        rs_dtype dtype = rs_extent_dtype(metadata, extent);
        uint64_t count = rs_min(extent->count, SAMPLE_ELEMENTS);
        float exact[SAMPLE_ELEMENTS];
        float rounded[SAMPLE_ELEMENTS];
        float stored[SAMPLE_ELEMENTS];
        if (!rs_dtype_is_castable(dtype))
            return RS_OK;
        RS_TRY(rs_file_read(exact, file, masters->offset + member->begin * sizeof *exact,
                            count * sizeof *exact, r->err));
        RS_TRY(rs_file_read(stored, metadata->files.items[extent->file], extent->offset,
                            count * rs_dtype_size(dtype), r->err));
        rs_matrix_copy(&(rs_matrix){(char *)rounded, dtype, 1, count, count, 1},
                       &(rs_matrix){(char *)exact, RS_F32, 1, count, count, 1});
        *fits &= memcmp((char *)rounded, (char *)stored, count * rs_dtype_size(dtype)) == 0;
        break;
    }
    return RS_OK;
}

static rs_status check_masters(bool *fits, rs_hybrid_reader *r, size_t first, const rs_py *top,
                               rs_file *file) {
    for (size_t i = first; i < r->buffers.count && *fits; i++) {
        const rs_fused_buffer *buffer = &r->buffers.items[i];
        const rs_py *value = rs_py_get(rs_py_get(top, RS_MASTERS_KEY), buffer->name);
        rs_array masters;
        if (!value || r->source->options->trusts_replicas ||
            rs_py_array(&masters, rs_py_tensor(value), r->err) != RS_OK ||
            masters.dtype != RS_F32 || rs_shape_elements(&masters.shape) != buffer->length)
            continue;
        RS_EACH (member, buffer->members)
            RS_TRY(check_member(fits, r, member, &masters, file));
    }
    return RS_OK;
}

static int by_number(const void *left, const void *right) {
    const char *a = ((const rs_fused_buffer *)left)->name + strlen(RS_BUFFER_PREFIX);
    const char *b = ((const rs_fused_buffer *)right)->name + strlen(RS_BUFFER_PREFIX);
    return rs_compare_u64(strtoull(a, NULL, 10), strtoull(b, NULL, 10));
}

/* Paddle numbers the buffers as it makes them. */
static rs_status list_buffers(rs_hybrid_reader *r, const rs_py *top, const rs_map *by_static,
                              rs_arena *scratch) {
    rs_fused_buffers found = {0};
    rs_fused_buffer buffer = {0};
    for (size_t i = 0; rs_py_key_at(top, i); i++) {
        const char *key = rs_py_string(rs_py_key_at(top, i));
        rs_array array;
        if (!key || !rs_starts_with(key, RS_BUFFER_PREFIX) || !rs_ends_with(key, "_moment1_0") ||
            rs_py_array(&array, rs_py_tensor(rs_py_at(top, i)), r->err) != RS_OK)
            continue;
        size_t digits = strspn(key + strlen(RS_BUFFER_PREFIX), "0123456789");
        RS_TRY(rs_arena_printf(&buffer.name, r->metadata->arena, r->err, "%.*s",
                               (int)(strlen(RS_BUFFER_PREFIX) + digits), key));
        buffer.length = rs_shape_elements(&array.shape);
        if (rs_map_get(by_static, buffer.name) == RS_NONE)
            RS_PUSH(found, buffer, scratch, r->err);
    }
    RS_SORT(found, by_number);
    RS_EACH (each, found)
        RS_PUSH(r->buffers, *each, r->metadata->arena, r->err);
    return RS_OK;
}

rs_status rs_fusion_find_buffers(rs_map *out, rs_hybrid_reader *r, const rs_py *top, rs_file *file,
                                 rs_cell cell, int rank, const rs_map *by_static, rs_arena *arena) {
    size_t first = r->buffers.count;
    bool fits = false;
    RS_TRY(list_buffers(r, top, by_static, arena));
    if (first == r->buffers.count)
        return RS_OK;
    r->kept->has_fused_buffers = true;
    for (int has_exemptions = 1; has_exemptions >= 0 && !fits; has_exemptions--) {
        candidates all = {0};
        RS_TRY(list_candidates(&all, r, cell, rank, has_exemptions, arena));
        RS_TRY(pack(&fits, r, first, &all));
        RS_TRY(check_masters(&fits, r, first, top, file));
    }
    if (!fits)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s keeps its state in fused buffers (enable_stage1_tensor_fusion) that do "
                       "not hold this rank's parameters in Paddle's usual order; the job groups "
                       "them in its own way, or the file is misnamed",
                       file->path);
    for (size_t i = first; i < r->buffers.count; i++)
        RS_TRY(rs_map_put(out, r->buffers.items[i].name, i, arena, r->err));
    return RS_OK;
}
