/* Attention for generation. Each query is worked alone, so a prompt gives the same bits whole or token by token. */
#include "kernels/cpu/vector/vector.h"

/* The cache of the sample that a row belongs to. */
static ms_matrix cache_of(const ms_cached_attention_args *args, void *cache, int64_t row) {
    int64_t columns = args->kv_heads * args->head_size;
    cursor start = element(cache, args->k.dtype, row / args->length * args->capacity * columns);
    return (ms_matrix){start.data, start.dtype, columns};
}

static void attend(const ms_cached_attention_args *args, int64_t row, int64_t head, float *buffer) {
    int64_t size = args->head_size;
    int64_t count = args->positions[row] + 1;
    int64_t column = head / (args->heads / args->kv_heads) * size;
    ms_matrix keys = cache_of(args, args->keys, row);
    ms_matrix values = cache_of(args, args->values, row);
    float *vector = buffer + size;
    float *weights = vector + size;

    const float *query = load(buffer, cell(args->q, row, head * size), size);
    for (int64_t j = 0; j < count; j++) weights[j] = dot(query, load(vector, cell(keys, j, column), size), size);
    softmax(weights, args->scale, count);
    clear(element(vector, MS_FP32, 0), size);
    for (int64_t j = 0; j < count; j++) add_scaled(vector, weights[j], cell(values, j, column), size);
    store(cell(args->out, row, head * size), vector, size);
}

void IN_SET(cached_attention)(ms_cpu *cpu, const ms_cached_attention_args *args) {
    int64_t rows = args->batch * args->length;
    int64_t columns = args->kv_heads * args->head_size;
    ms_cpu_scratch scratch;
    if (columns == 0 || !ms_cpu_reserve(cpu, 0, 2 * args->head_size + args->capacity, &scratch)) return;
    int64_t keys_seen = 0;
    for (int64_t row = 0; row < rows; row++) {
        convert(cell(cache_of(args, args->keys, row), args->positions[row], 0), cell(args->k, row, 0), columns);
        convert(cell(cache_of(args, args->values, row), args->positions[row], 0), cell(args->v, row, 0), columns);
        keys_seen += args->positions[row] + 1;
    }
#pragma omp parallel for collapse(2) num_threads(ms_cpu_team(cpu, keys_seen * args->heads * args->head_size))
    for (int64_t head = 0; head < args->heads; head++) {
        for (int64_t row = 0; row < rows; row++) attend(args, row, head, own_scratch(&scratch));
    }
}
