#include "checkpoint/retention.h"

#include "checkpoint/opened.h"
#include "copy/crc.h"
#include "random.h"
#include "store/folder.h"

#define HASHED_BYTES (64 * UINT64_C(1024))

/* Hashes of a checkpoint's files, of 63 bits so that they are JSON's integers. */
typedef struct hashes {
    int64_t files; /* of their names and sizes, and both ends of each */
    int64_t times; /* of their last changes */
} hashes;

typedef struct save_record {
    int64_t step;
    const char *format;
    bool is_sync;
    hashes whole; /* as it was when it was last known to be whole */
} save_record;

typedef RS_ARRAY(save_record) save_records; /* oldest first */

/* ---- The list. ---- */

static rs_status load_list(json_object **out, const rs_run_folder *f, rs_arena *scratch,
                           rs_error *err) {
    const char *path;
    rs_path_kind kind;
    rs_disk *disk;
    rs_file *file;
    RS_TRY(rs_disk_new(&disk, rs_disk_io(f->disk), scratch, err));
    RS_TRY(rs_path_join(&path, f->path, RS_SAVE_LIST_NAME, scratch, err));
    RS_TRY(rs_path_kind_of(&kind, disk, path, err));
    if (kind == RS_PATH_ABSENT)
        return RS_OK;
    RS_TRY(rs_file_open(&file, disk, path, err));
    rs_status status = rs_json_load(out, file, f->arena, err);
    if (status == RS_EIO || status == RS_ENOMEM)
        return status;
    *out = status == RS_OK ? *out : NULL; /* a damaged list proves nothing */
    return RS_OK;
}

static rs_status read_saves(save_records *out, const rs_run_folder *f, int64_t last_step,
                            rs_error *err) {
    json_object *json = NULL;
    *out = (save_records){0};
    RS_TRY_IN_SCRATCH(scratch, load_list(&json, f, &scratch, err));
    const json_object *list = rs_json_get(json, "saves");
    for (size_t i = 0; i < rs_json_length(list); i++) {
        const json_object *entry = rs_json_at(list, i);
        save_record s = {.format = rs_json_string(rs_json_get(entry, "format"))};
        s.is_sync = rs_json_is_true(rs_json_get(entry, "sync"));
        rs_json_integer(&s.whole.times, rs_json_get(entry, "times"));
        if (s.format && rs_json_integer(&s.step, rs_json_get(entry, "step")) &&
            rs_json_integer(&s.whole.files, rs_json_get(entry, "files")) && s.step <= last_step &&
            (out->count == 0 || s.step > out->items[out->count - 1].step))
            RS_PUSH(*out, s, f->arena, err);
    }
    return RS_OK;
}

/* A record whose format is NULL has been removed, and is not written. */
static rs_status write_saves(const save_records *list, const rs_run_folder *f, rs_error *err) {
    rs_text text = {.arena = f->arena};
    rs_json_writer json = {.text = &text, .indented_depth = 2};
    rs_json_begin_object(&json, NULL);
    rs_json_begin_array(&json, "saves");
    RS_EACH (s, *list) {
        if (!s->format)
            continue;
        rs_json_begin_object(&json, NULL);
        rs_json_put_integer(&json, "step", s->step);
        rs_json_put_string(&json, "format", s->format);
        rs_json_put_bool(&json, "sync", s->is_sync);
        rs_json_put_integer(&json, "files", s->whole.files);
        rs_json_put_integer(&json, "times", s->whole.times);
        rs_json_end_object(&json);
    }
    rs_json_end_array(&json);
    rs_json_end_object(&json);
    rs_text_printf(&text, "\n");
    RS_TRY(rs_text_check(&text, err));
    return rs_run_folder_write(f, RS_SAVE_LIST_NAME, text.bytes, text.size, err);
}

/* ---- Recognising a save. ---- */

static void mix(int64_t *hash, uint64_t value) {
    *hash = (int64_t)(rs_mix((uint64_t)*hash + rs_mix(value + 1)) >> 1);
}

static rs_status hash_file(hashes *out, const char *path, const rs_io *io, rs_arena *scratch,
                           rs_error *err) {
    rs_disk *disk;
    rs_file *file;
    char *bytes;
    RS_TRY(rs_disk_new(&disk, io, scratch, err));
    RS_TRY(rs_file_open(&file, disk, path, err));
    uint64_t size = rs_min(file->size, 2 * HASHED_BYTES);
    RS_NEW(bytes, size + 1, scratch, err);
    RS_TRY(rs_file_read(bytes, file, 0, size / 2, err));
    RS_TRY(
        rs_file_read(bytes + size / 2, file, file->size - (size - size / 2), size - size / 2, err));
    mix(&out->times, rs_file_version(file, false));
    mix(&out->files, file->size);
    mix(&out->files, rs_crc32(bytes, size));
    return RS_OK;
}

/* Follows no link, so a checkpoint that was moved away and linked to is no longer the same. */
static rs_status hash_tree(hashes *out, const char *path, const rs_run_folder *f, rs_error *err) {
    const rs_io *io = rs_disk_io(f->disk);
    struct stat status;
    rs_names names = {0};
    RS_TRY(rs_path_status(&status, f->disk, path, false, err));
    mix(&out->files, status.st_mode & S_IFMT);
    if (S_ISREG(status.st_mode))
        RS_TRY_IN_SCRATCH(scratch, hash_file(out, path, io, &scratch, err));
    if (S_ISDIR(status.st_mode))
        RS_TRY(rs_folder_list(&names, f->disk, path, f->arena, err));
    RS_EACH (name, names) {
        const char *inside;
        mix(&out->files, rs_hash_name(*name));
        RS_TRY(rs_path_join(&inside, path, *name, f->arena, err));
        RS_TRY(hash_tree(out, inside, f, err));
    }
    return RS_OK;
}

static rs_status verify(const char *path, rs_arena *scratch, rs_error *err) {
    rs_options *options;
    rs_report *report;
    RS_TRY(rs_make_options(&options, (const char *[]){"memory", "64M", "threads", "2", NULL},
                           scratch, err));
    RS_TRY(rs_verify(&report, path, options, err));
    bool is_clean = rs_report_is_clean(report);
    rs_report_free(report);
    return is_clean ? RS_OK : rs_fail(err, RS_ECORRUPT, "%s is damaged", path);
}

/* Sets `change` to how a save differs from what was written, or to NULL. With `must_be_whole`, all
 * of its data is verified too, unless its change times are the ones that this run recorded. */
static rs_status find_change(const char **change, save_record *s, const char *path,
                             bool must_be_whole, const rs_run_folder *f, rs_error *err) {
    hashes now = {0};
    RS_TRY(hash_tree(&now, path, f, err));
    *change = now.files != s->whole.files ? "its files have changed since it was saved" : NULL;
    if (*change || !must_be_whole || now.times == s->whole.times)
        return RS_OK;
    rs_arena scratch = {0};
    rs_status status = verify(path, &scratch, err);
    rs_arena_free(&scratch);
    if (status == RS_EIO || status == RS_ENOMEM)
        return status;
    *change = status == RS_OK ? NULL : "it is damaged";
    s->whole = now;
    return RS_OK;
}

/* ---- Starting, publishing and pruning. ---- */

/* The change times are cleared, so that the saves of earlier runs are verified once. */
rs_status rs_retention_start(const rs_run_folder *folder, int64_t step, rs_error *err) {
    save_records list;
    RS_TRY(read_saves(&list, folder, step, err));
    if (list.count > 0 && list.items[list.count - 1].step != step)
        list.count = 0;
    RS_EACH (s, list)
        s->whole.times = 0;
    return write_saves(&list, folder, err);
}

rs_status rs_retention_publish(const rs_run_folder *folder, const char *path, int64_t step,
                               const rs_train_options *options, rs_error *err) {
    save_records list;
    save_record newest = {
        .step = step, .format = options->save_format, .is_sync = options->sync_save};
    const char *name;
    const char *aside;
    RS_TRY(read_saves(&list, folder, step - 1, err));
    RS_TRY(hash_tree(&newest.whole, path, folder, err));
    RS_PUSH(list, newest, folder->arena, err);
    RS_TRY(write_saves(&list, folder, err));
    if (rs_path_is_bucket(path))
        return RS_OK;
    /* Something may have been put under that name while the run went on. */
    RS_TRY(rs_run_folder_set_aside(&aside, folder, step, step, err));
    RS_TRY(rs_checkpoint_path(&name, folder, step, err));
    RS_TRY(rs_path_rename(folder->disk, path, name, err));
    return rs_folder_sync(folder->disk, folder->path, err);
}

rs_status rs_retention_is_sync(bool *out, const rs_run_folder *folder, int64_t step,
                               rs_error *err) {
    save_records list;
    RS_TRY(read_saves(&list, folder, step, err));
    *out = false;
    RS_EACH (s, list)
        *out = s->step == step && s->is_sync;
    return RS_OK;
}

/* Keeps a save and decrements `keep`, or deletes it once `keep` is 0. A save that is gone or has
 * changed is only removed from the list. */
static rs_status count_or_delete(int64_t *keep, rs_names *remarks, save_record *s,
                                 const rs_run_folder *f, rs_error *err) {
    const char *path;
    const char *change = NULL;
    rs_path_kind kind;
    RS_TRY(rs_checkpoint_path(&path, f, s->step, err));
    RS_TRY(rs_path_kind_of(&kind, f->disk, path, err));
    if (kind != RS_PATH_ABSENT)
        RS_TRY(find_change(&change, s, path, *keep > 0, f, err));
    bool is_ours = kind != RS_PATH_ABSENT && !change;
    if (is_ours && *keep > 0) {
        --*keep;
        return RS_OK;
    }
    s->format = NULL;
    if (change) {
        RS_TRY(rs_arena_printf(&change, f->arena, err,
                               "--keep neither counts nor deletes checkpoint-%" PRId64 ": %s",
                               s->step, change));
        RS_PUSH(*remarks, change, f->arena, err);
    }
    return is_ours ? rs_run_folder_delete(f, path, err) : RS_OK;
}

rs_status rs_retention_prune(rs_names *remarks, const rs_run_folder *folder, int64_t step,
                             const char *format, int64_t keep, rs_error *err) {
    save_records list;
    int64_t earlier = 0;
    RS_TRY(read_saves(&list, folder, step, err));
    RS_EACH (s, list)
        earlier += s->step < step && rs_same(s->format, format);
    if (earlier <= keep)
        return RS_OK;
    for (size_t i = list.count; i-- > 0;)
        if (list.items[i].step < step && rs_same(list.items[i].format, format))
            RS_TRY(count_or_delete(&keep, remarks, &list.items[i], folder, err));
    return write_saves(&list, folder, err);
}
