#include "suite.h"

typedef struct {
    int64_t count, columns, first_row, table_rows;
} shape;

static const shape shapes[] = {{0, 4, 0, 3},  {5, 0, 0, 3},   {5, 3, 2, 0},
                               {1, 1, 0, 20}, {41, 33, 6, 9}, {67, 1061, 0, 20}};
enum { VOCABULARY = 20 };

static array random_ids(int64_t count) {
    array ids = filled(MS_INT32, count, 0);
    for (int64_t i = 0; i < count; i++) ids.value[i] = floor((draw() + 1) / 2 * VOCABULARY);
    send(ids);
    return ids;
}

/* The row of this rank's table, or -1. */
static int64_t local_row(shape size, double id) {
    int64_t row = (int64_t)id - size.first_row;
    return row >= 0 && row < size.table_rows ? row : -1;
}

void test_embedding(void) {
    for (const shape *size = shapes; size < shapes + COUNT_OF(shapes); size++) {
        begin("embedding of %ld x %ld", size->count, size->columns);
        array table = noise(suite.dtype, size->table_rows * size->columns, 1.0);
        array values = output(suite.dtype, size->count * size->columns, false);
        array ids = random_ids(size->count);
        for (piece p = {0}; next_piece(&p, size->count);) {
            ms_embedding_args args = {suite.dtype,
                                      p.count,
                                      size->columns,
                                      size->first_row,
                                      size->table_rows,
                                      table.data,
                                      at(values, p.start * size->columns),
                                      at(ids, p.start),
                                      NULL};
            suite.backend->embedding(suite.backend, &args);
        }
        for (int64_t i = 0; i < values.count; i++) {
            int64_t row = local_row(*size, ids.value[i / size->columns]);
            values.value[i] = row < 0 ? 0.0 : table.value[row * size->columns + i % size->columns];
        }
        expect_exactly("values", values);
    }
}

void test_embedding_backward(void) {
    for (const shape *size = shapes; size < shapes + COUNT_OF(shapes); size++) {
        begin("embedding_backward of %ld x %ld", size->count, size->columns);
        array table = noise(suite.dtype, size->table_rows * size->columns, 1.0);
        array values = noise(suite.dtype, size->count * size->columns, 1.0);
        array ids = random_ids(size->count);
        array order = filled(MS_INT32, size->count, 0);
        int64_t listed = 0;
        for (int id = 0; id < VOCABULARY; id++) {
            for (int64_t i = 0; i < size->count; i++) {
                if (ids.value[i] == id) order.value[listed++] = (double)i;
            }
        }
        send(order);
        ms_embedding_args args = {suite.dtype, size->count, size->columns, size->first_row, size->table_rows,
                                  table.data,  values.data, ids.data,      order.data};
        suite.backend->embedding_backward(suite.backend, &args);
        for (int64_t i = 0; i < values.count; i++) {
            int64_t row = local_row(*size, ids.value[i / size->columns]);
            if (row >= 0) table.value[row * size->columns + i % size->columns] += values.value[i];
        }
        expect("table", table, 1e-6);
    }
}
