#include "devices.h"

#include "cpu/cpu.h"

rs_status rs_device_open(rs_device **out, const rs_options *options, const rs_world *world,
                         rs_arena *arena, rs_error *err) {
    (void)world;
    if (options->device != RS_ON_CPU)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "the trainer has no CUDA back end yet; use --device cpu");
    return rs_cpu_open(out, options->kernels, (int)options->threads, arena, err);
}

rs_status rs_group_for_device(rs_group **group, rs_device *device, rs_arena *arena, rs_error *err) {
    (void)arena;
    if (device->is_host || (*group)->size == 1)
        return RS_OK;
    return rs_fail(err, RS_EUNSUPPORTED, "no transport carries the memory of %s", device->name);
}
