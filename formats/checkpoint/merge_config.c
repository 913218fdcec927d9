/* The tuned model's config: the base's says how the tensors are stored, and the job's what they
 * compute. */
#include "merger.h"

#include "averaging.h"
#include "checkpoint/adapter_config.h"
#include "checkpoint/model_config.h"
#include "family/known_names.h"
#include "family/model_class.h"
#include "family/wrappers.h"
#include "store/folder.h"
#include "tensor/origin.h"

static const char *text_key(const rs_model *model) {
    const char *key = model->family ? rs_family_config_key(model->family) : "text_config";
    return key && rs_json_get(model->config, key) ? key : NULL;
}

const json_object *rs_merger_text_config(const rs_model *model) {
    return text_key(model) ? rs_json_get(model->config, text_key(model)) : model->config;
}

rs_status rs_merger_replace_text_config(rs_model *model, json_object *text, const rs_merger *m) {
    if (text_key(model))
        return rs_json_replace(&model->config, text_key(model), json_object_get(text), m->arena,
                               m->err);
    model->config = text;
    return RS_OK;
}

rs_status rs_merger_configure(rs_merger *m, const char *key, json_object *value) {
    rs_model *model = &m->replaced->model;
    json_object *text = (json_object *)rs_merger_text_config(model);
    bool is_in_text = text != model->config && rs_json_get(text, key);
    RS_TRY(rs_json_own(value, m->arena, m->err));
    if (!is_in_text || rs_json_get(model->config, key) || rs_same(key, RS_TIES))
        RS_TRY(rs_json_replace(&model->config, key, json_object_get(value), m->arena, m->err));
    if (!is_in_text)
        return RS_OK;
    RS_TRY(rs_json_replace(&text, key, json_object_get(value), m->arena, m->err));
    return rs_merger_replace_text_config(model, text, m);
}

uint64_t rs_merger_words(const rs_model *model) {
    int64_t words = 0;
    rs_json_integer(&words, rs_json_get(rs_merger_text_config(model), "vocab_size"));
    return words > 0 ? (uint64_t)words : 0;
}

bool rs_merger_is_built_on_padding(const rs_model *model) {
    const char *type = rs_json_string(rs_json_get(model->config, "model_type"));
    const char *texts = rs_json_string(rs_json_get(rs_merger_text_config(model), "model_type"));
    for (const char *const *known = rs_known_built_on_padding; *known; known++)
        if (rs_same(*known, type) || rs_same(*known, texts))
            return true;
    return false;
}

/* ---- A config for a job that has none. ---- */

/* Of "model.embed_tokens.weight", "embed_tokens.weight". */
static const char *module_and_leaf(const char *name) {
    const char *at = strrchr(name, '.');
    while (at && at > name && at[-1] != '.')
        at--;
    return at ? at : name;
}

/* The rows of an embedding that the job has saved, or else the base's. */
static rs_status find_saved_words(uint64_t *out, const rs_model *job, const rs_model *base,
                                  rs_arena *arena, rs_error *err) {
    uint64_t words = *out = rs_merger_words(base);
    RS_EACH (vocabulary, base->params) {
        if (!vocabulary->is_vocabulary || rs_shape_rows(&vocabulary->shape) != words)
            continue;
        RS_EACH (param, job->params) {
            const char *name;
            RS_TRY(rs_plain_name(&name, param->name, arena, err));
            if (rs_same(module_and_leaf(name), module_and_leaf(vocabulary->name)) ||
                rs_same(name, RS_HEAD))
                *out = rs_shape_rows(&param->shape);
        }
    }
    return RS_OK;
}

rs_status rs_merge_lend_config(json_object **out, const rs_model *job, const rs_model *base,
                               bool is_body, rs_arena *arena, rs_error *err) {
    rs_json_writer json = {.arena = arena};
    json_object *classes;
    uint64_t words;
    *out = base->config;
    RS_TRY(find_saved_words(&words, job, base, arena, err));
    if (words != rs_merger_words(base))
        RS_TRY(rs_config_with_vocabulary(out, base, words, arena, err));
    rs_json_begin_array(&json, NULL);
    rs_json_put_string(&json, NULL, is_body ? "AutoModel" : "AutoModelForCausalLM");
    rs_json_end_array(&json);
    RS_TRY(rs_json_tree(&classes, &json, err));
    RS_TRY(rs_json_replace(out, "architectures", json_object_get(classes), arena, err));
    size_t head = rs_map_get(&job->by_name, RS_HEAD);
    bool is_tied = head != RS_NONE && job->params.items[head].aliases.count > 0;
    return rs_json_replace(out, RS_TIES, json_object_new_boolean(is_tied), arena, err);
}

/* ---- The settings of a job that has a config. ---- */

/* NOLINTBEGIN(bugprone-suspicious-missing-comma) */
static const char not_taken[] =
    /* Who saved it, and how. */
    "_* *version* *dtype* *name_or_path model_type auto_map unsloth_* quantization_config "
    /* What follows from the tensors. */
    "architectures *vocab_size " RS_TIES " " RS_UNTIED_WEIGHTS " "
    /* How the job ran. */
    "use_cache return_dict* output_attentions output_hidden_states output_router_logits "
    "gradient_checkpointing *recompute* *_degree *parallel_size *parallel_rank *parallel_output "
    "sequence_parallel pretraining_tp fuse_* use_fused_* use_fast_* *flash* *attn_implementation";
/* NOLINTEND(bugprone-suspicious-missing-comma) */

#define LABELS "id2label label2id num_labels problem_type"
#define LENGTHS "max_position_embeddings n_positions"
/* Versions of transformers spell RoPE differently, and one spelling overrides another. */
#define ROPE                                                                                       \
    "rope_parameters rope_scaling *rope_theta rope_local_base_freq rotary_emb_base rotary_pct "    \
    "partial_rotary_factor"

typedef struct adoption {
    const rs_merger *m;
    bool takes_rope; /* else the base's spelling stays, which its users can load */
    bool takes_labels;
    bool has_new_labels; /* so what it repeats of the base's labels is no mere copy */
    bool changes_length;
    rs_text keys; /* that were taken */
} adoption;

static bool is_part(rs_json_member member) {
    return json_object_is_type(member.value, json_type_object) &&
           (rs_ends_with(member.key, "_config") || rs_json_get(member.value, "model_type"));
}

static bool is_taken(const adoption *a, rs_json_member member, const json_object *base) {
    json_object *old;
    if (rs_matches_any(not_taken, member.key, 0) ||
        (!a->takes_rope && rs_matches_any(ROPE, member.key, 0)) ||
        (!a->takes_labels && rs_matches_any(LABELS, member.key, 0)))
        return false;
    if (a->has_new_labels && member.value && rs_same(member.key, "problem_type"))
        return true;
    if (json_object_object_get_ex(base, member.key, &old))
        return !json_object_equal(old, member.value);
    return member.value || rs_matches_any(RS_NULLABLE_SETTINGS, member.key, 0);
}

static rs_status drop_other_rope(json_object **config, const adoption *a, const json_object *job) {
    rs_json_writer json = {.arena = a->m->arena};
    bool has_rope = false;
    bool has_other = false;
    RS_JSON_EACH (member, job)
        has_rope |= rs_matches_any(ROPE, member.key, 0);
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (member, *config) {
        if (rs_matches_any(ROPE, member.key, 0) &&
            !json_object_object_get_ex(job, member.key, NULL))
            has_other = true;
        else
            rs_json_put_value(&json, member.key, member.value);
    }
    rs_json_end_object(&json);
    return has_rope && has_other ? rs_json_tree(config, &json, a->m->err) : RS_OK;
}

/* Gives `config`, which was made from `base`, the settings in which `job` differs from that. */
static rs_status take(json_object **config, adoption *a, const json_object *job,
                      const json_object *base, bool adds_keys) {
    const rs_merger *m = a->m;
    if (a->takes_rope && adds_keys)
        RS_TRY(drop_other_rope(config, a, job));
    RS_JSON_EACH (member, job) {
        json_object *old = NULL;
        json_object *value = member.value;
        bool is_new = !json_object_object_get_ex(*config, member.key, &old);
        if (!is_taken(a, member, base) || (is_new && !adds_keys))
            continue;
        if (is_part(member)) {
            value = old;
            if (json_object_is_type(old, json_type_object))
                RS_TRY(take(&value, a, member.value, rs_json_get(base, member.key), true));
            if (value == old)
                continue;
        } else {
            a->changes_length |= !is_new && rs_matches_any(LENGTHS, member.key, 0);
            rs_text_printf(&a->keys, "%s%s", a->keys.bytes ? ", " : "", member.key);
        }
        RS_TRY(rs_json_replace(config, member.key, json_object_get(value), m->arena, m->err));
    }
    return RS_OK;
}

/* Either config may be of the other's language model, or have that model's settings at its top. */
static rs_status take_all(rs_model *tuned, adoption *a, const json_object *job) {
    const rs_model *base = &a->m->base->model;
    const json_object *jobs_text = rs_json_get(job, "text_config");
    bool is_of_text = rs_json_get(base->config, "text_config") && !jobs_text;
    RS_TRY(take(&tuned->config, a, job, base->config, !is_of_text));
    if (jobs_text && !rs_json_get(base->config, "text_config"))
        return take(&tuned->config, a, jobs_text, base->config, true);
    if (!is_of_text)
        return RS_OK;
    json_object *text = (json_object *)rs_merger_text_config(tuned);
    const json_object *old = text;
    RS_TRY(take(&text, a, job, rs_merger_text_config(base), true));
    return text == old ? RS_OK : rs_merger_replace_text_config(tuned, text, a->m);
}

/* Paddle has names of its own for some types. */
static bool has_bases_type(const rs_merger *m, const json_object *job) {
    const json_object *base = m->base->model.config;
    const char *ours = rs_json_string(rs_json_get(job, "model_type"));
    const char *theirs = rs_json_string(rs_json_get(base, "model_type"));
    return !ours || !theirs || rs_same(ours, theirs) ||
           !rs_adapter_config_is_canonical(m->config) ||
           rs_same(ours,
                   rs_json_string(rs_json_get(rs_json_get(base, "text_config"), "model_type"))) ||
           rs_same(theirs,
                   rs_json_string(rs_json_get(rs_json_get(job, "text_config"), "model_type")));
}

static rs_status check_fit(const rs_model *tuned, const adoption *a) {
    const rs_merger *m = a->m;
    if (rs_config_check_sizes(tuned->config, m->base->model.config, m->err) != RS_OK)
        return rs_wrap(m->err, "the job's config is not of this base");
    /* The job's config has the same id whether the job set it before or after building the model.
     */
    const json_object *jobs = rs_json_get(rs_merger_text_config(tuned), RS_PAD_ID);
    const json_object *bases = rs_json_get(rs_merger_text_config(&m->base->model), RS_PAD_ID);
    int64_t ids[2];
    if (rs_merger_is_built_on_padding(tuned) && rs_json_integer(&ids[0], jobs) &&
        rs_json_integer(&ids[1], bases) && ids[0] != ids[1])
        return rs_fail(m->err, RS_EUSAGE,
                       "the job's " RS_PAD_ID " is %" PRId64 " and the base's %" PRId64
                       ", and this model counts positions from the one that it was loaded with. If "
                       "the job set it after loading, as the Trainer does, take it out of the "
                       "job's config; otherwise put it into the base's",
                       ids[0], ids[1]);
    RS_EACH (param, tuned->params)
        if (a->changes_length && !param->is_dropped &&
            rs_matches_any("*position_embeddings.weight *embed_positions.weight *wpe.weight",
                           param->name, 0))
            return rs_fail(m->err, RS_EUSAGE,
                           "the job's config has another number of positions than the base's "
                           "'%s'; resize the base as the job did, and give that as --base",
                           param->name);
    return RS_OK;
}

static rs_status adopt(rs_model *tuned, rs_merger *m, json_object *config) {
    rs_metadata job = {.path = m->source->path, .model.config = config};
    adoption a = {.m = m,
                  .takes_labels = rs_label_count(config) == rs_label_count(tuned->config),
                  .keys = {.arena = m->arena}};
    bool are_alike;
    RS_TRY_IN_SCRATCH(scratch,
                      rs_configs_compute_alike(&are_alike, &job, m->base, &scratch, m->err));
    a.takes_rope = !are_alike;
    a.has_new_labels = rs_label_count(config) != rs_label_count(m->base->model.config);
    RS_TRY(take_all(tuned, &a, config));
    RS_TRY(rs_text_check(&a.keys, m->err));
    if (!a.keys.bytes)
        return RS_OK;
    m->lacks_label_names &= !a.takes_labels || !rs_json_get(config, "id2label");
    RS_TRY(check_fit(tuned, &a));
    return rs_note(m->merge->notes, m->err, "the config has the job's %s", a.keys.bytes);
}

/* The file that --config has taken the place of, or NULL. It may have been unreadable. */
static rs_status read_own(json_object **out, const rs_merger *m, const rs_metadata *job) {
    const char *path;
    rs_status status = RS_OK;
    *out = NULL;
    RS_TRY(rs_path_join(&path, job->path, "config.json", m->arena, m->err));
    RS_EACH (file, job->files)
        if (rs_same((*file)->path, path))
            status = rs_json_load(out, *file, m->arena, m->err);
    return status == RS_ECORRUPT ? RS_OK : status;
}

rs_status rs_merge_config(rs_model *tuned, rs_merger *m) {
    const rs_metadata *job = m->merge->configured;
    const json_object *before = tuned->config;
    json_object *own;
    if (!job || !job->model.config || !m->base->model.config)
        return RS_OK;
    if (!has_bases_type(m, job->model.config))
        return rs_fail(m->err, RS_EUSAGE,
                       "the job's \"model_type\" is %s, and the base's %s; if the "
                       "base is right, give the config that the result is to have as --config",
                       rs_json_string(rs_json_get(job->model.config, "model_type")),
                       rs_json_string(rs_json_get(m->base->model.config, "model_type")));
    RS_TRY(adopt(tuned, m, job->model.config));
    if (tuned->config != before)
        return RS_OK;
    /* A --config that only repeats the base's says nothing against the job's own. */
    RS_TRY(read_own(&own, m, job));
    return own && has_bases_type(m, own) ? adopt(tuned, m, own) : RS_OK;
}
