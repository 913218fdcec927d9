/* The file is a series of records, each a header and entries. Only the run that follows reads it,
 * with the same program, so it is in the machine's own layout. A record that a kill cut short
 * fails its CRC, and ends the series. */
#include "journal.h"

#include "copy/crc.h"
#include "io/folder.h"

#include <pthread.h>
#include <stdlib.h>

#define DEFAULT_INTERVAL (128 * RS_MIB)

typedef struct record_header {
    uint64_t crc;      /* of the rest of the record */
    uint64_t identity; /* of the conversion */
    uint64_t tile_bytes;
    uint64_t entry_count;
} record_header;

typedef enum entry_kind {
    SOURCE_TERM,
    TARGET_TERM,
    FINISHED_TILE
} entry_kind;

typedef struct entry {
    uint64_t index; /* of a checksum block, or a tile */
    uint64_t bytes;
    uint64_t file;
    uint32_t term;
    uint32_t kind;
} entry;

typedef struct batch {
    rs_arena arena;
    RS_ARRAY(entry) entries;
    uint64_t bytes; /* of its tiles */
} batch;

struct rs_journal {
    const rs_conversion *conversion;
    const char *path;
    rs_disk *disk;
    rs_arena *arena;
    uint64_t identity;
    uint64_t tile_bytes;
    uint64_t interval;
    batch recovered;
    RS_ARRAY(uint64_t) done; /* sorted tiles */
    pthread_mutex_t lock;    /* guards `pending` */
    batch pending;
    pthread_mutex_t file_lock; /* guards the fields below */
    rs_file *file;             /* NULL until the first record is written */
    uint64_t end;              /* of the last whole record */
};

/* ---- What must be unchanged for earlier work to count. ---- */

static void stir(uint64_t *hash, uint64_t value) {
    *hash = rs_mix(*hash + value);
}

static void stir_catalog(uint64_t *hash, const rs_catalog *catalog) {
    RS_EACH (param, catalog->model.params) {
        stir(hash, rs_hash_name(param->name));
        for (int slot = 0; slot < catalog->model.slot_count; slot++)
            stir(hash,
                 (uint64_t)param->slots[slot].dtype * RS_MAX_SLOTS + param->slots[slot].origin);
    }
    RS_EACH (view, catalog->layout.views) {
        stir(hash, 2 * rs_shape_cols(&view->shape) + view->is_transposed);
        RS_EACH (block, view->blocks)
            stir(hash, rs_crc32(block, sizeof *block));
    }
    RS_EACH (extent, catalog->extents) {
        uint64_t fields[] = {extent->begin, extent->count, extent->offset,
                             extent->view,  extent->file,  extent->slot};
        for (size_t i = 0; i < RS_COUNT(fields); i++)
            stir(hash, fields[i]);
    }
    stir(hash, catalog->run.seed);
    stir(hash, catalog->trusts_replicas);
}

static uint64_t identify(const rs_conversion *c, const rs_io *io) {
    uint64_t hash = rs_hash_name(RESHARD_VERSION);
    stir_catalog(&hash, c->source);
    stir_catalog(&hash, &c->target.catalog);
    RS_EACH (file, c->source->files) {
        struct stat status = {0};
        io->stat(io, (*file)->path, true, &status); /* one that fails just starts the work over */
        uint64_t facts[] = {status.st_ino,          status.st_size,        status.st_mtim.tv_sec,
                            status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
        for (size_t i = 0; i < RS_COUNT(facts); i++)
            stir(&hash, facts[i]);
    }
    RS_EACH (draft, c->target.drafts) {
        stir(&hash, rs_hash_name((*draft)->name));
        stir(&hash, rs_draft_size(*draft));
        stir(&hash, rs_crc32(rs_text_string(&(*draft)->literal), (*draft)->literal.size));
    }
    return hash;
}

/* ---- Reading. ---- */

static uint64_t record_crc(const record_header *header, const entry *entries) {
    uint64_t size = header->entry_count * sizeof *entries;
    return rs_crc32_term(&header->identity, sizeof *header - sizeof header->crc, size) ^
           (size > 0 ? rs_crc32_term(entries, size, 0) : 0);
}

static rs_status read_record(bool *is_whole, rs_journal *journal, rs_file *file, rs_arena *scratch,
                             rs_error *err) {
    record_header header;
    entry *entries;
    *is_whole = false;
    if (file->size - journal->end < sizeof header)
        return RS_OK;
    RS_TRY(rs_file_read(&header, file, journal->end, sizeof header, err));
    uint64_t start = journal->end + sizeof header;
    if (header.identity != journal->identity ||
        header.entry_count > (file->size - start) / sizeof *entries)
        return RS_OK;
    RS_NEW(entries, header.entry_count, scratch, err);
    RS_TRY(rs_file_read(entries, file, start, header.entry_count * sizeof *entries, err));
    if (header.crc != record_crc(&header, entries))
        return RS_OK;
    for (uint64_t i = 0; i < header.entry_count; i++)
        RS_PUSH(journal->recovered.entries, entries[i], &journal->recovered.arena, err);
    journal->tile_bytes = header.tile_bytes;
    journal->end = start + header.entry_count * sizeof *entries;
    *is_whole = true;
    return RS_OK;
}

static void free_journal(void *resource) {
    rs_journal *journal = resource;
    rs_arena_free(&journal->recovered.arena);
    rs_arena_free(&journal->pending.arena);
    pthread_mutex_destroy(&journal->lock);
    pthread_mutex_destroy(&journal->file_lock);
}

rs_status rs_journal_open(rs_journal **out, const char *path, const rs_conversion *conversion,
                          const rs_resources *resources, rs_disk *disk, rs_arena *arena,
                          rs_error *err) {
    rs_journal *journal;
    RS_NEW(journal, 1, arena, err);
    *journal = (rs_journal){conversion, path, disk, arena,
                            .identity = identify(conversion, rs_disk_io(disk))};
    stir(&journal->identity, resources->memory); /* the recorded tiles must fit */
    journal->interval =
        resources->journal_interval ? resources->journal_interval : DEFAULT_INTERVAL;
    pthread_mutex_init(&journal->lock, NULL);
    pthread_mutex_init(&journal->file_lock, NULL);
    RS_TRY(rs_arena_defer(arena, free_journal, journal, err));
    *out = journal;
    rs_path_kind kind;
    rs_file *file = NULL;
    RS_TRY(rs_path_kind_of(&kind, disk, path, err));
    if (kind == RS_PATH_FILE)
        RS_TRY(rs_file_open(&file, disk, path, err));
    for (bool is_whole = file != NULL; is_whole;)
        RS_TRY_IN_SCRATCH(scratch, read_record(&is_whole, journal, file, &scratch, err));
    return RS_OK;
}

bool rs_journal_has_work(const rs_journal *journal) {
    return journal->end > 0;
}

void rs_journal_forget(rs_journal *journal) {
    journal->recovered.entries.count = 0;
    journal->end = 0;
}

static rs_status replay(rs_journal *journal, const entry *e, rs_error *err) {
    if (e->kind == FINISHED_TILE) {
        journal->recovered.bytes += e->bytes;
        RS_PUSH(journal->done, e->index, journal->arena, err);
        return RS_OK;
    }
    const rs_conversion *c = journal->conversion;
    const rs_catalog *catalog = e->kind == SOURCE_TERM ? c->source : &c->target.catalog;
    rs_file *file = e->file < catalog->files.count ? catalog->files.items[e->file] : NULL;
    if (!file || !file->checksums || e->index >= file->checksums->blocks.count)
        return rs_fail(err, RS_ECORRUPT, "%s is damaged; run the command again", journal->path);
    rs_term term = {e->index, e->bytes, e->term};
    return rs_checksums_restore(file, term, e->kind == SOURCE_TERM, err);
}

static int by_value(const void *a, const void *b) {
    return rs_compare_u64(*(const uint64_t *)a, *(const uint64_t *)b);
}

rs_status rs_journal_start(rs_journal *journal, uint64_t *tile_bytes, rs_error *err) {
    if (rs_journal_has_work(journal))
        *tile_bytes = journal->tile_bytes;
    journal->tile_bytes = *tile_bytes;
    RS_EACH (e, journal->recovered.entries)
        RS_TRY(replay(journal, e, err));
    RS_SORT(journal->done, by_value);
    return RS_OK;
}

bool rs_journal_is_done(const rs_journal *journal, uint64_t tile) {
    return journal->done.count > 0 &&
           bsearch(&tile, journal->done.items, journal->done.count, sizeof tile, by_value);
}

uint64_t rs_journal_recovered_bytes(const rs_journal *journal) {
    return journal->recovered.bytes;
}

/* ---- Writing. ---- */

static rs_status sync_written_files(rs_journal *journal, batch *finished, rs_error *err) {
    const rs_catalog *target = &journal->conversion->target.catalog;
    bool *is_synced;
    RS_NEW(is_synced, target->files.count, &finished->arena, err);
    RS_EACH (e, finished->entries) {
        if (e->kind != TARGET_TERM || is_synced[e->file])
            continue;
        is_synced[e->file] = true;
        RS_TRY(rs_file_flush(target->files.items[e->file], err));
    }
    return RS_OK;
}

static rs_status append(rs_journal *journal, batch *finished, rs_error *err) {
    record_header header = {0, journal->identity, journal->tile_bytes, finished->entries.count};
    uint64_t size = header.entry_count * sizeof(entry);
    header.crc = record_crc(&header, finished->entries.items);
    RS_TRY(sync_written_files(journal, finished, err));
    if (!journal->file && rs_journal_has_work(journal))
        RS_TRY(rs_file_reopen(&journal->file, journal->disk, journal->path, err));
    if (!journal->file)
        RS_TRY(rs_file_create(&journal->file, journal->disk, journal->path, 0, err));
    RS_TRY(rs_file_write(journal->file, &header, journal->end, sizeof header, err));
    RS_TRY(rs_file_write(journal->file, finished->entries.items, journal->end + sizeof header, size,
                         err));
    journal->end += sizeof header + size;
    return rs_file_flush(journal->file, err);
}

static rs_status write_batch(rs_journal *journal, batch finished, rs_error *err) {
    pthread_mutex_lock(&journal->file_lock);
    rs_status status = finished.entries.count > 0 ? append(journal, &finished, err) : RS_OK;
    pthread_mutex_unlock(&journal->file_lock);
    rs_arena_free(&finished.arena);
    return status;
}

static batch take_pending(rs_journal *journal) {
    batch taken = journal->pending;
    journal->pending = (batch){0};
    return taken;
}

static rs_status push_entries(batch *pending, uint64_t tile, uint64_t bytes,
                              const rs_worker *worker, rs_error *err) {
    RS_EACH (t, worker->terms) {
        entry e = {t->term.block, t->term.bytes, t->file, t->term.value,
                   t->is_written ? TARGET_TERM : SOURCE_TERM};
        RS_PUSH(pending->entries, e, &pending->arena, err);
    }
    RS_PUSH(pending->entries, ((entry){tile, bytes, .kind = FINISHED_TILE}), &pending->arena, err);
    pending->bytes += bytes;
    return RS_OK;
}

rs_status rs_journal_add(rs_journal *journal, uint64_t tile, uint64_t bytes, rs_worker *worker,
                         rs_error *err) {
    pthread_mutex_lock(&journal->lock);
    size_t before = journal->pending.entries.count;
    rs_status status = push_entries(&journal->pending, tile, bytes, worker, err);
    if (status != RS_OK)
        journal->pending.entries.count = before;
    bool is_due = status == RS_OK && journal->pending.bytes >= journal->interval;
    batch finished = is_due ? take_pending(journal) : (batch){0};
    pthread_mutex_unlock(&journal->lock);
    return is_due ? write_batch(journal, finished, err) : status;
}

rs_status rs_journal_flush(rs_journal *journal, rs_error *err) {
    return write_batch(journal, take_pending(journal), err);
}
