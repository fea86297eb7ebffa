#include "bind/bind.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *ms_bind_push_where(lua_State *L) {
    lua_Debug frame;
    for (int level = 1; lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "Sl", &frame);
        bool built_in = frame.source[0] == '=' && strncmp(frame.source, "=moonshard/", 11) == 0;
        if (frame.currentline > 0 && !built_in) return lua_pushfstring(L, "%s:%d", frame.short_src, frame.currentline);
    }
    return lua_pushliteral(L, "");
}

void ms_bind_raise(lua_State *L, const char *format, ...) {
    char message[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    const char *where = ms_bind_push_where(L);
    lua_pushfstring(L, "%s%s%s", where, *where ? ": " : "", message);
    lua_pushvalue(L, -1);
    lua_setfield(L, LUA_REGISTRYINDEX, "moonshard.refusal");
    lua_error(L);
    __builtin_unreachable();
}

void ms_bind_type(lua_State *L, const char *type, const luaL_Reg *methods, lua_CFunction close) {
    luaL_newmetatable(L, type);
    lua_newtable(L);
    luaL_setfuncs(L, methods, 0);
    lua_setfield(L, -2, "__index");
    if (close) luaL_setfuncs(L, (luaL_Reg[]){{"__gc", close}, {"__close", close}, {NULL, NULL}}, 0);
    lua_pop(L, 1);
}

void *ms_bind_push_object(lua_State *L, const char *type, size_t size_bytes) {
    void *object = memset(lua_newuserdatauv(L, size_bytes, 1), 0, size_bytes);
    luaL_setmetatable(L, type);
    return object;
}

ms_dtype ms_bind_check_dtype(lua_State *L, int index) {
    ms_dtype dtype;
    if (lua_type(L, index) != LUA_TSTRING || !ms_dtype_parse(lua_tostring(L, index), &dtype))
        ms_bind_raise(L, "%s is not a dtype. Use fp32, bf16, fp16, fp64, int32, int64 or bool, for example.",
                      luaL_tolstring(L, index, NULL));
    return dtype;
}

ms_shape ms_bind_check_shape(lua_State *L, int index) {
    index = lua_absindex(L, index);
    bool ok = lua_istable(L, index) && lua_rawlen(L, index) <= MS_MAX_DIMS;
    ms_shape shape = {.dims = ok ? (int)lua_rawlen(L, index) : 0};
    for (int d = 0; d < shape.dims; d++) {
        int whole = 0;
        if (lua_rawgeti(L, index, d + 1) == LUA_TNUMBER) shape.size[d] = lua_tointegerx(L, -1, &whole);
        ok = ok && whole;
        lua_pop(L, 1);
    }
    if (!ok || !ms_shape_valid(&shape))
        ms_bind_raise(L, "a shape is a list of at most %d whole sizes, with at most 2^48 elements in all", MS_MAX_DIMS);
    return shape;
}

void ms_bind_push_integers(lua_State *L, const int64_t *values, int count) {
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushinteger(L, values[i]);
        lua_rawseti(L, -2, i + 1);
    }
}
