/* The directory of a zip archive, zip64 too. Zip libraries do not tell where a member's bytes lie, and that is what an
 * index needs. The archive is the content of an extent, so it may be part of a file or inside a zstd stream. */
#ifndef MS_STORE_ZIP_H
#define MS_STORE_ZIP_H

#include "store/index.h"

enum { MS_ZIP_MAX_DIRECTORY_BYTES = 256 << 20 };

typedef struct {
    const char *name; /* without the archive's top folder, and with no NUL after it */
    size_t name_bytes;
    int64_t header_offset_bytes, size_bytes;
    uint32_t crc32;
    bool plain;       /* neither compressed nor encrypted */
    ms_extent *added; /* for the caller */
} ms_zip_member;

/* Zeroed means empty. */
typedef struct {
    ms_index *index;
    ms_extent place;
    unsigned char *directory;
    ms_zip_member *members; /* sorted by name */
    size_t member_count;
} ms_zip;

/* Close it after a failure too. */
bool ms_zip_open(ms_zip *zip, ms_index *index, const ms_extent *place, ms_error *error);
void ms_zip_close(ms_zip *zip);
ms_zip_member *ms_zip_find(const ms_zip *zip, const char *name, size_t name_bytes);
/* Where the member's bytes are. A CRC of 0 counts as none, because torch.save can be told to leave it out. */
bool ms_zip_extent(const ms_zip *zip, const ms_zip_member *member, ms_extent *extent, ms_error *error);
/* The member's bytes, checked against its CRC, for the caller to free (after a failure too). */
bool ms_zip_read(const ms_zip *zip, const ms_zip_member *member, int64_t limit_bytes, char **bytes, ms_error *error);

#endif
