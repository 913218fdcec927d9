#include "container/array.h"

rs_status rs_array_draft(rs_draft *draft, rs_array *array, const void *data, rs_error *err) {
    if (!data)
        return rs_draft_reserve(&array->offset, draft, rs_array_bytes(array), err);
    array->offset = rs_draft_size(draft);
    rs_text_append(&draft->literal, data, rs_array_bytes(array));
    return rs_text_check(&draft->literal, err);
}
