#include "engine/conversion.h"

#include "encoding.h"
#include "engine/commit.h"
#include "engine/examine.h"
#include "io/checksums.h"
#include "io/folder.h"
#include "journal.h"
#include "layout/adapters.h"
#include "registry/manifest.h"
#include "registry/registry.h"
#include "settle.h"

/* ---- Planning. ---- */

/* One stored tensor has one type, and one set of scalars, for all the parameters in it. */
static rs_status check_fusable(const rs_catalog *catalog, rs_error *err) {
    const rs_model *model = &catalog->model;
    RS_EACH (view, catalog->layout.views) {
        const rs_param *first = rs_view_param(view, model);
        RS_EACH (block, view->blocks) {
            const rs_param *param = &model->params.items[block->param];
            for (int slot = 0; slot < model->slot_count; slot++)
                if (param->slots[slot].dtype != first->slots[slot].dtype ||
                    param->slots[slot].bits != first->slots[slot].bits)
                    return rs_fail(err, RS_EUSAGE,
                                   "'%s' and '%s' differ in their %s, so they cannot be fused into "
                                   "'%s'; use --fuse none",
                                   first->name, param->name, model->slot_names[slot], view->name);
        }
    }
    return RS_OK;
}

static rs_status check_adapters(rs_conversion *c, rs_error *err) {
    const rs_model *model = &c->source->model;
    bool omits_base = rs_model_omits_base(model);
    if (omits_base && !c->format->holds_adapters_alone)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s holds LoRA adapters without their base model, which format %s cannot "
                       "express; use paddle, native, safetensors or hdf5",
                       c->source->path, c->format->name);
    if (!rs_model_has_adapters(model))
        return RS_OK;
    return rs_note(&c->target.catalog, err, "LoRA adapters are not folded into the weights: %s",
                   omits_base ? "the source has no base model, and the job loads that by itself"
                              : "they stay tensors of their own, which a plain model ignores");
}

static rs_status note_spare_rows(rs_catalog *catalog, rs_error *err) {
    RS_EACH (param, catalog->model.params) {
        uint64_t reach = 0;
        if (param->spare_rows == 0)
            continue;
        RS_EACH (view, catalog->layout.views)
            RS_EACH (block, view->blocks)
                if (&catalog->model.params.items[block->param] == param && block->rect.rows > 0)
                    reach = rs_max(reach, block->rect.row + block->rect.rows);
        if (reach < rs_param_held_rows(param))
            RS_TRY(rs_note(catalog, err,
                           "dropped %" PRIu64 " spare row(s) of '%s' beyond row %" PRIu64,
                           rs_param_held_rows(param) - reach, param->name, reach));
    }
    return RS_OK;
}

static bool is_placed(const rs_catalog *target, size_t param, int slot) {
    uint64_t elements = 0;
    rs_pieces pieces = rs_catalog_pieces(target, param, slot);
    RS_EACH (piece, pieces)
        elements += piece->is_copy ? 0 : rs_rect_area(piece->block->rect);
    return elements >= rs_shape_elements(&target->model.params.items[param].shape);
}

/* The last guard against rules or a writer that leave something out. Only a weight may be left
 * to its master. */
static rs_status check_placed(const rs_catalog *target, size_t index, rs_error *err) {
    const rs_param *param = &target->model.params.items[index];
    for (int slot = 0; slot < target->model.slot_count; slot++)
        if (rs_param_has_tensor(param, slot) && !is_placed(target, index, slot) &&
            !(slot == RS_WEIGHT && rs_param_has(param, RS_MASTER)))
            return rs_fail(err, RS_EUNSUPPORTED, "format %s has no place for all of the %s of '%s'",
                           target->format, target->model.slot_names[slot], param->name);
    return RS_OK;
}

static bool has_copies(const rs_catalog *source, size_t param, int slot) {
    rs_pieces pieces = rs_catalog_pieces(source, param, slot);
    RS_EACH (piece, pieces)
        if (piece->is_copy)
            return !source->trusts_replicas;
    return false;
}

/* One task for each slot of the source that the target takes values from. A weight that the target
 * leaves to its master is still read if it has copies: a difference shows files that do not belong
 * together. */
static rs_status add_tasks(rs_conversion *c, size_t index, rs_error *err) {
    const rs_catalog *target = &c->target.catalog;
    const rs_param *param = &target->model.params.items[index];
    bool is_wanted[RS_MAX_SLOTS] = {false};
    for (int slot = 0; slot < target->model.slot_count; slot++) {
        int origin = param->slots[slot].origin;
        bool is_stored = rs_catalog_pieces(target, index, slot).count > 0;
        if (!rs_param_has_tensor(param, slot) || is_wanted[origin] ||
            !(is_stored || has_copies(c->source, index, origin)))
            continue;
        is_wanted[origin] = true;
        rs_task task = rs_whole_task(&target->model, index, origin);
        task.rect.rows = rs_param_held_rows(param);
        task.other_slot = slot;
        RS_PUSH(c->tasks, task, target->arena, err);
    }
    return RS_OK;
}

static void count_bytes(rs_conversion *c) {
    const rs_catalog *source = c->source;
    RS_EACH (draft, c->target.drafts)
        c->bytes_written += rs_draft_size(*draft);
    RS_EACH (task, c->tasks) {
        rs_pieces pieces = rs_catalog_pieces(source, task->param, task->slot);
        size_t size =
            rs_dtype_size(source->model.params.items[task->param].slots[task->slot].dtype);
        RS_EACH (piece, pieces) {
            if (piece->is_copy && source->trusts_replicas)
                continue;
            uint64_t copies = 1;
            RS_EACH (extent, piece->extents)
                copies += extent->is_copy && extent->begin == 0 && !source->trusts_replicas;
            c->bytes_read += copies * rs_rect_area(piece->block->rect) * size;
        }
    }
}

rs_status rs_conversion_plan(rs_conversion *c, rs_arena *arena, rs_error *err) {
    rs_target *target = &c->target;
    rs_request *request;
    RS_NEW(request, 1, arena, err);
    *request = *c->request;
    request->is_weights_only |= c->format->is_weights_only;
    *target = (rs_target){
        .source = c->source,
        .pattern = c->like ? c->like : c->source,
        .request = request,
        .resume_with = {.arena = arena},
    };
    rs_catalog *catalog = &target->catalog;
    rs_catalog_init(catalog, arena);
    catalog->path = c->destination;
    catalog->format = c->format->name;
    if (c->request->compresses && !c->format->encoder)
        return rs_fail(err, RS_EUSAGE, "--compress does not apply to format %s", c->format->name);
    RS_TRY(check_adapters(c, err));
    RS_TRY(rs_settle_slots(target, err));
    RS_TRY(rs_settle_like(target, err));
    RS_TRY(rs_settle_layout(target, c->format, err));
    RS_TRY(check_fusable(catalog, err));
    RS_TRY(c->format->draft(target, err));
    RS_TRY(note_spare_rows(catalog, err));
    RS_TRY(rs_text_check(&target->resume_with, err));
    RS_TRY(rs_catalog_index(catalog, err));
    for (size_t param = 0; param < catalog->model.params.count; param++) {
        RS_TRY(check_placed(catalog, param, err));
        RS_TRY(add_tasks(c, param, err));
    }
    count_bytes(c);
    return RS_OK;
}

/* ---- Writing. ---- */

typedef struct output {
    rs_commit *commit;   /* NULL in a process that leaves the commit to another */
    rs_journal *journal; /* NULL where work cannot be taken up again */
    bool continues;      /* the files are an earlier run's */
    rs_disk *disk;
    const char *folder;
    rs_names folders; /* inside the checkpoint */
    rs_arena *arena;
} output;

static rs_status create_file(rs_file **file, output *out, const rs_draft *draft, rs_error *err) {
    const char *path;
    RS_TRY(rs_path_join(&path, out->folder, draft->name, out->arena, err));
    if (strchr(draft->name, '/')) {
        const char *parent;
        RS_TRY(rs_path_parent(&parent, path, out->arena, err));
        RS_TRY(rs_folder_make(out->disk, parent, out->arena, err));
        if (out->folders.count == 0 || !rs_same(out->folders.items[out->folders.count - 1], parent))
            RS_PUSH(out->folders, parent, out->arena, err);
    }
    if (!out->continues)
        return rs_draft_create(file, draft, out->disk, path, err);
    RS_TRY(rs_file_reopen(file, out->disk, path, err));
    return rs_draft_write(draft, *file, err);
}

static rs_status store_tile(void *target, rs_tile *tile, rs_worker *worker, rs_error *err) {
    return rs_tile_store(target, tile, worker, err);
}

static bool writes(const rs_conversion *c, size_t file) {
    return !c->team || c->team->writers[file] == c->team->rank;
}

static rs_status keep_own_extents(rs_conversion *c, rs_error *err) {
    rs_catalog *target = &c->target.catalog;
    size_t kept = 0;
    RS_EACH (extent, target->extents)
        if (writes(c, extent->file))
            target->extents.items[kept++] = *extent;
    target->extents.count = kept;
    return rs_catalog_index(target, err);
}

/* Every file is created, and its space reserved, before any data moves. */
static rs_status write_files(rs_conversion *c, output *out, const rs_resources *resources,
                             rs_error *err) {
    rs_catalog *target = &c->target.catalog;
    RS_EACH (draft, c->target.drafts) {
        rs_file *file;
        RS_TRY(writes(c, target->files.count) ? create_file(&file, out, *draft, err)
                                              : rs_draft_outline(&file, *draft, err));
        RS_PUSH(target->files, file, target->arena, err);
    }
    if (c->team)
        RS_TRY(keep_own_extents(c, err));
    rs_pass pass = {c->source,           target,         c->tasks, out->journal,
                    .visit = store_tile, .state = target};
    RS_TRY(rs_pass_run(&pass, resources, err));
    c->bytes_read = pass.bytes_read;
    if (out->continues)
        RS_TRY(rs_note(target, err, "went on from an interrupted run, which had done %s",
                       rs_bytes_label(rs_journal_recovered_bytes(out->journal)).text));
    for (size_t i = 0; i < target->files.count; i++)
        if (writes(c, i))
            RS_TRY(rs_draft_seal(c->target.drafts.items[i], target->files.items[i], err));
    RS_EACH (file, target->files)
        if (writes(c, file - target->files.items))
            RS_TRY(rs_file_sync(*file, err));
    RS_EACH (folder, out->folders)
        RS_TRY(rs_folder_sync(out->disk, *folder, err));
    return RS_OK;
}

static rs_status write_manifest(rs_conversion *c, output *out, rs_error *err) {
    rs_draft manifest = {.name = RS_MANIFEST_NAME, .literal = {.arena = out->arena}};
    const char *path;
    rs_file *file;
    rs_manifest_format(&manifest.literal, &c->target, c->format);
    RS_TRY(rs_path_join(&path, out->folder, manifest.name, out->arena, err));
    RS_TRY(rs_path_remove(out->disk, path, out->arena, err));
    RS_TRY(rs_draft_create(&file, &manifest, out->disk, path, err));
    return rs_file_sync(file, err);
}

static bool are_files_there(const rs_conversion *c, const output *out) {
    RS_EACH (draft, c->target.drafts) {
        const char *path;
        rs_file *file;
        rs_error ignored;
        if (rs_path_join(&path, out->folder, (*draft)->name, out->arena, &ignored) != RS_OK ||
            rs_file_open(&file, out->disk, path, &ignored) != RS_OK ||
            file->size != rs_draft_size(*draft))
            return false;
    }
    return true;
}

static rs_status begin(const rs_conversion *c, output *out, bool replaces,
                       const rs_resources *resources, rs_error *err) {
    RS_TRY(rs_commit_folder(&out->folder, c->destination, out->arena, err));
    if (c->team && c->team->rank != 0)
        return RS_OK;
    RS_TRY(rs_commit_begin(&out->commit, c->destination, replaces, out->disk, out->arena, err));
    if (c->can_continue && !c->format->encoder) {
        RS_TRY(rs_journal_open(&out->journal, out->commit->journal, c, resources, out->disk,
                               out->arena, err));
        out->continues = rs_journal_has_work(out->journal) && are_files_there(c, out);
        if (out->continues)
            return RS_OK;
        rs_journal_forget(out->journal);
    }
    return rs_commit_start_over(out->commit, err);
}

static void share_checksums(const rs_conversion *c) {
    for (size_t i = 0; c->team && i < c->target.catalog.files.count; i++) {
        rs_checksums *sums = c->target.catalog.files.items[i]->checksums;
        c->team->broadcast(c->team->state, sums->blocks.items,
                           sums->blocks.count * sizeof *sums->blocks.items, c->team->writers[i]);
    }
}

static rs_status agree(const rs_conversion *c, rs_status own, rs_error *err) {
    return c->team ? c->team->agree(c->team->state, own, err) : own;
}

static rs_status read_back(rs_conversion *c, const rs_commit *commit, const char *only,
                           const rs_resources *resources, rs_error *err) {
    rs_catalog *target = &c->target.catalog;
    const char *path = commit->folder;
    rs_catalog *written;
    uint64_t expected;
    uint64_t found;
    if (only)
        RS_TRY(rs_path_join(&path, commit->folder, only, target->arena, err));
    RS_TRY(rs_examine(&expected, NULL, c->source, &target->model, resources, err));
    if (rs_catalog_open(&written, path, c->verify_with, commit->disk, target->arena, err) !=
            RS_OK ||
        rs_examine(&found, NULL, written, &written->model, resources, err) != RS_OK)
        return rs_wrap(err, "reading the result back");
    if (found != expected)
        return rs_fail(err, RS_ECORRUPT,
                       "the result has fingerprint %016" PRIx64 ", not %016" PRIx64 ", so it is "
                       "discarded; 'reshard verify' shows whether the source's weights are its "
                       "rounded masters",
                       found, expected);
    return rs_note(target, err, "read back, with the expected fingerprint %016" PRIx64, found);
}

static rs_status finish(rs_conversion *c, output *out, const rs_resources *resources,
                        rs_error *err) {
    const char *only = c->format->suffix ? c->target.drafts.items[0]->name : NULL;
    if (!out->commit)
        return RS_OK;
    if (!only)
        RS_TRY(write_manifest(c, out, err));
    if (c->verify_with)
        RS_TRY(read_back(c, out->commit, only, resources, err));
    /* Syncing can take long, and this is the last moment at which to give up. */
    if (resources->progress && !resources->progress(resources->progress_state, 1, 1))
        return rs_fail(err, RS_ECANCELLED, "interrupted");
    return rs_commit_finish(out->commit, only, err);
}

static rs_status keep_work(output *out, rs_error *err) {
    RS_TRY(rs_journal_flush(out->journal, err));
    out->commit->keeps_work = rs_journal_has_work(out->journal);
    if (!out->commit->keeps_work)
        return rs_fail(err, RS_ECANCELLED, "interrupted");
    return rs_fail(err, RS_ECANCELLED,
                   "interrupted; run the same command again to go on from here, or remove %s",
                   out->commit->partial);
}

static rs_status write_and_commit(rs_conversion *c, bool replaces, rs_disk *disk,
                                  const rs_resources *resources, rs_arena *arena, rs_error *err) {
    output out = {.disk = disk, .arena = arena};
    RS_TRY(agree(c, begin(c, &out, replaces, resources, err), err));
    rs_status written = c->format->encoder ? rs_write_encoded(c, out.commit, resources, arena, err)
                                           : write_files(c, &out, resources, err);
    rs_status status = agree(c, written, err);
    if (status == RS_OK) {
        share_checksums(c);
        status = agree(c, finish(c, &out, resources, err), err);
    }
    return status == RS_ECANCELLED && out.journal ? keep_work(&out, err) : status;
}

rs_status rs_conversion_run(rs_conversion *c, bool replaces, rs_disk *disk,
                            const rs_resources *resources, rs_error *err) {
    RS_TRY_IN_SCRATCH(arena, write_and_commit(c, replaces, disk, resources, &arena, err));
    return RS_OK;
}
