/* In exact mode, queries of several partitions may read one key-value head, and may lie on several
 * ranks. Each query head then gets a copy of its keys and values, and the copies' gradients are
 * added in the order of the heads. */
#ifndef RS_TRAIN_MODEL_SHARED_HEADS_H
#define RS_TRAIN_MODEL_SHARED_HEADS_H

#include "model/module.h"

typedef struct rs_head_copies {
    rs_matrix k; /* shaped as q */
    rs_matrix v;
    rs_matrix d_k; /* fp32: for each rank that shares, a block of rows shaped as q */
    rs_matrix d_v;
    uint64_t ranks;
} rs_head_copies;

rs_head_copies rs_head_copies_alloc(rs_frame *frame, const rs_attention *op);
/* As the device's operations of these names. The second is collective over tp. */
void rs_attention_on_copies(const rs_frame *frame, const rs_head_copies *copies,
                            const rs_attention *op);
void rs_attention_backward_on_copies(const rs_frame *frame, const rs_head_copies *copies,
                                     const rs_matrix d_qkv[3], rs_matrix d_out,
                                     const rs_attention *op);

#endif
