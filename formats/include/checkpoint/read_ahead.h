/* Opening files and reading their headers in parallel, ahead of a reader that takes them one by
 * one. A failure on the way is not reported: the reader makes that call again, and meets it in its
 * own order. So reading ahead changes no result and no message.
 *
 * The files that go together are those of a folder whose names differ only in numbers, in the order
 * of those numbers, unless the reader lists others with rs_source_expect. */
#ifndef RS_CHECKPOINT_READ_AHEAD_H
#define RS_CHECKPOINT_READ_AHEAD_H

#include "checkpoint/source.h"

/* Outside these two, nothing is read ahead. The second frees the headers that are still held. */
rs_status rs_read_ahead_begin(rs_source *source, rs_error *err);
void rs_read_ahead_end(rs_source *source);

/* Makes a view (store/held.h) hold all that its container's parser will read. Thread-safe. */
typedef rs_status rs_header_scan(rs_file *view, rs_arena *scratch, rs_error *err);

/* rs_source_use, for a file whose header is about to be parsed. It reads that header and those of
 * the next files that go with it, as many as fit in a fixed amount of memory. */
rs_status rs_source_use_header(size_t *file, rs_source *source, const char *name,
                               rs_header_scan *scan, rs_error *err);
/* The same for a file that is open. The name of a source that is one file is "". */
rs_status rs_source_hold_header(rs_source *source, size_t file, const char *name,
                                rs_header_scan *scan, rs_error *err);

/* Says that these files go together, in this order. Some may be absent. */
rs_status rs_source_expect(rs_source *source, const rs_names *names, rs_error *err);
/* Opens files, or lists folders, so that asking for them later takes no call. */
rs_status rs_source_open_ahead(rs_source *source, const rs_names *names, rs_error *err);
rs_status rs_source_list_ahead(rs_source *source, const rs_names *folders, rs_error *err);

/* Gives the regular file of that name, or NULL if the caller must look for itself. */
rs_status rs_source_file_ahead(rs_file **out, rs_source *source, const char *name, rs_error *err);
/* The names in a folder that was listed ahead, or NULL. */
const rs_names *rs_source_listed_ahead(const rs_source *source, const char *folder);

#endif
