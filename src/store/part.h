/* A rank's share in saving a list of tensors natively: which boxes it writes, and the writing of its data file. */
#ifndef MS_STORE_PART_H
#define MS_STORE_PART_H

#include "mesh/group.h"
#include "store/native.h"

typedef struct ms_part ms_part;

/* A member writes its own boxes of a sharded reader, and an even share of the others. If `gathered`, the first member
 * writes everything, and ms_part_write is collective. Local. The readers must last until the write or the snapshot. */
ms_part *ms_part_new(ms_reader *const *readers, size_t count, int member, int members, bool gathered)
    __attribute__((returns_nonnull));
/* Waits for a write in the background. NULL is fine. */
void ms_part_free(ms_part *part);

/* Tensors that every member cuts alike share a layout. Fills in each one's number, from 0, and returns the manifest's
 * list of layouts on the first member and NULL on the others. Collective. */
json_t *ms_part_layouts(const ms_part *part, ms_group *group, int64_t *numbers);

bool ms_part_write(ms_part *part, ms_group *group, const char *path, bool compress, ms_error *error);
/* Copies the bytes to pinned memory, from which a thread writes them. Local. */
bool ms_part_start(ms_part *part, const char *path, bool compress, ms_error *error);
bool ms_part_is_done(const ms_part *part);
/* After either way of writing; gives the snapshot back to its pool. Local and repeatable. */
bool ms_part_wait(ms_part *part, ms_data_file *written, ms_error *error);

#endif
