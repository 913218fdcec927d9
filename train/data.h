/* A file of tokens, mapped into memory. Sample i is the T + 1 tokens from i * T on. The data
 * position is a count of samples: each epoch takes them all once, in an order of its own. */
#ifndef RS_TRAIN_DATA_H
#define RS_TRAIN_DATA_H

#include "base/arena.h"

typedef struct rs_data {
    /* Set by the caller. */
    const char *path;
    uint64_t sequence_length;
    uint64_t vocabulary;
    uint64_t seed;
    bool shuffles;
    bool may_shorten; /* `sequence_length`, to what the file has */
    bool is_bytes;    /* read a byte as a token, whatever the name and contents */

    const unsigned char *bytes;
    uint64_t size;
    uint64_t token_bytes;
    uint64_t samples;
    int64_t hash; /* positive; covers the file, or 64 MiB spread evenly over a larger one */
} rs_data;

/* The arena unmaps the file, so `data` must last as long. */
rs_status rs_data_open(rs_data *data, rs_arena *arena, rs_error *err);
/* Whether its bytes are its tokens, though the user has not asked for that. */
bool rs_data_is_text(const rs_data *data);
/* Gives back the memory of what has been read. */
void rs_data_release(const rs_data *data);
/* Refuses now any token that a read would refuse. */
rs_status rs_data_check_tokens(const rs_data *data, rs_error *err);
uint64_t rs_data_sample_at(const rs_data *data, uint64_t position);
/* Fills inputs and targets (count, T) with the samples from a position on. */
rs_status rs_data_read(uint32_t *inputs, uint32_t *targets, const rs_data *data, uint64_t position,
                       uint64_t count, rs_error *err);

#endif
