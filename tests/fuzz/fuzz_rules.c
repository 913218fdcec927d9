/* What users type: a rules file, or else an expression and the value of an option. */
#include "fuzz.h"

#include "family/expression.h"

static const char config[] =
    "{\"model_type\": \"llama\", \"hidden_size\": 8, \"intermediate_size\": 4, \"vocab_size\": 6,"
    "\"num_hidden_layers\": 2, \"num_attention_heads\": 2, \"num_local_experts\": 2,"
    "\"num_experts\": 2, \"moe_num_experts\": 2, \"moe_intermediate_size\": 4,"
    "\"max_position_embeddings\": 4, \"mlp_only_layers\": [0], \"rope_parameters\": {\"a\": 0.5}}";

static void plan(memory_disk *disk, const char *format, rs_topology topology) {
    rs_options options = {.io = &disk->io, .format = format, .is_dry_run = true};
    options.request.topology = topology;
    options.open.rules_path = "/rules.json";
    rs_report *report;
    rs_error err = {0};
    fuzz_accepts(rs_synth(&report, "/config.json", "/target", &options, &err), &err);
    rs_report_free(report);
}

static void use_as_rules(const uint8_t *data, size_t size) {
    static const char *const formats[] = {"paddle", "megatron", "paddle-unified", "paddle-flex"};
    memory_disk *disk = memory_disk_new(NULL);
    memory_disk_put(disk, "/config.json", config, strlen(config));
    memory_disk_put(disk, "/rules.json", data, size);
    if (size % 5 == RS_COUNT(formats))
        plan(disk, "hf", (rs_topology){0});
    else
        plan(disk, formats[size % 5], (rs_topology){.tp = 2, .pp = 2});
    memory_disk_free(disk);
}

static void use_as_option(const char *text, size_t choice) {
    rs_options *options;
    rs_error err;
    size_t count = 1;
    while (rs_option_at("convert", count))
        count++;
    if (rs_options_new(&options, &err) != RS_OK)
        abort();
    const char *name = rs_option_at("convert", choice % count)->name;
    fuzz_accepts(rs_options_set(options, name, text, &err), &err);
    rs_options_free(options);
}

static rs_status use_as_text(rs_file *file, rs_arena *arena, rs_error *err) {
    const char *text;
    json_object *parsed;
    RS_TRY(rs_file_read_all(&text, file, arena, err));
    RS_TRY(rs_json_parse(&parsed, config, strlen(config), arena, err));
    if (*text)
        use_as_option(text + 1, (unsigned char)*text);
    rs_scope scope = {parsed, .topology = &rs_single_rank, .arena = arena};
    return rs_expand(&text, &scope, text, err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!memchr(data, '"', size))
        return fuzz_file(data, size, use_as_text);
    use_as_rules(data, size);
    return 0;
}
