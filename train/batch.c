#include "batch.h"

int64_t rs_batch_size(const rs_train_options *o, int64_t steps_taken) {
    if (!o->ramp_from || steps_taken >= o->ramp_steps)
        return o->global_batch;
    int64_t linear = o->ramp_from + steps_taken * (o->global_batch - o->ramp_from) / o->ramp_steps;
    return (int64_t)rs_min(rs_round_up(linear, o->ramp_unit), o->global_batch);
}

int64_t rs_next_larger_batch(const rs_train_options *o, int64_t steps_taken) {
    int64_t size = rs_batch_size(o, steps_taken);
    if (size == o->global_batch)
        return INT64_MAX;
    return (int64_t)rs_divide_up((size + 1 - o->ramp_from) * o->ramp_steps,
                                 o->global_batch - o->ramp_from);
}

int64_t rs_samples_before(const rs_train_options *o, int64_t steps_taken) {
    int64_t samples = 0;
    for (int64_t step = 0; step < steps_taken;) {
        int64_t end = (int64_t)rs_min(rs_next_larger_batch(o, step), steps_taken);
        samples += (end - step) * rs_batch_size(o, step);
        step = end;
    }
    return samples;
}

uint64_t rs_pass_count(rs_batch_split split, uint64_t samples) {
    return rs_divide_up(rs_divide_up(samples, split.data_ranks), split.micro_batch);
}

rs_samples rs_pass_samples(rs_batch_split split, uint64_t samples, uint64_t pass) {
    uint64_t end = samples * (split.data_rank + 1) / split.data_ranks;
    uint64_t first =
        rs_min(samples * split.data_rank / split.data_ranks + pass * split.micro_batch, end);
    return (rs_samples){.first = first, .count = rs_min(split.micro_batch, end - first)};
}
