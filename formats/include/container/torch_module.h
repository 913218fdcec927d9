/* Planning what a PyTorch job holds: its module's state dict, and its optimizer's groups. */
#ifndef RS_CONTAINER_TORCH_MODULE_H
#define RS_CONTAINER_TORCH_MODULE_H

#include "checkpoint/format.h"
#include "container/torch_optimizer.h"
#include "family/binder.h"

typedef struct rs_torch_group {
    json_object *settings; /* all that its optimizer needs, without "params" */
    rs_indices shards;     /* may be none; in dcp, some may have no state */
    const char *kind;      /* see tensor/optimizers.h */
    size_t instance;       /* which of the job's optimizer objects has it */
} rs_torch_group;

/* A key of a module's state_dict. */
typedef struct rs_torch_weight {
    const char *name;
    size_t shard;
    bool is_alias; /* a second name for that shard */
} rs_torch_weight;

typedef struct rs_torch_plan {
    RS_ARRAY(rs_torch_weight) weights;
    RS_ARRAY(rs_torch_group) groups; /* none without optimizer state */
    const json_object *own;          /* the source's run.by_format for this format */
    const json_object *job;          /* the same from the reference: the job's settings */
    int64_t adam_step;
    bool names_members;  /* its groups list parameters by name, so one may have no state */
    bool has_fixed_muon; /* its Muon is DeepSpeed's: marked "use_muon", with few settings */
    bool lacks_fused;    /* nothing says whether the job's AdamW is fused */
} rs_torch_plan;

/* Lists the weights and plans the groups. Refuses unknown settings, and records what is lost. */
rs_status rs_torch_make_plan(rs_torch_plan *out, rs_plan *target, rs_error *err);
/* The same in two steps, for a job that holds a transformers model as it is. A writer that keeps
 * the source's optimizer skips the second. */
rs_status rs_torch_plan_weights(rs_torch_plan *out, rs_plan *target, rs_error *err);
rs_status rs_torch_plan_optimizer(rs_torch_plan *plan, rs_plan *target, rs_error *err);
/* The count of steps that a shard's state gets. */
int64_t rs_torch_step_of(const rs_torch_plan *plan, const rs_plan *target, size_t shard);
/* Gives every trained parameter an fp32 master and fp32 moments. */
rs_status rs_torch_widen_state(rs_plan *target, rs_error *err);

#endif
