#include "store/held.h"

#include "base/parallel.h"
#include "base/size.h"

#include <stdlib.h>

/* Reading over a gap of this size costs less than another call. */
#define WIDEST_GAP (16 * RS_KIB)
#define LONGEST_MERGED_READ (256 * RS_KIB)

typedef struct held_range {
    uint64_t offset;
    uint64_t end;
    char *bytes;
} held_range;

typedef RS_ARRAY(held_range) spans;

typedef struct held {
    rs_file view;
    rs_file plain; /* the file as it was, for what is not held */
    spans spans;   /* by offset; none lies within another */
    rs_hold_limits limits;
    rs_arena *arena;
} held;

static const held_range *find_span(const held *h, uint64_t offset) {
    size_t low = 0;
    for (size_t high = h->spans.count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (h->spans.items[middle].offset <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 && offset < h->spans.items[low - 1].end ? &h->spans.items[low - 1] : NULL;
}

static rs_status read_held(void *bytes, const void *state, uint64_t offset, uint64_t size,
                           rs_error *err) {
    const held *h = state;
    char *to = bytes;
    for (const held_range *s; size > 0 && (s = find_span(h, offset));) {
        uint64_t part = rs_min(size, s->end - offset);
        memcpy(to, s->bytes + (offset - s->offset), part);
        to += part;
        offset += part;
        size -= part;
    }
    rs_file plain = h->plain;
    return size > 0 ? rs_file_read(to, &plain, offset, size, err) : RS_OK;
}

rs_status rs_file_view(rs_file **out, const rs_file *file, rs_hold_limits limits, rs_arena *arena,
                       rs_error *err) {
    held *h;
    RS_NEW(h, 1, arena, err);
    *h = (held){.view = *file, .plain = *file, .limits = limits, .arena = arena};
    h->view.decode = read_held;
    h->view.decoder_state = h;
    *out = &h->view;
    return RS_OK;
}

bool rs_file_is_view(const rs_file *file) {
    return file->decode == read_held && file->decoder_state == file;
}

const char *rs_file_held(uint64_t *end, const rs_file *file, uint64_t offset, uint64_t size) {
    const held_range *s = file->decode == read_held ? find_span(file->decoder_state, offset) : NULL;
    if (!s || size > s->end - offset)
        return NULL;
    *end = s->end;
    return s->bytes + (offset - s->offset);
}

void rs_file_borrow(rs_file *file, const rs_file *view) {
    file->decode = read_held;
    file->decoder_state = view;
}

void rs_file_give_back(rs_file *file) {
    const held *h = file->decoder_state;
    file->decode = h->plain.decode;
    file->decoder_state = h->plain.decoder_state;
}

/* ---- Adding ranges. ---- */

typedef struct fetch {
    held *held;
    spans wanted;
    rs_indices reads; /* the first of the wanted spans that each call reads, then their count */
} fetch;

/* Lists what is not held yet. Ranges that meet become one span. */
static rs_status list_wanted(fetch *f, const rs_gap *ranges, size_t count, rs_arena *scratch,
                             rs_error *err) {
    const rs_file *view = &f->held->view;
    for (size_t i = 0; i < count; i++) {
        uint64_t offset = rs_min(ranges[i].offset, view->size);
        held_range next = {.offset = offset,
                           .end = offset + rs_min(ranges[i].size, view->size - offset)};
        held_range *last = f->wanted.count > 0 ? &f->wanted.items[f->wanted.count - 1] : NULL;
        uint64_t end;
        if (next.end == offset || rs_file_held(&end, view, offset, next.end - offset))
            continue;
        if (last && offset >= last->offset && offset <= last->end &&
            next.end - last->offset <= LONGEST_MERGED_READ)
            last->end = rs_max(last->end, next.end);
        else
            RS_PUSH(f->wanted, next, scratch, err);
    }
    return RS_OK;
}

static rs_status plan_reads(fetch *f, rs_arena *scratch, rs_error *err) {
    _Atomic int64_t *room = f->held->limits.room;
    const held_range *first = NULL;
    RS_EACH (s, f->wanted) {
        int64_t size = (int64_t)(s->end - s->offset);
        if (room && atomic_fetch_sub(room, size) < size)
            return rs_out_of_memory(err);
        RS_NEW(s->bytes, size, f->held->arena, err);
        if (first && s->offset >= s[-1].end && s->offset - s[-1].end <= WIDEST_GAP &&
            s->end - first->offset <= LONGEST_MERGED_READ)
            continue;
        first = s;
        RS_PUSH(f->reads, s - f->wanted.items, scratch, err);
    }
    RS_PUSH(f->reads, f->wanted.count, scratch, err);
    return RS_OK;
}

/* The gaps between the spans of one call are read, but not kept. */
static rs_status read_spans(void *state, size_t index, rs_error *err) {
    const fetch *f = state;
    const held_range *first = &f->wanted.items[f->reads.items[index]];
    const held_range *last = &f->wanted.items[f->reads.items[index + 1] - 1];
    rs_file plain = f->held->plain;
    if (first == last)
        return rs_file_read(first->bytes, &plain, first->offset, first->end - first->offset, err);
    char *merged = malloc(last->end - first->offset);
    if (!merged)
        return rs_out_of_memory(err);
    rs_status status = rs_file_read(merged, &plain, first->offset, last->end - first->offset, err);
    for (const held_range *s = first; s <= last && status == RS_OK; s++)
        memcpy(s->bytes, merged + (s->offset - first->offset), s->end - s->offset);
    free(merged);
    return status;
}

static int by_offset_then_longest(const void *left, const void *right) {
    const held_range *a = left;
    const held_range *b = right;
    return a->offset != b->offset ? rs_compare_u64(a->offset, b->offset)
                                  : rs_compare_u64(b->end, a->end);
}

static rs_status keep_spans(held *h, const spans *added, rs_error *err) {
    bool is_in_order = true;
    RS_EACH (s, *added) {
        const held_range *last = h->spans.count > 0 ? &h->spans.items[h->spans.count - 1] : NULL;
        is_in_order &= !last || (last->offset < s->offset && last->end < s->end);
        RS_PUSH(h->spans, *s, h->arena, err);
    }
    if (is_in_order)
        return RS_OK;
    RS_SORT(h->spans, by_offset_then_longest);
    size_t kept = 0;
    RS_EACH (s, h->spans)
        if (kept == 0 || s->end > h->spans.items[kept - 1].end)
            h->spans.items[kept++] = *s;
    h->spans.count = kept;
    return RS_OK;
}

static rs_status hold(held *h, const rs_gap *ranges, size_t count, rs_arena *scratch,
                      rs_error *err) {
    fetch f = {.held = h};
    RS_TRY(list_wanted(&f, ranges, count, scratch, err));
    if (f.wanted.count == 0)
        return RS_OK;
    RS_TRY(plan_reads(&f, scratch, err));
    RS_TRY(rs_parallel(f.reads.count - 1, h->limits.threads, read_spans, &f, err));
    return keep_spans(h, &f.wanted, err);
}

rs_status rs_file_hold(rs_file *view, const rs_gap *ranges, size_t count, rs_error *err) {
    if (rs_file_is_view(view))
        RS_TRY_IN_SCRATCH(scratch, hold((held *)view, ranges, count, &scratch, err));
    return RS_OK;
}
