/* A checkpoint on disk while a reader builds its metadata. */
#ifndef RS_CHECKPOINT_SOURCE_H
#define RS_CHECKPOINT_SOURCE_H

#include "checkpoint/options.h"
#include "family/binder.h"
#include "store/folder.h"
#include "tensor/metadata.h"

typedef struct rs_open_options {
    const char *config_path;      /* replaces the checkpoint's own config, or NULL */
    const char *rules_path;       /* replaces the built-in family, or NULL */
    json_object *fallback_config; /* for a checkpoint that has none, or NULL */
    rs_names further_folders;   /* with files of the same checkpoint, as from other nodes' disks */
    rs_faults *faults;          /* takes the faults that need not end the reading, or NULL */
    bool wants_weights_only;    /* so the optimizer state may be absent or damaged */
    bool prefers_final_weights; /* of a run folder, to its newest checkpoint */
    bool is_for_export; /* the target holds only weights, so a run's final ones are preferred too */
    bool needs_adapters;     /* so a run's final weights do not count if they have none */
    bool may_skip_optimizer; /* if it is valid, but not understood */
    /* Set by the registry for a second reading: the reader looks at nothing of the optimizer, but
     * for masters. It must read those that are the only source of their weights. */
    bool skips_optimizer;
    bool is_own_output;  /* so it may lie in DST.partial */
    bool ignores_family; /* so each stored tensor is a parameter */
    bool lacks_base;     /* it is known to hold only adapters and what was trained with them */
    bool has_own_head;   /* PEFT's folder is known to hold a head apart from its embedding */
    bool is_like; /* it is given as --like, so a choice meant for the source may not fit it */
    bool replaces_own_config; /* that does not fit the tensors, so --config may have other sizes */
    /* For a conversion that may stay in its format: if the checkpoint is in `target_format`, or
     * that is NULL, the tensors that its rules drop are kept. */
    bool keeps_dropped;
    const char *target_format;
    bool trusts_replicas;
    bool reads_no_tensors; /* as for inspect, --dry-run and --like */
    bool only_lists_files; /* so a reader need not check that each file holds its own rank's part */
    rs_notes *notes;       /* is set to what the reading has to tell the user; may be NULL */
    rs_given_options format_options;
    bool shares_options; /* with a second checkpoint, so the caller refuses foreign ones */
} rs_open_options;

static inline bool rs_wants_final_weights(const rs_open_options *options) {
    return options->prefers_final_weights || options->is_for_export;
}

/* The policy for reading the tensors of a checkpoint that was opened with these options. */
static inline rs_read_policy rs_open_policy(const rs_open_options *options) {
    return (rs_read_policy){.faults = options->faults, .trusts_replicas = options->trusts_replicas};
}

/* Whether a DCP checkpoint has too many chunks for all their headers to be read. Nothing that reads
 * tensors goes without a header. */
static inline bool rs_skips_chunk_headers(const rs_open_options *options, uint64_t chunks) {
    return options->reads_no_tensors && chunks > 16384;
}

typedef struct rs_source {
    rs_metadata *metadata;
    rs_notes notes;
    rs_disk *disk;
    const rs_open_options *options;
    const struct rs_format *const *formats; /* all that exist; ends with NULL */
    const void *format_options;             /* the format's own, as its table fills them */
    const char *folder;    /* the checkpoint, or the folder that a one-file checkpoint is in */
    rs_file *file;         /* a one-file checkpoint, first in metadata->files; else NULL */
    char head[16];         /* its first bytes, then zeros */
    rs_names names;        /* in the checkpoint's folders, sorted; none for one file */
    json_object *manifest; /* its reshard.json, or NULL */
    const json_object *attachments; /* what its description says of them, or NULL */
    rs_map opened;                  /* name to index in the metadata's files */
    rs_map used;                    /* files and folders that the metadata accounts for */
    rs_map entered;                 /* subfolders with files that the reader uses */
    rs_map damaged; /* name to index in `damage`, for files that matter only if they are opened */
    rs_names damage;
    rs_map unchecked; /* name to true, for a file whose framing is checked when it is opened */
    struct rs_read_ahead *ahead; /* see checkpoint/read_ahead.h; may be NULL */
    bool has_unfit_config;       /* the reading failed only because of the checkpoint's config */
    rs_error *probe_failure; /* for a probe's calls, so that a failing disk is not taken for a no */
} rs_source;

/* The functions of the same names in tensor/metadata.h and family/binder.h, for a source. */

static inline rs_status rs_source_add(rs_source *source, const rs_stored_array *stored,
                                      uint64_t begin, rs_error *err) {
    return rs_metadata_add(source->metadata, stored, begin, source->options->trusts_replicas, err);
}

static inline rs_status rs_source_add_whole(rs_source *source, const rs_stored_array *stored,
                                            rs_error *err) {
    return rs_metadata_add_whole(source->metadata, stored, source->options->trusts_replicas, err);
}

static inline rs_binding rs_source_binding(rs_source *source, const char *framework) {
    const rs_open_options *options = source->options;
    bool stays =
        !options->target_format || rs_same(options->target_format, source->metadata->format);
    return (rs_binding){.metadata = source->metadata,
                        .notes = &source->notes,
                        .framework = framework,
                        .lacks_base = options->lacks_base,
                        .keeps_dropped = options->keeps_dropped && stays};
}

/* The names in the checkpoint's folders, or in their subfolders `inside` if not NULL, sorted. */
rs_status rs_source_list(rs_names *out, const rs_source *source, const char *inside, rs_error *err);
/* The same, and the file of a name, without recording either. Thread-safe. */
rs_status rs_source_list_in(rs_names *out, const rs_source *source, const char *inside,
                            rs_arena *arena, rs_error *err);
rs_status rs_source_find_file(rs_file **out, const rs_source *source, const char *name,
                              rs_arena *scratch, rs_error *err);
/* Where a name is, in the first of the folders that has it; or else where it would be in the last.
 */
rs_status rs_source_locate(const char **path, rs_path_kind *kind, const rs_source *source,
                           const char *name, rs_error *err);
bool rs_source_has(const rs_source *source, const char *name);

/* Finds or opens a file of the folder, and gives its index in the metadata's files. */
rs_status rs_source_open(size_t *file, rs_source *source, const char *name, rs_error *err);
rs_status rs_files_equal(bool *is_same, rs_file *a, rs_file *b, rs_error *err);
/* Whether the source's folders have files of that name with different contents. */
rs_status rs_source_copies_differ(bool *out, const rs_source *source, const char *name,
                                  rs_error *err);
/* The same as rs_source_open, for a file whose contents the metadata will hold. All others become
 * attachments. */
rs_status rs_source_use(size_t *file, rs_source *source, const char *name, rs_error *err);
/* The same for a file that only repeats another, and of which nothing is trusted. */
rs_status rs_source_use_unread(size_t *file, rs_source *source, const char *name, rs_error *err);
/* Keeps a file or a whole folder from becoming an attachment, without opening it. */
rs_status rs_source_ignore(rs_source *source, const char *name, rs_error *err);
/* Uses and parses a JSON file. Gives NULL if there is none. */
rs_status rs_source_json(json_object **out, rs_source *source, const char *name, rs_arena *arena,
                         rs_error *err);
/* Makes a file travel with the checkpoint, if it exists. */
rs_status rs_source_attach(rs_source *source, const char *name, rs_belonging belonging,
                           rs_error *err);
/* Makes a file, or all files of a folder, travel where the state of that name is kept. */
rs_status rs_source_attach_state(rs_source *source, const char *name, const char *state,
                                 rs_error *err);
/* After the reader: attaches every file that it did not account for. */
rs_status rs_source_attach_rest(rs_source *source, rs_error *err);

/* Sets the metadata's config, family, run state and variant from the options, the description
 * (which may be NULL) and config.json. */
rs_status rs_source_describe(rs_source *source, const json_object *description, rs_error *err);

/* For a folder format that saves no config: if there is none yet, takes the config.json of the
 * folder that holds the checkpoint. */
rs_status rs_source_adopt_outer_config(rs_source *source, rs_error *err);

/* A description is what we add to a checkpoint so that nothing is lost in any format. This writes
 * its members into an open object. */
#define RS_FORMAT_VERSION 2
void rs_description_to_json(rs_json_writer *json, const rs_metadata *metadata);

/* Sets the metadata's family, and the fusion that its config asks for. */
rs_status rs_metadata_adopt_config(rs_metadata *metadata, json_object *config,
                                   const char *rules_path, rs_disk *disk, rs_error *err);

#endif
