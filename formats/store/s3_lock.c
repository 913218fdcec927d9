/* A lease: an object that its holder keeps rewriting, each time on condition that nobody else has.
 * Its text is "reshard lock MARK HOST PID SECONDS COUNT", with 0 seconds once it is released. */
#include "s3_commit.h"

#include "base/clock.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

#define TITLE "reshard lock "
#define RENEWALS_PER_LEASE 10
#define NANOSECONDS_BETWEEN_LOOKS 250000000

struct rs_s3_lock {
    rs_s3 *s3;
    const char *path;
    char mark[RS_S3_MARK_SIZE];
    pthread_t thread;
    pthread_mutex_t mutex; /* guards the fields below */
    pthread_cond_t is_released;
    bool stops;
    bool is_lost;
    char etag[128]; /* of the object that the next write replaces; empty if there is none */
    uint64_t count;
    double renewed_at; /* when the last write that succeeded began */
    double seen_at;    /* when the last request began that found it ours */
};

rs_status rs_s3_new_mark(char mark[RS_S3_MARK_SIZE], rs_error *err) {
    uint64_t bits[2];
    if (TEMP_FAILURE_RETRY(getrandom(bits, sizeof bits, 0)) != sizeof bits)
        return rs_fail(err, RS_EIO, "cannot get random bytes: %s", strerror(errno));
    snprintf(mark, RS_S3_MARK_SIZE, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
    return RS_OK;
}

/* Equal only for processes that see the same process ids. 0 if that is not known. */
static uint64_t host_identity(void) {
    char text[128] = "";
    FILE *boot = fopen("/proc/sys/kernel/random/boot_id", "re");
    size_t size = boot ? fread(text, 1, sizeof text / 2, boot) : 0;
    if (boot)
        fclose(boot);
    if (size == 0 || readlink("/proc/self/ns/pid", text + size, sizeof text - size - 1) <= 0)
        return 0;
    return rs_hash_name(text);
}

static bool is_lock(const rs_s3_reply *reply) {
    return reply->status == 200 && reply->body.size > strlen(TITLE) + RS_S3_MARK_SIZE &&
           rs_starts_with(reply->body.bytes, TITLE);
}

rs_status rs_s3_is_lock(bool *out, rs_s3 *s3, const char *path, rs_arena *arena, rs_error *err) {
    rs_s3_reply reply;
    RS_TRY(rs_s3_get(&reply, s3, path, arena, err));
    *out = is_lock(&reply) || reply.status == RS_HTTP_ABSENT;
    return RS_OK;
}

/* Sets is_lost if someone else has written it. The condition also fails after a write of our own
 * whose answer was lost, and then it is tried again. */
static rs_status write_lock(rs_s3_lock *lock, long seconds, rs_arena *scratch, rs_error *err) {
    double start = rs_seconds();
    for (bool is_written = false; !is_written && !lock->is_lost;) {
        const char *text;
        rs_s3_reply reply;
        RS_TRY(rs_arena_printf(&text, scratch, err, TITLE "%s %" PRIu64 " %d %ld %" PRIu64 "\n",
                               lock->mark, host_identity(), (int)getpid(), seconds, lock->count++));
        rs_s3_request request = {.method = "PUT",
                                 .action = "write",
                                 .path = lock->path,
                                 .if_match = *lock->etag ? lock->etag : NULL,
                                 .if_absent = !*lock->etag,
                                 .body = text,
                                 .size = strlen(text),
                                 .accepts_absent = true};
        RS_TRY(rs_s3_send(&reply, lock->s3, &request, scratch, err));
        is_written = reply.status == 200;
        if (!is_written) {
            RS_TRY(rs_s3_get(&reply, lock->s3, lock->path, scratch, err));
            lock->is_lost =
                !is_lock(&reply) || !rs_starts_with(reply.body.bytes + strlen(TITLE), lock->mark);
            is_written = rs_same(reply.body.bytes, text) || (strcmp(reply.etag, lock->etag) == 0);
        }
        snprintf(lock->etag, sizeof lock->etag, "%s", reply.etag);
    }
    lock->renewed_at = lock->seen_at = start;
    return RS_OK;
}

static rs_status renew(rs_s3_lock *lock, long seconds, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, write_lock(lock, seconds, &scratch, err));
    if (lock->is_lost)
        return rs_fail(err, RS_EUSAGE, "another run has taken %s, as this one was silent too long",
                       lock->path);
    return RS_OK;
}

static rs_status confirm(rs_s3_lock *lock, double since, rs_arena *scratch, rs_error *err) {
    long seconds = lock->s3->settings.timeout;
    double now = rs_seconds();
    rs_s3_reply reply;
    if (lock->is_lost || now > lock->renewed_at + (double)seconds / 2)
        return renew(lock, seconds, err);
    if (lock->seen_at > since)
        return RS_OK;
    RS_TRY(rs_s3_head(&reply, lock->s3, lock->path, scratch, err));
    if (reply.status != 200 || !rs_same(reply.etag, lock->etag))
        return renew(lock, seconds, err);
    lock->seen_at = now;
    return RS_OK;
}

rs_status rs_s3_lock_confirm(rs_s3_lock *lock, double since, rs_error *err) {
    rs_arena scratch = {0};
    pthread_mutex_lock(&lock->mutex);
    rs_status status = confirm(lock, since, &scratch, err);
    pthread_mutex_unlock(&lock->mutex);
    rs_arena_free(&scratch);
    return status;
}

static struct timespec as_timespec(double seconds) {
    time_t whole = (time_t)seconds;
    return (struct timespec){.tv_sec = whole, .tv_nsec = (long)((seconds - (double)whole) * 1e9)};
}

static void *keep_renewing(void *argument) {
    rs_s3_lock *lock = argument;
    long seconds = lock->s3->settings.timeout;
    rs_error ignored;
    pthread_mutex_lock(&lock->mutex);
    while (!lock->stops) {
        struct timespec next = as_timespec(rs_seconds() + (double)seconds / RENEWALS_PER_LEASE);
        if (pthread_cond_timedwait(&lock->is_released, &lock->mutex, &next) == ETIMEDOUT)
            renew(lock, seconds, &ignored);
    }
    pthread_mutex_unlock(&lock->mutex);
    return NULL;
}

/* Watches the lock until its holder shows that it lives, or its lease is over. A holder on this
 * host need not be waited for. Leaves in the lock the ETag of what may be written over. */
static rs_status wait_for_holder(bool *is_alive, rs_s3_lock *lock, rs_arena *scratch,
                                 rs_error *err) {
    double start = rs_seconds();
    for (;;) {
        rs_s3_reply reply;
        RS_TRY(rs_s3_get(&reply, lock->s3, lock->path, scratch, err));
        bool has_changed = *lock->etag && !(strcmp(reply.etag, lock->etag) == 0);
        snprintf(lock->etag, sizeof lock->etag, "%s", is_lock(&reply) ? reply.etag : "");
        if (!is_lock(&reply))
            return RS_OK;
        char *rest = reply.body.bytes + strlen(TITLE) + RS_S3_MARK_SIZE;
        uint64_t host = strtoull(rest, &rest, 10);
        pid_t pid = (pid_t)strtol(rest, &rest, 10);
        double lease = (double)strtol(rest, NULL, 10);
        bool is_gone =
            host != 0 && host == host_identity() && pid > 0 && kill(pid, 0) != 0 && errno == ESRCH;
        /* The server's times are in whole seconds. */
        bool is_old = reply.modified > 0 && difftime(reply.now, reply.modified) > lease + 1;
        *is_alive = has_changed && lease > 0;
        if (*is_alive || lease <= 0 || is_gone || is_old || rs_seconds() > start + lease)
            return RS_OK;
        nanosleep(&(struct timespec){.tv_nsec = NANOSECONDS_BETWEEN_LOOKS}, NULL);
    }
}

rs_status rs_s3_lock_take(rs_s3_lock **out, rs_s3 *s3, const char *path, rs_arena *arena,
                          rs_error *err) {
    rs_s3_lock *lock;
    bool is_held = false;
    *out = NULL;
    RS_NEW(lock, 1, arena, err);
    *lock = (rs_s3_lock){.s3 = s3, .path = path, .mutex = PTHREAD_MUTEX_INITIALIZER};
    RS_TRY(rs_s3_new_mark(lock->mark, err));
    RS_TRY_IN_SCRATCH(scratch, wait_for_holder(&is_held, lock, &scratch, err));
    if (!is_held)
        RS_TRY_IN_SCRATCH(scratch, write_lock(lock, s3->settings.timeout, &scratch, err));
    if (is_held || lock->is_lost)
        return RS_OK;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&lock->is_released, &monotonic);
    pthread_condattr_destroy(&monotonic);
    if (pthread_create(&lock->thread, NULL, keep_renewing, lock) != 0)
        return rs_fail(err, RS_ENOMEM, "cannot start a thread to keep %s", path);
    *out = lock;
    return RS_OK;
}

void rs_s3_lock_release(rs_s3_lock *lock, bool removes) {
    rs_error ignored;
    pthread_mutex_lock(&lock->mutex);
    lock->stops = true;
    pthread_cond_signal(&lock->is_released);
    pthread_mutex_unlock(&lock->mutex);
    pthread_join(lock->thread, NULL);
    pthread_cond_destroy(&lock->is_released);
    /* A lock that was just renewed cannot be taken before it is removed. */
    if (renew(lock, removes ? lock->s3->settings.timeout : 0, &ignored) == RS_OK && removes)
        rs_s3_delete(lock->s3, NULL, &(rs_s3_object){.path = lock->path, .etag = lock->etag}, 1,
                     &ignored);
}

static void unlock_folder(void *lock) {
    rs_s3_lock_release(lock, true);
}

/* The lock has a disk of its own, as it may outlive the caller's. */
rs_status rs_s3_lock_folder(bool *is_locked, rs_disk *disk, const char *path, rs_arena *arena,
                            rs_error *err) {
    rs_s3 *s3;
    rs_s3_lock *lock;
    RS_TRY(rs_disk_new(&disk, disk->io, arena, err));
    RS_TRY(rs_s3_of(&s3, disk, err));
    RS_TRY(rs_bucket_path_normalise(&path, path, arena, err));
    RS_TRY(rs_path_join(&path, path, ".reshard-lock", arena, err));
    RS_TRY(rs_s3_lock_take(&lock, s3, path, arena, err));
    *is_locked = lock != NULL;
    return lock ? rs_arena_defer(arena, unlock_folder, lock, err) : RS_OK;
}
