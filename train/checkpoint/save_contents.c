#include "checkpoint/save_contents.h"

#include "store/folder.h"
#include "tokenizer.h"

/* ---- The model's files. ---- */

/* Adds a file, and gives the room for its bytes. */
static rs_status add_file(char **bytes, rs_save_config *save_config, const char *name,
                          uint64_t size, rs_arena *arena, rs_error *err) {
    RS_NEW(*bytes, size + 1, arena, err);
    rs_save_file kept = {.bytes = *bytes, .size = size};
    RS_TRY(rs_arena_printf(&kept.name, arena, err, "%s", name));
    RS_PUSH(save_config->model_files, kept, arena, err);
    return RS_OK;
}

rs_status rs_save_config_keep_model_files(rs_save_config *save_config, const rs_opened *source,
                                          bool with_tokenizer, rs_arena *arena, rs_error *err) {
    RS_EACH (file, source->files) {
        char *bytes;
        if (!file->is_of_model || (!with_tokenizer && rs_is_tokenizer_file(file->name)))
            continue;
        RS_TRY(add_file(&bytes, save_config, file->name, file->size, arena, err));
        RS_TRY(rs_checkpoint_read_file(bytes, file->size, source->checkpoint, file->name, err));
    }
    return RS_OK;
}

static bool lacks_tokenizer_file(const rs_save_config *save_config, const char *name) {
    RS_EACH (file, save_config->model_files)
        if (rs_same(file->name, name))
            return false;
    return rs_is_tokenizer_file(name);
}

rs_status rs_save_config_keep_tokenizer(rs_save_config *save_config, const char *folder,
                                        rs_arena *arena, rs_arena *scratch, rs_error *err) {
    rs_disk *disk;
    rs_names names;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, scratch, err));
    RS_TRY(rs_folder_list(&names, disk, folder, scratch, err));
    RS_EACH (name, names) {
        rs_file *file;
        char *bytes;
        const char *path;
        if (!lacks_tokenizer_file(save_config, *name))
            continue;
        RS_TRY(rs_path_join(&path, folder, *name, scratch, err));
        RS_TRY(rs_file_open(&file, disk, path, err));
        RS_TRY(add_file(&bytes, save_config, *name, file->size, arena, err));
        RS_TRY(rs_file_read(bytes, file, 0, file->size, err));
    }
    return RS_OK;
}

/* ---- Options. ---- */

static rs_status set_topology(rs_options *options, const rs_topology *t, rs_arena *arena,
                              rs_error *err) {
    const struct {
        const char *name;
        double value;
    } numbers[] = {
        {"tp", t->tp},
        {"pp", t->pp},
        {"vpp", t->vpp},
        {"ep", t->ep},
        {"dp", t->dp},
        {"sharding", t->sharding},
        {"bucket-mb", (double)t->bucket_bytes / RS_MIB},
        {"segment-size", (double)rs_max(t->segment_elements, 1)}, /* no tensor has one element */
    };
    for (size_t i = 0; i < RS_COUNT(numbers); i++) {
        const char *digits;
        RS_TRY(rs_arena_printf(&digits, arena, err, "%.19g", numbers[i].value));
        RS_TRY(rs_options_set(options, numbers[i].name, digits, err));
    }
    rs_text layers = {.arena = arena};
    RS_EACH (count, t->stage_layers)
        rs_text_printf(&layers, "%s%zu", layers.size > 0 ? "," : "", *count);
    RS_TRY(rs_text_check(&layers, err));
    if (layers.size > 0)
        RS_TRY(rs_options_set(options, "stage-layers", layers.bytes, err));
    return rs_options_set(options, "strategy", rs_strategy_names[t->strategy], err);
}

rs_status rs_save_config_options(rs_options **out, const rs_save_config *save_config,
                                 rs_arena *arena, rs_error *err) {
    static const char *const fusions[] = {"none", "qkv", "ffn", "qkv,ffn"};
    const rs_topology *t = save_config->topology;
    const char *format = save_config->options->save_format;
    rs_variant fusion = save_config->fusion;
    RS_TRY(rs_make_options(out, (const char *[]){"to", format, NULL}, arena, err));
    RS_TRY(rs_options_set(*out, "fuse", fusions[fusion.fuse_qkv + 2 * fusion.fuse_ffn], err));
    if (save_config->dialect)
        RS_TRY(rs_options_set(*out, "dialect", save_config->dialect, err));
    /* A PaddleNLP job that overlaps has other v2 buckets. */
    bool overlaps = t->overlap || (save_config->options->overlap && rs_same(format, "paddle"));
    if (overlaps && t->pp > 1 && t->sharding > 1 && t->strategy == RS_V2)
        RS_TRY(rs_options_set(*out, "overlap", NULL, err));
    return set_topology(*out, t, arena, err);
}

/* ---- Contents. ---- */

static rs_local_shard whole_shard(const rs_model *model, rs_param *param, int slot) {
    static const rs_shape one_number = {.ndim = 1, .dims = {1}};
    const rs_shape *shape = param->slots[slot].is_scalar ? &one_number : &param->shape;
    rs_local_shard shard = {
        .struct_size = sizeof shard,
        .name = param->name,
        .slot = model->slot_names[slot],
        .dtype = rs_dtype_name(param->slots[slot].dtype),
        .ndim = shape->ndim,
        .values = param->slots[slot].is_scalar ? &param->slots[slot].bits : NULL,
    };
    memcpy(shard.shape, shape->dims, sizeof shard.shape);
    memcpy(shard.count, shape->dims, sizeof shard.count);
    return shard;
}

/* Other formats take Adam's step from the run's, unless there are beta powers. */
static rs_status add_beta_powers(rs_local_shards *shards, const rs_save_config *save_config,
                                 rs_counts at, rs_arena *arena, rs_error *err) {
    const rs_train_options *o = save_config->options;
    rs_model model;
    RS_TRY(rs_model_copy(&model, save_config->model, arena, err));
    rs_model_make_beta_powers(&model, at.adam_steps, o->beta1, o->beta2);
    RS_EACH (param, model.params)
        for (int slot = RS_BETA1_POW; slot <= RS_BETA2_POW; slot++)
            if (rs_param_has(param, slot))
                RS_PUSH(*shards, whole_shard(&model, param, slot), arena, err);
    return RS_OK;
}

rs_status rs_save_config_contents(rs_save_contents *out, const rs_save_config *save_config,
                                  rs_local_shards shards, rs_counts at, rs_arena *arena,
                                  rs_error *err) {
    rs_text config = {.arena = arena};
    rs_text run = {.arena = arena};
    rs_run_state state;
    if (at.adam_steps != at.steps && shards.count > 0)
        RS_TRY(add_beta_powers(&shards, save_config, at, arena, err));
    RS_TRY(rs_run_state_make(&state, save_config->clipper, save_config->device, at, arena, err));
    rs_run_state_to_json(&(rs_json_writer){.text = &run}, NULL, &state);
    rs_json_put_value(&(rs_json_writer){.text = &config}, NULL, save_config->model->config);
    RS_TRY(rs_text_check(&run, err));
    RS_TRY(rs_text_check(&config, err));
    out->shards = shards.items;
    out->shard_count = shards.count;
    out->config = config.bytes;
    out->run = run.bytes;
    out->files = save_config->model_files.items;
    out->file_count = save_config->model_files.count;
    return RS_OK;
}

/* A dry run of one rank that holds everything. */
rs_status rs_save_config_check(rs_names *notes, bool *has_optimizer,
                               const rs_save_config *save_config, rs_counts at, rs_arena *arena,
                               rs_error *err) {
    const rs_model *model = save_config->model;
    rs_save_contents contents = {.struct_size = sizeof contents};
    rs_local_shards shards = {0};
    rs_options *options;
    rs_save *save;
    rs_report *report;
    json_object *json;
    RS_EACH (param, model->params)
        for (int slot = 0; slot < RS_TRAINED_SLOTS; slot++)
            if (rs_param_has(param, slot))
                RS_PUSH(shards, whole_shard(model, param, slot), arena, err);
    RS_TRY(rs_save_config_contents(&contents, save_config, shards, at, arena, err));
    RS_TRY(rs_save_config_options(&options, save_config, arena, err));
    RS_TRY(rs_options_set(options, "dry-run", NULL, err));
    RS_TRY(rs_save_begin(&save, "checkpoint", &contents, NULL, options, err));
    RS_TRY(rs_save_wait(&report, save, err));
    rs_status status = rs_parse_report(&json, report, arena, err);
    rs_report_free(report);
    RS_TRY(status);
    const json_object *actions = rs_json_get(json, "actions");
    for (size_t i = 0; i < rs_json_length(actions); i++)
        RS_PUSH(*notes, rs_json_string(rs_json_at(actions, i)), arena, err);
    *has_optimizer = rs_json_is_true(rs_json_get(json, "has_optimizer"));
    return RS_OK;
}
