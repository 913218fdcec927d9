/* Files of a file system, and the cache of their descriptors. */
#include "posix.h"

#include "base/parallel.h"
#include "base/size.h"
#include "copy/crc.h"

#include <fcntl.h>
#include <string.h>

/* Shorter transfers are faster through the page cache, which merges them. */
#define SHORTEST_DIRECT_READ (64 * RS_KIB)
#define SHORTEST_DIRECT_WRITE (128 * RS_KIB)

typedef enum access_mode {
    CACHED,
    DIRECT,
    MODE_COUNT
} access_mode;

static rs_status fail_call(const rs_file *file, const char *action, rs_error *err) {
    return rs_fail(err, RS_EIO, "cannot %s %s: %s", action, file->path, strerror(errno));
}

static rs_status fail_writing(const rs_file *file, const char *action, rs_error *err) {
    file->state->write_error = errno;
    return fail_call(file, action, err);
}

static rs_status close_if_idle(void *state, size_t index, rs_error *err) {
    (void)err;
    const rs_disk *disk = state;
    rs_descriptor *entry = disk->open.items[index];
    if (entry->users == 0 && !entry->is_busy) {
        disk->io->close(disk->io, entry->fd);
        entry->fd = -1;
    }
    return RS_OK;
}

void rs_disk_close_files(rs_disk *disk) {
    size_t kept = 0;
    rs_error unused;
    pthread_mutex_lock(&disk->lock);
    rs_parallel(disk->open.count, disk->open.count / 16 + 1, close_if_idle, disk, &unused);
    RS_EACH (entry, disk->open)
        if ((*entry)->users > 0 || (*entry)->is_busy)
            disk->open.items[kept++] = *entry;
    disk->open.count = kept;
    pthread_mutex_unlock(&disk->lock);
}

/* ---- The cache. The caller holds the lock, except in acquire and release. Calls can be slow, so
 * they are made without it. ---- */

static void end_busy(rs_disk *disk, rs_descriptor *entry, int fd) {
    pthread_mutex_lock(&disk->lock);
    entry->fd = fd;
    entry->is_busy = false;
    for (size_t i = disk->open.count; fd < 0 && i-- > 0;)
        if (disk->open.items[i] == entry)
            disk->open.items[i] = disk->open.items[--disk->open.count];
    pthread_cond_broadcast(&disk->is_idle);
}

/* A written file is synced first: a write error that came after the close could go unseen. */
static rs_status close_descriptor(rs_disk *disk, rs_descriptor *entry, rs_error *err) {
    rs_file_state *state = entry->file->state;
    rs_status status = RS_OK;
    entry->is_busy = true;
    pthread_mutex_unlock(&disk->lock);
    if (atomic_exchange(&state->is_dirty, false)) {
        state->is_new = false;
        if (rs_call(disk->io, fsync, entry->fd) != 0)
            status = fail_writing(entry->file, "sync", err);
    }
    if (disk->io->close(disk->io, entry->fd) != 0 && errno != EINTR && state->writable &&
        status == RS_OK)
        status = fail_writing(entry->file, "close", err);
    end_busy(disk, entry, -1);
    return status;
}

static rs_status make_room(rs_disk *disk, rs_error *err) {
    if (disk->open.count < disk->open_limit)
        return RS_OK;
    rs_descriptor *oldest = NULL;
    RS_EACH (entry, disk->open)
        if ((*entry)->users == 0 && !(*entry)->is_busy &&
            (!oldest || (*entry)->last_use < oldest->last_use))
            oldest = *entry;
    return oldest ? close_descriptor(disk, oldest, err) : RS_OK;
}

static rs_status open_descriptor(rs_file *file, access_mode mode, int flags, rs_error *err) {
    rs_disk *disk = file->disk;
    rs_descriptor *entry = &file->state->descriptors[mode];
    flags |= (file->state->writable ? O_RDWR : O_RDONLY) | (mode == DIRECT ? O_DIRECT : 0);
    if (entry->fd < 0)
        RS_TRY(make_room(disk, err));
    while (entry->is_busy)
        pthread_cond_wait(&disk->is_idle, &disk->lock);
    if (entry->fd >= 0)
        return RS_OK;
    RS_PUSH(disk->open, entry, &disk->arena, err);
    entry->is_busy = true;
    pthread_mutex_unlock(&disk->lock);
    int fd = rs_call(disk->io, open, file->path, flags);
    if (fd < 0 && mode == DIRECT && errno == EINVAL)
        file->state->refuses_direct = true;
    rs_status status = fd >= 0 ? RS_OK : fail_call(file, flags & O_CREAT ? "create" : "open", err);
    end_busy(disk, entry, fd);
    return status;
}

static rs_status acquire(int *fd, rs_file *file, access_mode mode, int flags, rs_error *err) {
    rs_descriptor *entry = &file->state->descriptors[mode];
    pthread_mutex_lock(&file->disk->lock);
    rs_status status = open_descriptor(file, mode, flags, err);
    entry->users += status == RS_OK;
    entry->last_use = ++file->disk->clock;
    *fd = entry->fd;
    pthread_mutex_unlock(&file->disk->lock);
    return status;
}

static void release(rs_file *file, access_mode mode) {
    pthread_mutex_lock(&file->disk->lock);
    file->state->descriptors[mode].users--;
    pthread_mutex_unlock(&file->disk->lock);
}

/* ---- Files. ---- */

rs_status rs_posix_open(rs_file *file, rs_error *err) {
    const char *path = file->path;
    struct stat status;
    if (rs_call(file->disk->io, stat, path, true, &status) != 0) {
        if (errno == ENOENT)
            return rs_fail(err, RS_ECORRUPT, "%s is missing", path);
        return rs_fail(err, RS_EIO, "cannot open %s: %s", path, strerror(errno));
    }
    if (!S_ISREG(status.st_mode))
        return rs_fail(err, RS_ECORRUPT, "%s is not a regular file", path);
    /* Hosts of a shared file system agree on the mtime's seconds, but not always on the rest. */
    uint64_t rest[] = {status.st_mtim.tv_nsec, status.st_ino, status.st_ctim.tv_sec,
                       status.st_ctim.tv_nsec};
    file->size = status.st_size;
    file->state->modified = status.st_mtim;
    file->state->shared_version = status.st_mtim.tv_sec;
    file->state->version =
        (uint64_t)rs_crc32_term(rest, sizeof rest, 0) << 32 ^ status.st_mtim.tv_sec;
    return RS_OK;
}

rs_status rs_file_create(rs_file **out, rs_disk *disk, const char *path, uint64_t size,
                         rs_error *err) {
    RS_TRY(rs_file_new(out, disk, path, err));
    rs_file *file = *out;
    file->size = size;
    file->state->writable = true;
    file->state->is_new = true;
    int fd;
    RS_TRY(acquire(&fd, file, CACHED, O_CREAT | O_EXCL, err));
    int result = rs_call(disk->io, allocate, fd, size);
    rs_status status = result == 0 ? RS_OK : fail_call(file, "reserve space for", err);
    release(file, CACHED);
    return status;
}

rs_status rs_file_reopen(rs_file **out, rs_disk *disk, const char *path, rs_error *err) {
    RS_TRY(rs_file_open(out, disk, path, err));
    (*out)->state->writable = true;
    return RS_OK;
}

/* A file that was deleted is fine: it was read through a descriptor that was already open. */
rs_status rs_file_check_unchanged(rs_file *file, rs_error *err) {
    struct stat status;
    if (!file->state || !atomic_exchange(&file->state->was_read, false))
        return RS_OK;
    if (rs_call(file->disk->io, stat, file->path, true, &status) != 0)
        return errno == ENOENT ? RS_OK : fail_call(file, "look at", err);
    struct timespec modified = file->state->modified;
    if ((uint64_t)status.st_size == file->size && status.st_mtim.tv_sec == modified.tv_sec &&
        status.st_mtim.tv_nsec == modified.tv_nsec)
        return RS_OK;
    return rs_file_fail_changed(file, err);
}

typedef struct transfer {
    bool is_write;
    char *bytes;
    uint64_t offset;
    uint64_t size;
    uint64_t needed; /* a direct read asks for whole units, and may meet the end of the file */
} transfer;

static rs_status repeat_call(rs_file *file, int fd, access_mode mode, transfer r, rs_error *err) {
    const rs_io *io = file->disk->io;
    for (uint64_t done = 0; done < r.needed;) {
        size_t size = rs_min(r.size - done, RS_GIB);
        ssize_t moved = r.is_write ? io->pwrite(io, fd, r.bytes + done, size, r.offset + done)
                                   : io->pread(io, fd, r.bytes + done, size, r.offset + done);
        if (moved < 0 && errno == EINTR)
            continue;
        if (moved < 0 && errno == EINVAL && mode == DIRECT)
            file->state->refuses_direct = true;
        else if (moved < 0 && r.is_write)
            return fail_writing(file, "write", err);
        if (moved < 0)
            return fail_call(file, r.is_write ? "write" : "read", err);
        if (moved == 0 && r.is_write)
            return rs_fail(err, RS_EIO, "cannot write %s: the disk takes no more", file->path);
        if (moved == 0)
            return rs_file_fail_cut(file, r.offset + done, err);
        done += moved;
    }
    return RS_OK;
}

static rs_status perform(rs_file *file, access_mode mode, transfer r, rs_error *err) {
    if (r.needed == 0)
        return RS_OK;
    int fd;
    RS_TRY(acquire(&fd, file, mode, 0, err));
    if (!file->state->writable)
        file->state->was_read = true;
    rs_status status = repeat_call(file, fd, mode, r, err);
    if (r.is_write)
        file->state->is_dirty = true;
    release(file, mode);
    return status;
}

rs_status rs_posix_read(void *bytes, rs_file *file, uint64_t offset, uint64_t size, rs_error *err) {
    transfer t = {.bytes = bytes, .offset = offset, .size = size, .needed = size};
    return perform(file, CACHED, t, err);
}

rs_status rs_file_write(rs_file *file, const void *bytes, uint64_t offset, uint64_t size,
                        rs_error *err) {
    return perform(file, CACHED,
                   (transfer){.is_write = true,
                              .bytes = (char *)bytes,
                              .offset = offset,
                              .size = size,
                              .needed = size},
                   err);
}

rs_status rs_file_is_cached(bool *out, rs_file *file, uint64_t offset, uint64_t size,
                            rs_error *err) {
    const rs_io *io = file->disk->io;
    int fd;
    *out = file->memory != NULL;
    if (file->state->store != &rs_posix_store || !io->is_cached)
        return RS_OK;
    RS_TRY(acquire(&fd, file, CACHED, 0, err));
    *out = io->is_cached(io, fd, offset, size);
    release(file, CACHED);
    return RS_OK;
}

rs_status rs_file_read_bulk(void *bytes, rs_file *file, uint64_t offset, uint64_t size,
                            rs_error *err) {
    bool may_be_direct = size >= SHORTEST_DIRECT_READ && !file->state->refuses_direct;
    bool is_cached = false; /* a direct read would fetch even that from the disk */
    if (may_be_direct)
        RS_TRY(rs_file_is_cached(&is_cached, file, offset, size, err));
    if (may_be_direct && !is_cached) {
        RS_TRY(rs_file_check_range(file, offset, size, err));
        uint64_t lead = offset % file->disk->alignment;
        transfer whole_units = {.is_write = false,
                                .bytes = (char *)bytes - lead,
                                .offset = offset - lead,
                                .size = rs_round_up(lead + size, file->disk->alignment),
                                .needed = lead + size};
        rs_status status = perform(file, DIRECT, whole_units, err);
        if (status == RS_OK || !file->state->refuses_direct)
            return status;
    }
    return rs_file_read(bytes, file, offset, size, err);
}

/* A page is either inside one direct write, or only ever written through the cache. */
rs_status rs_file_write_bulk(rs_file *file, const void *bytes, uint64_t offset, uint64_t size,
                             rs_error *err) {
    uint64_t alignment = file->disk->alignment;
    if (size < SHORTEST_DIRECT_WRITE + alignment || file->state->refuses_direct)
        return rs_file_write(file, bytes, offset, size, err);
    uint64_t head = rs_round_up(offset, alignment) - offset;
    uint64_t body = (size - head) / alignment * alignment;
    char *start = (char *)bytes;
    rs_status status = perform(file, DIRECT,
                               (transfer){.is_write = true,
                                          .bytes = start + head,
                                          .offset = offset + head,
                                          .size = body,
                                          .needed = body},
                               err);
    if (status != RS_OK && file->state->refuses_direct)
        return rs_file_write(file, bytes, offset, size, err);
    RS_TRY(status);
    RS_TRY(rs_file_write(file, start, offset, head, err));
    return rs_file_write(file, start + head + body, offset + head + body, size - head - body, err);
}

rs_status rs_posix_put(rs_file *file, uint64_t number, const void *bytes, uint64_t offset,
                       uint64_t size, rs_error *err) {
    (void)number;
    return rs_file_write_bulk(file, bytes, offset, size, err);
}

rs_status rs_file_flush(rs_file *file, rs_error *err) {
    int fd;
    if (file->state->store != &rs_posix_store)
        return RS_OK;
    RS_TRY(acquire(&fd, file, CACHED, 0, err));
    file->state->is_dirty = file->state->is_new = false;
    int result = rs_call(file->disk->io, fsync, fd);
    if (result == 0)
        errno = file->state->write_error;
    rs_status status = result == 0 && errno == 0 ? RS_OK : fail_writing(file, "sync", err);
    release(file, CACHED);
    return status;
}

/* What was written through a descriptor that is no longer in the cache was synced when it left. */
rs_status rs_file_sync(rs_file *file, rs_error *err) {
    rs_disk *disk = file->disk;
    rs_status status = file->state->is_new ? rs_file_flush(file, err) : RS_OK;
    pthread_mutex_lock(&disk->lock);
    for (int mode = 0; mode < MODE_COUNT && status == RS_OK; mode++) {
        rs_descriptor *entry = &file->state->descriptors[mode];
        while (entry->is_busy)
            pthread_cond_wait(&disk->is_idle, &disk->lock);
        if (entry->fd >= 0)
            status = close_descriptor(disk, entry, err);
    }
    pthread_mutex_unlock(&disk->lock);
    RS_TRY(status);
    errno = file->state->write_error;
    return errno == 0 ? RS_OK : fail_call(file, "sync", err);
}

static rs_status put_whole(const rs_io *io, const char *path, const void *bytes, uint64_t size,
                           rs_arena *scratch, rs_error *err) {
    rs_disk *disk;
    rs_file *file;
    if (rs_call(io, remove, path) != 0 && errno != ENOENT)
        return rs_fail(err, RS_EIO, "cannot remove %s: %s", path, strerror(errno));
    RS_TRY(rs_disk_new(&disk, io, scratch, err));
    RS_TRY(rs_file_create(&file, disk, path, size, err));
    RS_TRY(rs_file_write(file, bytes, 0, size, err));
    return rs_file_sync(file, err);
}

rs_status rs_posix_put_whole(rs_disk *disk, const char *path, const void *bytes, uint64_t size,
                             rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, put_whole(disk->io, path, bytes, size, &scratch, err));
    return RS_OK;
}
