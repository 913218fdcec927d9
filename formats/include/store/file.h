/* Files, in a file system or at s3://bucket/key. A checkpoint can have more files than a process
 * may hold open, so descriptors come from a bounded cache. Opening, reading and writing are
 * thread-safe. */
#ifndef RS_STORE_FILE_H
#define RS_STORE_FILE_H

#include "base/arena.h"
#include "store/io.h"

/* A table of file calls, with the cache of descriptors, and what is known of buckets. */
typedef struct rs_disk rs_disk;

/* The arena owns the disk, and must outlive its files. */
rs_status rs_disk_new(rs_disk **out, const rs_io *io, rs_arena *arena, rs_error *err);
const rs_io *rs_disk_io(const rs_disk *disk);
/* Direct I/O moves whole, aligned multiples of this many bytes. */
size_t rs_disk_alignment(const rs_disk *disk);
/* How many descriptors the cache keeps. */
size_t rs_disk_open_limit(const rs_disk *disk);
/* Closes the descriptors that no call is using, without syncing them. The files open again on
 * demand. NFS and FUSE cannot remove a folder that holds an open file. */
void rs_disk_close_files(rs_disk *disk);

/* Gives a range of bytes that lie in another file in another form. Thread-safe. */
typedef rs_status rs_decoder(void *bytes, const void *state, uint64_t offset, uint64_t size,
                             rs_error *err);

typedef struct rs_file {
    rs_disk *disk;
    const char *path;
    uint64_t size;
    struct rs_checksums *checksums; /* NULL if none are known */
    struct rs_file_state *state;
    const char *memory; /* its bytes, if it is not on a disk */
    rs_decoder *decode; /* set by rs_file_decoded, and for views (store/held.h) */
    const void *decoder_state;
} rs_file;

/* Both return a file that the disk owns. Opening is read-only. Creating makes `size` zeros, and
 * is only for a file system; see rs_commit_create. */
rs_status rs_file_open(rs_file **out, rs_disk *disk, const char *path, rs_error *err);
rs_status rs_file_create(rs_file **out, rs_disk *disk, const char *path, uint64_t size,
                         rs_error *err);

/* Opens a file that an earlier run created, to write more of it. */
rs_status rs_file_reopen(rs_file **out, rs_disk *disk, const char *path, rs_error *err);

/* A read-only file that borrows its bytes: a member of an archive, say. */
rs_status rs_file_in_memory(rs_file **out, rs_disk *disk, const char *path, const char *bytes,
                            uint64_t size, rs_error *err);

/* A read-only file of `size` bytes that are decoded from `stored` as they are read. */
rs_status rs_file_decoded(rs_file **out, const rs_file *stored, uint64_t size, rs_decoder *decode,
                          const void *state, rs_error *err);

/* Fails with a message about a cut file unless the range lies inside it. */
rs_status rs_file_check_range(const rs_file *file, uint64_t offset, uint64_t size, rs_error *err);

/* Fails if a file that was read since the last such check has changed since it was opened. */
rs_status rs_file_check_unchanged(rs_file *file, rs_error *err);
/* Whether that check has failed. */
bool rs_file_has_changed(const rs_file *file);

/* Changes when the file, as it was opened, is written or replaced. The hosts of a shared file
 * system agree on less, which `is_for_all_hosts` asks for. */
uint64_t rs_file_version(const rs_file *file, bool is_for_all_hosts);

/* Stores a part of a file of rs_commit_create. Where the store has a least part size, parts are
 * numbered from 0, tile the file, and are durable at once. They may come in any order, from any
 * process, and again. Elsewhere this is rs_file_write_bulk. */
rs_status rs_file_put(rs_file *file, uint64_t number, const void *bytes, uint64_t offset,
                      uint64_t size, rs_error *err);

/* Through the page cache. Writing is only for a file system. */
rs_status rs_file_read(void *bytes, rs_file *file, uint64_t offset, uint64_t size, rs_error *err);
rs_status rs_file_write(rs_file *file, const void *bytes, uint64_t offset, uint64_t size,
                        rs_error *err);

/* Whether a range is known to be in memory, so that reading it is only a copy. */
rs_status rs_file_is_cached(bool *out, rs_file *file, uint64_t offset, uint64_t size,
                            rs_error *err);

/* As rs_file_read and rs_file_write, but long ranges bypass the page cache where the file system
 * allows. The address of `bytes` equals `offset` modulo the alignment, and a read may overwrite the
 * rest of the first and last aligned unit. */
rs_status rs_file_read_bulk(void *bytes, rs_file *file, uint64_t offset, uint64_t size,
                            rs_error *err);
rs_status rs_file_write_bulk(rs_file *file, const void *bytes, uint64_t offset, uint64_t size,
                             rs_error *err);

/* Makes what was written so far durable, while other threads write on. Fails for good once a write
 * or a sync has failed, since that may have been the only word of earlier bytes that were lost. */
rs_status rs_file_flush(rs_file *file, rs_error *err);
/* Makes a written file durable, and closes its descriptors. */
rs_status rs_file_sync(rs_file *file, rs_error *err);

/* What editors on Windows put before a text. */
#define RS_BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* The whole of a small file, followed by a NUL. */
rs_status rs_file_read_all(const char **out, rs_file *file, rs_arena *arena, rs_error *err);

#endif
