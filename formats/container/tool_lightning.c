/* PyTorch Lightning. Its loop's state is the entries at the top of a one-file checkpoint, of
 * meta.pt beside DCP's files, or of DeepSpeed's model file. */
#include "container/tools.h"

#include "checkpoint/losses.h"

#define LOOP_STATE "client-state"
#define ATTACHMENT "lightning-loop.pt"
#define SCHEDULERS "lr_schedulers"
#define LARGEST_PORTABLE_STATE (8 * RS_MIB)

bool rs_lightning_has_state(const rs_metadata *metadata) {
    return metadata->tool_state || rs_metadata_attachment(metadata, ATTACHMENT);
}

/* Whether another tool loses nothing but counters, which the step stands for. */
static bool is_only_position(const rs_py *loop, int64_t step) {
    for (size_t i = 0; i < rs_py_length(loop); i++) {
        const char *key = rs_py_string(rs_py_key_at(loop, i));
        const rs_py *value = rs_py_at(loop, i);
        bool is_counter =
            key &&
            rs_matches_any("epoch global_step loops hparams_name " RS_LIGHTNING_VERSION, key, 0);
        bool is_schedule = rs_same(key, SCHEDULERS) && rs_py_length(value) == 1 &&
                           rs_schedule_is_position(rs_py_at(value, 0), step);
        bool is_empty =
            (value->kind == RS_PY_DICT || value->kind == RS_PY_LIST) && rs_py_length(value) == 0;
        if (!is_counter && !is_schedule && !is_empty)
            return false;
    }
    return true;
}

/* Lets the state travel through our own formats, unless a callback has made it large. */
static rs_status attach(bool *is_attached, rs_source *source, const rs_torch_archive *loop,
                        rs_arena *scratch, rs_error *err) {
    rs_torch_writer out = rs_torch_begin(NULL, 0, scratch);
    rs_text bytes = {.arena = source->metadata->arena};
    RS_TRY(rs_torch_copy(&out, loop, loop->root, err));
    *is_attached = out.pickle.size + rs_torch_storage_bytes(&out) <= LARGEST_PORTABLE_STATE;
    if (!*is_attached)
        return RS_OK;
    RS_TRY(rs_torch_finish_in_memory(&bytes, &out, err));
    rs_attachment attachment = {.name = ATTACHMENT, .belonging = RS_OF_READER};
    return rs_metadata_attach_bytes(source->metadata, attachment, bytes.bytes, bytes.size,
                                    source->disk, err);
}

rs_status rs_lightning_read(rs_source *source, const rs_torch_archive *archive,
                            bool (*is_of_loop)(const char *key), const char *formats,
                            rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_torch_archive *loop;
    int64_t step;
    metadata->subformat = RS_LIGHTNING;
    if (source->options->skips_optimizer)
        return RS_OK;
    RS_NEW(loop, 1, metadata->arena, err);
    *loop = *archive;
    RS_NEW(loop->root, 1, metadata->arena, err);
    loop->root->kind = RS_PY_DICT;
    for (size_t i = 0; i < rs_py_length(archive->root); i++) {
        if (!is_of_loop(rs_py_string(rs_py_key_at(archive->root, i))))
            continue;
        RS_PUSH(loop->root->children, rs_py_key_at(archive->root, i), metadata->arena, err);
        RS_PUSH(loop->root->children, rs_py_at(archive->root, i), metadata->arena, err);
    }
    metadata->tool_state = loop;
    if (metadata->run.step == RS_UNKNOWN && rs_model_is_trained(&metadata->model) &&
        rs_py_integer(&step, rs_py_get(loop->root, "global_step")) && step >= 0)
        metadata->run.step = step;
    rs_extra_state state = {.name = LOOP_STATE};
    RS_TRY_IN_SCRATCH(scratch, attach(&state.is_portable, source, loop, &scratch, err));
    RS_TRY(rs_arena_printf(&state.format, metadata->arena, err, "%s%s", formats,
                           is_only_position(loop->root, metadata->run.step) ? RS_SCHEDULE_MAKERS
                                                                            : RS_LIGHTNING));
    return rs_metadata_declare(metadata, state, err,
                               "the state of Lightning's loops, schedulers and callbacks");
}

/* ---- Writing. ---- */

/* Gives NULL if the checkpoint has none. */
static rs_status find_loop(const rs_torch_archive **out, const rs_metadata *metadata,
                           rs_arena *scratch, rs_error *err) {
    const rs_attachment *stored = rs_metadata_attachment(metadata, ATTACHMENT);
    rs_torch_archive *loaded;
    *out = metadata->tool_state;
    if (*out || !stored)
        return RS_OK;
    RS_NEW(loaded, 1, scratch, err);
    *out = loaded;
    return rs_torch_load_file(loaded, stored->file, scratch, err);
}

static void begin_dict(rs_text *pickle, const char *key) {
    rs_pickle_string(pickle, key);
    rs_pickle_begin_dict(pickle);
}

/* The count is of the whole run, and none of it of the current epoch. */
static void put_progress(rs_text *pickle, const char *key, int64_t count) {
    static const char *const spans[] = {"total", "current"};
    begin_dict(pickle, key);
    for (size_t i = 0; i < RS_COUNT(spans); i++) {
        begin_dict(pickle, spans[i]);
        rs_pickle_key_integer(pickle, "ready", i == 0 ? count : 0);
        rs_pickle_key_integer(pickle, "completed", i == 0 ? count : 0);
        rs_pickle_end_dict(pickle);
    }
    rs_pickle_end_dict(pickle);
}

/* Lightning takes its step from the progress of automatic or of manual optimization, and leaves
 * the counters that are absent at 0. */
static void put_loops(rs_text *pickle, int64_t step) {
    static const char *const idle[] = {"validate_loop", "test_loop", "predict_loop"};
    begin_dict(pickle, "loops");
    begin_dict(pickle, "fit_loop");
    begin_dict(pickle, "epoch_loop.state_dict");
    rs_pickle_key_integer(pickle, "_batches_that_stepped", step);
    rs_pickle_end_dict(pickle);
    begin_dict(pickle, "epoch_loop.automatic_optimization.optim_progress");
    begin_dict(pickle, "optimizer");
    put_progress(pickle, "step", step);
    put_progress(pickle, "zero_grad", 0);
    rs_pickle_end_dict(pickle);
    rs_pickle_end_dict(pickle);
    put_progress(pickle, "epoch_loop.manual_optimization.optim_step_progress", step);
    rs_pickle_end_dict(pickle);
    for (size_t i = 0; i < RS_COUNT(idle); i++) {
        begin_dict(pickle, idle[i]);
        rs_pickle_end_dict(pickle);
    }
    rs_pickle_end_dict(pickle);
}

static rs_status make_entries(rs_torch_writer *out, const rs_py *job, const rs_torch_plan *plan,
                              rs_error *err) {
    rs_plan *target = out->target;
    const char *version = rs_py_string(rs_py_get(job, RS_LIGHTNING_VERSION));
    const rs_py *schedulers = rs_py_get(job, SCHEDULERS);
    int64_t their_step = RS_UNKNOWN;
    rs_py_integer(&their_step, rs_py_get(job, "global_step"));
    rs_pickle_key_integer(&out->pickle, "epoch", 0);
    int64_t step = rs_run_loop_step(&target->source->run, target->source->format);
    rs_pickle_key_integer(&out->pickle, "global_step", step);
    put_loops(&out->pickle, step);
    rs_pickle_key_string(&out->pickle, RS_LIGHTNING_VERSION, version ? version : "2.0.0");
    if (target->drops_training)
        return RS_OK;
    bool is_first = out->file == 0 ||
                    !rs_ends_with(target->file_plans.items[out->file]->name, "_model_states.pt");
    rs_pickle_string(&out->pickle, SCHEDULERS);
    rs_pickle_begin_list(&out->pickle);
    if (rs_py_length(schedulers) == 1 &&
        rs_schedule_is_position(rs_py_at(schedulers, 0), their_step))
        RS_TRY(rs_schedule_put(&out->pickle, target, plan, false, err));
    else if (rs_py_length(schedulers) > 0)
        RS_TRY(rs_plan_lose(
            target, "scheduler", err,
            "the position of the job's schedulers, which does not follow from the step"));
    rs_pickle_end_list(&out->pickle);
    if (!is_first) /* ZeRO-3 repeats these entries for each rank */
        return RS_OK;
    return rs_note_action(&target->report.notes, err,
                          "Lightning goes on from the source's step, but counts epochs from 0, so "
                          "limit the run with max_steps");
}

static rs_status put_entries(rs_torch_writer *out, const rs_torch_plan *plan, rs_error *err) {
    rs_plan *target = out->target;
    const rs_torch_archive *own;
    const rs_torch_archive *job;
    RS_TRY(find_loop(&own, target->source, target->scratch, err));
    RS_TRY(find_loop(&job, target->reference, target->scratch, err));
    if (own && rs_plan_keeps(target, LOOP_STATE)) {
        for (size_t i = 0; i < rs_py_length(own->root); i++) {
            RS_TRY(rs_torch_copy(out, own, rs_py_key_at(own->root, i), err));
            RS_TRY(rs_torch_copy(out, own, rs_py_at(own->root, i), err));
        }
        return RS_OK;
    }
    /* load_from_checkpoint builds the module from its hyperparameters, which are the job's. */
    for (size_t i = 0; job && i < rs_py_length(job->root); i++) {
        const char *key = rs_py_string(rs_py_key_at(job->root, i));
        if (!rs_same(key, "hyper_parameters") && !rs_same(key, "hparams_name"))
            continue;
        rs_pickle_string(&out->pickle, key);
        RS_TRY(rs_torch_copy(out, job, rs_py_at(job->root, i), err));
    }
    return make_entries(out, job ? job->root : NULL, plan, err);
}

const rs_tool rs_tool_lightning = {
    .name = RS_LIGHTNING,
    .resume = "trainer.fit(module, ckpt_path=",
    .zero_tag = "checkpoint",
    .put_entries = put_entries,
};
