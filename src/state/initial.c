/* The values that model:init gives, made on the host so that they are the same on every device and mesh. */
#include "base/progress.h"
#include "kernels/shared/number.h"
#include "state/access.h"

#include <math.h>

static double normal(uint64_t key, uint64_t index) {
    uint64_t bits = ms_random_bits(key, index);
    double radius = sqrt(-2 * log(((double)(bits >> 32) + 1) * 0x1p-32));
    return radius * cos(2 * M_PI * (double)(uint32_t)bits * 0x1p-32);
}

static bool read_initial(ms_reader *reader, const ms_box *box, ms_dtype dtype, void *into, ms_error *error) {
    (void)error;
    const ms_initial_reader *initial = (ms_initial_reader *)reader;
    enum { RUN = 1024 };
    int64_t strides[MS_MAX_DIMS] = {0}, done = 0;
    ms_shape_strides(&reader->shape, strides);
    ms_box whole = ms_box_whole(&reader->shape);
    int64_t limit = box->shape.dims ? ms_min(RUN, box->shape.size[box->shape.dims - 1]) : 1;
    for (ms_box run; ms_box_next_piece(box, limit, &done, &run); ms_progress()) {
        float values[RUN];
        int64_t first = ms_box_start(&whole, strides, &run), count = ms_shape_count(&run.shape);
        for (int64_t i = 0; i < count; i++)
            values[i] = (float)(initial->mean + (initial->deviation > 0
                                                     ? initial->deviation * normal(initial->key, (uint64_t)(first + i))
                                                     : 0));
        ms_convert((char *)into + (size_t)(done - count) * ms_dtype_size(dtype), dtype, values, MS_FP32, (size_t)count);
    }
    return true;
}

void ms_initial_reader_init(ms_initial_reader *reader, const ms_shape *shape, double mean, double deviation,
                            uint64_t key) {
    *reader = (ms_initial_reader){{.dtype = MS_FP32, .shape = *shape, .read = read_initial}, mean, deviation, key};
}
