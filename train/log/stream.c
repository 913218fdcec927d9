#include "log/stream.h"

#include "store/json.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

rs_status rs_cannot_write(const char *path, rs_error *err) {
    return rs_fail(err, RS_EIO, "cannot write %s: %s", path, strerror(errno));
}

static void close_file(void *file) {
    fclose(file);
}

rs_status rs_stream_open(rs_stream *s, const char *mode, rs_arena *arena, rs_error *err) {
    s->file = fopen(s->path, mode);
    return s->file ? rs_arena_defer(arena, close_file, s->file, err)
                   : rs_cannot_write(s->path, err);
}

rs_status rs_stream_append(const rs_stream *s, const rs_text *text, rs_error *err) {
    RS_TRY(rs_text_check(text, err));
    if (fwrite(text->bytes, 1, text->size, s->file) != text->size || fflush(s->file) != 0)
        return rs_cannot_write(s->path, err);
    return RS_OK;
}

static bool is_line_up_to(const char *line, size_t size, int64_t last_step) {
    rs_arena arena = {0};
    rs_error ignored;
    json_object *record;
    int64_t step;
    bool result = line[size - 1] == '\n' &&
                  rs_json_parse(&record, line, size, &arena, &ignored) == RS_OK &&
                  rs_json_integer(&step, rs_json_get(record, "step")) && step <= last_step;
    rs_arena_free(&arena);
    return result;
}

rs_status rs_stream_check_start(const char *path, const char *start, rs_error *err) {
    char found[32] = "";
    struct stat status;
    FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "re") : NULL;
    if (!file)
        return RS_OK;
    bool has_bytes = fread(found, 1, sizeof found - 1, file) > 0;
    fclose(file);
    if (has_bytes && strncmp(found, start, rs_min(strlen(found), strlen(start))) != 0)
        return rs_fail(err, RS_EUSAGE,
                       "%s is not the trainer's, and would be overwritten; move it, or write "
                       "elsewhere",
                       path);
    return RS_OK;
}

/* A killed run may also have left half a line. */
rs_status rs_stream_resume(rs_stream *s, int64_t last_step, rs_arena *arena, rs_error *err) {
    RS_TRY(rs_stream_check_start(s->path, "{\"step\":", err));
    RS_TRY(rs_stream_open(s, "a+e", arena, err));
    char *line = NULL;
    size_t capacity = 0;
    off_t kept = 0;
    ssize_t size;
    while ((size = getline(&line, &capacity, s->file)) > 0 && is_line_up_to(line, size, last_step))
        kept += size;
    free(line);
    if (ftruncate(fileno(s->file), kept) != 0 || fseeko(s->file, 0, SEEK_END) != 0)
        return rs_cannot_write(s->path, err);
    return RS_OK;
}
