/* What follows from the options, and the combinations that are refused. */
#ifndef RS_TRAIN_SETTINGS_H
#define RS_TRAIN_SETTINGS_H

#include "options.h"
#include "tensor/topology.h"

/* `ranks` is the size of the job that a launcher started, or 0. */
rs_status rs_resolve_topology(rs_topology *out, const rs_train_options *options, int ranks,
                              rs_error *err);
void rs_resolve_threads(rs_train_options *options, int ranks_on_host);
/* Whether --debug-hang or PADDLE_DEBUG_HANG is set, which may differ between ranks. */
bool rs_debugs_hangs(const rs_train_options *options);
/* Fills in what depends on other options, after the checkpoint's options are inherited. */
rs_status rs_resolve_options(rs_train_options *options, const rs_topology *topology, rs_error *err);

/* For --evaluate: the first refuses what it cannot do, and notes options that it has no use for.
 * The second fills in its own defaults. */
rs_status rs_check_evaluation(rs_train_options *options, int ranks, rs_arena *arena, rs_error *err);
rs_status rs_resolve_evaluation(rs_train_options *options, bool has_experts, rs_error *err);

#endif
