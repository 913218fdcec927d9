/* The public API's save, as snapshots begin it. */
#ifndef RS_API_SAVE_H
#define RS_API_SAVE_H

#include "command.h"
#include "engine/job_source.h"
#include "job.h"

/* As rs_save_begin. If `described` is not NULL, it gives the model's config and family and the
 * job's topology, which then come neither from the contents nor from the options. */
rs_status rs_save_begin_described(rs_save **out, const char *destination,
                                  const rs_save_contents *contents, rs_peers peers,
                                  const rs_options *options, const rs_metadata *described,
                                  rs_error *err);

/* save_source.c. Collective: describes the memory of all ranks as a source. */
rs_status rs_save_describe(rs_metadata *source, const rs_save_contents *contents,
                           const rs_metadata *described, rs_peers *peers, rs_command *command);

#endif
