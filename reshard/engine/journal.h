/* The record of finished tiles that lets a killed conversion go on. A tile is entered only after
 * its bytes are durable, together with what it added to the checksums of both sides. */
#ifndef RS_ENGINE_JOURNAL_H
#define RS_ENGINE_JOURNAL_H

#include "engine/conversion.h"

typedef struct rs_journal rs_journal;

/* Reads the journal at `path`, if there is one. The arena owns the result. */
rs_status rs_journal_open(rs_journal **out, const char *path, const rs_conversion *conversion,
                          const rs_resources *resources, rs_disk *disk, rs_arena *arena,
                          rs_error *err);
/* Whether it holds work of this very conversion: the same files, unchanged, and the same plan. */
bool rs_journal_has_work(const rs_journal *journal);
void rs_journal_forget(rs_journal *journal);

/* Called once the target's files are open. Replaces *tile_bytes by the size that the recorded
 * tiles were cut to, and puts their terms back into the checksums. */
rs_status rs_journal_start(rs_journal *journal, uint64_t *tile_bytes, rs_error *err);
bool rs_journal_is_done(const rs_journal *journal, uint64_t tile);
/* Bytes of the tiles that earlier runs finished. */
uint64_t rs_journal_recovered_bytes(const rs_journal *journal);

/* Thread-safe. Takes a finished tile and the worker's terms, and now and then makes all durable. */
rs_status rs_journal_add(rs_journal *journal, uint64_t tile, uint64_t bytes, rs_worker *worker,
                         rs_error *err);
/* Makes every finished tile durable. No worker may be running. */
rs_status rs_journal_flush(rs_journal *journal, rs_error *err);

#endif
