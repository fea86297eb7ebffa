/* Stands in for libFuzzer: gives the target each named file, and copies of it that are cut short or have a byte
 * changed. */
#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes);

enum { VARIANTS = 64 };

/* The copy has the exact size, so that a sanitizer sees any read past its end. */
static void run(const char *bytes, size_t size_bytes, size_t changed) {
    uint8_t *copy = ms_allocate(size_bytes, 1);
    memcpy(copy, bytes, size_bytes);
    if (changed < size_bytes) copy[changed] ^= 0xff;
    LLVMFuzzerTestOneInput(copy, size_bytes);
    free(copy);
}

int main(int count, char **paths) {
    for (int i = 1; i < count; i++) {
        char *bytes;
        size_t size_bytes;
        ms_error error;
        if (!ms_path_read(paths[i], 1 << 24, &bytes, &size_bytes, &error)) {
            fprintf(stderr, "%s\n", error.message);
            return 1;
        }
        fprintf(stderr, "%s\n", paths[i]);
        run(bytes, size_bytes, SIZE_MAX);
        for (size_t at = 0; at < size_bytes; at += size_bytes / VARIANTS + 1) {
            run(bytes, at, SIZE_MAX);
            run(bytes, size_bytes, at);
        }
        free(bytes);
    }
    return 0;
}
