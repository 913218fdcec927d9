#include "io/checksums.h"

#include "copy/crc.h"

#include <ctype.h>
#include <stdlib.h>

static uint64_t covered_bytes(const rs_checksums *sums) {
    if (sums->blocks.count == 0)
        return 0;
    const rs_checksum *last = &sums->blocks.items[sums->blocks.count - 1];
    return last->offset + last->size;
}

static rs_status append_block(rs_checksums *sums, rs_checksum block, rs_arena *arena,
                              rs_error *err) {
    block.offset = covered_bytes(sums);
    RS_PUSH(sums->blocks, block, arena, err);
    return RS_OK;
}

rs_status rs_checksums_extend(rs_checksums *sums, uint64_t size, bool holds_tensor_data,
                              rs_arena *arena, rs_error *err) {
    for (uint64_t done = 0; done < size; done += RS_CHECKSUM_BLOCK) {
        rs_checksum block = {.size = rs_min(size - done, RS_CHECKSUM_BLOCK),
                             .holds_tensor_data = holds_tensor_data};
        RS_TRY(append_block(sums, block, arena, err));
    }
    return RS_OK;
}

static rs_checksum *block_at(const rs_checksums *sums, uint64_t offset) {
    size_t low = 0;
    size_t high = sums->blocks.count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        if (sums->blocks.items[middle].offset <= offset)
            low = middle;
        else
            high = middle;
    }
    return &sums->blocks.items[low];
}

static uint32_t crc_so_far(const rs_checksum *block) {
    return rs_crc32_of_zeros(block->size) ^ block->terms;
}

/* Returns the first block that the bytes complete and that differs from what is expected. */
static const rs_checksum *absorb(rs_checksums *sums, const char *bytes, uint64_t offset,
                                 uint64_t size) {
    const rs_checksum *differing = NULL;
    for (rs_checksum *block = block_at(sums, offset); size > 0; block++) {
        uint64_t room = block->offset + block->size - offset;
        uint32_t part = rs_min(size, room);
        atomic_fetch_xor(&block->terms, rs_crc32_term(bytes, part, room - part));
        bool is_complete = atomic_fetch_add(&block->seen, part) + part == block->size;
        if (is_complete && !differing && crc_so_far(block) != block->expected)
            differing = block;
        bytes += part;
        offset += part;
        size -= part;
    }
    return differing;
}

void rs_checksums_record(rs_checksums *sums, const void *bytes, uint64_t offset, uint64_t size) {
    if (size > 0)
        absorb(sums, bytes, offset, size);
}

void rs_checksums_format(rs_text *text, const rs_checksums *sums) {
    RS_EACH (block, sums->blocks)
        rs_text_printf(text, "%s%" PRIu32 "%c%08" PRIx32, block->offset ? " " : "", block->size,
                       block->holds_tensor_data ? ':' : '=', crc_so_far(block));
}

rs_status rs_checksums_parse(rs_checksums **out, const char *text, uint64_t file_size,
                             rs_arena *arena, rs_error *err) {
    RS_NEW(*out, 1, arena, err);
    while (isdigit((unsigned char)*text)) {
        char *end;
        uint64_t size = strtoull(text, &end, 10);
        if (size == 0 || size > RS_CHECKSUM_BLOCK || (*end != ':' && *end != '=') ||
            strspn(end + 1, "0123456789abcdef") != 8)
            break;
        rs_checksum block = {.size = size, .holds_tensor_data = *end == ':'};
        block.expected = strtoul(end + 1, &end, 16);
        RS_TRY(append_block(*out, block, arena, err));
        text = end + (*end == ' ');
    }
    if (*text || covered_bytes(*out) != file_size)
        return rs_fail(err, RS_ECORRUPT, "its checksums do not cover its %" PRIu64 " bytes",
                       file_size);
    return RS_OK;
}

static rs_status fail_block(const rs_file *file, const rs_checksum *block, rs_error *err) {
    return rs_fail(err, RS_ECORRUPT,
                   "%s is damaged, or was changed after it was written: bytes %" PRIu64
                   " to %" PRIu64 " do not match their checksum; restore it from a good copy",
                   file->path, block->offset, block->offset + block->size - 1);
}

rs_status rs_checksums_check(rs_file *file, const void *bytes, uint64_t offset, uint64_t size,
                             rs_error *err) {
    if (!file->checksums || size == 0)
        return RS_OK;
    const rs_checksum *differing = absorb(file->checksums, bytes, offset, size);
    return differing ? fail_block(file, differing, err) : RS_OK;
}

static bool is_due(const rs_checksum *block, rs_check_scope scope) {
    if (scope == RS_CHECK_FRAMING)
        return !block->holds_tensor_data;
    return block->seen != block->size && (scope == RS_CHECK_ALL || block->seen > 0);
}

rs_status rs_checksums_finish(rs_file *file, rs_check_scope scope, void *scratch, rs_error *err) {
    if (!file->checksums)
        return RS_OK;
    RS_EACH (block, file->checksums->blocks) {
        if (is_due(block, scope)) {
            RS_TRY(rs_file_read(scratch, file, block->offset, block->size, err));
            if (rs_crc32(scratch, block->size) != block->expected)
                return fail_block(file, block, err);
        }
        block->terms = 0;
        block->seen = 0;
    }
    return RS_OK;
}
