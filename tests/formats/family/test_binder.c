/* The binder, on a family of two layers whose every shape is written out here. */
#include "support/scratch.h"

#include "family/binder.h"

static const char rules[] =
    "{\"name\": \"tiny\", \"define\": {\"layers\": 2}, \"parameters\": {"
    "\"embed\": {\"name\": \"embed.weight\", \"shape\": [\"config.vocab_size\", 4],"
    "  \"stage\": \"embedding\", \"vocabulary\": true},"
    "\"gate\": {\"name\": \"h.{layer}.gate.weight\", \"shape\": [6, 4], \"split\": 0},"
    "\"up\": {\"name\": \"h.{layer}.up.weight\", \"shape\": [6, 4], \"split\": 0}},"
    "\"vocabulary_padding\": {\"other\": 8},"
    "\"dialects\": {\"joined\": {\"framework\": \"other\", \"tensors\": {\"embed\": {},"
    "\"both\": {\"name\": \"b.{layer}.both\", \"holds\": [\"gate\", \"up\"],"
    "  \"transposed\": true}}}}}";

typedef struct fixture {
    scratch *s;
    rs_metadata metadata;
    rs_notes notes;
    rs_stored_tensors stored;
} fixture;

static fixture *begin(scratch *s) {
    static const char config[] = "{\"vocab_size\": 5}";
    fixture *f = scratch_alloc(s, sizeof *f);
    rs_model *model = &f->metadata.model;
    rs_disk *disk;
    rs_file *file;
    f->s = s;
    f->notes.arena = &s->arena;
    f->stored.items = scratch_alloc(s, 16 * sizeof *f->stored.items);
    rs_metadata_init(&f->metadata, &s->arena);
    f->metadata.path = "ckpt";
    f->metadata.format = "test";
    assert_ok(rs_disk_new(&disk, &rs_posix_io, &s->arena, &s->err), &s->err);
    assert_ok(rs_file_in_memory(&file, disk, "rules", rules, strlen(rules), &s->err), &s->err);
    assert_ok(rs_family_load(&model->family, file, &s->arena, &s->err), &s->err);
    assert_ok(rs_json_parse(&model->config, config, strlen(config), &s->arena, &s->err), &s->err);
    return f;
}

static void add(fixture *f, const char *name, int tp_rank, uint64_t rows, uint64_t cols) {
    f->stored.items[f->stored.count++] = (rs_stored_tensor){.name = name,
                                                            .cell = {.tp = tp_rank},
                                                            .shape = {2, {rows, cols}},
                                                            .has_shape = true,
                                                            .path = "file"};
}

static void add_joined(fixture *f, int tp_rank, uint64_t words, uint64_t columns) {
    add(f, "embed.weight", tp_rank, words, 4);
    add(f, "b.0.both", tp_rank, 4, columns);
    add(f, "b.1.both", tp_rank, 4, columns);
}

static rs_status bind_as(fixture *f, const char *framework) {
    rs_binding binding = {.metadata = &f->metadata, .notes = &f->notes, .framework = framework};
    return rs_bind(binding, &f->stored, &f->s->err);
}

static const rs_shard *shard_of(const fixture *f, size_t stored) {
    return &f->metadata.layout.shards.items[f->stored.items[stored].shard];
}

static void test_fused_and_split_tensor_becomes_boxes(void **state) {
    fixture *f = begin(*state);
    f->metadata.layout.topology.tp = 2;
    add_joined(f, 0, 5, 6);
    add_joined(f, 1, 5, 6);
    assert_ok(bind_as(f, NULL), &f->s->err);
    assert_string_equal(f->metadata.layout.dialect, "joined");
    assert_non_null(rs_layout_recipe(&f->metadata.layout, "b.1.both"));
    const rs_shard *shard = shard_of(f, 5);
    assert_true(shard->is_split && shard->is_transposed);
    assert_int_equal(shard->boxes.count, 2);
    const rs_box *up = &shard->boxes.items[1];
    const rs_rect second_half = {.row = 3, .rows = 3, .cols = 4};
    assert_string_equal(f->metadata.model.params.items[up->param].name, "h.1.up.weight");
    assert_memory_equal(&up->rect, &second_half, sizeof second_half);
    assert_int_equal(up->stored_col, 3);
}

static void test_wrappers_stay_on_shards_only(void **state) {
    static const char *const names[] = {"module.h.0._orig_mod.gate.weight", "module.h.0.up.weight",
                                        "module.h.1.gate.weight", "module.h.1.up.weight"};
    fixture *f = begin(*state);
    add(f, "module.embed.weight", 0, 5, 4);
    for (size_t i = 0; i < RS_COUNT(names); i++)
        add(f, names[i], 0, 6, 4);
    add(f, "module.extra", 0, 2, 2);
    assert_ok(bind_as(f, RS_CANONICAL), &f->s->err);
    const rs_param *gate = rs_shard_param(shard_of(f, 1), &f->metadata.model);
    assert_string_equal(shard_of(f, 1)->name, names[0]);
    assert_string_equal(gate->name, "h.0.gate.weight");
    assert_false(gate->is_opaque);
    assert_true(rs_shard_param(shard_of(f, 5), &f->metadata.model)->is_opaque);
}

static void test_rules_tell_padding_from_added_tokens(void **state) {
    for (uint64_t rows = 7; rows <= 8; rows++) {
        fixture *f = begin(*state);
        add_joined(f, 0, rows, 12);
        assert_ok(bind_as(f, "other"), &f->s->err);
        const rs_param *embedding = &f->metadata.model.params.items[0];
        assert_int_equal(embedding->shape.dims[0], rows == 8 ? 5 : 7);
        assert_int_equal(embedding->spare_rows, rows == 8 ? 3 : 0);
        assert_int_equal(f->notes.remarks.count, rows == 8 ? 0 : 1);
    }
}

static void test_wrong_shape_is_refused(void **state) {
    fixture *f = begin(*state);
    add_joined(f, 0, 5, 10);
    assert_refused(bind_as(f, "other"), &f->s->err, RS_ECORRUPT, "'b.0.both' has shape");
}

static void test_family_that_does_not_fit_is_set_aside(void **state) {
    fixture *f = begin(*state);
    add(f, "unknown", 0, 2, 2);
    assert_ok(bind_as(f, "other"), &f->s->err);
    assert_null(f->metadata.model.family);
    assert_int_equal(f->metadata.model.params.count, 1);
    assert_non_null(strstr(f->notes.remarks.items[0], "has no tensor named like 'unknown'"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(test_fused_and_split_tensor_becomes_boxes),
        scratch_test(test_wrappers_stay_on_shards_only),
        scratch_test(test_rules_tell_padding_from_added_tokens),
        scratch_test(test_wrong_shape_is_refused),
        scratch_test(test_family_that_does_not_fit_is_set_aside),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
