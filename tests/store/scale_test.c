/* Plans the save of a 70B Llama with its moments on 4,096 ranks, one rank after another, and opens the result. The
 * groups below stand in for MPI. It checks sizes and which files are asked for, and prints the times. */
#include "base/file.h"
#include "base/progress.h"
#include "store/share.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS = 4096, LAYERS = 80, LAYER_TENSORS = 9, TENSORS = 3 * (LAYERS * LAYER_TENSORS + 3) };

static int member;
static char *sent[RANKS];
static uint64_t sent_bytes[RANKS];

int ms_group_size(const ms_group *group) { return (void)group, RANKS; }
int ms_group_index(const ms_group *group) { return (void)group, member; }
/* Every rank cuts tensors of one shape alike, so its own hashes sort them as the sums would. */
void ms_group_sum(ms_group *group, uint64_t *values, int count) { (void)group, (void)values, (void)count; } // NOLINT
void ms_group_exchange(ms_group *group, const ms_message *messages, size_t count) {
    (void)group, (void)messages, (void)count, abort();
}

/* The first rank comes last. */
char *ms_group_gather(ms_group *group, const void *own, size_t size_bytes, int root, uint64_t *sizes_bytes) {
    (void)group;
    sent[member] = memcpy(ms_allocate(size_bytes, 1), own, size_bytes);
    sent_bytes[member] = size_bytes;
    if (member != root) return NULL;
    char *all = ms_allocate(RANKS, size_bytes), *end = all;
    for (int i = 0; i < RANKS; i++) {
        end = mempcpy(end, sent[i], sizes_bytes[i] = sent_bytes[i]);
        free(sent[i]);
    }
    return all;
}

static ms_shape shape_of(int tensor) {
    static const ms_shape layer[LAYER_TENSORS] = {{2, {8192, 8192}},  {2, {1024, 8192}},  {2, {1024, 8192}},
                                                  {2, {8192, 8192}},  {2, {28672, 8192}}, {2, {28672, 8192}},
                                                  {2, {8192, 28672}}, {1, {8192}},        {1, {8192}}};
    int number = tensor / 3;
    return number < 2 ? (ms_shape){2, {128256, 8192}} : layer[(number + 6) % LAYER_TENSORS];
}

static ms_box shard_of(ms_shape shape, int index, int parts) {
    ms_range rows = ms_chunk_range(shape.size[0], parts, index);
    shape.size[0] = rows.count;
    return (ms_box){shape, {rows.first}};
}

static json_t *plan(int64_t *numbers) {
    static ms_reader readers[TENSORS], *list[TENSORS];
    static ms_box boxes[TENSORS];
    for (int i = 0; i < TENSORS; i++) {
        boxes[i] = shard_of(shape_of(i), member, RANKS);
        readers[i] = (ms_reader){.shape = shape_of(i), .sharded = true, .box_count = 1, .boxes = &boxes[i]};
        list[i] = &readers[i];
    }
    ms_share *share = ms_share_new(list, TENSORS, member, RANKS, false);
    json_t *layouts = ms_share_layouts(share, NULL, numbers);
    ms_share_free(share);
    return layouts;
}

static size_t write_manifest(const char *folder, json_t *layouts, const int64_t *numbers) {
    json_t *tensors = json_array(), *files = json_array();
    for (int i = 0; i < TENSORS; i++)
        json_array_append_new(tensors,
                              json_pack("{s:o, s:s, s:I, s:i}", "name", json_sprintf("model.layers.%d.weight", i),
                                        "dtype", "fp32", "layout", (json_int_t)numbers[i], "part", 0));
    for (int i = 0; i < RANKS; i++)
        json_array_append_new(files, json_pack("[i, i, s]", 206000000, 60000, "0123456789abcdef"));
    json_t *manifest = json_pack("{s:i, s:o, s:o, s:[{s:s, s:o}]}", "version", 1, "layouts", layouts, "tensors",
                                 tensors, "parts", "name", "data", "files", files);
    char *text = json_dumps(manifest, JSON_COMPACT), *path = ms_path_join(folder, MS_NATIVE_MANIFEST);
    size_t rest_bytes = strlen(text) - 1, size_bytes = MS_NATIVE_SEAL_BYTES + rest_bytes;
    char *sealed = ms_allocate(size_bytes + 1, 1);
    ms_native_seal(text + 1, rest_bytes, sealed);
    memcpy(sealed + MS_NATIVE_SEAL_BYTES, text + 1, rest_bytes + 1);
    ms_error error;
    bool written = ms_path_make_folders(folder, &error) && ms_path_replace(path, sealed, size_bytes, &error);
    assert(written);
    json_decref(manifest);
    free(sealed);
    free(text);
    free(path);
    return size_bytes;
}

/* There are no data files, so the error shows which one a shard of another mesh starts in. */
static void load_as(const char *folder, int index, int parts) {
    ms_index *opened = ms_index_new(folder);
    ms_error error;
    bool ok = ms_native_open(opened, NULL, &error);
    assert(ok && opened->tensor_count == TENSORS);
    for (int i = 0; i < TENSORS; i++) {
        ms_reader *reader = &opened->tensors[i]->reader;
        ms_box box = shard_of(reader->shape, index, parts);
        char name[32];
        snprintf(name, sizeof name, "data-%05d.bin", (int)(box.offset[0] / ms_divide_up(reader->shape.size[0], RANKS)));
        ok = reader->check(reader, &box, &error);
        assert(!ok && strstr(error.message, name));
    }
    ms_index_free(opened);
}

int main(int count, char **words) {
    assert(count == 2);
    static int64_t numbers[TENSORS];
    double start = ms_clock_seconds();
    for (member = RANKS - 1; member > 0; member--) plan(numbers);
    double others = ms_clock_seconds();
    json_t *layouts = plan(numbers);
    assert(json_array_size(layouts) == 6 && sent_bytes[0] < 1024);
    size_t manifest_bytes = write_manifest(words[1], layouts, numbers);
    assert(manifest_bytes < 1000000);
    double saved = ms_clock_seconds();
    load_as(words[1], 500, 1000);
    printf("%d tensors, manifest of %zu bytes; save %.4f s on the first rank and %.4f s on another; load %.4f s\n",
           TENSORS, manifest_bytes, saved - others, (others - start) / (RANKS - 1), ms_clock_seconds() - saved);
    ms_error error;
    return !ms_path_remove(words[1], &error);
}
