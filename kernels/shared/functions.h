/* Transcendental functions. A GPU has its own; on the CPU they are branch-free so that loops over them vectorise. The
 * coefficients are minimax fits of the relative error. */
#ifndef MS_KERNELS_FUNCTIONS_H
#define MS_KERNELS_FUNCTIONS_H

#include "kernels/shared/number.h"

#include <math.h>

/* a b + c, rounded once wherever the instruction set can do that. */
MS_INLINE float ms_multiply_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

/* Within 2 ulp. On the CPU, results too small to be normal numbers are 0. */
MS_INLINE float ms_exp(float x) {
#ifdef __CUDA_ARCH__
    return expf(x);
#else
    /* x = whole ln 2 + rest. Adding 1.5 * 2^23 rounds, and leaves `whole` in the low bits. */
    float shifted = ms_multiply_add(x, 1.44269504F, 12582912.0F);
    float whole = shifted - 12582912.0F;
    float rest = ms_multiply_add(whole, -1.42860682e-6F, ms_multiply_add(whole, -0.693145751953125F, x));
    float series = 0.0013901284F;
    series = ms_multiply_add(series, rest, 0.00836321416F);
    series = ms_multiply_add(series, rest, 0.0416668546F);
    series = ms_multiply_add(series, rest, 0.166665769F);
    series = ms_multiply_add(series, rest, 0.499999995F);
    float near_one = ms_multiply_add(series, rest * rest, rest) + 1.0F;
    float result = ms_float_from_bits(ms_float_bits(near_one) + (ms_float_bits(shifted) << 23));
    result = x < -87.33F ? 0.0F : result;
    return x <= 88.72283F ? result : x * INFINITY;
#endif
}

MS_INLINE float ms_sigmoid(float x) { return 1.0F / (1.0F + ms_exp(-x)); }

/* (1 + erf(x / sqrt 2)) / 2, without that form's cancellation for negative x. */
MS_INLINE float ms_normal_distribution(float x) {
#ifdef __CUDA_ARCH__
    return 0.5F * erfcf(-0.707106781F * x);
#else
    float t = 1.0F / ms_multiply_add(fabsf(x), 0.25F, 1.0F);
    float centred = t - 0.5F;
    float series = 0.0262980284F;
    series = ms_multiply_add(series, centred, -0.0504562939F);
    series = ms_multiply_add(series, centred, -0.0585833034F);
    series = ms_multiply_add(series, centred, 0.0604574234F);
    series = ms_multiply_add(series, centred, 0.241745139F);
    series = ms_multiply_add(series, centred, 0.373034754F);
    series = ms_multiply_add(series, centred, 0.387134393F);
    series = ms_multiply_add(series, centred, 0.303948403F);
    series = ms_multiply_add(series, centred, 0.188821292F);
    float tail = series * t * ms_exp(-0.5F * x * x);
    return x < 0.0F ? tail : 1.0F - tail;
#endif
}

#endif
