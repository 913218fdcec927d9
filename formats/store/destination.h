/* What may be written over. These checks change nothing. */
#ifndef RS_STORE_DESTINATION_H
#define RS_STORE_DESTINATION_H

#include "store/commit.h"

/* Refuses a DST.partial that reshard did not make. */
rs_status rs_destination_check_partial(const rs_commit *commit, rs_error *err);

/* Refuses a destination that cannot be renamed, that exists though `replaces` is not set, or
 * that the commit's guard protects. */
rs_status rs_destination_check(const rs_commit *commit, rs_error *err);

#endif
