/* PyTorch's distributed checkpoint. Its .metadata is a pickle that lists each tensor's chunks and the bytes of a file
 * that hold each. Those bytes are a torch.save archive, which is opened when the chunk is first read. */
#ifndef MS_STORE_DCP_H
#define MS_STORE_DCP_H

#include "store/torch.h"

enum { MS_DCP_MAX_KEY_BYTES = 4096 };

typedef struct {
    const ms_pickle_value *key; /* a string */
    const ms_extent *place;     /* of the archive with the value, unless it is a tensor; lives as long as the index */
    const ms_torch_type *type;  /* with `tensor`, NULL for a tensor of a type or rank that cannot be read */
    ms_stored_tensor *tensor;
} ms_dcp_item;

/* Zeroed means closed. */
typedef struct {
    ms_pickle pickle;
    ms_dcp_item *items;
    size_t item_count;
    const ms_pickle_value *paths; /* the planner's data: key -> path in the nested state; may be NULL */
    int64_t most_chunks;          /* of any one tensor */
    int64_t most_columns;         /* the most chunks that start in a tensor's first row */
} ms_dcp;

/* Adds the tensors to an empty index, which goes on working after the close. The bytes are those of .metadata, and must
 * last until then. Close it after a failure too. */
bool ms_dcp_open(ms_dcp *dcp, ms_index *index, const void *bytes, size_t size_bytes, ms_error *error);
void ms_dcp_close(ms_dcp *dcp);

#endif
