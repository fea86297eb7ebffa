/* How core code reports failure: it returns false and leaves a message for the user in an ms_error. */
#ifndef MS_BASE_ERROR_H
#define MS_BASE_ERROR_H

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    char message[2048];
} ms_error;

/* The arguments may include the error's own message, which is how a caller adds context. */
void ms_error_set(ms_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Sets the message and is false: `return ms_fail(error, "cannot ...")`. */
#define ms_fail(...) (ms_error_set(__VA_ARGS__), false)

/* Zeroed memory for bookkeeping whose size we bound ourselves; running out of it ends the process. Memory whose size
 * comes from a file, a recipe or a model goes through malloc or a pool, and its absence is an ms_error. */
void *ms_allocate(size_t count, size_t size_bytes) __attribute__((returns_nonnull));

/* Such an array with room for element `count`, zeroed. The array must only ever have grown through this call. */
void *ms_grow(void *array, size_t count, size_t size_bytes) __attribute__((returns_nonnull));

char *ms_copy_text(const char *text) __attribute__((returns_nonnull));

#endif
