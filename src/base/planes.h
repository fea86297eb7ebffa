/* zstd over byte planes: byte k of every element goes into frame k. A float's exponent bytes then share one entropy
 * table, which its mantissa's noise would spoil. One thread at a time uses a codec. */
#ifndef MS_BASE_PLANES_H
#define MS_BASE_PLANES_H

#include <stdbool.h>
#include <stddef.h>

typedef struct ms_planes ms_planes;

/* For blocks of at most `block_bytes`, each a whole number of elements. */
ms_planes *ms_planes_new(size_t block_bytes) __attribute__((returns_nonnull));
void ms_planes_free(ms_planes *codec);

/* Returns the size, which is below size_bytes, or 0 if the block does not shrink. `into` has room for size_bytes. */
size_t ms_planes_encode(ms_planes *codec, void *into, const void *from, size_t size_bytes, size_t element_bytes);
/* False unless the stored bytes give exactly size_bytes. */
bool ms_planes_decode(ms_planes *codec, void *into, size_t size_bytes, const void *from, size_t stored_bytes,
                      size_t element_bytes);

#endif
