/* The summary that is printed before the first step. */
#include "log/console.h"
#include "trainer.h"

static void report_memory(const rs_train_context *t) {
    rs_group *world = t->world.group;
    for (int rank = 0; rank < world->size; rank++) {
        uint64_t bytes[RS_PURPOSES + 1] = {[RS_PURPOSES] = t->bytes_loaded};
        memcpy(bytes, t->state.bytes, sizeof t->state.bytes);
        rs_broadcast_bytes(world, bytes, sizeof bytes, rank);
        uint64_t total = 0;
        for (int purpose = 0; purpose < RS_PURPOSES; purpose++)
            total += bytes[purpose];
        rs_print_status(world, "rank %d holds %s%s; in bytes: weights %" PRIu64 ",", rank,
                        t->state.releases_gradients ? "at most " : "", rs_bytes_label(total).text,
                        bytes[RS_FOR_WEIGHTS]);
        rs_print_status(world, "  gradients %" PRIu64 ", optimizer %" PRIu64 ",",
                        bytes[RS_FOR_GRADIENTS], bytes[RS_FOR_OPTIMIZER]);
        rs_print_status(world, "  activations %" PRIu64 ", staging %" PRIu64 "; loaded %" PRIu64,
                        bytes[RS_FOR_ACTIVATIONS], bytes[RS_FOR_STAGING], bytes[RS_PURPOSES]);
    }
}

void rs_train_report(const rs_train_context *t) {
    const rs_train_options *o = t->options;
    uint64_t parameters = 0;
    RS_EACH (param, t->model.params)
        parameters += rs_shape_elements(&param->shape);
    rs_print_status(t->world.group, "%" PRIu64 " parameters in %s on %s", parameters,
                    rs_dtype_name(t->state.dtype), rs_topology_label(&t->layout.topology).text);
    rs_print_status(t->world.group, "%s kernels on %" PRId64 " thread%s a rank",
                    t->state.device->name, o->threads, o->threads == 1 ? "" : "s");
    if (o->exact)
        rs_print_status(t->world.group, "exact, with grain %" PRId64 " on %s", o->grain,
                        t->device->arithmetic);

    rs_print_status(t->world.group,
                    "%" PRIu64 " samples of %" PRId64 " tokens; %" PRId64
                    " in a step, up to %" PRId64 " in a pass",
                    t->data.samples, o->seq_len, o->global_batch, o->micro_batch);
    int64_t batch = rs_batch_size(o, t->done.steps);
    rs_pipeline pipeline = rs_runner_pipeline(&t->stepper.runner, batch);
    if (batch != o->global_batch)
        rs_print_status(t->world.group, "the batch rises from %" PRId64 " until step %" PRId64,
                        batch, o->ramp_steps + 1);
    if (pipeline.stages > 1)
        rs_print_status(t->world.group, "the schedule is %s, of %d micro-batch%s%s",
                        rs_schedule_name(pipeline), pipeline.micro_batches,
                        pipeline.micro_batches == 1 ? "" : "es",
                        o->batch_p2p ? "" : ", with unbatched transfers");
    report_memory(t);
}
