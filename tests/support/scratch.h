/* cmocka, and for each test a temporary folder, an arena and an error. */
#ifndef RS_TESTS_SCRATCH_H
#define RS_TESTS_SCRATCH_H

/* cmocka.h needs these first. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/text.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

/* A failed check does not return, which cmocka's own do not tell the analysers. */
#define require(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fail_msg(__VA_ARGS__);                                                                 \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define assert_ok(call, err) require((call) == RS_OK, "%s", (err)->message)

/* The call fails with that status, and with a message that contains `words`. */
#define assert_refused(call, err, expected, words)                                                 \
    do {                                                                                           \
        require((call) != RS_OK, "succeeded; expected '%s'", words);                               \
        require((err)->status == (expected) && strstr((err)->message, words),                      \
                "status %d, '%s'; expected %d, '%s'", (err)->status, (err)->message, expected,     \
                words);                                                                            \
    } while (0)

/* What *state points at in a scratch_test. */
typedef struct scratch {
    const char *folder;
    rs_arena arena;
    rs_error err;
} scratch;

#define scratch_test(test) cmocka_unit_test_setup_teardown(test, scratch_make, scratch_remove)

static inline int scratch_make(void **state) {
    scratch *s = calloc(1, sizeof *s);
    require(s, "out of memory");
    *state = s;
    const char *parent = getenv("TMPDIR");
    assert_ok(rs_arena_printf(&s->folder, &s->arena, &s->err, "%s/reshard-test-XXXXXX",
                              parent && *parent ? parent : "/tmp"),
              &s->err);
    return mkdtemp((char *)s->folder) ? 0 : -1;
}

static inline int scratch_remove_entry(const char *path, const struct stat *status, int kind,
                                       struct FTW *walk) {
    (void)status;
    (void)kind;
    (void)walk;
    return remove(path);
}

static inline int scratch_remove(void **state) {
    scratch *s = *state;
    int result = nftw(s->folder, scratch_remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    rs_arena_free(&s->arena);
    free(s);
    return result;
}

/* What these return lives until the test ends. */

static inline void *scratch_alloc(scratch *s, size_t size) {
    void *zeros = rs_arena_alloc(&s->arena, size, 1);
    require(zeros, "out of memory");
    return zeros;
}

/* Bytes that depend on the seed alone. */
static inline char *scratch_noise(scratch *s, size_t size, uint64_t seed) {
    char *bytes = scratch_alloc(s, size);
    for (size_t i = 0; i < size; i++) {
        seed = seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
        bytes[i] = (char)(seed >> 56);
    }
    return bytes;
}

static inline const char *scratch_path(scratch *s, const char *name) {
    const char *path;
    assert_ok(rs_arena_printf(&path, &s->arena, &s->err, "%s/%s", s->folder, name), &s->err);
    return path;
}

/* Makes or replaces a file, and returns its path. */
static inline const char *scratch_write(scratch *s, const char *name, const void *bytes,
                                        size_t size) {
    const char *path = scratch_path(s, name);
    remove(path); /* some file systems sync a file that is truncated and written again */
    FILE *file = fopen(path, "wb");
    require(file, "cannot create %s", path);
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
    return path;
}

static inline rs_text scratch_read(scratch *s, const char *path) {
    rs_text text = {.arena = &s->arena};
    FILE *file = fopen(path, "rb");
    require(file, "cannot open %s", path);
    char chunk[4096];
    for (size_t size = sizeof chunk; size == sizeof chunk;) {
        size = fread(chunk, 1, sizeof chunk, file);
        rs_text_append(&text, chunk, size);
    }
    assert_int_equal(fclose(file), 0);
    require(text.bytes && !text.failed, "out of memory");
    return text;
}

#endif
