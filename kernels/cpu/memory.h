/* The CPU's two pools. They are the same kind of memory, kept apart so that misplaced state shows without a GPU. */
#ifndef MS_KERNELS_CPU_MEMORY_H
#define MS_KERNELS_CPU_MEMORY_H

#include "device/backend.h"

typedef struct {
    char *start;
    size_t size_bytes;
    ms_place place;
} ms_cpu_block;

/* Zeroed means empty and without a limit. */
typedef struct {
    ms_cpu_block *blocks; /* sorted by start */
    size_t count, capacity;
    size_t device_bytes, device_limit_bytes;
    bool poison;
} ms_cpu_memory;

/* Memory outside the pools: 256-byte aligned, or NULL. Large sizes get huge pages and go back to the system. */
void *ms_cpu_map(size_t size_bytes);
void ms_cpu_unmap(void *address, size_t size_bytes);

void *ms_cpu_memory_take(ms_cpu_memory *memory, ms_place place, size_t size_bytes);
void ms_cpu_memory_give(ms_cpu_memory *memory, ms_place place, void *address);
/* The block that holds an address, or NULL. Valid until the next take or give. */
const ms_cpu_block *ms_cpu_memory_find(const ms_cpu_memory *memory, const void *address);
void ms_cpu_memory_close(ms_cpu_memory *memory);

#endif
