/* Reading and writing torch.save archives, and the calls in their pickles that rebuild tensors. */
#include "container/torch_save.h"

#include "store/checksums.h"
#include "store/held.h"
#include "store/lfs.h"

#include <math.h>
#include <stdio.h>

/* Types without a class of storage have an untyped one, which counts bytes. */
static const char *const storage_classes[RS_DTYPE_COUNT] = {
    [RS_BF16] = "BFloat16Storage", [RS_F16] = "HalfStorage",         [RS_F32] = "FloatStorage",
    [RS_F64] = "DoubleStorage",    [RS_BOOL] = "BoolStorage",        [RS_I8] = "CharStorage",
    [RS_I16] = "ShortStorage",     [RS_I32] = "IntStorage",          [RS_I64] = "LongStorage",
    [RS_U8] = "ByteStorage",       [RS_C64] = "ComplexFloatStorage",
};

#define DIGITS "0123456789"
#define DEEPEST_WRAPPING 4
#define LARGEST_EXACT_COUNT 0x1p53
#define LARGEST_HELD_COPY 4096 /* bytes; larger storages are streamed */

/* ---- Archives. ---- */

static rs_status refuse_other_containers(rs_file *file, rs_gap range, rs_error *err) {
    char magic[4] = "";
    RS_TRY(rs_file_read(magic, file, range.offset, rs_min(sizeof magic, range.size), err));
    if (memcmp(magic, "PK", 2) == 0)
        return RS_OK;
    RS_TRY(rs_lfs_refuse_pointer(file, err));
    if (memcmp(magic, "\x80\x02\x8A\x0A", sizeof magic) == 0)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s is in the format that torch.save had before PyTorch 1.6; load it and "
                       "save it again",
                       file->path);
    return rs_fail(err, RS_ECORRUPT, "%s holds no torch.save archive at byte %" PRIu64, file->path,
                   range.offset);
}

/* PyTorch can be told to leave CRCs out, and then writes 0. */
static rs_status check_entry(rs_file *file, const rs_zip_entry *entry, rs_error *err) {
    if (entry->crc == 0)
        return RS_OK;
    return rs_checksums_compare(file, entry->bytes.offset, entry->bytes.size, entry->crc, err);
}

static rs_status check_byte_order(rs_file *file, const rs_zip_entry *entry, rs_error *err) {
    char order[sizeof "little"] = "";
    RS_TRY(check_entry(file, entry, err));
    RS_TRY(rs_file_read(order, file, entry->bytes.offset,
                        rs_min(entry->bytes.size, sizeof order - 1), err));
    if (!rs_same(order, "little"))
        return rs_fail(err, RS_EUNSUPPORTED, "%s holds big-endian tensors", file->path);
    return RS_OK;
}

static rs_status take_entry(rs_torch_archive *a, rs_metadata *metadata, const rs_zip_entry *entry,
                            rs_arena *scratch, rs_error *err) {
    const char *slash = strchr(entry->name, '/');
    const char *name = slash ? slash + 1 : "";
    if (rs_same(name, "byteorder"))
        return check_byte_order(a->file, entry, err);
    if (rs_same(name, "data.pkl") && !a->root) {
        RS_TRY(rs_arena_printf(&a->stem, scratch, err, "%.*s", (int)(slash - entry->name),
                               entry->name));
        RS_TRY(check_entry(a->file, entry, err));
        return rs_pickle_load_embedded(&a->root, a->file, entry->bytes.offset, entry->bytes.size,
                                       scratch, err);
    }
    if (!rs_starts_with(name, "data/"))
        return RS_OK;
    RS_TRY(rs_map_put(&a->storages, name + strlen("data/"), entry - a->zip.entries.items, scratch,
                      err));
    if (entry->crc == 0 || !metadata)
        return RS_OK;
    return rs_checksums_expect(a->file, entry->bytes.offset, entry->bytes.size, entry->crc,
                               metadata->arena, err);
}

/* `metadata` may be NULL. */
static rs_status load(rs_torch_archive *out, rs_metadata *metadata, rs_gap range, rs_arena *scratch,
                      rs_error *err) {
    RS_TRY(rs_file_check_range(out->file, range.offset, range.size, err));
    RS_TRY(refuse_other_containers(out->file, range, err));
    RS_TRY(rs_zip_load(&out->zip, out->file, range, scratch, err));
    RS_EACH (entry, out->zip.entries)
        RS_TRY(take_entry(out, metadata, entry, scratch, err));
    if (!out->root)
        return rs_fail(err, RS_ECORRUPT, "%s: the archive at byte %" PRIu64 " has no data.pkl",
                       out->file->path, range.offset);
    return RS_OK;
}

rs_status rs_torch_load(rs_torch_archive *out, rs_metadata *metadata, size_t file, rs_gap range,
                        rs_arena *scratch, rs_error *err) {
    *out = (rs_torch_archive){.file = metadata->files.items[file], .index = file};
    return load(out, metadata, range, scratch, err);
}

rs_status rs_torch_load_range(rs_torch_archive *out, rs_file *file, rs_gap range, rs_arena *scratch,
                              rs_error *err) {
    *out = (rs_torch_archive){.file = file, .index = RS_NONE};
    return load(out, NULL, range, scratch, err);
}

rs_status rs_torch_load_file(rs_torch_archive *out, rs_file *file, rs_arena *scratch,
                             rs_error *err) {
    return rs_torch_load_range(out, file, (rs_gap){.size = file->size}, scratch, err);
}

rs_status rs_torch_scan(rs_file *view, rs_arena *scratch, rs_error *err) {
    rs_zip zip;
    RS_TRY(rs_zip_load(&zip, view, (rs_gap){.size = view->size}, scratch, err));
    RS_EACH (entry, zip.entries) {
        /* It is the first, so this takes in the name that rs_torch_check_name reads. */
        rs_gap pickle = {.offset = entry->header,
                         .size = entry->bytes.offset + entry->bytes.size - entry->header};
        pickle.size = rs_max(pickle.size, 2 * sizeof(rs_label));
        if (rs_ends_with(entry->name, "/data.pkl"))
            return rs_file_hold(view, &pickle, 1, err);
    }
    return RS_OK;
}

/* A temporary name may go on after the final one's stem. */
static bool differs_in_numbers(const char *inner, const char *name) {
    bool differs = false;
    while (*name && *name != '.') {
        size_t ours = strspn(name, DIGITS);
        size_t theirs = strspn(inner, DIGITS);
        if (ours > 0 && theirs > 0)
            differs |= ours != theirs || memcmp(inner, name, ours) != 0;
        else if (*inner == *name)
            ours = theirs = 1;
        else
            return false;
        name += ours;
        inner += theirs;
    }
    return differs;
}

rs_status rs_torch_check_name(rs_file *file, rs_error *err) {
    rs_label inner;
    RS_TRY(rs_zip_first_name(&inner, file, err));
    inner.text[strcspn(inner.text, "/")] = '\0';
    const char *slash = strrchr(file->path, '/');
    if (!differs_in_numbers(inner.text, slash ? slash + 1 : file->path))
        return RS_OK;
    return rs_fail(err, RS_ECORRUPT,
                   "%s was saved as %s, as the name inside its zip shows; files were swapped or "
                   "renamed, so give each its own name again",
                   file->path, inner.text);
}

rs_status rs_torch_open(rs_torch_archive *out, rs_source *source, const char *name,
                        rs_arena *scratch, rs_error *err) {
    size_t file;
    RS_TRY(rs_source_use_header(&file, source, name, rs_torch_scan, err));
    rs_gap whole = {.size = source->metadata->files.items[file]->size};
    return rs_torch_load(out, source->metadata, file, whole, scratch, err);
}

/* ---- Tensors. ---- */

static const char *torch_global(const rs_py *value) {
    bool is_torch = value && value->kind == RS_PY_GLOBAL && rs_starts_with(value->text, "torch ");
    return is_torch ? value->text + strlen("torch ") : "";
}

rs_dtype rs_torch_dtype(const rs_py *value) {
    return rs_dtype_parse(torch_global(value), RS_SPELL_LONG);
}

typedef struct rebuild {
    const rs_py *arguments; /* storage, offset, shape, strides, requires_grad, hooks... */
    bool is_untyped;        /* ...then the dtype */
} rebuild;

/* Looks through parameters, and tensors with attributes. Has no arguments for anything else. */
static rebuild unwrap(const rs_py *value) {
    const char *callee = rs_py_callee(value);
    const rs_py *arguments = callee ? value->object.arguments : NULL;
    for (int depth = 0; callee && depth < DEEPEST_WRAPPING; depth++) {
        const rs_py *first = rs_py_at(arguments, 0);
        bool is_untyped = rs_same(callee, "torch._utils _rebuild_tensor_v3");
        if (is_untyped || rs_same(callee, "torch._utils _rebuild_tensor_v2"))
            return (rebuild){.arguments = arguments, .is_untyped = is_untyped};
        if (rs_starts_with(callee, "torch._utils _rebuild_parameter")) {
            callee = rs_py_callee(first);
            arguments = callee ? first->object.arguments : NULL;
        } else if (rs_same(callee, "torch._tensor _rebuild_from_type_v2")) {
            callee = first && first->kind == RS_PY_GLOBAL ? first->text : NULL;
            arguments = rs_py_at(arguments, 2);
        } else {
            break;
        }
    }
    return (rebuild){0};
}

bool rs_torch_is_tensor(const rs_py *value) {
    return unwrap(value).arguments != NULL;
}

/* The storage's id is ("storage", class, key, device, count). */
static rs_status find_storage(const rs_zip_entry **entry, rs_dtype *dtype,
                              const rs_torch_archive *a, rebuild call, rs_error *err) {
    const rs_py *storage = rs_py_at(call.arguments, 0);
    const rs_py *id =
        rs_same(rs_py_callee(storage), RS_PY_PERSISTENT) ? storage->object.arguments : NULL;
    const char *key = rs_py_string(rs_py_at(id, 2));
    size_t index = key ? rs_map_get(&a->storages, key) : RS_NONE;
    if (index == RS_NONE)
        return rs_fail(err, RS_ECORRUPT, "its storage is not in the archive");
    *entry = &a->zip.entries.items[index];
    const rs_py *type = call.is_untyped ? rs_py_at(call.arguments, 6) : rs_py_at(id, 1);
    *dtype = rs_torch_dtype(type);
    for (int i = 0; i < RS_DTYPE_COUNT; i++)
        if (rs_same(storage_classes[i], torch_global(type)))
            *dtype = i;
    if (*dtype == RS_NO_DTYPE)
        return rs_fail(err, RS_EUNSUPPORTED, "its type, torch.%s, is not supported",
                       torch_global(type));
    return RS_OK;
}

static bool read_strides(rs_torch_tensor *t, uint64_t *last, const rs_py *strides) {
    for (int axis = 0; axis < t->shape.ndim; axis++) {
        int64_t stride;
        uint64_t span;
        if (!rs_py_integer(&stride, rs_py_at(strides, axis)) || stride < 0 ||
            !rs_mul_u64(&span, stride, rs_max(t->shape.dims[axis], 1) - 1) ||
            !rs_add_u64(last, *last, span))
            return false;
        t->strides[axis] = stride;
    }
    return rs_py_length(strides) == (size_t)t->shape.ndim;
}

static rs_status describe(rs_torch_tensor *t, const rs_zip_entry **entry, const rs_torch_archive *a,
                          const rs_py *value, rs_error *err) {
    rebuild call = unwrap(value);
    if (!call.arguments && rs_py_callee(value))
        return rs_fail(err, RS_EUNSUPPORTED, "it is made by '%s', and is no plain tensor",
                       rs_py_callee(value));
    if (!call.arguments)
        return rs_fail(err, RS_ECORRUPT, "it is missing, or is no tensor");
    if (rs_py_length(rs_py_at(call.arguments, 6 + call.is_untyped)) > 0)
        return rs_fail(err, RS_EUNSUPPORTED, "it is a negated or conjugated view");
    *t = (rs_torch_tensor){.file = a->index};
    RS_TRY(find_storage(entry, &t->dtype, a, call, err));
    int64_t first = -1;
    rs_py_integer(&first, rs_py_at(call.arguments, 1));
    uint64_t last = first;
    if (first < 0 || !rs_py_shape(&t->shape, rs_py_at(call.arguments, 2)) ||
        !read_strides(t, &last, rs_py_at(call.arguments, 3)))
        return rs_fail(err, RS_ECORRUPT, "its offset, shape or strides are malformed");
    uint64_t size = rs_dtype_size(t->dtype);
    bool is_empty = rs_shape_elements(&t->shape) == 0;
    if (!is_empty && last >= (*entry)->bytes.size / size)
        return rs_fail(err, RS_ECORRUPT, "it reaches element %" PRIu64 " of a storage of %" PRIu64,
                       last, (*entry)->bytes.size / size);
    t->offset = (*entry)->bytes.offset + (is_empty ? 0 : first * size);
    return RS_OK;
}

rs_status rs_torch_tensor_of(rs_torch_tensor *out, const rs_torch_archive *archive,
                             const rs_py *value, const char *what, rs_error *err) {
    const rs_zip_entry *entry;
    if (describe(out, &entry, archive, value, err) != RS_OK)
        return rs_wrap(err, "%s: '%s'", archive->file->path, what);
    return RS_OK;
}

rs_status rs_torch_number(double *out, const rs_torch_archive *archive, const rs_py *value,
                          rs_error *err) {
    if (rs_py_real(out, value))
        return RS_OK;
    rs_torch_tensor t;
    const rs_zip_entry *entry;
    uint64_t bits = 0;
    RS_TRY(describe(&t, &entry, archive, value, err));
    if (rs_shape_elements(&t.shape) != 1)
        return rs_fail(err, RS_EUNSUPPORTED, "it is not one number");
    RS_TRY(check_entry(archive->file, entry, err));
    RS_TRY(rs_file_read(&bits, archive->file, t.offset, rs_dtype_size(t.dtype), err));
    *out = rs_element_value(&bits, t.dtype);
    return RS_OK;
}

rs_status rs_torch_count(int64_t *out, const rs_torch_archive *archive, const rs_py *value,
                         const char *what, rs_error *err) {
    double number;
    if (rs_torch_number(&number, archive, value, err) != RS_OK)
        return rs_wrap(err, "%s: '%s'", archive->file->path, what);
    if (!(number >= 0 && number <= LARGEST_EXACT_COUNT && number == floor(number)))
        return rs_fail(err, RS_ECORRUPT, "%s: '%s' is %g, which is no count", archive->file->path,
                       what, number);
    *out = (int64_t)number;
    return RS_OK;
}

/* Equal strings may be shared in one pickle and not in another. */
static rs_status put_content(bool *is_written, rs_pickle_copier *copier, const rs_py *value,
                             rs_error *err) {
    const rs_torch_archive *archive = copier->state;
    *is_written = value->kind == RS_PY_STRING || value->kind == RS_PY_GLOBAL;
    if (*is_written)
        rs_pickle_string(copier->pickle, value->text);
    if (!rs_same(rs_py_callee(value), RS_PY_PERSISTENT))
        return RS_OK;
    const char *key = rs_py_string(rs_py_at(value->object.arguments, 2));
    size_t entry = key ? rs_map_get(&archive->storages, key) : RS_NONE;
    *is_written = true;
    rs_pickle_integer(copier->pickle, entry == RS_NONE ? 0 : archive->zip.entries.items[entry].crc);
    return rs_pickle_copy(copier, rs_py_at(value->object.arguments, 1), err);
}

rs_status rs_torch_digest(uint32_t *out, const rs_torch_archive *archive, const rs_py *value,
                          rs_error *err) {
    rs_arena scratch = {0};
    rs_torch_archive source = *archive;
    rs_text content = {.arena = &scratch};
    rs_pickle_copier copier = {.pickle = &content,
                               .file = archive->file,
                               .arena = &scratch,
                               .replace = put_content,
                               .state = &source};
    rs_pickle_begin_protocol2(&content);
    rs_status status = rs_pickle_copy(&copier, value, err);
    *out = rs_crc32(rs_text_string(&content), content.size);
    rs_arena_free(&scratch);
    return status;
}

/* ---- Writing. ---- */

typedef struct rs_torch_fill {
    size_t storage;
    uint64_t at;
    int slot;
    rs_flat_range flat_range;
} fill;

void rs_torch_pickle_size(rs_text *pickle, const rs_shape *shape) {
    rs_pickle_begin_call(pickle, "torch", "Size");
    rs_pickle_shape(pickle, shape);
    rs_pickle_end_call(pickle);
}

void rs_torch_pickle_dtype(rs_text *pickle, rs_dtype dtype) {
    rs_pickle_global(pickle, "torch", rs_dtype_spell(dtype, RS_SPELL_LONG));
}

rs_torch_writer rs_torch_begin(rs_plan *target, size_t file, rs_arena *scratch) {
    rs_torch_writer w = {
        .target = target, .file = file, .pickle = {.arena = scratch}, .stem = "archive"};
    rs_pickle_begin_protocol2(&w.pickle);
    return w;
}

void rs_torch_put_again(rs_torch_writer *w, size_t storage, const rs_shape *shape) {
    rs_dtype dtype = w->storages.items[storage].dtype;
    rs_text *pickle = &w->pickle;
    rs_shape strides = *shape;
    uint64_t stride = 1;
    for (int axis = shape->ndim; axis-- > 0; stride *= rs_max(shape->dims[axis], 1))
        strides.dims[axis] = stride;
    rs_pickle_begin_call(pickle, "torch._utils",
                         storage_classes[dtype] ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    const char *class = storage_classes[dtype];
    uint64_t count = w->storages.items[storage].elements * (class ? 1 : rs_dtype_size(dtype));
    char key[24];
    snprintf(key, sizeof key, "%zu", storage);
    rs_pickle_begin_tuple(pickle);
    rs_pickle_string(pickle, "storage");
    rs_pickle_global(pickle, class ? "torch" : "torch.storage", class ? class : "UntypedStorage");
    rs_pickle_string(pickle, key);
    rs_pickle_string(pickle, "cpu");
    rs_pickle_integer(pickle, (int64_t)count);
    rs_pickle_end_tuple(pickle);
    rs_pickle_persistent(pickle);
    rs_pickle_integer(pickle, 0);
    rs_pickle_shape(pickle, shape);
    rs_pickle_shape(pickle, &strides);
    rs_pickle_bool(pickle, false);
    rs_pickle_begin_call(pickle, "collections", "OrderedDict");
    rs_pickle_end_call(pickle);
    if (!storage_classes[dtype])
        rs_torch_pickle_dtype(pickle, dtype);
    rs_pickle_end_call(pickle);
}

static rs_status put_new(rs_torch_writer *w, rs_torch_storage storage, const rs_shape *shape,
                         rs_error *err) {
    storage.elements = rs_shape_elements(shape);
    RS_PUSH(w->storages, storage, w->pickle.arena, err);
    rs_torch_put_again(w, w->storages.count - 1, shape);
    return RS_OK;
}

rs_status rs_torch_put_tensor(rs_torch_writer *w, rs_dtype dtype, const rs_shape *shape,
                              rs_error *err) {
    return put_new(w, (rs_torch_storage){.dtype = dtype}, shape, err);
}

rs_status rs_torch_put_scalar(rs_torch_writer *w, rs_dtype dtype, uint64_t bits, rs_error *err) {
    return put_new(w, (rs_torch_storage){.dtype = dtype, .is_scalar = true, .bits = bits},
                   &(rs_shape){0}, err);
}

rs_status rs_torch_fill(rs_torch_writer *w, size_t shard, int slot, uint64_t at, uint64_t begin,
                        uint64_t count, rs_error *err) {
    fill f = {w->storages.count - 1, at, slot, {shard, 0, true, begin, count}};
    RS_PUSH(w->fills, f, w->pickle.arena, err);
    return RS_OK;
}

/* A storage keeps its id, but for its key. */
static rs_status copy_storage_id(bool *is_written, rs_pickle_copier *copier, const rs_py *value,
                                 rs_error *err) {
    rs_torch_writer *w = copier->state;
    *is_written = rs_same(rs_py_callee(value), RS_PY_PERSISTENT);
    if (!*is_written)
        return RS_OK;
    const rs_py *id = value->object.arguments;
    const char *key = rs_py_string(rs_py_at(id, 2));
    size_t entry = key ? rs_map_get(&w->source->storages, key) : RS_NONE;
    if (entry == RS_NONE)
        return rs_fail(err, RS_ECORRUPT, "%s names a storage that it lacks", copier->file->path);
    rs_torch_storage storage = {
        .dtype = RS_U8, .source = copier->file, .entry = w->source->zip.entries.items[entry]};
    storage.elements = storage.entry.bytes.size;
    RS_TRY(rs_arena_printf(&key, copier->arena, err, "%p %" PRIu64, (void *)copier->file,
                           storage.entry.bytes.offset));
    if (rs_map_get(&w->copied, key) == RS_NONE) {
        RS_TRY(rs_map_put(&w->copied, key, w->storages.count, copier->arena, err));
        RS_PUSH(w->storages, storage, copier->arena, err);
    }
    RS_TRY(rs_arena_printf(&key, copier->arena, err, "%zu", rs_map_get(&w->copied, key)));
    const rs_py new_key = {.kind = RS_PY_STRING, .text = key};
    rs_pickle_begin_tuple(&w->pickle);
    for (size_t i = 0; i < rs_py_length(id); i++)
        RS_TRY(rs_pickle_copy(copier, i == 2 ? &new_key : rs_py_at(id, i), err));
    rs_pickle_end_tuple(&w->pickle);
    rs_pickle_persistent(&w->pickle);
    return RS_OK;
}

rs_pickle_copier *rs_torch_copier(rs_torch_writer *w, const rs_torch_archive *archive) {
    w->source = archive;
    w->copier.pickle = &w->pickle;
    w->copier.file = archive->file;
    w->copier.arena = w->pickle.arena;
    w->copier.replace = copy_storage_id;
    w->copier.state = w;
    return &w->copier;
}

rs_status rs_torch_copy(rs_torch_writer *w, const rs_torch_archive *archive, const rs_py *value,
                        rs_error *err) {
    return rs_pickle_copy(rs_torch_copier(w, archive), value, err);
}

uint64_t rs_torch_storage_bytes(const rs_torch_writer *w) {
    uint64_t bytes = 0;
    RS_EACH (storage, w->storages)
        bytes += storage->elements * rs_dtype_size(storage->dtype);
    return bytes;
}

static rs_status add_entry(uint64_t *offset, const rs_torch_writer *w, rs_zip *zip,
                           rs_file_plan *file_plan, const char *name, const void *data,
                           uint64_t size, rs_error *err) {
    RS_TRY(rs_arena_printf(&name, w->pickle.arena, err, "%s/%s", w->stem, name));
    return rs_zip_add(offset, zip, file_plan, name, data, size, w->pickle.arena, err);
}

static rs_status add_storage(const rs_torch_writer *w, rs_torch_storage *storage, rs_zip *zip,
                             rs_file_plan *file_plan, rs_arena *scratch, rs_error *err) {
    rs_arena *arena = w->pickle.arena;
    uint64_t size = storage->elements * rs_dtype_size(storage->dtype);
    void *data = storage->is_scalar ? &storage->bits : NULL;
    const char *name;
    RS_TRY(rs_arena_printf(&name, arena, err, "%s/data/%td", w->stem, storage - w->storages.items));
    if (storage->source && w->target && size > LARGEST_HELD_COPY)
        return rs_zip_add_copy(zip, file_plan, name, storage->source, storage->entry.bytes, arena,
                               err);
    if (storage->source) {
        char *bytes;
        RS_TRY(check_entry(storage->source, &storage->entry, err));
        RS_NEW(bytes, size + 1, scratch, err);
        RS_TRY(rs_file_read(bytes, storage->source, storage->entry.bytes.offset, size, err));
        data = bytes;
    }
    return rs_zip_add(&storage->offset, zip, file_plan, name, data, size, arena, err);
}

static rs_status add_archive(rs_torch_writer *w, rs_file_plan *file_plan, rs_error *err) {
    rs_zip zip = {.start = rs_file_plan_size(file_plan)};
    uint64_t offset;
    rs_pickle_end(&w->pickle);
    RS_TRY(rs_text_check(&w->pickle, err));
    RS_TRY(
        add_entry(&offset, w, &zip, file_plan, "data.pkl", w->pickle.bytes, w->pickle.size, err));
    RS_TRY(add_entry(&offset, w, &zip, file_plan, "byteorder", "little", 6, err));
    RS_EACH (storage, w->storages)
        RS_TRY_IN_SCRATCH(scratch, add_storage(w, storage, &zip, file_plan, &scratch, err));
    RS_TRY(add_entry(&offset, w, &zip, file_plan, "version", "3\n", 2, err));
    return rs_zip_finish(&zip, file_plan, err);
}

rs_status rs_torch_finish_in_memory(rs_text *out, rs_torch_writer *w, rs_error *err) {
    rs_file_plan file_plan = {.name = w->stem, .literal = *out};
    RS_TRY(add_archive(w, &file_plan, err));
    *out = file_plan.literal;
    return RS_OK;
}

rs_status rs_torch_finish(rs_torch_writer *w, rs_error *err) {
    RS_TRY(add_archive(w, w->target->file_plans.items[w->file], err));
    RS_EACH (storage, w->storages)
        if (storage->partition)
            *storage->partition = (rs_partition){.offset = storage->offset, .file = w->file};
    RS_EACH (f, w->fills) {
        const rs_torch_storage *storage = &w->storages.items[f->storage];
        rs_write_item item = {
            .shard = f->flat_range.shard, .slot = f->slot, .flat_range = &f->flat_range};
        RS_TRY(rs_plan_place(w->target, &item, w->file,
                             storage->offset + f->at * rs_dtype_size(storage->dtype), err));
    }
    return RS_OK;
}
