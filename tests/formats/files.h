/* Opening files in tests. Each call makes a disk of its own, which the scratch's arena owns. */
#ifndef RS_TESTS_FORMATS_FILES_H
#define RS_TESTS_FORMATS_FILES_H

#include "store/file_plan.h"
#include "support/scratch.h"

/* A string literal that may hold NULs, as a pointer and a size. */
#define BYTES(literal) (literal), (sizeof(literal) - 1)

#define LFS_POINTER                                                                                \
    "version https://git-lfs.github.com/spec/v1\n"                                                 \
    "oid sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef\nsize 123456\n"

static inline rs_disk *new_disk(scratch *s, const rs_io *io) {
    rs_disk *disk;
    assert_ok(rs_disk_new(&disk, io, &s->arena, &s->err), &s->err);
    return disk;
}

static inline rs_file *open_file(scratch *s, const rs_io *io, const char *path) {
    rs_file *file;
    assert_ok(rs_file_open(&file, new_disk(s, io), path, &s->err), &s->err);
    return file;
}

/* A file called "input". */
static inline rs_file *file_of(scratch *s, const void *bytes, size_t size) {
    return open_file(s, &rs_posix_io, scratch_write(s, "input", bytes, size));
}

static inline rs_file_plan new_file_plan(scratch *s) {
    return (rs_file_plan){.name = "planned", .literal = {.arena = &s->arena}};
}

static inline rs_file *create_planned_on(scratch *s, const rs_io *io,
                                         const rs_file_plan *file_plan) {
    rs_file *file;
    const char *path = scratch_path(s, file_plan->name);
    assert_ok(rs_file_create(&file, new_disk(s, io), path, rs_file_plan_size(file_plan), &s->err),
              &s->err);
    assert_ok(rs_file_plan_write(file_plan, file, &s->err), &s->err);
    return file;
}

static inline rs_file *create_planned(scratch *s, const rs_file_plan *file_plan) {
    return create_planned_on(s, &rs_posix_io, file_plan);
}

/* Runs `parse` on every proper prefix of the bytes, which it must refuse by name, and on copies
 * with one byte changed, which it must survive. Each run has its own arena. */
static inline void assert_survives_damage(scratch *s, const char *bytes, size_t size,
                                          rs_status (*parse)(rs_file *, rs_arena *, rs_error *)) {
    require(size > 0, "nothing to damage");
    char *damaged = scratch_alloc(s, size);
    const char *noise = scratch_noise(s, 4 * size, 1);
    for (size_t trial = 0; trial < 4 * size; trial++) {
        bool is_cut = trial < size;
        memcpy(damaged, bytes, size);
        if (!is_cut)
            damaged[trial % size] = noise[trial];
        scratch run = {.folder = s->folder};
        rs_status status =
            parse(file_of(&run, damaged, is_cut ? trial : size), &run.arena, &s->err);
        rs_arena_free(&run.arena);
        require(status != RS_OK || !is_cut, "the first %zu bytes were accepted", trial);
        require(status == RS_OK || strstr(s->err.message, "input"), "%s", s->err.message);
    }
}

#endif
