/* The optimizer of a unified checkpoint that is not in whole, exact tensors: each rank's own files
 * (ignore_merge_optimizer), and quantised moments (ckpt_quant_stage). */
#include "structured.h"

#include "checkpoint/file_names.h"

#include <stdio.h>

bool rs_unified_rank_of(rs_rank *out, const char *name, const char *stem) {
    rs_label as_hybrid;
    rs_rank_file kind;
    if (!rs_starts_with(name, stem))
        return false;
    snprintf(as_hybrid.text, sizeof as_hybrid.text, RS_MODEL_STEM "%s", name + strlen(stem));
    return rs_rank_file_parse(&kind, out, as_hybrid.text) && kind == RS_SAFE_WEIGHTS_FILE;
}

/* File names alone cannot show that the last rank is missing, so the job's degrees come first. */
rs_status rs_unified_rank_files(rs_names *out, rs_source *source, const char *stem, rs_arena *arena,
                                rs_error *err) {
    rs_paddle_job *job = &((rs_saved *)source->metadata->format_state)->job;
    int degrees[RS_AXIS_COUNT] = {0};
    size_t named = 0;
    rs_rank rank;
    *out = (rs_names){0};
    RS_EACH (name, source->names) {
        if (!rs_unified_rank_of(&rank, *name, stem))
            continue;
        named++;
        for (int axis = 0; axis < RS_AXIS_COUNT; axis++)
            if (rank.at[axis] >= 0)
                degrees[axis] = (int)rs_max(rs_max(degrees[axis], rank.at[axis] + 1),
                                            rs_max(job->degrees[axis], 2));
    }
    if (degrees[RS_AXIS_MOE] > 0)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s has each expert rank's optimizer (ignore_merge_optimizer with "
                       "use_expert_parallel), which reshard does not read",
                       source->metadata->path);
    if (named == 0)
        return RS_OK;
    job->degrees[RS_AXIS_TP] = degrees[RS_AXIS_TP];
    for (uint64_t index = 0;; index++) {
        uint64_t rest = index;
        const char *name;
        size_t file;
        for (int axis = RS_AXIS_COUNT - 1; axis >= 0; axis--) {
            rank.at[axis] = degrees[axis] ? (int)(rest % degrees[axis]) : -1;
            rest /= rs_max(degrees[axis], 1);
        }
        if (rest > 0)
            return RS_OK;
        RS_TRY(rs_arena_printf(&name, arena, err, "%s%s", stem,
                               rs_rank_file_name(RS_SAFE_WEIGHTS_FILE, rank).text +
                                   strlen(RS_MODEL_STEM)));
        RS_TRY(rs_source_use(&file, source, name, err));
        RS_PUSH(*out, name, arena, err);
    }
}

/* Paddle's loader cuts merged moments for any job, but takes a rank's own only on that rank. */
rs_status rs_unified_carry_quantised(rs_source *source, const json_object *index, rs_error *err) {
    const json_object *listed = rs_json_get(index, "weight_map");
    rs_extra_state state = {.name = RS_STATE_QUANTISED_MOMENTS,
                            .format = listed ? RS_UNIFIED : NULL,
                            .is_portable = true};
    RS_JSON_EACH (entry, listed) {
        size_t file;
        if (rs_json_string(entry.value))
            RS_TRY(rs_source_open(&file, source, rs_json_string(entry.value), err));
    }
    RS_EACH (name, source->names)
        if (rs_matches_any(RS_OPTIMIZER_STEM "[-.]*safetensors*", *name, 0))
            RS_TRY(rs_source_attach_state(source, *name, RS_STATE_QUANTISED_MOMENTS, err));
    return rs_metadata_declare(source->metadata, state, err,
                               "Adam's moments, which are quantised (ckpt_quant_stage %s)",
                               rs_json_string(rs_json_get(index, "ckpt_quant_stage")));
}
