/* The input is a distributed checkpoint's .metadata, then "====", then its one data file, named "data". */
#include "store/dcp.h"
#include "support/input_file.h"
#include "support/read_tensors.h"

#include <string.h>

static char folder[] = "/tmp/moonshard-fuzz-XXXXXX", link_path[sizeof folder + 8];

static void remove_folder(void) {
    unlink(link_path);
    rmdir(folder);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    const uint8_t *split = memmem(bytes, size_bytes, "====", 4);
    size_t metadata_bytes = split ? (size_t)(split - bytes) : size_bytes,
           skipped_bytes = metadata_bytes + (split ? 4 : 0);
    const char *data = fuzz_input_file(bytes + skipped_bytes, size_bytes - skipped_bytes);
    if (!link_path[0]) {
        if (!mkdtemp(folder)) abort();
        snprintf(link_path, sizeof link_path, "%s/data", folder);
        if (symlink(data, link_path) != 0) abort();
        atexit(remove_folder);
    }
    ms_index *index = ms_index_new(folder);
    ms_dcp dcp;
    ms_error error;
    bool ok = ms_dcp_open(&dcp, index, bytes, metadata_bytes, &error);
    for (size_t i = 0; ok && i < dcp.item_count && i < 32; i++) {
        ms_torch_archive archive = {0};
        if (dcp.items[i].place) ms_torch_open(&archive, index, dcp.items[i].place, &error);
        ms_torch_close(&archive);
    }
    ms_dcp_close(&dcp);
    if (ok && ms_index_finish(index, &error)) fuzz_read_tensors(index);
    ms_index_free(index);
    return 0;
}
