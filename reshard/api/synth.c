/* A made-up training state: each value is a function of the seed, parameter, slot and index. */
#include "command.h"

#include "blank.h"

#define SYNTH_STEP 1000
#define SYNTH_RATE 1e-4

static rs_status provide(const rs_metadata *metadata, const rs_matrix *values, size_t index,
                         int slot, rs_rect rect, rs_error *err) {
    static const float ranges[][2] = {
        [RS_WEIGHT] = {-0.05F, 0.05F},
        [RS_MASTER] = {-0.05F, 0.05F},
        [RS_MOMENT1] = {-1e-3F, 1e-3F},
        [RS_MOMENT2] = {1e-8F, 1e-6F},
    };
    (void)err;
    const rs_param *param = &metadata->model.params.items[index];
    uint64_t width = rs_shape_cols(&param->shape);
    uint64_t key = rs_mix(rs_mix(rs_mix(metadata->run.seed) + rs_hash_name(param->name)) + slot);
    rs_matrix_randomize(values, (rs_position){rect.row * width + rect.col, width}, key,
                        ranges[slot][0], ranges[slot][1]);
    return RS_OK;
}

static rs_status make_run_state(rs_metadata *metadata, uint64_t seed, const rs_settings *given,
                                rs_error *err) {
    rs_run_state *run = &metadata->run;
    run->step = SYNTH_STEP;
    run->seed = (int64_t)(seed & INT64_MAX);
    run->beta1 = given->beta1.is_given ? given->beta1.value : 0.9;
    run->beta2 = given->beta2.is_given ? given->beta2.value : 0.999;
    run->epsilon = given->epsilon.is_given ? given->epsilon.value : 1e-8;
    run->weight_decay = given->weight_decay.is_given ? given->weight_decay.value : 0;
    rs_model_make_beta_powers(&metadata->model, run->step, run->beta1, run->beta2);
    return rs_run_make_scheduler(run, SYNTH_RATE, metadata->arena, err);
}

static rs_status synth(rs_command *command) {
    rs_error *err = command->err;
    rs_metadata metadata;
    RS_TRY(rs_blank_state(&metadata, command->paths[0], command->options->open.rules_path,
                          command->disk, command->arena, err));
    metadata.provide = provide;
    RS_TRY(rs_command_read_job(command, &metadata));
    RS_TRY(make_run_state(&metadata, command->options->seed, &command->options->request.settings,
                          err));
    return rs_command_write(command, &metadata);
}

rs_status rs_synth(rs_report **out, const char *config, const char *destination,
                   const rs_options *options, rs_error *err) {
    return rs_command_run(out, synth, config, destination, options, err);
}
