/* Pickle protocol 2 has no opcode for bytes, so it stores them as the call
 * _codecs.encode(text, "latin1"). The text is UTF-8, in which each byte from 0x80 up takes two. */
#include "pickle_internal.h"

/* A read decodes from the last multiple of this many bytes. */
#define STRIDE (16 * RS_KIB)

typedef struct latin1_text {
    rs_file *file;
    uint64_t *starts; /* (strides + 1) where each stride's text begins in the file */
} latin1_text;

/* Decodes `size` bytes, at most a stride, from the text at *at, which it advances. */
static rs_status decode_stride(uint8_t *bytes, uint64_t size, rs_file *file, uint64_t *at,
                               uint64_t end, rs_error *err) {
    uint8_t text[2 * STRIDE];
    uint64_t length = rs_min(2 * size, end - *at);
    uint64_t used = 0;
    RS_TRY(rs_file_read(text, file, *at, length, err));
    for (uint64_t i = 0; i < size; i++) {
        if (used < length && text[used] < 0x80) {
            bytes[i] = text[used++];
        } else if (used + 1 < length && (text[used] & 0xFE) == 0xC2 && text[used + 1] >> 6 == 2) {
            bytes[i] = (uint8_t)(text[used] << 6 | (text[used + 1] & 0x3F));
            used += 2;
        } else {
            return rs_fail(err, RS_ECORRUPT,
                           "%s: an array's text ends or is damaged at byte %" PRIu64, file->path,
                           *at + used);
        }
    }
    *at += used;
    return RS_OK;
}

static rs_status read_text(void *bytes, const void *state, uint64_t offset, uint64_t size,
                           rs_error *err) {
    const latin1_text *text = state;
    uint8_t decoded[STRIDE];
    for (uint64_t done = 0; done < size;) {
        uint64_t stride = (offset + done) / STRIDE;
        uint64_t skipped = (offset + done) % STRIDE;
        uint64_t count = rs_min(size - done, STRIDE - skipped);
        uint64_t at = text->starts[stride];
        RS_TRY(decode_stride(decoded, skipped + count, text->file, &at, text->starts[stride + 1],
                             err));
        memcpy((char *)bytes + done, decoded + skipped, count);
        done += count;
    }
    return RS_OK;
}

const rs_py *rs_py_latin1_text(const rs_py *value) {
    const rs_py *arguments =
        rs_py_role_of_call(value) == RS_PY_ENCODES ? value->object.arguments : NULL;
    const rs_py *text = rs_py_at(arguments, 0);
    if (!rs_same(rs_py_string(rs_py_at(arguments, 1)), "latin1"))
        return NULL;
    if (rs_py_is(text, RS_PY_STRING) && text->making)
        return text->making->call;
    return rs_py_is(text, RS_PY_BYTES) ? text : NULL;
}

rs_status rs_py_decode_latin1(rs_file **file, const rs_py *text, uint64_t size, rs_arena *arena,
                              rs_error *err) {
    uint8_t decoded[STRIDE];
    uint64_t at = text->bytes.offset;
    uint64_t end = at + text->bytes.size;
    uint64_t strides = rs_round_up(rs_min(size, text->bytes.size), STRIDE) / STRIDE;
    latin1_text *state;
    RS_NEW(state, 1, arena, err);
    RS_NEW(state->starts, strides + 1, arena, err);
    state->file = *file;
    for (uint64_t i = 0; i < strides; i++) {
        state->starts[i] = at;
        RS_TRY(decode_stride(decoded, rs_min(STRIDE, size - i * STRIDE), *file, &at, end, err));
    }
    state->starts[strides] = end;
    if (at != end || size > text->bytes.size)
        return rs_fail(err, RS_ECORRUPT, "the array's text does not hold its %" PRIu64 " bytes",
                       size);
    return rs_file_decoded(file, *file, size, read_text, state, err);
}
