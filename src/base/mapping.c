#include "base/mapping.h"

#include "base/file.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

bool ms_mapping_open(ms_mapping *mapping, const char *path, ms_error *error) {
    ms_file file = {0};
    int64_t size_bytes = 0;
    bool ok = ms_file_open(&file, path, MS_FILE_READ, error) && ms_file_size(&file, &size_bytes, error);
    void *bytes = ok && size_bytes ? mmap(NULL, (size_t)size_bytes, PROT_READ, MAP_SHARED, file.descriptor, 0) : NULL;
    if (bytes == MAP_FAILED) ok = ms_fail(error, "cannot map %s into memory: %s", path, strerror(errno));
    ms_file_close(&file);
    if (ok) *mapping = (ms_mapping){bytes, (size_t)size_bytes};
    return ok;
}

void ms_mapping_close(ms_mapping *mapping) {
    if (mapping->bytes) munmap((void *)mapping->bytes, mapping->size_bytes);
    *mapping = (ms_mapping){0};
}
