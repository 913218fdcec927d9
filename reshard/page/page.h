/* The page of `inspect --html`: page.html, with page.js and the checkpoint's data inside it. */
#ifndef RS_PAGE_PAGE_H
#define RS_PAGE_PAGE_H

#include "tensor/metadata.h"

/* `summary` is the text report. Replaces no file but an empty one or another page. */
rs_status rs_page_write(const char *path, const rs_metadata *metadata, const char *summary,
                        rs_disk *disk, rs_arena *arena, rs_error *err);

/* The build makes these of the two files. */
extern const char rs_page_html[];
extern const char rs_page_js[];

#endif
