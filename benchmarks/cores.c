/* Stands in for tcc_launch: deals the tasks as the pool would, and times each thread's share in turn on this one. */
#include <time.h>

#define tcc_launch paper_launch
#include "tcc_kernel.h"

#if !defined(TCC_PART) || TCC_PART == 0

static double *next_row;

/* Each launch from now on adds a row: its kernel's number, its tasks, and the seconds of each thread's share. */
__attribute__((visibility("default"))) double *paper_log(double *rows) {
    double *end = next_row;
    next_row = rows;
    return end;
}

static double since(struct timespec *last) {
    struct timespec before = *last;
    clock_gettime(CLOCK_MONOTONIC, last);
    return (double)(last->tv_sec - before.tv_sec) + (double)(last->tv_nsec - before.tv_nsec) * 1e-9;
}

void paper_launch(tcc_call *call, int launch, tcc_kernel *kernel, void *const *buffers, int64_t tasks) {
    if (tasks <= 0) return;
    int64_t dealt = tasks < call->threads ? tasks : call->threads;
    double *row = next_row;
    next_row += 2 + call->threads;
    row[0] = launch;
    row[1] = (double)tasks;
    struct timespec last;
    clock_gettime(CLOCK_MONOTONIC, &last);
    for (int64_t n = 0; n < dealt; n++) {
        kernel(call, buffers, (tasks * n + dealt - 1) / dealt, (tasks * (n + 1) + dealt - 1) / dealt, call->shared);
        row[2 + n] = since(&last);
    }
}

#endif
