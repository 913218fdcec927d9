/* The samples of each step, and how they are divided among data ranks and micro-batches. */
#ifndef RS_TRAIN_BATCH_H
#define RS_TRAIN_BATCH_H

#include "options.h"

typedef struct rs_global_batch {
    uint64_t step;     /* steps taken before it */
    uint64_t position; /* samples consumed before it */
    uint64_t samples;
} rs_global_batch;

/* The samples in the step after `steps_taken`. This never falls from one step to the next. */
int64_t rs_batch_size(const rs_train_options *options, int64_t steps_taken);
/* The first step after that one with a larger batch, or INT64_MAX. */
int64_t rs_next_larger_batch(const rs_train_options *options, int64_t steps_taken);
/* The samples that the first `steps_taken` steps consume. */
int64_t rs_samples_before(const rs_train_options *options, int64_t steps_taken);

/* Data ranks take consecutive ranges that differ by at most one sample. All make the same number
 * of passes, since passes communicate; a last one may be short or empty. */
typedef struct rs_batch_split {
    uint64_t data_rank;
    uint64_t data_ranks;
    uint64_t micro_batch;
} rs_batch_split;

typedef struct rs_samples {
    uint64_t first; /* in the batch */
    uint64_t count;
} rs_samples;

uint64_t rs_pass_count(rs_batch_split split, uint64_t samples);
rs_samples rs_pass_samples(rs_batch_split split, uint64_t samples, uint64_t pass);

#endif
