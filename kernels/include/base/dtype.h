/* Element types, and what each framework calls them. */
#ifndef RS_BASE_DTYPE_H
#define RS_BASE_DTYPE_H

#include <stdbool.h>
#include <stddef.h>

typedef enum rs_dtype {
    RS_NO_DTYPE = 0,
    RS_BF16,
    RS_F16,
    RS_F32,
    RS_F64,
    RS_F8_E4M3,
    RS_F8_E5M2,
    RS_BOOL,
    RS_I8,
    RS_I16,
    RS_I32,
    RS_I64,
    RS_U8,
    RS_U16,
    RS_U32,
    RS_U64,
    RS_C64,     /* two fp32: the real part, then the imaginary one */
    RS_F8_E8M0, /* a power of two: the scale of a block in the MX formats */
    RS_F8_E4M3_FNUZ,
    RS_F8_E5M2_FNUZ,
    RS_DTYPE_COUNT,
} rs_dtype;

typedef enum rs_spelling {
    RS_SPELL_SHORT,       /* "bf16": ours */
    RS_SPELL_LONG,        /* "bfloat16": config.json, Paddle, PyTorch */
    RS_SPELL_SAFETENSORS, /* "BF16" */
    RS_SPELL_NUMPY,       /* "u2": numpy has no bf16, so Paddle stores it as uint16 */
    RS_SPELLING_COUNT,
} rs_spelling;

size_t rs_dtype_size(rs_dtype dtype);
/* NULL if the spelling has no word for the type. */
const char *rs_dtype_spell(rs_dtype dtype, rs_spelling spelling);
/* RS_NO_DTYPE if the word is unknown. */
rs_dtype rs_dtype_parse(const char *word, rs_spelling spelling);

static inline const char *rs_dtype_name(rs_dtype dtype) {
    return rs_dtype_spell(dtype, RS_SPELL_SHORT);
}

/* The types between which values can be cast. */
static inline bool rs_dtype_is_castable(rs_dtype dtype) {
    return dtype == RS_BF16 || dtype == RS_F16 || dtype == RS_F32;
}

static inline bool rs_dtype_is_fp8(rs_dtype dtype) {
    return dtype == RS_F8_E4M3 || dtype == RS_F8_E5M2 || dtype == RS_F8_E8M0 ||
           dtype == RS_F8_E4M3_FNUZ || dtype == RS_F8_E5M2_FNUZ;
}

#endif
