#include "store/read_log.h"

#include "base/parallel.h"
#include "store/folder.h"

#define MOST_READS 32768
/* A read's neighbour is looked for among this many before it. */
#define READS_SEARCHED 32
/* Reading over a gap of this size costs less than another call. */
#define WIDEST_GAP (32 * RS_KIB)
#define THREADS_FOR_FILES 2
#define THREADS_FOR_BUCKETS 8

/* The bytes [begin, end) of a file, within one block. */
typedef struct rs_logged_read {
    rs_file *file;
    rs_checksum *block;
    uint64_t begin;
    uint64_t end;
    uint32_t term;
} rs_logged_read;

/* The reads of one block, by their beginnings. */
typedef RS_ARRAY(rs_logged_read) block_reads;

static uint32_t term_of(const rs_checksum *block, const char *bytes, uint64_t begin, uint64_t end) {
    return rs_crc32_term(bytes, end - begin, block->offset + block->size - end);
}

/* ---- Joining. The caller holds the lock. ---- */

static bool is_whole(const rs_logged_read *read) {
    return read->end - read->begin == read->block->size;
}

/* Takes the neighbours of a read out of the log, and joins them to it. */
static void join_neighbours(rs_logged_read *read, rs_read_log *log) {
    size_t first = log->reads.count - rs_min(log->reads.count, READS_SEARCHED);
    for (size_t i = log->reads.count; i-- > first;) {
        rs_logged_read *other = &log->reads.items[i];
        if (other->block != read->block || (other->end != read->begin && other->begin != read->end))
            continue;
        read->begin = rs_min(read->begin, other->begin);
        read->end = rs_max(read->end, other->end);
        read->term ^= other->term;
        memmove(other, other + 1, (--log->reads.count - i) * sizeof *other);
    }
}

static rs_status add_read(rs_read_log *log, rs_logged_read read, rs_error *err) {
    join_neighbours(&read, log);
    if (!is_whole(&read)) {
        RS_PUSH(log->reads, read, &log->arena, err);
        return RS_OK;
    }
    read.block->state = RS_BLOCK_CHECKED;
    return read.term == rs_whole_block_term(read.block)
               ? RS_OK
               : rs_checksums_fail(read.file, read.block, err);
}

static int by_position(const void *left, const void *right) {
    const rs_logged_read *a = left;
    const rs_logged_read *b = right;
    return a->block != b->block ? rs_compare_u64((uintptr_t)a->block, (uintptr_t)b->block)
                                : rs_compare_u64(a->begin, b->begin);
}

/* Sorting brings together the neighbours that were read long apart. Leaves the log sorted. */
static void join_all(rs_read_log *log) {
    size_t count = log->reads.count;
    RS_SORT(log->reads, by_position);
    log->reads.count = 0;
    for (size_t i = 0; i < count; i++) {
        rs_logged_read read = log->reads.items[i];
        join_neighbours(&read, log);
        if (is_whole(&read) && read.term == rs_whole_block_term(read.block))
            read.block->state = RS_BLOCK_CHECKED;
        else
            log->reads.items[log->reads.count++] = read;
    }
    RS_SORT(log->reads, by_position);
}

/* ---- Checking what makes up no whole block. ---- */

/* Where a call that begins at `at` should end, to take in the reads that lie close. */
static uint64_t end_of_call(block_reads reads, uint64_t at) {
    uint64_t end = at;
    for (size_t i = 0; i < reads.count && reads.items[i].begin <= end + WIDEST_GAP; i++) {
        end = rs_max(end, reads.items[i].end);
        if (end - at >= RS_CHECKSUM_BLOCK)
            return at + RS_CHECKSUM_BLOCK;
    }
    return end;
}

/* XORs the term of each read with that of the bytes which the file gives now. `bytes` has room for
 * one call. */
static rs_status add_file_terms(block_reads reads, char *bytes, rs_error *err) {
    for (uint64_t at = 0; reads.count > 0;) {
        at = rs_max(at, reads.items[0].begin);
        uint64_t end = end_of_call(reads, at);
        RS_TRY(rs_file_read(bytes, reads.items[0].file, at, end - at, err));
        for (size_t i = 0; i < reads.count && reads.items[i].begin < end; i++) {
            rs_logged_read *r = &reads.items[i];
            uint64_t begin = rs_max(r->begin, at);
            if (r->end > at)
                r->term ^= term_of(r->block, bytes + (begin - at), begin, rs_min(r->end, end));
        }
        for (at = end; reads.count > 0 && reads.items[0].end <= at; reads.count--)
            reads.items++;
    }
    return RS_OK;
}

/* Takes reads that do not overlap, and completes their block by reading the gaps between them. If
 * its checksum holds, they are removed from `reads`. That is tried where the gaps are the shorter
 * way, or where a small block has to be checked anyway. */
static rs_status check_with_gaps(block_reads *reads, char *bytes, rs_arena *scratch,
                                 rs_error *err) {
    rs_checksum *block = reads->items[0].block;
    rs_logged_read gap = {.file = reads->items[0].file, .block = block, .begin = block->offset};
    block_reads gaps = {0};
    block_reads others = {0};
    uint64_t covered = 0;
    uint32_t sum = 0;
    RS_EACH (read, *reads) {
        if (read->begin < gap.begin) {
            RS_PUSH(others, *read, scratch, err);
            continue;
        }
        gap.end = read->begin;
        if (gap.end > gap.begin)
            RS_PUSH(gaps, gap, scratch, err);
        gap.begin = read->end;
        covered += read->end - read->begin;
        sum ^= read->term;
    }
    gap.end = block->offset + block->size;
    if (gap.end > gap.begin)
        RS_PUSH(gaps, gap, scratch, err);
    bool is_due = block->state == RS_BLOCK_POSTPONED && block->size <= RS_CHECKSUM_BLOCK;
    if (!is_due && covered < block->size - covered)
        return RS_OK;
    RS_TRY(add_file_terms(gaps, bytes, err));
    RS_EACH (filled, gaps)
        sum ^= filled->term;
    if (sum == rs_whole_block_term(block)) {
        block->state = RS_BLOCK_CHECKED;
        *reads = others;
    }
    return RS_OK;
}

static rs_status check_block(block_reads reads, rs_arena *scratch, rs_error *err) {
    char *bytes;
    RS_NEW(bytes, rs_min(reads.items[0].block->size, RS_CHECKSUM_BLOCK), scratch, err);
    RS_TRY(check_with_gaps(&reads, bytes, scratch, err));
    RS_TRY(add_file_terms(reads, bytes, err));
    RS_EACH (read, reads)
        if (read->term != 0)
            return rs_fail(err, RS_ECORRUPT,
                           "%s: two reads of bytes %" PRIu64 " to %" PRIu64
                           " gave different values, so the storage or the network is faulty, or "
                           "the file is changing; run the command again",
                           read->file->path, read->begin, read->end - 1);
    return RS_OK;
}

static rs_status check_block_of(void *blocks, size_t index, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, check_block(((block_reads *)blocks)[index], &scratch, err));
    return RS_OK;
}

static rs_status check_all(rs_read_log *log, rs_arena *scratch, rs_error *err) {
    RS_ARRAY(block_reads) blocks = {0};
    size_t threads = THREADS_FOR_FILES;
    RS_EACH (read, log->reads) {
        if (read == log->reads.items || read[-1].block != read->block)
            RS_PUSH(blocks, ((block_reads){.items = read}), scratch, err);
        blocks.items[blocks.count - 1].count++;
        threads = rs_file_is_remote(read->file) ? THREADS_FOR_BUCKETS : threads;
    }
    log->reads.count = 0;
    return rs_parallel(blocks.count, threads, check_block_of, blocks.items, err);
}

/* ---- The log. ---- */

rs_status rs_read_log_add(rs_read_log *log, rs_file *file, const void *bytes, uint64_t offset,
                          uint64_t size, rs_error *err) {
    rs_blocks touched = rs_checksums_touched(file, offset, size);
    RS_EACH (block, touched) {
        rs_logged_read read = {.file = file,
                               .block = block,
                               .begin = rs_max(offset, block->offset),
                               .end = rs_min(offset + size, block->offset + block->size)};
        read.term =
            term_of(block, (const char *)bytes + (read.begin - offset), read.begin, read.end);
        pthread_mutex_lock(&log->lock);
        rs_status status = add_read(log, read, err);
        pthread_mutex_unlock(&log->lock);
        RS_TRY(status);
    }
    return RS_OK;
}

/* Checks the reads if there are more than `most`, and joining does not halve that. */
static rs_status check_beyond(rs_read_log *log, size_t most, rs_error *err) {
    rs_arena scratch = {0};
    rs_status status = RS_OK;
    pthread_mutex_lock(&log->lock);
    if (log->reads.count > most) {
        join_all(log);
        if (log->reads.count > most / 2)
            status = check_all(log, &scratch, err);
    }
    pthread_mutex_unlock(&log->lock);
    rs_arena_free(&scratch);
    return status;
}

rs_status rs_read_log_trim(rs_read_log *log, rs_error *err) {
    return check_beyond(log, MOST_READS, err);
}

rs_status rs_read_log_check(rs_read_log *log, rs_error *err) {
    return check_beyond(log, 0, err);
}
