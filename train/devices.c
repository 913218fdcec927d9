#include "devices.h"

#include "cpu/cpu.h"

#ifdef RS_HAVE_CUDA
#include "comm/nccl_group.h"
#include "cuda/gpu.h"

/* A launcher may show each rank only its own GPU. */
static rs_status open_gpu(rs_device **out, const rs_train_options *options, const rs_world *world,
                          rs_arena *arena, rs_error *err) {
    int count;
    if (rs_gpu_count(&count, err) != RS_OK)
        return rs_advise(err, "; use --device cpu");
    bool sees_only_own = count == 1 && !rs_launched_itself();
    if (count < world->ranks_on_host && !sees_only_own)
        return rs_fail(err, RS_EUSAGE,
                       "this host has %d ranks and %d GPU%s, but each rank needs its own",
                       world->ranks_on_host, count, count == 1 ? "" : "s");
    return rs_gpu_open(out, sees_only_own ? 0 : world->rank_on_host, options->tf32, arena, err);
}
#endif

rs_status rs_device_open(rs_device **out, const rs_train_options *options, const rs_world *world,
                         rs_arena *arena, rs_error *err) {
    if (options->device == RS_DEVICE_CPU)
        return rs_cpu_open(out, options->kernels, (int)options->threads, arena, err);
#ifdef RS_HAVE_CUDA
    return open_gpu(out, options, world, arena, err);
#else
    (void)world;
    return rs_fail(err, RS_EUNSUPPORTED,
                   "no GPU was found: this program was built without CUDA; use --device cpu");
#endif
}

rs_status rs_group_for_device(rs_group **group, rs_device *device, rs_arena *arena, rs_error *err) {
    if (device->is_host || (*group)->size == 1)
        return RS_OK;
#ifdef RS_HAVE_CUDA
    return rs_nccl_group_new(group, *group, device, arena, err);
#else
    (void)arena;
    return rs_fail(err, RS_EUNSUPPORTED, "no transport carries the memory of %s", device->name);
#endif
}
