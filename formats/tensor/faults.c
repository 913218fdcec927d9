#include "tensor/faults.h"

#include "base/text.h"

static rs_status list(rs_faults *faults, const char *message, rs_error *err) {
    if (faults->listed.count == RS_MOST_LISTED_FAULTS) {
        faults->unlisted++;
        return RS_OK;
    }
    RS_EACH (known, faults->listed)
        if (rs_same(*known, message))
            return RS_OK;
    const char *copy;
    RS_TRY(rs_arena_printf(&copy, &faults->arena, err, "%s", message));
    RS_PUSH(faults->listed, copy, &faults->arena, err);
    return RS_OK;
}

rs_status rs_tolerate(rs_faults *faults, rs_status status, rs_error *err) {
    if (!faults || status != RS_ECORRUPT)
        return status;
    pthread_mutex_lock(&faults->lock);
    status = list(faults, err->message, err);
    pthread_mutex_unlock(&faults->lock);
    return status;
}

rs_status rs_stop_at_faults(rs_faults *faults, rs_error *err) {
    if (!faults || faults->listed.count == 0)
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT, "%s", faults->listed.items[faults->listed.count - 1]);
}
