/* native.file: the I/O seam, for Lua's small files and folders. Every failure is a refusal that names the path. */
#include "base/file.h"
#include "bind/bind.h"

#include <stdlib.h>

#define LOCK "moonshard.lock"

static int file_read(lua_State *L) {
    char *text;
    size_t size_bytes;
    ms_error error;
    ms_bind_check(L, ms_path_read(luaL_checkstring(L, 1), (size_t)1 << 30, &text, &size_bytes, &error), &error);
    lua_pushlstring(L, text, size_bytes);
    free(text);
    return 1;
}

static int file_replace(lua_State *L) {
    size_t size_bytes;
    const char *path = luaL_checkstring(L, 1), *text = luaL_checklstring(L, 2, &size_bytes);
    ms_error error;
    ms_bind_check(L, ms_path_replace(path, text, size_bytes, &error), &error);
    return 0;
}

static int file_rename(lua_State *L) {
    ms_error error;
    ms_bind_check(L, ms_path_rename(luaL_checkstring(L, 1), luaL_checkstring(L, 2), &error), &error);
    return 0;
}

static int file_make_folders(lua_State *L) {
    ms_error error;
    ms_bind_check(L, ms_path_make_folders(luaL_checkstring(L, 1), &error), &error);
    return 0;
}

static int file_remove(lua_State *L) {
    ms_error error;
    ms_bind_check(L, ms_path_remove(luaL_checkstring(L, 1), &error), &error);
    return 0;
}

/* stat(path) -> "file" or "folder", size in bytes, modification time in ns; or nil */
static int file_stat(lua_State *L) {
    ms_path_status status = ms_path_stat(luaL_checkstring(L, 1));
    if (status.kind == MS_PATH_ABSENT) {
        lua_pushnil(L);
        return 1;
    }
    lua_pushstring(L, status.kind == MS_PATH_FILE ? "file" : "folder");
    lua_pushinteger(L, status.size_bytes);
    lua_pushinteger(L, status.modified_ns);
    return 3;
}

static void append_name(void *context, const char *name) {
    lua_State *L = context;
    lua_pushstring(L, name);
    lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
}

static int file_list(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    ms_error error;
    lua_newtable(L);
    ms_bind_check(L, ms_path_list(path, append_name, L, &error), &error);
    return 1;
}

static int lock_close(lua_State *L) {
    ms_file_close(luaL_checkudata(L, 1, LOCK));
    return 0;
}

/* lock(path, wait) -> a lock with :close(), or nil if another holds it */
static int file_lock(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    bool wait = lua_toboolean(L, 2), locked = false;
    ms_file *file = ms_bind_push_object(L, LOCK, sizeof *file);
    ms_error error;
    bool ok = ms_file_open(file, path, MS_FILE_UPDATE, &error) && ms_file_lock(file, wait, &locked, &error);
    if (!locked) ms_file_close(file);
    ms_bind_check(L, ok, &error);
    if (!locked) lua_pushnil(L);
    return 1;
}

int ms_bind_open_file(lua_State *L) {
    static const luaL_Reg functions[] = {{"read", file_read},
                                         {"replace", file_replace},
                                         {"rename", file_rename},
                                         {"make_folders", file_make_folders},
                                         {"remove", file_remove},
                                         {"stat", file_stat},
                                         {"list", file_list},
                                         {"lock", file_lock},
                                         {NULL, NULL}};
    ms_bind_type(L, LOCK, (luaL_Reg[]){{"close", lock_close}, {NULL, NULL}}, lock_close);
    luaL_newlib(L, functions);
    return 1;
}
