/* A tokenizer's added tokens: texts such as <|endoftext|> that are found before splitting and become one id each. */
#ifndef MS_DATA_ADDED_H
#define MS_DATA_ADDED_H

#include "data/buffer.h"

enum { MS_ADDED_MAX_TOKENS = 1 << 18, MS_ADDED_LIMIT_BYTES = 1024 };

typedef struct {
    int32_t id;
    bool single_word;             /* only where no word character touches it */
    bool strip_left, strip_right; /* takes the spaces beside it along */
} ms_added_token;

/* A trie. Zeroed means empty. */
typedef struct {
    int32_t roots[256]; /* a node's index plus 1, or 0, like all links here */
    ms_data_buffer nodes;
} ms_added_set;

/* One search through one valid UTF-8 text. Start with the set, the text and zeros. */
typedef struct {
    const ms_added_set *set;
    ms_span text;
    size_t searched, taken;
} ms_added_search;

/* `text` is not empty. */
bool ms_added_insert(ms_added_set *set, ms_span text, ms_added_token token, ms_error *error);
/* Gives the plain text up to the next token, leftmost and then longest, and its id. At the end the id is -1. */
int32_t ms_added_next(ms_added_search *search, ms_span *plain);

#endif
