/* Settling what a target holds and how it is laid out, before its format drafts any file. */
#ifndef RS_ENGINE_SETTLE_H
#define RS_ENGINE_SETTLE_H

#include "layout/format.h"

/* settle_slots.c: the source's parameters and run state, less or cast as requested. */
rs_status rs_settle_slots(rs_target *target, rs_error *err);
/* settle_like.c: refuses a --like that is not of that model. */
rs_status rs_settle_like(const rs_target *target, rs_error *err);
/* settle_layout.c: the topology, the variant and the views. */
rs_status rs_settle_layout(rs_target *target, const rs_format *format, rs_error *err);

#endif
