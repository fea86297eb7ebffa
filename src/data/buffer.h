/* A growing run of bytes or of token ids, for sizes that come from the user's files. Zeroed means empty. */
#ifndef MS_DATA_BUFFER_H
#define MS_DATA_BUFFER_H

#include "base/error.h"

#include <stdint.h>

typedef struct {
    char *bytes;
    size_t size_bytes, room_bytes;
} ms_data_buffer;

/* Text that something else owns. */
typedef struct {
    const char *bytes;
    size_t size_bytes;
} ms_span;

/* Makes room for `more_bytes` after the present ones. Afterwards `bytes` is never NULL. */
bool ms_data_reserve(ms_data_buffer *buffer, size_t more_bytes, ms_error *error);
bool ms_data_append(ms_data_buffer *buffer, const void *bytes, size_t size_bytes, ms_error *error);
/* Repeatable. */
void ms_data_release(ms_data_buffer *buffer);

static inline ms_span ms_data_span(const ms_data_buffer *buffer) {
    return (ms_span){buffer->bytes, buffer->size_bytes};
}
static inline ms_span ms_span_part(ms_span text, size_t start, size_t end) {
    return (ms_span){text.bytes + start, end - start};
}
static inline int32_t *ms_data_ids(const ms_data_buffer *buffer) { return (int32_t *)buffer->bytes; }
static inline size_t ms_data_id_count(const ms_data_buffer *buffer) { return buffer->size_bytes / sizeof(int32_t); }

#endif
