/* Element types, and conversion between them in host memory. */
#ifndef MS_BASE_DTYPE_H
#define MS_BASE_DTYPE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    MS_FP32,
    MS_BF16,
    MS_FP16,
    MS_FP64,
    MS_FP8_E4M3, /* PyTorch's float8_e4m3fn */
    MS_FP8_E5M2,
    MS_INT8,
    MS_INT16,
    MS_INT32,
    MS_INT64,
    MS_UINT8,
    MS_UINT16,
    MS_UINT32,
    MS_UINT64,
    MS_BOOL,
    MS_DTYPE_COUNT
} ms_dtype;

/* The names that Lua and manifests use, in the enum's order and ended by NULL. */
extern const char *const ms_dtype_names[];

size_t ms_dtype_size(ms_dtype dtype);
bool ms_dtype_parse(const char *name, ms_dtype *dtype);
static inline bool ms_dtype_is_float(ms_dtype dtype) { return dtype <= MS_FP8_E5M2; }

/* Floats round to nearest even. Integers saturate, and NaN becomes 0. Neither side need be aligned. */
void ms_convert(void *into, ms_dtype into_dtype, const void *from, ms_dtype from_dtype, size_t count);

#endif
