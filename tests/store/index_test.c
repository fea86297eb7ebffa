/* Seeded property test: however a tensor is cut, strided, compressed and checksummed, any box of it reads right. */
#include "base/file.h"
#include "kernels/shared/number.h"
#include "store/index.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>

static uint64_t seed, draws;
static ms_error error;

#define EXPECT(condition)                                                                                              \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "seed %d, line %d: %s\n%s\n", (int)seed, __LINE__, #condition, error.message);             \
            exit(1);                                                                                                   \
        }                                                                                                              \
    } while (0)

static int64_t below(int64_t limit) { return (int64_t)(ms_random_bits(seed, draws++) % (uint64_t)limit); }

/* Each element holds its own row-major position. */
static int32_t *positions(const ms_shape *shape) {
    int32_t *values = ms_allocate((size_t)ms_shape_count(shape), sizeof *values);
    for (int32_t i = 0; i < ms_shape_count(shape); i++) values[i] = i;
    return values;
}

typedef struct {
    ms_stored_tensor *tensor;
    const int32_t *values;
    ms_file file;
    int64_t end_bytes;
} writing;

/* Dimensions in a random order, some of them padded. Returns the elements spanned. */
static int64_t draw_strides(ms_chunk *chunk) {
    int dims = chunk->box.shape.dims, first = dims ? (int)below(dims) : 0;
    int64_t span = 1;
    for (int i = dims - 1; i >= 0; i--) {
        int d = (first + i) % dims;
        chunk->strides[d] = span;
        span *= chunk->box.shape.size[d] + (below(4) == 0);
    }
    return span;
}

static void add_chunk(writing *out, const ms_box *box) {
    ms_chunk chunk = {.box = *box, .start_bytes = 4 * below(3)};
    ms_extent extent = {.offset_bytes = out->end_bytes,
                        .checksum_kind = MS_CHECKSUM_CRC32,
                        .codec = below(3) ? MS_CODEC_RAW : MS_CODEC_ZSTD};
    extent.size_bytes = chunk.start_bytes + 4 * draw_strides(&chunk);
    extent.skip_bytes = extent.codec == MS_CODEC_ZSTD ? 4 * below(20) : 0;
    size_t size_bytes = (size_t)(extent.skip_bytes + extent.size_bytes), room_bytes = ZSTD_compressBound(size_bytes);
    char *bytes = ms_allocate(size_bytes, 1), *packed = ms_allocate(room_bytes, 1);
    ms_box whole = ms_box_whole(&out->tensor->reader.shape);
    int64_t strides[MS_MAX_DIMS];
    ms_shape_strides(&whole.shape, strides);
    ms_copy_strided(bytes + extent.skip_bytes + chunk.start_bytes, MS_INT32, chunk.strides,
                    out->values + ms_box_start(&whole, strides, box), MS_INT32, strides, &box->shape);
    extent.checksum = crc32_z(0, (const Bytef *)bytes + extent.skip_bytes, (size_t)extent.size_bytes);
    if (extent.codec == MS_CODEC_ZSTD) size_bytes = ZSTD_compress(packed, room_bytes, bytes, size_bytes, 1);
    EXPECT(
        ms_file_write(&out->file, extent.codec == MS_CODEC_ZSTD ? packed : bytes, size_bytes, out->end_bytes, &error));
    extent.stored_bytes = (int64_t)size_bytes;
    out->end_bytes += extent.stored_bytes;
    chunk.extent = ms_index_add_extent(out->tensor->index, &extent, &error);
    EXPECT(chunk.extent && ms_index_add_chunk(out->tensor, &chunk, &error));
    free(bytes);
    free(packed);
}

static void cut(writing *out, ms_box box, int depth) {
    int d = box.shape.dims ? (int)below(box.shape.dims) : 0;
    if (depth == 0 || box.shape.size[d] < 2) {
        add_chunk(out, &box);
        return;
    }
    ms_box rest = box;
    box.shape.size[d] = 1 + below(box.shape.size[d] - 1);
    rest.offset[d] += box.shape.size[d];
    rest.shape.size[d] -= box.shape.size[d];
    cut(out, rest, depth - 1);
    cut(out, box, depth - 1);
}

static void read_a_box(ms_reader *reader, const int32_t *values) {
    ms_box whole = ms_box_whole(&reader->shape), box = whole;
    for (int d = 0; d < box.shape.dims; d++) {
        box.offset[d] = below(2) * below(whole.shape.size[d]);
        box.shape.size[d] -= box.offset[d] + below(2) * below(whole.shape.size[d] - box.offset[d]);
    }
    ms_dtype dtype = below(2) ? MS_INT32 : MS_FP32;
    size_t count = (size_t)ms_shape_count(&box.shape);
    char *expected = ms_allocate(count, 4), *found = ms_allocate(count, 4);
    ms_box_copy(expected, dtype, &box, values, MS_INT32, &whole);
    EXPECT((below(2) || reader->check(reader, &box, &error)) && reader->read(reader, &box, dtype, found, &error));
    EXPECT(memcmp(expected, found, 4 * count) == 0);
    free(expected);
    free(found);
}

/* Every tenth tensor is larger than the buffer that strided reads go through. */
static void try_seed(const char *folder, const char *path) {
    ms_shape shape = {.dims = (int)below(5)};
    for (int d = 0; d < shape.dims; d++) shape.size[d] = 1 + below(7);
    if (seed % 10 == 0) shape = (ms_shape){2, {60 + below(30), 5000 + below(999)}};
    ms_index *index = ms_index_new(folder);
    int32_t *values = positions(&shape);
    writing out = {.tensor = ms_index_add_tensor(index, "t", MS_INT32, &shape, &error), .values = values};
    EXPECT(ms_index_add_file(index, "data", &(int){0}, &error) &&
           ms_file_open(&out.file, path, MS_FILE_CREATE, &error));
    cut(&out, ms_box_whole(&shape), (int)below(5));
    ms_file_close(&out.file);
    EXPECT(ms_index_finish(index, &error));
    for (int i = 0; i < 5; i++) read_a_box(&out.tensor->reader, values);

    ms_extent *spoiled = index->extents[below((int64_t)index->extent_count)];
    spoiled->checksum ^= 1;
    spoiled->verified = false;
    ms_box whole = ms_box_whole(&shape);
    EXPECT(!out.tensor->reader.read(&out.tensor->reader, &whole, MS_INT32, values, &error) &&
           strstr(error.message, "checksum"));
    ms_index_free(index);
    free(values);
}

int main(int count, char **words) {
    EXPECT(count == 2 && ms_path_make_folders(words[1], &error));
    char *path = ms_path_join(words[1], "data");
    for (seed = 0; seed < 300; seed++) try_seed(words[1], path);
    EXPECT(ms_path_remove(words[1], &error));
    free(path);
    return 0;
}
