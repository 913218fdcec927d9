/* A save is a conversion whose source is memory. Each rank writes its own files. */
#include "checkpoint/write.h"

#include "checkpoint/attachments.h"
#include "checkpoint/retention.h"
#include "engine/conversion.h"
#include "log/console.h"
#include "registry/registry.h"
#include "store/folder.h"

#include <fnmatch.h>

static const rs_resources for_converting = {.memory = 128 * RS_MIB, .threads = 2};
static const rs_request same_topology = {0};

static rs_status keep_file(rs_save_config *save_config, const rs_attachment *attachment,
                           rs_arena *arena, rs_arena *scratch, rs_error *err) {
    rs_model_file model_file = {.bytes = {.arena = arena}};
    const char *bytes;
    RS_TRY(rs_arena_printf(&model_file.name, arena, err, "%s", attachment->name));
    RS_TRY(rs_attachment_read(&bytes, attachment, scratch, err));
    rs_text_append(&model_file.bytes, bytes, attachment->file->size);
    RS_TRY(rs_text_check(&model_file.bytes, err));
    RS_PUSH(save_config->model_files, model_file, arena, err);
    return RS_OK;
}

rs_status rs_save_config_keep_model_files(rs_save_config *save_config, const rs_metadata *source,
                                          rs_arena *arena, rs_error *err) {
    RS_EACH (attachment, source->attachments)
        if (attachment->belonging == RS_OF_MODEL && !attachment->state)
            RS_TRY(keep_file(save_config, attachment, arena, source->arena, err));
    return RS_OK;
}

static bool lacks_tokenizer_file(const rs_save_config *save_config, const char *name) {
    static const char patterns[] =
        "tokenizer.json tokenizer.model tokenizer_config.json tokenization_*.py "
        "sentencepiece.bpe.model spiece.model vocab.json vocab.txt merges.txt tekken.json "
        "*.tiktoken special_tokens_map.json added_tokens.json chat_template.jinja "
        "chat_template.json";
    RS_EACH (file, save_config->model_files)
        if (rs_same(file->name, name))
            return false;
    return rs_matches_any(patterns, name, FNM_PERIOD);
}

rs_status rs_save_config_keep_tokenizer(rs_save_config *save_config, const char *folder,
                                        rs_arena *arena, rs_arena *scratch, rs_error *err) {
    rs_disk *disk;
    rs_names names;
    RS_TRY(rs_disk_new(&disk, &rs_posix_io, scratch, err));
    RS_TRY(rs_folder_list(&names, disk, folder, scratch, err));
    RS_EACH (name, names) {
        rs_attachment attachment = {.name = *name};
        const char *path;
        if (!lacks_tokenizer_file(save_config, *name))
            continue;
        RS_TRY(rs_path_join(&path, folder, *name, scratch, err));
        RS_TRY(rs_file_open(&attachment.file, disk, path, err));
        RS_TRY(keep_file(save_config, &attachment, arena, scratch, err));
    }
    return RS_OK;
}

/* A PaddleNLP job that overlaps has other v2 buckets. */
static rs_request request_of(const rs_save_config *save_config) {
    const rs_topology *t = &save_config->layout->topology;
    bool differs = save_config->options->overlap && t->pp > 1 && t->sharding > 1 &&
                   t->strategy == RS_V2 && rs_same(save_config->format->name, "paddle");
    return (rs_request){.overlap = differs ? RS_YES : RS_UNSET, .dialect = save_config->dialect};
}

/* Other formats take Adam's step from the run's, unless there are beta powers. */
static rs_status describe(rs_metadata *metadata, const rs_save_config *save_config, rs_counts at,
                          rs_arena *arena, rs_error *err) {
    const rs_train_options *options = save_config->options;
    rs_metadata_init(metadata, arena);
    metadata->path = options->output;
    metadata->format = "native";
    metadata->layout = *save_config->layout;
    metadata->layout.variant.fuse_qkv = save_config->fusion.fuse_qkv;
    metadata->layout.variant.fuse_ffn = save_config->fusion.fuse_ffn;
    rs_memory_source(NULL, metadata);
    RS_TRY(rs_model_copy(&metadata->model, save_config->model, arena, err));
    if (at.adam_steps != at.steps)
        rs_model_make_beta_powers(&metadata->model, at.adam_steps, options->beta1, options->beta2);
    return rs_run_state_make(&metadata->run, save_config->clipper, save_config->device, at, arena,
                             err);
}

rs_status rs_save_config_check(rs_names *notes, const rs_save_config *save_config, rs_counts at,
                               rs_arena *arena, rs_error *err) {
    rs_metadata source;
    rs_request request = request_of(save_config);
    rs_conversion trial = {.source = &source,
                           .like = NULL,
                           .format = save_config->format,
                           .request = &request,
                           .destination = "checkpoint"};
    RS_TRY(describe(&source, save_config, at, arena, err));
    RS_TRY(rs_conversion_plan(&trial, arena, err));
    *notes = trial.target.report.notes.actions;
    return RS_OK;
}

typedef struct save_state {
    const rs_save_config *save_config;
    const rs_host_state *host;
    rs_counts at;
    rs_group *group;
    rs_arena *arena;
    rs_disk *disk;
    rs_run_folder folder;
    const char *path;
    rs_metadata source;
    rs_conversion native;
    rs_local_state local;
    rs_process_group process_group;
} save_state;

static rs_status agree(void *group, rs_status own, rs_error *err) {
    return rs_agree(group, own, err);
}

static void broadcast(void *group, void *bytes, uint64_t size, int root) {
    rs_broadcast_bytes(group, bytes, size, root);
}

static rs_status plan(save_state *s, rs_error *err) {
    rs_plan *target = &s->native.target;
    RS_TRY(rs_disk_new(&s->disk, s->save_config->io ? s->save_config->io : &rs_posix_io, s->arena,
                       err));
    s->folder = (rs_run_folder){
        .path = s->save_config->options->output, .disk = s->disk, .arena = s->arena};
    RS_TRY(rs_checkpoint_path(&s->path, &s->folder, s->at.steps, err));
    RS_TRY(describe(&s->source, s->save_config, s->at, s->arena, err));
    s->native = (rs_conversion){.source = &s->source, .request = &same_topology};
    RS_TRY(rs_format_named(&s->native.format, "native", err));
    RS_TRY(rs_arena_printf(&s->native.destination, s->arena, err, "%s" RS_SAVING_SUFFIX, s->path));
    RS_TRY(rs_conversion_plan(&s->native, s->arena, err));
    RS_EACH (model_file, s->save_config->model_files) {
        size_t file;
        RS_TRY(rs_plan_add_file(&file, target, model_file->name, err));
        rs_text_append(&target->file_plans.items[file]->literal, rs_text_string(&model_file->bytes),
                       model_file->bytes.size);
    }

    rs_local_state *local = s->host ? &s->local : NULL;
    if (local)
        RS_TRY(rs_host_state_shards(local, s->host, s->arena, err));
    rs_memory_source(local, &s->source);
    s->process_group = (rs_process_group){
        .rank = s->group->rank, .state = s->group, .agree = agree, .broadcast = broadcast};
    return rs_local_state_plan_save(local, &s->native, &s->process_group, s->arena, err);
}

static rs_status convert(const char *destination, const save_state *s, rs_arena *scratch,
                         rs_error *err) {
    rs_disk *disk;
    rs_metadata *native;
    rs_request request = request_of(s->save_config);
    RS_TRY(rs_disk_new(&disk, rs_disk_io(s->disk), scratch, err));
    RS_TRY(rs_metadata_open(&native, s->native.destination, &(rs_open_options){0}, disk, scratch,
                            err));
    rs_conversion conversion = {.source = native,
                                .like = NULL,
                                .format = s->save_config->format,
                                .request = &request,
                                .destination = destination};
    RS_TRY(rs_conversion_plan(&conversion, scratch, err));
    return rs_conversion_run(&conversion, true, disk, &for_converting, err);
}

/* On the first rank, once the native checkpoint is durable: converts it if another format was asked
 * for, gives it its final name, and applies --keep. */
static rs_status publish(const save_state *s, rs_error *err) {
    const rs_format *format = s->save_config->format;
    const char *finished = s->native.destination;
    int64_t keep = s->save_config->options->keep;
    rs_names remarks = {0};
    if (format != s->native.format) {
        RS_TRY(rs_arena_printf(&finished, s->arena, err, "%s" RS_CONVERTING_SUFFIX, s->path));
        RS_TRY_IN_SCRATCH(scratch, convert(finished, s, &scratch, err));
    }
    RS_TRY(rs_retention_publish(&s->folder, finished, s->at.steps, s->save_config->options, err));
    RS_TRY(rs_path_remove(s->disk, s->native.destination, s->arena, err));
    if (keep > 0)
        RS_TRY(rs_retention_prune(&remarks, &s->folder, s->at.steps, format->name, keep, err));
    RS_EACH (remark, remarks)
        rs_print_warning(s->group, "%s", *remark);
    return RS_OK;
}

static rs_status write_all(save_state s, rs_arena *arena, rs_error *err) {
    s.arena = arena;
    RS_TRY(rs_agree(s.group, plan(&s, err), err));
    RS_TRY(rs_conversion_run(&s.native, true, s.disk, &RS_BACKGROUND_RESOURCES, err));
    return rs_broadcast_status(s.group, s.group->rank == 0 ? publish(&s, err) : RS_OK, err);
}

rs_status rs_write_checkpoint(const rs_save_config *save_config, const rs_host_state *host,
                              rs_counts at, rs_group *group, rs_error *err) {
    RS_TRY_IN_SCRATCH(
        arena,
        write_all((save_state){.save_config = save_config, .host = host, .at = at, .group = group},
                  &arena, err));
    return RS_OK;
}
