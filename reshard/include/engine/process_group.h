/* Processes that have planned the same conversion, and write it together. Each file has one writer,
 * since not every shared file system lets two hosts write to one page. Rank 0 commits them all. */
#ifndef RS_ENGINE_PROCESS_GROUP_H
#define RS_ENGINE_PROCESS_GROUP_H

#include "checkpoint/plan.h"

/* All processes call the two functions in the same order. */
typedef struct rs_process_group {
    int rank;
    const int *writers; /* (the target's file plans): the rank that writes each */
    void *state;
    /* Waits for all, and fails on all if any gives a failure. */
    rs_status (*agree)(void *state, rs_status own, rs_error *err);
    void (*broadcast)(void *state, void *bytes, uint64_t size, int root);
} rs_process_group;

/* Equally long ranges of one file, a constant pitch apart, and where they lie in memory. */
typedef struct rs_file_runs {
    uint64_t file;
    uint64_t offset;
    uint64_t count;
    uint64_t run_bytes;
    uint64_t file_pitch; /* from one run to the next */
    uint64_t memory_pitch;
} rs_file_runs;

/* Bytes of memory from the start of the first run to the end of the last. */
static inline uint64_t rs_file_runs_span(rs_file_runs runs) {
    return runs.count > 0 ? (runs.count - 1) * runs.memory_pitch + runs.run_bytes : 0;
}

/* A process group whose ranks can all read the whole source, and send each other data. They divide
 * the tiles, so that each byte is read once, and send each write item to its file's writer. The
 * functions take the group's state. */
typedef struct rs_transport {
    rs_process_group group;
    int size;
    /* Until `close`, writes what others send for `target`, on threads of its own. */
    rs_status (*open)(void *state, const rs_metadata *target, rs_error *err);
    /* Waits until all have closed. A rank that has failed makes `must_stop` true for all. */
    void (*close)(void *state, bool has_failed);
    bool (*must_stop)(void *state);
    /* Thread-safe. Has `rank` call rs_write_runs, and returns the outcome. */
    rs_status (*send)(void *state, int rank, rs_file_runs runs, const char *bytes, rs_error *err);
} rs_transport;

/* The most that rs_file_runs_span can be for one message. */
#define RS_MAX_RUNS_SPAN (4 * RS_MIB + 64 * RS_KIB)

/* `group` may be NULL for one process. */
static inline rs_status rs_process_group_agree(const rs_process_group *group, rs_status own,
                                               rs_error *err) {
    return group ? group->agree(group->state, own, err) : own;
}

static inline bool rs_process_group_owns_file(const rs_process_group *group, size_t file) {
    return !group || group->writers[file] == group->rank;
}

/* Gives each file a writer, so that all write about as many bytes. */
rs_status rs_transport_assign_files(rs_transport *transport, const rs_plan *target, rs_error *err);

/* Collective. */
uint64_t rs_transport_sum(const rs_transport *transport, uint64_t own);

/* Writes runs of a target's file, here or at the file's writer. With a count of 0 it flushes the
 * file. `bytes` equals `runs.offset` modulo the page size. `transport` may be NULL. */
rs_status rs_write_runs(const rs_transport *transport, const rs_metadata *target, rs_file_runs runs,
                        const char *bytes, rs_error *err);

/* Collective, after a pass. Each file's checksum terms, of the source and of the target, move to
 * one rank: for the target, to its writer. */
rs_status rs_transport_gather_terms(const rs_transport *transport, const rs_metadata *source,
                                    const rs_metadata *target, rs_error *err);

/* Collective. Gives all ranks the checksums of every file that was written. */
void rs_process_group_share_checksums(const rs_process_group *group, const rs_metadata *target);

#endif
