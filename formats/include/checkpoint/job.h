/* --args: the new job's own file completes the request. The format whose jobs have such files
 * reads it with these helpers. An option always wins over the file, and the report says so. */
#ifndef RS_CHECKPOINT_JOB_H
#define RS_CHECKPOINT_JOB_H

#include "checkpoint/plan.h"

#define RS_MOST_SAMPLES (INT64_C(1) << 30) /* in a batch */

typedef struct rs_job_reader {
    rs_request *request; /* the options, with job.path and job.file; gains what the file says */
    const char *format;  /* as the options name it, or NULL; then the one that the job loads */
    const rs_metadata *source;
    bool has_like; /* so what the file leaves open has an answer */
    rs_notes *notes;
    rs_arena *arena;
    rs_error *err;
} rs_job_reader;

/* Reads YAML if the name ends in .yaml or .yml, and otherwise JSON. */
rs_status rs_job_load(json_object **out, const char *path, rs_disk *disk, rs_arena *arena,
                      rs_error *err);

/* Whether the job will load optimizer state, which is laid out for its ranks. */
bool rs_job_resumes(const rs_job_reader *r);

/* Values of the file under `key`, which errors name. NULL leaves `out` as it is, and so does a
 * count of 0 or -1. Numbers may be quoted. */
rs_status rs_job_count(int64_t *out, const rs_job_reader *r, const char *key,
                       const json_object *value, int64_t most);
rs_status rs_job_switch(bool *out, const rs_job_reader *r, const char *key,
                        const json_object *value);
rs_status rs_job_setting(rs_setting *out, const rs_job_reader *r, const char *key,
                         const json_object *value);

/* Tells the user that an option contradicts the file. */
rs_status rs_job_note_override(const rs_job_reader *r, const char *option);
/* Sets a field of the request in which 0 is unset, unless the option has set it. */
rs_status rs_job_take(int *field, const rs_job_reader *r, const char *option, int value);
/* The same for the weights' type, which is only asked for if the source has another. */
rs_status rs_job_take_dtype(const rs_job_reader *r, rs_dtype dtype);
/* Fills in the settings that the source lacks from job.settings, and reports those that differ.
 * `outcome` completes that sentence. */
rs_status rs_job_take_settings(const rs_job_reader *r, const char *outcome);
/* Reports an optimizer whose state is not Adam's. The name may be NULL. */
rs_status rs_job_check_optimizer(const rs_job_reader *r, const char *name);

/* For a writer, which gives the run's global batch and micro-batch, each 0 if unknown. Reports a
 * file whose global batch on so many data ranks is another. The file's micro-batch replaces the
 * run's, and so does its global batch where the run records none. */
rs_status rs_job_adopt_batch(int64_t *global, int64_t *micro, rs_plan *target, int64_t ranks,
                             rs_error *err);

#endif
