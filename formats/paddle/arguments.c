/* training_args.bin: the pickled arguments of the job that saved a checkpoint. No resume reads it,
 * but it alone records the batch, the optimizer's settings and some of the degrees. */
#include "saved.h"

#define RECORD_KEY "training_args"
#define OMITS_OPTIMIZER_KEY "ignore_save_lr_and_optim"

const char *const rs_degree_names[RS_AXIS_COUNT][2] = {
    [RS_AXIS_TP] = {"tensor_parallel_degree", "tensor_model_parallel_size"},
    [RS_AXIS_PP] = {"pipeline_parallel_degree", "pipeline_model_parallel_size"},
    [RS_AXIS_SHARD] = {"sharding_parallel_degree", "sharding_parallel_size"},
    [RS_AXIS_MOE] = {"data_parallel_degree", "data_parallel_size"},
};

static const json_object *record_of(const rs_metadata *metadata) {
    return rs_json_get(rs_json_get(metadata->run.by_format, RS_PADDLE), RECORD_KEY);
}

const json_object *rs_paddle_argument(const rs_metadata *metadata, const char *name) {
    return rs_json_get(record_of(metadata), name);
}

/* ---- Reading. ---- */

static rs_py *members_of(rs_py *arguments) {
    return arguments->kind == RS_PY_OBJECT ? arguments->object.state : arguments;
}

static bool has_word(const rs_py *members, const char *name, const char *word) {
    const char *words = rs_py_string(rs_py_get(members, name));
    return words && strstr(words, word);
}

/* The Trainer keeps its stage as a list of one enum, which is pickled as a call with its value. */
static const char *stage_in(const rs_py *sharding) {
    const rs_py *option = rs_py_at(sharding, 0);
    return rs_py_callee(option) ? rs_py_string(rs_py_at(option->object.arguments, 0)) : NULL;
}

static int find_strategy(const rs_py *members) {
    const char *stage = stage_in(rs_py_get(members, "sharding"));
    bool splits = has_word(members, "sharding_parallel_config", "split_param") ||
                  rs_py_is_true(rs_py_get(members, "split_param"));
    for (int strategy = RS_STAGE2; strategy <= RS_STAGE3; strategy++)
        if (rs_same(stage, rs_strategy_names[strategy]))
            return strategy + 1;
    return rs_same(stage, "stage1") ? (splits ? RS_V2 : RS_V1) + 1 : 0;
}

static void describe_job(rs_paddle_job *job, const rs_py *members) {
    int64_t value;
    for (int axis = 0; axis < RS_AXIS_COUNT; axis++) {
        for (size_t i = 0; i < RS_COUNT(rs_degree_names[axis]); i++) {
            if (!rs_py_integer(&value, rs_py_get(members, rs_degree_names[axis][i])))
                continue;
            job->is_known |= axis == RS_AXIS_TP;
            if (value > 1)
                job->degrees[axis] = (int)rs_min(value, RS_MAX_DEGREE);
        }
    }
    if (rs_py_integer(&value, rs_py_get(members, "sharding_comm_buffer_size_MB")) && value > 0)
        job->bucket_bytes = rs_min(value, INT32_MAX) * RS_MIB;
    job->strategy = find_strategy(members);
    job->overlap = has_word(members, "pipeline_parallel_config", "enable_sharding_comm_overlap");
    job->is_fp16 = rs_py_is_true(rs_py_get(members, "fp16"));
    job->omits_optimizer = rs_py_is_true(rs_py_get(members, OMITS_OPTIMIZER_KEY));
}

/* Records the batch under the names that all formats use. */
static rs_status keep_batch(rs_metadata *metadata, const rs_paddle_job *job, const rs_py *members,
                            rs_arena *scratch, rs_error *err) {
    rs_py sizes = {.kind = RS_PY_DICT};
    rs_py micro = {.kind = RS_PY_INT};
    rs_py global = {.kind = RS_PY_INT};
    bool knows_replicas = rs_py_get(members, rs_degree_names[RS_AXIS_MOE][0]) ||
                          rs_py_get(members, rs_degree_names[RS_AXIS_MOE][1]);
    int64_t ranks =
        (int64_t)(rs_max(job->degrees[RS_AXIS_MOE], 1) * rs_max(job->degrees[RS_AXIS_SHARD], 1));
    if (!rs_py_integer(&micro.integer, rs_py_get(members, RS_MICRO_BATCH_NAME)))
        return RS_OK;
    RS_TRY(rs_py_set(&sizes, "micro_batch_size", micro, scratch, err));
    if (knows_replicas &&
        rs_py_integer(&global.integer, rs_py_get(members, RS_ACCUMULATION_NAME)) &&
        !__builtin_mul_overflow(global.integer, micro.integer, &global.integer) &&
        !__builtin_mul_overflow(global.integer, ranks, &global.integer))
        RS_TRY(rs_py_set(&sizes, "global_batch_size", global, scratch, err));
    return rs_paddle_keep_scalars(metadata, NULL, &sizes, err);
}

bool rs_paddle_job_saves_optimizer(const rs_source *source) {
    rs_arena arena = {0};
    rs_error *err = source->probe_failure;
    const char *path;
    rs_path_kind kind;
    rs_file *file;
    rs_py *arguments;
    const rs_py *omits = NULL;
    if (rs_source_has(source, RS_ARGUMENTS_NAME) &&
        rs_source_locate(&path, &kind, source, RS_ARGUMENTS_NAME, err) == RS_OK &&
        rs_file_open(&file, source->disk, path, err) == RS_OK &&
        rs_pickle_load(&arguments, file, NULL, &arena, err) == RS_OK)
        omits = rs_py_get(members_of(arguments), OMITS_OPTIMIZER_KEY);
    bool saves = omits && !rs_py_is_true(omits);
    rs_arena_free(&arena);
    return saves;
}

/* Gives NULL for a file that is valid but not understood, which travels like any unknown one. A
 * pickle that does not end with the STOP opcode was cut. */
static rs_status load_arguments(rs_py **out, rs_file *file, const rs_source *source,
                                rs_arena *scratch, rs_error *err) {
    rs_status status = rs_pickle_load(out, file, NULL, scratch, err);
    char first = '\x80';
    char last = 0;
    if (status == RS_OK || status == RS_EIO || status == RS_ENOMEM)
        return status;
    *out = NULL;
    if (file->size > 0) {
        RS_TRY(rs_file_read(&first, file, 0, 1, err));
        RS_TRY(rs_file_read(&last, file, file->size - 1, 1, err));
    }
    if (first != '\x80' || last == '.' || source->options->wants_weights_only)
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "%s is cut short at byte %" PRIu64 "; copy it again, or remove it", file->path,
                   file->size);
}

rs_status rs_paddle_read_arguments(rs_saved *saved, rs_source *source, rs_arena *scratch,
                                   rs_error *err) {
    rs_metadata *metadata = source->metadata;
    rs_run_state *run = &metadata->run;
    size_t file;
    rs_py *arguments;
    if (!rs_source_has(source, RS_ARGUMENTS_NAME))
        return RS_OK;
    RS_TRY(rs_source_open(&file, source, RS_ARGUMENTS_NAME, err));
    RS_TRY(load_arguments(&arguments, metadata->files.items[file], source, scratch, err));
    if (!arguments)
        return RS_OK;
    RS_TRY(rs_source_ignore(source, RS_ARGUMENTS_NAME, err));
    saved->arguments = metadata->files.items[file];
    const rs_py *members = members_of(arguments);
    describe_job(&saved->job, members);
    rs_py_integer(&run->seed, rs_py_get(members, "seed"));
    rs_py_real(&run->learning_rate, rs_py_get(members, "learning_rate"));
    rs_py_real(&run->beta1, rs_py_get(members, "adam_beta1"));
    rs_py_real(&run->beta2, rs_py_get(members, "adam_beta2"));
    rs_py_real(&run->epsilon, rs_py_get(members, "adam_epsilon"));
    rs_py_real(&run->weight_decay, rs_py_get(members, "weight_decay"));
    /* A conversion's file has degrees that may not divide the run's batch, so its record counts. */
    if (record_of(metadata))
        return RS_OK;
    RS_TRY(keep_batch(metadata, &saved->job, members, scratch, err));
    return rs_paddle_keep_scalars(metadata, RECORD_KEY, members, err);
}

/* ---- Writing. ---- */

typedef struct editor {
    rs_py *members;
    bool has_changed;
    rs_arena *arena;
    rs_error *err;
} editor;

static rs_status replace(editor *e, const char *name, rs_py value) {
    e->has_changed = true;
    return rs_py_set(e->members, name, value, e->arena, e->err);
}

/* The stage's class is in the module that has the schedule's. */
static rs_status set_stage(editor *e, const char *stage) {
    const char *schedule = rs_py_callee(rs_py_get(e->members, "lr_scheduler_type"));
    rs_py list = {.kind = RS_PY_LIST};
    rs_py *parts;
    if (rs_same(stage, stage_in(rs_py_get(e->members, "sharding"))) || !schedule)
        return RS_OK;
    if (!stage)
        return replace(e, "sharding", list);
    RS_NEW(parts, 4, e->arena, e->err);
    parts[0] = (rs_py){.kind = RS_PY_OBJECT, .object = {&parts[1], &parts[2]}};
    parts[1].kind = RS_PY_GLOBAL;
    parts[2].kind = RS_PY_TUPLE;
    parts[3] = (rs_py){.kind = RS_PY_STRING, .text = stage};
    RS_TRY(rs_arena_printf(&parts[1].text, e->arena, e->err, "%.*s ShardingOption",
                           (int)strcspn(schedule, " "), schedule));
    RS_PUSH(parts[2].children, &parts[3], e->arena, e->err);
    RS_PUSH(list.children, &parts[0], e->arena, e->err);
    return replace(e, "sharding", list);
}

/* A member keeps its type. A degree of -1 is 1 already. */
static rs_status set_member(editor *e, const char *name, const json_object *value) {
    const rs_py *old = rs_py_get(e->members, name);
    const char *text = rs_json_string(value);
    int64_t number;
    if (!old)
        return RS_OK;
    if (old->kind == RS_PY_LIST && rs_same(name, "sharding"))
        return set_stage(e, text);
    if (old->kind == RS_PY_STRING && text && !rs_same(old->text, text))
        return replace(e, name, (rs_py){.kind = RS_PY_STRING, .text = text});
    if (old->kind == RS_PY_BOOL && rs_py_is_true(old) != rs_json_is_true(value))
        return replace(e, name, (rs_py){.kind = RS_PY_BOOL, .integer = !old->integer});
    if (old->kind == RS_PY_INT && rs_json_integer(&number, value) && number != old->integer &&
        (number > 1 || old->integer > 0))
        return replace(e, name, (rs_py){.kind = RS_PY_INT, .integer = number});
    return RS_OK;
}

rs_status rs_paddle_plan_arguments(rs_plan *target, const json_object *changes, rs_arena *scratch,
                                   rs_error *err) {
    const rs_saved *saved = rs_saved_by_same_trainer(target);
    rs_py *arguments;
    size_t file;
    if (!saved || !saved->arguments || target->drops_training)
        return RS_OK;
    RS_TRY(rs_pickle_load(&arguments, saved->arguments, NULL, scratch, err));
    editor e = {.members = members_of(arguments), .arena = scratch, .err = err};
    RS_JSON_EACH (change, changes)
        RS_TRY(set_member(&e, change.key, change.value));
    if (!e.has_changed)
        return rs_paddle_copy_file(target, RS_ARGUMENTS_NAME, saved->arguments, err);
    RS_TRY(rs_plan_add_file(&file, target, RS_ARGUMENTS_NAME, err));
    rs_pickle_copier copier = {
        .pickle = &target->file_plans.items[file]->literal,
        .file = saved->arguments,
        .arena = scratch,
    };
    rs_pickle_begin(copier.pickle);
    RS_TRY(rs_pickle_copy(&copier, arguments, err));
    rs_pickle_end(copier.pickle);
    return rs_note(&target->report.notes, err, RS_ARGUMENTS_NAME " now describes the new job");
}
