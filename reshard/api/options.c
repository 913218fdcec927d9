/* Every option, declared once: its name, help, commands and field. */
#include "command.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>

enum {
    CONVERT = 1,
    SYNTH = 2,
    INSPECT = 4,
    VERIFY = 8,
    DIFF = 16
};
enum {
    WRITING = CONVERT | SYNTH,
    OPENING = CONVERT | INSPECT | VERIFY | DIFF
};
enum {
    MOVING = WRITING | VERIFY | DIFF
};

static const char *const command_names[] = {"convert", "synth", "inspect", "verify", "diff"};

/* Parses `value` into `field`. Returns false if it is not valid. */
typedef bool parser(void *field, const char *value, rs_options *options);

static bool parse_whole(uint64_t *out, const char **rest, const char *text) {
    char *end;
    errno = 0;
    *out = strtoull(text, &end, 10);
    *rest = end;
    return isdigit((unsigned char)text[0]) && errno == 0;
}

static bool set_number(void *field, const char *value, rs_options *options) {
    (void)options;
    return parse_whole(field, &value, value) && *value == '\0';
}

static bool set_count(void *field, const char *value, rs_options *options) {
    return set_number(field, value, options) && *(uint64_t *)field - 1 < INT64_MAX;
}

static bool set_degree(void *field, const char *value, rs_options *options) {
    uint64_t degree;
    if (!set_count(&degree, value, options) || degree > RS_MAX_DEGREE)
        return false;
    *(int *)field = (int)degree;
    return true;
}

/* A size such as 64K, 5GB or 1.5GiB, or 0. A unit without the "i" is a power of `thousand`. */
static uint64_t parse_bytes(const char *value, double thousand) {
    static const char units[] = "KMGT";
    char *end;
    double bytes = strtod(value, &end);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        bytes *= pow(end[1] == 'i' ? 1024 : thousand, (double)(unit - units + 1));
        end += 1 + (end[1] == 'i');
    }
    return bytes >= 1 && bytes < 1e18 && !end[*end == 'B'] ? (uint64_t)bytes : 0;
}

static bool set_memory(void *field, const char *value, rs_options *options) {
    (void)options;
    *(uint64_t *)field = parse_bytes(value, 1024);
    return *(uint64_t *)field >= RS_LEAST_MEMORY;
}

static bool set_file_size(void *field, const char *value, rs_options *options) {
    (void)options;
    *(uint64_t *)field = parse_bytes(value, 1000);
    return *(uint64_t *)field > 0;
}

static bool set_mebibytes(void *field, const char *value, rs_options *options) {
    (void)options;
    char *end;
    double bytes = strtod(value, &end) * (double)RS_MIB;
    bool is_valid = *end == '\0' && bytes >= 1 && bytes < 1e18;
    *(uint64_t *)field = is_valid ? (uint64_t)bytes : 0;
    return is_valid;
}

static bool set_text(void *field, const char *value, rs_options *options) {
    rs_error ignored;
    return value[0] && rs_arena_printf(field, &options->arena, &ignored, "%s", value) == RS_OK;
}

static rs_status push_text(rs_names *list, const char *value, rs_arena *arena, rs_error *err) {
    RS_TRY(rs_arena_printf(&value, arena, err, "%s", value));
    RS_PUSH(*list, value, arena, err);
    return RS_OK;
}

static bool add_text(void *field, const char *value, rs_options *options) {
    rs_error ignored;
    return value[0] && push_text(field, value, &options->arena, &ignored) == RS_OK;
}

static bool add_words(void *field, const char *value, rs_options *options) {
    return value[0] != ',' && !rs_ends_with(value, ",") && !strstr(value, ",,") &&
           !strchr(value, ' ') && add_text(field, value, options);
}

static bool set_format(void *field, const char *value, rs_options *options) {
    options->request.names_format = true;
    return set_text(field, value, options);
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

static bool set_settings(void *field, const char *value, rs_options *options) {
    char *rest;
    if (!set_text((void *)&rest, value, options))
        return false;
    while (rest)
        if (!set_setting(field, strsep(&rest, ",")))
            return false;
    return true;
}

static bool set_stage_layers(void *field, const char *value, rs_options *options) {
    rs_indices *list = field;
    *list = (rs_indices){0};
    list->items = rs_arena_alloc(&options->arena, strlen(value), sizeof *list->items);
    uint64_t layers;
    while (list->items && parse_whole(&layers, &value, value) && layers <= INT32_MAX) {
        list->items[list->count++] = layers;
        if (*value != ',')
            return *value == '\0';
        value++;
    }
    return false;
}

static bool set_strategy(void *field, const char *value, rs_options *options) {
    (void)options;
    *(int *)field = 0;
    for (int strategy = 0; strategy < RS_STRATEGY_COUNT; strategy++)
        if (rs_same(value, rs_strategy_names[strategy]))
            *(int *)field = strategy + 1;
    return *(int *)field != 0;
}

static bool set_dtype(void *field, const char *value, rs_options *options) {
    (void)options;
    rs_dtype dtype = rs_dtype_parse(value, RS_SPELL_SHORT);
    *(rs_dtype *)field = dtype != RS_NO_DTYPE ? dtype : rs_dtype_parse(value, RS_SPELL_LONG);
    return rs_dtype_is_castable(*(rs_dtype *)field);
}

static bool set_fusion(void *field, const char *value, rs_options *options) {
    (void)field;
    bool has_both = rs_same(value, "qkv,ffn") || rs_same(value, "ffn,qkv");
    options->request.fuse_qkv = has_both || rs_same(value, "qkv") ? RS_YES : RS_NO;
    options->request.fuse_ffn = has_both || rs_same(value, "ffn") ? RS_YES : RS_NO;
    return options->request.fuse_qkv == RS_YES || options->request.fuse_ffn == RS_YES ||
           rs_same(value, "none");
}

static bool set_paddle_version(void *field, const char *value, rs_options *options) {
    (void)options;
    *(rs_choice *)field = value[0] == '2' ? RS_YES : RS_NO;
    return (value[0] == '2' || value[0] == '3') && (value[1] == '\0' || value[1] == '.');
}

static bool set_replicas(void *field, const char *value, rs_options *options) {
    (void)options;
    *(bool *)field = rs_same(value, "first");
    return *(bool *)field || rs_same(value, "check");
}

/* Switches get their own name as the value. */
static bool set_switch(void *field, const char *name, rs_options *options) {
    (void)options;
    *(bool *)field = name != NULL;
    return true;
}

static bool set_choice(void *field, const char *name, rs_options *options) {
    (void)options;
    *(rs_choice *)field = rs_starts_with(name, "no-") ? RS_NO : RS_YES;
    return true;
}

#define AT(field) offsetof(rs_options, field)

static const struct option {
    rs_option_info info;
    unsigned commands;
    parser *parse;
    size_t offset;
} table[] = {
    // clang-format off
    {{"to", "FORMAT", "one of native, paddle, paddle-unified, paddle-flex, hf, dcp, deepspeed, megatron, safetensors, hdf5"},
     WRITING, set_format, AT(format)},
    {{"tp", "N", "tensor-parallel degree"},
     WRITING, set_degree, AT(request.topology.tp)},
    {{"pp", "N", "pipeline stages"},
     WRITING, set_degree, AT(request.topology.pp)},
    {{"vpp", "N", "virtual stages on each pipeline stage"},
     WRITING, set_degree, AT(request.topology.vpp)},
    {{"ep", "N", "expert-parallel degree"},
     WRITING, set_degree, AT(request.topology.ep)},
    {{"dp", "N", "data-parallel replicas; they store nothing"},
     WRITING, set_degree, AT(request.topology.dp)},
    {{"sharding", "N", "ranks that share the optimizer state"},
     WRITING, set_degree, AT(request.topology.sharding)},
    {{"strategy", "v1|v2|stage2|stage3", "how they share it"},
     WRITING, set_strategy, AT(request.strategy)},
    {{"bucket-mb", "X", "v2: the job's buffer size in MiB (PaddleNLP's default is 256)"},
     WRITING, set_mebibytes, AT(request.topology.bucket_bytes)},
    {{"overlap", NULL, "v2: the job has enable_sharding_comm_overlap"},
     WRITING, set_choice, AT(request.overlap)},
    {{"no-overlap", NULL, "v2: it does not"},
     WRITING, set_choice, AT(request.overlap)},
    {{"segment-size", "N", "stage 3: tensors with more elements are sliced (default 1048576)"},
     WRITING, set_count, AT(request.topology.segment_elements)},
    {{"stage-layers", "A,B,...", "layers on each stage, or in each virtual chunk"},
     WRITING, set_stage_layers, AT(request.topology.stage_layers)},
    {{"like", "CKPT", "take the topology and all names from a checkpoint of the new job"},
     WRITING, set_text, AT(like)},
    {{"dialect", "NAME", "whose names and layout the job has: paddlenlp, paddleformers..."},
     WRITING, set_text, AT(request.dialect)},
    {{"plain", NULL, "paddle: for a job without --load_sharded_model"},
     WRITING, set_switch, AT(request.is_plain)},
    {{"fuse", "qkv,ffn|qkv|ffn|none", "which projections the job fuses"},
     WRITING, set_fusion, AT(request)},
    {{"sequence-parallel", NULL, "paddle: the job has sequence parallelism"},
     WRITING, set_choice, AT(request.sequence_parallel)},
    {{"no-sequence-parallel", NULL, "paddle: it does not"},
     WRITING, set_choice, AT(request.sequence_parallel)},
    {{"paddle-version", "2|3", "paddle: the job's major version of PaddleNLP"},
     WRITING, set_paddle_version, AT(request.is_paddle2)},
    {{"predict-names", NULL, "paddle: use stock PaddleNLP's static names, whatever the source has"},
     CONVERT, set_switch, AT(request.predicts_names)},
    {{"max-shard-size", "SIZE", "hf: tensors in one file, such as 500MB or 2GiB (default 5GB)"},
     WRITING, set_file_size, AT(request.shard_bytes)},
    {{"roots", "MODEL,OPTIMIZER", "dcp: where the job keeps them (default model,optimizer)"},
     WRITING, set_text, AT(request.roots)},
    {{"weights-only", NULL, "leave out the optimizer state and the step"},
     WRITING | DIFF, set_switch, AT(request.is_weights_only)},
    {{"drop", "NAME,...", "accept the loss of state that the target cannot hold; a refusal names it"},
     CONVERT, add_words, AT(request.drops)},
    {{"settings", "KEY=X,...", "optimizer settings that the source lacks: lr, beta1, beta2, epsilon, weight_decay, fused"},
     WRITING, set_settings, AT(request.settings)},
    {{"dtype", "bf16|fp16|fp32", "cast the weights"},
     WRITING, set_dtype, AT(request.dtype)},
    {{"compress", NULL, "hdf5: shuffle and zlib"},
     WRITING, set_switch, AT(request.compresses)},
    {{"also", "DIR", "another folder with files of the same checkpoint; may be repeated"},
     CONVERT | INSPECT | VERIFY, add_text, AT(open.further_folders)},
    {{"config", "FILE", "the model's config.json, in place of the checkpoint's"},
     OPENING, set_text, AT(open.config_path)},
    {{"rules", "FILE", "rules for a model of no built-in family"},
     OPENING | SYNTH, set_text, AT(open.rules_path)},
    {{"replicas", "check|first", "refuse copies that differ (default), or take the first"},
     OPENING, set_replicas, AT(open.trusts_replicas)},
    {{"trust-file-names", NULL, "paddle: do not check that each rank's file holds that rank's part"},
     OPENING, set_switch, AT(open.trusts_file_names)},
    {{"seed", "N", "chooses the values (default 0)"},
     SYNTH, set_number, AT(seed)},
    {{"tensors", NULL, "list every parameter"},
     INSPECT, set_switch, AT(lists_tensors)},
    {{"html", "FILE", "also write a page that shows the ranks, and which holds what"},
     INSPECT, set_text, AT(page)},
    {{"memory", "SIZE", "memory for buffers, at least 64K (default 256M)"},
     MOVING, set_memory, AT(resources.memory)},
    {{"threads", "N", "threads that read and write (default two a core, from 4 to 16)"},
     MOVING, set_degree, AT(resources.threads)},
    {{"verify", NULL, "read the result back and compare fingerprints, before it takes DST's name"},
     WRITING, set_switch, AT(verifies)},
    {{"dry-run", NULL, "say what would be written, and write nothing"},
     WRITING, set_switch, AT(is_dry_run)},
    {{"force", NULL, "replace a checkpoint at DST, once the new one is complete"},
     WRITING, set_switch, AT(replaces)},
    // clang-format on
};

const rs_option_info *rs_option_at(const char *command, size_t index) {
    for (size_t bit = 0; bit < RS_COUNT(command_names); bit++)
        for (size_t i = 0; i < RS_COUNT(table) && rs_same(command, command_names[bit]); i++)
            if ((table[i].commands >> bit & 1) && index-- == 0)
                return &table[i].info;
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

static const char *what_fits(const struct option *option) {
    if (option->parse == set_degree)
        return "a whole number from 1 to 65536";
    if (option->parse == set_count || option->parse == set_mebibytes)
        return "a number above 0";
    if (option->parse == set_number)
        return "a whole number";
    if (option->parse == set_memory || option->parse == set_file_size)
        return "a size such as 512M";
    if (option->parse == set_stage_layers)
        return "whole numbers with commas between them";
    if (option->parse == add_words)
        return "names with commas between them";
    if (option->parse == set_settings)
        return "pairs such as beta2=0.95,weight_decay=0.1";
    return strchr(option->info.value, '|') ? "one of those words" : "a name";
}

rs_status rs_options_set(rs_options *options, const char *name, const char *value, rs_error *err) {
    const struct option *option = table;
    while (!rs_same(option->info.name, name))
        if (++option == table + RS_COUNT(table))
            return rs_fail(err, RS_EUSAGE, "there is no option --%s", name);
    const rs_option_info *info = &option->info;
    if (!info->value && value)
        return rs_fail(err, RS_EUSAGE, "--%s takes no value", name);
    if (info->value && !value)
        return rs_fail(err, RS_EUSAGE, "--%s needs a value: %s", name, info->value);
    rs_options before = *options;
    if (option->parse((char *)options + option->offset, value ? value : name, options))
        return RS_OK;
    before.arena = options->arena;
    *options = before;
    return rs_fail(err, RS_EUSAGE, "\"%s\" is no value for --%s %s: %s; give %s", value, name,
                   info->value, info->help, what_fits(option));
}

void rs_options_set_progress(rs_options *options,
                             bool (*progress)(void *state, uint64_t bytes_done,
                                              uint64_t bytes_total),
                             void *state) {
    options->resources.progress = progress;
    options->resources.progress_state = state;
}
