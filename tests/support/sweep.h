/* Runs a job that writes a checkpoint again and again on a disk in memory, with a fault at its 1st,
 * 2nd, 3rd... call or allocation, until a run sees none, or at a seeded sample of
 * them. Results are compared byte for byte with
 * those of an undisturbed run. A program that includes this is linked with --wrap=calloc. */
#ifndef RS_TESTS_SWEEP_H
#define RS_TESTS_SWEEP_H

#include "copy/matrix.h"
#include "support/memory_disk.h"
#include "support/scratch.h"

#include <stdatomic.h>

typedef struct sweep {
    const char *name;
    memory_disk *start; /* each run gets a copy */
    rs_status (*job)(memory_disk *disk, void *state, rs_error *err);
    void *state;
    const char *source; /* must stay as it is */
    const char *target;
    bool prunes_source; /* except that it goes, once the target is there */
    int samples;        /* faults to try of each kind that is not swept completely */
    /* Set by sweep_begin. */
    long calls; /* of an undisturbed run, as are the next */
    long allocations;
    /* Digests, of which `old_target` is 0 if there is none. */
    uint64_t whole_start;
    uint64_t whole_end;
    uint64_t intact_source;
    uint64_t old_target;
    uint64_t new_target;
    long stride; /* the current sweep tries one point in so many */
    uint64_t seed;
    char trial[96]; /* what is being tried, for messages */
} sweep;

#define sweep_require(w, condition, promise, err)                                                  \
    require(condition, "%s, %s: broken: %s (%s)", (w)->name, (w)->trial, promise, (err)->message)

static inline bool is_exhaustive(void) {
    return getenv("RESHARD_LARGE") != NULL;
}

/* The linker sends our own calls of calloc here, which is how arenas get memory. */
static atomic_long sweep_allocations_left = -1;

void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size) {
    return sweep_allocations_left-- == 0 ? NULL : __real_calloc(count, size);
}

/* The fault point after `point`, counting from 1: a seeded choice from the next `stride` points. */
static inline long sweep_next(const sweep *w, long point) {
    long start = (point + w->stride - 1) / w->stride * w->stride;
    return start + 1 + (long)(rs_mix(w->seed + start) % w->stride);
}

/* A sweep in which few faults took effect has tested nothing. */
static inline void sweep_require_effect(const sweep *w, long effects, long least_if_complete) {
    require(effects >= (w->stride > 1 ? 1 : least_if_complete),
            "%s, %s: only %ld faults took effect", w->name, w->trial, effects);
}

static inline uint64_t sweep_digest_beside(const sweep *w, const memory_disk *disk,
                                           const char *suffix) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s", w->target, suffix);
    return memory_digest(disk, path);
}

/* Gives the disk as an undisturbed run leaves it, for the caller to judge and free. */
static inline memory_disk *sweep_begin(sweep *w) {
    rs_error err;
    memory_disk *disk = memory_disk_new(w->start);
    sweep_allocations_left = -1;
    require(w->job(disk, w->state, &err) == RS_OK, "%s: %s", w->name, err.message);
    w->allocations = -1 - sweep_allocations_left;
    w->calls = disk->calls;
    require(sweep_digest_beside(w, disk, ".partial") == 0, "%s: DST.partial is left", w->name);
    w->whole_start = memory_digest(w->start, "/");
    w->whole_end = memory_digest(disk, "/");
    w->intact_source = memory_digest(w->start, w->source);
    w->old_target = memory_digest(w->start, w->target);
    w->new_target = memory_digest(disk, w->target);
    require(w->intact_source && w->new_target && w->new_target != w->old_target,
            "%s: the job changes nothing", w->name);
    return disk;
}

/* Only a death between two renames may leave the old checkpoint out of its place. */
static inline void sweep_check_state(const sweep *w, const memory_disk *disk, bool has_died,
                                     const rs_error *outcome) {
    uint64_t source = memory_digest(disk, w->source);
    uint64_t target = memory_digest(disk, w->target);
    bool is_new = target == w->new_target;
    if (target == 0 && has_died && disk->cannot_exchange)
        target = sweep_digest_beside(w, disk, ".partial/old");
    sweep_require(w, source == w->intact_source || (w->prunes_source && is_new && source == 0),
                  "the source is intact", outcome);
    sweep_require(w, is_new || target == w->old_target, "the target is old or complete", outcome);
    sweep_require(w, is_new || outcome->status != RS_OK, "success means complete", outcome);
    sweep_require(w, disk->open_count == 0, "all files are closed", outcome);
}

/* Frees the disk. From the state at the start, another run is known to succeed. */
static inline void sweep_run_again(const sweep *w, memory_disk *disk) {
    rs_error err = {0};
    disk->fault = (memory_fault){0};
    if (memory_digest(disk, "/") != w->whole_start) {
        sweep_require(w, w->job(disk, w->state, &err) == RS_OK, "running again succeeds", &err);
        sweep_require(w, memory_digest(disk, w->target) == w->new_target,
                      "running again gives the same bytes", &err);
        sweep_require(w, sweep_digest_beside(w, disk, ".partial") == 0,
                      "running again leaves nothing beside the target", &err);
    }
    memory_disk_free(disk);
}

static inline memory_disk *sweep_run(rs_error *outcome, const sweep *w, memory_fault fault) {
    memory_disk *disk = memory_disk_new(w->start);
    disk->fault = fault;
    outcome->status = w->job(disk, w->state, outcome);
    if (outcome->status == RS_OK)
        *outcome = (rs_error){.status = RS_OK, .message = "it succeeded"};
    return disk;
}

/* Frees the disk. A run that fails before its commit must take away all that it wrote, or say that
 * it is kept. */
static inline void sweep_check_survivor(const sweep *w, memory_disk *disk,
                                        const rs_error *outcome) {
    sweep_check_state(w, disk, false, outcome);
    bool is_kept = strstr(outcome->message, "work is kept") != NULL;
    sweep_require(w,
                  memory_digest(disk, w->target) == w->new_target ||
                      (sweep_digest_beside(w, disk, ".partial/new") != 0) == is_kept,
                  "a failed run frees its space, or says that it keeps its work", outcome);
    sweep_require(w, !is_kept || sweep_digest_beside(w, disk, ".partial/journal") != 0,
                  "work is kept only with its journal", outcome);
    if (memory_digest(disk, "/") == w->whole_end)
        memory_disk_free(disk);
    else
        sweep_run_again(w, disk);
}

/* Each call fails once. `error` 0 makes it short, which like EINTR must do no harm at all. */
static inline void sweep_calls(sweep *w, int error) {
    bool is_harmless = error == 0 || error == EINTR;
    long failures = 0;
    for (long call = sweep_next(w, 0), calls = call; calls > 0; call = sweep_next(w, call)) {
        rs_error outcome;
        snprintf(w->trial, sizeof w->trial, "error %d at call %ld", error, call);
        memory_disk *disk =
            sweep_run(&outcome, w, (memory_fault){.call = call, .error = error, .persists = false});
        calls = disk->calls < call ? 0 : call;
        failures += outcome.status != RS_OK;
        sweep_require(w, outcome.status == RS_OK || !is_harmless, "the call is repeated", &outcome);
        sweep_require(w,
                      outcome.status == RS_OK ||
                          (outcome.status == RS_EIO && strstr(outcome.message, strerror(error)) &&
                           strstr(outcome.message, " /")),
                      "the error names a path and the cause", &outcome);
        sweep_check_survivor(w, disk, &outcome);
    }
    if (!is_harmless)
        sweep_require_effect(w, failures, 21);
}

/* The process dies at each call, and then the machine does or does not lose what was not synced.
 * Most calls change nothing, and a state like the last is not run from again. */
static inline void sweep_power_cuts(sweep *w) {
    uint64_t previous[LOSES_BOTH + 1] = {0};
    long states = 0;
    for (long call = sweep_next(w, 0), calls = call; calls > 0; call = sweep_next(w, call)) {
        rs_error outcome;
        memory_disk *dead =
            sweep_run(&outcome, w, (memory_fault){.call = call, .error = EIO, .persists = true});
        calls = dead->calls < call ? 0 : call;
        for (memory_loss loss = LOSES_NOTHING; loss <= LOSES_BOTH; loss++) {
            snprintf(w->trial, sizeof w->trial, "loss %d at call %ld", loss, call);
            memory_disk *disk = memory_disk_new(dead);
            memory_disk_cut_power(disk, loss);
            sweep_check_state(w, disk, true, &outcome);
            uint64_t state = memory_digest(disk, "/");
            states += state != previous[loss];
            if (state != previous[loss])
                sweep_run_again(w, disk);
            else
                memory_disk_free(disk);
            previous[loss] = state;
        }
        memory_disk_free(dead);
    }
    sweep_require_effect(w, states, 21);
}

/* Under AddressSanitizer every request of an arena is an allocation, and leaks are found too. There
 * are thousands then, so the steps grow unless the sweep is exhaustive. */
static inline void sweep_allocations(sweep *w) {
    long failures = 0;
    for (long point = sweep_next(w, 0), left = -1; left < 0;
         point = sweep_next(w, point + (is_exhaustive() ? 0 : point / 20))) {
        rs_error outcome;
        snprintf(w->trial, sizeof w->trial, "allocation %ld", point);
        sweep_allocations_left = point - 1;
        memory_disk *disk = sweep_run(&outcome, w, (memory_fault){0});
        left = atomic_exchange(&sweep_allocations_left, -1);
        failures += outcome.status != RS_OK;
        sweep_require(w,
                      outcome.status == RS_OK ||
                          (outcome.status == RS_ENOMEM && strstr(outcome.message, "out of memory")),
                      "the error names the cause", &outcome);
        sweep_check_survivor(w, disk, &outcome);
    }
    sweep_require_effect(w, failures, 6);
}

typedef enum sweep_kinds {
    SWEEP_EIO = 1,
    SWEEP_ENOSPC = 2,
    SWEEP_SHORT = 4,
    SWEEP_EINTR = 8,
    SWEEP_POWER = 16,
    SWEEP_MEMORY = 32,
    SWEEP_ALL = 63,
} sweep_kinds;

/* Prepares the sweep of one kind. Returns false if it is to be left out. */
static inline bool sweep_choose(sweep *w, sweep_kinds kind, unsigned complete_kinds) {
    bool is_complete = is_exhaustive() || (complete_kinds & kind);
    long points = kind == SWEEP_MEMORY ? w->allocations : w->calls;
    w->seed = rs_mix(rs_crc32(w->name, strlen(w->name)) + kind);
    w->stride = is_complete || w->samples == 0 ? 1 : points / w->samples + 1;
    return is_complete || w->samples > 0;
}

/* Sweeps those kinds completely, or all kinds if RESHARD_LARGE is set, and samples the others. */
static inline void sweep_through(sweep *w, unsigned complete_kinds) {
    static const int errors[] = {EIO, ENOSPC, 0, EINTR};
    for (size_t i = 0; i < RS_COUNT(errors); i++)
        if (sweep_choose(w, 1U << i, complete_kinds))
            sweep_calls(w, errors[i]);
    if (sweep_choose(w, SWEEP_POWER, complete_kinds))
        sweep_power_cuts(w);
    if (sweep_choose(w, SWEEP_MEMORY, complete_kinds))
        sweep_allocations(w);
}

#endif
