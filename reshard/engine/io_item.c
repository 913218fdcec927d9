/* Reading, filling, checksumming and writing one item. All tensor bytes of plain files pass
 * through here. */
#include "io_item.h"

#include "engine/process_group.h"
#include "prefetch.h"

/* ---- Geometry. ---- */

static rs_file *file_of(const rs_io_item *item) {
    return item->metadata->files.items[item->extent.file];
}

/* One run for each row, or a single run if the rows are contiguous in the file. */
static rs_file_runs runs_of(const rs_io_item *item) {
    uint64_t size = rs_dtype_size(item->buffer.dtype);
    rs_file_runs runs = {.file = item->extent.file,
                         .offset = item->offset,
                         .count = item->stored.rows,
                         .run_bytes = item->stored.cols * size,
                         .file_pitch = item->file_pitch,
                         .memory_pitch = item->buffer.row_stride * size};
    if (runs.run_bytes == runs.file_pitch) {
        runs.run_bytes *= runs.count;
        runs.count = 1;
    }
    return runs;
}

uint64_t rs_io_item_room(const rs_io_item *item) {
    uint64_t alignment = rs_disk_alignment(file_of(item)->disk);
    return rs_round_up(item->offset % alignment + rs_file_runs_span(runs_of(item)), alignment);
}

void rs_io_item_place(rs_io_item *item, char *page) {
    item->buffer.data = page + item->offset % rs_disk_alignment(file_of(item)->disk);
}

rs_io_item rs_io_item_slice(const rs_io_item *item, rs_rect stored) {
    rs_io_item slice = *item;
    slice.stored = stored;
    slice.buffer = rs_part_of(&item->buffer, item->stored, stored);
    slice.offset += (stored.row - item->stored.row) * item->file_pitch +
                    (stored.col - item->stored.col) * rs_dtype_size(item->buffer.dtype);
    return slice;
}

bool rs_io_item_is_contiguous(const rs_io_item *item) {
    return runs_of(item).count == 1;
}

/* ---- Checksums. ---- */

/* Appends the CRC terms of one file to the thread's, for the journal. */
typedef struct term_log {
    rs_term_listener listener;
    rs_thread *thread;
    rs_file_term entry; /* names the file */
    rs_error *err;
} term_log;

/* The rows of a strided rectangle merge into one term for each block. */
static rs_status log_term(rs_term_listener *listener, rs_term term) {
    term_log *log = (term_log *)listener;
    rs_thread *thread = log->thread;
    log->entry.term = term;
    if (thread->terms.count > 0 &&
        rs_file_term_merge(&thread->terms.items[thread->terms.count - 1], &log->entry))
        return RS_OK;
    RS_PUSH(thread->terms, log->entry, &thread->arena, log->err);
    return RS_OK;
}

/* A derived source numbers the files of all its checkpoints together. */
static uint32_t number_in_source(const rs_io_item *read, const rs_metadata *source) {
    for (uint32_t file = read->extent.file; file < source->files.count; file++)
        if (source->files.items[file] == file_of(read))
            return file;
    return read->extent.file;
}

static term_log log_for(const rs_io_item *item, bool is_written, rs_thread *thread, rs_error *err) {
    bool is_renumbered = thread->keeps_terms && !is_written;
    uint32_t file = is_renumbered ? number_in_source(item, thread->source) : item->extent.file;
    return (term_log){.listener = {.on_term = thread->keeps_terms ? log_term : NULL},
                      .thread = thread,
                      .entry = {.file = file, .is_written = is_written},
                      .err = err};
}

/* Whether no other read of the pass has any of its bytes, and all its neighbours are read too. */
static bool is_counted(const rs_io_item *read, const rs_thread *thread) {
    return !thread->is_repeating && !thread->is_rereading && !read->takes_gaps &&
           !file_of(read)->checksums->has_overlaps &&
           rs_extent_is_counted(&read->extent, read->metadata, thread->uncounted);
}

static rs_status check_run(const rs_io_item *read, rs_crc_input *run, uint64_t offset,
                           rs_thread *thread, rs_error *err) {
    const rs_metadata *source = read->metadata;
    rs_file *file = file_of(read);
    if (!file->checksums)
        return RS_OK;
    term_log log = log_for(read, false, thread, err);
    bool is_logged = !thread->read_terms && !is_counted(read, thread);
    if (is_logged && !thread->is_repeating) /* or the first read of these bytes sees to that */
        rs_checksums_postpone(file, offset, run->size, &log.listener);
    rs_status status;
    if (is_logged)
        status = rs_read_log_add(thread->read_log, file, run->bytes, offset, run->size, err);
    else if (thread->read_terms)
        status = rs_read_terms_add(thread->read_terms, file, run->bytes, offset, run->size, err);
    else
        status = rs_checksums_check(file, run, offset, &log.listener, err);
    if (status == RS_OK) {
        RS_TRY(log.listener.status);
        return is_logged ? rs_read_log_trim(thread->read_log, err) : RS_OK;
    }
    rs_error_prefix(err, "%s of '%s'", source->model.slot_names[read->extent.slot],
                    source->layout.shards.items[read->extent.shard].name);
    return rs_tolerate(thread->policy.faults, rs_error_status(err), err);
}

/* Adds a write item's filled buffer to its file's checksums. */
static rs_status record_runs(const rs_io_item *write, rs_thread *thread, rs_error *err) {
    rs_file_runs runs = runs_of(write);
    term_log log = log_for(write, true, thread, err);
    for (uint64_t i = 0; i < runs.count; i++) {
        rs_crc_input run = {.bytes = write->buffer.data + i * runs.memory_pitch,
                            .size = runs.run_bytes};
        rs_checksums_record(file_of(write)->checksums, &run, runs.offset + i * runs.file_pitch,
                            &log.listener);
    }
    return log.listener.status;
}

rs_status rs_thread_record_bytes(rs_thread *thread, rs_file *file, uint32_t number,
                                 rs_crc_input *bytes, uint64_t offset, rs_error *err) {
    term_log log = log_for(&(rs_io_item){.extent.file = number}, true, thread, err);
    rs_checksums_record(file->checksums, bytes, offset, &log.listener);
    return log.listener.status;
}

/* ---- Read items. ---- */

static const char *find_prefetched(const rs_io_item *read, const rs_thread *thread) {
    rs_file_runs runs = runs_of(read);
    return rs_prefetch_find(thread->prefetch, file_of(read), runs.offset,
                            (runs.count - 1) * runs.file_pitch + runs.run_bytes);
}

rs_status rs_read_item_is_cached(bool *out, const rs_io_item *read, const rs_thread *thread,
                                 rs_error *err) {
    rs_file_runs runs = runs_of(read);
    *out = find_prefetched(read, thread) != NULL;
    return *out ? RS_OK
                : rs_file_is_cached(out, file_of(read), runs.offset,
                                    (runs.count - 1) * runs.file_pitch + runs.run_bytes, err);
}

rs_status rs_read_item_fetch(const rs_io_item *read, rs_thread *thread, rs_error *err) {
    rs_file_runs runs = runs_of(read);
    const char *prefetched = find_prefetched(read, thread);
    thread->bytes_read += runs.count * runs.run_bytes;
    if (prefetched) {
        for (uint64_t i = 0; i < runs.count; i++)
            memcpy(read->buffer.data + i * runs.memory_pitch, prefetched + i * runs.file_pitch,
                   runs.run_bytes);
        return RS_OK;
    }
    if (runs.memory_pitch == runs.file_pitch && rs_file_is_remote(file_of(read)))
        return rs_file_read_bulk(read->buffer.data, file_of(read), runs.offset,
                                 rs_file_runs_span(runs), err);
    for (uint64_t i = 0; i < runs.count; i++)
        RS_TRY((read->is_cached ? rs_file_read : rs_file_read_bulk)(
            read->buffer.data + i * runs.memory_pitch, file_of(read),
            runs.offset + i * runs.file_pitch, runs.run_bytes, err));
    return RS_OK;
}

rs_status rs_read_item_check(const rs_io_item *read, rs_thread *thread, rs_error *err) {
    rs_file_runs runs = runs_of(read);
    for (uint64_t i = 0; i < runs.count; i++) {
        rs_crc_input run = {.bytes = read->buffer.data + i * runs.memory_pitch,
                            .size = runs.run_bytes};
        RS_TRY(check_run(read, &run, runs.offset + i * runs.file_pitch, thread, err));
    }
    return RS_OK;
}

/* ---- Write items. ---- */

static bool is_plain_copy(rs_dtype dtype, const rs_matrix *values) {
    return values->dtype == dtype && values->col_stride == 1;
}

bool rs_can_sum_on_fill(rs_dtype dtype, const rs_matrix *values) {
    return is_plain_copy(dtype, values) &&
           rs_crc32_copies_in_one_pass(values->cols * rs_dtype_size(dtype));
}

bool rs_can_sum_on_transposing(const rs_matrix *values) {
    return values->col_stride != 1 && rs_crc32_copies_in_one_pass(RS_TRANSPOSED_BYTES) &&
           values->cols * rs_dtype_size(values->dtype) >= RS_TRANSPOSED_BYTES;
}

rs_status rs_write_item_fill(const rs_io_item *write, rs_rect stored, const rs_matrix *values,
                             rs_thread *thread, rs_error *err) {
    const rs_shard *shard = &write->metadata->layout.shards.items[write->extent.shard];
    rs_io_item slice = rs_io_item_slice(write, stored);
    bool transposes = values->col_stride != 1;
    if (write->sums_on_fill && (transposes || is_plain_copy(slice.buffer.dtype, values))) {
        uint64_t size = rs_dtype_size(slice.buffer.dtype);
        uint64_t source_size = rs_dtype_size(values->dtype);
        rs_rows rows = {.count = values->rows,
                        .bytes = values->cols * size,
                        .dst = slice.buffer.data,
                        .dst_pitch = slice.buffer.row_stride * size,
                        .src = values->data,
                        .src_pitch = values->row_stride * source_size,
                        .message_pitch = slice.file_pitch,
                        .src_step = transposes ? values->col_stride * source_size : 0,
                        .src_dtype = values->dtype,
                        .dst_dtype = slice.buffer.dtype};
        term_log log = log_for(write, true, thread, err);
        RS_TRY(rs_check_cast(values, slice.buffer.dtype, shard, err));
        rs_checksums_record_copy(file_of(write)->checksums, rows, slice.offset, &log.listener);
        return log.listener.status;
    }
    rs_matrix places = rs_without_gaps(slice.buffer, values);
    rs_matrix_copy(&places, values);
    RS_TRY(rs_check_cast(values, slice.buffer.dtype, shard, err));
    return write->sums_on_fill ? record_runs(&slice, thread, err) : RS_OK;
}

rs_status rs_write_item_fill_from_file(const rs_io_item *write, char *place, const rs_io_item *read,
                                       rs_thread *thread, rs_error *err) {
    rs_crc_input run = {.bytes = place, .size = runs_of(read).run_bytes};
    thread->bytes_read += run.size;
    const char *prefetched = find_prefetched(read, thread);
    if (prefetched)
        memcpy(place, prefetched, run.size);
    else
        RS_TRY(rs_file_read(place, file_of(read), read->offset, run.size, err));
    RS_TRY(check_run(read, &run, read->offset, thread, err));
    if (!write->sums_on_fill)
        return RS_OK;
    term_log log = log_for(write, true, thread, err);
    rs_checksums_record(file_of(write)->checksums, &run,
                        write->offset + (place - write->buffer.data), &log.listener);
    return log.listener.status;
}

rs_status rs_write_item_write(const rs_io_item *write, rs_thread *thread, rs_error *err) {
    if (thread->filling)
        return RS_OK;
    if (!write->sums_on_fill)
        RS_TRY(record_runs(write, thread, err));
    return rs_write_runs(thread->transport, write->metadata, runs_of(write), write->buffer.data,
                         err);
}
