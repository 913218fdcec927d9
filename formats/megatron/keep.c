/* Keeping what a checkpoint has beside parameters and slots, for restore.c. It is kept as
 * torch_dist has it when the optimizer's state is saved by name, whatever form it came in. */
#include "megatron.h"

#include "store/checksums.h"

#include <stdio.h>

/* Objects are held in memory, and must fit the header of a safetensors file. A rank's random state
 * has about 20 KiB; beyond their limit, only the source's own files have them. */
#define MOST_OBJECT_BYTES (40 * RS_MIB)
#define MOST_RANDOM_BYTES (32 * RS_MIB)

bool rs_megatron_is_usual_entry(const char *key) {
    static const char *const usual[] = {
        "args",
        "checkpoint_version",
        "iteration",
        "optimizer",
        RS_MEGATRON_SCHEDULER,
        RS_MEGATRON_RERUN,
        "content_metadata",
        "num_floating_point_operations_so_far",
    };
    for (size_t i = 0; i < RS_COUNT(usual); i++)
        if (rs_same(key, usual[i]))
            return true;
    return false;
}

bool rs_megatron_is_rerunning(const rs_py *state) {
    const rs_py *phase = rs_py_get(rs_py_get(state, RS_MEGATRON_RERUN), "state");
    return rs_py_callee(phase) && rs_py_is_true(rs_py_at(phase->object.arguments, 0));
}

rs_status rs_megatron_declare(rs_megatron_reader *r, const char *name, const char *what) {
    rs_extra_state state = {.name = name, .format = RS_MEGATRON, .is_portable = true};
    if (rs_metadata_state(r->metadata, name))
        return RS_OK;
    return rs_metadata_declare(r->metadata, state, r->err, "%s", what);
}

/* ---- Objects. ---- */

rs_status rs_megatron_make_object(rs_text *out, const rs_torch_archive *archive, const rs_py *value,
                                  rs_error *err) {
    rs_torch_writer writer = rs_torch_begin(NULL, 0, out->arena);
    rs_pickle_begin_list(&writer.pickle);
    RS_TRY(rs_torch_copy(&writer, archive, value, err));
    rs_pickle_end_list(&writer.pickle);
    RS_TRY(rs_torch_finish_in_memory(out, &writer, err));
    return rs_text_check(out, err);
}

static bool mentions(const rs_text *bytes, const char *word) {
    return bytes->size > 0 && memmem(bytes->bytes, bytes->size, word, strlen(word));
}

/* Transformer Engine serialises its own into a tensor or a BytesIO. Only delayed scaling puts
 * anything there that the job's arguments do not give. */
const char *rs_megatron_extra_state(const rs_py *value, const rs_text *bytes) {
    const char *class = rs_py_callee(value);
    if (mentions(bytes, "amax_history_fwd") || mentions(bytes, "scale_fwd"))
        return RS_MEGATRON_FP8;
    bool is_serialised = (rs_torch_is_tensor(value) && mentions(bytes, "ByteStorage")) ||
                         (class && rs_ends_with(class, " BytesIO"));
    return rs_py_is_none(value) || is_serialised ? NULL : RS_MEGATRON_CLIENT;
}

rs_status rs_megatron_keep_object(rs_megatron_reader *r, const char *key, const char *state,
                                  const rs_text *bytes) {
    rs_megatron_object object = {
        .key = key, .range = {.offset = r->object_bytes.size, .size = bytes->size}, .state = state};
    rs_label what;
    /* Many objects in a row are equal, and share their bytes. */
    const rs_gap *last = r->objects.count ? &r->objects.items[r->objects.count - 1].range : NULL;
    if (last && last->size == bytes->size &&
        memcmp(r->object_bytes.bytes + last->offset, bytes->bytes, bytes->size) == 0)
        object.range = *last;
    else
        rs_text_append(&r->object_bytes, bytes->bytes, bytes->size);
    RS_TRY(rs_text_check(&r->object_bytes, r->err));
    RS_PUSH(r->objects, object, r->scratch, r->err);
    if (rs_same(state, RS_MEGATRON_FP8))
        return rs_megatron_declare(r, state, "the histories of fp8 scales in _extra_state");
    snprintf(what.text, sizeof what.text, "the job's own '%.*s'", (int)strcspn(key, "/"), key);
    return state ? rs_megatron_declare(r, state, what.text) : RS_OK;
}

static rs_status keep_item(rs_megatron_reader *r, const rs_state_tree *dcp,
                           const rs_state_entry *entry, rs_arena *scratch) {
    const rs_state_chunk *chunk = entry->chunks.items;
    bool is_extra = strstr(entry->key, "_extra_state/");
    bool is_known =
        rs_megatron_is_random(entry->key) || rs_starts_with(entry->key, RS_MEGATRON_RERUN_OBJECT);
    rs_text bytes = {.size = chunk->range.size};
    rs_torch_archive archive;
    RS_NEW(bytes.bytes, bytes.size + 1, scratch, r->err);
    RS_TRY(rs_file_read(bytes.bytes, r->metadata->files.items[chunk->file], chunk->range.offset,
                        bytes.size, r->err));
    RS_TRY(rs_state_open(&archive, dcp, entry, scratch, r->err));
    RS_EACH (part, archive.zip.entries)
        if (part->crc != 0)
            RS_TRY(rs_checksums_compare(archive.file, part->bytes.offset, part->bytes.size,
                                        part->crc, r->err));
    const char *state = is_extra   ? rs_megatron_extra_state(rs_py_at(archive.root, 0), &bytes)
                        : is_known ? NULL
                                   : RS_MEGATRON_CLIENT;
    if (r->omits_random && rs_megatron_is_random(entry->key))
        bytes.size = 0;
    return rs_megatron_keep_object(r, entry->key, state, &bytes);
}

static bool is_object(const rs_state_entry *entry) {
    return !rs_starts_with(rs_megatron_unchained(entry->key), "optimizer.") &&
           !rs_same(entry->key, RS_MEGATRON_COMMON_ITEM) && entry->chunks.count > 0 &&
           (!entry->is_tensor || strstr(entry->key, "._extra_state"));
}

rs_status rs_megatron_keep_objects(rs_megatron_reader *r, const rs_state_tree *dcp) {
    uint64_t random_bytes = 0;
    rs_arena *arena = r->metadata->arena;
    rs_megatron_random_states *random;
    RS_NEW(random, 1, arena, r->err);
    RS_EACH (entry, dcp->entries) {
        const char *key;
        if (!is_object(entry) || !rs_megatron_is_random(entry->key))
            continue;
        random_bytes += entry->chunks.items[0].range.size;
        RS_TRY(rs_arena_printf(&key, arena, r->err, "%s", entry->key));
        RS_TRY(rs_map_put(&random->by_key, key, random->chunks.count, arena, r->err));
        RS_PUSH(random->chunks, entry->chunks.items[0], arena, r->err);
    }
    r->omits_random = random_bytes > MOST_RANDOM_BYTES;
    r->metadata->format_state = r->omits_random ? random : NULL;
    RS_EACH (entry, dcp->entries) {
        if (!is_object(entry))
            continue;
        bool fits = (r->omits_random && rs_megatron_is_random(entry->key)) ||
                    r->object_bytes.size + entry->chunks.items[0].range.size <= MOST_OBJECT_BYTES;
        if (fits && !entry->is_tensor)
            RS_TRY_IN_SCRATCH(scratch, keep_item(r, dcp, entry, &scratch));
        else if (!rs_metadata_state(r->metadata, "objects"))
            RS_TRY(rs_metadata_declare(r->metadata, (rs_extra_state){.name = "objects"}, r->err,
                                       "'%s', which is %s", entry->key,
                                       fits ? "a module's extra state in chunks" : "too large"));
    }
    return RS_OK;
}

/* ---- The common state. ---- */

static const rs_py dict = {.kind = RS_PY_DICT};

/* As torch_dist has it, a rank's optimizer lacks its tensors and the numbers of its parameters. */
static rs_status strip_optimizer(rs_megatron_reader *r, rs_py *state) {
    rs_py *inner = rs_megatron_inner(state);
    const rs_py *groups = rs_py_get(inner, "param_groups");
    const rs_py *step = rs_py_get(rs_py_at(rs_py_get(inner, "state"), 0), "step");
    rs_py states = dict;
    for (size_t i = 0; i < rs_py_length(groups); i++)
        rs_py_remove(rs_py_at(groups, i), "params");
    rs_py_remove(state, "fp32_from_fp16_params");
    if (step)
        RS_TRY(rs_py_set(&states, "common_step", *step, r->scratch, r->err));
    rs_py_remove(inner, "state");
    return step ? rs_py_set(inner, "state", states, r->scratch, r->err) : RS_OK;
}

static rs_status put_optimizer(rs_torch_writer *out, rs_megatron_reader *r, int index, rs_py *state,
                               bool is_distributed) {
    const rs_py type = {.kind = RS_PY_STRING, .text = RS_MEGATRON_RESHARDABLE};
    if (r->is_legacy)
        RS_TRY(strip_optimizer(r, state));
    if (!r->is_legacy && !r->has_buckets) /* what fully_sharded_model_space leaves of the tensors */
        rs_py_remove(state, "param_state");
    if (is_distributed &&
        !rs_megatron_is_muons(rs_py_at(rs_py_get(rs_megatron_inner(state), "param_groups"), 0)))
        RS_TRY(rs_py_set(state, "param_state_sharding_type", type, r->scratch, r->err));
    rs_pickle_begin_dict(&out->pickle);
    RS_EACH (member, r->members) {
        if (member->optimizer != index)
            continue;
        rs_pickle_string(&out->pickle, member->key);
        RS_TRY(rs_torch_copy(out, &member->archive, rs_py_at(member->archive.root, 0), r->err));
    }
    for (size_t i = 0; i < rs_py_length(state); i++) {
        RS_TRY(rs_torch_copy(out, &r->common, rs_py_key_at(state, i), r->err));
        RS_TRY(rs_torch_copy(out, &r->common, rs_py_at(state, i), r->err));
    }
    rs_pickle_end_dict(&out->pickle);
    return RS_OK;
}

static rs_status put_chain(rs_torch_writer *out, rs_megatron_reader *r, const rs_py *chain,
                           bool is_distributed) {
    if (!rs_megatron_optimizer_at(chain, 1))
        return put_optimizer(out, r, 0, rs_megatron_optimizer_at(chain, 0), is_distributed);
    rs_pickle_begin_dict(&out->pickle);
    for (int i = 0; rs_megatron_optimizer_at(chain, i); i++) {
        rs_pickle_integer(&out->pickle, i);
        RS_TRY(put_optimizer(out, r, i, rs_megatron_optimizer_at(chain, i), is_distributed));
    }
    rs_pickle_end_dict(&out->pickle);
    return RS_OK;
}

/* content_metadata tells the loader in what form to ask for the state. */
static rs_status describe_content(rs_megatron_reader *r, bool is_distributed) {
    const rs_py type = {.kind = RS_PY_STRING, .text = RS_MEGATRON_RESHARDABLE};
    const rs_py *before = rs_py_get(r->state, "content_metadata");
    rs_py content = rs_py_is_none(before) ? dict : *before;
    if (is_distributed)
        RS_TRY(rs_py_set(&content, "distrib_optim_sharding_type", type, r->scratch, r->err));
    if (rs_py_is_none(before)) {
        RS_TRY(rs_py_set(&content, "singleton_local_shards", (rs_py){.kind = RS_PY_BOOL},
                         r->scratch, r->err));
        RS_TRY(rs_py_set(&content, "chained_optim_avoid_prefix",
                         (rs_py){.kind = RS_PY_BOOL, .integer = true}, r->scratch, r->err));
    }
    return rs_py_set(r->state, "content_metadata", content, r->scratch, r->err);
}

/* What a rank's file has of its own is in tensors and objects by now. */
static rs_status strip_rank(rs_megatron_reader *r) {
    if (rs_megatron_is_rerunning(r->state))
        RS_TRY(rs_metadata_declare(r->metadata, (rs_extra_state){.name = RS_MEGATRON_PENDING},
                                   r->err, "the rerun of a step whose result is in doubt"));
    rs_py_remove(r->state, RS_MEGATRON_RERUN);
    rs_py_remove(r->state, RS_MEGATRON_RANDOM);
    rs_py_remove(r->state, "model");
    for (int virtual_rank = 0; virtual_rank < r->job.vpp; virtual_rank++) {
        char key[24];
        snprintf(key, sizeof key, "model%d", virtual_rank);
        rs_py_remove(r->state, key);
    }
    return RS_OK;
}

static rs_status declare_entries(rs_megatron_reader *r) {
    const rs_py *first = rs_megatron_optimizer_at(rs_py_get(r->state, "optimizer"), 0);
    bool has_scaler = rs_py_length(rs_py_get(first, "grad_scaler")) > 0;
    RS_EACH (member, r->members)
        has_scaler |= rs_same(member->key, "grad_scaler") &&
                      rs_py_length(rs_py_at(member->archive.root, 0)) > 0;
    if (has_scaler)
        RS_TRY(rs_megatron_declare(r, "scaler", "the fp16 loss scaler"));
    if (rs_megatron_is_rerunning(r->state))
        RS_TRY(rs_megatron_declare(r, RS_MEGATRON_PENDING,
                                   "the rerun of a step whose result is in doubt"));
    for (size_t i = 0; i < rs_py_length(r->state); i++) {
        const char *key = rs_py_string(rs_py_key_at(r->state, i));
        rs_label what;
        snprintf(what.text, sizeof what.text, "the job's own '%s'", key ? key : "");
        if (!rs_megatron_is_usual_entry(key) && !rs_py_is_none(rs_py_at(r->state, i)))
            RS_TRY(rs_megatron_declare(r, RS_MEGATRON_CLIENT, what.text));
    }
    return RS_OK;
}

static rs_status attach(rs_megatron_reader *r, const char *name, const rs_text *bytes) {
    RS_TRY(rs_text_check(bytes, r->err));
    return rs_metadata_attach_bytes(r->metadata,
                                    (rs_attachment){.name = name, .belonging = RS_OF_READER},
                                    bytes->bytes, bytes->size, r->folder.source->disk, r->err);
}

static rs_status keep_common(rs_megatron_reader *r) {
    rs_torch_writer out = rs_torch_begin(NULL, 0, r->scratch);
    rs_text bytes = {.arena = r->metadata->arena};
    if (r->options->skips_optimizer)
        rs_py_remove(r->state, "optimizer");
    const rs_py *chain = rs_py_get(r->state, "optimizer");
    bool is_recast = r->is_recast && rs_megatron_optimizer_at(chain, 0);
    bool is_distributed =
        r->is_distributed || rs_megatron_flag(r->args, "use_distributed_optimizer");
    if (r->is_legacy)
        RS_TRY(strip_rank(r));
    if (r->is_recast)
        RS_TRY(describe_content(r, is_distributed));
    RS_TRY(declare_entries(r));
    RS_TRY(rs_pickle_open_like(rs_torch_copier(&out, &r->common), r->state, r->err));
    for (size_t i = 0; i < rs_py_length(r->state); i++) {
        const rs_py *value = rs_py_at(r->state, i);
        RS_TRY(rs_torch_copy(&out, &r->common, rs_py_key_at(r->state, i), r->err));
        RS_TRY(is_recast && value == chain ? put_chain(&out, r, chain, is_distributed)
                                           : rs_torch_copy(&out, &r->common, value, r->err));
    }
    RS_TRY(rs_pickle_close_like(rs_torch_copier(&out, &r->common), r->state, r->err));
    RS_TRY(rs_torch_finish_in_memory(&bytes, &out, r->err));
    return attach(r, RS_MEGATRON_KEPT RS_MEGATRON_COMMON, &bytes);
}

/* ---- Files. ---- */

static rs_status keep_file(rs_megatron_reader *r, const char *name) {
    const rs_step_folder *folder = &r->folder;
    rs_metadata *metadata = r->metadata;
    rs_attachment attachment = {.belonging = RS_OF_READER};
    size_t file;
    if (!rs_names_find(&folder->names, name))
        return RS_OK;
    RS_TRY(rs_step_folder_use(&file, folder, name, r->err));
    RS_TRY(rs_arena_printf(&attachment.name, metadata->arena, r->err, RS_MEGATRON_KEPT "%s", name));
    attachment.file = metadata->files.items[file];
    RS_PUSH(metadata->attachments, attachment, metadata->arena, r->err);
    return RS_OK;
}

rs_status rs_megatron_keep_side_files(rs_megatron_reader *r) {
    RS_TRY(rs_source_ignore(r->folder.source, RS_MEGATRON_LATEST_TRAIN_STATE, r->err));
    RS_TRY(keep_file(r, RS_MEGATRON_TRAIN_STATE));
    RS_TRY(keep_file(r, RS_MEGATRON_RUN_CONFIG));
    RS_TRY(keep_file(r, RS_MEGATRON_INTEGRITY));
    return keep_file(r, RS_MEGATRON_BACKENDS);
}

/* The other files of the iteration's folder travel under their names in it, as they would if that
 * folder were the source, unless a file beside the folder has that name. */
static rs_status keep_other_files(rs_json_writer *index, rs_megatron_reader *r, const char *name) {
    rs_source *source = r->folder.source;
    rs_names all = source->names;
    size_t first = r->metadata->attachments.count;
    size_t length = strlen(r->folder.prefix);
    if (length > 0)
        source->names = (rs_names){.items = &name, .count = 1};
    rs_status status = rs_source_attach_rest(source, r->err);
    RS_EACH (done, source->names)
        RS_TRY(rs_source_ignore(source, *done, r->err));
    source->names = all;
    rs_json_begin_object(index, "files");
    for (size_t i = first; i < r->metadata->attachments.count && status == RS_OK; i++) {
        rs_attachment *file = &r->metadata->attachments.items[i];
        const char *inner = file->name + length;
        rs_label top;
        snprintf(top.text, sizeof top.text, "%.*s", (int)strcspn(inner, "/"), inner);
        file->name = length > 0 && rs_source_has(source, top.text) ? file->name : inner;
        rs_json_put_string(index, file->name, inner);
    }
    rs_json_end_object(index);
    return status;
}

rs_status rs_megatron_keep(rs_megatron_reader *r) {
    rs_metadata *metadata = r->metadata;
    rs_text text = {.arena = metadata->arena};
    rs_json_writer index = {.text = &text};
    const char *slash = strrchr(metadata->path, '/');
    const char *folder = r->folder.prefix[0] ? r->folder.prefix
                         : slash             ? slash + 1
                                             : metadata->path;
    RS_TRY(rs_arena_printf(&folder, r->scratch, r->err, "%.*s", (int)strcspn(folder, "/"), folder));
    rs_json_begin_object(&index, NULL);
    RS_TRY(keep_other_files(&index, r, folder));
    if (rs_megatron_iteration_in(folder) >= 0)
        rs_json_put_string(&index, "folder", folder);
    rs_json_put_integer(&index, "step", metadata->run.step);
    size_t embedding = rs_map_get(&r->tensors_by_name, RS_MEGATRON_EMBEDDING);
    uint64_t rows =
        embedding == RS_NONE ? 0 : rs_shape_rows(&r->stored_tensors.items[embedding].shape);
    rs_json_put_integer(&index, "vocabulary_rows", (int64_t)rows);
    rs_json_put_bool(&index, "has_common_item", r->has_common_item);
    rs_json_put_bool(&index, "has_old_classes", r->has_old_classes);
    if (r->is_recast && r->is_distributed && !r->has_common_item)
        rs_json_put_bool(&index, "was_recast", true);
    rs_json_put_bool(&index, "omits_random", r->omits_random);
    rs_megatron_keep_fsdp_keys(&index, r);
    rs_topology_to_json(&index, "topology", &r->job);
    rs_json_begin_object(&index, "objects");
    RS_EACH (object, r->objects) {
        rs_json_begin_array(&index, object->key);
        rs_json_put_integer(&index, NULL, (int64_t)object->range.offset);
        rs_json_put_integer(&index, NULL, (int64_t)object->range.size);
        rs_json_put_string(&index, NULL, object->state);
        rs_json_end_array(&index);
    }
    rs_json_end_object(&index);
    rs_json_begin_object(&index, "weights");
    RS_EACH (key, r->weight_keys)
        rs_json_put_bool(&index, *key, true);
    rs_json_end_object(&index);
    rs_json_end_object(&index);
    RS_TRY(attach(r, RS_MEGATRON_KEPT RS_MEGATRON_INDEX, &text));
    RS_TRY(attach(r, RS_MEGATRON_KEPT RS_MEGATRON_OBJECTS, &r->object_bytes));
    bool has_random = r->omits_random;
    RS_EACH (object, r->objects)
        has_random |= rs_megatron_is_random(object->key);
    if (has_random)
        metadata->attachments.items[metadata->attachments.count - 1].random_states_for =
            RS_MEGATRON;
    return rs_megatron_has_placeholder(r->state) ? RS_OK : keep_common(r);
}
