/* Folders and paths. In a bucket, a folder is what keys have in common up to a slash. It needs no
 * making or syncing, and there are no links and no renames. */
#ifndef RS_STORE_FOLDER_H
#define RS_STORE_FOLDER_H

#include "store/file.h"

typedef enum rs_path_kind {
    RS_PATH_ABSENT,
    RS_PATH_FILE,
    RS_PATH_FOLDER
} rs_path_kind;

#define RS_BUCKET_SCHEME "s3://"

bool rs_path_is_bucket(const char *path);
/* Refuses any other URL, and s3:/bucket, which would pass for the names of local folders. */
rs_status rs_path_refuse_url(const char *path, rs_error *err);

/* Whether each read of a file is a request. */
static inline bool rs_file_is_remote(const rs_file *file) {
    return !file->memory && rs_path_is_bucket(file->path);
}

/* Follows links; one that leads nowhere counts as a file. */
rs_status rs_path_kind_of(rs_path_kind *out, rs_disk *disk, const char *path, rs_error *err);
rs_status rs_path_join(const char **out, const char *folder, const char *name, rs_arena *arena,
                       rs_error *err);
/* Without trailing slashes. */
rs_status rs_path_trim(const char **out, const char *path, rs_arena *arena, rs_error *err);
rs_status rs_path_parent(const char **out, const char *path, rs_arena *arena, rs_error *err);
/* Where a path leads if its last name is a link, or a chain of them. That need not exist. */
rs_status rs_path_follow(const char **out, rs_disk *disk, const char *path, rs_arena *arena,
                         rs_error *err);
/* As stat, or lstat. Gives a mode of 0 if nothing is there. A bucket knows only the kind, and a
 * file's size and mtime. */
rs_status rs_path_status(struct stat *out, rs_disk *disk, const char *path, bool follows_links,
                         rs_error *err);
/* Resolves "." and ".." in a bucket's path, and drops a slash at its end. */
rs_status rs_bucket_path_normalise(const char **out, const char *path, rs_arena *arena,
                                   rs_error *err);
/* Whether two paths lead to one file or folder. */
bool rs_path_is_same(rs_disk *disk, const char *a, const char *b);
/* Whether a relative name, as metadata may give one, stays inside its folder. */
bool rs_path_is_confined(const char *name);

/* For RS_SORT on names. */
int rs_compare_names(const void *a, const void *b);
/* The names in a folder, sorted. In a bucket, looking at them afterwards costs no request. */
rs_status rs_folder_list(rs_names *out, rs_disk *disk, const char *path, rs_arena *arena,
                         rs_error *err);
/* Writes a small file durably, in place of any that has its name. */
rs_status rs_path_put(rs_disk *disk, const char *path, const void *bytes, uint64_t size,
                      rs_error *err);
/* Makes a folder and any missing parents. It may exist already. */
rs_status rs_folder_make(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err);
/* Locks a folder until the arena is freed, unless another process has it. */
rs_status rs_folder_lock(bool *is_locked, rs_disk *disk, const char *path, rs_arena *arena,
                         rs_error *err);
/* Makes a folder's entries durable. */
rs_status rs_folder_sync(rs_disk *disk, const char *path, rs_error *err);
/* Makes the next reads of a synced file come from the disk, and not from memory. */
rs_status rs_path_uncache(rs_disk *disk, const char *path, rs_error *err);
rs_status rs_path_rename(rs_disk *disk, const char *from, const char *to, rs_error *err);
/* Whether NFS or FUSE made this name, for a file that was removed while it was open. */
bool rs_name_is_of_removed_file(const char *name);
/* Removes a folder that is empty, or will be once its removed files are closed. */
rs_status rs_folder_remove(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err);
/* Removes a file, a link or a whole folder. It may be absent already. */
rs_status rs_path_remove(rs_disk *disk, const char *path, rs_arena *arena, rs_error *err);

#endif
