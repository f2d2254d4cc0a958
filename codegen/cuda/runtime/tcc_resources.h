/* Errors as exceptions, and owners of what the CUDA runtime hands out. The functions of tcc.h catch the exceptions. */
#ifndef TCC_RESOURCES_H
#define TCC_RESOURCES_H

#include <cuda_runtime_api.h>
#include <memory>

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

/* An integer that kernels set. It is on the device, where they can read it quickly, and has a copy in the host's
   memory, so that looking at it from there waits for nothing. */
class Flag : Unique {
    struct {
        int64_t fault;
        void *copy;
    } cleared = {0, nullptr};
    std::unique_ptr<void, decltype(&cudaFreeHost)> host{nullptr, cudaFreeHost};
    Memory device;

  public:
    Flag() {
        void *memory;
        check(cudaHostAlloc(&memory, sizeof(int), cudaHostAllocMapped));
        host.reset(memory);
        check(cudaHostGetDevicePointer(&cleared.copy, memory, 0));
        clear();
    }

    int *on_device() { return (int *)device.fit(sizeof cleared); }
    int peek() const { return *(volatile int *)host.get(); }
    void clear() {
        *(volatile int *)host.get() = 0;
        copy(on_device(), &cleared, sizeof cleared, cudaMemcpyHostToDevice, nullptr);
    }
};

} // namespace tcc

#endif
