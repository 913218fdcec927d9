/* A journal is a folder of files, whose names begin with a process's number. A file is a series
 * of records, each a header and entries. Only the runs that follow read it, with the same program,
 * so it is in the machine's own layout. A record that a kill cut short fails its CRC, and ends its
 * series. */
#include "journal.h"

#include "base/parallel.h"
#include "copy/crc.h"
#include "store/folder.h"
#include "tiling.h"

#include <pthread.h>
#include <stdlib.h>

/* Each record costs a sync of the files, so a large output gets no more of them than this. */
#define SHORTEST_INTERVAL (128 * RS_MIB)
#define MOST_RECORDS 512
/* A record that would sync more files than this waits until each sync is worth that many bytes. */
#define FEW_FILES 16
#define BYTES_FOR_EACH_SYNC (16 * RS_MIB)
#define MOST_SYNCING_THREADS 16

/* Tiles are recorded by number, so the work of another build counts only if it cut them alike. */
typedef struct tiling_id {
    uint64_t tile_bytes; /* the most that a tile was allowed; 0 for batches */
    uint64_t hash;       /* of the cuts that this gave */
} tiling_id;

typedef struct record_header {
    uint64_t crc;      /* of the rest of the record */
    uint64_t identity; /* of the conversion */
    tiling_id tiles;
    uint64_t entry_count;
} record_header;

typedef enum entry_kind {
    SOURCE_TERM,
    TARGET_TERM,
    FINISHED_TILE
} entry_kind;

typedef struct journal_entry {
    uint64_t index; /* of a checksum block, or a tile */
    uint64_t bytes;
    uint64_t file;
    uint32_t term;
    uint32_t kind;
} journal_entry;

typedef struct journal_entries {
    rs_arena arena;
    RS_ARRAY(journal_entry) entries;
    uint64_t bytes;   /* of its tiles */
    rs_indices files; /* of the target, which must be synced before they are recorded */
    const rs_conversion *conversion;
} journal_entries;

/* A tile that an earlier run finished. */
typedef struct finished_tile {
    uint64_t tile;
    size_t first_term; /* in the recovered entries */
    size_t end;
} finished_tile;

/* What rank 0 broadcasts to the other ranks. */
typedef struct shared_state {
    uint64_t plan;     /* a hash of both sides' layouts, the same on every host */
    uint64_t identity; /* and of the source's inodes */
    tiling_id tiles;
    uint64_t recovered_bytes;
    uint64_t first_unused_number; /* for a file */
    size_t done_count;
} shared_state;

struct rs_journal {
    const rs_conversion *conversion;
    const rs_parts *parts;
    rs_commit *commit;
    rs_arena *arena;
    uint64_t interval;
    uint64_t bytes_for_each_sync;
    shared_state shared;
    journal_entries recovered;
    RS_ARRAY(finished_tile) done; /* sorted */
    pthread_mutex_t lock;         /* guards the next two */
    journal_entries pending;
    bool *is_pending;          /* (the target's files): whether `pending` has listed each */
    pthread_mutex_t file_lock; /* held while a record is written */
};

/* ---- What must be unchanged for earlier work to count. ---- */

static void hash_add(uint64_t *hash, uint64_t value) {
    *hash = rs_mix(*hash + value);
}

static void hash_add_derivation(uint64_t *hash, const rs_derivation *derivation) {
    if (!derivation)
        return;
    hash_add(hash, rs_hash_name(derivation->operation->name ? derivation->operation->name : ""));
    hash_add(hash, rs_crc32(&derivation->constant, sizeof derivation->constant));
    hash_add(hash, rs_crc32(&derivation->group, sizeof derivation->group));
    hash_add(hash, derivation->transposes_product);
    if (derivation->factors)
        hash_add(hash, rs_crc32(derivation->factors, derivation->input_count * sizeof(double)));
    for (size_t i = 0; i < derivation->input_count; i++) {
        const rs_input *input = &derivation->inputs[i];
        hash_add(hash, input->param * RS_MAX_SLOTS + input->slot);
        hash_add_derivation(hash, rs_derivation_of(input->metadata, input->param, input->slot));
    }
}

static void hash_add_metadata(uint64_t *hash, const rs_metadata *metadata) {
    RS_EACH (param, metadata->model.params) {
        hash_add(hash, rs_hash_name(param->name));
        for (int slot = 0; slot < metadata->model.slot_count; slot++)
            hash_add(hash,
                     (uint64_t)param->slots[slot].dtype * RS_MAX_SLOTS + param->slots[slot].origin);
    }
    RS_EACH (shard, metadata->layout.shards) {
        hash_add(hash, 2 * rs_shard_cols(shard) + shard->is_transposed);
        RS_EACH (box, shard->boxes)
            hash_add(hash, rs_crc32(box, sizeof *box));
    }
    RS_EACH (extent, metadata->extents) {
        uint64_t fields[] = {extent->begin, extent->count, extent->offset, extent->shard,
                             extent->file,  extent->slot,  extent->slice};
        for (size_t i = 0; i < RS_COUNT(fields); i++)
            hash_add(hash, fields[i]);
    }
    hash_add(hash, metadata->run.seed);
}

static uint64_t hash_plan(const rs_conversion *c) {
    uint64_t hash = rs_hash_name(RESHARD_VERSION);
    hash_add_metadata(&hash, c->source);
    RS_EACH (checkpoint, c->source->checkpoints)
        hash_add_metadata(&hash, *checkpoint);
    RS_EACH (param, c->source->model.params)
        for (int slot = 0; slot < c->source->model.slot_count; slot++)
            hash_add_derivation(&hash, param->slots[slot].derived);
    hash_add(&hash, c->policy.trusts_replicas);
    hash_add_metadata(&hash, &c->target.metadata);
    RS_EACH (file, c->source->files)
        hash_add(&hash, (*file)->size);
    RS_EACH (file_plan, c->target.file_plans) {
        hash_add(&hash, rs_hash_name((*file_plan)->name));
        hash_add(&hash, rs_file_plan_size(*file_plan));
        hash_add(&hash,
                 rs_crc32(rs_text_string(&(*file_plan)->literal), (*file_plan)->literal.size));
    }
    return hash;
}

static rs_status identify_tiling(tiling_id *out, const rs_journal *journal, uint64_t tile_bytes,
                                 rs_arena *scratch, rs_error *err) {
    const rs_conversion *c = journal->conversion;
    if (journal->parts || tile_bytes == 0) {
        *out = (tiling_id){.hash = journal->parts ? rs_parts_hash(journal->parts) : 0};
        return RS_OK;
    }
    rs_pass pass = {.source = c->source, .other = &c->target.metadata, .regions = c->regions};
    rs_tiling tiling;
    RS_TRY(rs_tiling_make(&tiling, &pass, tile_bytes, scratch, err));
    *out = (tiling_id){.tile_bytes = tile_bytes, .hash = 0};
    RS_EACH (grid, tiling.grids) {
        uint64_t facts[] = {grid->regions[0]->param, grid->regions[0]->slot, grid->region_count,
                            grid->row_cuts, grid->col_cuts};
        for (size_t i = 0; i < RS_COUNT(facts); i++)
            hash_add(&out->hash, facts[i]);
    }
    return RS_OK;
}

static bool is_same_tiling(tiling_id a, tiling_id b) {
    return a.tile_bytes == b.tile_bytes && a.hash == b.hash;
}

static void hash_add_files(uint64_t *hash, const rs_journal *journal, bool is_for_all_hosts) {
    RS_EACH (file, journal->conversion->source->files)
        hash_add(hash, rs_file_version(*file, is_for_all_hosts));
}

static void free_journal(void *resource) {
    rs_journal *journal = resource;
    rs_arena_free(&journal->recovered.arena);
    rs_arena_free(&journal->pending.arena);
    pthread_mutex_destroy(&journal->lock);
    pthread_mutex_destroy(&journal->file_lock);
}

rs_status rs_journal_new(rs_journal **out, rs_commit *commit, const rs_conversion *conversion,
                         const rs_parts *parts, const rs_resources *resources, rs_error *err) {
    rs_arena *arena = commit->arena;
    rs_journal *journal;
    RS_NEW(journal, 1, arena, err);
    uint64_t own_bytes =
        conversion->bytes_written / (conversion->transport ? conversion->transport->size : 1);
    *journal = (rs_journal){.conversion = conversion,
                            .parts = parts,
                            .commit = commit,
                            .arena = arena,
                            .interval = rs_max(SHORTEST_INTERVAL, own_bytes / MOST_RECORDS)};
    if (resources->journal_interval)
        journal->interval = resources->journal_interval;
    else
        journal->bytes_for_each_sync = BYTES_FOR_EACH_SYNC;
    RS_NEW(journal->is_pending, conversion->target.file_plans.count, arena, err);
    journal->shared.plan = hash_plan(conversion);
    hash_add(&journal->shared.plan, resources->memory); /* the recorded tiles must fit */
    hash_add_files(&journal->shared.plan, journal, true);
    RS_TRY_IN_SCRATCH(scratch,
                      identify_tiling(&journal->shared.tiles, journal,
                                      rs_resources_tile_bytes(resources, conversion->source),
                                      &scratch, err));
    pthread_mutex_init(&journal->lock, NULL);
    pthread_mutex_init(&journal->file_lock, NULL);
    RS_TRY(rs_arena_defer(arena, free_journal, journal, err));
    *out = journal;
    return RS_OK;
}

/* ---- Reading. ---- */

static uint64_t record_crc(const record_header *header, const journal_entry *entries) {
    uint64_t size = header->entry_count * sizeof *entries;
    return rs_crc32_term(&header->identity, sizeof *header - sizeof header->crc, size) ^
           (size > 0 ? rs_crc32_term(entries, size, 0) : 0);
}

static rs_status recover_entries(rs_journal *journal, const journal_entry *entries, uint64_t count,
                                 rs_error *err) {
    journal_entries *recovered = &journal->recovered;
    size_t first_term = recovered->entries.count;
    for (const journal_entry *e = entries; e < entries + count; e++) {
        finished_tile finished = {
            .tile = e->index, .first_term = first_term, .end = recovered->entries.count};
        RS_PUSH(recovered->entries, *e, &recovered->arena, err);
        if (e->kind != FINISHED_TILE)
            continue;
        RS_PUSH(journal->done, finished, journal->arena, err);
        first_term = recovered->entries.count;
    }
    return RS_OK;
}

/* Moves *at past the record, or to the end of the file if it is of no use. */
static rs_status read_record(uint64_t *at, rs_journal *journal, rs_file *file, rs_arena *scratch,
                             rs_error *err) {
    record_header header;
    journal_entry *entries;
    uint64_t start = *at + sizeof header;
    *at = file->size;
    if (start > file->size)
        return RS_OK;
    RS_TRY(rs_file_read(&header, file, start - sizeof header, sizeof header, err));
    if (header.identity != journal->shared.identity ||
        header.entry_count > (file->size - start) / sizeof *entries)
        return RS_OK;
    RS_NEW(entries, header.entry_count, scratch, err);
    RS_TRY(rs_file_read(entries, file, start, header.entry_count * sizeof *entries, err));
    if (header.crc != record_crc(&header, entries))
        return RS_OK;
    tiling_id own = journal->shared.tiles;
    if (journal->done.count == 0) /* the first record decides the size of the tiles */
        RS_TRY(identify_tiling(&own, journal, header.tiles.tile_bytes, scratch, err));
    if (!is_same_tiling(own, header.tiles))
        return RS_OK;
    journal->shared.tiles = own;
    *at = start + header.entry_count * sizeof *entries;
    return recover_entries(journal, entries, header.entry_count, err);
}

static rs_status read_file(rs_journal *journal, const char *name, rs_error *err) {
    const char *path;
    rs_file *file;
    shared_state *shared = &journal->shared;
    shared->first_unused_number = rs_max(shared->first_unused_number, strtoull(name, NULL, 10) + 1);
    RS_TRY(rs_path_join(&path, journal->commit->journal, name, journal->arena, err));
    RS_TRY(rs_file_open(&file, journal->commit->disk, path, err));
    for (uint64_t at = 0; at < file->size;)
        RS_TRY_IN_SCRATCH(scratch, read_record(&at, journal, file, &scratch, err));
    return RS_OK;
}

static int by_tile(const void *a, const void *b) {
    return rs_compare_u64(((const finished_tile *)a)->tile, ((const finished_tile *)b)->tile);
}

/* A rank that outlived its run may have finished a tile that the next run did too. */
static void count_each_tile_once(rs_journal *journal) {
    size_t kept = 0;
    RS_SORT(journal->done, by_tile);
    RS_EACH (finished, journal->done) {
        if (kept > 0 && journal->done.items[kept - 1].tile == finished->tile)
            continue;
        journal->shared.recovered_bytes += journal->recovered.entries.items[finished->end].bytes;
        journal->done.items[kept++] = *finished;
    }
    journal->done.count = kept;
}

rs_status rs_journal_recover(rs_journal *journal, rs_error *err) {
    rs_path_kind kind;
    rs_names names = {0};
    journal->shared.identity = journal->shared.plan;
    hash_add_files(&journal->shared.identity, journal, false);
    RS_TRY(rs_path_kind_of(&kind, journal->commit->disk, journal->commit->journal, err));
    if (kind == RS_PATH_FOLDER)
        RS_TRY(rs_folder_list(&names, journal->commit->disk, journal->commit->journal,
                              journal->arena, err));
    RS_EACH (name, names)
        RS_TRY(read_file(journal, *name, err));
    count_each_tile_once(journal);
    return RS_OK;
}

bool rs_journal_had_records(const rs_journal *journal) {
    return journal->shared.first_unused_number > 0;
}

void rs_journal_forget(rs_journal *journal) {
    journal->done.count = 0;
    journal->shared.recovered_bytes = 0;
}

static rs_status check_against_rank0(rs_journal *journal, uint64_t own_plan, rs_error *err) {
    tiling_id first = journal->shared.tiles;
    tiling_id own;
    RS_TRY_IN_SCRATCH(scratch, identify_tiling(&own, journal, first.tile_bytes, &scratch, err));
    if (own_plan != journal->shared.plan || !is_same_tiling(own, first))
        return rs_fail(err, RS_EUSAGE,
                       "the ranks have planned different conversions; all must run one version of "
                       "the program, with the same options, and see the same files at %s",
                       journal->conversion->source->path);
    RS_NEW(journal->done.items, journal->shared.done_count, journal->arena, err);
    journal->done.count = journal->shared.done_count;
    return RS_OK;
}

rs_status rs_journal_share(rs_journal *journal, const rs_process_group *group, rs_error *err) {
    uint64_t own_plan = journal->shared.plan;
    journal->shared.done_count = journal->done.count;
    group->broadcast(group->state, &journal->shared, sizeof journal->shared, 0);
    RS_TRY(rs_process_group_agree(
        group, group->rank ? check_against_rank0(journal, own_plan, err) : RS_OK, err));
    group->broadcast(group->state, journal->done.items, journal->done.count * sizeof(finished_tile),
                     0);
    journal->shared.first_unused_number += group->rank;
    return RS_OK;
}

uint64_t rs_journal_recovered_bytes(const rs_journal *journal) {
    return journal->shared.recovered_bytes;
}

uint64_t rs_journal_tile_bytes(const rs_journal *journal) {
    return journal->shared.tiles.tile_bytes;
}

bool rs_journal_is_done(const rs_journal *journal, uint64_t tile) {
    finished_tile wanted = {.tile = tile};
    return journal && journal->done.count > 0 &&
           bsearch(&wanted, journal->done.items, journal->done.count, sizeof wanted, by_tile);
}

static rs_status restore_term(rs_journal *journal, const journal_entry *e, rs_error *err) {
    const rs_conversion *c = journal->conversion;
    const rs_metadata *metadata = e->kind == SOURCE_TERM ? c->source : &c->target.metadata;
    rs_file *file = e->file < metadata->files.count ? metadata->files.items[e->file] : NULL;
    if (!file || !file->checksums || e->index >= file->checksums->blocks.count)
        return rs_fail(err, RS_ECORRUPT, "%s is damaged; run the command again",
                       journal->commit->journal);
    rs_term term = {.block = e->index, .bytes = e->bytes, .value = e->term};
    return rs_checksums_restore(file, term, e->kind == SOURCE_TERM, err);
}

/* Only rank 0 has the entries; the other ranks know just which tiles are done. */
rs_status rs_journal_replay(rs_journal *journal, rs_error *err) {
    if (journal->recovered.entries.count == 0)
        return RS_OK;
    RS_EACH (finished, journal->done)
        for (size_t i = finished->first_term; i < finished->end; i++)
            RS_TRY(restore_term(journal, &journal->recovered.entries.items[i], err));
    return RS_OK;
}

/* ---- Writing. ---- */

static rs_status sync_file(void *state, size_t index, rs_error *err) {
    const journal_entries *finished = state;
    const rs_conversion *c = finished->conversion;
    rs_file_runs flush = {.file = finished->files.items[index]};
    return rs_write_runs(c->transport, &c->target.metadata, flush, NULL, err);
}

static rs_status append(rs_journal *journal, journal_entries *finished, rs_error *err) {
    const shared_state *shared = &journal->shared;
    record_header header = {.crc = 0,
                            .identity = shared->identity,
                            .tiles = shared->tiles,
                            .entry_count = finished->entries.count};
    uint64_t size = header.entry_count * sizeof(journal_entry);
    char *record;
    header.crc = record_crc(&header, finished->entries.items);
    RS_NEW(record, sizeof header + size, &finished->arena, err);
    memcpy(record, &header, sizeof header);
    memcpy(record + sizeof header, finished->entries.items, size);
    finished->conversion = journal->conversion;
    RS_TRY(rs_parallel(finished->files.count,
                       rs_min(finished->files.count / FEW_FILES + 1, MOST_SYNCING_THREADS),
                       sync_file, finished, err));
    return rs_commit_log(journal->commit, shared->first_unused_number, record, sizeof header + size,
                         err);
}

static rs_status write_record(rs_journal *journal, journal_entries finished, rs_error *err) {
    pthread_mutex_lock(&journal->file_lock);
    rs_status status = finished.entries.count > 0 ? append(journal, &finished, err) : RS_OK;
    pthread_mutex_unlock(&journal->file_lock);
    rs_arena_free(&finished.arena);
    return status;
}

/* A bucket's parts are durable at once, and a file is synced when it gets its last. */
static void forget_synced_files(rs_journal *journal) {
    const rs_parts *parts = journal->parts;
    size_t kept = 0;
    RS_EACH (file, journal->pending.files)
        if (!parts || !(parts->is_for_bucket || parts->progress[*file].is_synced))
            journal->pending.files.items[kept++] = *file;
    journal->pending.files.count = kept;
}

static bool is_record_due(rs_journal *journal) {
    if (journal->pending.bytes < journal->interval)
        return false;
    forget_synced_files(journal);
    size_t files = journal->pending.files.count;
    return files <= FEW_FILES || journal->pending.bytes / files >= journal->bytes_for_each_sync;
}

static journal_entries take_pending(rs_journal *journal) {
    forget_synced_files(journal);
    journal_entries taken = journal->pending;
    journal->pending = (journal_entries){0};
    memset(journal->is_pending, 0, journal->conversion->target.file_plans.count * sizeof(bool));
    return taken;
}

static int by_block(const void *left, const void *right) {
    const rs_file_term *a = left;
    const rs_file_term *b = right;
    if (a->is_written != b->is_written)
        return a->is_written - b->is_written;
    return a->file != b->file ? rs_compare_u64(a->file, b->file)
                              : rs_compare_u64(a->term.block, b->term.block);
}

/* Each slice of a tile adds to the same few blocks, and a later run holds every entry in memory. */
static void merge_terms(rs_file_terms *terms) {
    size_t kept = 0;
    RS_SORT(*terms, by_block);
    RS_EACH (t, *terms)
        if (kept == 0 || !rs_file_term_merge(&terms->items[kept - 1], t))
            terms->items[kept++] = *t;
    terms->count = kept;
}

static rs_status push_entries(rs_journal *journal, uint64_t tile, uint64_t bytes,
                              const rs_file_terms *terms, rs_error *err) {
    journal_entries *pending = &journal->pending;
    RS_EACH (t, *terms) {
        journal_entry e = {.index = t->term.block,
                           .bytes = t->term.bytes,
                           .file = t->file,
                           .term = t->term.value,
                           .kind = t->is_written ? TARGET_TERM : SOURCE_TERM};
        RS_PUSH(pending->entries, e, &pending->arena, err);
        if (t->is_written && !journal->is_pending[t->file]) {
            RS_PUSH(pending->files, t->file, &pending->arena, err);
            journal->is_pending[t->file] = true;
        }
    }
    RS_PUSH(pending->entries,
            ((journal_entry){.index = tile, .bytes = bytes, .kind = FINISHED_TILE}),
            &pending->arena, err);
    pending->bytes += bytes;
    return RS_OK;
}

rs_status rs_journal_add(rs_journal *journal, uint64_t tile, uint64_t bytes, rs_file_terms *terms,
                         rs_error *err) {
    merge_terms(terms);
    pthread_mutex_lock(&journal->lock);
    size_t before = journal->pending.entries.count;
    rs_status status = push_entries(journal, tile, bytes, terms, err);
    if (status != RS_OK)
        journal->pending.entries.count = before;
    bool is_due = status == RS_OK && is_record_due(journal);
    journal_entries finished = is_due ? take_pending(journal) : (journal_entries){0};
    pthread_mutex_unlock(&journal->lock);
    return is_due ? write_record(journal, finished, err) : status;
}

rs_status rs_journal_flush(rs_journal *journal, rs_error *err) {
    return write_record(journal, take_pending(journal), err);
}
