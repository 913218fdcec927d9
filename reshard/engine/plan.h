/* Settling what a target holds and how it is laid out, before its format drafts any file. */
#ifndef RS_ENGINE_PLAN_H
#define RS_ENGINE_PLAN_H

#include "checkpoint/format.h"

/* settle_slots.c: the source's parameters and run state, less or cast as requested. */
rs_status rs_plan_slots(rs_target *target, rs_error *err);
/* settle_adapters.c: drops the adapters from a target that cannot hold them, as a loss. */
rs_status rs_plan_adapters(rs_target *target, const rs_format *format, rs_error *err);
/* settle_like.c: refuses a --like that is not of that model. */
rs_status rs_plan_like(const rs_target *target, rs_error *err);

/* settle_layout.c: the topology and the variant, as requested or else as the pattern has them. */
rs_status rs_merge_request(rs_target *target, const rs_format *format, rs_error *err);
rs_status rs_note_idle_options(rs_target *target, rs_error *err);
/* Refuses a topology that the format or the model does not allow. */
rs_status rs_check_layout(const rs_layout *layout, const rs_model *model, const rs_format *format,
                          rs_error *err);
/* The same for a target, with the degrees that would do. */
rs_status rs_check_or_suggest(rs_target *target, const rs_format *format, rs_error *err);

/* settle_shards.c: the topology, then the dialect and the shards. */
rs_status rs_plan_layout(rs_target *target, const rs_format *format, rs_error *err);
/* Once the files are planned. */
rs_status rs_check_spare_rows(rs_target *target, rs_error *err);

#endif
