/* The `hf` format: what transformers' save_pretrained writes. It holds weights only. */
#include "class_check.h"
#include "container/shard_set.h"
#include "container/stacks.h"
#include "store/folder.h"
#include "checkpoint/config.h"
#include "family/family.h"
#include "checkpoint/format.h"
#include "family/model_class.h"
#include "tensor/origin.h"
#include "family/wrappers.h"
#include "pickled.h"

#define FRAMEWORK "hf"
#define STEM "model"
#define DEFAULT_SHARD_BYTES UINT64_C(5000000000)
#define PIPELINE_SUFFIX "Pipe"
#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"

/* What the source's files say beside their tensors, for a target of this format. */
typedef struct headers {
    json_object *metadata;
    json_object *index;
} headers;

static bool probe(const rs_source *source) {
    return rs_shard_set_exists(source, STEM) || rs_pickled_weights_exist(source);
}

/* The hub's cache keeps a model as snapshots/<commit>, and refs/main names the current commit. */
static rs_status locate(const char **path, const rs_source *source, rs_error *err) {
    if (!rs_source_has(source, "snapshots"))
        return RS_OK;
    rs_arena *arena = source->catalog->arena;
    const char *ref_path;
    const char *commit;
    rs_file *ref;
    RS_TRY(rs_path_join(&ref_path, source->folder, "refs/main", arena, err));
    if (rs_file_open(&ref, source->disk, ref_path, err) != RS_OK)
        return rs_advise(err, "; give one of the folders in %s/snapshots", source->folder);
    RS_TRY(rs_file_read_all(&commit, ref, arena, err));
    size_t length = strspn(commit, "0123456789abcdef");
    if (length == 0 || length + strspn(commit + length, "\r\n") != ref->size)
        return rs_fail(err, RS_ECORRUPT,
                       "%s does not hold a commit's hash; give one of the folders in %s/snapshots",
                       ref_path, source->folder);
    return rs_arena_printf(path, arena, err, "%s/snapshots/%.*s", source->folder, (int)length,
                           commit);
}

/* ---- Reading. ---- */

static rs_status keep_headers(rs_catalog *catalog, const rs_shard_set *set, rs_error *err) {
    headers *kept;
    RS_NEW(kept, 1, catalog->arena, err);
    catalog->format_state = kept;
    kept->metadata = json_object_get(set->metadata);
    RS_TRY(rs_json_own(kept->metadata, catalog->arena, err));
    kept->index = json_object_get(set->index);
    return rs_json_own(kept->index, catalog->arena, err);
}

static rs_status read_weights(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_catalog *catalog = source->catalog;
    rs_shard_set set;
    rs_sightings sightings = {0};
    if (!rs_shard_set_exists(source, STEM) && rs_pickled_weights_exist(source))
        return rs_pickled_weights_read(source, FRAMEWORK, scratch, err);
    RS_TRY(rs_shard_set_load(&set, source, STEM, scratch, err));
    RS_TRY(keep_headers(catalog, &set, err));
    RS_EACH (found, set.arrays) {
        rs_sighting seen = {
            .name = found->array.key,
            .shape = found->array.shape,
            .has_shape = true,
            .path = catalog->files.items[found->file]->path,
        };
        RS_PUSH(sightings, seen, scratch, err);
    }
    RS_TRY(rs_bind_stacks(catalog, FRAMEWORK, &sightings, scratch, err));
    for (size_t i = 0; i < sightings.count; i++) {
        const rs_filed_array *found = &set.arrays.items[i];
        size_t view = sightings.items[i].view;
        rs_stored stored = rs_stored_array(&found->array, found->file, view, RS_WEIGHT);
        if (view != RS_NONE) /* binding has checked its shape */
            RS_TRY(rs_catalog_add_part(catalog, &stored, 0, err));
    }
    return RS_OK;
}

static rs_status read_folder(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_weights(source, &scratch, err));
    /* Folders are written with a tensor for each expert, which every transformers reads. */
    rs_layout *layout = &source->catalog->layout;
    if (rs_same(layout->dialect, RS_STACKED_DIALECT))
        layout->dialect = rs_family_default_dialect(source->catalog->model.family, FRAMEWORK, "hf");
    return RS_OK;
}

/* ---- Writing. ---- */

/* transformers ties a head to its embedding again as it loads. No other tie is known to be made
 * again, so any other second name gets a copy. So does a head that the source's files repeat. */
static bool is_stored(const rs_target *target, const rs_view *view) {
    const rs_catalog *source = target->source;
    const rs_model *model = &target->catalog.model;
    const rs_param *param = rs_view_param(view, model);
    if (param->is_dropped || !view->is_alias)
        return !param->is_dropped;
    if (param->is_opaque)
        return !rs_same(view->name, "lm_head.weight") ||
               !rs_json_is_true(rs_json_get(model->config, "tie_word_embeddings"));
    RS_EACH (stored, source->layout.views)
        if (rs_same(source->format, target->catalog.format) && !stored->is_alias &&
            rs_same(stored->name, view->name))
            return true;
    return false;
}

/* Key, value, key, value..., then NULL. */
static rs_status list_metadata(rs_names *out, const json_object *kept, rs_arena *arena,
                               rs_error *err) {
    RS_JSON_EACH (member, kept) {
        RS_PUSH(*out, member.key, arena, err);
        RS_PUSH(*out, rs_json_string(member.value), arena, err);
    }
    if (!rs_json_get(kept, "format")) {
        RS_PUSH(*out, "format", arena, err);
        RS_PUSH(*out, "pt", arena, err);
    }
    RS_PUSH(*out, NULL, arena, err);
    return RS_OK;
}

static rs_status draft_weights(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    const rs_layout *layout = &catalog->layout;
    bool is_same_format = rs_same(target->source->format, catalog->format);
    const headers *kept = is_same_format ? target->source->format_state : NULL;
    rs_items items = {0};
    rs_names metadata = {0};
    for (size_t view = 0; view < layout->views.count; view++) {
        rs_item item = {.key = layout->views.items[view].name, .view = view, .slot = RS_WEIGHT};
        if (is_stored(target, &layout->views.items[view]))
            RS_PUSH(items, item, catalog->arena, err);
    }
    RS_TRY(list_metadata(&metadata, kept ? kept->metadata : NULL, catalog->arena, err));
    uint64_t asked = target->request->shard_bytes;
    rs_shard_style style = {.most_bytes = asked ? asked : DEFAULT_SHARD_BYTES,
                            .metadata = metadata.items,
                            .index = kept ? kept->index : NULL};
    return rs_shard_set_draft(target, STEM, &items, &style, err);
}

/* Paddle's pipelined and other forms of a class have its weights, and no class in transformers. */
static rs_status put_architecture(rs_json_writer *json, const rs_catalog *catalog, rs_error *err) {
    static const char *const forms[] = {PIPELINE_SUFFIX, "Deprecated"};
    const char *own = rs_config_class(catalog->model.config);
    const char *name = own;
    for (size_t i = 0; name && i < 2 * RS_COUNT(forms); i++) {
        const char *form = forms[i % RS_COUNT(forms)];
        if (rs_ends_with(name, form))
            RS_TRY(rs_arena_printf(&name, catalog->arena, err, "%.*s",
                                   (int)(strlen(name) - strlen(form)), name));
    }
    if (name == own)
        return RS_OK;
    rs_json_begin_array(json, "architectures");
    rs_json_put_string(json, NULL, name);
    rs_json_end_array(json);
    return RS_OK;
}

static rs_status draft_config(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    const char *dtype = rs_config_dtype(&catalog->model);
    rs_text changes = {.arena = catalog->arena};
    rs_json_writer json = {.text = &changes};
    rs_json_begin_object(&json, NULL);
    if (dtype)
        rs_json_put_string(&json, "torch_dtype", dtype); /* what transformers 4 reads */
    RS_TRY(put_architecture(&json, catalog, err));
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&changes, err));
    return rs_target_draft_config(target, changes.bytes, err);
}

/* The class that loads all of the model. */
static const char *loader_of(const rs_model *model) {
    static const char *const loaders[] = {
        [RS_UNNAMED_HEAD] = "AutoModel",
        [RS_LANGUAGE_HEAD] = "AutoModelForCausalLM",
        [RS_NO_HEAD] = "AutoModel",
        [RS_SEQUENCE_HEAD] = "AutoModelForSequenceClassification",
        [RS_TOKEN_HEAD] = "AutoModelForTokenClassification",
        [RS_ANSWER_HEAD] = "AutoModelForQuestionAnswering",
    };
    rs_head head = rs_config_head(model->config);
    if (model->family && (head == RS_UNNAMED_HEAD || head == RS_OTHER_HEAD))
        return loaders[RS_LANGUAGE_HEAD];
    if (head != RS_OTHER_HEAD)
        return loaders[head];
    const char *name = rs_config_class(model->config);
    bool is_word = name[strspn(name, LETTERS "0123456789_")] == '\0';
    return is_word && !rs_json_get(model->config, "auto_map") ? name : "AutoModel";
}

/* A native checkpoint that was made without a config still has its wrappers. */
static rs_status unwrap_views(rs_catalog *catalog, rs_error *err) {
    rs_model unruled = {.config = catalog->model.config};
    rs_names names = {0};
    RS_EACH (view, catalog->layout.views)
        RS_PUSH(names, view->name, catalog->arena, err);
    RS_TRY(rs_unwrap(&names, &unruled, rs_origin_is_export(&catalog->model), catalog->arena, err));
    for (size_t i = 0; i < names.count; i++)
        catalog->layout.views.items[i].name = names.items[i];
    return RS_OK;
}

static rs_status draft_folder(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    if (catalog->model.config && !catalog->model.family && target->source->layout.is_pattern)
        RS_TRY(unwrap_views(catalog, err));
    RS_TRY_IN_SCRATCH(scratch, rs_check_class(target, &scratch, err));
    catalog->model.origin = NULL;
    RS_TRY(draft_weights(target, err));
    RS_TRY(draft_config(target, err));
    RS_TRY(rs_target_carry_attachments(target, err));
    rs_json_writer literal = {.text = &target->resume_with}; /* Python reads JSON's strings */
    rs_text_printf(literal.text, "transformers.%s.from_pretrained(", loader_of(&catalog->model));
    rs_json_put_string(&literal, NULL, catalog->path);
    rs_text_printf(literal.text, ")");
    return RS_OK;
}

const rs_format rs_format_hf = {
    .name = "hf",
    .framework = FRAMEWORK,
    .is_weights_only = true,
    .probe = probe,
    .locate = locate,
    .read = read_folder,
    .draft = draft_folder,
};
