/* Text to ids and back. The order is: raw added tokens, normalizing, normalized added tokens, splitting, merging. */
#include "data/settings.h"
#include "data/tokenizer.h"
#include "data/unicode.h"

typedef struct {
    ms_encoder *encoder;
    ms_data_buffer *ids;
} encoding;

typedef bool plain_encoder(encoding *job, ms_span text, ms_error *error);

static bool encode_word(void *context, ms_span word, ms_error *error) {
    encoding *job = context;
    job->encoder->word_count++;
    return ms_bpe_encode(&job->encoder->tokenizer->bpe, &job->encoder->bpe, word, job->ids, error);
}

static bool encode_words(encoding *job, ms_span text, ms_error *error) {
    return ms_splitter_run(&job->encoder->tokenizer->splitter, &job->encoder->splitter, text, encode_word, job, error);
}

static bool encode_around_added(encoding *job, const ms_added_set *set, ms_span text, plain_encoder *encode_plain,
                                ms_error *error) {
    ms_added_search search = {.set = set, .text = text};
    for (;;) {
        ms_span plain;
        int32_t id = ms_added_next(&search, &plain);
        if (!encode_plain(job, plain, error)) return false;
        if (id < 0) return true;
        job->encoder->word_count++;
        if (!ms_data_append(job->ids, &id, sizeof id, error)) return false;
    }
}

static bool encode_normalized(encoding *job, ms_span text, ms_error *error) {
    const ms_tokenizer *tokenizer = job->encoder->tokenizer;
    return ms_normalize(&text, tokenizer->normal_form, &job->encoder->normalized, error) &&
           encode_around_added(job, &tokenizer->normalized_added, text, encode_words, error);
}

bool ms_encode(ms_encoder *encoder, ms_span text, ms_data_buffer *ids, ms_error *error) {
    return ms_data_reserve(ids, 0, error) &&
           encode_around_added(&(encoding){encoder, ids}, &encoder->tokenizer->raw_added, text, encode_normalized,
                               error);
}

void ms_encoder_free(ms_encoder *encoder) {
    ms_data_release(&encoder->normalized);
    ms_splitter_scratch_free(&encoder->splitter);
    ms_bpe_scratch_free(&encoder->bpe);
}

/* Longer than any added token, so that one which lies across a cut is seen whole. */
enum { CONTEXT_BYTES = MS_ADDED_LIMIT_BYTES + 64, MAX_TRIALS = 256 };

/* Whether the text around `cut` gives the same words and ids in two parts as in one. */
static bool try_cut(ms_encoder *encoder, ms_span text, size_t cut, bool *harmless, ms_error *error) {
    size_t start = ms_utf8_align(text, cut > CONTEXT_BYTES ? cut - CONTEXT_BYTES : 0);
    size_t end = ms_utf8_align(text, cut + CONTEXT_BYTES), before = encoder->word_count;
    ms_data_buffer whole = {0}, parts = {0};
    bool ok = ms_encode(encoder, ms_span_part(text, start, end), &whole, error);
    size_t words = encoder->word_count - before;
    ok = ok && ms_encode(encoder, ms_span_part(text, start, cut), &parts, error) &&
         ms_encode(encoder, ms_span_part(text, cut, end), &parts, error);
    *harmless = ok && encoder->word_count - before == 2 * words && whole.size_bytes == parts.size_bytes &&
                memcmp(whole.bytes, parts.bytes, whole.size_bytes) == 0;
    ms_data_release(&whole);
    ms_data_release(&parts);
    return ok;
}

/* Inside a run of letters, digits or spaces, the words can depend on how long the run is, however far away it starts.
 * So the candidates are the ends of runs other than spaces, and a trial catches the rest: contractions, added tokens,
 * prefixed spaces. */
bool ms_encoder_find_cut(ms_encoder *encoder, ms_span text, size_t *cut, ms_error *error) {
    size_t at = ms_utf8_align(text, text.size_bytes > CONTEXT_BYTES ? text.size_bytes - CONTEXT_BYTES : 0), next = at;
    ms_char_kind after = at ? ms_char_kind_of(ms_utf8_next(text, &next)) : MS_CHAR_SPACE;
    for (int trials = 0; at > 0 && trials < MAX_TRIALS;) {
        *cut = at;
        ms_char_kind before = ms_char_kind_of(ms_utf8_previous(text, &at));
        bool candidate = before != after && before != MS_CHAR_SPACE, harmless = false;
        if (candidate && !try_cut(encoder, text, *cut, &harmless, error)) return false;
        if (harmless) return true;
        trials += candidate;
        after = before;
    }
    *cut = 0;
    return true;
}

bool ms_decode(const ms_tokenizer *tokenizer, const int32_t *ids, size_t count, bool skip_special, ms_data_buffer *text,
               ms_error *error) {
    ms_data_buffer bytes = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        if (ids[i] < 0 || ids[i] >= tokenizer->size) continue;
        const json_t *added = tokenizer->added_by_id[ids[i]];
        if (skip_special && ms_setting_flag(added, "special", false)) continue;
        const char *content = ms_setting_text(added, "content");
        ms_span spelling = ids[i] < tokenizer->bpe.size ? ms_bpe_spelling(&tokenizer->bpe, ids[i]) : (ms_span){0};
        if (spelling.size_bytes == 0) spelling = (ms_span){content, strlen(content)};
        ok = ms_data_append(&bytes, spelling.bytes, spelling.size_bytes, error);
    }
    ok = ok && ms_utf8_append_mended(text, ms_data_span(&bytes), error);
    ms_data_release(&bytes);
    return ok;
}
