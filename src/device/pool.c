/* Memory pools: blocks are kept for reuse, so a steady loop allocates nothing. */
#include "base/box.h"
#include "device/device.h"

#include <stdio.h>
#include <stdlib.h>

const char *const ms_use_names[] = {"weights",  "compute_copy", "gradients", "slots",
                                    "gathered", "activations",  "staging",   NULL};
const char *const ms_place_names[] = {"device", "host", "disk", "elsewhere", NULL};

typedef struct {
    void *data;
    size_t size_bytes;
} block;

struct ms_pool {
    ms_pool_usage usage;
    block *spare;
    size_t spare_count;
};

static ms_pool *pool_of(const ms_device *device, ms_place place) {
    ms_pool **pool = (ms_pool **)&device->pools[place];
    if (!*pool) *pool = ms_allocate(1, sizeof **pool);
    return *pool;
}

ms_pool_usage *ms_device_usage(const ms_device *device, ms_place place) { return &pool_of(device, place)->usage; }

void ms_device_trim(ms_device *device, ms_place place) {
    ms_pool *pool = pool_of(device, place);
    while (pool->spare_count > 0) {
        block spare = pool->spare[--pool->spare_count];
        device->backend->release(device->backend, place, spare.data, spare.size_bytes);
        pool->usage.reserved_bytes -= spare.size_bytes;
    }
}

void ms_pool_close(ms_device *device, ms_place place) {
    ms_device_trim(device, place);
    free(device->pools[place]->spare);
    free(device->pools[place]);
    device->pools[place] = NULL;
}

/* The smallest spare block that wastes at most an eighth; of equals the latest, which is warmest in the caches. */
static block reuse(ms_pool *pool, size_t size_bytes) {
    block *best = NULL;
    for (size_t i = pool->spare_count; i-- > 0;) {
        block *spare = &pool->spare[i];
        bool fits = spare->size_bytes >= size_bytes && spare->size_bytes <= size_bytes + size_bytes / 8;
        if (fits && (!best || spare->size_bytes < best->size_bytes)) best = spare;
        if (best && best->size_bytes == size_bytes) break;
    }
    if (!best) return (block){0};
    block found = *best;
    *best = pool->spare[--pool->spare_count];
    return found;
}

static block allocate(ms_device *device, ms_place place, size_t size_bytes) {
    ms_pool_usage *usage = ms_device_usage(device, place);
    /* Shapes that keep changing would otherwise pile up blocks that nothing fits again. */
    if (usage->reserved_bytes > 2 * usage->peak_total_bytes + ((size_t)64 << 20)) ms_device_trim(device, place);
    void *data = device->backend->allocate(device->backend, place, size_bytes);
    if (!data) {
        ms_device_trim(device, place);
        data = device->backend->allocate(device->backend, place, size_bytes);
    }
    if (data) usage->reserved_bytes += size_bytes;
    return (block){data, size_bytes};
}

static double mebibytes(size_t size_bytes) { return (double)size_bytes / (1 << 20); }

static bool out_of_memory(const ms_device *device, ms_place place, ms_use use, size_t size_bytes, ms_error *error) {
    static const char *const remedies[MS_USE_COUNT] = {
        [MS_USE_WEIGHTS] = "a larger shard degree divides weights, gradients and slots",
        [MS_USE_SLOTS] = "optimizer:offload(\"host\", { stay = true }) keeps slots off the device",
        [MS_USE_GATHERED] = "precision = \"bf16\", smaller units or reshard_after_forward = true gather less",
        [MS_USE_ACTIVATIONS] = "recompute = true, a smaller micro-batch or a shorter sequence need fewer activations",
    };
    size_t wanted[MS_USE_COUNT];
    ms_error_set(error, "out of %s memory (%s) allocating %.1f MiB of %s. This rank holds:", ms_place_names[place],
                 device->backend->name, mebibytes(size_bytes), ms_use_names[use]);
    for (int i = 0; i < MS_USE_COUNT; i++) {
        size_t held_bytes = ms_device_usage(device, place)->live_bytes[i];
        wanted[i] = held_bytes + (i == (int)use ? size_bytes : 0);
        ms_error_set(error, "%s%s %s %.1f MiB", error->message, i ? "," : "", ms_use_names[i], mebibytes(held_bytes));
    }
    if (place == MS_HOST) return ms_fail(error, "%s.\n  Offload to \"disk\", or save without async.", error->message);
    ms_error_set(error, "%s.\n  To fit:", error->message);
    for (int i = 0; i < MS_USE_COUNT; i++)
        if (remedies[i] && wanted[i] > 0)
            ms_error_set(error, "%s\n  - %s (%s: %.1f MiB)", error->message, remedies[i], ms_use_names[i],
                         mebibytes(wanted[i]));
    return false;
}

bool ms_buffer_take(ms_device *device, ms_place place, ms_use use, size_t size_bytes, ms_buffer *buffer,
                    ms_error *error) {
    ms_pool *pool = pool_of(device, place);
    size_t rounded_bytes = (size_t)ms_round_up(ms_max((int64_t)size_bytes, 1), 256);
    block taken = reuse(pool, rounded_bytes);
    if (!taken.data) taken = allocate(device, place, rounded_bytes);
    if (!taken.data) return out_of_memory(device, place, use, size_bytes, error);
    *buffer = (ms_buffer){taken.data, size_bytes, taken.size_bytes, place, use};
    ms_pool_usage *usage = &pool->usage;
    usage->live_bytes[use] += size_bytes;
    usage->total_bytes += size_bytes;
    if (usage->live_bytes[use] > usage->peak_bytes[use]) usage->peak_bytes[use] = usage->live_bytes[use];
    if (usage->total_bytes > usage->peak_total_bytes) usage->peak_total_bytes = usage->total_bytes;
    return true;
}

void ms_buffer_give(ms_device *device, ms_buffer *buffer) {
    if (!buffer->data) return;
    ms_pool *pool = pool_of(device, buffer->place);
    pool->usage.live_bytes[buffer->use] -= buffer->size_bytes;
    pool->usage.total_bytes -= buffer->size_bytes;
    pool->spare = ms_grow(pool->spare, pool->spare_count, sizeof *pool->spare);
    pool->spare[pool->spare_count++] = (block){buffer->data, buffer->block_bytes};
    *buffer = (ms_buffer){0};
}
