/* What --force may replace. */
#include "engine/replace.h"

#include "registry/ownership.h"
#include "store/folder.h"

#define MOST_NAMED_FILES 8

rs_status rs_guard_foreign_files(const rs_commit *commit, rs_error *err) {
    const char *path = commit->destination;
    struct stat status;
    rs_ownership found;
    bool is_vacant;
    RS_TRY(rs_path_status(&status, commit->disk, path, true, err));
    RS_TRY(rs_commit_is_vacant(&is_vacant, commit, err));
    if (is_vacant || (S_ISREG(status.st_mode) && status.st_size == 0))
        return RS_OK;
    RS_TRY(rs_ownership_find(&found, path, rs_disk_io(commit->disk), commit->arena, err));
    size_t count = found.foreign.count;
    if (!found.doubt && count == 0)
        return RS_OK;
    rs_error_set(err, RS_EUSAGE, "--force will not replace %s, which ", path);
    if (found.doubt)
        rs_error_append(err, "is not a checkpoint that can be read (%.600s)%s", found.doubt,
                        count > 0 ? ", and holds " : "");
    else
        rs_error_append(err, "holds what is no part of the checkpoint, or was changed since: ");
    for (size_t i = 0; i < rs_min(count, MOST_NAMED_FILES); i++)
        rs_error_append(err, "%s%.100s", i > 0 ? ", " : "", found.foreign.items[i]);
    if (count > MOST_NAMED_FILES)
        rs_error_append(err, " and %zu more", count - MOST_NAMED_FILES);
    return rs_advise(err, "; %s, or write somewhere else",
                     found.doubt ? "remove it yourself" : "move that away");
}

rs_status rs_check_replaceable(const char *destination, const rs_metadata *source, rs_disk *disk,
                               rs_arena *arena, rs_error *err) {
    rs_commit *commit;
    bool is_unfinished;
    RS_TRY(rs_commit_is_unfinished(&is_unfinished, destination, disk, err));
    if (is_unfinished) /* the commit knows which of its files are its own */
        return RS_OK;
    RS_TRY(rs_commit_name(&commit, destination, true, disk, arena, err));
    RS_TRY(rs_commit_check_links(commit, source->files.items, source->files.count, err));
    return rs_guard_foreign_files(commit, err);
}
