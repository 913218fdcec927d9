/* PEFT's "trainable_token_indices": a job trains some rows of an embedding, and saves those. */
#include "merger.h"

#include "family/adapters.h"
#include "family/names.h"
#include "family/wrappers.h"
#include "tensor/rearrange.h"

#define KEY "trainable_token_indices"

/* The config has one list, or one for each ending of a module's name. */
static const json_object *indices_of(const json_object *config, const char *module) {
    const json_object *all = rs_json_get(config, KEY);
    RS_JSON_EACH (member, all)
        if (rs_ends_with(module, member.key))
            return member.value;
    return all;
}

/* Gives, for each row of the embedding, 1 + its row among the job's, or 0. */
static rs_status place_rows(uint64_t **out, const rs_merger *m, const rs_param *embedding,
                            const rs_param *rows, const json_object *indices) {
    uint64_t words = rs_shape_rows(&embedding->shape);
    bool fits = embedding->shape.ndim == 2 && rows->shape.ndim == 2 &&
                rows->shape.dims[1] == embedding->shape.dims[1] &&
                rows->shape.dims[0] == rs_json_length(indices);
    RS_NEW(*out, words, m->arena, m->err);
    for (size_t i = 0; fits && i < rs_json_length(indices); i++) {
        int64_t token;
        fits = rs_json_integer(&token, rs_json_at(indices, i)) && token >= 0 &&
               (uint64_t)token < words && (*out)[token] == 0;
        if (fits)
            (*out)[token] = i + 1;
    }
    if (fits)
        return RS_OK;
    return rs_fail(m->err, RS_EUSAGE,
                   "'%s' has shape %s, and \"" KEY
                   "\" does not name as many different rows of the base's '%s', of shape %s",
                   rows->name, rs_shape_label(&rows->shape).text, embedding->name,
                   rs_shape_label(&embedding->shape).text);
}

/* The result is made of runs of rows, each from the base or from the job. */
static rs_status derive_rows(rs_param *param, const rs_merger *m, const rs_input sides[2],
                             const uint64_t *places) {
    RS_ARRAY(rs_input) inputs = {0};
    RS_ARRAY(rs_stored_box) boxes = {0};
    uint64_t words = param->shape.dims[0];
    rs_shard *shard; /* only its width counts */
    RS_NEW(shard, 1, m->arena, m->err);
    *shard = (rs_shard){.name = param->name, .shape = param->shape};
    for (uint64_t row = 0, end; row < words; row = end) {
        bool is_trained = places[row] > 0;
        rs_box *box;
        for (end = row + 1; end < words && places[end] == (is_trained ? places[end - 1] + 1 : 0);)
            end++;
        RS_NEW(box, 1, m->arena, m->err);
        *box = (rs_box){.rect = {.row = row, .rows = end - row, .cols = param->shape.dims[1]},
                        .stored_row = is_trained ? places[row] - 1 : row};
        RS_PUSH(inputs, sides[is_trained], m->arena, m->err);
        RS_PUSH(boxes, ((rs_stored_box){.shard = shard, .box = box}), m->arena, m->err);
    }
    rs_derivation runs = {.operation = &rs_unshard_operation,
                          .inputs = inputs.items,
                          .input_count = inputs.count,
                          .boxes = boxes.items};
    return rs_merger_derive(param, runs, RS_F32, m);
}

/* PEFT gives a tied head the embedding's rows, so the tie stays, and the head's are a copy. */
static rs_status merge_rows(bool *is_merged, rs_metadata *tuned, const rs_merger *m, size_t index,
                            const char *module) {
    const char *weight;
    size_t target;
    uint64_t *places;
    RS_TRY(rs_arena_printf(&weight, m->arena, m->err, "%s.weight", module));
    RS_TRY(rs_merger_find(&target, m, weight));
    rs_param *param = &tuned->model.params.items[target];
    rs_input sides[] = {rs_merger_input(m, m->replaced, target),
                        rs_merger_input(m, m->source, index)};
    bool is_tied = rs_merger_is_tied(m, target);
    const json_object *indices = indices_of(m->config, module);
    if (is_tied && rs_is_head_name(weight) && indices == rs_json_get(m->config, KEY))
        return RS_OK;
    *is_merged = true;
    bool is_changed = rs_derivation_of(tuned, target, RS_WEIGHT) !=
                      rs_derivation_of(m->replaced, target, RS_WEIGHT);
    if (m->has_untied || is_changed || (is_tied && rs_is_head_name(weight)) ||
        (!is_tied && rs_merger_may_be_tied(m, target)))
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "the job trained tokens of '%s', and changed it or a layer that is tied to "
                       "it in another way too; merge it with PEFT",
                       module);
    if (!rs_dtype_is_castable(rs_input_dtype(&sides[0])) ||
        !rs_dtype_is_castable(rs_input_dtype(&sides[1])))
        return rs_fail(m->err, RS_EUNSUPPORTED, "'%s' is not bf16, fp16 or fp32", weight);
    sides[0].is_reread = true; /* some of its rows are not read at all */
    RS_TRY(place_rows(&places, m, param, rs_input_param(&sides[1]), indices));
    RS_TRY(derive_rows(param, m, sides, places));
    return rs_note(m->merge->notes, m->err, "%" PRIu64 " trained token(s) replace rows of '%s'",
                   rs_shape_rows(&rs_input_param(&sides[1])->shape), param->name);
}

rs_status rs_merge_tokens(rs_metadata *tuned, rs_merger *m) {
    const rs_model *job = &m->source->model;
    const json_object *indices = rs_json_get(m->config, KEY);
    bool is_merged = false;
    RS_EACH (param, job->params) {
        const char *module;
        if (!rs_ends_with(param->name, "." RS_TOKEN_ROWS))
            continue;
        RS_TRY(rs_plain_name(&module, param->name, m->arena, m->err));
        RS_TRY(rs_name_rewrite(&module, "." RS_TOKEN_ROWS, RS_AT_END, "", m->arena, m->err));
        RS_TRY(merge_rows(&is_merged, tuned, m, param - job->params.items, module));
    }
    if (is_merged || (rs_json_length(indices) == 0 && !rs_json_first(indices).key))
        return RS_OK;
    return rs_fail(m->err, RS_EUNSUPPORTED,
                   "the adapters' config sets \"" KEY
                   "\", whose rows are merged only from the folder that PEFT saves, with --base");
}
