/* Reads a UTF-8 file as users save it, a bounded part at a time. A byte-order mark is dropped, CRLF and CR become LF,
 * and the last line gets its newline. */
#ifndef MS_DATA_TEXT_H
#define MS_DATA_TEXT_H

#include "base/file.h"
#include "data/buffer.h"
#include "data/meter.h"

enum { MS_TEXT_LINE_LIMIT_BYTES = 256 << 20 };

/* Zeroed means closed. */
typedef struct {
    ms_file file;
    int64_t size_bytes, read_bytes;
    size_t step_bytes;
    bool after_return, line_open;
    ms_meter meter;
    ms_data_buffer pending; /* clean text that was read and not yet taken */
    int64_t line;           /* of the start of `pending`, from 1 */
} ms_text_reader;

/* `verb` starts the progress lines. `step_bytes`, from 8, is how much one fill reads. */
bool ms_text_open(ms_text_reader *reader, const char *path, const char *verb, size_t step_bytes, ms_error *error);
/* Repeatable. */
void ms_text_close(ms_text_reader *reader);

static inline bool ms_text_all_read(const ms_text_reader *reader) { return reader->read_bytes == reader->size_bytes; }
/* Adds whole characters to `pending`. */
bool ms_text_fill(ms_text_reader *reader, ms_error *error);
/* Moves the start of `pending` into `part`, in place of what that held. */
bool ms_text_take(ms_text_reader *reader, size_t size_bytes, ms_data_buffer *part, ms_error *error);
/* Takes about one step of whole lines; none at the end of the file. */
bool ms_text_take_lines(ms_text_reader *reader, ms_data_buffer *part, ms_error *error);

/* XXH3 of the file's first `limit_bytes`, or of all of a shorter one. */
bool ms_text_hash(const char *path, int64_t limit_bytes, uint64_t *hash, ms_error *error);

#endif
