#include "clipping.h"

#include <math.h>

#define KEY "clip-history"

static rs_status new_history(rs_clip_history *history, size_t count, rs_arena *arena,
                             rs_error *err) {
    RS_NEW(history->means, count, arena, err);
    RS_NEW(history->clips, count, arena, err);
    return RS_OK;
}

rs_status rs_clipper_init(rs_clipper *clipper, const rs_model *model,
                          const rs_train_options *options, rs_arena *arena, rs_error *err) {
    *clipper = (rs_clipper){.model = model, .options = options};
    RS_NEW(clipper->factors, model->params.count, arena, err);
    RS_TRY(new_history(&clipper->history, model->params.count, arena, err));
    return new_history(&clipper->snapshot, model->params.count, arena, err);
}

/* A parameter without a gradient, such as an expert that no token chose, is passed over: a mean of
 * zero would stop it from ever learning again. */
static void adapt(rs_clipper *clipper, size_t param, double norm, bool is_warming_up) {
    const rs_train_options *o = clipper->options;
    double *mean = &clipper->history.means[param];
    if (norm == 0)
        return;
    if (*mean == 0 || is_warming_up) {
        *mean = *mean == 0 ? norm : fmin(*mean, norm);
        return;
    }
    double limit = o->clip_ratio * *mean;
    if (norm > limit) {
        clipper->factors[param] = limit / (norm + 1e-8);
        clipper->history.clips[param]++;
    }
    *mean = o->clip_beta * *mean + (1 - o->clip_beta) * fmin(norm, limit);
}

void rs_clipper_decide(rs_clipper *clipper, const rs_norms *norms) {
    const rs_train_options *o = clipper->options;
    bool is_global = !o->adaptive_clip || clipper->history.steps <= o->clip_start;
    double factor = 1;
    if (is_global && o->clip > 0)
        factor = fmin(o->clip / (norms->global + 1e-6), 1);
    for (size_t i = 0; i < clipper->model->params.count; i++) {
        clipper->factors[i] = factor;
        if (o->adaptive_clip)
            adapt(clipper, i, norms->of_params[i], is_global);
    }
    clipper->history.steps++;
}

void rs_clipper_take_snapshot(rs_clipper *clipper) {
    size_t count = clipper->model->params.count;
    clipper->snapshot.steps = clipper->history.steps;
    memcpy(clipper->snapshot.means, clipper->history.means, count * sizeof(double));
    memcpy(clipper->snapshot.clips, clipper->history.clips, count * sizeof(int64_t));
}

void rs_clipper_snapshot_to_json(rs_json_writer *json, const rs_clipper *clipper) {
    if (!clipper->options->adaptive_clip)
        return;
    rs_json_begin_object(json, KEY);
    rs_json_put_integer(json, "steps", clipper->snapshot.steps);
    rs_json_begin_object(json, "parameters");
    for (size_t i = 0; i < clipper->model->params.count; i++) {
        rs_json_begin_object(json, clipper->model->params.items[i].name);
        rs_json_put_real(json, "norm_value", clipper->snapshot.means[i]);
        rs_json_put_integer(json, "clip_times", clipper->snapshot.clips[i]);
        rs_json_end_object(json);
    }
    rs_json_end_object(json);
    rs_json_end_object(json);
}

static bool read_count(int64_t *out, const json_object *json, const char *key) {
    return rs_json_integer(out, rs_json_get(json, key)) && *out >= 0 && *out <= INT32_MAX;
}

static bool read_entry(rs_clip_history *history, size_t param, const json_object *entry) {
    json_object *mean = rs_json_get(entry, "norm_value");
    history->means[param] = json_object_get_double(mean);
    return (json_object_is_type(mean, json_type_double) ||
            json_object_is_type(mean, json_type_int)) &&
           isfinite(history->means[param]) && history->means[param] >= 0 &&
           read_count(&history->clips[param], entry, "clip_times");
}

rs_status rs_clipper_resume(rs_clipper *clipper, rs_train_options *o, const json_object *run,
                            rs_arena *arena, rs_error *err) {
    const json_object *saved = rs_json_get(run, KEY);
    if (!o->adaptive_clip || o->fresh_clip || o->fresh_optimizer)
        return RS_OK;
    if (!saved && rs_origin_of(o, &o->adaptive_clip) == RS_FROM_CHECKPOINT)
        return rs_fail(
            err, RS_EUNSUPPORTED,
            "the job clips adaptively, but the checkpoint has no history of it that fits "
            "other ranks; --fresh-clip resumes without that");
    if (!saved)
        return rs_add_notice(o, arena, err,
                             "the checkpoint has no history for --adaptive-clip, which starts "
                             "with its warm-up");
    bool has_steps = read_count(&clipper->history.steps, saved, "steps");
    for (size_t i = 0; i < clipper->model->params.count; i++) {
        const char *name = clipper->model->params.items[i].name;
        const json_object *entry = rs_json_get(rs_json_get(saved, "parameters"), name);
        if (has_steps && !entry)
            return rs_fail(
                err, RS_EUNSUPPORTED,
                "the checkpoint's clipping history has no norm for '%s' alone, as if its job "
                "fused that with others; --fresh-clip resumes without it",
                name);
        if (!has_steps || !read_entry(&clipper->history, i, entry))
            return rs_fail(err, RS_ECORRUPT,
                           "the checkpoint has no usable clipping history for '%s'; --fresh-clip "
                           "resumes without it",
                           name);
    }
    return RS_OK;
}
