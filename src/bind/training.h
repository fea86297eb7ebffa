/* What the bindings of meshes, models and graphs share. */
#ifndef MS_BIND_TRAINING_H
#define MS_BIND_TRAINING_H

#include "bind/bind.h"
#include "mesh/mesh.h"

ms_mesh *ms_bind_check_mesh(lua_State *L, int index);

#endif
