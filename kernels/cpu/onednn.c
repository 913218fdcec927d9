/* A tile of a matrix product by oneDNN, in single-threaded calls. */
#include "internal.h"

#include <dnnl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TILE_DEPTH 1024

enum {
    A,
    B,
    C,
    OPERANDS,
    SCRATCHPAD = OPERANDS,
    ARGUMENTS
};

/* The key of a cached primitive.  Compared as bytes, so it has no padding. */
typedef struct product_shape {
    struct {
        dnnl_dims_t dims;
        dnnl_dims_t strides;
        dnnl_dim_t dtype;
    } operands[OPERANDS];
    dnnl_dim_t accumulate;
} product_shape;

typedef struct product {
    product_shape shape;
    dnnl_primitive_t primitive;
    dnnl_exec_arg_t arguments[ARGUMENTS];
    uint64_t scratchpad_bytes;
} product;

/* One thread's oneDNN stream and cached primitives. */
typedef struct onednn_thread {
    rs_arena arena;
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    RS_ARRAY(product) made; /* a model has a few dozen shapes */
    rs_cpu_buffer scratchpad;
    bool has_fast_bf16;
} onednn_thread;

typedef struct rs_onednn {
    dnnl_engine_t engine;
    struct {
        onednn_thread *items;
        size_t count;
    } workers;
} rs_onednn;

#define DNNL_TRY(call)                                                                             \
    do {                                                                                           \
        dnnl_status_t dnnl_try_status = (call);                                                    \
        if (dnnl_try_status != dnnl_success)                                                       \
            return rs_fail(err, RS_EUNSUPPORTED, "oneDNN's status is %d after %s",                 \
                           (int)dnnl_try_status, #call);                                           \
    } while (0)

static product_shape shape_of(const rs_matrix operands[OPERANDS], bool accumulate) {
    product_shape shape = {.accumulate = accumulate};
    for (int i = 0; i < OPERANDS; i++) {
        shape.operands[i].dims[0] = (dnnl_dim_t)operands[i].rows;
        shape.operands[i].dims[1] = (dnnl_dim_t)operands[i].cols;
        shape.operands[i].strides[0] = (dnnl_dim_t)operands[i].row_stride;
        shape.operands[i].strides[1] = (dnnl_dim_t)operands[i].col_stride;
        shape.operands[i].dtype = operands[i].dtype == RS_F32 ? dnnl_f32 : dnnl_bf16;
    }
    return shape;
}

/* Debian 12 and Ubuntu 22.04 have oneDNN 2, and later releases have 3, whose calls differ. */
static dnnl_status_t describe(dnnl_primitive_desc_t *out, const product_shape *shape,
                              const_dnnl_primitive_attr_t attributes, dnnl_engine_t engine) {
    dnnl_memory_desc_t memory[OPERANDS] = {0};
    dnnl_status_t status = dnnl_success;
#if DNNL_VERSION_MAJOR >= 3
    for (int i = 0; i < OPERANDS && status == dnnl_success; i++)
        status = dnnl_memory_desc_create_with_strides(&memory[i], 2, shape->operands[i].dims,
                                                      (dnnl_data_type_t)shape->operands[i].dtype,
                                                      shape->operands[i].strides);
    if (status == dnnl_success)
        status = dnnl_matmul_primitive_desc_create(out, engine, memory[A], memory[B], NULL,
                                                   memory[C], attributes);
    for (int i = 0; i < OPERANDS; i++)
        dnnl_memory_desc_destroy(memory[i]);
#else
    dnnl_matmul_desc_t matmul;
    for (int i = 0; i < OPERANDS && status == dnnl_success; i++)
        status = dnnl_memory_desc_init_by_strides(&memory[i], 2, shape->operands[i].dims,
                                                  (dnnl_data_type_t)shape->operands[i].dtype,
                                                  shape->operands[i].strides);
    if (status == dnnl_success)
        status = dnnl_matmul_desc_init(&matmul, &memory[A], &memory[B], NULL, &memory[C]);
    if (status == dnnl_success)
        status = dnnl_primitive_desc_create(out, &matmul, attributes, engine, NULL);
#endif
    return status;
}

static dnnl_status_t add_to_destination(dnnl_primitive_attr_t attributes) {
    dnnl_post_ops_t post_ops;
    dnnl_status_t status = dnnl_post_ops_create(&post_ops);
    if (status != dnnl_success)
        return status;
#if DNNL_VERSION_MAJOR >= 3
    status = dnnl_post_ops_append_sum(post_ops, 1, 0, dnnl_data_type_undef);
#else
    status = dnnl_post_ops_append_sum(post_ops, 1);
#endif
    if (status == dnnl_success)
        status = dnnl_primitive_attr_set_post_ops(attributes, post_ops);
    dnnl_post_ops_destroy(post_ops);
    return status;
}

static dnnl_status_t make_arguments(product *made, const_dnnl_primitive_desc_t description,
                                    dnnl_engine_t engine) {
    static const int roles[ARGUMENTS] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST,
                                         DNNL_ARG_SCRATCHPAD};
    dnnl_status_t status = dnnl_success;
    for (int i = 0; i < ARGUMENTS && status == dnnl_success; i++) {
        made->arguments[i].arg = roles[i];
        status = dnnl_memory_create(
            &made->arguments[i].memory,
            dnnl_primitive_desc_query_md(description, dnnl_query_exec_arg_md, roles[i]), engine,
            DNNL_MEMORY_NONE);
    }
    made->scratchpad_bytes = dnnl_memory_desc_get_size(
        dnnl_primitive_desc_query_md(description, dnnl_query_scratchpad_md, 0));
    return status;
}

static dnnl_status_t make_primitive(product *made, dnnl_engine_t engine) {
    dnnl_primitive_attr_t attributes = NULL;
    dnnl_primitive_desc_t description = NULL;
    dnnl_status_t status = dnnl_primitive_attr_create(&attributes);
    if (status == dnnl_success)
        status = dnnl_primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user);
    if (status == dnnl_success && made->shape.accumulate)
        status = add_to_destination(attributes);
    if (status == dnnl_success)
        status = describe(&description, &made->shape, attributes, engine);
    if (status == dnnl_success)
        status = dnnl_primitive_create(&made->primitive, description);
    if (status == dnnl_success)
        status = make_arguments(made, description, engine);
    dnnl_primitive_desc_destroy(description);
    dnnl_primitive_attr_destroy(attributes);
    return status;
}

static rs_status find_product(product **out, onednn_thread *w, const product_shape *shape,
                              rs_error *err) {
    RS_EACH (made, w->made) {
        *out = made;
        if (memcmp(&made->shape, shape, sizeof *shape) == 0)
            return RS_OK;
    }
    RS_PUSH(w->made, ((product){.shape = *shape}), &w->arena, err);
    *out = &w->made.items[w->made.count - 1];
    DNNL_TRY(make_primitive(*out, w->engine));
    return RS_OK;
}

static rs_status call_onednn(onednn_thread *w, const rs_matrix operands[OPERANDS], bool accumulate,
                             rs_error *err) {
    product_shape shape = shape_of(operands, accumulate);
    product *made;
    RS_TRY(find_product(&made, w, &shape, err));
    RS_TRY(rs_cpu_buffer_reserve(&w->scratchpad, made->scratchpad_bytes, err));
    for (int i = 0; i < ARGUMENTS; i++)
        DNNL_TRY(dnnl_memory_set_data_handle(made->arguments[i].memory,
                                             i < OPERANDS ? operands[i].data : w->scratchpad.data));
    DNNL_TRY(dnnl_primitive_execute(made->primitive, w->stream, ARGUMENTS, made->arguments));
    DNNL_TRY(dnnl_stream_wait(w->stream));
    return RS_OK;
}

/* Replaces an operand with a dense copy where that is needed. Without bf16 instructions, oneDNN's
 * bf16 is slower than its fp32, or absent. */
static rs_status pack(rs_matrix *m, rs_cpu_buffer *buffer, const onednn_thread *w,
                      bool is_invariant, rs_error *err) {
    bool is_transposed = m->col_stride != 1 && m->rows > 1 && m->cols > 1;
    rs_dtype dtype = w->has_fast_bf16 ? m->dtype : RS_F32;
    rs_matrix copy = is_transposed ? rs_matrix_transposed(rs_dense(NULL, dtype, m->cols, m->rows))
                                   : rs_dense(NULL, dtype, m->rows, m->cols);
    bool is_packed = m->row_stride == copy.row_stride && m->col_stride == copy.col_stride &&
                     (uintptr_t)m->data % 64 == 0;
    if (dtype == m->dtype && (is_packed || !is_invariant))
        return RS_OK;
    RS_TRY(rs_cpu_buffer_reserve(buffer, m->rows * m->cols * rs_dtype_size(dtype), err));
    copy.data = buffer->data;
    rs_matrix_copy(&copy, m);
    *m = copy;
    return RS_OK;
}

/* oneDNN's bits change with threads, extents and strides, so for invariant ones it gets only dense
 * and aligned operands. A matrix of one row or one column may have either stride, so it counts as
 * not transposed. */
static rs_status multiply(rs_matmul_workspace *self, const rs_product_tile *tile, rs_error *err) {
    onednn_thread *w = self->library;
    rs_device *device = tile->device;
    rs_matrix c = tile->c;
    uint64_t depth = rs_part_size(tile->a.cols, TILE_DEPTH);
    RS_TRY(rs_cpu_buffer_reserve(&self->sums, c.rows * c.cols * sizeof(float), err));
    rs_matrix sums = rs_dense(self->sums.data, RS_F32, c.rows, c.cols);
    for (uint64_t first = 0; first < tile->a.cols; first += depth) {
        uint64_t count = rs_min(depth, tile->a.cols - first);
        rs_matrix operands[OPERANDS] = {rs_matrix_cols(tile->a, first, count),
                                        rs_matrix_rows(tile->b, first, count), sums};
        for (int i = A; i <= B; i++)
            RS_TRY(pack(&operands[i], &self->operands[i], w, tile->is_invariant, err));
        RS_TRY(call_onednn(w, operands, first > 0, err));
    }
    if (c.dtype == RS_FIXED)
        rs_cpu_of(device)->add_terms(device, c, sums, tile->tokens);
    else
        device->add(device, c, tile->accumulate ? c : RS_NO_MATRIX, sums, RS_NO_DROPOUT);
    return RS_OK;
}

static void free_onednn_thread(onednn_thread *w) {
    RS_EACH (made, w->made) {
        dnnl_primitive_destroy(made->primitive);
        for (int i = 0; i < ARGUMENTS; i++)
            dnnl_memory_destroy(made->arguments[i].memory);
    }
    free(w->scratchpad.data);
    rs_arena_free(&w->arena);
    dnnl_stream_destroy(w->stream);
}

static void free_onednn(void *resource) {
    rs_onednn *onednn = resource;
    RS_EACH (w, onednn->workers)
        free_onednn_thread(w);
    if (onednn->engine)
        dnnl_engine_destroy(onednn->engine);
}

/* oneDNN chooses its kernels and their blocks by the processor's maker, instructions and caches. */
static rs_status describe_arithmetic(rs_device *device, rs_arena *arena, rs_error *err) {
    const dnnl_version_t *version = dnnl_version();
    const char *maker = "";
    long cache_bytes = 0;
#ifdef __x86_64__
    maker = __builtin_cpu_is("intel") ? "Intel " : __builtin_cpu_is("amd") ? "AMD " : "";
#endif
#ifdef _SC_LEVEL2_CACHE_SIZE
    cache_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return rs_arena_printf(&device->arithmetic, arena, err,
                           "%s, oneDNN %d.%d.%d on %sISA %#x with %ld KiB of L2",
                           device->arithmetic, version->major, version->minor, version->patch,
                           maker, (unsigned)dnnl_get_effective_cpu_isa(), cache_bytes / 1024);
}

rs_status rs_cpu_use_onednn(rs_device *device, rs_arena *arena, rs_error *err) {
    rs_cpu *cpu = rs_cpu_of(device);
    /* An instruction set's number has the bits of those that it extends. */
    bool has_fast_bf16 = (dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx512_core_bf16) ==
                         dnnl_cpu_isa_avx512_core_bf16;
    if (cpu->multiply && !has_fast_bf16)
        return RS_OK;
    rs_onednn *onednn;
    RS_NEW(onednn, 1, arena, err);
    RS_NEW(onednn->workers.items, cpu->threads, arena, err);
    onednn->workers.count = cpu->threads;
    RS_TRY(rs_arena_defer(arena, free_onednn, onednn, err));
    DNNL_TRY(dnnl_engine_create(&onednn->engine, dnnl_cpu, 0));
    RS_EACH (w, onednn->workers) {
        w->engine = onednn->engine;
        DNNL_TRY(dnnl_stream_create(&w->stream, w->engine, dnnl_stream_default_flags));
        w->has_fast_bf16 = has_fast_bf16;
        cpu->matmul_workspaces[w - onednn->workers.items].library = w;
    }
    cpu->multiply = multiply;
    cpu->uses_onednn = true;
    return describe_arithmetic(device, arena, err);
}
