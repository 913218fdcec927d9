/* Which shards each rank of a job has, and the order in which its model registers them. */
#include "buckets.h"

#include <stdlib.h>

#define LONGEST_LAYOUT 4096

bool rs_megatron_are_fused(const rs_megatron_reader *r, size_t shard, size_t other) {
    const char *name = shard_at(r, shard)->name;
    const char *stem = strstr(name, ".weight.") ? strstr(name, ".weight.") : strstr(name, ".bias.");
    return stem && strncmp(name, shard_at(r, other)->name, strchr(stem + 1, '.') + 1 - name) == 0;
}

/* The rules list each part's bias after its weight, whereas the job has one weight and one bias. */
static void join_parts(const rs_megatron_reader *r, rs_indices *shards) {
    size_t *items = shards->items;
    for (size_t i = 2; i < shards->count; i++) {
        size_t shard = items[i];
        size_t place = i;
        while (place > 1 && rs_megatron_are_fused(r, items[place - 1], items[i - 1]))
            place--;
        if (!rs_megatron_are_fused(r, shard, items[place - 1]))
            continue;
        memmove(items + place + 1, items + place, (i - place) * sizeof *items);
        items[place] = shard;
    }
}

/* Appends the text up to `end` with its repeats written out, as those of "Et*3|(tt|)*29,m|L". */
static void unroll(rs_text *out, const char *text, const char *end) {
    while (text < end && out->size < LONGEST_LAYOUT) {
        const char *close = *text == '(' ? memchr(text, ')', end - text) : NULL;
        char *next = (char *)(close ? close : text) + 1;
        uint64_t times = *next == '*' ? strtoull(next + 1, &next, 10) : 1;
        for (uint64_t i = 0; i < rs_min(times, LONGEST_LAYOUT) && out->size < LONGEST_LAYOUT; i++) {
            if (close)
                unroll(out, text + 1, close); /* which holds no further pair */
            else
                rs_text_append(out, text, 1);
        }
        text = next;
    }
}

/* In a pipeline_model_parallel_layout, "t" is a layer and a bar ends a chunk. The prediction
 * layers, "m", must be in the last chunk, where the dialects have them. */
static rs_status read_layout(rs_topology *job, const rs_megatron_reader *r, size_t layers) {
    const char *layout = rs_py_string(rs_py_get(r->args, "pipeline_model_parallel_layout"));
    rs_text letters = {.arena = r->scratch};
    uint32_t count = 0;
    size_t total = 0;
    if (layout && strlen(layout) < LONGEST_LAYOUT)
        unroll(&letters, layout, strchr(layout, '\0'));
    rs_text_printf(&letters, "|");
    RS_TRY(rs_text_check(&letters, r->err));
    bool has_mtp = false;
    bool has_early_mtp = false;
    for (const char *letter = rs_text_string(&letters); *letter; letter++) {
        count += *letter == 't';
        has_mtp |= *letter == 'm';
        if (*letter != '|')
            continue;
        has_early_mtp |= has_mtp && letter[1];
        RS_PUSH(job->stage_layers, count, r->scratch, r->err);
        total += count;
        count = 0;
    }
    if (total == layers && job->stage_layers.count == (size_t)job->pp * job->vpp && !has_early_mtp)
        return RS_OK;
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s: buckets are read only under a pipeline_model_parallel_layout that is a "
                   "string for %zu layers in %d chunks, with any MTP layers in the last; save with "
                   "--dist-ckpt-optim-fully-reshardable",
                   r->metadata->path, layers, job->pp * job->vpp);
}

/* Each chunk of the pipeline gets as many layers, but for the ends. */
rs_status rs_megatron_find_chunks(rs_topology *job, const rs_megatron_reader *r, size_t layers) {
    int64_t ends[2] = {rs_megatron_integer(r->args, "decoder_first_pipeline_num_layers", 0),
                       rs_megatron_integer(r->args, "decoder_last_pipeline_num_layers", 0)};
    bool extras[2] = {rs_megatron_flag(r->args, "account_for_embedding_in_pipeline_split"),
                      rs_megatron_flag(r->args, "account_for_loss_in_pipeline_split")};
    if (rs_megatron_flag(r->args, "pipeline_model_parallel_layout"))
        return read_layout(job, r, layers);
    uint64_t rest = layers + extras[0] + extras[1] - (uint32_t)ends[0] - (uint32_t)ends[1];
    uint64_t each = rest / rs_max(job->pp - (ends[0] > 0) - (ends[1] > 0), 1);
    for (int chunk = 0; chunk < job->pp * job->vpp; chunk++) {
        int stage = chunk % job->pp;
        uint64_t count = stage == 0 && ends[0] > 0             ? (uint64_t)ends[0]
                         : stage == job->pp - 1 && ends[1] > 0 ? (uint64_t)ends[1]
                                                               : each;
        count = count / job->vpp - (chunk == 0 && extras[0]) -
                (chunk == job->pp * job->vpp - 1 && extras[1]);
        RS_PUSH(job->stage_layers, (uint32_t)count, r->scratch, r->err);
    }
    if (rs_check_stages(job, layers, r->err) == RS_OK)
        return RS_OK;
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s: Megatron's arguments do not show how %zu layers lie on %d stages",
                   r->metadata->path, layers, job->pp);
}

/* Some layer specs, such as that of sparse attention, keep apart a norm that others fuse. */
static bool is_saved_fused(const rs_megatron_reader *r, const rs_megatron_norm *norm) {
    const char *module = strstr(norm->fused, ".self_attention.");
    RS_EACH (key, r->weight_keys)
        if (!module || rs_ends_with(*key, module))
            return true;
    return false;
}

/* Transformer Engine registers a fused norm just before the weight of its linear layer. */
static rs_status move_fused_norms(const rs_megatron_reader *r, rs_indices *shards) {
    size_t *items = shards->items;
    rs_indices given = {0};
    RS_EACH (shard, *shards)
        RS_PUSH(given, *shard, r->scratch, r->err);
    RS_EACH (shard, given) {
        rs_megatron_norm norm;
        size_t from = 0;
        size_t to = 0;
        RS_TRY(rs_megatron_find_norm(&norm, shard_at(r, *shard)->name, r->scratch, r->err));
        while (norm.linear && to < shards->count &&
               !rs_same(shard_at(r, items[to])->name, norm.linear))
            to++;
        if (!norm.linear || to == shards->count || !is_saved_fused(r, &norm))
            continue;
        while (items[from] != *shard)
            from++;
        for (; from + 1 < to; from++)
            items[from] = items[from + 1];
        for (; from > to; from--)
            items[from] = items[from - 1];
        items[from] = *shard;
    }
    return RS_OK;
}

/* Transformer Engine's grouped experts have all their first layers before all their second. */
static void group_experts(const rs_megatron_reader *r, rs_indices *shards) {
    for (size_t i = 0; i < shards->count; i++) {
        size_t shard = shards->items[i];
        size_t place = i;
        for (; place > 0 && is_of_expert(r, shard, ".linear_fc1.") &&
               is_of_expert(r, shards->items[place - 1], ".linear_fc2.");
             place--)
            shards->items[place] = shards->items[place - 1];
        shards->items[place] = shard;
    }
}

/* A module lists its own parameters before its children's, so those of the last stage's decoder,
 * such as "decoder.hc_head_fn", come before its layers. */
static void move_decoders_own(const rs_megatron_reader *r, rs_indices *shards) {
    size_t *items = shards->items;
    size_t place = 0;
    while (place < shards->count && !rs_starts_with(shard_at(r, items[place])->name, "decoder."))
        place++;
    for (size_t i = place; i < shards->count; i++) {
        size_t shard = items[i];
        const char *name = shard_at(r, shard)->name;
        if (!rs_starts_with(name, "decoder.") || strchr(name + strlen("decoder."), '.'))
            continue;
        memmove(items + place + 1, items + place, (i - place) * sizeof *items);
        items[place++] = shard;
    }
}

bool rs_megatron_has_mtp(const rs_megatron_reader *r) {
    return rs_map_get(&r->tensors_by_name, RS_MEGATRON_MTP "0.enorm.weight") != RS_NONE;
}

/* The job has a module for each member of a named stack, though the files stack their tensors. So
 * the recipes from `first` on that are in one such stack take turns, a slice at a time. Gives the
 * last of them. */
static rs_status list_slices(rs_indices *out, const rs_recipe **last, rs_megatron_reader *r,
                             const rs_recipe *first) {
    const rs_recipe *end = r->recipes.list.items + r->recipes.list.count;
    if (first->stack < 0 || first->expert >= 0 || first->leading.ndim > 1)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: '%s' is a stack of several parameters, which is not supported in "
                       "buckets; save with --dist-ckpt-optim-fully-reshardable",
                       r->metadata->path, first->name);
    for (*last = first; *last + 1 < end && (*last)[1].stack == first->stack &&
                        rs_shape_equal(&(*last)[1].leading, &first->leading);)
        ++*last;
    for (uint64_t slice = 0; slice < first->leading.dims[0]; slice++) {
        for (const rs_recipe *recipe = first; recipe <= *last; recipe++) {
            size_t shard;
            RS_TRY(rs_megatron_shard(&shard, r, recipe->name));
            uint64_t rows = rs_shard_rows(shard_at(r, shard)) / first->leading.dims[0];
            rs_rect rect = {
                .row = slice * rows, .rows = rows, .cols = rs_shard_cols(shard_at(r, shard))};
            RS_TRY(rs_torch_part(&shard, &r->placer, shard, rect, false, r->err));
            if (shard == RS_NONE)
                return rs_fail(r->err, RS_EUNSUPPORTED,
                               "%s: slice %" PRIu64 " of '%s' is all unused", r->metadata->path,
                               slice, recipe->name);
            RS_PUSH(*out, shard, r->scratch, r->err);
        }
    }
    return RS_OK;
}

/* The chunk with the prediction layers trains a copy of the embedding, unless it is the first. */
rs_status rs_megatron_list_chunk(rs_indices *out, rs_megatron_reader *r, const rs_topology *job,
                                 int chunk, int ep_rank) {
    size_t shard;
    bool copies_embedding = chunk > 0 && chunk == job->pp * job->vpp - 1 && rs_megatron_has_mtp(r);
    if (copies_embedding) {
        RS_TRY(rs_megatron_shard(&shard, r, RS_MEGATRON_EMBEDDING));
        RS_PUSH(*out, shard, r->scratch, r->err);
    }
    const rs_recipe *end = r->recipes.list.items + r->recipes.list.count;
    for (const rs_recipe *recipe = r->recipes.list.items; recipe < end; recipe++) {
        if (rs_chunk_of_item(job, r->recipes.layers, recipe->item) != chunk ||
            (recipe->is_tied && (job->pp == 1 || copies_embedding)) ||
            (recipe->expert >= 0 &&
             (int64_t)recipe->expert * job->ep / r->recipes.experts != ep_rank))
            continue;
        if (recipe->leading.ndim > 0) {
            RS_TRY(list_slices(out, &recipe, r, recipe));
            continue;
        }
        RS_TRY(rs_megatron_shard(&shard, r, recipe->name));
        RS_PUSH(*out, shard, r->scratch, r->err);
    }
    join_parts(r, out);
    move_decoders_own(r, out);
    if (r->has_local_spec)
        return RS_OK;
    RS_TRY(move_fused_norms(r, out));
    if (rs_megatron_flag(r->args, "moe_grouped_gemm"))
        group_experts(r, out);
    return RS_OK;
}

rs_status rs_megatron_select(rs_indices *out, const rs_megatron_reader *r, const rs_indices *shards,
                             int optimizer, rs_arena *arena) {
    *out = (rs_indices){0};
    int muons = r->has_buckets ? rs_model_find_slot(&r->metadata->model, "momentum_buffer") : -1;
    RS_EACH (shard, *shards) {
        const rs_recipe *recipe = rs_layout_recipe(&r->metadata->layout, shard_at(r, *shard)->name);
        /* The router's bias is a buffer here even where transformers has a parameter. */
        if ((recipe && recipe->is_buffer) || rs_megatron_is_frozen(r, shard_at(r, *shard)->name) ||
            rs_ends_with(shard_at(r, *shard)->name, ".router.expert_bias"))
            continue;
        /* Muon saves its state by name, and only Adam's is in buckets. */
        if (muons >= 0 &&
            rs_param_has(rs_shard_param(shard_at(r, *shard), &r->metadata->model), muons))
            continue;
        if (rs_megatron_optimizers(r) == 1 || is_of_expert(r, *shard, "") == (optimizer == 1))
            RS_PUSH(*out, *shard, arena, r->err);
    }
    return RS_OK;
}
