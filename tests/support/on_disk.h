/* The commands, on a disk in memory and with one thread. */
#ifndef RS_TESTS_ON_DISK_H
#define RS_TESTS_ON_DISK_H

#include "reshard/api/command.h"
#include "support/memory_disk.h"
#include "support/scratch.h"

static inline rs_status convert_on(memory_disk *disk, const char *source, const char *target,
                                   rs_options options, rs_error *err) {
    rs_report *report;
    options.io = &disk->io;
    options.resources.threads = options.resources.threads ? options.resources.threads : 1;
    rs_status status = rs_convert(&report, source, target, &options, err);
    rs_report_free(report);
    return status;
}

/* The caller frees the report. */
static inline rs_report *verify_on(memory_disk *disk, const char *path) {
    rs_report *report;
    rs_error err;
    rs_options options = {.io = &disk->io, .resources.threads = 1};
    assert_ok(rs_verify(&report, path, &options, &err), &err);
    return report;
}

/* Fails on a damaged checkpoint. */
static inline uint64_t fingerprint_on(memory_disk *disk, const char *path) {
    rs_report *report = verify_on(disk, path);
    const char *line = strstr(rs_report_text(report), "  fingerprint ");
    require(line, "%s", rs_report_text(report));
    uint64_t fingerprint = strtoull(line + strlen("  fingerprint "), NULL, 16);
    rs_report_free(report);
    return fingerprint;
}

static inline void free_memory_disk(void *disk) {
    memory_disk_free(disk);
}

/* Lets the disk last until the test ends. */
static inline memory_disk *scratch_disk(scratch *s, memory_disk *disk) {
    assert_ok(rs_arena_defer(&s->arena, free_memory_disk, disk, &s->err), &s->err);
    return disk;
}

/* A new disk with a copy of a real checkpoint at `path`. */
static inline memory_disk *scratch_disk_with(scratch *s, const char *path, const char *real_path) {
    memory_disk *disk = scratch_disk(s, memory_disk_new(NULL));
    memory_disk_import(disk, path, real_path);
    return disk;
}

/* A new disk with a synthetic checkpoint at /source. */
static inline memory_disk *disk_with_source(scratch *s, const char *config, rs_options layout) {
    memory_disk *disk = scratch_disk(s, memory_disk_new(NULL));
    rs_report *report;
    disk->capacity = RS_GIB;
    layout.io = &disk->io;
    memory_disk_put(disk, "/config.json", config, strlen(config));
    assert_ok(rs_synth(&report, "/config.json", "/source", &layout, &s->err), &s->err);
    rs_report_free(report);
    return disk;
}

#endif
