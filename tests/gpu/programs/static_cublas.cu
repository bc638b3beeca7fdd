// With cuBLAS linked statically: prints how many of 60 bf16 products differ from their float32 ones.
#include <cublas_v2.h>
#include <cuda_bf16.h>

#include "talk.h"

template <typename T> __global__ void fill(T *values, size_t count, unsigned seed)
{
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        unsigned hash = (i + seed) * 2654435761u;
        hash = (hash ^ hash >> 15) * 2246822519u;
        values[i] = float(int(hash >> 29) - 4);
    }
}

// The sums are whole numbers that float32 holds exactly. A bf16 kernel may round partial ones.
__global__ void compare(const nv_bfloat16 *result, const float *reference, size_t count, float slack, int *wrong)
{
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        if (!(fabsf(float(result[i]) - reference[i]) <= slack))
            *wrong = 1;
}

template <typename T> static T *filled(unsigned seed)
{
    const size_t count = 11008 * 4096;
    T *values;
    OK(cudaMalloc(&values, count * sizeof(T)));
    fill<<<256, 256>>>(values, count, seed);
    return values;
}

template <typename T> struct Linear {
    cudaDataType type;
    T *weights = filled<T>(1), *inputs = filled<T>(1 << 30), *outputs = filled<T>(0);

    void run(cublasHandle_t handle, int tokens, int out, int in)
    {
        const float one = 1, zero = 0;
        OK(cudaMemset(outputs, 0xff, sizeof(T) * tokens * out)); // NaN, which shows what is left unwritten
        OK(cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, out, tokens, in, &one, weights, type, in, inputs, type,
                        in, &zero, outputs, type, out, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    }
};

int main()
{
    const int shapes[][2] = {{1024, 1024}, {3072, 768}, {4096, 4096}, {1024, 4096}, {11008, 4096}, {4096, 11008}};
    cublasHandle_t handle;
    int *flag, wrong, total = 0;
    OK(cublasCreate(&handle));
    OK(cudaMalloc(&flag, sizeof *flag));
    Linear<nv_bfloat16> low{CUDA_R_16BF};
    Linear<float> exact{CUDA_R_32F};
    for (auto [out, in] : shapes)
        for (int tokens : {1, 8, 16, 33, 64, 128, 256, 512, 1024, 2048}) {
            low.run(handle, tokens, out, in);
            exact.run(handle, tokens, out, in);
            OK(cudaMemset(flag, 0, sizeof *flag));
            compare<<<256, 256>>>(low.outputs, exact.outputs, size_t(tokens) * out, in / 64.f, flag);
            OK(cudaMemcpy(&wrong, flag, sizeof wrong, cudaMemcpyDeviceToHost));
            total += wrong;
        }
    printf("%d\n", total);
}
