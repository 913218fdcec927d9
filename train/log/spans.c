#include "log/spans.h"

#include <math.h>
#include <stdio.h>

enum {
    COMPUTATION,
    OVERLAPPED,
    TRACKS
};

static bool is_first_of_name(const rs_time_spans *spans, const rs_time_span *span) {
    const rs_time_span *first = spans->items;
    while (!rs_same(first->name, span->name))
        first++;
    return first == span;
}

static void end_line(rs_text *text) {
    if (text->size > 0 && text->bytes[text->size - 1] != '\n')
        rs_text_printf(text, "\n");
}

void rs_timers_line(rs_text *text, const rs_time_spans *spans, int64_t step, int rank) {
    rs_json_writer json = {.text = text};
    rs_json_begin_object(&json, NULL);
    rs_json_put_integer(&json, "step", step);
    rs_json_put_integer(&json, "rank", rank);
    RS_EACH (span, *spans) {
        if (!is_first_of_name(spans, span))
            continue;
        double seconds = 0;
        RS_EACH (other, *spans)
            if (rs_same(other->name, span->name))
                seconds += other->end - other->begin;
        rs_json_put_real(&json, span->name, round(1e6 * seconds) / 1e3);
    }
    rs_json_end_object(&json);
    end_line(text);
}

/* Leaves the event open. */
static rs_json_writer begin_event(rs_text *text, const char *phase, const char *name, int rank,
                                  int track) {
    rs_json_writer json = {.text = text};
    rs_text_printf(text, ",");
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "ph", phase);
    rs_json_put_string(&json, "name", name);
    rs_json_put_integer(&json, "pid", rank);
    rs_json_put_integer(&json, "tid", track);
    return json;
}

static void end_event_after_arguments(rs_json_writer *json) {
    rs_json_end_object(json);
    rs_json_end_object(json);
    end_line(json->text);
}

static void put_name(rs_text *text, const char *of_what, const char *name, int rank, int track) {
    rs_json_writer json = begin_event(text, "M", of_what, rank, track);
    rs_json_begin_object(&json, "args");
    rs_json_put_string(&json, "name", name);
    end_event_after_arguments(&json);
}

void rs_trace_rank(rs_text *text, int rank, const char *label) {
    static const char *const tracks[TRACKS] = {"computation", "overlapped"};
    put_name(text, "process_name", label, rank, 0);
    for (int track = 0; track < TRACKS; track++)
        put_name(text, "thread_name", tracks[track], rank, track);
}

/* F3b is the forward pass of micro-batch 3 through the second chunk. */
static rs_label short_name(const rs_time_span *span) {
    rs_label name;
    if (span->chunk < 0)
        snprintf(name.text, sizeof name.text, "%s", span->name);
    else
        snprintf(name.text, sizeof name.text, "%c%d%c", span->name[0] - 'a' + 'A',
                 span->micro_batch, 'a' + span->chunk % 26);
    return name;
}

/* Both ends are rounded to microseconds, so that spans still nest. */
void rs_trace_spans(rs_text *text, const rs_time_spans *spans, int64_t step, int rank) {
    RS_EACH (span, *spans) {
        if (span->is_total)
            continue;
        int track = span->bytes > 0 ? OVERLAPPED : COMPUTATION;
        rs_json_writer json = begin_event(text, "X", short_name(span).text, rank, track);
        rs_json_put_integer(&json, "ts", llround(1e6 * span->begin));
        rs_json_put_integer(&json, "dur", llround(1e6 * span->end) - llround(1e6 * span->begin));
        rs_json_begin_object(&json, "args");
        rs_json_put_integer(&json, "step", step);
        if (span->bytes > 0)
            rs_json_put_integer(&json, "bytes", (int64_t)span->bytes);
        end_event_after_arguments(&json);
    }
}
