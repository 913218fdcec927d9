/* A job's nested state dict, flattened as DCP flattens it: one entry for each tensor and for each
 * other value. DCP folders, torch.save files and safetensors all yield such entries, so a reader
 * of the tree need not know which of them a job used. */
#ifndef RS_CONTAINER_STATE_TREE_H
#define RS_CONTAINER_STATE_TREE_H

#include "container/torch_save.h"

#define RS_DEEPEST_PATH 16 /* in a torch.save file; deeper containers stay one value */

/* Where a box of a tensor, or a whole other value, is stored. */
typedef struct rs_state_chunk {
    uint64_t origin[RS_MAX_DIMS];
    size_t file;
    rs_gap range;                    /* in DCP: of the archive that holds only this chunk */
    const rs_torch_archive *archive; /* in a torch.save file: that file, and the value in it */
    rs_py *value;
    const rs_torch_tensor *tensor;  /* where it is known without opening an archive; else NULL */
    struct rs_chunk_header *header; /* in DCP, once it is read */
} rs_state_chunk;

typedef struct rs_state_entry {
    const char *key;     /* the parts of its path, with dots between */
    const rs_py *path;   /* in the nested state dict, or NULL */
    const rs_py *record; /* what DCP's metadata says of it, or NULL */
    bool is_tensor;
    rs_dtype dtype; /* RS_NO_DTYPE if it is not supported */
    rs_shape shape;
    RS_ARRAY(rs_state_chunk) chunks; /* one for an item */
    size_t part;                     /* which of the tree's containers holds it */
} rs_state_entry;

typedef struct rs_state_tree {
    rs_metadata *metadata;
    const char *path; /* of the file that lists the first entries, for messages */
    RS_ARRAY(rs_state_entry) entries;
    rs_map by_key;
    size_t part;            /* of the entries that are added next */
    bool has_old_classes;   /* DCP's of PyTorch 2.2 and earlier, which cannot load the later ones */
    rs_arena *header_arena; /* for the headers of DCP's chunks */
    bool skips_like_chunks; /* takes chunks of equal sizes to have equal headers, unread */
} rs_state_tree;

/* ---- Adding containers. `mount` is the key that their entries go under, or NULL. ---- */

/* Refuses a key that the tree has already. */
rs_status rs_state_add(rs_state_tree *tree, rs_state_entry entry, rs_arena *scratch, rs_error *err);
/* Adds the values of a torch.save file, which must outlive the tree. A dict or list is opened only
 * if it holds a tensor or an optimizer, whose "param_groups" stay one value. `is_wanted` chooses
 * among the keys at the top, and may be NULL. */
rs_status rs_state_add_archive(rs_state_tree *tree, const rs_torch_archive *archive,
                               const char *mount, bool (*is_wanted)(const char *key),
                               rs_arena *scratch, rs_error *err);
/* Adds the tensors of STEM.safetensors, or of the files that its index lists. */
rs_status rs_state_add_safetensors(rs_state_tree *tree, rs_source *source, const char *stem,
                                   const char *mount, rs_arena *scratch, rs_error *err);

/* ---- Reading entries. ---- */

/* NULL if there is none. */
rs_state_entry *rs_state_find(const rs_state_tree *tree, const char *key);
/* Opens an item, or a tensor that has one chunk, as the root of an archive. */
rs_status rs_state_open(rs_torch_archive *out, const rs_state_tree *tree,
                        const rs_state_entry *entry, rs_arena *scratch, rs_error *err);
/* Tells where a chunk's elements lie. */
rs_status rs_state_tensor(rs_torch_tensor *out, const rs_state_tree *tree,
                          const rs_state_entry *entry, const rs_state_chunk *chunk, rs_error *err);

#endif
