#include "base/dtype.h"

#include <string.h>

static const struct {
    size_t size;
    const char *words[RS_SPELLING_COUNT];
} traits[RS_DTYPE_COUNT] = {
    [RS_NO_DTYPE] = {1, {"none", NULL, NULL, NULL}},
    [RS_BF16] = {2, {"bf16", "bfloat16", "BF16", "u2"}},
    [RS_F16] = {2, {"fp16", "float16", "F16", "f2"}},
    [RS_F32] = {4, {"fp32", "float32", "F32", "f4"}},
    [RS_F64] = {8, {"fp64", "float64", "F64", "f8"}},
    [RS_F8_E4M3] = {1, {"fp8_e4m3", "float8_e4m3fn", "F8_E4M3", NULL}},
    [RS_F8_E5M2] = {1, {"fp8_e5m2", "float8_e5m2", "F8_E5M2", NULL}},
    [RS_BOOL] = {1, {"bool", "bool", "BOOL", "b1"}},
    [RS_I8] = {1, {"int8", "int8", "I8", "i1"}},
    [RS_I16] = {2, {"int16", "int16", "I16", "i2"}},
    [RS_I32] = {4, {"int32", "int32", "I32", "i4"}},
    [RS_I64] = {8, {"int64", "int64", "I64", "i8"}},
    [RS_U8] = {1, {"uint8", "uint8", "U8", "u1"}},
    [RS_U16] = {2, {"uint16", "uint16", "U16", NULL}},
    [RS_U32] = {4, {"uint32", "uint32", "U32", "u4"}},
    [RS_U64] = {8, {"uint64", "uint64", "U64", "u8"}},
    [RS_C64] = {8, {"complex64", "complex64", "C64", NULL}},
    [RS_F8_E8M0] = {1, {"fp8_e8m0", "float8_e8m0fnu", "F8_E8M0", NULL}},
    [RS_F8_E4M3_FNUZ] = {1, {"fp8_e4m3fnuz", "float8_e4m3fnuz", "F8_E4M3FNUZ", NULL}},
    [RS_F8_E5M2_FNUZ] = {1, {"fp8_e5m2fnuz", "float8_e5m2fnuz", "F8_E5M2FNUZ", NULL}},
};

size_t rs_dtype_size(rs_dtype dtype) {
    return traits[dtype].size;
}

const char *rs_dtype_spell(rs_dtype dtype, rs_spelling spelling) {
    return traits[dtype].words[spelling];
}

rs_dtype rs_dtype_parse(const char *word, rs_spelling spelling) {
    for (rs_dtype dtype = RS_BF16; word && dtype < RS_DTYPE_COUNT; dtype++) {
        const char *known = traits[dtype].words[spelling];
        if (known && strcmp(known, word) == 0)
            return dtype;
    }
    return RS_NO_DTYPE;
}
