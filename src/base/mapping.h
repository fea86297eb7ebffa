/* A read-only view of a whole file in memory. The file is opened through the I/O seam. */
#ifndef MS_BASE_MAPPING_H
#define MS_BASE_MAPPING_H

#include "base/error.h"

/* Zeroed means closed, which is also how an empty file maps. */
typedef struct {
    const char *bytes;
    size_t size_bytes;
} ms_mapping;

bool ms_mapping_open(ms_mapping *mapping, const char *path, ms_error *error);
/* Repeatable. */
void ms_mapping_close(ms_mapping *mapping);

#endif
