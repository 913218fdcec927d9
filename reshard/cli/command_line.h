/* The command line that reshard and reshard-mpi share. */
#ifndef RESHARD_CLI_COMMAND_LINE_H
#define RESHARD_CLI_COMMAND_LINE_H

#include "reshard.h"

typedef rs_status converter(rs_report **out, const char *source, const char *destination,
                            const rs_options *options, rs_error *err);

/* Returns the exit status. `convert` is rs_convert, or stands in for it. */
int run_command_line(int argc, char **argv, converter *convert);

#endif
