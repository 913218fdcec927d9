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

/* One layer's trained rows. */
typedef struct trained_rows {
    size_t param;       /* in the source */
    const char *weight; /* the job's name for the layer's */
    const json_object *indices;
    bool is_head;
} trained_rows;

typedef RS_ARRAY(trained_rows) rows_list;

/* PEFT gives a tied head the embedding's rows, and may save them for both. Those are left out. A
 * head that the config names may have its own, even for the same tokens. */
static rs_status list_rows(rows_list *out, const rs_merger *m) {
    const rs_model *job = &m->source->model;
    bool ensures_tie = rs_json_is_true(rs_json_get(m->config, "ensure_weight_tying"));
    size_t count = 0;
    RS_EACH (param, job->params)
        count += rs_name_has(param->name, RS_TOKEN_ROWS, RS_AT_COMPONENT);
    RS_EACH (param, job->params) {
        trained_rows rows = {.param = param - job->params.items};
        const char *module;
        size_t target;
        RS_TRY(rs_plain_name(&module, param->name, m->arena, m->err));
        if (!rs_ends_with(module, "." RS_TOKEN_ROWS))
            continue;
        RS_TRY(rs_name_rewrite(&module, "." RS_TOKEN_ROWS, RS_AT_END, "", m->arena, m->err));
        RS_TRY(rs_arena_printf(&rows.weight, m->arena, m->err, "%s.weight", module));
        RS_TRY(rs_merger_find(&target, m, rows.weight));
        rows.indices = indices_of(m->config, module);
        rows.is_head = rs_is_head_name(rows.weight) || rs_same(rows.weight, m->unstored_head);
        bool is_named = rows.indices != rs_json_get(m->config, KEY);
        if (param->aliases.count > 0) /* the job has stored them once for both */
            rows.is_head = false;
        if (rows.is_head && rs_merger_is_tied(m, target) &&
            (!is_named || (ensures_tie && count > 1)))
            continue;
        RS_PUSH(*out, rows, m->arena, m->err);
    }
    return RS_OK;
}

/* ---- Preparing the layers. ---- */

/* How many of the tokens are beyond the base's vocabulary, and 1 + the last of those. */
static uint64_t count_added(uint64_t *end, const rs_merger *m, const json_object *indices) {
    uint64_t count = 0;
    for (size_t i = 0; i < rs_json_length(indices); i++) {
        int64_t token;
        if (!rs_json_integer(&token, rs_json_at(indices, i)) || token < (int64_t)m->words)
            continue;
        *end = rs_max(*end, (uint64_t)token + 1);
        count++;
    }
    return count;
}

/* A job need not save a layer that it has resized, if it has trained all the new rows. */
static rs_status add_rows(uint64_t *words, rs_merger *m, const trained_rows *rows) {
    uint64_t end = *words;
    uint64_t added = count_added(&end, m, rows->indices);
    size_t target;
    RS_TRY(rs_merger_find(&target, m, rows->weight));
    const rs_shape *shape = &m->replaced->model.params.items[target].shape;
    if (added == 0 || shape->ndim != 2 || shape->dims[0] != m->words || (*words && end > *words))
        return RS_OK;
    if (added != end - m->words)
        return rs_fail(m->err, RS_EUSAGE,
                       "the job has added at least %" PRIu64 " tokens to the base's %" PRIu64
                       ", but has saved the rows of only %" PRIu64
                       " for '%s'; resize the base as the job did, and give that as --base",
                       end - m->words, m->words, added, rows->weight);
    *words = end;
    return rs_merger_resize(m, target, 0, end);
}

rs_status rs_merge_prepare_tokens(uint64_t *words, rs_merger *m) {
    rows_list list = {0};
    size_t target;
    RS_TRY(list_rows(&list, m));
    RS_EACH (rows, list)
        if (rows->is_head)
            RS_TRY(rs_merger_find_untied(&target, m, rows->weight));
    RS_EACH (rows, list)
        RS_TRY(add_rows(words, m, rows));
    return RS_OK;
}

/* ---- Replacing their rows. ---- */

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

/* Unless the layers `are_apart`, the job gave the rows to all that the base ties. */
static rs_status merge_rows(rs_metadata *tuned, const rs_merger *m, const trained_rows *rows,
                            bool are_apart) {
    const char *weight = rows->weight;
    size_t target;
    uint64_t *places;
    RS_TRY(rs_merger_find(&target, m, weight));
    rs_param *param = &tuned->model.params.items[target];
    rs_input sides[] = {rs_merger_input(m, m->replaced, target),
                        rs_merger_input(m, m->source, rows->param)};
    bool is_changed = rs_derivation_of(tuned, target, RS_WEIGHT) !=
                      rs_derivation_of(m->replaced, target, RS_WEIGHT);
    bool breaks_tie =
        m->has_untied || (!rs_merger_is_tied(m, target) && rs_merger_may_be_tied(m, target));
    if (is_changed || (breaks_tie && !are_apart))
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "the job trained tokens of '%s', and changed it or a layer that is tied to "
                       "it in another way too; use merge_and_unload",
                       weight);
    if (!rs_dtype_is_castable(rs_input_dtype(&sides[0])) ||
        !rs_dtype_is_castable(rs_input_dtype(&sides[1])))
        return rs_fail(m->err, RS_EUNSUPPORTED, "'%s' is not bf16, fp16 or fp32", weight);
    sides[0].is_reread = true; /* some of its rows are not read at all */
    RS_TRY(place_rows(&places, m, param, rs_input_param(&sides[1]), rows->indices));
    RS_TRY(derive_rows(param, m, sides, places));
    return rs_note(m->merge->notes, m->err, "%" PRIu64 " trained token(s) replace rows of '%s'",
                   rs_shape_rows(&rs_input_param(&sides[1])->shape), param->name);
}

rs_status rs_merge_tokens(rs_metadata *tuned, rs_merger *m) {
    const json_object *indices = rs_json_get(m->config, KEY);
    rows_list list = {0};
    bool are_apart = false;
    RS_TRY(list_rows(&list, m));
    RS_EACH (rows, list)
        are_apart |= rows->is_head && rows->indices != indices && !rs_merger_is_encoder_decoder(m);
    RS_EACH (rows, list)
        RS_TRY(merge_rows(tuned, m, rows, are_apart));
    if (list.count > 0 || (rs_json_length(indices) == 0 && !rs_json_first(indices).key))
        return RS_OK;
    return rs_fail(m->err, RS_EUSAGE,
                   "the adapters' config sets \"" KEY "\", but the job has not saved those rows");
}
