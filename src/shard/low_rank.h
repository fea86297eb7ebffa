/* A reader of a matrix plus a low-rank product, which is how adapters are merged without gathering the matrix. */
#ifndef MS_SHARD_LOW_RANK_H
#define MS_SHARD_LOW_RANK_H

#include "shard/reader.h"

typedef struct {
    ms_reader reader;
    ms_reader *base;           /* [rows, columns] */
    const float *left, *right; /* [rows, rank] and [rank, columns] */
    int64_t rank;
    float scale;
} ms_low_rank_reader;

/* Completes a reader of base + scale * left * right whose other members are set. It is sharded as the base is, and an
 * element's bits do not depend on the box that it is read in. */
void ms_low_rank_reader_init(ms_low_rank_reader *sum);

#endif
