/* Errors as exceptions, and owners of what the CUDA runtime hands out. The functions of tcc.h catch the exceptions. */
#ifndef TCC_RESOURCES_H
#define TCC_RESOURCES_H

#include <cuda_runtime_api.h>

#include "tcc_cuda.h"

namespace tcc {

struct Failure {
    int status;
};

inline void check(cudaError_t error) {
    if (error != cudaSuccess) throw Failure{TCC_ERROR_CUDA + (int)error};
}

struct Unique {
    Unique() = default;
    Unique(const Unique &) = delete;
    Unique &operator=(const Unique &) = delete;
};

/* Makes a device current, and gives the calling thread its own back. */
class OnDevice : Unique {
    int before, device;

  public:
    explicit OnDevice(int device) : device(device) {
        check(cudaGetDevice(&before));
        check(cudaSetDevice(device));
    }
    ~OnDevice() {
        if (before != device) cudaSetDevice(before);
    }
};

class Memory : Unique {
    void *memory = nullptr;
    int64_t size = 0;

  public:
    ~Memory() { cudaFree(memory); }

    /* Keeps nothing of the contents. Growth is by at least half, since sizes often rise a step at a time. */
    char *fit(int64_t bytes) {
        if (memory && bytes <= size) return (char *)memory;
        if (memory) check(cudaDeviceSynchronize()); /* queued work may still use it */
        const int64_t exact = bytes < 1 ? 1 : bytes, roomy = exact < size + size / 2 ? size + size / 2 : exact;
        void *old = memory, *fresh;
        memory = nullptr;
        check(cudaFree(old));
        if (cudaMalloc(&fresh, size = roomy) != cudaSuccess) {
            size = 0;
            check(cudaMalloc(&fresh, exact));
            size = exact;
        }
        return (char *)(memory = fresh);
    }
};

/* An integer in the host's memory that kernels can write to, so that looking at it waits for nothing. */
class Flag : Unique {
    void *host = nullptr;

  public:
    Flag() {
        check(cudaHostAlloc(&host, sizeof(int), cudaHostAllocMapped));
        *(int *)host = 0;
    }
    ~Flag() { cudaFreeHost(host); }

    int *on_device() const {
        void *device;
        check(cudaHostGetDevicePointer(&device, host, 0));
        return (int *)device;
    }
    int peek() const { return *(volatile int *)host; }
    void clear() { *(volatile int *)host = 0; }
};

struct Event : Unique {
    cudaEvent_t handle;
    explicit Event(unsigned flags) { check(cudaEventCreateWithFlags(&handle, flags)); }
    ~Event() { cudaEventDestroy(handle); }
};

/* The copy is complete on return, which cudaMemcpy does not promise for pageable memory. */
inline void copy(void *to, const void *from, int64_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, kind, stream));
    check(cudaStreamSynchronize(stream));
}

} // namespace tcc

#endif
