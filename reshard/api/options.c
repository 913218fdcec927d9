/* The converter's options, each declared once: its name, help, commands and field. */
#include "options.h"
#include "command.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* An option's flags say which commands take it. */
enum {
    CONVERT = 1,
    SYNTH = 2,
    INSPECT = 4,
    VERIFY = 8,
    DIFF = 16,
    AVERAGE = 32,
    LOAD = 64, /* rs_checkpoint_open and rs_load together */
    REWRITING = CONVERT | AVERAGE,
    WRITING = REWRITING | SYNTH,
    OPENING = REWRITING | INSPECT | VERIFY | DIFF | LOAD,
    MOVING = WRITING | VERIFY | DIFF | LOAD
};

/* In the order of their bits. */
static const char *const command_names[] = {"convert", "synth",   "inspect", "verify",
                                            "diff",    "average", "load"};

static rs_status parse_names(void *field, const rs_option_input *in) {
    const char *text = in->text;
    if (text[0] == ',' || rs_ends_with(text, ",") || strstr(text, ",,") || strchr(text, ' '))
        return rs_option_expected(in, "names with commas between them");
    return rs_parse_texts(field, in);
}

/* The field is the whole rs_options. The registry checks the name. */
static rs_status parse_format(void *field, const rs_option_input *in) {
    rs_options *options = field;
    RS_TRY(rs_parse_text((void *)&options->format, in));
    options->request.names_format = true;
    return RS_OK;
}

static bool set_setting(rs_settings *settings, const char *pair) {
    const struct {
        const char *key;
        rs_setting *setting;
        double bound;
    } known[] = {
        {"lr=", &settings->lr, INFINITY},
        {"beta1=", &settings->beta1, 1},
        {"beta2=", &settings->beta2, 1},
        {"epsilon=", &settings->epsilon, INFINITY},
        {"weight_decay=", &settings->weight_decay, INFINITY},
    };
    for (size_t i = 0; i < RS_COUNT(known); i++) {
        if (!rs_starts_with(pair, known[i].key))
            continue;
        char *end;
        const char *digits = pair + strlen(known[i].key);
        double number = strtod(digits, &end);
        *known[i].setting = (rs_setting){.is_given = true, .value = number};
        return end != digits && *end == '\0' && number >= 0 && number < known[i].bound;
    }
    settings->fused = strcasecmp(pair, "fused=true") == 0 ? RS_YES : RS_NO;
    return settings->fused == RS_YES || strcasecmp(pair, "fused=false") == 0;
}

static rs_status parse_settings(void *field, const rs_option_input *in) {
    rs_settings settings = *(rs_settings *)field;
    char *rest;
    RS_TRY(rs_arena_printf((const char **)&rest, in->arena, in->err, "%s", in->text));
    while (rest)
        if (!set_setting(&settings, strsep(&rest, ",")))
            return rs_option_expected(in, "pairs such as beta2=0.95,weight_decay=0.1");
    *(rs_settings *)field = settings;
    return RS_OK;
}

static rs_status parse_dtype(void *field, const rs_option_input *in) {
    rs_dtype dtype = rs_dtype_parse(in->text, RS_SPELL_SHORT);
    if (dtype == RS_NO_DTYPE)
        dtype = rs_dtype_parse(in->text, RS_SPELL_LONG);
    if (rs_same(in->text, "fp8"))
        dtype = RS_F8_E4M3;
    else if (!rs_dtype_is_castable(dtype))
        return rs_option_expected(in, "one of those words");
    *(rs_dtype *)field = dtype;
    return RS_OK;
}

static rs_status parse_fusion(void *field, const rs_option_input *in) {
    rs_request *request = field;
    bool has_both = rs_same(in->text, "qkv,ffn") || rs_same(in->text, "ffn,qkv");
    bool has_qkv = has_both || rs_same(in->text, "qkv");
    bool has_ffn = has_both || rs_same(in->text, "ffn");
    if (!has_qkv && !has_ffn && !rs_same(in->text, "none"))
        return rs_option_expected(in, "one of those words");
    request->fuse_qkv = has_qkv ? RS_YES : RS_NO;
    request->fuse_ffn = has_ffn ? RS_YES : RS_NO;
    return RS_OK;
}

static rs_status parse_replicas(void *field, const rs_option_input *in) {
    int choice = 0;
    RS_TRY(rs_parse_word(&choice, in));
    *(bool *)field = choice == 1;
    return RS_OK;
}

static rs_status parse_factors(void *field, const rs_option_input *in) {
    rs_factors factors = {0};
    double total = 0;
    char *end;
    for (const char *at = in->text; at; at = *end == ',' ? end + 1 : NULL) {
        double factor = strtod(at, &end);
        bool is_in_range = factor == 0 || (factor >= 1e-100 && factor <= 1e100);
        if (end == at || (*end != ',' && *end != '\0') || !is_in_range)
            return rs_option_expected(in, "a positive number or 0 for each source, such as 3,2,1");
        RS_PUSH(factors, fabs(factor), in->arena, in->err); /* -0 is 0 */
        total += factor;
    }
    if (total == 0)
        return rs_option_expected(in, "a positive number for at least one source");
    *(rs_factors *)field = factors;
    return RS_OK;
}

/* These two make weights that the optimizer's state does not fit. Their field is the whole
 * rs_options. */
static rs_status parse_base(void *field, const rs_option_input *in) {
    rs_options *options = field;
    RS_TRY(rs_parse_text((void *)&options->base, in));
    options->request.is_weights_only = true;
    return RS_OK;
}

static rs_status parse_ema(void *field, const rs_option_input *in) {
    rs_options *options = field;
    RS_TRY(rs_parse_switch(&options->takes_ema, in));
    options->request.is_weights_only |= options->takes_ema;
    return RS_OK;
}

#define AT(field) offsetof(rs_options, field)

#define FORMAT_SECTION "Options of some formats"

/* The registry's names, as "a|b". fill_infos fills it. */
static char format_names[512];

static const rs_option table[] = {
    // clang-format off
    {.section = "The target",
     .name = "to", .value = "FORMAT", .flags = WRITING,
     .help = "the format",
     .parse = parse_format,
     .words = format_names},
    {.name = "like", .value = "CKPT", .flags = WRITING,
     .help = "take the topology and all names from a checkpoint of the new job",
     .parse = rs_parse_text, .offset = AT(like)},
    {.name = "args", .value = "JOB", .flags = WRITING,
     .help = "take the format, topology and settings from the new job's JSON or YAML file",
     .parse = rs_parse_text, .offset = AT(request.job.path)},
    {.name = "dialect", .value = "NAME", .flags = WRITING | LOAD,
     .help = "whose names and layout the job has: one of its family's dialects",
     .parse = rs_parse_text, .offset = AT(request.dialect)},
    {.name = "fuse", .value = "qkv,ffn|qkv|ffn|none", .flags = WRITING | LOAD,
     .help = "which projections the job fuses",
     .parse = parse_fusion, .offset = AT(request)},
    {.name = "weights-only", .flags = WRITING | DIFF,
     .help = "leave out the optimizer state and the step",
     .parse = rs_parse_switch, .offset = AT(request.is_weights_only)},
    {.name = "drop", .value = "NAME,...", .flags = REWRITING | LOAD,
     .help = "accept the loss of state that the target cannot hold; a refusal names it",
     .parse = parse_names, .offset = AT(request.drops)},
    {.name = "settings", .value = "KEY=X,...", .flags = WRITING,
     .help = "optimizer settings that the source lacks: lr, beta1, beta2, epsilon, weight_decay, fused",
     .parse = parse_settings, .offset = AT(request.settings)},
    {.name = "dtype", .value = "bf16|fp16|fp32|fp8", .flags = WRITING,
     .help = "cast or dequantise the weights; fp8 quantises them in blocks, for hf",
     .parse = parse_dtype, .offset = AT(request.dtype)},
    {.name = "seed", .value = "N", .flags = SYNTH,
     .help = "chooses the values (default 0)",
     .parse = rs_parse_uint64, .offset = AT(seed)},

    {.section = "Topology",
     .name = "tp", .value = "N", .flags = WRITING | LOAD,
     .help = "tensor-parallel degree",
     .parse = rs_parse_int, .offset = AT(request.topology.tp), .low = 1, .high = RS_MAX_DEGREE},
    {.name = "pp", .value = "N", .flags = WRITING,
     .help = "pipeline stages",
     .parse = rs_parse_int, .offset = AT(request.topology.pp), .low = 1, .high = RS_MAX_DEGREE},
    {.name = "vpp", .value = "N", .flags = WRITING,
     .help = "virtual stages on each pipeline stage",
     .parse = rs_parse_int, .offset = AT(request.topology.vpp), .low = 1, .high = RS_MAX_DEGREE},
    {.name = "ep", .value = "N", .flags = WRITING,
     .help = "expert-parallel degree",
     .parse = rs_parse_int, .offset = AT(request.topology.ep), .low = 1, .high = RS_MAX_DEGREE},
    {.name = "dp", .value = "N", .flags = WRITING,
     .help = "data-parallel replicas; they store nothing",
     .parse = rs_parse_int, .offset = AT(request.topology.dp), .low = 1, .high = RS_MAX_DEGREE},
    {.name = "sharding", .value = "N", .flags = WRITING,
     .help = "ranks that share the optimizer state",
     .parse = rs_parse_int, .offset = AT(request.topology.sharding), .low = 1, .high = RS_MAX_DEGREE},
    {.name = "strategy", .value = "v1|v2|stage2|stage3", .flags = WRITING,
     .help = "how they share it; deepspeed takes ZeRO-1, ZeRO-2 or ZeRO-3, and dcp has only FSDP",
     .parse = rs_parse_strategy, .offset = AT(request.strategy), .constant = 1},
    {.name = "stage-layers", .value = "A,B,...", .flags = WRITING,
     .help = "layers on each stage, or in each virtual chunk",
     .parse = rs_parse_indices, .offset = AT(request.topology.stage_layers)},

    {.section = FORMAT_SECTION,
     .name = "bucket-mb", .value = "X", .flags = WRITING,
     .help = "v2: the job's buffer size in MiB (default 256)",
     .parse = rs_parse_mib, .offset = AT(request.topology.bucket_bytes)},
    {.name = "overlap", .flags = WRITING,
     .help = "v2: the job's pipeline overlaps sharding's communication",
     .parse = rs_parse_constant, .offset = AT(request.overlap), .constant = RS_YES},
    {.name = "no-overlap", .flags = WRITING,
     .help = "v2: it does not",
     .parse = rs_parse_constant, .offset = AT(request.overlap), .constant = RS_NO},
    {.name = "segment-size", .value = "N", .flags = WRITING,
     .help = "stage 3: tensors with more elements are sliced (default 1048576)",
     .parse = rs_parse_uint64, .offset = AT(request.topology.segment_elements), .low = 1, .high = 0x1p62},
    
    {.section = "The source",
     .name = "also", .value = "DIR", .flags = CONVERT | INSPECT | VERIFY | LOAD,
     .help = "another folder with files of the same checkpoint; may be repeated",
     .parse = rs_parse_texts, .offset = AT(open.further_folders)},
    {.name = "config", .value = "FILE", .flags = OPENING,
     .help = "the model's config.json, in place of the checkpoint's",
     .parse = rs_parse_text, .offset = AT(open.config_path)},
    {.name = "model-config", .value = "JSON", .flags = LOAD,
     .help = "the config to assume for a checkpoint that has none",
     .parse = rs_parse_text, .offset = AT(model_config)},
    {.name = "rules", .value = "FILE", .flags = OPENING | SYNTH,
     .help = "rules for a model of no built-in family",
     .parse = rs_parse_text, .offset = AT(open.rules_path)},
    {.name = "base", .value = "MODEL", .flags = REWRITING,
     .help = "merge the source's adapters into this model, and write only the weights",
     .parse = parse_base},
    {.name = "adapter-config", .value = "FILE", .flags = REWRITING,
     .help = "the adapters' adapter_config.json, in place of the checkpoint's",
     .parse = rs_parse_text, .offset = AT(adapter_config)},
    {.name = "ema", .flags = REWRITING,
     .help = "write only the weights, and take them from their moving average",
     .parse = parse_ema},
    {.name = "last", .value = "N", .flags = AVERAGE,
     .help = "the sources are a run folder's N newest checkpoints, newest first",
     .parse = rs_parse_int, .offset = AT(last), .low = 1, .high = RS_MAX_DEGREE},
    {.name = "weights", .value = "A,B,...", .flags = AVERAGE,
     .help = "how much each source counts, 0 or more (default equally)",
     .parse = parse_factors, .offset = AT(factors)},
    {.name = "replicas", .value = "check|first", .flags = OPENING,
     .help = "refuse copies that differ (default), or take the first",
     .parse = parse_replicas, .offset = AT(open.trusts_replicas)},

    {.section = "Running",
     .name = "memory", .value = "SIZE", .flags = MOVING,
     .help = "memory for buffers, at least 64K (default 256M, or 384M with a bucket)",
     .parse = rs_parse_memory, .offset = AT(resources.memory), .low = RS_LEAST_MEMORY},
    {.name = "threads", .value = "N", .flags = MOVING,
     .help = "threads that read and write (default two a core, from 4 to 16)",
     .parse = rs_parse_int, .offset = AT(resources.threads), .low = 1, .high = RS_MAX_DEGREE},
    {.name = "verify", .flags = WRITING,
     .help = "read the result back and compare fingerprints, before it takes DST's name",
     .parse = rs_parse_switch, .offset = AT(verifies)},
    {.name = "dry-run", .flags = WRITING | LOAD,
     .help = "say what would be written, and write nothing",
     .parse = rs_parse_switch, .offset = AT(is_dry_run)},
    {.name = "force", .flags = WRITING,
     .help = "replace a checkpoint at DST, once the new one is complete",
     .parse = rs_parse_switch, .offset = AT(replaces)},

    {.section = "The report",
     .name = "tensors", .flags = INSPECT,
     .help = "list every parameter",
     .parse = rs_parse_switch, .offset = AT(lists_tensors)},
    {.name = "html", .value = "FILE", .flags = INSPECT,
     .help = "also write a page that shows the ranks, and which holds what",
     .parse = rs_parse_text, .offset = AT(page)},
    {0},
    // clang-format on
};

/* The flags of the formats' rows that a command takes. */
static unsigned format_flags(unsigned command) {
    return (command & WRITING ? RS_WRITE_OPTION : 0) |
           (command & REWRITING ? RS_CONVERT_OPTION : 0) | (command & OPENING ? RS_READ_OPTION : 0);
}

static void list_options(rs_option_list *list, unsigned command) {
    rs_option_list_add(list, table, command, NULL);
    for (const rs_format *const *format = rs_formats; *format; format++)
        for (const rs_option *row = (*format)->options; row && row->name; row++)
            if (row->flags & format_flags(command) && !rs_option_list_find(list, row->name))
                rs_option_list_insert(list,
                                      (rs_option_entry){.option = row, .section = FORMAT_SECTION});
}

/* What rs_option_at lends, for each command. An entry without a name follows the last. */
static rs_option_info infos[RS_COUNT(command_names)][RS_OPTION_LIST_CAPACITY + 1];

static void fill_infos(void) {
    for (const rs_format *const *format = rs_formats; *format; format++) {
        size_t used = strlen(format_names);
        snprintf(format_names + used, sizeof format_names - used, "%s%s", used ? "|" : "",
                 (*format)->name);
    }
    for (size_t i = 0; i < RS_COUNT(command_names); i++) {
        rs_option_list list = {0};
        list_options(&list, 1U << i);
        rs_option_info *next = infos[i];
        RS_EACH_OPTION (entry, &list) {
            const rs_option *option = entry->option;
            *next++ = (rs_option_info){
                .name = option->name, .value = option->value, .help = option->help};
        }
    }
}

static pthread_once_t infos_once = PTHREAD_ONCE_INIT;

void rs_list_command_options(rs_option_list *list, const char *command) {
    pthread_once(&infos_once, fill_infos);
    for (size_t bit = 0; bit < RS_COUNT(command_names); bit++)
        if (rs_same(command, command_names[bit]))
            list_options(list, 1U << bit);
}

const rs_option_info *rs_option_at(const char *command, size_t index) {
    pthread_once(&infos_once, fill_infos);
    for (size_t i = 0; i < RS_COUNT(command_names) && index < RS_OPTION_LIST_CAPACITY; i++)
        if (rs_same(command, command_names[i]) && infos[i][index].name)
            return &infos[i][index];
    return NULL;
}

rs_status rs_options_new(rs_options **out, rs_error *err) {
    *out = calloc(1, sizeof **out);
    return *out ? RS_OK : rs_out_of_memory(err);
}

void rs_options_free(rs_options *options) {
    if (options)
        rs_arena_free(&options->arena);
    free(options);
}

/* Keeps a format's option as text for the format that it will be judged by. It is parsed here too,
 * so that a bad value is refused when it is given. */
static rs_status keep_for_format(rs_options *options, const rs_format *format, const rs_option *row,
                                 const char *value, rs_error *err) {
    rs_given_option given = {.name = row->name};
    rs_given_options one = {.items = &given, .count = 1};
    const void *parsed;
    if (value)
        RS_TRY(rs_arena_printf(&given.text, &options->arena, err, "%s", value));
    RS_TRY(rs_format_parse_options(&parsed, format, &one, &options->arena, err));
    rs_given_options *kept = row->flags & RS_READ_OPTION ? &options->open.format_options
                                                         : &options->request.format_options;
    RS_PUSH(*kept, given, &options->arena, err);
    return RS_OK;
}

rs_status rs_options_set(rs_options *options, const char *name, const char *value, rs_error *err) {
    for (const rs_format *const *format = rs_formats; *format; format++)
        if (rs_format_option(*format, name))
            return keep_for_format(options, *format, rs_format_option(*format, name), value, err);
    pthread_once(&infos_once, fill_infos);
    rs_option_list list = {0};
    rs_option_list_add(&list, table, 0, options);
    return rs_option_list_set(&list, name, value, &options->arena, err);
}

void rs_options_set_progress(rs_options *options,
                             bool (*progress)(void *state, uint64_t bytes_done,
                                              uint64_t bytes_total),
                             void *state) {
    options->resources.progress = progress;
    options->resources.progress_state = state;
}
