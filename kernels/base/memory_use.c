#include "base/memory_use.h"

#include "base/size.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void read_size(uint64_t *out, const char *line, const char *key) {
    if (strncmp(line, key, strlen(key)) == 0)
        *out = strtoull(line + strlen(key), NULL, 10) * RS_KIB;
}

/* getrusage would not do: its peak begins at that of the parent process. */
rs_memory_use rs_memory_used(void) {
    rs_memory_use used = {0};
    uint64_t of_files = 0;
    char line[256];
    FILE *status = fopen("/proc/self/status", "re");
    if (!status)
        return used;
    while (fgets(line, sizeof line, status)) {
        read_size(&used.now, line, "RssAnon:");
        read_size(&used.peak, line, "VmHWM:");
        read_size(&of_files, line, "RssFile:");
    }
    fclose(status);
    used.peak -= rs_min(of_files, used.peak);
    return used;
}

rs_memory_use rs_memory_since(rs_memory_use start) {
    rs_memory_use used = rs_memory_used();
    return (rs_memory_use){.now = used.now - rs_min(start.now, used.now),
                           .peak = used.peak > start.peak ? used.peak - rs_min(start.now, used.peak)
                                                          : 0};
}
