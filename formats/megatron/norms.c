/* The two names of a norm. Transformer Engine makes a norm part of the linear layer after it, where
 * there is one. The local layers keep it apart, but save some under the fused name all the same. */
#include "megatron.h"

static const struct {
    const char *own;
    const char *fused;
    const char *linear;
} norms[] = {
    {"input_layernorm.", "self_attention.linear_qkv.layer_norm_",
     "self_attention.linear_qkv.weight"},
    {RS_MEGATRON_OWN_MLP_NORM, RS_MEGATRON_MLP_NORM, "mlp.linear_fc1.weight"},
    {"self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_",
     "self_attention.linear_q_up_proj.weight"},
    {"self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_",
     RS_MEGATRON_LATENT},
};

rs_status rs_megatron_find_norm(rs_megatron_norm *out, const char *name, rs_arena *arena,
                                rs_error *err) {
    *out = (rs_megatron_norm){0};
    for (size_t i = 0; i < RS_COUNT(norms); i++) {
        const char *own = strstr(name, norms[i].own);
        const char *start = own ? own : strstr(name, norms[i].fused);
        if (!start || start == name || start[-1] != '.')
            continue;
        int layer = (int)(start - name);
        const char *ending = start + strlen(own ? norms[i].own : norms[i].fused);
        RS_TRY(
            rs_arena_printf(&out->own, arena, err, "%.*s%s%s", layer, name, norms[i].own, ending));
        RS_TRY(rs_arena_printf(&out->fused, arena, err, "%.*s%s%s", layer, name, norms[i].fused,
                               ending));
        RS_TRY(rs_arena_printf(&out->linear, arena, err, "%.*s%s", layer, name, norms[i].linear));
        out->other = own ? out->fused : out->own;
        return RS_OK;
    }
    return RS_OK;
}

/* The binder comes later, and with the same config it reports whatever fails here. */
void rs_megatron_expect_names(rs_megatron_reader *r) {
    const rs_family *family = r->metadata->model.family;
    rs_model model = {.family = family, .config = r->metadata->model.config};
    rs_layout layout = {.topology = rs_single_rank, .framework = RS_MEGATRON};
    rs_recipes recipes;
    rs_error ignored;
    layout.dialect = family ? rs_family_default_dialect(family, RS_MEGATRON, NULL) : NULL;
    if (layout.dialect && model.config &&
        rs_family_add_params(&model, r->scratch, &ignored) == RS_OK &&
        rs_recipes_make(&recipes, &model, &layout, r->scratch, &ignored) == RS_OK)
        r->expected_names = recipes.by_name;
}

rs_status rs_megatron_name_in_dialect(const char **name, const rs_megatron_reader *r) {
    rs_megatron_norm norm;
    if (rs_map_get(&r->expected_names, *name) != RS_NONE)
        return RS_OK;
    RS_TRY(rs_megatron_find_norm(&norm, *name, r->scratch, r->err));
    if (norm.other && rs_map_get(&r->expected_names, norm.other) != RS_NONE)
        *name = norm.other;
    return RS_OK;
}
