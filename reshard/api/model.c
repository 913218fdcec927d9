/* A checkpoint as the model that its config describes. */
#include "checkpoint.h"

#include "checkpoint/losses.h"
#include "checkpoint/quantised.h"
#include "family/family.h"
#include "family/model_class.h"

static rs_status dequantise(rs_checkpoint *checkpoint, rs_error *err) {
    const rs_options *options = &checkpoint->options;
    const rs_metadata *source = checkpoint->metadata;
    rs_request request = {.dtype = RS_F32, .is_weights_only = true};
    rs_disk *disk;
    RS_TRY(rs_disk_new(&disk, options->io ? options->io : &rs_posix_io, &checkpoint->arena, err));
    RS_TRY(rs_dequantise_source(&source, &request, options->open.rules_path, disk,
                                &checkpoint->arena, err));
    checkpoint->metadata = (rs_metadata *)source;
    const rs_param *quantised = rs_model_quantised(&source->model);
    const char *method = rs_config_quantisation(source->model.config);
    if (quantised)
        return rs_fail(err, RS_EUNSUPPORTED,
                       "%s is quantised (%s), as '%s' shows, and only block fp8 and MXFP4 can be "
                       "dequantised",
                       source->path, method ? method : "no config says how", quantised->name);
    return rs_arena_printf(&checkpoint->config, &checkpoint->arena, err, "%s",
                           json_object_to_json_string(source->model.config));
}

/* The built-in family says what a config describes, whatever rules have read the checkpoint. */
static rs_status check_tensors(const rs_model *stored, rs_arena *arena, rs_error *err) {
    rs_model model;
    rs_model_init(&model);
    model.config = stored->config;
    RS_TRY(rs_family_find(&model.family, model.config, arena, err));
    if (!model.family)
        return rs_fail(err, RS_EUNSUPPORTED, "\"model_type\" is %s, which no built-in family has",
                       json_object_to_json_string(rs_json_get(model.config, "model_type")));
    if (stored->misfit)
        return rs_fail(err, RS_EUSAGE, "%s", stored->misfit);
    RS_TRY(rs_family_add_params(&model, arena, err));
    RS_EACH (param, stored->params) {
        size_t index = rs_map_get(&model.by_name, param->name);
        const rs_param *wanted = index == RS_NONE ? NULL : &model.params.items[index];
        if (!wanted || !rs_same(wanted->name, param->name))
            return rs_fail(err, RS_EUNSUPPORTED, "the model has no place for '%s'%s", param->name,
                           rs_starts_with(param->name, "embed_tokens.")
                               ? ", as a base model without an output head names it"
                               : "");
        if (!rs_shape_equal(&wanted->shape, &param->shape))
            return rs_fail(err, RS_EUSAGE, "'%s' has the shape %s, but %s in the checkpoint",
                           param->name, rs_shape_label(&wanted->shape).text,
                           rs_shape_label(&param->shape).text);
    }
    RS_EACH (param, model.params) {
        size_t index = rs_map_get(&stored->by_name, param->name);
        if (index == RS_NONE || !rs_same(stored->params.items[index].name, param->name))
            return rs_fail(err, RS_EUSAGE, "the checkpoint lacks '%s'", param->name);
    }
    return RS_OK;
}

static rs_status make_model(rs_checkpoint *checkpoint, rs_error *err) {
    const rs_metadata *source = checkpoint->metadata;
    RS_EACH (param, source->model.params)
        if (strstr(param->name, ".lora_"))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "%s has adapters, such as '%s'; merge them first, with reshard convert "
                           "--to hf, and --base MODEL if it lacks the base weights",
                           source->path, param->name);
    if (!source->model.config)
        return rs_fail(err, RS_EUSAGE, "%s has no config.json; give the model's with --config",
                       source->path);
    RS_EACH (state, source->extra_states)
        if (state->is_of_model && !rs_request_drops(&checkpoint->options.request, state->name))
            return rs_fail(err, RS_EUNSUPPORTED,
                           "%s has %s, which its config does not describe; to go without, give "
                           "--drop %s",
                           source->path, state->what, state->name);
    RS_TRY(dequantise(checkpoint, err));
    if (check_tensors(&checkpoint->metadata->model, &checkpoint->arena, err) != RS_OK)
        return rs_wrap(err, "%s is not the model of its config", source->path);
    return RS_OK;
}

rs_status rs_checkpoint_open_model(rs_checkpoint **out, const char *path, const rs_options *options,
                                   rs_error *err) {
    rs_options weights_only = options ? *options : (rs_options){0};
    weights_only.request.is_weights_only = true;
    RS_TRY(rs_checkpoint_open(out, path, &weights_only, err));
    rs_status status = make_model(*out, err);
    if (status != RS_OK) {
        rs_checkpoint_free(*out);
        *out = NULL;
    }
    return status;
}
