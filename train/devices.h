/* What differs between --device cpu and --device cuda. */
#ifndef RS_TRAIN_DEVICES_H
#define RS_TRAIN_DEVICES_H

#include "comm/world.h"
#include "options.h"

rs_status rs_device_open(rs_device **out, const rs_train_options *options, const rs_world *world,
                         rs_arena *arena, rs_error *err);
/* Collective over a group for host memory: replaces it with one that carries the device's. */
rs_status rs_group_for_device(rs_group **group, rs_device *device, rs_arena *arena, rs_error *err);

#endif
