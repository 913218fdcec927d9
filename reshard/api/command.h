/* What the commands of the public API share. */
#ifndef RS_API_COMMAND_H
#define RS_API_COMMAND_H

#include "base/memory_use.h"
#include "engine/pass.h"
#include "registry/registry.h"
#include "reshard.h"

typedef RS_ARRAY(double) rs_factors;

struct rs_options {
    rs_arena arena;
    const rs_io *io;                /* NULL for the operating system's; tests put faults in here */
    struct rs_transport *transport; /* if several processes convert together */
    rs_request request;
    rs_open_options open;
    rs_resources resources;
    const char *format;
    const char *like;
    const char *base;
    const char *adapter_config;
    const char *model_config; /* JSON text */
    const char *page;
    const char *const *sources; /* the operands of rs_average, in its own copy of the options */
    size_t source_count;
    rs_factors factors;
    int last;
    bool takes_ema;
    uint64_t seed;
    bool is_dry_run;
    bool replaces;
    bool verifies;
    bool lists_tensors;
};

struct rs_report {
    rs_arena arena;
    rs_text text;
    rs_text json;
    bool is_clean;
};

/* One call of a command. */
typedef struct rs_command {
    const char *paths[2];
    rs_names sources; /* of a mean; empty for other commands */
    const rs_options *options;
    rs_arena *arena; /* freed when the command ends */
    rs_disk *disk;
    rs_report *report;
    rs_notes *notes;     /* of the checkpoint that it has opened */
    rs_json_writer json; /* inside the report's top-level object */
    rs_memory_use memory_at_start;
    rs_error *err;
} rs_command;

rs_status rs_command_run(rs_report **out, rs_status (*body)(rs_command *), const char *first,
                         const char *second, const rs_options *options, rs_error *err);
rs_open_options rs_command_open_options(const rs_command *command);
rs_status rs_command_open(rs_metadata **out, rs_command *command, const char *path);

/* report.c: adds a line to the text report, with control characters made harmless. */
void rs_say(rs_command *command, const char *format, ...) RS_PRINTF(2);
/* The same for a sentence, which is wrapped to fit a terminal. Its lines align after `lead`. */
void rs_say_wrapped(rs_command *command, const char *lead, const char *format, ...) RS_PRINTF(3);
/* The same for a job's flags or code, which stay whole when pasted. */
void rs_say_command(rs_command *command, const char *text);
/* Add what the user must do, and the routine remarks, to both forms of the report: first the
 * command's own, then those of a plan, which may be NULL. */
void rs_say_actions(rs_command *command, const rs_notes *planned);
void rs_say_notes(rs_command *command, const rs_notes *planned);
/* Adds the state beside the parameters, which only some targets can hold. */
void rs_say_extra_states(rs_command *command, const rs_metadata *metadata);

/* "paddle, tp 2, sharding 4 (v2)" */
rs_label rs_metadata_label(const rs_metadata *metadata);
/* Notes what reading the metadata cannot check. */
rs_status rs_note_unchecked(rs_command *command, const rs_metadata *metadata);

/* sources.c: opens a source to be written, and applies --adapter-config, --ema and --base. */
rs_status rs_command_open_source(const rs_metadata **out, rs_command *command, const char *path,
                                 rs_open_options options);
/* Merges adapters into the base model that their checkpoint or folder holds, if the format wants
 * that. */
rs_status rs_command_merge_own_base(const rs_metadata **source, rs_command *command,
                                    const rs_format *format);
/* Refuses a destination that would harm the checkpoint at `path`. */
rs_status rs_command_protect(rs_command *command, const char *path);

/* convert.c: with --args, replaces the command's options by a copy that the job's file completes.
 */
rs_status rs_command_read_job(rs_command *command, const rs_metadata *source);
/* Plans, writes and reports a conversion of `source` to the command's second path. */
rs_status rs_command_write(rs_command *command, const rs_metadata *source);

#endif
