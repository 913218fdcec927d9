/* Which files are a checkpoint's own, and so may be deleted with it. */
#ifndef RS_REGISTRY_OWNERSHIP_H
#define RS_REGISTRY_OWNERSHIP_H

#include "store/file.h"

typedef struct rs_ownership {
    /* Files and folders inside it that are not provably its own, by their relative names. */
    rs_names foreign;
    /* Why nothing there is known to be a checkpoint, or NULL if something is. */
    const char *doubt;
} rs_ownership;

/* A folder with a reshard.json owns the files listed there that are as they were written, and those
 * of its tensor files that are merely damaged. Any other checkpoint owns what its reader takes, and
 * what frameworks write at every save; not a tokenizer, nor any unknown file. `path` must
 * exist. No file is left open. */
rs_status rs_ownership_find(rs_ownership *out, const char *path, const rs_io *io, rs_arena *arena,
                            rs_error *err);

#endif
