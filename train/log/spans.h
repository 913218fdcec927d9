/* The two files that are made of the ranks' spans. */
#ifndef RS_TRAIN_LOG_SPANS_H
#define RS_TRAIN_LOG_SPANS_H

#include "store/json.h"

/* Plain data, which travels between ranks. */
typedef struct rs_time_span {
    char name[64];
    double begin; /* in seconds since the run began */
    double end;
    uint64_t bytes;  /* not 0 for a collective that ran beside the computation */
    int chunk;       /* -1 unless it is a pass */
    int micro_batch; /* of a pass */
    bool is_total;   /* of many, so it has no place in a trace */
} rs_time_span;

typedef RS_ARRAY(rs_time_span) rs_time_spans;

/* One rank's line of timers.jsonl: the milliseconds under each name. */
void rs_timers_line(rs_text *text, const rs_time_spans *spans, int64_t step, int rank);
/* Both give events of the Trace Event Format, each after a comma. */
void rs_trace_rank(rs_text *text, int rank, const char *label);
void rs_trace_spans(rs_text *text, const rs_time_spans *spans, int64_t step, int rank);

#endif
