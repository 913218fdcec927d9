/* The safetensors container. */
#ifndef RS_CONTAINER_SAFETENSORS_H
#define RS_CONTAINER_SAFETENSORS_H

#include "container/array.h"
#include "store/file_plan.h"
#include "store/json.h"

typedef struct rs_safetensors {
    RS_ARRAY(rs_array) arrays; /* in the order of their bytes */
    json_object *metadata;     /* __metadata__, or NULL */
} rs_safetensors;

/* Whether the first 9 bytes of a file look like a safetensors header. */
bool rs_safetensors_probe(const char *head);

/* Reads the header, and checks that its tensors cover the data exactly. The arena owns the
 * result. Errors name the file. */
rs_status rs_safetensors_load(rs_safetensors *out, rs_file *file, rs_arena *arena, rs_error *err);

/* Its rs_header_scan. */
rs_status rs_safetensors_scan(rs_file *view, rs_arena *scratch, rs_error *err);

typedef struct rs_safetensors_entry {
    rs_array array;
    const void *data; /* NULL leaves a gap */
} rs_safetensors_entry;

/* Lays a whole file out in an empty file plan, and sets each entry's offset. Wider types come
 * first, so that every tensor is aligned; otherwise the order is kept. `metadata` is key, value,
 * key, value..., then NULL. */
rs_status rs_safetensors_plan(rs_file_plan *file_plan, rs_safetensors_entry *entries, size_t count,
                              const char *const *metadata, rs_error *err);

#endif
