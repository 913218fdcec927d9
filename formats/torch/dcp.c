/* The `dcp` format: what torch.distributed.checkpoint saves of get_state_dict's two results. */
#include "dcp.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct writer {
    rs_target *target;
    rs_torch_plan plan;
    rs_dcp_writer dcp;
    const char *model; /* the start of its keys: "model.", or "" */
    const char *optimizer;
    rs_arena *scratch;
    rs_error *err;
} writer;

/* Paddle's distributed checkpoints have files such as 0_0.distcp. */
static bool probe(const rs_source *source) {
    RS_EACH (name, source->names)
        if (rs_starts_with(*name, "__") && rs_ends_with(*name, ".distcp"))
            return true;
    return rs_source_has(source, RS_DCP_METADATA);
}

static rs_status choose_roots(writer *w) {
    const char *asked = w->target->request->roots;
    const char *comma = asked ? strchr(asked, ',') : NULL;
    w->model = rs_json_string(rs_json_get(w->plan.job, "model"));
    w->optimizer = rs_json_string(rs_json_get(w->plan.job, "optimizer"));
    w->model = w->model ? w->model : "model.";
    w->optimizer = w->optimizer ? w->optimizer : "optimizer.";
    if (!asked)
        return RS_OK;
    if (!comma || !comma[1] || strchr(comma + 1, ','))
        return rs_fail(w->err, RS_EUSAGE, "--roots needs two names, as in app.model,app.optim");
    RS_TRY(rs_arena_printf(&w->model, w->scratch, w->err, "%.*s%s", (int)(comma - asked), asked,
                           comma == asked ? "" : "."));
    return rs_arena_printf(&w->optimizer, w->scratch, w->err, "%s.", comma + 1);
}

/* The parts of a key below its root. Those that are NULL or negative are left out. */
typedef struct place {
    const char *section;
    int64_t number;
    const char *name;
    const char *leaf;
} place;

/* Makes a key, and records its path in the nested state dict. */
static rs_status make_key(const char **out, writer *w, const char *root, place at) {
    rs_text key = {.arena = w->scratch};
    rs_text path = {.arena = w->scratch};
    rs_text_printf(&key, "%s", root);
    rs_pickle_begin_tuple(&path);
    for (const char *dot; (dot = strchr(root, '.')); root = dot + 1) {
        const char *part;
        RS_TRY(rs_arena_printf(&part, w->scratch, w->err, "%.*s", (int)(dot - root), root));
        rs_pickle_string(&path, part);
    }
    const char *parts[] = {at.section, at.name, at.leaf};
    const char *separator = "";
    for (size_t i = 0; i < RS_COUNT(parts); i++) {
        if (i == 1 && at.number >= 0) {
            rs_text_printf(&key, ".%" PRId64, at.number);
            rs_pickle_integer(&path, at.number);
        } else if (parts[i]) {
            rs_text_printf(&key, "%s%s", separator, parts[i]);
            rs_pickle_string(&path, parts[i]);
            separator = ".";
        }
    }
    rs_pickle_end_tuple(&path);
    *out = rs_text_string(&key);
    rs_pickle_string(&w->dcp.paths, *out);
    rs_text_append(&w->dcp.paths, rs_text_string(&path), path.size);
    RS_TRY(rs_text_check(&path, w->err));
    return rs_text_check(&key, w->err);
}

/* Cuts the first axis as FSDP2 does, so that each rank of such a job reads only its own chunk. */
static rs_status put_tensor(writer *w, const char *root, place at, size_t view, int slot) {
    const rs_layout *layout = &w->target->catalog.layout;
    const rs_shape *shape = &w->plan.shapes[view];
    const rs_slot *held = &rs_target_param(w->target, view)->slots[slot];
    const char *key;
    RS_TRY(make_key(&key, w, root, at));
    if (held->is_scalar)
        return rs_dcp_put_scalar(&w->dcp, key, held->dtype, held->bits, w->err);
    uint64_t rows = rs_shape_rows(shape);
    uint64_t height = rs_divide_up(rows, layout->topology.sharding);
    rs_dcp_box box = {0, {shape->ndim, {0}}, *shape, view, slot, 0};
    rs_dcp_begin_tensor(&w->dcp, key, held->dtype, shape);
    for (uint64_t row = 0; box.file == 0 || row < rows; row += height, box.file++) {
        box.origin.dims[0] = row;
        box.shape.dims[0] = rs_min(height, rows - row);
        box.begin = row * rs_shape_cols(shape);
        RS_TRY(rs_dcp_put_chunk(&w->dcp, key, &box, w->err));
    }
    rs_dcp_end_tensor(&w->dcp);
    return RS_OK;
}

static rs_status put_model(writer *w) {
    size_t masters = 0;
    RS_EACH (weight, w->plan.weights) {
        bool has_master = rs_param_has(rs_target_param(w->target, weight->view), RS_MASTER);
        masters += has_master && !weight->is_alias;
        RS_TRY(put_tensor(w, w->model, (place){NULL, -1, weight->name, NULL}, weight->view,
                          has_master ? RS_MASTER : RS_WEIGHT));
    }
    if (masters == 0)
        return RS_OK;
    return rs_note(&w->target->catalog, w->err,
                   "%zu weight(s) are stored as their masters, since FSDP2 keeps no 16-bit copy",
                   masters);
}

static rs_status put_state(writer *w, size_t view) {
    const rs_catalog *catalog = &w->target->catalog;
    place at = {"state", -1, catalog->layout.views.items[view].name, "step"};
    float step = (float)w->plan.adam_step;
    uint64_t bits = 0;
    const char *key;
    memcpy(&bits, &step, sizeof step);
    RS_TRY(make_key(&key, w, w->optimizer, at));
    RS_TRY(rs_dcp_put_scalar(&w->dcp, key, RS_F32, bits, w->err));
    for (int slot = 0; slot < catalog->model.slot_count; slot++) {
        at.leaf = rs_torch_slot_key(rs_target_param(w->target, view), &catalog->model, slot);
        if (at.leaf)
            RS_TRY(put_tensor(w, w->optimizer, at, view, slot));
    }
    return RS_OK;
}

static rs_status put_setting(writer *w, place at, const rs_text *value) {
    const char *key;
    RS_TRY(make_key(&key, w, w->optimizer, at));
    return rs_dcp_put_item(&w->dcp, key, value, w->err);
}

static rs_status put_settings(writer *w, place at, const json_object *settings) {
    RS_JSON_EACH (setting, settings) {
        rs_text value = {.arena = w->scratch};
        at.leaf = setting.key;
        RS_TRY(rs_pickle_json(&value, setting.value, w->err));
        RS_TRY(put_setting(w, at, &value));
    }
    return RS_OK;
}

static rs_status put_group(writer *w, const rs_torch_group *group) {
    bool is_flat = rs_json_is_true(rs_json_get(w->plan.job, "flat"));
    rs_text names = {.arena = w->scratch};
    rs_pickle_begin_list(&names);
    RS_EACH (view, group->views) {
        const char *name = w->target->catalog.layout.views.items[*view].name;
        rs_pickle_string(&names, name);
        RS_TRY(put_state(w, *view));
        if (is_flat)
            RS_TRY(put_settings(w, (place){"param_groups", -1, name, NULL}, group->settings));
    }
    rs_pickle_end_list(&names);
    if (is_flat)
        return RS_OK;
    place at = {"param_groups", group - w->plan.groups.items, NULL, "params"};
    RS_TRY(put_settings(w, at, group->settings));
    return put_setting(w, at, &names);
}

static rs_status put_other(writer *w, const char *key, const json_object *other) {
    const char *hex = rs_json_string(rs_json_get(other, "archive"));
    rs_dtype dtype = rs_dtype_parse(rs_json_string(rs_json_get(other, "dtype")), RS_SPELL_SHORT);
    rs_text archive = {.arena = w->scratch};
    rs_shape shape;
    if (!hex || !rs_json_shape(&shape, rs_json_get(other, "shape")))
        return rs_fail(w->err, RS_ECORRUPT, "%s: the run state's '%s' is malformed",
                       w->target->source->path, key);
    for (; hex[0] && hex[1]; hex += 2) {
        unsigned char byte = strtoul((char[]){hex[0], hex[1], '\0'}, NULL, 16);
        rs_text_append(&archive, &byte, 1);
    }
    if (rs_json_get(other, "path")) {
        rs_pickle_string(&w->dcp.paths, key);
        RS_TRY(rs_pickle_json(&w->dcp.paths, rs_json_get(other, "path"), w->err));
    }
    rs_dcp_put_archive(&w->dcp, key, dtype, &shape, &archive);
    return rs_text_check(&archive, w->err);
}

static void put_root(rs_text *text, const char *root, const char *value) {
    rs_json_writer literal = {.text = text}; /* Python reads JSON's strings */
    rs_label name = {""};
    snprintf(name.text, sizeof name.text, "%.*s", (int)rs_max(strlen(root), 1) - 1, root);
    if (root[0])
        rs_json_put_string(&literal, NULL, name.text);
    rs_text_printf(text, root[0] ? ": %s" : "**%s", value);
}

static void say_how_to_load(writer *w) {
    rs_text *text = &w->target->resume_with;
    rs_text_printf(text, "dcp.load({");
    put_root(text, w->model, "model_state");
    if (w->plan.groups.count > 0) {
        rs_text_printf(text, ", ");
        put_root(text, w->optimizer, "optimizer_state");
    }
    rs_text_printf(text, "}, checkpoint_id=");
    rs_json_put_string(&(rs_json_writer){.text = text}, NULL, w->target->catalog.path);
    rs_text_printf(text, ")  # between get_state_dict and set_state_dict, on any number of ranks");
}

static rs_status draft_all(rs_target *target, rs_arena *scratch, rs_error *err) {
    writer w = {target, .scratch = scratch, .err = err};
    rs_topology *topology = &target->catalog.layout.topology;
    topology->strategy = topology->sharding > 1 ? RS_STAGE3 : RS_V1;
    RS_TRY(rs_torch_plan_module(&w.plan, target, err));
    RS_TRY(choose_roots(&w));
    RS_TRY(rs_dcp_begin(&w.dcp, target, "", topology->sharding, scratch, err));
    RS_TRY(put_model(&w));
    RS_EACH (group, w.plan.groups)
        RS_TRY(put_group(&w, group));
    RS_JSON_EACH (other, rs_json_get(w.plan.own, "others"))
        RS_TRY(put_other(&w, other.key, other.value));
    RS_TRY(rs_dcp_finish(&w.dcp, err));
    say_how_to_load(&w);
    RS_TRY(rs_target_draft_config(target, "{}", err));
    return rs_target_carry_attachments(target, err);
}

static rs_status draft(rs_target *target, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, draft_all(target, &scratch, err));
    return RS_OK;
}

/* Nothing in DCP's own files says that two names are one weight. */
static void describe(rs_json_writer *json, const rs_catalog *catalog) {
    rs_json_begin_object(json, RS_DCP_TIES);
    RS_EACH (view, catalog->layout.views)
        if (view->is_alias)
            rs_json_put_string(json, view->name, rs_layout_original(&catalog->layout, view)->name);
    rs_json_end_object(json);
}

const rs_format rs_format_dcp = {
    .name = "dcp",
    .framework = RS_TORCH_FRAMEWORK,
    .parallelism = RS_HAS_SHARDING,
    .probe = probe,
    .read = rs_dcp_read,
    .draft = draft,
    .describe = describe,
};
