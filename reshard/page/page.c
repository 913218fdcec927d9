#include "page.h"

#include "placement.h"
#include "store/checksums.h"
#include "store/folder.h"

#include <stdlib.h>

/* A page ends with the CRC of all before it, which shows that it is ours, and was not edited. */
#define TRAILER_START "<data id=\"crc32\" value=\""
#define TRAILER_FORMAT TRAILER_START "%08" PRIx32 "\"></data>\n"
#define TRAILER_BYTES (sizeof TRAILER_START "01234567\"></data>\n" - 1)

/* With no "<" in it, no name can end the script element. */
static void append_as_script(rs_text *page, const char *json) {
    for (const char *sign; (sign = strchr(json, '<')); json = sign + 1) {
        rs_text_append(page, json, sign - json);
        rs_text_printf(page, "\\u003c");
    }
    rs_text_append(page, json, strlen(json));
}

static rs_status compose(rs_text *page, const rs_metadata *metadata, const char *summary,
                         rs_error *err) {
    rs_text data = {.arena = page->arena};
    rs_json_writer json = {.text = &data};
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "path", metadata->path);
    rs_json_put_string(&json, "summary", summary);
    rs_topology_to_json(&json, "topology", &metadata->layout.topology);
    RS_TRY(rs_placement_to_json(&json, metadata, page->arena, err));
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&data, err));
    rs_text_printf(page, "%s<script id=\"data\" type=\"application/json\">", rs_page_html);
    append_as_script(page, rs_text_string(&data));
    rs_text_printf(page, "</script>\n<script>\n%s</script>\n", rs_page_js);
    rs_text_printf(page, TRAILER_FORMAT, rs_crc32(rs_text_string(page), page->size));
    return rs_text_check(page, err);
}

static rs_status check_trailer(const char *path, rs_disk *disk, rs_error *err) {
    char trailer[TRAILER_BYTES + 1] = "";
    rs_file *file;
    RS_TRY(rs_file_open(&file, disk, path, err));
    uint64_t body_bytes = file->size - rs_min(file->size, TRAILER_BYTES);
    RS_TRY(rs_file_read(trailer, file, body_bytes, TRAILER_BYTES, err));
    if (!rs_starts_with(trailer, TRAILER_START))
        return rs_fail(err, RS_ECORRUPT, "%s does not end with a checksum", path);
    return rs_checksums_compare(file, 0, body_bytes,
                                strtoul(trailer + strlen(TRAILER_START), NULL, 16), err);
}

/* Removes only an empty file or an unedited page: the user may have typed a checkpoint's path. */
static rs_status remove_old_page(const char *path, rs_disk *disk, rs_arena *arena, rs_error *err) {
    struct stat status;
    RS_TRY(rs_path_status(&status, disk, path, false, err));
    if (status.st_mode == 0)
        return RS_OK;
    rs_status found = S_ISREG(status.st_mode) ? RS_OK : RS_ECORRUPT;
    if (found == RS_OK && status.st_size > 0)
        found = check_trailer(path, disk, err);
    if (found == RS_ECORRUPT)
        return rs_fail(err, RS_EUSAGE,
                       "%s exists, and is no page of reshard's, or was edited; give --html the "
                       "name of a new file",
                       path);
    RS_TRY(found);
    rs_disk_close_files(disk);
    return rs_path_remove(disk, path, arena, err);
}

rs_status rs_page_write(const char *path, const rs_metadata *metadata, const char *summary,
                        rs_disk *disk, rs_arena *arena, rs_error *err) {
    rs_text page = {.arena = arena};
    RS_TRY(compose(&page, metadata, summary, err));
    RS_TRY(rs_path_follow(&path, disk, path, arena, err));
    RS_TRY(remove_old_page(path, disk, arena, err));
    RS_TRY(rs_text_check(&page, err));
    return rs_path_put(disk, path, page.bytes, page.size, err);
}
