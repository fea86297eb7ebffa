#include "base/planes.h"

#include "base/error.h"

#include <stdlib.h>
#define ZSTD_STATIC_LINKING_ONLY /* for the name of one parameter */
#include <zstd.h>

struct ms_planes {
    ZSTD_CCtx *encoder;
    ZSTD_DCtx *decoder;
    char *planes;
};

ms_planes *ms_planes_new(size_t block_bytes) {
    ms_planes *codec = ms_allocate(1, sizeof *codec);
    *codec = (ms_planes){ZSTD_createCCtx(), ZSTD_createDCtx(), ms_allocate(block_bytes, 1)};
    if (!codec->encoder || !codec->decoder) abort();
    /* Short matches in noise cost more than the literals they replace, so the search is weak and takes long strides.
     * Strides alone would turn off the Huffman coding of literals, which is where the saving is. */
    ZSTD_CCtx_setParameter(codec->encoder, ZSTD_c_targetLength, 256);
    ZSTD_CCtx_setParameter(codec->encoder, ZSTD_c_literalCompressionMode, ZSTD_ps_enable);
    ZSTD_CCtx_setParameter(codec->encoder, ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(codec->encoder, ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(codec->encoder, ZSTD_c_hashLog, 6);
    return codec;
}

void ms_planes_free(ms_planes *codec) {
    if (!codec) return;
    ZSTD_freeCCtx(codec->encoder);
    ZSTD_freeDCtx(codec->decoder);
    free(codec->planes);
    free(codec);
}

/* Inlined with a constant width, so that it is vectorised. */
static inline __attribute__((always_inline)) void transpose_width(char *restrict into, const char *restrict from,
                                                                  size_t count, size_t width, bool split) {
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
#pragma GCC unroll 8
        for (size_t k = 0; k < width; k++)
            into[split ? k * count + i : i * width + k] = from[split ? i * width + k : k * count + i];
    }
}

static inline __attribute__((always_inline)) void transpose(char *into, const char *from, size_t count, size_t width,
                                                            bool split) {
    switch (width) {
    case 2: transpose_width(into, from, count, 2, split); break;
    case 4: transpose_width(into, from, count, 4, split); break;
    case 8: transpose_width(into, from, count, 8, split); break;
    default: transpose_width(into, from, count, 1, split); break;
    }
}

size_t ms_planes_encode(ms_planes *codec, void *into, const void *from, size_t size_bytes, size_t element_bytes) {
    size_t count = size_bytes / element_bytes, used_bytes = 0;
    transpose(codec->planes, from, count, element_bytes, true);
    for (size_t k = 0; k < element_bytes; k++) {
        size_t frame_bytes = ZSTD_compress2(codec->encoder, (char *)into + used_bytes, size_bytes - used_bytes,
                                            codec->planes + k * count, count);
        if (ZSTD_isError(frame_bytes)) return 0;
        used_bytes += frame_bytes;
    }
    return used_bytes < size_bytes ? used_bytes : 0;
}

bool ms_planes_decode(ms_planes *codec, void *into, size_t size_bytes, const void *from, size_t stored_bytes,
                      size_t element_bytes) {
    if (ZSTD_decompressDCtx(codec->decoder, codec->planes, size_bytes, from, stored_bytes) != size_bytes) return false;
    transpose(into, codec->planes, size_bytes / element_bytes, element_bytes, false);
    return true;
}
