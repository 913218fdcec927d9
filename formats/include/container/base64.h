/* Base64 as RFC 4648 defines it, with padding. */
#ifndef RS_CONTAINER_BASE64_H
#define RS_CONTAINER_BASE64_H

#include "base/text.h"

/* Both append to `out`. */
void rs_base64_encode(rs_text *out, const void *bytes, size_t size);
/* Returns false if the text is not valid. */
bool rs_base64_decode(rs_text *out, const char *text);

#endif
