/* After a load's pass: checking the blocks that it has read in part, and that no file has changed.
 */
#ifndef RS_API_LOAD_CHECKS_H
#define RS_API_LOAD_CHECKS_H

#include "engine/load.h"
#include "job.h"

/* Collective. Returns only this rank's outcome, since the ranks divide the work. */
rs_status rs_check_load_together(rs_loader *loader, rs_peers *peers, rs_error *err);
/* Reads those blocks whole, but leaves out any above `largest_block` bytes. */
rs_status rs_check_load_alone(rs_loader *loader, uint64_t largest_block, rs_error *err);

#endif
