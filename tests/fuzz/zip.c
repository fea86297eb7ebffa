/* The input is a torch.save file: its zip directory, its pickle, and every tensor near the top are read. */
#include "store/torch.h"
#include "support/input_file.h"
#include "support/read_tensors.h"

#include <string.h>

static void add_tensors(ms_torch_archive *archive, const ms_pickle_value *value, int depth, int *visits_left,
                        bool *ok) {
    ms_torch_view view;
    ms_error error;
    if (!*ok || !value || value->kind < MS_PICKLE_TUPLE || depth > 8 || --*visits_left < 0) return;
    if (ms_torch_view_of(value, &view))
        *ok = ms_torch_add(archive, &view, &error) != NULL;
    else
        for (uint32_t i = 0; i < value->count; i++) add_tensors(archive, value->items[i], depth + 1, visits_left, ok);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    ms_index *index = ms_index_new("/dev/fd");
    ms_extent place = {.size_bytes = (int64_t)size_bytes};
    ms_torch_archive archive = {0};
    ms_error error;
    int visits_left = 1000;
    bool ok = ms_index_add_file(index, strrchr(fuzz_input_file(bytes, size_bytes), '/') + 1, &place.file, &error) &&
              ms_torch_open(&archive, index, &place, &error);
    if (ok) add_tensors(&archive, archive.pickle.root, 0, &visits_left, &ok);
    ms_torch_close(&archive);
    if (ok && ms_index_finish(index, &error)) fuzz_read_tensors(index);
    ms_index_free(index);
    return 0;
}
