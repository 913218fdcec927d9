/* From a PyTorch optimizer's state_dict to slots, groups and the step. */
#include "container/torch_optimizer.h"

#include "checkpoint/losses.h"
#include "tensor/optimizers.h"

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
        if (box != stored->boxes.items && box->param == stored->boxes.items[0].param)
            return;
        rs_json_put_string(json, NULL, metadata->model.params.items[box->param].name);
    }
}

rs_status rs_torch_adopt_groups(rs_metadata *metadata, const rs_json_writer *groups,
                                rs_error *err) {
    json_object *list;
    RS_TRY(rs_json_tree(&list, groups, err));
    if (rs_json_length(list) > 0)
        metadata->run.groups = metadata->run.optimizers = NULL; /* the manifest's */
    return rs_run_add_optimizer(&metadata->run, NULL, 0, list, metadata->arena, err);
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
