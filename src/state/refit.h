/* Moves live weights from one mesh to another, a bounded piece at a time. */
#ifndef MS_STATE_REFIT_H
#define MS_STATE_REFIT_H

#include "state/model.h"

/* One of the two models, as every rank of either mesh knows it. */
typedef struct {
    ms_model *model; /* NULL outside its mesh */
    int degree[3];
    const int *peers; /* for each position in its mesh, the index in the group of both meshes */
    int param;        /* the parameter being moved, and its split */
    ms_split split;
} ms_refit_side;

/* Collective over the group. It sends `dtype`, the receiver's. `ok` says whether all is well so far on this rank: after
 * a failure it still makes its exchanges, so that the caller can agree on the result once, at the end. */
bool ms_refit_param(ms_group *group, const ms_refit_side *from, const ms_refit_side *to, const ms_shape *shape,
                    ms_dtype dtype, bool ok, ms_error *error);

#endif
