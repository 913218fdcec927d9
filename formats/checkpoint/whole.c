/* What the one-file formats have in common: whole tensors, a description and attachments. */
#include "checkpoint/whole.h"

#include "checkpoint/losses.h"

/* Hidden files that file managers, Git and Trainers make again by themselves. */
#define DISPOSABLE ".DS_Store ._* .gitattributes .gitignore .gitkeep .*_done .lock"

/* One file is easily shared, and nobody would see the tokens or keys inside it. */
static rs_status leave_hidden_files(rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    const char *lost = NULL;
    size_t kept = 0;
    RS_EACH (attachment, metadata->attachments) {
        const char *name = attachment->name;
        const char *slash = strrchr(name, '/');
        bool is_hidden = attachment->belonging == RS_OF_RUN && !attachment->state &&
                         (name[0] == '.' || strstr(name, "/."));
        if (!is_hidden)
            metadata->attachments.items[kept++] = *attachment;
        else if (!lost && !rs_matches_any(DISPOSABLE, slash ? slash + 1 : name, 0))
            lost = name;
    }
    metadata->attachments.count = kept;
    if (!lost)
        return RS_OK;
    return rs_plan_lose(target, "hidden-files", err,
                        "hidden files such as %s, which are never packed into one file", lost);
}

rs_status rs_whole_choose_attachments(rs_plan *target, uint64_t most_bytes, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    RS_TRY(rs_plan_choose_attachments(target, err));
    RS_TRY(leave_hidden_files(target, err));
    while (metadata->attachments.count > 0) {
        rs_attachment *largest = metadata->attachments.items;
        uint64_t room = most_bytes;
        bool fits = true;
        RS_EACH (attachment, metadata->attachments) {
            largest = attachment->file->size > largest->file->size ? attachment : largest;
            fits &= attachment->file->size <= room;
            room -= rs_min(room, attachment->file->size);
        }
        if (fits)
            break;
        const char *name = largest->ranks ? "random-states" : RS_STATE_FILES;
        RS_TRY(rs_plan_lose(target, largest->state ? largest->state : name, err,
                            "%s, as the format has room for only %s of other files", largest->name,
                            rs_bytes_label(most_bytes).text));
        rs_attachment *end = metadata->attachments.items + --metadata->attachments.count;
        memmove(largest, largest + 1, (end - largest) * sizeof *largest);
    }
    return RS_OK;
}

rs_status rs_whole_description(const char **out, rs_plan *target, rs_error *err) {
    rs_metadata *metadata = &target->metadata;
    rs_text text = {.arena = metadata->arena};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    rs_description_to_json(&json, metadata);
    rs_json_begin_object(&json, "aliases");
    RS_EACH (param, metadata->model.params)
        RS_EACH (alias, param->aliases)
            rs_json_put_string(&json, *alias, param->name);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    *out = rs_text_string(&text);
    return rs_text_check(&text, err);
}

rs_status rs_whole_bind(rs_source *source, const char *description,
                        rs_stored_tensors *stored_tensors, rs_error *err) {
    rs_metadata *metadata = source->metadata;
    json_object *json = NULL;
    if (description && rs_json_parse(&json, description, strlen(description), metadata->arena, err))
        return rs_wrap(err, "%s: its description", metadata->path);
    RS_TRY(rs_source_describe(source, json, err));
    metadata->layout.topology = rs_single_rank;
    RS_JSON_EACH (alias, rs_json_get(json, "aliases")) {
        rs_stored_tensor tied = {.name = alias.key, .path = metadata->path};
        tied.same_as = rs_json_string(alias.value);
        RS_PUSH(*stored_tensors, tied, metadata->arena, err);
    }
    rs_binding binding = rs_source_binding(source, NULL);
    binding.keeps_dropped = false; /* these formats store the logical tensors */
    return rs_bind(binding, stored_tensors, err);
}

rs_status rs_whole_add(rs_source *source, const rs_stored_array *stored, rs_error *err) {
    const rs_shard *shard = &source->metadata->layout.shards.items[stored->shard];
    if (stored->slot < RS_MOMENT2 || stored->slot == RS_BETA1_POW || stored->slot == RS_BETA2_POW ||
        rs_shape_equal(&stored->shape, &shard->shape) ||
        (shard->is_transposed && rs_shape_elements(&stored->shape) != 1))
        return rs_source_add_whole(source, stored, err);
    return rs_metadata_add_reduced(source->metadata, stored, &stored->shape, 0,
                                   source->options->trusts_replicas, err);
}
