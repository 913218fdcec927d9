#include "hybrid.h"

#include <stdio.h>
#include <stdlib.h>

#define LONGEST_KEY 1024

static const char *const axis_words[RS_AXIS_COUNT] = {"tp", "pp", "shard", "moe"};
static const struct {
    const char *stem;
    const char *extension;
} rank_files[] = {
    [RS_WEIGHTS_FILE] = {"model_state", ".pdparams"},
    [RS_OPTIMIZER_FILE] = {"optimizer", ".pdopt"},
    [RS_ADAPTERS_FILE] = {"lora_model_state", ".pdparams"},
    [RS_SAFE_WEIGHTS_FILE] = {"model", ".safetensors"},
};
static const struct {
    const char *slot;
    const char *accumulator;
} renamed_slots[] = {{"beta1_pow", "beta1_pow_acc"},
                     {"beta2_pow", "beta2_pow_acc"},
                     {"ema_acc", RS_EMA} /* an optimizer's own, and no average of the weight */};

rs_rank rs_rank_in(const rs_topology *topology, rs_cell cell, int shard) {
    return (rs_rank){{topology->tp > 1 ? cell.tp : -1, topology->pp > 1 ? cell.pp : -1,
                      topology->sharding > 1 ? shard : -1, topology->ep > 1 ? cell.ep : -1}};
}

rs_label rs_rank_file_name(rs_rank_file kind, rs_rank rank) {
    rs_label name;
    size_t used = snprintf(name.text, sizeof name.text, "%s", rank_files[kind].stem);
    char separator = '.';
    for (int axis = 0; axis < RS_AXIS_COUNT; axis++) {
        if (rank.at[axis] < 0)
            continue;
        used += snprintf(name.text + used, sizeof name.text - used, "%c%s%02d", separator,
                         axis_words[axis], rank.at[axis]);
        separator = '_';
    }
    snprintf(name.text + used, sizeof name.text - used, "%s", rank_files[kind].extension);
    return name;
}

/* Whether the part of a name after its stem and a dot begins with a position. */
static bool starts_with_axis(const char *suffix) {
    for (int axis = 0; axis < RS_AXIS_COUNT; axis++)
        if (rs_starts_with(suffix, axis_words[axis]) &&
            strspn(suffix + strlen(axis_words[axis]), "0123456789") > 0)
            return true;
    return false;
}

/* A lone model.safetensors is another format's. */
static bool is_of_kind(const char *name, rs_rank_file kind) {
    if (!rs_starts_with(name, rank_files[kind].stem) ||
        !rs_ends_with(name, rank_files[kind].extension))
        return false;
    const char *rest = name + strlen(rank_files[kind].stem);
    return (*rest == '.' && starts_with_axis(rest + 1)) ||
           (kind != RS_SAFE_WEIGHTS_FILE && rs_same(rest, rank_files[kind].extension));
}

bool rs_rank_file_parse(rs_rank_file *kind, rs_rank *rank, const char *name) {
    for (*kind = 0; !is_of_kind(name, *kind); ++*kind)
        if (*kind == RS_SAFE_WEIGHTS_FILE)
            return false;
    size_t stem_length = strlen(rank_files[*kind].stem);
    for (int axis = 0; axis < RS_AXIS_COUNT; axis++) {
        const char *word = strstr(name + stem_length, axis_words[axis]);
        long position = word ? strtol(word + strlen(axis_words[axis]), NULL, 10) : -1;
        rank->at[axis] = position >= 0 && position < RS_MAX_DEGREE ? (int)position : -1;
    }
    return true;
}

rs_label rs_meta_cell_key(rs_cell cell) {
    rs_label key;
    snprintf(key.text, sizeof key.text, "tp%02d_pp%02d", cell.tp, cell.pp);
    return key;
}

int64_t rs_paddle_dtype_code(rs_dtype dtype) {
    static const int64_t codes[RS_DTYPE_COUNT] = {
        [RS_BOOL] = 1, [RS_U8] = 2,   [RS_I8] = 3,    [RS_U16] = 4, [RS_I16] = 5,
        [RS_U32] = 6,  [RS_I32] = 7,  [RS_U64] = 8,   [RS_I64] = 9, [RS_F32] = 10,
        [RS_F64] = 11, [RS_F16] = 15, [RS_BF16] = 16,
    };
    return codes[dtype];
}

const char *rs_accumulator_of_slot(const char *slot) {
    for (size_t i = 0; i < RS_COUNT(renamed_slots); i++)
        if (rs_same(slot, renamed_slots[i].slot))
            return renamed_slots[i].accumulator;
    return slot;
}

const char *rs_slot_of_accumulator(const char *accumulator) {
    for (size_t i = 0; i < RS_COUNT(renamed_slots); i++)
        if (rs_same(accumulator, renamed_slots[i].accumulator))
            return renamed_slots[i].slot;
    return accumulator;
}

bool rs_is_accumulator(const char *key, const rs_py *value) {
    return key && rs_ends_with(key, "_0") && rs_py_tensor(value) &&
           (strchr(key, '.') || strstr(key, "_moment") || strstr(key, "_pow_acc"));
}

/* Static names contain underscores too, so the longest one wins. */
rs_status rs_accumulator_parse(rs_accumulator *out, rs_metadata *metadata, const rs_map *by_static,
                               const char *key, rs_error *err) {
    char text[LONGEST_KEY];
    size_t length = strlen(key);
    *out = (rs_accumulator){.owner = RS_NONE};
    if (length >= sizeof text || !rs_ends_with(key, "_0"))
        return RS_OK;
    length -= strlen("_0");
    memcpy(text, key, length + 1);
    text[length] = '\0';
    for (char *cut = text + length; cut-- > text;) {
        if (*cut != '_')
            continue;
        *cut = '\0';
        size_t owner = rs_map_get(by_static, text);
        *cut = '_';
        if (owner == RS_NONE)
            continue;
        out->names_master = rs_starts_with(cut, RS_MASTER_SUFFIX "_");
        const char *word = cut + (out->names_master ? strlen(RS_MASTER_SUFFIX) : 0) + 1;
        RS_TRY(rs_model_slot(&out->slot, &metadata->model, rs_slot_of_accumulator(word),
                             metadata->arena, err));
        out->owner = out->slot > RS_MASTER ? owner : RS_NONE;
        break;
    }
    return RS_OK;
}
