/* Entries of a DCP checkpoint that are carried without being understood. Their pickles are never
 * parsed. Small ones travel in the run state, so that any of our own formats can hold them. */
#include "container/dcp.h"

#include "store/checksums.h"

#include <stdlib.h>

#define MOST_PORTABLE_BYTES (8 * RS_MIB)
/* An archive of one number or setting. Those always go into the run state. */
#define TINY_BYTES 4096

typedef struct large_chunk {
    rs_dcp_box box;
    rs_file *file;
    rs_gap range;
} large_chunk;

typedef struct rs_dcp_large_entry {
    const char *type; /* NULL for an item */
    rs_shape shape;
    RS_ARRAY(large_chunk) chunks;
} large_entry;

/* Compares an archive's CRCs now, or else has them compared when it is read. */
static rs_status check_archive(rs_metadata *metadata, const rs_state_chunk *chunk, bool is_read_now,
                               rs_arena *scratch, rs_error *err) {
    rs_file *file = metadata->files.items[chunk->file];
    rs_zip zip;
    RS_TRY(rs_zip_load(&zip, file, chunk->range, scratch, err));
    RS_EACH (entry, zip.entries) {
        rs_gap bytes = entry->bytes;
        if (entry->crc == 0)
            continue;
        RS_TRY(is_read_now ? rs_checksums_compare(file, bytes.offset, bytes.size, entry->crc, err)
                           : rs_checksums_expect(file, bytes.offset, bytes.size, entry->crc,
                                                 metadata->arena, err));
    }
    return RS_OK;
}

static rs_status read_hexadecimal(const char **out, rs_metadata *metadata,
                                  const rs_state_chunk *chunk, rs_arena *scratch, rs_error *err) {
    static const char digits[] = "0123456789abcdef";
    unsigned char *bytes;
    char *hex;
    RS_TRY(check_archive(metadata, chunk, true, scratch, err));
    RS_NEW(bytes, chunk->range.size, scratch, err);
    RS_NEW(hex, 2 * chunk->range.size + 1, scratch, err);
    RS_TRY(rs_file_read(bytes, metadata->files.items[chunk->file], chunk->range.offset,
                        chunk->range.size, err));
    for (uint64_t i = 0; i < chunk->range.size; i++) {
        hex[2 * i] = digits[bytes[i] / 16];
        hex[2 * i + 1] = digits[bytes[i] % 16];
    }
    *out = hex;
    return RS_OK;
}

/* Equal archives are stored once, since most parameters have the same step and settings. */
static rs_status keep_bytes(rs_dcp_keeper *k, const rs_state_entry *entry, rs_arena *scratch,
                            rs_error *err) {
    const char *hex;
    RS_TRY(read_hexadecimal(&hex, k->dcp->metadata, entry->chunks.items, scratch, err));
    if (entry->is_tensor) {
        rs_json_put_string(k->json, "dtype", rs_dtype_name(entry->dtype));
        rs_json_put_shape(k->json, "shape", &entry->shape);
    }
    size_t earlier = rs_map_get(&k->archives, hex);
    if (earlier != RS_NONE) {
        rs_json_put_string(k->json, "same_as", k->dcp->entries.items[earlier].key);
        return RS_OK;
    }
    rs_json_put_string(k->json, "archive", hex);
    k->bytes += entry->chunks.items[0].range.size;
    RS_TRY(rs_arena_printf(&hex, k->scratch, err, "%s", hex));
    return rs_map_put(&k->archives, hex, entry - k->dcp->entries.items, k->scratch, err);
}

/* .metadata lists the chunks' shapes apart from their byte ranges, usually in the same order. */
static bool find_box(rs_dcp_box *out, const rs_state_entry *entry, const rs_state_chunk *chunk) {
    const rs_py *boxes = rs_py_get(entry->record, "chunks");
    size_t count = rs_py_length(boxes);
    bool is_found = false;
    for (size_t i = 0; i < count; i++) {
        const rs_py *listed = rs_py_at(boxes, (i + (size_t)(chunk - entry->chunks.items)) % count);
        rs_dcp_box box = {0};
        if (!rs_py_shape(&box.origin, rs_py_get(listed, "offsets")) ||
            !rs_py_shape(&box.shape, rs_py_get(listed, "sizes")) ||
            memcmp(box.origin.dims, chunk->origin, box.origin.ndim * sizeof *chunk->origin) != 0)
            continue;
        *out = box;
        is_found = true;
        if (rs_shape_elements(&box.shape) > 0)
            break;
    }
    return is_found;
}

static rs_status keep_in_place(rs_dcp_keeper *k, const rs_state_entry *entry, rs_error *err) {
    rs_metadata *metadata = k->dcp->metadata;
    rs_arena *arena = metadata->arena;
    large_entry kept = {.shape = entry->shape};
    const rs_py *properties = rs_py_get(entry->record, "properties");
    const rs_py *type = rs_py_callee(properties) ? rs_py_at(properties->object.state, 0) : NULL;
    if (type && type->kind == RS_PY_GLOBAL && rs_starts_with(type->text, "torch "))
        RS_TRY(rs_arena_printf(&kept.type, arena, err, "%s", type->text + strlen("torch ")));
    RS_EACH (chunk, entry->chunks) {
        large_chunk stored = {.file = metadata->files.items[chunk->file], .range = chunk->range};
        if (entry->is_tensor && !(kept.type && find_box(&stored.box, entry, chunk)))
            return rs_fail(err, RS_ECORRUPT, "%s is damaged: its record of '%s' is malformed",
                           k->dcp->path, entry->key);
        RS_TRY_IN_SCRATCH(header, check_archive(metadata, chunk, false, &header, err));
        RS_PUSH(kept.chunks, stored, arena, err);
    }
    const char *key;
    RS_TRY(rs_arena_printf(&key, arena, err, "%s", entry->key));
    RS_TRY(rs_map_put(&k->large->by_key, key, k->large->entries.count, arena, err));
    RS_PUSH(k->large->entries, kept, arena, err);
    return RS_OK;
}

rs_status rs_dcp_keep(bool *is_portable, rs_dcp_keeper *k, const rs_state_entry *entry,
                      rs_error *err) {
    bool is_simple = entry->chunks.count == 1 && entry->is_tensor == (entry->dtype != RS_NO_DTYPE);
    uint64_t size = is_simple ? entry->chunks.items[0].range.size : 0;
    bool fits = is_simple &&
                (size <= TINY_BYTES || (*is_portable && k->bytes + size <= MOST_PORTABLE_BYTES));
    *is_portable &= fits;
    if (!fits)
        return keep_in_place(k, entry, err);
    RS_TRY_IN_SCRATCH(scratch, keep_bytes(k, entry, &scratch, err));
    return RS_OK;
}

/* ---- Writing. ---- */

static rs_status put_large(rs_dcp_writer *w, const char *key, const large_entry *entry,
                           rs_error *err) {
    if (entry->type)
        rs_dcp_begin_typed(w, key, entry->type, &entry->shape);
    RS_EACH (chunk, entry->chunks) {
        rs_dcp_box box = chunk->box;
        box.file = entry->type ? (int)((chunk - entry->chunks.items) % w->files) : 0;
        rs_file_plan *file_plan = rs_dcp_file_plan(w, box.file);
        uint64_t start = rs_file_plan_size(file_plan);
        RS_TRY(
            rs_file_plan_copy(file_plan, chunk->file, chunk->range.offset, chunk->range.size, err));
        rs_dcp_record(w, key, entry->type ? &box : NULL, start);
    }
    if (entry->type)
        rs_dcp_end_tensor(w);
    return RS_OK;
}

rs_status rs_dcp_put_kept(rs_dcp_writer *w, const char *key, const json_object *members,
                          const char *name, const rs_dcp_large *large, rs_error *err) {
    size_t index = large ? rs_map_get(&large->by_key, name) : RS_NONE;
    if (index != RS_NONE)
        return put_large(w, key, &large->entries.items[index], err);
    const json_object *member = rs_json_get(members, name);
    const char *holder = rs_json_string(rs_json_get(member, "same_as"));
    const char *hex =
        rs_json_string(rs_json_get(holder ? rs_json_get(members, holder) : member, "archive"));
    rs_dtype dtype = rs_dtype_parse(rs_json_string(rs_json_get(member, "dtype")), RS_SPELL_SHORT);
    rs_dcp_box box = {0};
    if (!hex || (dtype != RS_NO_DTYPE && !rs_json_shape(&box.shape, rs_json_get(member, "shape"))))
        return rs_fail(err, RS_ECORRUPT, "%s: the run state's '%s' is malformed",
                       w->target->source->path, name);
    rs_file_plan *file_plan = rs_dcp_file_plan(w, 0);
    uint64_t start = rs_file_plan_size(file_plan);
    for (; hex[0] && hex[1]; hex += 2) {
        unsigned char byte = strtoul((char[]){hex[0], hex[1], '\0'}, NULL, 16);
        rs_text_append(&file_plan->literal, &byte, 1);
    }
    if (dtype == RS_NO_DTYPE) {
        rs_dcp_record(w, key, NULL, start);
        return RS_OK;
    }
    box.origin.ndim = box.shape.ndim;
    rs_dcp_begin_tensor(w, key, dtype, &box.shape);
    rs_dcp_record(w, key, &box, start);
    rs_dcp_end_tensor(w);
    return RS_OK;
}
