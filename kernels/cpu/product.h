/* Single-threaded matrix products: the only use of oneDNN. Its bits change with its thread count, so kernels cut their
 * work into tiles by shape, and call these for each tile from inside an OpenMP parallel region. */
#ifndef MS_KERNELS_CPU_PRODUCT_H
#define MS_KERNELS_CPU_PRODUCT_H

#include "base/error.h"

#include <stdint.h>

/* c[m, n] (+)= a[m, k] b[k, n], laid out as in ms_matmul_args. No size is 0. */
typedef struct {
    int64_t m, n, k;
    const void *a, *b;
    float *c;
    int64_t a_stride, b_stride, c_stride;
    bool transpose_a, transpose_b, accumulate;
} ms_product;

typedef struct ms_cpu_products ms_cpu_products;

ms_cpu_products *ms_cpu_products_open(int threads, ms_error *error);
void ms_cpu_products_close(ms_cpu_products *products);
/* Such as "oneDNN 2.6.3 with bf16 instructions". */
void ms_cpu_products_describe(char *text, size_t size_bytes);
bool ms_cpu_products_have_bf16(void);

bool ms_product_fp32(const ms_product *product, ms_error *error);
/* a and b are bf16. Needs ms_cpu_products_have_bf16(), a dense c and no `accumulate`. */
bool ms_product_bf16(ms_cpu_products *products, const ms_product *product, ms_error *error);

#endif
