/* A model's training state on one rank: one record for each logical parameter.
 *
 * A gradient or slot has no layout of its own: it is as long as its parameter's shard and is reached only through the
 * record. Calls that say "collective" fail on all ranks or none. */
#ifndef MS_STATE_MODEL_H
#define MS_STATE_MODEL_H

#include "shard/layout.h"
#include "state/vault.h"

enum { MS_MAX_SLOTS = 2, MS_ROOT_UNIT = 0 };

typedef struct {
    char *name;
    ms_layout layout;
    int unit;
    /* Elements into the unit's stored shards, and into the gathered unit, where zero rows may follow the slab. */
    int64_t stored_start, gathered_start, padded_rows;
    bool trainable, has_gradient;
    ms_buffer gradient;           /* fp32 sums; there while it is trainable, unless the model is offloaded */
    ms_vault slots[MS_MAX_SLOTS]; /* fp32; there once it has been trainable under this optimizer */
} ms_param;

typedef struct {
    int *params, param_count;
    int64_t stored_count, gathered_count;
    ms_vault weights; /* fp32 masters; in an inference model, the compute copy */
    ms_vault derived; /* the bf16 compute copy of masters; whatever writes them writes it too */
} ms_unit;

/* The kinds of state that are offloaded, each as a whole. */
typedef enum { MS_WEIGHTS, MS_SLOTS } ms_state_kind;

typedef struct {
    ms_dtype precision;
    bool inference, keep_gathered, recompute, native_reduction;
} ms_model_options;

typedef struct {
    uint64_t gathered_bytes, exchanged_bytes, tensor_bytes; /* received from other ranks */
} ms_traffic;

typedef struct {
    ms_mesh mesh;
    ms_device *device; /* NULL once closed */
    ms_model_options options;
    ms_dtype weight_dtype;
    ms_param *params;
    ms_unit *units;
    int param_count, unit_count, slot_count;
    ms_home homes[2]; /* by ms_state_kind */
    ms_traffic traffic;
} ms_model;

static inline int64_t ms_param_count(const ms_param *param) {
    return param->layout.shard.count * param->layout.columns;
}

static inline const ms_vault *ms_unit_compute_copy(const ms_unit *unit) {
    return ms_vault_is_open(&unit->derived) ? &unit->derived : &unit->weights;
}

/* Elements that the parameter takes up in a gathered unit, or in a unit's gradient. */
int64_t ms_param_gathered_count(const ms_param *param);

/* A model is begun, given its parameters, and then allocated, which is collective. Closing is repeatable and local. */
void ms_model_begin(ms_model *model, const ms_mesh *mesh, const ms_model_options *options, int unit_count);
void ms_model_add(ms_model *model, const char *name, const ms_shape *shape, ms_split split, int unit_index,
                  bool trainable);
bool ms_model_allocate(ms_model *model, ms_error *error);
void ms_model_close(ms_model *model);

/* Local: gives each trainable parameter its zeroed slots and, if asked, its gradient; takes gradients from the rest. */
bool ms_model_provide(ms_model *model, bool gradients, ms_error *error);
bool ms_param_provide_slots(ms_model *model, ms_param *param, ms_error *error);
/* Collective: drops all slots, and makes `count` zeroed ones in the given place. */
bool ms_model_set_slots(ms_model *model, int count, ms_place place, const char *folder, ms_error *error);
void ms_model_drop_gradients(ms_model *model);

/* Collective: moves all state of a kind, or none. Memory left on the device is returned to the back end. */
bool ms_model_move(ms_model *model, ms_state_kind kind, ms_place place, const char *folder, ms_error *error);

typedef struct {
    size_t size_bytes[MS_USE_COUNT][MS_ELSEWHERE + 1];
    int mismatches;
    ms_error first; /* describes the first mismatch */
} ms_audit;

/* Local: asks the back end where each vault physically is, and compares place and size with the records. */
void ms_model_audit(const ms_model *model, ms_audit *audit);
/* For tests of the audit: moves a parameter's first slot between device and host, behind its record's back. */
bool ms_model_misplace(ms_model *model, ms_param *param, ms_error *error);

#endif
