/* The files beside a checkpoint's tensors: what each is, and where it travels. source.h and
 * plan.h declare what readers and writers call. */
#ifndef RS_CHECKPOINT_ATTACHMENTS_H
#define RS_CHECKPOINT_ATTACHMENTS_H

#include "checkpoint/source.h"

/* What a description says of each attachment. */
void rs_attachments_to_json(rs_json_writer *json, const char *key, const rs_metadata *metadata);
/* Takes what that member, which may be NULL, says of one. Returns whether it says anything. */
bool rs_attachment_from_json(rs_attachment *attachment, const json_object *described);

/* All its bytes, checked against their checksums, and followed by a NUL. */
rs_status rs_attachment_read(const char **out, const rs_attachment *attachment, rs_arena *arena,
                             rs_error *err);

/* Whether its name shows weights that the parameters lack: a sub-module's, or a second model's. */
bool rs_attachment_has_weights(const rs_attachment *attachment);

/* Whether users may change or remove a file without harm to the state: a tokenizer, a README. */
bool rs_is_editable(const rs_source *source, const char *name);

#endif
