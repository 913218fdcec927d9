/* Whether the other files of weights in a source's folder, such as an older format of the same
 * model, are copies of the weights that are converted. */
#ifndef RS_ENGINE_WEIGHT_COPIES_H
#define RS_ENGINE_WEIGHT_COPIES_H

#include "engine/conversion.h"

/* Refuses a planned conversion that leaves behind such a file with other values, unless --drop
 * accepts that. It reads both sides whole. A file in no known format cannot be compared.
 * `rules_path` may be NULL. */
rs_status rs_compare_weight_copies(rs_conversion *conversion, const char *rules_path, rs_disk *disk,
                                   const rs_resources *resources, rs_error *err);

#endif
