/* Linked before the libraries, these keep oneDNN and MPI out of the programs of `./run gpu --pack`.
 * Where the CPU would use oneDNN, it then has its references. */
#include "comm/world.h"
#include "kernels/cpu/internal.h"

rs_status rs_cpu_use_onednn(rs_device *device, rs_arena *arena, rs_error *err) {
    (void)arena;
    (void)err;
    rs_cpu_use_reference(device);
    return RS_OK;
}

rs_status rs_mpi_join(rs_world *out, rs_arena *arena, rs_error *err) {
    (void)out;
    (void)arena;
    return rs_fail(err, RS_EUNSUPPORTED, "this copy was packed without MPI, and runs one rank");
}
