#include "log/profile.h"

#include "base/clock.h"
#include "checkpoint/run_folder.h"
#include "log/spans.h"
#include "log/stream.h"

#include <pthread.h>

struct rs_profiler {
    const rs_grid *grid;
    rs_device *device;
    rs_arena arena;
    double origin; /* by rs_seconds */
    double product_seconds;

    pthread_mutex_t lock; /* for the next two, and the arena */
    rs_time_spans spans;
    bool is_out_of_memory;

    rs_stream timers; /* on the first rank; either may be closed */
    rs_stream trace;
};

static rs_status push(rs_profiler *p, rs_time_span span, rs_error *err) {
    RS_PUSH(p->spans, span, &p->arena, err);
    return RS_OK;
}

/* Takes times by rs_seconds, and a name in two parts. */
static void record(rs_profiler *p, rs_time_span span, const char *name, const char *detail) {
    rs_error ignored;
    snprintf(span.name, sizeof span.name, "%s%s%s", name, *detail ? " " : "", detail);
    span.begin -= p->origin;
    span.end -= p->origin;
    pthread_mutex_lock(&p->lock);
    p->is_out_of_memory |= push(p, span, &ignored) != RS_OK;
    pthread_mutex_unlock(&p->lock);
}

static void collective_ran(void *profile, const rs_group *group, rs_collective kind, uint64_t bytes,
                           double begin, double end) {
    record(profile,
           (rs_time_span){.name = "", .begin = begin, .end = end, .bytes = bytes, .chunk = -1},
           rs_collective_names[kind], group->name);
}

/* The device remembers a failure for the end of the step. */
double rs_profile_clock(rs_profiler *p) {
    rs_error ignored;
    if (!p)
        return 0;
    p->device->finish(p->device, &ignored);
    return rs_seconds();
}

void rs_profile_add_pass(rs_profiler *p, const char *name, double begin, int chunk,
                         int micro_batch) {
    if (p)
        record(p,
               (rs_time_span){.name = "",
                              .begin = begin,
                              .end = rs_profile_clock(p),
                              .bytes = 0,
                              .chunk = chunk,
                              .micro_batch = micro_batch},
               name, "");
}

void rs_profile_add(rs_profiler *p, const char *name, double begin) {
    rs_profile_add_pass(p, name, begin, -1, 0);
}

double rs_profile_product_clock(const rs_profiler *p) {
    return p && p->device->is_host ? rs_seconds() : 0;
}

void rs_profile_add_product(rs_profiler *p, double begin) {
    if (p)
        p->product_seconds += rs_profile_product_clock(p) - begin;
}

/* ---- Writing. ---- */

/* The trace is whole JSON after each addition, which starts over its closing bracket. */
static rs_status extend_trace(const rs_stream *trace, rs_text *events, rs_error *err) {
    rs_text_printf(events, "]");
    RS_TRY(rs_stream_append(trace, events, err));
    return fseeko(trace->file, -1, SEEK_CUR) == 0 ? RS_OK : rs_cannot_write(trace->path, err);
}

static rs_status write_spans(const rs_profiler *p, int64_t step, int rank, rs_arena *scratch,
                             rs_error *err) {
    rs_text line = {.arena = scratch};
    rs_text events = {.arena = scratch};
    if (p->timers.file) {
        rs_timers_line(&line, &p->spans, step, rank);
        RS_TRY(rs_stream_append(&p->timers, &line, err));
    }
    if (!p->trace.file)
        return RS_OK;
    rs_trace_spans(&events, &p->spans, step, rank);
    return extend_trace(&p->trace, &events, err);
}

static void transfer(rs_group *world, int rank, void *bytes, uint64_t size) {
    bool is_send = world->rank != 0;
    rs_transfer t = {
        .is_send = is_send, .peer = is_send ? 0 : rank, .buffer = rs_dense(bytes, RS_U8, 1, size)};
    world->exchange(world, &t, 1, true);
}

/* Replaces the first rank's spans with those of another. */
static void send_spans_to_first(rs_profiler *p, int rank) {
    rs_group *world = p->grid->world;
    rs_time_spans *spans = &p->spans;
    transfer(world, rank, &spans->count, sizeof spans->count);
    if (spans->count > spans->capacity)
        spans->items = rs_arena_grow(&p->arena, spans->items, &spans->capacity, spans->count,
                                     sizeof *spans->items);
    if (spans->count > 0 && !spans->items)
        rs_abort_job(world, "out of memory");
    transfer(world, rank, spans->items, spans->count * sizeof *spans->items);
}

/* No collective is under way between steps, so this thread has the spans to itself. */
rs_status rs_profile_flush(rs_profiler *p, int64_t step, rs_error *err) {
    if (!p)
        return RS_OK;
    rs_group *world = p->grid->world;
    if (p->product_seconds > 0)
        record(p, (rs_time_span){.end = p->product_seconds, .chunk = -1, .is_total = true},
               "products", "");
    p->product_seconds = 0;
    rs_status status = p->is_out_of_memory ? rs_out_of_memory(err) : RS_OK;
    if (world->rank != 0)
        send_spans_to_first(p, world->rank);
    for (int rank = 0; world->rank == 0 && rank < world->size; rank++) {
        rs_arena scratch = {0};
        if (rank != 0)
            send_spans_to_first(p, rank);
        if (status == RS_OK)
            status = write_spans(p, step, rank, &scratch, err);
        rs_arena_free(&scratch);
    }
    p->spans.count = 0;
    return rs_agree(world, status, err);
}

/* ---- Opening. ---- */

static rs_status open_files(rs_profiler *p, const rs_train_options *o, int64_t steps_taken,
                            rs_error *err) {
    if (o->timers) {
        const char *folder;
        RS_TRY(rs_run_folder_of_logs(&folder, o->output, &p->arena, err));
        RS_TRY(rs_arena_printf(&p->timers.path, &p->arena, err, "%s/timers.jsonl", folder));
        RS_TRY(rs_stream_resume(&p->timers, steps_taken, &p->arena, err));
    }
    if (!o->trace)
        return RS_OK;
    p->trace.path = o->trace;
    RS_TRY(rs_stream_check_start(o->trace, "[{\"ph\":", err));
    RS_TRY(rs_stream_open(&p->trace, "we", &p->arena, err));
    const rs_grid *grid = p->grid;
    rs_text events = {.arena = &p->arena};
    for (int rank = 0; rank < grid->world->size; rank++) {
        rs_label label;
        snprintf(label.text, sizeof label.text, "rank %d, stage %d", rank,
                 rank / grid->tp->size % grid->pp->size);
        rs_trace_rank(&events, rank, label.text);
    }
    if (events.bytes)
        events.bytes[0] = '['; /* the first event needs no comma */
    return extend_trace(&p->trace, &events, err);
}

static void close_profile(void *profile) {
    rs_arena_free(&((rs_profiler *)profile)->arena);
}

static rs_status new_profile(rs_profiler **out, rs_profiler fields, const rs_train_options *options,
                             int64_t steps_taken, rs_arena *arena, rs_error *err) {
    RS_NEW(*out, 1, arena, err);
    **out = fields;
    pthread_mutex_init(&(*out)->lock, NULL);
    RS_TRY(rs_arena_defer(arena, close_profile, *out, err));
    return fields.grid->world->rank == 0 ? open_files(*out, options, steps_taken, err) : RS_OK;
}

/* When the first rank began to connect. Only the wall clock is common to all hosts. */
static double common_origin(rs_group *world) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double ahead = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec - rs_seconds();
    double origin = (world->size > 1 ? world->connect_begin : rs_seconds()) + ahead;
    rs_broadcast_bytes(world, &origin, sizeof origin, 0);
    return origin - ahead;
}

rs_status rs_profile_open(rs_profiler **out, const rs_train_options *options, const rs_grid *grid,
                          rs_device *device, int64_t steps_taken, rs_arena *arena, rs_error *err) {
    rs_group *world = grid->world;
    *out = NULL;
    if (!options->timers && !options->trace)
        return RS_OK;
    rs_profiler fields = {.grid = grid, .device = device, .origin = common_origin(world)};
    RS_TRY(rs_agree(world, new_profile(out, fields, options, steps_taken, arena, err), err));
    if (!*out || world->size == 1)
        return RS_OK;
    world->watch->listener = *out;
    world->watch->ran = collective_ran;

    rs_profiler *p = *out;
    const rs_group *groups[] = {
        grid->world,    grid->tp, grid->pp, grid->ends,
        grid->sharding, grid->dp, grid->ep, grid->replicas == grid->dp ? NULL : grid->replicas};
    for (size_t i = 0; i < RS_COUNT(groups); i++) {
        const rs_group *g = groups[i];
        if (g && g->size > 1)
            record(p,
                   (rs_time_span){
                       .name = "", .begin = g->connect_begin, .end = g->connect_end, .chunk = -1},
                   "connect", g->name);
    }
    return rs_profile_flush(*out, steps_taken, err);
}
