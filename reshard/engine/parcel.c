#include "parcel.h"

#include "engine/process_group.h"
#include "store/checksums.h"

/* ---- Shape. ---- */

static rs_file *file_of(const rs_parcel *p) {
    return p->metadata->files.items[p->extent->file];
}

/* A parcel's rows, or all of it if they join up in the file. */
static rs_file_runs runs_of(const rs_parcel *p) {
    uint64_t size = rs_dtype_size(p->staged.dtype);
    rs_file_runs runs = {p->extent->file,       p->offset,     p->stored.rows,
                         p->stored.cols * size, p->file_pitch, p->staged.row_stride * size};
    if (runs.run_bytes == runs.file_pitch) {
        runs.run_bytes *= runs.runs;
        runs.runs = 1;
    }
    return runs;
}

uint64_t rs_parcel_room(const rs_parcel *parcel) {
    uint64_t alignment = rs_disk_alignment(file_of(parcel)->disk);
    return rs_round_up(parcel->offset % alignment + rs_file_runs_span(runs_of(parcel)), alignment);
}

void rs_parcel_place(rs_parcel *parcel, char *page) {
    parcel->staged.data = page + parcel->offset % rs_disk_alignment(file_of(parcel)->disk);
}

rs_parcel rs_parcel_part(const rs_parcel *whole, rs_rect rect) {
    rs_parcel part = *whole;
    part.stored = rect;
    part.staged = rs_part_of(&whole->staged, whole->stored, rect);
    part.offset += (rect.row - whole->stored.row) * whole->file_pitch +
                   (rect.col - whole->stored.col) * rs_dtype_size(whole->staged.dtype);
    return part;
}

bool rs_parcel_is_one_run(const rs_parcel *parcel) {
    return runs_of(parcel).runs == 1;
}

/* ---- Checksums. ---- */

/* Keeps the checksum terms of one file for the journal. */
typedef struct term_keeper {
    rs_thread *thread;
    uint32_t file;
    bool is_written;
    rs_error *err;
    rs_status status;
} term_keeper;

/* The rows of a strided rectangle make one term for each block. */
static rs_status keep_term(term_keeper *k, rs_term term) {
    rs_thread *thread = k->thread;
    rs_file_term kept = {term, k->file, k->is_written};
    if (thread->terms.count > 0 &&
        rs_file_term_merge(&thread->terms.items[thread->terms.count - 1], &kept))
        return RS_OK;
    RS_PUSH(thread->terms, kept, &thread->arena, k->err);
    return RS_OK;
}

static void hear_term(void *state, rs_term term) {
    term_keeper *k = state;
    if (k->status == RS_OK && k->thread->keeps_terms)
        k->status = keep_term(k, term);
}

static rs_status check_input(const rs_parcel *p, rs_crc_input *input, uint64_t offset,
                             rs_thread *thread, rs_error *err) {
    const rs_metadata *metadata = p->metadata;
    term_keeper keeper = {thread, p->extent->file, false, err, RS_OK};
    rs_term_listener listener = {hear_term, &keeper};
    if (rs_checksums_check(file_of(p), input, offset, &listener, err) == RS_OK)
        return keeper.status;
    rs_error_prefix(err, "%s of '%s'", metadata->model.slot_names[p->extent->slot],
                    metadata->layout.shards.items[p->extent->shard].name);
    return rs_tolerate(metadata->faults, rs_error_status(err), err);
}

static rs_status record_input(const rs_parcel *p, rs_crc_input *input, uint64_t offset,
                              rs_thread *thread, rs_error *err) {
    term_keeper keeper = {thread, p->extent->file, true, err, RS_OK};
    rs_checksums_record(file_of(p)->checksums, input, offset,
                        &(rs_term_listener){hear_term, &keeper});
    return keeper.status;
}

typedef rs_status input_action(const rs_parcel *p, rs_crc_input *input, uint64_t offset,
                               rs_thread *thread, rs_error *err);

static rs_status for_each_run(input_action *action, const rs_parcel *p, rs_thread *thread,
                              rs_error *err) {
    rs_file_runs e = runs_of(p);
    for (uint64_t run = 0; run < e.runs; run++) {
        rs_crc_input input = {p->staged.data + run * e.memory_pitch, .size = e.run_bytes};
        RS_TRY(action(p, &input, e.offset + run * e.file_pitch, thread, err));
    }
    return RS_OK;
}

/* ---- From a source. ---- */

rs_status rs_parcel_is_cached(bool *out, const rs_parcel *parcel, rs_error *err) {
    rs_file_runs e = runs_of(parcel);
    return rs_file_is_cached(out, file_of(parcel), e.offset,
                             (e.runs - 1) * e.file_pitch + e.run_bytes, err);
}

rs_status rs_parcel_fetch(const rs_parcel *parcel, rs_thread *thread, rs_error *err) {
    rs_file_runs e = runs_of(parcel);
    thread->bytes_read += e.runs * e.run_bytes;
    for (uint64_t run = 0; run < e.runs; run++)
        RS_TRY(rs_file_read_bulk(parcel->staged.data + run * e.memory_pitch, file_of(parcel),
                                 e.offset + run * e.file_pitch, e.run_bytes, err));
    return RS_OK;
}

rs_status rs_parcel_check(const rs_parcel *parcel, rs_thread *thread, rs_error *err) {
    return for_each_run(check_input, parcel, thread, err);
}

rs_status rs_parcel_read(const rs_parcel *parcel, rs_thread *thread, rs_error *err) {
    RS_TRY(rs_parcel_fetch(parcel, thread, err));
    return rs_parcel_check(parcel, thread, err);
}

/* ---- To a target. ---- */

static bool is_plain_copy(rs_dtype dtype, const rs_matrix *values) {
    return values->dtype == dtype && values->col_stride == 1;
}

bool rs_fills_in_one_pass(rs_dtype dtype, const rs_matrix *values) {
    return is_plain_copy(dtype, values) &&
           rs_crc32_copies_in_one_pass(values->cols * rs_dtype_size(dtype));
}

static rs_status copy_and_record(const rs_parcel *p, const rs_matrix *values, rs_thread *thread,
                                 rs_error *err) {
    uint64_t size = rs_dtype_size(values->dtype);
    rs_rows rows = {.count = values->rows,
                    .bytes = values->cols * size,
                    .dst = p->staged.data,
                    .dst_pitch = p->staged.row_stride * size,
                    .src = values->data,
                    .src_pitch = values->row_stride * size,
                    .message_pitch = p->file_pitch};
    term_keeper keeper = {thread, p->extent->file, true, err, RS_OK};
    rs_checksums_record_copy(file_of(p)->checksums, rows, p->offset,
                             &(rs_term_listener){hear_term, &keeper});
    return keeper.status;
}

rs_status rs_filling_put(const rs_filling *filling, rs_rect rect, const rs_matrix *values,
                         rs_thread *thread, rs_error *err) {
    rs_parcel part = rs_parcel_part(&filling->parcel, rect);
    if (filling->records_each_part && is_plain_copy(part.staged.dtype, values))
        return copy_and_record(&part, values, thread, err);
    rs_matrix_copy(&part.staged, values);
    const rs_shard *shard = &part.metadata->layout.shards.items[part.extent->shard];
    RS_TRY(rs_check_cast(values, part.staged.dtype, shard, &part.metadata->model, err));
    return filling->records_each_part ? for_each_run(record_input, &part, thread, err) : RS_OK;
}

rs_status rs_filling_read(const rs_filling *filling, char *place, const rs_parcel *source,
                          rs_thread *thread, rs_error *err) {
    const rs_parcel *target = &filling->parcel;
    rs_crc_input input = {place, .size = runs_of(source).run_bytes};
    thread->bytes_read += input.size;
    RS_TRY(rs_file_read(place, file_of(source), source->offset, input.size, err));
    RS_TRY(check_input(source, &input, source->offset, thread, err));
    if (!filling->records_each_part)
        return RS_OK;
    return record_input(target, &input, target->offset + (place - target->staged.data), thread,
                        err);
}

rs_status rs_filling_write(const rs_filling *filling, rs_thread *thread, rs_error *err) {
    const rs_parcel *p = &filling->parcel;
    if (!filling->records_each_part)
        RS_TRY(for_each_run(record_input, p, thread, err));
    return rs_write_runs(thread->transport, p->metadata, runs_of(p), p->staged.data, err);
}
