// Prints the monotonic time at which a first kernel had ended, and the microseconds of each later launch.
//   green  first enters a green context of 32 SMs, as a program that partitions itself would
//   count  prints instead the file that holds each CPU instruction of one launch
#include <cuda.h>
#include <dlfcn.h>
#include <ucontext.h>
#include <x86intrin.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <string>

#define DRIVER(name, ...)                                                                                   \
    do {                                                                                                    \
        void *function = nullptr;                                                                           \
        cudaGetDriverEntryPointByVersion(#name, &function, 12040, cudaEnableDefault);                       \
        if (!function || ((decltype(&name))function)(__VA_ARGS__) != CUDA_SUCCESS) {                        \
            fputs(#name " failed\n", stderr);                                                               \
            exit(1);                                                                                        \
        }                                                                                                   \
    } while (0)

__global__ void nothing() {}

static double seconds()
{
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static void enter_green_context()
{
    CUdevResource all, group;
    CUdevResourceDesc descriptor;
    CUgreenCtx green;
    CUcontext context;
    unsigned groups = 1;
    cudaSetDevice(0);
    DRIVER(cuDeviceGetDevResource, 0, &all, CU_DEV_RESOURCE_TYPE_SM);
    DRIVER(cuDevSmResourceSplitByCount, &group, &groups, &all, nullptr, 0, 32);
    DRIVER(cuDevResourceGenerateDesc, &descriptor, &group, 1);
    DRIVER(cuGreenCtxCreate, &green, descriptor, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    DRIVER(cuCtxFromGreenCtx, &context, green);
    DRIVER(cuCtxSetCurrent, context);
}

static void *trace[1 << 20];
static volatile size_t traced;

// With the CPU's trap flag set, every instruction raises SIGTRAP.
static void print_instructions()
{
    const unsigned long long trap_flag = 0x100;
    struct sigaction action = {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t *, void *state) {
        if (traced < std::size(trace))
            trace[traced++] = (void *)((ucontext_t *)state)->uc_mcontext.gregs[REG_RIP];
    };
    sigaction(SIGTRAP, &action, nullptr);
    for (int i = 0; i < 20; i++)
        nothing<<<1, 1>>>();
    __writeeflags(__readeflags() | trap_flag);
    nothing<<<1, 1>>>();
    __writeeflags(__readeflags() & ~trap_flag);
    for (size_t i = 0; i < traced; i++) {
        Dl_info place;
        puts(dladdr(trace[i], &place) ? place.dli_fname : "unknown");
    }
}

int main(int count, char **words)
{
    const std::set<std::string> options(words + 1, words + count);
    const int launches = 30000;
    if (options.count("green"))
        enter_green_context();
    nothing<<<1, 1>>>();
    cudaDeviceSynchronize();
    double first = seconds();
    for (int i = 0; i < launches; i++)
        nothing<<<1, 1>>>();
    cudaDeviceSynchronize();
    if (options.count("count"))
        print_instructions();
    else
        printf("%f %f\n", first, (seconds() - first) / launches * 1e6);
    return cudaDeviceSynchronize() ?: cudaGetLastError();
}
