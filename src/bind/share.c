/* native.share: one rank's share of a native checkpoint's data. */
#include "store/share.h"
#include "bind/bind.h"

#include <inttypes.h>

#define SHARE "moonshard.share"

typedef struct {
    ms_share *share;
    ms_group *group;
    size_t count;
    json_t *layouts;
    bool used;
} handle;

static handle *check_share(lua_State *L) {
    handle *self = luaL_checkudata(L, 1, SHARE);
    luaL_argcheck(L, self->share != NULL, 1, "the share is closed");
    return self;
}

static int share_close(lua_State *L) {
    handle *self = luaL_checkudata(L, 1, SHARE);
    ms_share_free(self->share);
    json_decref(self->layouts);
    *self = (handle){0};
    return 0;
}

/* new(mesh, readers, gathered) */
static int share_new(lua_State *L) {
    ms_group *group = ms_bind_check_mesh_group(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    bool gathered = lua_toboolean(L, 3);
    size_t count = lua_rawlen(L, 2);
    ms_reader **readers = lua_newuserdatauv(L, count * sizeof(ms_reader *), 0);
    for (size_t i = 0; i < count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, 2, (lua_Integer)i + 1);
        readers[i] = ms_bind_check_reader(L, -1);
    }
    handle *self = ms_bind_push_object(L, SHARE, sizeof *self);
    lua_pushvalue(L, 2);
    lua_setiuservalue(L, -2, 1);
    *self = (handle){.share = ms_share_new(readers, count, ms_group_index(group), ms_group_size(group), gathered),
                     .group = group,
                     .count = count};
    return 1;
}

/* share:layouts() -> each tensor's layout, from 0; and on the first rank the layouts */
static int share_layouts(lua_State *L) {
    handle *self = check_share(L);
    int64_t *numbers = lua_newuserdatauv(L, self->count * sizeof *numbers, 0);
    json_decref(self->layouts);
    self->layouts = ms_share_layouts(self->share, self->group, numbers);
    ms_bind_push_integers(L, numbers, (int)self->count);
    if (self->layouts) ms_bind_push_json(L, self->layouts, false);
    return self->layouts ? 2 : 1;
}

/* share:write(path, compress, in_background) */
static int share_write(lua_State *L) {
    handle *self = check_share(L);
    const char *path = luaL_checkstring(L, 2);
    luaL_argcheck(L, !self->used, 1, "a share is written once");
    self->used = true;
    ms_error error;
    bool ok = lua_toboolean(L, 4) ? ms_share_start(self->share, path, lua_toboolean(L, 3), &error)
                                  : ms_share_write(self->share, self->group, path, lua_toboolean(L, 3), &error);
    ms_bind_check(L, ok, &error);
    return 0;
}

static int share_is_done(lua_State *L) {
    lua_pushboolean(L, ms_share_is_done(check_share(L)->share));
    return 1;
}

/* share:wait() -> the manifest's record of the file */
static int share_wait(lua_State *L) {
    ms_data_file written;
    ms_error error;
    ms_bind_check(L, ms_share_wait(check_share(L)->share, &written, &error), &error);
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, written.table_checksum);
    ms_bind_push_integers(L, (int64_t[]){written.table_offset_bytes, written.table_bytes}, 2);
    lua_pushstring(L, digits);
    lua_rawseti(L, -2, 3);
    return 1;
}

int ms_bind_open_share(lua_State *L) {
    static const luaL_Reg methods[] = {{"layouts", share_layouts}, {"write", share_write}, {"is_done", share_is_done},
                                       {"wait", share_wait},       {"close", share_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"new", share_new}, {NULL, NULL}};
    ms_bind_type(L, SHARE, methods, share_close);
    luaL_newlib(L, functions);
    return 1;
}
