/* Python's pickle format, protocols 2 to 5, read as data. Nothing is ever called: where a pickle asks for a call, the
 * reader records what was asked. Values may be shared and may form cycles, so a walk must remember where it has been
 * or go only to a fixed depth. */
#ifndef MS_STORE_PICKLE_H
#define MS_STORE_PICKLE_H

#include "base/box.h"
#include "base/error.h"

enum {
    MS_PICKLE_MAX_BYTES = 1 << 30,
    MS_PICKLE_MAX_VALUES = 1 << 28, /* a distributed checkpoint has about 45 for each chunk */
    MS_PICKLE_MAX_DEPTH = 200,      /* of a first-visit walk from the root, items in order */
};

typedef enum {
    MS_PICKLE_NONE,
    MS_PICKLE_BOOLEAN,
    MS_PICKLE_INTEGER,
    MS_PICKLE_FLOAT,
    /* These have `count` bytes of `text`, with no NUL after them. */
    MS_PICKLE_STRING,
    MS_PICKLE_BYTES,
    MS_PICKLE_BYTEARRAY,
    MS_PICKLE_BIG_INTEGER, /* two's complement, low byte first */
    /* These have `count` `items`. */
    MS_PICKLE_TUPLE,
    MS_PICKLE_LIST,
    MS_PICKLE_SET,
    MS_PICKLE_FROZENSET,
    MS_PICKLE_DICT,       /* key, value, key, value... */
    MS_PICKLE_GLOBAL,     /* module and name, both strings */
    MS_PICKLE_PERSISTENT, /* the id of something kept outside the pickle */
    MS_PICKLE_CALL,       /* callable(*arguments); items as below */
    MS_PICKLE_NEW,        /* callable.__new__(callable, *arguments, **keywords); items as below */
} ms_pickle_kind;

/* The items of a call or a new object. Arguments are a tuple; those after them may be NULL. */
enum {
    MS_PICKLE_CALLABLE,
    MS_PICKLE_ARGUMENTS,
    MS_PICKLE_KEYWORDS,
    MS_PICKLE_APPENDED, /* a list */
    MS_PICKLE_ASSIGNED, /* a dict */
    MS_PICKLE_STATE,
    MS_PICKLE_OBJECT_ITEMS
};

typedef struct ms_pickle_value ms_pickle_value;
struct ms_pickle_value {
    uint8_t kind;
    uint8_t room_log2; /* for the reader: a growing container has room for 2^this items */
    bool visited;      /* for the reader */
    bool shared;       /* it may be reached in more than one way */
    uint32_t count;
    union {
        int64_t integer; /* a boolean too */
        double number;
        const char *text;
        ms_pickle_value **items;
    };
};

/* Zeroed means empty. */
typedef struct {
    const ms_pickle_value *root;
    struct ms_pickle_block *blocks;
} ms_pickle;

/* The values point into `bytes`, which must outlive them. Free the pickle after a failure too. */
bool ms_pickle_read(ms_pickle *pickle, const void *bytes, size_t size_bytes, ms_error *error);
void ms_pickle_free(ms_pickle *pickle);

/* Looking into values. Each takes NULL, or a value of the wrong kind, and answers NULL or false. */
static inline bool ms_pickle_is(const ms_pickle_value *value, ms_pickle_kind kind) {
    return value && value->kind == kind;
}
bool ms_pickle_is_string(const ms_pickle_value *value, const char *text);
bool ms_pickle_is_global(const ms_pickle_value *value, const char *module, const char *name);
/* The name, without its module, of what made an object. */
const ms_pickle_value *ms_pickle_class_name(const ms_pickle_value *object);
const ms_pickle_value *ms_pickle_argument(const ms_pickle_value *object, uint32_t index);
/* An attribute from among the first few in an object's state. */
const ms_pickle_value *ms_pickle_attribute(const ms_pickle_value *object, const char *name);
/* A whole number from 0. */
bool ms_pickle_size(const ms_pickle_value *value, int64_t *size);
/* A tuple, list or torch.Size of at most MS_MAX_DIMS sizes. */
bool ms_pickle_sizes(const ms_pickle_value *value, int *count, int64_t sizes[MS_MAX_DIMS]);

#endif
