/* native.world: this rank, signals, and the ways in which the process ends. */
#include "mesh/world.h"
#include "bind/bind.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

static volatile sig_atomic_t signalled;

static void note_signal(int number) { signalled = number; }

static int world_catch_signals(lua_State *L) {
    (void)L;
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
    sigaction(SIGUSR1, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    /* A second interrupt from the keyboard ends the process. */
    action.sa_flags |= (int)SA_RESETHAND;
    sigaction(SIGINT, &action, NULL);
    return 0;
}

static int world_signalled(lua_State *L) {
    lua_pushboolean(L, signalled != 0);
    return 1;
}

static int world_info(lua_State *L) {
    const ms_world_info *world = ms_world();
    json_t *info = json_pack("{si si si si ss sb sb}", "rank", world->rank, "size", world->size, "local_rank",
                             world->local.local_rank, "local_size", world->local.local_size, "host", world->host,
                             "launched", world->launched, "simulated", world->simulated);
    ms_bind_push_json(L, info, false);
    json_decref(info);
    return 1;
}

/* simulate(size, rank) */
static int world_simulate(lua_State *L) {
    lua_Integer size = luaL_checkinteger(L, 1), rank = luaL_checkinteger(L, 2);
    luaL_argcheck(L, !ms_world()->launched && size <= 1 << 24 && rank >= 0 && rank < size, 1, "cannot be simulated");
    ms_world_simulate((int)size, (int)rank);
    return 0;
}

/* meet_failures(message) -> whether all ranks failed, whether alike, whether this is the first with its message */
static int world_meet_failures(lua_State *L) {
    size_t size_bytes;
    const char *message = luaL_checklstring(L, 1, &size_bytes);
    bool same, first;
    lua_pushboolean(L, ms_world_meet_failures(XXH3_64bits(message, size_bytes), &same, &first));
    lua_pushboolean(L, same);
    lua_pushboolean(L, first);
    return 3;
}

static int world_abort(lua_State *L) { ms_world_abort("%s", luaL_checkstring(L, 1)); }

/* exit(code): collective, once the ranks have agreed to end. Closing Lua runs finalisers, which never communicate. */
static int world_exit(lua_State *L) {
    int code = (int)luaL_checkinteger(L, 1);
    fflush(NULL);
    lua_close(L);
    ms_device_close_all();
    ms_world_stop();
    exit(code);
}

int ms_bind_open_world(lua_State *L) {
    static const luaL_Reg functions[] = {{"info", world_info},
                                         {"simulate", world_simulate},
                                         {"catch_signals", world_catch_signals},
                                         {"signalled", world_signalled},
                                         {"meet_failures", world_meet_failures},
                                         {"abort", world_abort},
                                         {"exit", world_exit},
                                         {NULL, NULL}};
    luaL_newlib(L, functions);
    lua_pushinteger(L, MS_DEFAULT_TIMEOUT_SECONDS);
    lua_setfield(L, -2, "default_timeout");
    return 1;
}
