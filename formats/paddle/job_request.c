/* What a job's arguments ask of a target. An absent key has the Trainer's default, as the job will
 * see it, except the type and the fusion: those stay the source's, and the printed flags say so. */
#include "saved.h"

#include "family/adapters.h"
#include "family/family.h"
#include "paddle/job_file.h"

/* Keys that no other framework's trainer has, and keys that transformers' has too. */
#define OWN_KEYS                                                                                   \
    "*_parallel_degree virtual_pp_degree *_model_parallel_size sharding sharding_* split_param "   \
    "unified_checkpoint *_checkpoint_format *_sharded_model amp_master_grad continue_training "    \
    "use_expert_parallel fuse_attention_* fine_tuning trainer_args"
#define COMMON_KEYS "per_device_train_batch_size learning_rate max_steps output_dir bf16"
/* Of a model's config, and of jobs that run on PyTorch. */
#define FOREIGN_KEYS                                                                               \
    "architectures vocab_size deepspeed fsdp finetuning_type zero_optimization train_batch_size "  \
    "train_micro_batch_size_per_gpu"

#define FORMERS_KEYS                                                                               \
    "*_checkpoint_format fine_tuning compute_type train_dataset_type convert_from_hf"
#define FORMERS_1_KEYS                                                                             \
    "*_model_parallel_size sharding_parallel_size data_parallel_size split_param "                 \
    "recompute_num_layers _attn_implementation"
#define OLD_KEYS "*_parallel_degree virtual_pp_degree"

typedef struct job_reader {
    rs_job_reader *base;
    rs_request *request;
    const json_object *arguments;
    rs_trainer trainer;
    int64_t tp, pp, vpp, ep, dp, sharding, sequence_ranks; /* 0 where the file gives none */
    int strategy; /* an rs_strategy plus 1, or 0 without sharding */
    rs_error *err;
} job_reader;

static bool has_key(const json_object *arguments, const char *keys) {
    RS_JSON_EACH (member, arguments)
        if (rs_matches_any(keys, member.key, 0))
            return true;
    return false;
}

bool rs_paddle_is_job(const rs_job_reader *r) {
    const json_object *file = r->request->job.file;
    bool is_expected = rs_starts_with(r->format ? r->format : r->source->format, RS_PADDLE);
    return !has_key(file, FOREIGN_KEYS) &&
           (has_key(file, OWN_KEYS) || (is_expected && has_key(file, COMMON_KEYS)));
}

/* ---- Values, each of which may have several keys. ---- */

static rs_status read_count(int64_t *out, const job_reader *r, const char *keys, int64_t most) {
    const char *first = NULL;
    RS_JSON_EACH (member, r->arguments) {
        int64_t count = 0;
        if (rs_matches_any(keys, member.key, 0))
            RS_TRY(rs_job_count(&count, r->base, member.key, member.value, most));
        if (count == 0)
            continue;
        if (first && count != *out)
            return rs_fail(r->err, RS_EUSAGE,
                           "%s: \"%s\" is %" PRId64 ", but \"%s\" is %" PRId64 "; remove one",
                           r->request->job.path, member.key, count, first, *out);
        first = member.key;
        *out = count;
    }
    return RS_OK;
}

/* Any key can turn it on. Without any, `out` stays as it is. */
static rs_status read_switch(bool *out, const job_reader *r, const char *keys) {
    bool is_any_on = false;
    RS_JSON_EACH (member, r->arguments) {
        if (!member.value || !rs_matches_any(keys, member.key, 0))
            continue;
        RS_TRY(rs_job_switch(out, r->base, member.key, member.value));
        is_any_on |= *out;
        *out = is_any_on;
    }
    return RS_OK;
}

static const char *text_of(const job_reader *r, const char *key) {
    return json_object_get_string(rs_json_get(r->arguments, key));
}

static rs_status refuse_word(const job_reader *r, const char *key, const char *words) {
    return rs_fail(r->err, RS_EUSAGE, "%s: \"%s\" is \"%.80s\"; give %s", r->request->job.path, key,
                   text_of(r, key), words);
}

/* ---- The job. ---- */

/* PaddleNLP and PaddleFormers 0.x share most keys. The source's Trainer settles what is open. */
static rs_trainer find_trainer(const job_reader *r) {
    const rs_metadata *source = r->base->source;
    bool is_paddles = rs_starts_with(source->format, RS_PADDLE);
    rs_trainer before = is_paddles ? rs_trainer_of(source) : RS_PADDLENLP;
    bool is_formers = has_key(r->arguments, FORMERS_KEYS);
    bool is_old = has_key(r->arguments, OLD_KEYS) ||
                  (rs_json_is_true(rs_json_get(r->arguments, "unified_checkpoint")) &&
                   !text_of(r, "load_checkpoint_format"));
    if (r->request->dialect)
        return rs_trainer_of_dialect(r->request->dialect);
    if (has_key(r->arguments, FORMERS_1_KEYS))
        return RS_FORMERS_1;
    if (is_old)
        return is_formers || before == RS_FORMERS_0 ? RS_FORMERS_0 : RS_PADDLENLP;
    return is_formers && before == RS_PADDLENLP ? RS_FORMERS_1 : before;
}

/* PaddleFormers 1.x has stage 1 with split_param unless it is told otherwise. */
static rs_status read_topology(job_reader *r) {
    const char *stage = text_of(r, RS_KEYS_STAGE);
    bool splits = r->trainer == RS_FORMERS_1;
    RS_TRY(read_count(&r->tp, r, RS_KEYS_TP, RS_MAX_DEGREE));
    RS_TRY(read_count(&r->pp, r, RS_KEYS_PP, RS_MAX_DEGREE));
    RS_TRY(read_count(&r->vpp, r, RS_KEYS_VPP, RS_MAX_DEGREE));
    RS_TRY(read_count(&r->ep, r, RS_KEYS_EP, RS_MAX_DEGREE));
    RS_TRY(read_count(&r->dp, r, RS_KEYS_DP, RS_MAX_DEGREE));
    RS_TRY(read_count(&r->sharding, r, RS_KEYS_SHARDING, RS_MAX_DEGREE));
    RS_JSON_EACH (member, r->arguments) {
        int64_t ranks = 0;
        if (rs_matches_any(RS_KEYS_SEQUENCE_RANKS, member.key, 0))
            RS_TRY(rs_job_count(&ranks, r->base, member.key, member.value, RS_MAX_DEGREE));
        r->sequence_ranks = ranks > r->sequence_ranks ? ranks : r->sequence_ranks;
    }
    RS_TRY(read_switch(&splits, r, RS_KEYS_SPLIT_PARAM));
    if ((!stage && r->trainer == RS_FORMERS_1) || ((!stage || !*stage) && r->sharding > 1))
        stage = "stage1";
    if (rs_same(stage, "stage1"))
        r->strategy = (splits ? RS_V2 : RS_V1) + 1;
    else if (rs_same(stage, "stage2") || rs_same(stage, "stage3"))
        r->strategy = (rs_same(stage, "stage2") ? RS_STAGE2 : RS_STAGE3) + 1;
    else if (stage && *stage)
        return refuse_word(r, RS_KEYS_STAGE, "stage1, stage2, stage3 or \"\"");
    else
        r->sharding = 1;
    return RS_OK;
}

/* Under stage 3 the Trainer turns unified checkpoints off. */
static rs_status choose_format(const job_reader *r) {
    const char *word = text_of(r, "load_checkpoint_format");
    const char *asked = r->base->format;
    bool is_unified = false;
    bool is_auto = false;
    RS_TRY(read_switch(&is_unified, r, "unified_checkpoint"));
    RS_TRY(read_switch(&is_auto, r, "enable_auto_parallel"));
    if (is_auto)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: reshard writes no checkpoints for \"enable_auto_parallel\"",
                       r->request->job.path);
    if (r->trainer == RS_FORMERS_1 && !has_key(r->arguments, "load_checkpoint_format"))
        word = "flex_checkpoint";
    else if (!word || !*word)
        word = is_unified ? "unified_checkpoint" : "sharding_io";
    if (!rs_matches_any("flex_checkpoint unified_checkpoint sharding_io", word, 0))
        return refuse_word(r, "load_checkpoint_format",
                           "flex_checkpoint, unified_checkpoint or sharding_io");
    is_unified =
        rs_same(word, "unified_checkpoint") && (r->strategy != RS_STAGE3 + 1 || r->sharding == 1);
    const char *own = rs_same(word, "flex_checkpoint") ? RS_FLEX
                      : is_unified                     ? RS_UNIFIED
                                                       : RS_PADDLE;
    bool overrides = asked && !rs_same(asked, own) && rs_starts_with(asked, RS_PADDLE);
    r->base->format = overrides ? asked : own;
    return overrides ? rs_job_note_override(r->base, "to") : RS_OK;
}

/* The source's dialect stays if it is of the job's Trainer, since it may be a variant of that. */
static void choose_dialect(job_reader *r) {
    const rs_metadata *source = r->base->source;
    const rs_family *family = source->model.family;
    const char *format = r->base->format;
    if (r->request->dialect || r->base->has_like)
        return;
    if (rs_same(format, RS_FLEX))
        r->trainer = RS_FORMERS_1;
    if (r->trainer == RS_PADDLENLP && family &&
        !rs_family_dialect_fits(family, rs_trainer_dialects[RS_PADDLENLP], RS_PADDLE, format) &&
        rs_family_dialect_fits(family, rs_trainer_dialects[RS_FORMERS_0], RS_PADDLE, format))
        r->trainer = RS_FORMERS_0;
    if (!rs_starts_with(source->format, RS_PADDLE) || rs_trainer_of(source) != r->trainer)
        r->request->dialect = rs_trainer_dialects[r->trainer];
}

/* ---- The request. ---- */

/* A degree of -1 stands for all the ranks that the launcher starts. */
static rs_status take_degrees(const job_reader *r, bool is_hybrid) {
    rs_job_reader *base = r->base;
    rs_topology *asked = &r->request->topology;
    bool has_experts = false;
    RS_TRY(read_switch(&has_experts, r, RS_KEYS_EXPERT_PARALLEL));
    RS_TRY(rs_job_take(&asked->tp, base, "tp", r->tp ? (int)r->tp : 1));
    RS_TRY(rs_job_take(&asked->pp, base, "pp", r->pp ? (int)r->pp : 1));
    RS_TRY(rs_job_take(&asked->vpp, base, "vpp", r->vpp && asked->pp > 1 ? (int)r->vpp : 1));
    RS_TRY(rs_job_take(&asked->sharding, base, "sharding", (int)r->sharding));
    RS_TRY(rs_job_take(&r->request->strategy, base, "strategy", r->strategy));
    if (!r->request->strategy)
        r->request->strategy = RS_V1 + 1;
    if (has_experts && is_hybrid) {
        RS_TRY(rs_job_take(&asked->ep, base, "ep", (int)r->dp));
    } else {
        RS_TRY(rs_job_take(&asked->dp, base, "dp", (int)r->dp));
        if (is_hybrid && (asked->ep || base->has_like || base->source->layout.topology.ep > 1))
            RS_TRY(rs_job_take(&asked->ep, base, "ep", 1));
    }
    r->request->job.leaves_ranks_open = !is_hybrid && (!asked->sharding || r->sequence_ranks > 1);
    if (!is_hybrid && r->ep > 0)
        RS_TRY(rs_job_take(&asked->ep, base, "ep", (int)r->ep));
    if (!is_hybrid || base->has_like)
        return RS_OK;
    if (!asked->sharding && rs_job_resumes(base))
        return rs_fail(r->err, RS_EUSAGE,
                       "%s shards over all ranks, and does not say how many there are; give "
                       "--sharding N, where N is the job's ranks / (tp %d x pp %d)",
                       r->request->job.path, asked->tp, asked->pp);
    if (has_experts && !asked->ep)
        return rs_fail(r->err, RS_EUSAGE,
                       "%s divides the experts among the data-parallel ranks, and does not say how "
                       "many there are; give --ep N",
                       r->request->job.path);
    return RS_OK;
}

/* `opposite` may be NULL. Options that the user gave come later, and so win. */
static rs_status take_format_switch(const job_reader *r, const char *name, const char *opposite) {
    rs_given_options all = {0};
    RS_PUSH(all, (rs_given_option){.name = name}, r->base->arena, r->err);
    RS_EACH (given, r->request->format_options) {
        if (rs_same(given->name, opposite))
            RS_TRY(rs_job_note_override(r->base, opposite));
        RS_PUSH(all, *given, r->base->arena, r->err);
    }
    r->request->format_options = all;
    return RS_OK;
}

static rs_status take_choice(rs_choice *field, const job_reader *r, const char *option,
                             bool is_on) {
    int value = (int)*field;
    RS_TRY(rs_job_take(&value, r->base, option, is_on ? RS_YES : RS_NO));
    *field = (rs_choice)value;
    return RS_OK;
}

/* What shapes the rank files of a hybrid checkpoint, beside the degrees. */
static rs_status take_rank_files(const job_reader *r) {
    rs_request *request = r->request;
    rs_topology *asked = &request->topology;
    rs_strategy strategy = request->strategy - 1;
    bool is_sharded = asked->sharding != 1;
    bool loads_shards = false;
    bool overlaps = false;
    bool fuses = false;
    int64_t bucket_mb = RS_DEFAULT_BUCKET_BYTES / RS_MIB;
    RS_TRY(read_switch(&loads_shards, r, "load_sharded_model"));
    RS_TRY(read_switch(&overlaps, r, RS_KEYS_PIPELINE_OVERLAP));
    RS_TRY(read_switch(&fuses, r, "*stage1_tensor_fusion"));
    RS_TRY(read_count(&bucket_mb, r, RS_KEYS_BUCKET_MB, INT32_MAX));
    fuses = fuses && is_sharded && strategy == RS_V1 && asked->pp == 1 && rs_job_resumes(r->base);
    if (r->ep > 1 || r->sequence_ranks > 1 || fuses)
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s has %s, for which reshard writes no rank files; let the job load a "
                       "unified or flex checkpoint",
                       request->job.path,
                       fuses       ? "stage 1's tensor fusion"
                       : r->ep > 1 ? "an expert-parallel degree within the sharding group"
                                   : "sep or context parallelism");
    if (is_sharded && strategy <= RS_V2 && !loads_shards)
        RS_TRY(take_format_switch(r, "plain", NULL));
    if (is_sharded && strategy == RS_STAGE3 && !asked->segment_elements)
        asked->segment_elements = RS_DEFAULT_SEGMENT;
    if (!is_sharded || strategy != RS_V2)
        return RS_OK;
    if (asked->bucket_bytes && asked->bucket_bytes != (uint64_t)bucket_mb * RS_MIB)
        RS_TRY(rs_job_note_override(r->base, "bucket-mb"));
    if (!asked->bucket_bytes)
        asked->bucket_bytes = (uint64_t)bucket_mb * RS_MIB;
    return take_choice(&request->overlap, r, "overlap",
                       overlaps && asked->pp > 1 && (asked->sharding || r->base->has_like) &&
                           rs_job_resumes(r->base));
}

/* At level O1 the weights stay in fp32. compute_type replaces the two switches. */
static rs_status take_dtype(const job_reader *r) {
    const char *type = text_of(r, "compute_type");
    bool is_bf16 = false;
    bool is_fp16 = false;
    RS_TRY(read_switch(&is_bf16, r, "bf16"));
    RS_TRY(read_switch(&is_fp16, r, "fp16"));
    if (type) {
        is_fp16 = rs_same(type, "fp16");
        is_bf16 = !is_fp16 && !rs_same(type, "float32");
    }
    if (is_bf16 && is_fp16)
        return rs_fail(r->err, RS_EUSAGE, "%s has both \"bf16\" and \"fp16\"; remove one",
                       r->request->job.path);
    if (!is_bf16 && !is_fp16 && !type && !text_of(r, "bf16"))
        return RS_OK;
    bool is_mixed = !rs_same(text_of(r, "fp16_opt_level"), "O1");
    return rs_job_take_dtype(r->base, is_mixed && is_bf16   ? RS_BF16
                                      : is_mixed && is_fp16 ? RS_F16
                                                            : RS_F32);
}

static rs_status take_fusion(rs_choice *field, const job_reader *r, const char *key, bool before) {
    bool is_on = before;
    RS_TRY(read_switch(&is_on, r, key));
    if (!text_of(r, key) || r->trainer == RS_FORMERS_1 ||
        (is_on == before && !*field && !r->base->has_like))
        return RS_OK;
    return take_choice(field, r, "fuse", is_on);
}

static rs_status take_model(const job_reader *r) {
    const rs_metadata *source = r->base->source;
    const rs_variant *before = &source->layout.variant;
    const char *tuning = text_of(r, "fine_tuning");
    bool is_parallel = false;
    bool has_lora = tuning && !strcasecmp(tuning, "lora");
    RS_TRY(take_dtype(r));
    RS_TRY(take_fusion(&r->request->fuse_qkv, r, "fuse_attention_qkv", before->fuse_qkv));
    RS_TRY(take_fusion(&r->request->fuse_ffn, r, "fuse_attention_ffn", before->fuse_ffn));
    RS_TRY(read_switch(&is_parallel, r, "sequence_parallel"));
    is_parallel = is_parallel && r->request->topology.tp > 1;
    RS_TRY(take_format_switch(r, is_parallel ? "sequence-parallel" : "no-sequence-parallel",
                              is_parallel ? "no-sequence-parallel" : "sequence-parallel"));
    RS_TRY(read_switch(&has_lora, r, "lora"));
    if (has_lora && rs_job_resumes(r->base) && !rs_model_first_tuning(&source->model))
        return rs_fail(r->err, RS_EUSAGE,
                       "%s trains LoRA adapters, and %s has none, so the job cannot resume its "
                       "optimizer; give --weights-only to start from its weights",
                       r->request->job.path, source->path);
    return RS_OK;
}

static rs_status take_training(const job_reader *r) {
    rs_job_file *job = &r->request->job;
    const struct {
        const char *key;
        rs_setting *setting;
    } settings[] = {
        {RS_KEYS_LR, &job->settings.lr},
        {RS_KEYS_BETA1, &job->settings.beta1},
        {RS_KEYS_BETA2, &job->settings.beta2},
        {RS_KEYS_EPSILON, &job->settings.epsilon},
        {RS_KEYS_WEIGHT_DECAY, &job->settings.weight_decay},
    };
    for (size_t i = 0; i < RS_COUNT(settings); i++)
        RS_TRY(rs_job_setting(settings[i].setting, r->base, settings[i].key,
                              rs_json_get(r->arguments, settings[i].key)));
    RS_TRY(read_count(&job->micro_batch, r, RS_KEYS_MICRO_BATCH, RS_MOST_SAMPLES));
    RS_TRY(read_count(&job->accumulation, r, RS_KEYS_ACCUMULATION, RS_MOST_SAMPLES));
    if (job->accumulation <= 1) /* scripts that take a global batch derive the accumulation */
        RS_TRY(read_count(&job->global_batch, r, RS_KEYS_GLOBAL_BATCH, RS_MOST_SAMPLES));
    if (job->global_batch)
        job->accumulation = 0;
    else if (job->micro_batch && !job->accumulation)
        job->accumulation = 1;
    RS_TRY(rs_job_check_optimizer(r->base, text_of(r, "optim")));
    return rs_job_take_settings(r->base, "the job will train with the file's");
}

rs_status rs_paddle_read_job(rs_job_reader *base) {
    json_object *arguments;
    RS_TRY(rs_paddle_flatten_job(&arguments, base->request->job.file, base->arena, base->err));
    job_reader r = {
        .base = base, .request = base->request, .arguments = arguments, .err = base->err};
    r.trainer = find_trainer(&r);
    RS_TRY(read_topology(&r));
    RS_TRY(choose_format(&r));
    choose_dialect(&r);
    bool is_hybrid = rs_same(base->format, RS_PADDLE);
    RS_TRY(take_degrees(&r, is_hybrid));
    if (is_hybrid)
        RS_TRY(take_rank_files(&r));
    RS_TRY(take_model(&r));
    return take_training(&r);
}
