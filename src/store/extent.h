/* Verified reading of an extent's content, whatever its codec. */
#ifndef MS_STORE_EXTENT_H
#define MS_STORE_EXTENT_H

#include "store/index.h"

/* Verifies the checksums over a range of the content, unless that has been done, and reads it unless `into` is NULL. */
bool ms_extent_fetch(ms_index *index, ms_extent *extent, void *into, size_t size_bytes, int64_t offset_bytes,
                     ms_error *error);
/* Drops what was kept from this index's last reads. */
void ms_extent_forget(const ms_index *index);

#endif
