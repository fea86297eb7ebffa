/* Looks rows up in a table, and adds their gradients back to it. */
#include "kernels/cuda/grid.cuh"

namespace moonshard {
namespace {

constexpr int ROWS_IN_FLIGHT = 8;

/* NULL for an id that belongs to another rank. */
template <typename T> __device__ __forceinline__ T *table_row(const ms_embedding_args &args, int32_t id) {
    int64_t row = id - args.first_row;
    return row >= 0 && row < args.table_rows ? static_cast<T *>(args.table) + row * args.columns : nullptr;
}

template <typename T> __global__ void __launch_bounds__(THREADS) embedding_kernel(const ms_embedding_args args) {
    constexpr int N = WIDE<T>;
    for_each_pack<N>(args.count, args.columns, [&](int64_t index, int64_t column) {
        const T *row = table_row<T>(args, args.ids[index]);
        store(static_cast<T *>(args.values) + index * args.columns + column, args.columns - column,
              row ? load<N>(row + column, args.columns - column) : Pack<T>{});
    });
}

/* Where the run of `id` that begins at `start` of the order ends. Most runs are short, but padding makes some very
 * long, so this doubles its step and then halves it. */
__device__ __forceinline__ int64_t run_end(const ms_embedding_args &args, int64_t start, int32_t id) {
    auto in_run = [&](int64_t place) { return place < args.count && args.ids[args.order[place]] == id; };
    int64_t last = start;
    int64_t step = 1;
    for (; in_run(last + step); step *= 2) last += step;
    for (step /= 2; step > 0; step /= 2)
        if (in_run(last + step)) last += step;
    return last + 1;
}

/* The threads at the start of a run add all of it, in order; the others have nothing to do. */
template <typename T>
__global__ void __launch_bounds__(THREADS) embedding_backward_kernel(const ms_embedding_args args) {
    constexpr int N = WIDE<T>;
    for_each_pack<N>(args.count, args.columns, [&](int64_t start, int64_t column) {
        int32_t id = args.ids[args.order[start]];
        T *row = table_row<T>(args, id);
        if (!row || (start > 0 && args.ids[args.order[start - 1]] == id)) return;
        int64_t end = run_end(args, start, id);
        int64_t available = args.columns - column;
        const T *values = static_cast<const T *>(args.values) + column;
        float sums[N] = {};
        for (int64_t place = start; place < end; place += ROWS_IN_FLIGHT) {
            int32_t indices[ROWS_IN_FLIGHT];
            Pack<T> packs[ROWS_IN_FLIGHT] = {};
#pragma unroll
            for (int next = 0; next < ROWS_IN_FLIGHT; next++) indices[next] = args.order[lesser(place + next, end - 1)];
#pragma unroll
            for (int next = 0; next < ROWS_IN_FLIGHT; next++)
                if (place + next < end) packs[next] = load<N>(values + indices[next] * args.columns, available);
#pragma unroll
            for (int next = 0; next < ROWS_IN_FLIGHT; next++) {
#pragma unroll
                for (int i = 0; i < N; i++) sums[i] += packs[next][i];
            }
        }
        Pack<T> before = load<N>(row + column, available);
#pragma unroll
        for (int i = 0; i < N; i++) sums[i] += before[i];
        store(row + column, available, sums);
    });
}

} // namespace

void kernels::embedding(Context &context, const ms_embedding_args &args) {
    with_element_type(context, args.dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(context, embedding_kernel<T>, pack_blocks<WIDE<T>>(args.count, args.columns), THREADS, args);
    });
}

void kernels::embedding_backward(Context &context, const ms_embedding_args &args) {
    with_element_type(context, args.dtype, [&](auto zero) {
        using T = decltype(zero);
        launch(context, embedding_backward_kernel<T>, pack_blocks<WIDE<T>>(args.count, args.columns), THREADS, args);
    });
}

} // namespace moonshard
