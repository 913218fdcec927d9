/* Writing a planned conversion and committing it, alone or as one rank of a process group. */
#include "engine/conversion.h"

#include "base/parallel.h"
#include "encoding.h"
#include "engine/fingerprint.h"
#include "engine/replace.h"
#include "family/adapters.h"
#include "journal.h"
#include "registry/manifest.h"
#include "registry/registry.h"
#include "store/checksums.h"
#include "store/folder.h"

#define FILES_FOR_EACH_THREAD 8
#define MOST_SYNCING_THREADS 32

typedef struct output_state {
    rs_commit *commit;   /* only rank 0 has begun it */
    rs_journal *journal; /* NULL where work cannot be taken up again */
    rs_parts *parts;     /* NULL if tiles are written as they are */
    bool continues;      /* the files are an earlier run's */
    rs_disk *disk;
    rs_arena *arena;
} output_state;

static bool is_rank0(const rs_conversion *c) {
    return !c->group || c->group->rank == 0;
}

/* ---- Beginning. ---- */

typedef RS_ARRAY(rs_new_file) new_files;

/* The target's files: all, or those whose writer this process is or is not. */
static rs_status list_files(new_files *list, const rs_conversion *c, rs_choice are_own,
                            rs_arena *arena, rs_error *err) {
    *list = (new_files){0};
    RS_EACH (file_plan, c->target.file_plans) {
        bool is_own = rs_process_group_owns_file(c->group, file_plan - c->target.file_plans.items);
        rs_new_file file = {.name = (*file_plan)->name, .size = rs_file_plan_size(*file_plan)};
        if (rs_chosen(are_own, is_own) == is_own)
            RS_PUSH(*list, file, arena, err);
    }
    return RS_OK;
}

static rs_status check_files_are_there(const rs_conversion *c, const output_state *out,
                                       rs_error *err) {
    new_files all;
    RS_TRY(list_files(&all, c, RS_UNSET, out->arena, err));
    return rs_commit_check_files(out->commit, all.items, all.count, err);
}

static rs_status claim_destination(rs_conversion *c, output_state *out, rs_error *err) {
    RS_TRY(rs_commit_begin(out->commit, rs_guard_foreign_files, err));
    RS_TRY(rs_commit_expect(out->commit,
                            c->format->suffix ? c->target.file_plans.items[0]->name : NULL, err));
    if (out->journal) {
        RS_TRY(rs_journal_recover(out->journal, err));
        bool has_work = rs_journal_recovered_bytes(out->journal) > 0;
        rs_status status = has_work ? check_files_are_there(c, out, err) : RS_ECORRUPT;
        if (status != RS_ECORRUPT)
            return status;
        rs_journal_forget(out->journal);
        if (rs_journal_had_records(out->journal))
            RS_TRY(rs_note(
                &c->target.report.notes, err,
                "started over: the source or the options are not those of the interrupted run"));
    }
    RS_TRY(rs_commit_start_over(out->commit, err));
    return rs_commit_check_space(out->commit, c->target.is_compressed ? 0 : c->bytes_written, err);
}

static rs_status prepare(const rs_conversion *c, output_state *out, bool replaces,
                         const rs_resources *resources, rs_error *err) {
    RS_TRY(rs_commit_name(&out->commit, c->destination, replaces, out->disk, out->arena, err));
    if (c->transport)
        RS_TRY(rs_transport_assign_files(c->transport, &c->target, err));
    out->commit->marker_order = rs_marker_order;
    out->commit->is_read_back = c->verify_with != NULL;
    RS_TRY(rs_parts_cut(&out->parts, c, resources, out->arena, err));
    if (out->parts)
        RS_TRY(rs_parts_group(out->parts, out->arena, err));
    if (!c->can_continue || c->format->encoder)
        return RS_OK;
    return rs_journal_new(&out->journal, out->commit, c, out->parts, resources, err);
}

static rs_status begin(rs_conversion *c, output_state *out, bool replaces,
                       const rs_resources *resources, rs_error *err) {
    RS_TRY(rs_process_group_agree(c->group, prepare(c, out, replaces, resources, err), err));
    RS_TRY(rs_process_group_agree(c->group, is_rank0(c) ? claim_destination(c, out, err) : RS_OK,
                                  err));
    if (c->transport)
        RS_TRY(rs_journal_share(out->journal, c->group, err));
    out->continues = out->journal && rs_journal_recovered_bytes(out->journal) > 0;
    return RS_OK;
}

/* ---- Files. ---- */

static rs_status keep_own_extents(rs_conversion *c, rs_error *err) {
    rs_metadata *target = &c->target.metadata;
    rs_extents kept = {0};
    RS_EACH_EXTENT (extent, target->extents)
        if (rs_process_group_owns_file(c->group, extent->file))
            RS_PUSH(kept, *extent, target->arena, err);
    target->extents = kept;
    return rs_metadata_index(target, err);
}

/* Every file is created, and its space reserved, before any data moves. */
static rs_status create_own_files(new_files *own, const rs_conversion *c, output_state *out,
                                  rs_error *err) {
    RS_TRY(list_files(own, c, RS_YES, out->arena, err));
    return out->continues ? rs_commit_reopen(out->commit, own->items, own->count, err)
                          : rs_commit_create(out->commit, own->items, own->count, err);
}

/* In a bucket, ranks with a transport put parts of each other's files themselves. */
static rs_status attach_files(rs_conversion *c, output_state *out, const new_files *own,
                              rs_error *err) {
    rs_metadata *target = &c->target.metadata;
    new_files others = {0};
    if (c->transport && out->parts && out->parts->is_for_bucket) {
        RS_TRY(list_files(&others, c, RS_NO, out->arena, err));
        RS_TRY(rs_commit_reopen(out->commit, others.items, others.count, err));
    }
    size_t taken[2] = {0};
    RS_EACH (file_plan, c->target.file_plans) {
        bool is_own = rs_process_group_owns_file(c->group, target->files.count);
        const new_files *opened = is_own ? own : &others;
        rs_file *file = opened->count > 0 ? opened->items[taken[is_own]++].file : NULL;
        if (!file)
            RS_TRY(rs_file_plan_outline(&file, *file_plan, err));
        else
            RS_TRY(out->parts ? rs_file_plan_attach(*file_plan, file, err)
                              : rs_file_plan_write(*file_plan, file, err));
        file->disk = out->disk;
        RS_PUSH(target->files, file, target->arena, err);
    }
    if (c->group && !c->transport && !out->parts)
        RS_TRY(keep_own_extents(c, err));
    if (!out->continues)
        return RS_OK;
    RS_TRY(rs_journal_replay(out->journal, err));
    return rs_note(&c->target.report.notes, err,
                   "went on from an interrupted run, which had done %s",
                   rs_bytes_label(rs_journal_recovered_bytes(out->journal)).text);
}

static rs_pass copying_pass(const rs_conversion *c) {
    return (rs_pass){.source = c->source,
                     .other = &c->target.metadata,
                     .regions = c->regions,
                     .transport = c->transport,
                     .uncounted = c->uncounted,
                     .policy = c->policy};
}

static rs_status copy_tiles(rs_conversion *c, const output_state *out,
                            const rs_resources *resources, rs_error *err) {
    rs_pass pass = copying_pass(c);
    pass.journal = out->journal;
    rs_status status = out->parts ? rs_parts_write(out->parts, &pass, resources, err)
                                  : rs_pass_run(&pass, resources, err);
    c->bytes_read = pass.bytes_read;
    if (status == RS_ECANCELLED && out->journal)
        RS_TRY(rs_journal_flush(out->journal, err));
    return status;
}

static rs_status copy_tiles_together(rs_conversion *c, const output_state *out,
                                     const rs_resources *resources, rs_error *err) {
    const rs_metadata *target = &c->target.metadata;
    rs_status status = c->transport->open(c->transport->group.state, target, err);
    RS_TRY(rs_process_group_agree(c->group, status, err));
    status = copy_tiles(c, out, resources, err);
    c->transport->close(c->transport->group.state, status != RS_OK);
    RS_TRY(rs_process_group_agree(c->group, status, err));
    c->bytes_read = rs_transport_sum(c->transport, c->bytes_read);
    RS_TRY(rs_transport_gather_terms(c->transport, c->source, target, err));
    rs_pass pass = copying_pass(c);
    return rs_pass_finish_checks(&pass, err);
}

typedef struct finishing {
    const rs_conversion *c;
    const rs_parts *parts;
} finishing;

static rs_status finish_file(void *state, size_t index, rs_error *err) {
    const finishing *f = state;
    rs_file *file = f->c->target.metadata.files.items[index];
    if (!rs_process_group_owns_file(f->c->group, index))
        return RS_OK;
    RS_TRY(f->parts ? rs_parts_fix_crcs(f->parts, index, err)
                    : rs_file_plan_fix_crcs(f->c->target.file_plans.items[index], file, err));
    return rs_file_sync(file, err);
}

static rs_status write_files(rs_conversion *c, output_state *out, const rs_resources *resources,
                             rs_error *err) {
    new_files own;
    RS_TRY(rs_process_group_agree(c->group, create_own_files(&own, c, out, err), err));
    RS_TRY(rs_process_group_agree(c->group, attach_files(c, out, &own, err), err));
    RS_TRY(c->transport ? copy_tiles_together(c, out, resources, err)
                        : copy_tiles(c, out, resources, err));
    if (out->parts && out->parts->is_for_bucket) {
        rs_pass pass = copying_pass(c);
        pass.transport = NULL;
        RS_TRY(rs_parts_write_late(out->parts, &pass, resources, err));
    }
    size_t threads = rs_min(own.count / FILES_FOR_EACH_THREAD + 1, MOST_SYNCING_THREADS);
    return rs_parallel(c->target.file_plans.count, threads, finish_file,
                       &(finishing){.c = c, .parts = out->parts}, err);
}

/* ---- Finishing. ---- */

static rs_status write_manifest(rs_conversion *c, output_state *out, rs_error *err) {
    rs_text manifest = {.arena = out->arena};
    rs_manifest_format(&manifest, &c->target, c->format);
    RS_TRY(rs_text_check(&manifest, err));
    return rs_commit_add(out->commit, RS_MANIFEST_NAME, rs_text_string(&manifest), manifest.size,
                         err);
}

/* PEFT stores a saved module under another name, and a shared A once for each layer. Gives the
 * written model with the target's names, and with only the first of such copies. */
static rs_status name_as_target(rs_model *out, const rs_metadata *written,
                                const rs_metadata *target, rs_error *err) {
    rs_map stored = {0};
    rs_map seen = {0};
    RS_TRY(rs_model_copy(out, &written->model, target->arena, err));
    if (!rs_model_is_tuned(out) || rs_cell_count(&target->layout.topology) > 1)
        return RS_OK;
    RS_EACH (shard, target->layout.shards)
        RS_TRY(rs_map_put(&stored, shard->name, shard->boxes.items[0].param, target->arena, err));
    RS_EACH (shard, written->layout.shards) {
        rs_param *param = &out->params.items[shard->boxes.items[0].param];
        size_t planned = rs_map_get(&stored, shard->name);
        if (planned == RS_NONE || shard->boxes.count > 1)
            continue;
        param->name = target->model.params.items[planned].name;
        size_t first = rs_map_get(&seen, param->name);
        if (first == RS_NONE)
            RS_TRY(rs_map_put(&seen, param->name, shard->boxes.items[0].param, target->arena, err));
        else if (first != shard->boxes.items[0].param)
            rs_param_drop(param);
    }
    return RS_OK;
}

/* Whether the tensors were computed as they are stored. Rules might make other parameters of them.
 */
static bool is_computed_without_rules(const rs_conversion *c) {
    RS_EACH (param, c->target.metadata.model.params)
        if (!param->is_dropped && !param->is_opaque)
            return false;
    return c->source->checkpoints.count > 0 && rs_same(c->format->name, RS_CANONICAL);
}

static rs_status read_back(rs_conversion *c, rs_commit *commit, const rs_resources *resources,
                           rs_error *err) {
    rs_metadata *target = &c->target.metadata;
    const char *path;
    rs_metadata *written;
    rs_model named;
    uint64_t expected;
    uint64_t found;
    rs_open_options options = *c->verify_with;
    options.ignores_family = is_computed_without_rules(c);
    /* A folder of adapters may have frozen originals that no rule names. */
    options.lacks_base = rs_format_can(c->format, RS_WEIGHTS_ONLY) &&
                         rs_model_is_tuned(&target->model) && target->model.family;
    RS_TRY(rs_commit_stage(&path, commit, err));
    RS_TRY(rs_fingerprint(&expected, NULL, c->source, &target->model, c->policy, resources, err));
    if (rs_metadata_open(&written, path, &options, commit->disk, target->arena, err) != RS_OK ||
        name_as_target(&named, rs_metadata_stored(written), target, err) != RS_OK ||
        rs_fingerprint(&found, NULL, rs_metadata_stored(written), &named, (rs_read_policy){0},
                       resources, err) != RS_OK)
        return rs_wrap(err, "reading the result back");
    if (found != expected)
        return rs_fail(err, RS_ECORRUPT,
                       "the result has fingerprint %016" PRIx64 ", not %016" PRIx64 ", so it is "
                       "discarded; 'reshard verify' shows whether the source's weights are its "
                       "rounded masters",
                       found, expected);
    /* `verify` would give such a result another fingerprint. */
    if (written->checkpoints.count > 0 || options.ignores_family)
        return rs_note(&c->target.report.notes, err, "read back, with the expected values");
    return rs_note(&c->target.report.notes, err,
                   "read back, with the expected fingerprint %016" PRIx64, found);
}

static rs_status finish(rs_conversion *c, output_state *out, const rs_resources *resources,
                        rs_error *err) {
    const char *only = out->commit->only;
    if (c->group && check_files_are_there(c, out, err) != RS_OK)
        return rs_advise(err, "; all ranks must see the same folder there");
    if (!only)
        RS_TRY(write_manifest(c, out, err));
    if (c->verify_with)
        RS_TRY(read_back(c, out->commit, resources, err));
    /* Syncing can take long, and this is the last moment at which to give up. */
    if (resources->progress && !resources->progress(resources->progress_state, 1, 1))
        return rs_fail(err, RS_ECANCELLED, "interrupted");
    RS_TRY(rs_commit_finish(out->commit, err));
    rs_error why;
    if (rs_commit_clear(out->commit, &why) == RS_OK)
        return RS_OK;
    return rs_note_action(&c->target.report.notes, err, "remove %s, once no program uses it: %s",
                          out->commit->partial, why.message);
}

/* Finished work is useless if the source changed, or if it or the result is damaged. */
static bool spoils_work(const rs_conversion *c, rs_status failure) {
    RS_EACH (file, c->source->files)
        if (rs_file_has_changed(*file))
            return true;
    return failure == RS_ECORRUPT;
}

static rs_status fail_and_advise(const rs_conversion *c, rs_commit *commit, rs_error *err) {
    commit->discards_work |= spoils_work(c, err->status);
    if (!rs_commit_keeps_work(commit))
        return rs_error_status(err);
    if (rs_path_is_bucket(commit->destination))
        return rs_advise(err, "; the finished work is kept, so run the same command again to go on "
                              "from here");
    return rs_advise(err,
                     "; the finished work is kept, so run the same command again to go on from "
                     "here, or remove %s",
                     commit->partial);
}

/* After a failure that the group has agreed on, agreeing again is harmless. */
static rs_status write_and_commit(rs_conversion *c, output_state *out,
                                  const rs_resources *resources, rs_error *err) {
    rs_status status = c->format->encoder
                           ? rs_write_encoded(c, out->commit, resources, out->arena, err)
                           : write_files(c, out, resources, err);
    rs_disk_close_files(out->disk); /* rank 0 is about to remove every rank's journal */
    RS_TRY(rs_process_group_agree(c->group, status, err));
    rs_process_group_share_checksums(c->group, &c->target.metadata);
    return rs_process_group_agree(c->group, is_rank0(c) ? finish(c, out, resources, err) : RS_OK,
                                  err);
}

static rs_status run(rs_conversion *c, bool replaces, rs_disk *disk, const rs_resources *resources,
                     rs_arena *arena, rs_error *err) {
    output_state out = {.disk = disk, .arena = arena};
    RS_TRY(begin(c, &out, replaces, resources, err));
    if (write_and_commit(c, &out, resources, err) == RS_OK)
        return RS_OK;
    return is_rank0(c) ? fail_and_advise(c, out.commit, err) : rs_error_status(err);
}

rs_status rs_conversion_run(rs_conversion *c, bool replaces, rs_disk *disk,
                            const rs_resources *resources, rs_error *err) {
    if (c->transport && c->format->encoder) { /* which writes its one file in order */
        bool is_first = c->transport->group.rank == 0;
        RS_TRY(rs_process_group_agree(&c->transport->group, RS_OK, err));
        c->transport = NULL;
        if (!is_first)
            return RS_OK;
    }
    if (c->transport)
        c->group = &c->transport->group;
    RS_TRY_IN_SCRATCH(arena, run(c, replaces, disk, resources, &arena, err));
    return RS_OK;
}

static rs_status count_buffers(uint64_t *out, const rs_conversion *c, const rs_resources *resources,
                               rs_arena *scratch, rs_error *err) {
    rs_parts *parts;
    RS_TRY(rs_parts_cut(&parts, c, resources, scratch, err));
    if (parts) {
        *out = rs_parts_memory(parts, resources);
        return RS_OK;
    }
    rs_pass pass = c->format->encoder ? rs_encoding_pass(c, resources) : copying_pass(c);
    return rs_pass_memory(out, &pass, resources, err);
}

rs_status rs_conversion_memory(uint64_t *out, const rs_conversion *c, const rs_resources *resources,
                               rs_error *err) {
    RS_TRY_IN_SCRATCH(scratch, count_buffers(out, c, resources, &scratch, err));
    RS_EACH (file_plan, c->target.file_plans) {
        uint64_t blocks =
            2 * (*file_plan)->gaps.count + rs_file_plan_size(*file_plan) / RS_CHECKSUM_BLOCK;
        *out += blocks * sizeof(rs_checksum);
    }
    return RS_OK;
}
