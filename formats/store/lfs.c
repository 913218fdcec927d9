#include "store/lfs.h"

#include <string.h>

#define LARGEST_POINTER 1024

rs_status rs_lfs_refuse_pointer(rs_file *file, rs_error *err) {
    static const char signature[] = "version https://git-lfs";
    char head[sizeof signature - 1];
    if (file->size < sizeof head || file->size > LARGEST_POINTER)
        return RS_OK;
    RS_TRY(rs_file_read(head, file, 0, sizeof head, err));
    if (memcmp(head, signature, sizeof head) != 0)
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "%s is a Git LFS pointer, not the file itself; fetch it with 'git lfs pull'",
                   file->path);
}
