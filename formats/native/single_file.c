/* The safetensors format: the whole logical state in one file. */
#include "native.h"

#include "checkpoint/attachments.h"
#include "checkpoint/whole.h"
#include "container/base64.h"
#include "container/items.h"
#include "container/safetensors.h"
#include "family/adapters.h"

#define FILE_PREFIX "reshard/"
/* In base64 this leaves room for the tensors in the 100 MB that the format allows a header. */
#define MOST_ATTACHED_BYTES (48 * RS_MIB)

static bool probe(const rs_source *source) {
    return rs_safetensors_probe(source->head) || rs_ends_with(source->file->path, ".safetensors");
}

typedef struct single_file_reader {
    rs_source *source;
    rs_metadata *metadata;
    rs_safetensors contents;
    rs_map keys; /* to arrays */
    rs_stored_tensors stored_tensors;
    rs_map by_name; /* names to stored tensors */
} single_file_reader;

/* A key is "<name>/<slot>" if the slot is a standard one, or <name> is a key too. */
static rs_status split_key(const char **name, int *slot, single_file_reader *r, const char *key,
                           rs_error *err) {
    rs_model *model = &r->metadata->model;
    const char *slash = strrchr(key, '/');
    const char *stem;
    *name = key;
    *slot = RS_WEIGHT;
    if (!slash)
        return RS_OK;
    RS_TRY(rs_arena_printf(&stem, r->metadata->arena, err, "%.*s", (int)(slash - key), key));
    if (rs_model_find_slot(model, slash + 1) <= RS_WEIGHT && rs_map_get(&r->keys, stem) == RS_NONE)
        return RS_OK;
    *name = stem;
    return rs_model_slot(slot, model, slash + 1, r->metadata->arena, err);
}

static rs_status add_stored_tensor(single_file_reader *r, const rs_array *array, rs_error *err) {
    rs_arena *arena = r->metadata->arena;
    rs_stored_tensor tensor = {.shape = array->shape, .has_shape = true, .path = r->metadata->path};
    int slot;
    RS_TRY(split_key(&tensor.name, &slot, r, array->key, err));
    bool has_weight = rs_map_get(&r->keys, tensor.name) != RS_NONE;
    if (slot != (has_weight ? RS_WEIGHT : RS_MASTER))
        return RS_OK;
    RS_TRY(rs_map_put(&r->by_name, tensor.name, r->stored_tensors.count, arena, err));
    RS_PUSH(r->stored_tensors, tensor, arena, err);
    return RS_OK;
}

static rs_status add_array(single_file_reader *r, const rs_array *array, rs_error *err) {
    const char *name;
    int slot;
    RS_TRY(split_key(&name, &slot, r, array->key, err));
    size_t index = rs_map_get(&r->by_name, name);
    if (index == RS_NONE)
        return rs_fail(err, RS_ECORRUPT, "%s holds '%s', but no weight or master for it",
                       r->metadata->path, array->key);
    rs_stored_array stored =
        rs_array_as_stored(array, 0, r->stored_tensors.items[index].shard, slot);
    return stored.shard == RS_NONE ? RS_OK : rs_whole_add(r->source, &stored, err);
}

static rs_status read_attachments(rs_source *source, const json_object *header_entries,
                                  rs_error *err) {
    rs_metadata *metadata = source->metadata;
    RS_JSON_EACH (member, header_entries) {
        if (!rs_starts_with(member.key, FILE_PREFIX))
            continue;
        rs_attachment attachment = {.name = member.key + strlen(FILE_PREFIX),
                                    .belonging = RS_OF_USER};
        const char *coded = rs_json_string(member.value);
        rs_text bytes = {.arena = metadata->arena};
        if (!coded || !rs_path_is_confined(attachment.name) || !rs_base64_decode(&bytes, coded))
            return rs_fail(err, RS_ECORRUPT, "%s: its metadata \"%s\" is no file in base64",
                           metadata->path, member.key);
        RS_TRY(rs_text_check(&bytes, err));
        rs_attachment_from_json(&attachment, source->attachments);
        RS_TRY(rs_metadata_attach_bytes(metadata, attachment, bytes.bytes, bytes.size, source->disk,
                                        err));
    }
    return RS_OK;
}

static rs_status read_file(rs_source *source, rs_error *err) {
    single_file_reader r = {.source = source, .metadata = source->metadata};
    RS_TRY(rs_safetensors_load(&r.contents, source->file, r.metadata->arena, err));
    for (size_t i = 0; i < r.contents.arrays.count; i++)
        RS_TRY(rs_map_put(&r.keys, r.contents.arrays.items[i].key, i, r.metadata->arena, err));
    RS_EACH (array, r.contents.arrays)
        RS_TRY(add_stored_tensor(&r, array, err));
    const char *description = rs_json_string(rs_json_get(r.contents.metadata, "reshard"));
    RS_TRY(rs_whole_bind(source, description, &r.stored_tensors, err));
    RS_TRY(read_attachments(source, r.contents.metadata, err));
    RS_EACH (array, r.contents.arrays)
        RS_TRY(add_array(&r, array, err));
    rs_metadata_derive_weights(r.metadata, RS_BF16);
    return RS_OK;
}

/* Each attachment is a member of the metadata, so that the file has no tensor that the job lacks.
 * A file of weights alone has none. */
static rs_status list_metadata(rs_names *out, rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_arena *arena = metadata->arena;
    const char *fixed[] = {"format", "pt", "reshard", NULL};
    if (!target->is_export || rs_model_is_tuned(&metadata->model)) /* adapters need their config */
        RS_TRY(rs_whole_choose_attachments(target, MOST_ATTACHED_BYTES, err));
    RS_TRY(rs_whole_description(&fixed[3], target, err));
    for (size_t i = 0; i < RS_COUNT(fixed); i++)
        RS_PUSH(*out, fixed[i], arena, err);
    RS_EACH (attachment, metadata->attachments) {
        const char *key;
        const char *bytes;
        rs_text coded = {.arena = arena};
        RS_TRY(rs_arena_printf(&key, arena, err, FILE_PREFIX "%s", attachment->name));
        RS_TRY(rs_attachment_read(&bytes, attachment, arena, err));
        rs_base64_encode(&coded, bytes, attachment->file->size);
        RS_TRY(rs_text_check(&coded, err));
        RS_PUSH(*out, key, arena, err);
        RS_PUSH(*out, rs_text_string(&coded), arena, err);
    }
    RS_PUSH(*out, NULL, arena, err);
    return RS_OK;
}

static rs_status plan_file(rs_plan *target, rs_error *err) {
    rs_names header_entries = {0};
    RS_TRY(list_metadata(&header_entries, target, err));
    rs_write_items items = {0};
    for (size_t shard = 0; shard < target->metadata.layout.shards.count; shard++)
        RS_TRY(rs_add_slot_items(&items, target, shard, NULL, target->metadata.arena, err));
    return rs_plan_safetensors(target, "state.safetensors", &items, header_entries.items, err);
}

const rs_format rs_format_safetensors = {
    .name = "safetensors",
    .suffix = ".safetensors",
    .framework = RS_LOGICAL,
    .capabilities = RS_HOLDS_ANY_STATE,
    .probe = probe,
    .read = read_file,
    .plan_files = plan_file,
};
