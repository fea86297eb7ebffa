/* What Linux tells us through /proc and /sys. */
#ifndef MS_KERNELS_CPU_SYSTEM_H
#define MS_KERNELS_CPU_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>

/* The start of a system file, which is empty if the file cannot be read. */
typedef struct {
    char text[8192];
    size_t size_bytes;
} ms_system_file;

/* False if it came out empty. */
bool ms_system_read(ms_system_file *file, const char *path_format, ...) __attribute__((format(printf, 2, 3)));

/* The value of the first "key: value" line, or "". The file's text ends there afterwards. */
const char *ms_system_field(ms_system_file *file, const char *key);

/* How many cores' worth of time this process's control groups allow, rounded up, or INT_MAX. */
int ms_system_core_quota(void);

#endif
