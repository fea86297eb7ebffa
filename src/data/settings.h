/* Reading the members of tokenizer.json's objects, any of which may be absent or null. */
#ifndef MS_DATA_SETTINGS_H
#define MS_DATA_SETTINGS_H

#include <jansson.h>
#include <stdbool.h>
#include <string.h>

/* NULL for null too. */
static inline const json_t *ms_setting(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* "" unless it is a string. */
static inline const char *ms_setting_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline bool ms_setting_is(const json_t *object, const char *key, const char *text) {
    return strcmp(ms_setting_text(object, key), text) == 0;
}

static inline bool ms_setting_flag(const json_t *object, const char *key, bool otherwise) {
    const json_t *value = json_object_get(object, key);
    return json_is_boolean(value) ? json_is_true(value) : otherwise;
}

#endif
