/* What may be written over. These checks change nothing. */
#ifndef RS_ENGINE_DESTINATION_H
#define RS_ENGINE_DESTINATION_H

#include "engine/commit.h"

/* Refuses a DST.partial that reshard did not make. */
rs_status rs_destination_check_partial(const rs_commit *commit, rs_error *err);

/* Whether nothing is there, or an empty folder. */
rs_status rs_destination_is_vacant(bool *out, const rs_commit *commit, rs_error *err);

/* Refuses a destination that cannot be renamed, or whose replacement would lose anything but a
 * checkpoint that was given up. */
rs_status rs_destination_check(const rs_commit *commit, rs_error *err);

#endif
