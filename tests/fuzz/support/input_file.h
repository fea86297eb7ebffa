/* For readers that take a path: a file in memory that holds the fuzzer's input. */
#ifndef MS_FUZZ_INPUT_FILE_H
#define MS_FUZZ_INPUT_FILE_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* The path is the same at every call. */
static inline const char *fuzz_input_file(const uint8_t *bytes, size_t size_bytes) {
    static int descriptor = -1;
    static char path[32];
    if (descriptor < 0) descriptor = memfd_create("input", 0);
    if (ftruncate(descriptor, 0) != 0 || pwrite(descriptor, bytes, size_bytes, 0) != (ssize_t)size_bytes) abort();
    snprintf(path, sizeof path, "/dev/fd/%d", descriptor);
    return path;
}

#endif
