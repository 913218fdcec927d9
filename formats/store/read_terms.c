#include "store/read_terms.h"

#include "copy/matrix.h"

#define FEWEST_PLACES 16

uint64_t rs_range_hash(uint64_t begin, uint64_t end) {
    return rs_mix(end) - rs_mix(begin);
}

void rs_block_terms_add(rs_block_terms *terms, const void *bytes, uint64_t offset, uint64_t size) {
    uint64_t block_end = terms->block->offset + terms->block->size;
    terms->bytes += size;
    terms->coverage += rs_range_hash(offset, offset + size);
    terms->value ^= rs_crc32_term(bytes, size, block_end - offset - size);
}

/* The block's place in a table, or the free one that it would get. */
static rs_block_terms *place_of(rs_block_terms *table, size_t count, const rs_checksum *block) {
    size_t at = rs_mix((uintptr_t)block) % count;
    while (table[at].block && table[at].block != block)
        at = (at + 1) % count;
    return &table[at];
}

static rs_status make_room(rs_read_terms *terms, rs_error *err) {
    if (2 * terms->used < terms->count)
        return RS_OK;
    size_t count = rs_max(2 * terms->count, FEWEST_PLACES);
    rs_block_terms *table;
    RS_NEW(table, count, &terms->arena, err);
    RS_EACH (old, *terms)
        if (old->block)
            *place_of(table, count, old->block) = *old;
    terms->items = table;
    terms->count = count;
    return RS_OK;
}

/* The caller holds the lock. A completed block starts afresh, as it may be read again. */
static rs_status merge(rs_read_terms *terms, const rs_block_terms *added, rs_error *err) {
    const rs_checksum *block = added->block;
    RS_TRY(make_room(terms, err));
    rs_block_terms *place = place_of(terms->items, terms->count, block);
    terms->used += !place->block;
    rs_block_terms sum = {.file = added->file,
                          .block = block,
                          .bytes = place->bytes + added->bytes,
                          .coverage = place->coverage + added->coverage,
                          .value = place->value ^ added->value};
    bool is_complete = sum.bytes == block->size &&
                       sum.coverage == rs_range_hash(block->offset, block->offset + block->size);
    *place = is_complete ? (rs_block_terms){.block = block} : sum;
    if (is_complete && sum.value != rs_whole_block_term(block))
        return rs_checksums_fail(sum.file, block, err);
    return RS_OK;
}

rs_status rs_read_terms_add(rs_read_terms *terms, rs_file *file, const void *bytes, uint64_t offset,
                            uint64_t size, rs_error *err) {
    rs_blocks touched = rs_checksums_touched(file, offset, size);
    RS_EACH (block, touched) {
        uint64_t begin = rs_max(offset, block->offset);
        uint64_t end = rs_min(offset + size, block->offset + block->size);
        rs_block_terms added = {.file = file, .block = block};
        rs_block_terms_add(&added, (const char *)bytes + (begin - offset), begin, end - begin);
        pthread_mutex_lock(&terms->lock);
        rs_status status = merge(terms, &added, err);
        pthread_mutex_unlock(&terms->lock);
        RS_TRY(status);
    }
    return RS_OK;
}

const rs_block_terms *rs_read_terms_find(const rs_read_terms *terms, const rs_checksum *block) {
    const rs_block_terms *place = terms->count ? place_of(terms->items, terms->count, block) : NULL;
    return place && place->bytes > 0 ? place : NULL;
}
