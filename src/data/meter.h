/* Progress of a long job over bytes: a line on standard error every few seconds, and word to the watchdog. */
#ifndef MS_DATA_METER_H
#define MS_DATA_METER_H

#include <stdint.h>

typedef struct {
    char label[256];
    int64_t first_bytes, total_bytes;
    double started_seconds, shown_seconds;
} ms_meter;

/* `first_bytes` were done before this start. */
ms_meter ms_meter_start(const char *verb, const char *name, int64_t first_bytes, int64_t total_bytes);
void ms_meter_update(ms_meter *meter, int64_t done_bytes);

#endif
