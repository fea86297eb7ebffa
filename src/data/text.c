#include "data/text.h"

#include "base/box.h"
#include "data/unicode.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

bool ms_text_open(ms_text_reader *reader, const char *path, const char *verb, size_t step_bytes, ms_error *error) {
    *reader = (ms_text_reader){.step_bytes = step_bytes, .line = 1};
    char mark[3] = {0};
    if (!ms_file_open(&reader->file, path, MS_FILE_READ, error) ||
        !ms_file_size(&reader->file, &reader->size_bytes, error) ||
        !ms_file_read(&reader->file, mark, (size_t)ms_min(sizeof mark, reader->size_bytes), 0, error))
        return false;
    if (memcmp(mark, "\xef\xbb\xbf", sizeof mark) == 0) reader->read_bytes = sizeof mark;
    reader->meter = ms_meter_start(verb, path, 0, reader->size_bytes);
    return ms_data_reserve(&reader->pending, 0, error);
}

void ms_text_close(ms_text_reader *reader) {
    ms_file_close(&reader->file);
    ms_data_release(&reader->pending);
}

static int64_t count_newlines(const char *bytes, size_t size_bytes) {
    int64_t count = 0;
    for (const char *at = bytes; (at = memchr(at, '\n', size_bytes - (size_t)(at - bytes))); at++) count++;
    return count;
}

/* Accepts the `size_bytes` that lie just after `pending`, mending their line ends. */
static void accept_bytes(ms_text_reader *reader, size_t size_bytes) {
    char *bytes = reader->pending.bytes + reader->pending.size_bytes;
    size_t kept = size_bytes;
    if (reader->after_return || memchr(bytes, '\r', size_bytes)) {
        kept = 0;
        for (size_t at = 0; at < size_bytes; at++) {
            char byte = bytes[at];
            if (byte != '\n' || !reader->after_return) bytes[kept++] = (char)(byte == '\r' ? '\n' : byte);
            reader->after_return = byte == '\r';
        }
    }
    if (kept) reader->line_open = bytes[kept - 1] != '\n';
    reader->pending.size_bytes += kept;
    reader->read_bytes += (int64_t)size_bytes;
}

bool ms_text_fill(ms_text_reader *reader, ms_error *error) {
    size_t size_bytes = (size_t)ms_min((int64_t)reader->step_bytes, reader->size_bytes - reader->read_bytes);
    if (!ms_data_reserve(&reader->pending, size_bytes, error)) return false;
    char *bytes = reader->pending.bytes + reader->pending.size_bytes;
    if (!ms_file_read(&reader->file, bytes, size_bytes, reader->read_bytes, error)) return false;
    /* A character that the step cut in two is left for the next fill, which fails if it is really broken. */
    size_t valid = ms_utf8_valid_bytes((ms_span){bytes, strnlen(bytes, size_bytes)});
    if (valid == 0 && size_bytes > 0)
        return ms_fail(error,
                       "%s:%" PRId64 ": this is not UTF-8 text (byte 0x%02x at offset %" PRId64 "). If the file is "
                       "UTF-16, Latin-1 or compressed, save it as plain UTF-8.",
                       reader->file.path,
                       reader->line + count_newlines(reader->pending.bytes, reader->pending.size_bytes),
                       (unsigned char)bytes[0], reader->read_bytes);
    accept_bytes(reader, valid);
    ms_meter_update(&reader->meter, reader->read_bytes);
    if (!ms_text_all_read(reader) || !reader->line_open) return true;
    reader->line_open = false;
    return ms_data_append(&reader->pending, "\n", 1, error);
}

bool ms_text_take(ms_text_reader *reader, size_t size_bytes, ms_data_buffer *part, ms_error *error) {
    ms_data_buffer *pending = &reader->pending;
    part->size_bytes = 0;
    if (!ms_data_append(part, pending->bytes, size_bytes, error)) return false;
    reader->line += count_newlines(pending->bytes, size_bytes);
    pending->size_bytes -= size_bytes;
    memmove(pending->bytes, pending->bytes + size_bytes, pending->size_bytes);
    return true;
}

bool ms_text_take_lines(ms_text_reader *reader, ms_data_buffer *part, ms_error *error) {
    const ms_data_buffer *pending = &reader->pending;
    const char *last = NULL;
    while (!last && !ms_text_all_read(reader)) {
        size_t searched = pending->size_bytes;
        if (searched > MS_TEXT_LINE_LIMIT_BYTES)
            return ms_fail(error,
                           "%s:%" PRId64 ": the record is above the limit of %d MiB. Split it, or use a text file.",
                           reader->file.path, reader->line, MS_TEXT_LINE_LIMIT_BYTES >> 20);
        if (!ms_text_fill(reader, error)) return false;
        last = memrchr(pending->bytes + searched, '\n', pending->size_bytes - searched);
    }
    return ms_text_take(reader, last ? (size_t)(last + 1 - pending->bytes) : 0, part, error);
}

bool ms_text_hash(const char *path, int64_t limit_bytes, uint64_t *hash, ms_error *error) {
    enum { STEP_BYTES = 1 << 20 };
    ms_file file = {0};
    ms_data_buffer part = {0};
    int64_t size_bytes = 0;
    bool ok = ms_file_open(&file, path, MS_FILE_READ, error) && ms_file_size(&file, &size_bytes, error) &&
              ms_data_reserve(&part, STEP_BYTES, error);
    size_bytes = ms_min(size_bytes, limit_bytes);
    ms_meter meter = ms_meter_start("Reading", path, 0, size_bytes);
    *hash = 0;
    for (int64_t done = 0; ok && done < size_bytes; done += STEP_BYTES) {
        size_t step_bytes = (size_t)ms_min(STEP_BYTES, size_bytes - done);
        ok = ms_file_read(&file, part.bytes, step_bytes, done, error);
        if (ok) *hash = XXH3_64bits_withSeed(part.bytes, step_bytes, *hash);
        ms_meter_update(&meter, done);
    }
    ms_data_release(&part);
    ms_file_close(&file);
    return ok;
}
