/* What the NCCL groups of a rank share: the library, a second stream, and a thread that ends the
 * run when NCCL fails or an operation outlasts its group's timeout.
 *
 * NCCL lets a communicator be aborted only if it is non-blocking, and while no thread is inside one
 * of its calls. So every call is made through RS_NCCL, under a lock that an abort takes for good.
 */
#ifndef RS_TRAIN_COMM_NCCL_LINK_H
#define RS_TRAIN_COMM_NCCL_LINK_H

#include "base/size.h"
#include "comm/group.h"
#include "cuda/gpu.h"

#include <nccl.h>

#define RS_INBOX_BYTES (64 * RS_MIB)

typedef struct rs_nccl_queue {
    cudaStream_t stream;
    void *inbox; /* RS_INBOX_BYTES on the device, once a group needs it */
} rs_nccl_queue;

typedef struct rs_nccl_link {
    rs_device *device;
    rs_nccl_queue compute_queue; /* the device's own stream */
    rs_nccl_queue overlap_queue; /* for started collectives */
    RS_FUNCTION(ncclGetUniqueId);
    RS_FUNCTION(ncclCommInitRankConfig);
    RS_FUNCTION(ncclCommFinalize);
    RS_FUNCTION(ncclCommDestroy);
    RS_FUNCTION(ncclCommAbort);
    RS_FUNCTION(ncclCommGetAsyncError);
    RS_FUNCTION(ncclGetErrorString);
    RS_FUNCTION(ncclGetLastError);
    RS_FUNCTION(ncclGroupStart);
    RS_FUNCTION(ncclGroupEnd);
    RS_FUNCTION(ncclSend);
    RS_FUNCTION(ncclRecv);
    RS_FUNCTION(ncclAllReduce);
    RS_FUNCTION(ncclReduce);
    RS_FUNCTION(ncclReduceScatter);
    RS_FUNCTION(ncclBroadcast);
    RS_FUNCTION(ncclAllGather);
} rs_nccl_link;

typedef struct rs_nccl_group {
    rs_group group;
    rs_nccl_link *link;
    ncclComm_t comm;
    bool adds_in_order;
    cudaEvent_t may_start; /* on the device's stream */
    cudaEvent_t has_ended; /* after the last started collective */
    struct rs_nccl_group *next;
} rs_nccl_group;

/* The process's one link. The arena of the first call owns it. */
rs_status rs_nccl_link_open(rs_nccl_link **out, rs_device *device, rs_arena *arena, rs_error *err);
/* Collective: makes the group's communicator, which is watched until the arena is freed. */
rs_status rs_nccl_connect(rs_nccl_group *group, ncclUniqueId id, rs_arena *arena, rs_error *err);

/* These enclose the calls that put one operation on a stream. */
void rs_nccl_begin(const rs_nccl_group *group, const char *name);
void rs_nccl_end(const rs_nccl_group *group, cudaStream_t stream);

/* Makes one call, such as ncclGroupEnd(), and returns when NCCL has finished its part on the host.
 * After a failure, this and rs_nccl_check_cuda print it, abort the communicators and end the run.
 */
#define RS_NCCL(group, call) (rs_nccl_enter(), rs_nccl_leave(group, (group)->link->call))
void rs_nccl_enter(void);
void rs_nccl_leave(const rs_nccl_group *group, ncclResult_t outcome);
void rs_nccl_check_cuda(const rs_nccl_group *group, cudaError_t outcome);
/* For rs_group's `abort`. */
void rs_nccl_abort(const rs_group *group);

#endif
