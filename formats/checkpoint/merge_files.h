#ifndef RS_CHECKPOINT_MERGE_FILES_H
#define RS_CHECKPOINT_MERGE_FILES_H

#include "checkpoint/merge.h"

/* Refuses a base whose folder has adapters that are not the job's. */
rs_status rs_merge_check_files(const rs_metadata *job, const rs_metadata *base, rs_error *err);
/* Gives the tuned model its attachments and extra states. The job's files come first. */
rs_status rs_merge_files(rs_metadata *tuned, const rs_metadata *job, const rs_merge *merge,
                         rs_error *err);

#endif
