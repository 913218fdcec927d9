#include "checkpoint/job.h"

#include "checkpoint/losses.h"
#include "store/yaml.h"

#include <fnmatch.h>
#include <math.h>

rs_status rs_job_load(json_object **out, const char *path, rs_disk *disk, rs_arena *arena,
                      rs_error *err) {
    rs_file *file;
    bool is_yaml = !fnmatch("*.[yY][aA][mM][lL]", path, 0) || !fnmatch("*.[yY][mM][lL]", path, 0);
    RS_TRY(rs_file_open(&file, disk, path, err));
    return is_yaml ? rs_yaml_load(out, file, arena, err) : rs_json_load(out, file, arena, err);
}

bool rs_job_resumes(const rs_job_reader *r) {
    return !r->request->is_weights_only && !rs_request_drops(r->request, RS_STATE_OPTIMIZER) &&
           (rs_model_is_trained(&r->source->model) || r->source->run.step == 0);
}

/* ---- Values. ---- */

static rs_status refuse_value(const rs_job_reader *r, const char *key, const json_object *value,
                              const char *expected) {
    return rs_fail(
        r->err, RS_EUSAGE, "%s: \"%s\" is %.80s; give %s", r->request->job.path, key,
        json_object_to_json_string_ext((json_object *)value, JSON_C_TO_STRING_NOSLASHESCAPE),
        expected);
}

rs_status rs_job_count(int64_t *out, const rs_job_reader *r, const char *key,
                       const json_object *value, int64_t most) {
    int64_t count = 0;
    if (value && (!rs_json_integer(&count, value) || count < -1 || count > most)) {
        rs_status status = refuse_value(r, key, value, "a whole number");
        rs_error_append(r->err, " from 1 to %" PRId64, most);
        return status;
    }
    *out = count > 0 ? count : *out;
    return RS_OK;
}

rs_status rs_job_switch(bool *out, const rs_job_reader *r, const char *key,
                        const json_object *value) {
    const char *text = json_object_get_string((json_object *)value);
    bool is_on = rs_same(text, "true") || rs_same(text, "1");
    if (text && !is_on && !rs_same(text, "false") && !rs_same(text, "0"))
        return refuse_value(r, key, value, "true or false");
    *out = text ? is_on : *out;
    return RS_OK;
}

rs_status rs_job_setting(rs_setting *out, const rs_job_reader *r, const char *key,
                         const json_object *value) {
    static const rs_option real = {.name = "", .value = "X", .help = "", .parse = rs_parse_real};
    double number = 0;
    if (!value)
        return RS_OK;
    if (rs_option_store(&number, &real, json_object_get_string((json_object *)value), r->arena,
                        r->err) != RS_OK)
        return refuse_value(r, key, value, "a number that is not negative");
    *out = (rs_setting){.is_given = true, .value = number};
    return RS_OK;
}

/* ---- The request. ---- */

rs_status rs_job_note_override(const rs_job_reader *r, const char *option) {
    return rs_note_action(r->notes, r->err, "--%s overrides %s: give the job the same setting",
                          option, r->request->job.path);
}

rs_status rs_job_take(int *field, const rs_job_reader *r, const char *option, int value) {
    if (*field && value && *field != value)
        return rs_job_note_override(r, option);
    *field = *field ? *field : value;
    return RS_OK;
}

rs_status rs_job_take_dtype(const rs_job_reader *r, rs_dtype dtype) {
    rs_dtype *asked = &r->request->dtype;
    rs_dtype own = rs_main_dtype(&r->source->model);
    if (dtype == RS_NO_DTYPE || *asked == dtype)
        return RS_OK;
    if (*asked != RS_NO_DTYPE)
        return rs_job_note_override(r, "dtype");
    if (dtype == own || !rs_dtype_is_castable(own))
        return RS_OK;
    *asked = dtype;
    return rs_note_action(r->notes, r->err,
                          "%s trains in %s, so the %s weights are cast; to keep them, change the "
                          "file",
                          r->request->job.path, rs_dtype_name(dtype), rs_dtype_name(own));
}

rs_status rs_job_take_settings(const rs_job_reader *r, const char *outcome) {
    const rs_run_state *run = &r->source->run;
    const rs_settings *file = &r->request->job.settings;
    rs_settings *asked = &r->request->settings;
    const struct {
        const char *name;
        rs_setting *asked;
        rs_setting of_file;
        double of_run;
        double bound;
    } settings[] = {
        {"lr", &asked->lr, file->lr, run->learning_rate, INFINITY},
        {"beta1", &asked->beta1, file->beta1, run->beta1, 1},
        {"beta2", &asked->beta2, file->beta2, run->beta2, 1},
        {"epsilon", &asked->epsilon, file->epsilon, run->epsilon, INFINITY},
        {"weight_decay", &asked->weight_decay, file->weight_decay, run->weight_decay, INFINITY},
    };
    for (size_t i = 0; i < RS_COUNT(settings); i++) {
        const char *path = r->request->job.path;
        rs_setting *setting = settings[i].asked;
        double value = settings[i].of_file.value;
        if (!settings[i].of_file.is_given)
            continue;
        if (value >= settings[i].bound)
            return rs_fail(r->err, RS_EUSAGE, "%s: %s is %g; give less than %g", path,
                           settings[i].name, value, settings[i].bound);
        if (setting->is_given && (float)setting->value != (float)value)
            RS_TRY(rs_job_note_override(r, "settings"));
        else if (isnan(settings[i].of_run))
            *setting = settings[i].of_file;
        else if ((float)settings[i].of_run != (float)value && rs_job_resumes(r))
            RS_TRY(rs_note_action(r->notes, r->err, "%s has %s %g, but the run had %g: %s", path,
                                  settings[i].name, value, settings[i].of_run, outcome));
    }
    return RS_OK;
}

rs_status rs_job_check_optimizer(const rs_job_reader *r, const char *name) {
    if (!name || !rs_job_resumes(r) || !strcasecmp(name, "adam") || !strcasecmp(name, "adamw") ||
        !strcasecmp(name, "adamw_custom"))
        return RS_OK;
    return rs_note_action(r->notes, r->err,
                          "%s chooses the optimizer \"%.80s\": the state is carried as it is, so "
                          "that must be the run's optimizer",
                          r->request->job.path, name);
}

rs_status rs_job_adopt_batch(int64_t *global, int64_t *micro, rs_plan *target, int64_t ranks,
                             rs_error *err) {
    const rs_job_file *job = &target->request->job;
    int64_t own = job->global_batch;
    if (!own && __builtin_mul_overflow(job->micro_batch * job->accumulation, ranks, &own))
        own = INT64_MAX;
    if (own > RS_MOST_SAMPLES)
        return rs_fail(err, RS_EUSAGE, "%s gives a global batch of more than %" PRId64, job->path,
                       RS_MOST_SAMPLES);
    int64_t before = *global;
    *global = before ? before : own;
    if (job->micro_batch)
        *micro = job->micro_batch;
    else if (job->accumulation && *global && *global % (ranks * job->accumulation) == 0)
        *micro = *global / (ranks * job->accumulation);
    if (!own || own == before)
        return RS_OK;
    if (!before)
        return rs_note_action(&target->report.notes, err,
                              "the source does not record its global batch: make sure that it was "
                              "%" PRId64 ", as %s gives on %" PRId64 " data rank(s)",
                              own, job->path, ranks);
    return rs_note_action(&target->report.notes, err,
                          "%s gives a global batch of %" PRId64 " on %" PRId64
                          " data rank(s), but the run's is %" PRId64
                          ": change the file, or the job loses its place in the data",
                          job->path, own, ranks, before);
}
