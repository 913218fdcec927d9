/* A fast compressor for the byte planes of floats, whose output any zlib can expand. */
#ifndef RS_COPY_DEFLATE_H
#define RS_COPY_DEFLATE_H

#include <stddef.h>

/* Makes one zlib stream of 1 to 8 planes, which are not empty, and returns its size.
 * `dst` needs room for their bytes, a 512th more, and 56. The result is the same on every CPU. */
size_t rs_deflate_planes(char *dst, const char *planes, size_t count, size_t plane_bytes);

#endif
