#include "comm/group.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

const char *const rs_collective_names[RS_COLLECTIVES] = {"all-reduce", "reduce", "reduce-scatter",
                                                         "broadcast", "all-gather"};

static rs_status split_alone(rs_group **out, rs_group *group, const char *name, int color,
                             rs_arena *arena, rs_error *err) {
    (void)color;
    RS_NEW(*out, 1, arena, err);
    **out = *group;
    (*out)->name = name;
    return RS_OK;
}

rs_group *rs_group_alone(void) {
    static rs_group alone = {.name = "world", .size = 1, .split = split_alone};
    return &alone;
}

rs_status rs_group_split(rs_group **out, rs_group *parent, const char *name, int color,
                         rs_arena *arena, rs_error *err) {
    RS_TRY(parent->split(out, parent, name, color, arena, err));
    (*out)->watch = parent->watch;
    RS_NEW((*out)->transfers, 2 * (size_t)(*out)->size, arena, err);
    return RS_OK;
}

static void list_runs(rs_transfer *transfers, int members, bool is_send, rs_matrix all,
                      const uint64_t *counts) {
    uint64_t first = 0;
    for (int peer = 0; peer < members; peer++) {
        uint64_t rows = counts ? counts[peer] : all.rows / members;
        transfers[peer] = (rs_transfer){
            .is_send = is_send, .peer = peer, .buffer = rs_matrix_rows(all, first, rows)};
        first += rows;
    }
}

void rs_all_to_all(rs_group *group, rs_matrix received, const uint64_t *received_rows,
                   rs_matrix sent, const uint64_t *sent_rows) {
    list_runs(group->transfers, group->size, false, received, received_rows);
    list_runs(group->transfers + group->size, group->size, true, sent, sent_rows);
    group->exchange(group, group->transfers, 2 * (size_t)group->size, true);
}

/* Clean-ups would wait for the other ranks. */
void rs_abort_job(const rs_group *group, const char *format, ...) {
    char line[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    fprintf(stderr, "reshard-train: rank %d: %s\n",
            group->world_ranks ? group->world_ranks[group->rank] : 0, line);
    if (group->abort)
        group->abort(group);
    _exit(2);
}

void rs_abort_on_timeout(const rs_group *group, const char *operation, int peer) {
    char who[32] = "the others";
    if (peer >= 0)
        snprintf(who, sizeof who, "rank %d", group->world_ranks[peer]);
    rs_abort_job(
        group,
        "waited %g s for %s in %s on the %s group, and ends the run; if that is only slow, "
        "raise --timeout",
        group->watch->timeout, who, operation, group->name);
}

int rs_count_members(rs_group *group, bool condition) {
    double count = condition;
    rs_all_reduce(group, rs_dense(&count, RS_F64, 1, 1));
    return (int)count;
}

rs_status rs_agree(rs_group *group, rs_status status, rs_error *err) {
    int failures = rs_count_members(group, status != RS_OK);
    if (failures == 0)
        return status;
    int low = 0; /* the first rank that failed lies in [low, high] */
    int high = group->size - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (rs_count_members(group, status != RS_OK && group->rank <= middle) > 0)
            high = middle;
        else
            low = middle + 1;
    }
    rs_broadcast_bytes(group, err, sizeof *err, low);
    return failures < group->size ? rs_wrap(err, "rank %d", low) : rs_error_status(err);
}

rs_status rs_broadcast_status(rs_group *group, rs_status status, rs_error *err) {
    rs_broadcast_bytes(group, &status, sizeof status, 0);
    if (status != RS_OK)
        rs_broadcast_bytes(group, err, sizeof *err, 0);
    return status;
}
