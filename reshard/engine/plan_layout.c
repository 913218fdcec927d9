/* Having a format plan its layout, and reporting what follows from it. */
#include "plan.h"

#include "family/family.h"
#include "tensor/origin.h"

/* Buckets and segments are Paddle's, whose topology the native format keeps too. A job's file may
 * name them whatever its format. */
static rs_status refuse_foreign_sharding(const rs_plan *target, rs_error *err) {
    const rs_request *request = target->request;
    const rs_format *format = target->format;
    const rs_topology *asked = &request->topology;
    if (format->parallelism != RS_HAS_ALL && !request->job.path &&
        (asked->bucket_bytes || asked->segment_elements))
        return rs_fail(err, RS_EUSAGE, "--%s does not apply to format %s, which has no such thing",
                       asked->bucket_bytes ? "bucket-mb" : "segment-size", format->name);
    if (!request->strategy || !format->strategy_words)
        return RS_OK;
    for (const rs_strategy_word *each = format->strategy_words; each->word; each++)
        if ((int)each->strategy == request->strategy - 1)
            return RS_OK;
    rs_error_set(err, RS_EUSAGE, "format %s has no such --strategy; it has", format->name);
    for (const rs_strategy_word *each = format->strategy_words; each->word; each++)
        rs_error_append(err, "%s %s", each == format->strategy_words ? "" : ",", each->word);
    return RS_EUSAGE;
}

static rs_status note_ineffective_options(rs_plan *target, rs_error *err) {
    const rs_request *request = target->request;
    const rs_topology *topology = &target->metadata.layout.topology;
    if (request->topology.sharding > 1 && topology->sharding == 1 &&
        !rs_model_is_trained(&target->metadata.model))
        RS_TRY(rs_note(&target->report.notes, err,
                       "there is no optimizer state for --sharding to cut"));
    else if (!target->format->strategy_words && request->strategy &&
             request->strategy - 1 != (int)topology->strategy)
        RS_TRY(rs_note(&target->report.notes, err, "--strategy has no effect %s",
                       topology->sharding == 1 && target->format->parallelism & RS_HAS_SHARDING
                           ? "without --sharding"
                           : "on this format's files"));
    if (request->topology.bucket_bytes && (topology->strategy != RS_V2 || topology->overlap))
        RS_TRY(rs_note(&target->report.notes, err,
                       "--bucket-mb has an effect only in v2 without overlap"));
    if (request->topology.segment_elements && topology->strategy != RS_STAGE3)
        RS_TRY(rs_note(&target->report.notes, err, "--segment-size has an effect only in stage3"));
    return RS_OK;
}

/* A reader could not tell our padding from added tokens, so the origin records the true size. */
static rs_status record_vocabulary_size(rs_metadata *metadata, rs_error *err) {
    rs_model *model = &metadata->model;
    int64_t words = 0;
    if (!model->family ||
        !rs_json_integer(&words, rs_json_get(rs_model_text_config(model), "vocab_size")))
        return RS_OK;
    RS_EACH (shard, metadata->layout.shards) {
        const rs_param *param = rs_shard_param(shard, model);
        uint64_t ranks = shard->is_split ? metadata->layout.topology.tp : 1;
        if (rs_shape_rows(&param->shape) == (uint64_t)words && shard->boxes.count == 1 &&
            shard->width == 0 && shard->boxes.items[0].rect.cols == rs_shape_cols(&param->shape) &&
            shard->shape.dims[shard->is_transposed] * ranks > (uint64_t)words)
            return rs_json_replace(&model->origin, RS_ORIGIN_WORDS, json_object_new_int64(words),
                                   metadata->arena, err);
    }
    return RS_OK;
}

static rs_status note_spare_rows(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_EACH (param, metadata->model.params) {
        uint64_t reach = 0;
        if (param->spare_rows == 0)
            continue;
        RS_EACH (shard, metadata->layout.shards)
            RS_EACH (box, shard->boxes)
                if (&metadata->model.params.items[box->param] == param && box->rect.rows > 0)
                    reach = rs_max(reach, box->rect.row + box->rect.rows);
        if (reach < rs_param_held_rows(param))
            RS_TRY(rs_note(&target->report.notes, err,
                           "dropped %" PRIu64 " spare row(s) of '%s' beyond row %" PRIu64,
                           rs_param_held_rows(param) - reach, param->name, reach));
    }
    return RS_OK;
}

rs_status rs_plan_layout(rs_plan *target, rs_error *err) {
    RS_TRY(refuse_foreign_sharding(target, err));
    if (target->format->plan_layout) {
        RS_TRY(target->format->plan_layout(target, err));
    } else {
        RS_TRY(rs_plan_topology(target, false, err));
        RS_TRY(rs_plan_shards(target, err));
    }
    RS_TRY(rs_plan_check_size(target, err));
    RS_TRY(rs_plan_check_reduced_slots(target, err));
    RS_TRY(record_vocabulary_size(&target->metadata, err));
    RS_TRY(note_ineffective_options(target, err));
    return note_spare_rows(target, err);
}
