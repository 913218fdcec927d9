/* Leaves in DST.partial/new what `reshard synth CONFIG DST` has written before any tensor data: a
 * checkpoint of sparse files with real headers, however large the model. */
#include "driver.h"

static bool stop_at_once(void *state, uint64_t bytes_done, uint64_t bytes_total) {
    (void)state;
    (void)bytes_done;
    (void)bytes_total;
    return false;
}

static int keep(const rs_io *io, const char *path) {
    (void)io;
    (void)path;
    return 0;
}

int main(int argc, char **argv) {
    rs_options *options = parse_options(argc, argv);
    rs_io io = sparse_io();
    io.remove = keep;
    options->io = &io;
    rs_options_set_progress(options, stop_at_once, NULL);
    rs_report *report;
    rs_error err = {.status = RS_OK, .message = "it was not stopped"};
    require(rs_synth(&report, argv[1], argv[2], options, &err) == RS_ECANCELLED, err.message);
    rs_options_free(options);
    return 0;
}
