/* Calls a simulated model on device memory. It computes y = 2 x + sum(x) + the number of earlier calls. */
#include <cstdio>
#include <cuda_runtime_api.h>

#include "tcc_cuda.h"

#define EXPECT(condition) \
    if (!(condition)) return printf("line %d: %s\n", __LINE__, #condition), 1

alignas(64) static char weights[256]; /* only the count of calls, which starts at zero */

int main() {
    tcc_context *context;
    EXPECT(tcc_create(&context, weights, 0) == TCC_OK);
    for (int call = 0; call < 12; call++) {
        int64_t size = 40 + call / 2 * 100;
        const int device = call / 8;
        float host[1000];
        void *x, *y, *stream = (void *)(intptr_t)(call % 3);
        for (int n = 0; n < size; n++) host[n] = n + call;
        cudaSetDevice(device);
        cudaMalloc(&x, 4 * size), cudaMalloc(&y, 4 * size); /* never freed, so that each call has new addresses */
        cudaMemcpyAsync(x, host, 4 * size, cudaMemcpyHostToDevice, nullptr);

        cudaSetDevice(0);
        void *crooked = (char *)x + 4;
        EXPECT(tcc_run_on_device(context, &size, &crooked, &y, device, stream) == TCC_ERROR_ALIGNMENT);
        EXPECT(tcc_run_on_device(context, &size, &x, &y, 7, stream) == TCC_ERROR_CUDA + cudaErrorInvalidDevice);
        EXPECT(tcc_run_on_device(context, &size, &x, &y, device, stream) == TCC_OK);
        EXPECT(tcc_synchronize(context) == TCC_OK);
        int current;
        EXPECT(cudaGetDevice(&current) == cudaSuccess && current == 0);

        cudaSetDevice(device);
        cudaMemcpyAsync(host, y, 4 * size, cudaMemcpyDeviceToHost, nullptr);
        for (int n = 0; n < size; n++) EXPECT(host[n] == 2 * (n + call) + size * (size - 1) / 2 + size * call + call);
    }
    tcc_destroy(context);
}
