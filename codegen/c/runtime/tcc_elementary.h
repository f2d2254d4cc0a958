/* Elementary functions of float vectors, within a few units in the last place, with libm's NaNs and infinities.
   The polynomials are minimax fits of relative error. Scalars go through the same code, so that a value which is
   computed twice, in loops of different widths, comes out the same. */
#ifndef TCC_ELEMENTARY_H
#define TCC_ELEMENTARY_H

/* Coefficients from the highest power down. */
#define TCC_POLYNOMIAL(T, x, ...) ({                                                              \
    const float c_[] = {__VA_ARGS__};                                                             \
    T p_ = TCC_SPLAT(T, c_[0]);                                                                   \
    _Pragma("GCC unroll 16")                                                                      \
    for (unsigned n = 1; n < sizeof c_ / sizeof *c_; n++) p_ = tcc_fma_##T(p_, x, TCC_SPLAT(T, c_[n])); \
    p_;                                                                                           \
})
#define TCC_WITHIN(T, limit, x) tcc_below_##T(TCC_SPLAT(T, limit), tcc_above_##T(TCC_SPLAT(T, -(limit)), x))

#define TCC_ELEMENTARY(T, Bits)                                                                                  \
    /* 2^n e^r, with 2^n in two factors so that each is a normal number. What underflows is zeroed apart,        \
       because arithmetic that underflows is slow on some CPUs, and masked softmax is full of it. */             \
    TCC_INLINE T tcc_exp_##T(T x) {                                                                              \
        const Bits kept = ~(x < -104.0f);                                                                        \
        const T rounder = TCC_SPLAT(T, 0x1.8p23f);                                                               \
        x = (T)((Bits)tcc_below_##T(TCC_SPLAT(T, 89.0f), x) & kept);                                             \
        const T rounded = tcc_fma_##T(x, TCC_SPLAT(T, 1.44269504f), rounder), n = rounded - rounder;             \
        const T r = tcc_fma_##T(n, TCC_SPLAT(T, -0x1.7f7d1cp-20f), tcc_fma_##T(n, TCC_SPLAT(T, -0x1.62e4p-1f), x)); \
        const T p = TCC_POLYNOMIAL(T, r, 0.0013901271f, 0.008363161f, 0.041666854f, 0.16666578f, 0.5f, 1, 1);    \
        const Bits biased = (Bits)rounded - ((Bits)rounder - 254), first = biased >> 1;                          \
        return p * (T)(first << 23) * (T)(((biased - first) << 23) & kept);                                      \
    }                                                                                                            \
    /* Zero below 2^-126.5 and infinite above 2^127.5, which is as good wherever the result is added to 1. */    \
    TCC_INLINE T tcc_narrow_exp_##T(T x) {                                                                       \
        const T rounder = TCC_SPLAT(T, 0x1.8p23f + 127);                                                         \
        x = tcc_below_##T(TCC_SPLAT(T, 89.0f), tcc_above_##T(TCC_SPLAT(T, -88.0f), x));                          \
        const T rounded = tcc_fma_##T(x, TCC_SPLAT(T, 1.44269504f), rounder), n = rounded - rounder;             \
        const T r = tcc_fma_##T(n, TCC_SPLAT(T, -0x1.7f7d1cp-20f), tcc_fma_##T(n, TCC_SPLAT(T, -0x1.62e4p-1f), x)); \
        const T p = TCC_POLYNOMIAL(T, r, 0.008290288f, 0.041898128f, 0.16667637f, 0.49999148f, 0.9999997f, 1);   \
        return p * (T)((Bits)rounded << 23);                                                                     \
    }                                                                                                            \
    /* n (high + low) + scale 2 atanh(f / (2 + f)), for x = 2^n (1 + f). */                                      \
    TCC_INLINE T tcc_scaled_log_##T(T x, float scale, float high, float low) {                                   \
        const Bits tiny = x < 0x1p-126f, bits = (Bits)TCC_SELECT(tiny, x * 0x1p24f, x);                          \
        const Bits exponent = (bits - 0x3f3504f3) >> 23;                                                         \
        const T n = TCC_CONVERT(T, exponent - (tiny & 24)), f = (T)(bits - (exponent << 23)) - 1.0f;             \
        const T s = f / (f + 2.0f), z = s * s;                                                                   \
        const T rest = s * tcc_fma_##T(z, TCC_POLYNOMIAL(T, z, 0.29580835f, 0.39988756f, 0.66666687f), -f);      \
        const T small = tcc_fma_##T(f, TCC_SPLAT(T, scale), tcc_fma_##T(n, TCC_SPLAT(T, low), rest * scale));    \
        const T y = tcc_fma_##T(n, TCC_SPLAT(T, high), small);                                                   \
        const T special = TCC_SELECT(x == 0, TCC_SPLAT(T, -INFINITY), (T)((Bits)x | (Bits)(x < 0)));             \
        return TCC_SELECT((x > 0) & (x < INFINITY), y, special);                                                 \
    }                                                                                                            \
    TCC_INLINE T tcc_log_##T(T x) { return tcc_scaled_log_##T(x, 1, 0x1.62e4p-1f, 0x1.7f7d1cp-20f); }            \
    /* Both are exactly 1 in float32 from a little short of where their fits end. */                             \
    TCC_INLINE T tcc_tanh_##T(T x) {                                                                             \
        const Bits flat = tcc_abs_##T(x) > 9.01f;                                                                \
        const T z = x * x;                                                                                       \
        const T p = TCC_POLYNOMIAL(T, z, 1.3318793e-08f, 2.058328e-05f, 0.0034940224f, 0.13379708f, 1);          \
        const T q = TCC_POLYNOMIAL(T, z, 7.761906e-07f, 0.0003283073f, 0.025871027f, 0.46713024f, 1);            \
        return TCC_WITHIN(T, 1, TCC_SELECT(flat, x, x * p / q));                                                 \
    }                                                                                                            \
    TCC_INLINE T tcc_erf_##T(T x) {                                                                              \
        const T z = x * x;                                                                                       \
        const T p = TCC_POLYNOMIAL(T, z, 2.0419354e-06f, 0.00028480825f, 0.0037796698f, 0.052790463f, 0.19078547f, \
                                   1.1283791f);                                                                  \
        const T q = TCC_POLYNOMIAL(T, z, 3.800369e-05f, 0.0011652242f, 0.014997559f, 0.11425816f, 0.50241196f, 1); \
        return TCC_WITHIN(T, 1, TCC_SELECT(z > 15.3f, x, x * p / q));                                            \
    }

#define TCC_AS_SCALAR(function, T) \
    TCC_INLINE float tcc_##function(float x) { return tcc_##function##_##T(TCC_SPLAT(T, x))[0]; }
#define TCC_ELEMENTARY_SCALARS(T) \
    TCC_AS_SCALAR(narrow_exp, T) TCC_AS_SCALAR(exp, T) TCC_AS_SCALAR(log, T) TCC_AS_SCALAR(tanh, T) TCC_AS_SCALAR(erf, T)

#endif
