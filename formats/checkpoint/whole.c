#include "checkpoint/whole.h"

#include "checkpoint/losses.h"

/* One file is easily shared, and nobody would see the tokens or keys inside it. */
static rs_status leave_hidden_files(rs_catalog *catalog, rs_error *err) {
    const char *hidden = NULL;
    size_t kept = 0;
    RS_EACH (attachment, catalog->attachments) {
        if (attachment->belonging == RS_OF_RUN && !attachment->state &&
            (attachment->name[0] == '.' || strstr(attachment->name, "/.")))
            hidden = attachment->name;
        else
            catalog->attachments.items[kept++] = *attachment;
    }
    catalog->attachments.count = kept;
    return hidden ? rs_note(catalog, err, "hidden files, such as %s, stay behind", hidden) : RS_OK;
}

rs_status rs_whole_choose_attachments(rs_target *target, uint64_t most_bytes, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    RS_TRY(rs_target_choose_attachments(target, err));
    RS_TRY(leave_hidden_files(catalog, err));
    while (catalog->attachments.count > 0) {
        rs_attachment *largest = catalog->attachments.items;
        uint64_t room = most_bytes;
        bool fits = true;
        RS_EACH (attachment, catalog->attachments) {
            largest = attachment->file->size > largest->file->size ? attachment : largest;
            fits &= attachment->file->size <= room;
            room -= rs_min(room, attachment->file->size);
        }
        if (fits)
            break;
        RS_TRY(rs_target_lose(target, largest->state ? largest->state : RS_STATE_FILES, err,
                              "%s, as the format has room for only %s of other files",
                              largest->name, rs_bytes_label(most_bytes).text));
        rs_attachment *end = catalog->attachments.items + --catalog->attachments.count;
        memmove(largest, largest + 1, (end - largest) * sizeof *largest);
    }
    return RS_OK;
}

rs_status rs_whole_description(const char **out, rs_target *target, rs_error *err) {
    rs_catalog *catalog = &target->catalog;
    rs_text text = {.arena = catalog->arena};
    rs_json_writer json = {.text = &text};
    rs_json_begin_object(&json, NULL);
    rs_description_to_json(&json, catalog);
    rs_json_begin_object(&json, "aliases");
    RS_EACH (param, catalog->model.params)
        RS_EACH (alias, param->aliases)
            rs_json_put_string(&json, *alias, param->name);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    *out = rs_text_string(&text);
    return rs_text_check(&text, err);
}

rs_status rs_whole_bind(rs_source *source, const char *description, rs_sightings *sightings,
                        rs_error *err) {
    rs_catalog *catalog = source->catalog;
    json_object *json = NULL;
    if (description && rs_json_parse(&json, description, strlen(description), catalog->arena, err))
        return rs_wrap(err, "%s: its description", catalog->path);
    RS_TRY(rs_source_describe(source, json, err));
    catalog->layout.topology = rs_single_rank;
    RS_JSON_EACH (alias, rs_json_get(json, "aliases")) {
        rs_sighting seen = {.name = alias.key, .path = catalog->path};
        seen.same_as = rs_json_string(alias.value);
        RS_PUSH(*sightings, seen, catalog->arena, err);
    }
    return rs_bind(catalog, NULL, sightings, err);
}
