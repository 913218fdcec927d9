/* The transport of an MPI job. A process has one. */
#ifndef RS_MPI_TRANSPORT_H
#define RS_MPI_TRANSPORT_H

#include "engine/process_group.h"

rs_status rs_mpi_init(rs_transport **out, rs_error *err);
/* Waits for all ranks. Call it even if joining failed. */
void rs_mpi_finalize(void);

#endif
