#include "blank.h"

#include "checkpoint/source.h"
#include "family/family.h"

/* bf16 weights that are their rounded masters, but for parameters that the rules keep in fp32. */
static rs_status add_slots(rs_metadata *metadata, rs_error *err) {
    rs_recipes recipes;
    RS_TRY(rs_recipes_make(&recipes, &metadata->model, &metadata->layout, metadata->arena, err));
    RS_EACH (recipe, recipes.list) {
        rs_slot *slots = metadata->model.params.items[recipe->parts.items[0].param].slots;
        for (int slot = RS_WEIGHT; slot <= RS_MOMENT2; slot++)
            slots[slot] = (rs_slot){.dtype = RS_F32, .origin = slot};
        if (recipe->keeps_fp32)
            slots[RS_MASTER] = (rs_slot){0};
        else
            slots[RS_WEIGHT] = (rs_slot){.dtype = RS_BF16, .origin = RS_MASTER};
        if (!recipe->is_buffer)
            continue;
        slots[RS_WEIGHT].origin = RS_WEIGHT;
        for (int slot = RS_MASTER; slot <= RS_MOMENT2; slot++)
            slots[slot] = (rs_slot){0};
    }
    return RS_OK;
}

rs_status rs_blank_state(rs_metadata *out, const char *config_path, const char *rules_path,
                         rs_disk *disk, rs_arena *arena, rs_error *err) {
    rs_file *file;
    json_object *config;
    rs_metadata_init(out, arena);
    out->format = "native";
    out->layout.dialect = RS_LOGICAL;
    RS_TRY(rs_arena_printf(&out->path, arena, err, "%s", config_path));
    RS_TRY(rs_file_open(&file, disk, out->path, err));
    RS_TRY(rs_json_load(&config, file, arena, err));
    RS_TRY(rs_metadata_adopt_config(out, config, rules_path, disk, err));
    if (!out->model.family)
        return rs_fail(err, RS_EUSAGE,
                       "the \"model_type\" of %s is of no built-in family; give --rules",
                       out->path);
    RS_TRY(rs_family_add_params(&out->model, arena, err));
    return add_slots(out, err);
}
