/* Unrolling a family's rules over its layers, named stacks and experts, in construction order. */
#ifndef RS_FAMILY_WALK_H
#define RS_FAMILY_WALK_H

#include "family/family.h"

typedef enum rs_stage {
    RS_STAGE_EMBEDDING,
    RS_STAGE_LAYER,
    RS_STAGE_NORM,
    RS_STAGE_HEAD,
    RS_STAGE_COUNT
} rs_stage;

/* A named stack: the blocks of a vision tower, say, or MTP layers. */
typedef struct rs_stack {
    const char *name;
    const json_object *renames[2]; /* the family's, then the dialect's */
    int64_t count;
    rs_stage stage;
    bool has_layers; /* each member has a whole layer too, numbered on from the model's last */
    bool is_optional;
} rs_stack;

/* A parameter that a stored tensor holds. */
typedef struct rs_held {
    const json_object *rule;
    const char *part;         /* the name of one of its parts, or NULL for all of it */
    const json_object *order; /* with "view" and "permute" or with "unused", or NULL */
} rs_held;

/* The rule for a stored tensor. */
typedef struct rs_rule {
    const char *id;
    const json_object *tensor; /* NULL for a parameter stored as it is */
    RS_ARRAY(rs_held) held;    /* never empty */
    const rs_stack *stack;     /* or NULL */
    rs_stage stage;
    bool is_per_expert;
} rs_rule;

typedef struct rs_walk rs_walk;
struct rs_walk {
    /* Set by the caller. */
    const rs_model *model;
    rs_status (*visit)(rs_walk *, const rs_rule *);
    rs_recipes *recipes; /* that are being made; NULL when parameters are */
    void *state;
    rs_error *err;

    rs_scope scope;
    const json_object *parameters;
    const json_object *dialect;
    RS_ARRAY(rs_rule) rules;
    rs_stack stacks[RS_MAX_STACKS];
    size_t stack_count;
    int64_t layers;
    int64_t experts;
    int64_t experts_each; /* on an expert rank */

    /* Where it is, beside what the scope says. */
    rs_stage stage;
    const rs_stack *stack; /* or NULL */
    size_t item;
    size_t visits;
};

/* Visits each rule of the layout's dialect wherever it applies. */
rs_status rs_walk_run(rs_walk *w, const rs_layout *layout, rs_arena *arena);

/* The name that a template gives a parameter here, and the name that it gives a stored tensor. */
rs_status rs_walk_param_name(const char **out, rs_walk *w, const char *pattern);
rs_status rs_walk_stored_name(const char **out, rs_walk *w, const char *pattern);
rs_status rs_walk_bias_name(const char **out, rs_walk *w, const char *weight);
/* Evaluates a list of sizes. With `has_rest`, one of them may be -1, which gives 0. */
rs_status rs_walk_shape(rs_shape *out, rs_walk *w, const json_object *rule, const char *key,
                        bool has_rest);
/* The position of `word` among `words`. */
rs_status rs_walk_choose(int *out, const char *word, const char *const *words, int count,
                         rs_error *err);

static inline const char *rs_rule_text(const json_object *rule, const char *key) {
    return rs_json_string(rs_json_get(rule, key));
}

static inline rs_status rs_walk_holds(bool *out, rs_walk *w, const json_object *rule,
                                      const char *key) {
    return rs_evaluate_condition(out, &w->scope, rs_json_get(rule, key), w->err);
}

static inline rs_status rs_walk_integer(int64_t *out, rs_walk *w, const json_object *rule,
                                        const char *key) {
    return rs_evaluate_integer(out, &w->scope, rs_json_get(rule, key), w->err);
}

#endif
