/* Sums down columns, in two stages: chunks of rows into fp32 scratch, then the chunks. The order depends on the number
 * of rows alone.
 *
 * A `Terms` type says what is summed. It has an `Element` type, a number of `SUMS`, and
 *   fetch(row, column)   which loads what a pack of columns needs, and
 *   add(fetched, sums)   which adds their terms to float sums[SUMS][WIDE<Element>]. */
#ifndef MS_CUDA_COLUMNS_CUH
#define MS_CUDA_COLUMNS_CUH

#include "kernels/cuda/grid.cuh"

namespace moonshard {

constexpr int COLUMN_LANES = THREADS / WARP;
constexpr int64_t LEAST_CHUNK_ROWS = 64, MOST_CHUNKS = 512;

/* `out` is in the terms' element type, and may be NULL. */
struct ColumnResult {
    void *out;
    bool accumulate;
};

/* Adds up the values of the threads that share threadIdx.x. Only those with threadIdx.y 0 get the result. */
template <int N> __device__ __forceinline__ void add_lanes(float (&values)[N]) {
    __shared__ float lanes[COLUMN_LANES][N][WARP];
#pragma unroll
    for (int i = 0; i < N; i++) lanes[threadIdx.y][i][threadIdx.x] = values[i];
    __syncthreads();
    if (threadIdx.y == 0) {
        for (int lane = 1; lane < COLUMN_LANES; lane++) {
#pragma unroll
            for (int i = 0; i < N; i++) values[i] += lanes[lane][i][threadIdx.x];
        }
    }
    __syncthreads();
}

/* Writes partials[SUMS][chunks][columns]. A block takes a strip of WARP packs in one chunk. */
template <typename Terms>
__global__ void __launch_bounds__(THREADS)
    chunk_sums_kernel(const Terms terms, int64_t rows, int64_t columns, int64_t chunk_rows, float *partials) {
    constexpr int N = WIDE<typename Terms::Element>;
    int64_t chunks = divide_up(rows, chunk_rows);
    int64_t strips = divide_up(columns, int64_t{WARP} * N);
    for (int64_t job = blockIdx.x; job < chunks * strips; job += gridDim.x) {
        int64_t chunk = job / strips;
        int64_t column = (job % strips * WARP + threadIdx.x) * N;
        int64_t end = column < columns ? lesser(rows, (chunk + 1) * chunk_rows) : 0;
        float sums[Terms::SUMS][N] = {};
        for (int64_t row = chunk * chunk_rows + threadIdx.y; row < end; row += int64_t{2} * COLUMN_LANES) {
            bool has_second = row + COLUMN_LANES < end;
            auto first = terms.fetch(row, column);
            auto second = terms.fetch(has_second ? row + COLUMN_LANES : row, column);
            terms.add(first, sums);
            if (has_second) terms.add(second, sums);
        }
#pragma unroll
        for (int sum = 0; sum < Terms::SUMS; sum++) {
            add_lanes(sums[sum]);
            if (threadIdx.y == 0)
                store(partials + (sum * chunks + chunk) * columns + column, columns - column, sums[sum]);
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(THREADS)
    add_chunks_kernel(const float *partials, int64_t chunks, int64_t columns, const ColumnResult result) {
    for (int64_t start = int64_t{blockIdx.x} * WARP; start < columns; start += int64_t{gridDim.x} * WARP) {
        int64_t column = start + threadIdx.x;
        float sum[1] = {};
        if (column < columns) {
#pragma unroll 8
            for (int64_t chunk = threadIdx.y; chunk < chunks; chunk += COLUMN_LANES)
                sum[0] += partials[chunk * columns + column];
        }
        add_lanes(sum);
        if (threadIdx.y != 0 || column >= columns) continue;
        T *out = static_cast<T *>(result.out) + column;
        *out = narrow<T>(result.accumulate ? widen(*out) + sum[0] : sum[0]);
    }
}

template <typename Terms>
void sum_columns(Context &context, const Terms &terms, int64_t rows, int64_t columns,
                 const std::array<ColumnResult, Terms::SUMS> &results) {
    using T = typename Terms::Element;
    int64_t chunk_rows = greater(LEAST_CHUNK_ROWS, divide_up(rows, MOST_CHUNKS));
    int64_t chunks = divide_up(rows, chunk_rows);
    auto *partials = static_cast<float *>(scratch(context, sizeof(float) * Terms::SUMS * chunks * columns));
    if (!partials) return;
    dim3 block(WARP, COLUMN_LANES);
    launch(context, chunk_sums_kernel<Terms>, chunks * divide_up(columns, int64_t{WARP} * WIDE<T>), block, terms, rows,
           columns, chunk_rows, partials);
    for (int sum = 0; sum < Terms::SUMS; sum++)
        if (results[sum].out)
            launch(context, add_chunks_kernel<T>, divide_up(columns, WARP), block, partials + sum * chunks * columns,
                   chunks, columns, results[sum]);
}

} // namespace moonshard

#endif
