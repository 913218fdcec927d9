#include "checkpoint/framework_options.h"

#include <math.h>

/* NaN for anything but a number. */
static double number(const json_object *object, const char *key) {
    const json_object *value = rs_json_get(object, key);
    bool is_number =
        json_object_is_type(value, json_type_double) || json_object_is_type(value, json_type_int);
    return is_number ? json_object_get_double(value) : NAN;
}

static double positive_or(double value, double otherwise) {
    return value > 0 ? value : otherwise;
}

static void put_known(rs_json_writer *json, const char *flag, double value) {
    if (value == floor(value) && fabs(value) <= 0x1p53)
        rs_json_put_integer(json, flag, (int64_t)value);
    else if (!isnan(value))
        rs_json_put_real(json, flag, value);
}

static void put_schedule(rs_json_writer *json, const char *name) {
    if (rs_same(name, "linear") || rs_same(name, "cosine") || rs_same(name, "constant"))
        rs_json_put_string(json, "schedule", name);
}

/* ---- Paddle. ---- */

/* The samples in one micro-batch of every data rank. NaN for several ranks without hybrid
 * parallelism, where the arguments do not record their number. */
static double paddle_pass(const json_object *args) {
    if (!rs_json_is_true(rs_json_get(args, "use_hybrid_parallel")))
        return number(args, "local_rank") == -1 ? number(args, "per_device_train_batch_size") : NAN;
    double dp = fmax(number(args, "data_parallel_degree"), number(args, "data_parallel_size"));
    double sharding =
        fmax(number(args, "sharding_parallel_degree"), number(args, "sharding_parallel_size"));
    return number(args, "per_device_train_batch_size") * fmax(dp, 1) * fmax(sharding, 1) /
           fmax(number(args, "context_parallel_size"), 1);
}

static void put_paddle_ramp(rs_json_writer *json, const json_object *args, double batch) {
    double first = number(args, "init_global_batch_size");
    double unit = positive_or(number(args, "batch_size_warmup_increment"), 1) * paddle_pass(args);
    if (!(first > 0 && number(args, "batch_size_warmup_steps") > 0))
        return;
    put_known(json, "ramp-from", first);
    put_known(json, "ramp-steps", number(args, "batch_size_warmup_steps"));
    put_known(json, "ramp-unit", unit > batch ? batch : unit);
}

/* A schedule that the trainer does not have is left unknown. Of Paddle's own, only the cosine takes
 * "min_lr". */
static void put_paddle_schedule(rs_json_writer *json, const json_object *args, double steps) {
    const char *name = rs_json_string(rs_json_get(args, "lr_scheduler_type"));
    const char *ernies = rs_json_string(rs_json_get(args, "lr_scheduler"));
    bool is_cosine = rs_same(name, "cosine");
    double warmup =
        positive_or(number(args, "warmup_steps"), floor(number(args, "warmup_ratio") * steps));
    double decay = floor(number(args, "decay_steps"));
    put_known(json, "steps", steps);
    put_known(json, "warmup-steps", rs_same(name, "constant") ? 0 : warmup);
    put_known(json, "decay-steps", decay > 0 && decay != steps ? decay : NAN);
    put_known(json, "min-lr", is_cosine ? number(args, "min_lr") : NAN);
    put_known(json, "min-lr", number(args, "min_learning_rate"));
    if ((ernies && rs_starts_with(ernies, "wsd")) ||
        (is_cosine && positive_or(number(args, "num_cycles"), 0.5) != 0.5))
        return;
    put_schedule(json, rs_same(name, "constant_with_warmup") ? "constant" : name);
}

/* Paddle loads the settings of adaptive clipping with its state, and warms up at a norm of 1. */
static void put_paddle_clip(rs_json_writer *json, const json_object *paddle) {
    static const char *const keys[] = {"clip-start", "clip-ratio", "clip-beta"};
    if (!rs_json_get(paddle, "clip-history"))
        return;
    rs_json_put_bool(json, "adaptive-clip", true);
    put_known(json, "clip", 1);
    for (size_t i = 0; i < RS_COUNT(keys); i++)
        put_known(json, keys[i], number(paddle, keys[i]));
}

static void put_paddle(rs_json_writer *json, const json_object *paddle, double batch) {
    static const char *const switches[][2] = {
        {"adaptive-clip", "adaptive_norm_clip"},
        {"shuffle", "dataloader_shuffle"},
    };
    const json_object *args = rs_json_get(paddle, "training_args");
    double steps = positive_or(number(rs_json_get(paddle, "trainer_state"), "max_steps"),
                               positive_or(number(args, "max_steps"), NAN));
    double clip = number(args, "max_grad_norm");
    put_paddle_ramp(json, args, batch);
    put_paddle_schedule(json, args, steps);
    put_known(json, "clip", clip < 0 ? 0 : clip);
    put_known(json, "clip-start", number(args, "start_clip_steps"));
    put_known(json, "clip-start", number(args, "adaptive_norm_start_clip_steps"));
    put_known(json, "clip-ratio", number(args, "adaptive_norm_clip_ratio"));
    for (size_t i = 0; i < RS_COUNT(switches); i++)
        if (rs_json_get(args, switches[i][1]))
            rs_json_put_value(json, switches[i][0], rs_json_get(args, switches[i][1]));
    put_paddle_clip(json, paddle);
    if (rs_same(rs_json_string(rs_json_get(args, "save_strategy")), "steps"))
        put_known(json, "save-every", positive_or(number(args, "save_steps"), NAN));
    put_known(json, "keep", positive_or(number(args, "save_total_limit"), NAN));
}

bool rs_saves_by_epoch(const rs_run_state *run) {
    const json_object *args = rs_json_get(rs_json_get(run->by_format, "paddle"), "training_args");
    return rs_same(rs_json_string(rs_json_get(args, "save_strategy")), "epoch");
}

/* ---- PyTorch's frameworks. ---- */

/* Megatron counts its schedule in samples. One that also changes the weight decay is left unknown.
 */
static void put_megatron(rs_json_writer *json, const json_object *megatron, double batch) {
    const json_object *scheduler = rs_json_get(megatron, "opt_param_scheduler");
    const char *style = rs_json_string(rs_json_get(scheduler, "lr_decay_style"));
    if (number(scheduler, "start_wd") == number(scheduler, "end_wd"))
        put_schedule(json, style);
    put_known(json, "min-lr", number(scheduler, "min_lr"));
    put_known(json, "warmup-steps", round(number(scheduler, "lr_warmup_steps") / batch));
    if (!rs_same(style, "constant"))
        put_known(json, "decay-steps", round(number(scheduler, "lr_decay_steps") / batch));
}

/* Whether a group has a matrix, or with `vectors` a norm or a bias. */
static bool has_members(const json_object *group, const rs_model *model, bool vectors) {
    const json_object *names = rs_json_get(group, "params");
    for (size_t i = 0; i < rs_json_length(names); i++) {
        const char *name = rs_json_string(rs_json_at(names, i));
        size_t index = name ? rs_map_get(&model->by_name, name) : RS_NONE;
        if (index != RS_NONE && (model->params.items[index].shape.ndim <= 1) == vectors)
            return true;
    }
    return false;
}

static bool decays_vectors(const rs_opened *checkpoint) {
    for (size_t i = 0; i < rs_json_length(checkpoint->run.groups); i++) {
        const json_object *group = rs_json_at(checkpoint->run.groups, i);
        if (number(group, "weight_decay") > 0 && has_members(group, &checkpoint->model, true))
            return true;
    }
    return false;
}

static bool is_false(const json_object *group, const char *key) {
    return rs_json_get(group, key) && !json_object_get_boolean(rs_json_get(group, key));
}

const char *rs_unsupported_param_groups(const rs_opened *checkpoint) {
    static const char *const shared[] = {"lr", "betas", "eps"};
    const rs_run_state *run = &checkpoint->run;
    double of_vectors = decays_vectors(checkpoint) ? run->weight_decay : 0;
    const json_object *first = NULL;
    for (size_t i = 0; i < rs_json_length(run->groups); i++) {
        const json_object *group = rs_json_at(run->groups, i);
        bool has_matrices = has_members(group, &checkpoint->model, false);
        bool has_vectors = has_members(group, &checkpoint->model, true);
        double decay = number(group, "weight_decay");
        if (!has_matrices && !has_vectors)
            continue;
        first = first ? first : group;
        for (size_t k = 0; k < RS_COUNT(shared); k++)
            if (!json_object_equal(rs_json_get(first, shared[k]), rs_json_get(group, shared[k])))
                return "parameter groups with rates, betas or epsilons of their own";
        if (!isnan(decay) &&
            ((has_matrices && decay != run->weight_decay) || (has_vectors && decay != of_vectors)))
            return "parameter groups with weight decays of their own";
        if (rs_json_is_true(rs_json_get(group, "amsgrad")) ||
            rs_json_is_true(rs_json_get(group, "maximize")) || is_false(group, "bias_correction") ||
            (decay > 0 && is_false(group, "decoupled_weight_decay")))
            return "an Adam that is not plain AdamW";
    }
    return NULL;
}

/* ---- All of them. ---- */

static double global_batch(const rs_run_state *run) {
    const json_object *args = rs_json_get(rs_json_get(run->by_format, "paddle"), "training_args");
    double recorded = number(args, "global_batch_size");
    RS_JSON_EACH (format, run->by_format)
        recorded = positive_or(recorded, number(format.value, "global_batch_size"));
    if (recorded > 0)
        return recorded;
    if (run->step > 0 && run->consumed_samples > 0 && run->consumed_samples % run->step == 0)
        return (double)run->consumed_samples / (double)run->step;
    return paddle_pass(args) * number(args, "gradient_accumulation_steps");
}

void rs_framework_options(rs_json_writer *json, const rs_opened *checkpoint) {
    const rs_run_state *run = &checkpoint->run;
    double batch = global_batch(run);
    rs_dtype dtype = rs_main_dtype(&checkpoint->model);
    put_known(json, "global-batch", batch);
    put_known(json, "seed", run->seed == RS_UNKNOWN ? NAN : (double)run->seed);
    put_known(json, "lr", run->learning_rate);
    put_known(json, "beta1", run->beta1);
    put_known(json, "beta2", run->beta2);
    put_known(json, "epsilon", run->epsilon);
    put_known(json, "weight-decay", run->weight_decay);
    if (decays_vectors(checkpoint))
        rs_json_put_bool(json, "decay-vectors", true);
    if (dtype == RS_F32 || dtype == RS_BF16)
        rs_json_put_string(json, "precision", dtype == RS_F32 ? "fp32" : "bf16");
    put_paddle(json, rs_json_get(run->by_format, "paddle"), batch);
    put_megatron(json, rs_json_get(run->by_format, "megatron"), batch);
}
