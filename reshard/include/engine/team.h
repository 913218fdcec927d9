/* Processes that have planned the same conversion, and write it together. Each file has one writer,
 * since not every shared file system lets two hosts write to one page. Rank 0 commits them all. */
#ifndef RS_ENGINE_TEAM_H
#define RS_ENGINE_TEAM_H

#include "checkpoint/target.h"

/* All members call the two functions in the same order. */
typedef struct rs_team {
    int rank;
    const int *writers; /* (the target's drafts): the rank that writes each */
    void *state;
    /* Waits for all, and fails on all if any gives a failure. */
    rs_status (*agree)(void *state, rs_status own, rs_error *err);
    void (*broadcast)(void *state, void *bytes, uint64_t size, int root);
} rs_team;

/* Writes of equal runs to another member's file. One of no runs makes the earlier ones durable. */
typedef struct rs_errand {
    uint64_t file;
    uint64_t offset;
    uint64_t runs;
    uint64_t run_bytes;
    uint64_t file_pitch; /* from one run to the next */
    uint64_t memory_pitch;
} rs_errand;

static inline uint64_t rs_errand_bytes(rs_errand errand) {
    return errand.runs > 0 ? (errand.runs - 1) * errand.memory_pitch + errand.run_bytes : 0;
}

/* A team whose members can all read the whole source. They share out the tiles, so that each byte
 * is read once, and send what they make of them to the files' writers. The conversion chooses
 * those. The functions take the team's state. */
typedef struct rs_relay {
    rs_team team;
    int size;
    /* Until `close`, runs the errands that others send for `target`, on threads of its own. */
    rs_status (*open)(void *state, const rs_metadata *target, rs_error *err);
    /* Waits until all have closed. A member that has failed makes `must_stop` true for all. */
    void (*close)(void *state, bool has_failed);
    bool (*must_stop)(void *state);
    /* Thread-safe. Waits for the errand, and gives its outcome. */
    rs_status (*send)(void *state, int rank, rs_errand errand, const char *bytes, rs_error *err);
} rs_relay;

/* No errand is longer. */
#define RS_LONGEST_ERRAND (4 * RS_MIB + 64 * RS_KIB)

/* `team` may be NULL for one process. */
static inline rs_status rs_team_agree(const rs_team *team, rs_status own, rs_error *err) {
    return team ? team->agree(team->state, own, err) : own;
}

static inline bool rs_team_lets_write(const rs_team *team, size_t file) {
    return !team || team->writers[file] == team->rank;
}

/* Gives each file a writer, so that all write about as many bytes. */
rs_status rs_relay_deal_files(rs_relay *relay, const rs_target *target, rs_error *err);

/* Collective. */
uint64_t rs_relay_sum(const rs_relay *relay, uint64_t own);

/* Runs an errand on a target's file, here or at its writer. `bytes` has the same place in a page
 * as the errand's offset. `relay` may be NULL. */
rs_status rs_relay_write(const rs_relay *relay, const rs_metadata *target, rs_errand errand,
                         const char *bytes, rs_error *err);

/* Collective, after a pass. Each file's checksum terms, of the source and of the target, move to
 * one member: for the target, to its writer. */
rs_status rs_relay_gather_terms(const rs_relay *relay, const rs_metadata *source,
                                const rs_metadata *target, rs_error *err);

/* Collective. Gives all members the checksums of every file that was written. */
void rs_team_share_checksums(const rs_team *team, const rs_metadata *target);

#endif
