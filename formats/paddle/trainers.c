/* Telling PaddleNLP and the two generations of PaddleFormers apart, and what each needs beside
 * the tensors of a unified or flex checkpoint. */
#include "structured.h"

#define FORMERS_VERSION_KEY "paddleformers_version"

static const char *const dialects[] = {
    [RS_PADDLENLP] = "paddlenlp",
    [RS_FORMERS_0] = "paddleformers-0.4",
    [RS_FORMERS_1] = "paddleformers",
};

static rs_trainer trainer_of_dialect(const char *dialect) {
    if (rs_starts_with(dialect, "paddleformers-0"))
        return RS_FORMERS_0;
    return rs_starts_with(dialect, dialects[RS_FORMERS_1]) ? RS_FORMERS_1 : RS_PADDLENLP;
}

/* Only PaddleFormers 1.x pickles its state, and only it saves no config. */
static rs_trainer trainer_of_files(const rs_catalog *catalog, bool is_formers) {
    const char *version = rs_json_string(rs_json_get(catalog->model.config, FORMERS_VERSION_KEY));
    if (rs_paddle_attachment(catalog, RS_PICKLED_STATE_NAME))
        return RS_FORMERS_1;
    if (rs_paddle_attachment(catalog, RS_STATE_NAME))
        return version || is_formers ? RS_FORMERS_0 : RS_PADDLENLP;
    if (version)
        return rs_starts_with(version, "0.") ? RS_FORMERS_0 : RS_FORMERS_1;
    return is_formers ? RS_FORMERS_1 : RS_PADDLENLP;
}

rs_status rs_paddle_read_trainer(rs_trainer *out, rs_job *job, rs_source *source, bool is_formers,
                                 rs_error *err) {
    rs_catalog *catalog = source->catalog;
    RS_TRY(rs_paddle_read_side_files(job, source, err));
    const char *dialect = rs_json_string(rs_json_get(source->manifest, "dialect"));
    *out = dialect ? trainer_of_dialect(dialect) : trainer_of_files(catalog, is_formers);
    dialect = dialect ? dialect : dialects[*out];
    catalog->layout.topology = rs_single_rank;
    catalog->layout.dialect = rs_family_dialect(catalog->model.family, dialect) ? dialect : NULL;
    return RS_OK;
}

static rs_trainer trainer_of(const rs_catalog *catalog) {
    const char *dialect = catalog->layout.dialect;
    return dialect ? trainer_of_dialect(dialect)
                   : trainer_of_files(catalog, rs_same(catalog->format, RS_FLEX));
}

rs_trainer rs_target_trainer(const rs_target *target) {
    const rs_catalog *catalog = &target->catalog;
    const char *dialect = catalog->layout.dialect;
    dialect = dialect ? dialect : target->request->dialect;
    rs_trainer trainer = dialect ? trainer_of_dialect(dialect) : trainer_of(target->pattern);
    return trainer == RS_PADDLENLP && rs_same(catalog->format, RS_FLEX) ? RS_FORMERS_1 : trainer;
}

void rs_structured_describe(rs_json_writer *json, const rs_catalog *catalog) {
    if (catalog->layout.dialect)
        rs_json_put_string(json, "dialect", catalog->layout.dialect);
}

/* ---- Writing. ---- */

static bool contradicts(rs_choice asked, bool is_fused) {
    return rs_chosen(asked, is_fused) != is_fused;
}

static rs_status settle_fusion(rs_target *target, rs_arena *scratch, rs_error *err) {
    rs_layout *layout = &target->catalog.layout;
    rs_recipes recipes;
    bool has_qkv = false;
    bool has_ffn = false;
    RS_TRY(rs_stored_recipes(&recipes, &target->catalog, scratch, err));
    RS_EACH (recipe, recipes.list) {
        has_qkv |= recipe->part_count == 3;
        has_ffn |= recipe->part_count == 2;
    }
    if (contradicts(target->request->fuse_qkv, has_qkv) ||
        contradicts(target->request->fuse_ffn, has_ffn))
        return rs_fail(
            err, RS_EUSAGE,
            "a job in dialect %s has no choice of fusion for this model; leave out --fuse",
            layout->dialect);
    /* The models of PaddleFormers 1.x have no such settings. */
    bool is_setting = trainer_of_dialect(layout->dialect) != RS_FORMERS_1;
    layout->variant.fuse_qkv = has_qkv && is_setting;
    layout->variant.fuse_ffn = has_ffn && is_setting;
    return RS_OK;
}

rs_status rs_structured_begin(rs_target *target, rs_error *err) {
    if (target->catalog.model.family)
        RS_TRY_IN_SCRATCH(scratch, settle_fusion(target, &scratch, err));
    return rs_paddle_complete_state(target, err);
}

static void put_setting(rs_json_writer *json, const char *key, bool is_on) {
    if (is_on)
        rs_json_put_bool(json, key, true);
    else
        rs_json_put_string(json, key, NULL);
}

static rs_status draft_config(rs_target *target, rs_error *err) {
    static const char *const of_the_old_job[] = {"tensor_parallel_degree", "tensor_parallel_rank",
                                                 "pipeline_parallel_degree", "virtual_pp_degree"};
    const rs_catalog *catalog = &target->catalog;
    rs_text changes = {.arena = catalog->arena};
    rs_json_writer json = {.text = &changes};
    rs_json_begin_object(&json, NULL);
    for (size_t i = 0; i < RS_COUNT(of_the_old_job); i++)
        rs_json_put_string(&json, of_the_old_job[i], NULL);
    if (rs_target_trainer(target) != trainer_of(target->source)) {
        rs_json_put_string(&json, "paddlenlp_version", NULL);
        rs_json_put_string(&json, FORMERS_VERSION_KEY, NULL);
    }
    if (catalog->model.family) {
        put_setting(&json, "fuse_attention_qkv", catalog->layout.variant.fuse_qkv);
        put_setting(&json, "fuse_attention_ffn", catalog->layout.variant.fuse_ffn);
    }
    rs_json_end_object(&json);
    RS_TRY(rs_text_check(&changes, err));
    return rs_target_draft_config(target, changes.bytes, err);
}

/* Those that were asked for, and the one that a flex checkpoint depends on. */
static void add_degrees(rs_text *flags, const rs_target *target, bool has_new_names) {
    const rs_topology *asked = &target->request->topology;
    const char *suffix = has_new_names ? "model_parallel_size" : "parallel_degree";
    int tp =
        rs_same(target->catalog.format, RS_FLEX) ? target->catalog.layout.topology.tp : asked->tp;
    if (tp > 0)
        rs_text_printf(flags, " --tensor_%s %d", suffix, tp);
    if (asked->pp > 0)
        rs_text_printf(flags, " --pipeline_%s %d", suffix, asked->pp);
    if (asked->sharding > 1) {
        int strategy = target->request->strategy - 1;
        rs_text_printf(flags, " --sharding %s --sharding_parallel_%s %d",
                       strategy <= RS_V2 ? "stage1" : rs_strategy_names[strategy],
                       has_new_names ? "size" : "degree", asked->sharding);
        if (has_new_names && strategy >= 0)
            rs_text_printf(flags, " --split_param %s", strategy == RS_V2 ? "true" : "false");
        else if (strategy == RS_V2)
            rs_text_printf(flags, " --sharding_parallel_config split_param");
    }
}

static rs_status add_resume_flags(rs_target *target, rs_error *err) {
    static const char *const names[] = {"PaddleNLP", "PaddleFormers 0.4", "PaddleFormers 1.x"};
    rs_catalog *catalog = &target->catalog;
    rs_trainer trainer = rs_target_trainer(target);
    bool is_trained = rs_model_is_trained(&catalog->model);
    rs_text *flags = &target->resume_with;
    rs_text_printf(flags, is_trained ? "--resume_from_checkpoint " : "--model_name_or_path ");
    rs_text_shell_word(flags, catalog->path);
    if (trainer == RS_PADDLENLP)
        rs_text_printf(flags, " --unified_checkpoint true");
    else
        rs_text_printf(flags, " --load_checkpoint_format %s_checkpoint",
                       rs_same(catalog->format, RS_FLEX) ? "flex" : "unified");
    add_degrees(flags, target, trainer == RS_FORMERS_1);
    rs_paddle_add_model_flags(flags, catalog);
    if (is_trained)
        RS_TRY(rs_note(catalog, err,
                       "keep the global batch (per-device batch x accumulation x dp x sharding) as "
                       "it was: the Trainer derives its place in the data from it"));
    return rs_note(catalog, err, "written for %s; --dialect chooses another Trainer",
                   names[trainer]);
}

rs_status rs_structured_finish(rs_target *target, rs_error *err) {
    RS_TRY(draft_config(target, err));
    RS_TRY(rs_paddle_draft_side_files(target, rs_target_trainer(target) == RS_FORMERS_1, err));
    RS_TRY(rs_target_carry_attachments(target, err));
    return add_resume_flags(target, err);
}
