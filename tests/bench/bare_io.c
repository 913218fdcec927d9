/* Moves as many bytes as a conversion, and does nothing else: this is about the least time that
 * one disk allows. Its transfers are long, aligned, direct and several at a time. */
#include "driver.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define THREADS 4
#define CHUNK_BYTES (4 * RS_MIB)
#define LEAST_SHARE_READ 0.95 /* of the bytes asked for, since the tails of files are left out */

typedef struct source {
    int fd;
    uint64_t chunks; /* whole ones */
} source;

static source *sources;
static size_t source_count;
static int target;
static uint64_t chunks_to_read;
static uint64_t chunks_to_write;
static _Atomic uint64_t next_chunk;

static source open_source(const char *path) {
    struct stat status;
    int fd = open(path, O_RDONLY | O_DIRECT);
    require_call(fd >= 0 && fstat(fd, &status) == 0, "read directly from", path);
    return (source){.fd = fd, .chunks = status.st_size / CHUNK_BYTES};
}

static void open_sources(char **paths, size_t count) {
    uint64_t chunks = 0;
    sources = calloc(count + 1, sizeof *sources);
    require(sources != NULL, "out of memory");
    for (; source_count < count; source_count++) {
        sources[source_count] = open_source(paths[source_count]);
        chunks += sources[source_count].chunks;
    }
    require((double)chunks >= LEAST_SHARE_READ * (double)chunks_to_read,
            "the source's files are too small to read that much in long transfers");
}

static void read_chunk(char *buffer, uint64_t chunk) {
    for (size_t i = 0; i < source_count; i++) {
        if (chunk < sources[i].chunks) {
            ssize_t count = pread(sources[i].fd, buffer, CHUNK_BYTES, (off_t)(chunk * CHUNK_BYTES));
            require(count == CHUNK_BYTES, "cannot read a source");
            return;
        }
        chunk -= sources[i].chunks;
    }
}

static void write_chunk(const char *buffer, uint64_t chunk) {
    ssize_t count = pwrite(target, buffer, CHUNK_BYTES, (off_t)(chunk * CHUNK_BYTES));
    require(count == CHUNK_BYTES, "cannot write the target");
}

static void *move_chunks(void *unused) {
    char *buffer = aligned_alloc(CHUNK_BYTES, CHUNK_BYTES);
    require(buffer != NULL, "out of memory");
    madvise(buffer, CHUNK_BYTES, MADV_HUGEPAGE);
    memset(buffer, 1, CHUNK_BYTES); /* a disk may skip zeros */
    uint64_t end = rs_max(chunks_to_read, chunks_to_write);
    for (uint64_t chunk = next_chunk++; chunk < end; chunk = next_chunk++) {
        if (chunk < chunks_to_read)
            read_chunk(buffer, chunk);
        if (chunk < chunks_to_write)
            write_chunk(buffer, chunk);
    }
    free(buffer);
    return unused;
}

int main(int argc, char **argv) {
    pthread_t threads[THREADS];
    require(argc >= 4, "give TARGET BYTES_TO_WRITE BYTES_TO_READ SOURCE_FILE...");
    chunks_to_write = strtoull(argv[2], NULL, 10) / CHUNK_BYTES;
    chunks_to_read = strtoull(argv[3], NULL, 10) / CHUNK_BYTES;
    open_sources(argv + 4, argc - 4);
    target = open(argv[1], O_WRONLY | O_CREAT | O_EXCL | O_DIRECT, 0644);
    require_call(target >= 0, "write directly to", argv[1]);
    require_call(rs_posix_io.allocate(&rs_posix_io, target, chunks_to_write * CHUNK_BYTES) == 0,
                 "reserve space for", argv[1]);
    for (int i = 0; i < THREADS; i++)
        require(pthread_create(&threads[i], NULL, move_chunks, NULL) == 0, "cannot start a thread");
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return 0;
}
