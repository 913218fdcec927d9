/* What the names and the contents of a run's saves tell. */
#ifndef RS_REGISTRY_RUN_FOLDER_SAVES_H
#define RS_REGISTRY_RUN_FOLDER_SAVES_H

#include "open.h"
#include "store/folder.h"

/* Beside these words, a bare number tells which part of one save a file is, or which run's. */
#define RS_NO_STEPS "*rank* *shard* *part* *layer* *seed* *fold* *-of-*"
/* A job gives these to saves of its own run. Any other name may be that of another model. */
#define RS_LAST_SAVES "last.* last-v[0-9]*.*"
#define RS_OWN_SAVES RS_LAST_SAVES " latest.* final.* best.* on_exception.* hpc_ckpt_[0-9]*"
#define RS_NAME_EACH "; give the path of each checkpoint that you want"

/* The N of Lightning's -vN, or 0. */
int64_t rs_save_version(const char *name);
/* The number after a word for a step or, failing that, for an epoch. */
bool rs_save_labelled_step(int64_t *out, const char *name);
/* Whether two names differ only in numbers, such as steps and losses. */
bool rs_saves_are_named_alike(const char *a, const char *b);
/* The step that a checkpoint records, or RS_UNKNOWN. */
rs_status rs_save_step(int64_t *out, const char *path, const rs_source *run, rs_arena *scratch,
                       rs_error *err);
/* A save that is damaged or may not be read does not end a listing, but a failing disk does. */
bool rs_save_failure_is_fatal(rs_status status, const char *path);
/* The trainer_state.json of a folder inside the run folder. NULL if it is absent or unreadable. */
rs_status rs_save_trainer_state(json_object **out, const rs_source *run, const char *folder,
                                rs_arena *scratch, rs_error *err);

/* Lightning's saves, whatever their names: one for each step, and `all` of them. Refuses if the
 * first `count` may not be the newest of one run. */
rs_status rs_run_folder_lightning_saves(rs_run_entries *out, rs_run_entries *all,
                                        const rs_source *run, size_t count, rs_error *err);
/* Whether `top`, the checkpoint in the run folder itself, is taken in place of the newest save.
 * Refuses weights that seem to be from before that save. */
rs_status rs_run_folder_prefers_top(bool *out, rs_source *top, const rs_run_entries *saves,
                                    rs_error *err);

#endif
