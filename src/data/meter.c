#include "data/meter.h"

#include "base/progress.h"

#include <stdio.h>

ms_meter ms_meter_start(const char *verb, const char *name, int64_t first_bytes, int64_t total_bytes) {
    double now = ms_clock_seconds();
    ms_meter meter = {"", first_bytes, total_bytes, now, now};
    snprintf(meter.label, sizeof meter.label, "%s %s", verb, name);
    return meter;
}

/* The longer the job has run, the rarer the lines, so that a log stays short. */
void ms_meter_update(ms_meter *meter, int64_t done_bytes) {
    ms_progress();
    double now = ms_clock_seconds(), elapsed = now - meter->started_seconds;
    if (now - meter->shown_seconds < 2 + elapsed / 10) return;
    if (done_bytes <= meter->first_bytes || done_bytes >= meter->total_bytes) return;
    meter->shown_seconds = now;
    double done = (double)done_bytes, total = (double)meter->total_bytes;
    double rate = (done - (double)meter->first_bytes) / elapsed;
    fprintf(stderr, "%s: %.0f%% of %.1f MB, %.1f MB/s, %.0f s left\n", meter->label, 100 * done / total, total / 1e6,
            rate / 1e6, (total - done) / rate);
}
