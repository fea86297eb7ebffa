/* Generation. Every unit is gathered once, so data-parallel ranks then generate their own sequences without meeting. */
#ifndef MS_GRAPH_GENERATION_H
#define MS_GRAPH_GENERATION_H

#include "graph/op.h"

typedef struct {
    ms_pass pass;
    ms_error error;
} ms_generation;

typedef struct {
    double temperature; /* 0 takes the likeliest token */
    double top_p;
    double uniform; /* this draw's random number, from 0 to below 1 */
    /* The token, and its log-probability under the model itself: at temperature 1, and with no cut. */
    int32_t token;
    double logprob;
} ms_draw;

/* Collective. Each failure here is this rank's alone, and is in generation->error. */
bool ms_generation_begin(ms_generation *generation, ms_model *model);
/* Local and repeatable. */
void ms_generation_end(ms_generation *generation);
/* Empties the key-value caches, for sequences of up to `capacity` tokens. */
void ms_generation_reset(ms_generation *generation, int64_t capacity);
/* Runs a graph, and makes one draw for each row of its logits if it has any. Collective over the tensor axis. */
bool ms_generation_step(ms_generation *generation, ms_graph *graph, ms_draw *draws);

#endif
