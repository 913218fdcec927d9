/* What a file beside the tensors is, as its name tells. Each format declares the names that its
 * framework uses; the core adds only those that are common to all. */
#ifndef RS_CHECKPOINT_FILE_NAMES_H
#define RS_CHECKPOINT_FILE_NAMES_H

#include <stdbool.h>

typedef enum rs_file_role {
    /* Kinds of attachments. The first one that a name matches counts. */
    RS_FILE_LOG,       /* hidden files, logs and results */
    RS_FILE_JOB_STATE, /* a job's arguments and progress */
    RS_FILE_MODEL,     /* what the model needs: a tokenizer, a processor, code */
    RS_FILE_RANDOM_STATE,
    RS_FILE_ADAPTER_CONFIG,
    RS_FILE_TEXT, /* a user's scripts and notes, whatever else their names suggest */
    RS_FILE_ADAPTERS,
    RS_FILE_EMA,
    RS_FILE_OPTIMIZER,
    RS_FILE_SCHEDULER,
    RS_FILE_SCALER,
    RS_FILE_DATALOADER,
    RS_FILE_LOOP_STATE,
    RS_FILE_WEIGHTS, /* another copy of them */
    RS_FILE_KIND_COUNT,

    /* Properties that a name may have beside its kind. */
    RS_FILE_STEP_FOLDER = RS_FILE_KIND_COUNT, /* holds the save of one step */
    RS_FILE_POINTER,                          /* names the current step's folder */
    RS_FILE_TENSORS,      /* a reader that skips the optimizer may leave it unopened */
    RS_FILE_MARK_OF_SAVE, /* shows that its folder is a checkpoint */
    RS_FILE_ROLE_COUNT,
} rs_file_role;

/* What the Trainers of several frameworks write at every save, for a format's `saved_along`. */
#define RS_TRAINER_FILES                                                                           \
    "generation_config.json trainer_state.json trainer_state.bin training_args.bin rng_state.pth " \
    "rng_state_[0-9]*.pth scheduler.pt scaler.pt "

struct rs_format;

/* Whether the last component of a name has the role. A folder may mix the files of several
 * frameworks, so all of `formats`, which ends with NULL, are asked. */
bool rs_file_has_role(const struct rs_format *const *formats, const char *name, rs_file_role role);

#endif
