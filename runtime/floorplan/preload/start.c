/* The first use of CUDA: the process goes on only with its own assignment, on its own GPU, under MPS. */
#include "floorplan.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The driver reads these variables when it starts. */
static void configure_driver(void)
{
    /* This takes a lane of the memory file, by which the node knows a confined process from any other. */
    memory_used();
    /* A backstop for each process, which also covers what memory.c does not count. */
    char limit[32];
    snprintf(limit, sizeof limit, "0=%lluM", (unsigned long long)((assignment()->memory_bytes + (1 << 20) - 1) >> 20));
    setenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", limit, 1);
    /* A thread percentage lets kernels spill out of a green context, and makes cuBLAS give wrong results. */
    unsetenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
    if (borrowing)
        setenv("CUDA_MPS_CLIENT_PRIORITY", assignment()->low_priority ? "1" : "0", 1);
}

static void check_device(void)
{
    int count = 0, under_mps = 0;
    unsigned char bytes[16];
    char uuid[48] = "GPU";

    check_deep_binding();
    MUST(cuDeviceGetCount, &count);
    if (count != 1)
        stop("%d GPUs are visible, and a partition is part of exactly one", count);
    MUST(cuDeviceGetUuid_v2, bytes, 0);
    for (int i = 0; i < 16; i++)
        sprintf(uuid + strlen(uuid), i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", bytes[i]);
    if (strcmp(uuid, assignment()->gpu_uuid) != 0)
        stop("the assignment is for %s, but the visible GPU is %s", assignment()->gpu_uuid, uuid);

    /* With no daemon the driver silently runs outside MPS, where tenants take turns on the whole GPU. */
    MUST(cuDeviceGetAttribute, &under_mps, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 0);
    if (!under_mps) {
        const char *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY");
        stop("no MPS daemon answers in CUDA_MPS_PIPE_DIRECTORY (%s)", pipes ? pipes : "not set");
    }
}

HOOK(cuInit, cuInit, 2000, unsigned flags)
{
    static pthread_once_t configured = PTHREAD_ONCE_INIT, checked = PTHREAD_ONCE_INIT;
    pthread_once(&configured, configure_driver);
    CUresult result = DRIVER(cuInit)(flags);
    if (result == CUDA_SUCCESS)
        pthread_once(&checked, check_device);
    return result;
}
