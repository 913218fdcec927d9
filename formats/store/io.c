#include "store/io.h"

#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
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

static ssize_t os_readlink(UNUSED const rs_io *io, const char *path, char *target, size_t room) {
    return readlink(path, target, room);
}

/* Before Linux 5.8, only a folder that is on another device than its parent shows. */
static int os_is_mount_point(UNUSED const rs_io *io, const char *path, const char *parent) {
    struct stat inner;
    struct stat outer;
#ifdef STATX_ATTR_MOUNT_ROOT
    struct statx status;
    if (statx(AT_FDCWD, path, 0, 0, &status) == 0 &&
        status.stx_attributes_mask & STATX_ATTR_MOUNT_ROOT)
        return (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
#endif
    if (stat(path, &inner) != 0 || stat(parent, &outer) != 0)
        return -1;
    return S_ISDIR(inner.st_mode) && inner.st_dev != outer.st_dev;
}

/* These hold access lists, labels and Lustre's striping. Others are a file system's own records. */
static bool is_copied_attribute(const char *name) {
    return rs_starts_with(name, "user.") || rs_starts_with(name, "system.") ||
           rs_same(name, "security.selinux") || rs_same(name, "lustre.lov");
}

static void copy_attributes(const char *from, const char *to) {
    char names[XATTR_LIST_MAX];
    char value[XATTR_SIZE_MAX];
    ssize_t length = listxattr(from, names, sizeof names);
    (void)removexattr(to, "system.posix_acl_access"); /* inherited from the parent */
    (void)removexattr(to, "system.posix_acl_default");
    for (ssize_t at = 0; at < length; at += (ssize_t)strlen(names + at) + 1) {
        ssize_t size = getxattr(from, names + at, value, sizeof value);
        if (size >= 0 && is_copied_attribute(names + at))
            (void)setxattr(to, names + at, value, size, 0);
    }
}

/* If the owner cannot be changed, only the group is set. Failing at that is harmless if the group
 * has no rights of its own. */
static int copy_owner(const struct stat *wanted, const struct stat *present, const char *to) {
    if (wanted->st_uid != present->st_uid && chown(to, wanted->st_uid, wanted->st_gid) == 0)
        return 0;
    if (wanted->st_gid == present->st_gid || chown(to, -1, wanted->st_gid) == 0)
        return 0;
    return (wanted->st_mode & S_IRWXG) >> 3 == (wanted->st_mode & S_IRWXO) ? 0 : -1;
}

/* A mount with fixed modes refuses every change, so only what differs is changed. */
static int os_copy_access(UNUSED const rs_io *io, const char *from, const char *to) {
    struct stat wanted;
    struct stat present;
    if (stat(from, &wanted) != 0 || stat(to, &present) != 0 ||
        copy_owner(&wanted, &present, to) != 0)
        return -1;
    mode_t mode = wanted.st_mode & ALLPERMS;
    if (S_ISDIR(wanted.st_mode) != S_ISDIR(present.st_mode)) {
        mode &= DEFFILEMODE;
        mode_t to_enter = S_IRWXU | (mode & (S_IRGRP | S_IROTH)) >> 2;
        (void)chmod(to, S_ISDIR(present.st_mode) ? mode | to_enter : mode);
        return 0;
    }
    copy_attributes(from, to);
    if (stat(to, &present) != 0)
        return -1;
    return (present.st_mode & ALLPERMS) == mode ? 0 : chmod(to, mode);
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
    .readlink = os_readlink,
    .is_mount_point = os_is_mount_point,
    .copy_access = os_copy_access,
    .free_space = os_free_space,
    .mkdir = os_mkdir,
    .rename = os_rename,
    .exchange = os_exchange,
    .remove = os_remove,
    .list = os_list,
};
