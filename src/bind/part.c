/* native.part: one rank's share of a native checkpoint's data. */
#include "store/part.h"
#include "bind/bind.h"

#include <inttypes.h>

#define PART "moonshard.part"

typedef struct {
    ms_part *part;
    ms_group *group;
    size_t count;
    json_t *layouts;
    bool used;
} handle;

static handle *check_part(lua_State *L) {
    handle *self = luaL_checkudata(L, 1, PART);
    luaL_argcheck(L, self->part != NULL, 1, "the part is closed");
    return self;
}

static int part_close(lua_State *L) {
    handle *self = luaL_checkudata(L, 1, PART);
    ms_part_free(self->part);
    json_decref(self->layouts);
    *self = (handle){0};
    return 0;
}

/* new(mesh, readers, gathered) */
static int part_new(lua_State *L) {
    ms_group *group = ms_bind_check_mesh_group(L, 1);
    luaL_checktype(L, 2, LUA_TTABLE);
    bool gathered = lua_toboolean(L, 3);
    size_t count = lua_rawlen(L, 2);
    ms_reader **readers = lua_newuserdatauv(L, count * sizeof(ms_reader *), 0);
    for (size_t i = 0; i < count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, 2, (lua_Integer)i + 1);
        readers[i] = ms_bind_check_reader(L, -1);
    }
    handle *self = ms_bind_push_object(L, PART, sizeof *self);
    lua_pushvalue(L, 2);
    lua_setiuservalue(L, -2, 1);
    *self = (handle){.part = ms_part_new(readers, count, ms_group_index(group), ms_group_size(group), gathered),
                     .group = group,
                     .count = count};
    return 1;
}

/* part:layouts() -> each tensor's layout, from 0; and on the first rank the layouts */
static int part_layouts(lua_State *L) {
    handle *self = check_part(L);
    int64_t *numbers = lua_newuserdatauv(L, self->count * sizeof *numbers, 0);
    json_decref(self->layouts);
    self->layouts = ms_part_layouts(self->part, self->group, numbers);
    ms_bind_push_integers(L, numbers, (int)self->count);
    if (self->layouts) ms_bind_push_json(L, self->layouts, false);
    return self->layouts ? 2 : 1;
}

/* part:write(path, compress, in_background) */
static int part_write(lua_State *L) {
    handle *self = check_part(L);
    const char *path = luaL_checkstring(L, 2);
    luaL_argcheck(L, !self->used, 1, "a part is written once");
    self->used = true;
    ms_error error;
    bool ok = lua_toboolean(L, 4) ? ms_part_start(self->part, path, lua_toboolean(L, 3), &error)
                                  : ms_part_write(self->part, self->group, path, lua_toboolean(L, 3), &error);
    ms_bind_check(L, ok, &error);
    return 0;
}

static int part_is_done(lua_State *L) {
    lua_pushboolean(L, ms_part_is_done(check_part(L)->part));
    return 1;
}

/* part:wait() -> the manifest's record of the file */
static int part_wait(lua_State *L) {
    ms_data_file written;
    ms_error error;
    ms_bind_check(L, ms_part_wait(check_part(L)->part, &written, &error), &error);
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, written.table_checksum);
    ms_bind_push_integers(L, (int64_t[]){written.table_offset_bytes, written.table_bytes}, 2);
    lua_pushstring(L, digits);
    lua_rawseti(L, -2, 3);
    return 1;
}

int ms_bind_open_part(lua_State *L) {
    static const luaL_Reg methods[] = {{"layouts", part_layouts}, {"write", part_write}, {"is_done", part_is_done},
                                       {"wait", part_wait},       {"close", part_close}, {NULL, NULL}};
    static const luaL_Reg functions[] = {{"new", part_new}, {NULL, NULL}};
    ms_bind_type(L, PART, methods, part_close);
    luaL_newlib(L, functions);
    return 1;
}
