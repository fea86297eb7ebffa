/* Turns a text or JSONL file into a .npy token file, in bounded memory and on several threads. */
#ifndef MS_DATA_CORPUS_H
#define MS_DATA_CORPUS_H

#include "data/tokenizer.h"

typedef struct {
    const char *from, *into;
    /* NULL for a text file, which is one document less the empty lines at its start and end. For JSONL, the member of
     * each record that holds its document. */
    const char *field;
    int32_t separator; /* the id that ends each document of JSONL */
    size_t part_bytes; /* how much a thread takes at a time; the ids do not depend on it */
} ms_corpus_job;

bool ms_corpus_tokenize(const ms_tokenizer *tokenizer, const ms_corpus_job *job, ms_error *error);

#endif
