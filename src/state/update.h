/* From summed gradients to new weights. */
#ifndef MS_STATE_UPDATE_H
#define MS_STATE_UPDATE_H

#include "state/model.h"

/* Collective, once before an update: completes the gradients on every replica, and gives the sum of their squares, each
 * element counted once. It is the same on any mesh, and NaN if a gradient is not finite. A failure here is local. */
bool ms_model_settle_gradients(ms_model *model, double *sum_of_squares, ms_error *error);

/* Collective: updates each parameter that has a gradient by rules[its index], whose pointers and count are ignored,
 * and drops the gradients. State that is off the device streams through it. After a failure, `*written` tells whether
 * anything may have changed on any rank. */
bool ms_model_update(ms_model *model, const ms_update_args *rules, bool *written, ms_error *error);

#endif
