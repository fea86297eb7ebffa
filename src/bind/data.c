/* native.data: token files, the shuffle, and lines of text. Positions count from 0. */
#include "base/mapping.h"
#include "base/progress.h"
#include "bind/bind.h"
#include "data/npy.h"
#include "data/shuffle.h"
#include "data/text.h"

#include <inttypes.h>
#include <stdio.h>

#define TOKENS "moonshard.data.tokens"
#define WRITER "moonshard.data.writer"
#define LINES "moonshard.data.lines"
enum { MASKED = -100, BLOCK = 512 };

typedef struct {
    ms_mapping mapping;
    ms_npy array;
} token_file;

typedef struct {
    ms_text_reader reader;
    ms_data_buffer part;
} line_file;

static int push_hash(lua_State *L, uint64_t hash) {
    char digits[17];
    snprintf(digits, sizeof digits, "%016" PRIx64, hash);
    lua_pushstring(L, digits);
    return 1;
}

static int tokens_close(lua_State *L) {
    token_file *file = luaL_checkudata(L, 1, TOKENS);
    ms_mapping_close(&file->mapping);
    file->array = (ms_npy){0};
    return 0;
}

/* open(path) -> a token file, and the count of its values */
static int data_open(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    token_file *file = ms_bind_push_object(L, TOKENS, sizeof *file);
    ms_error error;
    ms_bind_check(L, ms_mapping_open(&file->mapping, path, &error), &error);
    if (!ms_npy_parse(&file->array, file->mapping.bytes, file->mapping.size_bytes, &error))
        ms_bind_raise(L, "cannot read tokens from %s: %s", path, error.message);
    lua_pushinteger(L, file->array.count);
    return 2;
}

static const ms_npy *check_array(lua_State *L) { return &((token_file *)luaL_checkudata(L, 1, TOKENS))->array; }

static int tokens_fingerprint(lua_State *L) { return push_hash(L, ms_npy_fingerprint(check_array(L))); }

/* file:at(position) */
static int tokens_at(lua_State *L) {
    const ms_npy *array = check_array(L);
    int64_t position = luaL_checkinteger(L, 2), value;
    luaL_argcheck(L, position >= 0 && position < array->count, 2, "outside the file");
    ms_npy_read(array, position, 1, &value);
    lua_pushinteger(L, value);
    return 1;
}

typedef struct {
    int64_t first, count; /* of the values: one more than the row has inputs */
    int64_t vocabulary;
    bool marked; /* a value of -1 - id is a token that is no target */
} row;

/* Returns the position of the first value that is no token, or -1. */
static int64_t read_row(const ms_npy *array, const row *from, int32_t *tokens, int32_t *targets) {
    int64_t values[BLOCK];
    for (int64_t i = 0; i < from->count; i++) {
        if (i % BLOCK == 0) ms_npy_read(array, from->first + i, ms_min(BLOCK, from->count - i), values);
        int64_t value = values[i % BLOCK], id = from->marked && value < 0 ? -1 - value : value;
        if (id < 0 || id >= from->vocabulary) return from->first + i;
        if (i + 1 < from->count) tokens[i] = (int32_t)id;
        if (i > 0) targets[i - 1] = value < 0 ? MASKED : (int32_t)id;
    }
    return -1;
}

static int64_t integer_at(lua_State *L, int list, int64_t index) {
    lua_rawgeti(L, list, index);
    int64_t value = lua_tointeger(L, -1);
    lua_pop(L, 1);
    return value;
}

/* file:rows(firsts, counts, length, vocabulary, marked) -> tokens, targets; or nil, the position of a bad token.
 * Short rows are filled up with token 0 and masked targets. */
static int tokens_rows(lua_State *L) {
    const ms_npy *array = check_array(L);
    luaL_checktype(L, 2, LUA_TTABLE);
    luaL_checktype(L, 3, LUA_TTABLE);
    int64_t rows = (int64_t)lua_rawlen(L, 2), length = luaL_checkinteger(L, 4);
    row from = {.vocabulary = ms_min(luaL_checkinteger(L, 5), (int64_t)INT32_MAX + 1), .marked = lua_toboolean(L, 6)};
    ms_shape shape = {2, {rows, length}};
    luaL_argcheck(L, ms_shape_valid(&shape), 4, "out of range");
    int32_t *tokens = (int32_t *)ms_bind_push_tensor(L, MS_INT32, &shape)->data;
    int32_t *targets = (int32_t *)ms_bind_push_tensor(L, MS_INT32, &shape)->data;
    for (int64_t i = 0; i < rows * length; i++) targets[i] = MASKED;
    for (int64_t i = 0; i < rows; i++, ms_progress()) {
        from.first = integer_at(L, 2, i + 1);
        from.count = integer_at(L, 3, i + 1);
        if (from.first < 0 || from.count < 0 || from.count > length + 1 || from.first > array->count - from.count)
            ms_bind_raise(L, "a sample lies outside its token file");
        int64_t bad = read_row(array, &from, tokens + i * length, targets + i * length);
        if (bad < 0) continue;
        lua_pushnil(L);
        lua_pushinteger(L, bad);
        break;
    }
    return 2;
}

static int writer_close(lua_State *L) {
    ms_file_close(&((ms_npy_writer *)luaL_checkudata(L, 1, WRITER))->file);
    return 0;
}

static ms_npy_writer *check_writer(lua_State *L) {
    ms_npy_writer *writer = luaL_checkudata(L, 1, WRITER);
    luaL_argcheck(L, writer->file.path, 1, "closed");
    return writer;
}

/* create(path, dtype) -> a writer of a .npy file */
static int data_create(lua_State *L) {
    const char *path = luaL_checkstring(L, 1);
    ms_dtype dtype = ms_bind_check_dtype(L, 2);
    ms_error error;
    ms_bind_check(L, ms_npy_create(ms_bind_push_object(L, WRITER, sizeof(ms_npy_writer)), path, dtype, &error), &error);
    return 1;
}

/* writer:append(list_of_integers) */
static int writer_append(lua_State *L) {
    ms_npy_writer *writer = check_writer(L);
    luaL_checktype(L, 2, LUA_TTABLE);
    size_t count = lua_rawlen(L, 2);
    int64_t *values = lua_newuserdatauv(L, count * sizeof *values, 0);
    for (size_t i = 0; i < count; i++) values[i] = integer_at(L, 2, (int64_t)i + 1);
    ms_error error;
    ms_bind_check(L, ms_npy_append(writer, values, MS_INT64, count, &error), &error);
    return 0;
}

static int writer_finish(lua_State *L) {
    ms_error error;
    ms_bind_check(L, ms_npy_finish(check_writer(L), &error), &error);
    return 0;
}

static int lines_close(lua_State *L) {
    line_file *file = luaL_checkudata(L, 1, LINES);
    ms_text_close(&file->reader);
    ms_data_release(&file->part);
    return 0;
}

/* lines(path, verb) -> a reader; the verb starts its progress lines */
static int data_lines(lua_State *L) {
    const char *path = luaL_checkstring(L, 1), *verb = luaL_checkstring(L, 2);
    line_file *file = ms_bind_push_object(L, LINES, sizeof *file);
    ms_error error;
    ms_bind_check(L, ms_text_open(&file->reader, path, verb, 1 << 18, &error), &error);
    return 1;
}

/* reader:take() -> some whole lines, each with its newline; or nothing at the end */
static int lines_take(lua_State *L) {
    line_file *file = luaL_checkudata(L, 1, LINES);
    luaL_argcheck(L, file->reader.file.path, 1, "closed");
    ms_error error;
    ms_bind_check(L, ms_text_take_lines(&file->reader, &file->part, &error), &error);
    lua_pushlstring(L, file->part.bytes, file->part.size_bytes);
    return file->part.size_bytes > 0;
}

/* hash(path, limit_bytes?) -> 16 hexadecimal digits */
static int data_hash(lua_State *L) {
    uint64_t hash;
    ms_error error;
    ms_bind_check(L, ms_text_hash(luaL_checkstring(L, 1), luaL_optinteger(L, 2, INT64_MAX), &hash, &error), &error);
    return push_hash(L, hash);
}

/* decode(text) -> the JSON value; or nil, and what is wrong. Users' files hold integers above 64 bits, such as
 * transformers' model_max_length; where there is one, all numbers become floats. */
static int data_decode(lua_State *L) {
    size_t size_bytes, flags = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    const char *text = luaL_checklstring(L, 1, &size_bytes);
    json_error_t problem;
    json_t *json = json_loadb(text, size_bytes, flags, &problem);
    if (!json) json = json_loadb(text, size_bytes, flags | JSON_DECODE_INT_AS_REAL, &problem);
    if (json) {
        ms_bind_push_json(L, json, false);
        json_decref(json);
        return 1;
    }
    lua_pushnil(L);
    lua_pushstring(L, problem.text);
    return 2;
}

/* shuffle(place, count, key) */
static int data_shuffle(lua_State *L) {
    int64_t place = luaL_checkinteger(L, 1), count = luaL_checkinteger(L, 2);
    luaL_argcheck(L, place >= 0 && place < count, 1, "out of range");
    lua_pushinteger(L, ms_shuffle(place, count, (uint64_t)luaL_checkinteger(L, 3)));
    return 1;
}

/* progress(): tells the watchdog that this rank is not stuck */
static int data_progress(lua_State *L) {
    (void)L;
    ms_progress();
    return 0;
}

int ms_bind_open_data(lua_State *L) {
    static const luaL_Reg functions[] = {
        {"open", data_open},     {"create", data_create},   {"lines", data_lines},       {"hash", data_hash},
        {"decode", data_decode}, {"shuffle", data_shuffle}, {"progress", data_progress}, {NULL, NULL}};
    static const luaL_Reg tokens[] = {
        {"fingerprint", tokens_fingerprint}, {"at", tokens_at}, {"rows", tokens_rows}, {NULL, NULL}};
    static const luaL_Reg writer[] = {{"append", writer_append}, {"finish", writer_finish}, {NULL, NULL}};
    static const luaL_Reg lines[] = {{"take", lines_take}, {NULL, NULL}};
    ms_bind_type(L, TOKENS, tokens, tokens_close);
    ms_bind_type(L, WRITER, writer, writer_close);
    ms_bind_type(L, LINES, lines, lines_close);
    luaL_newlib(L, functions);
    return 1;
}
