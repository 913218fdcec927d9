/* The tensors of a dict that paddle.save wrote. Under pickle protocols 2 and 3 it cuts each tensor
 * above 1 GiB into flat slices, "KEY@@.0" and so on, and lists them in a further entry. */
#include "hybrid.h"

#define SLICES_KEY "UnpackBigParamInfor@@"
#define SLICE_MARK "@@."

typedef struct slice {
    rs_file *file;
    uint64_t offset;
    uint64_t size;
} slice;

typedef RS_ARRAY(slice) slices;

static rs_status read_slices(void *bytes, const void *state, uint64_t offset, uint64_t size,
                             rs_error *err) {
    const slices *all = state;
    char *to = bytes;
    RS_EACH (each, *all) {
        uint64_t skipped = rs_min(offset, each->size);
        uint64_t count = rs_min(size, each->size - skipped);
        RS_TRY(rs_file_read(to, each->file, each->offset + skipped, count, err));
        to += count;
        offset -= skipped;
        size -= count;
    }
    return RS_OK;
}

static rs_status join_slices(rs_array *out, rs_file **file, const rs_py *dict, const rs_py *listed,
                             rs_arena *arena, rs_error *err) {
    const rs_py *names = rs_py_get(listed, "slices");
    uint64_t bytes = 0;
    slices *all;
    RS_NEW(all, 1, arena, err);
    *out = (rs_array){0};
    for (size_t i = 0; rs_py_string(rs_py_at(names, i)) && bytes <= (*file)->size; i++) {
        slice each = {.file = *file};
        rs_array array;
        RS_TRY(rs_py_array_in(&array, &each.file, rs_py_get(dict, rs_py_string(rs_py_at(names, i))),
                              arena, err));
        if (i > 0 && array.dtype != out->dtype)
            return rs_fail(err, RS_ECORRUPT, "its slices differ in type");
        out->dtype = array.dtype;
        each.offset = array.offset;
        each.size = rs_array_bytes(&array);
        bytes += each.size;
        RS_PUSH(*all, each, arena, err);
    }
    if (all->count == 0 || !rs_py_shape(&out->shape, rs_py_get(listed, "OriginShape")) ||
        bytes != rs_array_bytes(out) || bytes > (*file)->size)
        return rs_fail(err, RS_ECORRUPT, "its slices do not make the shape in " SLICES_KEY);
    return rs_file_decoded(file, *file, bytes, read_slices, all, err);
}

rs_status rs_paddle_key_at(const char **out, const rs_py *dict, size_t index, rs_arena *arena,
                           rs_error *err) {
    const char *key = rs_py_string(rs_py_key_at(dict, index));
    const char *mark = key ? strstr(key, SLICE_MARK) : NULL;
    const char *whole;
    *out = rs_same(key, SLICES_KEY) ? RS_NAME_TABLE : key;
    if (!mark)
        return RS_OK;
    RS_TRY(rs_arena_printf(&whole, arena, err, "%.*s", (int)(mark - key), key));
    if (rs_py_get(rs_py_get(dict, SLICES_KEY), whole))
        *out = rs_same(mark, SLICE_MARK "0") ? whole : RS_NAME_TABLE;
    return RS_OK;
}

rs_status rs_paddle_array_at(rs_array *out, size_t *file, rs_metadata *metadata, const rs_py *dict,
                             size_t index, const char *key, rs_error *err) {
    rs_file *holder = metadata->files.items[*file];
    bool is_sliced = !rs_same(key, rs_py_string(rs_py_key_at(dict, index)));
    rs_status status =
        is_sliced ? join_slices(out, &holder, dict, rs_py_get(rs_py_get(dict, SLICES_KEY), key),
                                metadata->arena, err)
                  : rs_py_array_in(out, &holder, rs_py_tensor(rs_py_at(dict, index)),
                                   metadata->arena, err);
    if (status != RS_OK)
        return rs_wrap(err, "%s: '%s'", holder->path, key);
    out->key = key;
    if (holder == metadata->files.items[*file])
        return RS_OK;
    *file = metadata->files.count;
    RS_PUSH(metadata->files, holder, metadata->arena, err);
    return RS_OK;
}
