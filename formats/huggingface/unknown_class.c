/* The conventions that transformers' classes share. Names or sizes that break them show an export
 * that would not load, even if its class is newer than our table. */
#include "class_check.h"

#include "family/model_class.h"
#include "family/wrappers.h"
#include "tensor/origin.h"

#include <stdlib.h>

#define LAYERS "model.layers."
#define ADVICE                                                                                     \
    "give the trained model's own --config, or --rules that describe it (see docs/families.md)"

/* How the names of other code bases start: torchtitan's, Meta's and Megatron's. */
static const char *const foreign_starts[] = {"tok_embeddings.", "layers.0.attention.w",
                                             "embedding.word_embeddings.",
                                             "decoder.layers.0.self_attention.linear_"};
static const char *const vocabularies[] = {
    "lm_head.weight",         "embed_out.weight", "model.embed_tokens.weight",
    "transformer.wte.weight", "shared.weight",    "bert.embeddings.word_embeddings.weight",
};

/* With any of these, num_hidden_layers is not the number of layers that are stored. */
static const char *const other_layer_counts[] = {"num_nextn_predict_layers", "num_layers",
                                                 "n_recurrent_layers"};

typedef struct name_check {
    const rs_plan *target;
    const json_object *config;
    rs_names names;
    RS_ARRAY(rs_shape) shapes; /* one for each name */
    rs_map by_name;
    rs_error *err;
} name_check;

static const char *first_with(const name_check *s, const char *start) {
    RS_EACH (name, s->names)
        if (rs_starts_with(*name, start))
            return *name;
    return NULL;
}

static const rs_shape *shape_of(const name_check *s, const char *name) {
    size_t index = rs_map_get(&s->by_name, name);
    return index == RS_NONE ? NULL : &s->shapes.items[index];
}

/* A body may end in a decoder that gives the labels. */
static bool has_decoder(const name_check *s) {
    RS_EACH (name, s->names)
        if (strstr(*name, ".decoder.decoder."))
            return true;
    return false;
}

static rs_status refuse(const name_check *s, const char *name, const char *why) {
    const char *class_name = rs_config_class(s->config);
    return rs_fail(s->err, RS_EUSAGE, "%s would not load whole in %s: '%s' %s; " ADVICE,
                   s->target->source->path, class_name ? class_name : "transformers", name, why);
}

static rs_status check_names(const name_check *s) {
    size_t shared = rs_common_prefix(&s->names);
    for (size_t i = 0; i < RS_COUNT(foreign_starts); i++)
        if (first_with(s, foreign_starts[i]))
            return refuse(s, first_with(s, foreign_starts[i]), "is named as in another code base");
    bool was_wrapped = rs_json_get(s->target->metadata.model.origin, RS_ORIGIN_NAMES);
    RS_EACH (name, s->names) {
        if (was_wrapped && (strstr(*name, ".default.") || rs_ends_with(*name, ".default")))
            return refuse(s, *name, "is of one of PEFT's methods");
        if (!rs_is_head_name(*name + shared))
            continue;
        if (shared > 0 && !rs_json_get(s->config, "auto_map"))
            return refuse(s, *name, "is inside a wrapper that is not known");
        if (first_with(s, "layers.0."))
            return refuse(s, first_with(s, "layers.0."), "lies beside the head, not in a body");
    }
    return RS_OK;
}

static rs_status check_head(const name_check *s) {
    rs_head head = rs_config_head(s->config);
    const char *language = first_with(s, "lm_head.");
    const char *labels = first_with(s, "score.");
    labels = labels ? labels : first_with(s, "classifier.");
    const json_object *is_tied = rs_json_get(s->config, "tie_word_embeddings");
    bool is_body_alone = rs_common_prefix(&s->names) > 0 || shape_of(s, "embed_tokens.weight");
    bool classifies = head == RS_SEQUENCE_HEAD || head == RS_TOKEN_HEAD;
    if (rs_json_get(s->config, "auto_map"))
        return RS_OK;
    if (head == RS_LANGUAGE_HEAD && !labels)
        labels = first_with(s, "v_head.");
    if (labels && (head == RS_LANGUAGE_HEAD || head == RS_NO_HEAD))
        return refuse(s, labels, "is the head of another class");
    if (language && (classifies || head == RS_NO_HEAD))
        return refuse(s, language, "is the head of another class");
    if (classifies && is_body_alone && !has_decoder(s))
        return refuse(s, "score.weight", "is missing, and so is any other head");
    if (is_body_alone && head == RS_LANGUAGE_HEAD && is_tied && !rs_json_is_true(is_tied))
        return refuse(s, "lm_head.weight", "is missing, and the config does not tie it");
    const rs_shape *shape = shape_of(s, "score.weight");
    const char *name = shape ? "score.weight" : "classifier.weight";
    shape = shape_of(s, name);
    if (classifies && shape && rs_shape_rows(shape) != rs_label_count(s->config))
        return refuse(s, name, "has another number of labels than the config's id2label");
    return RS_OK;
}

static rs_status check_size(const name_check *s, const char *name, uint64_t stored,
                            const char *key) {
    int64_t configured;
    if (!rs_json_integer(&configured, rs_json_get(s->config, key)) ||
        (uint64_t)configured == stored)
        return RS_OK;
    return rs_fail(s->err, RS_EUSAGE,
                   "%s would not load whole: '%s' needs \"%s\": %" PRIu64
                   ", and the config has %" PRId64 "; give a --config with that value",
                   s->target->source->path, name, key, stored, configured);
}

static rs_status check_sizes(const name_check *s) {
    const rs_shape *embedding = shape_of(s, "model.embed_tokens.weight");
    for (size_t i = 0; i < RS_COUNT(vocabularies); i++) {
        const rs_shape *shape = shape_of(s, vocabularies[i]);
        if (!shape)
            continue;
        if (!rs_json_get(s->config, "unpadded_vocab_size") &&
            !rs_json_get(s->config, "text_config"))
            RS_TRY(check_size(s, vocabularies[i], rs_shape_rows(shape), "vocab_size"));
        break;
    }
    if (embedding)
        RS_TRY(check_size(s, "model.embed_tokens.weight", rs_shape_cols(embedding), "hidden_size"));
    const char *last = NULL;
    uint64_t layers = 0;
    RS_EACH (name, s->names) {
        uint64_t count =
            rs_starts_with(*name, LAYERS) ? strtoull(*name + strlen(LAYERS), NULL, 10) + 1 : 0;
        last = count > layers ? *name : last;
        layers = rs_max(layers, count);
    }
    for (size_t i = 0; i < RS_COUNT(other_layer_counts); i++)
        if (rs_json_get(s->config, other_layer_counts[i]))
            return RS_OK;
    if (!last)
        return RS_OK;
    return check_size(s, last, layers, "num_hidden_layers");
}

rs_status rs_check_unknown_class(const rs_plan *target, rs_arena *scratch, rs_error *err) {
    const rs_metadata *metadata = &target->metadata;
    name_check s = {.target = target, .config = metadata->model.config, .err = err};
    RS_EACH (shard, metadata->layout.shards) {
        if (rs_shard_param(shard, &metadata->model)->is_dropped)
            continue;
        RS_TRY(rs_map_put(&s.by_name, shard->name, s.names.count, scratch, err));
        RS_PUSH(s.names, shard->name, scratch, err);
        RS_PUSH(s.shapes, shard->shape, scratch, err);
    }
    RS_TRY(check_names(&s));
    RS_TRY(check_head(&s));
    return check_sizes(&s);
}
