/* native.reader: the handle in which Lua passes a tensor's bytes around without touching them. */
#include "bind/bind.h"

#include <string.h>

#define READER "moonshard.reader"

ms_reader *ms_bind_push_reader(lua_State *L, size_t size_bytes, int owner) {
    owner = lua_absindex(L, owner);
    ms_reader *reader = ms_bind_push_object(L, READER, size_bytes);
    lua_pushvalue(L, owner);
    lua_setiuservalue(L, -2, 1);
    return reader;
}

ms_reader *ms_bind_check_reader(lua_State *L, int index) { return luaL_checkudata(L, index, READER); }

typedef struct {
    ms_reader reader;
    const ms_tensor *tensor;
} tensor_reader;

static bool read_tensor(ms_reader *reader, const ms_box *box, ms_dtype dtype, void *into, ms_error *error) {
    (void)error;
    ms_box whole = ms_box_whole(&reader->shape);
    ms_box_copy(into, dtype, box, ((tensor_reader *)reader)->tensor->data, reader->dtype, &whole);
    return true;
}

static int reader_of_tensor(lua_State *L) {
    const ms_tensor *tensor = ms_bind_check_tensor(L, 1);
    tensor_reader *made = (tensor_reader *)ms_bind_push_reader(L, sizeof *made, 1);
    *made = (tensor_reader){{.dtype = tensor->dtype, .shape = tensor->shape, .read = read_tensor}, tensor};
    return 1;
}

static int reader_tensor(lua_State *L) {
    ms_reader *reader = ms_bind_check_reader(L, 1);
    luaL_argcheck(L, !reader->sharded, 1, "no one rank holds this tensor");
    ms_tensor *tensor =
        ms_bind_push_tensor(L, lua_isnoneornil(L, 2) ? reader->dtype : ms_bind_check_dtype(L, 2), &reader->shape);
    ms_box whole = ms_box_whole(&reader->shape);
    ms_error error;
    bool ok = (!reader->check || reader->check(reader, &whole, &error)) &&
              reader->read(reader, &whole, tensor->dtype, tensor->data, &error);
    ms_bind_check(L, ok, &error);
    return 1;
}

static int reader_index(lua_State *L) {
    const ms_reader *reader = ms_bind_check_reader(L, 1);
    const char *key = luaL_checkstring(L, 2);
    if (strcmp(key, "shape") == 0)
        ms_bind_push_integers(L, reader->shape.size, reader->shape.dims);
    else if (strcmp(key, "dtype") == 0)
        lua_pushstring(L, ms_dtype_names[reader->dtype]);
    else if (strcmp(key, "sharded") == 0)
        lua_pushboolean(L, reader->sharded);
    else if (strcmp(key, "tensor") == 0)
        lua_pushcfunction(L, reader_tensor);
    else
        lua_pushnil(L);
    return 1;
}

int ms_bind_open_reader(lua_State *L) {
    static const luaL_Reg functions[] = {{"of_tensor", reader_of_tensor}, {NULL, NULL}};
    luaL_newmetatable(L, READER);
    luaL_setfuncs(L, (luaL_Reg[]){{"__index", reader_index}, {NULL, NULL}}, 0);
    luaL_newlib(L, functions);
    return 1;
}
