/* The `megatron` format: what Megatron-LM's save_checkpoint writes.
 *
 * Views are whole tensors under one name for each layer and expert, which the family's dialect
 * gives. Stacking, local numbers and the cuts of tensor parallelism belong to the files. */
#ifndef RS_TORCH_MEGATRON_H
#define RS_TORCH_MEGATRON_H

#include "dcp.h"
#include "layout/family.h"

#define RS_MEGATRON "megatron"
#define RS_MEGATRON_POINTER "latest_checkpointed_iteration.txt"
#define RS_MEGATRON_LAYERS "decoder.layers."
#define RS_MEGATRON_EXPERTS ".experts.local_experts."
#define RS_MEGATRON_STACKED_EXPERTS ".experts.experts."
/* The norm before experts has the second name under Transformer Engine, and the first without. */
#define RS_MEGATRON_MLP_NORM "mlp.linear_fc1.layer_norm_"
#define RS_MEGATRON_OWN_MLP_NORM "pre_mlp_layernorm."
#define RS_MEGATRON_EMBEDDING "embedding.word_embeddings.weight"
#define RS_MEGATRON_HEAD "output_layer.weight"

/* The keys of the master and the moments, which are three slots in a row. */
#define RS_MEGATRON_KINDS 3
static const char *const rs_megatron_kinds[RS_MEGATRON_KINDS] = {"param", "exp_avg", "exp_avg_sq"};

/* Megatron's rule for weight decay, which makes its two parameter groups. */
static inline bool rs_megatron_decays(const rs_view *view) {
    return view->shape.ndim > 1;
}

/* How tensor parallelism cuts a view. */
typedef struct rs_megatron_cut {
    int axis;   /* or -1 */
    int halves; /* 2 where each rank has its part of the gate, then of the up projection */
} rs_megatron_cut;

static inline rs_megatron_cut rs_megatron_cut_of(const rs_recipes *recipes, const rs_view *view) {
    size_t index = rs_map_get(&recipes->by_name, view->name);
    if (index == RS_NONE)
        return (rs_megatron_cut){-1, 1};
    const rs_recipe *recipe = &recipes->list.items[index];
    return (rs_megatron_cut){recipe->split,
                             strstr(view->name, "linear_fc1") ? recipe->part_count : 1};
}

typedef struct rs_megatron_reader {
    rs_catalog *catalog;
    rs_step_folder folder;
    rs_torch_archive common;
    const rs_py *state; /* in `common`: the arguments, the iteration and the optimizer's settings */
    const rs_py *args;  /* or NULL */
    rs_topology job;    /* from the arguments */
    rs_sightings sightings;
    rs_map sighted;
    rs_recipes recipes; /* empty without a family */
    rs_torch_placer placer;
    int64_t step;
    bool has_groups;
    rs_arena *scratch;
    rs_error *err;
} rs_megatron_reader;

/* ---- megatron_args.c ---- */

/* An argument, or `otherwise` if it is absent or None. */
int64_t rs_megatron_integer(const rs_megatron_reader *r, const char *key, int64_t otherwise);
bool rs_megatron_flag(const rs_megatron_reader *r, const char *key);
/* Sets the job's topology, and the model's config unless there is one. */
rs_status rs_megatron_read_args(rs_megatron_reader *r);
/* Adds a sighting, unless it has been seen. `shape` is NULL if it is unknown. */
rs_status rs_megatron_sight(rs_megatron_reader *r, const char *name, const rs_shape *shape,
                            const char *path);
rs_status rs_megatron_bind(rs_megatron_reader *r);
rs_status rs_megatron_view(size_t *view, const rs_megatron_reader *r, const char *name);
/* Takes the step and the settings from an optimizer's state_dict, once its state is recorded. */
rs_status rs_megatron_read_groups(rs_megatron_reader *r, const rs_torch_archive *archive,
                                  const rs_py *optimizer);
rs_status rs_megatron_read_run(rs_megatron_reader *r);

/* ---- megatron_buckets.c: state that is flat, and cut as one rank has it. ---- */

typedef struct rs_megatron_rank {
    int tp;
    int pp;
    RS_ARRAY(rs_indices) chunks; /* of the pipeline: each one's views, in order of registration */
} rs_megatron_rank;

/* Under expert parallelism the experts have a second optimizer. */
static inline int rs_megatron_optimizers(const rs_megatron_reader *r) {
    return r->job.ep > 1 ? 2 : 1;
}

/* Those of a rank's views that one of its optimizers has. */
rs_status rs_megatron_select(rs_indices *out, const rs_megatron_reader *r, const rs_indices *views,
                             int optimizer, rs_arena *arena);
rs_status rs_megatron_local_shape(rs_shape *out, const rs_megatron_reader *r, size_t view);
/* Records `count` elements of a dense tensor, from `at` on, as a rank's part of a view from
 * `begin` on. */
rs_status rs_megatron_place_local(rs_megatron_reader *r, int tp_rank, size_t view, int slot,
                                  const rs_torch_tensor *tensor, uint64_t at, uint64_t begin,
                                  uint64_t count);
rs_status rs_megatron_read_buckets(rs_megatron_reader *r, const rs_dcp *dcp);
/* Reads what distrib_optim.pt has of one optimizer. */
rs_status rs_megatron_read_joined(rs_megatron_reader *r, const rs_megatron_rank *rank,
                                  const rs_torch_archive *archive, const rs_py *buffers);
/* Compares a few elements of each weight with its rounded master. */
rs_status rs_megatron_check_masters(rs_megatron_reader *r);

rs_status rs_megatron_read_legacy(rs_megatron_reader *r);
rs_status rs_megatron_draft(rs_target *target, rs_error *err);

#endif
