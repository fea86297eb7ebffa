/* Encodes one word: starting from its bytes, applies the merge of lowest rank, leftmost first, until none is left. */
#include "data/bpe.h"

#include <stdlib.h>
#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { MEMO_COUNT = 1 << 16, MEMO_WORD_BYTES = 30, MEMO_IDS = 8 };

struct ms_bpe_memo {
    uint8_t size_bytes, id_count;
    char word[MEMO_WORD_BYTES];
    int32_t ids[MEMO_IDS];
};

/* A link in the list of a word's symbols. One that was merged into its left neighbour has the id -1. */
typedef struct {
    int32_t id, previous, next;
} symbol;

/* The heap holds rank << 32 | position for each pair that could merge when it was pushed. */
typedef struct {
    const ms_bpe *bpe;
    symbol *symbols;
    int32_t count;
    uint64_t *heap;
    size_t heap_size;
} merging;

ms_span ms_bpe_spelling(const ms_bpe *bpe, int32_t id) {
    return (ms_span){bpe->spellings.bytes + bpe->tokens[id].start, bpe->tokens[id].size_bytes};
}

ms_bpe_merge *ms_bpe_find_merge(const ms_bpe *bpe, int32_t left, int32_t right) {
    uint64_t pair = ms_bpe_pair(left, right);
    for (size_t slot = XXH3_64bits(&pair, sizeof pair);; slot++) {
        ms_bpe_merge *merge = &bpe->merges[slot & bpe->merge_mask];
        if (merge->pair == pair || merge->pair == 0) return merge;
    }
}

int32_t *ms_bpe_find_word(const ms_bpe *bpe, ms_span word) {
    for (size_t slot = XXH3_64bits(word.bytes, word.size_bytes);; slot++) {
        int32_t *entry = &bpe->whole_words[slot & bpe->word_mask];
        if (*entry == 0) return entry;
        ms_span spelling = ms_bpe_spelling(bpe, *entry - 1);
        if (spelling.size_bytes == word.size_bytes && memcmp(spelling.bytes, word.bytes, word.size_bytes) == 0)
            return entry;
    }
}

/* The merge of the symbol at `position` with the next, or NULL. */
static const ms_bpe_merge *merge_at(const merging *state, int32_t position) {
    const symbol *left = &state->symbols[position];
    if (left->id < 0 || left->next == state->count) return NULL;
    const ms_bpe_merge *merge = ms_bpe_find_merge(state->bpe, left->id, state->symbols[left->next].id);
    return merge->pair ? merge : NULL;
}

static void offer(merging *state, int32_t position) {
    const ms_bpe_merge *merge = position >= 0 ? merge_at(state, position) : NULL;
    if (!merge) return;
    uint64_t entry = (uint64_t)merge->rank << 32 | (uint32_t)position;
    size_t at = state->heap_size++;
    for (; at > 0 && state->heap[(at - 1) / 2] > entry; at = (at - 1) / 2) state->heap[at] = state->heap[(at - 1) / 2];
    state->heap[at] = entry;
}

static uint64_t take_lowest(merging *state) {
    uint64_t *heap = state->heap, lowest = heap[0], last = heap[--state->heap_size];
    size_t at = 0;
    for (size_t child = 1; child < state->heap_size; at = child, child = 2 * at + 1) {
        child += child + 1 < state->heap_size && heap[child + 1] < heap[child];
        if (heap[child] >= last) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return lowest;
}

static void merge_all(merging *state) {
    for (int32_t position = 0; position < state->count; position++) offer(state, position);
    while (state->heap_size) {
        uint64_t entry = take_lowest(state);
        int32_t position = (int32_t)(uint32_t)entry;
        const ms_bpe_merge *merge = merge_at(state, position);
        if (!merge || (uint64_t)merge->rank != entry >> 32) continue;
        symbol *left = &state->symbols[position], *right = &state->symbols[left->next];
        *left = (symbol){merge->id, left->previous, right->next};
        right->id = -1;
        if (left->next < state->count) state->symbols[left->next].previous = position;
        offer(state, left->previous);
        offer(state, position);
    }
}

static bool encode_afresh(const ms_bpe *bpe, ms_bpe_scratch *scratch, ms_span word, ms_data_buffer *ids,
                          ms_error *error) {
    int32_t whole = bpe->whole_words ? *ms_bpe_find_word(bpe, word) - 1 : -1;
    if (whole >= 0) return ms_data_append(ids, &whole, sizeof whole, error);
    if (word.size_bytes > MS_BPE_WORD_LIMIT_BYTES)
        return ms_fail(error, "a word is above the limit of %d MiB", MS_BPE_WORD_LIMIT_BYTES >> 20);
    /* Each merge takes one entry from the heap and adds at most two. */
    if (!ms_data_reserve(&scratch->symbols, word.size_bytes * sizeof(symbol), error) ||
        !ms_data_reserve(&scratch->heap, 2 * word.size_bytes * sizeof(uint64_t), error))
        return false;
    merging state = {.bpe = bpe, .symbols = (symbol *)scratch->symbols.bytes, .heap = (uint64_t *)scratch->heap.bytes};
    bool after_unknown = false;
    for (size_t at = 0; at < word.size_bytes; at++) {
        int32_t id = bpe->byte_ids[(unsigned char)word.bytes[at]];
        bool dropped = id < 0 && (bpe->unknown < 0 || (after_unknown && bpe->fuse_unknown));
        after_unknown = id < 0;
        if (dropped) continue;
        state.symbols[state.count] = (symbol){id < 0 ? bpe->unknown : id, state.count - 1, state.count + 1};
        state.count++;
    }
    merge_all(&state);
    for (int32_t position = 0; position < state.count; position = state.symbols[position].next)
        if (!ms_data_append(ids, &state.symbols[position].id, sizeof(int32_t), error)) return false;
    return true;
}

bool ms_bpe_encode(const ms_bpe *bpe, ms_bpe_scratch *scratch, ms_span word, ms_data_buffer *ids, ms_error *error) {
    if (word.size_bytes > MEMO_WORD_BYTES) return encode_afresh(bpe, scratch, word, ids, error);
    if (!scratch->memos) scratch->memos = ms_allocate(MEMO_COUNT, sizeof *scratch->memos);
    struct ms_bpe_memo *memo = &scratch->memos[XXH3_64bits(word.bytes, word.size_bytes) % MEMO_COUNT];
    if (memo->size_bytes == word.size_bytes && memcmp(memo->word, word.bytes, word.size_bytes) == 0)
        return ms_data_append(ids, memo->ids, memo->id_count * sizeof(int32_t), error);

    size_t before = ms_data_id_count(ids);
    if (!encode_afresh(bpe, scratch, word, ids, error)) return false;
    size_t count = ms_data_id_count(ids) - before;
    if (count == 0 || count > MEMO_IDS) return true;
    memo->size_bytes = (uint8_t)word.size_bytes;
    memo->id_count = (uint8_t)count;
    memcpy(memo->word, word.bytes, word.size_bytes);
    memcpy(memo->ids, ms_data_ids(ids) + before, count * sizeof(int32_t));
    return true;
}

void ms_bpe_scratch_free(ms_bpe_scratch *scratch) {
    ms_data_release(&scratch->symbols);
    ms_data_release(&scratch->heap);
    free(scratch->memos);
    scratch->memos = NULL;
}
