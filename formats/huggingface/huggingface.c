/* The `hf` format: what transformers' save_pretrained writes. It holds weights only. */
#include "codec/shard_set.h"
#include "codec/stacks.h"
#include "io/folder.h"
#include "layout/family.h"
#include "layout/format.h"
#include "pickled.h"

#define FRAMEWORK "hf"
#define STEM "model"
#define DEFAULT_SHARD_BYTES UINT64_C(5000000000)
#define PIPELINE_SUFFIX "Pipe"
#define OPTIMIZER_NAME "optimizer.pt"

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

static rs_status refuse_quantised(const rs_catalog *catalog, rs_error *err) {
    const json_object *settings = rs_json_get(catalog->model.config, "quantization_config");
    const char *method = rs_json_string(rs_json_get(settings, "quant_method"));
    if (!method)
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED,
                   "%s is quantised (%s), so its tensors are not the model's weights; convert the "
                   "unquantised model",
                   catalog->path, method);
}

static rs_status read_weights(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_catalog *catalog = source->catalog;
    rs_shard_set set;
    rs_sightings sightings = {0};
    if (!rs_shard_set_exists(source, STEM) && rs_pickled_weights_exist(source))
        return rs_pickled_weights_read(source, FRAMEWORK, scratch, err);
    RS_TRY(rs_shard_set_load(&set, source, STEM, scratch, err));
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

static rs_status note_optimizer(rs_source *source, rs_error *err) {
    size_t file;
    if (!rs_source_has(source, OPTIMIZER_NAME))
        return RS_OK;
    RS_TRY(rs_source_use(&file, source, OPTIMIZER_NAME, err));
    return rs_note(
        source->catalog, err,
        OPTIMIZER_NAME
        " is not read: of a transformers Trainer's checkpoint, only the weights are converted");
}

static rs_status read_folder(rs_source *source, rs_error *err) {
    RS_TRY(refuse_quantised(source->catalog, err));
    RS_TRY_IN_SCRATCH(scratch, read_weights(source, &scratch, err));
    /* Folders are written with a tensor for each expert, which every transformers reads. */
    rs_layout *layout = &source->catalog->layout;
    if (rs_same(layout->dialect, RS_STACKED_DIALECT))
        layout->dialect = rs_family_default_dialect(source->catalog->model.family, FRAMEWORK, "hf");
    return note_optimizer(source, err);
}

/* ---- Writing. ---- */

/* transformers ties a head again as it loads, so a second name is not stored. */
static rs_status draft_weights(rs_target *target, rs_error *err) {
    static const char *const metadata[] = {"format", "pt", NULL};
    const rs_layout *layout = &target->catalog.layout;
    rs_items items = {0};
    for (size_t view = 0; view < layout->views.count; view++) {
        rs_item item = {.key = layout->views.items[view].name, .view = view, .slot = RS_WEIGHT};
        if (!layout->views.items[view].is_alias)
            RS_PUSH(items, item, target->catalog.arena, err);
    }
    uint64_t asked = target->request->shard_bytes;
    rs_shard_style style = {.most_bytes = asked ? asked : DEFAULT_SHARD_BYTES,
                            .metadata = metadata};
    return rs_shard_set_draft(target, STEM, &items, &style, err);
}

/* The pipelined form of a model class has the same weights, and no class in transformers. */
static rs_status put_architecture(rs_json_writer *json, const rs_catalog *catalog, rs_error *err) {
    const json_object *classes = rs_json_get(catalog->model.config, "architectures");
    const char *name = rs_json_string(rs_json_at(classes, 0));
    if (!name || !rs_ends_with(name, PIPELINE_SUFFIX))
        return RS_OK;
    int length = (int)(strlen(name) - strlen(PIPELINE_SUFFIX));
    RS_TRY(rs_arena_printf(&name, catalog->arena, err, "%.*s", length, name));
    rs_json_begin_array(json, "architectures");
    rs_json_put_string(json, NULL, name);
    rs_json_end_array(json);
    return RS_OK;
}

static rs_status draft_config(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    if (!catalog->model.config)
        return rs_note(catalog, err,
                       "there is no config.json, and transformers needs one; give --config");
    rs_text changes = {.arena = catalog->arena};
    rs_json_writer json = {.text = &changes};
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "torch_dtype", /* what transformers 4 reads */
                       rs_dtype_spell(rs_main_dtype(&catalog->model), RS_SPELL_LONG));
    RS_TRY(put_architecture(&json, catalog, err));
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&changes, err));
    return rs_target_draft_config(target, changes.bytes, err);
}

static rs_status draft_folder(rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    RS_TRY(draft_weights(target, err));
    RS_TRY(draft_config(target, err));
    RS_TRY(rs_target_carry_attachments(target, err));
    rs_json_writer literal = {.text = &target->resume_with}; /* Python reads JSON's strings */
    rs_text_printf(literal.text, "transformers.%s.from_pretrained(",
                   catalog->model.family ? "AutoModelForCausalLM" : "AutoModel");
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
