/* Every random number of a run is a function of the seed, its purpose and a logical position. So no
 * generator has state to save, and no draw depends on the topology. */
#ifndef RS_TRAIN_RANDOM_H
#define RS_TRAIN_RANDOM_H

#include "base/map.h"
#include "copy/matrix.h"

static inline uint64_t rs_random_key(uint64_t seed, const char *purpose, uint64_t index) {
    return rs_mix(rs_mix(rs_mix(seed) + rs_hash_name(purpose)) + index);
}

#endif
