/* Calls two copies of rounds.c, linked under different prefixes, from several threads. Valid as C and as C++. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TCC_PREFIX first
#include "tcc.h"
#undef TCC_PREFIX
#define TCC_PREFIX second
#include "tcc.h"

enum { CALLERS = 3, CALLS = 150, LONGEST = 97 };
static const int64_t weights[8] __attribute__((aligned(64))) = {0};
static tcc_context *shared;

static void *call_many(void *threads) {
    tcc_context *own;
    if (second_create(&own, weights, *(int *)threads)) exit(2);
    for (int64_t call = 0; call < CALLS; call++) {
        int64_t n = 1 + call * 7 % LONGEST, rounds = 1 + call % 20, x[LONGEST], y[LONGEST], calls, sizes[2] = {n, 0};
        for (int64_t i = 0; i < n; i++) x[i] = i * i;
        void *inputs[] = {x, &rounds}, *outputs[] = {y, NULL, &calls};
        if (call % 2 ? first_run(shared, sizes, inputs, outputs) : second_run(own, sizes, inputs, outputs)) exit(3);
        for (int64_t i = 0; i < n; i++)
            if (y[i] != x[(i + rounds) % n] + rounds) exit(4);
        if (call % 25 == 0) usleep(3000); /* long enough for workers to fall asleep */
    }
    second_destroy(own);
    return NULL;
}

int main(void) {
    pthread_t callers[CALLERS];
    int64_t calls;
    int threads[CALLERS] = {3, 16, 16}; /* contexts of one size borrow each other's pools, whatever their model */
    if (first_create(&shared, weights, 16)) return 2;
    for (int i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call_many, &threads[i]);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    first_get_state(shared, &calls);
    first_destroy(shared);
    printf("%d calls\n", (int)calls);
    return 0;
}
