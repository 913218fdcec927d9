/* The command line that reshard and reshard-mpi share. */
#ifndef RESHARD_CLI_COMMAND_LINE_H
#define RESHARD_CLI_COMMAND_LINE_H

#include "reshard.h"

/* How several processes run one command together. */
typedef struct sharing {
    void (*join)(rs_options *options);
    rs_status (*agree)(rs_status own, rs_error *err); /* on the outcome */
} sharing;

bool is_shared_command(const char *name);
/* Returns the exit status. `together` is NULL for a process that works alone. */
int run_command_line(int argc, char **argv, const sharing *together);

#endif
