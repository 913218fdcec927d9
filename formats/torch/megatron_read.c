/* Reading a Megatron checkpoint, and its torch_dist form. */
#include "megatron.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define COMMON_FILE "common.pt"
#define COMMON_ITEM "common_state/shard_0_1"
#define OPTIMIZER "optimizer."
#define STATE OPTIMIZER "state."
#define MOST_STACKED 1000000

static bool probe(const rs_source *source) {
    RS_EACH (name, source->names)
        if (rs_starts_with(*name, "mp_rank_00") && !strchr(*name, '.'))
            return true;
    return rs_source_has(source, RS_MEGATRON_POINTER) ||
           (rs_source_has(source, "metadata.json") && rs_source_has(source, RS_DCP_METADATA));
}

static rs_status current_step(const char **name, rs_source *source, rs_error *err) {
    if (!rs_source_has(source, RS_MEGATRON_POINTER))
        return RS_OK;
    RS_TRY(rs_read_pointer(name, source, RS_MEGATRON_POINTER, err));
    if (!isdigit((unsigned char)**name))
        return RS_OK;
    return rs_arena_printf(name, source->catalog->arena, err, "iter_%07llu",
                           strtoull(*name, NULL, 10));
}

static rs_status enter(rs_megatron_reader *r, rs_source *source) {
    const char *name = NULL;
    size_t file;
    RS_TRY(current_step(&name, source, r->err));
    if (rs_source_has(source, "latest_train_state.pt")) /* a copy of the step's own */
        RS_TRY(rs_source_use(&file, source, "latest_train_state.pt", r->err));
    return rs_step_folder_enter(&r->folder, source, name, r->err);
}

/* ---- Stacks. A key without a layer's or an expert's number has a leading axis for it. ---- */

typedef struct stack {
    const char *key;
    bool has_layers;
    const char *experts; /* where the key has RS_MEGATRON_STACKED_EXPERTS, or NULL */
    int axes;
    uint64_t count;
    rs_shape each;
} stack;

static rs_status describe_stack(stack *out, const rs_megatron_reader *r, const char *key,
                                const rs_shape *shape) {
    *out = (stack){key, .experts = strstr(key, RS_MEGATRON_STACKED_EXPERTS), .count = 1};
    out->has_layers = rs_starts_with(key, RS_MEGATRON_LAYERS) &&
                      !isdigit((unsigned char)key[strlen(RS_MEGATRON_LAYERS)]);
    if (!rs_starts_with(key, RS_MEGATRON_LAYERS) ||
        (out->experts && out->experts < key + strlen(RS_MEGATRON_LAYERS)))
        out->experts = NULL;
    out->axes = out->has_layers + (out->experts != NULL);
    for (int axis = 0; axis < shape->ndim; axis++) {
        if (axis < out->axes)
            out->count *= shape->dims[axis];
        else
            rs_shape_push(&out->each, shape->dims[axis]);
    }
    if (shape->ndim < out->axes || out->count > MOST_STACKED)
        return rs_fail(r->err, RS_ECORRUPT, "%s: '%s' has shape %s, which is no stack of layers",
                       r->catalog->path, key, rs_shape_label(shape).text);
    return RS_OK;
}

static rs_status member_name(const char **out, const rs_megatron_reader *r, const stack *s,
                             const uint64_t *index, rs_arena *arena) {
    rs_text name = {.arena = arena};
    const char *rest = s->key;
    if (s->has_layers) {
        rs_text_printf(&name, RS_MEGATRON_LAYERS "%" PRIu64 ".", index[0]);
        rest += strlen(RS_MEGATRON_LAYERS);
    }
    if (s->has_layers && rs_starts_with(rest, RS_MEGATRON_OWN_MLP_NORM) && !s->experts) {
        rs_text_printf(&name, RS_MEGATRON_MLP_NORM);
        rest += strlen(RS_MEGATRON_OWN_MLP_NORM);
    }
    if (s->experts) {
        rs_text_printf(&name, "%.*s" RS_MEGATRON_EXPERTS "%" PRIu64 ".", (int)(s->experts - rest),
                       rest, index[s->has_layers]);
        rest = s->experts + strlen(RS_MEGATRON_STACKED_EXPERTS);
    }
    rs_text_printf(&name, "%s", rest);
    *out = name.bytes;
    return rs_text_check(&name, r->err);
}

/* The position on the leading axes of member `number` of a box. */
static void locate(uint64_t index[2], const stack *s, const rs_shape *box, uint64_t number) {
    index[0] = s->axes == 2 ? number / box->dims[1] : number;
    index[1] = s->axes == 2 ? number % box->dims[1] : 0;
}

static rs_status sight_stack(rs_megatron_reader *r, const rs_dcp *dcp, const rs_dcp_entry *entry) {
    stack s;
    RS_TRY(describe_stack(&s, r, entry->key, &entry->shape));
    for (uint64_t number = 0; number < s.count; number++) {
        uint64_t index[2];
        const char *name;
        locate(index, &s, &entry->shape, number);
        RS_TRY(member_name(&name, r, &s, index, r->scratch));
        RS_TRY(rs_megatron_sight(r, name, &s.each, dcp->path));
    }
    return RS_OK;
}

static rs_status place_chunk(rs_megatron_reader *r, const char *key, int slot,
                             const rs_torch_tensor *tensor, const uint64_t *origin,
                             rs_arena *names) {
    stack s;
    RS_TRY(describe_stack(&s, r, key, &tensor->shape));
    for (uint64_t number = 0; number < s.count; number++) {
        rs_torch_tensor member = {tensor->file, tensor->dtype, s.each, .offset = tensor->offset};
        uint64_t index[2];
        const char *name;
        size_t view;
        locate(index, &s, &tensor->shape, number);
        for (int axis = 0; axis < s.axes; axis++) {
            member.offset += index[axis] * tensor->strides[axis] * rs_dtype_size(tensor->dtype);
            index[axis] += origin[axis];
        }
        memcpy(member.strides, tensor->strides + s.axes, s.each.ndim * sizeof *member.strides);
        RS_TRY(member_name(&name, r, &s, index, names));
        RS_TRY(rs_megatron_view(&view, r, name));
        RS_TRY(rs_torch_place(&r->placer, view, slot, &member, origin + s.axes, r->err));
    }
    return RS_OK;
}

static rs_status place_entry(rs_megatron_reader *r, const rs_dcp *dcp, const rs_dcp_entry *entry,
                             const char *key, int slot) {
    RS_EACH (chunk, entry->chunks) {
        rs_torch_tensor tensor;
        RS_TRY(rs_dcp_tensor(&tensor, dcp, entry, chunk, r->err));
        RS_TRY_IN_SCRATCH(names, place_chunk(r, key, slot, &tensor, chunk->origin, &names));
    }
    return RS_OK;
}

/* ---- torch_dist. ---- */

/* An optimizer that is one of a chain may put "chained_<number>." before its keys. */
static const char *unchained(const char *key) {
    return rs_starts_with(key, "chained_") && strchr(key, '.') ? strchr(key, '.') + 1 : key;
}

static bool is_weight(const rs_dcp_entry *entry) {
    return entry->is_tensor && !rs_starts_with(unchained(entry->key), OPTIMIZER) &&
           !strstr(entry->key, "._extra_state");
}

static rs_status read_state(rs_megatron_reader *r, const rs_dcp *dcp, const rs_dcp_entry *entry) {
    const char *kind = unchained(entry->key) + strlen(STATE);
    const char *key = strchr(kind, '.');
    int slot = RS_MASTER;
    if (!key)
        return rs_note(r->catalog, r->err, "dropped '%s'", entry->key);
    RS_TRY(rs_arena_printf(&kind, r->scratch, r->err, "%.*s", (int)(key - kind), kind));
    if (!rs_same(kind, "param") && !rs_same(kind, "fp32_param"))
        RS_TRY(rs_torch_slot(&slot, r->catalog, kind, r->err));
    const rs_dcp_entry *weight = rs_dcp_find(dcp, key + 1);
    if (!weight || !rs_shape_equal(&weight->shape, &entry->shape))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: '%s' is not shaped like a weight; fully_sharded_model_space is not "
                       "supported",
                       dcp->path, entry->key);
    if (slot == RS_MASTER && entry->dtype != RS_F32)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: '%s' is not fp32; the precision-aware optimizer is not supported",
                       dcp->path, entry->key);
    return place_entry(r, dcp, entry, key + 1, slot);
}

static rs_status open_common(rs_megatron_reader *r, const rs_dcp *dcp) {
    const rs_dcp_entry *item = rs_dcp_find(dcp, COMMON_ITEM);
    size_t file;
    if (rs_step_folder_find(&r->folder, "metadata.json"))
        RS_TRY(rs_step_folder_use(&file, &r->folder, "metadata.json", r->err));
    RS_TRY(item ? rs_dcp_open(&r->common, dcp, item, r->scratch, r->err)
                : rs_step_folder_load(&r->common, &r->folder, COMMON_FILE, r->scratch, r->err));
    r->state = item ? rs_py_at(r->common.root, 0) : r->common.root;
    if (rs_py_is_true(rs_py_get(rs_py_get(r->state, "content_metadata"), "singleton_local_shards")))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s was saved with singleton_local_shards, which is not supported",
                       r->catalog->path);
    return rs_megatron_read_args(r);
}

/* The last stage trains a copy of a tied embedding, which only the buckets hold. */
static rs_status sight_tied_copy(rs_megatron_reader *r, const rs_dcp *dcp) {
    const rs_dcp_entry *embedding = rs_dcp_find(dcp, RS_MEGATRON_EMBEDDING);
    if (!embedding || r->job.pp == 1 || !r->catalog->model.family ||
        rs_megatron_flag(r, "untie_embeddings_and_output_weights"))
        return RS_OK;
    return rs_megatron_sight(r, RS_MEGATRON_HEAD, &embedding->shape, dcp->path);
}

static rs_status read_distributed(rs_megatron_reader *r) {
    rs_dcp dcp;
    bool has_buckets = false;
    RS_TRY(rs_dcp_load(&dcp, &r->folder, r->scratch, r->err));
    RS_TRY(open_common(r, &dcp));
    RS_EACH (entry, dcp.entries) {
        has_buckets |= rs_starts_with(unchained(entry->key), OPTIMIZER "distributed.");
        if (is_weight(entry))
            RS_TRY(sight_stack(r, &dcp, entry));
    }
    if (has_buckets)
        RS_TRY(sight_tied_copy(r, &dcp));
    RS_TRY(rs_megatron_bind(r));
    RS_EACH (entry, dcp.entries) {
        if (is_weight(entry))
            RS_TRY(place_entry(r, &dcp, entry, entry->key, RS_WEIGHT));
        else if (entry->is_tensor && rs_starts_with(unchained(entry->key), STATE))
            RS_TRY(read_state(r, &dcp, entry));
    }
    if (has_buckets)
        return rs_megatron_read_buckets(r, &dcp);
    const rs_py *outer = rs_py_get(r->state, "optimizer");
    const rs_py *first = rs_py_numbered(outer, 0);
    return rs_megatron_read_groups(r, &r->common, rs_py_get(first ? first : outer, "optimizer"));
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_catalog *catalog = source->catalog;
    rs_megatron_reader r = {catalog, .placer = {.catalog = catalog}, .step = RS_UNKNOWN,
                            .scratch = scratch, .err = err};
    RS_TRY(enter(&r, source));
    RS_TRY(rs_step_folder_find(&r.folder, "mp_rank_*") ? rs_megatron_read_legacy(&r)
                                                       : read_distributed(&r));
    RS_TRY(rs_megatron_read_run(&r));
    if (!rs_py_is_none(r.args) && !catalog->trusts_replicas)
        RS_TRY(rs_megatron_check_masters(&r));
    /* The views are whole, whatever the job's topology, which only rules can make use of. */
    if (catalog->model.family)
        catalog->layout.topology = r.job;
    return rs_step_folder_leave(&r.folder, err);
}

static rs_status read_folder(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}

const rs_format rs_format_megatron = {
    .name = RS_MEGATRON,
    .framework = RS_MEGATRON,
    .cut_by_loader = RS_HAS_ALL,
    .probe = probe,
    .current_step = current_step,
    .read = read_folder,
    .draft = rs_megatron_draft,
};
