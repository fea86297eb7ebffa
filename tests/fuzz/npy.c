/* Any bytes as a .npy file: refused with a message, or an array whose every value can be read. */
#include "data/npy.h"

#include <assert.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    ms_npy array;
    ms_error error = {{0}};
    if (!ms_npy_parse(&array, (const char *)bytes, size_bytes, &error)) {
        assert(error.message[0]);
        return 0;
    }
    assert(array.values + (size_t)array.count * ms_dtype_size(array.dtype) == (const char *)bytes + size_bytes);
    ms_npy_fingerprint(&array);
    return 0;
}
