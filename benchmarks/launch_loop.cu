// Prints the monotonic time at which a first kernel had ended, and the microseconds of each later launch.
#include <chrono>
#include <cstdio>

__global__ void nothing() {}

static double seconds()
{
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

int main()
{
    const int launches = 30000;
    nothing<<<1, 1>>>();
    cudaDeviceSynchronize();
    double first = seconds();
    for (int i = 0; i < launches; i++)
        nothing<<<1, 1>>>();
    cudaError_t status = cudaDeviceSynchronize();
    printf("%f %f\n", first, (seconds() - first) / launches * 1e6);
    return status;
}
