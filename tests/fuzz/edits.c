#include "edits.h"

#include "container/safetensors.h"
#include "copy/crc.h"

#include <ctype.h>

#define SOURCE "/run/source"
#define TARGET "/run/target"
#define MOST_EDITS 4

/* An input is the sample's number, the command's, and then these, little-endian. */
typedef struct edit {
    uint8_t kind;
    uint8_t file;
    uint16_t value;
    uint32_t place;
} edit;

typedef enum edit_kind {
    SET_NUMBER,
    ADD_TO_NUMBER,
    SET_NUMBER_EVERYWHERE, /* so that ranks still agree with each other */
    SET_BYTE,
    COPY_BYTES,
    CHANGE_FILE,
    EDIT_KIND_COUNT,
} edit_kind;

/* The places in one file that are worth an edit. */
typedef struct file_map {
    int node;
    rs_indices framing; /* all but tensor data */
    rs_indices numbers; /* digits, and the operands of a pickle's integers and references */
} file_map;

typedef struct fuzz_original {
    rs_arena arena;
    memory_disk *disk;
    RS_ARRAY(file_map) files;
} fuzz_original;

static const rs_options commands[] = {
    {.format = NULL}, /* verify */
    {.format = "native"},
    {.format = "native", .request.topology = {.tp = 1, .pp = 1, .sharding = 3}},
    {.format = "paddle", .request = {.topology = {.tp = 2, .sharding = 2}, .strategy = RS_V2 + 1}},
    {.format = "paddle-unified"},
    {.format = "paddle-flex"},
    {.format = "hf"},
    {.format = "safetensors"},
    {.format = "dcp"},
    {.format = "deepspeed"},
    {.format = "megatron"},
    {.like = SOURCE},
};

/* ---- Samples. ---- */

static rs_options options_for(memory_disk *disk, const fuzz_sample *sample, rs_options options) {
    options.io = &disk->io;
    options.open.config_path = sample->config ? "/config.json" : NULL;
    options.resources = (rs_resources){.memory = RS_LEAST_MEMORY, .threads = 1};
    return options;
}

/* A zip entry whose CRC is 0 is not checked, so edits reach the parsers behind it. */
static void clear_zip_crcs(memory_bytes *content) {
    for (uint64_t at = 0; at + 20 <= content->size; at++)
        if (memcmp(content->bytes + at, "PK\1\2", 4) == 0)
            memset(content->bytes + at + 16, 0, 4);
}

static bool starts_number(const char *bytes, size_t at) {
    if (at == 0)
        return false;
    if (isdigit((unsigned char)bytes[at]))
        return !isdigit((unsigned char)bytes[at - 1]);
    return (bytes[at - 1] && strchr("JKMhj", bytes[at - 1])) || bytes[at] == '\x88' ||
           bytes[at] == '\x89';
}

static rs_status map_file(fuzz_original *original, int node, const rs_metadata *metadata,
                          rs_error *err) {
    memory_bytes *content = &original->disk->nodes[node]->content;
    file_map map = {.node = node};
    bool *is_data;
    RS_NEW(is_data, content->size, metadata->arena, err);
    RS_EACH_EXTENT (extent, metadata->extents)
        if (memory_find(original->disk, metadata->files.items[extent->file]->path) == node)
            memset(is_data + extent->offset, true, rs_extent_bytes(metadata, extent));
    clear_zip_crcs(content);
    for (size_t at = 0; at < content->size; at++) {
        if (!is_data[at])
            RS_PUSH(map.framing, at, &original->arena, err);
        if (!is_data[at] && starts_number(content->bytes, at))
            RS_PUSH(map.numbers, at, &original->arena, err);
    }
    if (map.framing.count > 0)
        RS_PUSH(original->files, map, &original->arena, err);
    return RS_OK;
}

static rs_status prepare(fuzz_original *original, const fuzz_sample *sample, rs_arena *scratch,
                         rs_error *err) {
    memory_disk *disk = original->disk;
    rs_options options = options_for(disk, sample, (rs_options){.format = sample->format});
    const char *path;
    RS_TRY(rs_arena_printf(&path, scratch, err, "%s/%s", sample->is_packed ? UNPACKED : TEST_DATA,
                           sample->folder));
    memory_disk_import(disk, sample->format ? "/sample" : SOURCE, path);
    int first_node = sample->format ? disk->node_count : 1;
    if (sample->config) {
        RS_TRY(rs_arena_printf(&path, scratch, err, TEST_DATA "/%s", sample->config));
        memory_disk_import(disk, "/config.json", path);
    }
    if (sample->format) {
        rs_report *report;
        RS_TRY(rs_convert(&report, "/sample", SOURCE, &options, err));
        rs_report_free(report);
    }
    rs_disk *files;
    rs_metadata *metadata;
    RS_TRY(rs_disk_new(&files, &disk->io, scratch, err));
    RS_TRY(rs_metadata_open(&metadata, SOURCE, &options.open, files, scratch, err));
    for (int node = first_node; node < disk->node_count; node++)
        RS_TRY(map_file(original, node, metadata, err));
    return RS_OK;
}

/* It is made at its first use, and lasts as long as the process. */
static const fuzz_original *original_of(fuzz_sample *sample) {
    if (sample->original)
        return sample->original;
    rs_arena scratch = {0};
    rs_error err;
    sample->original = calloc(1, sizeof *sample->original);
    if (!sample->original)
        abort();
    sample->original->disk = memory_disk_new(NULL);
    fuzz_require(prepare(sample->original, sample, &scratch, &err) == RS_OK, "a sample is sound",
                 err.message);
    rs_arena_free(&scratch);
    return sample->original;
}

/* ---- Edits. ---- */

static void replace_bytes(memory_bytes *content, size_t at, size_t removed, const char *text) {
    uint64_t added = strlen(text);
    uint64_t rest = content->size - at - removed;
    memory_resize(content, content->size + added);
    memmove(content->bytes + at + added, content->bytes + at + removed, rest);
    memcpy(content->bytes + at, text, added);
    memory_resize(content, at + added + rest);
}

/* A number in JSON may change its length, which a safetensors file then has to record. */
static void set_json_number(memory_bytes *content, size_t at, edit e, bool has_header) {
    static const char *const extremes[] = {
        "-1",
        "65536",
        "2147483647",
        "2147483648",
        "4294967296",
        "1e300",
        "9223372036854775807",
        "18446744073709551615",
        "0.5",
        "null",
        "[]",
        "\"\"",
        "true",
        "1099511627776",
    };
    char small[32];
    size_t length = strspn(content->bytes + at, "0123456789");
    uint64_t old = strtoull(content->bytes + at, NULL, 10);
    snprintf(small, sizeof small, "%" PRIu64,
             e.kind == ADD_TO_NUMBER ? old + e.value % 9 - 4 : (uint64_t)e.value / 2 % 64);
    bool is_extreme = e.kind != ADD_TO_NUMBER && e.value % 2;
    const char *text = is_extreme ? extremes[e.value / 2 % RS_COUNT(extremes)] : small;
    replace_bytes(content, at, length, text);
    if (has_header) {
        uint64_t header;
        memcpy(&header, content->bytes, sizeof header);
        header += strlen(text) - length;
        memcpy(content->bytes, &header, sizeof header);
    }
}

static void set_number(memory_node *node, size_t at, edit e) {
    static const uint8_t extremes[] = {0, 1, 2, 3, 0x7F, 0x80, 0xFF};
    memory_bytes *content = &node->content;
    char *byte = content->bytes + at;
    bool has_header = at > 8 && rs_safetensors_probe(content->bytes);
    if (isdigit((unsigned char)*byte) && (has_header || content->bytes[0] == '{'))
        set_json_number(content, at, e, has_header);
    else if (e.kind == ADD_TO_NUMBER)
        *byte = (char)(*byte + e.value % 9 - 4);
    else if (isdigit((unsigned char)*byte))
        *byte = (char)('0' + e.value % 10);
    else if (byte[-1] == 'J' && at + 4 <= content->size && e.value % 2)
        byte[3] = (char)extremes[e.value / 2 % sizeof extremes];
    else
        *byte = (char)(e.value % 2 ? extremes[e.value / 2 % sizeof extremes] : e.value / 2);
}

/* Finds the same number in each file by the bytes before it. */
static void set_number_everywhere(memory_disk *disk, const fuzz_original *original,
                                  const char *context, size_t size, edit e) {
    char wanted[16];
    memcpy(wanted, context, size);
    RS_EACH (map, original->files) {
        memory_node *node = disk->nodes[map->node];
        for (size_t end = node->content.size; end >= size; end--)
            if (end <= node->content.size && node->content.bytes[end - 1] == wanted[size - 1] &&
                memcmp(node->content.bytes + end - size, wanted, size) == 0)
                set_number(node, end - 1, e);
    }
}

static void change_file(memory_node *node, const memory_node *other, size_t at, uint16_t value) {
    char *name = node->place.name;
    char *digit = name + strcspn(name, "0123456789");
    if (value % 4 == 0)
        node->place.parent = MEMORY_DISK_NOWHERE;
    else if (value % 4 == 1)
        memory_resize(&node->content, at);
    else if (value % 4 == 2 && other != node)
        memory_assign(&node->content, other->content.bytes, other->content.size);
    else if (*digit)
        digit[at % strlen(digit)] = (char)('0' + value / 4 % 10);
}

static void apply(memory_disk *disk, const fuzz_original *original, edit e) {
    if (original->files.count == 0)
        abort();
    const file_map *map = &original->files.items[e.file % original->files.count];
    memory_node *node = disk->nodes[map->node];
    e.kind %= EDIT_KIND_COUNT;
    const rs_indices *places = e.kind < SET_BYTE ? &map->numbers : &map->framing;
    size_t at = places->count > 0 ? places->items[e.place % places->count] : SIZE_MAX;
    if (at >= node->content.size)
        return;
    if (getenv("RESHARD_FUZZ_EXPLAIN"))
        fprintf(stderr, "edit of kind %d with %d at byte %zu of %s\n", e.kind, e.value, at,
                node->place.name);
    char *bytes = node->content.bytes;
    size_t context = rs_min(at, 4 + e.value % 8);
    size_t from = at - rs_min(at, e.value / 16);
    const file_map *other = &original->files.items[e.value / 4 % original->files.count];
    if (e.kind == SET_NUMBER || e.kind == ADD_TO_NUMBER)
        set_number(node, at, e);
    else if (e.kind == SET_NUMBER_EVERYWHERE)
        set_number_everywhere(disk, original, bytes + at - context, context + 1, e);
    else if (e.kind == SET_BYTE)
        bytes[at] = (char)e.value;
    else if (e.kind == COPY_BYTES)
        memmove(bytes + at, bytes + from, rs_min(1 + e.value % 16, node->content.size - at));
    else
        change_file(node, disk->nodes[other->node], at, e.value);
}

/* Gives an edited reshard.json the checksum that lets it be read. */
static void reseal(memory_disk *disk) {
    static const char tail[] = ",\n  \"crc32\": \"01234567\"\n}\n";
    int node = memory_find(disk, SOURCE "/reshard.json");
    if (node < 0 || disk->nodes[node]->content.size < strlen(tail))
        return;
    memory_bytes *content = &disk->nodes[node]->content;
    size_t sealed = content->size - strlen(tail);
    snprintf(content->bytes + sealed, sizeof tail, ",\n  \"crc32\": \"%08" PRIx32 "\"\n}\n",
             rs_crc32(content->bytes, sealed));
}

/* ---- Commands. ---- */

static void run(memory_disk *disk, const rs_options *options) {
    rs_report *report;
    rs_error err = {0};
    bool converts = options->format || options->like;
    rs_status status = converts ? rs_convert(&report, SOURCE, TARGET, options, &err)
                                : rs_verify(&report, SOURCE, options, &err);
    bool has_succeeded = fuzz_accepts(status, &err);
    if (getenv("RESHARD_FUZZ_EXPLAIN"))
        fprintf(stderr, "%s\n", has_succeeded ? rs_report_text(report) : err.message);
    rs_report_free(report);
    fuzz_require((memory_find(disk, TARGET) >= 0) == (converts && has_succeeded),
                 "only a conversion that succeeds leaves a target", err.message);
    fuzz_require(disk->open_count == 0, "all files are closed", err.message);
}

int fuzz_checkpoint(const uint8_t *data, size_t size, fuzz_sample *samples, size_t sample_count) {
    if (size < 2 || data[0] >= sample_count)
        return 0;
    const fuzz_original *original = original_of(&samples[data[0]]);
    memory_disk *disk = memory_disk_new(original->disk);
    rs_options options =
        options_for(disk, &samples[data[0]], commands[data[1] % RS_COUNT(commands)]);
    if (getenv("RESHARD_FUZZ_EXPLAIN"))
        fprintf(stderr, "%s, command %zu\n", samples[data[0]].folder, data[1] % RS_COUNT(commands));
    for (size_t i = 0; i < rs_min((size - 2) / sizeof(edit), MOST_EDITS); i++) {
        edit e;
        memcpy(&e, data + 2 + i * sizeof e, sizeof e);
        apply(disk, original, e);
    }
    reseal(disk);
    run(disk, &options);
    memory_disk_free(disk);
    return 0;
}
