/* Contexts on a GPU: the functions of tcc.h and tcc_cuda.h for callers, and those of tcc_launch.h for generated code.
   Nothing touches the driver before the first call, so a module can be built, loaded and saved with no GPU. */
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "tcc_errors.h"
#include "tcc_replay.h"

namespace tcc {

const tcc_model &model = tcc_the_model;

/* Contexts with the same weights share one copy on each device. */
static std::shared_ptr<Memory> upload(const void *weights, int device) {
    static std::mutex lock;
    static std::map<std::pair<const void *, int>, std::weak_ptr<Memory>> uploaded;
    std::lock_guard<std::mutex> locked(lock);
    std::shared_ptr<Memory> memory = uploaded[{weights, device}].lock();
    if (!memory) {
        memory = std::make_shared<Memory>();
        copy(memory->fit(model.weights_bytes), weights, model.weights_bytes, cudaMemcpyHostToDevice, nullptr);
        uploaded[{weights, device}] = memory;
    }
    return memory;
}

/* Calls on different streams may overlap, so each stream has its own working memory. */
struct Workspace {
    Memory arena;
    std::vector<Memory> slots = std::vector<Memory>(model.slots);
    std::map<const tcc_entry_point *, Replay> replays;
};

/* All that a context holds on its device. */
struct Residence {
    const int device;
    const std::shared_ptr<Memory> weights;
    Memory state;
    Event state_written{cudaEventDisableTiming};
    Flag flag;
    int *const device_flag = flag.on_device();
    std::map<cudaStream_t, Workspace> workspaces;
    std::map<size_t, Memory> staged; /* for calls on host memory */

    Residence(const void *weights, int device) : device(device), weights(upload(weights, device)) {}
};

template <class Action> static int attempt(Action action) {
    try {
        action();
        return TCC_OK;
    } catch (const Failure &failure) {
        return failure.status;
    } catch (const std::exception &) {
        return TCC_ERROR_MEMORY;
    }
}

} // namespace tcc

using namespace tcc;

struct tcc_context : tcc_call {
    std::mutex lock;
    const void *host_weights = nullptr;
    std::vector<char> host_state = std::vector<char>(model.state_bytes);
    bool state_is_on_host = true, uses_graphs = true;
    std::map<int, std::vector<char>> host_outputs; /* those whose size depends on data */
    std::map<uintptr_t, int64_t> shared;           /* the start and the bytes of each block of shared memory */
    double *seconds = nullptr;
    std::unique_ptr<Residence> residence;

    /* Of the call in progress. */
    cudaStream_t stream = nullptr;
    Workspace *workspace = nullptr;
    Launches queue;
    bool has_waited = false;

    /* What lies beyond `bytes` becomes zeros. */
    void set_state(const void *from, int64_t bytes) {
        std::fill(std::copy_n((const char *)from, bytes, host_state.begin()), host_state.end(), 0);
        state_is_on_host = true;
    }

    void fetch_state() {
        if (state_is_on_host || !model.state_bytes) return;
        OnDevice on(residence->device);
        check(cudaEventSynchronize(residence->state_written.handle));
        copy(host_state.data(), state, model.state_bytes, cudaMemcpyDeviceToHost, nullptr);
    }

    void leave_device() {
        std::unique_ptr<Residence> leaving = std::move(residence);
        state_is_on_host = true;
        if (!leaving) return;
        OnDevice on(leaving->device);
        cudaDeviceSynchronize();
        leaving.reset();
    }

    /* The device must be current. */
    void move_to(int device) {
        if (residence && residence->device == device) return;
        if (residence) synchronize();
        fetch_state();
        leave_device();
        residence = std::make_unique<Residence>(host_weights, device);
    }

    void synchronize() {
        OnDevice on(residence->device);
        check(cudaDeviceSynchronize());
        report_fault();
    }

    void report_fault() {
        const int found = residence->flag.peek();
        if (!found) return;
        check(cudaDeviceSynchronize()); /* so that what is still running does not raise the flag again */
        residence->flag.clear();
        throw Failure{found};
    }

    void launch_one_by_one() {
        for (size_t n = 0; n < queue.size(); n++) seconds ? launch_timed(n) : queue.launch(n, stream);
        queue.clear();
    }

    void launch_timed(size_t n) {
        Event start(cudaEventDefault), stop(cudaEventDefault);
        float milliseconds;
        check(cudaEventRecord(start.handle, stream));
        queue.launch(n, stream);
        check(cudaEventRecord(stop.handle, stream));
        check(cudaEventSynchronize(stop.handle));
        check(cudaEventElapsedTime(&milliseconds, start.handle, stop.handle));
        seconds[queue.number(n)] += milliseconds * 1e-3;
    }

    void run(const tcc_entry_point &entry, int64_t *call_sizes, void *const *call_inputs, void **call_outputs,
             cudaStream_t call_stream) {
        report_fault();
        sizes = call_sizes, inputs = call_inputs, outputs = call_outputs, stream = call_stream;
        workspace = &residence->workspaces[stream];
        weights = residence->weights->fit(0);
        state = residence->state.fit(model.state_bytes);
        arena = workspace->arena.fit(entry.arena_bytes(sizes));
        flag = residence->device_flag, fault = 0, has_waited = false;
        cudaStreamCaptureStatus capture;
        check(cudaStreamIsCapturing(stream, &capture));
        const bool is_captured = capture != cudaStreamCaptureStatusNone;
        const bool orders_state = model.state_bytes && !is_captured;
        if (orders_state) check(cudaStreamWaitEvent(stream, residence->state_written.handle, 0));
        if (model.state_bytes && state_is_on_host)
            copy(state, host_state.data(), model.state_bytes, cudaMemcpyHostToDevice, stream);
        state_is_on_host = false;

        queue.clear();
        entry.run(this);
        if (uses_graphs && queue.size() > 1 && !has_waited && !is_captured && !seconds)
            workspace->replays[&entry].launch(queue, stream);
        else
            launch_one_by_one();
        if (orders_state) check(cudaEventRecord(residence->state_written.handle, stream));
        /* The model's own checks are answered by the call that makes them, as eager's are. */
        if (is_captured || !(fault || (model.failures && *model.failures))) return;
        check(cudaStreamSynchronize(stream));
        report_fault();
        if (fault) throw Failure{fault};
    }

    bool is_shared(const void *address, int64_t bytes) const {
        auto after = shared.upper_bound((uintptr_t)address);
        if (after == shared.begin() || (uintptr_t)address % 16) return false;
        return --after, (uintptr_t)address + bytes <= after->first + after->second;
    }

    void run_from_host(const tcc_entry_point &entry, int64_t *call_sizes, void *const *from, void **to) {
        std::vector<tcc_tensor> tensors(entry.inputs + entry.outputs);
        entry.measure(call_sizes, tensors.data());
        std::vector<void *> staged;
        for (int n = 0; n < entry.inputs + entry.outputs; n++) {
            const bool stays = n < entry.inputs && is_shared(from[n], tensors[n].bytes);
            staged.push_back(stays ? from[n] : residence->staged[n].fit(tensors[n].bytes));
        }
        for (int n = 0; n < entry.inputs; n++)
            if (tensors[n].bytes > 0 && staged[n] != from[n])
                check(cudaMemcpyAsync(staged[n], from[n], tensors[n].bytes, cudaMemcpyHostToDevice, nullptr));
        std::vector<void *> results(staged.begin() + entry.inputs, staged.end());
        const int status = attempt([&] {
            run(entry, call_sizes, staged.data(), results.data(), nullptr);
            check(cudaStreamSynchronize(nullptr));
            report_fault();
        });
        /* What was written before a fault stays written. */
        for (int n = 0; n < entry.inputs && status < TCC_ERROR_CUDA; n++)
            if (tensors[n].is_written && staged[n] != from[n])
                copy(from[n], staged[n], tensors[n].bytes, cudaMemcpyDeviceToHost, nullptr);
        if (status) throw Failure{status};
        entry.measure(call_sizes, tensors.data());
        for (int n = 0; n < entry.outputs; n++) {
            const int64_t bytes = std::max<int64_t>(tensors[entry.inputs + n].bytes, 0);
            if (results[n] != staged[entry.inputs + n]) {
                host_outputs[n].resize(bytes + 1);
                to[n] = host_outputs[n].data();
            }
            copy(to[n], results[n], bytes, cudaMemcpyDeviceToHost, nullptr);
        }
    }
};

void tcc_launch(tcc_call *call, int number, const tcc_kernel &kernel, int64_t blocks,
                std::initializer_list<tcc_argument> arguments) {
    if (blocks > 0 && !call->fault) static_cast<tcc_context *>(call)->queue.add(number, kernel, blocks, arguments);
}

void tcc_fetch(tcc_call *call, void *to, const void *from, int64_t bytes) {
    tcc_context *context = static_cast<tcc_context *>(call);
    context->has_waited = true;
    context->launch_one_by_one();
    check(cudaStreamSynchronize(context->stream));
    call->fault = context->residence->flag.peek();
    if (!call->fault) copy(to, from, bytes, cudaMemcpyDeviceToHost, context->stream);
}

void *tcc_reserve(tcc_call *call, int slot, int64_t bytes) {
    tcc_context *context = static_cast<tcc_context *>(call);
    context->has_waited = true;
    context->launch_one_by_one(); /* since they may name the memory that is about to be replaced */
    return context->workspace->slots[slot].fit(bytes);
}

template <class Action> static int in_turn(tcc_context *context, Action action) {
    std::lock_guard<std::mutex> locked(context->lock);
    return attempt(action);
}

int TCC_NAME(create)(tcc_context **created, const void *weights, int) {
    *created = nullptr;
    if (!weights) return TCC_ERROR_WEIGHTS;
    return attempt([&] {
        auto context = std::make_unique<tcc_context>();
        const char *setting = getenv("TCC_CUDA_GRAPHS");
        context->uses_graphs = !setting || strcmp(setting, "0") != 0;
        context->host_weights = weights;
        context->set_state(weights, model.stored_state_bytes);
        *created = context.release();
    });
}

void TCC_NAME(destroy)(tcc_context *context) {
    if (context) attempt([&] { context->leave_device(); });
    delete context;
}

int TCC_NAME(find_entry)(const char *name) {
    for (int number = 0; name && number < model.entry_count; number++)
        if (!strcmp(name, model.entries[number].name)) return number;
    return -1;
}

int TCC_NAME(run_entry)(tcc_context *context, int number, int64_t *sizes, void *const *inputs, void **outputs) {
    if (number < 0 || number >= model.entry_count) return TCC_ERROR_ENTRY;
    return in_turn(context, [&] {
        int device = context->residence ? context->residence->device : 0;
        if (!context->residence) check(cudaGetDevice(&device));
        OnDevice on(device);
        context->move_to(device);
        context->run_from_host(model.entries[number], sizes, inputs, outputs);
    });
}

int TCC_NAME(run_entry_on_device)(tcc_context *context, int number, int64_t *sizes, void *const *inputs,
                                  void **outputs, int device, void *stream) {
    if (number < 0 || number >= model.entry_count) return TCC_ERROR_ENTRY;
    const tcc_entry_point &entry = model.entries[number];
    for (int n = 0; n < entry.inputs + entry.outputs; n++)
        if ((uintptr_t)(n < entry.inputs ? inputs[n] : outputs[n - entry.inputs]) % 16) return TCC_ERROR_ALIGNMENT;
    return in_turn(context, [&] {
        OnDevice on(device);
        context->move_to(device);
        context->run(entry, sizes, inputs, outputs, (cudaStream_t)stream);
    });
}

int TCC_NAME(run)(tcc_context *context, int64_t *sizes, void *const *inputs, void **outputs) {
    return TCC_NAME(run_entry)(context, 0, sizes, inputs, outputs);
}

int TCC_NAME(run_on_device)(tcc_context *context, int64_t *sizes, void *const *inputs, void **outputs, int device,
                            void *stream) {
    return TCC_NAME(run_entry_on_device)(context, 0, sizes, inputs, outputs, device, stream);
}

int TCC_NAME(allocate_shared)(tcc_context *context, int64_t bytes, void **memory) {
    *memory = nullptr;
    return in_turn(context, [&] {
        int device = context->residence ? context->residence->device : 0, can_share;
        if (!context->residence) check(cudaGetDevice(&device));
        OnDevice on(device);
        check(cudaDeviceGetAttribute(&can_share, cudaDevAttrConcurrentManagedAccess, device));
        if (!can_share) return;
        check(cudaMallocManaged(memory, std::max<int64_t>(bytes, 1), cudaMemAttachGlobal));
        context->shared[(uintptr_t)*memory] = bytes;
    });
}

void TCC_NAME(free_shared)(tcc_context *context, void *memory) {
    in_turn(context, [&] {
        if (context->shared.erase((uintptr_t)memory)) cudaFree(memory);
    });
}

int TCC_NAME(synchronize)(tcc_context *context) {
    return in_turn(context, [&] {
        if (context->residence) context->synchronize();
    });
}

int TCC_NAME(get_state)(tcc_context *context, void *state) {
    return in_turn(context, [&] {
        context->fetch_state();
        std::copy(context->host_state.begin(), context->host_state.end(), (char *)state);
    });
}

int TCC_NAME(set_state)(tcc_context *context, const void *state) {
    return in_turn(context, [&] { context->set_state(state, model.state_bytes); });
}

int TCC_NAME(reset)(tcc_context *context) {
    return in_turn(context, [&] { context->set_state(context->host_weights, model.stored_state_bytes); });
}

int64_t TCC_NAME(state_bytes)(void) { return model.state_bytes; }

void TCC_NAME(profile)(tcc_context *context, double *seconds) {
    in_turn(context, [&] { context->seconds = seconds; });
}

int TCC_NAME(threads)(const tcc_context *) { return 1; }

static const char *remedy(cudaError_t error) {
    switch (error) {
    case cudaErrorInsufficientDriver:
    case cudaErrorNoDevice:
    case cudaErrorStubLibrary:
        return "Run the module on a machine with an NVIDIA GPU and a driver as new as the nvcc that built it, "
               "or compile for the target \"c\" or \"cuda-sim\".";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
        return "The GPU is older than any that the module was built for. "
               "Convert the model again with the --arch that `tcc doctor` shows here.";
    case cudaErrorUnsupportedPtxVersion:
        return "Upgrade the driver, or convert the model again with the --arch that `tcc doctor` shows here.";
    case cudaErrorMemoryAllocation:
        return "Use smaller inputs, or free some of the GPU's memory, as torch.cuda.empty_cache() does.";
    default:
        return "Check the GPU with `tcc doctor`. If it is in order, please report this with the module's source.";
    }
}

const char *TCC_NAME(error_text)(int status) {
    static thread_local char text[1024];
    switch (status) {
    case TCC_ERROR_MEMORY:
        return "there is not enough host memory for this call.\nUse smaller inputs.";
    case TCC_ERROR_WEIGHTS:
        return "the weights are missing.\nMap their file, or read it into memory.";
    case TCC_ERROR_ALIGNMENT:
        return "a tensor on the device is not aligned to 16 bytes.\nPass a copy of it.";
    }
    if (status < TCC_ERROR_CUDA) return common_error_text(status, model.failures);
    const cudaError_t error = (cudaError_t)(status - TCC_ERROR_CUDA);
    snprintf(text, sizeof text, "CUDA reports error %d: %s.\n%s", (int)error, cudaGetErrorString(error), remedy(error));
    return text;
}
