/* The store of S3 and of the servers that speak its protocol. A path is s3://bucket/key. */
#ifndef RS_STORE_S3_H
#define RS_STORE_S3_H

#include "base/map.h"
#include "base/text.h"
#include "store.h"

/* ---- s3_settings.c ---- */

typedef struct rs_s3_credentials {
    const char *key; /* NULL for unsigned requests */
    const char *secret;
    const char *token; /* of a session, or NULL */
} rs_s3_credentials;

typedef struct rs_s3_settings {
    const char *endpoint; /* without a slash at its end; NULL for Amazon's */
    const char *region;
    const char *ca_bundle; /* or NULL */
    const char *style;     /* "path", "virtual", or anything else to let us choose */
    const char *process;   /* credential_process, or NULL */
    const char *origin;    /* of the credentials, for messages */
    rs_s3_credentials credentials;
    long attempts;
    long timeout; /* seconds of silence after which a connection or a writer counts as dead */
} rs_s3_settings;

/* From the AWS variables and files. Contacts nothing. */
rs_status rs_s3_read_settings(rs_s3_settings *out, rs_arena *arena, rs_error *err);
/* Runs the credential process if what it last gave is about to expire, or has the key `refused`
 * (which may be NULL). Thread-safe. */
rs_status rs_s3_current_credentials(rs_s3_credentials *out, const rs_s3_settings *settings,
                                    const char *refused, rs_arena *arena, rs_error *err);
/* The URL of a path, with its key in the canonical encoding that the signature needs. */
rs_status rs_s3_url(rs_text *url, const rs_s3_settings *settings, const char *path, rs_error *err);
/* Appends a query parameter in that encoding. They must be added in the order of their names. */
void rs_s3_add_parameter(rs_text *query, const char *name, const char *value);
/* What follows the bucket's name and its slash. */
const char *rs_s3_key(const char *path);
/* Seconds since 1970 of a time in ISO 8601, or 0. */
time_t rs_s3_parse_time(const char *text);

/* ---- s3_xml.c ---- */

typedef struct rs_xml {
    const char *name;
    rs_text text;
    struct rs_xml *parent;
    struct rs_xml *first; /* child */
    struct rs_xml *last;
    struct rs_xml *next;
} rs_xml;

/* The root element, or NULL if the bytes are not a whole document. */
rs_xml *rs_xml_parse(const char *bytes, size_t size, rs_arena *arena);
/* The text of the first child of that name, or "". The element may be NULL. */
const char *rs_xml_text(const rs_xml *element, const char *name);

#define RS_XML_EACH(child, element, wanted)                                                        \
    for (const rs_xml *(child) = (element)->first; (child); (child) = (child)->next)               \
        if (rs_same((child)->name, wanted))

/* ---- s3_request.c ---- */

/* A disk's way to its buckets. */
typedef struct rs_s3 {
    rs_s3_settings settings;
    atomic_bool is_down;  /* a request has used up its attempts, and none has succeeded since */
    pthread_mutex_t lock; /* guards the fields below */
    pthread_cond_t has_listed;
    rs_arena arena;
    rs_map by_path;
    RS_ARRAY(struct rs_s3_folder *) folders; /* the listings that are remembered */
} rs_s3;

/* Thread-safe. */
rs_status rs_s3_of(rs_s3 **out, rs_disk *disk, rs_error *err);

typedef struct rs_s3_range {
    uint64_t offset;
    uint64_t size;
    char *bytes;
} rs_s3_range;

typedef struct rs_s3_lock rs_s3_lock;

typedef struct rs_s3_request {
    const char *method;
    const char *action; /* as in "cannot list" */
    const char *path;
    bool is_for_bucket; /* the path's key is only for messages */
    const char *query;  /* or NULL */
    const char *if_match;
    bool if_absent;
    rs_s3_lock *lock;   /* if not NULL, each attempt is made only while this is still held */
    const char *mark;   /* stored with a new object, to prove later that we wrote it */
    const char *header; /* one more, or NULL */
    const void *body;   /* of a PUT, which gets a checksum, or of a POST */
    uint64_t size;
    const rs_s3_range *range; /* that a GET fills, or NULL */
    const char *answer;       /* the root element that a success has, or NULL */
    bool accepts_absent;      /* 404 is no failure, unless it is the bucket that is absent */
    bool accepts_denied;      /* nor is any other refusal */
} rs_s3_request;

enum {
    RS_HTTP_DENIED = 403,
    RS_HTTP_ABSENT = 404,
    RS_HTTP_CONDITION_FAILED = 412,
    RS_HTTP_NOT_IMPLEMENTED = 501
};

typedef struct rs_s3_reply {
    long status;       /* 200 for any success; RS_HTTP_CONDITION_FAILED is left to the caller */
    bool was_repeated; /* so an earlier attempt may have taken effect */
    const char *etag;
    const char *mark;
    uint64_t size;
    time_t modified;
    time_t now; /* by the server's clock */
    rs_text body;
    const rs_xml *xml;
} rs_s3_reply;

/* Repeats the request, with growing pauses, while it fails in a way that may pass. The arena owns
 * the reply. Thread-safe. */
rs_status rs_s3_send(rs_s3_reply *out, rs_s3 *s3, const rs_s3_request *request, rs_arena *arena,
                     rs_error *err);
/* The error for a condition that failed. */
rs_status rs_s3_fail_overwritten(const char *path, rs_error *err);

/* ---- s3_lock.c ---- */

/* Fails if another writer has taken the lock. Asks the server, unless that was done after `since`
 * (by rs_seconds) and half the lease is left. Thread-safe. */
rs_status rs_s3_lock_confirm(rs_s3_lock *lock, double since, rs_error *err);

/* ---- s3_folder.c ---- */

typedef struct rs_s3_object {
    const char *name; /* relative to the folder that was listed */
    const char *path; /* where its bytes are */
    const char *etag; /* NULL for a folder */
    uint64_t size;
    time_t modified;
    struct rs_s3_upload *upload; /* for a file that is being written */
} rs_s3_object;

typedef RS_ARRAY(rs_s3_object) rs_s3_objects;

/* Asks the server for all objects in a folder, at any depth. */
rs_status rs_s3_list_tree(rs_s3_objects *out, rs_s3 *s3, const char *folder, rs_arena *arena,
                          rs_error *err);
/* A listed name, which the server has encoded if `page` says so. */
rs_status rs_s3_listed_name(const char **out, const rs_xml *page, const char *text, rs_arena *arena,
                            rs_error *err);
/* Finds a file or a folder. Gives a NULL path if there is neither. */
rs_status rs_s3_find(rs_s3_object *out, rs_disk *disk, const char *path, rs_arena *arena,
                     rs_error *err);
void rs_s3_forget(rs_s3 *s3);
/* Removes objects, each only if it still has its ETag and the lock (which may be NULL) is held. */
rs_status rs_s3_delete(rs_s3 *s3, rs_s3_lock *lock, const rs_s3_object *objects, size_t count,
                       rs_error *err);

rs_status rs_s3_status(struct stat *out, rs_disk *disk, const char *path, bool follows_links,
                       rs_error *err);
rs_status rs_s3_list(rs_names *out, rs_disk *disk, const char *path, rs_arena *arena,
                     rs_error *err);
rs_status rs_s3_remove(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err);

/* ---- s3_file.c ---- */

rs_status rs_s3_open(rs_file *file, rs_error *err);
rs_status rs_s3_read(void *bytes, rs_file *file, uint64_t offset, uint64_t size, rs_error *err);
rs_status rs_s3_put_whole(rs_disk *disk, const char *path, const void *bytes, uint64_t size,
                          rs_error *err);
/* A whole small object, as the reply's body. It may be absent. */
rs_status rs_s3_get(rs_s3_reply *out, rs_s3 *s3, const char *path, rs_arena *arena, rs_error *err);
/* The headers of an object, which may be absent. */
rs_status rs_s3_head(rs_s3_reply *out, rs_s3 *s3, const char *path, rs_arena *arena, rs_error *err);

#endif
