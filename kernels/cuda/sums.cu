/* The sum of each column of a matrix, and of a whole array. */
#include "kernels/cuda/columns.cuh"

namespace moonshard {
namespace {

constexpr int64_t LEAST_SPAN = 8192, MOST_SPANS = 1024;

template <typename T> struct MatrixTerms {
    using Element = T;
    static constexpr int SUMS = 1;
    ms_column_sum_args args;

    __device__ Pack<T> fetch(int64_t row, int64_t column) const {
        return load<WIDE<T>>(element<T>(args.in, row, column), args.columns - column);
    }

    __device__ void add(const Pack<T> &pack, float (&sums)[SUMS][WIDE<T>]) const {
#pragma unroll
        for (int i = 0; i < WIDE<T>; i++) sums[0][i] += pack[i];
    }
};

/* out[block] = (the sum of that block's span of `in`) / divisor. There are few spans, so each has a block. */
template <typename T>
__global__ void __launch_bounds__(THREADS)
    span_sums_kernel(const T *in, int64_t count, int64_t span, float divisor, float *out) {
    int64_t start = blockIdx.x * span;
    float sum = 0.0F;
    stream_row(in + start, lesser(span, count - start), 0.0F, [&](const Pack<T> &pack) {
#pragma unroll
        for (int i = 0; i < WIDE<T>; i++) sum += pack[i];
    });
    sum = reduce_in_team(sum, Add{});
    if (threadIdx.x == 0) out[blockIdx.x] = sum / divisor;
}

} // namespace

void kernels::column_sum(Context &context, const ms_column_sum_args &args) {
    with_element_type(context, args.in.dtype, [&](auto zero) {
        sum_columns(context, MatrixTerms<decltype(zero)>{args}, args.rows, args.columns,
                    {ColumnResult{args.out, args.accumulate}});
    });
}

void kernels::sum(Context &context, const ms_sum_args &args) {
    int64_t span = greater(1, divide_up(args.count, LEAST_SPAN * MOST_SPANS)) * LEAST_SPAN;
    int64_t spans = divide_up(args.count, span);
    auto *partials = static_cast<float *>(scratch(context, spans * sizeof(float)));
    with_element_type(context, args.dtype, [&](auto zero) {
        using T = decltype(zero);
        const auto *in = static_cast<const T *>(args.in);
        if (spans <= 1)
            launch(context, span_sums_kernel<T>, 1, THREADS, in, args.count, span, args.divisor, args.out);
        else
            launch(context, span_sums_kernel<T>, spans, THREADS, in, args.count, span, 1.0F, partials);
    });
    if (spans > 1) launch(context, span_sums_kernel<float>, 1, THREADS, partials, spans, spans, args.divisor, args.out);
}

} // namespace moonshard
