/* Loading declared shards. Naming finds the parameters behind a caller's names, and a load reads
 * all that its shards need in one pass. Neither changes the source. */
#ifndef RS_ENGINE_LOAD_H
#define RS_ENGINE_LOAD_H

#include "checkpoint/plan.h"
#include "engine/local_shards.h"
#include "engine/pass.h"

/* ---- Names (load_names.c). ---- */

/* A naming is one way to read a caller's names: a layout without shards, which has the recipes of a
 * dialect with some fusion, or none for logical names. */

/* How well a naming explains the names. The ranks' fits add up. */
typedef struct rs_naming_fit {
    uint64_t names;
    uint64_t shapes;  /* of those names, how many have the right shape too */
    uint64_t meaning; /* a hash of where it puts their elements */
} rs_naming_fit;

typedef struct rs_namer {
    const rs_metadata *source;
    const rs_request *request; /* its dialect, fusion and tp count */
    rs_arena *arena;
    /* One shard for each name: the weight, if that is declared. */
    RS_ARRAY(const rs_declared_shard *) tensors;
    rs_names names;              /* of the tensors, and then their aliases */
    rs_map by_name;              /* to the index in `names` */
    RS_ARRAY(rs_layout) namings; /* the same on all ranks */
    rs_naming_fit *fits;         /* (namings) */
    const rs_layout *chosen;
    bool lacks_base; /* the source has only adapters */
    /* Made when a name is first missed. */
    rs_names unwrapped;   /* `names` without their wrappers */
    rs_map by_plain_name; /* the source's parameters, without theirs */
} rs_namer;

/* Given the first three members, lists the namings that the request allows, with their fits. */
rs_status rs_namer_measure(rs_namer *namer, const rs_declared_shards *shards, rs_error *err);
/* Takes the best fit, and refuses a tie between namings that would load different values. */
rs_status rs_namer_choose(rs_namer *namer, rs_error *err);

/* What one of a shard's names stands for. */
typedef struct rs_named {
    bool is_found;
    bool is_ignored; /* the model rebuilds it, or it is of the base of a checkpoint of adapters */
    rs_shape shape;  /* that the caller's whole tensor must have */
    rs_shard whole; /* that tensor, or the tensor-parallel rank's part of it with the shard's box */
    int axis;       /* on which that part begins at `start` */
    uint64_t start;
} rs_named;

rs_status rs_namer_find(rs_named *out, rs_namer *namer, const char *name,
                        const rs_declared_shard *shard, rs_arena *arena, rs_error *err);

/* ---- Values (load.c). ---- */

/* A box of the caller's memory, and the slot of the source that fills it. */
typedef struct rs_destination {
    rs_local_box box;
    int slot;
    _Atomic uint64_t *hash; /* if not NULL, the values are only added to this */
} rs_destination;

/* Two parameters that are one tensor to the caller, and so must have the same weights. */
typedef struct rs_tie {
    const char *names[2];
    _Atomic uint64_t hashes[2];
} rs_tie;

/* Start with a source, an arena and `.terms.lock`. Free the arena of the terms. */
typedef struct rs_loader {
    const rs_metadata *source;
    rs_arena *arena;
    RS_ARRAY(rs_destination) destinations;
    RS_ARRAY(rs_tie *) ties;
    rs_read_terms terms;
    uint64_t bytes_read;
} rs_loader;

/* The slot of a parameter that fills a caller's `slot` of that type, or -1. */
int rs_loaded_slot(const rs_param *param, int slot, rs_dtype dtype);
/* Adds a shard, which is a part of `whole` and must outlive the loader. The shapes have been
 * checked, and all parameters of `whole` have what `slot` needs. */
rs_status rs_loader_add(rs_loader *loader, const rs_declared_shard *shard, const rs_shard *whole,
                        int slot, rs_error *err);
/* Has the pass compare the weights that two names would give a shard. */
rs_status rs_loader_tie(rs_loader *loader, const rs_declared_shard *shard, const rs_shard *first,
                        const rs_shard *second, rs_error *err);
/* Fills all shards. The blocks that it reads in part are left in the loader's terms. */
rs_status rs_loader_run(rs_loader *loader, rs_read_policy policy, const rs_resources *resources,
                        rs_error *err);

#endif
