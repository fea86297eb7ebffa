/* What the files of this folder share. */
#ifndef MS_MESH_INTERNAL_H
#define MS_MESH_INTERNAL_H

#include "mesh/group.h"
#include "mesh/world.h"

#include <mpi.h>

struct ms_group {
    int size, index, *ranks;
    uint64_t hash;
    bool alone; /* there is nobody to talk to */
    /* Entering a call has a communicator to itself, so that it can never be matched with a rank's work inside one. */
    MPI_Comm work, entry;
    void *link;
    ms_group *next;
};

typedef struct {
    MPI_Request *requests;
    size_t count;
} ms_requests;

void ms_group_post(ms_group *group, const ms_message *messages, size_t count, ms_requests *posted);
/* Waits for them all, and empties the list. */
void ms_group_complete(ms_group *group, ms_requests *posted);
void ms_group_close_all(void);

typedef enum { MS_WORKING, MS_ENTERING, MS_WAITING } ms_activity;

void ms_watchdog_start(void);
void ms_watchdog_stop(void);
void ms_watchdog_call(const char *call, const char *where, double timeout_seconds);
void ms_watchdog_activity(ms_activity activity, const ms_group *group);

/* Prints one line for each run of ranks with the same text, to stderr. */
void ms_print_by_rank(const int *ranks, const char *const *texts, int count);

#endif
