/* training_args.bin: the pickled arguments of the job that saved a checkpoint. */
#include "hybrid.h"

#include "codec/pickle.h"

#include <fnmatch.h>

/* The names of PaddleNLP and PaddleFormers 0.x, and those of PaddleFormers 1.x. */
static const char *const degree_names[RS_AXIS_COUNT][2] = {
    [RS_AXIS_TP] = {"tensor_parallel_degree", "tensor_model_parallel_size"},
    [RS_AXIS_PP] = {"pipeline_parallel_degree", "pipeline_model_parallel_size"},
    [RS_AXIS_SHARD] = {"sharding_parallel_degree", "sharding_parallel_size"},
    [RS_AXIS_MOE] = {"data_parallel_degree", "data_parallel_size"},
};

/* ---- Reading. ---- */

/* The run state goes into files that get published, so it takes no secret and no path. */
static bool is_private(const char *key, const char *text) {
    static const char *const patterns[] = {"*token",   "*key*",   "*secret*", "*password*",
                                           "*proxy*",  "*_dir",   "*path*",   "*_url",
                                           "run_name", "resume_*"};
    for (size_t i = 0; i < RS_COUNT(patterns); i++)
        if (fnmatch(patterns[i], key, 0) == 0)
            return true;
    return strchr(text, '/') != NULL;
}

/* A string, or the value of an enum, which is pickled as a call with that one argument. */
static const char *text_of(const rs_py *value) {
    bool is_enum = rs_py_callee(value) && rs_py_length(value->object.arguments) == 1;
    return rs_py_string(is_enum ? rs_py_at(value->object.arguments, 0) : value);
}

static void put_scalar(rs_json_writer *json, const char *key, const rs_py *value) {
    /* The Trainer turns its one-word argument into a list of enums. */
    const char *text = text_of(rs_same(key, "sharding") ? rs_py_at(value, 0) : value);
    if (text && !is_private(key, text))
        rs_json_put_string(json, key, text);
    else if (value->kind == RS_PY_BOOL)
        rs_json_put_bool(json, key, value->integer);
    else if (value->kind == RS_PY_INT)
        rs_json_put_integer(json, key, value->integer);
    else if (value->kind == RS_PY_FLOAT)
        rs_json_put_real(json, key, value->real);
}

static rs_status keep_scalars(rs_catalog *catalog, const rs_py *members, rs_arena *scratch,
                              rs_error *err) {
    rs_text text = {.arena = scratch};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    RS_JSON_EACH (other, catalog->run.by_format)
        if (!rs_same(other.key, RS_PADDLE))
            rs_json_put_value(&json, other.key, other.value);
    rs_json_begin_object(&json, RS_PADDLE);
    rs_json_begin_object(&json, "training_args");
    for (size_t i = 0; rs_py_string(rs_py_key_at(members, i)); i++)
        put_scalar(&json, rs_py_string(rs_py_key_at(members, i)), rs_py_at(members, i));
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&text, err));
    return rs_json_parse(&catalog->run.by_format, text.bytes, text.size, catalog->arena, err);
}

static void describe_job(rs_job *job, const rs_py *members) {
    int64_t value;
    for (int axis = 0; axis < RS_AXIS_COUNT; axis++) {
        for (size_t i = 0; i < RS_COUNT(degree_names[axis]); i++) {
            if (!rs_py_integer(&value, rs_py_get(members, degree_names[axis][i])))
                continue;
            job->is_known |= axis == RS_AXIS_TP;
            if (value > 1)
                job->degrees[axis] = (int)rs_min(value, RS_MAX_DEGREE);
        }
    }
    if (rs_py_integer(&value, rs_py_get(members, "sharding_comm_buffer_size_MB")) && value > 0)
        job->bucket_bytes = rs_min(value, INT32_MAX) * RS_MIB;
    const char *pipeline = rs_py_string(rs_py_get(members, "pipeline_parallel_config"));
    job->overlap = pipeline && strstr(pipeline, "enable_sharding_comm_overlap");
    job->is_fp16 = rs_py_is_true(rs_py_get(members, "fp16"));
    job->omits_optimizer = rs_py_is_true(rs_py_get(members, "ignore_save_lr_and_optim"));
}

/* No resume needs the file, so one that cannot be understood is passed over. */
rs_status rs_paddle_read_arguments(rs_job *job, rs_source *source, rs_arena *scratch,
                                   rs_error *err) {
    rs_run_state *run = &source->catalog->run;
    size_t file;
    rs_py *arguments;
    if (!rs_source_has(source, RS_ARGUMENTS_NAME))
        return RS_OK;
    RS_TRY(rs_source_open(&file, source, RS_ARGUMENTS_NAME, err));
    if (rs_pickle_load(&arguments, source->catalog->files.items[file], NULL, scratch, err) != RS_OK)
        return err->status == RS_EIO || err->status == RS_ENOMEM ? err->status : RS_OK;
    const rs_py *members = arguments->kind == RS_PY_OBJECT ? arguments->object.state : arguments;
    describe_job(job, members);
    rs_py_integer(&run->seed, rs_py_get(members, "seed"));
    rs_py_real(&run->learning_rate, rs_py_get(members, "learning_rate"));
    rs_py_real(&run->beta1, rs_py_get(members, "adam_beta1"));
    rs_py_real(&run->beta2, rs_py_get(members, "adam_beta2"));
    rs_py_real(&run->epsilon, rs_py_get(members, "adam_epsilon"));
    rs_py_real(&run->weight_decay, rs_py_get(members, "weight_decay"));
    return keep_scalars(source->catalog, members, scratch, err);
}
