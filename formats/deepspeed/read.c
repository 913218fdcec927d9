/* Finding a DeepSpeed checkpoint's files, and reading the state of its run. */
#include "deepspeed.h"

#include "checkpoint/losses.h"
#include "family/adapters.h"
#include "store/folder.h"

#include <fnmatch.h>

/* Files that show a variant which is not read. The first row that matches names it. */
static const struct {
    const char *glob;
    const char *variant;
    bool spares_weights; /* below stage 3, the weights can still be read */
} unsupported_files[] = {
    {.glob = "*mp_rank_01_*", .variant = "tensor or pipeline parallelism"},
    {.glob = "layer_*-model_*", .variant = "a PipelineModule"},
    {.glob = RS_ZERO_EXPERT_FILES, .variant = "mixture-of-experts layers", .spares_weights = true},
    {.glob = "expp_rank_*", .variant = "mixture-of-experts layers", .spares_weights = true},
    {.glob = "offloaded_tensors", .variant = "NVMe offload", .spares_weights = true},
};

/* transformers' Trainer saves whole weights beside DeepSpeed's files. They are the only ones to be
 * read once its users delete those files, or if stage 3 has put its masters on NVMe. */
static bool has_only_outer_weights(const rs_source *source) {
    if (!rs_names_find(&source->names, "model*.safetensors") &&
        !rs_names_find(&source->names, "pytorch_model*.bin"))
        return false;
    RS_EACH (name, source->names) {
        rs_names inner;
        if (fnmatch(RS_ZERO_USUAL_TAGS, *name, 0) != 0 ||
            rs_source_list(&inner, source, *name, source->probe_failure) != RS_OK)
            continue;
        if (rs_names_find(&inner, "mp_rank_*_model_states.pt") ||
            (rs_names_find(&inner, "*_optim_states.pt") &&
             !rs_names_find(&inner, "offloaded_tensors")))
            return false;
    }
    return rs_source_has(source, "trainer_state.json");
}

static bool probe(const rs_source *source) {
    if (source->options->skips_optimizer && has_only_outer_weights(source))
        return false;
    RS_EACH (name, source->names)
        if (rs_ends_with(*name, "_model_states.pt") || rs_ends_with(*name, "_optim_states.pt") ||
            fnmatch(RS_ZERO_USUAL_TAGS, *name, 0) == 0)
            return true;
    /* A run folder may have a link of that name. */
    const char *path;
    rs_path_kind kind = RS_PATH_ABSENT;
    if (rs_source_has(source, RS_ZERO_POINTER))
        rs_source_locate(&path, &kind, source, RS_ZERO_POINTER, source->probe_failure);
    return kind == RS_PATH_FILE || rs_source_has(source, RS_ZERO_UNIVERSAL_POINTER);
}

static rs_status refuse_variant(const rs_zero_reader *r, const char *name, const char *variant) {
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s/%s%s shows that the job used DeepSpeed with %s, which is not supported",
                   r->folder.source->folder, r->folder.prefix, name, variant);
}

/* Loads rank 0's model file, which gives the number of ranks, and refuses unsupported variants. */
static rs_status load_model_file(rs_zero_reader *r) {
    r->is_stage3 = rs_names_find(&r->folder.names, "zero_pp_rank_*_model_states.pt") != NULL;
    r->stage = r->is_stage3 ? 3 : 0;
    for (size_t i = 0; i < RS_COUNT(unsupported_files); i++) {
        const char *name = rs_names_find(&r->folder.names, unsupported_files[i].glob);
        if (name && !(unsupported_files[i].spares_weights && r->skips_optimizer && !r->is_stage3))
            return refuse_variant(r, name, unsupported_files[i].variant);
    }
    rs_label name = rs_zero_model_name(r->is_stage3, 0);
    const char *path; /* is read alone, as the other ranks' headers may not be needed */
    RS_TRY(rs_arena_printf(&path, r->scratch, r->err, "%s%s", r->folder.prefix, name.text));
    RS_TRY(rs_source_expect(r->folder.source, &(rs_names){.items = &path, .count = 1}, r->err));
    RS_TRY(rs_step_folder_load(&r->model, &r->folder, name.text, r->metadata->arena, r->err));
    RS_TRY(rs_torch_check_name(r->model.file, r->err));
    RS_PUSH(r->tree->models, r->model, r->metadata->arena, r->err);
    int64_t ranks = 0;
    int64_t model_parallel = 1;
    const rs_py *module = rs_py_get(r->model.root, "module");
    rs_py_integer(&ranks, rs_py_get(r->model.root, "dp_world_size"));
    rs_py_integer(&model_parallel, rs_py_get(r->model.root, "mp_world_size"));
    if (model_parallel != 1)
        return refuse_variant(r, name.text, "tensor or pipeline parallelism");
    if (ranks < 1 || ranks > RS_MAX_DEGREE || !module || module->kind != RS_PY_DICT ||
        r->model.root->kind != RS_PY_DICT)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s lacks the module or the number of ranks that DeepSpeed's engine saves; "
                       "another tool wrote or changed it",
                       r->model.file->path);
    r->ranks = (int)ranks;
    return RS_OK;
}

/* While an fp32 job's optimizer has no state, only masters can tell its trained parameters from the
 * frozen ones. They are the weights. */
static void mark_trained(rs_zero_reader *r) {
    rs_metadata *metadata = r->metadata;
    if (!r->has_masters || r->skips_optimizer || rs_model_is_trained(&metadata->model))
        return;
    RS_EACH (buffer, r->buffers) {
        RS_EACH (member, *buffer) {
            RS_EACH (box, metadata->layout.shards.items[member->shard].boxes) {
                rs_slot *slots = metadata->model.params.items[box->param].slots;
                slots[RS_MASTER] = slots[RS_WEIGHT];
            }
        }
    }
}

static rs_status read_optimizer(rs_zero_reader *r) {
    if (r->has_masters && rs_names_find(&r->folder.names, "zero"))
        return rs_zero_read_universal(r);
    if (r->has_masters)
        return rs_zero_read_partitions(r);
    if (r->skips_optimizer)
        return RS_OK;
    if (!rs_py_is_none(rs_py_get(r->model.root, "optimizer")))
        return rs_zero_read_unsharded(r);
    if (r->buffers.count == 0 || r->folder.source->options->wants_weights_only)
        return RS_OK;
    return rs_fail(r->err, RS_ECORRUPT,
                   "%s is of a job with ZeRO, but the *_optim_states.pt files beside it are "
                   "missing; --weights-only does without them",
                   r->model.file->path);
}

/* Leaves behind an optimizer that is not read, and the ranks' files that a save on fewer ranks did
 * not overwrite. DeepSpeed's script belongs to the run, so an export goes without it. */
static rs_status sort_other_files(rs_zero_reader *r) {
    RS_EACH (name, r->folder.names) {
        const char *path;
        bool is_optimizer = rs_ends_with(*name, "_optim_states.pt") || rs_same(*name, "zero") ||
                            rs_same(*name, "offloaded_tensors");
        if (!(is_optimizer && r->skips_optimizer) &&
            fnmatch("*zero_pp_rank_*_states.pt", *name, 0) != 0)
            continue;
        RS_TRY(rs_arena_printf(&path, r->metadata->arena, r->err, "%s%s", r->folder.prefix, *name));
        RS_TRY(rs_source_ignore(r->folder.source, path, r->err));
    }
    return rs_source_attach(r->folder.source, "zero_to_torch.py", RS_OF_RUN, r->err);
}

/* Whether the job saved with exclude_frozen_parameters. From stage 2 on, the engine then writes
 * None for their shapes; below that nothing shows it. Our writer also uses None where it does not
 * know the job's frozen parameters, so for our own files reshard.json decides. */
static bool excludes_frozen(const rs_zero_reader *r) {
    const json_object *manifest = r->folder.source->manifest;
    if (manifest) {
        const json_object *by_format = rs_json_get(rs_json_get(manifest, "run"), "by_format");
        return rs_json_is_true(rs_json_get(rs_json_get(by_format, "deepspeed"), "excludes_frozen"));
    }
    const rs_py *shapes = rs_py_get(r->model.root, "frozen_param_shapes");
    const rs_py *zero = rs_py_get(rs_py_get(r->model.root, "ds_config"), "zero_optimization");
    int64_t stage = r->stage;
    if (stage == 0)
        rs_py_integer(&stage, rs_py_get(zero, "stage"));
    return stage >= 2 && shapes && rs_py_is_none(shapes);
}

/* Such a save is no whole model, and only DeepSpeed resumes from it. A family's rules tell whether
 * anything is missing. Adapters are normally saved without their base, and have their own checks.
 */
static rs_status check_excluded(rs_zero_reader *r) {
    const rs_model *model = &r->metadata->model;
    if (!excludes_frozen(r) || rs_model_first_tuning(model))
        return RS_OK;
    rs_json_put_bool(&r->own, "excludes_frozen", true);
    RS_EACH (param, model->params)
        if (model->family && rs_param_is_absent(param))
            return rs_fail(
                r->err, RS_EUNSUPPORTED,
                "%s was saved with exclude_frozen_parameters, and lacks '%s'. Save it again "
                "without that option; as it is, it can only be converted without a config",
                r->metadata->path, param->name);
    if (model->family)
        return RS_OK;
    rs_extra_state state = {
        .name = RS_ZERO_FROZEN, .format = "deepspeed", .is_portable = true, .is_of_model = true};
    return rs_metadata_declare(
        r->metadata, state, r->err,
        "any frozen weights, which exclude_frozen_parameters left out of the save");
}

/* ---- The run. ---- */

static int64_t count_in(const rs_py *dict, const char *key) {
    int64_t count = 0;
    rs_py_integer(&count, rs_py_get(dict, key));
    return count > 0 && count <= INT32_MAX ? count : 0;
}

/* Records the batch sizes. A config needs only one of its three numbers, and DeepSpeed works out
 * the others. */
static void put_batch(rs_zero_reader *r) {
    const rs_py *config = rs_py_get(r->model.root, "ds_config");
    uint64_t batch = count_in(config, "train_batch_size");
    uint64_t micro = count_in(config, "train_micro_batch_size_per_gpu");
    uint64_t passes = rs_max(count_in(config, "gradient_accumulation_steps"), 1) * r->ranks;
    if (batch == 0 && !rs_mul_u64(&batch, micro, passes))
        return;
    if (batch == 0 || batch > INT32_MAX)
        return;
    rs_json_put_integer(&r->own, "global_batch_size", (int64_t)batch);
    rs_json_put_integer(&r->own, "micro_batch_size",
                        (int64_t)(micro ? micro : rs_max(batch / passes, 1)));
}

/* Records the run's position and the job's settings. The engine counts the steps that overflowed in
 * fp16 and Adam does not, so there may be two step counts. */
static rs_status finish_run(rs_zero_reader *r) {
    rs_run_state *run = &r->metadata->run;
    int64_t steps = RS_UNKNOWN;
    rs_py_integer(&steps, rs_py_get(r->model.root, "global_steps"));
    rs_py_integer(&run->consumed_samples, rs_py_get(r->model.root, "global_samples"));
    run->step = r->step != RS_UNKNOWN ? r->step : steps < 0 ? RS_UNKNOWN : steps;
    rs_run_put_loop_step(&r->own, run, steps);
    if (steps >= 0 && steps != run->step)
        RS_TRY(rs_note(&r->folder.source->notes, r->err,
                       "the engine is at step %" PRId64 " and the optimizer at step %" PRId64
                       ", which is what other formats get",
                       steps, run->step));
    rs_json_put_integer(&r->own, "step", run->step);
    rs_json_put_string(&r->own, "tag", r->tag);
    rs_json_put_integer(&r->own, "stage", r->stage);
    rs_json_put_integer(&r->own, "ranks", r->ranks);
    rs_json_put_string(
        &r->own, "dtype",
        rs_dtype_name(r->dtype != RS_NO_DTYPE ? r->dtype : rs_main_dtype(&r->metadata->model)));
    put_batch(r);
    /* A DeepSpeed target needs these entries after a conversion that has dropped the tree. */
    static const char *const keys[] = {"buffer_names", "skipped_steps"};
    rs_json_begin_object(&r->own, "model_file");
    for (size_t i = 0; i < RS_COUNT(keys); i++) {
        json_object *plain = NULL;
        rs_status status =
            rs_py_to_json(&plain, rs_py_get(r->model.root, keys[i]), r->scratch, r->err);
        if (status == RS_OK && plain)
            rs_json_put_value(&r->own, keys[i], plain);
        else if (status != RS_EUNSUPPORTED)
            RS_TRY(status);
    }
    rs_json_end_object(&r->own);
    rs_json_end_object(&r->own);
    return rs_torch_keep_own(r->metadata, &r->own, r->err);
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_zero_reader r = {.metadata = metadata,
                        .placer = {.metadata = metadata},
                        .skips_optimizer = source->options->skips_optimizer,
                        .step = RS_UNKNOWN,
                        .masters_step = RS_UNKNOWN,
                        .own = {.arena = scratch},
                        .scratch = scratch,
                        .err = err};
    metadata->layout.topology = rs_single_rank;
    rs_json_begin_object(&r.own, NULL);
    RS_NEW(r.tree, 1, metadata->arena, err);
    RS_TRY(rs_zero_enter_tag(&r, source));
    RS_TRY(load_model_file(&r));
    RS_TRY(rs_zero_check_tag(&r));
    if (rs_py_get(r.model.root, RS_LIGHTNING_VERSION))
        RS_TRY(rs_source_adopt_outer_config(source, err));
    RS_TRY(rs_zero_find_masters(&r));
    RS_TRY(rs_zero_read_module(&r));
    RS_TRY(read_optimizer(&r));
    mark_trained(&r);
    RS_TRY(sort_other_files(&r));
    rs_metadata_derive_weights(metadata, r.dtype != RS_NO_DTYPE ? r.dtype : RS_BF16);
    metadata->layout.scheme = rs_zero_scheme(r.stage);
    RS_TRY(check_excluded(&r));
    RS_TRY(finish_run(&r));
    RS_TRY(rs_zero_keep_tree(&r));
    if (rs_py_get(r.model.root, RS_LIGHTNING_VERSION))
        return rs_lightning_read(source, &r.model, rs_zero_is_client_key, "deepspeed,", err);
    return rs_trainer_read(source, "deepspeed,", scratch, err);
}

static rs_status read_folder(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}

const rs_strategy_word rs_zero_stages[] = {
    {.word = "ZeRO-1", .strategy = RS_V1},
    {.word = "ZeRO-2", .strategy = RS_STAGE2},
    {.word = "ZeRO-3", .strategy = RS_STAGE3},
    {.word = "v2", .strategy = RS_V2}, /* which is written as ZeRO-1 */
    {0},
};

const rs_format rs_format_deepspeed = {
    .name = "deepspeed",
    .framework = RS_CANONICAL,
    .parallelism = RS_HAS_SHARDING,
    .capabilities = RS_HAS_FLAT_BUFFERS | RS_HOLDS_WRAPPED_ADAPTERS | RS_LISTS_ITS_TENSORS,
    .strategy_words = rs_zero_stages,
    .file_names =
        {
            [RS_FILE_LOG] = "zero_to_fp32.py zero_to_torch.py",
            [RS_FILE_OPTIMIZER] = "*optim_states.pt",
            [RS_FILE_STEP_FOLDER] = "global_step[0-9_]*",
            [RS_FILE_POINTER] = "latest",
            [RS_FILE_MARK_OF_SAVE] = "*_model_states.pt",
        },
    .saved_along = RS_TRAINER_FILES "zero_to_fp32.py zero_to_torch.py",
    .probe = probe,
    .current_step = rs_zero_current_tag,
    .is_saved_over = rs_zero_is_saved_over,
    .read = read_folder,
    .is_job = rs_zero_is_job,
    .read_job = rs_zero_read_job,
    .plan_layout = rs_zero_plan_layout,
    .plan_files = rs_zero_plan_files,
};
