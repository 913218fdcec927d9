/* All formats, and opening a checkpoint of any of them. */
#ifndef RS_REGISTRY_REGISTRY_H
#define RS_REGISTRY_REGISTRY_H

#include "checkpoint/format.h"
#include "registry/strategy_option.h"

/* Ends with NULL. Detection takes the first whose probe answers. */
extern const rs_format *const rs_formats[];

/* Fails with the list of formats. */
rs_status rs_format_named(const rs_format **out, const char *name, rs_error *err);

/* Refuses an option that neither of the named formats declares. The second may be NULL. */
rs_status rs_refuse_foreign_options(const rs_given_options *given, const char *name,
                                    const char *other_name, rs_error *err);

/* Makes the indexed and checked metadata of a checkpoint, of a run folder's newest one, or
 * of the one in a download cache. Reads headers only, and checks our checksums of them. The arena
 * owns the result. After a failure it is NULL, or has only the files met so far. */
rs_status rs_metadata_open(rs_metadata **out, const char *path, const rs_open_options *options,
                           rs_disk *disk, rs_arena *arena, rs_error *err);

/* Opens the checkpoint that a file would make if its folder had no other weights. Gives NULL if
 * that is in no known format, as one file of several is. */
rs_status rs_metadata_open_alone(rs_metadata **out, const char *file_path,
                                 const rs_open_options *options, rs_disk *disk, rs_arena *arena,
                                 rs_error *err);

/* For rs_commit.marker_order. */
int rs_marker_order(const char *name);

/* Whether a path looks like a checkpoint, complete or not. */
rs_status rs_is_checkpoint(bool *out, const char *path, rs_disk *disk, rs_arena *arena,
                           rs_error *err);

#endif
