#include "base/memory_use.h"

#include "base/size.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* getrusage would not do: its peak begins at that of the parent process. */
rs_memory_use rs_memory_used(void) {
    rs_memory_use used = {0};
    char line[256];
    FILE *status = fopen("/proc/self/status", "re");
    if (!status)
        return used;
    while (fgets(line, sizeof line, status)) {
        if (strncmp(line, "VmRSS:", strlen("VmRSS:")) == 0)
            used.now = strtoull(line + strlen("VmRSS:"), NULL, 10) * RS_KIB;
        if (strncmp(line, "VmHWM:", strlen("VmHWM:")) == 0)
            used.peak = strtoull(line + strlen("VmHWM:"), NULL, 10) * RS_KIB;
    }
    fclose(status);
    return used;
}
