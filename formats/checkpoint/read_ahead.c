#include "checkpoint/read_ahead.h"

#include "base/parallel.h"
#include "store/held.h"

#include <ctype.h>

#define MOST_HELD_BYTES (64 * RS_MIB)
/* Files in the first batch of a group, which shows how large its headers are, and in any other. */
#define FIRST_BATCH 16
#define LARGEST_BATCH 256

typedef struct entry {
    const char *name;
    struct file_group *group; /* or NULL */
    size_t position;          /* in it */
    bool is_tried;            /* it was opened or listed, successfully or not */
    rs_file *file;
    rs_names *listing;
    rs_file *view;        /* while the file borrows its header from it */
    rs_header_scan *scan; /* that filled the view */
    rs_arena arena;       /* of the view */
} entry;

typedef struct file_group {
    RS_ARRAY(entry *) members;
    uint64_t header_bytes; /* the most that one of them has needed */
    bool is_open;
} file_group;

typedef RS_ARRAY(entry *) entries;

typedef struct rs_read_ahead {
    const rs_source *source; /* a copy of it may be of another folder */
    rs_arena arena;
    entries entries;
    rs_map by_name;
    rs_map grouped_folders;
    entries with_views;
    _Atomic int64_t room;
} rs_read_ahead;

static rs_read_ahead *state_of(const rs_source *source) {
    return source->ahead && source->ahead->source == source ? source->ahead : NULL;
}

rs_status rs_read_ahead_begin(rs_source *source, rs_error *err) {
    RS_NEW(source->ahead, 1, source->metadata->arena, err);
    source->ahead->source = source;
    source->ahead->room = MOST_HELD_BYTES;
    return RS_OK;
}

static void drop_headers(rs_read_ahead *a) {
    RS_EACH (each, a->with_views) {
        entry *e = *each;
        if (e->view)
            rs_file_give_back(e->file);
        e->view = NULL;
        rs_arena_free(&e->arena);
    }
    a->with_views.count = 0;
    a->room = MOST_HELD_BYTES;
}

void rs_read_ahead_end(rs_source *source) {
    rs_read_ahead *a = state_of(source);
    if (a) {
        drop_headers(a);
        rs_arena_free(&a->arena);
    }
    source->ahead = NULL;
}

static rs_status find_entry(entry **out, rs_read_ahead *a, const char *name, rs_error *err) {
    size_t index = rs_map_get(&a->by_name, name);
    if (index != RS_NONE) {
        *out = a->entries.items[index];
        return RS_OK;
    }
    RS_NEW(*out, 1, &a->arena, err);
    RS_TRY(rs_arena_printf(&(*out)->name, &a->arena, err, "%s", name));
    RS_PUSH(a->entries, *out, &a->arena, err);
    return rs_map_put(&a->by_name, (*out)->name, a->entries.count - 1, &a->arena, err);
}

/* ---- Groups. ---- */

static rs_status join_group(file_group *g, entry *e, rs_read_ahead *a, rs_error *err) {
    e->group = g;
    e->position = g->members.count;
    RS_PUSH(g->members, e, &a->arena, err);
    return RS_OK;
}

rs_status rs_source_expect(rs_source *source, const rs_names *names, rs_error *err) {
    rs_read_ahead *a = state_of(source);
    file_group *g;
    if (!a)
        return RS_OK;
    RS_NEW(g, 1, &a->arena, err);
    RS_EACH (name, *names) {
        entry *e;
        RS_TRY(find_entry(&e, a, *name, err));
        if (e->group != g)
            RS_TRY(join_group(g, e, a, err));
    }
    return RS_OK;
}

static int by_numbers(const void *a, const void *b) {
    return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

/* Puts each name of a folder that has no group yet into that of its name without the digits. */
static rs_status group_folder(rs_read_ahead *a, const char *folder, rs_arena *scratch,
                              rs_error *err) {
    rs_names listed = a->source->names;
    rs_names names = {0};
    rs_map by_kind = {0};
    RS_ARRAY(file_group *) groups = {0};
    if (*folder)
        RS_TRY(rs_source_list(&listed, a->source, folder, err));
    RS_EACH (name, listed)
        RS_PUSH(names, *name, scratch, err);
    RS_SORT(names, by_numbers);
    RS_EACH (name, names) {
        const char *path = *name;
        char *kind;
        entry *e;
        RS_NEW(kind, strlen(*name) + 1, scratch, err);
        for (size_t from = 0, to = 0; (*name)[from]; from++)
            if (!isdigit((unsigned char)(*name)[from]))
                kind[to++] = (*name)[from];
        if (rs_map_get(&by_kind, kind) == RS_NONE) {
            file_group *added;
            RS_NEW(added, 1, &a->arena, err);
            RS_TRY(rs_map_put(&by_kind, kind, groups.count, scratch, err));
            RS_PUSH(groups, added, scratch, err);
        }
        if (*folder)
            RS_TRY(rs_path_join(&path, folder, *name, scratch, err));
        RS_TRY(find_entry(&e, a, path, err));
        if (!e->group && groups.items)
            RS_TRY(join_group(groups.items[rs_map_get(&by_kind, kind)], e, a, err));
    }
    return RS_OK;
}

/* Gives the entry a group, which may have no other member. */
static rs_status find_group(entry *e, rs_read_ahead *a, rs_error *err) {
    const char *slash = strrchr(e->name, '/');
    const char *folder;
    if (e->group)
        return RS_OK;
    RS_TRY(rs_arena_printf(&folder, &a->arena, err, "%.*s", slash ? (int)(slash - e->name) : 0,
                           e->name));
    if (strpbrk(e->name + strlen(folder), "0123456789") &&
        rs_map_get(&a->grouped_folders, folder) == RS_NONE) {
        RS_TRY(rs_map_put(&a->grouped_folders, folder, 0, &a->arena, err));
        RS_TRY_IN_SCRATCH(scratch, group_folder(a, folder, &scratch, err));
    }
    if (e->group)
        return RS_OK;
    file_group *alone;
    RS_NEW(alone, 1, &a->arena, err);
    return join_group(alone, e, a, err);
}

/* ---- Opening and listing. ---- */

typedef struct entry_batch {
    rs_read_ahead *ahead;
    entries members;
    rs_header_scan *scan;
} entry_batch;

static rs_status open_member(void *state, size_t index, rs_error *err) {
    const entry_batch *b = state;
    entry *e = b->members.items[index];
    rs_arena scratch = {0};
    if (rs_source_find_file(&e->file, b->ahead->source, e->name, &scratch, err) != RS_OK)
        e->file = NULL;
    rs_arena_free(&scratch);
    return RS_OK;
}

/* Adds an entry to a batch if nothing was tried for it yet. */
static rs_status add_untried(entry_batch *b, entry *e, rs_error *err) {
    const rs_source *source = b->ahead->source;
    size_t opened = rs_map_get(&source->opened, e->name);
    if (opened != RS_NONE && !e->is_tried)
        e->file = source->metadata->files.items[opened];
    else if (!e->is_tried && rs_path_is_confined(e->name))
        RS_PUSH(b->members, e, &b->ahead->arena, err);
    e->is_tried = true;
    return RS_OK;
}

static rs_status add_named(entry_batch *b, const rs_names *names, rs_error *err) {
    RS_EACH (name, *names) {
        entry *e;
        RS_TRY(find_entry(&e, b->ahead, *name, err));
        RS_TRY(add_untried(b, e, err));
    }
    return RS_OK;
}

rs_status rs_source_open_ahead(rs_source *source, const rs_names *names, rs_error *err) {
    entry_batch b = {.ahead = state_of(source)};
    if (!b.ahead)
        return RS_OK;
    RS_TRY(add_named(&b, names, err));
    return rs_parallel(b.members.count, rs_header_threads(b.ahead->source->disk), open_member, &b,
                       err);
}

/* Opens all of an entry's group that has more than one member. */
static rs_status open_group(entry *e, rs_read_ahead *a, rs_error *err) {
    entry_batch b = {.ahead = a};
    RS_TRY(find_group(e, a, err));
    if (e->group->members.count == 1 || e->group->is_open)
        return RS_OK;
    e->group->is_open = true;
    RS_EACH (member, e->group->members)
        RS_TRY(add_untried(&b, *member, err));
    return rs_parallel(b.members.count, rs_header_threads(b.ahead->source->disk), open_member, &b,
                       err);
}

rs_status rs_source_file_ahead(rs_file **out, rs_source *source, const char *name, rs_error *err) {
    rs_read_ahead *a = state_of(source);
    entry *e;
    *out = NULL;
    if (!a)
        return RS_OK;
    RS_TRY(find_entry(&e, a, name, err));
    if (!e->is_tried)
        RS_TRY(open_group(e, a, err));
    *out = e->file;
    return RS_OK;
}

static rs_status list_member(void *state, size_t index, rs_error *err) {
    const entry_batch *b = state;
    entry *e = b->members.items[index];
    rs_names *listing = rs_arena_alloc(&e->arena, 1, sizeof *listing);
    if (listing && rs_source_list_in(listing, b->ahead->source, e->name, &e->arena, err) == RS_OK &&
        listing->count > 0)
        e->listing = listing;
    return RS_OK;
}

/* Moves a listing from its entry's arena, which is large for a few names, to the metadata's. */
static rs_status keep_listing(entry *e, const rs_names *found, rs_arena *arena, rs_error *err) {
    rs_names *kept;
    RS_NEW(kept, 1, arena, err);
    RS_EACH (name, *found) {
        const char *copy;
        RS_TRY(rs_arena_printf(&copy, arena, err, "%s", *name));
        RS_PUSH(*kept, copy, arena, err);
    }
    e->listing = kept;
    return RS_OK;
}

rs_status rs_source_list_ahead(rs_source *source, const rs_names *folders, rs_error *err) {
    entry_batch all = {.ahead = state_of(source)};
    rs_status status = all.ahead ? add_named(&all, folders, err) : RS_OK;
    for (size_t done = 0; done < all.members.count && status == RS_OK; done += LARGEST_BATCH) {
        entry_batch b = {.ahead = all.ahead,
                         .members = {.items = all.members.items + done,
                                     .count = rs_min(all.members.count - done, LARGEST_BATCH)}};
        status = rs_parallel(b.members.count, rs_header_threads(b.ahead->source->disk), list_member,
                             &b, err);
        RS_EACH (member, b.members) {
            const rs_names *found = (*member)->listing;
            (*member)->listing = NULL;
            if (found && status == RS_OK)
                status = keep_listing(*member, found, source->metadata->arena, err);
            rs_arena_free(&(*member)->arena);
        }
    }
    return status;
}

const rs_names *rs_source_listed_ahead(const rs_source *source, const char *folder) {
    const rs_read_ahead *a = state_of(source);
    size_t index = a ? rs_map_get(&a->by_name, folder) : RS_NONE;
    return index == RS_NONE ? NULL : a->entries.items[index]->listing;
}

/* ---- Headers. ---- */

static rs_status scan_member(void *state, size_t index, rs_error *err) {
    const entry_batch *b = state;
    entry *e = b->members.items[index];
    rs_hold_limits limits = {.threads =
                                 rs_max(rs_header_threads(e->file->disk) / b->members.count, 1),
                             .room = &b->ahead->room};
    rs_arena scratch = {0};
    if (rs_file_view(&e->view, e->file, limits, &e->arena, err) == RS_OK)
        b->scan(e->view, &scratch, err);
    rs_arena_free(&scratch);
    return RS_OK;
}

/* Reads the headers of an entry and of those after it. A batch is planned to take half of the room,
 * so that the one before it can stay if its headers are small. */
static rs_status scan_from(entry *first, rs_read_ahead *a, rs_header_scan *scan, rs_error *err) {
    file_group *g = first->group;
    entry_batch b = {.ahead = a, .scan = scan};
    size_t most = g->header_bytes ? MOST_HELD_BYTES / 2 / g->header_bytes : FIRST_BATCH;
    most = rs_max(rs_min(most, LARGEST_BATCH), 1);
    if (a->room < (int64_t)MOST_HELD_BYTES / 2)
        drop_headers(a);
    for (size_t i = first->position; i < g->members.count && b.members.count < most; i++) {
        entry *e = g->members.items[i];
        if (!e->file || e->view || e->group != g)
            continue;
        e->scan = scan;
        RS_PUSH(b.members, e, &a->arena, err);
        RS_PUSH(a->with_views, e, &a->arena, err);
    }
    int64_t room = a->room;
    RS_TRY(rs_parallel(b.members.count, rs_header_threads(b.ahead->source->disk), scan_member, &b,
                       err));
    RS_EACH (member, b.members) {
        uint64_t bytes = (*member)->arena.held_bytes;
        room -= (int64_t)bytes;
        g->header_bytes = rs_max(g->header_bytes, bytes);
        if ((*member)->view)
            rs_file_borrow((*member)->file, (*member)->view);
    }
    a->room = room;
    return RS_OK;
}

rs_status rs_source_hold_header(rs_source *source, size_t file, const char *name,
                                rs_header_scan *scan, rs_error *err) {
    rs_read_ahead *a = state_of(source);
    entry *e;
    if (!a)
        return RS_OK;
    RS_TRY(find_entry(&e, a, name, err));
    if (e->view && e->scan == scan)
        return RS_OK;
    if (e->view)
        drop_headers(a);
    e->file = source->metadata->files.items[file];
    e->is_tried = true;
    RS_TRY(open_group(e, a, err));
    return scan_from(e, a, scan, err);
}

rs_status rs_source_use_header(size_t *file, rs_source *source, const char *name,
                               rs_header_scan *scan, rs_error *err) {
    RS_TRY(rs_source_use(file, source, name, err));
    return rs_source_hold_header(source, *file, name, scan, err);
}
