#include "parallel/linear.h"

#include "log/profile.h"

static uint64_t common_divisor(uint64_t a, uint64_t b) {
    return b == 0 ? a : common_divisor(b, a % b);
}

rs_status rs_linear_partition(rs_linear *linear, const rs_state *state, rs_linear_kind kind,
                              uint64_t units, rs_error *err) {
    const rs_group *tp = state->grid->tp;
    uint64_t ranks = linear->weight->is_split ? tp->size : 1;
    linear->kind = kind;
    linear->partitions = state->grain ? common_divisor(state->grain, units) : ranks;
    linear->own_partitions = linear->partitions / ranks;
    linear->first_partition = ranks > 1 ? tp->rank * linear->own_partitions : 0;
    if (linear->partitions % ranks != 0)
        return rs_fail(err, RS_EUSAGE,
                       "--exact cannot pad '%s': use a --tp that divides its %" PRIu64 " rows",
                       linear->weight->param->name, units);
    return RS_OK;
}

void rs_all_reduce_tp(const rs_state *state, const rs_tensor *tensor, rs_matrix terms) {
    if (tensor->is_split)
        rs_all_reduce(state->grid->tp, terms);
}

/* The first of the matrices that one operand of a batch of products consists of. */
typedef struct batched_operand {
    rs_matrix first;
    uint64_t per_sequence;
    uint64_t per_partition;
} batched_operand;

static batched_operand transposed(batched_operand o) {
    return (batched_operand){.first = rs_matrix_transposed(o.first),
                             .per_sequence = o.per_sequence,
                             .per_partition = o.per_partition};
}

/* Whether a product must be made sequence by sequence. */
static bool is_batched(const rs_linear_pass *pass) {
    return pass->state->grain || pass->counts;
}

/* The operand for a matrix with a row for each token, whose columns are `partitions` partitions. */
static batched_operand of_tokens(const rs_linear_pass *pass, rs_matrix m, uint64_t partitions) {
    uint64_t rows = is_batched(pass) ? pass->sequence_length : m.rows;
    rs_matrix first = rs_matrix_cols(rs_matrix_rows(m, 0, rows), 0, m.cols / partitions);
    return (batched_operand){.first = first,
                             .per_sequence = rows * m.row_stride,
                             .per_partition = partitions > 1 ? first.cols : 0};
}

static batched_operand of_inputs(const rs_linear_pass *pass, const rs_linear *linear, rs_matrix m) {
    return of_tokens(pass, m, linear->kind == RS_ROW_PARALLEL ? linear->own_partitions : 1);
}

static batched_operand of_outputs(const rs_linear_pass *pass, const rs_linear *linear,
                                  rs_matrix m) {
    return of_tokens(pass, m, linear->kind == RS_COLUMN_PARALLEL ? linear->own_partitions : 1);
}

/* The operand for the weight or its gradient. */
static batched_operand of_weight(const rs_linear *linear, rs_matrix m) {
    if (linear->kind == RS_ROW_PARALLEL)
        return (batched_operand){.first = rs_matrix_cols(m, 0, m.cols / linear->own_partitions),
                                 .per_sequence = 0,
                                 .per_partition = m.cols / linear->own_partitions};
    return (batched_operand){.first = rs_matrix_rows(m, 0, m.rows / linear->own_partitions),
                             .per_sequence = 0,
                             .per_partition = m.rows / linear->own_partitions * m.row_stride};
}

static void multiply(const rs_linear_pass *pass, const rs_linear *linear, uint64_t rows,
                     batched_operand c, batched_operand a, batched_operand b, bool accumulate) {
    rs_device *device = pass->state->device;
    rs_products op = {
        .c = c.first,
        .a = a.first,
        .b = b.first,
        .sequences = rows / pass->sequence_length,
        .partitions = linear->own_partitions,
        .per_sequence = {.c = c.per_sequence, .a = a.per_sequence, .b = b.per_sequence},
        .per_partition = {.c = c.per_partition, .a = a.per_partition, .b = b.per_partition},
        .accumulate = accumulate,
        .counts = pass->counts,
    };
    double begin = rs_profile_product_clock(pass->state->profile);
    if (is_batched(pass))
        device->products(device, &op);
    else
        device->matmul(device, op.c, op.a, op.b, accumulate);
    rs_profile_add_product(pass->state->profile, begin);
}

static bool keeps_terms_apart(const rs_linear_pass *pass, const rs_linear *linear) {
    return pass->state->grain && linear->partitions > 1;
}

static rs_matrix term_of(const rs_linear_pass *pass, rs_matrix sum, uint64_t partition) {
    return rs_dense(pass->terms + partition * sum.rows * sum.cols, RS_F32, sum.rows, sum.cols);
}

/* Where this rank's partitions put their terms of a sum. */
static batched_operand of_terms(const rs_linear_pass *pass, const rs_linear *linear,
                                rs_matrix sum) {
    if (!keeps_terms_apart(pass, linear))
        return of_tokens(pass, sum, 1);
    batched_operand terms = of_tokens(pass, term_of(pass, sum, linear->first_partition), 1);
    terms.per_partition = sum.rows * sum.cols;
    return terms;
}

static void add_up_terms(const rs_linear_pass *pass, const rs_linear *linear, rs_matrix sum) {
    const rs_state *state = pass->state;
    if (!keeps_terms_apart(pass, linear)) {
        rs_all_reduce_tp(state, linear->weight, sum);
        return;
    }
    if (linear->weight->is_split)
        rs_communicate(state->grid->tp, RS_ALL_GATHER,
                       rs_dense(pass->terms, RS_F32, linear->partitions * sum.rows, sum.cols), 0);
    for (uint64_t partition = 1; partition < linear->partitions; partition++)
        state->device->add(state->device, sum, partition == 1 ? term_of(pass, sum, 0) : sum,
                           term_of(pass, sum, partition), RS_NO_DROPOUT);
}

rs_matrix rs_linear_columns(rs_matrix y, const rs_linear *linears, size_t index) {
    uint64_t first = 0;
    for (size_t i = 0; i < index; i++)
        first += linears[i].weight->rect.rows;
    return rs_matrix_cols(y, first, linears[index].weight->rect.rows);
}

/* The weights or the gradients of as many layers from `*next` on as are one matrix, and their
 * columns of y. */
typedef struct joined_layers {
    rs_matrix tensor;
    rs_matrix y;
} joined_layers;

/* Separate allocations may be neighbours by chance, which must not decide the bits. */
static joined_layers join(size_t *next, const rs_linear_pass *pass, const rs_linear *linears,
                          size_t count, rs_matrix y, bool of_gradients) {
    rs_matrix (*matrix_of)(const rs_tensor *) = of_gradients ? rs_gradient : rs_weight;
    const rs_bucket *first = linears[*next].weight->bucket;
    joined_layers joined = {.tensor = matrix_of(linears[*next].weight),
                            .y = rs_linear_columns(y, linears, *next)};
    while (++*next < count && !pass->state->grain) {
        const rs_bucket *bucket = linears[*next].weight->bucket;
        rs_matrix more = matrix_of(linears[*next].weight);
        bool are_transient = of_gradients
                                 ? first->gradients.is_transient && bucket->gradients.is_transient
                                 : first->weights.is_transient && bucket->weights.is_transient;
        if ((bucket != first && !are_transient) ||
            more.data != rs_matrix_at(&joined.tensor, joined.tensor.rows, 0))
            break;
        joined.tensor.rows += more.rows;
        joined.y.cols += more.rows;
    }
    return joined;
}

void rs_linear_forward(const rs_linear_pass *pass, rs_matrix y, const rs_linear *linears,
                       size_t count, rs_matrix x) {
    rs_device *device = pass->state->device;
    bool is_sum = linears->kind == RS_ROW_PARALLEL;
    for (size_t next = 0; next < count;) {
        joined_layers j = join(&next, pass, linears, count, y, false);
        multiply(pass, linears, x.rows,
                 is_sum ? of_terms(pass, linears, y) : of_outputs(pass, linears, j.y),
                 of_inputs(pass, linears, x), transposed(of_weight(linears, j.tensor)), false);
    }
    if (is_sum)
        add_up_terms(pass, linears, y);
    for (size_t i = 0; i < count; i++) {
        if (!linears[i].bias)
            continue;
        rs_matrix own = rs_linear_columns(y, linears, i);
        rs_matrix bias = rs_weight(linears[i].bias);
        bias.row_stride = 0;
        device->add(device, own, bias, own, RS_NO_DROPOUT);
    }
}

void rs_linear_input_gradient(const rs_linear_pass *pass, rs_matrix d_x, const rs_linear *linears,
                              size_t count, rs_matrix d_y) {
    bool is_sum = linears->kind == RS_COLUMN_PARALLEL;
    batched_operand target = is_sum ? of_terms(pass, linears, d_x) : of_inputs(pass, linears, d_x);
    for (size_t next = 0; next < count;) {
        bool accumulate = next > 0;
        joined_layers j = join(&next, pass, linears, count, d_y, false);
        multiply(pass, linears, d_x.rows, target, of_outputs(pass, linears, j.y),
                 of_weight(linears, j.tensor), accumulate);
    }
    if (is_sum)
        add_up_terms(pass, linears, d_x);
}

void rs_linear_weight_gradient(const rs_linear_pass *pass, const rs_linear *linears, size_t count,
                               rs_matrix d_y, rs_matrix x) {
    rs_device *device = pass->state->device;
    for (size_t next = 0; next < count;) {
        joined_layers j = join(&next, pass, linears, count, d_y, true);
        multiply(pass, linears, x.rows, of_weight(linears, j.tensor),
                 transposed(of_outputs(pass, linears, j.y)), of_inputs(pass, linears, x), true);
    }
    for (size_t i = 0; i < count; i++)
        if (linears[i].bias)
            device->sum_rows(device, rs_gradient(linears[i].bias),
                             rs_linear_columns(d_y, linears, i));
}
