/* Tensors that a job has saved whole: "modules_to_save", trained biases, and the embedding and head
 * of a resized vocabulary. */
#include "merger.h"

#include "checkpoint/adapter_config.h"
#include "family/adapters.h"
#include "family/names.h"
#include "family/wrappers.h"
#include "tensor/rearrange.h"

#define DECODER_WORDS "decoder_vocab_size"

static bool is_over_vocabulary(const rs_merger *m, const rs_param *param) {
    return (param->is_vocabulary || param->is_opaque) && !param->is_dropped && m->words > 0 &&
           rs_shape_rows(&param->shape) == m->words;
}

/* ---- Listing them. ---- */

static rs_status describe(rs_saved_tensor *out, const rs_merger *m, size_t index) {
    const rs_param *param = &m->source->model.params.items[index];
    const char *plain;
    RS_TRY(rs_plain_name(&plain, param->name, m->arena, m->err));
    const char *name = plain;
    RS_TRY(rs_name_rewrite(&name, RS_SAVED_MODULE, RS_AT_COMPONENT, "", m->arena, m->err));
    RS_TRY(rs_name_rewrite(&name, "modules_to_save.", RS_AT_COMPONENT, "", m->arena, m->err));
    *out = (rs_saved_tensor){.param = index, .name = name, .is_trained_copy = name != plain};
    /* Of tied names, the job may have saved only one. */
    if (param->aliases.count > 0 && !out->is_trained_copy &&
        rs_adapter_config_is_canonical(m->config) && m->stored_names[index] &&
        rs_map_get(&m->source->model.by_name, m->stored_names[index]) == index)
        out->name = m->stored_names[index];
    return RS_OK;
}

static bool is_resized(const rs_merger *m, const rs_saved_tensor *saved) {
    const rs_model *base = &m->replaced->model;
    size_t index = saved->base_name ? rs_map_get(&base->by_name, saved->base_name) : RS_NONE;
    return index != RS_NONE && is_over_vocabulary(m, &base->params.items[index]) &&
           rs_shape_rows(&m->source->model.params.items[saved->param].shape) != m->words;
}

/* PEFT may save a module's original beside the copy that it has trained. */
static rs_status add_saved(rs_saved_tensors *list, rs_map *by_name, const rs_merger *m,
                           rs_saved_tensor saved) {
    const char *key = saved.base_name ? saved.base_name : saved.name;
    size_t index = rs_map_get(by_name, key);
    if (index >= list->count) {
        RS_TRY(rs_map_put(by_name, key, list->count, m->arena, m->err));
        RS_PUSH(*list, saved, m->arena, m->err);
        return RS_OK;
    }
    rs_saved_tensor *earlier = &list->items[index];
    if (!rs_same(earlier->name, saved.name))
        return rs_fail(m->err, RS_EUSAGE, "the job's '%s' and '%s' both fit the base's '%s'",
                       earlier->name, saved.name, key);
    const char *stored = m->source->model.params.items[earlier->param].name;
    if (saved.is_trained_copy || rs_name_has(stored, "original_module.", RS_AT_COMPONENT))
        *earlier = saved;
    return RS_OK;
}

/* Whether a frozen tensor's layer computes with a trained copy instead. That copy may be stored
 * under a tied name. */
static rs_status has_copy(bool *out, const rs_merger *m, const char *name) {
    RS_TRY(rs_adapter_live_name(&name, name, true, m->arena, m->err));
    *out = rs_map_get(&m->source->model.by_name, name) != RS_NONE;
    return RS_OK;
}

/* Names a frozen tensor after a layer that still computes with it, or else NULL. Only stored names
 * count, as a config may tie a head that the job's class lacks. */
static rs_status name_frozen(rs_saved_tensor *saved, const rs_merger *m) {
    bool is_replaced;
    RS_TRY(has_copy(&is_replaced, m, saved->name));
    RS_EACH (shard, m->source->layout.shards) {
        if (!is_replaced)
            break;
        if (shard->boxes.count != 1 || shard->boxes.items[0].param != saved->param)
            continue;
        RS_TRY(rs_plain_name(&saved->name, shard->name, m->arena, m->err));
        if (rs_map_get(&m->source->model.by_name, saved->name) == saved->param)
            RS_TRY(has_copy(&is_replaced, m, saved->name));
    }
    saved->name = is_replaced ? NULL : saved->name;
    return RS_OK;
}

/* Where --base takes the place of a base that the source holds, only what the job has changed is
 * its own. */
static rs_status list_saved(rs_saved_tensors *out, const rs_merger *m) {
    const rs_model *job = &m->source->model;
    bool saves_only_its_own = rs_model_lacks_base(job);
    rs_map by_name = {0};
    RS_EACH (param, job->params) {
        rs_saved_tensor saved;
        if (rs_param_is_absent(param))
            continue;
        RS_TRY(describe(&saved, m, param - job->params.items));
        if (rs_is_tuning_name(saved.name) || (!m->merge->base && !saved.is_trained_copy))
            continue;
        if (!saved.is_trained_copy)
            RS_TRY(name_frozen(&saved, m));
        if (!saved.name)
            continue;
        RS_TRY(rs_merger_match(&saved.base_name, m, saved.name));
        if (saved.is_trained_copy || saves_only_its_own || is_resized(m, &saved) ||
            rs_adapter_job_trains(m->config, param) ||
            rs_adapter_config_saves(m->config, saved.name))
            RS_TRY(add_saved(out, &by_name, m, saved));
    }
    RS_EACH (saved, *out)
        saved->is_trained_copy |= rs_adapter_config_saves(m->config, saved->name);
    return RS_OK;
}

/* ---- Tied ones. ---- */

/* The job's other tensor for the same parameter of the base, or NULL. */
static rs_saved_tensor *find_twin(const rs_saved_tensors *list, const rs_merger *m,
                                  const rs_saved_tensor *saved, size_t target) {
    RS_EACH (other, *list)
        if (other != saved && other->base_name &&
            rs_map_get(&m->replaced->model.by_name, other->base_name) == target)
            return other;
    return NULL;
}

/* Paddle trains a tied weight itself, where PEFT trains a copy for each name of "modules_to_save".
 * What else PEFT saves, as after resizing, is the tied weight under one name or both. */
static bool stays_tied(const rs_merger *m, const rs_saved_tensor *saved,
                       const rs_saved_tensor *twin) {
    const rs_model *job = &m->source->model;
    const rs_param *param = &job->params.items[saved->param];
    size_t copies = 0;
    /* A whole state names each copy as one, whatever "ensure_weight_tying" has asked for. */
    if (twin && twin->is_trained_copy != saved->is_trained_copy && !rs_model_lacks_base(job))
        return false;
    RS_EACH (shard, m->source->layout.shards)
        copies += param->aliases.count > 0 && shard->boxes.items[0].param == saved->param;
    if (copies > 1 || (param->aliases.count > 0 && !rs_adapter_config_is_canonical(m->config)))
        return true;
    const json_object *ties = m->merge->lends_config ? NULL : rs_json_get(job->config, RS_TIES);
    bool is_copied = saved->is_trained_copy || (twin && twin->is_trained_copy);
    if ((ties && !rs_json_is_true(ties)) ||
        (is_copied && !rs_json_is_true(rs_json_get(m->config, "ensure_weight_tying"))))
        return false;
    if (!twin)
        return is_resized(m, saved);
    const rs_param *other = &job->params.items[twin->param];
    return rs_shape_equal(&param->shape, &other->shape) &&
           param->slots[RS_WEIGHT].dtype == other->slots[RS_WEIGHT].dtype;
}

/* Replaces an input by one that is compared with its twin as it is read. */
static rs_status compare_with_twin(rs_input *input, const rs_merger *m,
                                   const rs_saved_tensor *twin) {
    rs_input inputs[] = {*input, *input};
    rs_metadata *compared;
    rs_shard *shards;
    rs_stored_box *boxes;
    inputs[1].param = twin->param;
    if (!rs_param_has(rs_input_param(&inputs[1]), input->slot))
        inputs[0].slot = inputs[1].slot = RS_WEIGHT;
    RS_TRY(rs_metadata_derive(&compared, m->source, m->arena, m->err));
    RS_NEW(shards, 2, m->arena, m->err);
    RS_NEW(boxes, 2, m->arena, m->err);
    for (int i = 0; i < 2; i++) {
        RS_TRY(rs_shard_whole(&shards[i], rs_input_param(&inputs[i])->name, &compared->model,
                              input->param, m->arena, m->err));
        boxes[i] =
            (rs_stored_box){.shard = &shards[i], .box = shards[i].boxes.items, .is_replica = i > 0};
    }
    rs_derivation both = {
        .operation = &rs_unshard_operation, .inputs = inputs, .input_count = 2, .boxes = boxes};
    *input = (rs_input){.metadata = compared, .param = input->param, .slot = RS_WEIGHT};
    return rs_slot_derive(&compared->model.params.items[input->param].slots[RS_WEIGHT], RS_WEIGHT,
                          rs_input_dtype(inputs), both, m->arena, m->err);
}

/* ---- Placing them. ---- */

/* `words` is the job's vocabulary, once a tensor has shown that it is not the base's. */
static rs_status take_shape(rs_param *param, uint64_t *words, const rs_merger *m,
                            const rs_shape *saved) {
    rs_shape resized = param->shape;
    if (is_over_vocabulary(m, param) && rs_shape_rows(saved) != m->words && resized.ndim > 0) {
        *words = *words ? *words : rs_shape_rows(saved);
        resized.dims[0] = *words;
    }
    if (!rs_shape_equal(&resized, saved))
        return rs_fail(m->err, RS_EUSAGE, "the base's '%s' has shape %s, but the job's has %s",
                       param->name, rs_shape_label(&param->shape).text, rs_shape_label(saved).text);
    param->shape = resized;
    return RS_OK;
}

static rs_status place(rs_merger *m, uint64_t *words, const rs_saved_tensors *list,
                       rs_saved_tensor *saved) {
    rs_input input = rs_merger_input(m, m->source, saved->param);
    size_t target;
    RS_TRY(rs_merger_find(&target, m, saved->name));
    rs_saved_tensor *twin = find_twin(list, m, saved, target);
    if (!stays_tied(m, saved, twin)) {
        RS_TRY(rs_merger_find_untied(&target, m, saved->name));
    } else if (twin) {
        twin->is_placed = true;
        RS_TRY(compare_with_twin(&input, m, twin));
    }
    rs_param *param = &m->replaced->model.params.items[target];
    RS_TRY(take_shape(param, words, m, &rs_input_param(&input)->shape));
    rs_derivation copy = {.operation = &rs_copy_operation, .inputs = &input, .input_count = 1};
    if (!rs_dtype_is_castable(rs_input_dtype(&input)) ||
        !rs_dtype_is_castable(param->slots[RS_WEIGHT].dtype))
        param->slots[RS_WEIGHT].dtype = rs_input_dtype(&input);
    return rs_merger_derive(param, copy, rs_input_dtype(&input), m);
}

/* ---- Resizing those that the job has not saved. ---- */

static rs_status pad(rs_evaluation *e, rs_error *err) {
    const rs_input *input = e->derivation->inputs;
    const rs_shape *shape = &rs_input_param(input)->shape;
    rs_rect whole = {.rows = rs_shape_rows(shape), .cols = rs_shape_cols(shape)};
    rs_rect kept = rs_rect_overlap(whole, e->rect);
    for (uint64_t row = 0; row < e->rect.rows; row++)
        memset(rs_matrix_at(&e->values, row, 0), 0, e->rect.cols * rs_dtype_size(e->values.dtype));
    if (rs_rect_area(kept) == 0)
        return RS_OK;
    rs_matrix values = rs_part_of(&e->values, e->rect, kept);
    return e->load(e, input, kept, &values, err);
}

/* Its one input, cut to the result's shape or filled up with zeros. */
static const rs_operation pad_operation = {
    .is_exact = true, .work_bytes = rs_no_work, .evaluate = pad};

rs_status rs_merger_resize(rs_merger *m, size_t index, int axis, uint64_t size) {
    rs_param *param = &m->replaced->model.params.items[index];
    rs_metadata *before;
    RS_TRY(rs_metadata_derive(&before, m->replaced, m->arena, m->err));
    rs_input input = rs_merger_input(m, before, index);
    rs_derivation padded = {.operation = &pad_operation, .inputs = &input, .input_count = 1};
    input.is_reread = true; /* some of it may not be read at all */
    param->shape.dims[axis] = size;
    return rs_merger_derive(param, padded, rs_input_dtype(&input), m);
}

/* The new rows of a tensor that the job has not saved were random, and are lost. Only the buffer
 * that BART and its like add to their logits gets zeros. */
static rs_status resize_vocabulary(rs_merger *m, uint64_t words) {
    RS_EACH (param, m->replaced->model.params) {
        bool is_row = param->is_opaque && !param->is_dropped && param->shape.ndim == 2 &&
                      param->shape.dims[0] == 1 && param->shape.dims[1] == m->words;
        if (is_row && rs_same(param->name, "final_logits_bias"))
            RS_TRY(rs_merger_resize(m, param - m->replaced->model.params.items, 1, words));
        else if (is_over_vocabulary(m, param) || is_row)
            return rs_fail(m->err, RS_EUSAGE,
                           "the job has %" PRIu64 " tokens and the base %" PRIu64
                           ", but the job has not saved '%s'; resize the base as the job did, and "
                           "give that as --base",
                           words, m->words, param->name);
    }
    RS_TRY(rs_note(m->merge->notes, m->err,
                   "vocab_size is %" PRIu64 ", as the job has it, not the base's %" PRIu64, words,
                   m->words));
    /* Marian's decoder has a key of its own, even if it shares the embedding. */
    int64_t decoders = 0;
    rs_json_integer(&decoders, rs_json_get(m->base->model.config, DECODER_WORDS));
    if ((uint64_t)decoders == m->words)
        RS_TRY(rs_merger_configure(m, DECODER_WORDS, json_object_new_int64((int64_t)words)));
    m->words = words;
    return rs_merger_configure(m, "vocab_size", json_object_new_int64((int64_t)words));
}

rs_status rs_merge_modules(rs_merger *m) {
    rs_saved_tensors list = {0};
    uint64_t words = 0;
    RS_TRY(list_saved(&list, m));
    RS_TRY(rs_merge_classifier(m, &list));
    RS_EACH (saved, list)
        if (!saved->is_placed)
            RS_TRY(place(m, &words, &list, saved));
    RS_TRY(rs_merge_prepare_tokens(&words, m));
    return words ? resize_vocabulary(m, words) : RS_OK;
}
