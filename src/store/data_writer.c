#include "base/planes.h"
#include "store/checksum.h"
#include "store/native.h"
#include "store/spool.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    uint64_t *values; /* little-endian */
    size_t count;
} words;

struct ms_data_writer {
    ms_spool *spool;
    ms_planes *codec;
    size_t element_bytes, waiting_bytes;
    words first_blocks; /* for each tensor */
    words blocks;       /* for each block, its end and its checksum */
    char waiting[MS_BLOCK_BYTES], packed[MS_BLOCK_BYTES];
};

static void append(words *list, uint64_t value) {
    list->values = ms_grow(list->values, list->count, sizeof value);
    list->values[list->count++] = htole64(value);
}

ms_data_writer *ms_data_writer_open(const char *path, bool compress, ms_error *error) {
    ms_data_writer *writer = ms_allocate(1, sizeof *writer);
    writer->codec = compress ? ms_planes_new(MS_BLOCK_BYTES) : NULL;
    writer->spool = ms_spool_open(path, error);
    if (writer->spool && ms_spool_write(writer->spool, MS_NATIVE_MAGIC, MS_NATIVE_MAGIC_BYTES, error)) return writer;
    ms_data_writer_free(writer);
    return NULL;
}

void ms_data_writer_start_tensor(ms_data_writer *writer, ms_dtype dtype) {
    writer->element_bytes = ms_dtype_size(dtype);
    append(&writer->first_blocks, writer->blocks.count / 2);
}

static bool write_block(ms_data_writer *writer, const char *bytes, size_t size_bytes, ms_error *error) {
    size_t packed_bytes =
        writer->codec ? ms_planes_encode(writer->codec, writer->packed, bytes, size_bytes, writer->element_bytes) : 0;
    if (packed_bytes > 0) {
        bytes = writer->packed;
        size_bytes = packed_bytes;
    }
    append(&writer->blocks, (uint64_t)ms_spool_position(writer->spool) + size_bytes);
    append(&writer->blocks, ms_checksum(bytes, size_bytes));
    return ms_spool_write(writer->spool, bytes, size_bytes, error);
}

bool ms_data_writer_end_box(ms_data_writer *writer, ms_error *error) {
    size_t size_bytes = writer->waiting_bytes;
    writer->waiting_bytes = 0;
    return size_bytes == 0 || write_block(writer, writer->waiting, size_bytes, error);
}

bool ms_data_writer_take(void *context, const void *bytes, size_t size_bytes, ms_error *error) {
    ms_data_writer *writer = context;
    bool ok = true;
    for (size_t done = 0, part_bytes; ok && done < size_bytes; done += part_bytes) {
        part_bytes = (size_t)ms_min((int64_t)(size_bytes - done), (int64_t)(MS_BLOCK_BYTES - writer->waiting_bytes));
        if (part_bytes == MS_BLOCK_BYTES) {
            ok = write_block(writer, (const char *)bytes + done, part_bytes, error);
            continue;
        }
        memcpy(writer->waiting + writer->waiting_bytes, (const char *)bytes + done, part_bytes);
        writer->waiting_bytes += part_bytes;
        if (writer->waiting_bytes == MS_BLOCK_BYTES) ok = ms_data_writer_end_box(writer, error);
    }
    return ok;
}

bool ms_data_writer_finish(ms_data_writer *writer, ms_data_file *written, ms_error *error) {
    words *table = &writer->first_blocks;
    for (size_t i = 0; i < writer->blocks.count; i++) append(table, le64toh(writer->blocks.values[i]));
    size_t table_bytes = table->count * sizeof(uint64_t);
    *written =
        (ms_data_file){ms_spool_position(writer->spool), (int64_t)table_bytes, ms_checksum(table->values, table_bytes)};
    return ms_spool_write(writer->spool, table->values, table_bytes, error) && ms_spool_finish(writer->spool, error);
}

void ms_data_writer_free(ms_data_writer *writer) {
    if (!writer) return;
    ms_spool_free(writer->spool);
    ms_planes_free(writer->codec);
    free(writer->first_blocks.values);
    free(writer->blocks.values);
    free(writer);
}
