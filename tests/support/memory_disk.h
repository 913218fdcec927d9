/* A file system in memory, behind the table of file calls. Any call can be made to fail, and it
 * knows what was never synced, so that it can lose that as a power cut would. As on NFS, a file
 * that is removed while it is open stays in its folder, under another name, until it is closed. It
 * has no links or modes, and takes every path from its root. Thread-safe. */
#ifndef RS_TESTS_MEMORY_DISK_H
#define RS_TESTS_MEMORY_DISK_H

#include "base/map.h"
#include "base/size.h"
#include "copy/crc.h"
#include "store/io.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MEMORY_DISK_NODES 1024
#define MEMORY_DISK_DESCRIPTORS 1024
#define MEMORY_DISK_NOWHERE (-1)

typedef struct memory_bytes {
    char *bytes;
    uint64_t size;
} memory_bytes;

typedef struct memory_place {
    int parent; /* MEMORY_DISK_NOWHERE for a node without a name */
    char name[NAME_MAX + 1];
} memory_place;

/* A file or a folder. Syncing a file makes its content durable, and syncing a folder the places of
 * the nodes that came into it or left it. */
typedef struct memory_node {
    bool is_folder;
    bool is_removed; /* but open, and so still in its folder */
    long changes;    /* stands in for its times */
    int locker;      /* a descriptor plus 1, or 0 */
    memory_place place;
    memory_place durable_place;
    memory_bytes content;
    memory_bytes durable_content;
} memory_node;

typedef struct memory_fault {
    long call;     /* counted from 1; 0 for none */
    int error;     /* 0 makes a read or write short, and does nothing to other calls */
    bool persists; /* every later call fails too, as if the process had died */
} memory_fault;

typedef struct memory_disk {
    rs_io io;
    pthread_mutex_t lock;
    memory_fault fault;
    bool cannot_exchange;
    bool cannot_rename_folders; /* as a bucket mount, which is also the next */
    bool only_appends;
    bool spoils_files; /* what it stores of a file has the last byte wrong */
    uint64_t capacity; /* bytes */
    long calls;
    uint64_t bytes_read;
    int open_count;
    int opened[MEMORY_DISK_DESCRIPTORS]; /* a node plus 1, or 0 */
    int node_count;
    memory_node *nodes[MEMORY_DISK_NODES]; /* the first is the root */
} memory_disk;

/* Not calloc, which the sweeps of allocations count. It is volatile, or clang would make a calloc
 * of it and the zeroing that follows. */
static void *(*const volatile memory_realloc)(void *, size_t) = realloc;

static inline void memory_resize(memory_bytes *content, uint64_t size) {
    content->bytes = memory_realloc(content->bytes, size + 1);
    if (!content->bytes)
        abort();
    memset(content->bytes + rs_min(content->size, size), 0, size + 1 - rs_min(content->size, size));
    content->size = size;
}

static inline void memory_assign(memory_bytes *to, const void *bytes, uint64_t size) {
    memory_resize(to, size);
    if (size > 0)
        memcpy(to->bytes, bytes, size);
}

static inline int memory_fail(int error) {
    errno = error;
    return -1;
}

/* ---- Names. Each gives a node's number, or -1 and errno. ---- */

static inline int memory_child(const memory_disk *disk, int parent, const char *name) {
    if (!disk->nodes[parent]->is_folder)
        return memory_fail(ENOTDIR);
    if (strcmp(name, ".") == 0 || *name == '\0')
        return parent;
    if (strcmp(name, "..") == 0)
        return parent == 0 ? 0 : disk->nodes[parent]->place.parent;
    for (int i = 1; i < disk->node_count; i++)
        if (disk->nodes[i]->place.parent == parent && strcmp(disk->nodes[i]->place.name, name) == 0)
            return i;
    return memory_fail(ENOENT);
}

/* Sets `place` to where the node is or could be, or else to nowhere. */
static inline int memory_locate(memory_place *place, const memory_disk *disk, const char *path) {
    for (int node = 0;; path++) {
        size_t length = strcspn(path, "/");
        *place = (memory_place){.parent = MEMORY_DISK_NOWHERE, .name = ""};
        if (length > NAME_MAX)
            return memory_fail(ENAMETOOLONG);
        memcpy(place->name, path, length);
        path += length;
        if (*path == '\0' && disk->nodes[node]->is_folder)
            place->parent = node;
        node = memory_child(disk, node, place->name);
        if (node < 0 || *path == '\0')
            return node;
    }
}

static inline int memory_find(const memory_disk *disk, const char *path) {
    memory_place place;
    return memory_locate(&place, disk, path);
}

static inline int memory_add_node(memory_disk *disk, memory_node fields) {
    memory_node *node =
        disk->node_count < MEMORY_DISK_NODES ? memory_realloc(NULL, sizeof *node) : NULL;
    if (!node)
        return memory_fail(ENOSPC);
    *node = fields;
    node->is_removed = false; /* a copy of a disk has no open files */
    node->content = node->durable_content = (memory_bytes){0};
    memory_assign(&node->content, fields.content.bytes, fields.content.size);
    memory_assign(&node->durable_content, fields.durable_content.bytes,
                  fields.durable_content.size);
    disk->nodes[disk->node_count] = node;
    return disk->node_count++;
}

static inline int memory_create(memory_disk *disk, const char *path, bool is_folder) {
    memory_node node = {.is_folder = is_folder, .durable_place.parent = MEMORY_DISK_NOWHERE};
    if (memory_locate(&node.place, disk, path) >= 0)
        return memory_fail(EEXIST);
    return node.place.parent == MEMORY_DISK_NOWHERE ? -1 : memory_add_node(disk, node);
}

static inline bool memory_has_children(const memory_disk *disk, int folder) {
    for (int i = 1; i < disk->node_count; i++)
        if (disk->nodes[i]->place.parent == folder)
            return true;
    return false;
}

static inline uint64_t memory_free_bytes(const memory_disk *disk) {
    uint64_t used = 0;
    for (int i = 1; i < disk->node_count; i++)
        if (disk->nodes[i]->place.parent != MEMORY_DISK_NOWHERE)
            used += disk->nodes[i]->content.size;
    return disk->capacity - rs_min(used, disk->capacity);
}

static inline bool memory_is_open(const memory_disk *disk, int node) {
    for (int fd = 0, seen = 0; seen < disk->open_count; fd++) {
        if (disk->opened[fd] == node + 1)
            return true;
        seen += disk->opened[fd] != 0;
    }
    return false;
}

/* ---- The calls. Each runs between memory_enter and memory_leave. ---- */

static inline bool memory_is_faulty_call(const memory_disk *disk) {
    const memory_fault *fault = &disk->fault;
    return fault->call > 0 &&
           (disk->calls == fault->call || (fault->persists && disk->calls > fault->call));
}

/* Gives NULL, and errno, for a call that is to fail. */
static inline memory_disk *memory_enter(const rs_io *io) {
    memory_disk *disk = (memory_disk *)io;
    pthread_mutex_lock(&disk->lock);
    disk->calls++;
    if (!memory_is_faulty_call(disk) || disk->fault.error == 0)
        return disk;
    errno = disk->fault.error;
    return NULL;
}

static inline int memory_leave(const rs_io *io, int64_t result) {
    pthread_mutex_unlock(&((memory_disk *)io)->lock);
    return (int)result;
}

/* A closed descriptor is a fault of the code under test. */
static inline memory_node *memory_opened(const memory_disk *disk, int fd) {
    if (fd < 0 || fd >= MEMORY_DISK_DESCRIPTORS || disk->opened[fd] == 0)
        abort();
    return disk->nodes[disk->opened[fd] - 1];
}

static inline int memory_open(const rs_io *io, const char *path, int flags) {
    memory_disk *disk = memory_enter(io);
    int node = disk && !(flags & O_EXCL) ? memory_find(disk, path) : -1;
    if (disk && node < 0 && (flags & O_CREAT))
        node = memory_create(disk, path, false);
    for (int fd = 0; node >= 0 && fd < MEMORY_DISK_DESCRIPTORS; fd++) {
        if (disk->opened[fd] == 0) {
            disk->opened[fd] = node + 1;
            disk->open_count++;
            return memory_leave(io, fd);
        }
    }
    return memory_leave(io, node < 0 ? -1 : memory_fail(EMFILE));
}

/* As on Linux, the descriptor is gone even if this fails. */
static inline int memory_close(const rs_io *io, int fd) {
    bool fails = !memory_enter(io);
    memory_disk *disk = (memory_disk *)io;
    memory_node *node = memory_opened(disk, fd);
    if (node->locker == fd + 1)
        node->locker = 0;
    int index = disk->opened[fd] - 1;
    disk->opened[fd] = 0;
    disk->open_count--;
    if (node->is_removed && !memory_is_open(disk, index))
        node->place.parent = MEMORY_DISK_NOWHERE;
    return memory_leave(io, fails ? -1 : 0);
}

static inline size_t memory_shortened(const memory_disk *disk, size_t size) {
    return memory_is_faulty_call(disk) ? (size + 1) / 2 : size;
}

static inline ssize_t memory_pread(const rs_io *io, int fd, void *bytes, size_t size,
                                   uint64_t offset) {
    memory_disk *disk = memory_enter(io);
    if (!disk)
        return memory_leave(io, -1);
    const memory_bytes *content = &memory_opened(disk, fd)->content;
    offset = rs_min(offset, content->size);
    size = memory_shortened(disk, rs_min(size, content->size - offset));
    memcpy(bytes, content->bytes + offset, size);
    disk->bytes_read += size;
    return memory_leave(io, (int64_t)size);
}

static inline int memory_extend(memory_disk *disk, memory_node *node, uint64_t size) {
    node->changes++;
    if (size <= node->content.size)
        return 0;
    if (size - node->content.size > memory_free_bytes(disk))
        return memory_fail(ENOSPC);
    memory_resize(&node->content, size);
    return 0;
}

static inline ssize_t memory_pwrite(const rs_io *io, int fd, const void *bytes, size_t size,
                                    uint64_t offset) {
    memory_disk *disk = memory_enter(io);
    if (!disk)
        return memory_leave(io, -1);
    memory_node *node = memory_opened(disk, fd);
    size = memory_shortened(disk, size);
    if (disk->only_appends && offset != node->content.size)
        return memory_leave(io, memory_fail(EINVAL));
    if (memory_extend(disk, node, offset + size) != 0)
        return memory_leave(io, -1);
    memcpy(node->content.bytes + offset, bytes, size);
    return memory_leave(io, (int64_t)size);
}

static inline int memory_fsync(const rs_io *io, int fd) {
    memory_disk *disk = memory_enter(io);
    if (!disk)
        return memory_leave(io, -1);
    memory_node *synced = memory_opened(disk, fd);
    memory_assign(&synced->durable_content, synced->content.bytes, synced->content.size);
    if (disk->spoils_files && synced->content.size > 0)
        synced->durable_content.bytes[synced->content.size - 1] ^= 1;
    for (int i = 1; i < disk->node_count; i++) {
        memory_node *node = disk->nodes[i];
        if (node->place.parent == disk->opened[fd] - 1 ||
            node->durable_place.parent == disk->opened[fd] - 1)
            node->durable_place = node->place;
    }
    return memory_leave(io, 0);
}

static inline int memory_uncache(const rs_io *io, int fd) {
    memory_disk *disk = memory_enter(io);
    if (!disk)
        return memory_leave(io, -1);
    memory_node *node = memory_opened(disk, fd);
    memory_assign(&node->content, node->durable_content.bytes, node->durable_content.size);
    return memory_leave(io, 0);
}

static inline int memory_allocate(const rs_io *io, int fd, uint64_t size) {
    memory_disk *disk = memory_enter(io);
    return memory_leave(io, disk ? memory_extend(disk, memory_opened(disk, fd), size) : -1);
}

static inline int memory_lock(const rs_io *io, int fd, const char *path) {
    memory_disk *disk = memory_enter(io);
    if (!disk)
        return memory_leave(io, -1);
    memory_node *node = memory_opened(disk, fd);
    if (node->locker != 0 || memory_find(disk, path) != disk->opened[fd] - 1)
        return memory_leave(io, memory_fail(EWOULDBLOCK));
    node->locker = fd + 1;
    return memory_leave(io, 0);
}

static inline int memory_stat(const rs_io *io, const char *path, bool follow_links,
                              struct stat *status) {
    (void)follow_links;
    memory_disk *disk = memory_enter(io);
    int found = disk ? memory_find(disk, path) : -1;
    if (found < 0)
        return memory_leave(io, -1);
    const memory_node *node = disk->nodes[found];
    *status = (struct stat){.st_ino = found + 1,
                            .st_mode = node->is_folder ? S_IFDIR : S_IFREG,
                            .st_size = (off_t)node->content.size,
                            .st_mtim.tv_sec = node->changes};
    return memory_leave(io, 0);
}

static inline int memory_is_mount_point(const rs_io *io, const char *path, const char *parent) {
    (void)parent;
    memory_disk *disk = memory_enter(io);
    int found = disk ? memory_find(disk, path) : -1;
    return memory_leave(io, found < 0 ? -1 : found == 0);
}

static inline int memory_copy_access(const rs_io *io, const char *from, const char *to) {
    memory_disk *disk = memory_enter(io);
    bool has_both = disk && memory_find(disk, from) >= 0 && memory_find(disk, to) >= 0;
    return memory_leave(io, has_both ? 0 : -1);
}

static inline int memory_free_space(const rs_io *io, const char *path, uint64_t *bytes) {
    memory_disk *disk = memory_enter(io);
    if (!disk || memory_find(disk, path) < 0)
        return memory_leave(io, -1);
    *bytes = memory_free_bytes(disk);
    return memory_leave(io, 0);
}

static inline int memory_mkdir(const rs_io *io, const char *path) {
    memory_disk *disk = memory_enter(io);
    return memory_leave(io, disk && memory_create(disk, path, true) >= 0 ? 0 : -1);
}

static inline int memory_unlink(memory_disk *disk, int index) {
    memory_node *node = disk->nodes[index];
    if (node->is_removed || memory_has_children(disk, index))
        return memory_fail(node->is_removed ? EBUSY : ENOTEMPTY);
    node->is_removed = !node->is_folder && memory_is_open(disk, index);
    if (node->is_removed)
        snprintf(node->place.name, sizeof node->place.name, ".nfs%024x", index);
    else
        node->place.parent = MEMORY_DISK_NOWHERE;
    return 0;
}

static inline int memory_rename(const rs_io *io, const char *from, const char *to) {
    memory_disk *disk = memory_enter(io);
    int moved = disk ? memory_find(disk, from) : -1;
    if (moved < 0)
        return memory_leave(io, -1);
    if (disk->cannot_rename_folders && disk->nodes[moved]->is_folder)
        return memory_leave(io, memory_fail(ENOSYS));
    memory_place place;
    int replaced = memory_locate(&place, disk, to);
    if (place.parent == MEMORY_DISK_NOWHERE || (replaced >= 0 && memory_unlink(disk, replaced)))
        return memory_leave(io, -1);
    disk->nodes[moved]->place = place;
    return memory_leave(io, 0);
}

static inline int memory_exchange(const rs_io *io, const char *a, const char *b) {
    memory_disk *disk = memory_enter(io);
    if (!disk || disk->cannot_exchange)
        return memory_leave(io, disk ? memory_fail(EINVAL) : -1);
    memory_place places[2];
    int nodes[2] = {memory_locate(&places[0], disk, a), memory_locate(&places[1], disk, b)};
    if (nodes[0] < 0 || nodes[1] < 0)
        return memory_leave(io, -1);
    disk->nodes[nodes[0]]->place = places[1];
    disk->nodes[nodes[1]]->place = places[0];
    return memory_leave(io, 0);
}

static inline int memory_remove(const rs_io *io, const char *path) {
    memory_disk *disk = memory_enter(io);
    int node = disk ? memory_find(disk, path) : -1;
    return memory_leave(io, node < 0 ? -1 : memory_unlink(disk, node));
}

static inline int memory_list(const rs_io *io, const char *path,
                              bool (*visit)(void *, const char *), void *state) {
    memory_disk *disk = memory_enter(io);
    int folder = disk ? memory_find(disk, path) : -1;
    if (folder < 0 || !disk->nodes[folder]->is_folder)
        return memory_leave(io, folder < 0 ? -1 : memory_fail(ENOTDIR));
    for (int i = 1; i < disk->node_count; i++)
        if (disk->nodes[i]->place.parent == folder && !visit(state, disk->nodes[i]->place.name))
            break;
    return memory_leave(io, 0);
}

/* ---- For the test, while no call is under way. ---- */

/* An empty disk, or a copy of the files on `original`. */
static inline memory_disk *memory_disk_new(const memory_disk *original) {
    memory_disk *disk = memory_realloc(NULL, sizeof *disk);
    if (!disk)
        abort();
    *disk = (memory_disk){
        .io = {.open = memory_open,
               .close = memory_close,
               .pread = memory_pread,
               .pwrite = memory_pwrite,
               .fsync = memory_fsync,
               .uncache = memory_uncache,
               .allocate = memory_allocate,
               .lock = memory_lock,
               .stat = memory_stat,
               .is_mount_point = memory_is_mount_point,
               .copy_access = memory_copy_access,
               .free_space = memory_free_space,
               .mkdir = memory_mkdir,
               .rename = memory_rename,
               .exchange = memory_exchange,
               .remove = memory_remove,
               .list = memory_list},
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .cannot_exchange = original && original->cannot_exchange,
        .capacity = original ? original->capacity : 32 * RS_MIB,
    };
    memory_place nowhere = {.parent = MEMORY_DISK_NOWHERE, .name = ""};
    if (memory_add_node(
            disk, (memory_node){.is_folder = true, .place = nowhere, .durable_place = nowhere}) !=
        0)
        abort();
    for (int i = 1; original && i < original->node_count; i++)
        memory_add_node(disk, *original->nodes[i]);
    return disk;
}

static inline void memory_disk_free(memory_disk *disk) {
    for (int i = 0; i < disk->node_count; i++) {
        free(disk->nodes[i]->content.bytes);
        free(disk->nodes[i]->durable_content.bytes);
        free(disk->nodes[i]);
    }
    free(disk);
}

/* Makes a durable file, or with NULL bytes a folder, and any folders above it. */
static inline memory_node *memory_disk_put(memory_disk *disk, const char *path, const void *bytes,
                                           uint64_t size) {
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s", (int)(strrchr(path, '/') - path), path);
    if (memory_find(disk, parent) < 0)
        memory_disk_put(disk, parent, NULL, 0);
    int index = memory_create(disk, path, !bytes);
    if (index < 0)
        abort();
    memory_node *node = disk->nodes[index];
    node->durable_place = node->place;
    memory_assign(&node->content, bytes, bytes ? size : 0);
    memory_assign(&node->durable_content, bytes, bytes ? size : 0);
    return node;
}

/* The caller frees the bytes, which a NUL follows. */
static inline memory_bytes memory_read_real_file(const char *path) {
    memory_bytes content = {0};
    struct stat status;
    FILE *file = fopen(path, "rb");
    if (!file || stat(path, &status) != 0) {
        perror(path);
        abort();
    }
    memory_resize(&content, status.st_size);
    if (fread(content.bytes, 1, content.size, file) != content.size)
        abort();
    fclose(file);
    return content;
}

/* Copies a real file or folder, in the order of its names. */
static inline void memory_disk_import(memory_disk *disk, const char *path, const char *real_path) {
    struct dirent **entries;
    int count = scandir(real_path, &entries, NULL, alphasort);
    if (count < 0) {
        memory_bytes content = memory_read_real_file(real_path);
        memory_disk_put(disk, path, content.bytes, content.size);
        free(content.bytes);
        return;
    }
    for (int i = 0; i < count; i++) {
        char inside[2][PATH_MAX];
        if (snprintf(inside[0], PATH_MAX, "%s/%s", path, entries[i]->d_name) >= PATH_MAX ||
            snprintf(inside[1], PATH_MAX, "%s/%s", real_path, entries[i]->d_name) >= PATH_MAX)
            abort();
        if (strcmp(entries[i]->d_name, ".") != 0 && strcmp(entries[i]->d_name, "..") != 0)
            memory_disk_import(disk, inside[0], inside[1]);
        free(entries[i]);
    }
    free(entries);
}

static inline uint64_t memory_digest_of(const memory_disk *disk, int index) {
    const memory_node *node = disk->nodes[index];
    uint64_t sum = rs_mix(2 * node->content.size + node->is_folder + 1) +
                   rs_crc32(node->content.bytes, node->content.size);
    for (int i = 1; node->is_folder && i < disk->node_count; i++)
        if (disk->nodes[i]->place.parent == index)
            sum += rs_mix(rs_hash_name(disk->nodes[i]->place.name) + memory_digest_of(disk, i));
    return sum;
}

/* Of the names and bytes at and below a path; 0 if nothing is there. */
static inline uint64_t memory_digest(const memory_disk *disk, const char *path) {
    int node = memory_find(disk, path);
    return node < 0 ? 0 : memory_digest_of(disk, node);
}

/* A file system may write names and contents in either order, so a cut can lose either, or both. */
typedef enum memory_loss {
    LOSES_NOTHING = 0,
    LOSES_CONTENTS = 1,
    LOSES_NAMES = 2,
    LOSES_BOTH = 3,
} memory_loss;

/* A file whose name outlives its content keeps its size, and has zeros where it was not synced. */
static inline void memory_disk_cut_power(memory_disk *disk, memory_loss loss) {
    for (int i = 1; i < disk->node_count; i++) {
        memory_node *node = disk->nodes[i];
        uint64_t size = loss == LOSES_BOTH ? node->durable_content.size : node->content.size;
        node->is_removed = false;
        if (loss & LOSES_NAMES)
            node->place = node->durable_place;
        if (loss & LOSES_CONTENTS)
            memory_assign(&node->content, node->durable_content.bytes, node->durable_content.size);
        memory_resize(&node->content, size);
    }
}

#endif
