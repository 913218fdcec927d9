/* What --exact asks of a run, and what it stores. docs/train/exact.md says why it holds. */
#ifndef RS_TRAIN_EXACT_H
#define RS_TRAIN_EXACT_H

#include "model/config.h"
#include "options.h"
#include "state.h"

/* Chooses the grain, which is 0 without --exact, and refuses options that --exact cannot honour. */
rs_status rs_exact_resolve(rs_train_options *options, const rs_config *config,
                           const rs_model *model, rs_error *err);
/* Refuses ranks that compute differently. Collective. */
rs_status rs_exact_check_ranks(const rs_state *state, rs_error *err);

/* Both keep the device's arithmetic as one member of the run's object. */
void rs_exact_to_json(rs_json_writer *json, const rs_train_options *options,
                      const rs_device *device);
/* Adds a notice if the run does not go on as it would have. */
rs_status rs_exact_resume(rs_train_options *options, const rs_device *device,
                          const json_object *run, rs_arena *arena, rs_error *err);

/* Limits the terms of a step's gradients, so that no sum of them can overflow. */
void rs_exact_begin_step(const rs_state *state, uint64_t tokens);
rs_status rs_exact_check_loss(const rs_state *state, double summed_loss, rs_error *err);

#endif
