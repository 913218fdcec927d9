/* A repository cloned without Git LFS holds a few lines of text in place of each large file. */
#ifndef RS_STORE_LFS_H
#define RS_STORE_LFS_H

#include "store/file.h"

/* Fails, saying how to fetch the content, if the file is such a pointer. */
rs_status rs_lfs_refuse_pointer(rs_file *file, rs_error *err);

#endif
