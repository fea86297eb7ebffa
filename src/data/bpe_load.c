/* Reads the "model" of tokenizer.json. */
#include "data/bpe.h"
#include "data/settings.h"
#include "data/unicode.h"

#include <stdlib.h>

/* Byte-level vocabularies spell each byte as one visible character: as itself if it is visible in Latin-1, and the
 * other 68, in order, from U+0100. This is the byte of a character, or -1. */
static int byte_of(int32_t character) {
    if (character < 0x100)
        return character > 0x20 && (character < 0x7f || character > 0xa0) && character != 0xad ? character : -1;
    int hidden = character - 0x100;
    if (hidden <= 0x20) return hidden;
    if (hidden < 67) return 0x7f + (hidden - 0x21);
    return hidden == 67 ? 0xad : -1;
}

static size_t table_mask(size_t entries) {
    size_t slots = 16;
    while (slots < 2 * entries) slots *= 2;
    return slots - 1;
}

static bool check_features(const json_t *model, ms_error *error) {
    if (ms_setting(model, "type") && !ms_setting_is(model, "type", "BPE"))
        return ms_fail(error, "its model is %s, and only byte-level BPE is supported", ms_setting_text(model, "type"));
    if (!json_is_object(ms_setting(model, "vocab")) || !json_is_array(ms_setting(model, "merges")))
        return ms_fail(error, "its model has no vocab and merges, and only byte-level BPE is supported");
    if (ms_setting_flag(model, "byte_fallback", false))
        return ms_fail(error, "it is a SentencePiece BPE (byte_fallback), and only byte-level BPE is supported");
    if (json_number_value(ms_setting(model, "dropout")) != 0) return ms_fail(error, "BPE dropout is not supported");
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (int i = 0; i < 2; i++)
        if (*ms_setting_text(model, affixes[i])) return ms_fail(error, "its model's %s is not supported", affixes[i]);
    return true;
}

/* A token with characters that spell no byte cannot come out of merging, and stands for its own text. */
static bool add_token(ms_bpe *bpe, const char *name, int32_t id, ms_error *error) {
    ms_span text = {name, strlen(name)};
    ms_bpe_token *token = &bpe->tokens[id];
    if (token->size_bytes) return ms_fail(error, "two tokens of its vocab have the id %d", id);
    if (!ms_data_reserve(&bpe->spellings, text.size_bytes, error)) return false;
    char *spelling = bpe->spellings.bytes + bpe->spellings.size_bytes;
    size_t size_bytes = 0;
    int byte = 0;
    for (size_t at = 0; at < text.size_bytes && (byte = byte_of(ms_utf8_next(text, &at))) >= 0;)
        spelling[size_bytes++] = (char)byte;
    if (byte < 0) memcpy(spelling, name, size_bytes = text.size_bytes);
    *token = (ms_bpe_token){(uint32_t)bpe->spellings.size_bytes, (uint32_t)size_bytes};
    bpe->spellings.size_bytes += size_bytes;
    if (byte >= 0 && size_bytes == 1) bpe->byte_ids[byte] = id;
    if (byte >= 0 && bpe->whole_words) *ms_bpe_find_word(bpe, (ms_span){spelling, size_bytes}) = id + 1;
    return true;
}

static bool load_vocabulary(ms_bpe *bpe, json_t *vocabulary, bool whole_words, ms_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(vocabulary, name, value) {
        json_int_t id = json_is_integer(value) ? json_integer_value(value) : -1;
        if (id < 0 || id >= MS_BPE_MAX_TOKENS)
            return ms_fail(error, "the id of \"%.80s\" is not a whole number below the limit of %d", name,
                           MS_BPE_MAX_TOKENS);
        if (id >= bpe->size) bpe->size = (int32_t)id + 1;
    }
    if (bpe->size == 0) return ms_fail(error, "its vocab is empty");
    bpe->tokens = ms_allocate((size_t)bpe->size, sizeof *bpe->tokens);
    bpe->word_mask = table_mask(json_object_size(vocabulary));
    if (whole_words) bpe->whole_words = ms_allocate(bpe->word_mask + 1, sizeof *bpe->whole_words);
    json_object_foreach(vocabulary, name, value) {
        if (!add_token(bpe, name, (int32_t)json_integer_value(value), error)) return false;
    }
    return true;
}

static int32_t id_of(const json_t *vocabulary, const char *name) {
    const json_t *id = json_object_get(vocabulary, name);
    return id ? (int32_t)json_integer_value(id) : -1;
}

/* A merge is written "left right", or as the list ["left", "right"]. */
static bool add_merge(ms_bpe *bpe, const json_t *vocabulary, const json_t *merge, int32_t rank, ms_data_buffer *joined,
                      ms_error *error) {
    bool listed = json_array_size(merge) == 2;
    const char *left = json_string_value(listed ? json_array_get(merge, 0) : merge);
    const char *right = listed ? json_string_value(json_array_get(merge, 1)) : left ? strchr(left, ' ') : NULL;
    if (!left || !right) return ms_fail(error, "merge %d is not a pair of tokens", rank + 1);
    size_t left_bytes = listed ? strlen(left) : (size_t)(right++ - left);
    joined->size_bytes = 0;
    if (!ms_data_append(joined, left, left_bytes, error) || !ms_data_append(joined, right, strlen(right) + 1, error))
        return false;
    int32_t id = id_of(vocabulary, joined->bytes), right_id = id_of(vocabulary, right);
    joined->bytes[left_bytes] = '\0';
    int32_t left_id = id_of(vocabulary, joined->bytes);
    if (id < 0 || left_id < 0 || right_id < 0)
        return ms_fail(error, "merge %d, of \"%.80s\" and \"%.80s\", needs a token that its vocab lacks", rank + 1,
                       joined->bytes, right);
    *ms_bpe_find_merge(bpe, left_id, right_id) = (ms_bpe_merge){ms_bpe_pair(left_id, right_id), rank, id};
    return true;
}

static bool load_merges(ms_bpe *bpe, const json_t *vocabulary, const json_t *merges, ms_error *error) {
    size_t count = json_array_size(merges);
    if (count > MS_BPE_MAX_TOKENS) return ms_fail(error, "it has more merges than the limit of %d", MS_BPE_MAX_TOKENS);
    bpe->merge_mask = table_mask(count);
    bpe->merges = ms_allocate(bpe->merge_mask + 1, sizeof *bpe->merges);
    ms_data_buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = add_merge(bpe, vocabulary, json_array_get(merges, i), (int32_t)i, &joined, error);
    ms_data_release(&joined);
    return ok;
}

bool ms_bpe_load(ms_bpe *bpe, const json_t *model, ms_error *error) {
    json_t *vocabulary = json_object_get(model, "vocab");
    for (int byte = 0; byte < 256; byte++) bpe->byte_ids[byte] = -1;
    if (!check_features(model, error) ||
        !load_vocabulary(bpe, vocabulary, ms_setting_flag(model, "ignore_merges", false), error))
        return false;
    const char *unknown = ms_setting_text(model, "unk_token");
    bpe->unknown = *unknown ? id_of(vocabulary, unknown) : -1;
    bpe->fuse_unknown = ms_setting_flag(model, "fuse_unk", false);
    return load_merges(bpe, vocabulary, json_object_get(model, "merges"), error);
}

void ms_bpe_free(ms_bpe *bpe) {
    free(bpe->tokens);
    free(bpe->merges);
    free(bpe->whole_words);
    ms_data_release(&bpe->spellings);
    *bpe = (ms_bpe){0};
}
