/* The job's ranks: starting, and ending together. */
#ifndef MS_MESH_WORLD_H
#define MS_MESH_WORLD_H

#include "device/backend.h"

enum { MS_DEFAULT_TIMEOUT_SECONDS = 1800 };

typedef struct {
    int rank, size;
    ms_backend_options local;
    char host[256];
    bool launched;  /* by mpirun or srun; a lone process never starts MPI */
    bool simulated; /* this process stands for one rank of `size`, and its peers always answer as it does */
} ms_world_info;

const ms_world_info *ms_world(void);
void ms_world_start(void);
/* In a lone process that has made no group yet. */
void ms_world_simulate(int size, int rank);
/* Collective, once all ranks are known to be ending. */
void ms_world_stop(void);

/* Prints the message, naming this rank, and ends every rank. */
_Noreturn void ms_world_abort(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* After an uncaught error, waits a moment for all other ranks to have one too. If they do, `*same` tells whether all
 * have the same hash, and `*first` whether no lower rank has this one. */
bool ms_world_meet_failures(uint64_t hash, bool *same, bool *first);

#endif
