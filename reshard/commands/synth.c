/* A made-up training state: each value is a function of the seed, parameter, slot and index. */
#include "command.h"

#include "layout/family.h"

#define SYNTH_STEP 1000

static rs_status provide(const rs_catalog *catalog, const rs_matrix *values, size_t index, int slot,
                         rs_rect rect, rs_error *err) {
    static const float ranges[][2] = {
        [RS_WEIGHT] = {-0.05F, 0.05F},
        [RS_MASTER] = {-0.05F, 0.05F},
        [RS_MOMENT1] = {-1e-3F, 1e-3F},
        [RS_MOMENT2] = {1e-8F, 1e-6F},
    };
    (void)err;
    const rs_param *param = &catalog->model.params.items[index];
    uint64_t width = rs_shape_cols(&param->shape);
    uint64_t key = rs_mix(rs_mix(rs_mix(catalog->run.seed) + rs_hash_name(param->name)) + slot);
    rs_matrix_randomize(values, (rs_position){rect.row * width + rect.col, width}, key,
                        ranges[slot][0], ranges[slot][1]);
    return RS_OK;
}

/* bf16 weights that are their rounded masters, but for parameters that the rules keep in fp32. */
static rs_status add_slots(rs_catalog *catalog, rs_error *err) {
    rs_recipes recipes;
    RS_TRY(rs_recipes_make(&recipes, &catalog->model, &catalog->layout, catalog->arena, err));
    RS_EACH (recipe, recipes.list) {
        rs_slot *slots = catalog->model.params.items[recipe->parts[0]].slots;
        for (int slot = RS_WEIGHT; slot <= RS_MOMENT2; slot++)
            slots[slot] = (rs_slot){.dtype = RS_F32, .origin = slot};
        if (recipe->keeps_fp32)
            slots[RS_MASTER] = (rs_slot){0};
        else
            slots[RS_WEIGHT] = (rs_slot){.dtype = RS_BF16, .origin = RS_MASTER};
    }
    return RS_OK;
}

static rs_status make_run_state(rs_catalog *catalog, uint64_t seed, rs_error *err) {
    static const char scheduler[] = "{\"last_epoch\": 1000, \"last_lr\": 0.0001}";
    rs_run_state *run = &catalog->run;
    run->step = SYNTH_STEP;
    run->seed = (int64_t)(seed & INT64_MAX);
    run->beta1 = 0.9;
    run->beta2 = 0.999;
    rs_model_make_beta_powers(&catalog->model, run->step, run->beta1, run->beta2);
    return rs_json_parse(&run->scheduler, scheduler, strlen(scheduler), catalog->arena, err);
}

static rs_status synth(rs_command *command) {
    rs_error *err = command->err;
    rs_catalog catalog;
    rs_catalog_init(&catalog, command->arena);
    catalog.path = command->paths[0];
    catalog.format = "native";
    catalog.layout.dialect = RS_LOGICAL;
    catalog.provide = provide;
    rs_file *file;
    json_object *config;
    RS_TRY(rs_file_open(&file, command->disk, catalog.path, err));
    RS_TRY(rs_json_load(&config, file, command->arena, err));
    RS_TRY(rs_catalog_adopt_config(&catalog, config, command->options->open.rules_path,
                                   command->disk, err));
    if (!catalog.model.family)
        return rs_fail(err, RS_EUSAGE,
                       "the \"model_type\" of %s is of no built-in family; give --rules",
                       catalog.path);
    RS_TRY(rs_family_add_params(&catalog.model, command->arena, err));
    RS_TRY(add_slots(&catalog, err));
    RS_TRY(make_run_state(&catalog, command->options->seed, err));
    return rs_command_write(command, &catalog);
}

rs_status rs_synth(rs_report **out, const char *config, const char *destination,
                   const rs_options *options, rs_error *err) {
    return rs_command_run(out, synth, config, destination, options, err);
}
