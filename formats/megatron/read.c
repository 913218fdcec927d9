/* Reading a Megatron checkpoint, and its torch_dist form. */
#include "megatron.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define OPTIMIZER "optimizer."
#define STATE OPTIMIZER "state."
#define BUCKETS OPTIMIZER "distributed."
#define NON_PERSISTENT "non_persistent"
#define MOST_STACKED 1000000

/* ---- Finding the iteration. ---- */

int64_t rs_megatron_iteration_in(const char *name) {
    const char *digits = rs_starts_with(name, "iter_") ? name + strlen("iter_") : "";
    size_t length = strspn(digits, "0123456789");
    if (length >= 7 && length < 19 && !digits[length])
        return strtoll(digits, NULL, 10);
    return rs_same(name, RS_MEGATRON_RELEASE) ? 0 : -1;
}

/* `earlier` has the files of a save that is known to have come first, whatever its number. */
static const char *newest_iteration(const rs_source *source, const json_object *earlier) {
    const char *first = rs_json_first(earlier).key;
    const char *newest = NULL;
    RS_EACH (name, source->names)
        if (rs_megatron_iteration_in(*name) > (newest ? rs_megatron_iteration_in(newest) : -1) &&
            !(first && rs_starts_with(first, *name)))
            newest = *name;
    return newest;
}

static bool is_iteration(const rs_source *source) {
    RS_EACH (name, source->names)
        if (rs_starts_with(*name, "mp_rank_00") && !strchr(*name, '.'))
            return true;
    return (rs_source_has(source, RS_MEGATRON_BACKENDS) ||
            rs_source_has(source, RS_MEGATRON_RUN_CONFIG)) &&
           (rs_source_has(source, RS_DCP_METADATA) || rs_source_has(source, RS_MEGATRON_COMMON));
}

/* Other tools, such as verl, write the same pointer file beside folders of other names. */
static bool probe(const rs_source *source) {
    return is_iteration(source) ||
           (rs_source_has(source, RS_MEGATRON_POINTER) && newest_iteration(source, NULL));
}

static rs_status locate_iteration(const char **path, const rs_source *source, rs_error *err) {
    const char *newest = newest_iteration(source, NULL);
    (void)path;
    if (!newest || rs_same(newest, RS_MEGATRON_RELEASE))
        return RS_OK;
    return rs_fail(err, RS_EUSAGE,
                   "%s has no " RS_MEGATRON_POINTER
                   " to say which iteration is complete; give one, "
                   "such as the newest, %s/%s",
                   source->folder, source->folder, newest);
}

static rs_status current_step(const char **name, rs_source *source, rs_error *err) {
    if (!rs_source_has(source, RS_MEGATRON_POINTER))
        return RS_OK;
    RS_TRY(rs_read_pointer(name, source, RS_MEGATRON_POINTER, err));
    if ((*name)[strspn(*name, "0123456789")])
        return RS_OK;
    return rs_arena_printf(name, source->metadata->arena, err, "iter_%07llu",
                           strtoull(*name, NULL, 10));
}

/* Megatron resumes from a non-persistent save if that is newer than the others. */
static rs_status check_non_persistent(rs_source *source, const char *name, rs_error *err) {
    const char *path = source->metadata->path;
    rs_source inside = *source;
    if (!name || !rs_source_has(source, NON_PERSISTENT))
        return RS_OK;
    RS_TRY(rs_source_list(&inside.names, source, NON_PERSISTENT, err));
    const char *newest = newest_iteration(&inside, NULL);
    if (newest && rs_megatron_iteration_in(newest) > rs_megatron_iteration_in(name))
        return rs_fail(err, RS_EUSAGE,
                       "%s has a newer save than %s in " NON_PERSISTENT "; give %s/%s or "
                       "%s/" NON_PERSISTENT "/%s",
                       path, name, path, name, path, newest);
    return rs_source_ignore(source, NON_PERSISTENT, err);
}

/* A newer folder than the pointer's is an unfinished save, or one that the run was set back from.
 * Only the user knows which of the two steps is wanted. But a job that fine-tunes from our folder
 * may count from 0 again, and then our reshard.json has been passed over. */
static rs_status enter(rs_megatron_reader *r, rs_source *source) {
    const char *path = source->metadata->path;
    const char *name = NULL;
    json_object *outdated = NULL;
    if (!source->manifest)
        RS_TRY(rs_source_json(&outdated, source, "reshard.json", r->scratch, r->err));
    const char *newest = newest_iteration(source, rs_json_get(outdated, "files"));
    if (!newest && is_iteration(source))
        return rs_step_folder_enter(&r->folder, source, NULL, r->err);
    rs_status status = current_step(&name, source, r->err);
    if (status == RS_OK && name &&
        (rs_megatron_iteration_in(name) < 0 || !rs_source_has(source, name)))
        status = rs_fail(r->err, RS_ECORRUPT,
                         "%s/" RS_MEGATRON_POINTER " names %s, and that iteration is missing", path,
                         name);
    if (status == RS_ECORRUPT && newest)
        return rs_advise(r->err, "; the newest one there is %s/%s", path, newest);
    RS_TRY(status);
    if (name && newest && rs_megatron_iteration_in(newest) > rs_megatron_iteration_in(name))
        return rs_fail(r->err, RS_EUSAGE,
                       "%s/" RS_MEGATRON_POINTER " names %s, but %s is newer: its save is "
                       "unfinished, or the run was set back. Give %s/%s or %s/%s",
                       path, name, newest, path, name, path, newest);
    RS_TRY(check_non_persistent(source, name, r->err));
    RS_EACH (other, source->names)
        if (rs_megatron_iteration_in(*other) >= 0 && !rs_same(*other, name))
            RS_TRY(rs_source_ignore(source, *other, r->err));
    return rs_step_folder_enter(&r->folder, source, name, r->err);
}

/* ---- Stacks. A key without a layer's or an expert's number has a leading axis for it. ---- */

typedef struct stored_stack {
    const char *key;
    bool has_layers;
    const char *experts; /* where the key has RS_MEGATRON_STACKED_EXPERTS, or NULL */
    int axes;
    uint64_t count;
    rs_shape each;
} stored_stack;

static rs_status describe_stack(stored_stack *out, const rs_megatron_reader *r, const char *key,
                                const rs_shape *shape) {
    *out =
        (stored_stack){.key = key, .experts = strstr(key, RS_MEGATRON_STACKED_EXPERTS), .count = 1};
    rs_name_match layers;
    out->has_layers = rs_name_find(&layers, key, RS_MEGATRON_LAYERS, RS_AT_COMPONENT) &&
                      !isdigit((unsigned char)key[layers.end]);
    if (!strstr(key, ".layers.") ||
        (out->has_layers && out->experts && out->experts < key + layers.end))
        out->experts = NULL;
    out->axes = out->has_layers + (out->experts != NULL);
    for (int axis = 0; axis < shape->ndim; axis++) {
        if (axis < out->axes)
            out->count *= shape->dims[axis];
        else
            rs_shape_push(&out->each, shape->dims[axis]);
    }
    if (shape->ndim < out->axes || out->count > MOST_STACKED)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: Megatron saved '%s' with shape %s, which is no stack of layers",
                       r->metadata->path, key, rs_shape_label(shape).text);
    return RS_OK;
}

/* Puts a member's numbers into its stack's key. */
static rs_status member_name(const char **out, const rs_megatron_reader *r, const stored_stack *s,
                             const uint64_t *index, rs_arena *arena) {
    rs_name_match match;
    RS_TRY(rs_arena_printf(out, arena, r->err, "%s", s->key));
    if (s->experts && rs_name_find(&match, *out, RS_MEGATRON_STACKED_EXPERTS, RS_AT_ANY_BYTE)) {
        match.number = (uint32_t)index[s->has_layers];
        RS_TRY(rs_name_replace(out, match, RS_MEGATRON_EXPERTS "{expert}.", arena, r->err));
    }
    if (!s->has_layers)
        return RS_OK;
    if (!s->experts)
        RS_TRY(rs_name_rewrite(out, RS_MEGATRON_LAYERS RS_MEGATRON_OWN_MLP_NORM, RS_AT_COMPONENT,
                               RS_MEGATRON_LAYERS RS_MEGATRON_MLP_NORM, arena, r->err));
    rs_name_find(&match, *out, RS_MEGATRON_LAYERS, RS_AT_COMPONENT);
    match.number = (uint32_t)index[0];
    return rs_name_replace(out, match, RS_MEGATRON_LAYERS "{layer}.", arena, r->err);
}

/* The position on the leading axes of member `number` of a box. */
static void locate(uint64_t index[2], const stored_stack *s, const rs_shape *box, uint64_t number) {
    index[0] = s->axes == 2 ? number / box->dims[1] : number;
    index[1] = s->axes == 2 ? number % box->dims[1] : 0;
}

static rs_status list_stack(rs_megatron_reader *r, const rs_state_tree *dcp,
                            const rs_state_entry *entry) {
    stored_stack s;
    RS_TRY(describe_stack(&s, r, entry->key, &entry->shape));
    for (uint64_t number = 0; number < s.count; number++) {
        uint64_t index[2];
        const char *name;
        locate(index, &s, &entry->shape, number);
        RS_TRY(member_name(&name, r, &s, index, r->scratch));
        RS_TRY(rs_megatron_list_tensor(r, name, &s.each, dcp->path));
    }
    return RS_OK;
}

static rs_status place_chunk(rs_megatron_reader *r, const char *key, int slot,
                             const rs_torch_tensor *tensor, const uint64_t *origin,
                             rs_arena *names) {
    stored_stack s;
    RS_TRY(describe_stack(&s, r, key, &tensor->shape));
    for (uint64_t number = 0; number < s.count; number++) {
        rs_torch_tensor member = {.file = tensor->file,
                                  .dtype = tensor->dtype,
                                  .shape = s.each,
                                  .offset = tensor->offset};
        uint64_t index[2];
        const char *name;
        size_t shard;
        locate(index, &s, &tensor->shape, number);
        for (int axis = 0; axis < s.axes && axis < (int)RS_COUNT(index); axis++) {
            member.offset += index[axis] * tensor->strides[axis] * rs_dtype_size(tensor->dtype);
            index[axis] += origin[axis];
        }
        memcpy(member.strides, tensor->strides + s.axes, s.each.ndim * sizeof *member.strides);
        RS_TRY(member_name(&name, r, &s, index, names));
        RS_TRY(rs_megatron_shard(&shard, r, name));
        RS_TRY(rs_torch_place(&r->placer, shard, slot, &member, origin + s.axes, r->err));
    }
    return RS_OK;
}

static rs_status place_entry(rs_megatron_reader *r, const rs_state_tree *dcp,
                             const rs_state_entry *entry, const char *key, int slot) {
    RS_EACH (chunk, entry->chunks) {
        rs_torch_tensor tensor;
        RS_TRY(rs_state_tensor(&tensor, dcp, entry, chunk, r->err));
        RS_TRY_IN_SCRATCH(names, place_chunk(r, key, slot, &tensor, chunk->origin, &names));
    }
    return RS_OK;
}

/* ---- fully_sharded_model_space. A tensor of state has an axis for each of its weight's, which
 * numbers the equal parts that ranks cut it into, and a last one for a part's elements. ---- */

/* Gives the shape of one part, unless the state has another form. */
static bool is_cut_into_parts(rs_shape *part, const stored_stack *s, const rs_shape *weight,
                              const rs_shape *state) {
    bool fits = state->ndim == weight->ndim + 1;
    *part = (rs_shape){0};
    for (int axis = 0; axis < weight->ndim && fits; axis++) {
        uint64_t parts = state->dims[axis];
        fits = parts > 0 && weight->dims[axis] % parts == 0 &&
               (axis < s->axes ? parts == weight->dims[axis] : parts == 1 || axis < s->axes + 2);
        if (fits && axis >= s->axes)
            rs_shape_push(part, weight->dims[axis] / parts);
    }
    return fits && rs_shape_elements(part) == state->dims[weight->ndim];
}

static rs_status place_flat_chunk(rs_megatron_reader *r, const stored_stack *s,
                                  const rs_shape *part, int slot, const rs_torch_tensor *tensor,
                                  const uint64_t *origin, rs_arena *names) {
    const uint64_t *place = origin + s->axes;
    uint64_t width = rs_shape_cols(part);
    uint64_t count = rs_shape_elements(&tensor->shape);
    uint64_t begin = place[part->ndim];
    uint64_t size = rs_shape_elements(part);
    const char *name;
    size_t shard;
    if (count == 0)
        return RS_OK;
    if (count != tensor->shape.dims[tensor->shape.ndim - 1] || begin > size ||
        count > size - begin || (part->ndim > 0 && place[0] >= s->each.dims[0] / part->dims[0]) ||
        (part->ndim > 1 && place[1] >= s->each.dims[1] / part->dims[1]))
        return rs_fail(r->err, RS_ECORRUPT, "%s: a chunk of the state of '%s' lies outside it",
                       r->metadata->files.items[tensor->file]->path, s->key);
    RS_TRY(member_name(&name, r, s, origin, names));
    RS_TRY(rs_megatron_shard(&shard, r, name));
    if (width != rs_shape_cols(&s->each)) {
        rs_rect columns = {.col = place[1] * width, .rows = rs_shape_rows(&s->each), .cols = width};
        RS_TRY(rs_torch_part(&shard, &r->placer, shard, columns, false, r->err));
    }
    begin += part->ndim > 0 ? place[0] * size : 0;
    return shard == RS_NONE
               ? RS_OK
               : rs_torch_place_flat(r->metadata, shard, slot, tensor, 0, begin, count, r->err);
}

static rs_status place_flat_entry(rs_megatron_reader *r, const rs_state_tree *dcp,
                                  const rs_state_entry *entry, const rs_state_entry *weight,
                                  int slot) {
    stored_stack s;
    rs_shape part;
    RS_TRY(describe_stack(&s, r, weight->key, &weight->shape));
    if (!is_cut_into_parts(&part, &s, &weight->shape, &entry->shape))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: '%s' has shape %s, which is neither its weight's %s nor parts of that",
                       dcp->path, entry->key, rs_shape_label(&entry->shape).text,
                       rs_shape_label(&weight->shape).text);
    r->is_recast = r->is_distributed = true;
    RS_EACH (chunk, entry->chunks) {
        rs_torch_tensor tensor;
        RS_TRY(rs_state_tensor(&tensor, dcp, entry, chunk, r->err));
        RS_TRY_IN_SCRATCH(names,
                          place_flat_chunk(r, &s, &part, slot, &tensor, chunk->origin, &names));
    }
    return RS_OK;
}

/* ---- torch_dist. ---- */

static bool is_of_optimizer(const rs_state_entry *entry) {
    return rs_starts_with(rs_megatron_unchained(entry->key), OPTIMIZER);
}

static bool is_weight(const rs_state_entry *entry) {
    return entry->is_tensor && !is_of_optimizer(entry) && !strstr(entry->key, "._extra_state");
}

static rs_status read_state(rs_megatron_reader *r, const rs_state_tree *dcp,
                            const rs_state_entry *entry) {
    const char *kind = rs_megatron_unchained(entry->key);
    const char *key = rs_starts_with(kind, STATE) ? strchr(kind + strlen(STATE), '.') : NULL;
    const rs_state_entry *weight = key ? rs_state_find(dcp, key + 1) : NULL;
    int slot = RS_MASTER;
    if (!weight || !weight->is_tensor || !entry->is_tensor)
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s: '%s' is the state of no weight", dcp->path,
                       entry->key);
    kind += strlen(STATE);
    RS_TRY(rs_arena_printf(&kind, r->scratch, r->err, "%.*s", (int)(key - kind), kind));
    if (!rs_same(kind, "param") && !rs_same(kind, "fp32_param"))
        RS_TRY(rs_torch_slot(&slot, r->metadata, kind, r->err));
    RS_TRY(rs_megatron_check_state_type(r, entry->key, slot, entry->dtype));
    if (!rs_shape_equal(&weight->shape, &entry->shape))
        return place_flat_entry(r, dcp, entry, weight, slot);
    return place_entry(r, dcp, entry, key + 1, slot);
}

/* Megatron's other formats keep their iterations in the same folders. */
static rs_status check_backend(const rs_megatron_reader *r) {
    const rs_attachment *file =
        rs_metadata_attachment(r->metadata, RS_MEGATRON_KEPT RS_MEGATRON_BACKENDS);
    json_object *backends = NULL;
    if (file)
        RS_TRY(rs_json_load(&backends, file->file, r->scratch, r->err));
    const char *backend = rs_json_string(rs_json_get(backends, "sharded_backend"));
    if (backend && !rs_same(backend, "torch_dist"))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s was saved by Megatron as %s, which is not supported", r->metadata->path,
                       backend);
    return RS_OK;
}

static rs_status open_common(rs_megatron_reader *r, const rs_state_tree *dcp) {
    const rs_state_entry *item = rs_state_find(dcp, RS_MEGATRON_COMMON_ITEM);
    RS_TRY(
        item ? rs_state_open(&r->common, dcp, item, r->scratch, r->err)
             : rs_step_folder_load(&r->common, &r->folder, RS_MEGATRON_COMMON, r->scratch, r->err));
    r->state = item ? rs_py_at(r->common.root, 0) : r->common.root;
    r->has_common_item = item != NULL;
    r->has_old_classes = dcp->has_old_classes;
    if (!r->state || r->state->kind != RS_PY_DICT)
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s holds no common state of Megatron's",
                       r->common.file->path);
    if (rs_py_is_true(rs_py_get(rs_py_get(r->state, "content_metadata"), "singleton_local_shards")))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s was saved by Megatron with singleton_local_shards, which is not "
                       "supported",
                       r->metadata->path);
    return rs_megatron_read_args(r);
}

static rs_status read_distributed(rs_megatron_reader *r) {
    bool reads_optimizer = !r->options->skips_optimizer;
    rs_state_tree dcp;
    RS_TRY(check_backend(r));
    RS_TRY(rs_dcp_load(&dcp, &r->folder, r->scratch, r->err));
    if (rs_megatron_is_fsdp(&dcp))
        return rs_megatron_read_fsdp(r, &dcp);
    RS_TRY(open_common(r, &dcp));
    RS_EACH (entry, dcp.entries) {
        r->has_buckets |=
            reads_optimizer && rs_starts_with(rs_megatron_unchained(entry->key), BUCKETS);
        if (!is_weight(entry))
            continue;
        RS_TRY(list_stack(r, &dcp, entry));
        RS_PUSH(r->weight_keys, entry->key, r->scratch, r->err);
    }
    r->is_recast = r->is_distributed = r->has_buckets;
    if (r->has_buckets && !r->args)
        RS_TRY(rs_megatron_infer_job(r, &dcp));
    /* The last stage trains a copy of a tied embedding, which only the buckets hold. */
    const rs_state_entry *embedding = rs_state_find(&dcp, RS_MEGATRON_EMBEDDING);
    if (r->has_buckets && embedding && r->job.pp > 1 && r->metadata->model.family &&
        !rs_state_find(&dcp, RS_MEGATRON_HEAD))
        RS_TRY(rs_megatron_list_tensor(r, RS_MEGATRON_HEAD, &embedding->shape, dcp.path));
    RS_TRY(rs_megatron_bind(r));
    RS_EACH (entry, dcp.entries)
        if (is_weight(entry))
            RS_TRY(place_entry(r, &dcp, entry, entry->key, RS_WEIGHT));
    if (reads_optimizer) {
        RS_TRY(rs_megatron_check_optimizer(r));
        RS_EACH (entry, dcp.entries)
            if (is_of_optimizer(entry) &&
                !rs_starts_with(rs_megatron_unchained(entry->key), BUCKETS))
                RS_TRY(read_state(r, &dcp, entry));
    }
    if (r->has_buckets)
        RS_TRY(rs_megatron_read_buckets(r, &dcp));
    return rs_megatron_keep_objects(r, &dcp);
}

/* ---- Either form. ---- */

rs_status rs_megatron_check_optimizer(const rs_megatron_reader *r) {
    const char *name = rs_py_string(rs_py_get(r->args, "optimizer"));
    bool is_saved = r->has_buckets || !rs_py_is_none(rs_py_get(r->state, "optimizer"));
    if (is_saved && name && !rs_same(name, "adam") && !rs_same(name, "sgd") &&
        !rs_same(name, "muon") && !rs_same(name, "dist_muon"))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s was saved by Megatron with --optimizer %s, whose state is not supported",
                       r->metadata->path, name);
    return RS_OK;
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_megatron_reader r = {.metadata = metadata,
                            .options = source->options,
                            .placer = {.metadata = metadata},
                            .step = RS_UNKNOWN,
                            .object_bytes = {.arena = metadata->arena},
                            .scratch = scratch,
                            .err = err};
    RS_TRY(enter(&r, source));
    RS_TRY(rs_megatron_keep_side_files(&r));
    /* A data loader's state lies in a rank's folder in torch_dist too. */
    r.is_legacy = rs_names_find(&r.folder.names, "mp_rank_*") &&
                  !rs_names_find(&r.folder.names, RS_DCP_METADATA) &&
                  !rs_names_find(&r.folder.names, RS_MEGATRON_BACKENDS);
    RS_TRY(r.is_legacy ? rs_megatron_read_legacy(&r) : read_distributed(&r));
    RS_TRY(rs_megatron_check_masters(&r));
    RS_TRY(rs_megatron_read_run(&r));

    /* The shards are whole, whatever the job's topology, which only rules can make use of. */
    if (metadata->model.family)
        metadata->layout.topology = r.job;
    if (rs_model_is_trained(&metadata->model) &&
        (r.is_distributed || rs_megatron_flag(r.args, "use_distributed_optimizer")))
        metadata->layout.scheme = RS_MEGATRON_SCHEME;
    return rs_megatron_keep(&r);
}

static rs_status read_folder(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}

static const rs_option options[] = {
    {.name = "trust-file-names",
     .help = "paddle, megatron: do not check that each rank's file holds that rank's part",
     .parse = rs_parse_switch,
     .offset = offsetof(rs_megatron_options, trusts_file_names),
     .flags = RS_READ_OPTION},
    {.name = "fully-reshardable",
     .help = "megatron: write torch_dist for Core 0.14 or later, whatever the source has",
     .parse = rs_parse_switch,
     .offset = offsetof(rs_megatron_options, is_fully_reshardable),
     .flags = RS_WRITE_OPTION},
    {0},
};

const rs_format rs_format_megatron = {
    .name = RS_MEGATRON,
    .framework = RS_MEGATRON,
    .cut_by_loader = RS_HAS_ALL,
    .options = options,
    .options_size = sizeof(rs_megatron_options),
    .file_names =
        {
            [RS_FILE_OPTIMIZER] = "distrib_optim.pt",
            [RS_FILE_STEP_FOLDER] = "iter_[0-9]*",
            [RS_FILE_POINTER] = "latest_checkpointed_iteration.txt",
        },
    .saved_along = "iter_*/run_config.yaml iter_*/metadata.json iter_*/common.pt "
                   "iter_*/train_state.pt latest_train_state.pt run_config.yaml",
    .probe = probe,
    .locate = locate_iteration,
    .current_step = current_step,
    .read = read_folder,
    .plan_layout = rs_megatron_plan_layout,
    .plan_files = rs_megatron_plan_files,
};
