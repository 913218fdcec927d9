/* The distributed optimizer's flat buffers, which name no parameters. A rank's parameters lie in
 * them in the reverse of the order in which its model registered them. */
#include "buckets.h"

#include <stdio.h>
#include <stdlib.h>

#define PARAMETER_ALIGNMENT 64
#define LEAST_DEFAULT_BUCKET 40000000
#define DEFAULT_BUCKET_FOR_EACH_RANK 1000000
#define MOST_BUFFER_TYPES 4
#define GROUP "optimizer.distributed.dp_group_idx_"

/* ---- A rank's part of a shard. ---- */

/* Experts may have a degree of tensor parallelism of their own. */
static int tp_of(const rs_megatron_reader *r, bool is_expert) {
    int64_t own = rs_megatron_integer(r->args, "expert_tensor_parallel_size", 0);
    return is_expert && own > 0 && own <= RS_MAX_DEGREE ? (int)own : r->job.tp;
}

/* Only the local layers cut the down projections of multi-latent attention. */
static rs_megatron_split split_in_job(const rs_megatron_reader *r, size_t shard) {
    const rs_shard *whole = shard_at(r, shard);
    if (r->has_local_spec && (rs_ends_with(whole->name, ".linear_q_down_proj.weight") ||
                              rs_ends_with(whole->name, ".linear_kv_down_proj.weight")))
        return (rs_megatron_split){.axis = 0, .halves = 1};
    rs_megatron_split cut = rs_megatron_split_of(&r->recipes, whole);
    const rs_recipe *recipe = rs_layout_recipe(&r->metadata->layout, whole->name);
    if (cut.axis > 0 && whole->width == 0) /* it is one slice, if its recipe is a stack */
        cut.axis -= recipe->leading.ndim;
    return cut;
}

rs_status rs_megatron_local_shape(rs_shape *out, const rs_megatron_reader *r, size_t shard) {
    const rs_shard *whole = shard_at(r, shard);
    rs_megatron_split cut = split_in_job(r, shard);
    int tp = tp_of(r, is_of_expert(r, shard, ""));
    *out = whole->shape;
    if (tp > 1 && rs_shard_param(whole, &r->metadata->model)->is_opaque)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s holds each rank's part of '%s', and no rule says how it was cut; give "
                       "--config and --rules",
                       r->metadata->path, whole->name);
    if (cut.axis < 0)
        return RS_OK;
    if (tp > 1 && cut.axis > 0 && (cut.axis > 1 || whole->width))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s holds each rank's part of '%s', which is cut on axis %d; save with "
                       "--dist-ckpt-optim-fully-reshardable",
                       r->metadata->path, whole->name, cut.axis);
    if (out->dims[cut.axis] % ((uint64_t)tp * cut.halves) != 0)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: Megatron's tp %d does not divide '%s', of shape %s", r->metadata->path,
                       tp, whole->name, rs_shape_label(out).text);
    out->dims[cut.axis] /= tp;
    return RS_OK;
}

rs_status rs_megatron_place_local(rs_megatron_reader *r, int tp_rank, size_t shard, int slot,
                                  const rs_torch_tensor *tensor, uint64_t at, uint64_t begin,
                                  uint64_t count) {
    rs_shape whole = shard_at(r, shard)->shape;
    rs_megatron_split cut = split_in_job(r, shard);
    uint64_t ranks = tp_of(r, is_of_expert(r, shard, ""));
    if (cut.axis == 1 && ranks > 1) {
        uint64_t width = rs_shape_cols(&whole) / ranks;
        rs_rect columns = {.col = tp_rank * width, .rows = rs_shape_rows(&whole), .cols = width};
        RS_TRY(rs_torch_part(&shard, &r->placer, shard, columns, false, r->err));
    }
    if (cut.axis != 0 || ranks == 1)
        return rs_torch_place_flat(r->metadata, shard, slot, tensor, at, begin, count, r->err);
    uint64_t run = rs_shape_elements(&whole) / ranks / cut.halves;
    for (uint64_t done = 0; done < count;) {
        uint64_t local = begin + done;
        uint64_t part = rs_min(count - done, run - local % run);
        RS_TRY(rs_torch_place_flat(r->metadata, shard, slot, tensor, at + done,
                                   (local / run * ranks + tp_rank) * run + local % run, part,
                                   r->err));
        done += part;
    }
    return RS_OK;
}

/* ---- Fused parameters. Linear attention and Mamba save the parts of one under keys of their own,
 * such as "in_proj.weight.query". A rank's parameter has its rows of each part in turn. ---- */

/* One of the job's parameters, as a tensor-parallel rank has it. */
typedef struct local_param {
    const size_t *shards; /* several if it is fused */
    size_t count;
    uint64_t elements;
} local_param;

/* Takes the last parameter of the first `*left` shards. */
static rs_status take_last(local_param *out, const rs_megatron_reader *r, const rs_indices *shards,
                           size_t *left) {
    *out = (local_param){0};
    do {
        rs_shape shape;
        out->shards = &shards->items[--*left];
        RS_TRY(rs_megatron_local_shape(&shape, r, *out->shards));
        out->elements += rs_shape_elements(&shape);
        out->count++;
    } while (*left > 0 && rs_megatron_are_fused(r, *out->shards, shards->items[*left - 1]));
    return RS_OK;
}

/* As rs_megatron_place_local, for a range that may span several parts. */
static rs_status place_param(rs_megatron_reader *r, int tp_rank, const local_param *param, int slot,
                             const rs_torch_tensor *tensor, uint64_t at, uint64_t begin,
                             uint64_t count) {
    uint64_t start = 0;
    for (size_t i = 0; i < param->count; i++) {
        rs_shape shape;
        RS_TRY(rs_megatron_local_shape(&shape, r, param->shards[i]));
        uint64_t from = rs_max(begin, start);
        uint64_t to = rs_min(begin + count, start + rs_shape_elements(&shape));
        if (from < to)
            RS_TRY(rs_megatron_place_local(r, tp_rank, param->shards[i], slot, tensor,
                                           at + (from - begin), from - start, to - from));
        start += rs_shape_elements(&shape);
    }
    return RS_OK;
}

/* ---- dp_reshardable: a tensor for each bucket, with chunks for parameters and padding. ---- */

typedef struct bucket_reader {
    rs_megatron_reader *r;
    const rs_state_tree *dcp;
    int tp_rank;
    const rs_indices *shards;
    size_t left;       /* shards that no bucket has taken yet */
    const char *chain; /* what the keys of the first distributed optimizer start with */
    rs_names types;    /* what buckets' keys say of their types; none for dp_zero_gather_scatter */
} bucket_reader;

static int by_origin(const void *a, const void *b) {
    return rs_compare_u64(((const rs_state_chunk *)a)->origin[0],
                          ((const rs_state_chunk *)b)->origin[0]);
}

static rs_status fail_bucket(const bucket_reader *b, const char *key) {
    return rs_fail(
        b->r->err, RS_EUNSUPPORTED,
        "%s: '%s' does not hold the parameters that the job's arguments imply; the model "
        "may have frozen parameters or a layer spec of its own. Have Megatron save it "
        "with --dist-ckpt-optim-fully-reshardable",
        b->dcp->path, key);
}

/* Every parameter must start and end where chunks do. A bucket that a tied embedding closes ends
 * with a gap. */
static rs_status read_bucket(bucket_reader *b, const rs_state_entry *entry, int slot) {
    rs_megatron_reader *r = b->r;
    const rs_state_chunk *chunk = entry->chunks.items;
    const rs_state_chunk *end = chunk + entry->chunks.count;
    uint64_t length = entry->shape.dims[0];
    uint64_t at = 0;
    if (entry->shape.ndim != 1)
        return fail_bucket(b, entry->key);
    RS_TRY(rs_megatron_check_state_type(r, entry->key, slot, entry->dtype));
    RS_SORT(entry->chunks, by_origin);
    while (rs_round_up(at, PARAMETER_ALIGNMENT) < length && b->left > 0) {
        local_param param;
        RS_TRY(take_last(&param, r, b->shards, &b->left));
        uint64_t start = rs_round_up(at, PARAMETER_ALIGNMENT);
        uint64_t stop = start + param.elements;
        while (chunk < end && chunk->origin[0] < start)
            chunk++;
        for (at = start; at < stop; chunk++) {
            rs_torch_tensor stored;
            if (chunk == end || chunk->origin[0] != at)
                return fail_bucket(b, entry->key);
            RS_TRY(rs_state_tensor(&stored, b->dcp, entry, chunk, r->err));
            if (stored.shape.dims[0] > stop - at)
                return fail_bucket(b, entry->key);
            RS_TRY(place_param(r, b->tp_rank, &param, slot, &stored, 0, at - start,
                               stored.shape.dims[0]));
            at += stored.shape.dims[0];
        }
    }
    bool is_full = at == length || rs_round_up(at, PARAMETER_ALIGNMENT) == length;
    return is_full ? RS_OK : fail_bucket(b, entry->key);
}

/* What the keys have between "dtype_" and ".bucket_idx_" changed with checkpoint_version 3.1. */
static rs_status find_spelling(bucket_reader *b) {
    rs_megatron_reader *r = b->r;
    RS_EACH (entry, b->dcp->entries) {
        const char *group = strstr(entry->key, GROUP);
        const char *start = strstr(entry->key, ".dtype_");
        const char *end = start ? strstr(start, ".bucket_idx_") : NULL;
        if (group && !b->chain)
            RS_TRY(rs_arena_printf(&b->chain, r->scratch, r->err, "%.*s", (int)(group - entry->key),
                                   entry->key));
        bool is_new = group && end && b->types.count < MOST_BUFFER_TYPES;
        RS_EACH (known, b->types)
            is_new = is_new && strncmp(*known, start, end - start) != 0;
        if (!is_new)
            continue;
        RS_TRY(rs_arena_printf(&start, r->scratch, r->err, "%.*s", (int)(end - start), start));
        RS_PUSH(b->types, start, r->scratch, r->err);
    }
    return b->chain ? RS_OK : fail_bucket(b, "optimizer.distributed");
}

/* Experts with parallelism of their own have the second optimizer of a chain. */
static const char *chain_of(const bucket_reader *b, int optimizer) {
    return rs_megatron_optimizers(b->r) == 1 ? b->chain
           : optimizer == 0                  ? "chained_0."
                                             : "chained_1.";
}

static rs_status read_buffer(bucket_reader *b, const char *stem, int kind, size_t *buckets) {
    b->left = b->shards->count;
    for (size_t bucket = 0; b->left > 0; bucket++, ++*buckets) {
        const char *key;
        RS_TRY(rs_arena_printf(&key, b->r->scratch, b->r->err, "%s.bucket_idx_%zu.%s", stem, bucket,
                               rs_megatron_state_keys[kind]));
        const rs_state_entry *entry = rs_state_find(b->dcp, key);
        RS_TRY(entry ? read_bucket(b, entry, RS_MASTER + kind) : fail_bucket(b, key));
    }
    return RS_OK;
}

/* Without expert parallelism, only later releases give the experts an optimizer for their own TP
 * degree. */
static rs_status find_expert_buckets(rs_megatron_reader *r, const bucket_reader *b) {
    RS_EACH (recipe, r->recipes.list)
        r->has_frozen_experts |= recipe->expert == 0 && rs_megatron_is_frozen(r, recipe->name);
    if (r->recipes.experts == 0 || r->has_frozen_experts || r->job.ep > 1 ||
        tp_of(r, true) == r->job.tp)
        return RS_OK;
    bool has_first = false;
    bool has_second = false;
    RS_EACH (entry, b->dcp->entries) {
        has_first |= rs_starts_with(entry->key, "chained_0." GROUP);
        has_second |= rs_starts_with(entry->key, "chained_1." GROUP);
    }
    r->has_expert_buckets = has_first && has_second;
    if (!r->has_expert_buckets)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: buckets under an expert_tensor_parallel_size of its own are "
                       "read only if the experts have their own optimizer; have Megatron save it "
                       "with --dist-ckpt-optim-fully-reshardable",
                       r->metadata->path);
    return RS_OK;
}

static rs_status check_readable(const rs_megatron_reader *r) {
    if (r->metadata->model.family)
        return RS_OK;
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s: the optimizer's buckets name no parameters, so reading them needs the "
                   "model's --config, and --rules if its family is not built in; or have Megatron "
                   "save it with --dist-ckpt-optim-fully-reshardable",
                   r->metadata->path);
}

/* Each tensor-parallel rank saves its own chunk of the embedding, and each rank with parameters of
 * its own is a group. Only Transformer Engine's attention has an _extra_state. The buckets' sizes
 * and the masters then show whether this is right. */
rs_status rs_megatron_infer_job(rs_megatron_reader *r, const rs_state_tree *dcp) {
    const rs_state_entry *embedding = rs_state_find(dcp, RS_MEGATRON_EMBEDDING);
    uint64_t groups[RS_MEGATRON_MOST_OPTIMIZERS] = {0};
    uint64_t buffers = 1;
    r->has_local_spec = true;
    RS_EACH (entry, dcp->entries) {
        const char *group = strstr(entry->key, GROUP);
        const char *buffer = strstr(entry->key, ".gbuf_idx_");
        uint64_t *count = &groups[rs_starts_with(entry->key, "chained_1.")];
        r->has_local_spec &= !strstr(entry->key, "core_attention._extra_state");
        if (group)
            *count = rs_max(*count,
                            rs_min(strtoull(group + strlen(GROUP), NULL, 10), RS_MAX_DEGREE) + 1);
        if (buffer)
            buffers = rs_max(
                buffers,
                rs_min(strtoull(buffer + strlen(".gbuf_idx_"), NULL, 10), RS_MAX_DEGREE) + 1);
    }
    uint64_t dense = groups[0] ? groups[0] : groups[1];
    uint64_t tp = embedding ? embedding->chunks.count : 0;
    if (tp == 0 || dense == 0 || dense % tp != 0 || groups[1] % dense != 0)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has neither the job's args nor " RS_MEGATRON_RUN_CONFIG
                       ", and its files do not show the degrees that cut the optimizer's buckets",
                       r->metadata->path);
    r->job = rs_single_rank;
    r->job.tp = (int)tp;
    r->job.pp = (int)(dense / tp);
    r->job.vpp = r->job.pp > 1 ? (int)buffers : 1;
    r->job.ep = r->job.dp = (int)rs_max(groups[1] / dense, 1);
    return rs_topology_check(&r->job, r->err);
}

/* Each member of an optimizer's state_dict is an object, and so is the size of each bucket. */
static rs_status read_member(rs_megatron_reader *r, const rs_state_tree *dcp,
                             const rs_state_entry *entry) {
    const char *name = rs_megatron_unchained(entry->key);
    rs_megatron_member member = {.optimizer = rs_starts_with(entry->key, "chained_1.")};
    if (entry->is_tensor || !rs_starts_with(name, GROUP "0.") || strstr(name, "per_bucket_numel") ||
        strstr(name, ".param_state/"))
        return RS_OK;
    name += strlen(GROUP "0.");
    RS_TRY(rs_arena_printf(&member.key, r->scratch, r->err, "%.*s", (int)strcspn(name, "/"), name));
    RS_TRY(rs_state_open(&member.archive, dcp, entry, r->scratch, r->err));
    RS_PUSH(r->members, member, r->scratch, r->err);
    if (!rs_same(member.key, "optimizer"))
        return RS_OK;
    return rs_megatron_read_groups(r, &member.archive, rs_py_at(member.archive.root, 0));
}

static rs_status read_settings(rs_megatron_reader *r, const rs_state_tree *dcp, size_t buckets) {
    for (int optimizer = 0; optimizer < RS_MEGATRON_MOST_OPTIMIZERS; optimizer++)
        RS_EACH (entry, dcp->entries)
            if (rs_starts_with(entry->key, "chained_1.") == optimizer)
                RS_TRY(read_member(r, dcp, entry));
    RS_EACH (entry, dcp->entries)
        buckets -= entry->is_tensor && strstr(entry->key, GROUP);
    if (!r->by_decay[false][true] || buckets != 0)
        return fail_bucket(&(bucket_reader){.r = r, .dcp = dcp}, "optimizer.distributed");
    return RS_OK;
}

/* dp_zero_gather_scatter has one object for each rank, which holds what distrib_optim.pt would. */
static rs_status read_gathered(const bucket_reader *b, const rs_megatron_rank *rank,
                               const char *stem, rs_arena *header) {
    rs_megatron_reader *r = b->r;
    rs_torch_archive archive;
    const char *key;
    RS_TRY(rs_arena_printf(&key, header, r->err, "%s.param_state/shard_0_1", stem));
    const rs_state_entry *entry = rs_state_find(b->dcp, key);
    if (!entry || entry->is_tensor)
        return fail_bucket(b, key);
    RS_TRY(rs_state_open(&archive, b->dcp, entry, header, r->err));
    return rs_megatron_read_coalesced(r, rank, &archive, rs_py_at(archive.root, 0));
}

/* Gives the stem of a buffer's keys, and those of a chunk's shards that it has. Parameters that a
 * 16-bit model keeps in fp32 have a buffer of their own. */
static rs_status find_buffer(const char **stem, rs_indices *out, const bucket_reader *b,
                             const rs_indices *shards, const char *group, size_t buffer) {
    rs_megatron_reader *r = b->r;
    const char *key = group;
    RS_EACH (types, b->types) {
        RS_TRY(
            rs_arena_printf(stem, r->scratch, r->err, "%s.gbuf_idx_%zu%s", group, buffer, *types));
        RS_TRY(rs_arena_printf(&key, r->scratch, r->err, "%s.bucket_idx_0.exp_avg", *stem));
        if (!rs_state_find(b->dcp, key))
            continue;
        /* The parameters' type comes first, and in older keys the gradients' follows. */
        const char *type = strstr(*types, "torch");
        bool is_fp32 =
            type && type[strlen("torch")] && rs_starts_with(type + strlen("torch."), "float32");
        RS_EACH (shard, *shards) {
            const rs_param *param = rs_shard_param(shard_at(r, *shard), &r->metadata->model);
            if (b->types.count == 1 || (param->slots[RS_WEIGHT].dtype == RS_F32) == is_fp32)
                RS_PUSH(*out, *shard, r->scratch, r->err);
        }
        break;
    }
    return out->count > 0 ? RS_OK : fail_bucket(b, key);
}

static rs_status read_rank(bucket_reader b, const rs_megatron_rank *rank, const char *group,
                           size_t *buckets) {
    if (b.types.count == 0) {
        RS_TRY_IN_SCRATCH(header, read_gathered(&b, rank, group, &header));
        return RS_OK;
    }
    b.tp_rank = rank->tp;
    size_t buffer = 0;
    RS_EACH (chunk, rank->chunks) {
        for (size_t done = 0; done < chunk->count; buffer++) {
            const char *stem;
            rs_indices shards = {0};
            RS_TRY(find_buffer(&stem, &shards, &b, chunk, group, buffer));
            b.shards = &shards;
            for (int kind = 0; kind < RS_MEGATRON_STATE_KEYS; kind++)
                RS_TRY(read_buffer(&b, stem, kind, buckets));
            done += shards.count;
        }
    }
    return RS_OK;
}

/* Each optimizer numbers the ranks that hold different parameters of its own. */
static rs_status read_stage(const bucket_reader *b, const rs_topology *job, int stage,
                            int optimizer, size_t *buckets) {
    rs_megatron_reader *r = b->r;
    int ep = optimizer == 0 ? 1 : job->ep;
    int tp = tp_of(r, optimizer == 1);
    for (int ep_rank = 0; ep_rank < ep; ep_rank++) {
        rs_megatron_rank rank = {.pp = stage};
        for (int chunk = stage; chunk < job->pp * job->vpp; chunk += job->pp) {
            rs_indices all = {0};
            rs_indices shards;
            RS_TRY(rs_megatron_list_chunk(&all, r, job, chunk, ep_rank));
            RS_TRY(rs_megatron_select(&shards, r, &all, optimizer, r->scratch));
            RS_PUSH(rank.chunks, shards, r->scratch, r->err);
        }
        for (; rank.tp < tp; rank.tp++) {
            const char *group;
            RS_TRY(rs_arena_printf(&group, r->scratch, r->err, "%s" GROUP "%d",
                                   chain_of(b, optimizer), (stage * ep + ep_rank) * tp + rank.tp));
            RS_TRY(read_rank(*b, &rank, group, buckets));
        }
    }
    return RS_OK;
}

rs_status rs_megatron_read_buckets(rs_megatron_reader *r, const rs_state_tree *dcp) {
    bucket_reader b = {.r = r, .dcp = dcp};
    rs_topology job = r->job;
    size_t buckets = 0;
    RS_TRY(find_spelling(&b));
    RS_TRY(check_readable(r));
    RS_TRY(find_expert_buckets(r, &b));
    RS_TRY(rs_megatron_find_chunks(&job, r, r->recipes.layers));
    for (int stage = 0; stage < job.pp; stage++)
        for (int optimizer = 0; optimizer < rs_megatron_optimizers(r); optimizer++)
            RS_TRY(read_stage(&b, &job, stage, optimizer, &buckets));
    return read_settings(r, dcp, buckets);
}

/* ---- distrib_optim.pt: each chunk's buckets end to end, with no record of where they close. ----
 */

/* With a pipeline, an embedding that has a copy has a bucket to itself. */
static bool is_shared(const rs_megatron_reader *r, size_t shard) {
    const char *name = shard_at(r, shard)->name;
    bool is_tied = !rs_megatron_flag(r->args, "untie_embeddings_and_output_weights");
    return r->job.pp > 1 &&
           (rs_same(name, RS_MEGATRON_EMBEDDING) ? is_tied || rs_megatron_has_mtp(r)
                                                 : is_tied && rs_same(name, RS_MEGATRON_HEAD));
}

static rs_status read_coalesced_buffer(rs_megatron_reader *r, const rs_megatron_rank *rank,
                                       size_t chunk, int slot, const rs_torch_tensor *buffer) {
    const rs_indices *shards = &rank->chunks.items[chunk];
    /* Only the first chunk of the first stage closes buckets for their size. */
    uint64_t usual =
        rs_max(LEAST_DEFAULT_BUCKET, (uint64_t)DEFAULT_BUCKET_FOR_EACH_RANK * r->job.dp);
    uint64_t limit = UINT64_MAX;
    if (rank->pp == 0 && chunk == 0 && rs_megatron_flag(r->args, "overlap_grad_reduce"))
        limit = rs_megatron_integer(r->args, "ddp_bucket_size", (int64_t)usual);
    uint64_t closed = 0; /* elements of the earlier buckets */
    uint64_t filled = 0;
    bool was_shared = false;
    for (size_t left = shards->count; left > 0;) {
        local_param param;
        RS_TRY(take_last(&param, r, shards, &left));
        bool is_full = filled >= limit || was_shared;
        was_shared = is_shared(r, *param.shards);
        filled = is_full ? filled : rs_round_up(filled, PARAMETER_ALIGNMENT);
        if (is_full || was_shared) {
            closed += filled;
            filled = 0;
        }
        RS_TRY(place_param(r, rank->tp, &param, slot, buffer, closed + filled, 0, param.elements));
        filled += param.elements;
    }
    if (closed + filled == rs_shape_elements(&buffer->shape))
        return RS_OK;
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s has a buffer of %" PRIu64 " elements, but the job's arguments imply %" PRIu64
                   "; the model may have frozen parameters",
                   r->metadata->files.items[buffer->file]->path, rs_shape_elements(&buffer->shape),
                   closed + filled);
}

rs_status rs_megatron_read_coalesced(rs_megatron_reader *r, const rs_megatron_rank *rank,
                                     const rs_torch_archive *archive, const rs_py *buffers) {
    for (size_t chunk = 0; chunk < rank->chunks.count; chunk++) {
        const rs_py *by_type = rs_py_numbered(buffers, (int64_t)chunk);
        if (rs_py_length(by_type) != 1 || !rs_py_get(buffers, "buckets_coalesced") ||
            rs_py_numbered(buffers, (int64_t)rank->chunks.count))
            return rs_fail(r->err, RS_EUNSUPPORTED,
                           "%s does not have one coalesced buffer for each chunk of the model; "
                           "mixed types and older layouts are not supported there",
                           archive->file->path);
        for (int kind = 0; kind < RS_MEGATRON_STATE_KEYS; kind++) {
            const char *key = rs_megatron_state_keys[kind];
            rs_torch_tensor buffer;
            if (!rs_py_get(rs_py_at(by_type, 0), key))
                return rs_fail(r->err, RS_EUNSUPPORTED,
                               "%s has no '%s'; that is not supported for Megatron's distributed "
                               "optimizer",
                               archive->file->path, key);
            RS_TRY(rs_torch_tensor_of(&buffer, archive, rs_py_get(rs_py_at(by_type, 0), key), key,
                                      r->err));
            RS_TRY(rs_megatron_check_state_type(r, key, RS_MASTER + kind, buffer.dtype));
            RS_TRY(read_coalesced_buffer(r, rank, chunk, RS_MASTER + kind, &buffer));
        }
    }
    return RS_OK;
}
