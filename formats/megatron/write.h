/* Writing a Megatron checkpoint. write_stacks.c lays out the tensors. The rest is the source's own
 * if Megatron saved it (restore.c), and otherwise new (compose.c). */
#ifndef RS_MEGATRON_WRITE_H
#define RS_MEGATRON_WRITE_H

#include "megatron.h"

/* How Megatron's arguments place layers on the pipeline. All zeros give even stages. */
typedef struct rs_megatron_stages {
    int64_t first; /* layers on the first stage, or 0 if it has as many as the others */
    int64_t last;
    bool counts_embedding; /* as a layer */
    bool counts_loss;
} rs_megatron_stages;

typedef struct rs_megatron_writer {
    rs_plan *target;
    const json_object *index; /* of what the reader kept, or NULL */
    rs_torch_archive common;  /* the kept common state; its root is NULL without one */
    rs_topology before;       /* of the job that saved that */
    rs_topology job;
    int expert_tp;               /* of the new job, or 0 if the model has no experts */
    bool has_expert_optimizer;   /* the second of a chain */
    bool has_expert_biases;      /* so that optimizer has a group without weight decay too */
    uint64_t layers;             /* 0 if they are unknown */
    rs_megatron_stages stages;   /* of the new job, if pp or vpp changes */
    int64_t vocabulary_multiple; /* make_vocab_size_divisible_by */
    uint64_t vocabulary_rows;    /* 0 without a family */
    bool is_distributed;         /* the optimizer */
    bool prefixes_chain;         /* its keys start with the optimizer's number */
    bool is_model_space;         /* its layout is fully_sharded_model_space, for Core before 0.14 */
    const json_object *fsdp;     /* the kept keys if fsdp_dtensor is written, or else NULL */
    const rs_py *job_groups;     /* the param_groups of --like, if those keys are its own */
    bool has_muon;               /* beside Adam */
    bool is_bridge;     /* the job is Megatron-Bridge's, which has run_config.yaml and no args */
    rs_torch_plan plan; /* only without a kept common state */
    int64_t iteration;
    const char *folder;                  /* of the iteration, without a slash */
    struct rs_megatron_stacker *stacker; /* NULL for fsdp_dtensor */
    rs_dcp_writer dcp;
    rs_arena *scratch;
    rs_error *err;
} rs_megatron_writer;

static inline const char *rs_megatron_sharding_type(const rs_megatron_writer *w) {
    return w->is_model_space ? RS_MEGATRON_MODEL_SPACE : RS_MEGATRON_RESHARDABLE;
}

/* Adds a file to the iteration's folder. */
rs_status rs_megatron_add_file(size_t *file, rs_megatron_writer *w, const char *name);
/* Adds a sharded object that holds None. */
rs_status rs_megatron_put_none(rs_megatron_writer *w, const char *key);
/* A count in Megatron's own part of the metadata's run state, or 0. */
int64_t rs_megatron_own_count(const rs_metadata *metadata, const char *key);

/* ---- job.c: what the new degrees ask of the job. ---- */

/* Appends a setting to the report's command: as Megatron-LM's flag, or as Megatron-Bridge's
 * override. Either name may be NULL if that job needs none. The second is for a switch. */
void rs_megatron_ask(rs_megatron_writer *w, const char *flag, const char *override, double value);
void rs_megatron_ask_switch(rs_megatron_writer *w, const char *flag, const char *override);
/* Sets the experts' TP degree, and whether they have an optimizer of their own. */
void rs_megatron_place_experts(rs_megatron_writer *w);
/* Chooses the stages for a new pp or vpp, and appends their flags. `settings` are the old job's
 * arguments, or NULL. */
rs_status rs_megatron_place_layers(rs_megatron_writer *w, const rs_py *settings);
/* Appends the flags that keep a global batch, which is 0 if unknown, on the new ranks. */
rs_status rs_megatron_keep_batch(rs_megatron_writer *w, int64_t batch);

/* Begins the report's command. */
rs_status rs_megatron_report_flags(rs_megatron_writer *w);
/* Notes what the job needs that no flag says. */
rs_status rs_megatron_report_needs(rs_megatron_writer *w);

/* ---- write_stacks.c ---- */

/* Joins the shards into torch_dist's tensors, and sets w->layers. */
rs_status rs_megatron_plan_stacks(rs_megatron_writer *w, const rs_recipes *recipes);
/* Gives their chunks to that many files in turn. */
rs_status rs_megatron_put_stacks(rs_megatron_writer *w, int files);

/* ---- fsdp_write.c ---- */

/* Sets w->fsdp, if the source or the reference has a job's keys, and that job has a place for
 * all of the source's state. */
rs_status rs_megatron_choose_fsdp(rs_megatron_writer *w);
rs_status rs_megatron_put_fsdp_tensors(rs_megatron_writer *w);
/* Writes the common state, with a copy of its group for each parameter. */
rs_status rs_megatron_put_fsdp_common(rs_megatron_writer *w);

/* ---- restore.c and compose.c ---- */

/* Sets the index, and the common state with its topology, if the source has them. */
rs_status rs_megatron_open_kept(rs_megatron_writer *w);
/* The file of that name that the reader kept, or NULL. */
const rs_attachment *rs_megatron_kept(const rs_megatron_writer *w, const char *name);

/* The plan functions set the iteration and the optimizer's form. The write functions lay out the
 * common state and the files beside it, and append to the flags of the job. */
rs_status rs_megatron_plan_restored(rs_megatron_writer *w);
rs_status rs_megatron_write_restored(rs_megatron_writer *w);
rs_status rs_megatron_plan_composed(rs_megatron_writer *w);
rs_status rs_megatron_write_composed(rs_megatron_writer *w);
/* Makes train_state.pt from the run state, if that counts samples. */
rs_status rs_megatron_write_train_state(rs_megatron_writer *w);
/* For a composed checkpoint: the reference's run_config.yaml, with the new degrees. */
rs_status rs_megatron_write_run_config(rs_megatron_writer *w);

#endif
