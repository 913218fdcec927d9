/* run_config.yaml, as PyYAML dumps it: a setting to a line, nested by indentation. It is the only
 * record of a job that saves no args, as Megatron-Bridge does. */
#include "megatron.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct line {
    const char *start;
    const char *next; /* the line after it */
    size_t indent;
    rs_label section; /* the key at the top that it is under */
    rs_label key;     /* empty for an item of a list, or a line that continues another */
    rs_label value;
} line;

/* Start with `line l = {.next = text}`. */
static bool next_line(line *l) {
    l->start = l->next;
    size_t length = strcspn(l->start, "\n");
    l->next = l->start + length + (l->start[length] == '\n');
    l->indent = strspn(l->start, " ");
    const char *key = l->start + l->indent;
    int key_length = (int)rs_min(strcspn(key, ": \n"), sizeof l->key.text);
    bool has_key = key[key_length] == ':';
    const char *value = has_key ? key + key_length + 1 : key;
    value += strspn(value, " ");
    snprintf(l->key.text, sizeof l->key.text, "%.*s", has_key ? key_length : 0, key);
    snprintf(l->value.text, sizeof l->value.text, "%.*s",
             (int)rs_min(strcspn(value, "\r\n"), sizeof l->value.text), value);
    if (l->indent == 0 && has_key)
        l->section = l->key;
    return *l->start != '\0';
}

/* Whether it is a line of the value of the setting in `owner`. */
static bool is_inside(const line *l, const line *owner) {
    return l->indent > owner->indent ||
           (l->indent == owner->indent && rs_starts_with(l->start + l->indent, "- "));
}

static rs_status parse_scalar(rs_py *out, const char *text, rs_arena *arena, rs_error *err) {
    char *end;
    double real = strtod(text, &end);
    if (rs_same(text, "null") || rs_same(text, "[]"))
        *out = (rs_py){.kind = RS_PY_NONE};
    else if (rs_same(text, "true") || rs_same(text, "false"))
        *out = (rs_py){.kind = RS_PY_BOOL, .integer = rs_same(text, "true")};
    else if (end == text || *end)
        *out = (rs_py){.kind = RS_PY_STRING};
    else if (text[strspn(text, "-0123456789")])
        *out = (rs_py){.kind = RS_PY_FLOAT, .real = real};
    else
        *out = (rs_py){.kind = RS_PY_INT, .integer = strtoll(text, NULL, 10)};
    return out->kind == RS_PY_STRING ? rs_arena_printf(&out->text, arena, err, "%s", text) : RS_OK;
}

/* A nested value gives the list of its items, or the name of the function that it stands for. */
static rs_status parse_value(rs_py *out, const line *owner, rs_arena *arena, rs_error *err) {
    line l = *owner;
    if (owner->value.text[0] && owner->value.text[0] != '!')
        return parse_scalar(out, owner->value.text, arena, err);
    *out = (rs_py){.kind = RS_PY_LIST, .children = {0}};
    while (next_line(&l) && is_inside(&l, owner)) {
        rs_py *item;
        if (rs_same(l.key.text, "_target_"))
            return parse_scalar(out, l.value.text, arena, err);
        if (!rs_starts_with(l.value.text, "- "))
            continue;
        RS_NEW(item, 1, arena, err);
        RS_TRY(parse_scalar(item, l.value.text + 2, arena, err));
        RS_PUSH(out->children, item, arena, err);
    }
    return RS_OK;
}

static rs_status set_switch(rs_py *args, const char *key, bool value, rs_arena *arena,
                            rs_error *err) {
    return rs_py_set(args, key, (rs_py){.kind = RS_PY_BOOL, .integer = value}, arena, err);
}

/* A vocab_size there may be padded or not, so it tells nothing. */
static rs_status rename_settings(rs_py *args, rs_arena *arena, rs_error *err) {
    static const char *const renamed[][2] = {
        {"num_moe_experts", "num_experts"},
        {"rope_scaling", "use_rope_scaling"},
        {"seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor"},
        {"wide_residual", "wide_residual_num_streams"},
        {"scale_factor", "rope_scaling_factor"},
    };
    const rs_py *shares = rs_py_get(args, "share_embeddings_and_output_weights");
    const char *activation = rs_py_string(rs_py_get(args, "activation_func"));
    for (size_t i = 0; i < RS_COUNT(renamed); i++)
        if (rs_py_get(args, renamed[i][0]))
            RS_TRY(rs_py_set(args, renamed[i][1], *rs_py_get(args, renamed[i][0]), arena, err));
    if (rs_py_get(args, "scale_factor")) /* of Megatron-Bridge's Llama 3.1 */
        RS_TRY(set_switch(args, "use_rope_scaling", true, arena, err));
    if (shares)
        RS_TRY(set_switch(args, "untie_embeddings_and_output_weights", !rs_py_is_true(shares),
                          arena, err));
    if (activation)
        RS_TRY(set_switch(args, "swiglu",
                          rs_ends_with(activation, "silu") &&
                              rs_megatron_flag(args, "gated_linear_unit"),
                          arena, err));
    rs_py_remove(args, "vocab_size");
    return set_switch(args, "group_query_attention", true, arena, err);
}

rs_status rs_megatron_parse_run_config(const rs_py **args, const char *text, rs_arena *arena,
                                       rs_error *err) {
    rs_py *dict;
    line owner = {.indent = SIZE_MAX};
    RS_NEW(dict, 1, arena, err);
    dict->kind = RS_PY_DICT;
    for (line l = {.next = text}; next_line(&l);) {
        const char *section = l.section.text;
        const char *key;
        rs_py value;
        if (is_inside(&l, &owner))
            continue;
        owner.indent = SIZE_MAX;
        if (l.indent == 0 || !l.key.text[0] || rs_same(l.key.text, "transformer") ||
            !(rs_same(section, "model") || rs_same(section, "train") || rs_same(section, "rng")))
            continue;
        owner = l;
        RS_TRY(parse_value(&value, &l, arena, err));
        RS_TRY(rs_arena_printf(&key, arena, err, "%s", l.key.text));
        RS_TRY(rs_py_set(dict, key, value, arena, err));
    }
    *args = rs_py_get(dict, "num_layers") ? dict : NULL;
    return rename_settings(dict, arena, err);
}

static const rs_py *changed_value(const line *l, const rs_megatron_changes *changes) {
    RS_EACH (change, *changes)
        if (rs_same(change->section, l->section.text) &&
            rs_same(change->setting ? change->setting : change->argument, l->key.text))
            return &change->value;
    return NULL;
}

void rs_megatron_edit_run_config(rs_text *out, const char *text,
                                 const rs_megatron_changes *changes) {
    line replaced = {.indent = SIZE_MAX};
    for (line l = {.next = text}; next_line(&l);) {
        const rs_py *value = changed_value(&l, changes);
        if (is_inside(&l, &replaced))
            continue;
        replaced = value ? l : (line){.indent = SIZE_MAX};
        if (!value) {
            rs_text_append(out, l.start, l.next - l.start);
            continue;
        }
        rs_text_printf(out, "%*s%s: ", (int)l.indent, "", l.key.text);
        if (value->kind == RS_PY_INT)
            rs_text_printf(out, "%" PRId64 "\n", value->integer);
        else if (value->kind == RS_PY_BOOL)
            rs_text_printf(out, "%s\n", value->integer ? "true" : "false");
        else
            rs_text_printf(out, "%s\n", value->kind == RS_PY_STRING ? value->text : "null");
    }
}
