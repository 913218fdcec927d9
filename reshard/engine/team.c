#include "engine/team.h"

#include "engine/pass.h"

/* ---- Files. ---- */

typedef struct load {
    uint64_t bytes;
    size_t index; /* of a file, or a rank */
} load;

static int by_falling_size(const void *left, const void *right) {
    const load *a = left;
    const load *b = right;
    return a->bytes != b->bytes ? rs_compare_u64(b->bytes, a->bytes)
                                : rs_compare_u64(a->index, b->index);
}

/* The largest file goes first, each to the rank that has least so far. */
rs_status rs_relay_deal_files(rs_relay *relay, const rs_target *target, rs_error *err) {
    rs_arena *arena = target->metadata.arena;
    RS_ARRAY(load) files = {0};
    uint64_t *totals;
    int *writers;
    RS_NEW(totals, relay->size, arena, err);
    RS_NEW(writers, target->file_plans.count, arena, err);
    RS_EACH (file_plan, target->file_plans)
        RS_PUSH(files,
                ((load){rs_file_plan_size(*file_plan), file_plan - target->file_plans.items}),
                arena, err);
    RS_SORT(files, by_falling_size);
    RS_EACH (file, files) {
        int least = 0;
        for (int rank = 1; rank < relay->size; rank++)
            least = totals[rank] < totals[least] ? rank : least;
        writers[file->index] = least;
        totals[least] += file->bytes;
    }
    relay->team.writers = writers;
    return RS_OK;
}

uint64_t rs_relay_sum(const rs_relay *relay, uint64_t own) {
    uint64_t sum = 0;
    for (int rank = 0; rank < relay->size; rank++) {
        uint64_t term = own;
        relay->team.broadcast(relay->team.state, &term, sizeof term, rank);
        sum += term;
    }
    return sum;
}

rs_status rs_relay_write(const rs_relay *relay, const rs_metadata *target, rs_errand errand,
                         const char *bytes, rs_error *err) {
    rs_file *file = target->files.items[errand.file];
    if (relay && !rs_team_lets_write(&relay->team, errand.file))
        return relay->send(relay->team.state, relay->team.writers[errand.file], errand, bytes, err);
    for (uint64_t run = 0; run < errand.runs; run++)
        RS_TRY(rs_file_write_bulk(file, bytes + run * errand.memory_pitch,
                                  errand.offset + run * errand.file_pitch, errand.run_bytes, err));
    return errand.runs == 0 ? rs_file_flush(file, err) : RS_OK;
}

/* ---- Checksums. ---- */

typedef RS_ARRAY(rs_file_term) file_terms;

static int keeper_of(const rs_relay *relay, uint32_t file, bool is_written) {
    return is_written ? relay->team.writers[file] : (int)(file % relay->size);
}

/* Takes the terms out of the files that others keep. */
static rs_status take_terms(file_terms *terms, const rs_relay *relay, const rs_metadata *metadata,
                            bool is_written, rs_arena *scratch, rs_error *err) {
    for (uint32_t file = 0; file < metadata->files.count; file++) {
        rs_checksums *sums = metadata->files.items[file]->checksums;
        if (!sums || keeper_of(relay, file, is_written) == relay->team.rank)
            continue;
        RS_EACH (block, sums->blocks) {
            rs_term term = {block - sums->blocks.items, block->seen, block->terms};
            if (term.bytes > 0)
                RS_PUSH(*terms, ((rs_file_term){term, file, is_written}), scratch, err);
            block->seen = 0;
            block->terms = 0;
        }
    }
    return RS_OK;
}

static rs_status keep_terms(const rs_relay *relay, const file_terms *terms,
                            const rs_metadata *source, const rs_metadata *target, rs_error *err) {
    RS_EACH (t, *terms)
        if (keeper_of(relay, t->file, t->is_written) == relay->team.rank)
            RS_TRY(rs_checksums_restore((t->is_written ? target : source)->files.items[t->file],
                                        t->term, !t->is_written, err));
    return RS_OK;
}

static rs_status collect_own(file_terms *terms, const rs_relay *relay, const rs_metadata *source,
                             const rs_metadata *target, rs_arena *scratch, rs_error *err) {
    RS_TRY(take_terms(terms, relay, source, false, scratch, err));
    return take_terms(terms, relay, target, true, scratch, err);
}

static rs_status make_room(file_terms *terms, rs_arena *scratch, rs_error *err) {
    RS_NEW(terms->items, terms->count, scratch, err);
    return RS_OK;
}

static rs_status pass_terms_on(const rs_relay *relay, int sender, const rs_metadata *source,
                               const rs_metadata *target, rs_arena *scratch, rs_error *err) {
    const rs_team *team = &relay->team;
    bool is_sender = team->rank == sender;
    file_terms terms = {0};
    rs_status status = is_sender ? collect_own(&terms, relay, source, target, scratch, err) : RS_OK;
    team->broadcast(team->state, &terms.count, sizeof terms.count, sender);
    RS_TRY(rs_team_agree(team, is_sender ? status : make_room(&terms, scratch, err), err));
    team->broadcast(team->state, terms.items, terms.count * sizeof *terms.items, sender);
    return rs_team_agree(team, keep_terms(relay, &terms, source, target, err), err);
}

rs_status rs_relay_gather_terms(const rs_relay *relay, const rs_metadata *source,
                                const rs_metadata *target, rs_error *err) {
    for (int sender = 0; sender < relay->size; sender++)
        RS_TRY_IN_SCRATCH(scratch, pass_terms_on(relay, sender, source, target, &scratch, err));
    return RS_OK;
}

void rs_team_share_checksums(const rs_team *team, const rs_metadata *target) {
    for (size_t i = 0; team && i < target->files.count; i++) {
        rs_checksums *sums = target->files.items[i]->checksums;
        team->broadcast(team->state, sums->blocks.items,
                        sums->blocks.count * sizeof *sums->blocks.items, team->writers[i]);
    }
}
