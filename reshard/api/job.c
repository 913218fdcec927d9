#include "job.h"

#define DEFAULT_MOST_WORDS ((size_t)1 << 20)
#define WORDS_ON_STACK 4096

rs_status rs_job_check(const rs_job *job, rs_error *err) {
    if (job->rank < 0 || job->rank >= job->ranks)
        return rs_fail(err, RS_EUSAGE, "a job of %d has no rank %d", job->ranks, job->rank);
    if (job->ranks > 1 && !job->sum)
        return rs_fail(err, RS_EUSAGE, "a job of %d ranks needs a `sum` function", job->ranks);
    return RS_OK;
}

void rs_peers_sum(rs_peers *peers, uint64_t *values, size_t count) {
    size_t most = peers->most_words ? peers->most_words : DEFAULT_MOST_WORDS;
    for (size_t done = 0; done < count && peers->job.ranks > 1 && !peers->are_lost; done += most)
        peers->are_lost =
            !peers->job.sum(peers->job.state, values + done, rs_min(count - done, most));
}

/* A broadcast is a sum in which every rank but the root adds zeros. */
void rs_peers_broadcast(rs_peers *peers, void *bytes, uint64_t size, int root) {
    for (uint64_t done = 0; done < size; done += WORDS_ON_STACK * sizeof(uint64_t)) {
        uint64_t words[WORDS_ON_STACK] = {0};
        size_t part = rs_min(size - done, sizeof words);
        if (peers->job.rank == root)
            memcpy(words, (char *)bytes + done, part);
        rs_peers_sum(peers, words, rs_divide_up(part, sizeof *words));
        if (!peers->are_lost)
            memcpy((char *)bytes + done, words, part);
    }
}

/* The lowest rank that failed, by bisection. */
static int first_to_fail(rs_peers *peers, bool has_failed) {
    int low = 0;
    int high = peers->job.ranks - 1;
    while (low < high) {
        int middle = low + (high - low) / 2;
        uint64_t failures = has_failed && peers->job.rank <= middle;
        rs_peers_sum(peers, &failures, 1);
        if (failures > 0)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* An error that all ranks have names none, so agreeing on it again leaves it as it is. */
rs_status rs_peers_agree(rs_peers *peers, rs_status own, rs_error *err) {
    uint64_t failures = own != RS_OK;
    rs_peers_sum(peers, &failures, 1);
    int failed = failures > 0 ? first_to_fail(peers, own != RS_OK) : -1;
    if (failed >= 0)
        rs_peers_broadcast(peers, err, sizeof *err, failed);
    if (peers->are_lost)
        return rs_fail(err, RS_EIO, "the job's `sum` failed, so its ranks cannot agree");
    if (failed < 0)
        return own;
    return failures < (uint64_t)peers->job.ranks ? rs_wrap(err, "rank %d", failed)
                                                 : rs_error_status(err);
}

static rs_status allocate_words(uint64_t **out, size_t count, rs_arena *arena, rs_error *err) {
    RS_NEW(*out, count, arena, err);
    return RS_OK;
}

rs_status rs_peers_gather(rs_words **out, rs_peers *peers, rs_words own, rs_arena *arena,
                          rs_error *err) {
    size_t ranks = peers->job.ranks;
    uint64_t *counts = NULL;
    uint64_t *words = NULL;
    *out = rs_arena_alloc(arena, ranks, sizeof **out);
    RS_TRY(rs_peers_agree(
        peers, *out ? allocate_words(&counts, ranks, arena, err) : rs_out_of_memory(err), err));
    counts[peers->job.rank] = own.count;
    rs_peers_sum(peers, counts, ranks);
    size_t total = 0;
    for (size_t rank = 0; rank < ranks && !peers->are_lost; rank++)
        total += counts[rank];
    RS_TRY(rs_peers_agree(peers, allocate_words(&words, total, arena, err), err));
    for (size_t rank = 0, at = 0; rank < ranks; at += counts[rank++])
        (*out)[rank] = (rs_words){.items = words + at, .count = counts[rank]};
    if (own.count > 0)
        memcpy((*out)[peers->job.rank].items, own.items, own.count * sizeof *words);
    rs_peers_sum(peers, words, total);
    return peers->are_lost ? rs_peers_agree(peers, RS_OK, err) : RS_OK;
}

static rs_status agree(void *peers, rs_status own, rs_error *err) {
    return rs_peers_agree(peers, own, err);
}

static void broadcast(void *peers, void *bytes, uint64_t size, int root) {
    rs_peers_broadcast(peers, bytes, size, root);
}

rs_process_group rs_peers_group(rs_peers *peers) {
    return (rs_process_group){
        .rank = peers->job.rank, .state = peers, .agree = agree, .broadcast = broadcast};
}
