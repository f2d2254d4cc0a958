/* The thread pool. A launch deals each thread a contiguous share of the tasks, so that consecutive kernels touch the
   same rows from the same core. A thread takes its own share from the front, then the others' from the back.

   The caller waits for tasks, never for threads: a worker that is asleep or descheduled just has its share stolen. */
#ifndef TCC_POOL_H
#define TCC_POOL_H

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "tcc_kernel.h"
#include "tcc_system.h"

/* Long enough to bridge a serial kernel, or Python's work between two calls. Waking a thread takes tens of µs. */
#define WORKER_SPIN_NS 1000000
/* After this the worker has probably been descheduled, and the caller frees its own core for it. */
#define CALLER_SPIN_NS 500000
#define SPINS_PER_CLOCK 256
/* Twice a cache line, because processors fetch lines in pairs. */
#define APART 128

typedef struct job {
    tcc_kernel *kernel;
    tcc_call *call;
    void *const *buffers;
    int64_t tasks;
    int64_t shift; /* a unit of work is 1 << shift tasks, so that units fit in 32 bits */
    char *scratch;
    int64_t scratch_stride;
} job;

/* One cache line tells a worker both that there is work and what it is. A thread may read `job` only while it holds
   units from `range`: that keeps the launch from ending, so the job cannot be stale or change. */
typedef struct share {
    _Alignas(APART) _Atomic uint64_t range; /* the first unclaimed unit, and in the high half the end */
    job job;
    struct pool *pool;
    pthread_t thread;
} share;

typedef struct pool {
    int threads, started; /* both count the caller, whose share is the first */
    atomic_int stopping, any_asleep;
    _Alignas(APART) _Atomic uint64_t finished; /* the units that workers have ever done */
    atomic_int caller_asleep;
    _Alignas(APART) uint64_t awaited;
    pthread_mutex_t lock;
    pthread_cond_t work_dealt, work_finished;
    share shares[];
} pool;

static int has_work(share *own) {
    uint64_t range = atomic_load_explicit(&own->range, memory_order_relaxed);
    return (uint32_t)range < range >> 32;
}

/* Does units of one share until none is left, and returns how many. Claims shrink, so threads finish together. */
static uint64_t drain(share *from, int thread, int stealing) {
    uint64_t done = 0, range = atomic_load_explicit(&from->range, memory_order_relaxed);
    while ((uint32_t)range < range >> 32) {
        uint64_t first = (uint32_t)range, end = range >> 32, count = (end - first + 2) / 3;
        uint64_t rest = stealing ? range - (count << 32) : range + count;
        if (!atomic_compare_exchange_weak_explicit(&from->range, &range, rest, memory_order_acquire,
                                                   memory_order_relaxed))
            continue;
        const job *work = &from->job;
        int64_t start = (int64_t)(stealing ? end - count : first) << work->shift;
        int64_t stop = start + ((int64_t)count << work->shift);
        work->kernel(work->call, work->buffers, start, stop < work->tasks ? stop : work->tasks,
                     work->scratch + thread * work->scratch_stride);
        done += count;
        range = atomic_load_explicit(&from->range, memory_order_relaxed);
    }
    return done;
}

/* A worker may find that the next launch has begun, and then goes back to its own share. */
static uint64_t steal(pool *self, int thread) {
    uint64_t done = 0;
    for (int step = 1; step < self->threads && !has_work(&self->shares[thread]); step++)
        done += drain(&self->shares[(thread + step) % self->threads], thread, 1);
    return done;
}

static void signal_all(pool *self, pthread_cond_t *condition) {
    pthread_mutex_lock(&self->lock);
    pthread_mutex_unlock(&self->lock);
    pthread_cond_broadcast(condition);
}

/* Returns 0 when the pool is stopping. */
static int await_work(pool *self, share *own) {
    int64_t deadline = 0;
    for (unsigned spins = 1; !has_work(own); spins++) {
        relax();
        if (spins % SPINS_PER_CLOCK) continue;
        if (self->stopping) return 0;
        if (!deadline) deadline = nanoseconds() + WORKER_SPIN_NS;
        if (nanoseconds() < deadline) {
            /* If the core is shared, now is the time to lose it: no task is held. */
            sched_yield();
            continue;
        }
        pthread_mutex_lock(&self->lock);
        self->any_asleep = 1;
        if (!has_work(own) && !self->stopping) pthread_cond_wait(&self->work_dealt, &self->lock);
        pthread_mutex_unlock(&self->lock);
        deadline = 0;
    }
    return 1;
}

static void report(pool *self, uint64_t done) {
    if (!done) return;
    self->finished += done;
    if (self->caller_asleep) signal_all(self, &self->work_finished);
}

/* Each look at another's share takes a trip between cores, which the caller should not have to wait for. */
static void *serve(void *argument) {
    share *own = argument;
    pool *self = own->pool;
    int thread = (int)(own - self->shares);
    while (await_work(self, own)) {
        report(self, drain(own, thread, 0));
        report(self, steal(self, thread));
    }
    return NULL;
}

static void await_workers(pool *self) {
    int64_t deadline = 0;
    for (unsigned spins = 1; self->finished != self->awaited; spins++) {
        relax();
        if (spins % SPINS_PER_CLOCK) continue;
        if (!deadline) deadline = nanoseconds() + CALLER_SPIN_NS;
        if (nanoseconds() < deadline) continue;
        pthread_mutex_lock(&self->lock);
        self->caller_asleep = 1;
        while (self->finished != self->awaited) pthread_cond_wait(&self->work_finished, &self->lock);
        self->caller_asleep = 0;
        pthread_mutex_unlock(&self->lock);
    }
}

static void pool_run(pool *self, job work) {
    while ((work.tasks - 1) >> work.shift >= INT32_MAX) work.shift++;
    uint64_t units = (uint64_t)((work.tasks - 1) >> work.shift) + 1, threads = (uint64_t)self->threads;
    for (uint64_t thread = threads; thread-- > 0;) {
        uint64_t first = (units * thread + threads - 1) / threads, end = (units * (thread + 1) + threads - 1) / threads;
        self->shares[thread].job = work;
        atomic_store_explicit(&self->shares[thread].range, first | end << 32, memory_order_release);
    }
    /* A worker that falls asleep at this very moment misses one launch, which costs only its help. */
    if (self->any_asleep && atomic_exchange(&self->any_asleep, 0)) signal_all(self, &self->work_dealt);
    self->awaited += units - drain(self->shares, 0, 0);
    if (self->finished != self->awaited) self->awaited -= steal(self, 0);
    await_workers(self);
}

/* If some threads cannot be started, the others do their shares. */
static pool *pool_start(int threads) {
    size_t bytes = sizeof(pool) + (size_t)threads * sizeof(share);
    pool *self = aligned_alloc(APART, bytes);
    if (!self) return NULL;
    memset(self, 0, bytes);
    self->threads = threads;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->work_dealt, NULL);
    pthread_cond_init(&self->work_finished, NULL);

    /* Workers inherit this mask, which leaves signals from outside to the program's own threads. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    for (self->started = 1; self->started < threads; self->started++) {
        share *own = &self->shares[self->started];
        own->pool = self;
        if (pthread_create(&own->thread, NULL, serve, own)) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return self;
}

static void pool_stop(pool *self) {
    self->stopping = 1;
    signal_all(self, &self->work_dealt);
    for (int thread = 1; thread < self->started; thread++) pthread_join(self->shares[thread].thread, NULL);
    pthread_cond_destroy(&self->work_finished);
    pthread_cond_destroy(&self->work_dealt);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

#endif
