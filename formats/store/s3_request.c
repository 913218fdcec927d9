/* Signed requests over libcurl, with their retries and their errors. */
#include "s3.h"

#include "base/clock.h"
#include "base/size.h"
#include "copy/crc.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/random.h>

#define OLDEST_CURL 0x075700 /* 7.87 is the first to sign a request without hashing its body */
#define MOST_IDLE_HANDLES 128
#define LARGEST_ANSWER (256 * RS_MIB)
#define BUFFER_BYTES (256 * 1024L)
#define FIRST_PAUSE_MS 50
#define LONGEST_PAUSE_MS 10000
#define ATTEMPTS_WHEN_DOWN 3
#define MARK_HEADER "x-amz-meta-reshard"

/* ---- The library. It needs some thirty others, so it is loaded only when a bucket is used. ----
 */

#define CURL_FUNCTIONS(X)                                                                          \
    X(global_init)                                                                                 \
    X(version_info)                                                                                \
    X(getdate)                                                                                     \
    X(easy_init)                                                                                   \
    X(easy_cleanup)                                                                                \
    X(easy_reset) X(easy_setopt) X(easy_perform) X(easy_strerror) X(slist_append) X(slist_free_all)

static struct {
#define DECLARE(name) __typeof__(curl_##name) *(name);
    CURL_FUNCTIONS(DECLARE)
#undef DECLARE
    rs_error failure; /* of loading it */
    atomic_bool has_connected;
    pthread_mutex_t lock;
    CURL *idle[MOST_IDLE_HANDLES]; /* each keeps its connection */
    size_t idle_count;
} curl = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* The connections stay the parent's. */
static void after_fork(void) {
    pthread_mutex_init(&curl.lock, NULL);
    curl.idle_count = 0;
}

static void load_curl(void) {
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    library = library ? library : dlopen("libcurl-gnutls.so.4", RTLD_NOW | RTLD_LOCAL);
    bool is_whole = library != NULL;
#define FIND(name) is_whole = is_whole && (*(void **)&curl.name = dlsym(library, "curl_" #name));
    CURL_FUNCTIONS(FIND)
#undef FIND
    if (!is_whole || curl.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        rs_error_set(&curl.failure, RS_EUNSUPPORTED,
                     "s3:// needs libcurl, which could not be loaded; install libcurl4");
    else if (curl.version_info(CURLVERSION_NOW)->version_num < OLDEST_CURL)
        rs_error_set(&curl.failure, RS_EUNSUPPORTED,
                     "s3:// needs libcurl 7.87 or later, and this is %s; put the folder of a newer "
                     "libcurl.so.4, such as conda's, on LD_LIBRARY_PATH",
                     curl.version_info(CURLVERSION_NOW)->version);
    pthread_atfork(NULL, NULL, after_fork);
}

static CURL *take_handle(void) {
    pthread_mutex_lock(&curl.lock);
    CURL *handle = curl.idle_count > 0 ? curl.idle[--curl.idle_count] : NULL;
    pthread_mutex_unlock(&curl.lock);
    return handle ? handle : curl.easy_init();
}

static void return_handle(CURL *handle) {
    curl.easy_reset(handle);
    pthread_mutex_lock(&curl.lock);
    bool is_kept = curl.idle_count < MOST_IDLE_HANDLES;
    if (is_kept)
        curl.idle[curl.idle_count++] = handle;
    pthread_mutex_unlock(&curl.lock);
    if (!is_kept)
        curl.easy_cleanup(handle);
}

static void free_s3(void *resource) {
    rs_s3 *s3 = resource;
    pthread_mutex_destroy(&s3->lock);
    pthread_cond_destroy(&s3->has_listed);
    rs_arena_free(&s3->arena);
}

static rs_status new_s3(rs_disk *disk, rs_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    rs_s3 *s3;
    RS_NEW(s3, 1, &disk->arena, err);
    RS_TRY(rs_s3_read_settings(&s3->settings, &disk->arena, err));
    pthread_once(&once, load_curl);
    if (curl.failure.status != RS_OK)
        return (*err = curl.failure).status;
    pthread_mutex_init(&s3->lock, NULL);
    pthread_cond_init(&s3->has_listed, NULL);
    RS_TRY(rs_arena_defer(&disk->arena, free_s3, s3, err));
    disk->s3 = s3;
    return RS_OK;
}

rs_status rs_s3_of(rs_s3 **out, rs_disk *disk, rs_error *err) {
    pthread_mutex_lock(&disk->lock);
    rs_status status = disk->s3 ? RS_OK : new_s3(disk, err);
    *out = disk->s3;
    pthread_mutex_unlock(&disk->lock);
    return status;
}

/* ---- One attempt. ---- */

typedef struct attempt {
    const rs_s3_settings *settings;
    const rs_s3_request *request;
    rs_s3_credentials credentials;
    rs_arena *arena;
    rs_s3_reply reply;
    const char *region; /* of the bucket, if the server names it */
    uint64_t sent;      /* bytes of the request's body */
    bool has_data;      /* some has arrived */
    uint64_t position;  /* in the object, of the next byte to arrive */
    int sendings;
    CURLcode result;
    char reason[CURL_ERROR_SIZE];
} attempt;

static bool is_success(long status) {
    return status >= 200 && status < 300;
}

/* Some servers leave out an ETag's quotes in a listing, or in a header. */
static bool is_same_etag(const char *a, const char *b) {
    a += *a == '"';
    b += *b == '"';
    size_t length = strcspn(a, "\"");
    return length == strcspn(b, "\"") && strncmp(a, b, length) == 0;
}

/* Whether data arrives from another version than we asked for, as a server may ignore If-Match. */
static bool is_other_version(const attempt *a) {
    return a->request->range && is_success(a->reply.status) && *a->reply.etag &&
           !is_same_etag(a->reply.etag, a->request->if_match);
}

static size_t on_header(char *bytes, size_t one, size_t size, void *state) {
    attempt *a = state;
    const char *line;
    rs_error ignored;
    int length = (int)(one * size);
    while (length > 0 && strchr(" \r\n", bytes[length - 1]))
        length--;
    if (rs_arena_printf(&line, a->arena, &ignored, "%.*s", length, bytes) != RS_OK)
        return 0;
    const char *value = line + strcspn(line, ": ");
    value += strspn(value, ": ");
#define IS(name) (strncasecmp(line, name ":", strlen(name ":")) == 0)
    if (rs_starts_with(line, "HTTP/"))
        a->reply.status = strtol(value, NULL, 10);
    else if (IS("etag"))
        a->reply.etag = value;
    else if (IS(MARK_HEADER))
        a->reply.mark = value;
    else if (IS("x-amz-bucket-region"))
        a->region = value;
    else if (IS("content-length"))
        a->reply.size = strtoull(value, NULL, 10);
    else if (IS("content-range") && rs_starts_with(value, "bytes "))
        a->position = strtoull(value + strlen("bytes "), NULL, 10);
    else if (IS("last-modified"))
        a->reply.modified = curl.getdate(value, NULL);
    else if (IS("date"))
        a->reply.now = curl.getdate(value, NULL);
#undef IS
    return size;
}

/* A server may ignore the range that was asked for, so bytes outside it are dropped. */
static size_t on_body(char *bytes, size_t one, size_t size, void *state) {
    attempt *a = state;
    const rs_s3_range *range = a->request->range;
    if (!range || !is_success(a->reply.status)) {
        rs_text_append(&a->reply.body, bytes, one * size);
        return a->reply.body.failed || a->reply.body.size > LARGEST_ANSWER ? 0 : size;
    }
    if (is_other_version(a) || (!a->has_data && a->position > range->offset))
        return 0;
    a->has_data = true;
    uint64_t from = rs_max(range->offset, a->position);
    uint64_t to = rs_min(range->offset + range->size, a->position + size);
    if (from < to)
        memcpy(range->bytes + (from - range->offset), bytes + (from - a->position), to - from);
    a->position += size;
    return size;
}

static size_t on_upload(char *bytes, size_t one, size_t room, void *state) {
    attempt *a = state;
    size_t size = rs_min(one * room, a->request->size - a->sent);
    if (size > 0)
        memcpy(bytes, (const char *)a->request->body + a->sent, size);
    a->sent += size;
    return size;
}

/* libcurl begins again when it finds that a kept connection was closed. */
static int on_rewind(void *state, curl_off_t offset, int origin) {
    ((attempt *)state)->sent = offset;
    return origin == SEEK_SET ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_FAIL;
}

/* Called before each sending, which libcurl also repeats by itself in that case. */
static int on_send(void *state, const char *server, const char *client, int server_port,
                   int client_port) {
    attempt *a = state;
    (void)server, (void)client, (void)server_port, (void)client_port;
    a->sendings++;
    return CURL_PREREQFUNC_OK;
}

static void add_checksum(rs_text *headers, const void *bytes, uint64_t size) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint64_t bits = (uint64_t)rs_crc32(size > 0 ? bytes : "", size) << 4;
    rs_text_printf(headers, "x-amz-checksum-crc32: ");
    for (int shift = 30; shift >= 0; shift -= 6)
        rs_text_append(headers, &digits[bits >> shift & 63], 1);
    rs_text_printf(headers, "==\n");
}

/* One to a line. libcurl missorts a name that begins with another, so none may. */
static void write_headers(rs_text *headers, const attempt *a) {
    const rs_s3_request *r = a->request;
    rs_text_printf(headers, "x-amz-content-sha256: UNSIGNED-PAYLOAD\n");
    if (a->credentials.key && a->credentials.token)
        rs_text_printf(headers, "x-amz-security-token: %s\n", a->credentials.token);
    if (r->if_match)
        rs_text_printf(headers, "if-match: %.*s\n", (int)strcspn(r->if_match, "\r\n"), r->if_match);
    if (r->if_absent)
        rs_text_printf(headers, "if-none-match: *\n");
    if (r->mark)
        rs_text_printf(headers, MARK_HEADER ": %.*s\n", (int)strcspn(r->mark, "\r\n"), r->mark);
    if (r->header)
        rs_text_printf(headers, "%s\n", r->header);
    if (r->range)
        rs_text_printf(headers, "range: bytes=%" PRIu64 "-%" PRIu64 "\n", r->range->offset,
                       r->range->offset + r->range->size - 1);
    if (rs_same(r->method, "PUT"))
        add_checksum(headers, r->body, r->size);
}

/* Redirects are not followed, so credentials reach only the endpoint. */
static void set_options(CURL *handle, attempt *a, const char *signer) {
    const rs_s3_request *r = a->request;
    curl.easy_setopt(handle, CURLOPT_PATH_AS_IS, 1L);
    curl.easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl.easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl.easy_setopt(handle, CURLOPT_USERAGENT, "reshard");
    curl.easy_setopt(handle, CURLOPT_ERRORBUFFER, a->reason);
    curl.easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, a->settings->timeout);
    curl.easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl.easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, a->settings->timeout);
    curl.easy_setopt(handle, CURLOPT_BUFFERSIZE, BUFFER_BYTES);
    curl.easy_setopt(handle, CURLOPT_PREREQFUNCTION, on_send);
    curl.easy_setopt(handle, CURLOPT_PREREQDATA, a);
    curl.easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    curl.easy_setopt(handle, CURLOPT_HEADERDATA, a);
    curl.easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl.easy_setopt(handle, CURLOPT_WRITEDATA, a);
    if (a->settings->ca_bundle) {
        curl.easy_setopt(handle, CURLOPT_CAINFO, a->settings->ca_bundle);
        curl.easy_setopt(handle, CURLOPT_CAPATH, NULL);
    }
    if (a->credentials.key) {
        curl.easy_setopt(handle, CURLOPT_AWS_SIGV4, signer);
        curl.easy_setopt(handle, CURLOPT_USERNAME, a->credentials.key);
        curl.easy_setopt(handle, CURLOPT_PASSWORD, a->credentials.secret);
    }
    if (rs_same(r->method, "PUT") || rs_same(r->method, "POST")) {
        curl.easy_setopt(handle, CURLOPT_UPLOAD, 1L);
        curl.easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, BUFFER_BYTES);
        curl.easy_setopt(handle, CURLOPT_INFILESIZE_LARGE, (curl_off_t)r->size);
        curl.easy_setopt(handle, CURLOPT_EXPECT_100_TIMEOUT_MS, 0L); /* saves a round trip */
        curl.easy_setopt(handle, CURLOPT_READFUNCTION, on_upload);
        curl.easy_setopt(handle, CURLOPT_READDATA, a);
        curl.easy_setopt(handle, CURLOPT_SEEKFUNCTION, on_rewind);
        curl.easy_setopt(handle, CURLOPT_SEEKDATA, a);
    }
    if (rs_same(r->method, "HEAD"))
        curl.easy_setopt(handle, CURLOPT_NOBODY, 1L);
    curl.easy_setopt(handle, CURLOPT_CUSTOMREQUEST, r->method);
}

static rs_status perform(attempt *a, const char *url, rs_error *err) {
    rs_text text = {.arena = a->arena};
    struct curl_slist *headers = NULL;
    const char *signer;
    write_headers(&text, a);
    RS_TRY(rs_text_check(&text, err));
    RS_TRY(rs_arena_printf(&signer, a->arena, err, "aws:amz:%s:s3", a->settings->region));
    for (char *rest = text.bytes; *rest;) {
        struct curl_slist *longer = curl.slist_append(headers, strsep(&rest, "\n"));
        if (!longer) {
            curl.slist_free_all(headers);
            return rs_out_of_memory(err);
        }
        headers = longer;
    }
    CURL *handle = take_handle();
    if (handle) {
        curl.easy_setopt(handle, CURLOPT_URL, url);
        curl.easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
        set_options(handle, a, signer);
        a->result = curl.easy_perform(handle);
        return_handle(handle);
    }
    curl.slist_free_all(headers);
    if (!handle || a->result == CURLE_OUT_OF_MEMORY || a->reply.body.failed)
        return rs_out_of_memory(err);
    if (a->reply.body.size > 0 && (a->request->answer || !is_success(a->reply.status)))
        a->reply.xml = rs_xml_parse(a->reply.body.bytes, a->reply.body.size, a->arena);
    return RS_OK;
}

/* ---- Its outcome. ---- */

static const char *code_of(const attempt *a) {
    return a->reply.xml && rs_same(a->reply.xml->name, "Error") ? rs_xml_text(a->reply.xml, "Code")
                                                                : "";
}

static bool has_expired(const attempt *a) {
    if (rs_same(a->request->method, "HEAD")) /* it may have: that answer has no body to say */
        return a->reply.status == 400 && !a->reply.was_repeated;
    return rs_matches_any("ExpiredToken TokenRefreshRequired InvalidToken", code_of(a), 0);
}

static bool is_unreached(const attempt *a) {
    return a->result == CURLE_COULDNT_CONNECT || a->result == CURLE_COULDNT_RESOLVE_HOST ||
           a->result == CURLE_SSL_CONNECT_ERROR;
}

static bool may_pass(const attempt *a) {
    long status = a->reply.status;
    if (a->result == CURLE_PEER_FAILED_VERIFICATION || a->result == CURLE_SSL_CACERT_BADFILE ||
        a->result == CURLE_URL_MALFORMAT || a->result == CURLE_UNSUPPORTED_PROTOCOL)
        return false;
    return a->result != CURLE_OK || is_success(status) || status == 408 || status == 429 ||
           (status >= 500 && status != RS_HTTP_NOT_IMPLEMENTED) ||
           (has_expired(a) && (a->settings->process || !*code_of(a))) ||
           rs_matches_any("RequestTimeout SlowDown Throttling* BadDigest IncompleteBody "
                          "XAmzContentChecksumMismatch OperationAborted ConditionalRequestConflict",
                          code_of(a), 0);
}

/* Whether the caller gets the reply. An answer with status 200 may yet be an error, or cut short.
 */
static bool is_answered(attempt *a) {
    const rs_s3_request *r = a->request;
    rs_s3_reply *reply = &a->reply;
    if (is_other_version(a) || rs_same(code_of(a), "PreconditionFailed"))
        reply->status = RS_HTTP_CONDITION_FAILED;
    if (reply->status == RS_HTTP_CONDITION_FAILED)
        return r->if_match || r->if_absent;
    if (a->result != CURLE_OK)
        return false;
    if (reply->status == RS_HTTP_NOT_IMPLEMENTED && r->if_match && rs_same(r->method, "DELETE"))
        return true;
    if (reply->status == RS_HTTP_ABSENT)
        return r->accepts_absent && !rs_same(code_of(a), "NoSuchBucket");
    if (!is_success(reply->status))
        return r->accepts_denied && !may_pass(a);
    reply->status = 200;
    if (r->range)
        return a->has_data && a->position >= r->range->offset + r->range->size;
    return !r->answer || (reply->xml && rs_same(reply->xml->name, r->answer));
}

/* A server's message may quote the request, so it is left out if it holds a secret. */
static void append_answer(const attempt *a, rs_error *err) {
    const rs_s3_credentials *c = &a->credentials;
    const char *message = rs_xml_text(a->reply.xml, "Message");
    rs_error_append(err, "the server answers %ld", a->reply.status);
    if (*code_of(a))
        rs_error_append(err, " %.60s", code_of(a));
    else if (is_success(a->reply.status))
        rs_error_append(err, ", but not with what was asked for");
    if (*message && !(c->secret && strstr(message, c->secret)) &&
        !(c->token && strstr(message, c->token)))
        rs_error_append(err, " (%.300s)", message);
}

static rs_status explain(const attempt *a, long attempts, rs_error *err) {
    const rs_s3_settings *settings = a->settings;
    const char *region = a->region ? a->region : rs_xml_text(a->reply.xml, "Region");
    long status = a->reply.status;
    rs_error_set(err, rs_same(code_of(a), "NoSuchBucket") ? RS_EUSAGE : RS_EIO,
                 "cannot %s %s: ", a->request->action, a->request->path);
    if (a->result != CURLE_OK)
        rs_error_append(err, "%s", *a->reason ? a->reason : curl.easy_strerror(a->result));
    else
        append_answer(a, err);
    if (attempts > 1)
        rs_error_append(err, ", after %ld attempts", attempts);
    if (a->result == CURLE_PEER_FAILED_VERIFICATION)
        return rs_advise(err, "; AWS_CA_BUNDLE may name a file with the server's authority");
    if (is_unreached(a))
        return rs_advise(err, "; check the network, and AWS_ENDPOINT_URL");
    if (*region && !rs_same(region, settings->region) && status >= 300 && status < 500)
        return rs_advise(err, "; the bucket is in region %.40s, not %s, so set AWS_REGION=%.40s",
                         region, settings->region, region);
    if (status >= 300 && status < 400)
        return rs_advise(err, "; redirects are not followed, so check AWS_REGION and "
                              "AWS_ENDPOINT_URL");
    if (status == RS_HTTP_DENIED && !a->credentials.key)
        return rs_advise(err, "; no credentials were found. Set AWS_ACCESS_KEY_ID and "
                              "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. For a machine's or a pod's "
                              "role, run first: eval \"$(aws configure export-credentials --format "
                              "env)\"");
    if (has_expired(a) && !settings->process)
        return rs_advise(err, "; renew the credentials, or give the profile a credential_process");
    if (status == RS_HTTP_DENIED)
        return rs_advise(err, "; the credentials came from %s", settings->origin);
    return rs_error_status(err);
}

/* Chance keeps many threads from coming back together. */
static void pause_after(long attempts) {
    uint16_t chance = 0;
    uint64_t most = rs_min((uint64_t)FIRST_PAUSE_MS << rs_min(attempts - 1, 16), LONGEST_PAUSE_MS);
    if (getrandom(&chance, sizeof chance, GRND_NONBLOCK) < 0)
        chance = 0;
    uint64_t ms = most - most * chance / (2 * (uint64_t)UINT16_MAX);
    nanosleep(
        &(struct timespec){.tv_sec = (time_t)(ms / 1000), .tv_nsec = (long)(ms % 1000) * 1000000},
        NULL);
}

rs_status rs_s3_send(rs_s3_reply *out, rs_s3 *s3, const rs_s3_request *request, rs_arena *arena,
                     rs_error *err) {
    rs_text url = {.arena = arena};
    const char *path = request->path;
    const char *refused = NULL;
    double failed_at = 0;
    if (request->is_for_bucket)
        RS_TRY(rs_arena_printf(&path, arena, err, "%.*s", (int)(rs_s3_key(path) - path), path));
    RS_TRY(rs_s3_url(&url, &s3->settings, path, err));
    if (request->query)
        rs_text_printf(&url, "?%s", request->query);
    RS_TRY(rs_text_check(&url, err));
    for (long attempts = 1;; attempts++) {
        attempt a = {
            .settings = &s3->settings,
            .request = request,
            .arena = arena,
            .reply = {
                .was_repeated = attempts > 1, .etag = "", .mark = "", .body = {.arena = arena}}};
        RS_TRY(rs_s3_current_credentials(&a.credentials, a.settings, refused, arena, err));
        if (request->lock) /* it may have been lost in whatever made the last attempt fail */
            RS_TRY(rs_s3_lock_confirm(request->lock, failed_at, err));
        if (request->if_match && rs_same(request->method, "PUT")) {
            /* MinIO takes that condition as met where the object is gone. */
            RS_TRY(rs_s3_head(out, s3, request->path, arena, err));
            if (out->status == RS_HTTP_ABSENT)
                return RS_OK;
        }
        RS_TRY(perform(&a, url.bytes, err));
        if (!is_unreached(&a))
            curl.has_connected = true;
        if (is_answered(&a)) {
            s3->is_down = false;
            *out = a.reply;
            out->was_repeated |= a.sendings > 1;
            return RS_OK;
        }
        if (!may_pass(&a))
            return explain(&a, attempts, err);
        /* A mistyped endpoint, or cleaning up after an outage, should not take minutes. */
        bool is_hopeless = s3->is_down || !curl.has_connected;
        if (attempts >= s3->settings.attempts || (is_hopeless && attempts >= ATTEMPTS_WHEN_DOWN)) {
            s3->is_down = true;
            return explain(&a, attempts, err);
        }
        refused = has_expired(&a) ? a.credentials.key : NULL;
        failed_at = rs_seconds();
        pause_after(attempts);
    }
}

rs_status rs_s3_fail_overwritten(const char *path, rs_error *err) {
    return rs_fail(err, RS_EUSAGE,
                   "another program has written %s meanwhile; wait for it, or write elsewhere",
                   path);
}
