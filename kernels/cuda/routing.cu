/* Routing tokens to experts. The counts stay on the device, where `products` reads them. */
#include "common.cuh"

/* What the first kernel leaves for the second: (rows, chosen). */
struct choice {
    uint32_t expert;
    float weight;
};

/* Larger for a higher logit, and then for an earlier expert. NaN has its place too. */
DEVICE uint64_t rank_of(float logit, uint32_t expert) {
    uint32_t bits = __float_as_uint(logit + 0); /* -0 becomes 0 */
    return (uint64_t)(bits >> 31 ? ~bits : bits | 1U << 31) << 32 | ~expert;
}

/* The highest rank that is at most `limit`. */
DEVICE uint64_t best_rank(const float *logits, uint64_t experts, uint64_t limit) {
    uint64_t best = 0;
    for (uint32_t expert = lane(); expert < experts; expert += WARP) {
        uint64_t rank = rank_of(logits[expert], expert);
        best = rank <= limit && rank > best ? rank : best;
    }
    UNROLLED for (int distance = WARP / 2; distance > 0; distance /= 2) {
        uint64_t other = __shfl_xor_sync(ALL_LANES, best, distance);
        best = other > best ? other : best;
    }
    return best;
}

/* A warp for each token. */
static __global__ void choose_kernel(choice *choices, rs_routing op) {
    uint64_t row = thread_in_grid() / WARP;
    if (row >= op.scores.rows)
        return;
    float *scores = (float *)address(op.scores, row, 0);
    choice *own = choices + row * op.chosen;
    float largest = 0;
    float of_chosen = 0;
    float of_all = 0;
    for (uint64_t i = 0, rank = 0; i < op.chosen; i++) {
        rank = best_rank(scores, op.scores.cols, rank - 1);
        uint32_t expert = ~(uint32_t)rank;
        largest = i == 0 ? scores[expert] : largest;
        float weight = expf(scores[expert] - largest);
        of_chosen += weight;
        if (lane() == 0)
            own[i] = {expert, weight};
    }
    for (uint64_t expert = lane(); expert < op.scores.cols; expert += WARP)
        of_all += expf(scores[expert] - largest);
    of_all = warp_sum(of_all);
    for (uint64_t i = 0; i < op.chosen && lane() == 0; i++)
        own[i].weight /= op.keeps_probabilities ? of_all : of_chosen;
    __syncwarp(); /* every lane has read the logits */
    for (uint64_t expert = lane(); expert < op.scores.cols; expert += WARP)
        scores[expert] = expf(scores[expert] - largest) / of_all;
}

/* A block for each expert and sequence. It numbers the tokens that chose the expert. */
static __global__ void dispatch_kernel(rs_routing op, const choice *choices) {
    uint32_t sequences = (uint32_t)(op.capacity / op.sequence_length);
    uint32_t expert = blockIdx.x / sequences;
    uint64_t begin = blockIdx.x % sequences * op.sequence_length;
    uint64_t end = smaller(begin + op.sequence_length, op.scores.rows);
    uint64_t first_slot = blockIdx.x * op.sequence_length;
    uint32_t count = 0;
    for (uint64_t first = begin; first < end; first += blockDim.x) {
        uint64_t row = first + threadIdx.x;
        uint64_t found = UINT64_MAX;
        for (uint64_t at = row * op.chosen; row < end && at < (row + 1) * op.chosen; at++)
            found = choices[at].expert == expert ? at : found;
        uint32_t takers = __ballot_sync(ALL_LANES, found != UINT64_MAX);
        const warp_results<int> &counts = publish(__popc(takers));
        uint64_t slot = first_slot + count + __popc(takers & ((1U << lane()) - 1));
        for (int other = 0; other < (int)blockDim.x / WARP; other++) {
            slot += other < warp() ? counts.at[other] : 0;
            count += counts.at[other];
        }
        if (found != UINT64_MAX) {
            op.slots[found] = (uint32_t)slot;
            op.tokens[slot] = (uint32_t)row;
            op.weights[slot] = choices[found].weight;
        }
    }
    for (uint64_t slot = count + threadIdx.x; slot < op.sequence_length; slot += blockDim.x) {
        op.tokens[first_slot + slot] = RS_NO_TOKEN;
        op.weights[first_slot + slot] = 0;
    }
    if (threadIdx.x == 0)
        op.counts[blockIdx.x] = (float)count;
}

static void route(rs_device *device, const rs_routing *op) {
    uint64_t groups = op->scores.cols * (op->capacity / op->sequence_length);
    choice *choices =
        (choice *)rs_gpu_workspace(device, op->scores.rows * op->chosen * sizeof(choice));
    launch(device, choose_kernel, for_elements(op->scores.rows * WARP), choices, *op);
    launch(device, dispatch_kernel, for_reductions(groups, op->sequence_length * PACK), *op,
           choices);
}

/* A warp for each token. */
static __global__ void route_backward_kernel(double *losses, rs_matrix d_scores,
                                             const float *d_weights, rs_balance balance,
                                             rs_routing op) {
    uint64_t row = thread_in_grid() / WARP;
    if (row >= d_scores.rows)
        return;
    uint64_t sequences = op.capacity / op.sequence_length;
    const uint32_t *slots = op.slots + row * op.chosen;
    const float *loads = balance.loads + row / op.sequence_length;
    float mean_load = 0;
    float mean_d_weight = 0;
    for (uint64_t expert = lane(); expert < d_scores.cols; expert += WARP)
        mean_load = fmaf(get(op.scores, row, expert), loads[expert * sequences], mean_load);
    mean_load = warp_sum(mean_load);
    for (uint64_t i = 0; i < op.chosen; i++)
        mean_d_weight = fmaf(op.weights[slots[i]], d_weights[slots[i]], mean_d_weight);
    if (lane() == 0)
        losses[row] = rs_loss_term((double)balance.factor * mean_load);
    for (uint64_t expert = lane(); expert < d_scores.cols; expert += WARP) {
        float gradient = (loads[expert * sequences] - mean_load) * get(op.scores, row, expert) *
                         balance.factor * balance.gradient_scale;
        float among_chosen = op.keeps_probabilities ? 0 : mean_d_weight;
        if (op.keeps_probabilities)
            gradient -= get(op.scores, row, expert) * mean_d_weight;
        for (uint64_t i = 0; i < op.chosen; i++)
            if (slots[i] - expert * op.capacity < op.capacity)
                gradient += op.weights[slots[i]] * (d_weights[slots[i]] - among_chosen);
        set(d_scores, row, expert, gradient);
    }
}

static void route_backward(rs_device *device, double *loss, rs_matrix d_scores,
                           const float *d_weights, const rs_balance *balance,
                           const rs_routing *op) {
    double *losses = (double *)rs_gpu_workspace(device, d_scores.rows * sizeof(double));
    launch(device, route_backward_kernel, for_elements(d_scores.rows * WARP), losses, d_scores,
           d_weights, *balance, *op);
    rs_gpu_add_parts(device, loss, losses, d_scores.rows);
}

void rs_gpu_use_routing(rs_device *device) {
    device->route = route;
    device->route_backward = route_backward;
}
