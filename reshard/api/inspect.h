/* Saying what the metadata holds. */
#ifndef RS_API_INSPECT_H
#define RS_API_INSPECT_H

#include "command.h"

/* These add to both forms of the report. */
void rs_report_metadata(rs_command *command, const rs_metadata *metadata);
void rs_report_tensors(rs_command *command, const rs_model *model);

#endif
