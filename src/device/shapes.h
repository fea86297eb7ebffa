/* The back end behind `moonshard check`: its addresses are never touched and its kernels do nothing. */
#ifndef MS_DEVICE_SHAPES_H
#define MS_DEVICE_SHAPES_H

#include "device/backend.h"

ms_backend *ms_shapes_open(void);

#endif
