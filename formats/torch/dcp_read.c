/* Reading a DCP checkpoint of a model and its optimizer, wherever the trainer put them. */
#include "dcp.h"

#include <ctype.h>
#include <strings.h>

#define STATE "state."
#define GROUPS "param_groups."
/* Other entries are carried in the run state, as their archives' bytes. */
#define MOST_CARRIED_BYTES (8 * RS_MIB)

static const char *const wrappers[] = {"_orig_mod.", "_checkpoint_wrapped_module.",
                                       "_fsdp_wrapped_module."};

typedef struct reader {
    rs_catalog *catalog;
    rs_dcp dcp;
    const char *model;     /* the start of its keys: "model.", or "" */
    const char *optimizer; /* the same, or NULL if there is none */
    bool has_module;       /* every name starts with DistributedDataParallel's "module." */
    bool is_flat;          /* settings are stored for each parameter, as torchtitan does */
    bool *is_taken;        /* by entry */
    rs_sightings sightings;
    rs_map sighted;
    rs_torch_placer placer;
    rs_arena *scratch;
    rs_error *err;
} reader;

/* The first place where `word` starts a dotted component, or NULL. */
static const char *find_component(const char *key, const char *word) {
    for (const char *at = strstr(key, word); at; at = strstr(at + 1, word))
        if (at == key || at[-1] == '.')
            return at;
    return NULL;
}

static rs_status copy_start(const char **out, reader *r, const char *text, const char *end) {
    return rs_arena_printf(out, r->scratch, r->err, "%.*s", (int)(end - text), text);
}

static rs_status plain_name(const char **out, reader *r, const char *name) {
    for (size_t i = 0; i < RS_COUNT(wrappers); i++)
        for (const char *at; (at = find_component(name, wrappers[i]));)
            RS_TRY(rs_arena_printf(&name, r->scratch, r->err, "%.*s%s", (int)(at - name), name,
                                   at + strlen(wrappers[i])));
    *out = r->has_module && rs_starts_with(name, "module.") ? name + strlen("module.") : name;
    return RS_OK;
}

/* What follows the optimizer's root and `part` in a key, or NULL. */
static const char *within_optimizer(const reader *r, const char *key, const char *part) {
    if (!r->optimizer || !rs_starts_with(key, r->optimizer))
        return NULL;
    key += strlen(r->optimizer);
    return rs_starts_with(key, part) && strrchr(key + strlen(part), '.') ? key + strlen(part)
                                                                         : NULL;
}

/* ---- The roots. ---- */

static rs_status find_optimizer(reader *r) {
    RS_EACH (entry, r->dcp.entries) {
        const char *at = find_component(entry->key, GROUPS);
        if (!at && rs_ends_with(entry->key, ".exp_avg"))
            at = find_component(entry->key, STATE);
        if (at && !r->optimizer)
            RS_TRY(copy_start(&r->optimizer, r, entry->key, at));
    }
    RS_EACH (entry, r->dcp.entries) {
        bool is_of_one = find_component(entry->key, GROUPS) || rs_ends_with(entry->key, ".exp_avg");
        if (is_of_one && !within_optimizer(r, entry->key, STATE) &&
            !within_optimizer(r, entry->key, GROUPS))
            return rs_fail(
                r->err, RS_EUNSUPPORTED,
                "%s: '%s' is of a second optimizer, or of one that was not saved through "
                "get_state_dict; that is not supported",
                r->dcp.path, entry->key);
    }
    return RS_OK;
}

/* Whether a word of a root, such as "app.model_ema.", says that it holds an average. */
static bool is_average(const char *root) {
    for (size_t length; *root; root += length + (root[length] != '\0')) {
        length = strcspn(root, "._");
        if (length == 3 && (strncasecmp(root, "ema", 3) == 0 || strncasecmp(root, "swa", 3) == 0))
            return true;
    }
    return false;
}

static int likelihood(const char *root) {
    if (is_average(root))
        return 0;
    return !root[0] || rs_same(root, "model.") || rs_ends_with(root, ".model.") ? 2 : 1;
}

/* The model is where one of its tensors is. A longer root is only a module inside that, and other
 * roots are copies, such as an EMA, which nothing but their names tells from it. */
static rs_status find_model_of(reader *r, const char *name) {
    rs_names roots = {0};
    RS_EACH (entry, r->dcp.entries) {
        const char *key;
        const char *root;
        RS_TRY(plain_name(&key, r, entry->key));
        if (!entry->is_tensor || within_optimizer(r, entry->key, STATE) || !rs_ends_with(key, name))
            continue;
        RS_TRY(copy_start(&root, r, key, key + strlen(key) - strlen(name)));
        if (root[0] && !rs_ends_with(root, "."))
            continue;
        RS_PUSH(roots, root, r->scratch, r->err);
        int lead = r->model ? likelihood(root) - likelihood(r->model) : 1;
        if (lead > 0 || (lead == 0 && strlen(root) < strlen(r->model)))
            r->model = root;
    }
    if (!r->model)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has optimizer state for '%s', which is no tensor's name; save the "
                       "optimizer through get_state_dict, which names its parameters",
                       r->dcp.path, name);
    RS_EACH (root, roots)
        if (likelihood(*root) == likelihood(r->model) && !rs_starts_with(*root, r->model))
            return rs_fail(r->err, RS_EUNSUPPORTED,
                           "%s has both '%s%s' and '%s%s', and nothing tells which is the model's; "
                           "save the model under a root called \"model\"",
                           r->dcp.path, r->model, name, *root, name);
    return RS_OK;
}

/* Without an optimizer, the largest tensor is one of the model's, or of a copy's. */
static rs_status find_model(reader *r) {
    const rs_dcp_entry *largest = NULL;
    RS_EACH (entry, r->dcp.entries) {
        const char *name = within_optimizer(r, entry->key, STATE);
        if (name) {
            RS_TRY(copy_start(&name, r, name, strrchr(name, '.')));
            RS_TRY(plain_name(&name, r, name));
            return find_model_of(r, name);
        }
        if (entry->is_tensor &&
            (!largest || rs_shape_elements(&entry->shape) > rs_shape_elements(&largest->shape)))
            largest = entry;
    }
    const rs_py *path = largest ? largest->path : NULL;
    const char *name = rs_py_string(rs_py_at(path, rs_py_length(path) - 1));
    if (!largest || !name || rs_py_length(path) == 1 || !rs_ends_with(largest->key, name)) {
        r->model = "";
        return RS_OK;
    }
    RS_TRY(plain_name(&name, r, name));
    return find_model_of(r, name);
}

static bool is_of_model(const reader *r, const rs_dcp_entry *entry) {
    if (within_optimizer(r, entry->key, STATE) || within_optimizer(r, entry->key, GROUPS))
        return false;
    return entry->is_tensor && rs_starts_with(entry->key, r->model) &&
           (r->model[0] || rs_py_length(entry->path) <= 1);
}

static rs_status find_roots(reader *r) {
    RS_TRY(find_optimizer(r));
    RS_TRY(find_model(r));
    if (rs_ends_with(r->model, ".module."))
        RS_TRY(copy_start(&r->model, r, r->model, strchr(r->model, '\0') - strlen("module.")));
    bool all_have_module = true;
    RS_EACH (entry, r->dcp.entries) {
        const char *name;
        if (!is_of_model(r, entry))
            continue;
        RS_TRY(plain_name(&name, r, entry->key + strlen(r->model)));
        all_have_module &= rs_starts_with(name, "module.");
    }
    r->has_module = all_have_module;
    return RS_OK;
}

/* ---- Tensors. ---- */

static rs_status place_entry(reader *r, const rs_dcp_entry *entry, const rs_sighting *weight,
                             int slot) {
    size_t view = weight->view;
    r->is_taken[entry - r->dcp.entries.items] = true;
    if (view == RS_NONE)
        return RS_OK;
    const rs_shape *whole = &weight->shape;
    bool is_scalar = rs_slot_is_scalar(slot, &entry->shape, whole);
    if (!entry->is_tensor || (!is_scalar && !rs_shape_equal(&entry->shape, whole)))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: '%s' is not shaped like its parameter; factored and quantised "
                       "optimizers are not supported",
                       r->dcp.path, entry->key);
    RS_EACH (chunk, entry->chunks) {
        rs_torch_tensor t;
        RS_TRY(rs_dcp_tensor(&t, &r->dcp, entry, chunk, r->err));
        rs_stored scalar = {view, slot, t.file, t.offset, t.dtype, .shape = t.shape};
        RS_TRY(is_scalar
                   ? rs_catalog_add(r->catalog, &scalar, 0, r->err)
                   : rs_place_stacked(&r->placer, view, slot, &t, chunk->origin, whole, r->err));
    }
    return RS_OK;
}

static rs_status read_model(reader *r, const json_object *ties) {
    bool was_wrapped = false;
    RS_EACH (entry, r->dcp.entries) {
        if (!is_of_model(r, entry))
            continue;
        rs_sighting seen = {.shape = entry->shape, .has_shape = true, .path = r->dcp.path};
        RS_TRY(plain_name(&seen.name, r, entry->key + strlen(r->model)));
        seen.same_as = rs_json_string(rs_json_get(ties, seen.name));
        was_wrapped |= !rs_same(seen.name, entry->key + strlen(r->model));
        RS_TRY(rs_map_put(&r->sighted, seen.name, r->sightings.count, r->scratch, r->err));
        RS_PUSH(r->sightings, seen, r->scratch, r->err);
    }
    RS_TRY(rs_bind_stacks(r->catalog, RS_TORCH_FRAMEWORK, &r->sightings, r->scratch, r->err));
    const rs_sighting *seen = r->sightings.items;
    RS_EACH (entry, r->dcp.entries)
        if (seen && is_of_model(r, entry))
            RS_TRY(place_entry(r, entry, seen++, RS_WEIGHT));
    return was_wrapped ? rs_note(r->catalog, r->err,
                                 "wrappers such as '_orig_mod.' are dropped from the names, as "
                                 "get_state_dict drops them")
                       : RS_OK;
}

static rs_status find_weight(const rs_sighting **out, reader *r, const char *name) {
    RS_TRY(plain_name(&name, r, name));
    size_t index = rs_map_get(&r->sighted, name);
    if (index == RS_NONE)
        return rs_fail(r->err, RS_ECORRUPT, "%s: the optimizer has '%s', but the model does not",
                       r->dcp.path, name);
    *out = &r->sightings.items[index];
    return RS_OK;
}

static rs_status read_step(int64_t *step, reader *r, const rs_dcp_entry *entry, rs_arena *header) {
    rs_torch_archive archive;
    r->is_taken[entry - r->dcp.entries.items] = true;
    RS_TRY(rs_dcp_open(&archive, &r->dcp, entry, header, r->err));
    return rs_torch_agree_on_step(step, r->catalog, &archive, archive.root, r->err);
}

static rs_status read_state(reader *r) {
    int64_t step = RS_UNKNOWN;
    RS_EACH (entry, r->dcp.entries) {
        const char *name = within_optimizer(r, entry->key, STATE);
        if ((name || within_optimizer(r, entry->key, GROUPS)) &&
            rs_ends_with(entry->key, ".step")) {
            RS_TRY_IN_SCRATCH(header, read_step(&step, r, entry, &header));
        } else if (name) {
            const rs_sighting *weight;
            int slot;
            RS_TRY(rs_torch_slot(&slot, r->catalog, strrchr(name, '.') + 1, r->err));
            RS_TRY(copy_start(&name, r, name, strrchr(name, '.')));
            RS_TRY(find_weight(&weight, r, name));
            RS_TRY(place_entry(r, entry, weight, slot));
        }
    }
    if (step != RS_UNKNOWN)
        r->catalog->run.step = step;
    return RS_OK;
}

/* ---- Groups. Each setting is an entry: "<group>.<key>", or "<parameter>.<key>". ---- */

typedef struct group {
    const char *id;
    rs_text settings;
    rs_json_writer json; /* its text is set at each use, as groups move */
    rs_indices views;
    bool is_merged;
} group;

typedef struct groups {
    RS_ARRAY(group) list;
    rs_map by_id;
} groups;

static rs_status add_member(reader *r, group *g, const char *name) {
    const rs_sighting *weight;
    RS_TRY(find_weight(&weight, r, name ? name : ""));
    if (weight->view != RS_NONE)
        RS_PUSH(g->views, weight->view, r->scratch, r->err);
    return RS_OK;
}

static rs_status find_group(group **out, reader *r, groups *all, const char *id) {
    if (!all->list.items || rs_map_get(&all->by_id, id) == RS_NONE) {
        group fresh = {id, .settings = {.arena = r->scratch}};
        fresh.json.text = &fresh.settings;
        rs_json_begin_object(&fresh.json, NULL);
        r->is_flat = id[strspn(id, "0123456789")] != '\0';
        if (r->is_flat)
            RS_TRY(add_member(r, &fresh, id));
        RS_TRY(rs_map_put(&all->by_id, id, all->list.count, r->scratch, r->err));
        RS_PUSH(all->list, fresh, r->scratch, r->err);
    }
    *out = &all->list.items[rs_map_get(&all->by_id, id)];
    (*out)->json.text = &(*out)->settings;
    return RS_OK;
}

static rs_status read_setting(reader *r, groups *all, const rs_dcp_entry *entry, const char *id,
                              rs_arena *header) {
    const char *key = strrchr(id, '.') + 1;
    rs_torch_archive archive;
    group *g;
    r->is_taken[entry - r->dcp.entries.items] = true;
    RS_TRY(copy_start(&id, r, id, key - 1));
    RS_TRY(find_group(&g, r, all, id));
    RS_TRY(rs_dcp_open(&archive, &r->dcp, entry, header, r->err));
    if (!rs_same(key, "params"))
        return rs_torch_put_plain(&g->json, key, r->catalog, &archive, archive.root, r->err);
    for (size_t i = 0; i < rs_py_length(archive.root); i++)
        RS_TRY(add_member(r, g, rs_py_string(rs_py_at(archive.root, i))));
    return RS_OK;
}

/* Parameters with settings of their own form a group with all that have the same ones. */
static void put_group(rs_text *text, const reader *r, groups *all, const group *g) {
    rs_json_writer json = g->json;
    json.text = text;
    rs_text_printf(text, "%s%s", g == all->list.items ? "" : ",", rs_text_string(&g->settings));
    text->failed |= g->settings.failed;
    rs_json_begin_array(&json, "params");
    RS_EACH (other, all->list) {
        if (other != g && !(r->is_flat && rs_same(other->settings.bytes, g->settings.bytes)))
            continue;
        other->is_merged = true;
        RS_EACH (view, other->views)
            rs_torch_put_members(&json, r->catalog, *view);
    }
    rs_json_end_array(&json);
    rs_json_end_object(&json);
}

/* Ranks share out the entries, so their order says nothing. */
static int by_id(const void *left, const void *right) {
    const group *a = left;
    const group *b = right;
    if (!isdigit((unsigned char)a->id[0]) && a->views.count > 0 && b->views.count > 0)
        return rs_compare_u64(a->views.items[0], b->views.items[0]);
    int order = rs_compare_u64(strlen(a->id), strlen(b->id));
    return order ? order : strcmp(a->id, b->id);
}

static rs_status read_groups(reader *r) {
    groups all = {0};
    RS_EACH (entry, r->dcp.entries) {
        const char *id = within_optimizer(r, entry->key, GROUPS);
        if (id && !rs_ends_with(id, ".step"))
            RS_TRY_IN_SCRATCH(header, read_setting(r, &all, entry, id, &header));
    }
    RS_SORT(all.list, by_id);
    rs_text text = {.arena = r->scratch};
    rs_text_printf(&text, "{\"groups\": [");
    RS_EACH (g, all.list)
        if (!g->is_merged)
            put_group(&text, r, &all, g);
    rs_text_printf(&text, "]}");
    return rs_torch_adopt_groups(r->catalog, &text, r->err);
}

/* ---- All else: a scheduler, a data loader. A job that saved it cannot load without it. ---- */

static rs_status carry_entry(rs_json_writer *json, reader *r, const rs_dcp_entry *entry,
                             rs_arena *header) {
    const rs_dcp_chunk *chunk = entry->chunks.items;
    unsigned char *bytes;
    rs_text hex = {.arena = header};
    json_object *path = NULL;
    RS_NEW(bytes, chunk->range.size, header, r->err);
    RS_TRY(rs_file_read(bytes, r->catalog->files.items[chunk->file], chunk->range.offset,
                        chunk->range.size, r->err));
    for (uint64_t i = 0; i < chunk->range.size; i++)
        rs_text_printf(&hex, "%02x", bytes[i]);
    RS_TRY(rs_py_to_json(&path, entry->path, header, r->err));
    rs_json_begin_object(json, entry->key);
    rs_json_put_value(json, "path", path);
    rs_json_put_string(json, "dtype", entry->is_tensor ? rs_dtype_name(entry->dtype) : NULL);
    rs_json_put_shape(json, "shape", &entry->shape);
    rs_json_put_string(json, "archive", rs_text_string(&hex));
    rs_json_end_object(json);
    return rs_text_check(&hex, r->err);
}

static rs_status carry_others(rs_json_writer *json, reader *r) {
    uint64_t room = MOST_CARRIED_BYTES;
    const char *first_dropped = NULL;
    size_t dropped = 0;
    RS_EACH (entry, r->dcp.entries) {
        if (r->is_taken[entry - r->dcp.entries.items])
            continue;
        if (entry->chunks.count == 1 && entry->chunks.items[0].range.size <= room &&
            entry->is_tensor == (entry->dtype != RS_NO_DTYPE)) {
            room -= entry->chunks.items[0].range.size;
            RS_TRY_IN_SCRATCH(header, carry_entry(json, r, entry, &header));
        } else if (dropped++ == 0) {
            first_dropped = entry->key;
        }
    }
    if (!first_dropped)
        return RS_OK;
    return rs_note(r->catalog, r->err,
                   "dropped %zu large or sharded entries that are of neither the model nor its "
                   "optimizer; the first is '%s'",
                   dropped, first_dropped);
}

static rs_status keep_own(reader *r) {
    rs_text text = {.arena = r->scratch};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "model", r->model);
    rs_json_put_string(&json, "optimizer", r->optimizer);
    rs_json_put_bool(&json, "flat", r->is_flat);
    rs_json_begin_object(&json, "others");
    RS_TRY(carry_others(&json, r));
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    return rs_torch_keep_own(r->catalog, &text, r->err);
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_catalog *catalog = source->catalog;
    reader r = {catalog, .placer = {.catalog = catalog}, .scratch = scratch, .err = err};
    rs_step_folder folder;
    RS_TRY(rs_step_folder_enter(&folder, source, NULL, err));
    if (rs_step_folder_find(&folder, "__*.metadata") && !rs_source_has(source, RS_DCP_METADATA))
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s was saved with use_collectives=False, which is not supported",
                       catalog->path);
    RS_TRY(rs_dcp_load(&r.dcp, &folder, scratch, err));
    RS_NEW(r.is_taken, r.dcp.entries.count, scratch, err);
    catalog->layout.topology = rs_single_rank;
    RS_TRY(find_roots(&r));
    RS_TRY(read_model(&r, rs_json_get(source->manifest, RS_DCP_TIES)));
    RS_TRY(read_state(&r));
    RS_TRY(read_groups(&r));
    int files = 0;
    RS_EACH (name, source->names)
        files += rs_ends_with(*name, "_0.distcp") && rs_map_get(&source->used, *name) != RS_NONE;
    catalog->layout.topology.sharding = (int)rs_min(rs_max(files, 1), RS_MAX_DEGREE);
    catalog->layout.topology.strategy = files > 1 ? RS_STAGE3 : RS_V1;
    return keep_own(&r);
}

rs_status rs_dcp_read(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}
