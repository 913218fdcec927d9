/* The resident memory of this process, without the pages of its code. */
#ifndef RS_BASE_MEMORY_USE_H
#define RS_BASE_MEMORY_USE_H

#include <stdint.h>

typedef struct rs_memory_use {
    uint64_t now; /* in bytes; both are 0 without /proc */
    uint64_t peak;
} rs_memory_use;

rs_memory_use rs_memory_used(void);
/* What it has taken since. The peak is 0 if the process has not passed an earlier one. */
rs_memory_use rs_memory_since(rs_memory_use start);

#endif
