/* What all of Paddle's formats share: the job that saved a source, the files beside its tensors,
 * and the job that a target is for. */
#ifndef RS_PADDLE_SAVED_H
#define RS_PADDLE_SAVED_H

#include "checkpoint/losses.h"
#include "checkpoint/source.h"
#include "container/pickle.h"
#include "options.h"
#include "tensor/optimizers.h"

#define RS_PADDLE "paddle"
#define RS_UNIFIED "paddle-unified"
#define RS_FLEX "paddle-flex"
#define RS_PADDLE_FORMATS RS_PADDLE "," RS_UNIFIED "," RS_FLEX

#define RS_META_NAME "model_meta.json"
#define RS_STATE_NAME "trainer_state.json"
#define RS_PICKLED_STATE_NAME "trainer_state.bin"
#define RS_ARGUMENTS_NAME "training_args.bin"
#define RS_SCHEDULER_NAME "scheduler.pdparams"
#define RS_SCALER_NAME "scaler.pdparams"
#define RS_SIGNAL_PREFIX "saved_signal_"

/* Names for --drop. */
#define RS_PADDLE_CLIENT_STATE "client-state"
#define RS_PADDLE_SCHEDULER "scheduler"
#define RS_PADDLE_SCALER "scaler"
#define RS_PADDLE_EMA RS_EMA
#define RS_CLIP_HISTORY "clip-history" /* also its key in the run state */

typedef enum rs_axis {
    RS_AXIS_TP,
    RS_AXIS_PP,
    RS_AXIS_SHARD,
    RS_AXIS_MOE, /* the data-parallel ranks, which hold the experts if there are any */
    RS_AXIS_COUNT
} rs_axis;

/* What training_args.bin says of the job. Zero is unknown, and so is a degree of 1. */
typedef struct rs_paddle_job {
    int degrees[RS_AXIS_COUNT];
    int strategy; /* an rs_strategy plus 1 */
    uint64_t bucket_bytes;
    bool overlap;
    bool omits_optimizer; /* ignore_save_lr_and_optim */
    bool is_fp16;
    bool is_known; /* the file was understood */
} rs_paddle_job;

/* The format_state of a source: what its metadata has no place for. A writer takes from it all that
 * the new job does not change. */
typedef struct rs_saved {
    rs_paddle_job job;
    bool has_optimizer; /* its files exist; before the first step they hold no tensors */
    bool has_signals;
    rs_file *arguments; /* each may be NULL */
    rs_file *scheduler;
    rs_file *scaler;
    struct rs_saved_hybrid *hybrid; /* one of these three is set */
    struct rs_saved_unified *unified;
    struct rs_saved_flex *flex;
    rs_map keys[4]; /* of a unified or flex checkpoint, by its rs_set */
} rs_saved;

/* ---- trainers.c: which Trainer is meant, which a dialect's name tells. ---- */

typedef enum rs_trainer {
    RS_PADDLENLP,
    RS_FORMERS_0, /* PaddleFormers 0.x */
    RS_FORMERS_1,
} rs_trainer;

extern const char *const rs_trainer_dialects[]; /* the usual one of each */

rs_trainer rs_trainer_of_dialect(const char *dialect);
rs_trainer rs_trainer_of(const rs_metadata *metadata);
rs_trainer rs_target_trainer(const rs_plan *target);
/* NULL unless the source is in one of Paddle's formats. */
const rs_saved *rs_source_saved(const rs_plan *target);
/* The same, but NULL too if the target is for another Trainer or dialect. */
const rs_saved *rs_saved_by_same_trainer(const rs_plan *target);

/* ---- side_files.c: the scheduler, the loss scaler, and the run state as a whole. ---- */

/* Whether the source is a Trainer's checkpoint-N. It writes the weights first, so a save that was
 * cut off there can look like a model. */
bool rs_paddle_is_step_folder(const rs_source *source);
/* After the tensors are listed: refuses a Trainer's save that lacks its optimizer, its scheduler or
 * its step. `optimizer` names the file or folder that would hold the first. */
rs_status rs_paddle_check_complete(const rs_source *source, const char *optimizer, rs_error *err);
/* Sets the source's run state and format_state. */
rs_status rs_paddle_read_side_files(rs_saved **out, rs_source *source, rs_error *err);
/* Puts the scalars of a dict into the run state: under a key of by_format's "paddle", or with NULL
 * into that itself. Secrets and paths stay out, as the run state goes into files that get
 * published. */
rs_status rs_paddle_keep_scalars(rs_metadata *metadata, const char *key, const rs_py *members,
                                 rs_error *err);
/* Gives those members of a dict that JSON can hold, and whether they are all. */
rs_status rs_paddle_take_plain(json_object **out, bool *is_whole, const rs_py *dict,
                               rs_arena *arena, rs_error *err);
/* Declares a JSON object's first member that is not in a list, which ends in NULL. */
rs_status rs_paddle_declare_members(rs_metadata *metadata, const json_object *object,
                                    const char *const *known, const char *file, rs_error *err);
/* Whether Python has written all those files of reshard.json that match some patterns, which end in
 * NULL. Its pickles have frames, and ours have none. */
rs_status rs_paddle_is_saved_over(bool *out, rs_source *source, const char *const *patterns,
                                  rs_error *err);
/* rs_bind for a source. A Paddle job does not pad its vocabulary, so rows beyond its own config's
 * are trained. Only a --config in its place can say that they are padding. */
rs_status rs_paddle_bind(rs_source *source, rs_stored_tensors *stored_tensors, rs_error *err);
/* The type of weights that are stored only as masters. */
rs_dtype rs_paddle_weight_dtype(const rs_metadata *metadata);
/* Whether an array is adamw_mini's second moment: one number for a stored tensor. */
static inline bool rs_paddle_is_mini(int slot, const rs_shape *stored, const rs_shape *whole) {
    return slot == RS_MOMENT2 && stored->ndim <= 1 && rs_shape_elements(stored) == 1 &&
           rs_shape_elements(whole) > 1;
}
rs_status rs_paddle_add_mini(rs_source *source, const rs_stored_array *stored, rs_error *err);
/* Refuses state that is not Adam's by its shape, and so is no sign of damage. */
rs_status rs_paddle_check_state_shape(const rs_metadata *metadata, int slot, const rs_array *stored,
                                      const rs_shape *whole, const char *path, rs_error *err);
/* Reports the parameters that a trained source has no optimizer state for. */
rs_status rs_paddle_note_frozen(rs_source *source, rs_error *err);

/* Whether a job resumes from the target. If not, it has only weights. */
bool rs_paddle_resumes(const rs_plan *target);
/* Gives a target from another framework its beta powers and its scheduler. */
rs_status rs_paddle_complete_state(rs_plan *target, rs_error *err);
/* Reports as lost the source's state of that name, which is in files that we only copy. */
rs_status rs_paddle_lose_files(rs_plan *target, const char *name, const char *why, rs_error *err);
rs_status rs_paddle_copy_file(rs_plan *target, const char *name, rs_file *file, rs_error *err);
rs_status rs_paddle_plan_side_files(rs_plan *target, rs_error *err);

/* ---- trainer_state.c ---- */

rs_status rs_paddle_read_state(rs_source *source, rs_arena *scratch, rs_error *err);
rs_status rs_paddle_plan_state(rs_plan *target, rs_error *err);
/* A Trainer counts the steps that fp16 made its optimizer skip, and finds its data by that count.
 * So that count becomes the step, once the beta powers and the scheduler have the optimizer's. */
rs_status rs_paddle_adopt_loop_step(rs_plan *target, rs_error *err);

/* ---- job_request.c: the hooks for --args. ---- */

bool rs_paddle_is_job(const rs_job_reader *reader);
rs_status rs_paddle_read_job(rs_job_reader *base);

/* ---- resume.c: the arguments of the new job. ---- */

/* Members of two open JSON objects, by the Trainer's names. */
typedef struct rs_flags {
    rs_plan *target;
    rs_trainer trainer;
    rs_topology job;        /* a degree of 0 is the user's choice */
    bool knows_strategy;    /* of the job's sharding */
    rs_json_writer given;   /* on the command line */
    rs_json_writer implied; /* by leaving them out */
} rs_flags;

/* Starts with the degrees, the type and the fusion. A format then adds flags of its own. */
rs_status rs_flags_begin(rs_flags *out, rs_plan *target, rs_error *err);
/* Adds a word to an argument that lists options, or takes it out. The source's others stay. */
rs_status rs_flags_set_word(rs_flags *flags, const char *name, const char *word, bool is_on,
                            rs_error *err);
/* Adds the batch, sets how the target is resumed, and drafts all files beside its tensors. */
rs_status rs_flags_finish(rs_flags *flags, rs_error *err);

/* batch.c: adds the flags that keep the run's global batch, or says what the user must set. */
rs_status rs_flags_keep_batch(rs_flags *flags, rs_error *err);

/* ---- adaptive_clip.c ---- */

#define RS_CLIP_IN_SCHEDULER "adaptive_norm"

/* Makes the source's files of that state travel unread. `doubt` says why, after "it". */
rs_status rs_clip_attach(rs_source *source, const char *doubt, rs_error *err);
/* Plans a file for each rank of the job, unless the state goes into the scheduler. */
rs_status rs_clip_plan(rs_flags *flags, rs_error *err);

/* ---- arguments.c ---- */

#define RS_MICRO_BATCH_NAME "per_device_train_batch_size"
#define RS_ACCUMULATION_NAME "gradient_accumulation_steps"

/* By axis: the names of PaddleNLP and PaddleFormers 0.x, and those of PaddleFormers 1.x. */
extern const char *const rs_degree_names[RS_AXIS_COUNT][2];

rs_status rs_paddle_read_arguments(rs_saved *saved, rs_source *source, rs_arena *scratch,
                                   rs_error *err);
/* For a probe: whether training_args.bin is that of a Paddle job which saves its optimizer. */
bool rs_paddle_job_saves_optimizer(const rs_source *source);
/* A scalar argument of the job that began the run, or NULL. */
const json_object *rs_paddle_argument(const rs_metadata *metadata, const char *name);
#define RS_EXPERT_DEGREE "expert_model_parallel_size" /* an argument of PaddleFormers 1.x */
/* Plans the source's file, with new values for those of `changes` that it has. */
rs_status rs_paddle_plan_arguments(rs_plan *target, const json_object *changes, rs_arena *scratch,
                                   rs_error *err);

#endif
