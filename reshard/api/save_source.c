/* From what each rank gives rs_save_begin to the source that all of them plan from. */
#include "save.h"

#include "store/folder.h"

/* ---- Sending shards. Each is a header, three numbers for each axis, then its name, its slot and
 * its aliases as C strings, and zeros up to a whole word. ---- */

typedef struct sent_shard {
    uint64_t words; /* of the whole record */
    uint32_t aliases;
    uint16_t dtype;
    uint16_t ndim;
    uint64_t begin;
    uint64_t end;
    uint64_t bits; /* the value of a tensor that has one element */
} sent_shard;

static void pack(rs_text *text, const rs_declared_shard *shard) {
    size_t first = text->size;
    size_t axis_bytes = shard->whole.ndim * sizeof(uint64_t);
    sent_shard header = {
        .dtype = shard->dtype, .ndim = shard->whole.ndim, .begin = shard->begin, .end = shard->end};
    if (rs_shape_elements(&shard->whole) == 1 && shard->begin < shard->end && shard->values)
        memcpy(&header.bits, shard->values, rs_dtype_size(shard->dtype));
    rs_text_append(text, &header, sizeof header);
    rs_text_append(text, shard->whole.dims, axis_bytes);
    rs_text_append(text, shard->start, axis_bytes);
    rs_text_append(text, shard->size.dims, axis_bytes);
    rs_text_append(text, shard->name, strlen(shard->name) + 1);
    rs_text_append(text, shard->slot, strlen(shard->slot) + 1);
    for (const char *const *alias = shard->aliases; alias && *alias; alias++, header.aliases++)
        rs_text_append(text, *alias, strlen(*alias) + 1);
    rs_text_append(text, &(uint64_t){0}, -text->size % sizeof(uint64_t));
    header.words = (text->size - first) / sizeof(uint64_t);
    if (!text->failed)
        memcpy(text->bytes + first, &header, sizeof header);
}

static rs_status unpack(rs_declared_shards *out, rs_words words, rs_arena *arena, rs_error *err) {
    sent_shard header;
    for (size_t at = 0; at < words.count; at += header.words) {
        char *record = (char *)&words.items[at];
        memcpy(&header, record, sizeof header);
        size_t axis_bytes = header.ndim * sizeof(uint64_t);
        const char *axes = record + sizeof header;
        rs_declared_shard shard = {
            .name = axes + 3 * axis_bytes,
            .dtype = header.dtype,
            .whole.ndim = header.ndim,
            .size.ndim = header.ndim,
            .begin = header.begin,
            .end = header.end,
            .values = record + offsetof(sent_shard, bits),
        };
        memcpy(shard.whole.dims, axes, axis_bytes);
        memcpy(shard.start, axes + axis_bytes, axis_bytes);
        memcpy(shard.size.dims, axes + 2 * axis_bytes, axis_bytes);
        shard.slot = strchr(shard.name, '\0') + 1;
        const char **aliases = NULL;
        if (header.aliases > 0)
            RS_NEW(aliases, header.aliases + 1, arena, err);
        for (uint32_t i = 0; i < header.aliases; i++)
            aliases[i] = strchr(i > 0 ? aliases[i - 1] : shard.slot, '\0') + 1;
        shard.aliases = aliases;
        RS_PUSH(*out, shard, arena, err);
    }
    return RS_OK;
}

static rs_status declare(rs_declared_shards *own, rs_words *words, const rs_save_contents *contents,
                         const rs_command *command) {
    RS_TRY(rs_declare_shards(own, contents->shards, contents->shard_count,
                             !command->options->is_dry_run, command->arena, command->err));
    rs_text text = {.arena = command->arena};
    RS_EACH (shard, *own) {
        if (shard->copy)
            return rs_fail(command->err, RS_EUSAGE,
                           "the %s of '%s' has a `copy` function, but a save reads host memory; "
                           "fill that in `before`",
                           shard->slot, shard->name);
        pack(&text, shard);
    }
    *words = (rs_words){.items = (void *)text.bytes, .count = text.size / sizeof(uint64_t)};
    return rs_text_check(&text, command->err);
}

/* ---- The rest of the contents. ---- */

/* A member that would be dropped is refused, since it may be a mistyped one. */
static rs_status read_run(rs_run_state *out, const char *run, rs_arena *arena, rs_error *err) {
    rs_json_writer json = {.arena = arena};
    json_object *given;
    json_object *understood;
    RS_TRY(rs_json_parse(&given, run, strlen(run), arena, err));
    rs_run_state_from_json(out, given);
    rs_run_state_to_json(&json, NULL, out);
    RS_TRY(rs_json_tree(&understood, &json, err));
    RS_JSON_EACH (member, given) {
        const json_object *value = rs_json_get(understood, member.key);
        bool is_number = json_object_is_type(member.value, json_type_double) ||
                         json_object_is_type(member.value, json_type_int);
        if (!value && rs_same(member.key, "optimizer_step") && out->optimizer_step != RS_UNKNOWN)
            continue; /* it is the step */
        if (!value || (json_object_is_type(value, json_type_double) && !is_number))
            return rs_fail(err, RS_EUSAGE,
                           "\"%s\" is no member of a run, or has a wrong value; see "
                           "docs/formats/native.md",
                           member.key);
    }
    return RS_OK;
}

static rs_status attach_files(rs_metadata *source, const rs_save_contents *contents,
                              const rs_command *command) {
    for (size_t i = 0; i < contents->file_count; i++) {
        const rs_save_file *file = &contents->files[i];
        if (!file->name || !rs_path_is_confined(file->name) ||
            rs_same(file->name, "reshard.json") || rs_metadata_attachment(source, file->name) ||
            (file->size > 0 && !file->bytes))
            return rs_fail(command->err, RS_EUSAGE,
                           "file %zu of the save, \"%s\", needs its bytes, and a name of its own "
                           "inside the checkpoint",
                           i, file->name ? file->name : "");
        RS_TRY(rs_metadata_attach_bytes(
            source, (rs_attachment){.name = file->name, .belonging = RS_OF_MODEL}, file->bytes,
            file->size, command->disk, command->err));
    }
    return RS_OK;
}

/* The options' topology is the job's. The target then follows it as a conversion follows its
 * source, so degrees that its format does not express do no harm. */
static rs_status describe_job(rs_layout *out, rs_metadata *source, const char *config,
                              const rs_command *command) {
    const rs_options *options = command->options;
    rs_error *err = command->err;
    rs_plan trial = {.request = &options->request, .reference = source};
    json_object *json;
    if (config && rs_json_parse(&json, config, strlen(config), source->arena, err) != RS_OK)
        return rs_wrap(err, "the `config` of a save");
    if (config)
        RS_TRY(
            rs_metadata_adopt_config(source, json, options->open.rules_path, command->disk, err));
    RS_TRY(rs_format_named(&trial.format, "native", err));
    RS_TRY(rs_plan_topology(&trial, true, err));
    *out = trial.metadata.layout;
    return rs_topology_check(&out->topology, err);
}

static rs_status make_source(rs_metadata *source, rs_job_shards shards, const rs_words *sent,
                             rs_declared_shards own, const rs_save_contents *contents,
                             const rs_metadata *described, rs_command *command) {
    rs_error *err = command->err;
    rs_declared_shards *by_rank;
    rs_layout job;
    RS_NEW(by_rank, shards.ranks, command->arena, err);
    by_rank[shards.rank] = own;
    for (int rank = 0; rank < shards.ranks; rank++)
        if (rank != shards.rank)
            RS_TRY(unpack(&by_rank[rank], sent[rank], command->arena, err));
    shards.by_rank = by_rank;
    if (described) {
        source->model.config = described->model.config;
        source->model.family = described->model.family;
        job = described->layout;
    } else {
        RS_TRY(describe_job(&job, source, contents->config, command));
    }
    if (contents->run && read_run(&source->run, contents->run, source->arena, err) != RS_OK)
        return rs_wrap(err, "the `run` of a save");
    RS_TRY(attach_files(source, contents, command));
    source->layout.variant = job.variant;
    RS_TRY(rs_job_source_make(source, &shards, command->notes, err));
    source->layout.topology = job.topology;
    return rs_metadata_remove_offsets(source, err);
}

rs_status rs_save_describe(rs_metadata *source, const rs_save_contents *contents,
                           const rs_metadata *described, rs_peers *peers, rs_command *command) {
    rs_error *err = command->err;
    rs_declared_shards own = {0};
    rs_words words = {0};
    rs_words *sent;
    rs_job_shards shards = {
        .rank = peers->job.rank, .ranks = peers->job.ranks, .dialect = contents->dialect};
    rs_metadata_init(source, command->arena);
    source->path = "the job's state";
    RS_TRY(rs_peers_agree(peers, declare(&own, &words, contents, command), err));
    RS_TRY(rs_peers_gather(&sent, peers, words, command->arena, err));
    return rs_peers_agree(
        peers, make_source(source, shards, sent, own, contents, described, command), err);
}
