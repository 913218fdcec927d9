/* The CPU as a training device. */
#ifndef RS_CPU_CPU_H
#define RS_CPU_CPU_H

#include "device/device.h"

/* The names of the kernel sets that this processor can run, fastest first, then NULL. The last is
 * "reference": plain loops in double precision, which define what the others must compute. */
const char *const *rs_cpu_kernel_sets(void);

/* `kernel_set` is NULL for the fastest. The arena owns the device. */
rs_status rs_cpu_open(rs_device **out, const char *kernel_set, int threads, rs_arena *arena,
                      rs_error *err);

#endif
