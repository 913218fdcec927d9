/* Where the ranks' time goes: the spans behind --timers and --trace. Every function but the first
 * takes NULL for a run that asks for neither, and then does nothing. */
#ifndef RS_TRAIN_LOG_PROFILE_H
#define RS_TRAIN_LOG_PROFILE_H

#include "options.h"
#include "parallel/grid.h"

typedef struct rs_profiler rs_profiler;

/* Hooks into the overlapped collectives, and records the time that each group took to connect under
 * step `steps_taken`. Collective. */
rs_status rs_profile_open(rs_profiler **out, const rs_train_options *options, const rs_grid *grid,
                          rs_device *device, int64_t steps_taken, rs_arena *arena, rs_error *err);

/* Waits for the device, and gives the time at which a span begins. */
double rs_profile_clock(rs_profiler *profile);
/* Both wait for the device, and end a span. */
void rs_profile_add(rs_profiler *profile, const char *name, double begin);
void rs_profile_add_pass(rs_profiler *profile, const char *name, double begin, int chunk,
                         int micro_batch);

/* The same for a matrix product, of which only the step's total is kept. Only a CPU's are timed,
 * since waiting for each would leave a GPU idle. */
double rs_profile_product_clock(const rs_profiler *profile);
void rs_profile_add_product(rs_profiler *profile, double begin);

/* Writes the spans of all ranks as those of a step, and forgets them. Collective. */
rs_status rs_profile_flush(rs_profiler *profile, int64_t step, rs_error *err);

#endif
