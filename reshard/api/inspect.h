/* Saying what a catalog holds. */
#ifndef RS_API_INSPECT_H
#define RS_API_INSPECT_H

#include "command.h"

/* These add to both forms of the report. */
void rs_report_catalog(rs_command *command, const rs_catalog *catalog);
void rs_report_tensors(rs_command *command, const rs_model *model);

#endif
