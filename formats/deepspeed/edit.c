/* Writing the dicts of a source's tree again, with the changes that the target requires. Without a
 * tree, the same changes make each dict from nothing. */
#include "write.h"

#define VERSION "0.20.3" /* whose layout a new tree has */

rs_zero_file rs_zero_begin_file(const rs_zero_writer *w, size_t file, int rank,
                                const rs_torch_archive *source, rs_arena *scratch) {
    static const rs_torch_archive none;
    return (rs_zero_file){.w = w,
                          .out = rs_torch_begin(w->target, file, scratch),
                          .source = source ? source : &none,
                          .rank = rank,
                          .err = w->err};
}

rs_status rs_zero_copy(rs_zero_file *file, const rs_py *value) {
    return rs_torch_copy(&file->out, file->source, value, file->err);
}

static const rs_py *as_dict(const rs_py *value) {
    return value && value->kind == RS_PY_DICT ? value : NULL;
}

rs_status rs_zero_open(rs_zero_file *file, const rs_py *old) {
    return rs_pickle_open_like(rs_torch_copier(&file->out, file->source), as_dict(old), file->err);
}

rs_status rs_zero_close(rs_zero_file *file, const rs_py *old) {
    return rs_pickle_close_like(rs_torch_copier(&file->out, file->source), as_dict(old), file->err);
}

static rs_status put_edited(rs_zero_file *file, const rs_zero_edit *edit, const rs_py *old) {
    rs_pickle_string(&file->out.pickle, edit->key);
    return edit->put ? edit->put(file, old) : rs_zero_copy(file, &edit->value);
}

rs_status rs_zero_put_entries(rs_zero_file *file, const rs_py *old, const rs_zero_edit *edits,
                              size_t count, bool (*is_wanted)(const char *key)) {
    old = as_dict(old);
    for (size_t i = 0; i < rs_py_length(old); i++) {
        const char *key = rs_py_string(rs_py_key_at(old, i));
        size_t at = 0;
        while (at < count && !rs_same(edits[at].key, key))
            at++;
        rs_zero_change change = at < count ? edits[at].change : RS_ZERO_KEEP;
        if (change == RS_ZERO_REMOVE || (is_wanted && !is_wanted(key)))
            continue;
        if (change == RS_ZERO_UPDATE || change == RS_ZERO_SET) {
            RS_TRY(put_edited(file, &edits[at], rs_py_at(old, i)));
        } else {
            RS_TRY(rs_zero_copy(file, rs_py_key_at(old, i)));
            RS_TRY(rs_zero_copy(file, rs_py_at(old, i)));
        }
    }
    for (size_t at = 0; at < count; at++)
        if ((edits[at].change == RS_ZERO_ADD || edits[at].change == RS_ZERO_SET) &&
            !rs_py_get(old, edits[at].key))
            RS_TRY(put_edited(file, &edits[at], NULL));
    return RS_OK;
}

rs_status rs_zero_put_dict(rs_zero_file *file, const rs_py *old, const rs_zero_edit *edits,
                           size_t count) {
    RS_TRY(rs_zero_open(file, old));
    RS_TRY(rs_zero_put_entries(file, old, edits, count, NULL));
    return rs_zero_close(file, old);
}

/* ---- What every file repeats. ---- */

rs_status rs_zero_put_version(rs_zero_file *file, const rs_py *old) {
    (void)old;
    const char *version = rs_py_string(rs_py_get(file->w->model, "ds_version"));
    rs_pickle_string(&file->out.pickle, version ? version : VERSION);
    return RS_OK;
}

static rs_zero_change set_if(bool is_changed) {
    return is_changed ? RS_ZERO_SET : RS_ZERO_KEEP;
}

/* The reader takes the layout of the flat buffers from these settings. */
static rs_status put_zero_settings(rs_zero_file *file, const rs_py *old) {
    const rs_zero_writer *w = file->w;
    bool has_groups = (w->stage == 1 || w->stage == 2) && !w->is_bf16_optimizer;
    bool was_round_robin = rs_py_is_true(rs_py_get(old, "round_robin_gradients"));
    bool was_aligned = rs_py_is_true(rs_py_get(old, "parameter_alignment"));
    double old_size = RS_ZERO_DEFAULT_SUB_GROUP_SIZE;
    rs_py_real(&old_size, rs_py_get(old, "sub_group_size"));
    const rs_zero_edit edits[] = {
        {.key = "stage",
         .change = set_if(w->stage != w->old_stage),
         .value = rs_zero_integer(w->stage)},
        {.key = "round_robin_gradients",
         .change = set_if(has_groups && w->is_round_robin != was_round_robin),
         .value = rs_zero_bool(w->is_round_robin)},
        {.key = "parameter_alignment",
         .change = set_if(has_groups && w->is_aligned != was_aligned),
         .value = rs_zero_bool(w->is_aligned)},
        {.key = "sub_group_size",
         .change = set_if(w->stage == 3 && (double)w->sub_group_size != old_size),
         .value = rs_zero_integer(w->sub_group_size)},
    };
    return rs_zero_put_dict(file, old, edits, RS_COUNT(edits));
}

static rs_status put_switch(rs_zero_file *file, const rs_py *old, bool is_on) {
    const rs_zero_edit edit = {
        .key = "enabled", .change = RS_ZERO_SET, .value = rs_zero_bool(is_on)};
    return rs_zero_put_dict(file, old, &edit, 1);
}

static rs_status switch_on(rs_zero_file *file, const rs_py *old) {
    return put_switch(file, old, true);
}

static rs_status switch_off(rs_zero_file *file, const rs_py *old) {
    return put_switch(file, old, false);
}

static rs_zero_edit edit_precision(const rs_zero_writer *w, rs_dtype dtype) {
    rs_zero_change change = w->dtype == dtype ? RS_ZERO_SET : RS_ZERO_UPDATE;
    return (rs_zero_edit){.key = rs_dtype_name(dtype),
                          .change = w->dtype == w->old_dtype ? RS_ZERO_KEEP : change,
                          .put = w->dtype == dtype ? switch_on : switch_off};
}

rs_status rs_zero_put_config(rs_zero_file *file, const rs_py *old) {
    const rs_zero_writer *w = file->w;
    const rs_torch_archive *source = file->source;
    const rs_zero_batch *batch = &w->batch;
    old = rs_py_get(w->model, "ds_config");
    bool is_new = batch->global > 0 && w->ranks != w->old_ranks && w->stage > 0;
    bool is_split = is_new && batch->micro > 0;
    rs_zero_change if_given = old ? RS_ZERO_UPDATE : RS_ZERO_SET;
    const rs_zero_edit edits[] = {
        {.key = "train_batch_size",
         .change = batch->is_indivisible ? RS_ZERO_SET
                   : is_new              ? if_given
                                         : RS_ZERO_KEEP,
         .value = rs_zero_integer(batch->global)},
        {.key = "train_micro_batch_size_per_gpu",
         .change = is_split ? if_given : RS_ZERO_KEEP,
         .value = rs_zero_integer(batch->micro)},
        {.key = "gradient_accumulation_steps",
         .change = !is_split                 ? RS_ZERO_KEEP
                   : batch->accumulation > 1 ? RS_ZERO_SET
                                             : if_given,
         .value = rs_zero_integer(batch->accumulation)},
        {.key = "zero_optimization",
         .change = w->stage == w->old_stage && !as_dict(rs_py_get(old, "zero_optimization"))
                       ? RS_ZERO_KEEP
                       : RS_ZERO_SET,
         .put = put_zero_settings},
        edit_precision(w, RS_BF16),
        edit_precision(w, RS_F16),
    };
    file->source = w->tree ? &w->tree->models.items[0] : source;
    if (old && !as_dict(old) && w->stage == w->old_stage &&
        w->target->reference == w->target->source)
        RS_TRY(rs_zero_copy(file, old));
    else
        RS_TRY(rs_zero_put_dict(file, old, edits, RS_COUNT(edits)));
    file->source = source;
    return RS_OK;
}
