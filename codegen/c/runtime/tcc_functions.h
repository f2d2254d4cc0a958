/* The less common functions of float vectors, on the terms of tcc_elementary.h. Only a module that calls one includes
   this. Arguments that are rare and would need a method of their own go to libm, one lane at a time. */
#ifndef TCC_FUNCTIONS_H
#define TCC_FUNCTIONS_H

#define TCC_UNLESS(rare, value, from_libm) ({                                                \
    __auto_type y_ = (value);                                                                \
    const __auto_type rare_ = (rare);                                                        \
    if (__builtin_expect(TCC_ANY(rare_), 0)) {                                               \
        __auto_type mended_ = y_;                                                            \
        for (int l = 0; l < TCC_LANES(y_); l++) if (rare_[l]) mended_[l] = (from_libm);      \
        y_ = mended_;                                                                        \
    }                                                                                        \
    y_;                                                                                      \
})
#define TCC_SIGNED_AS(T, Bits, x, magnitude) ((T)((Bits)(magnitude) ^ ((Bits)(x) & INT32_MIN)))

#define TCC_FUNCTIONS(T, Bits)                                                                                    \
    TCC_INLINE T tcc_log2_##T(T x) { return tcc_scaled_log_##T(x, 1.44269504f, 1, 0); }                           \
    TCC_INLINE T tcc_log10_##T(T x) { return tcc_scaled_log_##T(x, 0.434294482f, 0x1.344p-2f, 4.605039e-06f); }   \
    /* The second term restores what rounding 1 + x lost. */                                                      \
    TCC_INLINE T tcc_log1p_##T(T x) {                                                                             \
        const T u = x + 1.0f, lost = (T)((Bits)((x - (u - 1.0f)) / u) & (u > 0) & (u < 1e30f));                   \
        return TCC_SELECT(u == 1, x, tcc_log_##T(u) + lost);                                                      \
    }                                                                                                             \
    TCC_INLINE T tcc_expm1_##T(T x) {                                                                             \
        const T p = TCC_POLYNOMIAL(T, x, 0.00019849803f, 0.0013996179f, 0.008333579f, 0.04166536f, 0.16666664f,   \
                                   0.50000006f, 1);                                                               \
        return TCC_SELECT(tcc_abs_##T(x) < 0.5f, x * p, tcc_exp_##T(x) - 1.0f);                                   \
    }                                                                                                             \
    TCC_INLINE T tcc_sinh_##T(T x) {                                                                              \
        const T a = tcc_abs_##T(x), e = tcc_exp_##T(a), far = TCC_SIGNED_AS(T, Bits, x, e * 0.5f - 0.5f / e);     \
        const T near = x * TCC_POLYNOMIAL(T, x * x, 0.00020372198f, 0.008330284f, 0.16666716f, 1);                \
        return TCC_UNLESS(a > 88.0f, TCC_SELECT(a < 1, near, far), sinhf(x[l]));                                  \
    }                                                                                                             \
    TCC_INLINE T tcc_cosh_##T(T x) {                                                                              \
        const T a = tcc_abs_##T(x), e = tcc_exp_##T(a);                                                           \
        return TCC_UNLESS(a > 88.0f, e * 0.5f + 0.5f / e, coshf(x[l]));                                           \
    }                                                                                                             \
    TCC_INLINE T tcc_asinh_##T(T x) {                                                                             \
        const T a = tcc_abs_##T(x), z = a * a, y = tcc_log1p_##T(a + z / (1.0f + tcc_sqrt_##T(1.0f + z)));        \
        return TCC_UNLESS(a > 1e18f, TCC_SIGNED_AS(T, Bits, x, y), asinhf(x[l]));                                 \
    }                                                                                                             \
    TCC_INLINE T tcc_acosh_##T(T x) {                                                                             \
        const T t = x - 1.0f, y = tcc_log1p_##T(t + tcc_sqrt_##T(t * (t + 2.0f)));                                \
        return TCC_UNLESS(x > 1e18f, (T)((Bits)y | (x < 1)), acoshf(x[l]));                                       \
    }                                                                                                             \
    TCC_INLINE T tcc_atanh_##T(T x) {                                                                             \
        const T a = tcc_abs_##T(x);                                                                               \
        return TCC_SIGNED_AS(T, Bits, x, tcc_log1p_##T((a + a) / (1.0f - a)) * 0.5f);                             \
    }                                                                                                             \
    /* sin(x + turns π/2). π/2 is in pieces of 12 bits, whose multiples are exact without a fused multiply. */    \
    TCC_INLINE T tcc_turned_sin_##T(T x, int turns) {                                                             \
        const T rounded = x * 0.636619772f + 0x1.8p23f, n = rounded - 0x1.8p23f;                                  \
        const float pieces[] = {-0x1.92p+0f, -0x1.fb4p-12f, -0x1.444p-24f, -0x1.68c234p-39f};                     \
        _Pragma("GCC unroll 4")                                                                                   \
        for (int piece = 0; piece < 4; piece++) x = tcc_fma_##T(n, TCC_SPLAT(T, pieces[piece]), x);               \
        const T z = x * x, sine = x * TCC_POLYNOMIAL(T, z, -0.00019503066f, 0.008332071f, -0.16666654f, 1);       \
        const T cosine = TCC_POLYNOMIAL(T, z, 2.4367699e-05f, -0.001388651f, 0.041666616f, -0.5f, 1);             \
        const Bits quadrant = (Bits)rounded + turns;                                                              \
        return TCC_SIGNED_AS(T, Bits, quadrant << 30, TCC_SELECT((quadrant & 1) == 0, sine, cosine));             \
    }                                                                                                             \
    TCC_INLINE Bits tcc_is_far_##T(T x) { return tcc_abs_##T(x) > (TCC_FUSES ? 0x1p17f : 0x1p12f); }              \
    TCC_INLINE T tcc_sin_##T(T x) { return TCC_UNLESS(tcc_is_far_##T(x), tcc_turned_sin_##T(x, 0), sinf(x[l])); } \
    TCC_INLINE T tcc_cos_##T(T x) { return TCC_UNLESS(tcc_is_far_##T(x), tcc_turned_sin_##T(x, 1), cosf(x[l])); } \
    TCC_INLINE T tcc_tan_##T(T x) {                                                                               \
        const T y = tcc_turned_sin_##T(x, 0) / tcc_turned_sin_##T(x, 1);                                          \
        return TCC_UNLESS(tcc_abs_##T(x) > 0x1p12f, y, tanf(x[l]));                                               \
    }                                                                                                             \
    /* asin x up to a half, and beyond that acos |x| with the sign of x. */                                       \
    TCC_INLINE T tcc_small_angle_##T(T x, Bits steep) {                                                           \
        const T z = TCC_SELECT(steep, 0.5f - tcc_abs_##T(x) * 0.5f, x * x);                                       \
        const T p = TCC_POLYNOMIAL(T, z, 0.042166248f, 0.024179548f, 0.04547037f, 0.074952975f, 0.16666752f, 1);  \
        return TCC_SELECT(steep, TCC_SIGNED_AS(T, Bits, x, tcc_sqrt_##T(z) * 2.0f), x) * p;                       \
    }                                                                                                             \
    TCC_INLINE T tcc_asin_##T(T x) {                                                                              \
        const Bits steep = tcc_abs_##T(x) > 0.5f;                                                                 \
        const T t = tcc_small_angle_##T(x, steep);                                                                \
        return TCC_SELECT(steep, TCC_SIGNED_AS(T, Bits, x, TCC_SPLAT(T, 1.57079637f)) - t, t);                    \
    }                                                                                                             \
    TCC_INLINE T tcc_acos_##T(T x) {                                                                              \
        const Bits steep = tcc_abs_##T(x) > 0.5f;                                                                 \
        const T t = tcc_small_angle_##T(x, steep);                                                                \
        return TCC_SELECT(steep, t + (T)((Bits)TCC_SPLAT(T, 3.14159274f) & (x < 0)), 1.57079637f - t);            \
    }                                                                                                             \
    TCC_INLINE T tcc_first_quadrant_##T(T y, T x) {                                                               \
        const Bits steep = y > x;                                                                                 \
        const T r = TCC_SELECT(steep, x, y) / TCC_SELECT(steep, y, x), z = r * r;                                 \
        const T t = r * TCC_POLYNOMIAL(T, z, 0.0029205636f, -0.016367415f, 0.04321103f, -0.07552145f,             \
                                       0.106659725f, -0.14211047f, 0.19993772f, -0.33333153f, 1);                 \
        return TCC_SELECT(steep, 1.57079637f - t, t);                                                             \
    }                                                                                                             \
    TCC_INLINE T tcc_atan_##T(T x) {                                                                              \
        return TCC_SIGNED_AS(T, Bits, x, tcc_first_quadrant_##T(tcc_abs_##T(x), TCC_SPLAT(T, 1)));                \
    }                                                                                                             \
    TCC_INLINE T tcc_atan2_##T(T y, T x) {                                                                        \
        const T t = tcc_first_quadrant_##T(tcc_abs_##T(y), tcc_abs_##T(x));                                       \
        const T angle = TCC_SIGNED_AS(T, Bits, y, TCC_SELECT((Bits)x < 0, 3.14159274f - t, t));                   \
        return TCC_UNLESS(t != t, angle, atan2f(y[l], x[l]));                                                     \
    }                                                                                                             \
    TCC_INLINE T tcc_hypot_##T(T a, T b) {                                                                        \
        const T z = tcc_fma_##T(a, a, b * b);                                                                     \
        return TCC_UNLESS(~((z > 1e-30f) & (z < INFINITY)) & ((a != 0) | (b != 0)), tcc_sqrt_##T(z),              \
                          hypotf(a[l], b[l]));                                                                    \
    }                                                                                                             \
    /* Exact with a fused multiply: the rounded quotient is right, or one too large. */                           \
    TCC_INLINE T tcc_fmod_##T(T x, T y) {                                                                         \
        const T a = tcc_abs_##T(x), b = tcc_abs_##T(y), q = tcc_trunc_##T(a / b), r = tcc_fma_##T(-q, b, a);      \
        const Bits usual = (q < (TCC_FUSES ? 0x1p22f : 2)) & (b < INFINITY);                                      \
        return TCC_UNLESS(~usual, TCC_SIGNED_AS(T, Bits, x, r + (T)((Bits)b & (r < 0))), fmodf(x[l], y[l]));      \
    }                                                                                                             \
    /* 2^(y log2 |x|) in float64, so that a result which float32 holds exactly comes out exactly. */              \
    TCC_INLINE T tcc_pow_##T(T x, T y) {                                                                          \
        TCC_VECTOR(Wide, double, TCC_LANES(x));                                                                   \
        const T a = tcc_abs_##T(x);                                                                               \
        const Bits exponent = ((Bits)a - 0x3f3504f3) >> 23;                                                       \
        const Wide m = TCC_CONVERT(Wide, (T)((Bits)a - (exponent << 23))), s = (m - 1) / (m + 1), z = s * s;      \
        const Wide series = 1 + z * (1. / 3 + z * (1. / 5 + z * (1. / 7 + z * (1. / 9 + z * (1. / 11)))));        \
        const Wide t = (s * 2.8853900817779268 * series + TCC_CONVERT(Wide, exponent)) * TCC_CONVERT(Wide, y);    \
        const T n = tcc_rint_##T(TCC_CONVERT(T, t));                                                              \
        const Wide r = (t - TCC_CONVERT(Wide, n)) * 0.6931471805599453, q = r * r;                                \
        const Wide even = 1 + q * (3. / 28 + q * (1. / 1680)), odd = r * (0.5 + q * (1. / 84)); /* Padé's */      \
        const Bits bits = (Bits)TCC_CONVERT(T, (even + odd) / (even - odd)) + (TCC_CONVERT(Bits, n) << 23);       \
        const Bits negative = (Bits)x < 0, is_even = tcc_trunc_##T(y * 0.5f) * 2.0f == y;                         \
        const T result = (T)(bits | (negative & ((~is_even & INT32_MIN) | (tcc_trunc_##T(y) != y))));             \
        const Bits usual = (a >= 0x1p-126f) & (a < INFINITY) & (tcc_abs_##T(n) < 126.0f);                         \
        return TCC_UNLESS(~usual, result, powf(x[l], y[l]));                                                      \
    }                                                                                                             \
    /* Up to 3, a fit with the zeros at 1 and 2 as factors; beyond, Stirling's series. */                         \
    TCC_INLINE T tcc_lgamma_##T(T x) {                                                                            \
        const Bits low = x < 1;                                                                                   \
        const T one = (T)((Bits)TCC_SPLAT(T, 1) & ~low), t = x - (one + 1.0f), logarithm = tcc_log_##T(x);        \
        const T p = TCC_POLYNOMIAL(T, t, 1.9315261e-05f, -3.874234e-05f, 2.0230098e-05f, -5.2396797e-05f,         \
                                   0.00019582063f, -0.00042559428f, 0.0009104958f, -0.0021020514f, 0.004999483f,  \
                                   -0.012384977f, 0.032964945f, -0.10031727f, 0.42278433f);                       \
        const T near = t * (x - one) * p - (T)((Bits)logarithm & low) + 0.0f, r = 1.0f / x, z = r * r;            \
        const T series = r * TCC_POLYNOMIAL(T, z, 1.f / 1188, -1.f / 1680, 1.f / 1260, -1.f / 360, 1.f / 12);     \
        const T far = tcc_fma_##T(x - 0.5f, logarithm - 1.0f, series + 0.418938533f);                             \
        return TCC_UNLESS((x <= 0) | (x > 1e30f), TCC_SELECT(x < 3, near, far), lgammaf(x[l]));                   \
    }

#define TCC_PAIR_AS_SCALAR(function, T) \
    TCC_INLINE float tcc_##function(float a, float b) { return tcc_##function##_##T(TCC_SPLAT(T, a), TCC_SPLAT(T, b))[0]; }
#define TCC_ALL_FUNCTIONS(full, half, T)                                                             \
    TCC_FUNCTIONS(f32x##full, i32x##full)                                                            \
    TCC_FUNCTIONS(f32x##half, i32x##half)                                                            \
    TCC_AS_SCALAR(log2, T) TCC_AS_SCALAR(log10, T) TCC_AS_SCALAR(log1p, T) TCC_AS_SCALAR(expm1, T)   \
    TCC_AS_SCALAR(sinh, T) TCC_AS_SCALAR(cosh, T) TCC_AS_SCALAR(lgamma, T)                           \
    TCC_AS_SCALAR(asinh, T) TCC_AS_SCALAR(acosh, T) TCC_AS_SCALAR(atanh, T)                          \
    TCC_AS_SCALAR(sin, T) TCC_AS_SCALAR(cos, T) TCC_AS_SCALAR(tan, T)                                \
    TCC_AS_SCALAR(asin, T) TCC_AS_SCALAR(acos, T) TCC_AS_SCALAR(atan, T)                             \
    TCC_PAIR_AS_SCALAR(atan2, T) TCC_PAIR_AS_SCALAR(hypot, T) TCC_PAIR_AS_SCALAR(fmod, T) TCC_PAIR_AS_SCALAR(pow, T)

#if TCC_VECTOR_BYTES == 64
TCC_ALL_FUNCTIONS(16, 8, f32x8)
#elif TCC_VECTOR_BYTES == 32
TCC_ALL_FUNCTIONS(8, 4, f32x4)
#else
TCC_ALL_FUNCTIONS(4, 2, f32x2)
#endif

#endif
