#include "kernels/cpu/vector/vector.h"

static bool is_here(const ms_embedding_args *args, int32_t id) {
    return id >= args->first_row && id - args->first_row < args->table_rows;
}

static cursor table_cell(const ms_embedding_args *args, int32_t id, int64_t column) {
    return element(args->table, args->dtype, (id - args->first_row) * args->columns + column);
}

void IN_SET(embedding)(ms_cpu *cpu, const ms_embedding_args *args) {
    if (args->columns == 0) return;
#pragma omp parallel for num_threads(ms_cpu_team(cpu, args->count * args->columns))
    for (int64_t i = 0; i < args->count; i++) {
        cursor into = element(args->values, args->dtype, i * args->columns);
        if (is_here(args, args->ids[i])) {
            convert(into, table_cell(args, args->ids[i], 0), args->columns);
        } else {
            clear(into, args->columns);
        }
    }
}

void IN_SET(embedding_backward)(ms_cpu *cpu, const ms_embedding_args *args) {
#pragma omp parallel for num_threads(ms_cpu_team(cpu, args->count * args->columns))
    for (int64_t first = 0; first < args->count; first++) {
        int32_t id = args->ids[args->order[first]];
        if (!is_here(args, id) || (first > 0 && args->ids[args->order[first - 1]] == id)) continue;
        for (int64_t start = 0; start < args->columns; start += RUN) {
            float sums[RUN] = {0};
            int64_t count = smaller(RUN, args->columns - start);
            for (int64_t i = first; i < args->count && args->ids[args->order[i]] == id; i++) {
                add_scaled(sums, 1.0F, element(args->values, args->dtype, args->order[i] * args->columns + start),
                           count);
            }
            deliver(table_cell(args, id, start), sums, count, true);
        }
    }
}
