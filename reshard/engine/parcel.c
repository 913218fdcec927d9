#include "parcel.h"

#include "engine/team.h"
#include "io/checksums.h"

/* Keeps the checksum terms of one file for the journal. */
typedef struct term_keeper {
    rs_worker *worker;
    uint32_t file;
    bool is_written;
    rs_error *err;
    rs_status status;
} term_keeper;

/* The rows of a strided rectangle make one term for each block. */
static rs_status keep_term(term_keeper *k, rs_term term) {
    rs_worker *worker = k->worker;
    rs_file_term kept = {term, k->file, k->is_written};
    rs_file_term *last =
        worker->terms.count > 0 ? &worker->terms.items[worker->terms.count - 1] : NULL;
    if (last && last->file == kept.file && last->is_written == kept.is_written &&
        last->term.block == term.block) {
        last->term.bytes += term.bytes;
        last->term.value ^= term.value;
        return RS_OK;
    }
    RS_PUSH(worker->terms, kept, &worker->arena, k->err);
    return RS_OK;
}

static void hear_term(void *state, rs_term term) {
    term_keeper *k = state;
    if (k->status == RS_OK && k->worker->keeps_terms)
        k->status = keep_term(k, term);
}

/* A parcel's rows, or all of it if they join up in the file. */
static rs_errand runs_of(const rs_parcel *p) {
    uint64_t size = rs_dtype_size(p->staged.dtype);
    rs_errand runs = {p->extent->file,       p->offset,     p->stored.rows,
                      p->stored.cols * size, p->file_pitch, p->staged.row_stride * size};
    if (runs.run_bytes == runs.file_pitch) {
        runs.run_bytes *= runs.runs;
        runs.runs = 1;
    }
    return runs;
}

static rs_status read_run(const rs_parcel *p, char *bytes, uint64_t offset, uint64_t size,
                          rs_worker *worker, rs_error *err) {
    const rs_catalog *catalog = p->catalog;
    rs_file *file = catalog->files.items[p->extent->file];
    term_keeper keeper = {worker, p->extent->file, false, err, RS_OK};
    rs_term_listener listener = {hear_term, &keeper};
    worker->bytes_read += size;
    RS_TRY(rs_file_read_bulk(bytes, file, offset, size, err));
    if (rs_checksums_check(file, bytes, offset, size, &listener, err) == RS_OK)
        return keeper.status;
    rs_error_prefix(err, "%s of '%s'", catalog->model.slot_names[p->extent->slot],
                    catalog->layout.views.items[p->extent->view].name);
    return rs_tolerate(catalog->faults, rs_error_status(err), err);
}

rs_status rs_parcel_read(const rs_parcel *parcel, rs_worker *worker, rs_error *err) {
    rs_errand e = runs_of(parcel);
    for (uint64_t run = 0; run < e.runs; run++)
        RS_TRY(read_run(parcel, parcel->staged.data + run * e.memory_pitch,
                        e.offset + run * e.file_pitch, e.run_bytes, worker, err));
    return RS_OK;
}

rs_status rs_parcel_record(const rs_parcel *parcel, rs_worker *worker, rs_error *err) {
    rs_errand e = runs_of(parcel);
    term_keeper keeper = {worker, parcel->extent->file, true, err, RS_OK};
    rs_term_listener listener = {hear_term, &keeper};
    for (uint64_t run = 0; run < e.runs; run++)
        rs_checksums_record(parcel->catalog->files.items[e.file]->checksums,
                            parcel->staged.data + run * e.memory_pitch,
                            e.offset + run * e.file_pitch, e.run_bytes, &listener);
    return keeper.status;
}

static rs_parcel part_of(const rs_parcel *whole, rs_rect rect) {
    rs_parcel part = *whole;
    part.stored = rect;
    part.staged = rs_part_of(&whole->staged, whole->stored, rect);
    part.offset += (rect.row - whole->stored.row) * whole->file_pitch +
                   (rect.col - whole->stored.col) * rs_dtype_size(whole->staged.dtype);
    return part;
}

static bool is_plain_copy(const rs_parcel *parcel, const rs_matrix *values) {
    return values->dtype == parcel->staged.dtype && values->col_stride == 1;
}

bool rs_parcel_fills_in_one_pass(const rs_parcel *parcel, const rs_matrix *values) {
    return is_plain_copy(parcel, values) &&
           rs_crc32_copies_in_one_pass(values->cols * rs_dtype_size(values->dtype));
}

rs_status rs_parcel_fill(const rs_parcel *parcel, rs_rect rect, const rs_matrix *values,
                         rs_worker *worker, rs_error *err) {
    rs_parcel part = part_of(parcel, rect);
    if (!is_plain_copy(parcel, values)) {
        rs_matrix_copy(&part.staged, values);
        return rs_parcel_record(&part, worker, err);
    }
    uint64_t size = rs_dtype_size(values->dtype);
    rs_rows rows = {.count = rect.rows,
                    .bytes = rect.cols * size,
                    .dst = part.staged.data,
                    .dst_pitch = part.staged.row_stride * size,
                    .src = values->data,
                    .src_pitch = values->row_stride * size,
                    .message_pitch = part.file_pitch};
    term_keeper keeper = {worker, part.extent->file, true, err, RS_OK};
    rs_checksums_record_copy(part.catalog->files.items[keeper.file]->checksums, rows, part.offset,
                             &(rs_term_listener){hear_term, &keeper});
    return keeper.status;
}

rs_status rs_parcel_write(const rs_parcel *parcel, rs_worker *worker, rs_error *err) {
    return rs_relay_write(worker->relay, parcel->catalog, runs_of(parcel), parcel->staged.data,
                          err);
}
