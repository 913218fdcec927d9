#include "data.h"

#include "base/size.h"
#include "base/text.h"
#include "copy/crc.h"
#include "random.h"
#include "store/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define HASHED_BLOCKS 256
#define HASHED_BLOCK_BYTES (256 * UINT64_C(1024))
#define SNIFFED_BYTES 4096
#define TELLING_BYTES 512 /* so many of tokens have some that are control characters */

/* Megatron's index starts with a magic word, a 64-bit version and a byte that names the type. */
static rs_status read_index(uint64_t *token_bytes, const char *path, rs_error *err) {
    static const char magic[9] = "MMIDIDX";
    static const unsigned char sizes[] = {[1] = 1, [3] = 2, [4] = 4, [5] = 8, [8] = 2, [9] = 4};
    unsigned char header[sizeof magic + 9];
    FILE *file = fopen(path, "rb");
    if (!file)
        return errno == ENOENT ? RS_OK : rs_fail(err, RS_EIO, "%s: %s", path, strerror(errno));
    bool is_whole = fread(header, sizeof header, 1, file) == 1;
    fclose(file);
    if (!is_whole || memcmp(header, magic, sizeof magic) != 0)
        return rs_fail(err, RS_ECORRUPT, "%s is not a Megatron index; move it away", path);
    unsigned code = header[sizeof header - 1];
    *token_bytes = code < RS_COUNT(sizes) ? sizes[code] : 0;
    if (*token_bytes == 0)
        return rs_fail(err, RS_EUNSUPPORTED, "%s has the type code %u, which is not one of tokens",
                       path, code);
    return RS_OK;
}

static void unmap(void *resource) {
    const rs_data *data = resource;
    munmap((void *)data->bytes, data->size);
}

static rs_status map(rs_data *data, int fd, rs_error *err) {
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return rs_fail(err, RS_EUSAGE, "%s is not a file of tokens or text", data->path);
    data->size = (uint64_t)status.st_size;
    if (data->size == 0)
        return rs_fail(err, RS_EUSAGE, "%s is empty", data->path);
    data->bytes = mmap(NULL, data->size, PROT_READ, MAP_SHARED, fd, 0);
    if (data->bytes == MAP_FAILED)
        return rs_fail(err, RS_EIO, "cannot map %s: %s", data->path, strerror(errno));
    return RS_OK;
}

/* Whether the file starts with tokens that are twice as wide: all upper halves are zero. Should
 * that be chance, a later token is outside the vocabulary, and refused. */
static bool has_wider_tokens(const rs_data *data) {
    bool has_half[2] = {false};
    for (uint64_t i = 0; i < rs_min(data->size, SNIFFED_BYTES); i++)
        has_half[i / data->token_bytes % 2] |= data->bytes[i] != 0;
    return data->token_bytes < 8 && data->size % (2 * data->token_bytes) == 0 && has_half[0] &&
           !has_half[1];
}

static rs_status count_samples(rs_data *data, rs_error *err) {
    uint64_t tokens = data->size / data->token_bytes;
    if (data->size % data->token_bytes != 0)
        return rs_fail(err, RS_ECORRUPT,
                       "%s has %" PRIu64 " bytes, which are not whole tokens of %" PRIu64,
                       data->path, data->size, data->token_bytes);
    if (data->may_shorten && tokens > 1 && tokens <= data->sequence_length)
        data->sequence_length = tokens - 1;
    if (tokens <= data->sequence_length)
        return rs_fail(err, RS_EUSAGE,
                       "%s has %" PRIu64 " tokens, but one sample takes %" PRIu64 "%s", data->path,
                       tokens, data->sequence_length + 1, tokens > 1 ? "; lower --seq-len" : "");
    data->samples = (tokens - 1) / data->sequence_length;
    return RS_OK;
}

static int64_t hash_of(const rs_data *data) {
    uint64_t stride = rs_max(rs_divide_up(data->size, HASHED_BLOCKS), HASHED_BLOCK_BYTES);
    uint64_t hash = rs_mix(data->size) + data->token_bytes;
    for (uint64_t end = data->size; end > 0; end -= rs_min(stride, end)) {
        uint64_t size = rs_min(HASHED_BLOCK_BYTES, end);
        hash = rs_mix(hash + rs_crc32(data->bytes + end - size, size));
    }
    return (int64_t)(hash >> 12 | 1); /* within the integers that every JSON reader keeps */
}

/* Refuses text in a .bin file, and tokens in any other: either would train on nonsense silently. */
static rs_status check_contents(const rs_data *data, rs_error *err) {
    static const char npy[] = "\x93NUMPY";
    uint64_t size = rs_min(data->size, SNIFFED_BYTES);
    uint64_t controls = 0;
    for (uint64_t i = 0; i < size; i++)
        controls += data->bytes[i] < '\t' || (data->bytes[i] > '\r' && data->bytes[i] < '\033');
    if (data->is_bytes)
        return RS_OK;
    if (!rs_ends_with(data->path, ".bin") && controls > size / 100)
        return rs_fail(err, RS_EUSAGE,
                       "%s is not plain text; tokens go in a .bin file with no header, and --bytes "
                       "takes any file as a byte to a token",
                       data->path);
    if (data->token_bytes > 1 && size >= TELLING_BYTES && controls == 0)
        return rs_fail(err, RS_EUSAGE,
                       "%s holds text, but a .bin file is read as tokens; rename it", data->path);
    if (size >= sizeof npy && memcmp(data->bytes, npy, sizeof npy - 1) == 0)
        return rs_fail(err, RS_EUSAGE,
                       "%s has the header of numpy.save; write the tokens with tofile", data->path);
    return RS_OK;
}

rs_status rs_data_open(rs_data *data, rs_arena *arena, rs_error *err) {
    bool has_tokens = !data->is_bytes && rs_ends_with(data->path, ".bin");
    uint64_t indexed_bytes = 0;
    data->token_bytes = 1;
    if (rs_path_is_bucket(data->path))
        return rs_fail(err, RS_EUSAGE, "data must be a local file, so download %s", data->path);
    if (has_tokens) {
        const char *index;
        RS_TRY(rs_arena_printf(&index, arena, err, "%.*sidx", (int)strlen(data->path) - 3,
                               data->path));
        RS_TRY(read_index(&indexed_bytes, index, err));
        data->token_bytes = indexed_bytes ? indexed_bytes : data->vocabulary > 65536 ? 4 : 2;
    }
    int fd = open(data->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return rs_fail(err, RS_EIO, "cannot open %s: %s", data->path, strerror(errno));
    rs_status status = map(data, fd, err);
    close(fd);
    RS_TRY(status);
    RS_TRY(rs_arena_defer(arena, unmap, data, err));
    while (has_tokens && !indexed_bytes && has_wider_tokens(data))
        data->token_bytes *= 2;
    RS_TRY(count_samples(data, err));
    RS_TRY(check_contents(data, err));
    data->hash = hash_of(data);
    rs_data_release(data);
    if (data->shuffles)
        madvise((void *)data->bytes, data->size, MADV_RANDOM);
    return RS_OK;
}

bool rs_data_is_text(const rs_data *data) {
    return !data->is_bytes && !rs_ends_with(data->path, ".bin");
}

void rs_data_release(const rs_data *data) {
    madvise((void *)data->bytes, data->size, MADV_DONTNEED);
}

/* A Feistel network permutes the numbers of 2 * half_bits bits, and needs no table. */
static uint64_t permute(uint64_t number, unsigned half_bits, uint64_t key) {
    uint64_t mask = (UINT64_C(1) << half_bits) - 1;
    for (uint64_t round = 0; round < 8; round++) {
        uint64_t low = number & mask;
        number =
            low << half_bits | ((number >> half_bits) ^ (rs_mix(key + round + (low << 3)) & mask));
    }
    return number;
}

uint64_t rs_data_sample_at(const rs_data *data, uint64_t position) {
    uint64_t sample = position % data->samples;
    if (!data->shuffles)
        return sample;
    uint64_t key = rs_random_key(data->seed, "order", position / data->samples);
    unsigned half_bits = 1;
    while (UINT64_C(1) << 2 * half_bits < data->samples)
        half_bits++;
    do /* the cycle that starts at a sample comes back among the samples */
        sample = permute(sample, half_bits, key);
    while (sample >= data->samples);
    return sample;
}

static rs_status read_token(uint32_t *out, const rs_data *data, uint64_t index, rs_error *err) {
    uint64_t token = 0;
    for (uint64_t i = 0; i < data->token_bytes; i++)
        token |= (uint64_t)data->bytes[index * data->token_bytes + i] << 8 * i;
    if (token >= data->vocabulary)
        return rs_fail(err, RS_EUSAGE,
                       "%s: token %" PRIu64 " at position %" PRIu64 " is outside the model's "
                       "vocabulary of %" PRIu64 " (the file is read as %" PRIu64 "-bit tokens); "
                       "tokenize it with the model's tokenizer",
                       data->path, token, index, data->vocabulary, 8 * data->token_bytes);
    *out = (uint32_t)token;
    return RS_OK;
}

rs_status rs_data_check_tokens(const rs_data *data, rs_error *err) {
    uint32_t token;
    for (uint64_t i = 0; i <= data->samples * data->sequence_length; i++)
        RS_TRY(read_token(&token, data, i, err));
    rs_data_release(data);
    return RS_OK;
}

rs_status rs_data_read(uint32_t *inputs, uint32_t *targets, const rs_data *data, uint64_t position,
                       uint64_t count, rs_error *err) {
    uint64_t length = data->sequence_length;
    for (uint64_t i = 0; i < count; i++) {
        uint64_t start = rs_data_sample_at(data, position + i) * length;
        for (uint64_t t = 0; t < length; t++) {
            RS_TRY(read_token(&inputs[i * length + t], data, start + t, err));
            RS_TRY(read_token(&targets[i * length + t], data, start + t + 1, err));
        }
    }
    return RS_OK;
}
