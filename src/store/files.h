/* The files of an index. Their other calls are in store/index.h. */
#ifndef MS_STORE_FILES_H
#define MS_STORE_FILES_H

typedef struct ms_stored_files ms_stored_files;

ms_stored_files *ms_stored_files_new(void) __attribute__((returns_nonnull));
void ms_stored_files_free(ms_stored_files *files);

#endif
