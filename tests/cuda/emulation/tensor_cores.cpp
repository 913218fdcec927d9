/* ldmatrix and mma.m16n8k16, with the register layouts of the PTX manual. */
#include "hardware.h"

void emulate_ldmatrix(uint32_t (&out)[4], const void *row, bool transposes) {
    if ((uintptr_t)row % 16 != 0)
        emulation::breach("ldmatrix got a row that is not aligned");
    const emulation::offer *rows = emulation::meet_warp(row, 16);
    unsigned group = threadIdx.x % 32 / 4;
    unsigned pair = threadIdx.x % 4 * 2;
    for (int matrix = 0; matrix < 4; matrix++) {
        auto at = [&](unsigned r, unsigned c) -> uint32_t {
            return same_bits<uint16_t>(rows[8 * matrix + r].bytes[2 * c]);
        };
        out[matrix] = transposes ? at(pair, group) | at(pair + 1, group) << 16
                                 : at(group, pair) | at(group, pair + 1) << 16;
    }
}

/* With g = lane / 4 and t = 2 (lane % 4), a lane holds two neighbours along the depth in each of:
 * a[0] (g, t), a[1] (g + 8, t), a[2] (g, t + 8), a[3] (g + 8, t + 8); b0 (t, g), b1 (t + 8, g).
 * It gets c (g, t), (g, t + 1), (g + 8, t) and (g + 8, t + 1). */
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    using quartet = float __attribute__((vector_size(16)));
    auto widen = [](uint32_t near, uint32_t far) {
        return quartet{__uint_as_float(near << 16), __uint_as_float(near & 0xFFFF0000),
                       __uint_as_float(far << 16), __uint_as_float(far & 0xFFFF0000)};
    };
    quartet own[] = {widen(a[0], a[2]), widen(a[1], a[3]), widen(b0, b1)};
    const emulation::offer *lanes = emulation::meet_warp(own, sizeof own);
    for (unsigned i = 0; i < 4; i++) {
        const emulation::offer *with_row = &lanes[threadIdx.x % 32 / 4 * 4];
        const emulation::offer *with_col = &lanes[(threadIdx.x % 4 * 2 + i % 2) * 4];
        quartet sums = {};
        for (int t = 0; t < 4; t++)
            sums += ((const quartet *)with_row[t].bytes)[i / 2] *
                    ((const quartet *)with_col[t].bytes)[2];
        c[i] += sums[0] + sums[1] + sums[2] + sums[3];
    }
}
