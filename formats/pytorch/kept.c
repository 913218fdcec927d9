/* Entries of torch.save files that are carried without being understood. A writer copies them from
 * the source's own archives, or from small copies of those that travel through our own formats. */
#include "tree.h"

#include <stdio.h>

#define MOST_PORTABLE_BYTES (8 * RS_MIB)
#define TINY_BYTES 4096 /* a step or a setting, which always travels */

static rs_label copy_name(const char *format, size_t part) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "%s-tree-%zu.pt", format, part);
    return name;
}

static rs_status measure(uint64_t *bytes, const rs_torch_archive *archive, const rs_py *value,
                         rs_arena *scratch, rs_error *err) {
    rs_torch_writer trial = rs_torch_begin(NULL, 0, scratch);
    RS_TRY(rs_torch_copy(&trial, archive, value, err));
    *bytes = trial.pickle.size + rs_torch_storage_bytes(&trial);
    return RS_OK;
}

rs_status rs_kept_add(bool *is_portable, rs_kept_copies *copies, rs_tree_reader *r,
                      const rs_state_entry *entry) {
    const rs_torch_archive *archive = &r->kept->archives[entry->part];
    rs_state_writer *w = &copies->writers[entry->part];
    const rs_py *value = NULL;
    json_object *path;
    uint64_t bytes = 0;
    if (!archive->root || r->source->options->skips_optimizer)
        return RS_OK;
    if (!w->container) {
        *w = (rs_state_writer){.container = RS_IN_ARCHIVE,
                               .name = archive->file->path,
                               .is_mounted = r->profile->parts[entry->part].mount != NULL,
                               .old = archive,
                               .scratch = r->scratch};
        RS_TRY(rs_state_begin(w, r->err));
    }
    RS_TRY(rs_py_to_json(&path, entry->path, r->scratch, r->err));
    if (is_portable) {
        value = rs_state_seek(&copies->cursor, archive->root, path, w->is_mounted);
        RS_TRY_IN_SCRATCH(scratch, measure(&bytes, archive, value, &scratch, r->err));
        bool fits =
            bytes <= TINY_BYTES || (*is_portable && copies->bytes + bytes <= MOST_PORTABLE_BYTES);
        *is_portable &= fits;
        if (!fits)
            return RS_OK;
        copies->bytes += bytes > TINY_BYTES ? bytes : 0;
    }
    RS_TRY(rs_state_name(w, entry->key, path, r->err));
    rs_state_put_copy(w, archive, value);
    return RS_OK;
}

rs_status rs_kept_attach(rs_kept_copies *copies, rs_tree_reader *r) {
    for (size_t part = 0; part < RS_MOST_PARTS; part++) {
        rs_text bytes = {.arena = r->metadata->arena};
        rs_attachment attachment = {.belonging = RS_OF_READER};
        if (!copies->writers[part].container)
            continue;
        RS_TRY(rs_arena_printf(&attachment.name, bytes.arena, r->err, "%s",
                               copy_name(r->metadata->format, part).text));
        RS_TRY(rs_state_finish_in_memory(&bytes, &copies->writers[part], r->err));
        RS_TRY(rs_metadata_attach_bytes(r->metadata, attachment, bytes.bytes, bytes.size,
                                        r->source->disk, r->err));
    }
    return RS_OK;
}

rs_status rs_kept_find(const rs_kept_tree **out, const rs_plan *target, rs_error *err) {
    const char *format = target->metadata.format;
    rs_kept_tree *loaded;
    *out = rs_same(target->source->format, format) ? target->source->format_state : NULL;
    if (*out)
        return RS_OK;
    RS_NEW(loaded, 1, target->scratch, err);
    for (size_t part = 0; part < RS_MOST_PARTS; part++) {
        const rs_attachment *copy =
            rs_metadata_attachment(target->source, copy_name(format, part).text);
        if (!copy)
            continue;
        RS_TRY(rs_torch_load_file(&loaded->archives[part], copy->file, target->scratch, err));
        *out = loaded;
    }
    return RS_OK;
}
