#include "suite.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MARGIN_BYTES = 256, MARGIN_FILL = 0xff, MOST_ARRAYS = 64 };

suite_state suite;

static array made[MOST_ARRAYS];
static size_t made_count;

/* An array's allocation is a margin, the shift, the elements and another margin. */
static size_t lead_bytes(array of) { return MARGIN_BYTES + (size_t)suite.shift * ms_dtype_size(of.dtype); }
static size_t body_bytes(array of) { return (size_t)of.count * ms_dtype_size(of.dtype); }
static size_t whole_bytes(array of) { return lead_bytes(of) + body_bytes(of) + MARGIN_BYTES; }
static void *allocation(array of) { return (char *)of.data - lead_bytes(of); }

void begin(const char *format, ...) {
    while (made_count > 0) {
        array old = made[--made_count];
        suite.backend->release(suite.backend, MS_DEVICE, allocation(old), whole_bytes(old));
        free(old.value);
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(suite.label, sizeof suite.label, format, arguments);
    va_end(arguments);
}

void fail(const char *format, ...) {
    printf("FAILED %s [%s, shift %d%s]: ", suite.label, ms_dtype_names[suite.dtype], suite.shift,
           suite.split ? ", split" : "");
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("\n");
    suite.failures++;
}

void finish(ms_stream stream) {
    ms_mark mark = suite.backend->mark(suite.backend, stream);
    ms_error error;
    for (bool reached = false; !reached;) {
        if (suite.backend->poll(suite.backend, mark, &reached, &error)) continue;
        fail("%s", error.message);
        exit(1);
    }
}

double draw(void) { return 2.0 * ms_random_uniform(1, suite.draws++) - 1.0; }

static array make(ms_dtype dtype, int64_t count) {
    array result = {dtype, count, ms_allocate((size_t)count + 1, sizeof(double)), NULL};
    char *memory = suite.backend->allocate(suite.backend, MS_DEVICE, whole_bytes(result));
    if (!memory || made_count == MOST_ARRAYS) {
        fail("no room for an array of %lld elements", (long long)count);
        exit(1);
    }
    result.data = memory + lead_bytes(result);
    made[made_count++] = result;
    return result;
}

array filled(ms_dtype dtype, int64_t count, double value) {
    array result = make(dtype, count);
    for (int64_t i = 0; i < count; i++) result.value[i] = value;
    send(result);
    return result;
}

array noise(ms_dtype dtype, int64_t count, double scale) {
    array result = make(dtype, count);
    for (int64_t i = 0; i < count; i++) result.value[i] = scale * draw();
    send(result);
    return result;
}

array output(ms_dtype dtype, int64_t count, bool accumulate) {
    return accumulate ? noise(dtype, count, 1.0) : filled(dtype, count, NAN);
}

void send(array to) {
    char *bytes = ms_allocate(whole_bytes(to), 1);
    memset(bytes, MARGIN_FILL, whole_bytes(to));
    ms_convert(bytes + lead_bytes(to), to.dtype, to.value, MS_FP64, (size_t)to.count);
    ms_convert(to.value, MS_FP64, bytes + lead_bytes(to), to.dtype, (size_t)to.count);
    suite.backend->copy(suite.backend, MS_COMPUTE, allocation(to), bytes, whole_bytes(to));
    free(bytes);
}

void fetch(array from) {
    unsigned char *bytes = ms_allocate(whole_bytes(from), 1);
    suite.backend->copy(suite.backend, MS_COMPUTE, bytes, allocation(from), whole_bytes(from));
    finish(MS_COMPUTE);
    const unsigned char *body = bytes + lead_bytes(from);
    for (size_t i = 0; i < MARGIN_BYTES; i++) {
        if (*(body - 1 - i) == MARGIN_FILL && body[body_bytes(from) + i] == MARGIN_FILL) continue;
        fail("a kernel wrote outside an array of %lld elements", (long long)from.count);
        break;
    }
    ms_convert(from.value, MS_FP64, body, from.dtype, (size_t)from.count);
    for (int64_t i = 0; i < from.count; i++) {
        uint64_t bits = 1; /* all NaNs count as one */
        if (!isnan(from.value[i])) memcpy(&bits, &from.value[i], sizeof bits);
        suite.digest = ms_random_bits(suite.digest, bits);
    }
    free(bytes);
}

void *at(array of, int64_t index) { return (char *)of.data + index * (int64_t)ms_dtype_size(of.dtype); }

ms_matrix matrix_at(array of, int64_t index, int64_t stride) { return (ms_matrix){at(of, index), of.dtype, stride}; }

/* What the device holds, for the caller to free. */
static double *fetch_aside(array from) {
    from.value = ms_allocate((size_t)from.count + 1, sizeof(double));
    fetch(from);
    return from.value;
}

static void compare(const char *what, array result, double relative, double slack) {
    double *found = fetch_aside(result);
    for (int64_t i = 0; i < result.count; i++) {
        double wanted = result.value[i];
        bool close = isfinite(wanted) && fabs(found[i] - wanted) <= relative * fabs(wanted) + slack;
        if (close || found[i] == wanted || (isnan(wanted) && isnan(found[i]))) continue;
        fail("%s[%lld] is %.9g, not %.9g", what, (long long)i, found[i], wanted);
        break;
    }
    free(found);
}

/* Half a unit in the last place of bf16, on top of a few of fp32. */
void expect(const char *what, array result, double slack) {
    compare(what, result, 0x1p-21 + (result.dtype == MS_BF16 ? 0x1p-8 : 0.0), slack);
}

void expect_exactly(const char *what, array result) {
    for (int64_t i = 0; i < result.count; i++) {
        if (result.dtype == MS_FP32) result.value[i] = (float)result.value[i];
        if (result.dtype == MS_BF16) result.value[i] = ms_from_bf16(ms_to_bf16((float)result.value[i]));
    }
    compare(what, result, 0.0, 0.0);
}

void expect_slope(const char *what, array gradient, array input, double (*loss)(const void *), const void *context,
                  double tolerance) {
    const double step = 1e-5;
    double *found = fetch_aside(gradient);
    double *original = fetch_aside(input);
    double *direction = ms_allocate((size_t)input.count + 1, sizeof(double));
    double slope = 0.0;
    double squares = 0.0;
    for (int64_t i = 0; i < input.count; i++) {
        if (isnan(found[i])) continue;
        direction[i] = draw();
        slope += found[i] * direction[i];
        squares += pow(found[i] * direction[i], 2);
    }
    double difference = 0.0;
    for (int side = -1; side <= 1; side += 2) {
        for (int64_t i = 0; i < input.count; i++) input.value[i] = original[i] + side * step * direction[i];
        difference += side * loss(context) / (2 * step);
    }
    memcpy(input.value, original, (size_t)input.count * sizeof(double));
    if (!(fabs(slope - difference) <= tolerance * sqrt(squares) + 1e-6)) {
        fail("%s gives a slope of %.9g, and finite differences %.9g", what, slope, difference);
    }
    free(found);
    free(original);
    free(direction);
}

bool next_piece(piece *current, int64_t total) {
    current->start += current->count;
    if (current->index > 0 && current->start == total) return false;
    int64_t left = total - current->start;
    const int64_t sizes[] = {left > 0, left / 3, left};
    current->count = suite.split ? sizes[current->index] : left;
    current->index++;
    return true;
}
