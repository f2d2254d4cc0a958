/* Launches that are made of several plain ones, or that take the place of several. */
#ifndef TCC_LAUNCHES_H
#define TCC_LAUNCHES_H

#include "tcc_kernel.h"

#define TCC_LAUNCHER __attribute__((noinline, unused)) static

/* Launches one kernel for each of its stages in turn. */
TCC_LAUNCHER void tcc_launch_stages(tcc_call *call, int launch, tcc_kernel *kernel, void *const *buffers, int stages,
                                    const int64_t *tasks, int64_t common_bytes) {
    tcc_reserve_common(call, common_bytes);
    for (call->stage = 0; call->stage < stages; call->stage++)
        tcc_launch(call, launch, kernel, buffers, tasks[call->stage]);
}

typedef struct tcc_siblings {
    tcc_kernel *kernel;
    void *const *const *buffers;
    int64_t tasks; /* of each */
} tcc_siblings;

TCC_LAUNCHER void tcc_run_siblings(tcc_call *call, void *const *job, int64_t first, int64_t last, char *scratch) {
    const tcc_siblings *all = job[0];
    for (int64_t n = first / all->tasks, before = n * all->tasks; before < last; n++, before += all->tasks) {
        int64_t start = first > before ? first - before : 0, stop = last - before;
        all->kernel(call, all->buffers[n], start, stop < all->tasks ? stop : all->tasks, scratch);
    }
}

/* Launches of one kernel that do not depend on each other. On many threads they are one, with one barrier. A few
   threads gain more from finding their own rows in each, and a profile tells them apart. */
TCC_LAUNCHER void tcc_launch_siblings(tcc_call *call, int launch, tcc_kernel *kernel, void *const *const *buffers,
                                      int count, int64_t tasks, int few_threads) {
    if (call->threads > few_threads && tasks > 1 && !call->seconds)
        tcc_launch(call, launch, tcc_run_siblings, (void *[]){&(tcc_siblings){kernel, buffers, tasks}}, count * tasks);
    else
        for (int n = 0; n < count; n++) tcc_launch(call, launch + n, kernel, buffers[n], tasks);
}

#endif
