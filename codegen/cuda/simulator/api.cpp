/* The simulated CUDA runtime. Work is done as it is queued, so streams and events order nothing.
   A device address is a host address with a high bit set, which crashes host code that follows it. */
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "cuda_runtime_api.h"
#include "simulator.h"

using namespace sim;

struct SimulatedEvent {
    std::chrono::steady_clock::time_point time;
};
struct SimulatedNode {
    size_t number;
    Launch launch;
};
struct SimulatedGraph {
    std::vector<std::unique_ptr<SimulatedNode>> chain;
};
struct SimulatedExecutable {
    std::vector<Launch> launches;
};

namespace {

constexpr size_t MEMORY_BYTES = (size_t)8 << 30, ALIGNMENT = 256;
constexpr int DEVICES = 2;

struct Allocation {
    size_t bytes;
    int device;
};

std::mutex lock;
std::map<uintptr_t, Allocation> allocations;
size_t allocated;
thread_local int current_device;
thread_local char failure[512];

bool is_on_device(const void *address, size_t bytes) {
    auto after = allocations.upper_bound((uintptr_t)address);
    if (after == allocations.begin()) return false;
    const auto &[start, allocation] = *--after;
    return (uintptr_t)address + bytes <= start + allocation.bytes && allocation.device == current_device;
}

Launch describe(const cudaKernelNodeParams &p) {
    Launch launch{p.func, p.gridDim.x, p.blockDim.x, p.sharedMemBytes, {}};
    for (void **each = p.kernelParams; *each; each++) launch.arguments.push_back(*(tcc_argument *)*each);
    return launch;
}

cudaError_t fail_with(const char *text) {
    snprintf(failure, sizeof failure, "in the simulator, %s", text);
    return cudaErrorLaunchFailure;
}

cudaError_t execute(Launch launch) {
    std::lock_guard<std::mutex> locked(lock);
    if (launch.blocks < 1 || launch.blocks > INT32_MAX || launch.threads < 1 || launch.threads > MOST_THREADS)
        return cudaErrorInvalidConfiguration;
    if (launch.shared_bytes > MOST_SHARED_BYTES || launch.arguments.size() > MOST_ARGUMENTS)
        return cudaErrorInvalidValue;
    for (tcc_argument &argument : launch.arguments) {
        if (argument.bytes > 0 && !is_on_device((void *)argument.value, argument.bytes))
            return fail_with("a kernel was given a buffer that is not in its device's memory");
        if (argument.bytes >= 0) argument.value = (intptr_t)on_host((void *)argument.value);
    }
    const char *fault = run(std::move(launch));
    return fault ? fail_with(fault) : cudaSuccess;
}

} // namespace

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorLaunchFailure:
        return failure;
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorInvalidConfiguration:
        return "invalid configuration argument";
    default:
        return "invalid argument";
    }
}

cudaError_t cudaGetDevice(int *device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
    return 0 <= device && device < DEVICES ? (current_device = device, cudaSuccess) : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) { return *value = 1, cudaSuccess; }

static cudaError_t allocate(void **memory, size_t bytes, uintptr_t mark) {
    std::lock_guard<std::mutex> locked(lock);
    void *host;
    if (bytes > MEMORY_BYTES - allocated || posix_memalign(&host, ALIGNMENT, bytes)) return cudaErrorMemoryAllocation;
    memset(host, POISON, bytes);
    *memory = (void *)((uintptr_t)host | mark);
    allocations[(uintptr_t)*memory] = {bytes, current_device};
    allocated += bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) { return allocate(memory, bytes, DEVICE_BIT); }
cudaError_t cudaMallocManaged(void **memory, size_t bytes, unsigned) { return allocate(memory, bytes, 0); }

cudaError_t cudaFree(void *memory) {
    std::lock_guard<std::mutex> locked(lock);
    const auto found = allocations.find((uintptr_t)memory);
    if (found == allocations.end()) return memory ? cudaErrorInvalidValue : cudaSuccess;
    allocated -= found->second.bytes;
    allocations.erase(found);
    free(on_host(memory));
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    return (*memory = malloc(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaHostGetDevicePointer(void **device, void *host, unsigned) {
    return *device = (void *)((uintptr_t)host | DEVICE_BIT), cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) { return free(memory), cudaSuccess; }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
    std::lock_guard<std::mutex> locked(lock);
    const bool uploads = kind == cudaMemcpyHostToDevice;
    const void *host = uploads ? from : to;
    if (!is_on_device(uploads ? to : from, bytes) || on_host(host) != host) return cudaErrorInvalidValue;
    memcpy(on_host(to), on_host(from), bytes);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return *event = new SimulatedEvent, cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
    return event->time = std::chrono::steady_clock::now(), cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t stop) {
    return *milliseconds = std::chrono::duration<float, std::milli>(stop->time - start->time).count(), cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t) {
    return execute(describe({const_cast<void *>(function), grid, block, (unsigned)shared_bytes, arguments, nullptr}));
}

cudaError_t cudaGraphCreate(cudaGraph_t *graph, unsigned) { return *graph = new SimulatedGraph, cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return delete executable, cudaSuccess; }

/* Only chains are simulated, so each node must depend on the one before it. */
cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *dependencies,
                                   size_t count, const cudaKernelNodeParams *parameters) {
    auto &chain = graph->chain;
    if (!chain.empty() && (count != 1 || *dependencies != chain.back().get())) return cudaErrorInvalidValue;
    chain.emplace_back(*node = new SimulatedNode{chain.size(), describe(*parameters)});
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long) {
    *executable = new SimulatedExecutable;
    for (const auto &node : graph->chain) (*executable)->launches.push_back(node->launch);
    return cudaSuccess;
}

cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams *parameters) {
    return executable->launches.at(node->number) = describe(*parameters), cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
    for (const Launch &launch : executable->launches)
        if (const cudaError_t error = execute(launch)) return error;
    return cudaSuccess;
}
