/* Links until the CPU back end does; an archive member is only pulled in for a symbol that is still missing. */
#include "device/shapes.h"

#if !__has_include("kernels/cpu/backend.c")
ms_backend *ms_cpu_open(const ms_backend_options *options, ms_error *error) {
    (void)options, (void)error;
    ms_backend *backend = ms_shapes_open();
    backend->host_addressable = true;
    return backend;
}
#endif
