#include "distcp.h"

#include <stdio.h>

/* The loader reads each file whole into one rank's memory. */
#define FILE_BYTES (256 * RS_MIB)

static const rs_dist_style newest = {
    .module = "paddle.distributed.flex_checkpoint.dcp.metadata",
    .has_dtypes = true,
    .has_ranges = true,
};

/* A data file that a rank is filling. */
typedef struct open_file {
    size_t number;
    rs_write_items items; /* none if there is no such file */
    uint64_t bytes;
} open_file;

typedef struct distcp_writer {
    rs_plan *target;
    const char *folder;
    const rs_dist_style *style;
    size_t files;
    rs_text parts; /* the members of the metadata's three dicts */
    rs_text storage;
    rs_text mapping;
    rs_arena *scratch;
    rs_error *err;
} distcp_writer;

static rs_label data_name(const distcp_writer *w, size_t number) {
    rs_label name;
    snprintf(name.text, sizeof name.text, "%zu_0.%s", number,
             w->style->is_safetensors ? "safetensors" : "distcp");
    return name;
}

static rs_status path_of(const char **out, distcp_writer *w, const char *name) {
    return rs_arena_printf(out, w->scratch, w->err, "%s%s%s", w->folder ? w->folder : "",
                           w->folder ? "/" : "", name);
}

static rs_status plan_pickled(distcp_writer *w, const char *path, const rs_write_items *items) {
    size_t file;
    RS_TRY(rs_plan_add_file(&file, w->target, path, w->err));
    rs_text *pickle = &w->target->file_plans.items[file]->literal;
    rs_pickle_begin(pickle);
    rs_pickle_begin_dict(pickle);
    RS_EACH (item, *items) {
        rs_pickle_string(pickle, item->key);
        RS_TRY(rs_plan_pickled(w->target, file, item, w->err));
    }
    if (w->style->has_names) {
        rs_pickle_string(pickle, RS_NAME_TABLE);
        rs_pickle_begin_dict(pickle);
        RS_EACH (item, *items) {
            const char *name = w->target->metadata.layout.shards.items[item->shard].runtime_name;
            rs_pickle_key_string(pickle, item->key,
                                 name && item->slot == RS_WEIGHT ? name : item->key);
        }
        rs_pickle_end_dict(pickle);
    }
    rs_pickle_end_dict(pickle);
    rs_pickle_end(pickle);
    return RS_OK;
}

static rs_status close_file(open_file *data, distcp_writer *w) {
    const char *path;
    if (data->items.count == 0)
        return RS_OK;
    RS_TRY(path_of(&path, w, data_name(w, data->number).text));
    RS_TRY(w->style->is_safetensors
               ? rs_plan_safetensors(w->target, path, &data->items, (const char *[]){NULL}, w->err)
               : plan_pickled(w, path, &data->items));
    *data = (open_file){0};
    return RS_OK;
}

static rs_status add_array(open_file *data, distcp_writer *w, const rs_write_item *item) {
    rs_array array = {.dtype = rs_write_item_slot(w->target, item)->dtype,
                      .shape = rs_write_item_shape(w->target, item)};
    if (data->bytes + rs_array_bytes(&array) > FILE_BYTES)
        RS_TRY(close_file(data, w));
    if (data->items.count == 0)
        data->number = w->files++;
    data->bytes += rs_array_bytes(&array);
    RS_PUSH(data->items, *item, w->scratch, w->err);
    return RS_OK;
}

/* The fields that a part and its storage index share. */
static void put_place(rs_text *pickle, const rs_dist_style *style, const rs_dist_box *box) {
    rs_shape offset = {.ndim = box->shape.ndim};
    memcpy(offset.dims, box->offset, sizeof offset.dims);
    rs_pickle_string(pickle, "global_offset");
    rs_pickle_shape(pickle, &offset);
    if (!style->has_ranges)
        return;
    rs_pickle_string(pickle, "is_flattened");
    rs_pickle_bool(pickle, false);
    rs_pickle_string(pickle, "flattened_range");
    rs_pickle_none(pickle);
}

static void put_part(distcp_writer *w, const rs_dist_item *part) {
    rs_text *pickle = &w->parts;
    rs_pickle_begin_object(pickle, w->style->module, "LocalTensorMetadata");
    put_place(pickle, w->style, &part->box);
    rs_pickle_string(pickle, "local_shape");
    rs_pickle_shape(pickle, &part->box.shape);
    if (w->style->has_dtypes) {
        rs_pickle_string(pickle, "dtype");
        rs_pickle_string(pickle, rs_dtype_spell(rs_write_item_slot(w->target, &part->item)->dtype,
                                                RS_SPELL_LONG));
    }
    if (w->style->has_ranges) {
        rs_pickle_string(pickle, "global_shape");
        rs_pickle_shape(pickle, &part->whole);
    }
    rs_pickle_end_object(pickle);
}

static void put_storage(distcp_writer *w, const rs_dist_item *part, size_t number) {
    rs_text *pickle = &w->storage;
    rs_pickle_begin_object(pickle, w->style->module, "LocalTensorIndex");
    put_place(pickle, w->style, &part->box);
    rs_pickle_string(pickle, "tensor_key");
    rs_pickle_string(pickle, part->item.key);
    if (w->style->has_ranges) {
        rs_pickle_string(pickle, "local_shape");
        rs_pickle_shape(pickle, &part->box.shape);
        rs_pickle_string(pickle, "replica_id");
        rs_pickle_none(pickle);
    }
    rs_pickle_end_object(pickle);
    rs_pickle_string(pickle, data_name(w, number).text);
}

static void begin_tensor(distcp_writer *w, const char *key) {
    size_t nested = rs_map_get(&w->style->by_key, key);
    rs_pickle_string(&w->parts, key);
    rs_pickle_begin_list(&w->parts);
    rs_pickle_string(&w->mapping, key);
    if (nested != RS_NONE) {
        const rs_text *path = &w->style->paths.items[nested];
        rs_text_append(&w->mapping, path->bytes, path->size);
        return;
    }
    rs_pickle_begin_tuple(&w->mapping);
    rs_pickle_string(&w->mapping, key);
    rs_pickle_end_tuple(&w->mapping);
}

static rs_status put_dict(rs_text *pickle, const char *name, const rs_text *members,
                          rs_error *err) {
    rs_pickle_string(pickle, name);
    rs_pickle_begin_dict(pickle);
    rs_text_append(pickle, members->bytes, members->size);
    rs_pickle_end_dict(pickle);
    return rs_text_check(members, err);
}

static rs_status plan_metadata(distcp_writer *w) {
    const char *path;
    size_t file;
    RS_TRY(path_of(&path, w, "0.metadata"));
    RS_TRY(rs_plan_add_file(&file, w->target, path, w->err));
    rs_text *pickle = &w->target->file_plans.items[file]->literal;
    rs_pickle_begin(pickle);
    rs_pickle_begin_object(pickle, w->style->module, "Metadata");
    RS_TRY(put_dict(pickle, "state_dict_metadata", &w->parts, w->err));
    RS_TRY(put_dict(pickle, "storage_metadata", &w->storage, w->err));
    if (w->style->has_dtypes)
        RS_TRY(put_dict(pickle, "flat_mapping", &w->mapping, w->err));
    rs_pickle_end_object(pickle);
    rs_pickle_end(pickle);
    return RS_OK;
}

/* A file holds at most one part of a tensor, so each rank fills files of its own. */
rs_status rs_distcp_plan(rs_plan *target, const char *folder, const rs_dist_style *style,
                         const rs_dist_items *items, rs_arena *scratch, rs_error *err) {
    distcp_writer w = {
        .target = target,
        .folder = folder,
        .style = style && style->module ? style : &newest,
        .scratch = scratch,
        .err = err,
    };
    w.parts.arena = w.storage.arena = w.mapping.arena = scratch;
    int ranks = target->metadata.layout.topology.tp;
    open_file *files;
    RS_NEW(files, ranks, scratch, err);
    for (size_t i = 0; i < items->count; i++) {
        const rs_dist_item *part = &items->items[i];
        open_file *data = &files[part->rank];
        if (i == 0 || !rs_same(part[-1].item.key, part->item.key))
            begin_tensor(&w, part->item.key);
        RS_TRY(add_array(data, &w, &part->item));
        put_part(&w, part);
        put_storage(&w, part, data->number);
        if (i + 1 == items->count || !rs_same(part[1].item.key, part->item.key))
            rs_pickle_end_list(&w.parts);
    }
    for (int rank = 0; rank < ranks; rank++)
        RS_TRY(close_file(&files[rank], &w));
    return plan_metadata(&w);
}
