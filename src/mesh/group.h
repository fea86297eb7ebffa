/* Groups of ranks, and collectives on host memory. Sizes have no 2^31 limit unless said. Members are named by their
 * index in the group. Only the main thread calls. A failure of MPI itself ends the job, so these return nothing. */
#ifndef MS_MESH_GROUP_H
#define MS_MESH_GROUP_H

#include "device/backend.h"

/* One exists for each list of ranks that was ever asked for, until the process ends. */
typedef struct ms_group ms_group;

ms_group *ms_group_world(void);
/* Collective over the listed world ranks, of which this is one. */
ms_group *ms_group_of(const int *ranks, int count);

int ms_group_size(const ms_group *group);
int ms_group_index(const ms_group *group);
int ms_group_world_rank(const ms_group *group, int index);

/* Enters a collective call. Returns once all members have entered `call` with the same `arguments`, and otherwise ends
 * the job, showing each rank's call and `where` it was made. A timeout of 0 keeps the last one. */
void ms_group_agree(ms_group *group, const char *call, const char *arguments, const char *where,
                    double timeout_seconds);

/* True if `ok` on all members. Otherwise all get the error of the first that failed. */
bool ms_group_all_ok(ms_group *group, bool ok, ms_error *error);

void ms_group_broadcast(ms_group *group, void *data, size_t size_bytes, int root);
/* `all` takes size_bytes, below 2^31, from each member. */
void ms_group_all_gather(ms_group *group, const void *own, void *all, size_t size_bytes);
/* Gathers parts of any sizes on `root`, or on all if that is -1. There it returns them joined, for the caller to free,
 * and elsewhere NULL. `sizes_bytes` takes one entry for each member, on all. */
char *ms_group_gather(ms_group *group, const void *own, size_t size_bytes, int root, uint64_t *sizes_bytes);
/* Wraps around, so the order of addition is of no account. */
void ms_group_sum(ms_group *group, uint64_t *values, int count);
/* Returns when all of this member's messages are done. Only the members named in them take part. */
void ms_group_exchange(ms_group *group, const ms_message *messages, size_t count);

#endif
