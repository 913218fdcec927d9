/* A record is a length, its checksum, an Event in protocol-buffer encoding, and its checksum. */
#include "log/tensorboard.h"

#include <time.h>

/* A field's key: its number, and how its value is encoded. */
#define VARINT(number) ((number) << 3)
#define DOUBLE(number) ((number) << 3 | 1)
#define BYTES(number) ((number) << 3 | 2)
#define FLOAT(number) ((number) << 3 | 5)

enum {
    EVENT_WALL_TIME = DOUBLE(1),
    EVENT_STEP = VARINT(2),
    EVENT_FILE_VERSION = BYTES(3),
    EVENT_SUMMARY = BYTES(5),
    EVENT_SESSION_LOG = BYTES(7),
    SUMMARY_VALUE = BYTES(1),
    VALUE_TAG = BYTES(1),
    VALUE_SIMPLE = FLOAT(2),
    SESSION_STATUS = VARINT(1),
    STATUS_START = 1,
};

static void put_varint(rs_text *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        rs_text_append(out, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    rs_text_append(out, &(uint8_t){(uint8_t)value}, 1);
}

static void put_fixed(rs_text *out, unsigned key, const void *value, size_t size) {
    put_varint(out, key);
    rs_text_append(out, value, size);
}

static void put_bytes(rs_text *out, unsigned key, const void *bytes, size_t size) {
    put_varint(out, key);
    put_varint(out, size);
    rs_text_append(out, bytes, size);
}

static void put_message(rs_text *out, unsigned key, const rs_text *message) {
    put_bytes(out, key, rs_text_string(message), message->size);
    out->failed |= message->failed;
}

/* CRC-32C, rotated and offset as TensorFlow's records have it. */
static void put_checked(rs_text *out, const void *bytes, size_t size) {
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
    }
    uint32_t masked = (~crc >> 15 | ~crc << 17) + 0xA282EAD8;
    rs_text_append(out, bytes, size);
    rs_text_append(out, &masked, sizeof masked);
}

static void put_event(rs_text *out, int64_t step, unsigned key, const rs_text *content) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double wall_time = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
    rs_text event = {.arena = out->arena};
    put_fixed(&event, EVENT_WALL_TIME, &wall_time, sizeof wall_time);
    put_varint(&event, EVENT_STEP);
    put_varint(&event, (uint64_t)step);
    put_message(&event, key, content);
    put_checked(out, &(uint64_t){event.size}, sizeof(uint64_t));
    put_checked(out, rs_text_string(&event), event.size);
    out->failed |= event.failed;
}

void rs_tensorboard_begin(rs_text *out, int64_t first_step) {
    rs_text version = {.arena = out->arena};
    rs_text session = {.arena = out->arena};
    rs_text_printf(&version, "brain.Event:2");
    put_event(out, 0, EVENT_FILE_VERSION, &version);
    put_varint(&session, SESSION_STATUS);
    put_varint(&session, STATUS_START);
    put_event(out, first_step, EVENT_SESSION_LOG, &session);
}

void rs_tensorboard_scalar(rs_text *out, int64_t step, const char *tag, double value) {
    rs_text entry = {.arena = out->arena};
    rs_text summary = {.arena = out->arena};
    put_bytes(&entry, VALUE_TAG, tag, strlen(tag));
    put_fixed(&entry, VALUE_SIMPLE, &(float){(float)value}, sizeof(float));
    put_message(&summary, SUMMARY_VALUE, &entry);
    put_event(out, step, EVENT_SUMMARY, &summary);
}
