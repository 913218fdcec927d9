/* Sets of safetensors files with an index, as transformers and PaddleNLP save them. */
#include "container/shard_set.h"

#include "checkpoint/read_ahead.h"
#include "container/safetensors.h"

#include <stdio.h>
#include <stdlib.h>

#define SINGLE_SUFFIX ".safetensors"
#define NUMBERED_NAME "%s-%05zu-of-%05zu" SINGLE_SUFFIX
#define INDEX_SUFFIX ".safetensors.index.json"

static rs_label file_name(const char *stem, const char *suffix) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "%s%s", stem, suffix);
    return name;
}

bool rs_shard_set_exists(const rs_source *source, const char *stem) {
    return rs_source_has(source, file_name(stem, SINGLE_SUFFIX).text) ||
           rs_source_has(source, file_name(stem, INDEX_SUFFIX).text);
}

/* ---- Reading. ---- */

typedef struct set_loader {
    rs_shard_set *set;
    rs_source *source;
    rs_label index_name;
    const json_object *weight_map; /* tensor to file name; NULL for one file */
    rs_map loaded;                 /* names of files */
    rs_map found;                  /* keys that are where the index says */
    bool allows_repeats;
    rs_arena *arena;
    rs_error *err;
} set_loader;

static rs_status load_file(set_loader *l, const char *name) {
    size_t file;
    rs_safetensors contents;
    RS_TRY(rs_source_use_header(&file, l->source, name, rs_safetensors_scan, l->err));
    RS_TRY(rs_map_put(&l->loaded, name, file, l->arena, l->err));
    RS_TRY(
        rs_safetensors_load(&contents, l->source->metadata->files.items[file], l->arena, l->err));
    if (l->set->arrays.count == 0)
        l->set->metadata = contents.metadata;
    RS_EACH (array, contents.arrays) {
        const char *listed = rs_json_string(rs_json_get(l->weight_map, array->key));
        if (!l->weight_map || rs_same(listed, name))
            RS_TRY(rs_map_put(&l->found, array->key, 0, l->arena, l->err));
        else if (!listed || !l->allows_repeats)
            return rs_fail(
                l->err, RS_ECORRUPT,
                "%s/%s holds '%s', but %s puts it in %s; they are from different checkpoints",
                l->source->folder, name, array->key, l->index_name.text,
                listed ? listed : "no file");
        RS_PUSH(l->set->arrays, ((rs_filed_array){.array = *array, .file = file}), l->arena,
                l->err);
    }
    return RS_OK;
}

/* The index's first file says how many there are. */
static rs_status load_numbered(set_loader *l, const char *stem) {
    const char *first = rs_json_string(rs_json_first(l->weight_map).value);
    const char *total = first ? strstr(first, "-of-") : NULL;
    l->set->numbered_files =
        total ? rs_min(strtoull(total + strlen("-of-"), NULL, 10), RS_MAX_RANKS) : 0;
    for (size_t number = 1; number <= l->set->numbered_files; number++) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, l->arena, l->err, NUMBERED_NAME, stem, number,
                               l->set->numbered_files));
        if (rs_source_has(l->source, name))
            RS_TRY(load_file(l, name));
        else
            l->set->absent = name;
    }
    return RS_OK;
}

static rs_status load_set(rs_shard_set *out, rs_source *source, const char *stem, bool is_of_ranks,
                          rs_arena *arena, rs_error *err) {
    *out = (rs_shard_set){0};
    set_loader l = {.set = out,
                    .source = source,
                    .index_name = file_name(stem, INDEX_SUFFIX),
                    .arena = arena,
                    .err = err};
    rs_label single = file_name(stem, SINGLE_SUFFIX);
    if (rs_source_has(source, single.text) || !rs_source_has(source, l.index_name.text))
        return load_file(&l, single.text);
    RS_TRY(rs_source_json(&out->index, source, l.index_name.text, arena, err));
    l.weight_map = rs_json_get(out->index, "weight_map");
    if (!json_object_is_type(l.weight_map, json_type_object))
        return rs_fail(err, RS_ECORRUPT, "%s/%s has no \"weight_map\"", source->folder,
                       l.index_name.text);
    l.allows_repeats = is_of_ranks;
    if (is_of_ranks)
        RS_TRY(load_numbered(&l, stem));
    RS_JSON_EACH (entry, l.weight_map) {
        const char *name = rs_json_string(entry.value);
        if (!name)
            return rs_fail(err, RS_ECORRUPT, "%s/%s gives no file name for '%s'", source->folder,
                           l.index_name.text, entry.key);
        if (rs_map_get(&l.loaded, name) == RS_NONE)
            RS_TRY(load_file(&l, name));
        if (rs_map_get(&l.found, entry.key) == RS_NONE)
            return rs_fail(
                err, RS_ECORRUPT,
                "%s/%s lacks '%s', which %s puts there; they are from different checkpoints",
                source->folder, name, entry.key, l.index_name.text);
    }
    return RS_OK;
}

rs_status rs_shard_set_load(rs_shard_set *out, rs_source *source, const char *stem, rs_arena *arena,
                            rs_error *err) {
    return load_set(out, source, stem, false, arena, err);
}

rs_status rs_shard_set_load_ranks(rs_shard_set *out, rs_source *source, const char *stem,
                                  rs_arena *arena, rs_error *err) {
    return load_set(out, source, stem, true, arena, err);
}

/* ---- Writing. ---- */

typedef struct file_split {
    RS_ARRAY(rs_write_items) files; /* each borrows a run of the caller's items */
    uint64_t bytes;
} file_split;

static rs_status split_items(file_split *plan, rs_plan *target, const rs_write_items *items,
                             uint64_t most_bytes, rs_error *err) {
    uint64_t filled = 0;
    RS_EACH (item, *items) {
        rs_array array = {.dtype = rs_write_item_slot(target, item)->dtype,
                          .shape = rs_write_item_shape(target, item)};
        uint64_t bytes = rs_array_bytes(&array);
        if (plan->files.count == 0 || filled + bytes > most_bytes) {
            RS_PUSH(plan->files, ((rs_write_items){.items = item}), target->metadata.arena, err);
            filled = 0;
        }
        plan->files.items[plan->files.count - 1].count++;
        filled += bytes;
        plan->bytes += bytes;
    }
    return RS_OK;
}

static rs_label numbered_name(const char *stem, const file_split *plan,
                              const rs_write_items *file) {
    rs_label name;
    snprintf(name.text, sizeof name.text, NUMBERED_NAME, stem,
             (size_t)(file - plan->files.items) + 1, plan->files.count);
    return name;
}

static rs_status plan_index(rs_plan *target, const char *stem, const file_split *plan,
                            const rs_shard_style *style, rs_error *err) {
    size_t index;
    RS_TRY(rs_plan_add_file(&index, target, file_name(stem, INDEX_SUFFIX).text, err));
    rs_json_writer json = {.text = &target->file_plans.items[index]->literal, .indented_depth = 2};
    rs_json_begin_object(&json, NULL);
    rs_json_begin_object(&json, "metadata");
    RS_JSON_EACH (member, rs_json_get(style->index, "metadata"))
        if (!rs_same(member.key, "total_size"))
            rs_json_put_value(&json, member.key, member.value);
    rs_json_put_integer(&json, "total_size", (int64_t)plan->bytes);
    rs_json_end_object(&json);
    RS_JSON_EACH (member, style->index)
        if (!rs_same(member.key, "metadata") && !rs_same(member.key, "weight_map"))
            rs_json_put_value(&json, member.key, member.value);
    rs_json_begin_object(&json, "weight_map");
    RS_EACH (file, plan->files)
        RS_EACH (item, *file)
            rs_json_put_string(&json, item->key, numbered_name(stem, plan, file).text);
    rs_json_end_object(&json);
    rs_json_end_object(&json);
    rs_text_printf(json.text, "\n");
    return RS_OK;
}

rs_status rs_shard_set_plan(rs_plan *target, const char *stem, const rs_write_items *items,
                            const rs_shard_style *style, rs_error *err) {
    const char *const *metadata = style->metadata;
    file_split plan = {0};
    RS_TRY(split_items(&plan, target, items, style->most_bytes, err));
    if (plan.files.count <= 1 && !style->is_always_indexed)
        return rs_plan_safetensors(target, file_name(stem, SINGLE_SUFFIX).text, items, metadata,
                                   err);
    RS_EACH (file, plan.files)
        RS_TRY(rs_plan_safetensors(target, numbered_name(stem, &plan, file).text, file, metadata,
                                   err));
    return plan_index(target, stem, &plan, style, err);
}
