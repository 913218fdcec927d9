/* Groups over NCCL, for the memory of GPUs. */
#ifndef RS_TRAIN_COMM_NCCL_GROUP_H
#define RS_TRAIN_COMM_NCCL_GROUP_H

#include "comm/group.h"

/* Collective over `host`, whose members the new group has. It has been through a first collective,
 * so its connections exist. */
rs_status rs_nccl_group_new(rs_group **out, rs_group *host, rs_device *device, rs_arena *arena,
                            rs_error *err);

#endif
