/* Merging LoRA adapters into their base model. */
#ifndef RS_CHECKPOINT_MERGE_H
#define RS_CHECKPOINT_MERGE_H

#include "tensor/metadata.h"
#include "tensor/notes.h"

typedef struct rs_merge {
    const rs_metadata *base; /* NULL if the source holds its own */
    rs_dtype dtype;          /* that the weights will be cast to, or RS_NO_DTYPE */
    const char *rules_path;  /* or NULL */
    rs_disk *disk;
    rs_notes *notes;
} rs_merge;

/* Replaces a source with adapters by the tuned model: the base, with the adapters merged in and
 * with whatever else the job has saved, such as PEFT's modules_to_save. */
rs_status rs_merge_adapters(const rs_metadata **source, const rs_merge *merge, rs_error *err);

/* The file of PEFT's adapters in a folder that was read for the model beside it, or NULL.
 * transformers applies them as it loads that model. */
const rs_attachment *rs_unread_adapters(const rs_metadata *metadata);

#endif
