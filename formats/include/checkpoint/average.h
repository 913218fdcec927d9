/* Weights that are averages: of several checkpoints, or over the steps of one run. */
#ifndef RS_CHECKPOINT_AVERAGE_H
#define RS_CHECKPOINT_AVERAGE_H

#include "tensor/metadata.h"
#include "tensor/notes.h"

typedef RS_ARRAY(const rs_metadata *) rs_checkpoints;

/* The first source, with the mean of all sources' masters as its weights. Of `factors`
 * (sources), at least one is above 0. Refuses sources of different models. */
rs_status rs_average_sources(const rs_metadata **out, const rs_checkpoints *sources,
                             const double *factors, rs_notes *notes, rs_error *err);

/* Replaces a source by one whose weights are its moving averages (EMA). */
rs_status rs_take_ema(const rs_metadata **source, rs_notes *notes, rs_error *err);
/* Tells of a moving average that an export of the weights leaves out. A job usually evaluates with
 * it, and Lightning saves it as its state_dict. */
rs_status rs_note_ema_left(const rs_metadata *source, rs_notes *notes, rs_error *err);

#endif
