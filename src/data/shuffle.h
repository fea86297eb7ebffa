/* Shuffling without a table: a keyed permutation that is computed one place at a time. */
#ifndef MS_DATA_SHUFFLE_H
#define MS_DATA_SHUFFLE_H

#include <stdint.h>

/* What comes at `place` in the order of 0 to count - 1 that the key chooses. 0 <= place < count. Saved data positions
 * depend on this order, so it must never change. */
int64_t ms_shuffle(int64_t place, int64_t count, uint64_t key);

#endif
