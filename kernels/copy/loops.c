#include "loops.h"

#include <pthread.h>

const rs_loops *const rs_all_loops[] = {
#ifdef __x86_64__
    &rs_avx512_loops,
    &rs_avx2_loops,
#endif
    &rs_plain_loops,
    NULL,
};

static const rs_loops *best;

static void choose_best(void) {
    for (const rs_loops *const *loops = rs_all_loops; *loops && !best; loops++)
        if (!(*loops)->is_usable || (*loops)->is_usable())
            best = *loops;
}

const rs_loops *rs_best_loops(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_best);
    return best;
}
