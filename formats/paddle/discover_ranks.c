/* Which ranks a hybrid checkpoint has, and whether all their files are there. */
#include "hybrid.h"

#include "checkpoint/read_ahead.h"

#include <fnmatch.h>
#include <stdio.h>

typedef struct file_names {
    int named[RS_AXIS_COUNT]; /* the highest position in a file name, plus 1 */
    bool weights_name_shards;
    bool has_weights;
    bool has_optimizer;
    const char *degrees_file; /* the file that records the degrees, or NULL */
} file_names;

static file_names count_names(rs_hybrid_reader *r) {
    file_names found = {0};
    RS_EACH (name, r->source->names) {
        rs_rank_file kind;
        rs_rank rank;
        if (!rs_rank_file_parse(&kind, &rank, *name))
            continue;
        found.has_optimizer |= kind == RS_OPTIMIZER_FILE;
        r->is_lora |= kind == RS_ADAPTERS_FILE;
        r->is_joined |= kind == RS_ADAPTERS_FILE && rank.at[RS_AXIS_TP] < 0;
        r->has_safe_weights |= kind == RS_SAFE_WEIGHTS_FILE;
        found.has_weights |= kind != RS_OPTIMIZER_FILE;
        found.weights_name_shards |= (kind == RS_WEIGHTS_FILE || kind == RS_SAFE_WEIGHTS_FILE) &&
                                     rank.at[RS_AXIS_SHARD] >= 0;
        for (int axis = 0; axis < RS_AXIS_COUNT; axis++)
            found.named[axis] = (int)rs_max(found.named[axis], rank.at[axis] + 1);
    }
    return found;
}

static int *degree_of(rs_topology *topology, int axis) {
    int *degrees[] = {&topology->tp, &topology->pp, &topology->sharding, &topology->ep};
    return degrees[axis];
}

/* File names alone cannot show that the last rank is missing, so recorded degrees come first. */
static void set_plain_degrees(rs_hybrid_reader *r, file_names *found) {
    for (int axis = 0; axis < RS_AXIS_COUNT; axis++) {
        int degree = found->named[axis] == 0 ? 1 : (int)rs_max(found->named[axis], 2);
        if (axis == RS_AXIS_MOE) /* use_expert_parallel names even a single rank */
            degree = (int)rs_max(found->named[axis], 1);
        bool is_used = found->named[axis] > 0 || (axis == RS_AXIS_TP && r->is_joined);
        if (is_used && r->job.degrees[axis] > 0) {
            degree = r->job.degrees[axis];
            found->degrees_file = "training_args.bin";
        }
        *degree_of(&r->metadata->layout.topology, axis) = degree;
    }
    rs_topology *topology = &r->metadata->layout.topology;
    int64_t tp;
    if (!found->degrees_file && topology->tp > 1 &&
        rs_json_integer(&tp, rs_json_get(r->metadata->model.config, "tensor_parallel_degree")) &&
        tp > topology->tp && tp <= RS_MAX_DEGREE) {
        topology->tp = (int)tp;
        found->degrees_file = "config.json";
    }
    if (!r->is_joined || found->named[RS_AXIS_TP] > 0 || found->has_optimizer || r->job.is_known)
        return;
    /* PaddleNLP writes -1 here when it joins the ranks' adapters, and also without parallelism. */
    tp = -1;
    rs_json_integer(&tp, rs_json_get(r->metadata->model.adapter_config, "tensor_parallel_degree"));
    r->is_tp_unknown = tp < 1 || tp > RS_MAX_DEGREE;
    topology->tp = r->is_tp_unknown ? 1 : (int)tp;
}

static rs_status set_meta_degrees(rs_hybrid_reader *r, file_names *found) {
    static const char *const keys[] = {"mp_degree", "pp_degree", "sharding_degree"};
    for (size_t axis = 0; axis < RS_COUNT(keys); axis++) {
        uint64_t degree;
        if (rs_json_size(&degree, rs_json_get(r->meta, "parallel_config"), keys[axis],
                         RS_MAX_DEGREE, r->err) != RS_OK)
            return rs_wrap(r->err, "%s/" RS_META_NAME, r->metadata->path);
        *degree_of(&r->metadata->layout.topology, (int)axis) = (int)degree;
    }
    found->degrees_file = RS_META_NAME;
    return RS_OK;
}

rs_label rs_hybrid_file(const rs_hybrid_reader *r, rs_rank_file kind, rs_cell cell, int shard) {
    if (r->kept->script) {
        rs_label name;
        snprintf(name.text, sizeof name.text, "%s", r->kept->script->files[kind]);
        return name;
    }
    rs_rank rank = rs_rank_in(&r->metadata->layout.topology, cell, shard);
    bool names_shard = r->names_shards && (kind == RS_OPTIMIZER_FILE || r->meta);
    rank.at[RS_AXIS_SHARD] = names_shard ? shard : -1;
    rank.at[RS_AXIS_MOE] = r->names_experts ? cell.ep : rank.at[RS_AXIS_MOE];
    if (kind != RS_OPTIMIZER_FILE && r->has_safe_weights)
        return rs_rank_file_name(RS_SAFE_WEIGHTS_FILE, rank);
    if (kind == RS_OPTIMIZER_FILE || !r->is_lora)
        return rs_rank_file_name(kind, rank);
    rank.at[RS_AXIS_TP] = r->is_joined ? -1 : rank.at[RS_AXIS_TP];
    return rs_rank_file_name(RS_ADAPTERS_FILE, rank);
}

static rs_status fail_against_degrees(rs_hybrid_reader *r, const file_names *found) {
    rs_topology degrees = r->metadata->layout.topology;
    rs_error_append(r->err, "; %s %s tp %d, pp %d and sharding %d",
                    found->degrees_file ? found->degrees_file : "the other files",
                    found->degrees_file ? "says" : "are of", degrees.tp, degrees.pp,
                    degrees.sharding);
    if (degrees.ep > 1)
        rs_error_append(r->err, ", with ep %d", degrees.ep);
    return rs_tolerate(r->source->options->faults, rs_error_status(r->err), r->err);
}

static rs_status check_no_strays(rs_hybrid_reader *r, const file_names *found) {
    rs_topology *topology = &r->metadata->layout.topology;
    RS_EACH (name, r->source->names) {
        rs_rank_file kind;
        rs_rank rank;
        if (!rs_rank_file_parse(&kind, &rank, *name) ||
            (kind == RS_OPTIMIZER_FILE && !r->has_optimizer))
            continue;
        bool is_inside = true;
        for (int axis = 0; axis < RS_AXIS_COUNT; axis++) {
            rank.at[axis] += rank.at[axis] < 0;
            is_inside &= rank.at[axis] < *degree_of(topology, axis);
        }
        rs_cell cell = {rank.at[RS_AXIS_TP], rank.at[RS_AXIS_PP], rank.at[RS_AXIS_MOE]};
        rs_label expected = rs_hybrid_file(r, kind, cell, rank.at[RS_AXIS_SHARD]);
        if (is_inside && rs_same(expected.text, *name))
            continue;
        rs_error_set(r->err, RS_ECORRUPT, "%s/%s is misnamed, or is left from another checkpoint",
                     r->metadata->path, *name);
        RS_TRY(fail_against_degrees(r, found));
    }
    return RS_OK;
}

static rs_status check_all_present(rs_hybrid_reader *r, const file_names *found) {
    const rs_topology *topology = &r->metadata->layout.topology;
    for (int index = 0; index < rs_cell_count(topology) * topology->sharding; index++) {
        rs_cell cell = rs_cell_at(topology, index / topology->sharding);
        for (int kind = RS_WEIGHTS_FILE; kind <= RS_WEIGHTS_FILE + r->has_optimizer; kind++) {
            size_t file;
            rs_label name = rs_hybrid_file(r, kind, cell, index % topology->sharding);
            if (rs_source_use(&file, r->source, name.text, r->err) != RS_OK)
                RS_TRY(fail_against_degrees(r, found));
        }
    }
    return RS_OK;
}

/* Lists the files of one kind in the order in which they are read. Without a meta file, only the
 * first sharding rank's weights are. */
static rs_status expect_files(rs_hybrid_reader *r, int kind) {
    const rs_topology *topology = &r->metadata->layout.topology;
    int ranks = kind == RS_WEIGHTS_FILE && !r->meta ? 1 : topology->sharding;
    rs_names names = {0};
    for (int i = 0; i < rs_cell_count(topology) * ranks; i++) {
        rs_label name = rs_hybrid_file(r, kind, rs_cell_at(topology, i / ranks), i % ranks);
        RS_PUSH(names, NULL, r->scratch, r->err);
        RS_TRY(rs_arena_printf(&names.items[i], r->scratch, r->err, "%s", name.text));
    }
    return rs_source_expect(r->source, &names, r->err);
}

/* Reports a missing file and a stray one together: the one may be the other, renamed. */
static rs_status check_files(rs_hybrid_reader *r, const file_names *found) {
    if (check_all_present(r, found) == RS_OK) {
        for (int kind = RS_WEIGHTS_FILE; kind <= RS_WEIGHTS_FILE + r->has_optimizer; kind++)
            RS_TRY(expect_files(r, kind));
        return check_no_strays(r, found);
    }
    rs_error missing = *r->err;
    if (missing.status == RS_ECORRUPT && check_no_strays(r, found) != RS_OK)
        return rs_wrap(r->err, "%.*s, and", (int)strcspn(missing.message, ";"), missing.message);
    *r->err = missing;
    return rs_error_status(r->err);
}

static rs_status find_cell_meta(json_object **out, rs_hybrid_reader *r, rs_cell cell) {
    rs_label key = rs_meta_cell_key(cell);
    char name[sizeof key.text + 32];
    *out = rs_json_get(rs_json_get(r->meta, "sharding_metas"), key.text);
    snprintf(name, sizeof name, "shard_meta.%s.json", key.text);
    if (!*out)
        RS_TRY(rs_source_json(out, r->source, name, r->metadata->arena, r->err));
    if (!rs_json_first(rs_json_get(*out, "structure_name_mapping")).key)
        return rs_fail(r->err, RS_ECORRUPT,
                       "%s/" RS_META_NAME " has no structure_name_mapping for %s",
                       r->metadata->path, key.text);
    return RS_OK;
}

static rs_status read_meta(rs_hybrid_reader *r) {
    rs_layout *layout = &r->metadata->layout;
    RS_NEW(r->cells, rs_cell_count(&layout->topology), r->metadata->arena, r->err);
    for (int index = 0; index < rs_cell_count(&layout->topology); index++)
        RS_TRY(find_cell_meta(&r->cells[index], r, rs_cell_at(&layout->topology, index)));
    const char *strategy = rs_json_string(rs_json_get(r->cells[0], "sharding_strategy"));
    if (strategy && !rs_same(strategy, "ShardingV1") && !rs_same(strategy, "ShardingV2"))
        return rs_fail(r->err, RS_EUNSUPPORTED, "%s/" RS_META_NAME ": strategy \"%s\" is unknown",
                       r->metadata->path, strategy);
    layout->topology.strategy = rs_same(strategy, "ShardingV2") ? RS_V2 : RS_V1;
    layout->topology.overlap = rs_json_is_true(rs_json_get(r->cells[0], "enable_overlap"));
    r->is_strategy_known = true;
    r->kept->meta = r->meta;
    r->kept->cells = r->cells;
    return rs_meta_declare_unknown(r);
}

/* Only 3.x writes its version into config.json, or shapes into model_meta.json. A config that the
 * user gave says nothing of the job. */
static rs_status find_version(rs_hybrid_reader *r) {
    bool is_paddle2;
    json_object *config;
    json_object *version;
    rs_status status = rs_source_json(&config, r->source, "config.json", r->scratch, r->err);
    if (status != RS_OK && status != RS_ECORRUPT)
        return status;
    if (status == RS_OK && json_object_object_get_ex(config, "paddlenlp_version", &version))
        is_paddle2 = !rs_json_string(version) || rs_starts_with(rs_json_string(version), "2.");
    else
        is_paddle2 = r->meta && !rs_json_get(r->cells[0], "param_meta");
    rs_variant_set(&r->metadata->layout.variant, RS_PADDLE2, is_paddle2);
    return RS_OK;
}

/* What Paddle's Trainers also save, in files that would look missing or misnamed. */
static rs_status refuse_other_layouts(const rs_hybrid_reader *r, const file_names *found) {
    const char *path = r->metadata->path;
    int64_t experts = 0;
    RS_EACH (name, r->source->names)
        if (!found->has_weights && fnmatch("*model*.pdparams*", *name, FNM_PERIOD) == 0)
            return rs_fail(
                r->err, RS_EUNSUPPORTED,
                "%s has its weights in %s. Of what Paddle's Trainers save, reshard reads "
                "whole models in model_state.pdparams and LoRA adapters, and no other "
                "kind of adapter",
                path, *name);
    if (!rs_json_integer(&experts, rs_paddle_argument(r->metadata, "expert_parallel_degree")))
        rs_json_integer(&experts, rs_paddle_argument(r->metadata, "expert_model_parallel_size"));
    if (experts > 1 && !r->source->manifest)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s was saved with Paddle's expert_parallel_degree %" PRId64
                       ", which spreads experts over the sharding ranks; reshard reads that only "
                       "from a flex or unified checkpoint",
                       path, experts);
    if (r->has_safe_weights && !found->weights_name_shards)
        return rs_fail(
            r->err, RS_EUNSUPPORTED,
            "%s has each rank's weights in safetensors files (PaddleFormers' sharding_io "
            "with save_to_hf), which reshard reads only with save_sharded_model",
            path);
    return RS_OK;
}

/* Without the optimizer, its masters are still needed if the sharded variant has bf16 weights. */
static bool needs_masters(const rs_hybrid_reader *r) {
    const rs_topology *topology = &r->metadata->layout.topology;
    for (int index = 0; r->meta && index < rs_cell_count(topology); index++) {
        const json_object *details = rs_json_get(r->cells[index], "param_meta");
        int64_t code = 0;
        RS_JSON_EACH (entry, details)
            if (rs_json_integer(&code, rs_json_at(entry.value, 1)) &&
                (code == rs_paddle_dtype_code(RS_BF16) || code == RS_OLD_BF16_CODE))
                return true;
        if (!details)
            return true;
    }
    return false;
}

static rs_status find_degrees(rs_hybrid_reader *r, file_names *found) {
    rs_topology *topology = &r->metadata->layout.topology;
    if (!r->source->manifest) {
        set_plain_degrees(r, found);
        topology->overlap = r->job.overlap && topology->pp > 1;
    }
    r->is_joined &= topology->tp > 1;
    if (found->weights_name_shards ||
        (r->names_shards && !found->has_weights && rs_source_has(r->source, RS_META_NAME))) {
        size_t file;
        RS_TRY(rs_source_use(&file, r->source, RS_META_NAME, r->err));
        RS_TRY(rs_source_json(&r->meta, r->source, RS_META_NAME, r->metadata->arena, r->err));
        RS_TRY(set_meta_degrees(r, found));
    }
    if (rs_topology_check(topology, r->err) != RS_OK) {
        r->err->status = RS_ECORRUPT;
        return rs_wrap(r->err, "%s", r->metadata->path);
    }
    for (int kind = RS_WEIGHTS_FILE; kind <= RS_OPTIMIZER_FILE; kind++)
        RS_NEW(r->kept->entries[kind], (size_t)rs_cell_count(topology) * topology->sharding,
               r->metadata->arena, r->err);
    return RS_OK;
}

rs_status rs_hybrid_discover_ranks(rs_hybrid_reader *r) {
    const rs_open_options *options = r->source->options;
    if (r->kept->script) {
        r->has_optimizer = r->kept->script->files[RS_OPTIMIZER_FILE] && !options->skips_optimizer;
        r->metadata->layout.topology = rs_single_rank;
        return find_degrees(r, &(file_names){0});
    }
    file_names found = count_names(r);
    bool should_have_optimizer =
        rs_source_has(r->source, RS_SCHEDULER_NAME) ||
        (rs_paddle_is_step_folder(r->source) && !r->source->manifest && !r->job.omits_optimizer);
    RS_TRY(refuse_other_layouts(r, &found));
    r->has_optimizer = found.has_optimizer ||
                       (found.weights_name_shards && !r->job.omits_optimizer) ||
                       (should_have_optimizer && !options->wants_weights_only);
    r->has_optimizer &= !options->skips_optimizer;
    r->names_shards = found.named[RS_AXIS_SHARD] > 0;
    r->names_experts = found.named[RS_AXIS_MOE] > 0;
    r->is_strategy_known = r->source->manifest != NULL;
    RS_TRY(find_degrees(r, &found));
    RS_TRY(check_files(r, &found));
    RS_TRY(rs_stop_at_faults(r->source->options->faults, r->err));
    if (r->meta)
        RS_TRY(read_meta(r));
    if (options->skips_optimizer && needs_masters(r)) {
        r->has_optimizer = r->takes_only_masters = true;
        RS_TRY(check_files(r, &found));
        RS_TRY(rs_stop_at_faults(r->source->options->faults, r->err));
    }
    return r->source->manifest ? RS_OK : find_version(r);
}
