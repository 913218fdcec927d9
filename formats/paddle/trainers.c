/* Telling PaddleNLP and the two generations of PaddleFormers apart, and what each needs beside
 * the tensors of a unified or flex checkpoint. */
#include "structured.h"

#define FORMERS_VERSION_KEY "paddleformers_version"

const char *const rs_trainer_dialects[] = {
    [RS_PADDLENLP] = "paddlenlp",
    [RS_FORMERS_0] = "paddleformers-0.4",
    [RS_FORMERS_1] = "paddleformers",
};

rs_trainer rs_trainer_of_dialect(const char *dialect) {
    if (rs_starts_with(dialect, "paddleformers-0"))
        return RS_FORMERS_0;
    return rs_starts_with(dialect, rs_trainer_dialects[RS_FORMERS_1]) ? RS_FORMERS_1 : RS_PADDLENLP;
}

/* Only PaddleFormers 1.x pickles its state, and only it saves no config. */
static rs_trainer trainer_of_files(const rs_metadata *metadata, bool is_formers) {
    const char *version = rs_json_string(rs_json_get(metadata->model.config, FORMERS_VERSION_KEY));
    if (rs_metadata_attachment(metadata, RS_PICKLED_STATE_NAME))
        return RS_FORMERS_1;
    if (rs_metadata_attachment(metadata, RS_STATE_NAME))
        return version || is_formers ? RS_FORMERS_0 : RS_PADDLENLP;
    if (version)
        return rs_starts_with(version, "0.") ? RS_FORMERS_0 : RS_FORMERS_1;
    return is_formers ? RS_FORMERS_1 : RS_PADDLENLP;
}

rs_trainer rs_paddle_find_trainer(rs_source *source, bool is_formers) {
    rs_metadata *metadata = source->metadata;
    const char *dialect = rs_json_string(rs_json_get(source->manifest, "dialect"));
    rs_trainer trainer =
        dialect ? rs_trainer_of_dialect(dialect) : trainer_of_files(metadata, is_formers);
    dialect = dialect ? dialect : rs_trainer_dialects[trainer];
    metadata->layout.topology = rs_single_rank;
    metadata->layout.dialect = rs_family_dialect(metadata->model.family, dialect) ? dialect : NULL;
    return trainer;
}

rs_trainer rs_trainer_of(const rs_metadata *metadata) {
    const char *dialect = metadata->layout.dialect;
    return dialect ? rs_trainer_of_dialect(dialect)
                   : trainer_of_files(metadata, rs_same(metadata->format, RS_FLEX));
}

rs_trainer rs_target_trainer(const rs_plan *target) {
    const rs_metadata *metadata = &target->metadata;
    const char *dialect = metadata->layout.dialect;
    dialect = dialect ? dialect : target->request->dialect;
    rs_trainer trainer =
        dialect ? rs_trainer_of_dialect(dialect) : rs_trainer_of(target->reference);
    return trainer == RS_PADDLENLP && rs_same(metadata->format, RS_FLEX) ? RS_FORMERS_1 : trainer;
}

const rs_saved *rs_source_saved(const rs_plan *target) {
    return rs_starts_with(target->source->format, RS_PADDLE) ? target->source->format_state : NULL;
}

const rs_saved *rs_saved_by_same_trainer(const rs_plan *target) {
    bool is_same = rs_same(target->source->layout.dialect, target->metadata.layout.dialect) &&
                   rs_target_trainer(target) == rs_trainer_of(target->source);
    return is_same ? rs_source_saved(target) : NULL;
}

rs_status rs_saved_add_key(rs_metadata *metadata, rs_set set, const char *key, rs_error *err) {
    rs_map *keys = &((rs_saved *)metadata->format_state)->keys[set];
    if (rs_map_get(keys, key) != RS_NONE)
        return RS_OK;
    RS_TRY(rs_arena_printf(&key, metadata->arena, err, "%s", key));
    return rs_map_put(keys, key, 0, metadata->arena, err);
}

bool rs_job_lacks(const rs_plan *target, rs_set set, const char *key) {
    const rs_saved *saved = rs_saved_by_same_trainer(target);
    const rs_request *request = target->request;
    if (!saved || !rs_same(target->source->format, target->metadata.format) ||
        target->reference != target->source || target->is_weights_only ||
        request->dtype != RS_NO_DTYPE || request->fuse_qkv || request->fuse_ffn ||
        (request->topology.pp &&
         request->topology.pp != (int)rs_max(saved->job.degrees[RS_AXIS_PP], 1)))
        return false;
    return rs_map_get(&saved->keys[set], key) == RS_NONE;
}

void rs_structured_describe(rs_json_writer *json, const rs_metadata *metadata) {
    if (metadata->layout.dialect)
        rs_json_put_string(json, "dialect", metadata->layout.dialect);
}

/* ---- Writing. ---- */

static rs_status plan_fusion(rs_plan *target, rs_error *err) {
    rs_layout *layout = &target->metadata.layout;
    bool has_qkv = false;
    bool has_ffn = false;
    RS_EACH (recipe, rs_layout_recipes(layout)->list) {
        has_qkv |= recipe->part_count == 3;
        has_ffn |= recipe->part_count == 2;
    }
    if (rs_chosen(target->request->fuse_qkv, has_qkv) != has_qkv ||
        rs_chosen(target->request->fuse_ffn, has_ffn) != has_ffn)
        return rs_fail(
            err, RS_EUSAGE,
            "a job in dialect %s has no choice of fusion for this model; leave out --fuse",
            layout->dialect);
    /* The models of PaddleFormers 1.x have no such settings. */
    bool is_setting = rs_trainer_of_dialect(layout->dialect) != RS_FORMERS_1;
    layout->variant.fuse_qkv = has_qkv && is_setting;
    layout->variant.fuse_ffn = has_ffn && is_setting;
    return RS_OK;
}

/* A job that trains a parameter in fp32 loads no master for it, so the master becomes its weight.
 */
static void widen_fp32_weights(rs_plan *target) {
    rs_metadata *metadata = &target->metadata;
    if (rs_same(target->source->layout.dialect, metadata->layout.dialect))
        return;
    RS_EACH (recipe, rs_layout_recipes(&metadata->layout)->list) {
        rs_slot *slots = metadata->model.params.items[recipe->parts.items[0].param].slots;
        if (!recipe->keeps_fp32 || recipe->adapter || slots[RS_MASTER].dtype != RS_F32)
            continue;
        slots[RS_WEIGHT] = slots[RS_MASTER];
        slots[RS_MASTER] = (rs_slot){0};
    }
}

rs_status rs_structured_plan_layout(rs_plan *target, rs_error *err) {
    RS_TRY(rs_paddle_plan_shards(target, false, err));
    if (target->metadata.model.family)
        RS_TRY(plan_fusion(target, err));
    widen_fp32_weights(target);
    return rs_paddle_complete_state(target, err);
}

static void put_setting(rs_json_writer *json, const char *key, bool is_on) {
    if (is_on)
        rs_json_put_bool(json, key, true);
    else
        rs_json_put_string(json, key, NULL);
}

static rs_status plan_config(rs_plan *target, rs_error *err) {
    static const char *const of_the_old_job[] = {"tensor_parallel_degree", "tensor_parallel_rank",
                                                 "pipeline_parallel_degree", "virtual_pp_degree"};
    const rs_metadata *metadata = &target->metadata;
    json_object *changes;
    rs_json_writer json = {.arena = metadata->arena};
    rs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < RS_COUNT(of_the_old_job); i++)
        rs_json_put_string(&json, of_the_old_job[i], NULL);
    if (rs_target_trainer(target) != rs_trainer_of(target->source)) {
        rs_json_put_string(&json, "paddlenlp_version", NULL);
        rs_json_put_string(&json, FORMERS_VERSION_KEY, NULL);
    }
    if (metadata->model.family) {
        put_setting(&json, "fuse_attention_qkv", metadata->layout.variant.fuse_qkv);
        put_setting(&json, "fuse_attention_ffn", metadata->layout.variant.fuse_ffn);
    }
    rs_json_end_object(&json);
    RS_TRY(rs_json_tree(&changes, &json, err));
    return rs_plan_config(target, changes, err);
}

rs_status rs_structured_finish(rs_flags *flags, rs_plan *target, rs_error *err) {
    static const char *const names[] = {"PaddleNLP", "PaddleFormers 0.4", "PaddleFormers 1.x"};
    RS_TRY(plan_config(target, err));
    RS_TRY(rs_flags_begin(flags, target, err));
    if (rs_saved_by_same_trainer(target) || target->request->dialect)
        return RS_OK;
    return rs_note(&target->report.notes, err, "written for %s; --dialect chooses another Trainer",
                   names[flags->trainer]);
}
