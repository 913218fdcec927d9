#include "base/size.h"

#include "base/error.h"

#include <stdio.h>
#include <string.h>

bool rs_shape_push(rs_shape *shape, uint64_t dim) {
    uint64_t elements = rs_max(dim, 1);
    for (int axis = 0; axis < shape->ndim; axis++)
        if (!rs_mul_u64(&elements, elements, rs_max(shape->dims[axis], 1)))
            return false;
    if (shape->ndim == RS_MAX_DIMS || elements > RS_MAX_ELEMENTS)
        return false;
    shape->dims[shape->ndim++] = dim;
    return true;
}

uint64_t rs_shape_elements(const rs_shape *shape) {
    uint64_t elements = 1;
    for (int axis = 0; axis < shape->ndim; axis++)
        elements *= shape->dims[axis];
    return elements;
}

bool rs_shape_equal(const rs_shape *a, const rs_shape *b) {
    return a->ndim == b->ndim && memcmp(a->dims, b->dims, a->ndim * sizeof a->dims[0]) == 0;
}

rs_label rs_shape_label(const rs_shape *shape) {
    rs_label label = {.text = "["};
    size_t used = 1;
    for (int axis = 0; axis < shape->ndim; axis++)
        used += snprintf(label.text + used, sizeof label.text - used, "%s%" PRIu64,
                         axis ? ", " : "", shape->dims[axis]);
    label.text[used] = ']';
    return label;
}

rs_label rs_bytes_label(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < RS_COUNT(units); unit++)
        amount /= 1024;
    rs_label label;
    snprintf(label.text, sizeof label.text, "%.*f %s", unit ? 1 : 0, amount, units[unit]);
    return label;
}
