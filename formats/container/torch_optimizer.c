/* From a PyTorch optimizer's state_dict to slots, groups and the step. */
#include "container/torch_optimizer.h"

#include "checkpoint/losses.h"
#include "tensor/optimizers.h"

/* The formats whose optimizers count steps for each parameter or flat buffer. */
#define STEP_COUNT_FORMATS "dcp,deepspeed,torch,torch-file,verl,paddle,paddle-unified,paddle-flex"

rs_status rs_torch_slot(int *slot, rs_metadata *metadata, const char *key, rs_error *err) {
    *slot = rs_same(key, "exp_avg") ? RS_MOMENT1 : RS_MOMENT2;
    if (rs_same(key, "exp_avg") || rs_same(key, "exp_avg_sq"))
        return RS_OK;
    RS_TRY(rs_model_slot(slot, &metadata->model, key, metadata->arena, err));
    if (*slot < RS_STANDARD_SLOTS)
        return rs_fail(err, RS_EUNSUPPORTED, "%s: optimizer state called '%s' is not supported",
                       metadata->path, key);
    return RS_OK;
}

rs_status rs_torch_agree_on_step(int64_t *known, bool trusts_replicas,
                                 const rs_torch_archive *archive, const rs_py *value,
                                 rs_error *err) {
    int64_t step;
    RS_TRY(rs_torch_count(&step, archive, value, "step", err));
    if (*known == RS_UNKNOWN)
        *known = step;
    if (*known == step || trusts_replicas)
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "%s holds state of step %" PRId64 ", but earlier state is of step %" PRId64
                   "; the files are from two saves, or some parameters missed steps, in which case "
                   "--replicas first takes the first count for all",
                   archive->file->path, step, *known);
}

static rs_status put_converted(rs_json_writer *json, const char *key,
                               const rs_torch_archive *archive, const rs_py *value,
                               rs_arena *scratch, rs_error *err) {
    if (rs_torch_is_tensor(value)) {
        double number;
        RS_TRY(rs_torch_number(&number, archive, value, err));
        rs_json_put_real(json, key, number);
        return RS_OK;
    }
    json_object *plain;
    RS_TRY(rs_py_to_json(&plain, value, scratch, err));
    rs_json_put_value(json, key, plain);
    return RS_OK;
}

static rs_status put_or_declare(rs_json_writer *json, const char *key, rs_metadata *metadata,
                                const rs_torch_archive *archive, const rs_py *value,
                                rs_extra_state state, rs_error *err) {
    rs_arena scratch = {0};
    rs_status status = put_converted(json, key, archive, value, &scratch, err);
    rs_arena_free(&scratch);
    if (status != RS_EUNSUPPORTED)
        return status;
    return rs_metadata_declare(metadata, state, err, "'%s' of %s, which is no plain value", key,
                               archive->file->path);
}

rs_status rs_torch_put_plain(rs_json_writer *json, const char *key, rs_metadata *metadata,
                             const rs_torch_archive *archive, const rs_py *value, rs_error *err) {
    rs_extra_state state = {.name = "client-state"};
    return put_or_declare(json, key, metadata, archive, value, state, err);
}

rs_status rs_torch_put_setting(rs_json_writer *json, const char *key, rs_metadata *metadata,
                               const rs_torch_archive *archive, const rs_py *value, rs_error *err) {
    rs_extra_state state = {.name = "settings", .format = metadata->format, .is_portable = true};
    return put_or_declare(json, key, metadata, archive, value, state, err);
}

rs_status rs_torch_put_settings(rs_json_writer *json, rs_metadata *metadata,
                                const rs_torch_archive *archive, const rs_py *group,
                                rs_error *err) {
    for (size_t i = 0; i < rs_py_length(group); i++) {
        const char *key = rs_py_string(rs_py_key_at(group, i));
        if (key && !rs_same(key, "params") && !rs_same(key, "step"))
            RS_TRY(rs_torch_put_setting(json, key, metadata, archive, rs_py_at(group, i), err));
    }
    return RS_OK;
}

/* The boxes of a fused shard cycle through its parameters, so the first cycle names them all. */
void rs_torch_put_members(rs_json_writer *json, const rs_metadata *metadata, size_t shard) {
    const rs_shard *stored = &metadata->layout.shards.items[shard];
    RS_EACH (box, stored->boxes) {
        const rs_box *earlier = box;
        while (earlier > stored->boxes.items && earlier[-1].param != box->param)
            earlier--;
        if (earlier == stored->boxes.items)
            rs_json_put_string(json, NULL, metadata->model.params.items[box->param].name);
    }
}

rs_status rs_torch_adopt_instance(rs_metadata *metadata, const rs_json_writer *groups,
                                  size_t instance, rs_error *err) {
    json_object *list;
    RS_TRY(rs_json_tree(&list, groups, err));
    if (instance == 0 && rs_json_length(list) > 0)
        metadata->run.groups = metadata->run.optimizers = NULL; /* the manifest's */
    return rs_run_add_optimizer(&metadata->run, NULL, instance, list, metadata->arena, err);
}

rs_status rs_torch_adopt_groups(rs_metadata *metadata, const rs_json_writer *groups,
                                rs_error *err) {
    return rs_torch_adopt_instance(metadata, groups, 0, err);
}

static int by_shard(const void *left, const void *right) {
    const rs_torch_step *a = left;
    const rs_torch_step *b = right;
    return a->shard != b->shard ? rs_compare_u64(a->shard, b->shard)
                                : rs_compare_u64(b->step, a->step);
}

rs_status rs_torch_adopt_steps(int64_t *most, rs_metadata *metadata, rs_torch_steps *steps,
                               bool trusts_replicas, rs_error *err) {
    const char *example = NULL;
    rs_json_writer json = {.arena = metadata->arena};
    metadata->run.parameter_steps = NULL;
    RS_SORT(*steps, by_shard);
    RS_EACH (counted, *steps)
        *most = counted == steps->items || counted->step > *most ? counted->step : *most;
    rs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < steps->count && !trusts_replicas; i++) {
        const rs_torch_step *counted = &steps->items[i];
        const rs_shard *shard = &metadata->layout.shards.items[counted->shard];
        if (i > 0 && counted[-1].shard == counted->shard && counted[-1].step != counted->step)
            return rs_fail(err, RS_ECORRUPT,
                           "%s: '%s' is of step %" PRId64 " in one file and of step %" PRId64
                           " in another; the files are from two saves (if not, give --replicas "
                           "first)",
                           metadata->path, shard->name, counted[-1].step, counted->step);
        if (counted->step == *most)
            continue;
        example = example ? example : shard->name;
        RS_EACH (box, shard->boxes)
            rs_json_put_integer(&json, metadata->model.params.items[box->param].name,
                                counted->step);
    }
    rs_json_end_object(&json);
    if (!example)
        return RS_OK;
    RS_TRY(rs_json_tree(&metadata->run.parameter_steps, &json, err));
    rs_extra_state state = {
        .name = RS_STATE_STEP_COUNTS, .format = STEP_COUNT_FORMATS, .is_portable = true};
    return rs_metadata_declare(
        metadata, state, err, "step counts that differ between parameters (such as '%s')", example);
}

rs_status rs_torch_place_reduced(rs_metadata *metadata, size_t shard, int slot,
                                 const rs_torch_tensor *tensor, const uint64_t *origin,
                                 const rs_shape *whole, bool trusts_replicas, rs_error *err) {
    const rs_shard *stored = &metadata->layout.shards.items[shard];
    bool is_scalar = whole->ndim <= 1 && rs_shape_elements(whole) == 1;
    bool is_range = rs_torch_is_dense(tensor) && tensor->shape.ndim == whole->ndim;
    uint64_t begin = 0;
    uint64_t earlier = 1; /* the box's elements on the axes so far */
    for (int axis = 0; is_range && axis < whole->ndim; axis++) {
        uint64_t start = origin ? origin[axis] : 0;
        uint64_t size = tensor->shape.dims[axis];
        is_range = start <= whole->dims[axis] && size <= whole->dims[axis] - start &&
                   (earlier <= 1 || size == whole->dims[axis]);
        earlier *= size;
        begin = begin * whole->dims[axis] + start;
    }
    if (!is_range || (!is_scalar && !rs_shard_keeps_order(stored)))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s: the %s of '%s' has a shape of its own, %s, which is supported only in "
                       "whole rows and for a parameter that is not fused or reordered",
                       metadata->files.items[tensor->file]->path, metadata->model.slot_names[slot],
                       stored->name, rs_shape_label(whole).text);
    rs_stored_array array = {.shard = shard,
                             .slot = slot,
                             .file = tensor->file,
                             .offset = tensor->offset,
                             .dtype = tensor->dtype,
                             .shape = tensor->shape};
    return rs_metadata_add_reduced(metadata, &array, whole, begin, trusts_replicas, err);
}

rs_status rs_torch_keep_own(rs_metadata *metadata, const rs_json_writer *own, rs_error *err) {
    rs_json_writer json = {.arena = metadata->arena};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (other, metadata->run.by_format)
        if (!rs_same(other.key, metadata->format))
            rs_json_put_value(&json, other.key, other.value);
    if (own) {
        json_object *state;
        RS_TRY(rs_json_tree(&state, own, err));
        rs_json_put_value(&json, metadata->format, state);
    }
    rs_json_end_object(&json);
    return rs_json_tree(&metadata->run.by_format, &json, err);
}

/* ---- Parameters by number. ---- */

typedef struct numbered {
    size_t group;
    rs_shape shape;
} numbered;

typedef RS_ARRAY(numbered) numbered_list;

static rs_status list_numbered(numbered_list *out, const rs_torch_archive *archive,
                               const rs_py *optimizer, rs_arena *scratch, rs_error *err) {
    const rs_py *groups = rs_py_get(optimizer, "param_groups");
    const rs_py *states = rs_py_get(optimizer, "state");
    for (size_t group = 0; group < rs_py_length(groups); group++) {
        for (size_t i = rs_py_length(rs_py_get(rs_py_at(groups, group), "params")); i > 0; i--) {
            const rs_py *state = rs_py_numbered(states, (int64_t)out->count);
            rs_torch_tensor moment;
            if (!rs_py_get(state, "exp_avg"))
                return rs_fail(err, RS_EUNSUPPORTED,
                               "%s: the optimizer names no parameters, and has no Adam moments "
                               "for number %zu to tell which that is",
                               archive->file->path, out->count);
            RS_TRY(
                rs_torch_tensor_of(&moment, archive, rs_py_get(state, "exp_avg"), "exp_avg", err));
            RS_PUSH(*out, ((numbered){.group = group, .shape = moment.shape}), scratch, err);
        }
    }
    return RS_OK;
}

/* Each candidate goes to the one group whose next parameter has its shape. */
rs_status rs_torch_number_params(rs_indices *out, const rs_torch_archive *archive,
                                 const rs_py *optimizer, const rs_shape *shapes, size_t candidates,
                                 rs_arena *scratch, rs_error *err) {
    numbered_list list = {0};
    rs_indices next = {0}; /* for each group, its next number, or RS_NONE */
    RS_TRY(list_numbered(&list, archive, optimizer, scratch, err));
    for (size_t number = 0; number < list.count; number++) {
        RS_PUSH(*out, RS_NONE, scratch, err);
        if (number == 0 || list.items[number].group != list.items[number - 1].group)
            RS_PUSH(next, number, scratch, err);
    }
    bool is_certain = list.count == candidates;
    for (size_t candidate = 0; candidate < candidates && is_certain; candidate++) {
        size_t matches = 0;
        RS_EACH (number, next) {
            if (*number == RS_NONE ||
                !rs_shape_equal(&list.items[*number].shape, &shapes[candidate]))
                continue;
            matches++;
            out->items[*number] = candidate;
            bool is_last = *number + 1 == list.count ||
                           list.items[*number + 1].group != list.items[*number].group;
            *number = is_last ? RS_NONE : *number + 1;
        }
        is_certain = matches == 1;
    }
    if (is_certain)
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED,
                   "%s: the optimizer does not name its %zu parameters, and their shapes do not "
                   "tell which of the model's %zu tensors each is",
                   archive->file->path, list.count, candidates);
}

const char *rs_torch_slot_key(const rs_param *param, const rs_model *model, int slot) {
    if (!rs_param_has(param, slot) || param->slots[slot].is_average)
        return NULL;
    if (slot == RS_MOMENT1 || slot == RS_MOMENT2)
        return slot == RS_MOMENT1 ? "exp_avg" : "exp_avg_sq";
    return slot >= RS_STANDARD_SLOTS ? model->slot_names[slot] : NULL;
}
