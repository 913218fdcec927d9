/* Starting the ranks of a job, and joining them. */
#ifndef RS_TRAIN_COMM_WORLD_H
#define RS_TRAIN_COMM_WORLD_H

#include "comm/group.h"

/* Whether mpirun or srun started this process. */
bool rs_is_under_launcher(void);

/* Runs this program again on `ranks` ranks of this host, passes SIGTERM on to them as SIGUSR1, and
 * gives their exit status. */
rs_status rs_launch(int *exit_status, int ranks, char **argv, rs_arena *arena, rs_error *err);
/* Whether rs_launch started this rank. */
bool rs_launched_itself(void);
/* Makes such a rank die with its launcher. */
void rs_follow_launcher(void);

typedef struct rs_world {
    rs_group *group; /* all ranks, for host memory */
    int ranks_on_host;
    int rank_on_host;
} rs_world;

/* Freeing the arena leaves MPI, which all ranks must do. */
rs_status rs_mpi_join(rs_world *out, rs_arena *arena, rs_error *err);

#endif
