/* A rank's share in saving a list of tensors natively: which boxes it writes, and the writing of its data file. */
#ifndef MS_STORE_SHARE_H
#define MS_STORE_SHARE_H

#include "mesh/group.h"
#include "store/native.h"

typedef struct ms_share ms_share;

/* A member writes its own boxes of a sharded reader, and an even share of the others. If `gathered`, the first member
 * writes everything, and ms_share_write is collective. Local. The readers must last until the write or the snapshot. */
ms_share *ms_share_new(ms_reader *const *readers, size_t count, int member, int members, bool gathered)
    __attribute__((returns_nonnull));
/* Waits for a write in the background. NULL is fine. */
void ms_share_free(ms_share *share);

/* Tensors that every member cuts alike share a layout. Fills in each one's number, from 0, and returns the manifest's
 * list of layouts on the first member and NULL on the others. Collective. */
json_t *ms_share_layouts(const ms_share *share, ms_group *group, int64_t *numbers);

bool ms_share_write(ms_share *share, ms_group *group, const char *path, bool compress, ms_error *error);
/* Copies the bytes to pinned memory, from which a thread writes them. Local. */
bool ms_share_start(ms_share *share, const char *path, bool compress, ms_error *error);
bool ms_share_is_done(const ms_share *share);
/* After either way of writing; gives the snapshot back to its pool. Local and repeatable. */
bool ms_share_wait(ms_share *share, ms_data_file *written, ms_error *error);

#endif
