/* What the files of the state tree's writer share. write.c has the order of its steps. */
#ifndef RS_PYTORCH_WRITER_H
#define RS_PYTORCH_WRITER_H

#include "tree.h"

typedef struct rs_tree_writer {
    rs_plan *target;
    rs_torch_plan plan;
    const rs_profile *profile;
    const rs_tool *tool; /* the profile's, if the target gets its state; else NULL */
    rs_state_writer parts[RS_MOST_PARTS]; /* each without a container until it gets an entry */
    rs_state_writer *out;                 /* the part of the latest key */
    const json_object *tree;              /* the source's, or NULL */
    const json_object *job;               /* the reference's, or failing that the source's */
    const rs_kept_tree *kept;             /* what the source has of that tree, or NULL */
    rs_state_cursor cursor;
    int64_t *numbers; /* by shard, if a new optimizer numbers its parameters; else NULL */
    bool keeps_tree;
    bool has_state;    /* of an optimizer, in a new tree */
    size_t *shards;    /* by parameter: the shard that starts with it, or RS_NONE */
    const char *model; /* the start of its keys: "model.", or "" */
    const char *optimizer;
    const char *average; /* NULL if the target has none */
    size_t model_dict;   /* how much of each root is the path of a dict; the rest starts its keys */
    size_t average_dict;
    rs_map written; /* keys */
    rs_arena *scratch;
    rs_error *err;
} rs_tree_writer;

static inline const char *string_of(const json_object *object, const char *key,
                                    const char *otherwise) {
    const char *string = rs_json_string(rs_json_get(object, key));
    return string ? string : otherwise;
}

static inline bool job_is(const rs_tree_writer *w, const char *trait) {
    return rs_json_is_true(rs_json_get(w->job, trait));
}

/* ---- write_entries.c ---- */

/* The parts of a key below its root. Those that are NULL or negative are left out. */
typedef struct rs_key_path {
    const char *section;
    int64_t number;
    const char *name;
    const char *leaf;
} rs_key_path;

bool rs_tree_has_source_profile(const rs_tree_writer *w);
/* Makes a part w->out, and begins it if it has no entry yet. */
rs_status rs_tree_enter_part(rs_tree_writer *w, size_t index);
/* Each of these three begins an entry, whose value is then put into w->out. */
rs_status rs_tree_name_entry(rs_tree_writer *w, size_t part, const char *key,
                             const json_object *path);
rs_status rs_tree_make_key(const char **out, rs_tree_writer *w, const char *root, rs_key_path at);
rs_status rs_tree_keep_key(const char **out, rs_tree_writer *w, rs_json_member entry,
                           const char *root, size_t part);
rs_status rs_tree_put_tensor(rs_tree_writer *w, size_t shard, int slot);

/* ---- write_kept.c ---- */

/* Sets w->keeps_tree and w->shards. */
rs_status rs_tree_check_kept(rs_tree_writer *w);
rs_status rs_tree_put_kept(rs_tree_writer *w);
rs_status rs_tree_put_others(rs_tree_writer *w);
bool rs_tree_keeps_state(const rs_plan *target, const char *name);

/* ---- write_new.c ---- */

rs_status rs_tree_put_new(rs_tree_writer *w);

/* ---- write_report.c ---- */

rs_status rs_tree_report(rs_tree_writer *w);

#endif
