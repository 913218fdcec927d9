/* Which of a source's attachments a target gets. */
#include "checkpoint/attachments.h"
#include "checkpoint/losses.h"
#include "family/adapters.h"
#include "family/family.h"
#include "tensor/derived.h"

#include <stdio.h>

#define MOST_NAMED 4

/* Names the job whose ranks a checkpoint's random states would fit. The step is part of it, as they
 * are out of date once training has gone on. */
static rs_label ranks_of(const rs_metadata *metadata) {
    const rs_topology *t = &metadata->layout.topology;
    rs_label label;
    snprintf(label.text, sizeof label.text,
             "%.32s, tp %d, pp %d, vpp %d, ep %d, sharding %d, dp %d, step %" PRId64,
             metadata->format, t->tp, t->pp, t->vpp, t->ep, t->sharding, t->dp, metadata->run.step);
    return label;
}

/* The target's degree, or else the job's, where that was asked for and changes no file. */
static int degree_in_job(const rs_plan *target, unsigned kind, int planned, int asked) {
    return target->format->cut_by_loader & kind && asked > 0 ? asked : planned;
}

/* A Trainer reads its files of random states beside any of its formats. Where a framework has its
 * own dialects, the dialect tells the Trainer and the degrees tell the ranks. Otherwise the tool is
 * the subformat, and each rank has one file, since a format may not show how many there were. */
static bool has_same_trainer_and_ranks(const rs_plan *target) {
    const rs_metadata *source = target->source;
    const rs_layout *layout = &target->metadata.layout;
    const rs_topology *old = &source->layout.topology;
    const rs_topology *planned = &layout->topology;
    const rs_topology *asked = &target->request->topology;
    int sharding = degree_in_job(target, RS_HAS_SHARDING, planned->sharding, asked->sharding);
    if (!rs_same(source->layout.framework, layout->framework))
        return false;
    if (!rs_same(layout->framework, RS_CANONICAL))
        return rs_same(source->layout.dialect, layout->dialect) && sharding == old->sharding &&
               degree_in_job(target, RS_HAS_TP, planned->tp, asked->tp) == old->tp &&
               degree_in_job(target, RS_HAS_PP, planned->pp, asked->pp) == old->pp &&
               degree_in_job(target, RS_HAS_EP, planned->ep, asked->ep) == old->ep &&
               planned->dp == old->dp;
    int64_t files = 0;
    RS_EACH (attachment, source->attachments)
        files += attachment->belonging == RS_OF_RANKS;
    bool fits_any_ranks = target->format->cut_by_loader & RS_HAS_SHARDING && !asked->sharding;
    return source->subformat && rs_same(source->subformat, target->metadata.subformat) &&
           (fits_any_ranks || (int64_t)sharding * planned->dp == files);
}

/* Our own formats keep random states for a later conversion back to the ranks that saved them. */
static bool keeps_random_state(const rs_plan *target, const rs_attachment *attachment) {
    if (target->drops_training || rs_request_drops(target->request, "random-states"))
        return false;
    if (rs_format_can(target->format, RS_HOLDS_ANY_STATE))
        return true;
    if (attachment->ranks)
        return rs_same(attachment->ranks, ranks_of(&target->metadata).text);
    return rs_same(target->source->format, target->metadata.format)
               ? rs_plan_has_same_ranks(target)
               : has_same_trainer_and_ranks(target);
}

static bool travels(const rs_plan *target, const rs_attachment *attachment) {
    const rs_request *request = target->request;
    bool is_same_format = rs_same(target->source->format, target->metadata.format);
    bool is_job = target->source->is_job_output || rs_metadata_was_trained(target->source) ||
                  rs_metadata_state(target->source, RS_STATE_OPTIMIZER);
    if (rs_same(attachment->state, RS_STATE_ADAPTERS) && attachment->belonging == RS_OF_MODEL &&
        rs_model_first_tuning(&target->source->model)) /* their config goes where they go */
        return rs_model_first_tuning(&target->metadata.model) != NULL;
    if (attachment->state && !rs_plan_keeps(target, attachment->state))
        return false;
    switch (attachment->belonging) {
    case RS_OF_MODEL:
        return true;
    case RS_OF_RANKS:
        return keeps_random_state(target, attachment);
    case RS_OF_USER:
        return !rs_request_drops(request, RS_STATE_FILES) &&
               (!target->is_export || (is_same_format && !is_job));
    case RS_OF_WEIGHTS:
        return is_same_format && request->dtype == RS_NO_DTYPE && !target->drops_training;
    case RS_OF_READER:
        return rs_format_can(target->format, RS_HOLDS_ANY_STATE) && !target->drops_training;
    default:
        return !target->drops_training;
    }
}

/* Some names of a list, for a report. */
typedef struct listing {
    rs_text text;
    size_t count;
} listing;

static void add_name(listing *list, const char *name) {
    if (list->count++ < MOST_NAMED)
        rs_text_printf(&list->text, "%s%s", list->count > 1 ? ", " : "", name);
}

static rs_status note_names(rs_plan *target, const char *remark, listing *list, rs_error *err) {
    if (list->count > MOST_NAMED)
        rs_text_printf(&list->text, " and %zu more", list->count - MOST_NAMED);
    RS_TRY(rs_text_check(&list->text, err));
    return list->count ? rs_note(&target->report.notes, err, "%s: %s", remark, list->text.bytes)
                       : RS_OK;
}

rs_status rs_plan_note_random_states(rs_plan *target, rs_error *err) {
    listing left = {.text = {.arena = target->metadata.arena}};
    RS_EACH (attachment, target->source->attachments) {
        if (target->drops_training || attachment->state || travels(target, attachment))
            continue;
        if (attachment->belonging == RS_OF_RANKS)
            add_name(&left, attachment->name);
        else if (attachment->random_states_for &&
                 !rs_same(attachment->random_states_for, target->metadata.format))
            add_name(&left, "those in the checkpoint's own files");
    }
    return note_names(target,
                      "random states belong to the old ranks, so dropout masks restart from the "
                      "seed; dropped",
                      &left, err);
}

/* Asking for weights only accepts the loss of unknown files, but not of one that has weights. */
static rs_status leave_behind(listing *list, rs_plan *target, const rs_attachment *attachment,
                              rs_error *err) {
    if (rs_attachment_has_weights(attachment) && !rs_request_drops(target->request, RS_STATE_FILES))
        return rs_plan_lose(target, RS_STATE_OTHER_WEIGHTS, err,
                            "the tensors in %s, which may be a second model or a head",
                            attachment->name);
    add_name(list, attachment->name);
    return RS_OK;
}

rs_status rs_plan_choose_attachments(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_map planned = {0};
    listing left[RS_BELONGING_COUNT];
    for (int belonging = 0; belonging < RS_BELONGING_COUNT; belonging++)
        left[belonging] = (listing){.text = {.arena = metadata->arena}};
    RS_EACH (file_plan, target->file_plans)
        RS_TRY(rs_map_put(&planned, (*file_plan)->name, 0, metadata->arena, err));
    RS_EACH (attachment, target->source->attachments) {
        listing *list = &left[attachment->belonging];
        bool is_taken = rs_map_get(&planned, attachment->name) != RS_NONE;
        if (is_taken && attachment->belonging == RS_OF_USER && !target->is_export &&
            !rs_same(target->source->format, metadata->format))
            RS_TRY(rs_plan_lose(target, RS_STATE_FILES, err,
                                "%s, whose name the target needs for a file of its own",
                                attachment->name));
        if (is_taken)
            continue;
        rs_attachment carried = *attachment;
        if (!rs_format_can(target->format, RS_HOLDS_ANY_STATE))
            carried.ranks = NULL;
        else if (carried.belonging == RS_OF_RANKS && !carried.ranks)
            RS_TRY(rs_arena_printf(&carried.ranks, metadata->arena, err, "%s",
                                   ranks_of(target->source).text));
        if (travels(target, attachment))
            RS_PUSH(metadata->attachments, carried, metadata->arena, err);
        else if (!attachment->state)
            RS_TRY(leave_behind(list, target, attachment, err));
    }
    RS_TRY(rs_plan_note_random_states(target, err));
    RS_TRY(note_names(target, "other files of weights stay behind", &left[RS_OF_WEIGHTS], err));
    return note_names(target, "files that the model does not need stay behind", &left[RS_OF_USER],
                      err);
}

rs_status rs_plan_carry_attachments(rs_plan *target, rs_error *err) {
    RS_TRY(rs_plan_choose_attachments(target, err));
    RS_EACH (attachment, target->metadata.attachments) {
        size_t file;
        RS_TRY(rs_plan_add_file(&file, target, attachment->name, err));
        RS_TRY(rs_file_plan_copy(target->file_plans.items[file], attachment->file, 0,
                                 attachment->file->size, err));
    }
    return RS_OK;
}
