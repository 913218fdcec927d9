#include "container/array.h"

rs_status rs_array_plan(rs_file_plan *file_plan, rs_array *array, const void *data, rs_error *err) {
    if (!data)
        return rs_file_plan_reserve(&array->offset, file_plan, rs_array_bytes(array), err);
    array->offset = rs_file_plan_size(file_plan);
    rs_text_append(&file_plan->literal, data, rs_array_bytes(array));
    return rs_text_check(&file_plan->literal, err);
}
