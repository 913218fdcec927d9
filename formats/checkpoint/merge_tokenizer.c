/* The job's tokenizer, which the tuned model's embedding and special tokens must agree with. */
#include "merger.h"

#include "checkpoint/vocabulary.h"
#include "family/model_class.h"
#include "tensor/origin.h"

#define GENERATION_CONFIG "generation_config.json"
/* What transformers takes from the config of a model that has no generation config. */
#define GENERATION_KEYS                                                                            \
    "[be]os_token_id pad_token_id decoder_start_token_id forced_* do_sample temperature top_[kp] " \
    "*_penalty num_beam* early_stopping m??_length *no_repeat_ngram_size *suppress_tokens "        \
    "bad_words_ids"

/* By id. Of two files the later counts, as in transformers. */
static rs_status read_tokens(rs_names *out, const rs_metadata *metadata, rs_arena *scratch,
                             rs_error *err) {
    static const char *const names[] = {"vocab.json", "tokenizer.json", "added_tokens.json",
                                        RS_TOKENIZER_CONFIG};
    *out = (rs_names){0};
    for (size_t i = 0; i < RS_COUNT(names); i++) {
        const rs_attachment *file = rs_metadata_attachment(metadata, names[i]);
        bool is_read;
        if (file)
            RS_TRY(rs_vocabulary_read(out, &is_read, file->file, scratch, err));
    }
    return RS_OK;
}

/* NULL if there is no such file, or if transformers could not load it either. */
static rs_status read_settings(json_object **out, const rs_merger *m, const rs_metadata *metadata,
                               const char *name) {
    const rs_attachment *file = rs_metadata_attachment(metadata, name);
    *out = NULL;
    rs_status status = file ? rs_json_load(out, file->file, m->arena, m->err) : RS_OK;
    return status == RS_ECORRUPT ? RS_OK : status;
}

/* A tokenizer's settings have a token as its text, or with its options. */
static const char *text_of(const json_object *token) {
    return rs_json_string(token) ? rs_json_string(token)
                                 : rs_json_string(rs_json_get(token, "content"));
}

/* `ids` is a number or a list. */
static bool has_id(const json_object *ids, int64_t id) {
    int64_t own;
    for (size_t i = 0; i < rs_json_length(ids); i++)
        if (has_id(rs_json_at(ids, i), id))
            return true;
    return rs_json_integer(&own, ids) && own == id;
}

/* ---- Tokens without a row. Published models have some too, so only the job's count. ---- */

/* Mllama and Moshi have more rows than their vocab_size, and Idefics and Molmo a second table. */
static uint64_t count_rows(const rs_merger *m) {
    const rs_model *base = &m->base->model;
    int64_t more = 0;
    rs_json_integer(&more, rs_json_get(rs_merger_text_config(base), "additional_vocab_size"));
    uint64_t rows = m->words + (more > 0 ? (uint64_t)more : 0);
    RS_EACH (param, base->params)
        if (!param->is_dropped && rs_ends_with(param->name, "embed_tokens.weight"))
            rows = rs_max(rows, rs_shape_rows(&param->shape));
    return rows;
}

/* Whether the base's tokenizer lies beside the adapters, where the job may have saved its own. */
static bool may_be_overwritten(const rs_metadata *base) {
    const rs_attachment *adapters = rs_unread_adapters(base);
    if (!adapters)
        return false;
    size_t folder = strlen(adapters->file->path) - strlen(adapters->name);
    RS_EACH (file, base->attachments)
        if (rs_matches_any("tokenizer.json " RS_TOKENIZER_CONFIG, file->name, 0) &&
            strncmp(file->file->path, adapters->file->path, folder) == 0 &&
            rs_same(file->file->path + folder, file->name))
            return true;
    return false;
}

static bool config_has_id(const json_object *config, size_t id) {
    RS_JSON_EACH (member, config)
        if (rs_matches_any("*_token_id *_token_ids *_token_index", member.key, 0)
                ? has_id(member.value, (int64_t)id)
                : config_has_id(member.value, id))
            return true;
    return false;
}

/* Whether a tokenizer's settings give a token a role of one kind of model, as Gemma 3's do for
 * images and Code Llama's for infilling. add_special_tokens can fill only the common roles. */
static bool has_models_role(const json_object *settings, const char *token) {
    static const char common[] = "[be]os_token unk_token sep_token pad_token cls_token mask_token";
    RS_JSON_EACH (member, settings) {
        if (rs_ends_with(member.key, "_special_tokens") && has_models_role(member.value, token))
            return true;
        if (rs_ends_with(member.key, "_token") && !rs_matches_any(common, member.key, 0) &&
            rs_same(text_of(member.value), token))
            return true;
    }
    return false;
}

static rs_status refuse_token(const rs_merger *m, const char *token, size_t id, uint64_t rows) {
    bool is_shared = may_be_overwritten(m->base);
    return rs_fail(m->err, RS_EUSAGE,
                   "%s adds '%.60s' as token %zu, but the base's embedding has %" PRIu64
                   " rows, and the job has not saved a resized one. Resize the base as the job "
                   "did, and give that as --base; or if the job never used such tokens, %s",
                   is_shared ? "the job's tokenizer, which seems to have overwritten the base's,"
                             : "the job's tokenizer",
                   token, id, rows,
                   is_shared ? "give as --base a folder with the model and that tokenizer alone"
                             : "copy its tokenizer into the base's folder");
}

/* The base's tokenizer tells which tokens are its own. Without that, the configs do. */
static rs_status check_rows(const rs_merger *m, const rs_names *tokens, rs_arena *scratch) {
    rs_names bases = {0};
    json_object *settings = NULL;
    bool is_jobs_embedding = !m->merge->base || m->words != rs_merger_words(&m->base->model);
    uint64_t rows = count_rows(m);
    if (is_jobs_embedding || m->words == 0 || tokens->count <= rows)
        return RS_OK;
    RS_TRY(may_be_overwritten(m->base) ? read_settings(&settings, m, m->base, RS_TOKENIZER_CONFIG)
                                       : read_tokens(&bases, m->base, scratch, m->err));
    for (size_t id = rows; id < tokens->count; id++) {
        const char *token = tokens->items[id];
        if (!token || (id < bases.count && rs_same(token, bases.items[id])))
            continue;
        if (bases.count > 0 ||
            !(config_has_id(m->base->model.config, id) || has_models_role(settings, token) ||
              rs_ends_with(token, "_soft_token>")))
            return refuse_token(m, token, id, rows);
    }
    return RS_OK;
}

/* ---- Special tokens. The Trainer gives the tokenizer's to the model's configs before it trains,
 * but saves neither config with adapters. ---- */

typedef struct configs {
    json_object *text;       /* the part of the model's that describes its language model */
    json_object *generation; /* or NULL */
    bool needs_file;         /* for `generation`, which the model's config no longer implies */
} configs;

/* -1 if the tokenizer has no such token, or the embedding has no row for it. */
static int64_t id_of(const rs_merger *m, const rs_names *tokens, const json_object *token) {
    const char *text = text_of(token);
    for (size_t id = tokens->count; text && id-- > 0;)
        if (rs_same(tokens->items[id], text))
            return m->words == 0 || id < m->words ? (int64_t)id : -1;
    return -1;
}

static rs_status set_id(json_object **config, const rs_merger *m, const char *key, int64_t id,
                        bool keeps_others) {
    const json_object *old = rs_json_get(*config, key);
    rs_json_writer json = {.arena = m->arena};
    json_object *list;
    if (!keeps_others)
        return rs_json_replace(config, key, json_object_new_int64(id), m->arena, m->err);
    rs_json_begin_array(&json, NULL);
    rs_json_put_integer(&json, NULL, id);
    if (json_object_is_type(old, json_type_int) && !has_id(old, id))
        rs_json_put_value(&json, NULL, old);
    for (size_t i = 0; i < rs_json_length(old); i++)
        if (rs_json_at(old, i) && !has_id(rs_json_at(old, i), id))
            rs_json_put_value(&json, NULL, rs_json_at(old, i));
    rs_json_end_array(&json);
    RS_TRY(rs_json_tree(&list, &json, m->err));
    return rs_json_replace(config, key, json_object_get(list), m->arena, m->err);
}

/* A class may take an id as it is built, which is before the Trainer changes it: RoBERTa counts
 * positions from the padding, and CLIP pools at the EOS. So an id changes only where it is known to
 * be read later, as by generation and by a classifier that looks for a text's last token. */
static bool may_change(const configs *c, const rs_model *model, const char *key) {
    const char *class = rs_config_class(model->config);
    bool is_padding = rs_same(key, RS_PAD_ID);
    if (is_padding && rs_merger_is_built_on_padding(model))
        return false;
    return model->family || !rs_json_get(c->text, key) ||
           rs_config_head(model->config) == RS_SEQUENCE_HEAD ||
           (!is_padding && (c->generation || (class && rs_ends_with(class, "Generation"))));
}

/* The tokens that ended a text before still do. */
static rs_status align(configs *c, const rs_merger *m, const rs_model *model, const char *key,
                       int64_t id) {
    const json_object *old = rs_json_get(c->text, key);
    bool is_stop = rs_same(key, "eos_token_id");
    bool keeps_models = !may_change(c, model, key);
    if (id < 0 ||
        (has_id(old, id) && (!c->generation || has_id(rs_json_get(c->generation, key), id))))
        return RS_OK;
    c->needs_file |= is_stop || keeps_models;
    if (c->generation)
        RS_TRY(set_id(&c->generation, m, key, id, is_stop));
    if (keeps_models && !has_id(old, id))
        return rs_note(m->merge->notes, m->err,
                       "config.json keeps its %s, with which the job's model was built, though "
                       "the job's tokenizer has %" PRId64,
                       key, id);
    RS_TRY(set_id(&c->text, m, key, id, is_stop && json_object_is_type(old, json_type_array)));
    return rs_note(m->merge->notes, m->err, "%s is %" PRId64 ", as the job's tokenizer has it", key,
                   id);
}

static rs_status imply_generation_config(json_object **out, const rs_merger *m,
                                         const rs_model *model) {
    const json_object *parts[] = {rs_merger_text_config(model), model->config};
    rs_json_writer json = {.arena = m->arena};
    rs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < RS_COUNT(parts); i++)
        RS_JSON_EACH (member, parts[i])
            if (member.value && rs_matches_any(GENERATION_KEYS, member.key, 0))
                rs_json_put_value(&json, member.key, member.value);
    rs_json_end_object(&json);
    return rs_json_tree(out, &json, m->err);
}

static rs_status attach_generation_config(rs_metadata *tuned, const rs_merger *m,
                                          const json_object *config) {
    rs_attachment file = {.name = GENERATION_CONFIG, .belonging = RS_OF_MODEL};
    rs_text text = {.arena = m->arena};
    rs_json_put_value(&(rs_json_writer){.text = &text, .indented_depth = 2}, NULL, config);
    rs_text_printf(&text, "\n");
    RS_TRY(rs_text_check(&text, m->err));
    rs_metadata_detach(tuned, file.name);
    return rs_metadata_attach_bytes(tuned, file, text.bytes, strlen(text.bytes), m->merge->disk,
                                    m->err);
}

static rs_status align_all(rs_metadata *tuned, const rs_merger *m, const rs_names *tokens) {
    static const char *const keys[][2] = {
        {"eos_token", "eos_token_id"}, {"bos_token", "bos_token_id"}, {"pad_token", RS_PAD_ID}};
    rs_model *model = &tuned->model;
    configs c = {.text = (json_object *)rs_merger_text_config(model)};
    json_object *settings;
    json_object *older; /* counts unless the settings list the added tokens */
    json_object *stored;
    RS_TRY(read_settings(&settings, m, m->source, RS_TOKENIZER_CONFIG));
    RS_TRY(read_settings(&older, m, m->source, "special_tokens_map.json"));
    RS_TRY(read_settings(&stored, m, tuned, GENERATION_CONFIG));
    older = rs_json_get(settings, "added_tokens_decoder") ? NULL : older;
    c.generation = stored;
    if (!stored && rs_config_head(model->config) == RS_LANGUAGE_HEAD)
        RS_TRY(imply_generation_config(&c.generation, m, model));
    for (size_t i = 0; i < RS_COUNT(keys); i++) {
        const json_object *token = rs_json_get(older, keys[i][0]);
        token = token ? token : rs_json_get(settings, keys[i][0]);
        RS_TRY(align(&c, m, model, keys[i][1], id_of(m, tokens, token)));
    }
    RS_TRY(rs_merger_replace_text_config(model, c.text, m));
    bool is_needed = stored ? c.generation != stored : c.generation && c.needs_file;
    return is_needed ? attach_generation_config(tuned, m, c.generation) : RS_OK;
}

rs_status rs_merge_tokenizer(rs_metadata *tuned, const rs_merger *m, rs_arena *scratch) {
    rs_names tokens;
    if (!tuned->model.config)
        return RS_OK;
    /* A job may have saved its tokenizer's settings alone. */
    bool has_own = rs_metadata_attachment(m->source, RS_TOKENIZER_CONFIG) ||
                   rs_metadata_attachment(m->source, "tokenizer.json");
    if (!has_own && !may_be_overwritten(m->base))
        return RS_OK;
    RS_TRY(read_tokens(&tokens, tuned, scratch, m->err));
    RS_TRY(check_rows(m, &tokens, scratch));
    return has_own ? align_all(tuned, m, &tokens) : RS_OK;
}
