/* Boxes that cover a shape exactly once, and the search for those that meet a box. */
#ifndef MS_STORE_TILING_H
#define MS_STORE_TILING_H

#include "base/box.h"
#include "base/error.h"

typedef struct ms_tiling ms_tiling;

bool ms_box_within(const ms_box *box, const ms_shape *shape);

/* Box i lies `i * stride_bytes` after `boxes`, is within the shape and is not empty. NULL, with an error that goes
 * after a tensor's name, if they leave a gap or overlap. The tiling keeps no pointer, and free() frees it. */
ms_tiling *ms_tiling_new(const ms_shape *shape, const ms_box *boxes, size_t count, size_t stride_bytes,
                         ms_error *error);

/* The places, in order of first row, of the boxes that may share rows with this one. */
ms_range ms_tiling_search(const ms_tiling *tiling, const ms_box *box);
size_t ms_tiling_number(const ms_tiling *tiling, int64_t place);

#endif
