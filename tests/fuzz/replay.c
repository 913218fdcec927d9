/* Runs a fuzz target on each file that is named, without libFuzzer. */
#include "fuzz.h"

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        memory_bytes input = memory_read_real_file(argv[i]);
        fprintf(stderr, "%s\n", argv[i]);
        LLVMFuzzerTestOneInput((const uint8_t *)input.bytes, input.size);
        free(input.bytes);
    }
    fuzz_require(argc > 1, "there is an input to replay", argv[0]);
    return 0;
}
