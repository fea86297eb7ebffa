/* A pack is the run of consecutive elements that one thread works on. It moves as one access where it is whole and
 * aligned, and element by element elsewhere. The arithmetic is the same code either way, so it rounds the same. */
#ifndef MS_CUDA_PACK_CUH
#define MS_CUDA_PACK_CUH

#include "kernels/shared/number.h"

#include <cuda_bf16.h>

namespace moonshard {

using bf16 = uint16_t;

/* The elements in 16 bytes. */
template <typename T> constexpr int WIDE = 16 / sizeof(T);

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(bf16 value) { return ms_from_bf16(value); }

template <typename T> __device__ __forceinline__ T narrow(float value) {
    if constexpr (sizeof(T) == 2)
        return __bfloat16_as_ushort(__float2bfloat16_rn(value));
    else
        return value;
}

/* Elements stay as they were loaded until they are used, so that several loads can be in flight. Index a pack only in
 * unrolled loops, or it leaves the registers. */
template <typename T, int N = WIDE<T>> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    uint32_t words[sizeof(T) * N / 4];

    __device__ __forceinline__ float operator[](int i) const {
        if constexpr (sizeof(T) == 2)
            return ms_float_from_bits(i % 2 ? words[i / 2] & 0xffff0000U : words[i / 2] << 16);
        else
            return ms_float_from_bits(words[i]);
    }
};

template <typename T, int N> __device__ __forceinline__ bool is_one_access(const T *address, int64_t available) {
    return available >= N && reinterpret_cast<uintptr_t>(address) % alignof(Pack<T, N>) == 0;
}

/* Elements from `available` on, which may be any number, are not read and take the value `fill`. */
template <int N, typename T>
__device__ __forceinline__ Pack<T, N> load(const T *address, int64_t available, float fill = 0.0F) {
    if (is_one_access<T, N>(address, available)) return *reinterpret_cast<const Pack<T, N> *>(address);
    Pack<T, N> pack{};
#pragma unroll
    for (int i = 0; i < N; i++) {
        if constexpr (sizeof(T) == 2)
            pack.words[i / 2] |= (i < available ? address[i] : ms_float_bits(fill) >> 16) << i % 2 * 16;
        else
            pack.words[i] = ms_float_bits(i < available ? address[i] : fill);
    }
    return pack;
}

/* To global memory. These are ordinary stores, but the compiler may split a plain assignment into single words, so as
 * to share one of them with the element-by-element path. */
template <typename T, int N> __device__ __forceinline__ void store_whole(T *address, const Pack<T, N> &pack) {
    if constexpr (sizeof pack == sizeof(uint2)) {
        __stwb(reinterpret_cast<uint2 *>(address), uint2{pack.words[0], pack.words[1]});
    } else {
#pragma unroll
        for (unsigned i = 0; i < sizeof pack / sizeof(uint4); i++)
            __stwb(reinterpret_cast<uint4 *>(address) + i,
                   uint4{pack.words[4 * i], pack.words[4 * i + 1], pack.words[4 * i + 2], pack.words[4 * i + 3]});
    }
}

template <typename T, int N>
__device__ __forceinline__ void store(T *address, int64_t available, const Pack<T, N> &pack) {
    if (is_one_access<T, N>(address, available)) {
        store_whole(address, pack);
        return;
    }
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (i >= available) continue;
        if constexpr (sizeof(T) == 2)
            address[i] = static_cast<bf16>(pack.words[i / 2] >> i % 2 * 16);
        else
            address[i] = pack[i];
    }
}

/* Rounds to nearest even. */
template <typename T, int N>
__device__ __forceinline__ void store(T *address, int64_t available, const float (&values)[N]) {
    Pack<T, N> pack;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
            memcpy(&pack.words[i], &pair, sizeof pair);
        }
    } else {
#pragma unroll
        for (int i = 0; i < N; i++) pack.words[i] = ms_float_bits(values[i]);
    }
    store(address, available, pack);
}

} // namespace moonshard

#endif
