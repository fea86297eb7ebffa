/* native.low_rank: a reader plus a product of two small tensors. */
#include "shard/low_rank.h"

#include "bind/bind.h"

/* Pushes an fp32 copy of a matrix, or of its transpose. */
static const ms_tensor *push_factor(lua_State *L, int index, bool transpose) {
    const ms_tensor *given = ms_bind_check_tensor(L, index);
    luaL_argcheck(L, given->shape.dims == 2, index, "not a matrix");
    int64_t rows = given->shape.size[0], columns = given->shape.size[1];
    ms_shape shape = {2, {transpose ? columns : rows, transpose ? rows : columns}};
    ms_tensor *copy = ms_bind_push_tensor(L, MS_FP32, &shape);
    int64_t into_strides[MS_MAX_DIMS] = {transpose ? 1 : columns, transpose ? rows : 1},
            from_strides[MS_MAX_DIMS] = {columns, 1};
    ms_copy_strided(copy->data, MS_FP32, into_strides, given->data, given->dtype, from_strides, &given->shape);
    return copy;
}

/* add(reader, b, a, scale, transposed) -> a reader of reader + scale * b a, or of reader + scale * (b a)^T */
static int low_rank_add(lua_State *L) {
    ms_reader *base = ms_bind_check_reader(L, 1);
    float scale = (float)luaL_checknumber(L, 4);
    bool transposed = lua_toboolean(L, 5);
    lua_createtable(L, 3, 0);
    int owners = lua_gettop(L);
    const ms_tensor *left = push_factor(L, transposed ? 3 : 2, transposed);
    const ms_tensor *right = push_factor(L, transposed ? 2 : 3, transposed);
    lua_pushvalue(L, 1);
    for (int i = 3; i > 0; i--) lua_rawseti(L, owners, i);
    ms_shape product = {2, {left->shape.size[0], right->shape.size[1]}};
    luaL_argcheck(L, left->shape.size[1] == right->shape.size[0] && ms_shape_equal(&product, &base->shape), 1,
                  "not the shape of the product");
    ms_low_rank_reader *sum = (ms_low_rank_reader *)ms_bind_push_reader(L, sizeof *sum, owners);
    *sum = (ms_low_rank_reader){.base = base,
                                .left = (const float *)left->data,
                                .right = (const float *)right->data,
                                .rank = left->shape.size[1],
                                .scale = scale};
    ms_low_rank_reader_init(sum);
    return 1;
}

int ms_bind_open_low_rank(lua_State *L) {
    static const luaL_Reg functions[] = {{"add", low_rank_add}, {NULL, NULL}};
    luaL_newlib(L, functions);
    return 1;
}
