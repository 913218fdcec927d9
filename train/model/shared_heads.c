#include "model/shared_heads.h"

rs_head_copies rs_head_copies_alloc(rs_frame *f, const rs_attention *op) {
    bool has_own_keys = op->q.cols == op->k.cols * op->group;
    rs_head_copies copies = {.ranks = has_own_keys ? 1 : f->state->grid->tp->size};
    copies.k = rs_alloc_activations(f, &f->scratch, op->q.cols);
    copies.v = rs_alloc_activations(f, &f->scratch, op->q.cols);
    copies.d_k = rs_bump_alloc(&f->scratch, RS_F32, copies.ranks * op->q.rows, op->q.cols);
    copies.d_v = rs_bump_alloc(&f->scratch, RS_F32, copies.ranks * op->q.rows, op->q.cols);
    return copies;
}

static rs_matrix head_of(const rs_attention *op, rs_matrix m, uint64_t head) {
    return rs_matrix_cols(m, head * op->head_size, op->head_size);
}

static rs_attention with_copies(rs_device *device, const rs_head_copies *copies,
                                const rs_attention *op) {
    for (uint64_t head = 0; head < op->q.cols / op->head_size; head++) {
        uint64_t original = (op->first_head + head) / op->group - op->first_kv_head;
        device->add(device, head_of(op, copies->k, head), RS_NO_MATRIX,
                    head_of(op, op->k, original), RS_NO_DROPOUT);
        device->add(device, head_of(op, copies->v, head), RS_NO_MATRIX,
                    head_of(op, op->v, original), RS_NO_DROPOUT);
    }
    rs_attention copied = *op;
    copied.k = copies->k;
    copied.v = copies->v;
    copied.group = 1;
    copied.first_kv_head = op->first_head;
    return copied;
}

void rs_attention_on_copies(const rs_frame *f, const rs_head_copies *copies,
                            const rs_attention *op) {
    rs_attention copied = with_copies(f->device, copies, op);
    f->device->attention(f->device, &copied);
}

static rs_matrix block_of(const rs_attention *op, rs_matrix d_copies, uint64_t rank) {
    return rs_matrix_rows(d_copies, rank * op->q.rows, op->q.rows);
}

/* `head` counts through the blocks of all ranks. */
static rs_matrix copy_of(const rs_attention *op, rs_matrix d_copies, uint64_t head) {
    uint64_t heads_each = op->q.cols / op->head_size;
    return head_of(op, block_of(op, d_copies, head / heads_each), head % heads_each);
}

static void add_up(const rs_frame *f, const rs_attention *op, rs_matrix d_heads,
                   rs_matrix d_copies) {
    if (d_copies.rows > op->q.rows)
        rs_communicate(f->state->grid->tp, RS_ALL_GATHER, d_copies, 0);
    for (uint64_t head = 0; head < d_heads.cols / op->head_size; head++) {
        rs_matrix sum = copy_of(op, d_copies, head * op->group);
        for (uint64_t i = 1; i < op->group; i++)
            f->device->add(f->device, sum, sum, copy_of(op, d_copies, head * op->group + i),
                           RS_NO_DROPOUT);
        f->device->add(f->device, head_of(op, d_heads, head), RS_NO_MATRIX, sum, RS_NO_DROPOUT);
    }
}

void rs_attention_backward_on_copies(const rs_frame *f, const rs_head_copies *copies,
                                     const rs_matrix d_qkv[3], rs_matrix d_out,
                                     const rs_attention *op) {
    rs_attention copied = with_copies(f->device, copies, op);
    uint64_t rank = copies->ranks > 1 ? f->state->grid->tp->rank : 0;
    f->device->attention_backward(f->device, d_qkv[0], block_of(op, copies->d_k, rank),
                                  block_of(op, copies->d_v, rank), d_out, &copied);
    add_up(f, op, d_qkv[1], copies->d_k);
    add_up(f, op, d_qkv[2], copies->d_v);
}
