/* A clock, and a counter that long work advances so that the watchdog can tell slow from stuck. Any thread may call. */
#ifndef MS_BASE_PROGRESS_H
#define MS_BASE_PROGRESS_H

#include <stdint.h>

void ms_progress(void);
uint64_t ms_progress_count(void);
double ms_clock_seconds(void); /* monotonic */
void ms_sleep_seconds(double seconds);

#endif
