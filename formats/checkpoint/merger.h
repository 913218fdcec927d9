/* The state of one merge, which merge.c takes through the steps of the other merge_*.c files. */
#ifndef RS_CHECKPOINT_MERGER_H
#define RS_CHECKPOINT_MERGER_H

#include "checkpoint/merge.h"
#include "family/classes.h"
#include "tensor/combine.h"

#define RS_TIES "tie_word_embeddings"
#define RS_PAD_ID "pad_token_id"
#define RS_RESAVE_ADVICE                                                                           \
    "load the base in the job's class, save it with save_original_format=False, and give that as " \
    "--base"
#define RS_HEAD "lm_head.weight"
#define RS_TOKENIZER_CONFIG "tokenizer_config.json"

typedef struct rs_merger {
    const rs_metadata *source; /* the job */
    const rs_metadata *base;
    rs_metadata *replaced; /* the base, with the modules that the job has saved whole */
    const rs_merge *merge;
    json_object *config;       /* of the adapters */
    rs_class_facts facts;      /* of the base's class */
    uint64_t words;            /* the base's vocab_size, or 0 */
    const char **stored_names; /* (source's parameters): of the first shard, without wrappers */
    rs_names base_names;
    /* To an index in `base_names`: from a name without its outer modules, and from that of a body's
     * tensor without the body's own name. */
    rs_map by_inner_name;
    rs_map by_name_in_body;
    /* A head that a base without rules ties to its embedding, and so does not store; or NULL. */
    const char *unstored_head;
    const char *unstored_bias; /* likewise, that head's second name for a stored bias */
    bool has_untied;
    bool lacks_label_names; /* of a new head, until a config of the job's gives them */
    size_t adapter_count;
    rs_arena *arena;
    rs_error *err;
} rs_merger;

/* A tensor that the job has saved whole. */
typedef struct rs_saved_tensor {
    size_t param;          /* in the source */
    const char *name;      /* the job's, without wrappers */
    const char *base_name; /* NULL if the base has no such tensor */
    bool is_trained_copy;  /* of "modules_to_save", so no longer tied to anything */
    bool is_placed;
} rs_saved_tensor;

typedef RS_ARRAY(rs_saved_tensor) rs_saved_tensors;

/* ---- merge.c ---- */

rs_input rs_merger_input(const rs_merger *m, const rs_metadata *metadata, size_t param);
/* Values take the weight's own type at once, unless `other` is a type that they have or need. */
rs_status rs_merger_derive(rs_param *param, rs_derivation derivation, rs_dtype other,
                           const rs_merger *m);
/* Adds a parameter to `replaced`, or replaces the name's earlier meaning. */
rs_status rs_merger_add(size_t *index, rs_merger *m, rs_param param);

/* ---- merge_config.c ---- */

/* Whether a model's positions depend on the pad_token_id that it is built with. */
bool rs_merger_is_built_on_padding(const rs_model *model);
/* A model's vocab_size, or 0. */
uint64_t rs_merger_words(const rs_model *model);
/* The part of a model's config that describes its language model. */
const json_object *rs_merger_text_config(const rs_model *model);
rs_status rs_merger_replace_text_config(rs_model *model, json_object *text, const rs_merger *m);
/* Sets a key in the tuned model's config and in that part. Takes over `value`. */
rs_status rs_merger_configure(rs_merger *m, const char *key, json_object *value);

/* ---- merge_names.c ---- */

rs_status rs_merger_index_names(rs_merger *m);
/* Whether the base has the outermost module of a name. */
bool rs_merger_has_module(const rs_merger *m, const char *name);
/* The base's name for one of the job's, or NULL. Refuses a name that fits several tensors. */
rs_status rs_merger_match(const char **out, const rs_merger *m, const char *name);
/* The same, but it gives the parameter in `replaced`, and refuses if there is none. */
rs_status rs_merger_find(size_t *out, const rs_merger *m, const char *name);
/* The same for a layer that the job changes alone, which is untied from any others. */
rs_status rs_merger_find_untied(size_t *out, rs_merger *m, const char *name);
/* After the last of those: the key that unties a head's weight unties `unstored_bias` too. */
rs_status rs_merger_untie_bias(rs_merger *m);
/* Whether a parameter of `replaced` has a second name. */
bool rs_merger_is_tied(const rs_merger *m, size_t index);
/* Whether the config may tie a parameter to another in a way that no rule describes. */
bool rs_merger_may_be_tied(const rs_merger *m, size_t index);
bool rs_merger_is_encoder_decoder(const rs_merger *m);

/* ---- merge_modules.c ---- */

/* Cuts an axis of a matrix of `replaced`, or fills it up with zeros. */
rs_status rs_merger_resize(rs_merger *m, size_t index, int axis, uint64_t size);

/* ---- The steps, in their order. ---- */

/* merge_files.c: refuses a base whose folder has adapters that are not the job's. */
rs_status rs_merge_check_files(const rs_metadata *job, const rs_metadata *base, rs_error *err);
/* merge_modules.c: puts the tensors that the job has saved whole into `replaced`. */
rs_status rs_merge_modules(rs_merger *m);
/* merge_classifier.c: within that step, gives `replaced` the head and class that the job's task
 * has. The head's parameters are still without values. */
rs_status rs_merge_classifier(rs_merger *m, rs_saved_tensors *saved);
/* merge_tokens.c: within it too, unties and grows the layers whose tokens the job has trained.
 * `words` is the job's vocabulary, or 0 while nothing has shown that it is not the base's. */
rs_status rs_merge_prepare_tokens(uint64_t *words, rs_merger *m);
/* merge_layers.c: makes the tuned model of `replaced` and the adapters. */
rs_status rs_merge_layers(rs_metadata **tuned, rs_merger *m);
/* merge_tokens.c: gives it the rows of "trainable_token_indices". */
rs_status rs_merge_tokens(rs_metadata *tuned, rs_merger *m);
/* merge_files.c: gives it its attachments and extra states. The job's files come first. */
rs_status rs_merge_files(rs_metadata *tuned, const rs_metadata *job, const rs_merge *merge,
                         rs_error *err);
/* merge_config.c: gives it the settings in which the job's config differs from the base's. */
rs_status rs_merge_config(rs_model *tuned, rs_merger *m);
/* merge_tokenizer.c: gives its configs the special tokens of the job's tokenizer. Refuses a
 * tokenizer with new tokens that the embedding has no rows for. */
rs_status rs_merge_tokenizer(rs_metadata *tuned, const rs_merger *m, rs_arena *scratch);
/* merge_classifier.c: tells what a classifier's config lacks, because no file of the job has it. */
rs_status rs_merge_note_unknowns(const rs_model *tuned, const rs_merger *m);

#endif
