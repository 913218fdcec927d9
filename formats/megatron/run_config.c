/* run_config.yaml. It is the only record of a job that saves no args, as Megatron-Bridge does. It
 * is read as YAML, and edited by lines, so that all but the changed settings stay as they were. */
#include "megatron.h"

#include "store/yaml.h"

#include <stdio.h>

/* ---- Reading. ---- */

static rs_py scalar_of(const json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null:
        return (rs_py){.kind = RS_PY_NONE};
    case json_type_boolean:
        return (rs_py){.kind = RS_PY_BOOL, .integer = rs_json_is_true(value)};
    case json_type_int:
        return (rs_py){.kind = RS_PY_INT, .integer = json_object_get_int64(value)};
    case json_type_double:
        return (rs_py){.kind = RS_PY_FLOAT, .real = json_object_get_double(value)};
    case json_type_string:
        return (rs_py){.kind = RS_PY_STRING, .text = rs_json_string(value)};
    default: { /* a function or a class stands for its name */
        const char *target = rs_json_string(rs_json_get(value, "_target_"));
        return (rs_py){.kind = RS_PY_STRING, .text = target ? target : "?"};
    }
    }
}

static rs_status set_argument(rs_py *args, const char *key, const json_object *value,
                              rs_arena *arena, rs_error *err) {
    rs_py list = {.kind = rs_json_length(value) > 0 ? RS_PY_LIST : RS_PY_NONE, .children = {0}};
    for (size_t i = 0; i < rs_json_length(value); i++) {
        rs_py *item;
        RS_NEW(item, 1, arena, err);
        *item = scalar_of(rs_json_at(value, i));
        RS_PUSH(list.children, item, arena, err);
    }
    return rs_py_set(args, key,
                     json_object_is_type(value, json_type_array) ? list : scalar_of(value), arena,
                     err);
}

static rs_status set_switch(rs_py *args, const char *key, bool value, rs_arena *arena,
                            rs_error *err) {
    return rs_py_set(args, key, (rs_py){.kind = RS_PY_BOOL, .integer = value}, arena, err);
}

static rs_status rename_settings(rs_py *args, rs_arena *arena, rs_error *err) {
    static const char *const renamed[][2] = {
        {"num_moe_experts", "num_experts"},
        {"rope_scaling", "use_rope_scaling"},
        {"seq_len_interpolation_factor", "rotary_seq_len_interpolation_factor"},
        {"wide_residual", "wide_residual_num_streams"},
        {"scale_factor", "rope_scaling_factor"},
        {"bucket_size", "ddp_bucket_size"},
        {"seq_length", "max_position_embeddings"},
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

    return set_switch(args, "group_query_attention", true, arena, err);
}

/* The model's vocab_size is the number of its rows, unless the job pads it. Megatron-LM has padded
 * it already, and keeps the tokenizer's own beside it. */
static rs_status read_vocabulary(rs_py *args, const json_object *tree, rs_arena *arena,
                                 rs_error *err) {
    const json_object *model = rs_json_get(tree, "model");
    const json_object *tokenizer = rs_json_get(tree, "tokenizer");
    const json_object *rows = rs_json_get(model, "vocab_size");
    if (rs_json_is_true(rs_json_get(model, "should_pad_vocab")))
        return RS_OK;
    RS_TRY(set_argument(args, "padded_vocab_size", rows, arena, err));
    if (!rs_json_get(tokenizer, "padded_vocab_size"))
        RS_TRY(set_argument(args, "fixed_vocab_size", rows, arena, err));
    return set_argument(args, "vocab_size", rs_json_get(tokenizer, "vocab_size"), arena, err);
}

rs_status rs_megatron_parse_run_config(const rs_py **args, const char *text, rs_arena *arena,
                                       rs_error *err) {
    static const char *const sections[] = {"optimizer", "ddp", "rng", "train", "model"};
    json_object *tree;
    rs_py *dict;
    RS_TRY(rs_yaml_parse(&tree, text, strlen(text), arena, err));
    RS_NEW(dict, 1, arena, err);
    dict->kind = RS_PY_DICT;
    const json_object *model = rs_json_get(tree, "model");
    RS_JSON_EACH (setting, rs_json_get(model, "transformer"))
        RS_TRY(set_argument(dict, setting.key, setting.value, arena, err));
    for (size_t i = 0; i < RS_COUNT(sections); i++)
        RS_JSON_EACH (setting, rs_json_get(tree, sections[i]))
            if (!rs_json_get(rs_json_get(model, "transformer"), setting.key))
                RS_TRY(set_argument(dict, setting.key, setting.value, arena, err));
    RS_TRY(set_argument(dict, "model_provider", rs_json_get(model, "_target_"), arena, err));
    RS_TRY(set_argument(dict, "ckpt_format",
                        rs_json_get(rs_json_get(tree, "checkpoint"), "ckpt_format"), arena, err));
    *args = rs_py_get(dict, "num_layers") ? dict : NULL;
    RS_TRY(read_vocabulary(dict, tree, arena, err));
    return rename_settings(dict, arena, err);
}

/* ---- Editing. PyYAML dumps a setting to a line, nested by indentation. ---- */

typedef struct line {
    const char *start;
    const char *next; /* the line after it */
    size_t indent;
    rs_label section; /* the key at the top that it is under */
    rs_label key;     /* empty for an item of a list, or a line that continues another */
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
    snprintf(l->key.text, sizeof l->key.text, "%.*s", has_key ? key_length : 0, key);
    if (l->indent == 0 && has_key)
        l->section = l->key;
    return *l->start != '\0';
}

/* Whether it is a line of the value of the setting in `owner`. */
static bool is_inside(const line *l, const line *owner) {
    return l->indent > owner->indent ||
           (l->indent == owner->indent && rs_starts_with(l->start + l->indent, "- "));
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
