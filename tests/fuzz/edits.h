/* Fuzzing whole checkpoints. They are too large to be an input, and mostly tensor data, so an input
 * chooses a sample and a command, and lists edits to the sample's names and headers. */
#ifndef RS_TESTS_FUZZ_EDITS_H
#define RS_TESTS_FUZZ_EDITS_H

#include "fuzz.h"

/* The corpus refers to samples by their place in an array, so new ones go at its end. */
typedef struct fuzz_sample {
    const char *folder; /* in tests/data */
    const char *config; /* the same, or NULL if it has its own */
    const char *format; /* that it is first converted to, or NULL */
    bool is_packed;     /* the folder is in one of the archives that CMakeLists.txt unpacks */
    struct fuzz_original *original;
} fuzz_sample;

/* With RESHARD_FUZZ_EXPLAIN set, prints the edits and the outcome. */
int fuzz_checkpoint(const uint8_t *data, size_t size, fuzz_sample *samples, size_t sample_count);

#endif
