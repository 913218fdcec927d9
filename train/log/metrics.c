#include "log/metrics.h"

#include "log/stream.h"
#include "log/tensorboard.h"
#include "store/json.h"

#include <errno.h>
#include <time.h>

struct rs_log {
    rs_stream lines;
    rs_stream events;
};

/* TensorBoard reads a folder's files in the order of their names. */
static rs_status open_events(rs_stream *s, const char *folder, rs_arena *arena, rs_error *err) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    RS_TRY(rs_arena_printf(&s->path, arena, err, "%s/tensorboard", folder));
    if (mkdir(s->path, 0777) != 0 && errno != EEXIST)
        return rs_cannot_write(s->path, err);
    RS_TRY(rs_arena_printf(&s->path, arena, err, "%s/events.out.tfevents.%lld.%09ld", s->path,
                           (long long)now.tv_sec, now.tv_nsec));
    return rs_stream_open(s, "ae", arena, err);
}

rs_status rs_log_open(rs_log **out, const char *folder, int64_t last_step, rs_arena *arena,
                      rs_error *err) {
    rs_log *log;
    rs_text start = {.arena = arena};
    RS_NEW(log, 1, arena, err);
    RS_TRY(rs_arena_printf(&log->lines.path, arena, err, "%s/metrics.jsonl", folder));
    RS_TRY(rs_stream_resume(&log->lines, last_step, arena, err));
    RS_TRY(open_events(&log->events, folder, arena, err));
    rs_tensorboard_begin(&start, last_step + 1);
    *out = log;
    return rs_stream_append(&log->events, &start, err);
}

rs_status rs_log_write(rs_log *log, const rs_metrics *m, rs_error *err) {
    const struct {
        const char *name;
        double value;
    } values[] = {
        {"loss", m->loss},
        {"grad_norm", m->grad_norm},
        {"lr", m->lr},
        {"tokens_per_s", m->tokens_per_s},
        {"step_ms", m->step_ms},
        {"save_stall_ms", m->save_stall_ms},
        {"eval_loss", m->eval_loss},
    };
    rs_arena arena = {0};
    rs_text line = {.arena = &arena};
    rs_text events = {.arena = &arena};
    rs_json_writer json = {.text = &line};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "step", m->step);
    for (size_t i = 0; i < RS_COUNT(values) - !m->is_evaluated; i++) {
        rs_json_put_real(&json, values[i].name, values[i].value);
        rs_tensorboard_scalar(&events, m->step, values[i].name, values[i].value);
    }
    rs_json_end_object(&json);
    if (!rs_ends_with(rs_text_string(&line), "\n"))
        rs_text_printf(&line, "\n");
    rs_status status = rs_stream_append(&log->lines, &line, err);
    if (status == RS_OK)
        status = rs_stream_append(&log->events, &events, err);
    rs_arena_free(&arena);
    return status;
}
