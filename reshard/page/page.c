#include "page.h"

#include "io/draft.h"
#include "io/folder.h"
#include "placement.h"

/* How page.html starts, and no page of anyone else's. */
#define PAGE_START                                                                                 \
    "<!doctype html>\n<html lang=\"en\">\n<meta name=\"generator\" content=\"reshard\">"

/* With no "<" in it, no name can end the script element. */
static void append_as_script(rs_text *page, const char *json) {
    for (const char *sign; (sign = strchr(json, '<')); json = sign + 1) {
        rs_text_append(page, json, sign - json);
        rs_text_printf(page, "\\u003c");
    }
    rs_text_append(page, json, strlen(json));
}

static rs_status compose(rs_text *page, const rs_catalog *catalog, const char *summary,
                         rs_error *err) {
    rs_text data = {.arena = page->arena};
    rs_json_writer json = {.text = &data};
    rs_json_begin_object(&json, NULL);
    rs_json_put_string(&json, "path", catalog->path);
    rs_json_put_string(&json, "summary", summary);
    rs_topology_to_json(&json, "topology", &catalog->layout.topology);
    RS_TRY(rs_placement_to_json(&json, catalog, page->arena, err));
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&data, err));
    rs_text_printf(page, "%s<script id=\"data\" type=\"application/json\">", rs_page_html);
    append_as_script(page, rs_text_string(&data));
    rs_text_printf(page, "</script>\n<script>\n%s</script>\n", rs_page_js);
    return rs_text_check(page, err);
}

/* The path may well be a slip for a checkpoint's. */
static rs_status make_way(const char *path, rs_disk *disk, rs_arena *arena, rs_error *err) {
    const rs_io *io = rs_disk_io(disk);
    char start[sizeof PAGE_START] = "";
    struct stat status;
    rs_file *file;
    if (io->stat(io, path, false, &status) != 0)
        return RS_OK;
    if (S_ISREG(status.st_mode) && (size_t)status.st_size >= strlen(PAGE_START)) {
        RS_TRY(rs_file_open(&file, disk, path, err));
        RS_TRY(rs_file_read(start, file, 0, strlen(PAGE_START), err));
    }
    if (!S_ISREG(status.st_mode) || (status.st_size > 0 && !rs_same(start, PAGE_START)))
        return rs_fail(err, RS_EUSAGE,
                       "%s exists, and is no page of reshard's; give --html the name of a new file",
                       path);
    return rs_path_remove(disk, path, arena, err);
}

rs_status rs_page_write(const char *path, const rs_catalog *catalog, const char *summary,
                        rs_disk *disk, rs_arena *arena, rs_error *err) {
    rs_draft page = {.literal = {.arena = arena}};
    rs_file *file;
    RS_TRY(compose(&page.literal, catalog, summary, err));
    RS_TRY(make_way(path, disk, arena, err));
    RS_TRY(rs_draft_create(&file, &page, disk, path, err));
    return rs_file_sync(file, err);
}
