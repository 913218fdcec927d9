#include "distcp.h"

#include "codec/pickle.h"

#define MODULE "paddle.distributed.flex_checkpoint.dcp.metadata"
/* The loader reads each file whole into one rank's memory. */
#define FILE_BYTES (256 * RS_MIB)

/* A data file that a rank is filling. */
typedef struct open_file {
    rs_draft *draft; /* NULL if there is none */
    size_t file;
} open_file;

typedef struct writer {
    rs_target *target;
    const char *folder;
    size_t files;
    rs_text pieces; /* the members of the metadata's three dicts */
    rs_text storage;
    rs_text mapping;
    rs_error *err;
} writer;

static void close_file(open_file *data) {
    if (!data->draft)
        return;
    rs_pickle_end_dict(&data->draft->literal);
    rs_pickle_end(&data->draft->literal);
    data->draft = NULL;
}

static rs_status begin_pickle(open_file *out, writer *w, const char *name) {
    RS_TRY(rs_arena_printf(&name, w->pieces.arena, w->err, "%s/%s", w->folder, name));
    RS_TRY(rs_target_add_file(&out->file, w->target, name, w->err));
    out->draft = w->target->drafts.items[out->file];
    rs_pickle_begin(&out->draft->literal);
    return RS_OK;
}

static rs_status draft_array(open_file *data, writer *w, const rs_item *item) {
    rs_array array = {.dtype = rs_item_slot(w->target, item)->dtype,
                      .shape = rs_item_shape(w->target, item)};
    if (data->draft && rs_draft_size(data->draft) + rs_array_bytes(&array) > FILE_BYTES)
        close_file(data);
    if (!data->draft) {
        const char *name;
        RS_TRY(rs_arena_printf(&name, w->pieces.arena, w->err, "%zu_0.distcp", w->files++));
        RS_TRY(begin_pickle(data, w, name));
        rs_pickle_begin_dict(&data->draft->literal);
    }
    rs_pickle_string(&data->draft->literal, item->key);
    return rs_draft_pickled(w->target, data->file, item, w->err);
}

/* The fields that a piece and its storage index share. */
static void put_place(rs_text *pickle, const rs_box *box) {
    rs_shape offset = {.ndim = box->shape.ndim};
    memcpy(offset.dims, box->offset, sizeof offset.dims);
    rs_pickle_string(pickle, "global_offset");
    rs_pickle_shape(pickle, &offset);
    rs_pickle_string(pickle, "local_shape");
    rs_pickle_shape(pickle, &box->shape);
    rs_pickle_string(pickle, "is_flattened");
    rs_pickle_bool(pickle, false);
    rs_pickle_string(pickle, "flattened_range");
    rs_pickle_none(pickle);
}

static void put_piece(rs_text *pickle, const rs_dist_item *part, rs_dtype dtype) {
    rs_pickle_begin_object(pickle, MODULE, "LocalTensorMetadata");
    put_place(pickle, &part->box);
    rs_pickle_string(pickle, "dtype");
    rs_pickle_string(pickle, rs_dtype_spell(dtype, RS_SPELL_LONG));
    rs_pickle_string(pickle, "global_shape");
    rs_pickle_shape(pickle, &part->whole);
    rs_pickle_end_object(pickle);
}

static void put_storage(rs_text *pickle, const rs_dist_item *part, const char *file_name) {
    rs_pickle_begin_object(pickle, MODULE, "LocalTensorIndex");
    put_place(pickle, &part->box);
    rs_pickle_string(pickle, "tensor_key");
    rs_pickle_string(pickle, part->item.key);
    rs_pickle_string(pickle, "replica_id");
    rs_pickle_none(pickle);
    rs_pickle_end_object(pickle);
    rs_pickle_string(pickle, file_name);
}

static void begin_tensor(writer *w, const char *key) {
    rs_pickle_string(&w->pieces, key);
    rs_pickle_begin_list(&w->pieces);
    rs_pickle_string(&w->mapping, key);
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

static rs_status draft_metadata(writer *w) {
    open_file metadata;
    RS_TRY(begin_pickle(&metadata, w, "0.metadata"));
    rs_text *pickle = &metadata.draft->literal;
    rs_pickle_begin_object(pickle, MODULE, "Metadata");
    RS_TRY(put_dict(pickle, "state_dict_metadata", &w->pieces, w->err));
    RS_TRY(put_dict(pickle, "storage_metadata", &w->storage, w->err));
    RS_TRY(put_dict(pickle, "flat_mapping", &w->mapping, w->err));
    rs_pickle_end_object(pickle);
    rs_pickle_end(pickle);
    return RS_OK;
}

/* A file holds at most one piece of a tensor, so each rank fills files of its own. */
rs_status rs_distcp_draft(rs_target *target, const char *folder, const rs_dist_items *items,
                          rs_arena *scratch, rs_error *err) {
    writer w = {target, folder, .err = err};
    w.pieces.arena = w.storage.arena = w.mapping.arena = scratch;
    int ranks = target->catalog.layout.topology.tp;
    open_file *files;
    RS_NEW(files, ranks, scratch, err);
    for (size_t i = 0; i < items->count; i++) {
        const rs_dist_item *part = &items->items[i];
        open_file *data = &files[part->rank];
        if (i == 0 || !rs_same(part[-1].item.key, part->item.key))
            begin_tensor(&w, part->item.key);
        RS_TRY(draft_array(data, &w, &part->item));
        put_piece(&w.pieces, part, rs_item_slot(target, &part->item)->dtype);
        put_storage(&w.storage, part, data->draft->name + strlen(folder) + 1);
        if (i + 1 == items->count || !rs_same(part[1].item.key, part->item.key))
            rs_pickle_end_list(&w.pieces);
    }
    for (int rank = 0; rank < ranks; rank++)
        close_file(&files[rank]);
    return draft_metadata(&w);
}
