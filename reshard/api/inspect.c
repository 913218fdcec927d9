/* The inspect command: report a checkpoint's metadata. */
#include "inspect.h"

#include "family/adapters.h"
#include "family/model_class.h"
#include "page/page.h"
#include "tensor/optimizers.h"

static uint64_t slot_bytes(const rs_param *param, int slot) {
    uint64_t elements =
        param->slots[slot].is_scalar ? 1 : rs_shape_elements(rs_slot_shape(param, slot));
    return rs_param_has(param, slot) ? elements * rs_dtype_size(param->slots[slot].dtype) : 0;
}

static void report_slot(rs_command *command, const rs_model *model, int slot) {
    bool has_dtype[RS_DTYPE_COUNT] = {false};
    uint64_t bytes = 0;
    size_t count = 0;
    size_t derived = 0;
    RS_EACH (param, model->params) {
        has_dtype[param->slots[slot].dtype] = true;
        bytes += slot_bytes(param, slot);
        count += rs_param_has(param, slot);
        derived += rs_param_has(param, slot) && param->slots[slot].origin != slot;
    }
    if (count == 0)
        return;
    rs_text dtypes = {.arena = command->arena};
    for (rs_dtype dtype = RS_BF16; dtype < RS_DTYPE_COUNT; dtype++)
        if (has_dtype[dtype])
            rs_text_printf(&dtypes, "%s%s", dtypes.size ? "," : "", rs_dtype_name(dtype));
    command->report->text.failed |= dtypes.failed;
    rs_json_begin_object(&command->json, model->slot_names[slot]);
    rs_json_put_string(&command->json, "dtype", rs_text_string(&dtypes));
    rs_json_put_integer(&command->json, "tensors", (int64_t)count);
    rs_json_put_integer(&command->json, "bytes", (int64_t)bytes);
    rs_json_end_object(&command->json);
    rs_say(command, "  %-11s %s, %s%s", model->slot_names[slot], rs_text_string(&dtypes),
           rs_bytes_label(bytes).text, derived ? " (not stored: rounded from the master)" : "");
}

static void report_tensor(rs_command *command, const rs_model *model, const rs_param *param) {
    rs_json_writer *json = &command->json;
    rs_text details = {.arena = command->arena};
    rs_json_begin_object(json, NULL);
    rs_json_put_string(json, "name", param->name);
    rs_json_put_shape(json, "shape", &param->shape);
    rs_json_begin_object(json, "slots");
    for (int slot = 0; slot < model->slot_count; slot++) {
        const char *dtype = rs_dtype_name(param->slots[slot].dtype);
        if (rs_param_has(param, slot))
            rs_json_put_string(json, model->slot_names[slot], dtype);
        if (rs_param_has_tensor(param, slot))
            rs_text_printf(&details, " %s:%s", model->slot_names[slot], dtype);
    }
    rs_json_end_object(json);
    rs_json_begin_array(json, "aliases");
    RS_EACH (alias, param->aliases) {
        rs_json_put_string(json, NULL, *alias);
        rs_text_printf(&details, ", tied to %s", *alias);
    }
    rs_json_end_array(json);
    rs_json_end_object(json);
    command->report->text.failed |= details.failed;
    rs_say(command, "  %-48s %-16s%s", param->name, rs_shape_label(&param->shape).text,
           rs_text_string(&details));
}

static void say_family(rs_command *command, const rs_metadata *metadata) {
    const rs_family *family = metadata->model.family;
    const rs_variant *variant = &metadata->layout.variant;
    rs_text switches = {.arena = command->arena};
    for (const rs_format *const *format = rs_formats; *format; format++)
        for (const rs_switch_label *each = (*format)->switches; each && each->key; each++)
            if (rs_variant_has(variant, each->key))
                rs_text_printf(&switches, ", %s", each->label);
    command->report->text.failed |= switches.failed;
    rs_say(command, "  %-11s %s%s%s%s", "family", family ? family->name : "none",
           variant->fuse_qkv ? ", fused qkv" : "", variant->fuse_ffn ? ", fused ffn" : "",
           rs_text_string(&switches));
}

/* Adam goes without saying, unless the run has another optimizer too. */
static void say_optimizers(rs_command *command, const rs_run_state *run) {
    rs_text kinds = {.arena = command->arena};
    for (size_t i = 0; i < rs_json_length(run->optimizers); i++) {
        const char *kind = rs_json_string(rs_json_get(rs_json_at(run->optimizers, i), "kind"));
        if (kind && !strstr(rs_text_string(&kinds), kind))
            rs_text_printf(&kinds, "%s%s", kinds.size ? ", " : "", kind);
    }
    command->report->text.failed |= kinds.failed;
    if (kinds.size > 0 && !rs_same(rs_text_string(&kinds), RS_ADAM))
        rs_say(command, "  %-11s %s", "optimizers", rs_text_string(&kinds));
}

static void report_summary(rs_command *command, const rs_metadata *metadata) {
    const rs_model *model = &metadata->model;
    const rs_variant *variant = &metadata->layout.variant;
    rs_json_writer *json = &command->json;
    uint64_t elements = 0;
    uint64_t bytes = 0;
    size_t count = 0;
    RS_EACH (param, model->params) {
        count += !rs_param_is_absent(param);
        elements += rs_param_is_absent(param) ? 0 : rs_shape_elements(&param->shape);
    }
    size_t files = 0;
    RS_EACH (file, metadata->files) {
        files += !(*file)->decode;
        bytes += (*file)->decode ? 0 : (*file)->size;
    }
    rs_json_put_string(json, "path", metadata->path);
    rs_json_put_string(json, "format", metadata->format);
    rs_json_put_string(json, "family", model->family ? model->family->name : NULL);
    rs_topology_to_json(json, "topology", &metadata->layout.topology);
    rs_json_put_string(json, "sharding_scheme", rs_layout_scheme(&metadata->layout));
    rs_variant_to_json(json, "variant", variant);
    rs_run_state_to_json(json, "run", &metadata->run);
    rs_json_put_integer(json, "parameters", (int64_t)count);
    rs_json_put_integer(json, "elements", (int64_t)elements);
    rs_json_put_integer(json, "bytes", (int64_t)bytes);
    rs_say_wrapped(command, "", "%s: %s", metadata->path, rs_metadata_label(metadata).text);
    say_family(command, metadata);
    rs_json_put_string(json, "quantisation", rs_config_quantisation(model->config));
    if (rs_config_quantisation(model->config))
        rs_say(command, "  %-11s %s", "quantised", rs_config_quantisation(model->config));
    if (metadata->run.step != RS_UNKNOWN)
        rs_say(command, "  %-11s %" PRId64, "step", metadata->run.step);
    say_optimizers(command, &metadata->run);
    rs_say(command, "  %-11s %" PRIu64 " in %zu tensors", "parameters", elements, count);
    rs_say(command, "  %-11s %zu, %s", "files", files, rs_bytes_label(bytes).text);
}

void rs_report_metadata(rs_command *command, const rs_metadata *metadata) {
    const rs_model *model = &metadata->model;
    report_summary(command, metadata);
    rs_json_begin_object(&command->json, "slots");
    for (int slot = 0; slot < model->slot_count; slot++)
        report_slot(command, model, slot);
    rs_json_end_object(&command->json);
    rs_say_extra_states(command, metadata);
    rs_say_notes(command, NULL);
}

void rs_report_tensors(rs_command *command, const rs_model *model) {
    rs_say(command, "Tensors:");
    rs_json_begin_array(&command->json, "tensors");
    RS_EACH (param, model->params)
        if (!rs_param_is_absent(param))
            report_tensor(command, model, param);
    rs_json_end_array(&command->json);
}

static rs_status inspect(rs_command *command) {
    rs_metadata *metadata;
    rs_open_options options = command->options->open;
    options.wants_weights_only = true;
    options.reads_no_tensors = true;
    options.notes = command->notes;
    RS_TRY(rs_metadata_open(&metadata, command->paths[0], &options, command->disk, command->arena,
                            command->err));
    rs_report_metadata(command, metadata);
    if (command->options->page) {
        RS_TRY(rs_page_write(command->options->page, metadata, rs_report_text(command->report),
                             command->disk, command->arena, command->err));
        rs_say(command, "Wrote %s", command->options->page);
    }
    if (command->options->lists_tensors)
        rs_report_tensors(command, &metadata->model);
    return RS_OK;
}

rs_status rs_inspect(rs_report **out, const char *checkpoint, const rs_options *options,
                     rs_error *err) {
    return rs_command_run(out, inspect, checkpoint, NULL, options, err);
}
