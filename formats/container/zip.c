/* Zip archives of stored entries. The offsets in records are those of PKWARE's APPNOTE. */
#include "container/zip.h"

#include "base/size.h"
#include "copy/crc.h"
#include "store/held.h"
#include "window.h"

#define LOCAL_MAGIC 0x04034B50
#define CENTRAL_MAGIC 0x02014B50
#define END_MAGIC 0x06054B50
#define END64_MAGIC 0x06064B50
#define LOCATOR_MAGIC 0x07064B50

enum {
    LOCAL_BYTES = 30,
    CENTRAL_BYTES = 46,
    END_BYTES = 22,
    END64_BYTES = 56,
    LOCATOR_BYTES = 20,
    ZIP64_FIELD = 0x0001,
    PADDING_FIELD = 0x4246,
    ZIP64_VERSION = 45,
    UTF8_FLAG = 0x0800,
    FIRST_OF_1980 = 0x21,
    ALIGNMENT = 64,
    TAIL_BYTES = 1024,       /* the end records, and the directory of a small archive */
    USUAL_EXTRA_BYTES = 160, /* of a local header: a zip64 field and padding */
    SMALL_ENTRY_BYTES = 64,  /* is read with its local header, as it may be a count */
};

/* ---- Reading. ---- */

typedef struct zip_reader {
    rs_window window;
    rs_gap range;
    rs_arena *arena;
    rs_error *err;
} zip_reader;

static uint64_t number_at(const uint8_t *record, size_t at, size_t size) {
    uint64_t value = 0;
    memcpy(&value, record + at, size);
    return value;
}

static rs_status fail_damaged(const zip_reader *r, const char *what) {
    return rs_fail(r->err, RS_ECORRUPT,
                   "%s is cut short or damaged: the zip archive at byte %" PRIu64
                   " %s; copy it again",
                   r->window.file->path, r->range.offset, what);
}

static bool is_inside(const zip_reader *r, uint64_t at, uint64_t size) {
    return at <= r->range.size && size <= r->range.size - at;
}

/* Reads a record that starts with `magic`, at a position in the archive. */
static rs_status read_record(uint8_t *record, zip_reader *r, uint64_t at, size_t size,
                             uint32_t magic) {
    if (!is_inside(r, at, size))
        return fail_damaged(r, "has a record outside it");
    RS_TRY(rs_file_read(record, r->window.file, r->range.offset + at, size, r->err));
    return number_at(record, 0, 4) == magic ? RS_OK : fail_damaged(r, "lacks one of its records");
}

static rs_status find_directory(uint64_t *at, uint64_t *count, zip_reader *r) {
    uint8_t tail[LOCATOR_BYTES + END_BYTES];
    const uint8_t *end = tail + LOCATOR_BYTES;
    if (r->range.size < sizeof tail)
        return fail_damaged(r, "has no directory");
    rs_gap last = {.size = rs_min(r->range.size, TAIL_BYTES)};
    last.offset = r->range.offset + r->range.size - last.size;
    RS_TRY(rs_file_hold(r->window.file, &last, 1, r->err));
    RS_TRY(rs_file_read(tail, r->window.file, r->range.offset + r->range.size - sizeof tail,
                        sizeof tail, r->err));
    if (number_at(end, 0, 4) != END_MAGIC)
        return fail_damaged(r, "has no directory");
    *count = number_at(end, 10, 2);
    *at = number_at(end, 16, 4);
    if (number_at(tail, 0, 4) == LOCATOR_MAGIC) {
        uint8_t end64[END64_BYTES];
        RS_TRY(read_record(end64, r, number_at(tail, 8, 8), sizeof end64, END64_MAGIC));
        *count = number_at(end64, 32, 8);
        *at = number_at(end64, 48, 8);
    }
    if (*at > r->range.size || *count > (r->range.size - *at) / CENTRAL_BYTES)
        return fail_damaged(r, "has a directory outside it");
    return RS_OK;
}

/* Each of the raw size, the stored size and the offset that overflowed is in the zip64 field. */
static rs_status read_extra_fields(uint64_t values[3], zip_reader *r, uint64_t size) {
    uint64_t end = r->window.position + size;
    while (r->window.position + 4 <= end) {
        uint64_t head;
        RS_TRY(rs_window_number(&head, &r->window, 4, r->err));
        uint64_t next = r->window.position + (head >> 16);
        for (int i = 0; i < 3 && (head & UINT16_MAX) == ZIP64_FIELD; i++)
            if (values[i] == UINT32_MAX && r->window.position + 8 <= next)
                RS_TRY(rs_window_number(&values[i], &r->window, 8, r->err));
        if (next > end)
            return fail_damaged(r, "has a malformed entry");
        RS_TRY(rs_window_skip(&r->window, next - r->window.position, r->err));
    }
    return rs_window_skip(&r->window, end - r->window.position, r->err);
}

static rs_status read_entry(rs_zip_entry *entry, zip_reader *r) {
    uint8_t record[CENTRAL_BYTES];
    char *name;
    RS_TRY(rs_window_read(record, &r->window, sizeof record, r->err));
    if (number_at(record, 0, 4) != CENTRAL_MAGIC)
        return fail_damaged(r, "has a malformed entry");
    uint64_t values[3] = {number_at(record, 24, 4), number_at(record, 20, 4),
                          number_at(record, 42, 4)};
    RS_NEW(name, number_at(record, 28, 2) + 1, r->arena, r->err);
    RS_TRY(rs_window_read(name, &r->window, number_at(record, 28, 2), r->err));
    RS_TRY(read_extra_fields(values, r, number_at(record, 30, 2)));
    RS_TRY(rs_window_skip(&r->window, number_at(record, 32, 2), r->err));
    if (number_at(record, 10, 2) != 0)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: zip entry '%s' is compressed; save the file again with torch.save",
                       r->window.file->path, name);
    if (values[0] != values[1])
        return fail_damaged(r, "has an entry with two sizes");
    *entry = (rs_zip_entry){.name = name,
                            .header = values[2],
                            .bytes = {.size = values[0]},
                            .crc = number_at(record, 16, 4)};
    return is_inside(r, entry->header, LOCAL_BYTES) ? RS_OK
                                                    : fail_damaged(r, "has a record outside it");
}

/* Only the local headers tell how much padding comes before the entries' bytes. */
static rs_status read_local_headers(rs_zip *zip, zip_reader *r) {
    RS_ARRAY(rs_gap) headers = {0};
    RS_EACH (entry, zip->entries) {
        rs_gap header = {.offset = r->range.offset + entry->header,
                         .size = LOCAL_BYTES + strlen(entry->name) + USUAL_EXTRA_BYTES +
                                 rs_min(entry->bytes.size, SMALL_ENTRY_BYTES)};
        header.size = rs_min(header.size, r->range.size - entry->header);
        if (rs_file_is_view(r->window.file))
            RS_PUSH(headers, header, r->arena, r->err);
    }
    RS_TRY(rs_file_hold(r->window.file, headers.items, headers.count, r->err));
    RS_EACH (entry, zip->entries) {
        uint8_t local[LOCAL_BYTES];
        RS_TRY(read_record(local, r, entry->header, sizeof local, LOCAL_MAGIC));
        uint64_t at =
            entry->header + sizeof local + number_at(local, 26, 2) + number_at(local, 28, 2);
        if (!is_inside(r, at, entry->bytes.size))
            return fail_damaged(r, "has an entry outside it");
        entry->bytes.offset = r->range.offset + at;
    }
    return RS_OK;
}

static rs_status read_directory(rs_zip *out, zip_reader *r, rs_arena *buffer) {
    uint64_t directory = 0;
    uint64_t count = 0;
    RS_TRY(find_directory(&directory, &count, r));
    r->window.position = r->range.offset + directory;
    r->window.limit = r->range.offset + r->range.size;
    r->window.arena = buffer;
    rs_gap whole = {.offset = r->window.position, .size = r->range.size - directory};
    RS_TRY(rs_file_hold(r->window.file, &whole, whole.size <= count * TAIL_BYTES, r->err));
    for (uint64_t i = 0; i < count; i++) {
        rs_zip_entry entry;
        RS_TRY(read_entry(&entry, r));
        RS_PUSH(out->entries, entry, r->arena, r->err);
    }
    return RS_OK;
}

rs_status rs_zip_load(rs_zip *out, rs_file *file, rs_gap range, rs_arena *arena, rs_error *err) {
    zip_reader r = {.window = {.file = file}, .range = range, .arena = arena, .err = err};
    *out = (rs_zip){.start = range.offset};
    RS_TRY(rs_file_check_range(file, range.offset, range.size, err));
    RS_TRY_IN_SCRATCH(buffer, read_directory(out, &r, &buffer));
    return read_local_headers(out, &r);
}

rs_status rs_zip_scan_first_name(rs_file *view, rs_arena *scratch, rs_error *err) {
    (void)scratch;
    return rs_file_hold(view, &(rs_gap){.size = LOCAL_BYTES + sizeof(rs_label)}, 1, err);
}

rs_status rs_zip_first_name(rs_label *out, rs_file *file, rs_error *err) {
    uint8_t head[LOCAL_BYTES + sizeof out->text] = {0};
    *out = (rs_label){0};
    RS_TRY(rs_file_read(head, file, 0, rs_min(sizeof head, file->size), err));
    if (number_at(head, 0, 4) == LOCAL_MAGIC)
        memcpy(out->text, head + LOCAL_BYTES, rs_min(number_at(head, 26, 2), sizeof out->text - 1));
    return RS_OK;
}

/* ---- Writing. ---- */

static void put(rs_file_plan *file_plan, uint64_t value, size_t size) {
    rs_text_append(&file_plan->literal, &value, size);
}

static bool overflows(uint64_t value) {
    return value >= UINT32_MAX;
}

/* What a local header and a central entry have in common, up to the length of the extra fields. */
static rs_status put_common(rs_file_plan *file_plan, const rs_zip_entry *entry, size_t extra_bytes,
                            rs_error *err) {
    put(file_plan, ZIP64_VERSION, 2);
    put(file_plan, UTF8_FLAG, 2);
    put(file_plan, 0, 4); /* stored, at midnight */
    put(file_plan, FIRST_OF_1980, 2);
    if (entry->is_gap)
        RS_TRY(rs_file_plan_add_crc_fixup(file_plan, entry->bytes, err));
    else
        put(file_plan, entry->crc, 4);
    put(file_plan, rs_min(entry->bytes.size, UINT32_MAX), 4);
    put(file_plan, rs_min(entry->bytes.size, UINT32_MAX), 4);
    put(file_plan, strlen(entry->name), 2);
    put(file_plan, extra_bytes, 2);
    return RS_OK;
}

static size_t zip64_field_bytes(uint64_t size, uint64_t header) {
    size_t values = 2 * overflows(size) + overflows(header);
    return values > 0 ? 4 + 8 * values : 0;
}

static void put_zip64_field(rs_file_plan *file_plan, uint64_t size, uint64_t header) {
    if (zip64_field_bytes(size, header) == 0)
        return;
    put(file_plan, ZIP64_FIELD, 2);
    put(file_plan, zip64_field_bytes(size, header) - 4, 2);
    for (int i = 0; i < 2 && overflows(size); i++)
        put(file_plan, size, 8);
    if (overflows(header))
        put(file_plan, header, 8);
}

/* All that comes before an entry's bytes. */
static rs_status begin_entry(rs_zip *zip, rs_file_plan *file_plan, const char *name,
                             const void *data, uint64_t size, rs_arena *arena, rs_error *err) {
    static const char zeros[ALIGNMENT];
    rs_zip_entry entry = {.name = name,
                          .header = rs_file_plan_size(file_plan) - zip->start,
                          .is_gap = !data && size > 0};
    size_t extra_bytes = zip64_field_bytes(size, 0) + 4;
    uint64_t unpadded = entry.header + LOCAL_BYTES + strlen(name) + extra_bytes;
    size_t padding = rs_round_up(unpadded, ALIGNMENT) - unpadded;
    entry.bytes = (rs_gap){.offset = zip->start + unpadded + padding, .size = size};
    entry.crc = data ? rs_crc32(data, size) : 0;
    put(file_plan, LOCAL_MAGIC, 4);
    RS_TRY(put_common(file_plan, &entry, extra_bytes + padding, err));
    rs_text_append(&file_plan->literal, name, strlen(name));
    put_zip64_field(file_plan, size, 0);
    put(file_plan, PADDING_FIELD, 2);
    put(file_plan, padding, 2);
    rs_text_append(&file_plan->literal, zeros, padding);
    RS_PUSH(zip->entries, entry, arena, err);
    return RS_OK;
}

rs_status rs_zip_add(uint64_t *offset, rs_zip *zip, rs_file_plan *file_plan, const char *name,
                     const void *data, uint64_t size, rs_arena *arena, rs_error *err) {
    RS_TRY(begin_entry(zip, file_plan, name, data, size, arena, err));
    *offset = rs_file_plan_size(file_plan);
    if (data)
        rs_text_append(&file_plan->literal, data, size);
    else if (size > 0)
        RS_TRY(rs_file_plan_reserve(offset, file_plan, size, err));
    return rs_text_check(&file_plan->literal, err);
}

rs_status rs_zip_add_copy(rs_zip *zip, rs_file_plan *file_plan, const char *name, rs_file *file,
                          rs_gap range, rs_arena *arena, rs_error *err) {
    RS_TRY(begin_entry(zip, file_plan, name, NULL, range.size, arena, err));
    return rs_file_plan_copy(file_plan, file, range.offset, range.size, err);
}

static void put_end(rs_file_plan *file_plan, uint64_t count, uint64_t directory, uint64_t end64) {
    put(file_plan, END64_MAGIC, 4);
    put(file_plan, END64_BYTES - 12, 8);
    put(file_plan, ZIP64_VERSION, 2);
    put(file_plan, ZIP64_VERSION, 2);
    put(file_plan, 0, 8); /* two disk numbers */
    put(file_plan, count, 8);
    put(file_plan, count, 8);
    put(file_plan, end64 - directory, 8);
    put(file_plan, directory, 8);

    put(file_plan, LOCATOR_MAGIC, 4);
    put(file_plan, 0, 4);
    put(file_plan, end64, 8);
    put(file_plan, 1, 4); /* disks */

    put(file_plan, END_MAGIC, 4);
    put(file_plan, 0, 4);
    put(file_plan, rs_min(count, UINT16_MAX), 2);
    put(file_plan, rs_min(count, UINT16_MAX), 2);
    put(file_plan, rs_min(end64 - directory, UINT32_MAX), 4);
    put(file_plan, rs_min(directory, UINT32_MAX), 4);
    put(file_plan, 0, 2); /* no comment */
}

rs_status rs_zip_finish(const rs_zip *zip, rs_file_plan *file_plan, rs_error *err) {
    uint64_t directory = rs_file_plan_size(file_plan) - zip->start;
    RS_EACH (entry, zip->entries) {
        put(file_plan, CENTRAL_MAGIC, 4);
        put(file_plan, ZIP64_VERSION, 2);
        RS_TRY(
            put_common(file_plan, entry, zip64_field_bytes(entry->bytes.size, entry->header), err));
        put(file_plan, 0, 6); /* no comment, the first disk, binary */
        put(file_plan, 0, 4); /* no attributes */
        put(file_plan, rs_min(entry->header, UINT32_MAX), 4);
        rs_text_append(&file_plan->literal, entry->name, strlen(entry->name));
        put_zip64_field(file_plan, entry->bytes.size, entry->header);
    }
    put_end(file_plan, zip->entries.count, directory, rs_file_plan_size(file_plan) - zip->start);
    return rs_text_check(&file_plan->literal, err);
}
