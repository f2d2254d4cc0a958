/* What generated host code and the CUDA runtime know of each other. */
#ifndef TCC_LAUNCH_H
#define TCC_LAUNCH_H

#include <initializer_list>
#include <stdint.h>

/* One call in progress. The arrays are the host's, and the memory that they point at is the device's. */
struct tcc_call {
    int64_t *sizes;
    void *const *inputs;
    void **outputs;
    char *weights, *state, *arena;
    int *flag; /* where kernels report a fault */
    int fault; /* what the host last saw there, or one that it found itself */
};

/* A kernel's argument. CUDA reads only the value; the simulator holds each buffer to its size. */
struct tcc_argument {
    int64_t value, bytes;
    tcc_argument(int64_t number) : value(number), bytes(-1) {}
    tcc_argument(const void *buffer, int64_t bytes) : value((intptr_t)buffer), bytes(bytes < 0 ? 0 : bytes) {}
};

struct tcc_kernel {
    const void *function;
    int threads, shared_bytes;
};

/* Queues a launch. `number` is its place in the module's list, under which a profile counts its time. */
void tcc_launch(tcc_call *call, int number, const tcc_kernel &kernel, int64_t blocks,
                std::initializer_list<tcc_argument> arguments);

/* Waits for the queued launches, and copies from the device. After a fault it leaves `to` as it is. */
void tcc_fetch(tcc_call *call, void *to, const void *from, int64_t bytes);

template <class T> static inline T tcc_read(tcc_call *call, const void *buffer, int64_t offset) {
    T value = 0;
    tcc_fetch(call, &value, (const T *)buffer + offset, sizeof value);
    return value;
}

/* Device memory for a tensor whose size depends on data. It lasts until the slot is asked for again. */
void *tcc_reserve(tcc_call *call, int slot, int64_t bytes);

struct tcc_tensor {
    int64_t bytes;
    bool is_written;
};

struct tcc_entry_point {
    const char *name;
    void (*run)(tcc_call *call);
    int64_t (*arena_bytes)(const int64_t *sizes);
    void (*measure)(const int64_t *sizes, tcc_tensor *tensors); /* the inputs, then the outputs */
    int inputs, outputs;
};

/* The generated source defines this one object. */
struct tcc_model {
    const tcc_entry_point *entries;
    int entry_count;
    int64_t state_bytes, stored_state_bytes; /* the state starts as that much of the weights, and then zeros */
    int64_t weights_bytes;
    int slots;
    const char *const *failures; /* the text for each negative status, from -1 on, and then null */
};

extern const tcc_model tcc_the_model;

#endif
