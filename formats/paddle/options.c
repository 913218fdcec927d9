#include "options.h"

#include "container/shard_set.h"
#include "saved.h"

static rs_status parse_version(void *field, const rs_option_input *in) {
    const char *text = in->text;
    if ((text[0] != '2' && text[0] != '3') || (text[1] != '\0' && text[1] != '.'))
        return rs_option_expected(in, "2 or 3");
    *(rs_choice *)field = text[0] == '2' ? RS_YES : RS_NO;
    return RS_OK;
}

#define AT(field) offsetof(rs_paddle_options, field)

// clang-format off
#define JOB_OPTIONS \
    {"sequence-parallel", NULL, "paddle: the job has sequence parallelism", \
     rs_parse_constant, AT(sequence_parallel), .constant = RS_YES, .flags = RS_WRITE_OPTION}, \
    {"no-sequence-parallel", NULL, "paddle: it does not", \
     rs_parse_constant, AT(sequence_parallel), .constant = RS_NO, .flags = RS_WRITE_OPTION}, \
    {"paddle-version", "2|3", "paddle: the job's major version of PaddleNLP", \
     parse_version, AT(is_paddle2), .flags = RS_WRITE_OPTION}

const rs_option rs_hybrid_options[] = {
    {"plain", NULL, "paddle: for a job without --load_sharded_model",
     rs_parse_switch, AT(is_plain), .flags = RS_WRITE_OPTION},
    JOB_OPTIONS,
    {"predict-names", NULL, "paddle: use stock PaddleNLP's static names, whatever the source has",
     rs_parse_switch, AT(predicts_names), .flags = RS_CONVERT_OPTION},
    {"trust-file-names", NULL, "paddle, megatron: do not check that each rank's file holds that rank's part",
     rs_parse_switch, AT(trusts_file_names), .flags = RS_READ_OPTION},
    {0},
};

const rs_option rs_unified_options[] = {
    JOB_OPTIONS,
    {"max-shard-size", "SIZE", RS_SHARD_SIZE_HELP,
     rs_parse_size, AT(shard_bytes), .flags = RS_WRITE_OPTION},
    {0},
};

const rs_option rs_flex_options[] = {JOB_OPTIONS, {0}};
// clang-format on

const rs_switch_label rs_paddle_switches[] = {
    {RS_SEQUENCE_PARALLEL, "sequence parallel"},
    {RS_PADDLE2, "PaddleNLP 2.x"},
    {0},
};

bool rs_paddle_trusts_file_names(const rs_source *source) {
    const rs_paddle_options *options = source->format_options;
    return options->trusts_file_names || source->options->only_lists_files;
}

/* PaddleNLP 2.x has no flag for the size of its buckets. One of our own formats may have been given
 * any size since such a job saved. */
static rs_status fit_buckets_to_paddle2(rs_plan *target, rs_error *err) {
    rs_topology *topology = &target->metadata.layout.topology;
    bool is_asked = target->request->topology.bucket_bytes != 0;
    bool is_jobs_own = rs_starts_with(target->reference->format, RS_PADDLE) ||
                       topology->bucket_bytes % RS_MIB != 0;
    if (is_asked && topology->bucket_bytes != RS_DEFAULT_BUCKET_BYTES)
        return rs_fail(err, RS_EUSAGE, "PaddleNLP 2.x has no buffer size but 256 MiB");
    if (!rs_is_paddle2(&target->reference->layout) || !is_jobs_own)
        topology->bucket_bytes = RS_DEFAULT_BUCKET_BYTES;
    return RS_OK;
}

rs_status rs_paddle_plan_shards(rs_plan *target, bool has_rank_files, rs_error *err) {
    const rs_paddle_options *asked = rs_paddle_asked(target);
    rs_layout *layout = &target->metadata.layout;
    RS_TRY(rs_plan_topology(target, has_rank_files, err));
    rs_variant_set(&layout->variant, RS_SEQUENCE_PARALLEL,
                   rs_chosen(asked->sequence_parallel, rs_is_sequence_parallel(layout)));
    rs_variant_set(&layout->variant, RS_PADDLE2,
                   rs_chosen(asked->is_paddle2, rs_is_paddle2(layout)));
    if (target->request->topology.ep > 0 && target->format->cut_by_loader & RS_HAS_EP)
        rs_variant_set(&layout->variant, RS_WHOLE_EXPERTS, target->request->topology.ep > 1);
    if (rs_is_paddle2(layout))
        RS_TRY(fit_buckets_to_paddle2(target, err));
    return rs_plan_shards(target, err);
}
