/* `reshard inspect` or `reshard verify` on a disk whose every call first waits, as on cluster
 * storage. Takes the verb, the checkpoint and the microseconds, and prints its counts as JSON. */
#include "driver.h"

#include <pthread.h>
#include <stdatomic.h>

static pthread_t main_thread;
static useconds_t delay;
static _Atomic long calls;
static _Atomic long main_calls;
static _Atomic long bytes_read;

static void count_and_wait(void) {
    calls++;
    main_calls += pthread_equal(pthread_self(), main_thread) != 0;
    usleep(delay);
}

static int slow_open(const rs_io *io, const char *path, int flags) {
    count_and_wait();
    return rs_posix_io.open(io, path, flags);
}

static int slow_close(const rs_io *io, int fd) {
    count_and_wait();
    return rs_posix_io.close(io, fd);
}

static ssize_t slow_pread(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    count_and_wait();
    bytes_read += (long)size;
    return rs_posix_io.pread(io, fd, bytes, size, offset);
}

static int slow_stat(const rs_io *io, const char *path, bool follow_links, struct stat *status) {
    count_and_wait();
    return rs_posix_io.stat(io, path, follow_links, status);
}

static int slow_list(const rs_io *io, const char *path, bool (*visit)(void *, const char *),
                     void *state) {
    count_and_wait();
    return rs_posix_io.list(io, path, visit, state);
}

int main(int argc, char **argv) {
    require(argc == 4, "give inspect or verify, a checkpoint, and microseconds for each call");
    rs_options *options = parse_options(3, argv);
    rs_io io = rs_posix_io;
    io.open = slow_open;
    io.close = slow_close;
    io.pread = slow_pread;
    io.stat = slow_stat;
    io.list = slow_list;
    options->io = &io;
    main_thread = pthread_self();
    delay = strtoul(argv[3], NULL, 10);
    rs_report *report;
    rs_error err;
    rs_status status = rs_same(argv[1], "verify") ? rs_verify(&report, argv[2], options, &err)
                                                  : rs_inspect(&report, argv[2], options, &err);
    require(status == RS_OK, err.message);
    require(rs_report_is_clean(report), rs_report_text(report));
    printf("{\"calls\": %ld, \"main_calls\": %ld, \"bytes\": %ld}\n", calls, main_calls,
           bytes_read);
    rs_report_free(report);
    rs_options_free(options);
    return 0;
}
