/* Dot products within 32-bit lanes. Each lane of `a` and `b` holds a pair or a quad of narrow numbers, whose products
   are added to that lane of the sums. Nothing saturates. */
#ifndef TCC_DOTS_H
#define TCC_DOTS_H

#include "tcc_vector.h"

#define TCC_SSE (TCC_VECTOR_BYTES == 16 && __SSE4_1__)

typedef int32_t tcc_words __attribute__((vector_size(TCC_VECTOR_BYTES)));
typedef float tcc_floats __attribute__((vector_size(TCC_VECTOR_BYTES)));
typedef uint32_t tcc_unsigned_words __attribute__((vector_size(TCC_VECTOR_BYTES)));
typedef int16_t tcc_shorts __attribute__((vector_size(TCC_VECTOR_BYTES)));
typedef int8_t tcc_half_of_bytes __attribute__((vector_size(TCC_VECTOR_BYTES / 2)));
typedef int16_t tcc_pairs_of_bytes __attribute__((vector_size(TCC_VECTOR_BYTES / 2)));

/* Given the choice, Clang copies the operand to the stack. */
#ifdef __clang__
#define TCC_REGISTER_OR_MEMORY "v"
#else
#define TCC_REGISTER_OR_MEMORY "vm"
#endif

/* The field of each lane that starts at a bit, with its sign. */
#define TCC_FIELD(x, bit, bits) ((tcc_words)((tcc_unsigned_words)(x) << (32 - (bit) - (bits))) >> (32 - (bits)))

/* Pairs of int8s as pairs of int16s. */
TCC_INLINE tcc_words tcc_widen_pairs(tcc_pairs_of_bytes bytes) {
    tcc_words pairs;
#if TCC_AVX
    __asm__("vpmovsxbw %1, %0" : "=v"(pairs) : TCC_REGISTER_OR_MEMORY(bytes));
#else
    pairs = (tcc_words)TCC_CONVERT(tcc_shorts, (tcc_half_of_bytes)bytes);
#endif
    return pairs;
}

/* int16s times int16s. */
TCC_INLINE tcc_words tcc_dot_shorts(tcc_words sums, tcc_words a, tcc_words b) {
#if TCC_AVX
    sums += TCC_ASM_2(tcc_words, "vpmaddwd", a, b);
#elif TCC_SSE
    __asm__("pmaddwd %1, %0" : "+x"(a) : "x"(b));
    sums += a;
#else
    sums += TCC_FIELD(a, 0, 16) * TCC_FIELD(b, 0, 16) + (a >> 16) * (b >> 16);
#endif
    return sums;
}

/* uint8s times int8s. */
TCC_INLINE tcc_words tcc_dot_bytes(tcc_words sums, tcc_words a, tcc_words b) {
#if TCC_AVX512 && __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif TCC_AVX && !TCC_AVX512 && __AVXVNNI__
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
    for (int bit = 0; bit < 32; bit += 8) sums += (a >> bit & 255) * TCC_FIELD(b, bit, 8);
#endif
    return sums;
}

/* The same, where the two int8s of each half of a lane add up to at most 128 either way, so that their products fit in
   the 16 bits of vpmaddubsw. The ones stay in memory, since a tile leaves no register for them. */
TCC_INLINE tcc_words tcc_dot_small_bytes(tcc_words sums, tcc_words a, tcc_words b) {
#if TCC_AVX
    static const int16_t ones[32] __attribute__((aligned(64))) = {[0 ... 31] = 1};
    tcc_words products;
    __asm__("vpmaddubsw %2, %1, %0\n\tvpmaddwd %3, %0, %0" : "=v"(products) : "v"(a), "v"(b), "m"(ones));
    return sums + products;
#elif TCC_SSE
    __asm__("pmaddubsw %1, %0" : "+x"(a) : "x"(b));
    return tcc_dot_shorts(sums, a, TCC_SPLAT(tcc_words, 0x10001));
#else
    return tcc_dot_bytes(sums, a, b);
#endif
}

/* bfloat16s times bfloat16s, in float32. The instruction takes subnormal numbers as zero. */
TCC_INLINE tcc_floats tcc_dot_bfloats(tcc_floats sums, tcc_words a, tcc_words b) {
#if TCC_AVX512 && __AVX512BF16__
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    sums += (tcc_floats)(a & ~0xffff) * (tcc_floats)(b & ~0xffff);
    sums += (tcc_floats)((tcc_unsigned_words)a << 16) * (tcc_floats)((tcc_unsigned_words)b << 16);
#endif
    return sums;
}

#endif
