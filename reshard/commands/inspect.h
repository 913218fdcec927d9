/* Saying what a catalog holds. */
#ifndef RS_COMMANDS_INSPECT_H
#define RS_COMMANDS_INSPECT_H

#include "command.h"

/* Adds to both forms of the report. */
void rs_report_catalog(rs_command *command, const rs_catalog *catalog, bool lists_tensors);

#endif
