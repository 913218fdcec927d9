/* The one table of file calls. Every byte that the library reads or writes goes through it, so
 * that tests can count calls and make them fail. */
#ifndef RS_STORE_IO_H
#define RS_STORE_IO_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <unistd.h>

typedef struct rs_io rs_io;

/* Each entry behaves as its POSIX namesake: -1 and errno on failure. A table that needs state is
 * the first member of a larger struct. */
struct rs_io {
    int (*open)(const rs_io *io, const char *path, int flags);
    int (*close)(const rs_io *io, int fd);
    ssize_t (*pread)(const rs_io *io, int fd, void *bytes, size_t size, uint64_t offset);
    ssize_t (*pwrite)(const rs_io *io, int fd, const void *bytes, size_t size, uint64_t offset);
    int (*fsync)(const rs_io *io, int fd);
    /* Drops a synced file from the page cache. */
    int (*uncache)(const rs_io *io, int fd);
    /* Whether the page cache is known to hold all of a range. Cannot fail, and may be NULL. */
    bool (*is_cached)(const rs_io *io, int fd, uint64_t offset, uint64_t size);
    /* Extends an empty file with zeros, reserving the space where the file system can. */
    int (*allocate)(const rs_io *io, int fd, uint64_t size);
    /* An exclusive flock that does not wait. The last holder may have removed the file since it was
     * opened, so this also fails with EWOULDBLOCK if `path` no longer leads to it. */
    int (*lock)(const rs_io *io, int fd, const char *path);
    int (*stat)(const rs_io *io, const char *path, bool follow_links, struct stat *status);
    ssize_t (*readlink)(const rs_io *io, const char *path, char *target, size_t room);
    /* 1 if something is mounted at `path`, else 0. `parent` is the folder that holds it. */
    int (*is_mount_point)(const rs_io *io, const char *path, const char *parent);
    /* Gives `to` the mode and group of `from`, and as far as it is allowed, the owner and the
     * extended attributes. If only `to` is a folder, the readers of `from` may also enter it. */
    int (*copy_access)(const rs_io *io, const char *from, const char *to);
    /* The bytes that an ordinary user may still write; UINT64_MAX where that is not known. */
    int (*free_space)(const rs_io *io, const char *path, uint64_t *bytes);
    int (*mkdir)(const rs_io *io, const char *path);
    int (*rename)(const rs_io *io, const char *from, const char *to);
    /* Swaps two names in one step. Not every file system can. */
    int (*exchange)(const rs_io *io, const char *a, const char *b);
    int (*remove)(const rs_io *io, const char *path);
    /* Calls `visit` with each name in a folder but "." and "..", until it returns false. */
    int (*list)(const rs_io *io, const char *path, bool (*visit)(void *, const char *),
                void *state);
};

extern const rs_io rs_posix_io;

/* Calls an entry that gives an int, again for as long as a signal interrupts it, which on a network
 * file system can happen to any. Not for `close`, whose descriptor is gone by then. */
#define rs_call(io, entry, ...) ((int)TEMP_FAILURE_RETRY((io)->entry(io, __VA_ARGS__)))

#endif
