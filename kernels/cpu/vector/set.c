#include "kernels/cpu/vector/vector.h"

#define SET_ENTRY(name, arguments) .name = IN_SET(name),
const ms_cpu_kernels IN_SET(kernels) = {MS_KERNELS(SET_ENTRY)};
