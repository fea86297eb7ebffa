/* native.terminal: whether a person is looking at this process's output. */
#include "bind/bind.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum { DEFAULT_COLUMNS = 80, FIRST_PSEUDO_TERMINAL_MAJOR = 136, LAST_PSEUDO_TERMINAL_MAJOR = 143 };

static int columns_of(int descriptor) {
    struct winsize size = {0};
    if (ioctl(descriptor, TIOCGWINSZ, &size) != 0) return 0;
    return size.ws_col > 0 ? size.ws_col : DEFAULT_COLUMNS;
}

/* mpirun gives a rank a terminal even when its own output is piped, so it is the parent's output that counts. A parent
 * with our own terminal is a wrapper between mpirun and us, and tells nothing. */
static int launcher_columns(void) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/1", (int)getppid());
    struct stat theirs, ours;
    if (stat(path, &theirs) != 0 || fstat(STDOUT_FILENO, &ours) != 0 || theirs.st_rdev == ours.st_rdev) return 0;
    unsigned kind = S_ISCHR(theirs.st_mode) ? major(theirs.st_rdev) : 0;
    if (kind < FIRST_PSEUDO_TERMINAL_MAJOR || kind > LAST_PSEUDO_TERMINAL_MAJOR) return 0;
    int descriptor = open(path, O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) return 0;
    int columns = columns_of(descriptor);
    close(descriptor);
    return columns;
}

/* columns() -> the width of the terminal that shows stdout, or nil if it goes to a file or a pipe */
static int terminal_columns(lua_State *L) {
    int columns = getenv("OMPI_COMM_WORLD_SIZE") ? launcher_columns() : columns_of(STDOUT_FILENO);
    if (columns == 0) return 0;
    lua_pushinteger(L, columns);
    return 1;
}

int ms_bind_open_terminal(lua_State *L) {
    static const luaL_Reg functions[] = {{"columns", terminal_columns}, {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
