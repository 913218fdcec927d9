/* Memory, and the choice of kernels. */
#include "base/text.h"
#include "internal.h"

#include <omp.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE (4 * RS_KIB)
#define HUGE_PAGE (2 * RS_MIB)

/* Large blocks ask for huge pages: they are quicker to touch, and products miss the TLB less. */
static void *allocate_aligned(uint64_t bytes) {
    void *memory;
    bool is_large = bytes >= HUGE_PAGE;
    if (posix_memalign(&memory, is_large ? HUGE_PAGE : 64, rs_max(bytes, 1)) != 0)
        return NULL;
    if (is_large)
        madvise(memory, bytes / PAGE * PAGE, MADV_HUGEPAGE);
    return memory;
}

static void zero(rs_device *device, void *dst, uint64_t bytes) {
    (void)device;
#pragma omp parallel for if (bytes > HUGE_PAGE)
    for (uint64_t at = 0; at < bytes; at += HUGE_PAGE)
        memset((char *)dst + at, 0, rs_min(HUGE_PAGE, bytes - at));
}

static rs_status allocate(void **out, rs_device *device, uint64_t bytes, rs_arena *arena,
                          rs_error *err) {
    *out = allocate_aligned(bytes);
    if (!*out)
        return rs_fail(err, RS_ENOMEM, "out of memory for %s more", rs_bytes_label(bytes).text);
    zero(device, *out, bytes);
    return rs_arena_defer(arena, free, *out, err);
}

typedef struct mapping {
    void *memory;
    uint64_t bytes;
} mapping;

static void unmap(void *resource) {
    mapping *own = resource;
    munmap(own->memory, own->bytes);
}

/* A mapping of its own, since malloc would keep what is freed. */
static rs_status allocate_briefly(void **out, rs_device *device, uint64_t bytes, rs_arena *arena,
                                  rs_error *err) {
    (void)device;
    mapping *own;
    RS_NEW(own, 1, arena, err);
    own->bytes = rs_max(bytes, 1);
    own->memory =
        mmap(NULL, own->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (own->memory == MAP_FAILED)
        return rs_fail(err, RS_ENOMEM, "out of memory for %s more", rs_bytes_label(bytes).text);
    madvise(own->memory, own->bytes, MADV_HUGEPAGE);
    *out = own->memory;
    return rs_arena_defer(arena, unmap, own, err);
}

/* The lock covers nothing but the mapping, and ends with it. */
static rs_status allocate_pinned(void **out, bool *locked, rs_device *device, uint64_t bytes,
                                 rs_arena *arena, rs_error *err) {
    RS_TRY(allocate_briefly(out, device, bytes, arena, err));
    zero(device, *out, bytes); /* so that the first save takes no page faults */
    *locked = mlock(*out, rs_max(bytes, 1)) == 0;
    return RS_OK;
}

static void copy(rs_device *device, void *dst, const void *src, uint64_t bytes) {
    (void)device;
    if (bytes > 0)
        memcpy(dst, src, bytes);
}

static rs_status snapshot(rs_device *device, void *host, const void *src, uint64_t bytes,
                          rs_error *err) {
    (void)err;
    copy(device, host, src, bytes);
    return RS_OK;
}

static rs_status finish(rs_device *device, rs_error *err) {
    const rs_error *failure = &rs_cpu_of(device)->failure;
    if (failure->status != RS_OK)
        *err = *failure;
    else if (rs_cpu_of(device)->has_overflowed)
        return rs_fail_overflow(err);
    return failure->status;
}

rs_status rs_cpu_buffer_reserve(rs_cpu_buffer *buffer, uint64_t bytes, rs_error *err) {
    if (!buffer->data || bytes > buffer->bytes) {
        free(buffer->data);
        *buffer = (rs_cpu_buffer){.data = allocate_aligned(bytes), .bytes = bytes};
    }
    if (!buffer->data)
        return rs_fail(err, RS_ENOMEM, "out of memory for %s more", rs_bytes_label(bytes).text);
    return RS_OK;
}

float *rs_cpu_workspace(rs_device *device, uint64_t floats) {
    rs_cpu *cpu = rs_cpu_of(device);
    rs_cpu_buffer_reserve(&cpu->workspace, floats * sizeof(float), &cpu->failure);
    return cpu->workspace.data;
}

static void free_workspace(void *resource) {
    free(((rs_cpu *)resource)->workspace.data);
}

static const struct {
    const char *name;
    void (*use)(rs_device *);
} vector_sets[] = {
#ifdef __x86_64__
    {"avx512", rs_cpu_use_avx512},
    {"avx2", rs_cpu_use_avx2},
#endif
    {"portable", rs_cpu_use_portable},
};

const char *const *rs_cpu_kernel_sets(void) {
    static const char *const names[] = {"avx512", "avx2", "portable", "reference", NULL};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq"))
        return names;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return names + 1;
#endif
    return names + 2;
}

/* The C library's name and version, since its exp, log and cos differ between versions. */
static rs_label c_library(void) {
    rs_label name = {.text = "libc"};
#ifdef _CS_GNU_LIBC_VERSION
    confstr(_CS_GNU_LIBC_VERSION, name.text, sizeof name.text);
#endif
    return name;
}

static rs_status use_kernel_set(rs_device *device, rs_arena *arena, rs_error *err) {
    const char *const *usable = rs_cpu_kernel_sets();
    while (*usable && !rs_same(*usable, device->name))
        usable++;
    if (!*usable)
        return rs_fail(err, RS_EUSAGE, "this processor has no kernel set '%s'; its fastest is %s",
                       device->name, rs_cpu_kernel_sets()[0]);
    rs_cpu_use_reference(device);
    rs_cpu_use_reference_attention(device);
    rs_cpu_use_reference_routing(device);
    RS_TRY(rs_arena_printf(&device->arithmetic, arena, err, "%s kernels, %s", device->name,
                           c_library().text));
    for (size_t i = 0; i < RS_COUNT(vector_sets); i++) {
        if (rs_same(vector_sets[i].name, device->name)) {
            vector_sets[i].use(device);
            return rs_cpu_use_tiled_products(device, arena, err);
        }
    }
    return RS_OK;
}

rs_status rs_cpu_open(rs_device **out, const char *kernel_set, int threads, rs_arena *arena,
                      rs_error *err) {
    rs_cpu *cpu;
    RS_NEW(cpu, 1, arena, err);
    RS_TRY(rs_arena_defer(arena, free_workspace, cpu, err));
    cpu->threads = threads;
    omp_set_num_threads(threads);
    cpu->device = (rs_device){
        .name = kernel_set ? kernel_set : rs_cpu_kernel_sets()[0],
        .is_host = true,
        .allocate = allocate,
        .allocate_pinned = allocate_pinned,
        .allocate_briefly = allocate_briefly,
        .zero = zero,
        .upload = copy,
        .download = copy,
        .snapshot = snapshot,
        .finish = finish,
    };
    *out = &cpu->device;
    return use_kernel_set(*out, arena, err);
}
