/* Attention in tiles, as in FlashAttention: no score leaves its registers.
 *
 * A block owns 64 queries or keys of one head, a warp 16 of them, and the other side streams past.
 * The backward pass takes one kernel for d_q and one for d_k and d_v, and so computes the scores
 * twice. In return each sum has one owner, and needs no atomics. Scores are in units of log 2. */
#include "tiles.cuh"

#include <type_traits>

constexpr int BLOCK = 128;
constexpr int OWNED = BLOCK / WARP * MMA_ROWS;
constexpr int LARGEST_HEAD = 128;

/* Heads are padded with zeros to SIZE. */
template <typename Element, int PADDED> struct form {
    static constexpr int SIZE = PADDED;
    static constexpr int STEP = sizeof(Element) == sizeof(bf16) ? 4096 / SIZE : 16;
    using owned = tile<Element, OWNED, SIZE>;
    using streamed = tile<Element, STEP, SIZE>;
};

template <typename Form, int OWNED_TILES> struct tiles {
    typename Form::owned owned[OWNED_TILES];
    typename Form::streamed streamed[2][2]; /* (buffer, operand) */
};

/* The statistics of a query's row, which the kernel for d_q writes for that for d_k and d_v. */
struct alignas(16) query_stats {
    float log_sum;
    float expected; /* the mean of the probabilities' gradients, under the probabilities */
    uint32_t mask_offset;
    uint32_t mask_flip;
};

struct attention_args {
    rs_attention op;
    uint32_t heads;
    int length;
    float scale; /* of a dot product */
    rs_matrix d_q, d_k, d_v, d_out;
    query_stats *row_stats; /* (sequences, heads, length) */
};

struct block_place {
    uint32_t sequence;
    uint32_t head;
    int first; /* of its queries or keys */
};

/* The blocks with the most work start first: late queries, and early keys. */
DEVICE block_place place_of_block(const attention_args &j, uint32_t heads, bool owns_queries) {
    uint32_t per_head = (j.length + OWNED - 1) / OWNED;
    uint32_t index = blockIdx.x % per_head;
    return {blockIdx.x / per_head / heads, blockIdx.x / per_head % heads,
            (int)(owns_queries ? per_head - 1 - index : index) * OWNED};
}

DEVICE uint64_t row_of(const attention_args &j, block_place at, int position) {
    return (uint64_t)at.sequence * j.length + position;
}

/* (length, head size) */
DEVICE rs_matrix head_of(const rs_matrix &m, const attention_args &j, block_place at,
                         uint32_t head) {
    char *data = address(m, row_of(j, at, 0), head * j.op.head_size);
    return {data, m.dtype, j.op.sequence_length, j.op.head_size, m.row_stride, 1};
}

DEVICE rs_mask mask_of(const attention_args &j, block_place at, int query) {
    return rs_dropout_mask(j.op.dropout, row_of(j, at, query), j.op.first_head + at.head);
}

DEVICE float &log_sum_of(const attention_args &j, block_place at, int query) {
    return j.op.log_sums[row_of(j, at, query) * j.heads + at.head];
}

DEVICE query_stats *row_stats_of(const attention_args &j, block_place at, uint32_t head) {
    return j.row_stats + ((uint64_t)at.sequence * j.heads + head) * j.length;
}

template <int SIZE>
DEVICE void store_warp_tile(const rs_matrix &head, int first, const warp_tile<SIZE> &s) {
    for_packs_of<BLOCK>(s, (int)head.rows - first, (int)head.cols,
                        [&](int row, int col, const pack &p) { store(head, first + row, col, p); });
}

/* The dot products of the warp's rows with all of a streamed tile. */
template <typename Form>
DEVICE warp_tile<Form::STEP> dots(const typename Form::owned &a, const typename Form::streamed &b) {
    warp_tile<Form::STEP> sums = {};
    multiply<1, false, false>(&sums, a, warp() * MMA_ROWS, b, 0);
    return sums;
}

/* Calls work(first key, keys, values) for each tile that one of the warp's queries sees. */
template <typename Form, typename Tiles, typename Work>
DEVICE void stream_keys(Tiles &t, const attention_args &j, block_place at, Work work) {
    uint32_t head = (j.op.first_head + at.head) / j.op.group - j.op.first_kv_head;
    int first = at.first + warp() * MMA_ROWS;
    in_steps((smaller(at.first + OWNED, j.length) + Form::STEP - 1) / Form::STEP,
             [&](int step, int buffer) {
                 int key = step * Form::STEP;
                 fetch<BLOCK>(t.streamed[buffer][0], head_of(j.op.k, j, at, head), key, 0);
                 fetch<BLOCK>(t.streamed[buffer][1], head_of(j.op.v, j, at, head), key, 0);
             },
             [&](int step, int buffer) {
                 if (first < j.length && step * Form::STEP < first + MMA_ROWS)
                     work(step * Form::STEP, t.streamed[buffer][0], t.streamed[buffer][1]);
             });
}

/* ---- The forward pass. ---- */

/* The online softmax of a thread's two rows.  The sums are over the thread's own columns. */
struct running_softmax {
    float largest[2] = {-INFINITY, -INFINITY};
    float sum[2] = {};
};

/* Turns scores into exponentials, and brings what was summed so far to the new largest score. */
template <int STEP, int SIZE>
DEVICE void exponentiate(warp_tile<STEP> &scores, warp_tile<SIZE> &out, running_softmax &softmax) {
    float largest[] = {softmax.largest[0], softmax.largest[1]};
    float shrink[2];
    EACH_HELD (n, i, STEP) {
        largest[i / 2] = fmaxf(largest[i / 2], scores.at[n][i]);
    }
    UNROLLED for (int r = 0; r < 2; r++) {
        largest[r] = warp_max<4>(largest[r]);
        shrink[r] = fast_exp2(softmax.largest[r] - largest[r]);
        softmax.largest[r] = largest[r];
        softmax.sum[r] *= shrink[r];
    }
    EACH_HELD (n, i, STEP) {
        scores.at[n][i] = fast_exp2(scores.at[n][i] - largest[i / 2]);
        softmax.sum[i / 2] += scores.at[n][i];
    }
    EACH_HELD (n, i, SIZE) {
        out.at[n][i] *= shrink[i / 2];
    }
}

template <int STEP> DEVICE void drop(warp_tile<STEP> &values, const rs_mask (&masks)[2], int key) {
    EACH_HELD (n, i, STEP) {
        values.at[n][i] *= rs_mask_factor(masks[i / 2], key + held_col(n, i));
    }
}

template <typename Form>
static __global__ void __launch_bounds__(BLOCK) forward_kernel(attention_args j) {
    auto &t = shared_memory<tiles<Form, 1>>();
    block_place at = place_of_block(j, j.heads, true);
    int first = at.first + warp() * MMA_ROWS;
    rs_mask masks[] = {mask_of(j, at, first + held_row(0)), mask_of(j, at, first + held_row(2))};
    warp_tile<Form::SIZE> out = {};
    running_softmax softmax;
    fetch<BLOCK>(t.owned[0], head_of(j.op.q, j, at, at.head), at.first, 0);
    stream_keys<Form>(t, j, at, [&](int key, const auto &keys, const auto &values) {
        warp_tile<Form::STEP> scores = dots<Form>(t.owned[0], keys);
        EACH_HELD (n, i, Form::STEP) {
            bool is_seen = key + held_col(n, i) <= first + held_row(i);
            scores.at[n][i] = is_seen ? scores.at[n][i] * (j.scale * LOG2_E) : -INFINITY;
        }
        exponentiate(scores, out, softmax);
        if (j.op.dropout.rate > 0)
            drop(scores, masks, key);
        multiply_held(out, scores, values);
    });
    float inverse_sums[2];
    UNROLLED for (int r = 0; r < 2; r++) {
        float sum = warp_sum<4>(softmax.sum[r]);
        int query = first + held_row(2 * r);
        inverse_sums[r] = 1 / sum;
        if (query < j.length && lane() % 4 == 0)
            log_sum_of(j, at, query) = (softmax.largest[r] + log2f(sum)) / LOG2_E;
    }
    EACH_HELD (n, i, Form::SIZE) {
        out.at[n][i] *= inverse_sums[i / 2];
    }
    store_warp_tile(head_of(j.op.out, j, at, at.head), first, out);
}

/* ---- The backward pass. ---- */

/* A quad works on each query. One beyond the sequence gets the statistics of the last. */
DEVICE query_stats find_row_stats(const attention_args &j, block_place at, int query) {
    int row = smaller(query, j.length - 1);
    rs_matrix out = head_of(j.op.out, j, at, at.head);
    rs_matrix d_out = head_of(j.d_out, j, at, at.head);
    float sum = 0;
    NOT_UNROLLED for (uint32_t col = lane() % 4 * PACK; col < out.cols; col += 4 * PACK) {
        sum += dot(load(out, row, col), load(d_out, row, col));
    }
    rs_mask mask = mask_of(j, at, row);
    query_stats row_stats = {log_sum_of(j, at, row) * LOG2_E, warp_sum<4>(sum), mask.offset,
                             mask.flip};
    if (query < j.length && lane() % 4 == 0)
        row_stats_of(j, at, at.head)[query] = row_stats;
    return row_stats;
}

/* Takes q . k and d_out . v. Leaves the probability after dropout, and the gradient of q . k. */
template <bool DROPS>
DEVICE void differentiate(float &score, float &gradient, const attention_args &j,
                          const query_stats &row_stats, int key, bool is_seen) {
    rs_mask mask = rs_dropout_mask(j.op.dropout, 0, 0);
    mask.offset = row_stats.mask_offset;
    mask.flip = row_stats.mask_flip;
    float kept = DROPS ? rs_mask_factor(mask, key) : 1;
    float probability = is_seen ? fast_exp2(fmaf(score, j.scale * LOG2_E, -row_stats.log_sum)) : 0;
    score = probability * kept;
    gradient = probability * fmaf(gradient, kept, -row_stats.expected) * j.scale;
}

/* Calls use(std::true_type or false_type), so that a loop need not ask about dropout. */
template <typename Use> DEVICE void by_dropout(const attention_args &j, Use use) {
    if (j.op.dropout.rate > 0)
        use(std::true_type{});
    else
        use(std::false_type{});
}

template <typename Form>
static __global__ void __launch_bounds__(BLOCK) queries_kernel(attention_args j) {
    auto &t = shared_memory<tiles<Form, 2>>();
    block_place at = place_of_block(j, j.heads, true);
    int first = at.first + warp() * MMA_ROWS;
    fetch<BLOCK>(t.owned[0], head_of(j.op.q, j, at, at.head), at.first, 0);
    fetch<BLOCK>(t.owned[1], head_of(j.d_out, j, at, at.head), at.first, 0);
    query_stats row_stats[] = {find_row_stats(j, at, first + held_row(0)),
                               find_row_stats(j, at, first + held_row(2))};
    warp_tile<Form::SIZE> d_q = {};
    stream_keys<Form>(t, j, at, [&](int first_key, const auto &keys, const auto &values) {
        warp_tile<Form::STEP> scores = dots<Form>(t.owned[0], keys);
        warp_tile<Form::STEP> gradients = dots<Form>(t.owned[1], values);
        by_dropout(j, [&](auto drops) {
            EACH_HELD (n, i, Form::STEP) {
                int key = first_key + held_col(n, i);
                differentiate<decltype(drops)::value>(scores.at[n][i], gradients.at[n][i], j,
                                                      row_stats[i / 2], key,
                                                      key <= first + held_row(i));
            }
        });
        multiply_held(d_q, gradients, keys);
    });
    store_warp_tile(head_of(j.d_q, j, at, at.head), first, d_q);
}

/* The first query head of a key head's group, which may be on another rank. */
DEVICE uint32_t first_reader(const attention_args &j, uint32_t kv_head) {
    uint64_t head = (j.op.first_kv_head + kv_head) * j.op.group;
    return head < j.op.first_head ? 0
                                  : (uint32_t)smaller<uint64_t>(head - j.op.first_head, j.heads);
}

/* Here the rows of a warp tile are keys, and its columns are queries. */
template <typename Form>
static __global__ void __launch_bounds__(BLOCK) keys_kernel(attention_args j) {
    auto &t = shared_memory<tiles<Form, 2>>();
    block_place at = place_of_block(j, (uint32_t)(j.op.k.cols / j.op.head_size), false);
    int first = at.first + warp() * MMA_ROWS;
    int steps = (j.length - at.first + Form::STEP - 1) / Form::STEP; /* for each head */
    uint32_t reader = first_reader(j, at.head);
    warp_tile<Form::SIZE> d_k = {};
    warp_tile<Form::SIZE> d_v = {};
    fetch<BLOCK>(t.owned[0], head_of(j.op.k, j, at, at.head), at.first, 0);
    fetch<BLOCK>(t.owned[1], head_of(j.op.v, j, at, at.head), at.first, 0);
    auto fetch_queries = [&](int step, int buffer) {
        uint32_t head = reader + step / steps;
        int query = at.first + step % steps * Form::STEP;
        fetch<BLOCK>(t.streamed[buffer][0], head_of(j.op.q, j, at, head), query, 0);
        fetch<BLOCK>(t.streamed[buffer][1], head_of(j.d_out, j, at, head), query, 0);
    };
    in_steps((first_reader(j, at.head + 1) - reader) * steps, fetch_queries, [&](int step, int b) {
        int first_query = at.first + step % steps * Form::STEP;
        if (first >= smaller(j.length, first_query + Form::STEP))
            return;
        const query_stats *row_stats = row_stats_of(j, at, reader + step / steps);
        warp_tile<Form::STEP> scores = dots<Form>(t.owned[0], t.streamed[b][0]);
        warp_tile<Form::STEP> gradients = dots<Form>(t.owned[1], t.streamed[b][1]);
        by_dropout(j, [&](auto drops) {
            EACH_HELD (n, i, Form::STEP) {
                int query = first_query + held_col(n, i);
                int key = first + held_row(i);
                differentiate<decltype(drops)::value>(scores.at[n][i], gradients.at[n][i], j,
                                                      row_stats[smaller(query, j.length - 1)], key,
                                                      key <= query && query < j.length);
            }
        });
        multiply_held(d_v, scores, t.streamed[b][1]);
        multiply_held(d_k, gradients, t.streamed[b][0]);
    });
    store_warp_tile(head_of(j.d_k, j, at, at.head), first, d_k);
    store_warp_tile(head_of(j.d_v, j, at, at.head), first, d_v);
}

/* ---- Launching. ---- */

template <typename Form, int OWNED_TILES>
static launch_shape shape_for(const attention_args &j, rs_matrix m) {
    static_assert(sizeof(tiles<Form, OWNED_TILES>) >= sizeof(output_tiles<BLOCK, Form::SIZE>));
    static_assert(sizeof(tiles<Form, OWNED_TILES>) <= MOST_SHARED_BYTES);
    uint64_t heads = m.rows / j.length * (m.cols / j.op.head_size);
    return {heads * parts_of(j.length, OWNED), BLOCK, sizeof(tiles<Form, OWNED_TILES>)};
}

template <typename Form> static void run_in_form(rs_device *device, const attention_args &j) {
    if (!j.row_stats)
        return launch(device, forward_kernel<Form>, shape_for<Form, 1>(j, j.op.q), j);
    launch(device, queries_kernel<Form>, shape_for<Form, 2>(j, j.op.q), j);
    launch(device, keys_kernel<Form>, shape_for<Form, 2>(j, j.op.k), j);
}

static void run(rs_device *device, attention_args j) {
    j.heads = (uint32_t)(j.op.q.cols / j.op.head_size);
    j.length = (int)j.op.sequence_length;
    j.scale = (float)(1 / sqrt((double)j.op.head_size));
    if (j.op.head_size > LARGEST_HEAD)
        return rs_gpu_refuse(device, "attention heads wider than 128");
    if (j.op.sequence_length > LONGEST_AXIS)
        return rs_gpu_refuse(device, "sequences of more than 2^30 tokens");
    bool is_narrow = j.op.head_size <= LARGEST_HEAD / 2;
    if (j.op.q.dtype == RS_F32)
        run_in_form<form<float, LARGEST_HEAD>>(device, j);
    else if (is_narrow)
        run_in_form<form<bf16, LARGEST_HEAD / 2>>(device, j);
    else
        run_in_form<form<bf16, LARGEST_HEAD>>(device, j);
}

static void attention(rs_device *device, const rs_attention *op) {
    attention_args j = {};
    j.op = *op;
    run(device, j);
}

static void attention_backward(rs_device *device, rs_matrix d_q, rs_matrix d_k, rs_matrix d_v,
                               rs_matrix d_out, const rs_attention *op) {
    uint64_t queries = op->q.rows * (op->q.cols / op->head_size);
    void *row_stats = rs_gpu_workspace(device, queries * sizeof(query_stats));
    run(device, {*op, 0, 0, 0, d_q, d_k, d_v, d_out, (query_stats *)row_stats});
}

void rs_gpu_use_attention(rs_device *device) {
    device->attention = attention;
    device->attention_backward = attention_backward;
}
