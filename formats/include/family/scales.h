/* The scales of a model in block fp8. Each quantised parameter has a companion, "<name>_scale_inv",
 * with one element for each block. No rule describes it: its shards are the parameter's, scaled
 * down, which is possible only if those are cut between blocks. */
#ifndef RS_FAMILY_SCALES_H
#define RS_FAMILY_SCALES_H

#include "family/binder.h"

#define RS_SCALES_ENDING "_scale_inv"

/* The first binding of a model in block fp8. Does nothing, and gives false, for any other model, or
 * if the family and the blocks do not explain all the scales. */
rs_status rs_bind_with_scales(bool *is_bound, rs_binding binding, rs_stored_tensors *stored,
                              rs_error *err);

/* For a model whose parameters were not bound but listed: finds the companions by their names. */
void rs_model_link_scales(rs_model *model);

/* Refuses a layout that would cut or join a quantised parameter inside a block. */
rs_status rs_layout_check_blocks(const rs_layout *layout, const rs_model *model, rs_error *err);
/* Adds the shard of the scales of a layout's last shard, if that has any. */
rs_status rs_layout_add_scales(rs_layout *layout, const rs_model *model, rs_arena *arena,
                               rs_error *err);

#endif
