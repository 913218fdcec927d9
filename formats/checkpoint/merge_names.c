/* Finding the base's tensor for a name of the job's, and untying it.
 *
 * A job has the names of a running model, and the base those of its files. They differ in their
 * outer modules: the job's class may have another head or none, and transformers 5 moves the parts
 * of a multimodal model as it loads them. It renames some layers then, too. */
#include "merger.h"

#include "family/adapters.h"
#include "family/known_names.h"
#include "family/model_class.h"
#include "family/names.h"
#include "family/wrappers.h"

#define AMBIGUOUS (RS_NONE - 1)

/* The same for "language_model.model.layers.0" and "model.language_model.layers.0". */
static rs_status inner_name(const char **out, const rs_merger *m, const char *name) {
    static const char *const outer[] = {"model.", "language_model.", NULL};
    while (rs_name_has_any(name, outer, RS_AT_START))
        name = strchr(name, '.') + 1;
    *out = name;
    RS_TRY(rs_name_rewrite(out, "embed_out.", RS_AT_START, "lm_head.", m->arena, m->err));
    return rs_name_rewrite(out, "vision_tower.vision_model.", RS_AT_START, "vision_tower.",
                           m->arena, m->err);
}

static rs_status put_key(rs_map *map, const char *key, const rs_merger *m) {
    bool is_taken = rs_map_get(map, key) != RS_NONE;
    return rs_map_put(map, key, is_taken ? AMBIGUOUS : m->base_names.count, m->arena, m->err);
}

static rs_status add_name(rs_merger *m, const char *name, size_t param) {
    const char *inner;
    RS_TRY(rs_map_put(&m->replaced->model.by_name, name, param, m->arena, m->err));
    RS_TRY(inner_name(&inner, m, name));
    RS_TRY(put_key(&m->by_inner_name, inner, m));
    if (inner == name && strchr(name, '.') && !rs_is_head_name(name))
        RS_TRY(put_key(&m->by_name_in_body, strchr(name, '.') + 1, m));
    RS_PUSH(m->base_names, name, m->arena, m->err);
    return RS_OK;
}

/* ---- Ties that no rule describes. ---- */

bool rs_merger_is_encoder_decoder(const rs_merger *m) {
    return rs_json_is_true(rs_json_get(m->base->model.config, "is_encoder_decoder"));
}

static bool stores_head(const rs_merger *m) {
    RS_EACH (name, m->base_names)
        if (*name != m->unstored_head &&
            (rs_name_has(*name, "lm_head.", RS_AT_COMPONENT) || rs_is_head_name(*name)))
            return true;
    return false;
}

/* A config leaves out the key where it has its class's default. */
static bool ties_embedding(const rs_merger *m, const rs_param *param) {
    const rs_model *base = &m->base->model;
    if (!param->is_opaque || param->is_dropped || param->shape.ndim != 2 ||
        param->shape.dims[0] != m->words)
        return false;
    const json_object *ties = rs_json_get(base->config, RS_TIES);
    ties = ties ? ties : rs_json_get(rs_merger_text_config(base), RS_TIES);
    if (ties)
        return rs_json_is_true(ties);
    return rs_map_get(&m->by_inner_name, RS_HEAD) == RS_NONE || m->unstored_head;
}

/* The only parameter that the config ties a head to, or NULL. */
static const rs_param *find_tied_embedding(const rs_merger *m) {
    const rs_param *embedding = NULL;
    RS_EACH (param, m->replaced->model.params) {
        if (!ties_embedding(m, param))
            continue;
        if (embedding)
            return NULL;
        embedding = param;
    }
    return embedding;
}

/* A class's files leave out a tied head. Its name is known if the job or our table has it. */
static rs_status add_unstored_head(rs_merger *m) {
    const rs_model *model = &m->replaced->model;
    const json_object *components = rs_json_get(m->facts.own, "components");
    bool is_named = rs_class_list_has(components, "lm_head", strlen("lm_head"));
    const rs_param *embedding = find_tied_embedding(m);
    RS_EACH (param, m->source->model.params)
        is_named |= rs_starts_with(param->name, "lm_head.");
    if (!embedding || !is_named || stores_head(m) || rs_config_lacks_language_head(model->config))
        return RS_OK;
    m->unstored_head = rs_starts_with(embedding->name, "language_model.model.")
                           ? "language_model." RS_HEAD
                           : RS_HEAD;
    return add_name(m, m->unstored_head, embedding - model->params.items);
}

/* The heads of masked language models. Their files have a bias, which some tie to the head's. */
static const struct masked_head {
    const char *weight;
    const char *bias;
    const char *stored_bias;
} masked_heads[] = {
    {"cls.predictions.decoder.weight", "cls.predictions.decoder.bias", "cls.predictions.bias"},
    {"lm_head.decoder.weight", "lm_head.decoder.bias", "lm_head.bias"},
    {"predictions.decoder.weight", "predictions.decoder.bias", "predictions.bias"},
    {"vocab_projector.weight", "vocab_projector.bias", "vocab_projector.bias"},
    {"generator_lm_head.weight", "generator_lm_head.bias", "generator_lm_head.bias"},
    {"decoder.weight", "decoder.bias", "decoder.bias"},
};

/* Gives the base the names of such a head that its files leave out, if the job has saved it. */
static rs_status add_masked_head(rs_merger *m, const struct masked_head *head) {
    rs_model *model = &m->replaced->model;
    size_t bias = rs_map_get(&model->by_name, head->stored_bias);
    bool is_saved = false;
    if (bias == RS_NONE || rs_shape_rows(&model->params.items[bias].shape) != m->words)
        return RS_OK;
    RS_EACH (param, m->source->model.params)
        is_saved |= strncmp(param->name, head->bias, strlen(head->bias) - strlen("bias")) == 0;
    if (!is_saved)
        return RS_OK;
    const rs_param *embedding = find_tied_embedding(m);
    if (rs_map_get(&model->by_name, head->bias) == RS_NONE) {
        m->unstored_bias = head->bias;
        RS_TRY(add_name(m, head->bias, bias));
    }
    if (!embedding || rs_map_get(&model->by_name, head->weight) != RS_NONE)
        return RS_OK;
    m->unstored_head = head->weight;
    return add_name(m, head->weight, embedding - model->params.items);
}

rs_status rs_merger_index_names(rs_merger *m) {
    rs_model *model = &m->replaced->model;
    model->by_name = m->by_inner_name = m->by_name_in_body = (rs_map){0};
    m->base_names = (rs_names){0};
    RS_EACH (param, model->params) {
        if (rs_param_is_absent(param))
            continue;
        RS_TRY(add_name(m, param->name, param - model->params.items));
        RS_EACH (alias, param->aliases)
            RS_TRY(add_name(m, *alias, param - model->params.items));
    }
    for (size_t i = 0; i < RS_COUNT(masked_heads); i++)
        RS_TRY(add_masked_head(m, &masked_heads[i]));
    return m->unstored_head ? RS_OK : add_unstored_head(m);
}

/* ---- Matching. ---- */

bool rs_merger_has_module(const rs_merger *m, const char *name) {
    RS_EACH (own, m->base_names)
        if (strncmp(*own, name, strcspn(name, ".") + 1) == 0)
            return true;
    return false;
}

static rs_status match_spelling(const char **out, const rs_merger *m, const char *name) {
    const char *dot = strchr(name, '.');
    const char *inner;
    *out = name;
    if (rs_map_get(&m->replaced->model.by_name, name) != RS_NONE)
        return RS_OK;
    RS_TRY(inner_name(&inner, m, name));
    size_t index = rs_map_get(&m->by_inner_name, inner);
    /* Either side may be a body alone, whose names lack the first component of the other's. */
    if (index == RS_NONE && inner == name && dot && !rs_is_head_name(name) &&
        !rs_merger_has_module(m, name)) {
        size_t in_job = rs_map_get(&m->by_inner_name, dot + 1);
        index = rs_map_get(&m->by_name_in_body, name);
        index = in_job == RS_NONE ? index : index == RS_NONE ? in_job : AMBIGUOUS;
    }
    if (index == AMBIGUOUS)
        return rs_fail(m->err, RS_EUSAGE,
                       "the job's '%s' fits several of the base's tensors; " RS_RESAVE_ADVICE,
                       name);
    *out = index == RS_NONE ? NULL : m->base_names.items[index];
    return RS_OK;
}

/* The files of ViT and its like also have their layers in an encoder. */
static rs_status match_layers(const char **out, const rs_merger *m, const char *name) {
    const char *enclosed = name;
    RS_TRY(match_spelling(out, m, name));
    if (*out || rs_name_has(name, "encoder.", RS_AT_COMPONENT))
        return RS_OK;
    RS_TRY(
        rs_name_rewrite(&enclosed, "layers.", RS_AT_COMPONENT, "encoder.layer.", m->arena, m->err));
    return enclosed == name ? RS_OK : match_spelling(out, m, enclosed);
}

rs_status rs_merger_match(const char **out, const rs_merger *m, const char *name) {
    RS_TRY(match_layers(out, m, name));
    for (const char *const *pair = rs_known_stored_spellings; *pair && !*out; pair += 2) {
        const char *stored = name;
        RS_TRY(rs_name_rewrite(&stored, pair[0], RS_AT_COMPONENT, pair[1], m->arena, m->err));
        if (stored != name)
            RS_TRY(match_layers(out, m, stored));
    }
    return RS_OK;
}

rs_status rs_merger_find(size_t *out, const rs_merger *m, const char *name) {
    const rs_model *model = &m->replaced->model;
    const char *own;
    RS_TRY(rs_merger_match(&own, m, name));
    *out = own ? rs_map_get(&model->by_name, own) : RS_NONE;
    if (*out != RS_NONE && !rs_param_is_absent(&model->params.items[*out]))
        return RS_OK;
    return rs_fail(m->err, RS_EUSAGE,
                   "the base has no tensor named like the job's '%s'. If it is the right "
                   "model, " RS_RESAVE_ADVICE,
                   name);
}

/* ---- Untying. A job that changes one of two tied layers leaves the other as it was. ---- */

static bool has_unstored_head(const rs_merger *m, size_t index) {
    const rs_model *model = &m->replaced->model;
    return m->unstored_head && rs_map_get(&model->by_name, m->unstored_head) == index &&
           !rs_same(model->params.items[index].name, m->unstored_head);
}

bool rs_merger_is_tied(const rs_merger *m, size_t index) {
    return m->replaced->model.params.items[index].aliases.count > 0 || has_unstored_head(m, index);
}

bool rs_merger_may_be_tied(const rs_merger *m, size_t index) {
    const rs_model *model = &m->replaced->model;
    return ties_embedding(m, &model->params.items[index]) &&
           (rs_merger_is_encoder_decoder(m) || !rs_config_lacks_language_head(model->config));
}

/* In an encoder and decoder the key also ties their embeddings, and T5 scales its logits by it. */
static rs_status record_untying(rs_merger *m) {
    static const char cause[] = "the job tuned the head and the embedding apart";
    if (m->has_untied)
        return RS_OK;
    m->has_untied = true;
    if (rs_merger_is_encoder_decoder(m))
        return rs_note_action(m->merge->notes, m->err,
                              "load the model with %s 5 or later: %s, but the config has to tie "
                              "them, and older versions would ignore the head",
                              rs_known_model_library[0], cause);
    RS_TRY(rs_note(m->merge->notes, m->err, "%s, so they are no longer tied", cause));
    return rs_merger_configure(m, RS_TIES, json_object_new_boolean(false));
}

/* Gives each name of a parameter a copy of its own. */
static rs_status untie(rs_merger *m, size_t index) {
    rs_param own = m->replaced->model.params.items[index];
    rs_names names = {0};
    rs_metadata *tied;
    RS_EACH (alias, own.aliases)
        RS_PUSH(names, *alias, m->arena, m->err);
    if (has_unstored_head(m, index))
        RS_PUSH(names, m->unstored_head, m->arena, m->err);
    RS_TRY(rs_metadata_derive(&tied, m->replaced, m->arena, m->err));
    rs_input input = rs_merger_input(m, tied, index);
    rs_derivation copy = {.operation = &rs_copy_operation, .inputs = &input, .input_count = 1};
    input.is_reread = true;
    own.aliases = (rs_names){0};
    RS_TRY(rs_merger_derive(&own, copy, rs_input_dtype(&input), m));
    m->replaced->model.params.items[index] = own;
    RS_EACH (name, names) {
        own.name = *name;
        RS_TRY(rs_merger_add(&index, m, own));
    }
    return record_untying(m);
}

rs_status rs_merger_find_untied(size_t *out, rs_merger *m, const char *name) {
    const char *inner;
    RS_TRY(rs_merger_find(out, m, name));
    RS_TRY(inner_name(&inner, m, name));
    if (rs_merger_may_be_tied(m, *out)) {
        bool knows_head = m->unstored_head || rs_map_get(&m->by_inner_name, RS_HEAD) != RS_NONE;
        if (!rs_same(inner, RS_HEAD) && (!knows_head || rs_merger_is_encoder_decoder(m)))
            return rs_fail(m->err, RS_EUNSUPPORTED,
                           "'%s' may be tied to layers that no rule describes, and that the job "
                           "has not changed with it; use merge_and_unload",
                           name);
        RS_TRY(record_untying(m));
    }
    if (rs_merger_is_tied(m, *out))
        RS_TRY(untie(m, *out));
    return rs_merger_find(out, m, name);
}

rs_status rs_merger_untie_bias(rs_merger *m) {
    rs_model *model = &m->replaced->model;
    if (!m->has_untied || !m->unstored_bias)
        return RS_OK;
    size_t index = rs_map_get(&model->by_name, m->unstored_bias);
    RS_PUSH(model->params.items[index].aliases, m->unstored_bias, m->arena, m->err);
    return untie(m, index);
}
