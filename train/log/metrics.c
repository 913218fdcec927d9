#include "log/metrics.h"

#include "io/json.h"
#include "log/tensorboard.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

typedef struct stream {
    const char *path;
    FILE *file;
} stream;

struct rs_log {
    stream lines;
    stream events;
};

static rs_status cannot_write(const char *path, rs_error *err) {
    return rs_fail(err, RS_EIO, "cannot write %s: %s", path, strerror(errno));
}

static void close_file(void *file) {
    fclose(file);
}

static rs_status open_stream(stream *s, rs_arena *arena, rs_error *err) {
    s->file = fopen(s->path, "a+e");
    return s->file ? rs_arena_defer(arena, close_file, s->file, err) : cannot_write(s->path, err);
}

static rs_status append(const stream *s, const rs_text *text, rs_error *err) {
    RS_TRY(rs_text_check(text, err));
    if (fwrite(text->bytes, 1, text->size, s->file) != text->size || fflush(s->file) != 0)
        return cannot_write(s->path, err);
    return RS_OK;
}

static bool is_line_up_to(const char *line, size_t size, int64_t last_step) {
    rs_arena arena = {0};
    rs_error ignored;
    json_object *record;
    int64_t step;
    bool result = line[size - 1] == '\n' &&
                  rs_json_parse(&record, line, size, &arena, &ignored) == RS_OK &&
                  rs_json_integer(&step, rs_json_get(record, "step")) && step <= last_step;
    rs_arena_free(&arena);
    return result;
}

/* A killed run may also have left half a line. */
static rs_status drop_later_lines(const stream *s, int64_t last_step, rs_error *err) {
    char *line = NULL;
    size_t capacity = 0;
    off_t kept = 0;
    ssize_t size;
    while ((size = getline(&line, &capacity, s->file)) > 0 && is_line_up_to(line, size, last_step))
        kept += size;
    free(line);
    if (ftruncate(fileno(s->file), kept) != 0 || fseeko(s->file, 0, SEEK_END) != 0)
        return cannot_write(s->path, err);
    return RS_OK;
}

/* TensorBoard reads a folder's files in the order of their names. */
static rs_status open_events(stream *s, const char *folder, rs_arena *arena, rs_error *err) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    RS_TRY(rs_arena_printf(&s->path, arena, err, "%s/tensorboard", folder));
    if (mkdir(s->path, 0777) != 0 && errno != EEXIST)
        return cannot_write(s->path, err);
    RS_TRY(rs_arena_printf(&s->path, arena, err, "%s/events.out.tfevents.%lld.%09ld", s->path,
                           (long long)now.tv_sec, now.tv_nsec));
    return open_stream(s, arena, err);
}

rs_status rs_log_open(rs_log **out, const char *folder, int64_t last_step, rs_arena *arena,
                      rs_error *err) {
    rs_log *log;
    rs_text start = {.arena = arena};
    RS_NEW(log, 1, arena, err);
    RS_TRY(rs_arena_printf(&log->lines.path, arena, err, "%s/metrics.jsonl", folder));
    RS_TRY(open_stream(&log->lines, arena, err));
    RS_TRY(drop_later_lines(&log->lines, last_step, err));
    RS_TRY(open_events(&log->events, folder, arena, err));
    rs_tensorboard_begin(&start, last_step + 1);
    *out = log;
    return append(&log->events, &start, err);
}

rs_status rs_log_write(rs_log *log, const rs_metrics *m, rs_error *err) {
    const struct {
        const char *name;
        double value;
    } values[] = {
        {"loss", m->loss},       {"grad_norm", m->grad_norm},
        {"lr", m->lr},           {"tokens_per_s", m->tokens_per_s},
        {"step_ms", m->step_ms}, {"save_stall_ms", m->save_stall_ms},
    };
    rs_arena arena = {0};
    rs_text line = {.arena = &arena};
    rs_text events = {.arena = &arena};
    rs_json_writer json = {.text = &line};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "step", m->step);
    for (size_t i = 0; i < RS_COUNT(values); i++) {
        rs_json_put_real(&json, values[i].name, values[i].value);
        rs_tensorboard_scalar(&events, m->step, values[i].name, values[i].value);
    }
    rs_json_end_object(&json);
    if (!rs_ends_with(rs_text_string(&line), "\n"))
        rs_text_printf(&line, "\n");
    rs_status status = append(&log->lines, &line, err);
    if (status == RS_OK)
        status = append(&log->events, &events, err);
    rs_arena_free(&arena);
    return status;
}
