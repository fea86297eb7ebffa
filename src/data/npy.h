/* NumPy's .npy format, for arrays of integers. An array of several dimensions is read as one run, row after row. */
#ifndef MS_DATA_NPY_H
#define MS_DATA_NPY_H

#include "base/dtype.h"
#include "base/error.h"
#include "base/file.h"

enum { MS_NPY_HEADER_LIMIT_BYTES = 65536, MS_NPY_MAX_DIMS = 64 };

/* A view into the bytes that were parsed. */
typedef struct {
    const char *values;
    int64_t count;
    ms_dtype dtype;
    bool big_endian;
} ms_npy;

bool ms_npy_parse(ms_npy *array, const char *bytes, size_t size_bytes, ms_error *error);
/* The range must lie in the array. Values above INT64_MAX saturate. */
void ms_npy_read(const ms_npy *array, int64_t first, int64_t count, int64_t *into);
/* A hash of the count and the values, whatever their dtype: of all up to 2^22, else of 256 evenly spaced blocks. */
uint64_t ms_npy_fingerprint(const ms_npy *array);

/* Writes a one-dimensional array whose length is not known at the start. Zeroed means closed. */
typedef struct {
    ms_file file;
    ms_dtype dtype;
    int64_t count;
} ms_npy_writer;

bool ms_npy_create(ms_npy_writer *writer, const char *path, ms_dtype dtype, ms_error *error);
bool ms_npy_append(ms_npy_writer *writer, const void *values, ms_dtype dtype, size_t count, ms_error *error);
/* Writes the header, syncs and closes. To give up instead, close `writer->file`. */
bool ms_npy_finish(ms_npy_writer *writer, ms_error *error);

#endif
