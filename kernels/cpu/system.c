#include "kernels/cpu/system.h"

#include "base/file.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool ms_system_read(ms_system_file *file, const char *path_format, ...) {
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);

    /* These files have no size until they are read, so ms_file_read cannot be asked for all of one. */
    ms_file opened = {0};
    ms_error ignored;
    bool present = ms_file_open(&opened, path, MS_FILE_READ, &ignored);
    ssize_t got_bytes = present ? read(opened.descriptor, file->text, sizeof file->text - 1) : 0;
    ms_file_close(&opened);
    file->size_bytes = got_bytes > 0 ? (size_t)got_bytes : 0;
    file->text[file->size_bytes] = '\0';
    return file->size_bytes > 0;
}

const char *ms_system_field(ms_system_file *file, const char *key) {
    char *value = strstr(file->text, key);
    if (!value) return "";
    value += strlen(key);
    value += strspn(value, ": \t");
    value[strcspn(value, "\n")] = '\0';
    return value;
}

/* One group's own limit, in version 2's file or version 1's pair. No limit reads as 0 or less. */
static int group_quota(const char *group) {
    ms_system_file file;
    long quota_us = 0;
    long period_us = 0;
    if (ms_system_read(&file, "/sys/fs/cgroup%s/cpu.max", group)) {
        char *rest = NULL;
        quota_us = strtol(file.text, &rest, 10);
        period_us = strtol(rest, NULL, 10);
    } else if (ms_system_read(&file, "/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us", group)) {
        quota_us = strtol(file.text, NULL, 10);
        ms_system_read(&file, "/sys/fs/cgroup/cpu%s/cpu.cfs_period_us", group);
        period_us = strtol(file.text, NULL, 10);
    }
    return quota_us > 0 && period_us > 0 ? (int)((quota_us + period_us - 1) / period_us) : INT_MAX;
}

int ms_system_core_quota(void) {
    ms_system_file groups;
    ms_system_read(&groups, "/proc/self/cgroup");
    int least = INT_MAX;
    char *position = NULL;
    for (char *line = strtok_r(groups.text, "\n", &position); line; line = strtok_r(NULL, "\n", &position)) {
        char *group = strchr(line, '/');
        if (!group || !(strstr(line, "::") || strstr(line, ":cpu:") || strstr(line, ":cpu,"))) continue;
        /* The limit of every ancestor holds too. */
        for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
            *end = '\0';
            int quota = group_quota(group);
            if (quota < least) least = quota;
        }
    }
    return least;
}
