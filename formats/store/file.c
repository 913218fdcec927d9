#include "store/file.h"

#include "base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Shorter transfers are faster through the page cache, which merges them. */
#define SHORTEST_DIRECT_READ (64 * RS_KIB)
#define SHORTEST_DIRECT_WRITE (128 * RS_KIB)
#define LARGEST_SMALL_FILE (256 * RS_MIB)

typedef enum access_mode {
    CACHED,
    DIRECT,
    MODE_COUNT
} access_mode;

typedef struct descriptor {
    const rs_file *file;
    int fd; /* -1 while closed */
    int users;
    uint64_t last_use;
} descriptor;

typedef struct rs_descriptors {
    descriptor of[MODE_COUNT];
    bool writable;
    atomic_bool refuses_direct;
    atomic_bool was_read;
    atomic_int write_error; /* the errno of a write or sync that failed, or 0 */
    bool has_changed;
    struct timespec modified; /* when it was opened */
} rs_descriptors;

struct rs_disk {
    const rs_io *io;
    rs_arena arena;
    size_t alignment;
    pthread_mutex_t lock; /* guards the arena, every descriptor, and the fields below */
    RS_ARRAY(descriptor *) open;
    size_t open_limit;
    uint64_t clock;
};

static void free_disk(void *resource) {
    rs_disk *disk = resource;
    RS_EACH (entry, disk->open)
        disk->io->close(disk->io, (*entry)->fd);
    pthread_mutex_destroy(&disk->lock);
    rs_arena_free(&disk->arena);
}

rs_status rs_disk_new(rs_disk **out, const rs_io *io, rs_arena *arena, rs_error *err) {
    rs_disk *disk;
    RS_NEW(disk, 1, arena, err);
    struct rlimit limit = {.rlim_cur = 64};
    getrlimit(RLIMIT_NOFILE, &limit);
    disk->io = io;
    disk->alignment = rs_max(4096, sysconf(_SC_PAGESIZE));
    disk->open_limit = rs_max(1, rs_min(limit.rlim_cur / 4, 8192));
    pthread_mutex_init(&disk->lock, NULL);
    *out = disk;
    return rs_arena_defer(arena, free_disk, disk, err);
}

const rs_io *rs_disk_io(const rs_disk *disk) {
    return disk->io;
}

size_t rs_disk_alignment(const rs_disk *disk) {
    return disk->alignment;
}

static rs_status fail_call(const rs_file *file, const char *action, rs_error *err) {
    return rs_fail(err, RS_EIO, "cannot %s %s: %s", action, file->path, strerror(errno));
}

static rs_status fail_writing(const rs_file *file, const char *action, rs_error *err) {
    file->descriptors->write_error = errno;
    return fail_call(file, action, err);
}

void rs_disk_close_files(rs_disk *disk) {
    size_t kept = 0;
    pthread_mutex_lock(&disk->lock);
    RS_EACH (entry, disk->open) {
        if ((*entry)->users > 0) {
            disk->open.items[kept++] = *entry;
            continue;
        }
        disk->io->close(disk->io, (*entry)->fd);
        (*entry)->fd = -1;
    }
    disk->open.count = kept;
    pthread_mutex_unlock(&disk->lock);
}

/* ---- The cache. The caller holds the lock, except in acquire and release. ---- */

/* A written file is synced first: a write error that came after the close could go unseen. */
static rs_status close_at(rs_disk *disk, size_t index, rs_error *err) {
    descriptor *entry = disk->open.items[index];
    bool writable = entry->file->descriptors->writable;
    rs_status status = RS_OK;
    if (writable && rs_call(disk->io, fsync, entry->fd) != 0)
        status = fail_writing(entry->file, "sync", err);
    if (disk->io->close(disk->io, entry->fd) != 0 && errno != EINTR && writable && status == RS_OK)
        status = fail_writing(entry->file, "close", err);
    entry->fd = -1;
    disk->open.items[index] = disk->open.items[--disk->open.count];
    return status;
}

static rs_status make_room(rs_disk *disk, rs_error *err) {
    if (disk->open.count < disk->open_limit)
        return RS_OK;
    descriptor **oldest = NULL;
    RS_EACH (entry, disk->open)
        if ((*entry)->users == 0 && (!oldest || (*entry)->last_use < (*oldest)->last_use))
            oldest = entry;
    return oldest ? close_at(disk, oldest - disk->open.items, err) : RS_OK;
}

static rs_status open_descriptor(rs_file *file, access_mode mode, int flags, rs_error *err) {
    rs_disk *disk = file->disk;
    descriptor *entry = &file->descriptors->of[mode];
    flags |= (file->descriptors->writable ? O_RDWR : O_RDONLY) | (mode == DIRECT ? O_DIRECT : 0);
    RS_TRY(make_room(disk, err));
    RS_PUSH(disk->open, entry, &disk->arena, err);
    entry->fd = rs_call(disk->io, open, file->path, flags);
    if (entry->fd >= 0)
        return RS_OK;
    disk->open.count--;
    if (mode == DIRECT && errno == EINVAL)
        file->descriptors->refuses_direct = true;
    return fail_call(file, flags & O_CREAT ? "create" : "open", err);
}

static rs_status acquire(int *fd, rs_file *file, access_mode mode, int flags, rs_error *err) {
    descriptor *entry = &file->descriptors->of[mode];
    pthread_mutex_lock(&file->disk->lock);
    rs_status status = entry->fd < 0 ? open_descriptor(file, mode, flags, err) : RS_OK;
    entry->users += status == RS_OK;
    entry->last_use = ++file->disk->clock;
    *fd = entry->fd;
    pthread_mutex_unlock(&file->disk->lock);
    return status;
}

static void release(rs_file *file, access_mode mode) {
    pthread_mutex_lock(&file->disk->lock);
    file->descriptors->of[mode].users--;
    pthread_mutex_unlock(&file->disk->lock);
}

static rs_status allocate_file(rs_file **out, rs_disk *disk, const char *path, rs_error *err) {
    rs_file *file;
    RS_NEW(file, 1, &disk->arena, err);
    RS_NEW(file->descriptors, 1, &disk->arena, err);
    file->disk = disk;
    for (int mode = 0; mode < MODE_COUNT; mode++)
        file->descriptors->of[mode] = (descriptor){.file = file, .fd = -1};
    *out = file;
    return rs_arena_printf(&file->path, &disk->arena, err, "%s", path);
}

/* ---- Files. ---- */

static rs_status new_file(rs_file **out, rs_disk *disk, const char *path, rs_error *err) {
    pthread_mutex_lock(&disk->lock);
    rs_status status = allocate_file(out, disk, path, err);
    pthread_mutex_unlock(&disk->lock);
    return status;
}

rs_status rs_file_open(rs_file **out, rs_disk *disk, const char *path, rs_error *err) {
    struct stat status;
    if (rs_call(disk->io, stat, path, true, &status) != 0) {
        if (errno == ENOENT)
            return rs_fail(err, RS_ECORRUPT, "%s is missing", path);
        return rs_fail(err, RS_EIO, "cannot open %s: %s", path, strerror(errno));
    }
    if (!S_ISREG(status.st_mode))
        return rs_fail(err, RS_ECORRUPT, "%s is not a regular file", path);
    RS_TRY(new_file(out, disk, path, err));
    (*out)->size = status.st_size;
    (*out)->descriptors->modified = status.st_mtim;
    return RS_OK;
}

rs_status rs_file_create(rs_file **out, rs_disk *disk, const char *path, uint64_t size,
                         rs_error *err) {
    RS_TRY(new_file(out, disk, path, err));
    rs_file *file = *out;
    file->size = size;
    file->descriptors->writable = true;
    int fd;
    RS_TRY(acquire(&fd, file, CACHED, O_CREAT | O_EXCL, err));
    int result = rs_call(disk->io, allocate, fd, size);
    rs_status status = result == 0 ? RS_OK : fail_call(file, "reserve space for", err);
    release(file, CACHED);
    return status;
}

rs_status rs_file_reopen(rs_file **out, rs_disk *disk, const char *path, rs_error *err) {
    RS_TRY(rs_file_open(out, disk, path, err));
    (*out)->descriptors->writable = true;
    return RS_OK;
}

rs_status rs_file_in_memory(rs_file **out, rs_disk *disk, const char *path, const char *bytes,
                            uint64_t size, rs_error *err) {
    RS_TRY(new_file(out, disk, path, err));
    (*out)->size = size;
    (*out)->memory = bytes;
    (*out)->descriptors->refuses_direct = true;
    return RS_OK;
}

rs_status rs_file_decoded(rs_file **out, const rs_file *stored, uint64_t size, rs_decoder *decode,
                          const void *state, rs_error *err) {
    RS_TRY(rs_file_in_memory(out, stored->disk, stored->path, "", size, err));
    (*out)->decode = decode;
    (*out)->decoder_state = state;
    return RS_OK;
}

static rs_status fail_cut(const rs_file *file, uint64_t end, rs_error *err) {
    return rs_fail(err, RS_ECORRUPT, "%s is cut short at byte %" PRIu64 "; copy it again",
                   file->path, end);
}

rs_status rs_file_check_range(const rs_file *file, uint64_t offset, uint64_t size, rs_error *err) {
    uint64_t end;
    if (!rs_add_u64(&end, offset, size) || end > file->size)
        return fail_cut(file, file->size, err);
    return RS_OK;
}

/* A file that was deleted is fine: it was read through a descriptor that was already open. */
rs_status rs_file_check_unchanged(rs_file *file, rs_error *err) {
    struct stat status;
    if (!file->descriptors || !atomic_exchange(&file->descriptors->was_read, false))
        return RS_OK;
    if (rs_call(file->disk->io, stat, file->path, true, &status) != 0)
        return errno == ENOENT ? RS_OK : fail_call(file, "look at", err);
    struct timespec modified = file->descriptors->modified;
    if ((uint64_t)status.st_size == file->size && status.st_mtim.tv_sec == modified.tv_sec &&
        status.st_mtim.tv_nsec == modified.tv_nsec)
        return RS_OK;
    file->descriptors->has_changed = true;
    return rs_fail(err, RS_EIO,
                   "%s changed while it was being read; wait until it is written, and run again",
                   file->path);
}

bool rs_file_has_changed(const rs_file *file) {
    return file->descriptors && file->descriptors->has_changed;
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
            file->descriptors->refuses_direct = true;
        else if (moved < 0 && r.is_write)
            return fail_writing(file, "write", err);
        if (moved < 0)
            return fail_call(file, r.is_write ? "write" : "read", err);
        if (moved == 0 && r.is_write)
            return rs_fail(err, RS_EIO, "cannot write %s: the disk takes no more", file->path);
        if (moved == 0)
            return fail_cut(file, r.offset + done, err);
        done += moved;
    }
    return RS_OK;
}

static rs_status perform(rs_file *file, access_mode mode, transfer r, rs_error *err) {
    if (r.needed == 0)
        return RS_OK;
    int fd;
    RS_TRY(acquire(&fd, file, mode, 0, err));
    if (!file->descriptors->writable)
        file->descriptors->was_read = true;
    rs_status status = repeat_call(file, fd, mode, r, err);
    release(file, mode);
    return status;
}

rs_status rs_file_read(void *bytes, rs_file *file, uint64_t offset, uint64_t size, rs_error *err) {
    RS_TRY(rs_file_check_range(file, offset, size, err));
    if (file->decode)
        return file->decode(bytes, file->decoder_state, offset, size, err);
    if (!file->memory)
        return perform(
            file, CACHED,
            (transfer){
                .is_write = false, .bytes = bytes, .offset = offset, .size = size, .needed = size},
            err);
    memcpy(bytes, file->memory + offset, size);
    return RS_OK;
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
    if (file->memory || !io->is_cached)
        return RS_OK;
    RS_TRY(acquire(&fd, file, CACHED, 0, err));
    *out = io->is_cached(io, fd, offset, size);
    release(file, CACHED);
    return RS_OK;
}

rs_status rs_file_read_bulk(void *bytes, rs_file *file, uint64_t offset, uint64_t size,
                            rs_error *err) {
    bool may_be_direct = size >= SHORTEST_DIRECT_READ && !file->descriptors->refuses_direct;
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
        if (status == RS_OK || !file->descriptors->refuses_direct)
            return status;
    }
    return rs_file_read(bytes, file, offset, size, err);
}

/* A page is either inside one direct write, or only ever written through the cache. */
rs_status rs_file_write_bulk(rs_file *file, const void *bytes, uint64_t offset, uint64_t size,
                             rs_error *err) {
    uint64_t alignment = file->disk->alignment;
    if (size < SHORTEST_DIRECT_WRITE + alignment || file->descriptors->refuses_direct)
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
    if (status != RS_OK && file->descriptors->refuses_direct)
        return rs_file_write(file, bytes, offset, size, err);
    RS_TRY(status);
    RS_TRY(rs_file_write(file, start, offset, head, err));
    return rs_file_write(file, start + head + body, offset + head + body, size - head - body, err);
}

rs_status rs_file_flush(rs_file *file, rs_error *err) {
    int fd;
    RS_TRY(acquire(&fd, file, CACHED, 0, err));
    int result = rs_call(file->disk->io, fsync, fd);
    if (result == 0)
        errno = file->descriptors->write_error;
    rs_status status = result == 0 && errno == 0 ? RS_OK : fail_writing(file, "sync", err);
    release(file, CACHED);
    return status;
}

/* A descriptor that is no longer in the cache was synced when it left. */
rs_status rs_file_sync(rs_file *file, rs_error *err) {
    rs_disk *disk = file->disk;
    rs_status status = RS_OK;
    pthread_mutex_lock(&disk->lock);
    for (size_t i = disk->open.count; i-- > 0 && status == RS_OK;)
        if (disk->open.items[i]->file == file)
            status = close_at(disk, i, err);
    pthread_mutex_unlock(&disk->lock);
    return status;
}

rs_status rs_file_read_all(const char **out, rs_file *file, rs_arena *arena, rs_error *err) {
    if (file->size > LARGEST_SMALL_FILE)
        return rs_fail(err, RS_EUNSUPPORTED, "%s is %s; the limit for such a file is %s",
                       file->path, rs_bytes_label(file->size).text,
                       rs_bytes_label(LARGEST_SMALL_FILE).text);
    char *bytes;
    RS_NEW(bytes, file->size + 1, arena, err);
    *out = bytes;
    return rs_file_read(bytes, file, 0, file->size, err);
}
