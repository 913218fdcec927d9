#include "comm/group.h"

static rs_status split_alone(rs_group **out, rs_group *group, const char *name, int colour,
                             rs_arena *arena, rs_error *err) {
    (void)colour;
    RS_NEW(*out, 1, arena, err);
    **out = *group;
    (*out)->name = name;
    return RS_OK;
}

rs_group *rs_group_alone(void) {
    static rs_group alone = {.name = "world", .size = 1, .split = split_alone};
    return &alone;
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

rs_status rs_follow_first(rs_group *group, rs_status status, rs_error *err) {
    rs_broadcast_bytes(group, &status, sizeof status, 0);
    if (status != RS_OK)
        rs_broadcast_bytes(group, err, sizeof *err, 0);
    return status;
}
