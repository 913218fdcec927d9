/* Megatron's `torch` format: a file for each model-parallel rank, with local numbers in its names.
 */
#include "megatron.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define MODEL_FILE "model_optim_rng.pt"
#define OPTIMIZER_FILE "distrib_optim.pt"
#define EXTRA_STATE "_extra_state"
#define MASTERS "fp32_from_fp16_params"
#define EXPERT_STATE "expert-state"
#define RANK_STATE "rank-state"
#define MOST_NUMBERED 100000

/* Without Transformer Engine the norms are modules of their own. */
static const char *const renamed[][2] = {
    {"input_layernorm.", "self_attention.linear_qkv.layer_norm_"},
    {RS_MEGATRON_OWN_MLP_NORM, RS_MEGATRON_MLP_NORM},
};

typedef struct legacy_reader {
    rs_megatron_reader *r;
    uint64_t *first_layers; /* (pp * vpp + 1) */
    bool has_ranks;         /* the files were saved by ranks of different numbers */
    rs_cell cell;
    rs_torch_archive archive;
    rs_megatron_rank rank;
    rs_arena *header;
} legacy_reader;

/* The folder of a cell's files, from the source's own. */
static rs_status cell_folder(const char **out, const rs_megatron_reader *r, rs_cell cell,
                             rs_arena *arena) {
    rs_text path = {.arena = arena};
    rs_text_printf(&path, "%smp_rank_%02d", r->folder.prefix, cell.tp);
    if (r->job.pp > 1)
        rs_text_printf(&path, "_%03d", cell.pp);
    if (r->job.ep > 1)
        rs_text_printf(&path, "_%03d", cell.ep);
    *out = rs_text_string(&path);
    return rs_text_check(&path, r->err);
}

static rs_status load(rs_torch_archive *out, legacy_reader *l, const char *name) {
    const char *path;
    RS_TRY(cell_folder(&path, l->r, l->cell, l->header));
    RS_TRY(rs_path_join(&path, path, name, l->header, l->r->err));
    return rs_torch_open(out, l->r->folder.source, path, l->header, l->r->err);
}

/* Names the cells' files in the order in which they are read. */
static rs_status expect_files(rs_megatron_reader *r) {
    rs_source *source = r->folder.source;
    const char *const kinds[] = {MODEL_FILE, OPTIMIZER_FILE};
    rs_names folders = {0};
    for (int i = 0; i < rs_cell_count(&r->job) && (size_t)i < r->folder.names.count; i++) {
        RS_PUSH(folders, NULL, r->scratch, r->err);
        RS_TRY(cell_folder(&folders.items[i], r, rs_cell_at(&r->job, i), r->scratch));
    }
    RS_TRY(rs_source_list_ahead(source, &folders, r->err));
    for (size_t kind = 0; kind < RS_COUNT(kinds); kind++) {
        rs_names files = {0};
        RS_EACH (folder, folders) {
            const char *path;
            RS_TRY(rs_path_join(&path, *folder, kinds[kind], r->scratch, r->err));
            RS_PUSH(files, path, r->scratch, r->err);
        }
        RS_TRY(rs_source_expect(source, &files, r->err));
    }
    return RS_OK;
}

static const rs_py *model_chunk(const legacy_reader *l, int virtual_rank) {
    char key[24] = "model";
    if (l->r->job.vpp > 1)
        snprintf(key, sizeof key, "model%d", virtual_rank);
    return rs_py_get(l->archive.root, key);
}

/* The key of a weight, or NULL. */
static const char *weight_key(const rs_py *model, size_t index) {
    const char *key = rs_py_string(rs_py_key_at(model, index));
    return key && !rs_py_is_none(rs_py_at(model, index)) && !strstr(key, EXTRA_STATE) ? key : NULL;
}

/* Reads the number in the pattern that `text` starts with, and steps over the dot after it. */
static bool take_number(uint64_t *out, const char **text, const char *pattern) {
    rs_name_match match;
    if (!rs_name_find(&match, *text, pattern, RS_AT_START))
        return false;
    *out = rs_min(match.number, MOST_NUMBERED);
    *text += match.end + ((*text)[match.end] == '.');
    return true;
}

/* Experts are "mlp.experts.local_experts.<number>.x.weight", or "mlp.experts.x.weight<number>". */
static void put_expert(rs_text *name, uint64_t first, const char *rest) {
    uint64_t expert = 0;
    const char *end = strchr(rest, '\0');
    if (!take_number(&expert, &rest, "local_experts.{expert}")) {
        while (end > rest && isdigit((unsigned char)end[-1]))
            end--;
        expert = rs_min(strtoull(end, NULL, 10), MOST_NUMBERED);
    }
    rs_text_printf(name, "mlp" RS_MEGATRON_EXPERTS "%" PRIu64 ".%.*s", first + expert,
                   (int)(end - rest), rest);
}

rs_status rs_megatron_global_name(const char **out, const char *key, uint64_t first_layer,
                                  uint64_t first_expert, rs_arena *arena, rs_error *err) {
    rs_text name = {.arena = arena};
    uint64_t layer;
    if (take_number(&layer, &key, RS_MEGATRON_LAYERS "{layer}"))
        rs_text_printf(&name, RS_MEGATRON_LAYERS "%" PRIu64 ".", first_layer + layer);
    if (take_number(&layer, &key, RS_MEGATRON_MTP "{layer}")) {
        rs_text_printf(&name, RS_MEGATRON_MTP "%" PRIu64 ".", layer);
        if (rs_starts_with(key, "mtp_model_layer.") || rs_starts_with(key, "transformer_layer.")) {
            rs_text_printf(&name, "transformer_layer."); /* as torch_dist has either */
            key = strchr(key, '.') + 1;
        }
    }
    for (size_t i = 0; i < RS_COUNT(renamed); i++) {
        if (!rs_starts_with(key, renamed[i][0]))
            continue;
        rs_text_printf(&name, "%s", renamed[i][1]);
        key += strlen(renamed[i][0]);
    }
    if (rs_starts_with(key, "mlp.experts."))
        put_expert(&name, first_expert, key + strlen("mlp.experts."));
    else
        rs_text_printf(&name, "%s", key);
    *out = rs_text_string(&name);
    return rs_text_check(&name, err);
}

static rs_status global_name(const char **out, const legacy_reader *l, const char *key, int chunk,
                             rs_arena *arena) {
    uint64_t each = rs_megatron_integer(l->r->args, "num_experts", 0) / l->r->job.ep;
    return rs_megatron_global_name(out, key, l->first_layers[chunk], l->cell.ep * each, arena,
                                   l->r->err);
}

/* ---- Three passes over the files, each with one header in memory at a time. ---- */

static rs_status count_layers(legacy_reader *l, const rs_py *model, int chunk) {
    for (size_t i = 0; i < rs_py_length(model); i++) {
        const char *key = weight_key(model, i);
        uint64_t layer;
        if (key && take_number(&layer, &key, RS_MEGATRON_LAYERS "{layer}"))
            l->first_layers[chunk + 1] = rs_max(l->first_layers[chunk + 1], layer + 1);
    }
    return RS_OK;
}

/* Only rules tell how a part's shape becomes the whole's, but a vocabulary's padding is not in
 * them. */
static rs_status list_weights(legacy_reader *l, const rs_py *model, int chunk) {
    rs_megatron_reader *r = l->r;
    for (size_t i = 0; i < rs_py_length(model); i++) {
        const char *name = weight_key(model, i);
        rs_torch_tensor part;
        if (!name)
            continue;
        RS_TRY(rs_torch_tensor_of(&part, &l->archive, rs_py_at(model, i), name, r->err));
        RS_TRY(global_name(&name, l, name, chunk, r->scratch));
        rs_shape whole = {0};
        size_t embedding = rs_map_get(&r->tensors_by_name, RS_MEGATRON_EMBEDDING);
        bool is_head = rs_same(name, RS_MEGATRON_HEAD);
        bool is_copied = is_head && embedding != RS_NONE && /* a classifier's, on every rank */
                         rs_shape_rows(&part.shape) * r->job.tp <
                             rs_shape_rows(&r->stored_tensors.items[embedding].shape);
        bool is_vocabulary = (rs_same(name, RS_MEGATRON_EMBEDDING) || is_head) && !is_copied &&
                             part.shape.ndim == 2 &&
                             rs_shape_push(&whole, part.shape.dims[0] * r->job.tp) &&
                             rs_shape_push(&whole, part.shape.dims[1]);
        RS_TRY(rs_megatron_list_tensor(r, name,
                                       is_vocabulary                 ? &whole
                                       : r->job.tp == 1 || is_copied ? &part.shape
                                                                     : NULL,
                                       l->archive.file->path));
    }
    return RS_OK;
}

static rs_status place_part(legacy_reader *l, size_t shard, int slot, const rs_py *value,
                            const char *key) {
    rs_megatron_reader *r = l->r;
    rs_torch_tensor part;
    rs_shape shape;
    RS_TRY(rs_torch_tensor_of(&part, &l->archive, value, key, r->err));
    RS_TRY(rs_megatron_local_shape(&shape, r, shard));
    if (!rs_shape_equal(&shape, &part.shape)) /* if the first rank's differs, all may */
        return rs_fail(r->err, l->cell.tp > 0 ? RS_ECORRUPT : RS_EUNSUPPORTED,
                       "%s: '%s' has shape %s, but the model's sizes give %s at tp %d; the file is "
                       "from another job, or the job cuts that tensor in a way of its own",
                       l->archive.file->path, key, rs_shape_label(&part.shape).text,
                       rs_shape_label(&shape).text, r->job.tp);
    return rs_megatron_place_local(r, l->cell.tp, shard, slot, &part, 0, 0,
                                   rs_shape_elements(&shape));
}

static rs_status place_weights(legacy_reader *l, const rs_py *model, int chunk) {
    rs_megatron_reader *r = l->r;
    rs_indices shards = {0};
    for (size_t i = 0; i < rs_py_length(model); i++) {
        const char *name;
        size_t shard;
        if (!weight_key(model, i))
            continue;
        RS_TRY(global_name(&name, l, weight_key(model, i), chunk, l->header));
        RS_TRY(rs_megatron_shard(&shard, r, name));
        RS_TRY(place_part(l, shard, RS_WEIGHT, rs_py_at(model, i), weight_key(model, i)));
        RS_PUSH(shards, shard, l->header, r->err);
    }
    RS_PUSH(l->rank.chunks, shards, l->header, r->err);
    return RS_OK;
}

/* ---- The optimizer. ---- */

static rs_status place_state(legacy_reader *l, size_t shard, const rs_py *state,
                             const rs_py *master) {
    rs_megatron_reader *r = l->r;
    if (master)
        RS_TRY(place_part(l, shard, RS_MASTER, master, MASTERS));
    for (size_t i = 0; i < rs_py_length(state); i++) {
        const char *key = rs_py_string(rs_py_key_at(state, i));
        int slot;
        if (!key || rs_same(key, "step")) {
            RS_TRY(rs_torch_agree_on_step(&r->step, r->options->trusts_replicas, &l->archive,
                                          rs_py_at(state, i), r->err));
            continue;
        }
        RS_TRY(rs_torch_slot(&slot, r->metadata, key, r->err));
        RS_TRY(place_part(l, shard, slot, rs_py_at(state, i), key));
    }
    return RS_OK;
}

/* Parameters are told apart by the shapes of their moments. Before the first step there are none,
 * nor does SGD have any, so this gives an optimizer that has the masters in their place. */
static rs_status shapes_from_masters(rs_py *out, legacy_reader *l, const rs_py *outer) {
    const rs_py *optimizer = rs_megatron_inner(outer);
    const rs_py *masters = rs_py_get(outer, MASTERS);
    rs_error *err = l->r->err;
    rs_py states = {.kind = RS_PY_DICT, .children = {0}};
    *out = *optimizer;
    if (!masters || !rs_py_get(optimizer, "param_groups") ||
        rs_py_get(rs_py_numbered(rs_py_get(optimizer, "state"), 0), "exp_avg"))
        return RS_OK;
    for (size_t group = 0; group < rs_py_length(masters); group++) {
        for (size_t i = 0; i < rs_py_length(rs_py_at(masters, group)); i++) {
            rs_py *pair;
            RS_NEW(pair, 2, l->header, err);
            pair[0] = (rs_py){.kind = RS_PY_INT, .integer = (int64_t)rs_py_length(&states)};
            pair[1].kind = RS_PY_DICT;
            RS_TRY(rs_py_set(&pair[1], "exp_avg", *rs_py_at(rs_py_at(masters, group), i), l->header,
                             err));
            RS_PUSH(states.children, &pair[0], l->header, err);
            RS_PUSH(states.children, &pair[1], l->header, err);
        }
    }
    *out = (rs_py){.kind = RS_PY_DICT, .children = {0}};
    RS_TRY(rs_py_set(out, "param_groups", *rs_py_get(optimizer, "param_groups"), l->header, err));
    return rs_py_set(out, "state", states, l->header, err);
}

static rs_status read_plain_optimizer(legacy_reader *l, const rs_megatron_rank *rank,
                                      const rs_py *outer) {
    rs_megatron_reader *r = l->r;
    const rs_py *optimizer = rs_megatron_inner(outer);
    const rs_py *groups = rs_py_get(optimizer, "param_groups");
    RS_ARRAY(rs_shape) shapes = {0};
    rs_indices shards = {0};
    rs_indices numbered = {0};
    rs_py to_number;
    RS_EACH (chunk, rank->chunks) {
        RS_EACH (shard, *chunk) {
            rs_shape shape;
            RS_TRY(rs_megatron_local_shape(&shape, r, *shard));
            RS_PUSH(shapes, shape, l->header, r->err);
            RS_PUSH(shards, *shard, l->header, r->err);
        }
    }
    RS_TRY(shapes_from_masters(&to_number, l, outer));
    RS_TRY(rs_torch_number_params(&numbered, &l->archive, &to_number, shapes.items, shapes.count,
                                  l->header, r->err));
    for (size_t group = 0, number = 0; group < rs_py_length(groups) && shards.items; group++) {
        const rs_py *masters = rs_py_at(rs_py_get(outer, MASTERS), group);
        size_t count = rs_py_length(rs_py_get(rs_py_at(groups, group), "params"));
        if (masters && rs_py_length(masters) != count)
            return rs_fail(r->err, RS_EUNSUPPORTED,
                           "%s: a group mixes fp32 and 16-bit parameters, which is not supported",
                           l->archive.file->path);
        for (size_t i = 0; i < count; i++, number++)
            RS_TRY(place_state(l, shards.items[numbered.items[number]],
                               rs_py_numbered(rs_py_get(optimizer, "state"), (int64_t)number),
                               rs_py_at(masters, i)));
    }
    return RS_OK;
}

/* Several optimizers' states are a list. */
static const rs_py *of_optimizer(const rs_megatron_reader *r, const rs_py *states, int optimizer) {
    return rs_megatron_optimizers(r) > 1 ? rs_py_at(states, optimizer) : states;
}

/* Of the ranks that share a distributed optimizer's state, only the first saves it. */
static rs_status read_one_optimizer(legacy_reader *l, int optimizer, const rs_py *state) {
    rs_megatron_reader *r = l->r;
    rs_megatron_rank rank = {.tp = l->rank.tp, .pp = l->rank.pp};
    if (!state || state->kind != RS_PY_DICT)
        return rs_fail(
            r->err, RS_EUNSUPPORTED,
            "%s has a chain of optimizers other than that of expert parallelism, which is "
            "not supported",
            l->archive.file->path);
    RS_EACH (chunk, l->rank.chunks) {
        rs_indices shards;
        RS_TRY(rs_megatron_select(&shards, r, chunk, optimizer, l->header));
        RS_PUSH(rank.chunks, shards, l->header, r->err);
    }
    if (!rs_megatron_flag(r->args, "use_distributed_optimizer"))
        return read_plain_optimizer(l, &rank, state);
    rs_torch_archive coalesced;
    RS_TRY(load(&coalesced, l, OPTIMIZER_FILE));
    const rs_py *buffers = of_optimizer(r, coalesced.root, optimizer);
    if (optimizer == 0 && l->cell.ep > 0 && rs_py_is_none(buffers))
        return RS_OK;
    return rs_megatron_read_coalesced(r, &rank, &coalesced, buffers);
}

/* ---- Whether a file is in its place. ---- */

static int64_t rank_of(const rs_py *state) {
    return rs_megatron_integer(rs_py_get(state, "args"), "rank", RS_UNKNOWN);
}

/* Megatron numbers ranks by tp first and by pp last, and those of experts by their own tp, then ep.
 */
static bool fits_rank(const legacy_reader *l, uint64_t rank) {
    const rs_py *args = l->r->args;
    const rs_topology *job = &l->r->job;
    uint64_t stage_ranks = (uint32_t)rs_megatron_integer(args, "world_size", 0) / job->pp;
    bool is_usual = stage_ranks > 0 && !rs_megatron_flag(args, "use_tp_pp_dp_mapping");
    return (int)(rank % job->tp) == l->cell.tp &&
           (!is_usual || (rank / stage_ranks == (uint64_t)l->cell.pp &&
                          (int)(rank / job->tp % job->ep) == l->cell.ep));
}

static rs_status check_same_job(const legacy_reader *l) {
    static const char *const shared[] = {
        "num_layers",
        "hidden_size",
        "ffn_hidden_size",
        "num_attention_heads",
        "tensor_model_parallel_size",
        "pipeline_model_parallel_size",
    };
    const rs_megatron_reader *r = l->r;
    const rs_py *args = rs_py_get(l->archive.root, "args");
    int64_t iteration = rs_megatron_integer(l->archive.root, "iteration", 0);
    if (iteration != rs_megatron_integer(r->state, "iteration", 0))
        return rs_fail(r->err, RS_ECORRUPT, "%s is of step %" PRId64 ", but %s is of step %" PRId64,
                       l->archive.file->path, iteration, r->common.file->path,
                       rs_megatron_integer(r->state, "iteration", 0));
    for (size_t i = 0; i < RS_COUNT(shared) && args; i++)
        if (rs_megatron_integer(args, shared[i], 0) != rs_megatron_integer(r->args, shared[i], 0))
            return rs_fail(r->err, RS_ECORRUPT, "%s and %s are of two jobs: they differ in %s",
                           l->archive.file->path, r->common.file->path, shared[i]);
    return RS_OK;
}

/* Each rank saves its own number in args. A converter gives all files the same one, which shows
 * nothing, but the first stage must still have the embedding. */
static rs_status check_place(const legacy_reader *l) {
    const rs_megatron_reader *r = l->r;
    int64_t rank = rank_of(l->archive.root);
    const char *path = l->archive.file->path;
    RS_TRY(check_same_job(l));
    const rs_megatron_options *options = r->folder.source->format_options;
    if (options->trusts_file_names || r->options->only_lists_files)
        return RS_OK;
    if (l->has_ranks && rank >= 0 && !fits_rank(l, rank))
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s was saved by rank %" PRId64 ", which is not that folder's; the ranks' "
                       "files were swapped or copied over each other",
                       path, rank);
    if (l->cell.pp > 0 && rs_py_get(model_chunk(l, 0), RS_MEGATRON_EMBEDDING) &&
        !rs_py_get(rs_py_get(r->state, r->job.vpp > 1 ? "model0" : "model"), RS_MEGATRON_EMBEDDING))
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s has the embedding, and %s has none; the stages' files were swapped",
                       path, r->common.file->path);
    return RS_OK;
}

/* ---- What torch_dist keeps in objects. ---- */

/* Grouped experts share one entry, which torch_dist splits by unpickling it. */
static rs_status keep_extra_state(legacy_reader *l, const char *key, const rs_py *value,
                                  int chunk) {
    rs_megatron_reader *r = l->r;
    rs_text bytes = {.arena = l->header};
    const char *module = key;
    uint64_t layer = 0;
    RS_TRY(rs_megatron_make_object(&bytes, &l->archive, value, r->err));
    const char *state = rs_megatron_extra_state(value, &bytes);
    if (!state)
        return RS_OK;
    if (strstr(key, ".experts.") && rs_metadata_state(r->metadata, EXPERT_STATE))
        return RS_OK;
    if (strstr(key, ".experts."))
        return rs_metadata_declare(r->metadata, (rs_extra_state){.name = EXPERT_STATE}, r->err,
                                   "the experts' " EXTRA_STATE ", such as their fp8 scales");
    bool is_of_layer = take_number(&layer, &module, RS_MEGATRON_LAYERS "{layer}");
    RS_TRY(rs_name_rewrite(&key, "mtp_model_layer.", RS_AT_COMPONENT, "transformer_layer.",
                           r->scratch, r->err));
    if (is_of_layer && rs_megatron_numbers_layers(r->args))
        RS_TRY(rs_arena_printf(&key, r->scratch, r->err,
                               RS_MEGATRON_LAYERS "%" PRIu64 ".%s/shard_0_1",
                               l->first_layers[chunk] + layer, module));
    else if (is_of_layer)
        RS_TRY(rs_arena_printf(
            &key, r->scratch, r->err, RS_MEGATRON_LAYERS "%s/shard_%" PRIu64 "_%" PRIu64, module,
            l->first_layers[chunk] + layer, l->first_layers[(size_t)r->job.pp * r->job.vpp]));
    else
        RS_TRY(rs_arena_printf(&key, r->scratch, r->err, "%s/shard_0_1", key));
    return rs_megatron_keep_object(r, key, state, &bytes);
}

static rs_status keep_extra_states(legacy_reader *l, const rs_py *model, int chunk) {
    for (size_t i = 0; i < rs_py_length(model) && l->cell.tp == 0; i++) {
        const char *key = rs_py_string(rs_py_key_at(model, i));
        if (key && strstr(key, EXTRA_STATE) && !rs_py_is_none(rs_py_at(model, i)) &&
            (l->cell.ep == 0 || strstr(key, ".experts.")))
            RS_TRY(keep_extra_state(l, key, rs_py_at(model, i), chunk));
    }
    return RS_OK;
}

/* Every data-parallel rank loads the state in the file of its expert rank, which is its own number
 * modulo ep. Newer releases ask for an object for each of them, and older ones for one in all. */
static rs_status keep_random_state(legacy_reader *l) {
    rs_megatron_reader *r = l->r;
    const rs_py *value = rs_py_get(l->archive.root, RS_MEGATRON_RANDOM);
    uint64_t replicas =
        (uint32_t)rs_megatron_integer(r->args, "world_size", 0) / r->job.tp / r->job.pp;
    rs_text bytes = {.arena = l->header};
    const char *key;
    if (rs_py_is_none(value))
        return RS_OK;
    r->omits_random |= replicas > RS_MAX_DEGREE;
    if (r->omits_random)
        return RS_OK;
    RS_TRY(rs_megatron_make_object(&bytes, &l->archive, value, r->err));
    RS_TRY(rs_arena_printf(&key, r->scratch, r->err, RS_MEGATRON_RANDOM "/shard_%d.%d_%d.%d",
                           l->cell.pp, l->cell.tp, r->job.pp, r->job.tp));
    if (l->cell.ep == 0)
        RS_TRY(rs_megatron_keep_object(r, key, NULL, &bytes));
    for (uint64_t replica = l->cell.ep; replica < replicas; replica += r->job.ep) {
        RS_TRY(rs_arena_printf(&key, r->scratch, r->err,
                               RS_MEGATRON_RANDOM "/shard_%d.%d.%" PRIu64 "_%d.%d.%" PRIu64,
                               l->cell.pp, l->cell.tp, replica, r->job.pp, r->job.tp, replicas));
        RS_TRY(rs_megatron_keep_object(r, key, NULL, &bytes));
    }
    return RS_OK;
}

/* torch_dist has one common state, which is the first rank's. */
static rs_status check_own_entries(legacy_reader *l) {
    rs_megatron_reader *r = l->r;
    for (size_t i = 0; i < rs_py_length(l->archive.root); i++) {
        const char *key = rs_py_string(rs_py_key_at(l->archive.root, i));
        rs_text bytes[2] = {{.arena = l->header}, {.arena = l->header}};
        if (!key || rs_megatron_is_usual_entry(key) || rs_same(key, RS_MEGATRON_RANDOM) ||
            (rs_starts_with(key, "model") && !key[strspn(key, "model0123456789")]) ||
            rs_metadata_state(r->metadata, RANK_STATE))
            continue;
        RS_TRY(rs_megatron_make_object(&bytes[0], &r->common, rs_py_get(r->state, key), r->err));
        RS_TRY(
            rs_megatron_make_object(&bytes[1], &l->archive, rs_py_at(l->archive.root, i), r->err));
        if (bytes[0].size != bytes[1].size ||
            memcmp(bytes[0].bytes, bytes[1].bytes, bytes[0].size) != 0)
            RS_TRY(rs_metadata_declare(r->metadata, (rs_extra_state){.name = RANK_STATE}, r->err,
                                       "each rank's own '%s'", key));
    }
    return RS_OK;
}

/* ---- Visiting the files. ---- */

typedef rs_status visitor(legacy_reader *l, const rs_py *model, int chunk);

static rs_status visit_file(legacy_reader *l, visitor *visit, rs_arena *header) {
    const rs_topology *job = &l->r->job;
    l->header = header;
    l->rank = (rs_megatron_rank){.tp = l->cell.tp, .pp = l->cell.pp};
    RS_TRY(load(&l->archive, l, MODEL_FILE));
    l->has_ranks |= rank_of(l->archive.root) != rank_of(l->r->state);
    RS_TRY(check_place(l));
    for (int virtual_rank = 0; virtual_rank < job->vpp; virtual_rank++) {
        const rs_py *model = model_chunk(l, virtual_rank);
        int chunk = virtual_rank * job->pp + l->cell.pp;
        if (!model || rs_py_get(model, "language_model"))
            return rs_fail(l->r->err, RS_EUNSUPPORTED, "%s holds no model of Megatron-Core's",
                           l->archive.file->path);
        RS_TRY(visit(l, model, chunk));
        if (visit == place_weights)
            RS_TRY(keep_extra_states(l, model, chunk));
    }
    if (visit != place_weights)
        return RS_OK;
    RS_TRY(keep_random_state(l));
    RS_TRY(check_own_entries(l));
    const rs_py *chain = rs_py_get(l->archive.root, "optimizer");
    if (l->r->options->skips_optimizer || rs_py_is_none(chain))
        return RS_OK;
    RS_TRY(rs_megatron_check_optimizer(l->r));
    const char *kind = rs_py_string(rs_py_get(l->r->args, "optimizer"));
    if (kind && rs_ends_with(kind, "muon"))
        return rs_fail(
            l->r->err, RS_EUNSUPPORTED,
            "%s: Muon's state in rank files is not supported; have Megatron save it as torch_dist",
            l->r->metadata->path);
    for (int i = 0; i < rs_megatron_optimizers(l->r); i++)
        RS_TRY(read_one_optimizer(l, i, of_optimizer(l->r, chain, i)));
    return RS_OK;
}

static rs_status visit_files(legacy_reader *l, visitor *visit) {
    for (int index = 0; index < rs_cell_count(&l->r->job); index++) {
        l->cell = rs_cell_at(&l->r->job, index);
        if (l->cell.tp == 0 || visit != list_weights)
            RS_TRY_IN_SCRATCH(header, visit_file(l, visit, &header));
    }
    return RS_OK;
}

rs_status rs_megatron_read_legacy(rs_megatron_reader *r) {
    legacy_reader l = {.r = r};
    /* A data loader's folder has no expert rank in its name, so it may sort before rank 0's. */
    const char *first = rs_names_find(&r->folder.names, "mp_rank_*");
    const char *longer;
    RS_TRY(rs_arena_printf(&longer, r->scratch, r->err, "%s_000", first));
    RS_EACH (other, r->folder.names)
        first = rs_same(*other, longer) ? longer : first;
    RS_TRY(rs_arena_printf(&first, r->scratch, r->err, "%s/" MODEL_FILE, first));
    RS_TRY(rs_step_folder_load(&r->common, &r->folder, first, r->scratch, r->err));
    r->state = r->common.root;
    RS_TRY(rs_megatron_read_args(r));
    if (!r->has_args)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has no args, which give the topology of Megatron's rank files",
                       r->common.file->path);
    if (rs_megatron_flag(r->args, "num_experts") &&
        rs_megatron_integer(r->args, "expert_tensor_parallel_size", r->job.tp) != r->job.tp)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: rank files under an expert_tensor_parallel_size of its own are not "
                       "supported; have Megatron save it as torch_dist",
                       r->metadata->path);
    r->is_recast = true;
    size_t chunks = (size_t)r->job.pp * r->job.vpp;
    RS_NEW(l.first_layers, chunks + 1, r->scratch, r->err);
    RS_TRY(expect_files(r));
    RS_TRY(visit_files(&l, count_layers));
    for (size_t chunk = 0; chunk < chunks; chunk++)
        l.first_layers[chunk + 1] += l.first_layers[chunk];
    RS_TRY(visit_files(&l, list_weights));
    RS_TRY(rs_megatron_bind(r));
    return visit_files(&l, place_weights);
}
