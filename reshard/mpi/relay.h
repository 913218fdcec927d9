/* The relay of an MPI job. A process has one. */
#ifndef RS_MPI_RELAY_H
#define RS_MPI_RELAY_H

#include "engine/team.h"

rs_status rs_mpi_relay_join(rs_relay **out, rs_error *err);
/* Waits for all ranks. Call it even if joining failed. */
void rs_mpi_relay_leave(void);

#endif
