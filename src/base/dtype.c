#include "base/dtype.h"

#include "kernels/shared/number.h"

#include <math.h>
#include <string.h>

const char *const ms_dtype_names[] = {"fp32",  "bf16",  "fp16",  "fp64",   "fp8_e4m3", "fp8_e5m2", "int8", "int16",
                                      "int32", "int64", "uint8", "uint16", "uint32",   "uint64",   "bool", NULL};

size_t ms_dtype_size(ms_dtype dtype) {
    static const uint8_t sizes[MS_DTYPE_COUNT] = {4, 2, 2, 8, 1, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1};
    return sizes[dtype];
}

bool ms_dtype_parse(const char *name, ms_dtype *dtype) {
    for (int i = 0; i < MS_DTYPE_COUNT; i++) {
        if (strcmp(name, ms_dtype_names[i]) != 0) continue;
        *dtype = (ms_dtype)i;
        return true;
    }
    return false;
}

/* A float of 16 bits or fewer. `overflow` is the first code above the largest finite one. */
typedef struct {
    int mantissa_bits, bias;
    uint32_t sign, overflow, nan;
} small_float;

static const small_float small_floats[] = {
    [MS_FP16] = {10, 15, 0x8000, 0x7c00, 0x7e00},
    [MS_FP8_E4M3] = {3, 7, 0x80, 0x7f, 0x7f},
    [MS_FP8_E5M2] = {2, 15, 0x80, 0x7c, 0x7f},
};

static float decode_small(const small_float *format, uint32_t code) {
    uint32_t magnitude = code & (format->sign - 1);
    float rebias = ms_float_from_bits((uint32_t)(254 - format->bias) << 23);
    float value = ms_float_from_bits(magnitude << (23 - format->mantissa_bits)) * rebias;
    if (magnitude >= format->overflow)
        value = magnitude == format->overflow && magnitude != format->nan ? INFINITY : NAN;
    return code & format->sign ? -value : value;
}

static uint32_t encode_small(const small_float *format, float value) {
    uint32_t bits = ms_float_bits(value), sign = bits >> 31 ? format->sign : 0;
    if (isnan(value)) return sign | format->nan;
    int exponent = (int)(bits >> 23 & 0xff) - 127;
    if (exponent > 16) return sign | format->overflow;
    if (exponent < 1 - format->bias) exponent = 1 - format->bias;
    float per_step = ms_float_from_bits((uint32_t)(127 + format->mantissa_bits - exponent) << 23);
    uint32_t steps = (uint32_t)lrintf(fabsf(value) * per_step);
    uint32_t code = ((uint32_t)(exponent + format->bias - 1) << format->mantissa_bits) + steps;
    return sign | (code < format->overflow ? code : format->overflow);
}

/* Holds any element exactly, 64-bit integers included. */
typedef long double exact;

static bool is_signed_integer(ms_dtype dtype) { return dtype >= MS_INT8 && dtype <= MS_INT64; }

static exact load(const char *from, ms_dtype dtype) {
    union {
        uint64_t bits;
        double wide;
    } element = {0};
    size_t size = ms_dtype_size(dtype);
    memcpy(&element, from, size);
    if (dtype == MS_FP64) return element.wide;
    if (dtype == MS_FP32) return ms_float_from_bits((uint32_t)element.bits);
    if (dtype == MS_BF16) return ms_from_bf16((uint16_t)element.bits);
    if (ms_dtype_is_float(dtype)) return decode_small(&small_floats[dtype], (uint32_t)element.bits);
    if (!is_signed_integer(dtype)) return (exact)element.bits;
    size_t unused_bits = 64 - 8 * size;
    return (exact)((int64_t)(element.bits << unused_bits) >> unused_bits);
}

static uint64_t encode_integer(exact value, ms_dtype dtype) {
    if (dtype == MS_BOOL) return value != 0;
    if (isnan(value)) return 0;
    uint64_t largest = UINT64_MAX >> (64 - 8 * ms_dtype_size(dtype) + is_signed_integer(dtype));
    if (value >= (exact)largest) return largest;
    if (value >= 0) return (uint64_t)value;
    if (!is_signed_integer(dtype)) return 0;
    return value < -(exact)largest ? ~largest : (uint64_t)(int64_t)value;
}

static void store(char *into, ms_dtype dtype, exact value) {
    union {
        uint64_t bits;
        double wide;
    } element;
    if (dtype == MS_FP64)
        element.wide = (double)value;
    else if (dtype == MS_FP32)
        element.bits = ms_float_bits((float)value);
    else if (dtype == MS_BF16)
        element.bits = ms_to_bf16((float)value);
    else if (ms_dtype_is_float(dtype))
        element.bits = encode_small(&small_floats[dtype], (float)value);
    else
        element.bits = encode_integer(value, dtype);
    memcpy(into, &element, ms_dtype_size(dtype));
}

typedef float loose_float __attribute__((aligned(1), may_alias));
typedef uint16_t loose_half __attribute__((aligned(1), may_alias));

void ms_convert(void *into, ms_dtype into_dtype, const void *from, ms_dtype from_dtype, size_t count) {
    if (count == 0) return;
    if (into_dtype == from_dtype) {
        memcpy(into, from, count * ms_dtype_size(from_dtype));
    } else if (into_dtype == MS_FP32 && from_dtype == MS_BF16) {
#pragma omp simd
        for (size_t i = 0; i < count; i++) ((loose_float *)into)[i] = ms_from_bf16(((const loose_half *)from)[i]);
    } else if (into_dtype == MS_BF16 && from_dtype == MS_FP32) {
#pragma omp simd
        for (size_t i = 0; i < count; i++) ((loose_half *)into)[i] = ms_to_bf16(((const loose_float *)from)[i]);
    } else if (into_dtype == MS_FP32 && from_dtype == MS_FP16) {
        for (size_t i = 0; i < count; i++)
            ((loose_float *)into)[i] = decode_small(&small_floats[MS_FP16], ((const loose_half *)from)[i]);
    } else if (into_dtype == MS_FP16 && from_dtype == MS_FP32) {
        for (size_t i = 0; i < count; i++)
            ((loose_half *)into)[i] = (uint16_t)encode_small(&small_floats[MS_FP16], ((const loose_float *)from)[i]);
    } else {
        size_t into_size = ms_dtype_size(into_dtype), from_size = ms_dtype_size(from_dtype);
        for (size_t i = 0; i < count; i++)
            store((char *)into + i * into_size, into_dtype, load((const char *)from + i * from_size, from_dtype));
    }
}
