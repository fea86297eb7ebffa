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

/* Lists the options that act on memory in use, those on the most first. */
static void add_remedies(const size_t wanted_bytes[MS_USE_COUNT], ms_error *error) {
    struct {
        size_t size_bytes;
        const char *text;
    } remedies[] = {
        {wanted_bytes[MS_USE_WEIGHTS] + wanted_bytes[MS_USE_COMPUTE_COPY] + wanted_bytes[MS_USE_GRADIENTS] +
             wanted_bytes[MS_USE_SLOTS],
         "of sharded state: a larger shard degree divides it; model:freeze or LoRA drop gradients and slots"},
        {wanted_bytes[MS_USE_SLOTS], "of slots: the optimizer's option stay = \"host\" keeps them off the device"},
        {wanted_bytes[MS_USE_GATHERED],
         "gathered: precision = \"bf16\", smaller units, or reshard_after_forward = true gather less"},
        {wanted_bytes[MS_USE_ACTIVATIONS],
         "of activations: recompute = true, a smaller micro-batch or a shorter sequence need fewer"},
    };
    for (;;) {
        size_t best = 0;
        for (size_t i = 1; i < sizeof remedies / sizeof *remedies; i++)
            if (remedies[i].size_bytes > remedies[best].size_bytes) best = i;
        if (remedies[best].size_bytes == 0) return;
        ms_error_set(error, "%s\n  - %.1f MiB %s", error->message, mebibytes(remedies[best].size_bytes),
                     remedies[best].text);
        remedies[best].size_bytes = 0;
    }
}

static bool out_of_memory(const ms_device *device, ms_place place, ms_use use, size_t size_bytes, ms_error *error) {
    size_t wanted_bytes[MS_USE_COUNT], free_bytes, total_bytes;
    ms_error_set(error, "out of %s memory (%s) allocating %.1f MiB of %s.\n  The rank holds:", ms_place_names[place],
                 device->backend->name, mebibytes(size_bytes), ms_use_names[use]);
    for (int i = 0; i < MS_USE_COUNT; i++) {
        size_t held_bytes = ms_device_usage(device, place)->live_bytes[i];
        wanted_bytes[i] = held_bytes + (i == (int)use ? size_bytes : 0);
        ms_error_set(error, "%s%s %s %.1f MiB", error->message, i ? "," : "", ms_use_names[i], mebibytes(held_bytes));
    }
    if (place == MS_HOST) return ms_fail(error, "%s.\n  Offload to \"disk\", or save without async.", error->message);
    device->backend->capacity(device->backend, &free_bytes, &total_bytes);
    ms_error_set(error, "%s.\n  The device has %.1f of %.1f MiB free. To fit, which `moonshard check` can try out:",
                 error->message, mebibytes(free_bytes), mebibytes(total_bytes));
    add_remedies(wanted_bytes, error);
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
