/* The embedding and the loss. */
#include "common.cuh"

/* The row of a token in a part of the vocabulary; beyond its end if the part lacks it. */
DEVICE uint64_t entry_of(const rs_tokens &tokens, uint64_t row) {
    return tokens.ids[row] - tokens.first;
}

static __global__ void embed_kernel(rs_matrix out, rs_matrix table, rs_tokens tokens) {
    auto [row, col] = own_pack(out.cols);
    if (row >= out.rows)
        return;
    uint64_t entry = entry_of(tokens, row);
    store(out, row, col, entry < table.rows ? load(table, entry, col) : pack{});
}

static void embed(rs_device *device, rs_matrix out, rs_matrix table, rs_tokens tokens) {
    launch(device, embed_kernel, for_packs(out.rows, out.cols), out, table, tokens);
}

/* Each row is compared with all others of its launch, so a launch takes only so many. */
constexpr uint64_t ROWS_AT_ONCE = 4096;

struct matching_rows {
    uint32_t bits[ROWS_AT_ONCE / WARP];
};

/* A block for each row. That of a token's first row adds all of the token's rows, in order, which
 * needs no atomics. */
static __global__ void embed_backward_kernel(rs_matrix d_table, rs_matrix d_out, rs_tokens tokens,
                                             uint64_t padding) {
    matching_rows &matches = shared_memory<matching_rows>();
    uint32_t id = tokens.ids[blockIdx.x];
    uint64_t entry = entry_of(tokens, blockIdx.x);
    if (entry >= d_table.rows || id == padding)
        return;
    unsigned words = (unsigned)parts_of(d_out.rows, WARP);
    for (unsigned row = threadIdx.x; row < words * WARP; row += blockDim.x) {
        uint32_t bits = __ballot_sync(ALL_LANES, row < d_out.rows && tokens.ids[row] == id);
        if (lane() == 0)
            matches.bits[row / WARP] = bits;
    }
    __syncthreads();
    unsigned first_word = 0;
    while (matches.bits[first_word] == 0)
        first_word++;
    if (first_word * WARP + __ffs(matches.bits[first_word]) - 1 != blockIdx.x)
        return;
    EACH_OWN_PACK (col, d_out.cols) {
        pack sum = load(d_table, entry, col);
        for (unsigned word = first_word; word < words; word++)
            for (uint32_t bits = matches.bits[word]; bits != 0; bits &= bits - 1)
                add_scaled(sum, 1, load(d_out, word * WARP + __ffs(bits) - 1, col));
        store(d_table, entry, col, sum);
    }
}

static __global__ void embed_backward_fixed_kernel(rs_matrix d_table, rs_matrix d_out,
                                                   rs_tokens tokens, uint64_t padding,
                                                   term_guard guard) {
    uint64_t row = thread_in_grid() / d_out.cols;
    uint64_t col = thread_in_grid() % d_out.cols;
    if (row < d_out.rows && entry_of(tokens, row) < d_table.rows && tokens.ids[row] != padding)
        atomicAdd(fixed_at(d_table, entry_of(tokens, row), col),
                  fixed_term(get(d_out, row, col), guard));
}

static void embed_backward(rs_device *device, rs_matrix d_table, rs_matrix d_out, rs_tokens tokens,
                           uint64_t padding) {
    if (d_table.dtype == RS_FIXED)
        return launch(device, embed_backward_fixed_kernel, for_elements(d_out.rows * d_out.cols),
                      d_table, d_out, tokens, padding, guard_for(device, 1));
    for (uint64_t first = 0; first < d_out.rows; first += ROWS_AT_ONCE) {
        uint64_t rows = rs_min(ROWS_AT_ONCE, d_out.rows - first);
        launch_shape shape = for_reductions(rows, d_out.cols);
        shape.shared_bytes = sizeof(matching_rows);
        launch(device, embed_backward_kernel, shape, d_table, rs_matrix_rows(d_out, first, rows),
               rs_tokens{tokens.ids + first, tokens.first}, padding);
    }
}

/* exp(a - b), and 0 where a is minus infinity, whatever b is. */
DEVICE float exp_of_difference(float a, float b) {
    return a == -INFINITY ? 0 : fast_exp2((a - b) * LOG2_E);
}

/* A block for each row, which it reads once: a thread scales its sum when it meets a new largest.
 */
static __global__ void softmax_parts_kernel(rs_softmax_part *parts, rs_matrix logits,
                                            rs_tokens targets) {
    uint64_t row = blockIdx.x;
    float largest = -INFINITY;
    float sum = 0;
    EACH_OWN_PACK (col, logits.cols) {
        pack values = load(logits, row, col);
        float before = largest;
        EACH_IN_PACK (i) {
            values.at[i] = col + i < logits.cols ? values.at[i] : -INFINITY;
            largest = fmaxf(largest, values.at[i]);
        }
        sum *= exp_of_difference(before, largest);
        EACH_IN_PACK (i) {
            sum += exp_of_difference(values.at[i], largest);
        }
    }
    float row_largest = block_max(largest);
    sum = block_sum(sum * exp_of_difference(largest, row_largest));
    uint64_t target = entry_of(targets, row);
    if (threadIdx.x == 0)
        parts[row] = {row_largest, sum, target < logits.cols ? get(logits, row, target) : 0};
}

static void softmax_parts(rs_device *device, rs_softmax_part *parts, rs_matrix logits,
                          rs_tokens targets) {
    launch(device, softmax_parts_kernel, for_reductions(logits.rows, logits.cols), parts, logits,
           targets);
}

/* Combines the parts into the softmax statistics of the whole vocabulary. */
DEVICE rs_softmax_part join_parts(const rs_cross_entropy &op, uint64_t row) {
    rs_softmax_part whole = {-INFINITY, 0, 0};
    for (uint64_t p = 0; p < op.part_count; p++)
        whole.largest = fmaxf(whole.largest, op.parts[p * op.logits.rows + row].largest);
    for (uint64_t p = 0; p < op.part_count; p++) {
        rs_softmax_part part = op.parts[p * op.logits.rows + row];
        whole.sum += part.sum * exp_of_difference(part.largest, whole.largest);
        whole.target += part.target;
    }
    return whole;
}

static __global__ void loss_kernel(double *loss, rs_cross_entropy op) {
    double sum = 0;
    for (uint64_t row = threadIdx.x; row < op.logits.rows; row += blockDim.x) {
        rs_softmax_part whole = join_parts(op, row);
        sum += rs_loss_term((double)whole.largest - whole.target + logf(whole.sum));
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        *loss += sum;
}

static __global__ void cross_entropy_kernel(rs_matrix d_logits, rs_cross_entropy op) {
    auto [row, col] = own_pack(d_logits.cols);
    if (row >= d_logits.rows)
        return;
    pack values = load(op.logits, row, col);
    rs_softmax_part whole = join_parts(op, row);
    float inverse_sum = 1 / whole.sum;
    uint64_t target = entry_of(op.targets, row);
    EACH_IN_PACK (i) {
        float probability = exp_of_difference(values.at[i], whole.largest) * inverse_sum;
        values.at[i] = (col + i == target ? probability - 1 : probability) * op.gradient_scale;
    }
    store(d_logits, row, col, values);
}

static void cross_entropy(rs_device *device, double *loss, rs_matrix d_logits,
                          const rs_cross_entropy *op) {
    launch(device, loss_kernel, for_reductions(1, op->logits.rows * PACK), loss, *op);
    launch(device, cross_entropy_kernel, for_packs(d_logits.rows, d_logits.cols), d_logits, *op);
}

void rs_gpu_use_vocabulary(rs_device *device) {
    device->embed = embed;
    device->embed_backward = embed_backward;
    device->softmax_parts = softmax_parts;
    device->cross_entropy = cross_entropy;
}
