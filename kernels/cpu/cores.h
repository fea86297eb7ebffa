/* How the ranks of a host share its cores. */
#ifndef MS_KERNELS_CPU_CORES_H
#define MS_KERNELS_CPU_CORES_H

#include "device/backend.h"

#include <sched.h>

typedef struct {
    cpu_set_t own, job;       /* the hardware threads that this process, and its whole job, may use here */
    int core_of[CPU_SETSIZE]; /* equal for the hardware threads of one core, and ascending by socket */
    bool default_binding;     /* whether `own` is only what mpirun does when it is not told */
    int quota;                /* cores' worth of time for the whole job */
    int requested_threads;    /* or 0 */
} ms_cpu_host;

typedef struct {
    cpu_set_t affinity;
    int threads;
    bool oversubscribed; /* the ranks' threads together outnumber what the job may use */
} ms_cpu_share;

ms_cpu_share ms_cpu_plan_share(const ms_cpu_host *host, const ms_backend_options *options);

/* Surveys this host, moves the process to its share and sets OpenMP's thread count. */
bool ms_cpu_claim_share(const ms_backend_options *options, int *threads, ms_error *error);

#endif
