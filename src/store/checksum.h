/* XXH3, through the library's widest vectors where it was built with a choice of them. */
#ifndef MS_STORE_CHECKSUM_H
#define MS_STORE_CHECKSUM_H

#include <stdint.h>
#include <xxhash.h>

XXH64_hash_t XXH3_64bits_dispatch(const void *bytes, size_t size_bytes) __attribute__((weak));

static inline uint64_t ms_checksum(const void *bytes, size_t size_bytes) {
    return XXH3_64bits_dispatch ? XXH3_64bits_dispatch(bytes, size_bytes) : XXH3_64bits(bytes, size_bytes);
}

#endif
