/* The copies of the embedding and the head that an optional stack, such as MTP's, stores. They are
 * tied in a job, but a fine-tune that was given its base model's MTP layer has two of each. */
#ifndef RS_FAMILY_COPIES_H
#define RS_FAMILY_COPIES_H

#include "family/binder.h"

/* If a stored copy is seen to differ from its original, this adds all stored copies to the config's
 * RS_UNTIED_WEIGHTS, and the parameters must be made again. A copy of another shape sets the
 * model's misfit instead. Only samples are compared here; a conversion compares all of what stays
 * tied. */
rs_status rs_untie_copies(bool *has_untied, rs_metadata *metadata, const rs_stored_tensors *stored,
                          rs_notes *notes, rs_error *err);

#endif
