/* The `paddle` format: what PaddleNLP's Trainer saves without unified_checkpoint. */
#include "hybrid.h"

static bool probe(const rs_source *source) {
    rs_rank_file kind;
    rs_rank rank;
    RS_EACH (name, source->names)
        if (rs_rank_file_parse(&kind, &rank, *name))
            return true;
    return false;
}

rs_status rs_paddle_note_frozen(rs_catalog *catalog, rs_error *err) {
    const rs_param *first = NULL;
    size_t count = 0;
    RS_EACH (param, catalog->model.params)
        if (!rs_param_is_trained(param) && rs_param_has(param, RS_WEIGHT) && count++ == 0)
            first = param;
    if (!first || count == catalog->model.params.count)
        return RS_OK;
    return rs_note(catalog, err,
                   "%zu tensor(s) have no optimizer state, and count as frozen; the first is '%s'",
                   count, first->name);
}

static rs_status read_all(rs_source *source, rs_arena *scratch, rs_error *err) {
    rs_hybrid_reader r = {source, source->catalog, scratch, .err = err};
    RS_TRY(rs_paddle_read_side_files(&r.job, source, err));
    if (rs_source_has(source, RS_LORA_CONFIG_NAME))
        RS_TRY(rs_source_json(&r.catalog->model.adapter_config, source, RS_LORA_CONFIG_NAME,
                              r.catalog->arena, err));
    RS_TRY(rs_hybrid_survey(&r));
    RS_TRY(rs_hybrid_read_weights(&r));
    if (!r.has_optimizer)
        return RS_OK;
    RS_TRY(rs_judge_static_names(r.catalog, scratch, err));
    RS_TRY(rs_hybrid_read_optimizer(&r));
    RS_TRY(rs_hybrid_explain_shares(&r));
    RS_TRY(rs_hybrid_check_swaps(&r));
    return rs_paddle_note_frozen(r.catalog, err);
}

static rs_status read_hybrid(rs_source *source, rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, read_all(source, &scratch, err));
    return RS_OK;
}

static rs_status check(const rs_topology *topology, rs_error *err) {
    bool is_stage1 = topology->sharding == 1 || topology->strategy <= RS_V2;
    const char *strategy = rs_strategy_names[topology->strategy];
    if (topology->vpp > 1 && topology->pp <= 2)
        return rs_fail(err, RS_EUSAGE, "Paddle runs virtual stages only with pp 3 or more");
    if (!is_stage1 && topology->pp > 1)
        return rs_fail(err, RS_EUSAGE,
                       "Paddle cannot run %s in a pipeline; use --strategy v1 or v2", strategy);
    if (!is_stage1 && topology->strategy == RS_STAGE3 && topology->tp > 1)
        return rs_fail(err, RS_EUSAGE,
                       "Paddle cannot run stage3 with tensor parallelism; use --strategy v1, v2 or "
                       "stage2");
    return RS_OK;
}

const rs_format rs_format_paddle = {
    .name = RS_PADDLE,
    .framework = RS_PADDLE,
    .parallelism = RS_HAS_ALL,
    .holds_adapters_alone = true,
    .probe = probe,
    .read = read_hybrid,
    .check = check,
    .draft = rs_hybrid_draft,
};
