/* Opening one folder or file, for run_folder.c. */
#ifndef RS_REGISTRY_OPEN_H
#define RS_REGISTRY_OPEN_H

#include "registry/registry.h"

/* Lists or opens `path`, and gives the source new metadata. Its disk and options must be set.
 */
rs_status rs_source_begin(rs_source *source, const char *path, rs_arena *arena, rs_error *err);
/* rs_source_begin, then all that rs_metadata_open does for a checkpoint. If the path holds no known
 * format, the metadata's format stays NULL. */
rs_status rs_source_read(rs_source *source, const char *path, rs_arena *arena, rs_error *err);
/* Looks at a path relative to the source's folder. One that may not be looked at is not found. */
rs_status rs_source_stat(bool *out, struct stat *status, const rs_source *source, const char *name,
                         rs_error *err);
rs_status rs_source_fail_unknown(const rs_source *source, rs_status status, rs_error *err);

#endif
