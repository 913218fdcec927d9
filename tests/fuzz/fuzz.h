/* What the fuzz targets share. A target aborts where a promise is broken, and the sanitizers watch
 * for the rest. */
#ifndef RS_TESTS_FUZZ_H
#define RS_TESTS_FUZZ_H

#include "reshard/api/command.h"
#include "support/memory_disk.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* An input may name s3://, which then fails before any request. */
__attribute__((constructor)) static void fuzz_keep_off_the_network(void) {
    setenv("AWS_ENDPOINT_URL_S3", "no-endpoint-in-tests", 1);
    setenv("AWS_CONFIG_FILE", "/dev/null", 1);
    setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", 1);
}

static inline void fuzz_require(bool condition, const char *promise, const char *detail) {
    if (condition)
        return;
    fprintf(stderr, "broken: %s: %s\n", promise, detail);
    abort();
}

/* Gives whether the call succeeded. A refusal must be one that a user can act on. */
static inline bool fuzz_accepts(rs_status status, const rs_error *err) {
    if (status == RS_OK)
        return true;
    fuzz_require(status == err->status && *err->message, "a failure has a message", err->message);
    fuzz_require(status != RS_ENOMEM, "a small input takes little memory", err->message);
    return false;
}

/* Runs `parse` on the input as a file. */
static inline int fuzz_file(const uint8_t *data, size_t size,
                            rs_status (*parse)(rs_file *, rs_arena *, rs_error *)) {
    rs_arena arena = {0};
    rs_error err = {0};
    rs_disk *disk;
    rs_file *file;
    if (rs_disk_new(&disk, &rs_posix_io, &arena, &err) != RS_OK ||
        rs_file_in_memory(&file, disk, "input", size ? (const char *)data : "", size, &err) !=
            RS_OK)
        abort();
    fuzz_accepts(parse(file, &arena, &err), &err);
    rs_arena_free(&arena);
    return 0;
}

#endif
