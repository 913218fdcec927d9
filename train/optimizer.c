#include "optimizer.h"

#include <math.h>

double rs_learning_rate(const rs_train_options *o, int64_t steps_taken) {
    if (steps_taken < o->warmup_steps)
        return o->lr * ((double)steps_taken / (double)o->warmup_steps);
    if (o->schedule == RS_CONSTANT)
        return o->lr;
    int64_t end = o->decay_steps ? o->decay_steps : o->steps;
    double remaining =
        fmax((double)(end - steps_taken), 0) / fmax((double)(end - o->warmup_steps), 1);
    double fraction = o->schedule == RS_LINEAR ? remaining : 0.5 * (1 - cos(M_PI * remaining));
    return o->min_lr + (o->lr - o->min_lr) * fraction;
}

void rs_optimizer_update(const rs_state *state, const rs_clipper *clipper, double lr,
                         int64_t updates_made) {
    const rs_train_options *o = clipper->options;
    double step = (double)updates_made + 1;
    rs_adamw op = {
        .rate1 = (float)(1 - o->beta1),
        .rate2 = (float)(1 - o->beta2),
        .step_size = (float)(lr / (1 - pow(o->beta1, step))),
        .root_correction = (float)(1 / sqrt(1 - pow(o->beta2, step))),
        .epsilon = (float)o->epsilon,
    };
    RS_EACH (tensor, state->tensors) {
        double clipped = clipper->factors[tensor->param - clipper->model->params.items];
        op.gradient_scale = (float)(clipped * state->gradient_scale);
        op.master = tensor->master;
        op.moment1 = tensor->moment1;
        op.moment2 = tensor->moment2;
        op.gradient = rs_owned(tensor, &tensor->bucket->gradients);
        op.weight = rs_owned(tensor, &tensor->bucket->weights);
        bool decays = o->decay_vectors || tensor->param->shape.ndim > 1;
        op.decay = decays ? (float)(1 - lr * o->weight_decay) : 1;
        state->device->adamw(state->device, &op);
    }
}

void rs_optimizer_round_masters(const rs_state *state) {
    RS_EACH (tensor, state->tensors)
        state->device->add(state->device, rs_owned(tensor, &tensor->bucket->weights), RS_NO_MATRIX,
                           rs_dense(tensor->master, RS_F32, 1, tensor->owned), RS_NO_DROPOUT);
}
