#include "data/shuffle.h"

#include "kernels/shared/number.h"

/* A Feistel network permutes the next even power of two, and is applied again until it lands below `count`. Halves of
 * fewer than MIN_HALF_BITS would mix poorly. */
int64_t ms_shuffle(int64_t place, int64_t count, uint64_t key) {
    enum { ROUNDS = 8, MIN_HALF_BITS = 3, MAX_HALF_BITS = 32 };
    int half_bits = MIN_HALF_BITS;
    while (half_bits < MAX_HALF_BITS && (uint64_t)(count - 1) >> (2 * half_bits)) half_bits++;
    uint64_t mask = ((uint64_t)1 << half_bits) - 1, value = (uint64_t)place;
    do {
        uint64_t left = value >> half_bits, right = value & mask;
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t mixed = left ^ (ms_random_bits(ms_random_bits(key, round), right) & mask);
            left = right;
            right = mixed;
        }
        value = left << half_bits | right;
    } while (value >= (uint64_t)count);
    return (int64_t)value;
}
