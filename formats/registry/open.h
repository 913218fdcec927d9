/* Opening one folder or file, and finding the saves in a run folder. */
#ifndef RS_REGISTRY_OPEN_H
#define RS_REGISTRY_OPEN_H

#include "registry/registry.h"
#include "registry/run_folder.h"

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
/* Adds to an error where below a folder Lightning keeps its saves. False if it is no such folder.
 */
bool rs_source_point_inside(const rs_source *source, rs_error *err);

/* In these, `run` is a folder after rs_source_begin, and saves come highest step first. */

/* The folders in which a framework keeps its steps, such as global_step100. */
rs_status rs_run_folder_step_folders(rs_run_entries *out, const rs_source *run, rs_error *err);
/* The saves that a job has named in its own way, such as epoch=1-step=20.ckpt. Refuses if the first
 * `count` are in doubt. A bare number, as in model_20.pt, may be a rank, so it counts only in what
 * the user has said to be a run folder. */
rs_status rs_run_folder_named_saves(rs_run_entries *out, rs_notes *notes, const rs_source *run,
                                    size_t count, bool takes_bare_numbers, rs_error *err);
/* Refuses a save beside a series of step folders, such as final, that is later than `oldest`, the
 * oldest wanted. One that tells no step is an export, and is only noted. */
rs_status rs_run_folder_check_others(rs_notes *notes, const rs_source *run,
                                     const rs_run_entries *saves, const rs_run_entry *oldest,
                                     rs_error *err);
/* Tells that saves are taken, although the run folder itself has a checkpoint. */
rs_status rs_run_folder_note_top(rs_notes *notes, const rs_source *run, rs_error *err);

#endif
