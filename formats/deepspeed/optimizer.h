/* What the readers of DeepSpeed's optimizer state share: the job's settings, groups and steps. */
#ifndef RS_DEEPSPEED_OPTIMIZER_H
#define RS_DEEPSPEED_OPTIMIZER_H

#include "deepspeed.h"

/* A member of the "zero_optimization" in the job's config, or NULL. */
const rs_py *rs_zero_setting(const rs_zero_reader *r, const char *key);
bool rs_zero_has_muon(const rs_py *groups);
bool rs_zero_offloads_optimizer(const rs_zero_reader *r);

/* Reads the stage, the settings that shape the flat buffers, the scaler and the groups. The bf16
 * optimizer records no stage, and ignores round_robin_gradients. */
rs_status rs_zero_read_settings(rs_zero_reader *r, const rs_torch_archive *archive,
                                const rs_py *state, const rs_py *groups);

/* An optimizer counts steps for each buffer. Apex's counts for each group instead, and other
 * optimizers save a group's count as they loaded it, so it may be stale. Counts that differ within
 * a file are no damage, and are taken from the first file. */
rs_status rs_zero_read_steps(rs_zero_reader *r, const rs_torch_archive *archive,
                             const rs_py *states, const rs_py *groups);

/* In stage 3 the masters are the only weights, so their files must be of one step even when the
 * optimizer is skipped. An optimizer without a usable count gives no evidence. */
rs_status rs_zero_check_masters_step(rs_zero_reader *r, const rs_torch_archive *archive,
                                     const rs_py *inner);

/* Fails because of the entry `key`, of which `why` says the rest. */
rs_status rs_zero_refuse_optimizer(const rs_zero_reader *r, const rs_torch_archive *archive,
                                   const char *key, const char *why);

/* A buffer has only tensors and its count of steps. Unless some are Muon's, all have the same. */
rs_status rs_zero_check_states(const rs_zero_reader *r, const rs_torch_archive *archive,
                               const rs_py *optimizer, size_t buffers);

#endif
