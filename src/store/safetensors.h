/* safetensors: eight bytes that give the size of a JSON header, the header, and dense tensors with no checksum. */
#ifndef MS_STORE_SAFETENSORS_H
#define MS_STORE_SAFETENSORS_H

#include "store/index.h"

/* The format's own limit. */
enum { MS_SAFETENSORS_HEADER_BYTES = 100000000 };

/* The format's names for the dtypes, in the enum's order. */
extern const char *const ms_safetensors_dtypes[MS_DTYPE_COUNT];

/* Adds the tensors of one file in the index's folder, and merges its `__metadata__` into the index's. */
bool ms_safetensors_add(ms_index *index, const char *name, ms_error *error);

#endif
