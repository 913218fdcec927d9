/* Scanning and locking a run's folder. test_run_folder.py has what whole runs do to it. */
#include "checkpoint/run_folder.h"
#include "store/folder.h"
#include "support/scratch.h"

static void test_entries_are_ordered_by_step_and_not_by_name(void **state) {
    scratch *s = *state;
    const char *listing[] = {
        "checkpoint-",   "checkpoint--5",        "checkpoint-10",
        "checkpoint-9",  "checkpoint-11.saving", "checkpoint-100",
        "checkpoint-x1", "tmp-checkpoint-12",    "checkpoint-9999999999999999999"};
    rs_names names = {.items = listing, .count = RS_COUNT(listing)};
    rs_run_entries found;
    assert_ok(rs_run_folder_scan(&found, "run", &names, false, &s->arena, &s->err), &s->err);
    assert_int_equal(found.count, 3);
    assert_string_equal(found.items[0].path, "run/checkpoint-100");
    assert_int_equal(found.items[1].step, 10);
    assert_int_equal(found.items[2].step, 9);

    assert_ok(rs_run_folder_scan(&found, "run", &names, true, &s->arena, &s->err), &s->err);
    assert_int_equal(found.count, 1);
    assert_int_equal(found.items[0].step, 11);
    assert_string_equal(found.items[0].suffix, ".saving");
}

static int read_only_mkdir(const rs_io *io, const char *path) {
    struct stat status;
    errno = io->stat(io, path, false, &status) == 0 ? EEXIST : EROFS;
    return -1;
}

static void test_locking_leaves_nothing_and_refuses_a_read_only_folder(void **state) {
    scratch *s = *state;
    static rs_io io;
    rs_arena run = {0};
    rs_run_folder folder = {.path = scratch_path(s, "run"), .arena = &run};
    rs_names names;
    io = rs_posix_io;
    assert_ok(rs_disk_new(&folder.disk, &io, &s->arena, &s->err), &s->err);
    assert_ok(rs_run_folder_lock(&folder, &s->err), &s->err);
    assert_ok(rs_folder_list(&names, folder.disk, folder.path, &s->arena, &s->err), &s->err);
    assert_int_equal(names.count, 0);
    rs_arena_free(&run);

    io.mkdir = read_only_mkdir;
    assert_int_equal(rs_run_folder_lock(&folder, &s->err), RS_EIO);
    assert_non_null(strstr(s->err.message, "cannot write into"));
    rs_arena_free(&run);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_entries_are_ordered_by_step_and_not_by_name),
        scratch_test(test_locking_leaves_nothing_and_refuses_a_read_only_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
