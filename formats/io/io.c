#include "io/io.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define UNUSED __attribute__((unused))
#define CACHESTAT_CALL 451 /* since Linux 6.5; the C library has no name for it */

static int os_open(UNUSED const rs_io *io, const char *path, int flags) {
    return open(path, flags | O_CLOEXEC, 0666);
}

static int os_close(UNUSED const rs_io *io, int fd) {
    return close(fd);
}

static ssize_t os_pread(UNUSED const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset) {
    return pread(fd, bytes, size, (off_t)offset);
}

static ssize_t os_pwrite(UNUSED const rs_io *io, int fd, const void *bytes, size_t size,
                         uint64_t offset) {
    return pwrite(fd, bytes, size, (off_t)offset);
}

static int os_fsync(UNUSED const rs_io *io, int fd) {
    return fsync(fd);
}

/* It is only advice, which a file system may not take. */
static int os_uncache(UNUSED const rs_io *io, int fd) {
    (void)posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    return 0;
}

static int os_allocate(UNUSED const rs_io *io, int fd, uint64_t size) {
    if (size == 0 || fallocate(fd, 0, 0, (off_t)size) == 0)
        return 0;
    bool is_unsupported = errno == EOPNOTSUPP || errno == ENOSYS || errno == EINVAL;
    return is_unsupported ? ftruncate(fd, (off_t)size) : -1;
}

static int os_lock(UNUSED const rs_io *io, int fd, const char *path) {
    struct stat locked;
    struct stat named;
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        return -1;
    if (fstat(fd, &locked) == 0 && stat(path, &named) == 0 && locked.st_ino == named.st_ino)
        return 0;
    errno = EWOULDBLOCK;
    return -1;
}

static int os_stat(UNUSED const rs_io *io, const char *path, bool follow_links,
                   struct stat *status) {
    return follow_links ? stat(path, status) : lstat(path, status);
}

/* Some network and FUSE file systems report a size of 0. */
static int os_free_space(UNUSED const rs_io *io, const char *path, uint64_t *bytes) {
    struct statvfs status;
    if (statvfs(path, &status) != 0)
        return -1;
    if (status.f_blocks == 0 || __builtin_mul_overflow(status.f_bavail, status.f_frsize, bytes))
        *bytes = UINT64_MAX;
    return 0;
}

static int os_mkdir(UNUSED const rs_io *io, const char *path) {
    return mkdir(path, 0777);
}

static bool os_is_cached(UNUSED const rs_io *io, int fd, uint64_t offset, uint64_t size) {
    uint64_t page = sysconf(_SC_PAGESIZE);
    uint64_t range[] = {offset, size};
    uint64_t pages[5]; /* the first counts those that are cached */
    return syscall(CACHESTAT_CALL, fd, range, pages, 0) == 0 &&
           pages[0] > (offset + size - 1) / page - offset / page;
}

static int os_rename(UNUSED const rs_io *io, const char *from, const char *to) {
    return rename(from, to);
}

static int os_exchange(UNUSED const rs_io *io, const char *a, const char *b) {
    return renameat2(AT_FDCWD, a, AT_FDCWD, b, RENAME_EXCHANGE);
}

static int os_remove(UNUSED const rs_io *io, const char *path) {
    return remove(path);
}

static int os_list(UNUSED const rs_io *io, const char *path, bool (*visit)(void *, const char *),
                   void *state) {
    DIR *folder = opendir(path);
    if (!folder)
        return -1;
    int failure = 0;
    for (bool wants_more = true; wants_more;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry) {
            failure = errno;
            break;
        }
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            wants_more = visit(state, entry->d_name);
    }
    closedir(folder);
    errno = failure;
    return failure ? -1 : 0;
}

const rs_io rs_posix_io = {
    .open = os_open,
    .close = os_close,
    .pread = os_pread,
    .pwrite = os_pwrite,
    .fsync = os_fsync,
    .uncache = os_uncache,
    .is_cached = os_is_cached,
    .allocate = os_allocate,
    .lock = os_lock,
    .stat = os_stat,
    .free_space = os_free_space,
    .mkdir = os_mkdir,
    .rename = os_rename,
    .exchange = os_exchange,
    .remove = os_remove,
    .list = os_list,
};
