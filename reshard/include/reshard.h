/* reshard: convert, inspect, verify, compare, read and save sharded training checkpoints.
 *
 * The library never prints or exits. A function that fails returns a status other than RS_OK and
 * fills in `err`. Calls on different objects may run on different threads.
 * Later versions may add values to rs_status, and members to the ends of rs_option_info, rs_part,
 * rs_local_shard and rs_save_contents. */
#ifndef RESHARD_H
#define RESHARD_H

#include "reshard_status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

const char *rs_version(void);

/* ---- Options, set by the names that the command line gives them. ---- */

typedef struct rs_options rs_options;

rs_status rs_options_new(rs_options **out, rs_error *err);
void rs_options_free(rs_options *options);
/* `name` has no leading dashes. `value` is NULL for a switch. Both are copied. */
rs_status rs_options_set(rs_options *options, const char *name, const char *value, rs_error *err);
/* `progress` is called about six times a second on the calling thread. Returning false cancels the
 * work, which then fails with RS_ECANCELLED. A conversion keeps what it has done in DST.partial,
 * for the same call to go on from. */
void rs_options_set_progress(rs_options *options,
                             bool (*progress)(void *state, uint64_t bytes_done,
                                              uint64_t bytes_total),
                             void *state);

typedef struct rs_option_info {
    const char *name;
    const char *value; /* what its value looks like; NULL for a switch */
    const char *help;
} rs_option_info;

/* The options of a command such as "convert", one by one; NULL after the last. */
const rs_option_info *rs_option_at(const char *command, size_t index);

/* ---- Reports. ---- */

typedef struct rs_report rs_report;

void rs_report_free(rs_report *report);
/* False if verify found damage, or diff a difference. */
bool rs_report_is_clean(const rs_report *report);
/* Both are borrowed from the report. The text is safe to print on a terminal. */
const char *rs_report_text(const rs_report *report);
const char *rs_report_json(const rs_report *report);

/* ---- Commands. `options` may be NULL. On success the caller frees *out. ---- */

rs_status rs_convert(rs_report **out, const char *source, const char *destination,
                     const rs_options *options, rs_error *err);
/* Writes the mean of the weights of `count` checkpoints of one model, as rs_convert writes one. */
rs_status rs_average(rs_report **out, const char *const *sources, size_t count,
                     const char *destination, const rs_options *options, rs_error *err);
/* Writes a made-up training state for the model that a config.json describes. */
rs_status rs_synth(rs_report **out, const char *config, const char *destination,
                   const rs_options *options, rs_error *err);
rs_status rs_inspect(rs_report **out, const char *checkpoint, const rs_options *options,
                     rs_error *err);
rs_status rs_verify(rs_report **out, const char *checkpoint, const rs_options *options,
                    rs_error *err);
rs_status rs_diff(rs_report **out, const char *a, const char *b, const rs_options *options,
                  rs_error *err);
/* Lists the built-in model families, or with a name gives that family's rules. */
rs_status rs_families(rs_report **out, const char *name, const rs_options *options, rs_error *err);

/* ---- Reading tensors, by their logical names and shapes, from any format and topology. ---- */

typedef struct rs_checkpoint rs_checkpoint;

/* Reads headers only. Takes the options of "verify", and "model-config": the JSON text of the
 * job's config. It is assumed if the checkpoint has none, and rs_load refuses a checkpoint with
 * another number of heads, unless "drop" has "heads". The result never changes, so threads may use
 * it at once. */
rs_status rs_checkpoint_open(rs_checkpoint **out, const char *path, const rs_options *options,
                             rs_error *err);
/* The same for the weights alone, as the model that the config describes. Block fp8 and MXFP4 are
 * read as fp32, though the report lists what is stored. Refuses a checkpoint that lacks a tensor of
 * that model, or has more; also takes "drop". */
rs_status rs_checkpoint_open_model(rs_checkpoint **out, const char *path, const rs_options *options,
                                   rs_error *err);
void rs_checkpoint_free(rs_checkpoint *checkpoint);
/* Whether a path looks like one checkpoint, even a damaged one. A run's folder of them does not. */
rs_status rs_checkpoint_probe(bool *out, const char *path, rs_error *err);
/* That of rs_inspect with "tensors", and with "dialect", "optimizer_step" and "attachments". It is
 * borrowed from the checkpoint. */
const rs_report *rs_checkpoint_report(const rs_checkpoint *checkpoint);
/* The text of its config.json, or NULL. It is borrowed from the checkpoint. */
const char *rs_checkpoint_config(const rs_checkpoint *checkpoint);
/* -1 if the checkpoint does not say. */
int64_t rs_checkpoint_step(const rs_checkpoint *checkpoint);

typedef struct rs_tensor_info {
    const char *dtype; /* "bf16", "fp32"... */
    uint64_t bytes;
    int ndim; /* 0 for a scalar */
    uint64_t shape[8];
} rs_tensor_info;

/* `slot` is "weight", "master", "moment1", "moment2", or any other that the report lists. */
rs_status rs_checkpoint_find(rs_tensor_info *out, const rs_checkpoint *checkpoint, const char *name,
                             const char *slot, rs_error *err);
/* Reads count[axis] indices from start[axis] on each axis, in row-major order. A NULL `start` is
 * zeros, and a NULL `count` is all that follows. `bytes` must be the size of the result. */
rs_status rs_checkpoint_read(void *values, uint64_t bytes, rs_checkpoint *checkpoint,
                             const char *name, const char *slot, const uint64_t *start,
                             const uint64_t *count, rs_error *err);

/* Reads one of the report's "attachments", such as a tokenizer. `size` must be its size. */
rs_status rs_checkpoint_read_file(void *bytes, uint64_t size, const rs_checkpoint *checkpoint,
                                  const char *name, rs_error *err);

/* ---- Shards in the caller's own memory. ---- */

/* A box of one slot of a tensor, or a flat range of that box. A rank declares as many as it holds,
 * also several of one tensor, and an empty one for a tensor of which it holds nothing. Members that
 * later versions add will mean nothing when they are zero. */
typedef struct rs_local_shard {
    size_t struct_size; /* sizeof(rs_local_shard), in every shard of an array */
    const char *name;
    const char *slot;  /* as for rs_checkpoint_find */
    const char *dtype; /* of `values` */
    int ndim;
    uint64_t shape[8]; /* of the whole tensor */
    uint64_t start[8]; /* the box has count[axis] indices from start[axis] on each axis */
    uint64_t count[8];
    /* If set, `values` has only `length` elements of the flattened box, from `first` on. Those past
     * the box's end are padding, which is left alone. */
    bool is_flat;
    uint64_t first, length;
    void *values; /* (count) in row-major order, or (length) */

    /* The rest may be NULL. */
    const char *const *aliases; /* further names of a tied tensor, then NULL */
    /* For loading into memory that the library cannot write, such as a GPU's. It is given `values`
     * as it stands, and copies `host` (rows, cols) into the shard, or returns false. Element (r, c)
     * goes to index first + r * row_stride + c * col_stride. Several threads call it at once. */
    bool (*copy)(void *values, uint64_t first, uint64_t row_stride, uint64_t col_stride,
                 const void *host, uint64_t rows, uint64_t cols);
} rs_local_shard;

/* The ranks that load or save together. */
typedef struct rs_job {
    int rank;
    int ranks;
    /* Replaces each value with its sum over all ranks, as MPI_Allreduce does, or returns false. It
     * is called on a thread of the library, so it needs a communicator of its own. With one rank it
     * may be NULL. */
    bool (*sum)(void *state, uint64_t *values, size_t count);
    void *state;
} rs_job;

/* Fills a rank's shards from a checkpoint of any format and topology, and casts between bf16, fp16
 * and fp32. A weight of another type than the stored one comes from its master, and a master that
 * is not stored from its weight. All ranks call it together, and `sum` runs on the calling thread;
 * `job` is NULL for one process. The ranks combine their checksums, and all fail if one does.
 *
 * Before any shard is changed, it refuses a tensor that the checkpoint lacks or has in another
 * shape, and one that no rank declares. Once any rank declares optimizer state, all of that must
 * have a place too. `options` may be NULL, or have "memory", "threads" and these:
 * - "dialect": a dialect of the model's family whose names and shapes the shards have, or a
 *   framework ("hf", "paddle", "megatron") to take its best fit. The default is "logical".
 * - "fuse": which projections the dialect fuses, if the names do not show it.
 * - "tp": for a dialect, a whole tensor is the shards of so many ranks, one after the other.
 * - "drop": what may be left over: slots, other state, or shell patterns of logical names.
 * - "dry-run": changes and refuses nothing. The report's "tensors" then has each name that was
 *   found, with its "shape", its parameters' "ndim" and "slots", its optimizer's "step", and its
 *   "groups" as indices in the run's.
 *
 * The report has "dialect" and "bytes_read". The caller frees *out; `out` may be NULL. */
rs_status rs_load(rs_report **out, const rs_checkpoint *checkpoint, const rs_local_shard *shards,
                  size_t count, const rs_job *job, const rs_options *options, rs_error *err);

/* A small file that goes into a checkpoint as it is, such as a tokenizer. */
typedef struct rs_save_file {
    const char *name;
    const void *bytes;
    uint64_t size;
} rs_save_file;

/* What a rank saves. All ranks give the same, but for the shards and `state`. */
typedef struct rs_save_contents {
    size_t struct_size; /* sizeof(rs_save_contents) */
    /* Together the ranks must hold every element of every slot, and a weight for each tensor. They
     * may hold an element several times; any one of those copies is written. */
    const rs_local_shard *shards;
    size_t shard_count;
    /* The members below may be zero. Without a config, tensors keep their names and shapes. */
    const char *config;  /* the text of the model's config.json */
    const char *dialect; /* of the shards' names and shapes, if those are not the logical ones */
    /* A JSON object such as {"step": 100}, with the members of "run" in reshard.json. Record
     * "learning_rate", "beta1", "beta2", "epsilon" and "weight_decay" there, or "groups": other
     * frameworks' formats need them, and reshard guesses none. */
    const char *run;
    const rs_save_file *files;
    size_t file_count;
    /* Both are called on the save's thread, and their failure is that of all ranks. `before` comes
     * before anything above is read, so it may copy from a device. `after` comes once the
     * checkpoint is durable, and may prune older ones. */
    rs_status (*before)(void *state, rs_error *err);
    rs_status (*after)(void *state, rs_error *err);
    void *state;
} rs_save_contents;

typedef struct rs_save rs_save;

/* Starts to write a checkpoint in the background. All ranks call it, and leave `contents`, all that
 * it points to and `options` alone until rs_save_wait. `job` may be NULL for one rank.
 *
 * The options are those of "convert" that describe a target, and "rules", "drop", "force",
 * "dry-run", "memory" and "threads". "to" is "dcp" by default, and the degrees are the job's own.
 * Where each file's tensors lie in one rank's memory, as any boxes do for "dcp", that rank writes
 * it. Otherwise all write their shards to DESTINATION.ranks, and rank 0 converts those.
 *
 * Fails only for a wrong `job`, or without memory. All other failures come from rs_save_wait. */
rs_status rs_save_begin(rs_save **out, const char *destination, const rs_save_contents *contents,
                        const rs_job *job, const rs_options *options, rs_error *err);
/* Whether rs_save_wait would return at once. */
bool rs_save_has_ended(const rs_save *save);
/* Returns once the checkpoint is durable, or fails on all ranks. Either way it frees the save.
 * `out` may be NULL; otherwise the caller frees *out on success. */
rs_status rs_save_wait(rs_report **out, rs_save *save, rs_error *err);

/* ---- Saving and loading from a training engine. Each rank has a snapshot: host memory for the
 * parts of the state that the rank owns. Ranks are numbered with tp fastest, then pp, sharding, ep,
 * and any further replicas. ---- */

typedef struct rs_snapshot rs_snapshot;

/* A flat range of a rectangle of a tensor, which is seen as a matrix: its first axis by all the
 * others. Value i is the tensor's [row + (first + i) / cols][col + (first + i) % cols]. */
typedef struct rs_part {
    const char *name;
    const char *slot;
    const char *dtype;
    uint64_t row, col, rows, cols;
    uint64_t first, count;
    void *values; /* (count), at first zeros */
    uint64_t bytes;
} rs_part;

/* Lays out AdamW's state for the model of a config.json. `options` give the topology, and may have
 * "dtype", "weights-only", "rules", "drop", "force", "memory" and "threads". Does not communicate.
 */
rs_status rs_snapshot_new(rs_snapshot **out, const char *config, const rs_job *job,
                          const rs_options *options, rs_error *err);
/* Waits for a save that is under way, but drops its outcome: call rs_snapshot_wait first. */
void rs_snapshot_free(rs_snapshot *snapshot);
/* This rank's parts, one by one; NULL after the last. They live as long as the snapshot. */
const rs_part *rs_snapshot_part(const rs_snapshot *snapshot, size_t index);

/* Starts to write a native checkpoint in the background. All ranks call it alike, and leave the
 * values alone until rs_snapshot_wait. `run` is a JSON object such as {"step": 100}, with the
 * members of "run" in reshard.json. Record "learning_rate", "beta1", "beta2", "epsilon" and
 * "weight_decay" there: a conversion for another framework's job needs them, and guesses none.
 * Fails only if the last save was not waited for. */
rs_status rs_snapshot_save(rs_snapshot *snapshot, const char *destination, const char *run,
                           rs_error *err);
/* Whether rs_snapshot_wait would block. */
bool rs_snapshot_is_saving(const rs_snapshot *snapshot);
/* Returns once the checkpoint is durable, or fails on all ranks. */
rs_status rs_snapshot_wait(rs_snapshot *snapshot, rs_error *err);
/* Fills the parts from a checkpoint of any format and topology. It casts to their types, and takes
 * the weight where a master is missing. Refuses state that they have no place for, unless "drop"
 * names it. Does not communicate. */
rs_status rs_snapshot_load(rs_snapshot *snapshot, rs_checkpoint *checkpoint, rs_error *err);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
