/* The tokens in a tokenizer's JSON files. */
#ifndef RS_CHECKPOINT_VOCABULARY_H
#define RS_CHECKPOINT_VOCABULARY_H

#include "store/json.h"

#define RS_JSON_VOCABULARIES "tokenizer.json *vocab*.json added_tokens.json"

/* Adds the tokens of such a file, or those that a tokenizer_config.json lists. `tokens` is indexed
 * by id, and has NULL for an id without a token. `is_read` is false for a file that is not JSON. */
rs_status rs_vocabulary_read(rs_names *tokens, bool *is_read, rs_file *file, rs_arena *arena,
                             rs_error *err);

#endif
