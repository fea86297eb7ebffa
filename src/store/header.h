/* Reading the JSON that describes a checkpoint. */
#ifndef MS_STORE_HEADER_H
#define MS_STORE_HEADER_H

#include "store/index.h"

/* That range of a file, for the caller to free; or NULL with an error. Nothing is allocated unless the file has it. */
char *ms_header_read(ms_index *index, int file, int64_t offset_bytes, int64_t size_bytes, ms_error *error);
/* A new object, or NULL with an error. Jansson refuses nesting deeper than 2,048. */
json_t *ms_header_parse(const char *path, const char *text, size_t size_bytes, ms_error *error);
/* False unless the list has `count` whole numbers from 0 there. */
bool ms_header_integers(const json_t *list, size_t first, size_t count, int64_t *values);
bool ms_header_shape(const json_t *list, ms_shape *shape);

#endif
