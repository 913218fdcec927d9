/* A checkpoint that is open through the library, and what its report says. */
#ifndef RS_TRAIN_CHECKPOINT_OPENED_H
#define RS_TRAIN_CHECKPOINT_OPENED_H

#include "reshard.h"
#include "tensor/layout.h"
#include "tensor/run_state.h"

/* State beside the tensors. */
typedef struct rs_other_state {
    const char *name; /* the word for --drop */
    const char *what;
    bool is_of_model;
} rs_other_state;

/* A file that travels with the checkpoint. */
typedef struct rs_attached_file {
    const char *name;
    uint64_t size;
    bool is_of_model;
} rs_attached_file;

typedef struct rs_opened {
    rs_checkpoint *checkpoint;
    const char *path; /* for a run's folder, that of the save in it */
    const char *format;
    const char *dialect; /* or NULL */
    rs_topology topology;
    rs_variant variant;
    rs_model model; /* names, shapes, types, scalars and the config */
    rs_run_state run;
    RS_ARRAY(rs_other_state) other_states;
    RS_ARRAY(rs_attached_file) files;
    rs_names notes;
} rs_opened;

/* The arena owns the result. `config` is for a checkpoint without one, and may be NULL. Unless it
 * `needs_optimizer`, that may be absent or damaged. */
rs_status rs_open_checkpoint(rs_opened **out, const char *path, const json_object *config,
                             bool needs_optimizer, rs_arena *arena, rs_error *err);

/* Options that the arena owns, from names and values in turn, which end with NULL. */
rs_status rs_make_options(rs_options **out, const char *const *words, rs_arena *arena,
                          rs_error *err);
/* A report's JSON, which the arena owns. */
rs_status rs_parse_report(json_object **out, const rs_report *report, rs_arena *arena,
                          rs_error *err);

#endif
