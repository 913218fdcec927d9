/* The records of a TensorBoard event file. Each function appends whole records to a text. */
#ifndef RS_TRAIN_LOG_TENSORBOARD_H
#define RS_TRAIN_LOG_TENSORBOARD_H

#include "base/text.h"

/* The start of a file. TensorBoard forgets what earlier files say of `first_step` and later. */
void rs_tensorboard_begin(rs_text *out, int64_t first_step);
void rs_tensorboard_scalar(rs_text *out, int64_t step, const char *tag, double value);

#endif
