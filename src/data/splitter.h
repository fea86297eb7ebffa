/* A tokenizer's pre_tokenizer: steps that each cut the pieces of the step before, down to words. */
#ifndef MS_DATA_SPLITTER_H
#define MS_DATA_SPLITTER_H

#include "data/buffer.h"

#include <jansson.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MS_SPLITTER_MAX_STEPS = 16, MS_SPLITTER_PATTERN_LIMIT_BYTES = 16384 };

typedef struct {
    pcre2_code *pattern; /* each match is a piece; NULL leaves the text whole */
    bool keep_gaps;      /* so is the text between matches */
    bool prefix_space;   /* text that does not start with a space gets one first */
} ms_splitter_step;

/* Read-only once loaded. Zeroed means empty. */
typedef struct {
    ms_splitter_step steps[MS_SPLITTER_MAX_STEPS];
    int count;
    bool byte_level; /* the ByteLevel step, which is the last, has been read */
} ms_splitter;

/* What one thread needs to split. Zeroed means ready. */
typedef struct {
    pcre2_match_data *match;
    ms_data_buffer prefixed;
} ms_splitter_scratch;

typedef bool ms_word_visitor(void *context, ms_span word, ms_error *error);

/* Free the result after a failure too. */
bool ms_splitter_load(ms_splitter *splitter, const json_t *pre_tokenizer, ms_error *error);
void ms_splitter_free(ms_splitter *splitter);
void ms_splitter_scratch_free(ms_splitter_scratch *scratch);

/* Visits the words of valid UTF-8 in order. None is empty. */
bool ms_splitter_run(const ms_splitter *splitter, ms_splitter_scratch *scratch, ms_span text, ms_word_visitor *visit,
                     void *context, ms_error *error);

#endif
