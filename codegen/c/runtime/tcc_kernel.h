/* What generated code and the runtime know of each other. */
#ifndef TCC_KERNEL_H
#define TCC_KERNEL_H

#include <stdint.h>

#ifdef TCC_PREFIX
#include "tcc.h"
#define tcc_launch TCC_NAME(launch)
#define tcc_reserve TCC_NAME(reserve)
#define tcc_reserve_scratch TCC_NAME(reserve_scratch)
#define tcc_reserve_common TCC_NAME(reserve_common)
#define tcc_the_model TCC_NAME(the_model)
#endif

enum { TCC_FAULT_INDEX = 1, TCC_FAULT_DIVISION = 2, TCC_FAULT_MEMORY = 3 };

/* One call in progress. All memory that the runtime provides is aligned to 64 bytes. */
typedef struct tcc_call {
    int64_t *sizes;
    void *const *inputs;
    void **outputs;
    char *weights, *state, *arena;
    int threads; /* that kernels divide their work for: the context's, or fewer beside other calls */
    int fault; /* zero, or what a kernel stored with tcc_fail */
    char *shared; /* the caller's scratch, in which the tasks of one launch may leave results for the next */
    int stage; /* of a kernel that has several */
    char *common; /* in which its stages leave results for each other */
    double *seconds; /* a profile, or NULL */
} tcc_call;

/* Does the tasks from `first` up to `last`. `scratch` belongs to the running thread, and keeps nothing. */
typedef void tcc_kernel(tcc_call *call, void *const *buffers, int64_t first, int64_t last, char *scratch);

/* Runs all of a kernel's tasks and waits for them. A single task runs on the calling thread, with no barrier.
   `launch` is the kernel's place in the module's list, under which a profile counts its time. */
void tcc_launch(tcc_call *call, int launch, tcc_kernel *kernel, void *const *buffers, int64_t tasks);

/* Memory for a tensor whose size depends on data. It lasts until the slot is asked for again.
   Gives NULL, and sets the fault, when there is none. */
void *tcc_reserve(tcc_call *call, int slot, int64_t bytes);

/* Makes each thread's scratch at least this large for the rest of the call, or sets the fault. */
void tcc_reserve_scratch(tcc_call *call, int64_t bytes);

/* Makes `common` at least this large, or sets the fault. */
void tcc_reserve_common(tcc_call *call, int64_t bytes);

static inline void tcc_fail(tcc_call *call, int fault) { __atomic_store_n(&call->fault, fault, __ATOMIC_RELAXED); }

typedef struct tcc_entry_point {
    const char *name;
    void (*run)(tcc_call *call);
    int64_t (*arena_bytes)(const int64_t *sizes);
    int64_t (*scratch_bytes)(const int64_t *sizes);
} tcc_entry_point;

/* The generated source defines this one object. */
typedef struct tcc_model {
    const tcc_entry_point *entries;
    int entry_count;
    int64_t state_bytes, stored_state_bytes; /* the state starts as that much of the weights, and then zeros */
    int launches, slots;
    const char *const *failures; /* the text for each negative status, from -1 on, and then NULL */
} tcc_model;

extern const tcc_model tcc_the_model;

#endif
