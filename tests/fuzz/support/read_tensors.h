#ifndef MS_FUZZ_READ_TENSORS_H
#define MS_FUZZ_READ_TENSORS_H

#include "store/index.h"

#include <stdlib.h>

/* Reads the start of each of the first tensors of a finished index, into a buffer of the exact size. */
static inline void fuzz_read_tensors(ms_index *index) {
    for (size_t i = 0; i < index->tensor_count && i < 32; i++) {
        ms_reader *reader = &index->tensors[i]->reader;
        ms_box whole = ms_box_whole(&reader->shape), piece;
        int64_t done = 0;
        if (!ms_box_next_piece(&whole, 1024, &done, &piece)) continue;
        void *values = ms_allocate((size_t)done, sizeof(float));
        ms_error error;
        if (reader->check(reader, &piece, &error)) reader->read(reader, &piece, MS_FP32, values, &error);
        free(values);
    }
}

#endif
