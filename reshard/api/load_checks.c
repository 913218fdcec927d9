/* CRC-32 is linear, so ranks that have each read a part of a block can check it together. Replicas
 * read the same bytes, and the job offers only a sum. So each bit of a term is summed in a counter
 * of its own: the counters' parities are the XOR of all terms, and if every byte was read by m
 * ranks, the counters divided by m give the XOR of one copy. */
#include "load_checks.h"

#include "tensor/file_index.h"

#define COUNTER_BITS 16
#define COUNTERS_IN_A_WORD (64 / COUNTER_BITS)
#define BLOCKS_IN_A_SUM 8192

/* What all ranks have read of a block that none has completed. */
typedef struct summed_terms {
    uint64_t bytes;
    uint64_t coverage;
    uint64_t counters[32 / COUNTERS_IN_A_WORD];
} summed_terms;

typedef struct due_block {
    size_t file;
    const rs_checksum *block;
    summed_terms sum;
} due_block;

typedef RS_ARRAY(due_block) due_blocks;

/* ---- One block. ---- */

static summed_terms spread(const rs_block_terms *own) {
    summed_terms terms = {.bytes = own ? own->bytes : 0, .coverage = own ? own->coverage : 0};
    for (int bit = 0; bit < 32 && own; bit++)
        terms.counters[bit / COUNTERS_IN_A_WORD] |= (uint64_t)(own->value >> bit & 1)
                                                    << bit % COUNTERS_IN_A_WORD * COUNTER_BITS;
    return terms;
}

static uint32_t parities(const summed_terms *sum, uint64_t divisor) {
    uint32_t value = 0;
    for (int bit = 0; bit < 32; bit++) {
        uint64_t word = sum->counters[bit / COUNTERS_IN_A_WORD];
        uint16_t count = (uint16_t)(word >> bit % COUNTERS_IN_A_WORD * COUNTER_BITS);
        value |= (uint32_t)(count / divisor & 1) << bit;
    }
    return value;
}

/* How often each of the given bytes was read, if that is the same for all and no others were read;
 * or else 0. */
static uint64_t copies_of(const summed_terms *sum, uint64_t bytes, uint64_t coverage) {
    uint64_t copies = bytes > 0 && sum->bytes % bytes == 0 ? sum->bytes / bytes : 0;
    return sum->coverage == copies * coverage ? copies : 0;
}

static uint64_t copies_of_block(const due_block *due) {
    const rs_checksum *block = due->block;
    return copies_of(&due->sum, block->size,
                     rs_range_hash(block->offset, block->offset + block->size));
}

static rs_status read_whole(rs_loader *loader, rs_file *file, const rs_checksum *block,
                            rs_error *err) {
    loader->bytes_read += block->size;
    return rs_checksums_compare(file, block->offset, block->size, block->expected, err);
}

/* `expected` is the term of one copy. An even number of equal copies cancels, which shows only that
 * they are equal. Dividing then fails on undamaged bytes too if the replicas cut them differently.
 */
static rs_status check_copies(rs_loader *loader, const due_block *due, uint64_t copies,
                              uint32_t expected, rs_error *err) {
    rs_file *file = loader->source->files.items[due->file];
    if (parities(&due->sum, 1) != (copies % 2 ? expected : 0))
        return rs_checksums_fail(file, due->block, err);
    if (copies % 2 || parities(&due->sum, copies) == expected)
        return RS_OK;
    return read_whole(loader, file, due->block, err);
}

static rs_status read_padding(rs_block_terms *padding, uint64_t begin, uint64_t end,
                              rs_error *err) {
    char buffer[64 * RS_KIB];
    for (uint64_t at = begin; at < end; at += sizeof buffer) {
        uint64_t size = rs_min(end - at, sizeof buffer);
        RS_TRY(rs_file_read(buffer, padding->file, at, size, err));
        rs_block_terms_add(padding, buffer, at, size);
    }
    return RS_OK;
}

/* If the ranks have read all the tensors in a block, only the padding between them is missing.
 * `held` are the extents that meet the block, which overlap where tensors share bytes. */
static rs_status complete(rs_loader *loader, const due_block *due, rs_extents held,
                          rs_arena *scratch, rs_error *err) {
    const rs_metadata *stored = rs_metadata_stored(loader->source);
    const rs_checksum *block = due->block;
    rs_block_terms padding = {.file = stored->files.items[due->file], .block = block};
    RS_ARRAY(rs_gap) gaps = {0};
    uint64_t end = block->offset + block->size;
    uint64_t bytes = block->size;
    uint64_t coverage = rs_range_hash(block->offset, end);
    uint64_t reach = block->offset;
    for (size_t i = 0; i <= held.count; i++) {
        uint64_t next = i < held.count ? held.items[i].offset : end;
        if (next > reach) {
            RS_PUSH(gaps, ((rs_gap){.offset = reach, .size = next - reach}), scratch, err);
            bytes -= next - reach;
            coverage -= rs_range_hash(reach, next);
        }
        if (i < held.count)
            reach = rs_max(reach, next + rs_extent_bytes(stored, &held.items[i]));
    }
    uint64_t copies = copies_of(&due->sum, bytes, coverage);
    if (copies == 0)
        return read_whole(loader, padding.file, block, err);
    RS_EACH (gap, gaps)
        RS_TRY(read_padding(&padding, gap->offset, gap->offset + gap->size, err));
    loader->bytes_read += padding.bytes;
    return check_copies(loader, due, copies, rs_whole_block_term(block) ^ padding.value, err);
}

/* ---- All blocks. ---- */

static rs_status complete_all(rs_loader *loader, const due_blocks *blocks, rs_error *err) {
    const rs_metadata *stored = rs_metadata_stored(loader->source);
    rs_file_index index;
    rs_extents held = {0};
    if (blocks->count > 0)
        RS_TRY(rs_file_index_build(&index, stored, stored->files.count, loader->arena, err));
    RS_EACH (due, *blocks) {
        RS_TRY(rs_file_index_find(&held, &index, due->file, due->block->offset,
                                  due->block->offset + due->block->size, loader->arena, err));
        RS_TRY_IN_SCRATCH(scratch, complete(loader, due, held, &scratch, err));
    }
    return RS_OK;
}

static rs_status check_unchanged(const rs_metadata *source, rs_error *err) {
    RS_EACH (file, source->files)
        RS_TRY(rs_file_check_unchanged(*file, err));
    return RS_OK;
}

typedef struct block_batch {
    due_block blocks[BLOCKS_IN_A_SUM];
    summed_terms sums[BLOCKS_IN_A_SUM];
    size_t count;
    size_t turn; /* counts the blocks that were read in part, which the ranks take in turn */
    due_blocks with_gaps; /* those of this rank's that the terms alone do not cover */
} block_batch;

static rs_status check_sums(block_batch *batch, rs_loader *loader, const rs_job *job,
                            rs_error *err) {
    for (size_t i = 0; i < batch->count; i++) {
        due_block *due = &batch->blocks[i];
        due->sum = batch->sums[i];
        if (due->sum.bytes == 0 || batch->turn++ % job->ranks != (size_t)job->rank)
            continue;
        uint64_t copies = copies_of_block(due);
        if (job->ranks > UINT16_MAX) /* a counter may have overflowed */
            RS_TRY(read_whole(loader, loader->source->files.items[due->file], due->block, err));
        else if (copies > 0)
            RS_TRY(check_copies(loader, due, copies, rs_whole_block_term(due->block), err));
        else
            RS_PUSH(batch->with_gaps, *due, loader->arena, err);
    }
    return RS_OK;
}

/* A rank that has failed still takes part in the sums. */
static rs_status flush(block_batch *batch, rs_loader *loader, rs_peers *peers, rs_status so_far,
                       rs_error *err) {
    rs_peers_sum(peers, (uint64_t *)batch->sums,
                 batch->count * sizeof(summed_terms) / sizeof(uint64_t));
    if (so_far == RS_OK && !peers->are_lost)
        so_far = check_sums(batch, loader, &peers->job, err);
    batch->count = 0;
    return so_far;
}

rs_status rs_check_load_together(rs_loader *loader, rs_peers *peers, rs_error *err) {
    const rs_metadata *source = loader->source;
    block_batch *batch = rs_arena_alloc(loader->arena, 1, sizeof *batch);
    RS_TRY(rs_peers_agree(peers, batch ? RS_OK : rs_out_of_memory(err), err));
    rs_status status = RS_OK;
    for (size_t file = 0; batch && file < source->files.count; file++) {
        const rs_file *stored = source->files.items[file];
        rs_blocks all = rs_checksums_touched(stored, 0, stored->size);
        RS_EACH (block, all) {
            if (!block->holds_tensor_data)
                continue;
            batch->blocks[batch->count] = (due_block){.file = file, .block = block};
            batch->sums[batch->count++] = spread(rs_read_terms_find(&loader->terms, block));
            if (batch->count == BLOCKS_IN_A_SUM)
                status = flush(batch, loader, peers, status, err);
        }
    }
    RS_TRY(batch ? flush(batch, loader, peers, status, err) : rs_out_of_memory(err));
    RS_TRY(complete_all(loader, &batch->with_gaps, err));
    return check_unchanged(source, err);
}

rs_status rs_check_load_alone(rs_loader *loader, uint64_t largest_block, rs_error *err) {
    RS_EACH (terms, loader->terms)
        if (terms->bytes > 0 && terms->block->size <= largest_block)
            RS_TRY(read_whole(loader, terms->file, terms->block, err));
    return check_unchanged(loader->source, err);
}
