/* Routing tokens to experts. It is so little work that every kernel set uses these references. */
#include "internal.h"

static float *scores_of(const rs_routing *op, uint64_t row) {
    return (float *)rs_matrix_at(&op->scores, row, 0);
}

static bool is_among(const rs_routing *op, const uint32_t *slots, uint64_t count, uint64_t expert) {
    for (uint64_t i = 0; i < count; i++)
        if (slots[i] / op->capacity == expert)
            return true;
    return false;
}

/* The best expert that a token has not chosen yet. There is one even if the scores are NaN. */
static uint64_t next_expert(const rs_routing *op, uint64_t row, uint64_t chosen_so_far) {
    const float *logits = scores_of(op, row);
    uint64_t best = UINT64_MAX;
    for (uint64_t expert = 0; expert < op->scores.cols; expert++)
        if ((best == UINT64_MAX || logits[expert] > logits[best]) &&
            !is_among(op, op->slots + row * op->chosen, chosen_so_far, expert))
            best = expert;
    return best;
}

static void route_token(const rs_routing *op, uint64_t row) {
    uint64_t sequence = row / op->sequence_length;
    uint32_t *slots = op->slots + row * op->chosen;
    float *scores = scores_of(op, row);
    for (uint64_t i = 0; i < op->chosen; i++) {
        uint64_t group = next_expert(op, row, i) * (op->capacity / op->sequence_length) + sequence;
        slots[i] = (uint32_t)(group * op->sequence_length + (uint64_t)op->counts[group]++);
        op->tokens[slots[i]] = (uint32_t)row;
    }
    double largest = scores[slots[0] / op->capacity];
    double of_chosen = 0;
    double of_all = 0;
    for (uint64_t i = 0; i < op->chosen; i++)
        of_chosen += exp(scores[slots[i] / op->capacity] - largest);
    for (uint64_t expert = 0; expert < op->scores.cols; expert++)
        of_all += exp(scores[expert] - largest);
    for (uint64_t i = 0; i < op->chosen; i++)
        op->weights[slots[i]] = (float)(exp(scores[slots[i] / op->capacity] - largest) /
                                        (op->keeps_probabilities ? of_all : of_chosen));
    for (uint64_t expert = 0; expert < op->scores.cols; expert++)
        scores[expert] = (float)(exp(scores[expert] - largest) / of_all);
}

static void route(rs_device *device, const rs_routing *op) {
    (void)device;
    for (uint64_t slot = 0; slot < op->scores.cols * op->capacity; slot++) {
        op->tokens[slot] = RS_NO_TOKEN;
        op->weights[slot] = 0;
        op->counts[slot / op->sequence_length] = 0;
    }
    for (uint64_t row = 0; row < op->scores.rows; row++)
        route_token(op, row);
}

static void route_backward(rs_device *device, double *loss, rs_matrix d_scores,
                           const float *d_weights, const rs_balance *balance,
                           const rs_routing *op) {
    (void)device;
    uint64_t sequences = op->capacity / op->sequence_length;
    for (uint64_t row = 0; row < d_scores.rows; row++) {
        const uint32_t *slots = op->slots + row * op->chosen;
        const float *probabilities = scores_of(op, row);
        const float *loads = balance->loads + row / op->sequence_length;
        double mean_load = 0;
        double mean_d_weight = 0;
        for (uint64_t expert = 0; expert < d_scores.cols; expert++)
            mean_load += (double)probabilities[expert] * loads[expert * sequences];
        for (uint64_t i = 0; i < op->chosen; i++)
            mean_d_weight += (double)op->weights[slots[i]] * d_weights[slots[i]];
        *loss += rs_loss_term(balance->factor * mean_load);
        for (uint64_t expert = 0; expert < d_scores.cols; expert++) {
            double gradient = (loads[expert * sequences] - mean_load) * probabilities[expert] *
                              balance->factor * balance->gradient_scale;
            double among_chosen = op->keeps_probabilities ? 0 : mean_d_weight;
            if (op->keeps_probabilities)
                gradient -= probabilities[expert] * mean_d_weight;
            for (uint64_t i = 0; i < op->chosen; i++)
                if (slots[i] / op->capacity == expert)
                    gradient += op->weights[slots[i]] * (d_weights[slots[i]] - among_chosen);
            rs_cpu_set(d_scores, row, expert, gradient);
        }
    }
}

void rs_cpu_use_reference_routing(rs_device *device) {
    device->route = route;
    device->route_backward = route_backward;
}
