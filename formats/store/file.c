#include "store.h"

#include "base/size.h"

#include <string.h>
#include <sys/resource.h>

#define LARGEST_SMALL_FILE (256 * RS_MIB)

static void free_disk(void *resource) {
    rs_disk *disk = resource;
    rs_disk_close_files(disk);
    pthread_mutex_destroy(&disk->lock);
    pthread_cond_destroy(&disk->is_idle);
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
    pthread_cond_init(&disk->is_idle, NULL);
    *out = disk;
    return rs_arena_defer(arena, free_disk, disk, err);
}

const rs_io *rs_disk_io(const rs_disk *disk) {
    return disk->io;
}

size_t rs_disk_open_limit(const rs_disk *disk) {
    return disk->open_limit;
}

size_t rs_disk_alignment(const rs_disk *disk) {
    return disk->alignment;
}

static rs_status allocate_file(rs_file **out, rs_disk *disk, const char *path, rs_error *err) {
    rs_file *file;
    RS_NEW(file, 1, &disk->arena, err);
    RS_NEW(file->state, 1, &disk->arena, err);
    file->disk = disk;
    file->state->store = rs_store_of(path);
    file->state->refuses_direct = file->state->store != &rs_posix_store;
    for (size_t i = 0; i < RS_COUNT(file->state->descriptors); i++)
        file->state->descriptors[i] = (rs_descriptor){.file = file, .fd = -1};
    *out = file;
    return rs_arena_printf(&file->path, &disk->arena, err, "%s", path);
}

rs_status rs_file_new(rs_file **out, rs_disk *disk, const char *path, rs_error *err) {
    pthread_mutex_lock(&disk->lock);
    rs_status status = allocate_file(out, disk, path, err);
    pthread_mutex_unlock(&disk->lock);
    return status;
}

rs_status rs_file_open(rs_file **out, rs_disk *disk, const char *path, rs_error *err) {
    RS_TRY(rs_file_new(out, disk, path, err));
    return (*out)->state->store->open(*out, err);
}

rs_status rs_file_in_memory(rs_file **out, rs_disk *disk, const char *path, const char *bytes,
                            uint64_t size, rs_error *err) {
    RS_TRY(rs_file_new(out, disk, path, err));
    (*out)->size = size;
    (*out)->memory = bytes;
    (*out)->state->store = NULL;
    (*out)->state->refuses_direct = true;
    return RS_OK;
}

rs_status rs_file_decoded(rs_file **out, const rs_file *stored, uint64_t size, rs_decoder *decode,
                          const void *state, rs_error *err) {
    RS_TRY(rs_file_in_memory(out, stored->disk, stored->path, "", size, err));
    (*out)->decode = decode;
    (*out)->decoder_state = state;
    return RS_OK;
}

rs_status rs_file_fail_cut(const rs_file *file, uint64_t end, rs_error *err) {
    return rs_fail(err, RS_ECORRUPT, "%s is cut short at byte %" PRIu64 "; copy it again",
                   file->path, end);
}

rs_status rs_file_check_range(const rs_file *file, uint64_t offset, uint64_t size, rs_error *err) {
    uint64_t end;
    if (!rs_add_u64(&end, offset, size) || end > file->size)
        return rs_file_fail_cut(file, file->size, err);
    return RS_OK;
}

bool rs_file_has_changed(const rs_file *file) {
    return file->state && file->state->has_changed;
}

rs_status rs_file_fail_changed(rs_file *file, rs_error *err) {
    file->state->has_changed = true;
    return rs_fail(err, RS_EIO,
                   "%s changed while it was being read; wait until it is written, and run again",
                   file->path);
}

uint64_t rs_file_version(const rs_file *file, bool is_for_all_hosts) {
    return is_for_all_hosts ? file->state->shared_version : file->state->version;
}

rs_status rs_file_read(void *bytes, rs_file *file, uint64_t offset, uint64_t size, rs_error *err) {
    RS_TRY(rs_file_check_range(file, offset, size, err));
    if (file->decode)
        return file->decode(bytes, file->decoder_state, offset, size, err);
    if (!file->memory)
        return file->state->store->read(bytes, file, offset, size, err);
    memcpy(bytes, file->memory + offset, size);
    return RS_OK;
}

rs_status rs_file_put(rs_file *file, uint64_t number, const void *bytes, uint64_t offset,
                      uint64_t size, rs_error *err) {
    return file->state->store->put(file, number, bytes, offset, size, err);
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
