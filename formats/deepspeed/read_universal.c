/* Reading a Universal checkpoint: a folder for each parameter, with a file for each slot. */
#include "optimizer.h"

#include "store/folder.h"

static rs_status read_state_file(rs_zero_reader *r, const rs_step_folder *folder, const char *name,
                                 const rs_zero_member *member, rs_arena *header) {
    rs_torch_archive archive;
    rs_torch_tensor tensor;
    const char *key;
    int slot = r->master_slot;
    RS_TRY(rs_step_folder_load(&archive, folder, name, header, r->err));
    RS_TRY(
        rs_arena_printf(&key, header, r->err, "%.*s", (int)(strlen(name) - strlen(".pt")), name));
    if (rs_same(key, "step"))
        return rs_torch_agree_on_step(&r->step, r->folder.source->options->trusts_replicas,
                                      &archive, archive.root, r->err);
    if (!rs_same(key, "fp32"))
        RS_TRY(rs_torch_slot(&slot, r->metadata, key, r->err));
    const rs_py *value =
        rs_torch_is_tensor(archive.root) ? archive.root : rs_py_get(archive.root, "param");
    RS_TRY(rs_torch_tensor_of(&tensor, &archive, value, "param", r->err));
    if (tensor.shape.ndim != 1 || tensor.shape.dims[0] != member->elements)
        return rs_torch_place(&r->placer, member->shard, slot, &tensor, NULL, r->err);
    return rs_torch_place_flat(r->metadata, member->shard, slot, &tensor, 0, 0, member->elements,
                               r->err);
}

static rs_status read_parameter(rs_zero_reader *r, const rs_zero_member *member) {
    rs_step_folder folder;
    const char *path;
    RS_TRY(rs_arena_printf(&path, r->scratch, r->err, "%szero/%s", r->folder.prefix, member->name));
    if (!rs_path_is_confined(path))
        return rs_fail(r->err, RS_ECORRUPT, "%s: '%s' is no name for a folder", r->model.file->path,
                       member->name);
    RS_TRY(rs_step_folder_enter(&folder, r->folder.source, path, r->err));
    RS_TRY_IN_SCRATCH(header, read_state_file(r, &folder, "fp32.pt", member, &header));
    RS_EACH (name, folder.names)
        if (rs_ends_with(*name, ".pt") && !rs_same(*name, "fp32.pt") && !r->skips_optimizer)
            RS_TRY_IN_SCRATCH(header, read_state_file(r, &folder, *name, member, &header));
    return RS_OK;
}

/* Lists the parameters' folders, and names their files in the order in which they are read. */
static rs_status expect_parameters(rs_zero_reader *r) {
    rs_source *source = r->folder.source;
    rs_names folders = {0};
    rs_names files = {0};
    const char *path;
    RS_EACH (buffer, r->buffers) {
        RS_EACH (member, *buffer) {
            RS_TRY(rs_arena_printf(&path, r->scratch, r->err, "%szero/%s", r->folder.prefix,
                                   member->name));
            RS_PUSH(folders, path, r->scratch, r->err);
        }
    }
    RS_TRY(rs_source_list_ahead(source, &folders, r->err));
    RS_EACH (folder, folders) {
        const rs_names *names = rs_source_listed_ahead(source, *folder);
        RS_TRY(rs_path_join(&path, *folder, "fp32.pt", r->scratch, r->err));
        RS_PUSH(files, path, r->scratch, r->err);
        for (size_t i = 0; names && i < names->count && !r->skips_optimizer; i++) {
            RS_TRY(rs_path_join(&path, *folder, names->items[i], r->scratch, r->err));
            if (rs_ends_with(path, ".pt"))
                RS_PUSH(files, path, r->scratch, r->err);
        }
    }
    return rs_source_expect(source, &files, r->err);
}

/* Universal's optimizer_state.pt is rank 0's state with the groups at the top. This rearranges it
 * as a rank's file, for the tree. */
static rs_status keep_shared_state(rs_zero_reader *r, rs_torch_archive archive) {
    rs_arena *arena = r->metadata->arena;
    const char *inner_key = rs_zero_inner_key(r->is_stage3);
    const rs_py empty = {.kind = RS_PY_DICT, .children = {0}};
    rs_py *state = archive.root;
    const rs_py *groups = rs_py_get(state, "param_groups");
    const rs_py *version = rs_py_get(r->model.root, "ds_version");
    if (!rs_py_get(state, inner_key)) {
        RS_TRY(rs_py_set(state, inner_key, empty, arena, r->err));
        RS_TRY(rs_py_set(rs_py_get(state, inner_key), "param_groups", groups ? *groups : empty,
                         arena, r->err));
    }
    rs_py_remove(state, "param_groups");
    RS_NEW(archive.root, 1, arena, r->err);
    *archive.root = empty;
    RS_TRY(rs_py_set(archive.root, "optimizer_state_dict", *state, arena, r->err));
    RS_TRY(rs_py_set(archive.root, "ds_config", rs_zero_blank, arena, r->err));
    if (rs_py_string(version))
        RS_TRY(rs_py_set(archive.root, "ds_version", *version, arena, r->err));
    r->tree->optimizer = archive;
    return RS_OK;
}

rs_status rs_zero_read_universal(rs_zero_reader *r) {
    rs_torch_archive archive;
    RS_TRY(rs_step_folder_load(&archive, &r->folder, "zero/optimizer_state.pt", r->metadata->arena,
                               r->err));
    const rs_py *groups = rs_py_get(archive.root, "param_groups");
    if (!r->skips_optimizer && rs_zero_has_muon(groups))
        return rs_fail(r->err, RS_EUNSUPPORTED,
                       "%s: DeepSpeed's Muon is not supported in a Universal checkpoint; convert "
                       "the job's own",
                       archive.file->path);
    RS_TRY(rs_zero_read_settings(r, &archive, archive.root, groups));
    RS_TRY(expect_parameters(r));
    RS_EACH (buffer, r->buffers)
        RS_EACH (member, *buffer)
            RS_TRY(read_parameter(r, member));
    const rs_py *states = rs_py_get(rs_py_get(archive.root, "optimizer_state_dict"), "state");
    if (r->step == RS_UNKNOWN && !r->skips_optimizer)
        RS_TRY(rs_zero_read_steps(r, &archive, states, groups));
    if (!rs_py_is_true(rs_zero_setting(r, "round_robin_gradients")) || r->is_stage3 ||
        r->ranks == 1)
        return keep_shared_state(r, archive);
    return rs_fail(r->err, RS_EUNSUPPORTED,
                   "%s was made from a job with round_robin_gradients, whose state ds_to_universal "
                   "scrambles; convert the job's own checkpoint",
                   r->metadata->path);
}
