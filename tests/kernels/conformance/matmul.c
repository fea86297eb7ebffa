#include "suite.h"

typedef struct {
    int64_t m, n, k, padding;
} shape;

/* Noise in a [rows, columns] matrix, with NaN between its rows. */
static array operand(int64_t rows, int64_t columns, int64_t stride) {
    array result = noise(suite.dtype, rows * stride, 1.0);
    for (int64_t i = 0; i < result.count; i++) {
        if (i % stride >= columns) result.value[i] = NAN;
    }
    send(result);
    return result;
}

static void specify(const ms_matmul_args *args, const double *a, const double *b, const double *bias, double *c) {
    for (int64_t i = 0; i < args->m; i++) {
        for (int64_t j = 0; j < args->n; j++) {
            double sum = (args->accumulate ? c[i * args->c.stride + j] : 0.0) + (args->bias ? bias[j] : 0.0);
            for (int64_t l = 0; l < args->k; l++) {
                sum += a[args->transpose_a ? l * args->a.stride + i : i * args->a.stride + l] *
                       b[args->transpose_b ? j * args->b.stride + l : l * args->b.stride + j];
            }
            c[i * args->c.stride + j] = sum;
        }
    }
}

/* The bits of `form` are: transpose a, transpose b, accumulate, bias. */
static void matmul_case(shape size, unsigned form) {
    ms_matmul_args args = {
        size.m, size.n, size.k, .transpose_a = form & 1, .transpose_b = form & 2, .accumulate = form & 4};
    begin("matmul %ld x %ld x %ld, padding %ld, form %u", size.m, size.n, size.k, size.padding, form);
    int64_t a_columns = args.transpose_a ? size.m : size.k;
    int64_t b_columns = args.transpose_b ? size.k : size.n;
    array a = operand(args.transpose_a ? size.k : size.m, a_columns, a_columns + size.padding);
    array b = operand(args.transpose_b ? size.n : size.k, b_columns, b_columns + size.padding);
    array c = output(suite.dtype, size.m * (size.n + size.padding), args.accumulate);
    array bias = noise(suite.dtype, size.n, 1.0);
    args.a = matrix_at(a, 0, a_columns + size.padding);
    args.b = matrix_at(b, 0, b_columns + size.padding);
    args.c = matrix_at(c, 0, size.n + size.padding);
    args.bias = form & 8 ? bias.data : NULL;
    suite.backend->matmul(suite.backend, &args);
    specify(&args, a.value, b.value, bias.value, c.value);
    expect("c", c, 3e-7 + 1e-7 * (double)size.k);
}

void test_matmul(void) {
    static const shape small[] = {{0, 3, 2, 1},   {3, 0, 2, 1},    {3, 5, 0, 1},   {1, 1, 1, 0},
                                  {1, 67, 45, 0}, {1, 67, 45, 3},  {67, 1, 45, 0}, {67, 1, 45, 3},
                                  {5, 7, 1, 0},   {17, 33, 19, 5}, {32, 64, 48, 0}};
    for (size_t i = 0; i < COUNT_OF(small); i++) {
        for (unsigned form = 0; form < 16; form++) matmul_case(small[i], form);
    }
    /* Several tiles each way, few rows, and a long inner dimension. */
    static const shape large[] = {{530, 801, 7, 1}, {1, 1601, 131, 0}, {4, 1601, 263, 2}, {19, 70, 1601, 0}};
    static const unsigned forms[] = {0 | 8, 1 | 4, 2 | 4 | 8, 3};
    for (size_t i = 0; i < COUNT_OF(large); i++) {
        for (size_t j = 0; j < COUNT_OF(forms); j++) matmul_case(large[i], forms[j]);
    }
}
