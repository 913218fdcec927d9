/* Writing reshard.json, and checking a folder against it. */
#include "registry/manifest.h"

#include "checkpoint/attachments.h"
#include "checkpoint/read_ahead.h"
#include "copy/crc.h"
#include "registry/registry.h"
#include "store/framing.h"

#include <stdio.h>

/* The last member holds the CRC of every byte before this text. */
#define TRAILER_FORMAT ",\n  \"crc32\": \"%08" PRIx32 "\"\n}\n"
#define TRAILER_BYTES (sizeof ",\n  \"crc32\": \"01234567\"\n}\n" - 1)

/* A larger file is not read through as a checkpoint opens, and counts as edited by its size alone.
 */
#define MOST_EDITED_BYTES (64 * RS_MIB)

/* A larger file without tensors that has an earlier file's checksums, as each rank's model file of
 * ZeRO-3 does, is checked only if the reader opens it. */
#define LARGEST_CHECKED_TWIN (256 * RS_KIB)

#define DCP_FILES "__*.distcp */__*.distcp"
#define TRAINER_STATE "trainer_state.json"

static void put_file(rs_json_writer *json, const char *name, const rs_file *file) {
    rs_arena scratch = {0};
    rs_text checksums = {.arena = &scratch};
    rs_checksums_format(&checksums, file->checksums);
    rs_json_begin_object(json, name);
    rs_json_put_integer(json, "size", (int64_t)file->size);
    rs_json_put_string(json, "checksums", rs_text_string(&checksums));
    rs_json_end_object(json);
    json->text->failed |= checksums.failed;
    rs_arena_free(&scratch);
}

void rs_manifest_format(rs_text *text, const rs_plan *target, const rs_format *format) {
    rs_json_writer json = {.text = text, .indented_depth = 2};
    rs_json_begin_object(&json, NULL);
    rs_description_to_json(&json, &target->metadata);
    if (format->describe)
        format->describe(&json, &target->metadata);
    rs_json_begin_object(&json, "files");
    for (size_t i = 0; i < target->file_plans.count; i++)
        put_file(&json, target->file_plans.items[i]->name, target->metadata.files.items[i]);
    rs_json_end_object(&json);
    rs_text_printf(text, TRAILER_FORMAT, rs_crc32(rs_text_string(text), text->size));
}

static bool matches_own_crc(const char *text, size_t size) {
    if (size < TRAILER_BYTES)
        return false;
    char trailer[TRAILER_BYTES + 1];
    snprintf(trailer, sizeof trailer, TRAILER_FORMAT, rs_crc32(text, size - TRAILER_BYTES));
    return memcmp(trailer, text + size - TRAILER_BYTES, TRAILER_BYTES) == 0;
}

/* A file of the manifest. */
typedef struct listed_file {
    const char *name;
    const json_object *entry;
    rs_checksums *sums;  /* NULL unless they are valid, and the file has that size */
    bool needs_no_check; /* its framing is sound, or need not be checked now */
    bool is_twin;
} listed_file;

static rs_status parse_checksums(rs_checksums **out, uint64_t *size, const json_object *entry,
                                 rs_arena *arena, rs_error *err) {
    const char *text = rs_json_string(rs_json_get(entry, "checksums"));
    RS_TRY(rs_json_size(size, entry, "size", INT64_MAX, err));
    return rs_checksums_parse(out, text ? text : "", *size, arena, err);
}

/* Chooses the files whose framing is not needed now: large twins, and DCP's files where only a few
 * of their chunks' headers will be read. */
static rs_status skip_unneeded(listed_file *files, size_t count, const rs_source *source,
                               rs_arena *scratch, rs_error *err) {
    uint64_t chunks = 0;
    rs_map seen = {0};
    for (listed_file *file = files; file < files + count; file++) {
        const char *text = rs_json_string(rs_json_get(file->entry, "checksums"));
        uint64_t bytes = 0;
        if (!file->sums || !text)
            continue;
        RS_EACH (block, file->sums->blocks) {
            bytes += block->size;
            chunks += !block->holds_tensor_data && rs_matches_any(DCP_FILES, file->name, 0);
        }
        if (source->options->faults || strchr(text, ':') || bytes <= LARGEST_CHECKED_TWIN)
            continue;
        file->needs_no_check = file->is_twin = rs_map_get(&seen, text) != RS_NONE;
        RS_TRY(rs_map_put(&seen, text, 0, scratch, err));
    }
    for (listed_file *file = files; file < files + count; file++)
        file->needs_no_check |= file->sums && rs_skips_chunk_headers(source->options, chunks) &&
                                rs_matches_any(DCP_FILES, file->name, 0);
    return RS_OK;
}

/* Opens all files and checks their framing, in parallel. The files that fail are taken
 * one by one afterwards, which says what is wrong with them. */
static rs_status check_ahead(listed_file *files, size_t count, rs_source *source, rs_arena *scratch,
                             rs_error *err) {
    rs_names names = {0};
    rs_framing *framings;
    RS_NEW(framings, count + 1, scratch, err);
    for (size_t i = 0; i < count; i++)
        RS_PUSH(names, files[i].name, scratch, err);
    RS_TRY(rs_source_open_ahead(source, &names, err));
    for (size_t i = 0; i < count; i++) {
        uint64_t size;
        RS_TRY(rs_source_file_ahead(&framings[i].file, source, files[i].name, err));
        if (!framings[i].file ||
            parse_checksums(&files[i].sums, &size, files[i].entry, source->metadata->arena, err) !=
                RS_OK ||
            size != framings[i].file->size)
            files[i].sums = NULL;
    }
    RS_TRY(skip_unneeded(files, count, source, scratch, err));
    for (size_t i = 0; i < count; i++)
        framings[i].sums = files[i].needs_no_check ? NULL : files[i].sums;
    RS_TRY(rs_check_framing(framings, count, err));
    for (size_t i = 0; i < count; i++)
        files[i].needs_no_check |= framings[i].is_sound;
    return RS_OK;
}

static rs_status open_listed(rs_source *source, const listed_file *listed, void *block,
                             rs_error *err) {
    size_t index;
    RS_TRY(rs_source_open(&index, source, listed->name, err));
    rs_file *file = source->metadata->files.items[index];
    uint64_t size = file->size;
    file->checksums = listed->sums;
    if (!listed->sums && parse_checksums(&file->checksums, &size, listed->entry,
                                         source->metadata->arena, err) != RS_OK)
        return rs_wrap(err, "%s in " RS_MANIFEST_NAME, file->path);
    if (size != file->size) {
        file->checksums = NULL;
        return rs_fail(err, RS_ECORRUPT,
                       "%s has %" PRIu64 " bytes, but was written with %" PRIu64
                       "; restore it from a good copy",
                       file->path, file->size, size);
    }
    return listed->needs_no_check ? RS_OK : rs_checksums_finish(file, RS_CHECK_FRAMING, block, err);
}

/* A file that users edit is taken as it is now. Bytes that changed by accident look the same, so
 * the report says so. */
static rs_status open_editable(rs_source *source, const listed_file *listed, void *block,
                               rs_error *err) {
    const char *name = listed->name;
    const char *path;
    rs_path_kind kind = RS_PATH_FILE;
    if (!listed->sums)
        RS_TRY(rs_source_locate(&path, &kind, source, name, err));
    if (kind != RS_PATH_FILE)
        return rs_note(&source->notes, err, "%s was removed after the checkpoint was written",
                       name);
    rs_status status = open_listed(source, listed, block, err);
    size_t index = rs_map_get(&source->opened, name);
    if (index == RS_NONE)
        return status;
    rs_file *file = source->metadata->files.items[index];
    if (status == RS_OK && file->size <= MOST_EDITED_BYTES)
        status = rs_checksums_compare_range(file, 0, file->size, err);
    if (status != RS_ECORRUPT)
        return status;
    file->checksums = NULL;
    return rs_note(&source->notes, err,
                   "%s has changed since the checkpoint was written, and is taken as it is", name);
}

/* Users edit a Trainer's state to change its limits. That is no damage while it is valid JSON and
 * gives the step that the checkpoint was written at. */
static rs_status is_same_step(bool *out, rs_source *source, rs_arena *scratch, rs_error *err) {
    size_t index;
    json_object *state = NULL;
    int64_t step;
    int64_t written;
    rs_status status = rs_source_open(&index, source, TRAINER_STATE, err);
    if (status == RS_OK)
        status = rs_json_load(&state, source->metadata->files.items[index], scratch, err);
    if (status == RS_EIO || status == RS_ENOMEM)
        return status;
    *out = status == RS_OK && rs_json_integer(&step, rs_json_get(state, "global_step")) &&
           (!rs_json_integer(&written, rs_json_get(rs_json_get(source->manifest, "run"), "step")) ||
            step == written);
    return RS_OK;
}

/* A pointer file may be written again if it still names the step that the manifest lists.
 * Without the optimizer, damage counts only in the files that the reader opens. */
static rs_status open_entry(rs_source *source, const listed_file *listed, bool points_at_listed,
                            void *block, rs_error *err) {
    const char *name = listed->name;
    rs_arena *arena = source->metadata->arena;
    bool is_editable =
        rs_is_editable(source, name) ||
        (points_at_listed && rs_file_has_role(source->formats, name, RS_FILE_POINTER));
    if (rs_same(name, TRAINER_STATE) && rs_source_has(source, name))
        RS_TRY_IN_SCRATCH(scratch, is_same_step(&is_editable, source, &scratch, err));
    if (rs_path_is_confined(name) && is_editable)
        return open_editable(source, listed, block, err);
    rs_status status = open_listed(source, listed, block, err);
    if (status == RS_OK && listed->is_twin)
        return rs_map_put(&source->unchecked, name, true, arena, err);
    /* Only a native checkpoint cannot be read without its manifest. */
    if (status == RS_ECORRUPT && rs_map_get(&source->opened, name) != RS_NONE &&
        !rs_same(rs_json_string(rs_json_get(source->manifest, "format")), "native"))
        rs_error_append(err, ", or remove " RS_MANIFEST_NAME " if you saved over it on purpose");
    if (status != RS_ECORRUPT || !source->options->skips_optimizer)
        return rs_tolerate(source->options->faults, status, err);
    const char *message;
    RS_TRY(rs_arena_printf(&message, arena, err, "%s", err->message));
    RS_TRY(rs_map_put(&source->damaged, name, source->damage.count, arena, err));
    RS_PUSH(source->damage, message, arena, err);
    return RS_OK;
}

/* A job that resumed from our folder may have saved in it again, of which the manifest knows
 * nothing. */
static rs_status forget_if_outdated(bool *points_at_listed, rs_source *source, rs_error *err) {
    const char *recorded = rs_json_string(rs_json_get(source->manifest, "format"));
    const char *step = NULL;
    bool is_saved_over = false;
    for (const rs_format *const *format = rs_formats; *format; format++) {
        if (rs_same((*format)->name, recorded) && (*format)->current_step)
            RS_TRY((*format)->current_step(&step, source, err));
        if (rs_same((*format)->name, recorded) && (*format)->is_saved_over)
            RS_TRY((*format)->is_saved_over(&is_saved_over, source, err));
    }
    *points_at_listed = false;
    RS_JSON_EACH (entry, rs_json_get(source->manifest, "files"))
        if (step && rs_starts_with(entry.key, step) && entry.key[strlen(step)] == '/')
            *points_at_listed = true;
    bool has_other_step = step && rs_source_has(source, step) && !*points_at_listed;
    if (!has_other_step && !is_saved_over)
        return RS_OK;
    source->manifest = NULL;
    return rs_note(&source->notes, err,
                   RS_MANIFEST_NAME " is passed over: a job has saved %s since",
                   step ? step : "here");
}

static rs_status load(rs_source *source, rs_arena *scratch, rs_error *err) {
    size_t index;
    RS_TRY(rs_source_use(&index, source, RS_MANIFEST_NAME, err));
    rs_file *file = source->metadata->files.items[index];
    const char *text;
    RS_TRY(rs_file_read_all(&text, file, scratch, err));
    if (!matches_own_crc(text, file->size))
        return rs_fail(err, RS_ECORRUPT,
                       "%s is damaged or was edited: it does not match its own checksum; restore "
                       "it from a good copy",
                       file->path);
    if (rs_json_parse(&source->manifest, text, file->size, source->metadata->arena, err) != RS_OK)
        return rs_wrap(err, "%s", file->path);
    bool points_at_listed;
    RS_TRY(forget_if_outdated(&points_at_listed, source, err));
    rs_faults *faults = source->options->faults;
    char *block;
    RS_NEW(block, RS_CHECKSUM_BLOCK, scratch, err);
    RS_ARRAY(listed_file) files = {0};
    RS_JSON_EACH (entry, rs_json_get(source->manifest, "files"))
        RS_PUSH(files, ((listed_file){.name = entry.key, .entry = entry.value}), scratch, err);
    RS_TRY(check_ahead(files.items, files.count, source, scratch, err));
    RS_EACH (listed, files)
        RS_TRY(open_entry(source, listed, points_at_listed, block, err));
    return rs_stop_at_faults(faults, err);
}

rs_status rs_manifest_load(rs_source *source, rs_error *err) {
    if (rs_source_has(source, RS_MANIFEST_NAME))
        RS_TRY_IN_SCRATCH(scratch, load(source, &scratch, err));
    return RS_OK;
}
