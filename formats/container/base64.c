#include "container/base64.h"

static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

void rs_base64_encode(rs_text *out, const void *bytes, size_t size) {
    const unsigned char *in = bytes;
    for (size_t at = 0; at < size; at += 3) {
        size_t count = size - at < 3 ? size - at : 3;
        uint32_t group = 0;
        char coded[4] = {'=', '=', '=', '='};
        for (size_t i = 0; i < count; i++)
            group |= (uint32_t)in[at + i] << (16 - 8 * i);
        for (size_t i = 0; i <= count; i++)
            coded[i] = digits[group >> (18 - 6 * i) & 63];
        rs_text_append(out, coded, sizeof coded);
    }
}

bool rs_base64_decode(rs_text *out, const char *text) {
    size_t length = strspn(text, digits);
    size_t padding = strspn(text + length, "=");
    if (text[length + padding] || padding > 2 || (length + padding) % 4 != 0)
        return false;
    for (size_t at = 0; at < length; at += 4) {
        size_t count = length - at < 4 ? length - at : 4;
        uint32_t group = 0;
        for (size_t i = 0; i < count; i++)
            group |= (uint32_t)(strchr(digits, text[at + i]) - digits) << (18 - 6 * i);
        unsigned char bytes[3] = {group >> 16, group >> 8, group};
        rs_text_append(out, bytes, count - 1);
    }
    return true;
}
