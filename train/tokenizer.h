/* Where a model's tokenizer lies. The trainer runs none: it copies the files into its saves, and
 * refuses text that it would read as bytes. */
#ifndef RS_TRAIN_TOKENIZER_H
#define RS_TRAIN_TOKENIZER_H

#include "data.h"
#include "store/file.h"

typedef struct rs_tokenizer {
    const char *folder;        /* with a vocabulary file, or NULL */
    const char *config_folder; /* with a tokenizer_config.json, or NULL */
    const char *name;     /* of one that replaces the model's: a folder, a hub's name, or NULL */
    bool is_named_folder; /* that name is `folder` */
} rs_tokenizer;

/* Comes before any search. `name` may be NULL. */
rs_status rs_tokenizer_init(rs_tokenizer *out, const char *name, rs_disk *disk, rs_arena *arena,
                            rs_error *err);
/* Looks in a folder, beside a config.json, or beside a checkpoint's one file if a config.json lies
 * there too. `path` may be NULL. What an earlier search found stays. */
rs_status rs_tokenizer_find(rs_tokenizer *tokenizer, const char *path, rs_disk *disk,
                            rs_arena *arena, rs_error *err);
bool rs_is_tokenizer_file(const char *name);

/* Refuses data that is text if the model has a tokenizer. Without a vocabulary file, it has one if
 * it has more words than bytes need, and a tokenizer_config.json or `may_know_words`, which says
 * that its weights may have been trained on tokens. */
rs_status rs_tokenizer_check_data(const rs_tokenizer *tokenizer, const rs_data *data,
                                  bool may_know_words, rs_arena *arena, rs_error *err);

#endif
