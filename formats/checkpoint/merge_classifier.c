/* A job that makes a classifier of a pretrained model trains a new head, and leaves the old one. */
#include "merger.h"

#include "family/adapters.h"
#include "family/known_names.h"
#include "family/model_class.h"
#include "family/wrappers.h"
#include "tensor/origin.h"

#include <stdio.h>

typedef struct task {
    const char *type; /* PEFT's "task_type", or NULL if it has none */
    const char *class_ending;
    rs_head head;
} task;

static const task tasks[] = {
    {"SEQ_CLS", "ForSequenceClassification", RS_SEQUENCE_HEAD},
    {"TOKEN_CLS", "ForTokenClassification", RS_TOKEN_HEAD},
    {"QUESTION_ANS", "ForQuestionAnswering", RS_ANSWER_HEAD},
    {NULL, "ForImageClassification", RS_OTHER_HEAD},
};

static bool base_has_task(const rs_merger *m, const task *job) {
    const char *class = rs_config_class(m->base->model.config);
    return class && rs_ends_with(class, job->class_ending);
}

static bool is_of_head(const rs_saved_tensor *saved) {
    return rs_is_head_name(saved->name) || (!saved->base_name && saved->is_trained_copy);
}

/* A class of the user's own may have the job's head under any name. */
static bool changes_class(const rs_merger *m, const task *job, const rs_saved_tensors *list) {
    rs_head head = rs_config_head(m->base->model.config);
    bool is_known = head != RS_UNNAMED_HEAD && head != RS_NO_HEAD && head != RS_OTHER_HEAD;
    RS_EACH (saved, *list)
        if (!base_has_task(m, job) && is_of_head(saved) &&
            (!saved->base_name || (is_known && m->merge->base)))
            return true;
    return false;
}

/* PEFT records the model's class if, and only if, the job has named no task. */
static const char *recorded_class(const rs_merger *m) {
    return rs_json_string(rs_json_get(rs_json_get(m->config, "auto_mapping"), "base_model_class"));
}

static const task *find_task(const rs_merger *m) {
    const char *type = rs_json_string(rs_json_get(m->config, "task_type"));
    const char *class = type ? NULL : recorded_class(m);
    for (size_t i = 0; i < RS_COUNT(tasks); i++)
        if (type ? rs_same(tasks[i].type, type)
                 : class && rs_ends_with(class, tasks[i].class_ending))
            return &tasks[i];
    return NULL;
}

/* A head's tensors do not tell whether it judges a sequence or each token. */
static rs_status check_without_task(const rs_merger *m, const rs_saved_tensors *list) {
    const char *class = recorded_class(m);
    RS_EACH (saved, *list) {
        const rs_model *base = &m->replaced->model;
        size_t old = saved->base_name ? rs_map_get(&base->by_name, saved->base_name) : RS_NONE;
        if (!rs_matches_any("score.* classifier.* qa_outputs.*", saved->name, 0) ||
            (old != RS_NONE && rs_shape_equal(&base->params.items[old].shape,
                                              &m->source->model.params.items[saved->param].shape)))
            continue;
        return rs_fail(
            m->err, RS_EUSAGE,
            "the job has a new head, '%s', but its config names %s%s; if it computes as "
            "a standard class for text does, give an --adapter-config with the "
            "\"task_type\" SEQ_CLS, TOKEN_CLS or QUESTION_ANS; otherwise " RS_RESAVE_ADVICE,
            saved->name, class ? "only the unknown class " : "no task for it", class ? class : "");
    }
    return RS_OK;
}

/* ---- The body. ---- */

/* Gives the name of an adapted weight in the job's body, as the job's class has it, or NULL. */
static rs_status find_adapted_weight(const char **out, const rs_merger *m) {
    const rs_model *job = &m->source->model;
    *out = NULL;
    RS_EACH (param, job->params) {
        const char *name =
            rs_json_string(rs_json_get(rs_json_get(job->origin, RS_ORIGIN_NAMES), param->name));
        if (rs_param_is_absent(param) || !rs_is_tuning_name(param->name))
            continue;
        RS_TRY(rs_plain_name(&name, name ? name : param->name, m->arena, m->err));
        const char *matrix = strstr(name, ".lora_");
        if (matrix && !rs_is_head_name(name))
            return rs_arena_printf(out, m->arena, m->err, "%.*s.weight", (int)(matrix - name),
                                   name);
    }
    return RS_OK;
}

/* Moves a base that is a body alone into the module that `name` starts with. */
static rs_status enclose_body(rs_merger *m, rs_saved_tensors *list, const char *name) {
    rs_model *model = &m->replaced->model;
    int length = (int)strcspn(name, ".");
    RS_EACH (param, model->params) {
        rs_names aliases = param->aliases;
        param->aliases = (rs_names){0};
        RS_TRY(
            rs_arena_printf(&param->name, m->arena, m->err, "%.*s.%s", length, name, param->name));
        RS_EACH (alias, aliases) {
            const char *enclosed;
            RS_TRY(rs_arena_printf(&enclosed, m->arena, m->err, "%.*s.%s", length, name, *alias));
            RS_PUSH(param->aliases, enclosed, m->arena, m->err);
        }
    }
    model->is_base_model = false;
    RS_TRY(rs_merger_index_names(m));
    RS_EACH (saved, *list)
        RS_TRY(rs_merger_match(&saved->base_name, m, saved->name));
    return RS_OK;
}

/* transformers loads a body alone into any class, but does not rename one that has a prefix. So
 * LlamaForQuestionAnswering, whose body is "transformer", gets none of a causal model's weights. */
static rs_status fit_body(rs_merger *m, rs_saved_tensors *list, const task *job) {
    rs_head head = rs_config_head(m->base->model.config);
    const char *weight;
    const char *stored;
    RS_TRY(find_adapted_weight(&weight, m));
    if (!weight || rs_merger_has_module(m, weight))
        return RS_OK;
    RS_TRY(rs_merger_match(&stored, m, strchr(weight, '.') + 1));
    if (head == RS_NO_HEAD && (stored || rs_merger_has_module(m, strchr(weight, '.') + 1)))
        return enclose_body(m, list, weight);
    if (job->head != RS_ANSWER_HEAD || head == RS_NO_HEAD)
        return RS_OK;
    return rs_fail(
        m->err, RS_EUSAGE,
        "the job's class calls its body '%.*s', and the base does not, so from_pretrained "
        "loads none of the base's weights into it, and the job has tuned random ones. "
        "If it did load them, save the base as an AutoModel, and give that as --base",
        (int)strcspn(weight, "."), weight);
}

/* ---- The new class. ---- */

static bool starts_with_one_of(const json_object *modules, const char *name) {
    return rs_class_list_has(modules, name, strcspn(name, "."));
}

static const char *irregular_class(const rs_merger *m, const task *job) {
    const char *type = rs_json_string(rs_json_get(m->base->model.config, "model_type"));
    for (const char *const *pair = rs_known_task_classes; *pair; pair += 2)
        if (rs_same(pair[0], type) && strstr(pair[1], job->class_ending))
            return pair[1];
    return NULL;
}

/* Our table has the classes of common models without rules. Language models have one pattern. */
static rs_status name_class(const char **out, const rs_merger *m, const task *job) {
    static const char *const endings[] = {"ForCausalLM",
                                          "WithLMHeadModel",
                                          "LMHeadModel",
                                          "ForSequenceClassification",
                                          "ForTokenClassification",
                                          "Model"};
    const rs_model *base = &m->base->model;
    const json_object *classes = base->family ? NULL : rs_json_get(m->facts.own, "classes");
    const char *old = rs_config_class(base->config);
    const char *irregular = irregular_class(m, job);
    size_t count = 0;
    bool has_body = false;
    RS_JSON_EACH (class, classes)
        if (rs_ends_with(class.key, job->class_ending) && count++ == 0)
            *out = class.key;
    RS_EACH (param, m->replaced->model.params)
        has_body |= starts_with_one_of(rs_json_get(m->facts.own, "prefixes"), param->name);
    *out = irregular ? irregular : *out;
    if ((count == 1 || (count > 1 && irregular)) && has_body)
        return RS_OK;
    const char *ending = NULL;
    for (size_t i = 0; old && !ending && i < RS_COUNT(endings); i++)
        ending = strstr(old, endings[i]);
    if (classes || !ending || !job->type || rs_config_head(base->config) == RS_OTHER_HEAD)
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "the job has put a head for %s on the base, and reshard does not know that "
                       "class of %s; " RS_RESAVE_ADVICE,
                       job->type ? job->type : "images", old ? old : "the model");
    if (irregular)
        return RS_OK;
    return rs_arena_printf(out, m->arena, m->err, "%.*s%s", (int)(ending - old), old,
                           job->class_ending);
}

static rs_status drop_old_head(rs_merger *m, const char *class) {
    rs_model *model = &m->replaced->model;
    const json_object *prefixes = rs_json_get(m->facts.own, "prefixes");
    const json_object *listed = rs_json_get(rs_json_get(m->facts.own, "classes"), class);
    m->unstored_head = NULL;
    RS_EACH (param, model->params) {
        rs_names aliases = param->aliases;
        param->aliases = (rs_names){0};
        RS_EACH (alias, aliases)
            if (!rs_is_head_name(*alias))
                RS_PUSH(param->aliases, *alias, m->arena, m->err);
        if (rs_is_head_name(param->name) ||
            (listed && !model->family && !starts_with_one_of(prefixes, param->name) &&
             !starts_with_one_of(rs_json_at(listed, 0), param->name)))
            rs_param_drop(param);
    }
    /* GPT-2's rules always have a language head, and need not find a tied one. */
    if (model->family && rs_ends_with(rs_config_class(model->config), "LMHeadModel"))
        return rs_merger_configure(m, RS_TIES, json_object_new_boolean(true));
    return RS_OK;
}

/* Of an encoder's heads, only a plain one over the sequence uses the pooler. If the base has none,
 * the class makes a random one, which PEFT does not save. */
static rs_status check_pooler(rs_merger *m, const task *job) {
    rs_model *model = &m->replaced->model;
    const json_object *components = rs_json_get(m->facts.own, "components");
    bool is_used = job->head == RS_SEQUENCE_HEAD &&
                   rs_map_get(&model->by_name, "classifier.weight") != RS_NONE;
    bool is_found = false;
    RS_EACH (param, model->params) {
        if (param->is_dropped || !strstr(param->name, "pooler."))
            continue;
        is_found = true;
        /* BEiT's pooler is a norm, which its classifier of images does use. */
        if (!is_used && strstr(param->name, job->type ? ".pooler." : ".pooler.dense."))
            rs_param_drop(param);
    }
    if (is_found || !is_used || !rs_class_list_has(components, "pooler", strlen("pooler")))
        return RS_OK;
    return rs_fail(m->err, RS_EUSAGE,
                   "neither has the pooler that the job's classifier was trained with; give the "
                   "base that has it, or train with \"pooler\" in \"modules_to_save\"");
}

/* ---- The new head. ---- */

static bool has_row_per_label(const char *name) {
    return rs_same(name, "score.weight") || rs_same(name, "classifier.weight") ||
           rs_same(name, "classifier.1.weight") || rs_ends_with(name, ".out_proj.weight");
}

/* Gives the rows of the matrix that has one for each label, or 0. */
static rs_status add_head(uint64_t *labels, rs_merger *m, rs_saved_tensors *list) {
    rs_model *model = &m->replaced->model;
    *labels = 0;
    RS_EACH (saved, *list) {
        if (!is_of_head(saved))
            continue;
        size_t index = rs_map_get(&model->by_name, saved->name);
        rs_param param = {.name = saved->name,
                          .shape = m->source->model.params.items[saved->param].shape,
                          .is_opaque = true};
        param.slots[RS_WEIGHT].dtype = rs_main_dtype(&m->base->model);
        if (index != RS_NONE && !model->params.items[index].is_dropped) {
            const rs_param *old = &model->params.items[index];
            if (rs_shape_cols(&old->shape) != rs_shape_cols(&param.shape))
                continue; /* and is refused with the other shapes */
            param.slots[RS_WEIGHT].dtype = old->slots[RS_WEIGHT].dtype;
            model->params.items[index] = param;
        } else {
            RS_TRY(rs_merger_add(&index, m, param));
        }
        saved->base_name = saved->name;
        *labels = has_row_per_label(saved->name) ? rs_shape_rows(&param.shape) : *labels;
    }
    return RS_OK;
}

static void put_label_names(rs_json_writer *json, uint64_t labels, bool is_by_id) {
    rs_json_begin_object(json, is_by_id ? "id2label" : "label2id");
    for (uint64_t id = 0; id < labels; id++) {
        char name[32];
        snprintf(name, sizeof name, "LABEL_%" PRIu64, id);
        if (is_by_id)
            rs_json_put_string(json, name + strlen("LABEL_"), name);
        else
            rs_json_put_integer(json, name, (int64_t)id);
    }
    rs_json_end_object(json);
}

/* It chooses the loss and the activation of the old head. */
static rs_status drop_problem_type(rs_merger *m) {
    rs_json_writer json = {.arena = m->arena};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (member, m->replaced->model.config)
        if (!rs_same(member.key, "problem_type"))
            rs_json_put_value(&json, member.key, member.value);
    rs_json_end_object(&json);
    return rs_json_tree(&m->replaced->model.config, &json, m->err);
}

static rs_status configure(rs_merger *m, const char *class, uint64_t labels) {
    rs_json_writer json = {.arena = m->arena};
    json_object *changes;
    rs_json_begin_object(&json, NULL);
    rs_json_begin_array(&json, "architectures");
    rs_json_put_string(&json, NULL, class);
    rs_json_end_array(&json);
    rs_json_put_integer(&json, "num_labels", (int64_t)labels);
    if (rs_json_get(m->base->model.config, "id2label")) {
        put_label_names(&json, labels, true);
        put_label_names(&json, labels, false);
    }
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&changes, &json, m->err));
    RS_TRY(drop_problem_type(m));
    RS_JSON_EACH (change, changes)
        RS_TRY(rs_json_replace(&m->replaced->model.config, change.key,
                               json_object_get(change.value), m->arena, m->err));
    return rs_note(m->merge->notes, m->err, "the result is a %s with %" PRIu64 " label(s)", class,
                   labels);
}

static bool has_other_labels(const rs_merger *m, const rs_saved_tensors *list) {
    RS_EACH (saved, *list)
        if (rs_is_head_name(saved->name) && has_row_per_label(saved->name))
            return rs_shape_rows(&m->source->model.params.items[saved->param].shape) !=
                   rs_label_count(m->base->model.config);
    return false;
}

rs_status rs_merge_classifier(rs_merger *m, rs_saved_tensors *saved) {
    const char *class = rs_config_class(m->base->model.config);
    const task *job = find_task(m);
    uint64_t labels;
    if (!job)
        return check_without_task(m, saved);
    if (changes_class(m, job, saved)) {
        RS_TRY(fit_body(m, saved, job));
        RS_TRY(name_class(&class, m, job));
        /* A class of the user's own may pool or scale in any way. */
        if (!rs_json_get(m->config, "task_type") && !rs_same(class, recorded_class(m)))
            RS_TRY(check_without_task(m, saved));
        RS_TRY(drop_old_head(m, class));
    } else if (!base_has_task(m, job) || !m->merge->base || !has_other_labels(m, saved)) {
        return RS_OK;
    }
    RS_TRY(add_head(&labels, m, saved));
    if (labels == 0 && job->head != RS_ANSWER_HEAD)
        return rs_fail(
            m->err, RS_EUNSUPPORTED,
            "the job has not saved the head of a %s under a known name; " RS_RESAVE_ADVICE, class);
    RS_TRY(check_pooler(m, job));
    m->lacks_label_names = labels > 1;
    return configure(m, class, labels ? labels : 2);
}

rs_status rs_merge_note_unknowns(const rs_model *tuned, const rs_merger *m) {
    if (m->lacks_label_names)
        RS_TRY(rs_note(m->merge->notes, m->err,
                       "the job has not saved its labels' names or problem_type; give its config "
                       "as --config to keep them"));
    if (rs_config_head(tuned->config) != RS_SEQUENCE_HEAD ||
        rs_map_get(&m->replaced->model.by_name, "score.weight") == RS_NONE ||
        rs_json_get(tuned->config, RS_PAD_ID) ||
        rs_json_get(rs_merger_text_config(tuned), RS_PAD_ID))
        return RS_OK;
    return rs_note_action(m->merge->notes, m->err,
                          "give the job's config as --config if it has a " RS_PAD_ID
                          ": no file has one, and the classifier needs it to find the last token "
                          "of a padded text");
}
