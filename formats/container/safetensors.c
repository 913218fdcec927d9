/* A file is the header's length in 8 bytes, the header in JSON, and the tensors' bytes:
 * {"__metadata__": {...}, "<key>": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}} */
#include "container/safetensors.h"

#include "base/map.h"
#include "store/held.h"
#include "store/lfs.h"

#include <stdlib.h>

#define LENGTH_BYTES 8
#define LARGEST_HEADER UINT64_C(100000000) /* the format's own limit */
#define METADATA_KEY "__metadata__"

bool rs_safetensors_probe(const char *head) {
    uint64_t length;
    memcpy(&length, head, sizeof length);
    return head[LENGTH_BYTES] == '{' && length >= 2 && length <= UINT32_MAX;
}

/* ---- Reading. ---- */

static rs_status parse_array(rs_array *array, const json_object *entry, uint64_t data_start,
                             rs_error *err) {
    const char *dtype = rs_json_string(rs_json_get(entry, "dtype"));
    if (!dtype)
        return rs_fail(err, RS_ECORRUPT, "it has no dtype");
    array->dtype = rs_dtype_parse(dtype, RS_SPELL_SAFETENSORS);
    if (array->dtype == RS_NO_DTYPE)
        return rs_fail(err, RS_EUNSUPPORTED, "its dtype '%s' is not supported", dtype);
    if (!rs_json_shape(&array->shape, rs_json_get(entry, "shape")))
        return rs_fail(err, RS_ECORRUPT,
                       "its shape is not a list of at most %d sizes, with at most %" PRIu64
                       " elements in all",
                       RS_MAX_DIMS, RS_MAX_ELEMENTS);
    const json_object *range = rs_json_get(entry, "data_offsets");
    int64_t begin;
    int64_t end;
    if (rs_json_length(range) != 2 || !rs_json_integer(&begin, rs_json_at(range, 0)) ||
        !rs_json_integer(&end, rs_json_at(range, 1)) || begin < 0 || end < begin)
        return rs_fail(err, RS_ECORRUPT, "its data_offsets are not a range [begin, end]");
    if ((uint64_t)(end - begin) != rs_array_bytes(array))
        return rs_fail(err, RS_ECORRUPT,
                       "%s %s takes %" PRIu64 " bytes, but its data_offsets span %" PRId64,
                       rs_dtype_name(array->dtype), rs_shape_label(&array->shape).text,
                       rs_array_bytes(array), end - begin);
    array->offset = data_start + begin;
    return RS_OK;
}

static rs_status parse_members(rs_safetensors *out, const json_object *header, uint64_t data_start,
                               rs_arena *arena, rs_error *err) {
    RS_JSON_EACH (member, header) {
        if (rs_same(member.key, METADATA_KEY))
            continue;
        rs_array array = {0};
        if (parse_array(&array, member.value, data_start, err) != RS_OK)
            return rs_wrap(err, "tensor '%s'", member.key);
        RS_TRY(rs_arena_printf(&array.key, arena, err, "%s", member.key));
        RS_PUSH(out->arrays, array, arena, err);
    }
    json_object *metadata = rs_json_get(header, METADATA_KEY);
    if (metadata && !json_object_is_type(metadata, json_type_object))
        return rs_fail(err, RS_ECORRUPT, METADATA_KEY " is not an object");
    RS_JSON_EACH (member, metadata)
        if (!rs_json_string(member.value))
            return rs_fail(err, RS_ECORRUPT, "'%s' in " METADATA_KEY " is not a string",
                           member.key);
    out->metadata = json_object_get(metadata);
    return rs_json_own(out->metadata, arena, err);
}

/* Empty tensors share their offset with a neighbour, and go before it. */
static int by_place(const void *left, const void *right) {
    const rs_array *a = left;
    const rs_array *b = right;
    if (a->offset != b->offset)
        return rs_compare_u64(a->offset, b->offset);
    int by_size = rs_compare_u64(rs_array_bytes(a), rs_array_bytes(b));
    return by_size ? by_size : strcmp(a->key, b->key);
}

static rs_status check_coverage(const rs_safetensors *contents, const rs_file *file,
                                uint64_t data_start, rs_error *err) {
    uint64_t end = data_start;
    RS_EACH (array, contents->arrays) {
        if (array->offset < end)
            return rs_fail(err, RS_ECORRUPT,
                           "%s: tensor '%s' starts at byte %" PRIu64
                           ", and overlaps '%s', which runs up to byte %" PRIu64,
                           file->path, array->key, array->offset, array[-1].key, end);
        if (array->offset > end)
            return rs_fail(err, RS_ECORRUPT,
                           "%s: a gap of %" PRIu64 " bytes comes before tensor '%s'", file->path,
                           array->offset - end, array->key);
        end += rs_array_bytes(array);
        if (rs_file_check_range(file, array->offset, rs_array_bytes(array), err) != RS_OK)
            return rs_wrap(err, "tensor '%s' runs up to byte %" PRIu64, array->key, end);
    }
    if (end < file->size)
        return rs_fail(err, RS_ECORRUPT, "%s: %" PRIu64 " trailing bytes belong to no tensor",
                       file->path, file->size - end);
    return RS_OK;
}

static rs_status load(rs_safetensors *out, rs_file *file, rs_arena *scratch, rs_arena *arena,
                      rs_error *err) {
    uint64_t length;
    RS_TRY(rs_lfs_refuse_pointer(file, err));
    RS_TRY(rs_file_read(&length, file, 0, LENGTH_BYTES, err));
    if (length > LARGEST_HEADER)
        return rs_fail(err, RS_ECORRUPT,
                       "%s is not a safetensors file, or is damaged: its header would be %" PRIu64
                       " bytes long, and the limit is %" PRIu64,
                       file->path, length, LARGEST_HEADER);
    RS_TRY(rs_file_check_range(file, LENGTH_BYTES, length, err));
    char *text;
    RS_NEW(text, length, scratch, err);
    RS_TRY(rs_file_read(text, file, LENGTH_BYTES, length, err));
    json_object *header;
    if (rs_json_parse_unique(&header, text, length, scratch, err) != RS_OK)
        return rs_wrap(err, "the header of %s", file->path);
    if (parse_members(out, header, LENGTH_BYTES + length, arena, err) != RS_OK)
        return rs_wrap(err, "%s", file->path);
    RS_SORT(out->arrays, by_place);
    return check_coverage(out, file, LENGTH_BYTES + length, err);
}

/* The parsed header is far larger than the result, so it does not outlive the call. */
rs_status rs_safetensors_load(rs_safetensors *out, rs_file *file, rs_arena *arena, rs_error *err) {
    *out = (rs_safetensors){0};
    RS_TRY_IN_SCRATCH(scratch, load(out, file, &scratch, arena, err));
    return RS_OK;
}

static int by_offset(const void *a, const void *b) {
    return rs_compare_u64(((const rs_gap *)a)->offset, ((const rs_gap *)b)->offset);
}

/* Scalars are read with the header. They are found in its text, as parsing takes much memory. */
rs_status rs_safetensors_scan(rs_file *view, rs_arena *scratch, rs_error *err) {
    static const char key[] = "\"data_offsets\":";
    RS_ARRAY(rs_gap) scalars = {0};
    uint64_t length;
    char *text;
    RS_TRY(rs_file_hold(view, &(rs_gap){.size = LENGTH_BYTES}, 1, err));
    RS_TRY(rs_file_read(&length, view, 0, LENGTH_BYTES, err));
    if (length > rs_min(LARGEST_HEADER, view->size))
        return RS_OK;
    RS_TRY(rs_file_hold(view, &(rs_gap){.offset = LENGTH_BYTES, .size = length}, 1, err));
    RS_NEW(text, length + 1, scratch, err);
    RS_TRY(rs_file_read(text, view, LENGTH_BYTES, length, err));
    for (char *at = strstr(text, key); at; at = strstr(at, key)) {
        at += strlen(key);
        uint64_t begin = strtoull(at + strspn(at, " ["), &at, 10);
        uint64_t end = strtoull(at + strspn(at, " ,"), &at, 10);
        rs_gap range = {.offset = LENGTH_BYTES + length + begin, .size = end - begin};
        if (range.size <= sizeof(uint64_t))
            RS_PUSH(scalars, range, scratch, err);
    }
    RS_SORT(scalars, by_offset);
    return rs_file_hold(view, scalars.items, scalars.count, err);
}

/* ---- Writing. ---- */

typedef RS_ARRAY(rs_safetensors_entry *) header_order;

static rs_status check_keys(const header_order *order, rs_arena *scratch, rs_error *err) {
    rs_map seen = {0};
    RS_EACH (entry, *order) {
        const char *key = (*entry)->array.key;
        if (rs_same(key, METADATA_KEY) || !rs_is_utf8(key))
            return rs_fail(err, RS_EUNSUPPORTED, "safetensors cannot name a tensor '%s'", key);
        if (rs_map_get(&seen, key) != RS_NONE)
            return rs_fail(err, RS_EUNSUPPORTED, "two tensors would be named '%s'", key);
        RS_TRY(rs_map_put(&seen, key, 0, scratch, err));
    }
    return RS_OK;
}

static rs_status format_header(rs_text *header, const header_order *order,
                               const char *const *metadata, rs_error *err) {
    rs_json_writer json = {.text = header};
    rs_json_begin_object(&json, NULL);
    if (metadata && *metadata) {
        rs_json_begin_object(&json, METADATA_KEY);
        for (; *metadata; metadata += 2)
            rs_json_put_string(&json, metadata[0], metadata[1]);
        rs_json_end_object(&json);
    }
    uint64_t begin = 0;
    RS_EACH (entry, *order) {
        const rs_array *array = &(*entry)->array;
        rs_json_begin_object(&json, array->key);
        rs_json_put_string(&json, "dtype", rs_dtype_spell(array->dtype, RS_SPELL_SAFETENSORS));
        rs_json_put_shape(&json, "shape", &array->shape);
        rs_json_begin_array(&json, "data_offsets");
        rs_json_put_integer(&json, NULL, (int64_t)begin);
        begin += rs_array_bytes(array);
        rs_json_put_integer(&json, NULL, (int64_t)begin);
        rs_json_end_array(&json);
        rs_json_end_object(&json);
    }
    rs_json_end_object(&json);
    rs_text_printf(header, "%*s", (int)(rs_round_up(header->size, 8) - header->size), "");
    if (header->size > LARGEST_HEADER)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "its header would be %zu bytes long, and safetensors allows %" PRIu64,
                       header->size, LARGEST_HEADER);
    return rs_text_check(header, err);
}

static rs_status lay_out(rs_file_plan *file_plan, rs_safetensors_entry *entries, size_t count,
                         const char *const *metadata, rs_arena *scratch, rs_error *err) {
    header_order order = {0};
    for (size_t size = 8; size > 0; size /= 2)
        for (size_t i = 0; i < count; i++)
            if (rs_dtype_size(entries[i].array.dtype) == size)
                RS_PUSH(order, &entries[i], scratch, err);
    rs_text header = {.arena = scratch};
    if (check_keys(&order, scratch, err) != RS_OK ||
        format_header(&header, &order, metadata, err) != RS_OK)
        return rs_wrap(err, "%s", file_plan->name);
    uint64_t length = header.size;
    rs_text_append(&file_plan->literal, &length, LENGTH_BYTES);
    rs_text_append(&file_plan->literal, header.bytes, header.size);
    RS_EACH (entry, order)
        RS_TRY(rs_array_plan(file_plan, &(*entry)->array, (*entry)->data, err));
    return rs_text_check(&file_plan->literal, err);
}

rs_status rs_safetensors_plan(rs_file_plan *file_plan, rs_safetensors_entry *entries, size_t count,
                              const char *const *metadata, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, lay_out(file_plan, entries, count, metadata, &scratch, err));
    return RS_OK;
}
