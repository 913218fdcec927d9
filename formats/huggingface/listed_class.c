/* Checks an export against what family/classes.h knows of its class. */
#include "class_check.h"

#include "checkpoint/losses.h"
#include "family/classes.h"
#include "family/known_names.h"
#include "family/model_class.h"
#include "family/names.h"
#include "tensor/origin.h"

#include <ctype.h>
#include <stdio.h>

typedef struct listed_check {
    rs_plan *target;
    rs_class_facts facts;
    const char *class_name;
    const json_object *needs;    /* the list of modules that the class always has */
    RS_ARRAY(rs_shard *) shards; /* those that are exported */
    rs_error *err;
} listed_check;

/* Moves `list` past its first item, which it copies. False at the list's end. */
static bool next_item(char (*item)[256], const char **list) {
    if (!*list || !**list)
        return false;
    int length = (int)strcspn(*list, " ");
    snprintf(*item, sizeof *item, "%.*s", length, *list);
    *list += length + ((*list)[length] == ' ');
    return true;
}

/* Whether the component that `name` starts with may be part of one of the model's names. */
static bool is_known_component(const listed_check *c, const char *name) {
    char word[256];
    size_t length = 0;
    for (; *name && *name != '.' && length < sizeof word - 1; name++)
        if (!isdigit((unsigned char)*name))
            word[length++] = *name;
    word[length] = '\0';
    bool is_known = length == 0;
    for (const char *const *common = rs_known_components; *common; common++)
        is_known |= rs_same(*common, word);
    RS_EACH (part, c->facts.parts)
        is_known = is_known || rs_class_list_has(rs_json_get(*part, "components"), word, length);
    return is_known;
}

/* A component that all names start with is a wrapper if the class has no such module. It is one too
 * if it holds a module of its own name and is not the body, as a job's `encoder` around BERT is. */
static void remove_wrappers(const listed_check *c) {
    while (c->shards.count > 0) {
        const char *first = c->shards.items[0]->name;
        size_t length = strcspn(first, ".");
        bool holds_itself = false;
        if (first[length] != '.')
            return;
        RS_EACH (shard, c->shards) {
            if (strncmp((*shard)->name, first, length + 1) != 0)
                return;
            holds_itself |= strncmp((*shard)->name + length + 1, first, length + 1) == 0;
        }
        bool is_beside_others =
            rs_class_list_has(c->needs, first, length) && strchr(rs_json_string(c->needs), ' ');
        bool is_body = rs_class_list_has(rs_json_get(c->facts.own, "prefixes"), first, length);
        if (is_known_component(c, first) && (is_body || !holds_itself || !is_beside_others))
            return;
        RS_EACH (shard, c->shards)
            (*shard)->name += length + 1;
    }
}

/* A module that the class lacks is a loss if it lies beside the class's own. Inside them, it is
 * more likely a tensor under a wrong name, which the class would make anew at random. */
static rs_status check_components(listed_check *c) {
    rs_model *model = &c->target->metadata.model;
    bool are_all_listed = !c->facts.unknown_type;
    RS_EACH (part, c->facts.parts)
        are_all_listed &= !rs_json_get(*part, "has_computed_names");
    if (rs_origin_is_export(model) && !rs_request_drops(c->target->request, RS_EXTRA_TENSORS))
        return RS_OK;

    size_t kept = 0;
    const char *first_extra = NULL;
    RS_EACH (entry, c->shards) {
        const rs_shard *shard = *entry;
        const char *at = shard->name;
        while (at && is_known_component(c, at))
            at = strchr(at, '.') ? strchr(at, '.') + 1 : NULL;
        rs_param *param = &model->params.items[shard->boxes.items[0].param];
        if (at == shard->name && param->aliases.count == 0) {
            rs_param_drop(param);
            first_extra = first_extra ? first_extra : shard->name;
        } else if (at == shard->name || (at && are_all_listed)) {
            return rs_fail(c->err, RS_EUSAGE,
                           "%s would not load whole in %s, which has no '%.*s' as in '%s'; give "
                           "the trained model's own --config, or --rules that describe it (see "
                           "docs/families.md)",
                           c->target->source->path, c->class_name, (int)strcspn(at, "."), at,
                           shard->name);
        } else {
            c->shards.items[kept++] = *entry;
        }
    }
    size_t extras = c->shards.count - kept;
    c->shards.count = kept;
    if (extras == 0)
        return RS_OK;
    if (kept == 0)
        return rs_fail(c->err, RS_EUSAGE,
                       "%s has no tensor of %s, but others such as '%s'; give the trained model's "
                       "own --config",
                       c->target->source->path, c->class_name, first_extra);
    return rs_plan_lose(c->target, RS_EXTRA_TENSORS, c->err,
                        "%zu tensor(s) such as '%s', which the config's class, %s, does not have",
                        extras, first_extra, c->class_name);
}

static rs_status check_modules(const listed_check *c) {
    char module[256];
    for (const char *list = rs_json_string(c->needs); next_item(&module, &list);) {
        bool is_found = false;
        RS_EACH (shard, c->shards)
            is_found = is_found || rs_name_has((*shard)->name, module, RS_AT_COMPONENT);
        if (!is_found)
            return rs_fail(c->err, RS_EUSAGE,
                           "%s would not load whole in %s: it has no tensor of '%s'; give a "
                           "--config whose \"architectures\" names the trained class",
                           c->target->source->path, c->class_name, module);
    }
    return RS_OK;
}

/* Refuses if there are matrices of that pattern, and none has the size. Some models give a few of
 * their layers other sizes. */
static rs_status check_size(const listed_check *c, const char *pattern, int axis, uint64_t size,
                            const char *keys) {
    const json_object *prefixes = rs_json_get(c->facts.own, "prefixes");
    bool has_text_config = rs_json_get(c->target->metadata.model.config, "text_config");
    const rs_shard *wrong = NULL;
    RS_EACH (entry, c->shards) {
        const rs_shard *shard = *entry;
        rs_name_match match;
        if (shard->shape.ndim != 2 || !rs_name_find(&match, shard->name, pattern, RS_AT_END) ||
            (match.begin > 0 && !rs_class_list_has(prefixes, shard->name, match.begin - 1)))
            continue;
        if (has_text_config && rs_starts_with(shard->name, "vision_model."))
            continue; /* it has the text model's names, and sizes of its own */
        if (shard->shape.dims[axis] == size)
            return RS_OK;
        wrong = wrong ? wrong : shard;
    }
    if (!wrong)
        return RS_OK;
    return rs_fail(c->err, RS_EUSAGE,
                   "%s would not load whole in %s: '%s' has %" PRIu64 " %s, but the config gives "
                   "it %" PRIu64 " (%s); give a --config with the trained sizes",
                   c->target->source->path, c->class_name, wrong->name, wrong->shape.dims[axis],
                   axis == 0 ? "rows" : "columns", size, keys);
}

static rs_status check_sizes(const listed_check *c, int axis) {
    const json_object *config = c->target->metadata.model.config;
    const json_object *text = rs_json_get(config, "text_config");
    char item[256];
    RS_JSON_EACH (rule, rs_json_get(c->facts.own, axis == 0 ? "rows" : "cols")) {
        uint64_t size = 1; /* 0 if the config leaves a key to its default */
        for (const char *keys = rule.key; next_item(&item, &keys);) {
            int64_t value = 0;
            rs_json_integer(&value, rs_json_get(text ? text : config, item));
            size = value > 0 && value <= INT32_MAX ? size * value : 0;
        }
        if (size == 0 ||
            (rs_same(rule.key, "vocab_size") && rs_json_get(config, "unpadded_vocab_size")))
            continue;
        for (const char *names = rs_json_string(rule.value); next_item(&item, &names);)
            RS_TRY(check_size(c, item, axis, size, rule.key));
    }
    return RS_OK;
}

rs_status rs_check_listed_class(rs_plan *target, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const json_object *config = metadata->model.config;
    listed_check c = {.target = target, .class_name = rs_config_class(config), .err = err};
    RS_TRY(rs_class_facts_find(&c.facts, config, scratch, err));
    const json_object *classes = rs_json_get(c.facts.own, "classes");
    const json_object *class = c.class_name ? rs_json_get(classes, c.class_name) : NULL;
    /* A class with code of its own, or one that the user has derived, may have any tensor. */
    if (!classes || (c.class_name && !class) || rs_json_get(config, "auto_map"))
        return RS_OK;
    c.class_name = c.class_name ? c.class_name : "transformers";
    c.needs = rs_json_at(class, 0);
    RS_EACH (shard, metadata->layout.shards)
        if (!rs_shard_param(shard, &metadata->model)->is_dropped)
            RS_PUSH(c.shards, shard, scratch, err);

    remove_wrappers(&c);
    RS_TRY(check_components(&c));
    RS_TRY(check_modules(&c));
    RS_TRY(check_sizes(&c, 0));
    RS_TRY(check_sizes(&c, 1));
    const char *labels = rs_json_string(rs_json_at(class, 1));
    return labels ? check_size(&c, labels, 0, rs_label_count(config), "id2label") : RS_OK;
}
