/* A save is a conversion whose source is memory, and whose files are dealt out to the ranks. */
#include "checkpoint/write.h"

#include "checkpoint/attachments.h"
#include "checkpoint/retention.h"
#include "engine/conversion.h"
#include "log/console.h"
#include "registry/registry.h"
#include "store/folder.h"

static const rs_resources for_converting = {.memory = 128 * RS_MIB, .threads = 2};
static const rs_request as_it_is = {0};

rs_status rs_series_adopt_companions(rs_series *series, const rs_metadata *source, rs_arena *arena,
                                     rs_error *err) {
    RS_EACH (attachment, source->attachments) {
        rs_companion companion = {.bytes = {.arena = arena}};
        const char *bytes;
        if (attachment->belonging != RS_OF_MODEL || attachment->state)
            continue;
        RS_TRY(rs_arena_printf(&companion.name, arena, err, "%s", attachment->name));
        RS_TRY(rs_attachment_read(&bytes, attachment, source->arena, err));
        rs_text_append(&companion.bytes, bytes, attachment->file->size);
        RS_TRY(rs_text_check(&companion.bytes, err));
        RS_PUSH(series->companions, companion, arena, err);
    }
    return RS_OK;
}

/* A PaddleNLP job that overlaps has other v2 buckets. */
static const rs_request *request_of(const rs_series *series) {
    static const rs_request overlapping = {.overlap = RS_YES};
    const rs_topology *t = &series->layout->topology;
    bool differs = series->options->overlap && t->pp > 1 && t->sharding > 1 &&
                   t->strategy == RS_V2 && rs_same(series->format->name, "paddle");
    return differs ? &overlapping : &as_it_is;
}

/* Other formats take Adam's step from the run's, unless there are beta powers. */
static rs_status describe(rs_metadata *metadata, const rs_series *series, rs_counts at,
                          rs_arena *arena, rs_error *err) {
    const rs_options *options = series->options;
    rs_metadata_init(metadata, arena);
    metadata->path = options->output;
    metadata->format = "native";
    metadata->layout = *series->layout;
    rs_holding_lend(NULL, metadata);
    RS_TRY(rs_model_copy(&metadata->model, series->model, arena, err));
    if (at.adam_steps != at.steps)
        rs_model_make_beta_powers(&metadata->model, at.adam_steps, options->beta1, options->beta2);
    return rs_run_state_make(&metadata->run, series->clipper, series->device, at, arena, err);
}

rs_status rs_series_check(rs_names *notes, const rs_series *series, rs_counts at, rs_arena *arena,
                          rs_error *err) {
    rs_metadata source;
    rs_conversion trial = {&source, NULL, series->format, request_of(series),
                           .destination = "checkpoint"};
    RS_TRY(describe(&source, series, at, arena, err));
    RS_TRY(rs_conversion_plan(&trial, arena, err));
    *notes = trial.target.metadata.actions;
    return RS_OK;
}

typedef struct save {
    const rs_series *series;
    const rs_image *image;
    rs_counts at;
    rs_group *group;
    rs_arena *arena;
    rs_disk *disk;
    rs_run_folder folder;
    const char *path;
    rs_metadata source;
    rs_conversion native;
    rs_holding holding;
    rs_team team;
} save;

static rs_status agree(void *group, rs_status own, rs_error *err) {
    return rs_agree(group, own, err);
}

static void broadcast(void *group, void *bytes, uint64_t size, int root) {
    rs_broadcast_bytes(group, bytes, size, root);
}

static rs_status deal_files(save *s, rs_error *err) {
    rs_holding *holding = s->image ? &s->holding : NULL;
    if (holding)
        RS_TRY(rs_image_holding(holding, s->image, s->arena, err));
    rs_holding_lend(holding, &s->source);
    s->team = (rs_team){s->group->rank, .state = s->group, .agree = agree, .broadcast = broadcast};
    return rs_holding_deal(holding, &s->native, &s->team, s->arena, err);
}

static rs_status plan(save *s, rs_error *err) {
    rs_target *target = &s->native.target;
    RS_TRY(rs_disk_new(&s->disk, s->series->io ? s->series->io : &rs_posix_io, s->arena, err));
    s->folder = (rs_run_folder){s->series->options->output, s->disk, s->arena};
    RS_TRY(rs_checkpoint_path(&s->path, &s->folder, s->at.steps, err));
    RS_TRY(describe(&s->source, s->series, s->at, s->arena, err));
    s->native = (rs_conversion){&s->source, .request = &as_it_is};
    RS_TRY(rs_format_named(&s->native.format, "native", err));
    RS_TRY(rs_arena_printf(&s->native.destination, s->arena, err, "%s" RS_SAVING_SUFFIX, s->path));
    RS_TRY(rs_conversion_plan(&s->native, s->arena, err));
    RS_EACH (companion, s->series->companions) {
        size_t file;
        RS_TRY(rs_target_add_file(&file, target, companion->name, err));
        rs_text_append(&target->file_plans.items[file]->literal, rs_text_string(&companion->bytes),
                       companion->bytes.size);
    }
    return deal_files(s, err);
}

static rs_status convert(const char *destination, const save *s, rs_arena *scratch, rs_error *err) {
    rs_disk *disk;
    rs_metadata *native;
    RS_TRY(rs_disk_new(&disk, rs_disk_io(s->disk), scratch, err));
    RS_TRY(rs_metadata_open(&native, s->native.destination, &(rs_open_options){0}, disk, scratch,
                            err));
    rs_conversion conversion = {native, NULL, s->series->format, request_of(s->series),
                                .destination = destination};
    RS_TRY(rs_conversion_plan(&conversion, scratch, err));
    return rs_conversion_run(&conversion, true, disk, &for_converting, err);
}

/* The first rank's work, once the native checkpoint is durable. */
static rs_status conclude(const save *s, rs_error *err) {
    const rs_format *format = s->series->format;
    const char *finished = s->native.destination;
    int64_t keep = s->series->options->keep;
    rs_names remarks = {0};
    if (format != s->native.format) {
        RS_TRY(rs_arena_printf(&finished, s->arena, err, "%s" RS_CONVERTING_SUFFIX, s->path));
        RS_TRY_IN_SCRATCH(scratch, convert(finished, s, &scratch, err));
    }
    RS_TRY(rs_retention_publish(&s->folder, finished, s->at.steps, s->series->options, err));
    RS_TRY(rs_path_remove(s->disk, s->native.destination, s->arena, err));
    if (keep > 0)
        RS_TRY(rs_retention_prune(&remarks, &s->folder, s->at.steps, format->name, keep, err));
    RS_EACH (remark, remarks)
        rs_warn(s->group, "%s", *remark);
    return RS_OK;
}

static rs_status write_all(save s, rs_arena *arena, rs_error *err) {
    s.arena = arena;
    RS_TRY(rs_agree(s.group, plan(&s, err), err));
    RS_TRY(rs_conversion_run(&s.native, true, s.disk, &RS_BACKGROUND_RESOURCES, err));
    return rs_follow_first(s.group, s.group->rank == 0 ? conclude(&s, err) : RS_OK, err);
}

rs_status rs_series_write(const rs_series *series, const rs_image *image, rs_counts at,
                          rs_group *group, rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, write_all((save){series, image, at, .group = group}, &arena, err));
    return RS_OK;
}
