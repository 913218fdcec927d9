/* What --force may delete: a checkpoint's own files, and nothing that is being read. */
#ifndef RS_ENGINE_REPLACE_H
#define RS_ENGINE_REPLACE_H

#include "store/commit.h"
#include "tensor/metadata.h"

/* A commit's guard: refuses a destination that holds anything but a checkpoint's own files. */
rs_status rs_guard_foreign_files(const rs_commit *commit, rs_error *err);

/* Makes that check before any work, and refuses a destination that the source links into. */
rs_status rs_check_replaceable(const char *destination, const rs_metadata *source, rs_disk *disk,
                               rs_arena *arena, rs_error *err);

#endif
