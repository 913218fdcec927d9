#include "copies.h"

#include "family/family.h"
#include "tensor/origin.h"

#define SAMPLES 16
#define SAMPLE_BYTES 16384

/* The stored tensor that this one is a tied copy of, or NULL. */
static const rs_stored_tensor *original_of(const rs_stored_tensor *copy,
                                           const rs_stored_tensors *stored,
                                           const rs_metadata *metadata) {
    const rs_recipe *recipe = rs_layout_recipe(&metadata->layout, copy->name);
    if (!copy->file || !recipe || !recipe->is_tied || !recipe->is_optional)
        return NULL;
    RS_EACH (tensor, *stored) {
        const rs_recipe *other = rs_layout_recipe(&metadata->layout, tensor->name);
        if (tensor->file && other && !other->is_tied &&
            other->parts.items[0].param == recipe->parts.items[0].param)
            return tensor;
    }
    return NULL;
}

/* Compares evenly spread samples of two tensors of one shape, from their first bytes to the last.
 */
static rs_status compare_samples(bool *differ, const rs_stored_tensor *a, const rs_stored_tensor *b,
                                 rs_error *err) {
    uint64_t bytes = rs_shape_elements(&a->shape) * rs_dtype_size(a->dtype);
    uint64_t size = rs_min(bytes, SAMPLE_BYTES);
    char of_a[SAMPLE_BYTES];
    char of_b[SAMPLE_BYTES];
    *differ = a->dtype != b->dtype;
    for (uint64_t at = 0; at < bytes && !*differ; at += rs_max(size, (bytes - size) / SAMPLES)) {
        uint64_t from = rs_min(at, bytes - size);
        RS_TRY(rs_file_read(of_a, a->file, a->offset + from, size, err));
        RS_TRY(rs_file_read(of_b, b->file, b->offset + from, size, err));
        *differ = memcmp(of_a, of_b, size) != 0;
    }
    return RS_OK;
}

static rs_status list_untied(rs_metadata *metadata, const rs_stored_tensors *stored,
                             rs_error *err) {
    rs_json_writer json = {.arena = metadata->arena};
    json_object *names;
    rs_json_begin_array(&json, NULL);
    RS_EACH (tensor, *stored)
        if (original_of(tensor, stored, metadata) ||
            rs_model_unties(&metadata->model, tensor->name))
            rs_json_put_string(&json, NULL, tensor->name);
    rs_json_end_array(&json);
    RS_TRY(rs_json_tree(&names, &json, err));
    return rs_json_replace(&metadata->model.config, RS_UNTIED_WEIGHTS, json_object_get(names),
                           metadata->arena, err);
}

rs_status rs_untie_copies(bool *has_untied, rs_metadata *metadata, const rs_stored_tensors *stored,
                          rs_notes *notes, rs_error *err) {
    *has_untied = false;
    RS_EACH (copy, *stored) {
        const rs_stored_tensor *original = original_of(copy, stored, metadata);
        if (!original)
            continue;
        if (!rs_shape_equal(&copy->shape, &original->shape))
            return rs_arena_printf(&metadata->model.misfit, metadata->arena, err,
                                   "'%s' has shape %s, but '%s' has %s", copy->name,
                                   rs_shape_label(&copy->shape).text, original->name,
                                   rs_shape_label(&original->shape).text);
        RS_TRY(compare_samples(has_untied, copy, original, err));
        if (!*has_untied)
            continue;
        metadata->model.has_found_untied = !rs_json_get(metadata->model.config, RS_UNTIED_WEIGHTS);
        RS_TRY(list_untied(metadata, stored, err));
        return rs_note(notes, err,
                       "'%s' is not the same as '%s', so such copies are parameters of their own",
                       copy->name, original->name);
    }
    return RS_OK;
}
