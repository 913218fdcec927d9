/* What the benchmarks' programs share. */
#ifndef RS_BENCH_DRIVER_H
#define RS_BENCH_DRIVER_H

#include "api/command.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static inline void require(bool holds, const char *complaint) {
    if (holds)
        return;
    fprintf(stderr, "%s\n", complaint);
    exit(2);
}

static inline void require_call(bool has_worked, const char *action, const char *path) {
    if (has_worked)
        return;
    fprintf(stderr, "cannot %s %s: %s\n", action, path, strerror(errno));
    exit(2);
}

/* For a program that takes two paths, then options as "--name value". */
static inline rs_options *parse_options(int argc, char **argv) {
    rs_options *options;
    rs_error err;
    require(argc >= 3 && argc % 2 == 1, "give two paths, then options as --name value");
    require(rs_options_new(&options, &err) == RS_OK, err.message);
    for (int i = 3; i < argc; i += 2)
        require(rs_options_set(options, argv[i] + strspn(argv[i], "-"), argv[i + 1], &err) == RS_OK,
                err.message);
    return options;
}

static inline int claim_endless_space(const rs_io *io, const char *path, uint64_t *bytes) {
    (void)io;
    (void)path;
    *bytes = UINT64_MAX;
    return 0;
}

static inline int allocate_sparsely(const rs_io *io, int fd, uint64_t size) {
    (void)io;
    return ftruncate(fd, (off_t)size);
}

static inline int skip_sync(const rs_io *io, int fd) {
    (void)io;
    (void)fd;
    return 0;
}

/* Its files take no space until they are written, and are never synced. */
static inline rs_io sparse_io(void) {
    rs_io io = rs_posix_io;
    io.free_space = claim_endless_space;
    io.allocate = allocate_sparsely;
    io.fsync = skip_sync;
    return io;
}

#endif
