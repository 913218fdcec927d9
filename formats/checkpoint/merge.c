/* The tuned model of a job and its base: the order of the steps, and what they share. */
#include "merger.h"

#include "checkpoint/adapter_config.h"
#include "checkpoint/quantised.h"
#include "family/adapters.h"
#include "family/model_class.h"
#include "family/wrappers.h"
#include "tensor/origin.h"

/* A model computes with its weights, so those are merged. Another type is made from the masters, as
 * in any cast. */
rs_input rs_merger_input(const rs_merger *m, const rs_metadata *metadata, size_t param) {
    rs_input weight = {.metadata = metadata, .param = param, .slot = RS_WEIGHT};
    bool is_cast = m->merge->dtype != RS_NO_DTYPE && m->merge->dtype != rs_input_dtype(&weight);
    return is_cast ? rs_exact_input(metadata, param) : weight;
}

rs_status rs_merger_derive(rs_param *param, rs_derivation derivation, rs_dtype other,
                           const rs_merger *m) {
    rs_dtype own = param->slots[RS_WEIGHT].dtype;
    param->spare_rows = 0;
    if (other != RS_NO_DTYPE && other != own)
        return rs_param_derive_weight(param, derivation, m->arena, m->err);
    memset(param->slots, 0, sizeof param->slots);
    return rs_slot_derive(&param->slots[RS_WEIGHT], RS_WEIGHT, own, derivation, m->arena, m->err);
}

rs_status rs_merger_add(size_t *index, rs_merger *m, rs_param param) {
    rs_model *model = &m->replaced->model;
    size_t *first; /* parameters that the base lacks have no stored boxes */
    *index = model->params.count;
    RS_TRY(rs_map_put(&model->by_name, param.name, *index, m->arena, m->err));
    RS_PUSH(model->params, param, m->arena, m->err);
    RS_NEW(first, model->params.count + 1, m->arena, m->err);
    for (size_t i = 0; m->base->first_stored_box && i <= model->params.count; i++)
        first[i] = m->base->first_stored_box[rs_min(i, m->base->model.params.count)];
    m->replaced->first_stored_box = first;
    return RS_OK;
}

/* ---- The whole model. ---- */

static rs_status check_base(const rs_merger *m) {
    const rs_model *base = &m->base->model;
    const rs_param *quantised = rs_model_quantised(base);
    if (quantised)
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "the base is quantised, as '%s' shows; give --dtype bf16 to merge into "
                       "block fp8 or MXFP4, or else the unquantised model as --base",
                       quantised->name);
    if (m->merge->base && rs_model_first_tuning(base))
        return rs_fail(m->err, RS_EUSAGE, "the base has adapters of its own");
    return rs_merge_check_files(m->source, m->base, m->err);
}

/* A source with a config says what all of its base looked like, and not only the adapted layers. */
static rs_status compare_with_jobs_config(const rs_merger *m) {
    const rs_model *job = &m->source->model;
    const rs_model *base = &m->replaced->model;
    if (!job->family || !base->family || m->merge->lends_config || !m->merge->base ||
        job->is_base_model != base->is_base_model)
        return RS_OK;
    /* A config that repeats the base's knows nothing of the tokens that the job has added. */
    bool is_outgrown = rs_merger_words(job) == rs_merger_words(&m->base->model) &&
                       rs_merger_words(job) != m->words;
    RS_EACH (param, base->params) {
        size_t index = rs_map_get(&job->by_name, param->name);
        if (param->is_dropped || (index == RS_NONE && param->is_opaque) ||
            (is_outgrown && rs_shape_rows(&param->shape) == m->words))
            continue;
        if (index == RS_NONE)
            return rs_fail(m->err, RS_EUSAGE, "only the base has '%s'", param->name);
        if (!rs_shape_equal(&param->shape, &job->params.items[index].shape))
            return rs_fail(m->err, RS_EUSAGE, "the base's '%s' has shape %s, but the job's has %s",
                           param->name, rs_shape_label(&param->shape).text,
                           rs_shape_label(&job->params.items[index].shape).text);
    }
    return RS_OK;
}

static rs_status begin(rs_merger *m) {
    rs_model *model;
    RS_NEW(m->stored_names, m->source->model.params.count, m->arena, m->err);
    RS_EACH (shard, m->source->layout.shards)
        RS_EACH (box, shard->boxes)
            if (!m->stored_names[box->param])
                RS_TRY(rs_plain_name(&m->stored_names[box->param], shard->name, m->arena, m->err));
    RS_TRY(rs_metadata_derive(&m->replaced, m->base, m->arena, m->err));
    if (m->merge->base)
        RS_TRY(rs_metadata_depend_on(m->replaced, m->source, m->err));
    model = &m->replaced->model;
    model->adapter_config = NULL;
    RS_EACH (param, model->params) {
        if (rs_is_tuning_name(param->name))
            rs_param_drop(param);
        else if (!m->merge->base && param->is_opaque)
            RS_TRY(rs_plain_name(&param->name, param->name, m->arena, m->err));
    }
    m->words = rs_merger_words(model);
    RS_TRY(rs_class_facts_find(&m->facts, model->config, m->arena, m->err));
    return rs_merger_index_names(m);
}

static rs_status merge_all(const rs_metadata **out, rs_merger *m) {
    const rs_merge *merge = m->merge;
    rs_metadata *tuned;
    RS_TRY(rs_adapter_config_require(&m->config, m->source, m->err));
    RS_TRY(rs_adapter_config_check(m->config, !merge->base, m->err));
    RS_TRY(check_base(m));
    RS_TRY(begin(m));
    RS_TRY(rs_merge_modules(m));
    RS_TRY(compare_with_jobs_config(m));
    RS_TRY(rs_merge_layers(&tuned, m));
    RS_TRY(rs_merge_tokens(tuned, m));
    RS_TRY(rs_merge_files(tuned, m->source, merge, m->err));
    RS_TRY(rs_merge_config(&tuned->model, m));
    /* Parameters are added, dropped or resized only together with a change of the config. */
    bool keeps_params =
        merge->base && !m->has_untied && tuned->model.config == m->base->model.config;
    RS_TRY_IN_SCRATCH(scratch, rs_merge_tokenizer(tuned, m, &scratch));
    RS_TRY(rs_merge_note_unknowns(&tuned->model, m));
    *out = tuned;
    if (merge->base) {
        tuned->path = m->source->path;
        tuned->subformat = "merged";
    }
    if (keeps_params)
        return RS_OK;
    if (rs_json_get(tuned->model.origin, RS_ORIGIN_NAMES))
        RS_TRY(rs_json_replace(&tuned->model.origin, RS_ORIGIN_NAMES, json_object_new_object(),
                               m->arena, m->err));
    return rs_metadata_rebind(out, tuned, NULL, merge->rules_path, merge->disk, m->err);
}

rs_status rs_merge_adapters(const rs_metadata **source, const rs_merge *merge, rs_error *err) {
    rs_merger m = {.source = *source,
                   .base = merge->base ? merge->base : *source,
                   .merge = merge,
                   .arena = (*source)->arena,
                   .err = err};
    const char *base = merge->base ? merge->base->path : "its own base";
    if (merge_all(source, &m) != RS_OK)
        return rs_wrap(err, "%s cannot be merged into %s", m.source->path, base);
    return rs_note(merge->notes, err, "%zu adapter(s) of %s are merged into %s", m.adapter_count,
                   m.source->path, base);
}
