#include "store/file_plan.h"

#include "store/checksums.h"
#include "store/folder.h"

#define COPIED_BYTES RS_MIB

rs_status rs_file_plan_reserve(uint64_t *offset, rs_file_plan *file_plan, uint64_t size,
                               rs_error *err) {
    rs_gap gap = {.offset = rs_file_plan_size(file_plan), .size = size};
    uint64_t end;
    if (!rs_add_u64(&end, gap.offset, size) || end > INT64_MAX)
        return rs_fail(err, RS_EUNSUPPORTED, "%s would be too large for a file", file_plan->name);
    RS_PUSH(file_plan->gaps, gap, file_plan->literal.arena, err);
    file_plan->gap_bytes += size;
    *offset = gap.offset;
    return RS_OK;
}

rs_status rs_file_plan_copy(rs_file_plan *file_plan, rs_file *file, uint64_t offset, uint64_t size,
                            rs_error *err) {
    rs_gap_copy copy = {.gap = file_plan->gaps.count, .file = file, .offset = offset};
    uint64_t at;
    RS_TRY(rs_file_check_range(file, offset, size, err));
    RS_TRY(rs_file_plan_reserve(&at, file_plan, size, err));
    RS_PUSH(file_plan->copies, copy, file_plan->literal.arena, err);
    return RS_OK;
}

static rs_status lay_out_checksums(rs_file *file, const rs_file_plan *file_plan, rs_error *err) {
    rs_arena *arena = file_plan->literal.arena;
    RS_NEW(file->checksums, 1, arena, err);
    uint64_t offset = 0;
    RS_EACH (gap, file_plan->gaps) {
        RS_TRY(rs_checksums_extend(file->checksums, gap->offset - offset, false, arena, err));
        RS_TRY(rs_checksums_extend(file->checksums, gap->size, true, arena, err));
        offset = gap->offset + gap->size;
    }
    return rs_checksums_extend(file->checksums, file->size - offset, false, arena, err);
}

rs_status rs_file_plan_outline(rs_file **out, const rs_file_plan *file_plan, rs_error *err) {
    RS_NEW(*out, 1, file_plan->literal.arena, err);
    **out = (rs_file){.path = file_plan->name, .size = rs_file_plan_size(file_plan)};
    return lay_out_checksums(*out, file_plan, err);
}

static rs_status write_literal(rs_file *file, const char *bytes, uint64_t offset, uint64_t size,
                               rs_error *err) {
    rs_checksums_record(file->checksums, &(rs_crc_input){.bytes = bytes, .size = size}, offset,
                        NULL);
    return rs_file_write(file, bytes, offset, size, err);
}

/* The copy of a file that only its owner may read must not be open to others. */
static rs_status keep_private(const rs_file *copy, const rs_file *original, rs_error *err) {
    const rs_io *io = rs_disk_io(copy->disk);
    struct stat status;
    if (rs_call(io, stat, original->path, true, &status) == 0 &&
        (status.st_mode & S_IROTH || rs_call(io, copy_access, original->path, copy->path) == 0))
        return RS_OK;
    return rs_fail(err, RS_EIO, "cannot give %s the mode of %s: %s", copy->path, original->path,
                   strerror(errno));
}

rs_status rs_file_plan_attach(const rs_file_plan *file_plan, rs_file *file, rs_error *err) {
    RS_TRY(rs_text_check(&file_plan->literal, err));
    RS_EACH (copy, file_plan->copies) {
        uint64_t size = file_plan->gaps.items[copy->gap].size;
        if (size == file->size && size == copy->file->size && !copy->file->memory &&
            !rs_path_is_bucket(copy->file->path) && !rs_path_is_bucket(file->path))
            RS_TRY(keep_private(file, copy->file, err));
    }
    return lay_out_checksums(file, file_plan, err);
}

/* The source's checksums are compared apart from those that the executor adds up, as a range may
 * share a block with tensors. */
static rs_status write_copy(rs_file *file, rs_gap gap, const rs_gap_copy *copy, rs_arena *scratch,
                            rs_error *err) {
    char *buffer;
    RS_NEW(buffer, rs_min(gap.size, COPIED_BYTES) + 1, scratch, err);
    RS_TRY(rs_checksums_compare_range(copy->file, copy->offset, gap.size, err));
    for (uint64_t done = 0; done < gap.size; done += COPIED_BYTES) {
        uint64_t size = rs_min(gap.size - done, COPIED_BYTES);
        RS_TRY(rs_file_read(buffer, copy->file, copy->offset + done, size, err));
        RS_TRY(write_literal(file, buffer, gap.offset + done, size, err));
    }
    return RS_OK;
}

rs_status rs_file_plan_write(const rs_file_plan *file_plan, rs_file *file, rs_error *err) {
    RS_TRY(rs_file_plan_attach(file_plan, file, err));
    RS_EACH (copy, file_plan->copies)
        RS_TRY_IN_SCRATCH(scratch,
                          write_copy(file, file_plan->gaps.items[copy->gap], copy, &scratch, err));
    const char *literal = rs_text_string(&file_plan->literal);
    uint64_t offset = 0;
    RS_EACH (gap, file_plan->gaps) {
        RS_TRY(write_literal(file, literal, offset, gap->offset - offset, err));
        literal += gap->offset - offset;
        offset = gap->offset + gap->size;
    }
    return write_literal(file, literal, offset, file->size - offset, err);
}

rs_status rs_file_plan_add_crc_fixup(rs_file_plan *file_plan, rs_gap gap, rs_error *err) {
    RS_PUSH(file_plan->crc_fixups,
            ((rs_crc_fixup){.offset = rs_file_plan_size(file_plan), .gap = gap}),
            file_plan->literal.arena, err);
    rs_text_append(&file_plan->literal, &(uint32_t){0}, sizeof(uint32_t));
    return RS_OK;
}

/* The zeros that a fix-up replaces added nothing to their own block's checksum. */
rs_status rs_crc_fixup_apply(const rs_crc_fixup *fixup, rs_file *file, bool is_missing,
                             rs_error *err) {
    uint32_t crc = rs_checksums_join(file->checksums, fixup->gap.offset, fixup->gap.size);
    rs_checksums_record(file->checksums, &(rs_crc_input){.bytes = &crc, .size = sizeof crc},
                        fixup->offset, NULL);
    return is_missing ? rs_file_write(file, &crc, fixup->offset, sizeof crc, err) : RS_OK;
}

rs_status rs_file_plan_fix_crcs(const rs_file_plan *file_plan, rs_file *file, rs_error *err) {
    RS_EACH (fixup, file_plan->crc_fixups)
        RS_TRY(rs_crc_fixup_apply(fixup, file, true, err));
    return RS_OK;
}

/* ---- Parts. ---- */

static size_t fixups_before(const rs_crc_fixups *fixups, uint64_t offset) {
    size_t low = 0;
    for (size_t high = fixups->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (fixups->items[middle].offset < offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

rs_crc_fixups rs_file_plan_fixups_in(const rs_file_plan *file_plan, uint64_t begin, uint64_t end) {
    size_t first = fixups_before(&file_plan->crc_fixups, begin);
    size_t count = fixups_before(&file_plan->crc_fixups, end) - first;
    return (rs_crc_fixups){.items = count > 0 ? file_plan->crc_fixups.items + first : NULL,
                           .count = count};
}

void rs_file_plan_put_crcs(char *bytes, const rs_file_plan *file_plan, const rs_file *file,
                           uint64_t offset, uint64_t size) {
    rs_crc_fixups fixups = rs_file_plan_fixups_in(file_plan, offset, offset + size);
    RS_EACH (fixup, fixups) {
        uint32_t crc = rs_checksums_join(file->checksums, fixup->gap.offset, fixup->gap.size);
        memcpy(bytes + (fixup->offset - offset), &crc, sizeof crc);
    }
}

static rs_gap common_bytes(rs_gap a, rs_gap b) {
    uint64_t begin = rs_max(a.offset, b.offset);
    uint64_t end = rs_min(a.offset + a.size, b.offset + b.size);
    return (rs_gap){.offset = begin, .size = rs_max(begin, end) - begin};
}

/* A copy's checksums are compared by the range that has its first byte. */
rs_status rs_file_plan_read(char *bytes, const rs_file_plan *file_plan, uint64_t offset,
                            uint64_t size, rs_error *err) {
    rs_gap wanted = {.offset = offset, .size = size};
    const char *literal = rs_text_string(&file_plan->literal);
    memset(bytes, 0, size);
    for (uint64_t i = 0, at = 0; i <= file_plan->gaps.count && at < offset + size; i++) {
        rs_gap next = i < file_plan->gaps.count ? file_plan->gaps.items[i]
                                                : (rs_gap){.offset = rs_file_plan_size(file_plan)};
        rs_gap run = common_bytes(wanted, (rs_gap){.offset = at, .size = next.offset - at});
        if (run.size > 0)
            memcpy(bytes + (run.offset - offset), literal + (run.offset - at), run.size);
        literal += next.offset - at;
        at = next.offset + next.size;
    }
    RS_EACH (copy, file_plan->copies) {
        rs_gap gap = file_plan->gaps.items[copy->gap];
        rs_gap run = common_bytes(wanted, gap);
        if (run.size > 0 && run.offset == gap.offset)
            RS_TRY(rs_checksums_compare_range(copy->file, copy->offset, gap.size, err));
        if (run.size > 0)
            RS_TRY(rs_file_read(bytes + (run.offset - offset), copy->file,
                                copy->offset + (run.offset - gap.offset), run.size, err));
    }
    return RS_OK;
}
