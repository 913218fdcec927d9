/* reshard.json, which every folder that we write gets last. docs/formats/native.md specifies it. */
#ifndef RS_REGISTRY_MANIFEST_H
#define RS_REGISTRY_MANIFEST_H

#include "checkpoint/format.h"

#define RS_MANIFEST_NAME "reshard.json"

/* The manifest of a target whose files are written. */
void rs_manifest_format(rs_text *text, const rs_plan *target, const rs_format *format);

/* If the source has a manifest: checks it, opens the files that it lists with their checksums,
 * and checks all of their bytes that are not tensor data. */
rs_status rs_manifest_load(rs_source *source, rs_error *err);

#endif
