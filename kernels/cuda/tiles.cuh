/* The two products of the plain attention kernels, on TILE x TILE tiles in fp32.
 *
 * A block is SIDE x SIDE threads, and each holds a PATCH x PATCH patch of a tile in registers. Every thread of the
 * block makes every call. */
#ifndef MS_CUDA_TILES_CUH
#define MS_CUDA_TILES_CUH

#include "kernels/cuda/grid.cuh"

namespace moonshard {

constexpr int SIDE = 16, PATCH = 4, TILE = SIDE * PATCH;
using Patch = float[PATCH][PATCH];
using Quad = Pack<float, PATCH>;

/* The spare quad shifts each row by four banks, so that neighbouring threads can read down a column. */
using Tile = Quad[TILE][SIDE + 1];

struct Tiles {
    Tile left, right;
};

/* Up to TILE consecutive rows of one head. Whatever lies beyond `rows` or `columns` reads as 0. */
template <typename T> struct HeadRows {
    T *data;
    int64_t stride;
    int rows, columns;
};

/* Where element [i][j] of the thread's patch lies in a tile of dot products. */
__device__ __forceinline__ int patch_row(int i) { return static_cast<int>(threadIdx.y) * PATCH + i; }
__device__ __forceinline__ int patch_column(int j) { return j * SIDE + static_cast<int>(threadIdx.x); }

/* In a tile of mixed rows, its columns are consecutive from here. */
__device__ __forceinline__ int first_mixed_column() { return static_cast<int>(threadIdx.x) * PATCH; }

template <typename T> __device__ __forceinline__ void stage(Tile &tile, const HeadRows<T> &from, int first_column) {
    int column = first_column + first_mixed_column();
    Pack<T, PATCH> packs[PATCH] = {};
#pragma unroll
    for (int i = 0; i < PATCH; i++)
        if (patch_row(i) < from.rows)
            packs[i] = load<PATCH>(from.data + patch_row(i) * from.stride + column, from.columns - column);
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
        Quad quad;
#pragma unroll
        for (int j = 0; j < PATCH; j++) quad.words[j] = ms_float_bits(packs[i][j]);
        tile[patch_row(i)][threadIdx.x] = quad;
    }
}

/* products += a b^T, over the whole head. */
template <typename T>
__device__ __forceinline__ void dot_rows(Patch &products, const HeadRows<T> &a, const HeadRows<T> &b, Tiles &tiles) {
    for (int first_column = 0; first_column < a.columns; first_column += TILE) {
        __syncthreads();
        stage(tiles.left, a, first_column);
        stage(tiles.right, b, first_column);
        __syncthreads();
        int quads = static_cast<int>(lesser(SIDE, divide_up(a.columns - first_column, PATCH)));
#pragma unroll 2
        for (int quad = 0; quad < quads; quad++) {
            Quad left[PATCH];
#pragma unroll
            for (int i = 0; i < PATCH; i++) left[i] = tiles.left[patch_row(i)][quad];
#pragma unroll
            for (int j = 0; j < PATCH; j++) {
                Quad right = tiles.right[patch_column(j)][quad];
#pragma unroll
                for (int term = 0; term < PATCH * PATCH; term++) {
                    int i = term % PATCH;
                    products[i][j] = fmaf(left[i][term / PATCH], right[term / PATCH], products[i][j]);
                }
            }
        }
    }
}

/* mixed += left right, for the tiles in shared memory. */
__device__ __forceinline__ void multiply_tiles(Patch &mixed, const Tiles &tiles) {
#pragma unroll 2
    for (int quad = 0; quad < SIDE; quad++) {
        Quad left[PATCH];
#pragma unroll
        for (int i = 0; i < PATCH; i++) left[i] = tiles.left[patch_row(i)][quad];
#pragma unroll
        for (int k = 0; k < PATCH; k++) {
            Quad right = tiles.right[quad * PATCH + k][threadIdx.x];
#pragma unroll
            for (int cell = 0; cell < PATCH * PATCH; cell++) {
                float &sum = mixed[cell / PATCH][cell % PATCH];
                sum = fmaf(left[cell / PATCH][k], right[cell % PATCH], sum);
            }
        }
    }
}

/* mixed += weights b, for SLICES tiles' worth of b's columns. `weights` is laid out as dot_rows leaves it. */
template <typename T, int SLICES>
__device__ __forceinline__ void mix_rows(Patch (&mixed)[SLICES], const Patch &weights, const HeadRows<T> &b,
                                         int first_column, Tiles &tiles) {
    __syncthreads();
#pragma unroll
    for (int cell = 0; cell < PATCH * PATCH; cell++) {
        int column = patch_column(cell % PATCH);
        tiles.left[patch_row(cell / PATCH)][column / PATCH].words[column % PATCH] =
            ms_float_bits(weights[cell / PATCH][cell % PATCH]);
    }
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
        if (slice > 0) __syncthreads();
        stage(tiles.right, b, first_column + slice * TILE);
        __syncthreads();
        multiply_tiles(mixed[slice], tiles);
    }
}

template <typename T, int SLICES>
__device__ __forceinline__ void store_mixed(const HeadRows<T> &into, int first_column, const Patch (&mixed)[SLICES]) {
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
        int column = first_column + slice * TILE + first_mixed_column();
#pragma unroll
        for (int i = 0; i < PATCH; i++)
            if (patch_row(i) < into.rows)
                store(into.data + patch_row(i) * into.stride + column, into.columns - column, mixed[slice][i]);
    }
}

} // namespace moonshard

#endif
