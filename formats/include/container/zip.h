/* Zip archives whose entries are stored as they are, with zip64. An archive may be a range of a
 * larger file. */
#ifndef RS_CONTAINER_ZIP_H
#define RS_CONTAINER_ZIP_H

#include "base/size.h"
#include "store/file_plan.h"

typedef struct rs_zip_entry {
    const char *name;
    uint64_t header; /* of its local header, from the start of the archive */
    rs_gap bytes;    /* in the file */
    uint32_t crc;
    bool is_gap; /* when writing: its CRC is not known yet */
} rs_zip_entry;

typedef struct rs_zip {
    uint64_t start; /* in the file */
    RS_ARRAY(rs_zip_entry) entries;
} rs_zip;

/* Lists the entries, whose bytes all lie inside the archive. Errors name the file. */
rs_status rs_zip_load(rs_zip *out, rs_file *file, rs_gap range, rs_arena *arena, rs_error *err);

/* The name of the entry that a file starts with, cut to fit; empty if the file is no zip. */
rs_status rs_zip_first_name(rs_label *out, rs_file *file, rs_error *err);
/* The rs_header_scan for that alone. */
rs_status rs_zip_scan_first_name(rs_file *view, rs_arena *scratch, rs_error *err);

/* Writing starts with `rs_zip zip = {.start = rs_file_plan_size(file_plan)}`. */

/* Appends an entry whose bytes are `data`, or a gap if that is NULL, and gives their offset in the
 * file. They start at a multiple of 64 in the archive. The name must outlive `zip`. */
rs_status rs_zip_add(uint64_t *offset, rs_zip *zip, rs_file_plan *file_plan, const char *name,
                     const void *data, uint64_t size, rs_arena *arena, rs_error *err);
/* Appends an entry whose bytes are streamed from a range of another file. */
rs_status rs_zip_add_copy(rs_zip *zip, rs_file_plan *file_plan, const char *name, rs_file *file,
                          rs_gap range, rs_arena *arena, rs_error *err);
rs_status rs_zip_finish(const rs_zip *zip, rs_file_plan *file_plan, rs_error *err);

#endif
