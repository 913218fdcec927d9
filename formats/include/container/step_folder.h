/* The folder of one step, which a pointer file beside it names. */
#ifndef RS_CONTAINER_STEP_FOLDER_H
#define RS_CONTAINER_STEP_FOLDER_H

#include "checkpoint/source.h"
#include "container/torch_save.h"

typedef struct rs_step_folder {
    rs_source *source;
    const char *prefix; /* "global_step3/", or "" if the source is that folder */
    rs_names names;
} rs_step_folder;

/* The text of a pointer file, without the white space after it. */
rs_status rs_read_pointer(const char **out, rs_source *source, const char *name, rs_error *err);
/* `name` is NULL for the source's own folder. */
rs_status rs_step_folder_enter(rs_step_folder *out, rs_source *source, const char *name,
                               rs_error *err);
rs_status rs_step_folder_use(size_t *file, const rs_step_folder *folder, const char *name,
                             rs_error *err);
rs_status rs_step_folder_load(rs_torch_archive *out, const rs_step_folder *folder, const char *name,
                              rs_arena *scratch, rs_error *err);

#endif
