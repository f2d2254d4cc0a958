/* A model written by hand, to test the runtime apart from the compiler.

   Each round turns x one place to the left and adds one, so every launch reads what other threads wrote in the last.
   Inputs: x int64[n], rounds int64[]. Outputs: the result int64[n], its odd elements int64[odd], and the number of
   calls so far, which is the state. An element of -1 holds the call up until another thread changes it. */
#include "tcc_kernel.h"

static void turn(tcc_call *call, void *const *buffers, int64_t first, int64_t last, char *scratch) {
    const int64_t *from = buffers[0];
    int64_t *to = buffers[1];
    volatile int64_t *mine = (int64_t *)scratch;
    for (int64_t i = first; i < last; i++) {
        do *mine = ((const volatile int64_t *)from)[(i + 1) % call->sizes[0]];
        while (*mine == -1);
        if (*mine < 0) tcc_fail(call, TCC_FAULT_INDEX);
        to[i] = *mine + 1;
    }
}

static void run(tcc_call *call) {
    int64_t n = call->sizes[0], rounds = *(int64_t *)call->inputs[1], *result = call->outputs[0];
    void *from = call->inputs[0];
    for (int64_t left = rounds; left > 0; left--) {
        void *to = left % 2 ? (void *)result : call->arena;
        tcc_launch(call, 0, turn, (void *[]){from, to}, n);
        from = to;
    }
    int64_t *odd = tcc_reserve(call, 0, n * 8), count = 0;
    if (call->fault) return;
    for (int64_t i = 0; i < n; i++)
        if (result[i] % 2) odd[count++] = result[i];
    call->sizes[1] = count;
    call->outputs[1] = odd;
    *(int64_t *)call->outputs[2] = ++*(int64_t *)call->state;
}

static int64_t arena_bytes(const int64_t *sizes) { return sizes[0] * 8; }
static int64_t scratch_bytes(const int64_t *sizes) { return (void)sizes, 8; }

static const tcc_entry_point entry = {"forward", run, arena_bytes, scratch_bytes};
const tcc_model tcc_the_model = {&entry, 1, 8, 8, 1, 1, 0};
