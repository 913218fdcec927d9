/* An optimizer may keep, in place of the fp32 master of a bf16 weight, only the 16 bits that the
 * weight lacks. The weight is then the master rounded half away from zero, and
 *     master's bits = (weight's bits << 16) + remainder,  with the remainder signed.
 * Metadata with `holds_remainders` stores these in the master's slot: as int16, or as the same
 * whole numbers in fp32. Everything but its files sees true masters. */
#ifndef RS_TENSOR_REMAINDERS_H
#define RS_TENSOR_REMAINDERS_H

#include "tensor/derived.h"

/* Whether a parameter is one whose master can be stored so. */
static inline bool rs_param_takes_remainder(const rs_param *param) {
    return param->slots[RS_WEIGHT].dtype == RS_BF16 && rs_param_has_tensor(param, RS_MASTER);
}

/* For a checked source: derives its masters, if it holds remainders. */
rs_status rs_metadata_join_remainders(rs_metadata *metadata, rs_error *err);
/* Replaces `source` by metadata with the weights and remainders, in fp32, that `target` stores, if
 * it holds remainders. */
rs_status rs_metadata_split_masters(const rs_metadata **source, rs_metadata *target, rs_error *err);

#endif
