#include "cuda/gpu.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

/* Where the loader looks, and then in the toolkit that built this program. */
static void *open_library(const char *file) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", RS_CUDA_LIBRARIES, file);
    void *library = dlopen(file, RTLD_LAZY | RTLD_LOCAL);
    return library ? library : dlopen(path, RTLD_LAZY | RTLD_LOCAL);
}

rs_status rs_gpu_load_library(const char *file, const rs_symbol *symbols, size_t count,
                              rs_error *err) {
    void *library = open_library(file);
    if (!library)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "cannot load %s (%s); add its folder to LD_LIBRARY_PATH", file, dlerror());
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function)
            return rs_fail(err, RS_EUNSUPPORTED, "%s lacks %s; install a newer version", file,
                           symbols[i].name);
        memcpy(symbols[i].pointer, &function, sizeof function);
    }
    return RS_OK;
}
