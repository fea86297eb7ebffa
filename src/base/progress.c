#include "base/progress.h"

#include <stdatomic.h>
#include <time.h>

static atomic_uint_fast64_t counter;

void ms_progress(void) { atomic_fetch_add_explicit(&counter, 1, memory_order_relaxed); }

uint64_t ms_progress_count(void) { return atomic_load_explicit(&counter, memory_order_relaxed); }

double ms_clock_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void ms_sleep_seconds(double seconds) {
    time_t whole = (time_t)seconds;
    nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
}
