/* Converts with the disk out of the way, into folders inside DST. Each line of output has the
 * seconds of one turn: a memcpy of the source, the conversion on one thread, on two, and on one
 * from an instant disk. A read is a memcpy, as from the page cache but without the system call. The
 * instant disk works as a direct read does: it costs the CPU nothing, and leaves its bytes outside
 * the CPU's caches. A write is dropped, since a disk fetches the bytes of a direct write by itself.
 */
#include "base/clock.h"
#include "driver.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define MOST_FILES 1024
#define TURNS 5
#define CACHE_LINE 64

typedef struct held_file {
    ino_t inode;
    char *bytes;
    char *copy; /* where the baseline puts them */
    size_t size;
} held_file;

static held_file held[MOST_FILES];
static size_t held_count;
static bool is_direct[MOST_FILES];
static double disk_seconds;                     /* spent in acting as the instant disk */
static const held_file *open_files[MOST_FILES]; /* by descriptor; NULL for the target's */

static char *touched_memory(size_t size) {
    char *bytes = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(bytes != MAP_FAILED, "out of memory");
    madvise(bytes, size + 1, MADV_HUGEPAGE);
    return memset(bytes, 1, size);
}

static int hold(const char *name, const struct stat *status, int kind) {
    if (kind != FTW_F)
        return 0;
    int fd = open(name, O_RDONLY);
    require_call(fd >= 0, "open", name);
    require(held_count < MOST_FILES, "SRC has too many files");
    size_t size = status->st_size;
    held_file file = {.inode = status->st_ino,
                      .bytes = touched_memory(size),
                      .copy = touched_memory(size),
                      .size = size};
    for (size_t done = 0; done < file.size;) {
        ssize_t count = read(fd, file.bytes + done, file.size - done);
        require(count > 0, name);
        done += count;
    }
    held[held_count++] = file;
    return close(fd);
}

static int open_held(const rs_io *io, const char *path, int flags) {
    struct stat status;
    int fd = rs_posix_io.open(io, path, flags & ~O_DIRECT);
    if (fd < 0)
        return fd;
    require(fd < MOST_FILES && fstat(fd, &status) == 0, path);
    open_files[fd] = NULL;
    is_direct[fd] = flags & O_DIRECT;
    for (size_t i = 0; i < held_count; i++)
        if (held[i].inode == status.st_ino)
            open_files[fd] = &held[i];
    return fd;
}

static ssize_t read_held(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    const held_file *file = open_files[fd];
    if (!file)
        return rs_posix_io.pread(io, fd, bytes, size, offset);
    size = rs_min(size, file->size - rs_min(offset, file->size));
    memcpy(bytes, file->bytes + offset, size);
    return (ssize_t)size;
}

/* Does nothing on other architectures, which flatters them. */
static void evict(const char *bytes, size_t size) {
    for (size_t at = 0; at < size; at += CACHE_LINE) {
#ifdef __x86_64__
        __builtin_ia32_clflush(bytes + at);
#elif defined(__aarch64__)
        __asm__ volatile("dc civac, %0" : : "r"(bytes + at) : "memory");
#endif
    }
    atomic_thread_fence(memory_order_seq_cst);
}

static ssize_t read_instantly(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    double start = rs_seconds();
    ssize_t count = read_held(io, fd, bytes, size, offset);
    if (!is_direct[fd] || count <= 0)
        return count;
    evict(bytes, count);
    disk_seconds += rs_seconds() - start;
    return count;
}

static bool holds_everything(const rs_io *io, int fd, uint64_t offset, uint64_t size) {
    (void)io;
    (void)fd;
    (void)offset;
    (void)size;
    return true;
}

static ssize_t drop(const rs_io *io, int fd, const void *bytes, size_t size, uint64_t offset) {
    (void)io;
    (void)fd;
    (void)bytes;
    (void)offset;
    return (ssize_t)size;
}

static double time_memcpy(void) {
    double start = rs_seconds();
    for (size_t i = 0; i < held_count; i++)
        memcpy(held[i].copy, held[i].bytes, held[i].size);
    return rs_seconds() - start;
}

static double time_conversion(const char *source, const char *folder, rs_options *options,
                              int threads) {
    static int number;
    char target[PATH_MAX];
    rs_report *report;
    rs_error err;
    snprintf(target, sizeof target, "%s/%d", folder, number++);
    options->resources.threads = threads;
    double start = rs_seconds();
    require(rs_convert(&report, source, target, options, &err) == RS_OK, err.message);
    double seconds = rs_seconds() - start;
    rs_report_free(report);
    return seconds;
}

int main(int argc, char **argv) {
    rs_options *options = parse_options(argc, argv);
    rs_io io = sparse_io();
    require_call(ftw(argv[1], hold, 1) == 0, "read", argv[1]);
    io.open = open_held;
    io.pwrite = drop;
    options->io = &io;
    require(io.mkdir(&io, argv[2]) == 0, "DST must not exist");
    for (int turn = 0; turn < TURNS; turn++) {
        io.pread = read_held;
        io.is_cached = holds_everything;
        double copying = time_memcpy();
        double alone = time_conversion(argv[1], argv[2], options, 1);
        double paired = time_conversion(argv[1], argv[2], options, 2);
        io.pread = read_instantly;
        io.is_cached = NULL;
        disk_seconds = 0;
        double direct = time_conversion(argv[1], argv[2], options, 1);
        printf("%f %f %f %f\n", copying, alone, paired, direct - disk_seconds);
    }
    rs_options_free(options);
    return 0;
}
