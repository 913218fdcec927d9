/* A profile says where one tool keeps the parts of its state tree. A reader takes the first profile
 * that fits the source, and a writer that of --like or of the source. A new tool needs a row in
 * profiles.c, and an rs_tool only if it has state that must be made for another tool's run. */
#ifndef RS_PYTORCH_PROFILES_H
#define RS_PYTORCH_PROFILES_H

#include "container/state_writer.h"

/* The formats that share these profiles, by their containers. */
#define RS_DCP_FORMAT "dcp"
#define RS_TORCH_FORMAT "torch"           /* a folder with torch.save files */
#define RS_TORCH_FILE_FORMAT "torch-file" /* one such file */

#define RS_VERL_FORMAT "verl" /* a torch.save file for each rank */
/* It takes the place of the format's default for adapters without their base model. */
#define RS_PEFT_PROFILE "trainer-peft"

#define RS_MOST_PARTS 3

enum {
    RS_PART_MODEL = 1 << 0,
    RS_PART_OPTIMIZER = 1 << 1, /* a part without the model may be absent */
    RS_PART_REST = 1 << 2,      /* the job's other entries */
    RS_PART_LOOP = 1 << 3,      /* the tool's own entries, which are not in the tree */
    RS_PART_TREE = RS_PART_MODEL | RS_PART_OPTIMIZER | RS_PART_REST,
};

/* One container of a checkpoint. */
typedef struct rs_tree_part {
    rs_container container;
    const char *name;  /* of its file, stem or subfolder; NULL for the checkpoint itself */
    const char *mount; /* the key that its entries go under in the tree, or NULL */
    unsigned holds;
} rs_tree_part;

typedef struct rs_profile {
    const char *name; /* as the run state records it */
    const char *format;
    const char *marks;    /* patterns that each match a name in the folder; may be NULL */
    const char *loop_key; /* a key at the top of the part that holds the loop; may be NULL */
    /* Patterns that each match a key of the tree; may be NULL. They are tried once the tree is
     * read, so the next profile that fits without them must have the same parts. */
    const char *keys;
    rs_tree_part parts[RS_MOST_PARTS];
    const char *model; /* the roots, as the starts of their keys; NULL to find them from the keys */
    const char *optimizer;
    bool is_by_position; /* its optimizer numbers the parameters, unless a save shows otherwise */
    bool is_default;     /* for a target of its format that has no checkpoint to follow */
    const rs_tool *tool; /* may be NULL */
} rs_profile;

extern const rs_tool rs_tool_torchtitan;

/* The first profile of a format that fits a source, or NULL. `tree` may be NULL. */
rs_status rs_profile_find(const rs_profile **out, const rs_source *source, const char *format,
                          const rs_state_tree *tree, rs_error *err);
/* The profile of that name, which may be NULL, or else the format's default. */
const rs_profile *rs_profile_named(const char *format, const char *name);
/* The index of the first part that holds any of these, or RS_NONE. */
size_t rs_profile_part(const rs_profile *profile, unsigned holds);

/* The container of that part, which the profile must have. */
static inline rs_container rs_profile_container(const rs_profile *profile, unsigned holds) {
    return profile->parts[rs_profile_part(profile, holds)].container;
}

#endif
