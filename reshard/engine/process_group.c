#include "engine/process_group.h"

#include "engine/pass.h"

#define MESSAGE_BYTES (4 * RS_MIB)

/* ---- Files. ---- */

typedef struct sized_file {
    uint64_t bytes;
    size_t index;
} sized_file;

static int by_falling_size(const void *left, const void *right) {
    const sized_file *a = left;
    const sized_file *b = right;
    return a->bytes != b->bytes ? rs_compare_u64(b->bytes, a->bytes)
                                : rs_compare_u64(a->index, b->index);
}

/* The largest file goes first, each to the rank that has least so far. */
rs_status rs_transport_assign_files(rs_transport *transport, const rs_plan *target, rs_error *err) {
    rs_arena *arena = target->metadata.arena;
    RS_ARRAY(sized_file) files = {0};
    uint64_t *totals;
    int *writers;
    RS_NEW(totals, transport->size, arena, err);
    RS_NEW(writers, target->file_plans.count, arena, err);
    RS_EACH (file_plan, target->file_plans)
        RS_PUSH(files,
                ((sized_file){.bytes = rs_file_plan_size(*file_plan),
                              .index = file_plan - target->file_plans.items}),
                arena, err);
    RS_SORT(files, by_falling_size);
    RS_EACH (file, files) {
        int least = 0;
        for (int rank = 1; rank < transport->size; rank++)
            least = totals[rank] < totals[least] ? rank : least;
        writers[file->index] = least;
        totals[least] += file->bytes;
    }
    transport->group.writers = writers;
    return RS_OK;
}

uint64_t rs_transport_sum(const rs_transport *transport, uint64_t own) {
    uint64_t sum = 0;
    for (int rank = 0; rank < transport->size; rank++) {
        uint64_t term = own;
        transport->group.broadcast(transport->group.state, &term, sizeof term, rank);
        sum += term;
    }
    return sum;
}

/* A single run may be too long for one message. */
static rs_status send_runs(const rs_transport *transport, rs_file_runs runs, const char *bytes,
                           rs_error *err) {
    int writer = transport->group.writers[runs.file];
    while (runs.count == 1 && runs.run_bytes > RS_MAX_RUNS_SPAN) {
        rs_file_runs first = runs;
        first.run_bytes = MESSAGE_BYTES;
        RS_TRY(transport->send(transport->group.state, writer, first, bytes, err));
        runs.offset += MESSAGE_BYTES;
        runs.run_bytes -= MESSAGE_BYTES;
        bytes += MESSAGE_BYTES;
    }
    return transport->send(transport->group.state, writer, runs, bytes, err);
}

rs_status rs_write_runs(const rs_transport *transport, const rs_metadata *target, rs_file_runs runs,
                        const char *bytes, rs_error *err) {
    rs_file *file = target->files.items[runs.file];
    if (transport && !rs_process_group_owns_file(&transport->group, runs.file))
        return send_runs(transport, runs, bytes, err);
    for (uint64_t run = 0; run < runs.count; run++)
        RS_TRY(rs_file_write_bulk(file, bytes + run * runs.memory_pitch,
                                  runs.offset + run * runs.file_pitch, runs.run_bytes, err));
    return runs.count == 0 ? rs_file_flush(file, err) : RS_OK;
}

/* ---- Checksums. ---- */

/* The rank that ends up with all the terms of a file. */
static int checker_of(const rs_transport *transport, uint32_t file, bool is_written) {
    return is_written ? transport->group.writers[file] : (int)(file % transport->size);
}

/* Moves into `terms` what this rank has added to the files that other ranks check. */
static rs_status take_terms(rs_file_terms *terms, const rs_transport *transport,
                            const rs_metadata *metadata, bool is_written, rs_arena *scratch,
                            rs_error *err) {
    for (uint32_t file = 0; file < metadata->files.count; file++) {
        rs_checksums *sums = metadata->files.items[file]->checksums;
        if (!sums || checker_of(transport, file, is_written) == transport->group.rank)
            continue;
        RS_EACH (block, sums->blocks) {
            rs_term term = {
                .block = block - sums->blocks.items, .bytes = block->seen, .value = block->terms};
            if (term.bytes > 0 || block->state == RS_BLOCK_POSTPONED)
                RS_PUSH(*terms,
                        ((rs_file_term){.term = term, .file = file, .is_written = is_written}),
                        scratch, err);
            block->seen = 0;
            block->terms = 0;
            block->state = RS_BLOCK_UNTOUCHED;
        }
    }
    return RS_OK;
}

static rs_status add_own_terms(const rs_transport *transport, const rs_file_terms *terms,
                               const rs_metadata *source, const rs_metadata *target,
                               rs_error *err) {
    RS_EACH (t, *terms)
        if (checker_of(transport, t->file, t->is_written) == transport->group.rank)
            RS_TRY(rs_checksums_restore((t->is_written ? target : source)->files.items[t->file],
                                        t->term, !t->is_written, err));
    return RS_OK;
}

static rs_status allocate_terms(rs_file_terms *terms, rs_arena *scratch, rs_error *err) {
    RS_NEW(terms->items, terms->count, scratch, err);
    return RS_OK;
}

static rs_status send_terms_of(const rs_transport *transport, int sender, const rs_metadata *source,
                               const rs_metadata *target, rs_arena *scratch, rs_error *err) {
    const rs_process_group *group = &transport->group;
    bool is_sender = group->rank == sender;
    rs_file_terms terms = {0};
    rs_status status = RS_OK;
    if (is_sender)
        status = take_terms(&terms, transport, source, false, scratch, err);
    if (is_sender && status == RS_OK)
        status = take_terms(&terms, transport, target, true, scratch, err);
    group->broadcast(group->state, &terms.count, sizeof terms.count, sender);
    RS_TRY(rs_process_group_agree(group, is_sender ? status : allocate_terms(&terms, scratch, err),
                                  err));
    group->broadcast(group->state, terms.items, terms.count * sizeof *terms.items, sender);
    return rs_process_group_agree(group, add_own_terms(transport, &terms, source, target, err),
                                  err);
}

rs_status rs_transport_gather_terms(const rs_transport *transport, const rs_metadata *source,
                                    const rs_metadata *target, rs_error *err) {
    for (int sender = 0; sender < transport->size; sender++)
        RS_TRY_IN_SCRATCH(scratch, send_terms_of(transport, sender, source, target, &scratch, err));
    return RS_OK;
}

void rs_process_group_share_checksums(const rs_process_group *group, const rs_metadata *target) {
    for (size_t i = 0; group && i < target->files.count; i++) {
        rs_checksums *sums = target->files.items[i]->checksums;
        group->broadcast(group->state, sums->blocks.items,
                         sums->blocks.count * sizeof *sums->blocks.items, group->writers[i]);
    }
}
