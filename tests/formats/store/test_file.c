#include "base/map.h"
#include "base/size.h"
#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>

#define FILE_BYTES (RS_MIB + 1234)
#define MOST_DESCRIPTORS 1024

/* Stands in for a file system. It imitates direct I/O, with its rules, on ordinary descriptors, so
 * that the tests do not depend on what the temporary folder supports. */
typedef struct mock_io {
    rs_io io;
    size_t alignment;
    bool refuses_direct_open;
    bool refuses_direct_transfer;
    bool is_fitful; /* interrupts every other call, and cuts the rest short */
    int transfer_errno;
    int sync_errno;
    bool is_direct[MOST_DESCRIPTORS];
    bool is_dirty[MOST_DESCRIPTORS];
    uint64_t files[MOST_DESCRIPTORS];
    int calls;
    int refusals;
    int closed_dirty;
    uint64_t direct_bytes;
} mock_io;

static int fail_with(int code) {
    errno = code;
    return -1;
}

static int mock_open(const rs_io *io, const char *path, int flags) {
    mock_io *mock = (mock_io *)io;
    if (mock->is_fitful && mock->calls++ % 2 == 0)
        return fail_with(EINTR);
    if ((flags & O_DIRECT) && mock->refuses_direct_open) {
        mock->refusals++;
        return fail_with(EINVAL);
    }
    int fd = rs_posix_io.open(io, path, flags & ~O_DIRECT);
    require(fd < MOST_DESCRIPTORS, "too many descriptors");
    if (fd >= 0) {
        mock->is_direct[fd] = flags & O_DIRECT;
        mock->files[fd] = rs_hash_name(path);
    }
    return fd;
}

/* How much of a transfer to carry out, or -1. */
static ssize_t admit(mock_io *mock, int fd, const void *bytes, size_t size, uint64_t offset) {
    if (mock->transfer_errno)
        return fail_with(mock->transfer_errno);
    if (mock->is_fitful && mock->calls++ % 2 == 0)
        return fail_with(EINTR);
    if (!mock->is_direct[fd])
        return (ssize_t)(mock->is_fitful ? rs_min(size, 777) : size);
    if (mock->refuses_direct_transfer) {
        mock->refusals++;
        return fail_with(EINVAL);
    }
    assert_int_equal(((uintptr_t)bytes | size | offset) % mock->alignment, 0);
    size = mock->is_fitful ? mock->alignment : size;
    mock->direct_bytes += size;
    return (ssize_t)size;
}

static ssize_t mock_read(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    ssize_t admitted = admit((mock_io *)io, fd, bytes, size, offset);
    return admitted < 0 ? -1 : rs_posix_io.pread(io, fd, bytes, admitted, offset);
}

static ssize_t mock_write(const rs_io *io, int fd, const void *bytes, size_t size,
                          uint64_t offset) {
    ((mock_io *)io)->is_dirty[fd] = true;
    ssize_t admitted = admit((mock_io *)io, fd, bytes, size, offset);
    return admitted < 0 ? -1 : rs_posix_io.pwrite(io, fd, bytes, admitted, offset);
}

static int mock_sync(const rs_io *io, int fd) {
    mock_io *mock = (mock_io *)io;
    if (mock->is_fitful && mock->calls++ % 2 == 0)
        return fail_with(EINTR);
    for (int other = 0; other < MOST_DESCRIPTORS; other++) /* a sync is of the whole file */
        mock->is_dirty[other] &= mock->files[other] != mock->files[fd];
    return mock->sync_errno ? fail_with(mock->sync_errno) : 0;
}

static int mock_close(const rs_io *io, int fd) {
    mock_io *mock = (mock_io *)io;
    mock->closed_dirty += mock->is_dirty[fd];
    mock->is_dirty[fd] = false;
    return rs_posix_io.close(io, fd);
}

static mock_io *new_mock(scratch *s) {
    mock_io *mock = scratch_alloc(s, sizeof *mock);
    mock->io = rs_posix_io;
    mock->io.is_cached = NULL;
    mock->io.open = mock_open;
    mock->io.pread = mock_read;
    mock->io.pwrite = mock_write;
    mock->io.fsync = mock_sync;
    mock->io.close = mock_close;
    mock->alignment = rs_disk_alignment(new_disk(s, &rs_posix_io));
    return mock;
}

static rs_file *create(scratch *s, rs_disk *disk, const char *name, uint64_t size) {
    rs_file *file;
    assert_ok(rs_file_create(&file, disk, scratch_path(s, name), size, &s->err), &s->err);
    return file;
}

/* Noise that starts on an aligned address, with room for a last whole unit. */
static char *aligned_noise(scratch *s, size_t alignment, uint64_t seed) {
    char *bytes = scratch_noise(s, FILE_BYTES + 2 * alignment, seed);
    return bytes + -(uintptr_t)bytes % alignment;
}

/* Writes a file in parts of awkward sizes, last part first, then reads each part back. */
static void check_bulk_transfers(scratch *s, const rs_io *io) {
    static const uint64_t cuts[] = {0, 1, 300001, 300011, 524288, 786432, 786433, FILE_BYTES};
    rs_disk *disk = new_disk(s, io);
    const char *data = aligned_noise(s, rs_disk_alignment(disk), 1);
    rs_file *file = create(s, disk, "bulk", FILE_BYTES);
    for (size_t i = RS_COUNT(cuts) - 1; i-- > 0;)
        assert_ok(rs_file_write_bulk(file, data + cuts[i], cuts[i], cuts[i + 1] - cuts[i], &s->err),
                  &s->err);
    assert_ok(rs_file_sync(file, &s->err), &s->err);
    rs_text stored = scratch_read(s, file->path);
    assert_int_equal(stored.size, FILE_BYTES);
    assert_memory_equal(stored.bytes, data, FILE_BYTES);

    file = open_file(s, io, file->path);
    for (size_t i = 0; i + 1 < RS_COUNT(cuts); i++) {
        char *part = aligned_noise(s, rs_disk_alignment(disk), 2) + cuts[i];
        assert_ok(rs_file_read_bulk(part, file, cuts[i], cuts[i + 1] - cuts[i], &s->err), &s->err);
        assert_memory_equal(part, data + cuts[i], cuts[i + 1] - cuts[i]);
    }
}

static void test_bulk_transfers_on_the_real_file_system(void **state) {
    rs_io *io = scratch_alloc(*state, sizeof *io);
    *io = rs_posix_io;
    io->is_cached = NULL; /* or no read would be direct */
    check_bulk_transfers(*state, io);
}

static void test_bulk_transfers_are_mostly_direct(void **state) {
    mock_io *mock = new_mock(*state);
    check_bulk_transfers(*state, &mock->io);
    assert_true(mock->direct_bytes > FILE_BYTES * 3 / 2);
    assert_int_equal(mock->closed_dirty, 0);
}

static bool holds_everything(const rs_io *io, int fd, uint64_t offset, uint64_t size) {
    return io && fd >= 0 && offset + size <= FILE_BYTES;
}

static void test_what_is_cached_is_not_read_directly(void **state) {
    mock_io *mock = new_mock(*state);
    mock->io.is_cached = holds_everything;
    check_bulk_transfers(*state, &mock->io);
    assert_in_range(mock->direct_bytes, 1, FILE_BYTES); /* the writes */
}

static void test_a_refused_direct_open_is_not_tried_again(void **state) {
    mock_io *mock = new_mock(*state);
    mock->refuses_direct_open = true;
    check_bulk_transfers(*state, &mock->io);
    assert_int_equal(mock->refusals, 2); /* once for writing, once for reading */
}

static void test_a_refused_direct_transfer_is_not_tried_again(void **state) {
    mock_io *mock = new_mock(*state);
    mock->refuses_direct_transfer = true;
    check_bulk_transfers(*state, &mock->io);
    assert_int_equal(mock->refusals, 2);
}

static void test_short_and_interrupted_calls_are_repeated(void **state) {
    mock_io *mock = new_mock(*state);
    mock->is_fitful = true;
    check_bulk_transfers(*state, &mock->io);
    assert_true(mock->direct_bytes > 0);
}

static void test_failures_name_the_file_and_the_cause(void **state) {
    scratch *s = *state;
    mock_io *mock = new_mock(s);
    rs_disk *disk = new_disk(s, &mock->io);
    rs_file *file = create(s, disk, "target", FILE_BYTES);
    char *bytes = aligned_noise(s, mock->alignment, 1);
    mock->transfer_errno = ENOSPC;
    assert_refused(rs_file_write_bulk(file, bytes, 0, FILE_BYTES, &s->err), &s->err, RS_EIO,
                   "target: No space left");
    mock->transfer_errno = EACCES;
    assert_refused(rs_file_read_bulk(bytes, file, 0, FILE_BYTES, &s->err), &s->err, RS_EIO,
                   "target: Permission denied");
    mock->sync_errno = EIO;
    assert_refused(rs_file_sync(file, &s->err), &s->err, RS_EIO, "cannot sync");
    assert_refused(rs_file_create(&file, disk, scratch_path(s, "target"), 1, &s->err), &s->err,
                   RS_EIO, "target: File exists");
    assert_refused(rs_file_open(&file, disk, scratch_path(s, "absent"), &s->err), &s->err,
                   RS_ECORRUPT, "absent is missing");
    assert_refused(rs_file_open(&file, disk, s->folder, &s->err), &s->err, RS_ECORRUPT,
                   "not a regular file");
}

static void test_reads_stay_inside_the_file(void **state) {
    scratch *s = *state;
    rs_file *file = file_of(s, BYTES("12345"));
    const char *all;
    char bytes[8];
    assert_ok(rs_file_read_all(&all, file, &s->arena, &s->err), &s->err);
    assert_string_equal(all, "12345");
    assert_ok(rs_file_read(bytes, file, 5, 0, &s->err), &s->err);
    assert_refused(rs_file_read(bytes, file, 3, 3, &s->err), &s->err, RS_ECORRUPT,
                   "input is cut short at byte 5");
    assert_refused(rs_file_read(bytes, file, UINT64_MAX, 2, &s->err), &s->err, RS_ECORRUPT,
                   "cut short");
}

static void test_a_file_that_shrinks_is_cut_short(void **state) {
    scratch *s = *state;
    char *bytes = aligned_noise(s, rs_disk_alignment(new_disk(s, &rs_posix_io)), 1);
    rs_file *file = file_of(s, bytes, FILE_BYTES);
    scratch_write(s, "input", bytes, 100001);
    assert_refused(rs_file_read_bulk(bytes, file, 0, FILE_BYTES, &s->err), &s->err, RS_ECORRUPT,
                   "cut short at byte 100001");
}

enum {
    MANY_FILES = 150,
    THREADS = 4,
};

/* Lowers the process's limit until the test ends. */
static void restore_limit(void *limit) {
    setrlimit(RLIMIT_NOFILE, limit);
}

static void limit_descriptors(scratch *s, rlim_t count) {
    struct rlimit *old = scratch_alloc(s, sizeof *old);
    assert_int_equal(getrlimit(RLIMIT_NOFILE, old), 0);
    assert_ok(rs_arena_defer(&s->arena, restore_limit, old, &s->err), &s->err);
    assert_int_equal(
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = count, .rlim_max = old->rlim_max}),
        0);
}

/* File i holds the number i, written in two passes over all files. */
static void write_many(rs_file *files[MANY_FILES], scratch *s, rs_disk *disk) {
    for (uint64_t i = 0; i < MANY_FILES; i++) {
        char name[32];
        snprintf(name, sizeof name, "%" PRIu64, i);
        files[i] = create(s, disk, name, sizeof i);
        assert_ok(rs_file_write(files[i], "garbage!", 0, sizeof i, &s->err), &s->err);
    }
    for (uint64_t i = 0; i < MANY_FILES; i++)
        assert_ok(rs_file_write(files[i], &i, 0, sizeof i, &s->err), &s->err);
    for (size_t i = 0; i < MANY_FILES; i++)
        assert_ok(rs_file_sync(files[i], &s->err), &s->err);
}

/* Returns NULL if every file holds its number. */
static void *read_many(void *files) {
    for (uint64_t turn = 0; turn < UINT64_C(20) * MANY_FILES; turn++) {
        uint64_t index = turn * 7 % MANY_FILES;
        uint64_t stored;
        rs_error err;
        if (rs_file_read(&stored, ((rs_file **)files)[index], 0, sizeof stored, &err) != RS_OK ||
            stored != index)
            return files;
    }
    return NULL;
}

static void test_more_files_than_descriptors(void **state) {
    scratch *s = *state;
    limit_descriptors(s, 48);
    mock_io *mock = new_mock(s);
    rs_file *files[MANY_FILES];
    write_many(files, s, new_disk(s, &mock->io));
    assert_int_equal(mock->closed_dirty, 0);

    rs_disk *disk = new_disk(s, &rs_posix_io);
    for (size_t i = 0; i < MANY_FILES; i++)
        assert_ok(rs_file_open(&files[i], disk, files[i]->path, &s->err), &s->err);
    pthread_t threads[THREADS];
    void *failures[THREADS];
    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, read_many, files), 0);
    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(pthread_join(threads[i], &failures[i]), 0);
    for (size_t i = 0; i < THREADS; i++)
        assert_null(failures[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_bulk_transfers_on_the_real_file_system),
        scratch_test(test_bulk_transfers_are_mostly_direct),
        scratch_test(test_what_is_cached_is_not_read_directly),
        scratch_test(test_a_refused_direct_open_is_not_tried_again),
        scratch_test(test_a_refused_direct_transfer_is_not_tried_again),
        scratch_test(test_short_and_interrupted_calls_are_repeated),
        scratch_test(test_failures_name_the_file_and_the_cause),
        scratch_test(test_reads_stay_inside_the_file),
        scratch_test(test_a_file_that_shrinks_is_cut_short),
        scratch_test(test_more_files_than_descriptors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
