/* The small expression language of rules files. docs/families.md describes it. */
#ifndef RS_FAMILY_EXPRESSION_H
#define RS_FAMILY_EXPRESSION_H

#include "tensor/layout.h"

/* What names in an expression can refer to. */
typedef struct rs_scope {
    const json_object *config;
    const json_object *inner_config;   /* whose keys come before those of `config`, or NULL */
    const json_object *definitions[2]; /* a dialect's, then its family's; either may be NULL */
    const rs_topology *topology;
    rs_variant variant;
    bool is_base_model;
    int64_t layer;
    int64_t expert;
    const json_object *stacks; /* the family's, whose names are null outside them */
    const char *stack;         /* the one that `index` counts in, or NULL */
    int64_t index;
    rs_arena *arena; /* for strings */
} rs_scope;

/* Each takes a field of a rule: a string to evaluate, or a JSON number or boolean. */

/* A field that is NULL, or needs something that config.json lacks, is false. */
rs_status rs_evaluate_condition(bool *out, const rs_scope *scope, const json_object *field,
                                rs_error *err);
/* Leaves *out as it is if the field is NULL. */
rs_status rs_evaluate_integer(int64_t *out, const rs_scope *scope, const json_object *field,
                              rs_error *err);
/* Writes the value as a member of a JSON object, unless it is missing. A field that is an object
 * gives an object of its members' values, if its "when" holds. */
rs_status rs_evaluate_member(rs_json_writer *json, const char *key, const rs_scope *scope,
                             const json_object *field, rs_error *err);
/* Replaces each {expression} in a template by its value. NULL gives NULL. */
rs_status rs_expand(const char **out, const rs_scope *scope, const char *pattern, rs_error *err);

#endif
