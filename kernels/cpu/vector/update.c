/* The optimizer's step. The constants are passed by value so that the compiler knows no store changes them. */
#include "kernels/cpu/vector/vector.h"

static void adamw_run(ms_update_args update, int64_t start, int64_t end) {
#pragma omp simd
    for (int64_t i = start; i < end; i++) {
        update.weights[i] =
            ms_adamw_element(&update, update.weights[i], update.gradient[i], &update.slots[0][i], &update.slots[1][i]);
    }
}

static void momentum_run(ms_update_args update, int64_t start, int64_t end) {
    float *restrict weights = update.weights;
    float *restrict velocities = update.slots[0];
    const float *restrict gradient = update.gradient;
    for (int64_t i = start; i < end; i++) {
        float velocity = velocities[i];
        weights[i] = ms_sgd_element(&update, weights[i], gradient[i], &velocity);
        velocities[i] = velocity;
    }
}

static void descent_run(ms_update_args update, int64_t start, int64_t end) {
#pragma omp simd
    for (int64_t i = start; i < end; i++) {
        update.weights[i] = ms_sgd_element(&update, update.weights[i], update.gradient[i], NULL);
    }
}

void IN_SET(update)(ms_cpu *cpu, const ms_update_args *args) {
#pragma omp parallel for num_threads(ms_cpu_team(cpu, args->count))
    for (int64_t start = 0; start < args->count; start += RUN) {
        int64_t end = smaller(start + RUN, args->count);
        if (args->algorithm == MS_ADAMW) {
            adamw_run(*args, start, end);
        } else if (args->slots[0]) {
            momentum_run(*args, start, end);
        } else {
            descent_run(*args, start, end);
        }
        if (args->bf16_copy) store(element(args->bf16_copy, MS_BF16, start), args->weights + start, end - start);
    }
}
