/* A tensor that can be read box by box, wherever it is: in files, in live state, or made on demand. Loading, saving,
 * converting, hashing and refitting all take their bytes from one of these. */
#ifndef MS_SHARD_READER_H
#define MS_SHARD_READER_H

#include "base/box.h"
#include "device/device.h"

/* The size of the buffers that state streams through. */
enum { MS_PIECE_BYTES = 8 << 20 };

typedef struct ms_reader ms_reader;

/* A kind of reader is a struct that starts with this one. */
struct ms_reader {
    ms_dtype dtype;
    ms_shape shape;

    /* A reader that is not `sharded` serves any box on any rank. A sharded one serves, on this rank, what lies within
     * one of `boxes`. Over the ranks of its mesh those cover the tensor exactly once: replicas split their shard. */
    bool sharded;
    int box_count;
    const ms_box *boxes;
    ms_device *device; /* where live state's pinned staging comes from; else NULL */

    /* Fills host memory with the box, dense, row-major and converted to `dtype`. Local; main thread only. */
    bool (*read)(ms_reader *reader, const ms_box *box, ms_dtype dtype, void *into, ms_error *error);
    /* Verifies that the stored bytes under the box exist and match their checksums, keeping none. May be NULL. */
    bool (*check)(ms_reader *reader, const ms_box *box, ms_error *error);
    /* If set, one rank serves the others. Every rank of the mesh then calls it after its last read, even after none or
     * a failure, with no other collective call since its first. */
    void (*finish)(ms_reader *reader);
};

#endif
