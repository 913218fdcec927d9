/* The resident memory of this process. */
#ifndef RS_BASE_MEMORY_USE_H
#define RS_BASE_MEMORY_USE_H

#include <stdint.h>

typedef struct rs_memory_use {
    uint64_t now; /* in bytes; both are 0 without /proc */
    uint64_t peak;
} rs_memory_use;

rs_memory_use rs_memory_used(void);

#endif
