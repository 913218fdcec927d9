/* The record of finished tiles that lets a killed conversion go on. A tile is entered only after
 * its bytes are durable, together with what it added to the checksums of both sides. Where the
 * target is written in parts, batches take the place of tiles. */
#ifndef RS_ENGINE_JOURNAL_H
#define RS_ENGINE_JOURNAL_H

#include "parts.h"
#include "store/commit.h"

typedef struct rs_journal rs_journal;

/* An empty journal, to be kept by the commit, whose arena owns it. `parts` may be NULL. */
rs_status rs_journal_new(rs_journal **out, rs_commit *commit, const rs_conversion *conversion,
                         const rs_parts *parts, const rs_resources *resources, rs_error *err);
/* Reads what earlier runs of this very conversion have finished: runs with the same plan, from the
 * same files, unchanged. In a process group only rank 0 calls it. */
rs_status rs_journal_recover(rs_journal *journal, rs_error *err);
/* Whether an earlier run left records, usable or not. */
bool rs_journal_had_records(const rs_journal *journal);
/* Drops what was recovered. */
void rs_journal_forget(rs_journal *journal);
/* Collective. Tells the others what rank 0 has recovered, and checks that all have its plan. */
rs_status rs_journal_share(rs_journal *journal, const rs_process_group *group, rs_error *err);

/* Bytes of the tiles that earlier runs finished. */
uint64_t rs_journal_recovered_bytes(const rs_journal *journal);
/* The size that tiles must be cut to. */
uint64_t rs_journal_tile_bytes(const rs_journal *journal);
/* `journal` may be NULL. */
bool rs_journal_is_done(const rs_journal *journal, uint64_t tile);
/* Puts the recovered terms back into the checksums, once the target's files are open. */
rs_status rs_journal_replay(rs_journal *journal, rs_error *err);

/* Thread-safe. Takes a finished tile and its terms, and now and then makes all durable. */
rs_status rs_journal_add(rs_journal *journal, uint64_t tile, uint64_t bytes, rs_file_terms *terms,
                         rs_error *err);
/* Makes every finished tile durable. No thread may be running. */
rs_status rs_journal_flush(rs_journal *journal, rs_error *err);

#endif
