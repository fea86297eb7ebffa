/* What the bindings of checkpoint formats share. */
#ifndef MS_BIND_STORE_H
#define MS_BIND_STORE_H

#include "bind/bind.h"
#include "store/index.h"

/* Pushes an empty index, which the collector frees. In Lua it has :tensors(), a list of { key, reader } in the order
 * added, whose readers keep it alive, and :metadata(), in which nulls are kept. */
ms_index *ms_bind_push_index(lua_State *L, const char *folder);
ms_index *ms_bind_check_index(lua_State *L, int index);

#endif
