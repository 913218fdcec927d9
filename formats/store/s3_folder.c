/* Listings. They tell each object's size and version, so a disk remembers them for a moment, and
 * opens thousands of files without a request for each. */
#include "s3.h"

#include "base/clock.h"
#include "base/parallel.h"

#include <ctype.h>
#include <stdlib.h>

#define REMEMBERED_SECONDS 10.0
#define MOST_UNASKED_PAGES 10 /* a larger folder is not worth listing to find one name */

typedef struct rs_s3_folder {
    rs_s3_objects entries; /* by name */
    double listed_at;
    bool is_listed;
    bool is_busy; /* a thread is listing it */
    bool is_too_large;
} rs_s3_folder;

/* ---- Asking the server. ---- */

rs_status rs_s3_listed_name(const char **out, const rs_xml *page, const char *text, rs_arena *arena,
                            rs_error *err) {
    char *name;
    bool is_encoded = rs_same(rs_xml_text(page, "EncodingType"), "url");
    RS_NEW(name, strlen(text) + 1, arena, err);
    *out = name;
    for (; *text; text++, name++) {
        *name = *text;
        if (is_encoded && *text == '+')
            *name = ' ';
        if (is_encoded && *text == '%' && isxdigit((unsigned char)text[1]) &&
            isxdigit((unsigned char)text[2])) {
            *name = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
    }
    return RS_OK;
}

typedef struct bucket_listing {
    rs_s3 *s3;
    const char *folder;
    bool is_deep;
    bool wants_one;    /* only whether there is anything */
    size_t most_pages; /* 0 for all */
    rs_arena *arena;
    rs_s3_objects found;
    const char *token; /* for the next page; NULL after the last */
} bucket_listing;

static rs_status add_entry(bucket_listing *l, const rs_xml *page, const rs_xml *element,
                           const char *prefix, rs_arena *scratch, rs_error *err) {
    bool is_folder = rs_same(element->name, "CommonPrefixes");
    const char *key;
    RS_TRY(rs_s3_listed_name(&key, page, rs_xml_text(element, is_folder ? "Prefix" : "Key"),
                             scratch, err));
    if (!rs_starts_with(key, prefix) || (is_folder && !rs_ends_with(key + strlen(prefix), "/")))
        return rs_fail(err, RS_EIO, "cannot list %s: the server names %s, which is not in it",
                       l->folder, key);
    const char *name = key + strlen(prefix);
    rs_s3_object object = {.size = strtoull(rs_xml_text(element, "Size"), NULL, 10),
                           .modified = rs_s3_parse_time(rs_xml_text(element, "LastModified"))};
    RS_TRY(rs_arena_printf(&object.path, l->arena, err, "%s/%.*s", l->folder,
                           (int)strlen(name) - is_folder, name));
    object.name = object.path + strlen(l->folder) + 1;
    if (!is_folder)
        RS_TRY(rs_arena_printf(&object.etag, l->arena, err, "%s", rs_xml_text(element, "ETag")));
    RS_PUSH(l->found, object, l->arena, err);
    return RS_OK;
}

static rs_status list_page(bucket_listing *l, rs_arena *scratch, rs_error *err) {
    rs_text query = {.arena = scratch};
    rs_s3_reply reply;
    const char *key = rs_s3_key(l->folder);
    const char *prefix;
    RS_TRY(rs_arena_printf(&prefix, scratch, err, "%s%s", key, *key ? "/" : ""));
    if (l->token)
        rs_s3_add_parameter(&query, "continuation-token", l->token);
    if (!l->is_deep)
        rs_s3_add_parameter(&query, "delimiter", "/");
    rs_s3_add_parameter(&query, "encoding-type", "url");
    rs_s3_add_parameter(&query, "list-type", "2");
    if (l->wants_one)
        rs_s3_add_parameter(&query, "max-keys", "1");
    rs_s3_add_parameter(&query, "prefix", prefix);
    RS_TRY(rs_text_check(&query, err));
    rs_s3_request request = {.method = "GET",
                             .action = "list",
                             .path = l->folder,
                             .is_for_bucket = true,
                             .query = query.bytes,
                             .answer = "ListBucketResult"};
    RS_TRY(rs_s3_send(&reply, l->s3, &request, scratch, err));
    for (const rs_xml *element = reply.xml->first; element; element = element->next)
        if (rs_same(element->name, "Contents") || rs_same(element->name, "CommonPrefixes"))
            RS_TRY(add_entry(l, reply.xml, element, prefix, scratch, err));
    const char *next = rs_xml_text(reply.xml, "NextContinuationToken");
    bool has_more = rs_same(rs_xml_text(reply.xml, "IsTruncated"), "true");
    if (has_more && (!*next || rs_same(next, l->token)))
        return rs_fail(err, RS_EIO, "cannot list %s: the server gives no next page", l->folder);
    l->token = NULL;
    return has_more ? rs_arena_printf(&l->token, l->arena, err, "%s", next) : RS_OK;
}

static rs_status list_pages(bucket_listing *l, rs_error *err) {
    size_t pages = 0;
    do
        RS_TRY_IN_SCRATCH(scratch, list_page(l, &scratch, err));
    while (l->token && ++pages != l->most_pages && !(l->wants_one && l->found.count > 0));
    return RS_OK;
}

rs_status rs_s3_list_tree(rs_s3_objects *out, rs_s3 *s3, const char *folder, rs_arena *arena,
                          rs_error *err) {
    bucket_listing l = {.s3 = s3, .folder = folder, .is_deep = true, .arena = arena};
    RS_TRY(list_pages(&l, err));
    *out = l.found;
    return RS_OK;
}

/* ---- Remembering. The caller of a static function here holds the lock. ---- */

static int by_name(const void *a, const void *b) {
    return strcmp(((const rs_s3_object *)a)->name, ((const rs_s3_object *)b)->name);
}

/* Tools mark a folder with an empty object, at its name with or without the slash. */
static void tidy(rs_s3_objects *entries) {
    size_t kept = 0;
    RS_SORT(*entries, by_name);
    RS_EACH (entry, *entries) {
        rs_s3_object *last = kept > 0 ? &entries->items[kept - 1] : NULL;
        if (!*entry->name || rs_same(entry->name, ".") || rs_same(entry->name, ".."))
            continue;
        if (!last || !rs_same(last->name, entry->name))
            entries->items[kept++] = *entry;
        else if (entry->size > 0 || (last->size == 0 && !entry->etag))
            *last = *entry;
    }
    entries->count = kept;
}

static rs_status copy_object(rs_s3_object *out, const rs_s3_object *object, rs_arena *arena,
                             rs_error *err) {
    *out = *object;
    RS_TRY(rs_arena_printf(&out->name, arena, err, "%s", object->name));
    RS_TRY(rs_arena_printf(&out->path, arena, err, "%s", object->path));
    return object->etag ? rs_arena_printf(&out->etag, arena, err, "%s", object->etag) : RS_OK;
}

static rs_status folder_at(rs_s3_folder **out, rs_s3 *s3, const char *path, rs_error *err) {
    size_t index = rs_map_get(&s3->by_path, path);
    if (index != RS_NONE) {
        *out = s3->folders.items[index];
        return RS_OK;
    }
    RS_NEW(*out, 1, &s3->arena, err);
    RS_PUSH(s3->folders, *out, &s3->arena, err);
    RS_TRY(rs_arena_printf(&path, &s3->arena, err, "%s", path));
    return rs_map_put(&s3->by_path, path, s3->folders.count - 1, &s3->arena, err);
}

static rs_status remember(rs_s3 *s3, rs_s3_folder *folder, const rs_s3_object *object,
                          rs_error *err) {
    rs_s3_object copy;
    RS_TRY(copy_object(&copy, object, &s3->arena, err));
    RS_PUSH(folder->entries, copy, &s3->arena, err);
    return RS_OK;
}

/* Lists a folder if it is asked for, or is not known well enough. Drops the lock meanwhile. */
static rs_status refresh(rs_s3_folder **out, rs_s3 *s3, const char *path, bool is_asked_for,
                         rs_arena *scratch, rs_error *err) {
    RS_TRY(folder_at(out, s3, path, err));
    rs_s3_folder *folder = *out;
    while (folder->is_busy)
        pthread_cond_wait(&s3->has_listed, &s3->lock);
    bool is_fresh = folder->is_listed && rs_seconds() < folder->listed_at + REMEMBERED_SECONDS;
    if (!is_asked_for && (is_fresh || folder->is_too_large))
        return RS_OK;
    bucket_listing l = {.s3 = s3,
                        .folder = path,
                        .most_pages = is_asked_for ? 0 : MOST_UNASKED_PAGES,
                        .arena = scratch};
    folder->is_busy = true;
    pthread_mutex_unlock(&s3->lock);
    rs_status status = list_pages(&l, err);
    pthread_mutex_lock(&s3->lock);
    *folder = (rs_s3_folder){.listed_at = rs_seconds(), .is_too_large = l.token != NULL};
    pthread_cond_broadcast(&s3->has_listed);
    if (status != RS_OK || folder->is_too_large)
        return status;
    tidy(&l.found);
    RS_EACH (object, l.found)
        RS_TRY(remember(s3, folder, object, err));
    folder->is_listed = true;
    return RS_OK;
}

/* Answers for what lies below a folder that was listed. Elsewhere we may not be allowed to list. */
static rs_status find_in_listing(bool *knows, rs_s3_object *out, rs_s3 *s3, const char *path,
                                 rs_arena *arena, rs_error *err) {
    const char *parent;
    rs_s3_folder *folder;
    RS_TRY(rs_path_parent(&parent, path, arena, err));
    for (const char *at = parent; rs_map_get(&s3->by_path, at) == RS_NONE;) {
        if (!*rs_s3_key(at))
            return RS_OK;
        RS_TRY(rs_path_parent(&at, at, arena, err));
    }
    if (!*rs_s3_key(path) || path[strlen(parent) + 1] == '/')
        return RS_OK;
    RS_TRY(refresh(&folder, s3, parent, false, arena, err));
    rs_s3_object wanted = {.name = path + strlen(parent) + 1};
    const rs_s3_object *found =
        folder->entries.count > 0
            ? bsearch(&wanted, folder->entries.items, folder->entries.count, sizeof wanted, by_name)
            : NULL;
    *knows = folder->is_listed;
    return found ? copy_object(out, found, arena, err) : RS_OK;
}

void rs_s3_forget(rs_s3 *s3) {
    pthread_mutex_lock(&s3->lock);
    s3->by_path = (rs_map){0};
    s3->folders.count = 0;
    pthread_mutex_unlock(&s3->lock);
}

/* ---- The store's calls. ---- */

/* Who may not list a bucket is refused an absent key too. The listing's refusal then says why. */
rs_status rs_s3_find(rs_s3_object *out, rs_disk *disk, const char *path, rs_arena *arena,
                     rs_error *err) {
    rs_s3 *s3;
    rs_s3_reply reply = {0};
    bool is_known = false;
    *out = (rs_s3_object){0};
    RS_TRY(rs_s3_of(&s3, disk, err));
    RS_TRY(rs_bucket_path_normalise(&path, path, arena, err));
    pthread_mutex_lock(&s3->lock);
    rs_status status = find_in_listing(&is_known, out, s3, path, arena, err);
    pthread_mutex_unlock(&s3->lock);
    if (status != RS_OK || is_known)
        return status;
    rs_s3_request head = {.method = "HEAD",
                          .action = "look at",
                          .path = path,
                          .accepts_absent = true,
                          .accepts_denied = true};
    if (*rs_s3_key(path))
        RS_TRY(rs_s3_send(&reply, s3, &head, arena, err));
    if (reply.status == 200)
        *out = (rs_s3_object){
            .path = path, .etag = reply.etag, .size = reply.size, .modified = reply.modified};
    if (out->size > 0)
        return RS_OK;
    bucket_listing l = {
        .s3 = s3, .folder = path, .is_deep = true, .wants_one = true, .arena = arena};
    RS_TRY(list_pages(&l, err));
    if (l.found.count > 0 || !*rs_s3_key(path))
        *out = (rs_s3_object){.path = path};
    else if (reply.status != 200 && reply.status != RS_HTTP_ABSENT)
        return rs_fail(err, RS_EIO, "cannot look at %s: the server answers %ld", path,
                       reply.status);
    return RS_OK;
}

rs_status rs_s3_status(struct stat *out, rs_disk *disk, const char *path, bool follows_links,
                       rs_error *err) {
    rs_s3_object object;
    (void)follows_links;
    *out = (struct stat){0};
    RS_TRY_IN_SCRATCH(scratch, rs_s3_find(&object, disk, path, &scratch, err));
    if (object.path)
        *out = (struct stat){.st_mode = object.etag ? S_IFREG | 0444 : S_IFDIR | 0555,
                             .st_size = (off_t)object.size,
                             .st_mtim = {.tv_sec = object.modified}};
    return RS_OK;
}

static rs_status list_names(rs_names *out, rs_s3 *s3, const char *path, rs_arena *arena,
                            rs_arena *scratch, rs_error *err) {
    rs_s3_folder *folder;
    RS_TRY(rs_bucket_path_normalise(&path, path, scratch, err));
    RS_TRY(refresh(&folder, s3, path, true, scratch, err));
    RS_EACH (entry, folder->entries) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, arena, err, "%s", entry->name));
        RS_PUSH(*out, name, arena, err);
    }
    return RS_OK;
}

rs_status rs_s3_list(rs_names *out, rs_disk *disk, const char *path, rs_arena *arena,
                     rs_error *err) {
    rs_s3 *s3;
    rs_arena scratch = {0};
    *out = (rs_names){0};
    RS_TRY(rs_s3_of(&s3, disk, err));
    pthread_mutex_lock(&s3->lock);
    rs_status status = list_names(out, s3, path, arena, &scratch, err);
    pthread_mutex_unlock(&s3->lock);
    rs_arena_free(&scratch);
    return status;
}

typedef struct deletion {
    rs_s3 *s3;
    rs_s3_lock *lock;
    const rs_s3_object *objects;
} deletion;

static rs_status delete_object(const deletion *d, const rs_s3_object *object, rs_arena *scratch,
                               rs_error *err) {
    rs_s3_reply reply;
    rs_s3_request request = {.method = "DELETE",
                             .action = "remove",
                             .path = object->path,
                             .if_match = object->etag && *object->etag ? object->etag : NULL,
                             .lock = d->lock,
                             .accepts_absent = true};
    RS_TRY(rs_s3_send(&reply, d->s3, &request, scratch, err));
    if (reply.status == RS_HTTP_NOT_IMPLEMENTED) { /* this server has no conditional DELETE */
        request.if_match = NULL;
        return rs_s3_send(&reply, d->s3, &request, scratch, err);
    }
    if (reply.status != RS_HTTP_CONDITION_FAILED)
        return RS_OK;
    RS_TRY(rs_s3_head(&reply, d->s3, object->path, scratch, err));
    return reply.status == RS_HTTP_ABSENT ? RS_OK : rs_s3_fail_overwritten(object->path, err);
}

static rs_status delete_one(void *state, size_t index, rs_error *err) {
    const deletion *d = state;
    RS_TRY_IN_SCRATCH(scratch, delete_object(d, &d->objects[index], &scratch, err));
    return RS_OK;
}

rs_status rs_s3_delete(rs_s3 *s3, rs_s3_lock *lock, const rs_s3_object *objects, size_t count,
                       rs_error *err) {
    rs_s3_forget(s3);
    if (lock && count > 0)
        RS_TRY(rs_s3_lock_confirm(lock, rs_seconds(), err));
    return rs_parallel(count, RS_FILES_AT_ONCE, delete_one,
                       &(deletion){.s3 = s3, .lock = lock, .objects = objects}, err);
}

rs_status rs_s3_remove(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err) {
    rs_s3 *s3;
    rs_s3_object found;
    rs_s3_objects objects = {0};
    RS_TRY(rs_s3_of(&s3, disk, err));
    rs_s3_forget(s3);
    RS_TRY(rs_s3_find(&found, disk, path, arena, err));
    if (found.etag)
        return rs_s3_delete(s3, NULL, &found, 1, err);
    if (found.path)
        RS_TRY(rs_s3_list_tree(&objects, s3, found.path, arena, err));
    return rs_s3_delete(s3, NULL, objects.items, objects.count, err);
}
