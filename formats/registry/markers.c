/* The files by which frameworks take a checkpoint for whole. A bucket shows them last. */
#include "registry/registry.h"

/* A loader starts from the last of these that its framework has. */
static const char *const markers[] = {
    ("mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_model_states.pt model_meta.json "
     "fsdp_config.json"),
    "metadata.json adapter_config.json config.json",
    "*.metadata *.index.json",
    "trainer_state.json",
    "latest latest_checkpointed_iteration.txt .checkpoint_done",
};

int rs_marker_order(const char *name) {
    const char *last = strrchr(name, '/') ? strrchr(name, '/') + 1 : name;
    for (size_t i = 0; i < RS_COUNT(markers); i++)
        if (rs_matches_any(markers[i], last, 0))
            return (int)i + 1;
    return 0;
}
