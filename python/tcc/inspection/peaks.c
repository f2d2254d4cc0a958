/* A model that does nothing but test the machine: launch 0 multiplies and adds, 1 reads memory, 2 prepares that.
   The sizes are the multiply-add steps and the bytes for each thread, the passes over those bytes, and the threads. */
#include <string.h>

#include "tcc_kernel.h"

#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

static void multiply_add(tcc_call *call, void *const *buffers, int64_t first, int64_t last, char *scratch) {
    vector sums[CHAINS], *kept = (vector *)scratch;
    memset(kept, 0, sizeof sums);
    __asm__ volatile("" ::: "memory");
    vector factor = kept[0];
#pragma GCC unroll 32
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = kept[chain];
    for (int64_t step = call->sizes[0] * (last - first); step > 0; step--)
#pragma GCC unroll 32
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * factor + factor;
#pragma GCC unroll 32
    for (int chain = 0; chain < CHAINS; chain++) kept[chain] = sums[chain];
}

static void fill(tcc_call *call, void *const *buffers, int64_t first, int64_t last, char *scratch) {
    memset(call->arena + first * call->sizes[1], 0, (last - first) * call->sizes[1]);
}

/* Four streams at once, since one alone does not keep the memory busy. They are cut a little short of a quarter, or
   they would all meet in the same sets of the caches and the same banks of memory. */
static void stream(tcc_call *call, void *const *buffers, int64_t first, int64_t last, char *scratch) {
    int64_t all = (last - first) * call->sizes[1] / VECTOR_BYTES, count = (all / 4 - all / 4 / 251) / 4 * 4;
    const volatile vector *data = (vector *)(call->arena + first * call->sizes[1]);
    for (int64_t pass = 0; pass < call->sizes[2]; pass++) {
        for (int64_t i = 0; i < count; i++) {
            vector read[] = {data[i], data[count + i], data[2 * count + i], data[3 * count + i]};
            (void)read;
        }
        for (int64_t i = 4 * count; i < all; i++) {
            vector read = data[i];
            (void)read;
        }
    }
}

static void run(tcc_call *call) {
    tcc_launch(call, 0, multiply_add, 0, call->sizes[3]);
    tcc_launch(call, 2, fill, 0, call->sizes[3]);
    tcc_launch(call, 2, stream, 0, call->sizes[3]);
    tcc_launch(call, 1, stream, 0, call->sizes[3]);
}

static int64_t arena_bytes(const int64_t *sizes) { return sizes[1] * sizes[3]; }
static int64_t scratch_bytes(const int64_t *sizes) { return CHAINS * VECTOR_BYTES; }

static const tcc_entry_point entry = {"peaks", run, arena_bytes, scratch_bytes};
const tcc_model tcc_the_model = {&entry, 1, 0, 0, 3, 0, 0};
