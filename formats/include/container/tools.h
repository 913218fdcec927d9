/* Tools that run the training loop, and save its state beside the model and the optimizer. That
 * state is the same in each of a tool's layouts, whichever format holds the tensors. A tool's name
 * is the subformat of its checkpoints, and declared state lists the tools that resume from it. */
#ifndef RS_CONTAINER_TOOLS_H
#define RS_CONTAINER_TOOLS_H

#include "container/torch_module.h"

#define RS_TRAINER "Trainer"
#define RS_LIGHTNING "Lightning"
#define RS_TORCHTITAN "torchtitan"
/* Those that get a schedule's state made from the step and the groups' rates. */
#define RS_SCHEDULE_MAKERS RS_TRAINER "," RS_LIGHTNING "," RS_TORCHTITAN ",verl"

#define RS_TRAINER_STATE "trainer_state.json"
#define RS_LIGHTNING_VERSION "pytorch-lightning_version"

/* The hooks write the source's own state, or else make it from the step and `plan`'s groups. */
typedef struct rs_tool {
    const char *name;
    const char *resume;   /* the call that resumes, up to its last argument, which is the path */
    const char *zero_tag; /* the folder that it needs under DeepSpeed; NULL for global_step<N> */
    /* Optional: plans files of its own, before the attachments are chosen. */
    rs_status (*plan_files)(rs_plan *target, const rs_torch_plan *plan, rs_error *err);
    /* Optional: appends keys and values to the open dict at the top of an archive. */
    rs_status (*put_entries)(rs_torch_writer *out, const rs_torch_plan *plan, rs_error *err);
} rs_tool;

extern const rs_tool rs_tool_trainer;
extern const rs_tool rs_tool_lightning;

/* The tool whose state a checkpoint has, also in one of our own formats; or NULL. */
rs_status rs_tool_find(const rs_tool **out, const rs_metadata *metadata, rs_arena *scratch,
                       rs_error *err);
void rs_tool_say_resume(const rs_tool *tool, rs_plan *target);

/* ---- Reading, once the optimizer's step is known. ---- */

/* Does nothing unless transformers' Trainer saved the folder. `formats` lists, each with a comma
 * after it, those that carry scheduler.pt even for another job. */
rs_status rs_trainer_read(rs_source *source, const char *formats, rs_arena *scratch, rs_error *err);
/* The fields of transformers' trainer_state.json, or NULL. */
rs_status rs_trainer_state(json_object **out, const rs_metadata *metadata, rs_arena *scratch,
                           rs_error *err);
/* Takes the loop's state from the top of an archive that lives as long as the metadata. */
rs_status rs_lightning_read(rs_source *source, const rs_torch_archive *archive,
                            bool (*is_of_loop)(const char *key), const char *formats,
                            rs_error *err);
bool rs_lightning_has_state(const rs_metadata *metadata);

/* ---- The state dict of a learning rate's schedule. ---- */

/* Whether it holds only settings and its position at `step`, so that it can be made again. */
bool rs_schedule_is_position(const rs_py *state, int64_t step);
/* The same for one of its entries. */
bool rs_schedule_entry_is_position(const char *key, const rs_py *value, int64_t step);
/* Appends that of a PyTorch scheduler at the target's step. `for_engine` adds DeepSpeed's count. */
rs_status rs_schedule_put(rs_text *pickle, const rs_plan *target, const rs_torch_plan *plan,
                          bool for_engine, rs_error *err);

#endif
