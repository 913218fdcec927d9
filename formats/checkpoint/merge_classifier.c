/* A job that makes a classifier of a pretrained model trains a new head, and leaves the old one. */
#include "merger.h"

#include "family/adapters.h"
#include "family/model_class.h"
#include "family/wrappers.h"
#include "tensor/origin.h"

#include <stdio.h>

#define ADVICE "load the base in the job's class, save it, and give that as --base"

typedef struct task {
    const char *type; /* PEFT's "task_type" */
    const char *class_ending;
    rs_head head;
} task;

static const task tasks[] = {
    {"SEQ_CLS", "ForSequenceClassification", RS_SEQUENCE_HEAD},
    {"TOKEN_CLS", "ForTokenClassification", RS_TOKEN_HEAD},
    {"QUESTION_ANS", "ForQuestionAnswering", RS_ANSWER_HEAD},
};

static bool is_of_head(const rs_saved_tensor *saved) {
    return rs_is_head_name(saved->name) || (!saved->base_name && saved->is_trained_copy);
}

/* A class of the user's own may have the job's head under any name. */
static bool changes_class(const rs_merger *m, const task *job, const rs_saved_tensors *list) {
    rs_head head = rs_config_head(m->base->model.config);
    bool is_known = head != RS_UNNAMED_HEAD && head != RS_NO_HEAD && head != RS_OTHER_HEAD;
    RS_EACH (saved, *list)
        if (head != job->head && is_of_head(saved) &&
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
        if (rs_same(tasks[i].type, type) || (class && rs_ends_with(class, tasks[i].class_ending)))
            return &tasks[i];
    return NULL;
}

/* A head's tensors do not tell whether it judges a sequence or each token. */
static rs_status check_without_task(const rs_merger *m, const rs_saved_tensors *list) {
    const char *class = recorded_class(m);
    RS_EACH (saved, *list) {
        if (saved->base_name ||
            !rs_matches_any("score.* classifier.* qa_outputs.*", saved->name, 0))
            continue;
        return rs_fail(m->err, RS_EUSAGE,
                       "the job has a new head, '%s', but its config names %s%s; if it computes as "
                       "a standard class does, give an --adapter-config with the "
                       "\"task_type\" SEQ_CLS, TOKEN_CLS or QUESTION_ANS",
                       saved->name, class ? "only the unknown class " : "no task for it",
                       class ? class : "");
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
    RS_TRY(find_adapted_weight(&weight, m));
    if (!weight || rs_merger_has_module(m, weight))
        return RS_OK;
    if (head == RS_NO_HEAD && rs_merger_has_module(m, strchr(weight, '.') + 1))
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

/* Our table has the classes of common models without rules. Language models have one pattern. */
static rs_status name_class(const char **out, const rs_merger *m, const task *job) {
    static const char *const endings[] = {"ForCausalLM", "LMHeadModel", "ForSequenceClassification",
                                          "ForTokenClassification", "Model"};
    const rs_model *base = &m->base->model;
    const json_object *classes = base->family ? NULL : rs_json_get(m->facts.own, "classes");
    const char *old = rs_config_class(base->config);
    size_t count = 0;
    bool has_body = false;
    RS_JSON_EACH (class, classes)
        if (rs_ends_with(class.key, job->class_ending) && count++ == 0)
            *out = class.key;
    RS_EACH (param, m->replaced->model.params)
        has_body |= starts_with_one_of(rs_json_get(m->facts.own, "prefixes"), param->name);
    if (count == 1 && has_body)
        return RS_OK;
    const char *ending = NULL;
    for (size_t i = 0; old && !ending && i < RS_COUNT(endings); i++)
        ending = strstr(old, endings[i]);
    if (classes || !ending || rs_config_head(base->config) == RS_OTHER_HEAD)
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "the job has put a head for %s on the base, and reshard does not know that "
                       "class of %s; " ADVICE,
                       job->type, old ? old : "the model");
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
        if (!is_used && strstr(param->name, ".pooler."))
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
           rs_ends_with(name, ".out_proj.weight");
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
    } else if (rs_config_head(m->base->model.config) != job->head || !m->merge->base ||
               !has_other_labels(m, saved)) {
        return RS_OK;
    }
    RS_TRY(add_head(&labels, m, saved));
    if (labels == 0 && job->head != RS_ANSWER_HEAD)
        return rs_fail(m->err, RS_EUNSUPPORTED,
                       "the job has not saved the head of a %s under a known name; " ADVICE, class);
    RS_TRY(check_pooler(m, job));
    return configure(m, class, labels ? labels : 2);
}
