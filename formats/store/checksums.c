#include "store/checksums.h"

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

/* The first block that ends after `offset`, or the end of the blocks. */
static rs_checksum *block_from(const rs_checksums *sums, uint64_t offset) {
    size_t low = 0;
    size_t high = sums->blocks.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const rs_checksum *block = &sums->blocks.items[middle];
        if (block->offset + block->size <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return sums->blocks.items + low;
}

static bool starts_before(const rs_checksums *sums, const rs_checksum *block, uint64_t end) {
    return block < sums->blocks.items + sums->blocks.count && block->offset < end;
}

rs_blocks rs_checksums_touched(const rs_file *file, uint64_t offset, uint64_t size) {
    const rs_checksums *sums = file->checksums;
    if (!sums || size == 0)
        return (rs_blocks){0};
    rs_blocks touched = {.items = block_from(sums, offset)};
    while (starts_before(sums, touched.items + touched.count, offset + size))
        touched.count++;
    return touched;
}

static uint32_t crc_so_far(const rs_checksum *block) {
    return rs_crc32_of_zeros(block->size) ^ block->terms;
}

/* Returns whether the term completes its block. */
static bool add_term(rs_checksums *sums, rs_term term, rs_term_listener *listener) {
    rs_checksum *block = &sums->blocks.items[term.block];
    if (listener && listener->on_term && listener->status == RS_OK)
        listener->status = listener->on_term(listener, term);
    if (term.bytes == 0) {
        atomic_compare_exchange_strong(&block->state, &(rs_block_state){RS_BLOCK_UNTOUCHED},
                                       RS_BLOCK_POSTPONED);
        return false;
    }
    atomic_fetch_xor(&block->terms, term.value);
    return atomic_fetch_add(&block->seen, term.bytes) + term.bytes == block->size;
}

/* Adds the part of `input` that lies in a block. Returns whether that completes the block. */
static bool add_to_block(rs_checksums *sums, const rs_checksum *block, rs_crc_input *input,
                         uint64_t offset, rs_term_listener *listener) {
    uint64_t block_end = block->offset + block->size;
    uint64_t begin = rs_max(offset, block->offset);
    uint64_t size = rs_min(offset + input->size, block_end) - begin;
    bool is_whole = size == input->size;
    uint32_t crc = is_whole && input->has_term
                       ? input->term
                       : rs_crc32_term((const char *)input->bytes + (begin - offset), size, 0);
    if (is_whole) {
        input->has_term = true;
        input->term = crc;
    }
    rs_term term = {.block = block - sums->blocks.items,
                    .bytes = size,
                    .value = rs_crc32_shift(crc, block_end - begin - size)};
    return add_term(sums, term, listener);
}

void rs_checksums_record(rs_checksums *sums, rs_crc_input *input, uint64_t offset,
                         rs_term_listener *listener) {
    uint64_t end = offset + input->size;
    if (input->size == 0)
        return;
    for (rs_checksum *b = block_from(sums, offset); starts_before(sums, b, end); b++)
        add_to_block(sums, b, input, offset, listener);
}

/* Each round takes all the rows that end in the current block, or else the one row that crosses
 * into the next. */
void rs_checksums_record_copy(rs_checksums *sums, rs_rows rows, uint64_t offset,
                              rs_term_listener *listener) {
    for (size_t done = 0; done < rows.count;) {
        uint64_t at = offset + done * rows.message_pitch;
        const rs_checksum *block = block_from(sums, at);
        uint64_t room = block->offset + block->size - at;
        rs_rows some = rows;
        some.dst += done * rows.dst_pitch;
        some.src += done * rows.src_pitch;
        if (room < rows.bytes) {
            some.count = 1;
            rs_crc32_copy(&some, 0);
            rs_checksums_record(sums, &(rs_crc_input){.bytes = some.dst, .size = rows.bytes}, at,
                                listener);
            done++;
            continue;
        }
        some.count = rs_min(rows.count - done, (room - rows.bytes) / rows.message_pitch + 1);
        uint64_t following = room - rows.bytes - (some.count - 1) * rows.message_pitch;
        rs_term term = {.block = block - sums->blocks.items,
                        .bytes = some.count * rows.bytes,
                        .value = rs_crc32_copy(&some, following)};
        add_term(sums, term, listener);
        done += some.count;
    }
}

uint32_t rs_checksums_join(const rs_checksums *sums, uint64_t offset, uint64_t size) {
    uint32_t crc = rs_crc32_of_zeros(size);
    for (rs_checksum *b = block_from(sums, offset); starts_before(sums, b, offset + size); b++)
        crc ^= rs_crc32_shift(b->terms, offset + size - b->offset - b->size);
    return crc;
}

rs_status rs_checksums_expect(rs_file *file, uint64_t offset, uint64_t size, uint32_t crc,
                              rs_arena *arena, rs_error *err) {
    if (size == 0 || (file->checksums && !file->checksums->are_foreign))
        return RS_OK;
    if (!file->checksums)
        RS_NEW(file->checksums, 1, arena, err);
    file->checksums->are_foreign = true;
    rs_checksum block = {
        .offset = offset, .size = size, .expected = crc, .holds_tensor_data = true};
    RS_PUSH(file->checksums->blocks, block, arena, err);
    return RS_OK;
}

static int by_offset(const void *a, const void *b) {
    return rs_compare_u64(((const rs_checksum *)a)->offset, ((const rs_checksum *)b)->offset);
}

/* A container that was opened twice gave its blocks twice. */
void rs_checksums_sort(rs_file *file) {
    rs_checksums *sums = file->checksums;
    if (!sums || !sums->are_foreign)
        return;
    RS_SORT(sums->blocks, by_offset);
    size_t count = sums->blocks.count;
    sums->blocks.count = 0;
    for (size_t i = 0; i < count; i++)
        if (sums->blocks.items[i].offset >= covered_bytes(sums))
            memmove(&sums->blocks.items[sums->blocks.count++], &sums->blocks.items[i],
                    sizeof(rs_checksum));
}

void rs_checksums_format(rs_text *text, const rs_checksums *sums) {
    RS_EACH (block, sums->blocks)
        rs_text_printf(text, "%s%" PRIu64 "%c%08" PRIx32, block->offset ? " " : "", block->size,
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

rs_status rs_checksums_fail(const rs_file *file, const rs_checksum *block, rs_error *err) {
    return rs_fail(err, RS_ECORRUPT,
                   "%s is damaged, or was changed after it was written: bytes %" PRIu64
                   " to %" PRIu64 " do not match their checksum; restore it from a good copy",
                   file->path, block->offset, block->offset + block->size - 1);
}

static rs_status read_and_compare(void *buffer, uint64_t room, rs_file *file,
                                  const rs_checksum *block, rs_error *err) {
    uint32_t crc = rs_crc32_of_zeros(block->size);
    for (uint64_t done = 0; done < block->size; done += room) {
        uint64_t part = rs_min(room, block->size - done);
        RS_TRY(rs_file_read(buffer, file, block->offset + done, part, err));
        crc ^= rs_crc32_term(buffer, part, block->size - done - part);
    }
    return crc == block->expected ? RS_OK : rs_checksums_fail(file, block, err);
}

rs_status rs_checksums_compare(rs_file *file, uint64_t offset, uint64_t size, uint32_t crc,
                               rs_error *err) {
    char buffer[64 * RS_KIB];
    rs_checksum block = {.offset = offset, .size = size, .expected = crc};
    return read_and_compare(buffer, sizeof buffer, file, &block, err);
}

rs_status rs_checksums_compare_range(rs_file *file, uint64_t offset, uint64_t size, rs_error *err) {
    rs_blocks touched = rs_checksums_touched(file, offset, size);
    RS_EACH (b, touched)
        RS_TRY(rs_checksums_compare(file, b->offset, b->size, b->expected, err));
    return RS_OK;
}

static rs_status check_complete(const rs_file *file, const rs_checksum *block, rs_error *err) {
    return crc_so_far(block) == block->expected ? RS_OK : rs_checksums_fail(file, block, err);
}

rs_status rs_checksums_check(rs_file *file, rs_crc_input *input, uint64_t offset,
                             rs_term_listener *listener, rs_error *err) {
    rs_checksums *sums = file->checksums;
    uint64_t end = offset + input->size;
    if (!sums || input->size == 0)
        return RS_OK;
    for (rs_checksum *b = block_from(sums, offset); starts_before(sums, b, end); b++)
        if (add_to_block(sums, b, input, offset, listener))
            RS_TRY(check_complete(file, b, err));
    return RS_OK;
}

/* As this is a term, journals and other processes learn of it too. */
void rs_checksums_postpone(rs_file *file, uint64_t offset, uint64_t size,
                           rs_term_listener *listener) {
    rs_checksums *sums = file->checksums;
    if (!sums || size == 0)
        return;
    for (rs_checksum *b = block_from(sums, offset); starts_before(sums, b, offset + size); b++)
        add_term(sums, (rs_term){.block = b - sums->blocks.items}, listener);
}

rs_status rs_checksums_restore(rs_file *file, rs_term term, bool was_read, rs_error *err) {
    if (add_term(file->checksums, term, NULL) && was_read)
        return check_complete(file, &file->checksums->blocks.items[term.block], err);
    return RS_OK;
}

static bool is_partly_read(const rs_checksum *block) {
    return block->seen > 0 && block->seen < block->size;
}

bool rs_checksums_are_partly_read(const rs_file *file) {
    for (size_t i = 0; file->checksums && i < file->checksums->blocks.count; i++)
        if (is_partly_read(&file->checksums->blocks.items[i]))
            return true;
    return false;
}

rs_status rs_checksums_fill(rs_file *file, uint64_t offset, uint64_t end, void *scratch,
                            rs_error *err) {
    rs_checksums *sums = file->checksums;
    if (!sums || offset >= end)
        return RS_OK;
    for (rs_checksum *b = block_from(sums, offset); starts_before(sums, b, end); b++) {
        uint64_t stop = rs_min(end, b->offset + b->size);
        for (uint64_t at = rs_max(offset, b->offset); at < stop && is_partly_read(b);) {
            uint64_t part = rs_min(stop - at, RS_CHECKSUM_BLOCK);
            RS_TRY(rs_file_read(scratch, file, at, part, err));
            RS_TRY(rs_checksums_check(file, &(rs_crc_input){.bytes = scratch, .size = part}, at,
                                      NULL, err));
            at += part;
        }
    }
    return RS_OK;
}

bool rs_checksum_is_due(const rs_checksum *block, rs_check_scope scope) {
    if (scope == RS_CHECK_FRAMING)
        return !block->holds_tensor_data;
    if (block->seen > 0)
        return block->seen != block->size;
    return block->state == RS_BLOCK_POSTPONED ||
           (scope == RS_CHECK_ALL && block->state != RS_BLOCK_CHECKED);
}

rs_status rs_checksums_finish(rs_file *file, rs_check_scope scope, void *scratch, rs_error *err) {
    if (!file->checksums)
        return RS_OK;
    RS_EACH (block, file->checksums->blocks) {
        if (rs_checksum_is_due(block, scope))
            RS_TRY(read_and_compare(scratch, RS_CHECKSUM_BLOCK, file, block, err));
        block->terms = 0;
        block->seen = 0;
        block->state = RS_BLOCK_UNTOUCHED;
    }
    return RS_OK;
}
